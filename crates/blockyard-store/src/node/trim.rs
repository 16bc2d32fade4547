//! Returning the heap of removed blocks to the system, and charging what cannot be returned.
//!
//! A page stays resident while one allocation in it is alive. After most of many small blocks are
//! removed, the rest keep the pages of all, so those pages count against the budget.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{App, BlockId, BlockKey, Selector};
use blockyard_sys::machine::trim_heap;
use foldhash::HashSet;
use tokio::time::{sleep, timeout};

use super::Node;
use super::evict::Purpose;
use crate::block_map::Entry;
use crate::memory::Pool;
use crate::offload;

const FIRST_TRIM_DELAY: Duration = Duration::from_secs(1);
/// What the rest of the process, such as a master's index, held for the same blocks is freed by then.
const SECOND_TRIM_DELAY: Duration = Duration::from_secs(4);
/// How often the fragments are measured while they are charged and blocks come and go.
const MEASURE_INTERVAL: Duration = Duration::from_secs(5);
const PAGE_LEN: u64 = 4 << 10;
/// The fragments that stay outside the budget.
const UNCHARGED_LEN: u64 = 16 << 20;

/// The heap pages that entries keep resident, and how much of them the budget already counts.
#[derive(Default)]
struct PageCensus {
    pages: HashSet<u64>,
    charged_len: u64,
}

impl PageCensus {
    /// `other_address` is that of the entry's bytes or of its ticket, if they are in the heap.
    fn add_entry<T: Entry>(&mut self, entry: &Arc<T>, other_address: Option<usize>, pool: &Pool) {
        let start = Arc::as_ptr(entry).addr();
        let addresses = [start, start + size_of::<T>(), entry.key().id.as_str().as_ptr().addr()];
        self.pages.extend(
            addresses.into_iter().chain(other_address).map(|address| address as u64 / PAGE_LEN),
        );
        // The further pages of a large block are full, and are counted on neither side.
        self.charged_len += entry.get_heap_len(pool).min(2 * PAGE_LEN);
    }
}

impl Node {
    /// Trims the heap after many blocks were removed, for as long as it is polled.
    pub(super) async fn keep_trimming_heap(self: &Arc<Self>) -> ! {
        let heap = &self.memory.pool.freed_heap;
        loop {
            let block_count = self.totals().blocks;
            if heap.get_fragment_charge() > 0 {
                let _ = timeout(MEASURE_INTERVAL, heap.wait_for_freed_entries()).await;
            } else {
                heap.wait_for_freed_entries().await;
            }
            sleep(FIRST_TRIM_DELAY).await;
            if heap.take_freed_entries() {
                self.trim_and_charge_fragments().await;
                sleep(SECOND_TRIM_DELAY).await;
                self.trim_and_charge_fragments().await;
            } else if heap.get_fragment_charge() > 0 && self.totals().blocks != block_count {
                self.trim_and_charge_fragments().await;
            }
        }
    }

    async fn trim_and_charge_fragments(self: &Arc<Self>) {
        let node = Arc::clone(self);
        let fragment_len = offload(move || {
            let fragment_len = node.measure_fragments();
            trim_heap();
            fragment_len
        });
        let charge = fragment_len.await.saturating_sub(UNCHARGED_LEN);
        let pool = &self.memory.pool;
        let mut missing = charge.saturating_sub(pool.freed_heap.get_fragment_charge());
        let mut room = pool.budget().nothing();
        let of_no_rdd = BlockKey { app: App::default(), id: BlockId::broadcast(0) };
        // Pinned blocks can keep a part of the charge from being reserved.
        while missing > 0
            && self
                .make_room(&mut room, missing, &of_no_rdd, Purpose::Fragments, &mut Vec::new())
                .await
                != Ok(true)
        {
            missing /= 2;
        }
        pool.freed_heap.charge_fragments(room, charge);
        pool.trim();
    }

    /// The free bytes in the heap pages that entries keep resident.
    fn measure_fragments(&self) -> u64 {
        let pool = &self.memory.pool;
        let max_len = pool.freed_heap.get_len_below_peak();
        if max_len <= UNCHARGED_LEN {
            return 0;
        }
        let mut census = PageCensus::default();
        self.memory.blocks.for_each(&Selector::Everything, |block| {
            let is_in_heap = pool.arena().offset_of(&block.bytes).is_none();
            census.add_entry(block, is_in_heap.then(|| block.bytes.as_ptr().addr()), pool);
        });
        self.disk.records.for_each(&Selector::Everything, |record| {
            census.add_entry(record, Some(record.get_ticket_address()), pool);
        });
        (census.pages.len() as u64 * PAGE_LEN).saturating_sub(census.charged_len).min(max_len)
    }
}
