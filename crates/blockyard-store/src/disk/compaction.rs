//! Getting back the space of removed records, by moving a segment's others to an open one.
//!
//! A removal compacts the segments that it leaves less than half alive, so each byte is moved about
//! once. A write that finds the budget's real space used up compacts whatever has most waste.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use blockyard_core::{Result, Selector};

use super::burial::Maintenance;
use super::fs::unless_missing;
use super::layout::SEGMENT_SLACK;
use super::segment::Segment;
use super::segment_files::Kind;
use super::write::Head;
use super::{Disk, Draft, Record, format};
use crate::block::BlockInfo;

impl Disk {
    pub(super) fn note_if_sparse(&self, segment: &Arc<Segment>) {
        let state = segment.state.lock();
        let sparse = state.records.is_empty() || state.waste() > state.live + SEGMENT_SLACK;
        if sparse && state.open_len().is_none() {
            self.sparse_segments.lock().insert(segment.id, Arc::clone(segment));
        }
    }

    pub(super) fn compact_sparse(&self, maintenance: &Maintenance<'_>) {
        let sparse = std::mem::take(&mut *self.sparse_segments.lock());
        sparse.values().for_each(|segment| self.compact_or_warn(maintenance, segment));
    }

    /// Repeats `attempt`, which gives `None` for want of real space, and compacts in between.
    pub(super) fn with_room<T>(
        &self,
        info: &BlockInfo,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut candidates = Vec::new();
        // Other writers can take the room that this one frees, so it keeps going while it frees any.
        let mut progressed = true;
        loop {
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            let maintenance = self.maintenance.lock();
            if candidates.is_empty() {
                if !std::mem::take(&mut progressed) {
                    return Err(self.no_room(info));
                }
                candidates = self.wasteful_segments();
            }
            if let Some(segment) = candidates.pop().and_then(|segment| segment.upgrade()) {
                let waste = segment.state.lock().waste();
                self.compact_or_warn(&maintenance, &segment);
                progressed |= waste > self.layout.allocation_step() + SEGMENT_SLACK
                    && segment.state.lock().records.is_empty();
            }
        }
    }

    /// The segments whose compaction may free something, the best last.
    fn wasteful_segments(&self) -> Vec<Weak<Segment>> {
        let segments = Vec::from_iter(self.shared_segments.lock().values().cloned());
        let mut wasteful = Vec::from_iter(segments.iter().filter_map(|segment| {
            let state = segment.state.lock();
            let small = state.live < self.layout.segment_len / 2;
            let worthwhile = state.waste() > SEGMENT_SLACK || small;
            worthwhile.then(|| (state.waste(), Arc::downgrade(segment)))
        }));
        wasteful.sort_by_key(|&(waste, _)| waste);
        wasteful.into_iter().map(|(_, segment)| segment).collect()
    }

    fn compact_or_warn(&self, maintenance: &Maintenance<'_>, segment: &Arc<Segment>) {
        let compacted = self.check_open().and_then(|()| self.compact(segment));
        match compacted.and(self.bury(maintenance, &Selector::Everything)) {
            Ok(()) => self.backlog.remove_compaction(segment),
            Err(error) => {
                let exists = segment.kind == Kind::Own
                    || self.shared_segments.lock().contains_key(&segment.id);
                if exists && self.backlog.add_compaction(segment) {
                    tracing::warn!("{:?} could not be compacted: {error}", segment.data_path());
                }
            }
        }
    }

    /// Moves the segment's blocks, and leaves what is no longer needed in the graveyard.
    fn compact(&self, segment: &Arc<Segment>) -> Result<()> {
        let mut state = segment.state.lock();
        state.seal();
        let mut records = Vec::from_iter(state.records.iter().filter_map(|(_, it)| it.upgrade()));
        // After the budget was lowered, the only way back under it is over it.
        let oversize =
            state.live > self.layout.segment_len || self.space.used() > self.space.limit();
        let spare = (!oversize).then_some(0);
        drop(state);
        if records.is_empty() {
            return self.delete_empty(segment);
        }
        // The others are being written or buried, and are their owners' business.
        records.retain(|record| self.is_current(record));
        records.sort_by_key(|record| record.offset);

        let mut copies = Vec::new();
        let copied =
            records.iter().try_for_each(|old| self.copy(old, spare).map(|new| copies.push(new)));
        let synced = copied.and_then(|()| {
            let mut targets = copies.chunk_by(|one, next| one.segment.id == next.segment.id);
            targets.try_for_each(|run| run[0].segment.sync_now())
        });
        for (old, new) in records.into_iter().zip(copies) {
            if synced.is_ok() {
                self.replace(old, new);
            } else {
                self.queue_tombstone(new);
            }
        }
        synced
    }

    /// Copies a record as it is. Damage in it stays damage, and a ranged read can get at the rest.
    fn copy(&self, record: &Record, spare: Option<u64>) -> Result<Arc<Record>> {
        let Record { info, digest, ticket, segment, .. } = record;
        let len = format::body_len(info);
        let read = segment.data().and_then(|data| data.read_padded(record.body_offset(), len));
        let body =
            unless_missing(read).map_err(|error| segment.directory.failure("read", &error))?;
        let body = body.unwrap_or_else(|| vec![0; len as usize]);
        let draft = Draft { info: info.clone(), digest: *digest, ticket: Arc::clone(ticket) };
        let directory = self.directories.iter().position(|it| Arc::ptr_eq(it, &segment.directory));
        let directory = directory.expect("a segment is in one of its store's directories");
        let copy = self.append(directory, Head::Synced, &draft, &[IoSlice::new(&body)], spare)?;
        copy.ok_or_else(|| self.no_room(info))
    }

    fn replace(&self, old: Arc<Record>, new: Arc<Record>) {
        // If the block was removed meanwhile, its remover waits for this thread to bury the copy.
        new.damaged.store(old.damaged.load(Relaxed), Relaxed);
        let swapped = self.records.swap(&old, &new);
        self.queue_tombstone(if swapped { old } else { new });
    }
}
