//! A lock for every block name, which takes memory only while it is held.
//!
//! Names are told apart by their 64-bit hash. Two with the same hash would only take turns.

use std::borrow::Cow;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::Key;
use crate::shards::Shards;
use crate::sync::Mutex;

const KEPT_CAPACITY: usize = 64;

/// The locks.
#[derive(Clone, Default)]
pub struct KeyLocks(Arc<Shards<Mutex<Vec<Held>>>>);

struct Held {
    hash: u64,
    /// Made by the first to wait.
    released: Option<Arc<Notify>>,
}

impl KeyLocks {
    pub(crate) fn try_lock(&self, key: Key<'_>) -> Option<KeyGuard<'_>> {
        let hash = key.hash;
        let mut shard = self.0.of(hash).lock();
        shard.iter().all(|held| held.hash != hash).then(|| {
            shard.push(Held { hash, released: None });
            KeyGuard { locks: Some(Cow::Borrowed(self)), hash }
        })
    }

    /// Waits for a name's lock.
    pub async fn lock(&self, key: Key<'_>) -> KeyGuard<'_> {
        loop {
            if let Some(guard) = self.try_lock(key) {
                return guard;
            }
            if let Some(released) = self.released(key) {
                released.await;
            }
        }
    }

    /// If the name is locked, a future that ends when its present holder lets go.
    pub(crate) fn released(&self, key: Key<'_>) -> Option<impl Future<Output = ()> + use<>> {
        let mut shard = self.0.of(key.hash).lock();
        let held = shard.iter_mut().find(|held| held.hash == key.hash)?;
        Some(Arc::clone(held.released.get_or_insert_default()).notified_owned())
    }
}

/// A name's lock, until it is dropped.
pub struct KeyGuard<'a> {
    locks: Option<Cow<'a, KeyLocks>>,
    hash: u64,
}

impl KeyGuard<'_> {
    /// The same lock, for work that may outlive its caller.
    pub(crate) fn into_owned(mut self) -> KeyGuard<'static> {
        let locks = self.locks.take().map(|locks| Cow::Owned(locks.into_owned()));
        KeyGuard { locks, hash: self.hash }
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        let Some(locks) = &self.locks else { return };
        let mut shard = locks.0.of(self.hash).lock();
        let position = shard.iter().position(|held| held.hash == self.hash);
        let held = shard.swap_remove(position.expect("a guard's lock is held"));
        if shard.is_empty() {
            // One eviction can hold the names of a great many small blocks.
            shard.shrink_to(KEPT_CAPACITY);
        }
        drop(shard);
        if let Some(released) = held.released {
            released.notify_waiters();
        }
    }
}
