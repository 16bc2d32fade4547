//! Computes the digests of large persistent replicas that are only in memory.
//!
//! The master needs a block's digest to accept an equal put after the last replica is lost. Computing it
//! during the put would cost a pass over the bytes, so it is done later, and only if the block stays.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use blockyard_core::BlockKey;
use blockyard_store::Node;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

const DIGEST_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct DigestQueue {
    replicas: Mutex<VecDeque<(Instant, BlockKey)>>,
    pushed: Notify,
}

impl DigestQueue {
    pub(super) fn push(&self, key: BlockKey) {
        self.replicas.lock().push_back((Instant::now() + DIGEST_DELAY, key));
        self.pushed.notify_one();
    }

    pub(crate) async fn run(self: Arc<Self>, node: Arc<Node>) {
        loop {
            let Some((due, key)) = self.replicas.lock().pop_front() else {
                self.pushed.notified().await;
                continue;
            };
            sleep_until(due).await;
            if node
                .stat((&key).into())
                .is_ok_and(|replica| replica.is_some_and(|replica| replica.digest.is_none()))
            {
                // This caches the digest and reports it.
                let _ = node.inspect((&key).into()).await;
            }
        }
    }
}
