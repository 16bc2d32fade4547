//! It measures its process, so it has one to itself.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{App, CopyStatus, Selector, StorageLevel};
use blockyard_store::{Key, Node, Settings};
use bytes::Bytes;

const BUDGET: u64 = 96 << 20;
/// The freed pages that are kept for reuse, and the fragments that are not charged.
const OVERHEAD: u64 = 32 << 20;
const LARGE_LEN: u64 = 1 << 20;

fn get_resident_len() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<u64>().unwrap() << 10
}

async fn put_block(node: &Node, name: String, bytes: Bytes) {
    node.put(Key::new(&App::default(), &name), bytes, &StorageLevel::MEMORY_ONLY.into())
        .await
        .unwrap();
}

/// Lets the background work run. The runtime's clock is paused, so it takes no time.
async fn advance_time() {
    tokio::time::sleep(Duration::from_secs(30)).await;
}

async fn fill_with_large_blocks(node: &Node) {
    for index in 0..2 * BUDGET / LARGE_LEN {
        let mut buffer = node.buffer(LARGE_LEN).unwrap();
        buffer.fill(1);
        put_block(node, format!("large {index}"), Bytes::from_owner(buffer)).await;
    }
    advance_time().await;
}

#[tokio::test(start_paused = true)]
async fn large_blocks_do_not_come_on_top_of_removed_small_ones() {
    let directory = tempfile::tempdir().unwrap();
    let node =
        Node::open(Settings { memory: Some(BUDGET), ..Settings::new(directory.path()) }).unwrap();
    tokio::spawn(Arc::clone(&node).keep_expiring());
    let limit = get_resident_len() + BUDGET + OVERHEAD;
    let mut pins = Vec::new();
    for index in (0..).take_while(|_| node.usage().unwrap().memory_used < BUDGET / 10 * 9) {
        put_block(&node, index.to_string(), vec![1; 600].into()).await;
        if index % 8 == 0 {
            pins.extend(node.get_cached(Key::new(&App::default(), &index.to_string())));
        }
    }

    let is_unpinned = |status: &CopyStatus| status.id.as_str().parse::<u64>().unwrap() % 8 != 0;
    node.remove_if(&Selector::Everything, is_unpinned).await.unwrap();
    advance_time().await;
    fill_with_large_blocks(&node).await;
    assert!(get_resident_len() < limit, "with fragments: {} >= {limit}", get_resident_len());

    pins.clear();
    node.remove(&Selector::Everything).await.unwrap();
    advance_time().await;
    fill_with_large_blocks(&node).await;
    assert!(get_resident_len() < limit, "without fragments: {} >= {limit}", get_resident_len());
    assert!(node.usage().unwrap().blocks * LARGE_LEN > BUDGET / 10 * 9);

    // Each of these blocks has an app, and so a part of the index, to itself.
    node.remove(&Selector::Everything).await.unwrap();
    for index in 0..BUDGET / 500 {
        let app = App::new(&index.to_string()).unwrap();
        node.put(Key::new(&app, "a"), Bytes::new(), &StorageLevel::MEMORY_ONLY.into())
            .await
            .unwrap();
    }
    assert!(get_resident_len() < limit, "with many apps: {} >= {limit}", get_resident_len());
}
