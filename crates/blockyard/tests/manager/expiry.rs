//! Times to live across restarts, copies and the external store.

use std::path::Path;
use std::time::Duration;

use blockyard::{Codec, ExternalStore, PutOptions, Scope, StorageLevel as Level};
use tempfile::TempDir;

use crate::support::{Cluster, builder, copies, eventually, pattern, usage};

const SHORT: Duration = Duration::from_millis(1500);
const HOUR: Duration = Duration::from_secs(3600);

fn files_under(directory: &Path) -> usize {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.map(|path| if path.is_dir() { files_under(&path) } else { 1 }).sum()
}

#[tokio::test]
async fn expiries_hold_across_a_restart_and_so_does_a_longer_life() {
    for leads in [false, true] {
        let directory = TempDir::new().unwrap();
        let open = async || {
            let builder = builder(&directory).access(blockyard::Access::Insecure);
            if leads { builder.lead(Default::default()) } else { builder }.open().await.unwrap()
        };
        let yard = open().await;
        let living = |ttl| PutOptions::from(Level::MEMORY_AND_DISK).with_ttl(ttl);
        yard.put_with("extended", "a", PutOptions::default().with_ttl(SHORT)).await.unwrap();
        yard.put_with("extended", "a", living(HOUR)).await.unwrap();
        yard.put_with("short", "b", living(SHORT)).await.unwrap();
        let [extended, short] = &yard.list("").await.unwrap()[..] else { panic!() };
        yard.close().await.unwrap();

        eventually(async || short.expiry.unwrap().has_passed()).await;
        let yard = open().await;
        assert!(yard.get("short").await.unwrap().is_none());
        assert_eq!(yard.stat("extended").await.unwrap().unwrap().expiry, extended.expiry);
        eventually(async || usage(&yard).await.blocks == 1).await;
    }
}

#[tokio::test]
async fn every_copy_has_the_blocks_expiry_also_after_a_drain() {
    let cluster = Cluster::start(3).await;
    let [a, b, _] = &cluster.workers[..] else { panic!() };
    let living = |ttl| PutOptions::from(copies(Level::DURABLE, 2)).with_ttl(ttl);
    b.put_with("extended", "x", living(SHORT)).await.unwrap();
    assert_eq!(a.put_with("extended", "x", living(HOUR)).await.unwrap().copies, 2);
    b.put_with("short", "y", living(SHORT)).await.unwrap();
    a.drain("B", drop).await.unwrap();

    let held = || cluster.workers.iter().map(|it| it.own_usage().unwrap().1.blocks).sum::<u64>();
    eventually(async || held() == 2 && a.status().await.unwrap().blocks == 1).await;
    for worker in [a, &cluster.workers[2]] {
        assert!(worker.scope(Scope::Local).get("extended").await.unwrap().is_some());
        assert!(worker.get("short").await.unwrap().is_none());
    }
    assert_eq!(a.status().await.unwrap().under_replicated, 0);
}

#[tokio::test]
async fn an_object_is_deleted_at_its_expiry_which_an_equal_put_can_postpone() {
    let (directory, bucket) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let open = async || {
        let store = ExternalStore::open_url(&format!("file://{}", bucket.path().display()), false);
        builder(&directory).external(store.unwrap()).open().await.unwrap()
    };
    let (yard, bytes) = (open().await, pattern("a", 200_000));
    let living = |ttl| PutOptions::from(Level::EXTERNAL).with_ttl(ttl);
    yard.put_with("extended", bytes.clone(), living(SHORT).with_codec(Codec::Lz4)).await.unwrap();
    yard.put_with("extended", bytes.clone(), PutOptions::default().with_ttl(HOUR)).await.unwrap();
    yard.put_with("short", "b", living(SHORT)).await.unwrap();
    assert!(yard.get("short").await.unwrap().is_some());
    eventually(async || files_under(&bucket.path().join("blocks-1")) == 1).await;
    assert!(yard.get("short").await.unwrap().is_none());

    yard.put_with("while down", "c", living(SHORT)).await.unwrap();
    yard.close().await.unwrap();
    let yard = open().await;
    eventually(async || files_under(&bucket.path().join("blocks-1")) == 1).await;
    assert_eq!(*yard.get("extended").await.unwrap().unwrap(), *bytes);
}

#[tokio::test]
async fn a_temporary_block_ends_with_its_store_and_is_not_written_at_a_stop() {
    let directory = TempDir::new().unwrap();
    let yard = builder(&directory).open().await.unwrap();
    for level in [Level::MEMORY_AND_DISK, Level::DURABLE] {
        yard.put_with(level.to_string(), "x", PutOptions::from(level).temporary()).await.unwrap();
        assert!(yard.get(level.to_string()).await.unwrap().is_some());
    }
    yard.close().await.unwrap();
    let yard = builder(&directory).open().await.unwrap();
    assert!(yard.list("").await.unwrap().is_empty());
    eventually(async || usage(&yard).await.disk_used == 0).await;
    assert_eq!(usage(&yard).await.counters.expired, 1);
}

#[tokio::test]
async fn a_longer_life_through_another_worker_leaves_one_copy_and_holds_up_no_drain() {
    let cluster = Cluster::start(2).await;
    let [a, b] = &cluster.workers[..] else { panic!() };
    let held = || Vec::from_iter(cluster.workers.iter().map(|it| it.own_usage().unwrap().1.blocks));
    a.put_with("a", "x", PutOptions::default().with_ttl(HOUR)).await.unwrap();
    b.put("a", "x").await.unwrap();
    eventually(async || held() == [0, 1]).await;
    a.put_with("b", "x", PutOptions::default().with_ttl(HOUR)).await.unwrap();
    b.put("b", "x").await.unwrap();
    a.drain("B", drop).await.unwrap();
    assert_eq!(held(), [2, 0]);
    assert!(a.list("").await.unwrap().iter().all(|block| block.expiry.is_none()));
}

#[tokio::test]
async fn a_longer_life_holds_if_the_block_is_spilled_during_the_put() {
    let directory = TempDir::new().unwrap();
    let yard = builder(&directory).open().await.unwrap();
    yard.put_with("a", "x", PutOptions::default().with_ttl(HOUR)).await.unwrap();
    let mut writer = yard.writer("a", PutOptions::default()).await.unwrap();
    assert!(yard.drop_from_memory("a").await.unwrap().is_some());
    writer.write("x").await.unwrap();
    writer.finish().await.unwrap();
    assert_eq!(yard.stat("a").await.unwrap().unwrap().expiry, None);
}

#[tokio::test]
async fn an_equal_puts_time_to_live_starts_with_its_first_byte() {
    let directory = TempDir::new().unwrap();
    let (yard, living) =
        (builder(&directory).open().await.unwrap(), PutOptions::default().with_ttl(SHORT));
    yard.put_with("a", "x", living.clone()).await.unwrap();
    let mut writer = yard.writer("a", living).await.unwrap();
    let at_opening = blockyard::Lifetime::For(SHORT).expiry();
    eventually(async || at_opening.has_passed()).await;
    writer.write("x").await.unwrap();
    writer.finish().await.unwrap();
    assert!(yard.get("a").await.unwrap().is_some());
}
