//! Deleting copies whose time to live has ended.
//!
//! Every look-up checks the expiry, so this only has to bring the space back. It keeps no list of what
//! expires when, which would take memory for each block: it knows the earliest expiry, and then searches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use blockyard_core::{BlockKey, CopyStatus, Counter, IncidentKind, Result, Selector, Timestamp};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{Node, Terms};
use crate::block::BlockInfo;
use crate::{Clock, offload};

/// The pause after a search is this long, and this many times as long as the search took.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_FACTOR: u32 = 20;
/// Timers stop while the machine is suspended, and nothing signals a step of the wall clock.
const MAX_WAIT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

/// It starts as due, because nothing is known of the blocks on disk.
#[derive(Default)]
pub(super) struct Expiries {
    earliest: AtomicU64,
    moved_up: Notify,
}

impl Expiries {
    /// It has to come after the block is in its tier, or a search could miss both.
    #[inline]
    pub(super) fn note(&self, expiry: Timestamp) {
        if expiry < Timestamp::AT_STOP && self.earliest.fetch_min(expiry.0, SeqCst) > expiry.0 {
            self.moved_up.notify_one();
        }
    }

    /// The time until the earliest expiry.
    fn get_time_left(&self, clock: &Clock) -> Duration {
        Timestamp(self.earliest.load(SeqCst)).since(clock.get_expiry_cutoff())
    }
}

impl Node {
    /// Does the node's background work for as long as it is polled: it deletes expired replicas,
    /// retries failed deletions, syncs complete segments, and returns freed heap to the system.
    pub async fn keep_expiring(self: Arc<Self>) -> ! {
        tokio::select! {
            biased;
            never = self.keep_deleting_expired() => never,
            never = self.disk.keep_cleaning_up() => never,
            never = self.disk.keep_syncing() => never,
            never = self.keep_trimming_heap() => never,
        }
    }

    async fn keep_deleting_expired(self: &Arc<Self>) -> ! {
        loop {
            self.wait_for_expiry().await;
            let node = Arc::clone(self);
            let (expired, took) = offload(move || node.find_expired()).await;
            if let Err(error) = self.delete_expired(expired).await {
                tracing::warn!("expired blocks could not be deleted: {error}");
                self.expiries.note(Timestamp::default());
                sleep(RETRY).await;
            }
            sleep(MIN_PAUSE + PAUSE_FACTOR * took).await;
        }
    }

    /// Waits until a block is due, and stores the clock's offset whenever that has changed.
    async fn wait_for_expiry(self: &Arc<Self>) {
        loop {
            if self.disk.metadata.has_clock_offset_changed(self.clock.get_offset_millis()) {
                let node = Arc::clone(self);
                offload(move || node.save_clock_offset()).await;
            }
            let time_left = self.expiries.get_time_left(&self.clock);
            if time_left.is_zero() {
                return;
            }
            tokio::select! {
                biased;
                () = self.expiries.moved_up.notified() => {}
                () = self.clock.wait_for_step() => {}
                () = sleep(time_left.min(MAX_WAIT)) => {}
            }
        }
    }

    fn find_expired(&self) -> (Vec<BlockKey>, Duration) {
        self.expiries.earliest.store(Timestamp::NEVER.0, SeqCst);
        let (start, now) = (Instant::now(), self.clock.get_expiry_cutoff());
        let (mut expired, mut next) = (Vec::new(), Timestamp::NEVER);
        let mut visit = |info: &BlockInfo| match info.expiry {
            expiry if expiry <= now => expired.push(info.key.clone()),
            expiry => next = next.min(expiry),
        };
        self.memory.blocks.for_each(&Selector::Everything, |block| visit(&block.info));
        self.disk.records.for_each(&Selector::Everything, |record| visit(&record.info));
        self.expiries.note(next);
        (expired, start.elapsed())
    }

    async fn delete_expired(&self, keys: Vec<BlockKey>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        for key in keys {
            let is_expired = |replica: &CopyStatus| {
                let has_passed = self.clock.has_passed(replica.expiry);
                if !has_passed {
                    // The clock can have been set back since the search.
                    self.expiries.note(replica.expiry);
                }
                has_passed
            };
            self.take_if(&Selector::Block(key), is_expired).await?;
            tokio::task::consume_budget().await;
        }
        self.disk.settle(&Selector::Everything).await
    }

    /// Frees a name for a put. A master that gives out a newer generation has seen the old one expire,
    /// even if this machine's clock has not.
    pub(super) async fn clear_if_expired(
        &self,
        key: &BlockKey,
        terms: Option<Terms>,
    ) -> Result<()> {
        let expired = |copy: &CopyStatus| {
            let outdone = !copy.private && terms.is_some_and(|it| it.generation > copy.generation);
            self.clock.has_passed(copy.expiry) || copy.expiry != Timestamp::NEVER && outdone
        };
        // It is left out of statuses once it has expired.
        if self.stat(key.into())?.is_none_or(|copy| expired(&copy)) {
            self.remove_if(&Selector::Block(key.clone()), expired).await?;
        }
        Ok(())
    }

    pub(super) fn count_expired(&self, key: &BlockKey) {
        self.activity.add(Counter::Expired, 1);
        self.activity.note(IncidentKind::Expired, key, "its time to live has ended");
    }
}
