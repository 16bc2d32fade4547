//! Syncing the segments that no put has synced: in the background, and at a clean stop.
//!
//! After a power cut, recovery reads every record that is not known to be synced. Syncing each
//! complete segment once keeps that to the last minutes' records.

use std::sync::{Arc, Weak};
use std::time::Duration;

use blockyard_core::{Result, Selector};
use foldhash::HashMap;
use tokio::time::sleep;

use super::Disk;
use super::segment::Segment;
use crate::offload;

/// By then the kernel has written the pages, so a sync has little to do.
const SYNC_DELAY: Duration = Duration::from_secs(60);

impl Disk {
    /// Syncs complete segments for as long as it is polled.
    pub(crate) async fn keep_syncing(self: &Arc<Self>) -> ! {
        loop {
            self.segment_completed.notified().await;
            let disk = Arc::clone(self);
            let segments = offload(move || disk.find_segments(Segment::lacks_synced_len)).await;
            sleep(SYNC_DELAY).await;
            for segment in segments.iter().filter_map(Weak::upgrade) {
                if self.check_open().is_ok()
                    && segment.state.lock().final_len.is_some()
                    && segment.lacks_synced_len()
                {
                    // The directory reports its own failure.
                    let _ = offload(move || segment.sync_if_present()).await;
                }
            }
        }
    }

    /// Syncs each segment that has unsynced writes. One failure does not stop the others.
    pub(super) fn sync_records(&self) -> Result<()> {
        let mut result = Ok(());
        let segments =
            self.find_segments(|segment| segment.syncs.is_dirty() || segment.lacks_synced_len());
        for segment in segments.iter().filter_map(Weak::upgrade) {
            result = result.and(segment.sync_if_present());
        }
        result
    }

    /// The segments that hold a block and meet `condition`.
    fn find_segments(&self, condition: impl Fn(&Segment) -> bool) -> Vec<Weak<Segment>> {
        let mut segments = HashMap::default();
        self.records.for_each(&Selector::Everything, |record| {
            segments.entry(record.segment.id).or_insert_with(|| Arc::clone(&record.segment));
        });
        segments.values().filter(|segment| condition(segment)).map(Arc::downgrade).collect()
    }
}
