//! A data file of records, with an index file that holds a copy of each record's header.
//!
//! Small blocks share a segment, and a large one has its own. The index makes a restart quick, and
//! keeps a block listed, as corrupt, when its part of the data file is damaged or gone.

use std::io::{self, IoSlice};
use std::sync::{Arc, Weak};

use blockyard_core::Result;
use slab::Slab;

use super::directory::Directory;
use super::fs::{File, unless_missing};
use super::layout::{Layout, files_footprint, shared_footprint};
use super::segment_files::{INDEX, Kind, Names};
use super::syncs::Syncs;
use super::{Draft, Record, format};
use crate::budget::Reservation;
use crate::sync::{Mutex, RwLock};

/// The `index_offset` of a record for whose entry the file system had no space.
pub(super) const NO_INDEX_ENTRY: u32 = u32::MAX;

pub(super) struct Segment {
    /// Random. It names the files, and salts the checksums of their headers.
    pub(super) id: u64,
    pub(super) kind: Kind,
    pub(super) directory: Arc<Directory>,
    pub(super) syncs: Syncs,
    pub(super) state: Mutex<State>,
    pub(super) names: Mutex<Names>,
    reader: RwLock<Option<Arc<dyn File>>>,
}

pub(super) struct State {
    /// The records that have not been buried.
    pub(super) records: Slab<Weak<Record>>,
    /// Their footprints together.
    pub(super) live: u64,
    /// What the files take on disk. It outlasts their names for as long as someone reads them.
    pub(super) space: Reservation,
    /// Present while records are appended.
    tail: Option<Tail>,
    /// Where the records end, once no more are appended and if they leave no gap.
    pub(super) final_len: Option<u64>,
}

struct Tail {
    data: Arc<dyn File>,
    index: Arc<dyn File>,
    data_len: u64,
    index_len: u64,
    allocated: u64,
    /// The directory's name version at which `data` was last found at its path.
    verified_version: u64,
}

/// Why a record was not appended.
pub(super) enum Refusal {
    /// The segment takes no more records.
    Sealed,
    /// The files may not grow until something has been compacted.
    NoRoom,
    /// The write failed, and any part of this record may be on disk.
    Failed(Arc<Record>, io::Error),
}

impl Segment {
    pub(super) fn new(
        id: u64,
        kind: Kind,
        directory: &Arc<Directory>,
        space: Reservation,
    ) -> Arc<Self> {
        let state =
            Mutex::new(State { records: Slab::new(), live: 0, space, tail: None, final_len: None });
        let syncs = Syncs::new(directory.get_failed_sync_count());
        let directory = Arc::clone(directory);
        Arc::new(Self {
            id,
            kind,
            directory,
            syncs,
            state,
            names: Mutex::default(),
            reader: RwLock::default(),
        })
    }

    /// Creates the files of a shared segment, ready for [`Segment::append`].
    pub(super) fn create(&self) -> io::Result<()> {
        let fs = &self.directory.fs;
        let data = fs.create(&self.data_path())?;
        let index = fs.create(&self.path(INDEX))?;
        self.create_marker()?;
        self.state.lock().tail = Some(Tail {
            data,
            index,
            data_len: 0,
            index_len: 0,
            allocated: 0,
            verified_version: 0,
        });
        Ok(())
    }

    /// Whether a restart would find `data` as this segment's data file.
    pub(super) fn is_linked(&self, data: &dyn File) -> io::Result<bool> {
        self.directory.verify_identity()?;
        data.is_linked_at(&self.data_path())
    }

    /// As [`Segment::is_linked`], for the file that readers use. An error counts as no.
    pub(super) fn is_data_linked(self: &Arc<Self>) -> bool {
        self.data().and_then(|data| self.is_linked(&*data)).unwrap_or(false)
    }

    /// Opens the index, if it exists.
    pub(super) fn open_index(&self) -> io::Result<Option<Arc<dyn File>>> {
        unless_missing(self.directory.fs.open(&self.path(INDEX)))
    }

    /// The data file, open. A segment with many blocks keeps the descriptor for the next reader.
    pub(super) fn data(self: &Arc<Self>) -> io::Result<Arc<dyn File>> {
        if let Some(file) = &*self.reader.read() {
            return Ok(Arc::clone(file));
        }
        let mut reader = self.reader.write();
        let file = self.directory.fs.open(&self.data_path());
        // In another directory, neither a file of this name nor its absence means anything.
        self.directory.verify_identity()?;
        let file = file?;
        if self.kind == Kind::Shared && reader.replace(Arc::clone(&file)).is_none() {
            drop(reader);
            self.directory.note_open(self);
        }
        Ok(file)
    }

    pub(super) fn close_reader(&self) {
        self.reader.write().take();
    }

    /// Appends a record whose chunks and checksums are `body`, and leaves `spare` bytes of the disk
    /// budget free. With `None` it may pass the budget.
    pub(super) fn append(
        self: &Arc<Self>,
        draft: &Draft,
        body: &[IoSlice<'_>],
        layout: Layout,
        spare: Option<u64>,
    ) -> Result<Arc<Record>, Refusal> {
        let state = &mut *self.state.lock();
        let tail = state.tail.as_mut().filter(|_| !self.has_failed()).ok_or(Refusal::Sealed)?;
        let name_version = self.directory.poll_name_version();
        if name_version != tail.verified_version {
            self.is_linked(&*tail.data).unwrap_or(false).ok_or(Refusal::Sealed)?;
            tail.verified_version = name_version;
        }
        let (offset, index_offset) = (tail.data_len, tail.index_len);
        let data_len = offset + format::record_len(&draft.info);
        let index_len = index_offset + format::header_len(&draft.info);
        if offset > 0 && data_len + index_len > layout.segment_len {
            return Err(Refusal::Sealed);
        }
        // Writing into allocated blocks is faster, and a sync then has no new length to record.
        let mut allocated = tail.allocated;
        if data_len > allocated {
            allocated = (data_len + data_len.min(layout.allocation_step())).min(layout.segment_len);
        }
        let footprint = files_footprint(allocated.max(data_len), index_len);
        match spare {
            Some(spare) => state.space.grow_to(footprint, spare).map_err(|_| Refusal::NoRoom)?,
            None => state.space.force_to(footprint),
        }
        if allocated > tail.allocated {
            // Not every file system can, and if this one is full the write says so.
            let _ = tail.data.allocate(tail.allocated, allocated - tail.allocated);
            tail.allocated = allocated;
        }

        let header = format::encode_header(&draft.info, draft.digest, self.id, offset);
        let mut slices = Vec::with_capacity(body.len() + 1);
        slices.push(IoSlice::new(&header));
        slices.extend_from_slice(body);
        let written = tail.data.write_all(&mut slices, offset);
        let written = written.and_then(|()| tail.index.write_bytes(&header, index_offset));
        self.syncs.mark_dirty();
        (tail.data_len, tail.index_len) = (data_len, index_len);
        let record = state.enrol(self, draft.clone(), offset, index_offset);
        match written {
            Ok(()) => Ok(record),
            Err(error) => {
                self.syncs.fail();
                Err(Refusal::Failed(record, error))
            }
        }
    }
}

impl State {
    /// Adds a record to those of `segment`, whose state this is.
    pub(super) fn enrol(
        &mut self,
        segment: &Arc<Segment>,
        draft: Draft,
        offset: u64,
        index_offset: u64,
    ) -> Arc<Record> {
        let Draft { info, digest, ticket } = draft;
        self.live += shared_footprint(&info);
        let entry = self.records.vacant_entry();
        // A shared segment is far below 4 GiB, and a record that has its own starts at zero.
        let (offset, index_offset, slot) = (offset as u32, index_offset as u32, entry.key() as u32);
        let segment = Arc::clone(segment);
        let record = Arc::new(Record {
            info,
            digest,
            ticket,
            segment,
            offset,
            index_offset,
            slot,
            damaged: false.into(),
            used: false.into(),
            last_promotion: Default::default(),
        });
        entry.insert(Arc::downgrade(&record));
        record
    }

    pub(super) fn strike(&mut self, record: &Record) {
        self.records.remove(record.slot as usize);
        self.live -= shared_footprint(&record.info);
    }

    /// How much has been appended, if the segment still takes records.
    pub(super) fn open_len(&self) -> Option<u64> {
        self.tail.as_ref().map(|tail| tail.data_len)
    }

    /// Ends appending, and gives back what was allocated ahead.
    pub(super) fn seal(&mut self) {
        let Some(tail) = self.tail.take() else { return };
        self.final_len = Some(tail.data_len);
        if tail.data.truncate(tail.data_len).is_ok() {
            self.space.shrink_to(files_footprint(tail.data_len, tail.index_len));
        }
    }

    /// The bytes on disk that no record needs.
    pub(super) fn waste(&self) -> u64 {
        self.space.amount().saturating_sub(self.live)
    }
}
