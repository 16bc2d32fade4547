//! A repeated put compares bytes, and replaces a block only if it has no valid replica.

use std::sync::Arc;

use blockyard_core::ErrorKind::{Conflict, Unavailable};
use blockyard_core::checksum::Digest;
use blockyard_store::ExternalStore;
use blockyard_store::object_store::memory::InMemory;
use bytes::Bytes;
use tokio::time::sleep;

use crate::cluster::{Cluster, TIMEOUT, eventually, key, kind, level, pattern, simulate};

/// Returns two values with one digest: XXH3 ignores bytes 8 to 15 after the start of its default secret.
fn create_colliding_values(prefix_len: usize) -> [Bytes; 2] {
    let values = [b"pay=0001", b"pay=9999"].map(|text| {
        Bytes::from(
            [&pattern(1, prefix_len)[..], &0xb8fe_6c39_23a4_4bbe_u64.to_be_bytes(), text, &[0; 16]]
                .concat(),
        )
    });
    assert_eq!(Digest::of(&values[0]), Digest::of(&values[1]));
    values
}

#[test]
fn different_bytes_with_one_digest_conflict_at_every_level_and_through_every_worker() {
    simulate(async {
        let store = ExternalStore::new(Arc::new(InMemory::new()), "").unwrap();
        let cluster = Cluster::start_with_store("AB", Some(store)).await;
        for level_name in ["MEMORY_ONLY", "MEMORY_AND_DISK", "DISK_ONLY", "DURABLE_2", "EXTERNAL"] {
            for prefix_len in [0, 5 << 16] {
                let [first, second] = create_colliding_values(prefix_len);
                let name = format!("{level_name} {prefix_len}");
                cluster.via('A').put(&name, first.clone(), level(level_name)).await.unwrap();
                for worker in [cluster.via('A'), cluster.via('B')] {
                    assert_eq!(
                        kind(worker.put(&name, second.clone(), level(level_name)).await),
                        Some(Conflict),
                        "{name}"
                    );
                    let mut writer =
                        worker.0.writer((&key(&name)).into(), &level("DURABLE_2")).await.unwrap();
                    writer.write(second.slice(..3)).await.unwrap();
                    assert_eq!(
                        kind(writer.finish(second.slice(3..)).await),
                        Some(Conflict),
                        "{name}"
                    );
                    assert!(
                        worker.put(&name, first.clone(), level(level_name)).await.unwrap().existed
                    );
                    assert!(worker.read(&name).await == Ok(Some(first.clone())));
                }
            }
        }
    });
}

#[test]
fn with_no_replica_left_a_put_of_the_same_digest_stores_its_own_bytes() {
    for (level_name, prefix_len) in
        [("DURABLE", 0), ("MEMORY_AND_DISK", 0), ("MEMORY_AND_DISK", 5 << 16)]
    {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            let [first, second] = create_colliding_values(prefix_len);
            cluster.via('A').put("a", first.clone(), level(level_name)).await.unwrap();
            sleep(TIMEOUT).await;
            cluster.stop('A').await;
            assert_eq!(
                kind(cluster.via('B').put("a", second.clone(), level(level_name)).await),
                Some(Unavailable)
            );
            cluster.restart_master().await;
            sleep(2 * TIMEOUT).await;
            let other_bytes = pattern(2, first.len());
            assert_eq!(
                kind(cluster.via('B').put("a", other_bytes, level(level_name)).await),
                Some(Conflict)
            );
            cluster.via('B').put("a", second.clone(), level(level_name)).await.unwrap();
            cluster.restart('A').await.unwrap();
            assert!(cluster.via('A').read("a").await == Ok(Some(second)));
            assert_eq!(cluster.holders("a"), "B");
        });
    }
}

#[test]
fn a_memory_only_block_of_a_lost_worker_is_absent_and_never_returns_after_a_newer_put() {
    simulate(async {
        let cluster = Cluster::start("AB").await;
        for name in ["replaced", "untouched"] {
            cluster.via('A').put(name, "old", level("MEMORY_ONLY")).await.unwrap();
        }
        cluster.isolate("A:1");
        eventually(async || cluster.via('B').read("replaced").await == Ok(None)).await;
        cluster.via('B').put("replaced", "new", level("MEMORY_ONLY")).await.unwrap();
        cluster.via('B').0.node().drop_from_memory((&key("replaced")).into()).await.unwrap();
        sleep(TIMEOUT).await;
        cluster.heal();
        eventually(async || cluster.via('A').read("untouched").await == Ok(Some("old".into())))
            .await;
        assert_eq!(cluster.via('A').read("replaced").await, Ok(None));
    });
}
