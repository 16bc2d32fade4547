//! The identity and the ownership of the external store.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::ErrorKind::{Conflict, Corrupt, Invalid, Unavailable};
use blockyard_store::ExternalStore;
use blockyard_store::object_store::memory::InMemory;
use blockyard_store::object_store::path::Path;
use blockyard_store::object_store::{ObjectStore, ObjectStoreExt};
use bytes::Bytes;
use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, TIMEOUT, eventually, key, kind, level, simulate};

#[derive(Default)]
struct Bucket(Arc<InMemory>);

impl Bucket {
    fn open(&self) -> Option<ExternalStore> {
        Some(ExternalStore::new(self.0.clone(), "").unwrap())
    }

    async fn list_blocks(&self) -> Vec<Path> {
        self.0
            .list(Some(&"blocks-1".into()))
            .map_ok(|object| object.location)
            .try_collect()
            .await
            .unwrap()
    }

    async fn find_object(&self, name: &str) -> Path {
        let hash = format!("{:016x}", key(name).stable_hash());
        self.list_blocks().await.into_iter().find(|path| path.as_ref().contains(&hash)).unwrap()
    }

    async fn read(&self, path: &Path) -> Bytes {
        self.0.get(path).await.unwrap().bytes().await.unwrap()
    }
}

#[test]
fn a_second_cluster_is_refused_while_the_first_is_alive_and_takes_over_after_it() {
    simulate(async {
        let bucket = Bucket::default();
        let mut first = Cluster::start_with_store("A", bucket.open()).await;
        first.via('A').put("a", "first", level("EXTERNAL")).await.unwrap();
        let mut second = Cluster::start("").await;
        second.kill_master().await;
        second.external = bucket.open();
        assert_eq!(kind(second.try_start_master().await), Some(Conflict));
        assert_eq!(first.via('A').read("a").await, Ok(Some("first".into())));

        // A killed process releases nothing.
        let owner_record =
            bucket.0.list_with_delimiter(None).await.unwrap().objects.remove(0).location;
        first.kill_master().await;
        bucket.0.put(&owner_record, "last renewal".into()).await.unwrap();
        let start = Instant::now();
        second.start_master().await;
        second.add_default('B').await;
        eventually(async || second.via('B').read("a").await != Err(Unavailable)).await;
        assert!((Duration::from_secs(15)..Duration::from_secs(30)).contains(&start.elapsed()));
        assert_eq!(second.via('B').read("a").await, Ok(Some("first".into())));
        second.via('B').put("b", "second", level("EXTERNAL")).await.unwrap();
        assert_eq!(kind(first.try_start_master().await), Some(Conflict));

        second.kill_master().await;
        first.start_master().await;
        eventually(async || first.via('A').read("b").await == Ok(Some("second".into()))).await;
    });
}

#[test]
fn an_empty_or_foreign_store_is_not_written_to_and_the_right_one_restores_service() {
    for is_foreign in [false, true] {
        simulate(async {
            let (bucket, wrong_bucket) = (Bucket::default(), Bucket::default());
            if is_foreign {
                let other = Cluster::start_with_store("A", wrong_bucket.open()).await;
                other.via('A').put("a", "foreign", level("EXTERNAL")).await.unwrap();
            }
            let wrong_blocks = wrong_bucket.list_blocks().await;
            let mut cluster = Cluster::start_with_store("A", bucket.open()).await;
            cluster.via('A').put("a", "own", level("EXTERNAL")).await.unwrap();
            for (store, is_right) in [(wrong_bucket.open(), false), (bucket.open(), true)] {
                cluster.stop('A').await;
                cluster.external = store.clone();
                cluster.machines.get_mut(&'A').unwrap().membership.external = store;
                cluster.restart_master().await;
                cluster.restart('A').await.unwrap();
                sleep(10 * TIMEOUT).await;
                let worker = cluster.via('A');
                assert_eq!(
                    worker.read("a").await,
                    if is_right {
                        Ok(Some("own".into()))
                    } else {
                        Err(if is_foreign { Corrupt } else { Unavailable })
                    }
                );
                assert_eq!(
                    kind(worker.put("b", "x", level("EXTERNAL")).await),
                    (!is_right).then_some(Unavailable)
                );
                worker.put("local", "x", level("DURABLE")).await.unwrap();
                assert_eq!(wrong_bucket.list_blocks().await, wrong_blocks);
            }
        });
    }
}

#[test]
fn a_master_on_an_empty_directory_does_not_take_the_store_from_its_cluster() {
    simulate(async {
        let bucket = Bucket::default();
        let mut cluster = Cluster::start_with_store("A", bucket.open()).await;
        cluster.via('A').put("a", "x", level("EXTERNAL")).await.unwrap();
        let list_owners = async || {
            Vec::from_iter(
                bucket
                    .0
                    .list_with_delimiter(None)
                    .await
                    .unwrap()
                    .objects
                    .into_iter()
                    .map(|object| object.location),
            )
        };
        let owners = list_owners().await;
        cluster.kill_master().await;
        cluster.master_fs.remove_directory(crate::cluster::DIRECTORY);
        cluster.start_master().await;
        sleep(10 * TIMEOUT).await;
        assert_eq!(list_owners().await, owners);
    });
}

#[test]
fn a_worker_that_sees_another_store_than_its_master_acknowledges_no_upload() {
    simulate(async {
        let (bucket, other_bucket) = (Bucket::default(), Bucket::default());
        let mut cluster = Cluster::start_with_store("", bucket.open()).await;
        cluster.external = other_bucket.open();
        cluster.add_default('A').await;
        assert_eq!(kind(cluster.via('A').put("a", "x", level("EXTERNAL")).await), Some(Invalid));
        assert_eq!(cluster.via('A').read("a").await, Ok(None));
        assert_eq!(other_bucket.list_blocks().await, []);
    });
}

#[test]
fn the_object_of_a_removed_block_is_deleted_again_if_it_reappears() {
    simulate(async {
        let bucket = Bucket::default();
        let mut cluster = Cluster::start_with_store("AB", bucket.open()).await;
        cluster.via('A').put("a", "x", level("EXTERNAL")).await.unwrap();
        cluster.via('B').read("a").await.unwrap();
        let path = bucket.find_object("a").await;
        let bytes = bucket.read(&path).await;
        assert_eq!(cluster.via('A').remove_block("a").await, Ok(1));
        sleep(TIMEOUT).await;
        bucket.0.put(&path, bytes.into()).await.unwrap();
        assert_eq!(cluster.via('B').read("a").await, Ok(None));
        cluster.restart_master().await;
        eventually(async || bucket.list_blocks().await.is_empty()).await;
        assert_eq!(cluster.via('B').read("a").await, Ok(None));
    });
}

#[test]
fn an_object_with_a_corrupt_header_affects_only_its_own_block() {
    for is_new_cluster in [false, true] {
        simulate(async {
            let bucket = Bucket::default();
            let mut cluster = Cluster::start_with_store("A", bucket.open()).await;
            for name in ["bad", "good"] {
                cluster.via('A').put(name, "x", level("EXTERNAL")).await.unwrap();
            }
            bucket.0.put(&bucket.find_object("bad").await, "corrupt".into()).await.unwrap();
            cluster.kill_master().await;
            if is_new_cluster {
                cluster = Cluster::start_with_store("A", bucket.open()).await;
            } else {
                cluster.start_master().await;
            }
            sleep(TIMEOUT).await;
            let worker = cluster.via('A');
            assert_eq!(worker.read("bad").await, Err(Corrupt));
            assert_eq!(worker.read("good").await, Ok(Some("x".into())));
            assert_eq!(worker.read("unknown").await, Ok(None));
            assert_eq!(
                kind(worker.put("bad", "y", level("EXTERNAL")).await),
                Some(if is_new_cluster { Corrupt } else { Conflict })
            );
            if is_new_cluster {
                assert_eq!(worker.remove_block("bad").await, Ok(1));
            }
            worker.put("bad", "x", level("EXTERNAL")).await.unwrap();
            assert_eq!(worker.read("bad").await, Ok(Some("x".into())));
            eventually(async || bucket.list_blocks().await.len() == 2).await;
        });
    }
}

#[test]
fn taking_over_a_store_deletes_neither_of_two_blocks_with_one_name() {
    simulate(async {
        let bucket = Bucket::default();
        let mut cluster = Cluster::start("A").await;
        cluster.via('A').put("a", "own", level("DURABLE")).await.unwrap();
        let previous = Cluster::start_with_store("A", bucket.open()).await;
        previous.via('A').put("a", "foreign", level("EXTERNAL")).await.unwrap();
        drop(previous);
        cluster.external = bucket.open();
        cluster.stop('A').await;
        cluster.machines.get_mut(&'A').unwrap().membership.external = bucket.open();
        cluster.restart_master().await;
        cluster.restart('A').await.unwrap();
        sleep(10 * TIMEOUT).await;
        assert_eq!(cluster.via('A').read("a").await, Ok(Some("own".into())));
        assert_eq!(bucket.list_blocks().await.len(), 1);
    });
}
