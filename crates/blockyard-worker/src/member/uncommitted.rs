//! The replicas that are stored but whose put may still fail. A read has to ask the master about them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use blockyard_core::BlockKey;
use blockyard_store::{Changes, Key};
use foldhash::HashMap;
use parking_lot::Mutex;

/// The position of a replica that is still being stored.
const NOT_QUEUED: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct UncommittedReplicas {
    /// The length of `positions`, so that reads on an idle worker take no lock.
    count: AtomicUsize,
    /// The position in the change queue at which each replica is reported.
    positions: Mutex<HashMap<BlockKey, u64>>,
}

impl UncommittedReplicas {
    fn update<T>(&self, change: impl FnOnce(&mut HashMap<BlockKey, u64>) -> T) -> T {
        let mut positions = self.positions.lock();
        let result = change(&mut positions);
        self.count.store(positions.len(), SeqCst);
        result
    }

    /// Must be called after the replica has been opened, because a put marks it before it is visible.
    #[inline]
    pub(crate) fn contains(&self, key: Key<'_>) -> bool {
        self.count.load(SeqCst) > 0 && self.contains_slow(key)
    }

    #[inline(never)]
    fn contains_slow(&self, key: Key<'_>) -> bool {
        key.to_block_key().is_ok_and(|key| self.positions.lock().contains_key(&key))
    }

    pub(super) fn insert(&self, key: BlockKey) {
        self.update(|positions| positions.insert(key, NOT_QUEUED));
    }

    /// Queues the report of `key`, and returns its position.
    pub(super) fn queue_report(&self, key: &BlockKey, changes: &Changes) -> u64 {
        let mut positions = self.positions.lock();
        let position = changes.note([key.clone()]);
        if let Some(queued_position) = positions.get_mut(key) {
            *queued_position = position;
        }
        position
    }

    /// Records the commit of the replica that is reported at `position`.
    pub(super) fn mark_committed(&self, key: &BlockKey, position: u64) {
        self.update(|positions| {
            if positions.get(key) == Some(&position) {
                positions.remove(key);
            }
        });
    }

    /// Applies the master's response to a report: `uncommitted` replicas are reported again, and the
    /// others up to `reported_position` are committed or gone.
    pub(super) fn apply_response(
        &self,
        uncommitted: &[BlockKey],
        reported_position: u64,
        changes: &Changes,
    ) {
        self.update(|positions| {
            for key in uncommitted {
                if let Some(position) =
                    positions.get_mut(key).filter(|position| **position != NOT_QUEUED)
                {
                    *position = changes.note([key.clone()]);
                }
            }
            positions.retain(|_, position| *position > reported_position);
            positions.shrink_to(1024);
        });
    }
}
