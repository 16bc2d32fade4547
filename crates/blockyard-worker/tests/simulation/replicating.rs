//! Making copies, and keeping their number.

use std::time::Duration;

use blockyard_core::ErrorKind::{Conflict, Unavailable};
use blockyard_core::Selector;
use blockyard_worker::Membership;
use futures_util::future::join;
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::{Cluster, MEMORY, TIMEOUT, eventually, key, kind, level, pattern, simulate};

#[test]
fn the_same_name_goes_to_the_same_workers_and_others_elsewhere() {
    simulate(async {
        let (cluster, mut choices) =
            (Cluster::start("ABCDE").await, std::collections::HashSet::new());
        for name in (0..40).map(|n| n.to_string()) {
            let mut chosen = Vec::new();
            for _ in 0..2 {
                cluster.via('A').put(&name, "x", level("MEMORY_ONLY_3")).await.unwrap();
                chosen.push(cluster.holders(&name));
                cluster.via('B').remove(Selector::Block(key(&name))).await.unwrap();
            }
            assert_eq!(chosen[0], chosen[1]);
            choices.extend(chosen);
        }
        assert!(choices.len() > 3);
    });
}

#[test]
fn a_put_with_too_few_workers_fails_or_is_topped_up_later() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        let worker = cluster.via('A');
        assert_eq!(kind(worker.put("a", "x", level("DURABLE_3")).await), Some(Unavailable));
        assert_eq!(cluster.holders("a"), "");
        assert_eq!(
            worker.put("a", "x", level("DURABLE_3").with_min_copies(2)).await.unwrap().copies,
            2
        );
        assert_eq!(cluster.status().await.under_replicated, 1);
        cluster.add('C', "C:1", Membership::default()).await.unwrap();
        assert_eq!(worker.put("b", "x", level("DURABLE_3")).await.unwrap().copies, 3);
        eventually(async || {
            cluster.holders("a") == "ABC" && cluster.status().await.under_replicated == 0
        })
        .await;
    });
}

#[test]
fn a_peer_that_refuses_is_replaced_and_not_tried_again() {
    simulate(async {
        let cluster = Cluster::start("ABC").await;
        cluster.net.0.lock().refusing.insert("B:1".into());
        for name in (0..20).map(|n| n.to_string()) {
            cluster.via('A').put(&name, "x", level("DURABLE_2")).await.unwrap();
            assert_eq!(cluster.holders(&name), "AC");
        }
        assert_eq!(cluster.dialled_by('A').matches('B').count(), 1);
    });
}

#[test]
fn a_put_gives_up_after_its_limit_of_failures_and_leaves_nothing() {
    simulate(async {
        let mut cluster = Cluster::start("BCDE").await;
        cluster
            .add('A', "A:1", Membership { replication_failures: 1, ..Membership::default() })
            .await
            .unwrap();
        cluster.net.0.lock().refusing.extend("BCDE".chars().map(|name| format!("{name}:1")));
        assert_eq!(
            kind(cluster.via('A').put("a", "x", level("DURABLE_2")).await),
            Some(Unavailable)
        );
        let tried = cluster.dialled_by('A').into_bytes();
        assert!(tried.len() == 2 && tried[0] != tried[1]);
        assert_eq!([cluster.holders("a"), cluster.listed("a").await], ["", ""]);
    });
}

#[test]
fn a_peer_that_dies_during_a_stream_is_replaced_from_the_first_copy() {
    simulate(async {
        let (mut cluster, bytes) = (Cluster::start("ABC").await, pattern(1, 6_000_000));
        let mut writer =
            cluster.via('A').0.writer((&key("a")).into(), &level("DURABLE_2")).await.unwrap();
        writer.write(bytes.slice(..3_000_000)).await.unwrap();
        cluster.kill(cluster.dialled_by('A').pop().unwrap()).await;
        assert_eq!(writer.finish(bytes.slice(3_000_000..)).await.unwrap().copies, 2);
        cluster.kill('A').await;
        assert!(cluster.running().next().unwrap().1.get("a").await.unwrap().unwrap() == bytes);
    });
}

#[test]
fn a_put_that_is_cancelled_or_whose_worker_dies_while_a_copy_is_held_up_leaves_nothing() {
    for dies in [false, true] {
        simulate(async {
            let mut cluster = Cluster::start("ABC").await;
            let worker = cluster.via('A');
            worker.put("warm", "x", level("DURABLE_3")).await.unwrap();
            cluster.isolate("C:1");
            let mut put = Box::pin(worker.put("a", "x", level("DURABLE_3")));
            assert!(timeout(Duration::from_millis(100), &mut put).await.is_err());
            assert_eq!(cluster.holders("a"), "AB");
            if dies {
                cluster.kill('A').await;
                cluster.launch('A');
            }
            drop(put);
            sleep(Duration::from_millis(100)).await;
            cluster.heal();
            sleep(TIMEOUT).await;
            assert_eq!([cluster.holders("a"), cluster.listed("a").await], ["", ""]);
        });
    }
}

#[test]
fn of_two_writers_with_different_bytes_on_different_workers_one_wins() {
    simulate(async {
        let cluster = Cluster::start("ABC").await;
        let [a, b] = ['A', 'B'].map(|name| cluster.via(name));
        let (first, second) = join(
            a.put("a", "from A", level("DURABLE_2")),
            b.put("a", "from B", level("DURABLE_2")),
        )
        .await;
        let winner = if first.is_ok() { "from A" } else { "from B" };
        assert_eq!(Vec::from_iter([kind(first), kind(second)].into_iter().flatten()), [Conflict]);
        for (_, worker) in cluster.running() {
            assert_eq!(worker.get("a").await.unwrap().unwrap(), winner);
        }
    });
}

#[test]
fn a_block_gets_its_copies_back_after_each_loss_and_sheds_them_when_workers_return() {
    simulate(async {
        let mut cluster = Cluster::start("ABCDEFGHIJ").await;
        cluster.via('A').put("rdd_0_0", pattern(1, 1_500_000), level("DURABLE_3")).await.unwrap();
        let lost = Vec::from_iter(cluster.holders("rdd_0_0").chars().take(2));
        for &worker in &lost {
            cluster.kill(worker).await;
            eventually(async || cluster.holders("rdd_0_0").len() == 3).await;
        }
        for worker in lost {
            cluster.restart(worker).await.unwrap();
        }
        eventually(async || cluster.listed("rdd_0_0").await.len() == 3).await;
        assert_eq!(cluster.holders("rdd_0_0"), cluster.listed("rdd_0_0").await);
        cluster.via('A').remove(Selector::Block(key("rdd_0_0"))).await.unwrap();
        assert!(cluster.running().all(|(_, it)| it.0.node().usage().unwrap().memory_used == 0));
    });
}

#[test]
fn copies_lost_with_a_disk_are_made_again_at_the_rate_that_is_allowed() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        for n in 0..20 {
            cluster
                .via('A')
                .put(&n.to_string(), pattern(n, 100_000), level("DURABLE_2"))
                .await
                .unwrap();
        }
        cluster.kill('B').await;
        let start = Instant::now();
        cluster
            .add('B', "B:1", Membership { repair_rate: 100_000, ..Membership::default() })
            .await
            .unwrap();
        eventually(async || cluster.via('B').0.node().usage().unwrap().blocks == 20).await;
        assert!((19..22).contains(&start.elapsed().as_secs()));
    });
}

#[test]
fn repair_neither_restores_an_evicted_copy_nor_drops_a_block() {
    simulate(async {
        let (mut cluster, half) = (Cluster::start("AB").await, pattern(1, MEMORY * 3 / 5));
        cluster.via('A').put("evicted", "x", level("MEMORY_ONLY_2")).await.unwrap();
        cluster.via('B').0.node().drop_from_memory((&key("evicted")).into()).await.unwrap();
        sleep(2 * TIMEOUT).await;
        assert_eq!(
            (cluster.holders("evicted"), cluster.status().await.under_replicated),
            ("A".into(), 0)
        );

        cluster.via('A').put("large", half.clone(), level("MEMORY_ONLY_2")).await.unwrap();
        cluster.add('C', "C:1", Membership::default()).await.unwrap();
        cluster.via('C').put("resident", half, level("MEMORY_ONLY")).await.unwrap();
        cluster.kill('B').await;
        sleep(10 * TIMEOUT).await;
        assert_eq!([cluster.holders("large"), cluster.holders("resident")], ["A", "C"]);
        cluster.via('C').remove(Selector::Block(key("resident"))).await.unwrap();
        eventually(async || cluster.holders("large") == "AC").await;
    });
}

#[test]
fn an_extra_copy_is_kept_while_the_other_is_damaged() {
    simulate(async {
        let (mut cluster, bytes) = (Cluster::start("ABC").await, pattern(1, 1000));
        cluster.via('A').put("a", bytes.clone(), level("DURABLE_2")).await.unwrap();
        cluster.kill('A').await;
        eventually(async || cluster.holders("a") == "BC").await;
        ['B', 'C'].into_iter().for_each(|worker| cluster.damage(worker, 900));
        cluster.restart('A').await.unwrap();
        sleep(10 * TIMEOUT).await;
        assert_eq!(cluster.holders("a").len(), 2);
        for (_, worker) in cluster.running().filter(|(_, worker)| worker.holds("a")) {
            assert!(!worker.0.node().inspect((&key("a")).into()).await.unwrap().unwrap().0.damaged);
        }
    });
}
