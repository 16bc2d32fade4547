//! Moves the state's entries into the journal, and takes snapshots.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::Result;
use tokio::time::{Instant, sleep};

use super::{Master, STORE_RETRY};
use crate::State;
use crate::state::SnapshotCursor;

/// The longest time for which an entry stays unsynced.
pub(super) const MAX_SYNC_DELAY: Duration = Duration::from_secs(1);

impl Master {
    /// Writes all entries so far to the page cache, so that they survive a kill.
    pub(super) fn write_journal(&self) -> Result<()> {
        let result = self.journal.append(|| self.with(State::take_entries));
        let space_error = self.journal.get_space_error();
        self.with(|state| state.mark_written(&result, space_error));
        result.map(drop)
    }

    /// Makes the entries up to `index` survive a power cut. Concurrent callers share one sync.
    pub(super) async fn sync_journal_to(self: &Arc<Self>, index: u64) -> Result<()> {
        let master = Arc::clone(self);
        let mark_synced = move |position| master.with(|state| state.mark_synced(position));
        let result = self.journal.sync(index, || self.with(State::take_entries), mark_synced).await;
        result.inspect_err(|error| {
            self.with(|state| state.mark_written(&Err(error.clone()), None));
            self.journal_work.notify_one();
        })
    }

    /// Makes all entries so far survive a power cut.
    pub(super) async fn sync_journal(self: &Arc<Self>) -> Result<()> {
        self.sync_journal_to(self.with(|state| state.get_last_index())).await
    }

    pub(super) async fn take_snapshot(self: &Arc<Self>) -> Result<()> {
        let master = Arc::clone(self);
        let begin =
            move || master.with(|state| (state.take_entries(), state.encode_snapshot_header()));
        let snapshot = self.journal.begin_snapshot(begin).await?;
        let master = Arc::clone(self);
        let mut cursor = SnapshotCursor::default();
        let next_entries = move || master.with(|state| state.encode_snapshot_slice(&mut cursor));
        let master = Arc::clone(self);
        self.journal
            .finish_snapshot(snapshot, next_entries, move || master.with(State::take_entries))
            .await?;
        self.write_journal()?;
        self.sync_journal().await
    }

    /// Writes new entries, and syncs them if they are urgent or have waited for [`MAX_SYNC_DELAY`].
    pub(super) async fn flush_journal(self: &Arc<Self>, next_sync: &mut Instant) -> Result<()> {
        let write_result = self.write_journal();
        if self.journal.needs_snapshot() {
            self.journal_work.notify_one();
        }
        write_result?;
        if Instant::now() >= *next_sync || self.with(|state| state.has_urgent_entries()) {
            *next_sync = Instant::now() + MAX_SYNC_DELAY;
            self.sync_journal().await?;
        }
        Ok(())
    }

    pub(super) async fn run_snapshot_loop(self: Arc<Self>) {
        loop {
            if !self.journal.needs_snapshot() {
                self.journal_work.notified().await;
            } else if let Err(error) = self.take_snapshot().await {
                tracing::error!("{error}");
                sleep(STORE_RETRY).await;
            }
        }
    }
}
