//! Syncs of a segment. All writers that arrive during one sync share the next.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};

use blockyard_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use super::fs::unless_missing;
use super::segment::Segment;
use crate::offload;
use crate::sync::Mutex;

#[derive(Default)]
pub(super) struct Syncs {
    rounds: Mutex<Rounds>,
    round_ended: Notify,
    /// Held during a sync, because the kernel reports a lost write to one caller only.
    turn: Mutex<()>,
    /// After a failed write or sync, nothing can be known about bytes that were not yet synced.
    failed: AtomicBool,
    /// Whether the files' names have been synced.
    named: AtomicBool,
    /// How many syncs of the directory had failed before the files were created.
    created_at: u64,
    /// Whether an earlier run wrote the files. A failed sync of that run can have dropped headers.
    is_recovered: AtomicBool,
    /// Whether the data file has not been written since its last sync began.
    is_clean: AtomicBool,
}

#[derive(Default)]
struct Rounds {
    started: u64,
    ended: u64,
    /// The last round that succeeded.
    synced: u64,
}

impl Syncs {
    pub(super) fn new(failed_sync_count: u64) -> Self {
        Self { created_at: failed_sync_count, ..Self::default() }
    }

    pub(super) fn mark_clean(&self) {
        self.is_clean.store(true, SeqCst);
    }

    pub(super) fn failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    pub(super) fn fail(&self) {
        self.failed.store(true, Relaxed);
    }

    pub(super) fn is_dirty(&self) -> bool {
        !self.is_clean.load(SeqCst)
    }

    /// It has to follow each write to the data file.
    pub(super) fn mark_dirty(&self) {
        self.is_clean.store(false, SeqCst);
    }

    pub(super) fn mark_recovered(&self) {
        self.is_recovered.store(true, Relaxed);
        self.mark_named();
    }

    fn mark_named(&self) {
        self.named.store(true, Relaxed);
    }
}

/// Ends its round on drop, so that a leader that is cancelled leaves nobody waiting.
struct Leader(Arc<Segment>);

impl Drop for Leader {
    fn drop(&mut self) {
        self.0.syncs.rounds.lock().ended += 1;
        self.0.syncs.round_ended.notify_waiters();
    }
}

impl Segment {
    /// Whether no sync can make a record that is appended now survive a loss of power.
    pub(super) fn has_failed(&self) -> bool {
        self.syncs.failed() || self.are_names_dropped()
    }

    /// Whether a sync of the directory failed while the files' names were unsynced.
    pub(super) fn are_names_dropped(&self) -> bool {
        !self.syncs.named.load(Relaxed)
            && self.directory.get_failed_sync_count() != self.syncs.created_at
    }

    /// Waits until everything that was written to the data file before this call is synced.
    pub(super) async fn sync(self: &Arc<Self>) -> Result<()> {
        let syncs = &self.syncs;
        let wanted = syncs.rounds.lock().started + 1;
        let round = loop {
            let round_ended = syncs.round_ended.notified();
            {
                let mut rounds = syncs.rounds.lock();
                if rounds.synced >= wanted {
                    return Ok(());
                } else if rounds.started == rounds.ended {
                    rounds.started += 1;
                    break rounds.started;
                }
            }
            round_ended.await;
        };
        let leader = Leader(Arc::clone(self));
        offload(move || {
            let Leader(segment) = &leader;
            segment.sync_now().map(|()| segment.syncs.rounds.lock().synced = round)
        })
        .await
    }

    pub(super) fn sync_now(self: &Arc<Self>) -> Result<()> {
        let _turn = self.syncs.turn.lock();
        if self.syncs.failed() {
            let path = self.data_path();
            return Err(ErrorKind::Unavailable.because(format!("a write to {path:?} has failed")));
        }
        self.sync_files()
    }

    /// Syncs what can still be synced. The records before a failed write are intact, and those of a
    /// missing file are already corrupt.
    pub(super) fn sync_if_present(self: &Arc<Self>) -> Result<()> {
        let _turn = self.syncs.turn.lock();
        if matches!(unless_missing(self.data()), Ok(None)) {
            return Ok(());
        }
        self.sync_files()
    }

    fn sync_files(self: &Arc<Self>) -> Result<()> {
        let final_len = self.state.lock().final_len;
        self.syncs.mark_clean();
        let sync_data = || {
            let data = self.data()?;
            data.sync().inspect_err(|_| self.syncs.fail())?;
            if self.syncs.is_recovered.load(Relaxed) && self.lacks_synced_len() {
                self.open_index()?
                    .map_or(Ok(()), |index| index.sync().inspect_err(|_| self.syncs.fail()))?;
            }
            self.is_linked(&*data)?.ok_or_else(|| io::Error::other("a data file has been deleted"))
        };
        let synced = sync_data().map_err(|error| match self.is_deleted() {
            // A concurrent removal is no fault of the directory.
            true => Error::system(format_args!("cannot sync {:?}", self.data_path()), &error),
            false => self.directory.failure("sync", &error),
        });
        synced.and_then(|()| self.sync_names()).inspect_err(|_| self.syncs.mark_dirty())?;
        if let Some(len) = final_len.filter(|_| !self.syncs.failed()) {
            self.record_synced_len(len);
        }
        Ok(())
    }

    pub(super) fn sync_names(&self) -> Result<()> {
        if !self.syncs.named.load(Relaxed) {
            self.directory.sync_since(self.syncs.created_at)?;
            self.syncs.mark_named();
        }
        Ok(())
    }
}
