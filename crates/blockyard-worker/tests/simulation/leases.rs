//! Leases rest on time and quorums, never on a connection error.

use std::time::Duration;

use blockyard_core::ErrorKind::Unavailable;
use blockyard_core::WorkerState;
use blockyard_net::messages::Forget;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, MASTER, TIMEOUT, eventually, kind, level, simulate};

#[test]
fn a_worker_that_cannot_reach_the_master_serves_no_removed_block() {
    let partitions: [fn(&Cluster); 4] = [
        |cluster| cluster.net.reject("A:1", MASTER),
        |cluster| cluster.drop_packets("A:1", MASTER),
        |cluster| cluster.drop_packets(MASTER, "A:1"),
        |cluster| {
            [MASTER, "B:1", "C:1"].into_iter().for_each(|other| cluster.net.reject("A:1", other))
        },
    ];
    for (workers, partition) in ["AB", "ABC"]
        .into_iter()
        .flat_map(|workers| partitions.map(|partition| (workers, partition)))
    {
        simulate(async {
            let cluster = Cluster::start(workers).await;
            cluster.via('A').put("a", "old", level("DURABLE")).await.unwrap();
            partition(&cluster);
            let start = Instant::now();
            assert_eq!(cluster.via('B').remove_block("a").await, Ok(1));
            assert!(start.elapsed() <= TIMEOUT * 11 / 10);
            cluster.via('B').put("a", "new", level("DURABLE")).await.unwrap();
            for _ in 0..20 {
                assert_ne!(cluster.via('A').read("a").await, Ok(Some("old".into())));
                sleep(TIMEOUT / 5).await;
            }
        });
    }
}

#[test]
fn a_majority_without_the_master_keeps_serving_and_blocks_only_deletes_of_its_own_blocks() {
    simulate(async {
        let mut cluster = Cluster::start("ABC").await;
        cluster.via('A').put("a", "old", level("DURABLE")).await.unwrap();
        ["A:1", "B:1"].into_iter().for_each(|address| cluster.net.reject(address, MASTER));
        for _ in 0..2 {
            assert_eq!(cluster.via('C').remove_block("a").await, Err(Unavailable));
            cluster.restart_master().await;
            sleep(2 * TIMEOUT).await;
            assert_eq!(
                kind(cluster.via('C').put("a", "new", level("DURABLE")).await),
                Some(Unavailable)
            );
        }
        assert_eq!(cluster.via('B').read("a").await, Ok(Some("old".into())));
        for name in ["other", "broadcast_1_piece0"] {
            cluster.via('C').put(name, "x", level("DURABLE")).await.unwrap();
            assert_eq!(cluster.via('C').remove_block(name).await, Ok(1));
        }
        cluster.heal();
        eventually(async || cluster.via('A').read("a").await == Ok(None)).await;
    });
}

#[test]
fn a_restarted_master_does_not_reuse_a_name_that_a_partitioned_majority_serves_from_memory() {
    simulate(async {
        let mut cluster = Cluster::start("ABC").await;
        cluster.via('A').put("a", "old", level("MEMORY_ONLY")).await.unwrap();
        sleep(TIMEOUT).await;
        ["A:1", "B:1"].into_iter().for_each(|address| cluster.net.reject(address, MASTER));
        cluster.restart_master().await;
        sleep(3 * TIMEOUT).await;
        assert_eq!(cluster.via('A').read("a").await, Ok(Some("old".into())));
        assert_eq!(
            kind(cluster.via('C').put("a", "new", level("MEMORY_ONLY")).await),
            Some(Unavailable)
        );
        assert_eq!(cluster.via('C').remove_block("a").await, Err(Unavailable));
    });
}

#[test]
fn a_partitioned_majority_that_is_forgotten_hears_of_it_from_its_peers() {
    simulate(async {
        let cluster = Cluster::start("ABC").await;
        cluster.via('A').put("a", "old", level("DURABLE_3")).await.unwrap();
        ["A:1", "B:1"].into_iter().for_each(|address| cluster.net.reject(address, MASTER));
        sleep(2 * TIMEOUT).await;
        for name in ['A', 'B'] {
            cluster.ask_master(Forget { worker: name.into() }).await.unwrap();
        }
        assert_eq!(cluster.via('C').remove_block("a").await, Ok(1));
        for name in ['B', 'A'] {
            assert_eq!(cluster.via(name).read("a").await, Err(Unavailable), "{name}");
        }
    });
}

#[test]
fn a_lease_is_waited_out_under_the_timeout_with_which_it_was_granted() {
    for workers in ["A", "AB"] {
        simulate(async {
            let mut cluster = Cluster::start(workers).await;
            cluster.via('A').put("a", "old", level("DURABLE")).await.unwrap();
            sleep(TIMEOUT).await;
            cluster.isolate("A:1");
            cluster.timing.worker_timeout = Duration::from_millis(200);
            cluster.restart_master().await;
            cluster.add('C', "C:1", Default::default()).await.unwrap();
            eventually(async || cluster.via('C').remove_block("a").await.is_ok()).await;
            assert_eq!(cluster.via('A').read("a").await, Err(Unavailable));
        });
    }
}

#[test]
fn workers_that_died_long_ago_count_for_nothing() {
    simulate(async {
        let mut cluster = Cluster::start("ABCDEFG").await;
        for name in "DEFG".chars() {
            cluster.kill(name).await;
            sleep(2 * TIMEOUT).await;
        }
        cluster.restart_master().await;
        eventually(async || cluster.via('C').put("a", "x", level("DURABLE_3")).await.is_ok()).await;
        cluster.isolate("C:1");
        assert_eq!(cluster.via('A').remove_block("a").await, Ok(1));

        cluster.via('A').put("b", "x", level("DURABLE")).await.unwrap();
        sleep(TIMEOUT).await;
        cluster.kill_master().await;
        sleep(10 * TIMEOUT).await;
        assert_eq!(cluster.via('B').read("b").await, Ok(Some("x".into())));
    });
}

#[test]
fn a_clean_stop_ends_the_lease_at_once_and_forget_ends_it_without_a_quorum() {
    simulate(async {
        let mut cluster = Cluster::start("ABCD").await;
        cluster.via('D').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.via('A').put("b", "x", level("DURABLE")).await.unwrap();
        cluster.stop('D').await;
        let start = Instant::now();
        assert_eq!(cluster.via('C').remove_block("a").await, Ok(1));
        assert!(start.elapsed() < TIMEOUT / 10);

        sleep(TIMEOUT).await;
        ["A:1", "B:1"].into_iter().for_each(|address| cluster.isolate(address));
        assert_eq!(cluster.via('C').remove_block("b").await, Err(Unavailable));
        assert_eq!(cluster.status().await.workers[0].state, WorkerState::Lost);
        cluster.ask_master(Forget { worker: "A".into() }).await.unwrap();
        cluster.via('C').put("b", "new", level("DURABLE")).await.unwrap();
    });
}
