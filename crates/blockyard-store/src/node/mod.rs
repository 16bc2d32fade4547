//! A node: the memory and disk tiers together, and the rules that move blocks between them.
//!
//! Two rules let a reader go without a lock of its own. A block that is on disk stays there until it
//! is removed, and a block reaches its new tier before it leaves the old. So looking in memory and
//! then on disk cannot miss a block that is moving.

mod accounts;
mod evict;
mod existing;
mod expire;
mod get;
mod member;
mod put;
mod remove;
mod trim;
mod working;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use blockyard_core::{App, CopyStatus, ErrorKind, Placement, Result, Selector, Usage, check_label};
use blockyard_sys::{Arena, Extent};

use self::expire::Expiries;
pub use self::get::Reader;
pub use self::member::{Content, Terms};
pub use self::working::{Unrolling, WorkingMemory};
pub use self::writer::Writer;
use crate::block::BlockInfo;
use crate::block_map::Totals;
use crate::disk::{self, Disk};
use crate::fs::{FileSystem, RealFileSystem};
use crate::key_locks::KeyLocks;
use crate::sync::Mutex;
use crate::{Activity, Clock, Key, MemoryStore, SystemTimeSource, TimeSource};

/// How to open a [`Node`].
#[derive(Clone)]
pub struct Settings {
    /// The data directories. Blocks go to each in turn.
    pub directories: Vec<PathBuf>,
    /// The memory budget. The default is a quarter of the machine's memory, or of its cgroup's.
    pub memory: Option<u64>,
    /// The disk budget, for all directories together. The default is half of what is available.
    pub disk: Option<u64>,
    /// The name in statuses. The default is made once, and kept in the directories.
    pub name: Option<String>,
    /// How long a call waits for another's write of the same name. The default is two minutes.
    pub write_wait: Duration,
    /// The share of the memory budget below which working memory evicts no block. The default is half.
    pub protected_share: f64,
    /// Whether other processes can map the memory tier. The default is no.
    pub shared_memory: bool,
    /// Whether a node that is in no cluster opens although a directory is missing, empty or outdated,
    /// or has a record that cannot be named. It gives up the missing blocks, and takes an outdated
    /// directory's as they are. The default is no.
    pub rejoin: bool,
    /// The file system. Tests give one that fails.
    pub file_system: Arc<dyn FileSystem>,
    /// The clocks behind [`Node::clock`]. The default is the operating system's.
    pub time_source: Arc<dyn TimeSource>,
}

impl Settings {
    /// The defaults, for one directory.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directories: vec![directory.into()],
            memory: None,
            disk: None,
            name: None,
            write_wait: Duration::from_secs(120),
            shared_memory: false,
            rejoin: false,
            protected_share: 0.5,
            file_system: Arc::new(RealFileSystem),
            time_source: Arc::new(SystemTimeSource::default()),
        }
    }
}

/// The default memory budget, if the size of the machine's memory is known.
pub fn default_memory() -> Option<u64> {
    Some(blockyard_sys::machine::memory()? / 4)
}

/// The blocks of one process. Dropping it [closes](Node::close) it.
pub struct Node {
    name: String,
    memory: MemoryStore,
    disk: Arc<Disk>,
    /// Held by a put from its start to its end, however long its stream takes. Readers wait for it.
    writes: KeyLocks,
    /// Held briefly by whoever changes the tiers of a stored block. It is taken after `writes`.
    moves: KeyLocks,
    write_wait: Duration,
    protected_share: f64,
    /// The bytes lent as working memory.
    working: AtomicU64,
    activity: Arc<Activity>,
    clock: Arc<Clock>,
    expiries: Expiries,
    closed: AtomicBool,
    /// Makes a second close wait for the first.
    closing: Mutex<()>,
}

impl Node {
    /// Locks the directories and finds the blocks in them. It waits for the disk.
    pub fn open(settings: Settings) -> Result<Arc<Self>> {
        let Settings {
            directories,
            memory,
            disk,
            name,
            write_wait,
            protected_share,
            shared_memory,
            rejoin,
            file_system,
            time_source,
        } = settings;
        name.iter().try_for_each(|name| check_label("a worker's name", name))?;
        if !(0.0..=1.0).contains(&protected_share) {
            return Err(ErrorKind::Invalid.because("the protected share must be from 0 to 1"));
        }
        let memory = memory.or_else(default_memory);
        let memory = MemoryStore::with_sharing(
            memory.ok_or_else(|| {
                ErrorKind::Invalid
                    .because("cannot tell how much memory there is; give a memory budget")
            })?,
            shared_memory,
        )?;
        let changes = Arc::clone(&memory.blocks.changes);
        let disk = Disk::open(&file_system, &directories, disk, rejoin, &memory.pool, changes)?;
        let made_up = || format!("worker-{:08x}", disk.metadata.get_node_id() as u32);
        let is_standalone = disk.metadata.get_cluster().is_none();
        let clock = Clock::new(time_source, disk.metadata.get_clock_offset_millis(), is_standalone);
        Ok(Arc::new(Self {
            name: name.unwrap_or_else(made_up),
            memory,
            activity: Arc::clone(&disk.activity),
            disk,
            writes: KeyLocks::default(),
            moves: KeyLocks::default(),
            write_wait,
            protected_share,
            working: AtomicU64::new(0),
            clock: Arc::new(clock),
            expiries: Expiries::default(),
            closed: AtomicBool::new(false),
            closing: Mutex::new(()),
        }))
    }

    /// An aligned buffer in the store's own memory, to fill with bytes that are about to be put.
    pub fn buffer(&self, len: u64) -> Result<Extent> {
        self.memory.pool.buffer(len)
    }

    /// The store's own memory, if other processes can map it.
    pub fn shared_memory(&self) -> Option<&Arc<Arena>> {
        Some(self.memory.pool.arena()).filter(|arena| arena.file().is_some())
    }

    /// Where a block is. It does not wait for a write in progress, and is not a use of the block.
    pub fn stat(&self, key: Key<'_>) -> Result<Option<CopyStatus>> {
        self.check_open()?;
        let (block, record) = (self.memory.blocks.get(key), self.disk.records.get(key));
        let status = match (block, record) {
            (Some(block), None) => block.get_status(),
            (None, Some(record)) => record.status(Placement::Disk),
            (Some(_), Some(record)) => record.status(Placement::MemoryAndDisk),
            (None, None) => return key.to_block_key().map(|_| None),
        };
        Ok(Some(status).filter(|status| !self.clock.has_passed(status.expiry)))
    }

    /// Whether there is such a block.
    #[inline]
    pub fn holds(&self, key: Key<'_>) -> bool {
        self.memory.blocks.contains(key) || self.disk.records.contains(key)
    }

    /// The blocks of an app whose names are `wanted`, sorted by name.
    pub fn list(&self, app: &App, wanted: impl Fn(&str) -> bool) -> Result<Vec<CopyStatus>> {
        self.list_within(&Selector::App(app.clone()), wanted)
    }

    /// As [`Node::list`], for a part of one app.
    pub fn list_within(
        &self,
        selector: &Selector,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<CopyStatus>> {
        self.check_open()?;
        let mut blocks = Vec::new();
        let wanted =
            |info: &BlockInfo| wanted(info.key.id.as_str()) && !self.clock.has_passed(info.expiry);
        self.memory.blocks.for_each(selector, |block| {
            blocks.extend(wanted(&block.info).then(|| block.get_status()));
        });
        self.disk.records.for_each(selector, |record| {
            blocks.extend(wanted(&record.info).then(|| record.status(Placement::Disk)));
        });
        blocks.sort_unstable_by(|one, other| one.id.cmp(&other.id));
        blocks.dedup_by(|next, kept| {
            let same = next.id == kept.id;
            if same {
                kept.placement = Placement::MemoryAndDisk;
                kept.damaged |= next.damaged;
                kept.digest = kept.digest.or(next.digest);
                kept.stored_size = kept.stored_size.min(next.stored_size);
            }
            same
        });
        Ok(blocks)
    }

    /// The name in statuses.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The clock by which its blocks expire.
    pub fn clock(&self) -> &Arc<Clock> {
        &self.clock
    }

    /// Stores the clock's offset from the wall clock if it has changed, so that the next open starts
    /// with it. A failure is ignored. It waits for the disk.
    pub fn save_clock_offset(&self) {
        self.disk.metadata.save_clock_offset(self.clock.get_offset_millis());
    }

    /// What has happened on it.
    #[inline]
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    fn totals(&self) -> Totals {
        let mut totals = self.memory.blocks.totals();
        totals.add(self.disk.records.totals());
        totals.subtract(*self.memory.spilled.lock());
        totals
    }

    /// How many blocks have a level that asks for more than one copy.
    pub fn wanting_copies(&self) -> u64 {
        self.totals().wanting_copies
    }

    /// How full the node is.
    pub fn usage(&self) -> Result<Usage> {
        self.check_open()?;
        let totals = self.totals();
        Ok(Usage {
            blocks: totals.blocks,
            private_blocks: totals.private,
            memory_used: self.memory.used(),
            memory_limit: self.memory.budget().limit(),
            disk_used: self.disk.used(),
            disk_limit: self.disk.limit(),
            failing_directories: self.disk.failing_directories(),
            counters: self.activity.counters(),
        })
    }

    /// Moves to disk the blocks whose levels promise to survive a clean stop, syncs all that is on
    /// disk, and unlocks the directories. Later calls fail. It waits for the disk.
    pub fn close(&self) -> Result<()> {
        let _turn = self.closing.lock();
        if self.closed.swap(true, SeqCst) {
            return Ok(());
        }
        self.save_clock_offset();
        let saved = self.spill_all().and(self.disk.close());
        for key in self.memory.blocks.keys(&Selector::Everything) {
            self.memory.take((&key).into());
        }
        saved.map_err(|error| error.context("cannot save every block before closing"))
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) { Err(disk::closed()) } else { Ok(()) }
    }

    /// Waits for `write`, which ends with another's write of this name, up to the deadline.
    async fn wait_for_write<T>(&self, key: Key<'_>, write: impl Future<Output = T>) -> Result<T> {
        match tokio::time::timeout(self.write_wait, write).await {
            Ok(result) => Ok(result),
            Err(_) => Err(ErrorKind::Unavailable.because(format!(
                "{} is still being written by someone else after {:?}",
                key.to_block_key()?,
                self.write_wait
            ))),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!("{error}");
        }
    }
}
