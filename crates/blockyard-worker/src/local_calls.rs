//! Deduplicates retried puts and deletes that no master sees: those of a standalone node, and those of
//! private blocks.

use std::sync::Arc;

use blockyard_core::{Result, Selector};
use blockyard_master::DedupCache;
use blockyard_net::CallId;
use blockyard_net::messages::CallRecord;
use blockyard_store::{Clock, Key, Node};
use parking_lot::Mutex;

pub(crate) struct LocalCalls {
    cache: Mutex<DedupCache>,
    clock: Arc<Clock>,
}

impl LocalCalls {
    pub(crate) fn new(clock: Arc<Clock>) -> Self {
        Self { cache: Mutex::default(), clock }
    }

    /// Fails if the put `call` has taken effect before and its block is gone.
    pub(crate) fn check_put(&self, call: Option<CallId>, key: Key<'_>, node: &Node) -> Result<()> {
        match call.filter(|_| !node.holds(key)) {
            Some(call) => {
                self.cache.lock().check_put(call, &key.to_block_key()?, false, self.clock.now())
            }
            None => Ok(()),
        }
    }

    pub(crate) fn record_put(&self, call: Option<CallId>) {
        if let Some(call) = call {
            self.cache.lock().insert(
                CallRecord { call, delete_number: None, deleted_count: 0 },
                self.clock.now(),
            );
        }
    }

    /// Returns how many blocks the delete `call` has removed, if it has taken effect before.
    pub(crate) fn get_deleted_count(&self, call: Option<CallId>) -> Option<u64> {
        self.cache.lock().get_result(call?).map(|(_, deleted_count)| deleted_count)
    }

    pub(crate) fn record_delete(
        &self,
        call: Option<CallId>,
        selector: &Selector,
        deleted_count: u64,
    ) {
        // A delete that has done nothing may as well be done by its retry.
        if let Some(call) = call.filter(|call| call.repeated || deleted_count > 0) {
            let mut cache = self.cache.lock();
            cache.record_delete_time(selector, self.clock.now());
            cache.insert(
                CallRecord { call, delete_number: Some(0), deleted_count },
                self.clock.now(),
            );
        }
    }
}
