//! The disk tier: checksummed records in segments, over one or more directories.
//!
//! It survives a kill at any moment, a loss of power (which may cost the blocks that were not
//! synced), failed writes, and damage, which costs the blocks that it touches.
//!
//! The budget is kept twice. A [`Ticket`] promises a block its footprint before it is written. Real
//! space also holds removed records and slack, and compaction frees it when a promise falls due.
//!
//! Locks are taken in this order: maintenance, a head, a segment's state, and then any other.

mod burial;
mod change_counts;
mod cleanup;
mod compaction;
mod directory;
pub(crate) mod format;
pub mod fs;
mod layout;
mod markers;
mod membership;
mod metadata;
mod name_watch;
mod open;
mod pending;
mod read;
mod recovery;
mod scan;
mod segment;
mod segment_files;
mod store;
mod syncs;
mod write;
mod writeback;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use blockyard_core::{CopyStatus, Error, ErrorKind, Placement, Result, display_size};
use foldhash::HashMap;
use tokio::sync::Notify;

use self::burial::Graveyard;
use self::cleanup::Backlog;
use self::directory::Directory;
use self::layout::Layout;
use self::metadata::NodeMetadata;
pub use self::metadata::StorageIdentity;
pub use self::open::{default_disk, holds_cluster_blocks};
pub(crate) use self::pending::{NameGuards, Pending};
pub(crate) use self::read::OpenRecord;
use self::segment::Segment;
pub use self::store::DiskStore;
pub(crate) use self::write::{OwnFile, Sealer};
use crate::block::BlockInfo;
use crate::block_map::{BlockMap, ENTRY_OVERHEAD, Entry};
use crate::blocking::may_block;
use crate::budget::{Budget, Reservation};
use crate::memory::LastPromotion;
use crate::memory::Pool;
use crate::shards::Padded;
use crate::sync::Mutex;
use crate::{Activity, offload};

/// A record's own allocation, its ticket's, and its places in the table and its segment.
const RECORD_OVERHEAD: u64 =
    (size_of::<Record>() + size_of::<Ticket>()) as u64 + 64 + ENTRY_OVERHEAD;
/// The most that is copied into the page cache on a thread that other tasks share.
const MAX_INLINE_LEN: u64 = 2 << 20;
/// A write that takes this long has waited for the device, and the next one probably will too.
const SLOW_WRITE: Duration = Duration::from_millis(10);

/// The right to have a block on disk: its footprint there, and its bookkeeping in memory.
pub(crate) struct Ticket {
    disk: Mutex<Reservation>,
    memory: Reservation,
    /// Whether the block in memory that holds this ticket has been copied to disk with it.
    pub(crate) redeemed: AtomicBool,
}

impl Ticket {
    /// How much of the memory budget the ticket for such a block needs.
    pub(crate) fn charge(info: &BlockInfo) -> u64 {
        RECORD_OVERHEAD + info.text_len() as u64
    }
}

/// A block on disk. It never changes: a compaction makes a new one.
pub(crate) struct Record {
    pub(crate) info: BlockInfo,
    /// That of the block as it was put.
    pub(crate) digest: u64,
    ticket: Arc<Ticket>,
    segment: Arc<Segment>,
    offset: u32,
    index_offset: u32,
    /// Its place among its segment's records.
    slot: u32,
    /// Whether the last read of it failed.
    pub(crate) damaged: AtomicBool,
    /// Whether it has been read since the coldest blocks were last chosen.
    pub(crate) used: AtomicBool,
    pub(crate) last_promotion: LastPromotion,
}

/// A record that has no place yet.
#[derive(Clone)]
struct Draft {
    info: BlockInfo,
    digest: u64,
    ticket: Arc<Ticket>,
}

impl Record {
    pub(crate) fn status(&self, placement: Placement) -> CopyStatus {
        CopyStatus {
            damaged: self.damaged.load(Relaxed),
            ..self.info.status(placement, Some(self.digest))
        }
    }

    pub(crate) fn get_ticket_address(&self) -> usize {
        Arc::as_ptr(&self.ticket).addr()
    }

    /// Whether a restart would find the record's data file.
    pub(crate) fn is_linked(&self) -> bool {
        self.segment.is_data_linked()
    }

    /// Waits until the record would survive a loss of power.
    pub(crate) async fn sync(&self) -> Result<()> {
        self.segment.sync().await
    }
}

impl Entry for Record {
    #[inline]
    fn info(&self) -> &BlockInfo {
        &self.info
    }

    fn is_copy(&self) -> bool {
        false
    }

    fn weight(&self) -> u64 {
        self.ticket.memory.amount()
    }

    fn get_heap_len(&self, _: &Pool) -> u64 {
        self.weight()
    }
}

pub(crate) struct Disk {
    pub(crate) records: BlockMap<Record>,
    pub(crate) metadata: NodeMetadata,
    pub(crate) activity: Arc<Activity>,
    directories: Vec<Arc<Directory>>,
    /// Each directory's open segments, by [`write::Head`].
    heads: Vec<[Mutex<Option<Arc<Segment>>>; 2]>,
    shared_segments: Mutex<HashMap<u64, Arc<Segment>>>,
    /// Those that the next removal compacts.
    sparse_segments: Mutex<HashMap<u64, Arc<Segment>>>,
    graveyard: Graveyard,
    backlog: Backlog,
    /// Notified when a segment that takes no more records may be unsynced.
    segment_completed: Notify,
    maintenance: Mutex<()>,
    layout: Layout,
    promised: Arc<Budget>,
    space: Arc<Budget>,
    pool: Arc<Pool>,
    next_generation: Padded<AtomicU64>,
    turns: AtomicUsize,
    slow: AtomicBool,
    /// No more blocks are written.
    closed: AtomicBool,
    /// The directories may be someone else's by now.
    unlocked: AtomicBool,
}

impl Disk {
    /// The bytes promised to blocks.
    pub(crate) fn used(&self) -> u64 {
        self.promised.used()
    }

    pub(crate) fn limit(&self) -> u64 {
        self.promised.limit()
    }

    /// The most that can be promised to blocks.
    pub(crate) fn capacity(&self) -> u64 {
        self.limit().saturating_sub(self.layout.headroom)
    }

    pub(crate) fn unpromised(&self) -> u64 {
        self.promised.free().saturating_sub(self.layout.headroom)
    }

    /// The largest block that does not get a file of its own.
    pub(crate) fn max_shared_len(&self) -> u64 {
        self.layout.max_shared_len()
    }

    pub(crate) fn next_generation(&self) -> u64 {
        self.next_generation.fetch_add(1, Relaxed)
    }

    fn next_directory(&self) -> usize {
        let (turn, count) = (self.turns.fetch_add(1, Relaxed), self.directories.len());
        let mut in_turn = (turn..turn + count).map(|it| it % count);
        in_turn.find(|&it| !self.directories[it].is_resting()).unwrap_or(turn % count)
    }

    pub(crate) fn failing_directories(&self) -> u64 {
        self.directories.iter().filter(|directory| directory.is_failing()).count() as u64
    }

    /// Promises a block its room on disk.
    pub(crate) fn reserve(&self, info: &BlockInfo) -> Result<Reservation> {
        let mut room = self.promised.nothing();
        let grown = room.grow_to(self.layout.footprint(info), self.layout.headroom);
        grown.map(|()| room).map_err(|_| self.no_room(info))
    }

    /// Joins what [`Disk::reserve`] gave with [`Ticket::charge`] bytes of memory.
    pub(crate) fn ticket(room: Reservation, memory: Reservation) -> Arc<Ticket> {
        Arc::new(Ticket { disk: Mutex::new(room), memory, redeemed: AtomicBool::new(false) })
    }

    /// A ticket for a block that is on disk already, whatever the budgets say.
    fn forced_ticket(&self, info: &BlockInfo, footprint: u64) -> Arc<Ticket> {
        Self::ticket(self.promised.force(footprint), self.pool.budget().force(Ticket::charge(info)))
    }

    /// Raises a ticket's promise to `footprint`.
    fn promise(&self, ticket: &Ticket, info: &BlockInfo, footprint: u64) -> Result<()> {
        ticket.disk.lock().grow_to(footprint, self.layout.headroom).map_err(|_| self.no_room(info))
    }

    #[cold]
    fn no_room(&self, info: &BlockInfo) -> Error {
        let [size, limit, left] = [info.size, self.limit(), self.unpromised()].map(display_size);
        ErrorKind::NoSpace.because(format!(
            "cannot keep {} ({size}) on disk: the budget of {limit} has {left} left; \
             remove blocks or raise it",
            info.key
        ))
    }

    pub(crate) fn is_current(&self, record: &Arc<Record>) -> bool {
        self.records.get(record.key().into()).is_some_and(|current| Arc::ptr_eq(&current, record))
    }

    /// Runs a write of `len` bytes: right here if it should only take a copy into the page cache,
    /// and elsewhere if it may wait. That wait is what slows a writer that outruns the disk.
    pub(crate) async fn schedule<T: Send + 'static>(
        self: &Arc<Self>,
        len: u64,
        write: impl FnOnce(&Arc<Self>) -> T + Send + 'static,
    ) -> T {
        if may_block() {
            return write(self);
        }
        let timed = move |disk: &Arc<Self>| {
            let start = Instant::now();
            let result = write(disk);
            if len <= MAX_INLINE_LEN {
                disk.slow.store(start.elapsed() > SLOW_WRITE, Relaxed);
            }
            result
        };
        let may_compact = self.space.free() < 2 * self.layout.compaction_room();
        if len <= MAX_INLINE_LEN && !may_compact && !self.slow.load(Relaxed) {
            return timed(self);
        }
        let this = Arc::clone(self);
        offload(move || timed(&this)).await
    }

    fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) { Err(closed()) } else { Ok(()) }
    }

    pub(crate) fn check_locked(&self) -> Result<()> {
        if self.unlocked.load(SeqCst) { Err(closed()) } else { Ok(()) }
    }

    /// Ends writing, syncs all records and unlocks the directories. It waits for the device.
    pub(crate) fn close(&self) -> Result<()> {
        if self.closed.swap(true, SeqCst) {
            return Ok(());
        }
        self.bury_or_warn();
        let _maintenance = self.maintenance.lock();
        for head in self.heads.iter().flatten().filter_map(|head| head.lock().take()) {
            head.state.lock().seal();
        }
        let synced = self.sync_records();
        self.metadata.record_close();
        self.unlocked.store(true, SeqCst);
        self.directories.iter().for_each(|directory| directory.unlock());
        synced
    }
}

#[cold]
pub(crate) fn closed() -> Error {
    ErrorKind::Unavailable.because("the store has been closed")
}
