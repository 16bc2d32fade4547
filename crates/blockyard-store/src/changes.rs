//! The names of the blocks whose state has changed, for whoever reports on the node.
//!
//! Only names are queued. The reporter reads each block's state when its turn comes, so a report is
//! never older than the change that caused it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use blockyard_core::BlockKey;
use tokio::sync::Notify;

use crate::sync::Mutex;

/// A queue of changed blocks. Each change has a position, counted from the node's start.
#[derive(Default)]
pub struct Changes {
    watched: AtomicBool,
    queue: Mutex<Queue>,
    arrived: Notify,
}

#[derive(Default)]
struct Queue {
    keys: VecDeque<BlockKey>,
    /// The position of the last change that has left.
    taken: u64,
}

impl Changes {
    /// Starts or stops queueing, and forgets what is queued.
    pub fn watch(&self, watched: bool) {
        let mut queue = self.queue.lock();
        self.watched.store(watched, SeqCst);
        queue.taken += std::mem::take(&mut queue.keys).len() as u64;
    }

    #[inline]
    pub(crate) fn note_if_watched(&self, key: &BlockKey) {
        if self.watched.load(SeqCst) {
            self.note([key.clone()]);
        }
    }

    /// Queues blocks, and gives the position of the last change.
    pub fn note(&self, keys: impl IntoIterator<Item = BlockKey>) -> u64 {
        let mut queue = self.queue.lock();
        let was_empty = queue.keys.is_empty();
        queue.keys.extend(keys);
        if was_empty && !queue.keys.is_empty() {
            self.arrived.notify_one();
        }
        queue.taken + queue.keys.len() as u64
    }

    /// Takes changes for as long as `fits` agrees, and gives them with the position of the last.
    pub fn take(&self, mut fits: impl FnMut(&BlockKey) -> bool) -> (Vec<BlockKey>, u64) {
        let mut queue = self.queue.lock();
        let count = queue.keys.iter().take_while(|key| fits(key)).count();
        let keys = Vec::from_iter(queue.keys.drain(..count));
        queue.taken += count as u64;
        if queue.keys.is_empty() {
            queue.keys.shrink_to(4096);
        }
        (keys, queue.taken)
    }

    /// Waits until something is queued. There can be one waiter.
    pub async fn wait(&self) {
        while self.queue.lock().keys.is_empty() {
            self.arrived.notified().await;
        }
    }
}
