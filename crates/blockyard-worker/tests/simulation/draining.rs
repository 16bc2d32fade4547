//! Taking a worker out of service.

use blockyard_core::ErrorKind::Unavailable;
use blockyard_core::{Selector, WorkerState};
use blockyard_worker::Membership;
use tokio::task::yield_now;
use tokio::time::sleep;

use crate::cluster::{Cluster, TIMEOUT, eventually, key, kind, level, pattern, simulate};

#[test]
fn a_copy_leaves_a_draining_worker_only_after_another_has_it() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("rdd_0_0", pattern(1, 500_000), level("MEMORY_ONLY_2")).await.unwrap();
        cluster.add('C', "C:1", Membership::default()).await.unwrap();
        while !cluster.drain('A').await.done {
            assert!(cluster.holders("rdd_0_0").len() >= 2);
            tokio::time::advance(TIMEOUT / 10_000).await;
            yield_now().await;
        }
        assert_eq!(cluster.holders("rdd_0_0"), "BC");
    });
}

#[test]
fn a_draining_worker_serves_reads_takes_no_blocks_and_stays_so_across_restarts() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("a", "bytes", level("DURABLE_2")).await.unwrap();
        cluster.drain('A').await;
        cluster.kill_master().await;
        cluster.start_master().await;
        cluster.kill('A').await;
        cluster.restart('A').await.unwrap();
        assert_eq!(kind(cluster.via('A').put("b", "x", level("DURABLE")).await), Some(Unavailable));
        assert_eq!(
            kind(cluster.via('B').put("b", "x", level("DURABLE_2")).await),
            Some(Unavailable)
        );
        assert_eq!(cluster.via('A').get("a").await.unwrap().unwrap(), "bytes");
        assert_eq!(cluster.status().await.workers[0].state, WorkerState::Draining);
    });
}

#[test]
fn a_drain_with_nowhere_to_go_keeps_the_block_and_says_so() {
    simulate(async {
        let cluster = Cluster::start("A").await;
        cluster.via('A').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.drain('A').await;
        sleep(2 * TIMEOUT).await;
        let progress = cluster.drain('A').await;
        assert!(progress.blocks_left == 1 && !progress.done && progress.stuck.is_some());
        cluster.via('A').remove(Selector::Block(key("a"))).await.unwrap();
        assert!(cluster.drain('A').await.done);
    });
}

#[test]
fn a_drain_passes_over_a_failing_peer_and_a_block_that_is_removed_meanwhile() {
    simulate(async {
        let mut cluster = Cluster::start("ABC").await;
        for n in 0..30 {
            cluster
                .via('A')
                .put(&n.to_string(), pattern(n, 50_000), level("DURABLE"))
                .await
                .unwrap();
        }
        cluster.machines[&'B'].fs.break_directory("/data");
        cluster.drain('A').await;
        cluster.via('C').remove(Selector::Block(key("7"))).await.unwrap();
        eventually(async || cluster.drain('A').await.done).await;
        cluster.kill('A').await;
        eventually(async || cluster.status().await.workers.len() == 2).await;
        assert!((0..30).all(|n| cluster.holders(&n.to_string()) == if n == 7 { "" } else { "C" }));
    });
}

#[test]
fn a_drain_waits_for_a_put_that_is_under_way() {
    simulate(async {
        let cluster = Cluster::start("AB").await;
        let mut writer =
            cluster.via('A').0.writer((&key("a")).into(), &level("DURABLE")).await.unwrap();
        writer.write("first".into()).await.unwrap();
        cluster.drain('A').await;
        sleep(TIMEOUT).await;
        assert!(!cluster.drain('A').await.done);
        writer.finish(pattern(1, 4)).await.unwrap();
        eventually(async || cluster.drain('A').await.done).await;
        assert_eq!(cluster.holders("a"), "B");
    });
}
