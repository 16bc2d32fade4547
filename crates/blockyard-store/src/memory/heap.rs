//! Heap that working memory, blocks and bookkeeping have given back. The allocator keeps its pages, so
//! blocks that take its place in the budget would come on top of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use blockyard_sys::machine::trim_heap;
use tokio::sync::Notify;

use crate::budget::{Budget, Reservation};
use crate::sync::Mutex;

/// The part of the budget that the allocator may keep beyond it, because a trim walks all of the heap.
const SLACK_SHARE: u64 = 16;

/// How much the tables have to shrink for a trim in the background.
const MIN_BACKGROUND_TRIM_LEN: u64 = 4 << 20;

pub(crate) struct FreedHeap {
    /// Since the last trim for the budget's sake.
    freed: AtomicU64,
    /// By the tables' entries, since the last trim in the background.
    freed_by_entries: AtomicU64,
    entries_freed: Notify,
    /// How far the entries' heap is below its peak.
    below_peak: AtomicU64,
    /// Freed heap that shares its pages with entries, and so cannot be trimmed.
    fragments: Mutex<Reservation>,
}

fn subtract_saturating(total: &AtomicU64, bytes: u64) {
    total.update(Relaxed, Relaxed, |total| total.saturating_sub(bytes));
}

impl FreedHeap {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            freed: AtomicU64::new(0),
            freed_by_entries: AtomicU64::new(0),
            entries_freed: Notify::new(),
            below_peak: AtomicU64::new(0),
            fragments: Mutex::new(budget.nothing()),
        }
    }

    pub(crate) fn add(&self, bytes: u64) {
        self.freed.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn reuse(&self, bytes: u64) {
        subtract_saturating(&self.freed, bytes);
    }

    /// Records that the heap of a table's entries has grown by `change` bytes, or shrunk.
    pub(crate) fn record_entry_change(&self, change: i64) {
        let bytes = change.unsigned_abs();
        if change > 0 {
            self.reuse(bytes);
            subtract_saturating(&self.freed_by_entries, bytes);
            subtract_saturating(&self.below_peak, bytes);
            // New entries fill the fragments.
            let mut fragments = self.fragments.lock();
            let amount = fragments.amount().saturating_sub(bytes);
            fragments.shrink_to(amount);
        } else {
            self.below_peak.fetch_add(bytes, Relaxed);
            self.add(bytes);
            if self.freed_by_entries.fetch_add(bytes, Relaxed) + bytes >= MIN_BACKGROUND_TRIM_LEN {
                self.entries_freed.notify_one();
            }
        }
    }

    /// Waits until [`FreedHeap::take_freed_entries`] may be true. There can be one waiter.
    pub(crate) async fn wait_for_freed_entries(&self) {
        self.entries_freed.notified().await;
    }

    /// Whether enough entries have been freed for a trim in the background, since this was last true.
    pub(crate) fn take_freed_entries(&self) -> bool {
        let reset = |freed| (freed >= MIN_BACKGROUND_TRIM_LEN).then_some(0);
        self.freed_by_entries.try_update(Relaxed, Relaxed, reset).is_ok()
    }

    /// A bound on the fragments.
    pub(crate) fn get_len_below_peak(&self) -> u64 {
        self.below_peak.load(Relaxed)
    }

    /// How much of the budget is charged for fragments.
    pub(crate) fn get_fragment_charge(&self) -> u64 {
        self.fragments.lock().amount()
    }

    /// Adds `more` to the charge for fragments, and then lowers that to `max_charge`.
    pub(crate) fn charge_fragments(&self, mut more: Reservation, max_charge: u64) {
        let mut fragments = self.fragments.lock();
        fragments.take_from(&mut more, u64::MAX);
        fragments.shrink_to(max_charge);
    }

    /// Gives the pages to the system, once the budget has no room for them.
    #[inline]
    pub(super) fn trim(&self, budget: &Budget) {
        let freed = self.freed.load(Relaxed);
        if freed > 0
            && freed > budget.free() + budget.limit() / SLACK_SHARE
            && self.freed.swap(0, Relaxed) > 0
        {
            trim_heap();
        }
    }
}
