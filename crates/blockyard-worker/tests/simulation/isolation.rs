//! Waiting calls, unrelated deletes and failing puts do not affect other calls.

use std::sync::Arc;

use blockyard_core::ErrorKind::Unavailable;
use blockyard_core::WorkerState;
use blockyard_worker::Client;
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, TIMEOUT, eventually, key, kind, level, simulate};

#[test]
fn thousands_of_waiting_calls_hold_up_neither_heartbeats_nor_other_calls() {
    for name_count in [1, 4500] {
        simulate(async {
            let cluster = Cluster::start("AB").await;
            let process = Arc::new(());
            let client =
                Client::connect("A:1", cluster.net.port("client:1", &process)).await.unwrap();
            let mut writers = Vec::new();
            for index in 0..name_count {
                writers.push(
                    cluster
                        .via('B')
                        .0
                        .writer((&key(&index.to_string())).into(), &level("MEMORY_ONLY"))
                        .await
                        .unwrap(),
                );
            }
            let mut waiters = JoinSet::new();
            for index in 0..4500 {
                let client = Arc::clone(&client);
                let block = key(&(index % name_count).to_string());
                waiters.spawn(async move {
                    client.put(&block, "x".into(), &level("MEMORY_ONLY")).await
                });
            }
            sleep(TIMEOUT * 3 / 2).await;
            assert!(
                cluster
                    .status()
                    .await
                    .workers
                    .iter()
                    .all(|worker| worker.state == WorkerState::Live)
            );
            let (other_key, options) = (key("other"), level("DURABLE"));
            timeout(TIMEOUT / 10, client.put(&other_key, "x".into(), &options))
                .await
                .unwrap()
                .unwrap();
            for writer in writers {
                writer.finish(Bytes::from("x")).await.unwrap();
            }
            assert!(waiters.join_all().await.into_iter().all(|result| result.unwrap().existed));
        });
    }
}

#[test]
fn any_number_of_unrelated_deletes_do_not_fail_a_slow_put() {
    simulate(async {
        let cluster = Cluster::start("AB").await;
        let worker = cluster.via('A');
        let slow_writer =
            worker.0.writer((&key("slow")).into(), &level("DURABLE_2")).await.unwrap();
        for _ in 0..260 {
            join_all((0..64).map(async |index: u32| {
                worker.put(&index.to_string(), "", level("MEMORY_ONLY")).await.unwrap();
                assert_eq!(worker.remove_block(&index.to_string()).await, Ok(1));
            }))
            .await;
        }
        assert_eq!(slow_writer.finish(Bytes::from("x")).await.unwrap().copies, 2);
    });
}

#[test]
fn the_replicas_of_a_put_that_fails_are_never_read() {
    simulate(async {
        let cluster = Cluster::start("ABC").await;
        cluster.drop_packets("A:1", "C:1");
        let writer = cluster.via('A');
        let reads = "AB".chars().map(async |name| {
            eventually(async || cluster.via(name).holds("a")).await;
            assert!(cluster.via(name).0.get_cached((&key("a")).into()).is_none());
            assert_eq!(cluster.via(name).read("a").await, Ok(None));
        });
        let (result, _) =
            tokio::join!(writer.put("a", "x", level("MEMORY_ONLY_3")), join_all(reads));
        assert_eq!(kind(result), Some(Unavailable));
    });
}
