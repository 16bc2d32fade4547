//! The journal entries that the state has made, and how many of them are written and synced.

use blockyard_core::Error;
use blockyard_net::messages::{JournalEntry, JournalPage};

/// A point in the journal.
#[derive(Clone, Copy, Default)]
pub struct JournalPosition {
    /// The number of entries since the cluster was created.
    pub(crate) index: u64,
    /// The highest generation or delete number in those entries.
    pub(crate) watermark: u64,
}

/// Encoded entries for the journal.
pub struct EntryBatch {
    pub(crate) bytes: Vec<u8>,
    /// The position of the last entry.
    pub position: JournalPosition,
}

#[derive(Default)]
pub(super) struct EntryLog {
    pending_bytes: Vec<u8>,
    last: JournalPosition,
    written_index: u64,
    synced: JournalPosition,
    /// The last entry that has to be synced without delay.
    urgent_index: u64,
    /// Why the journal accepts no new blocks.
    error: Option<Error>,
}

impl EntryLog {
    /// Continues after the replayed entry at `index`, which is durable.
    pub(super) fn start_at(&mut self, index: u64) {
        self.last.index = index;
        self.mark_synced(self.last);
    }

    /// Adds `entry`, and returns its index.
    pub(super) fn push(&mut self, entry: &JournalEntry, is_urgent: bool) -> u64 {
        JournalPage::append_entry(&mut self.pending_bytes, entry);
        self.observe(entry);
        self.last.index += 1;
        if is_urgent {
            self.urgent_index = self.last.index;
        }
        self.last.index
    }

    /// Raises the watermark to the numbers in `entry`.
    pub(super) fn observe(&mut self, entry: &JournalEntry) {
        let numbers = [
            entry.block.as_ref().map(|block| block.generation),
            entry.write_intent.as_ref().map(|intent| intent.generation),
            entry.removal.as_ref().map(|removal| removal.number),
        ];
        self.last.watermark =
            numbers.into_iter().flatten().fold(self.last.watermark.max(entry.watermark), u64::max);
    }

    pub(super) fn take_batch(&mut self) -> EntryBatch {
        EntryBatch { bytes: std::mem::take(&mut self.pending_bytes), position: self.last }
    }

    pub(super) fn mark_written(&mut self, position: JournalPosition) {
        self.written_index = self.written_index.max(position.index);
    }

    pub(super) fn mark_synced(&mut self, position: JournalPosition) {
        self.mark_written(position);
        self.synced = position;
    }

    pub(super) fn set_error(&mut self, error: Option<Error>) {
        self.error = error;
    }

    pub(super) fn get_error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    pub(super) fn get_last_index(&self) -> u64 {
        self.last.index
    }

    pub(super) fn get_watermark(&self) -> u64 {
        self.last.watermark
    }

    pub(super) fn get_written_index(&self) -> u64 {
        self.written_index
    }

    pub(super) fn get_synced(&self) -> JournalPosition {
        self.synced
    }

    pub(super) fn has_urgent_entries(&self) -> bool {
        self.urgent_index > self.synced.index
    }
}
