//! Removing records so that they stay removed.
//!
//! A record leaves the table at once and waits in the graveyard. Burying it marks its header dead,
//! in place, so a removal needs no free space; a segment that loses its last record is deleted
//! instead. A record that cannot be buried stays in the graveyard, and removals of its name fail
//! until it is.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use blockyard_core::{Error, Result, Selector};
use foldhash::HashMap;

use super::format::DEAD;
use super::fs::{unless_full, unless_missing};
use super::segment::{NO_INDEX_ENTRY, Segment};
use super::{Disk, Record};
use crate::sync::{Mutex, MutexGuard};
use crate::{Key, offload};

/// An open segment with nothing alive in it is kept if it is smaller than this, so that putting and
/// removing one block after another does not create files each time.
const MIN_DELETED_LEN: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Graveyard {
    waiting: Mutex<Vec<Arc<Record>>>,
    /// Those that wait, and those that are being buried.
    unburied: AtomicUsize,
}

impl Graveyard {
    pub(super) fn is_empty(&self) -> bool {
        self.unburied.load(SeqCst) == 0
    }
}

/// Proof that this thread is the one that may bury and compact.
pub(super) type Maintenance<'a> = MutexGuard<'a, ()>;

/// The records of one segment that are to be buried.
struct Plot {
    segment: Arc<Segment>,
    records: Vec<Arc<Record>>,
    /// Whether they are all that the segment holds.
    whole: bool,
}

impl Disk {
    /// Puts a record in the graveyard. If its owner fails to bury it or is cancelled, the
    /// background retry does.
    pub(super) fn queue_tombstone(&self, record: Arc<Record>) {
        if self.graveyard.unburied.fetch_add(1, SeqCst) == 0 {
            self.backlog.schedule_retry();
        }
        self.graveyard.waiting.lock().push(record);
    }

    /// Takes a block out of the table. [`Disk::settle`] must follow before the removal is reported.
    pub(crate) fn take_if(&self, key: Key<'_>, condition: impl FnOnce(&Record) -> bool) -> bool {
        // Inside the table's lock, so that whoever finds the block gone also finds it unburied.
        let condemn = |record: &Arc<Record>| {
            condition(record).then(|| self.queue_tombstone(Arc::clone(record))).is_some()
        };
        self.records.remove_if(key, condemn).is_some()
    }

    /// Waits until no selected block that has left the table can come back.
    pub(crate) async fn settle(self: &Arc<Self>, selector: &Selector) -> Result<()> {
        if self.graveyard.is_empty() {
            return Ok(());
        }
        let (this, selector) = (Arc::clone(self), selector.clone());
        offload(move || {
            let maintenance = this.maintenance.lock();
            this.bury(&maintenance, &selector)?;
            this.compact_sparse(&maintenance);
            Ok(())
        })
        .await
    }

    /// Whether such a block has left the table, and could still come back.
    pub(crate) fn has_unburied(&self, chosen: impl Fn(&Record) -> bool) -> bool {
        let _maintenance = self.maintenance.lock();
        self.graveyard.waiting.lock().iter().any(|record| chosen(record))
    }

    pub(super) fn bury_or_warn(&self) {
        if let Err(error) = self.bury(&self.maintenance.lock(), &Selector::Everything) {
            tracing::warn!("a record could not be removed, and will be tried again: {error}");
        }
    }

    /// Buries all that wait, and fails if a selected one is left.
    pub(super) fn bury(&self, _: &Maintenance<'_>, selector: &Selector) -> Result<()> {
        self.check_locked()?;
        let plots = self.plots();
        let failed_sync_counts = Vec::from_iter(
            self.directories.iter().map(|directory| directory.get_failed_sync_count()),
        );
        let mut outcomes = Vec::from_iter(plots.iter().map(Plot::bury));
        // One sync of a directory serves for all the segments that were deleted in it.
        for (directory, failed_sync_count) in self.directories.iter().zip(failed_sync_counts) {
            let deleted =
                |plot: &Plot| plot.whole && Arc::ptr_eq(&plot.segment.directory, directory);
            if plots.iter().any(deleted)
                && let Err(error) = directory.sync_since(failed_sync_count)
            {
                let lost = plots.iter().zip(&mut outcomes).filter(|(plot, _)| deleted(plot));
                lost.for_each(|(_, outcome)| *outcome = Err(error.clone()));
            }
        }
        let mut result = Ok(());
        for (plot, outcome) in plots.into_iter().zip(outcomes) {
            if outcome.is_ok() {
                self.forget(plot);
                continue;
            }
            if plot.records.iter().any(|record| selector.matches(&record.info.key)) {
                result = outcome;
            }
            self.graveyard.waiting.lock().extend(plot.records);
        }
        result
    }

    fn plots(&self) -> Vec<Plot> {
        let mut by_segment = HashMap::<u64, Vec<Arc<Record>>>::default();
        for record in std::mem::take(&mut *self.graveyard.waiting.lock()) {
            by_segment.entry(record.segment.id).or_default().push(record);
        }
        let plot = |records: Vec<Arc<Record>>| {
            let segment = Arc::clone(&records[0].segment);
            let mut state = segment.state.lock();
            let reusable = state.open_len().is_some_and(|len| len < MIN_DELETED_LEN);
            let whole = state.records.len() == records.len() && (!reusable || segment.has_failed());
            if whole {
                state.seal();
            }
            drop(state);
            Plot { segment, records, whole }
        };
        by_segment.into_values().map(plot).collect()
    }

    fn forget(&self, Plot { segment, records, whole }: Plot) {
        self.metadata.record_change(&segment.directory);
        let mut state = segment.state.lock();
        records.iter().for_each(|record| state.strike(record));
        drop(state);
        if whole {
            self.forget_segment(&segment);
        } else {
            self.note_if_sparse(&segment);
        }
        self.graveyard.unburied.fetch_sub(records.len(), SeqCst);
    }

    /// Deletes a sealed segment that holds no record.
    pub(super) fn delete_empty(&self, segment: &Arc<Segment>) -> Result<()> {
        segment.directory.change_and_sync(|| segment.condemn(|| Ok(())))?;
        self.forget_segment(segment);
        Ok(())
    }

    fn forget_segment(&self, segment: &Arc<Segment>) {
        self.backlog.unlink_segment(segment);
        self.backlog.remove_compaction(segment);
        segment.close_reader();
        self.shared_segments.lock().remove(&segment.id);
        self.sparse_segments.lock().remove(&segment.id);
        for head in self.heads.iter().flatten() {
            head.lock().take_if(|head| Arc::ptr_eq(head, segment));
        }
    }
}

impl Plot {
    fn bury(&self) -> Result<()> {
        let failed =
            |error| -> Error { self.segment.directory.failure("record a removal", &error) };
        if self.whole {
            return self.segment.condemn(|| self.mark_dead()).map_err(failed);
        }
        // With dropped names either file can be the one that a power cut leaves, so both are synced.
        let are_names_dropped = self.segment.are_names_dropped();
        self.mark_dead().map_err(failed)?;
        if are_names_dropped { Ok(()) } else { self.segment.sync_names() }
    }

    /// The index decides. The marks in the data file count only where the index has lost an entry.
    fn mark_dead(&self) -> io::Result<()> {
        let Self { segment, records, .. } = self;
        let index = segment.open_index();
        segment.directory.verify_identity()?;
        let index = index?;
        let mut is_index_sufficient = !segment.has_failed();
        for record in records {
            match index.as_ref().filter(|_| record.index_offset != NO_INDEX_ENTRY) {
                Some(index) => {
                    let written = index.write_bytes(&DEAD, record.index_offset.into());
                    // The record of a failed write may have no entry, and no space for one.
                    if segment.syncs.failed() { unless_full(written).map(drop)? } else { written? }
                }
                None => is_index_sufficient = false,
            }
        }
        if let Some(data) = unless_missing(segment.data())? {
            records.iter().try_for_each(|record| data.write_bytes(&DEAD, record.offset.into()))?;
            segment.syncs.mark_dirty();
            if !is_index_sufficient {
                data.sync().inspect_err(|_| segment.syncs.fail())?;
            }
        }
        index.map_or(Ok(()), |index| index.sync())
    }
}
