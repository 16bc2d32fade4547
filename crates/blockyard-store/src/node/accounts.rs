//! What the memory budget is taken by.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use blockyard_core::{BlockKey, MemoryStatus, Selector};

use super::Node;
use crate::block_map::Entry;
use crate::disk::Ticket;

impl Node {
    /// The parts of the budget, without their holders, and each pinned block with its size. It looks at
    /// every block in memory.
    pub fn memory_status(&self) -> (MemoryStatus, Vec<(BlockKey, u64)>) {
        let mut status = MemoryStatus {
            worker: self.name.clone(),
            working: self.working.load(Relaxed),
            bookkeeping: self.disk.records.totals().weight + self.memory.pool.stranded(),
            limit: self.memory.budget().limit(),
            ..MemoryStatus::default()
        };
        let mut pins = Vec::new();
        self.memory.blocks.for_each(&Selector::Everything, |block| {
            if Arc::strong_count(block) > 1 {
                status.pinned += block.weight();
                pins.push((block.key().clone(), block.get_status().stored_size));
            } else {
                status.cached += block.weight();
            }
            // A block that may move to disk has its entry for there from the start.
            if block.must_spill() {
                status.bookkeeping += Ticket::charge(&block.info);
            }
        });
        let MemoryStatus { cached, pinned, working, bookkeeping, .. } = status;
        status.in_flight =
            self.memory.used().saturating_sub(cached + pinned + working + bookkeeping);
        (status, pins)
    }
}
