//! Retrying the deletions that have failed, so that their space comes back without a restart.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::Selector;
use foldhash::HashMap;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Disk;
use super::segment::Segment;
use crate::blocking::may_block;
use crate::offload;
use crate::sync::Mutex;

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// The work to retry, apart from the records in the graveyard.
#[derive(Default)]
pub(super) struct Backlog {
    unlinks: Mutex<Vec<Arc<Segment>>>,
    compactions: Mutex<HashMap<u64, Arc<Segment>>>,
    work_added: Notify,
}

impl Backlog {
    /// Removes the files of a segment that cannot bring a record back, now or else later.
    pub(super) fn unlink_segment(&self, segment: &Arc<Segment>) {
        if segment.unlink_all_files().is_err() {
            self.unlinks.lock().push(Arc::clone(segment));
            self.schedule_retry();
        }
    }

    /// Says whether the segment was not in the backlog yet.
    pub(super) fn add_compaction(&self, segment: &Arc<Segment>) -> bool {
        self.schedule_retry();
        self.compactions.lock().insert(segment.id, Arc::clone(segment)).is_none()
    }

    pub(super) fn remove_compaction(&self, segment: &Segment) {
        self.compactions.lock().remove(&segment.id);
    }

    pub(super) fn schedule_retry(&self) {
        self.work_added.notify_one();
    }
}

impl Disk {
    /// Retries failed tombstones, unlinks and compactions for as long as it is polled.
    pub(crate) async fn keep_cleaning_up(self: &Arc<Self>) -> ! {
        loop {
            self.backlog.work_added.notified().await;
            let mut delay = FIRST_RETRY_DELAY;
            sleep(delay).await;
            while !self.retry_cleanup().await {
                delay = MAX_RETRY_DELAY.min(2 * delay);
                sleep(delay).await;
            }
        }
    }

    /// Retries once, and says whether nothing is left.
    pub(crate) async fn retry_cleanup(self: &Arc<Self>) -> bool {
        if self.is_cleaned_up() {
            return true;
        }
        let disk = Arc::clone(self);
        offload(move || {
            let maintenance = disk.maintenance.lock();
            // Each directory reports its own failure.
            let _ = disk.bury(&maintenance, &Selector::Everything);
            let unlinks = std::mem::take(&mut *disk.backlog.unlinks.lock());
            unlinks.iter().for_each(|segment| disk.backlog.unlink_segment(segment));
            let compactions = disk.backlog.compactions.lock().clone();
            disk.sparse_segments.lock().extend(compactions);
            disk.compact_sparse(&maintenance);
        })
        .await;
        self.is_cleaned_up()
    }

    fn is_cleaned_up(&self) -> bool {
        let Backlog { unlinks, compactions, .. } = &self.backlog;
        self.check_open().is_err()
            || self.graveyard.is_empty()
                && unlinks.lock().is_empty()
                && compactions.lock().is_empty()
    }

    /// Buries the graveyard's records without blocking a runtime's thread, and then drops `guard`.
    pub(super) fn bury_detached(self: &Arc<Self>, guard: impl Send + 'static) {
        let disk = Arc::clone(self);
        let bury = move || {
            disk.bury_or_warn();
            drop(guard);
        };
        match Handle::try_current() {
            Ok(runtime) if !may_block() => drop(runtime.spawn_blocking(bury)),
            _ => bury(),
        }
    }
}
