//! One suite for every [`BlockStore`].

use blockyard_core::{ErrorKind, Evicted, Fate};
use blockyard_store::object_store::memory::InMemory;
use blockyard_store::{BlockStore, DiskStore, ExternalStore, MemoryStore};

use crate::support::{block_key, pattern};

const LIMIT: u64 = 8 << 20;

async fn holds_blocks_until_they_are_removed(store: &impl BlockStore) {
    let lens = [0, 1, 32, 65_535, 65_536, 65_537, 1 << 20];
    for len in lens {
        let (key, bytes) = (block_key(&format!("a/../{len}")), pattern(1, len));
        assert_eq!(store.contains(&key).await, Ok(false));
        let result = store.put(&key, bytes.clone()).await.unwrap();
        assert_eq!((result.size, result.existed), (len as u64, false));
        assert_eq!(store.get(&key).await.unwrap().unwrap().into_bytes(), bytes);
        assert_eq!(store.size(&key).await, Ok(Some(len as u64)));
    }
    let key = block_key("a/../32");
    assert_eq!([store.remove(&key).await, store.remove(&key).await], [Ok(true), Ok(false)]);
    assert!(store.get(&key).await.unwrap().is_none());
    assert_eq!(store.size(&key).await, Ok(None));
    assert_eq!([store.clear().await, store.clear().await], [Ok(lens.len() as u64 - 1), Ok(0)]);
}

async fn never_changes_a_block(store: &impl BlockStore) {
    let key = block_key("a");
    store.put(&key, pattern(1, 100)).await.unwrap();
    assert!(store.put(&key, pattern(1, 100)).await.unwrap().existed);
    assert_eq!(store.put(&key, pattern(2, 100)).await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(*store.get(&key).await.unwrap().unwrap(), pattern(1, 100));
    store.clear().await.unwrap();
}

async fn refuses_a_block_over_its_budget(store: &impl BlockStore) {
    store.put(&block_key("small"), pattern(1, 100)).await.unwrap();
    let refused = store.put(&block_key("large"), pattern(1, LIMIT as usize + 1)).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::NoSpace);
    assert_eq!(store.clear().await, Ok(1));
}

async fn suite(store: &impl BlockStore) {
    holds_blocks_until_they_are_removed(store).await;
    never_changes_a_block(store).await;
    refuses_a_block_over_its_budget(store).await;
}

#[tokio::test]
async fn the_memory_store_is_a_block_store() {
    let store = MemoryStore::new(LIMIT).unwrap();
    suite(&store).await;
    assert_eq!(store.used(), 0);
}

#[tokio::test]
async fn the_disk_store_is_a_block_store() {
    let directory = tempfile::tempdir().unwrap();
    let store = DiskStore::open(&[directory.path().into()], LIMIT).unwrap();
    suite(&store).await;
    assert_eq!(store.used(), 0);
}

/// It has no budget to exceed.
#[tokio::test]
async fn the_external_store_is_a_block_store() {
    let store = ExternalStore::new(std::sync::Arc::new(InMemory::new()), "some/prefix").unwrap();
    holds_blocks_until_they_are_removed(&store).await;
    never_changes_a_block(&store).await;
}

#[tokio::test]
async fn a_full_memory_store_drops_its_coldest_block_and_says_so() {
    let store = MemoryStore::new(1_000_000).unwrap();
    for name in ["a", "b"] {
        store.put(&block_key(name), pattern(1, 400_000)).await.unwrap();
    }
    store.get(&block_key("a")).await.unwrap();
    let result = store.put(&block_key("c"), pattern(1, 400_000)).await.unwrap();
    assert_eq!(result.evicted, [Evicted { key: block_key("b"), fate: Fate::Dropped }]);
}
