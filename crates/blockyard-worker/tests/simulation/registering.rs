//! What the master knows of its workers, and what it rebuilds.

use blockyard_core::ErrorKind::{Conflict, Unavailable};
use blockyard_core::{Placement, Selector, WorkerState};
use blockyard_net::messages::{Coded, Stat};
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, MEMORY, TIMEOUT, eventually, key, kind, level, pattern, simulate};

#[test]
fn a_worker_that_was_lost_registers_again_with_all_its_blocks() {
    simulate(async {
        let cluster = Cluster::start("AB").await;
        cluster.via('A').put("a", "bytes", level("MEMORY_ONLY")).await.unwrap();
        cluster.isolate("A:1");
        eventually(async || cluster.status().await.workers[0].state == WorkerState::Lost).await;
        cluster.heal();
        eventually(async || cluster.via('A').put("b", "bytes", level("MEMORY_ONLY")).await.is_ok())
            .await;
        assert_eq!(cluster.via('B').get("a").await.unwrap().unwrap(), "bytes");
        assert_eq!(cluster.status().await.blocks, 2);
    });
}

#[test]
fn a_restarted_worker_is_listed_only_with_what_it_still_has() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        cluster.via('A').put("gone", "x", level("MEMORY_ONLY")).await.unwrap();
        cluster.via('A').put("kept", "x", level("DURABLE")).await.unwrap();
        cluster.kill('A').await;
        cluster.restart('A').await.unwrap();
        assert_eq!([cluster.listed("gone").await, cluster.listed("kept").await], ["", "A"]);
    });
}

#[test]
fn puts_during_restarts_of_the_master_leave_it_agreeing_with_the_worker() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        let worker = cluster.via('A');
        for round in 0..100 {
            let names = [format!("{round}a"), format!("{round}b")];
            let puts = names.each_ref().map(|name| worker.put(name, "x", level("MEMORY_ONLY")));
            let restart = async {
                for _ in 0..round % 20 {
                    tokio::task::yield_now().await;
                }
                cluster.kill_master().await;
                cluster.start_master().await;
            };
            let (results, ()) = tokio::join!(futures_util::future::join_all(puts), restart);
            sleep(TIMEOUT / 2).await;
            for (name, result) in names.iter().zip(results) {
                assert_eq!(cluster.listed(name).await, cluster.holders(name));
                assert!(result.is_err() || worker.holds(name));
            }
        }
    });
}

#[test]
fn the_master_hears_of_a_move_to_disk() {
    simulate(async {
        let cluster = Cluster::start("A").await;
        for name in ["a", "b", "c"] {
            cluster
                .via('A')
                .put(name, pattern(1, MEMORY * 2 / 5), level("MEMORY_AND_DISK"))
                .await
                .unwrap();
        }
        let stat = || {
            cluster.ask_master(Stat {
                app: "default".into(),
                names: vec!["a".into()],
                ..Stat::default()
            })
        };
        eventually(async || {
            stat().await.unwrap().blocks[0].holders[0].placement == Placement::Disk.code()
        })
        .await;
    });
}

#[test]
fn a_restarted_master_calls_no_name_absent_until_its_workers_have_had_their_time() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.kill('B').await;
        cluster.kill_master().await;
        cluster.start_master().await;
        let (start, worker) = (Instant::now(), cluster.via('A'));
        assert_eq!(kind(worker.get("unknown").await), Some(Unavailable));
        assert_eq!(cluster.listed("a").await, "A");
        eventually(async || worker.get("unknown").await == Ok(None)).await;
        assert!((TIMEOUT..TIMEOUT * 11 / 10).contains(&start.elapsed()));
    });
}

#[test]
fn thousands_of_removals_wait_for_a_worker_through_restarts_of_the_master() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        let names = Vec::from_iter((0..1100).map(|n| n.to_string()));
        for name in &names {
            cluster.via('B').put(name, "old", level("DURABLE")).await.unwrap();
        }
        cluster.kill('B').await;
        for name in &names[1..] {
            assert_eq!(cluster.via('A').remove(Selector::Block(key(name))).await, Ok(1));
        }
        for _ in 0..2 {
            cluster.kill_master().await;
            cluster.start_master().await;
        }
        cluster.restart('B').await.unwrap();
        assert_eq!(
            (cluster.via('B').0.node().usage().unwrap().blocks, cluster.status().await.blocks),
            (1, 1)
        );
    });
}

#[test]
fn a_worker_that_stays_away_is_forgotten_and_may_then_come_back_only_empty() {
    simulate(async {
        let mut cluster = Cluster::start("ABC").await;
        cluster.via('B').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.kill('B').await;
        cluster.kill('C').await;
        sleep(cluster.timing.forget_after).await;
        assert_eq!(cluster.status().await.workers.len(), 3);
        sleep(2 * TIMEOUT).await;
        assert_eq!(
            (cluster.status().await.workers.len(), cluster.via('A').get("a").await),
            (1, Ok(None))
        );
        assert_eq!(
            (kind(cluster.restart('B').await), kind(cluster.restart('C').await)),
            (Some(Conflict), None)
        );
    });
}

#[test]
fn a_failing_directory_costs_a_worker_nothing_else_and_its_removed_blocks_stay_removed() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        cluster.kill('A').await;
        cluster.machines.get_mut(&'A').unwrap().more_directories = vec!["/b", "/c"];
        cluster.restart('A').await.unwrap();
        let (worker, names) = (cluster.via('A'), ["a", "b", "c", "d", "e", "f"]);
        for name in names {
            worker.put(name, name, level("DURABLE")).await.unwrap();
        }
        cluster.machines[&'A'].fs.break_directory("/b");
        for name in &names[..3] {
            assert_eq!(worker.remove(Selector::Block(key(name))).await, Ok(1));
            worker.put(&name.repeat(2), "new", level("DURABLE")).await.unwrap();
        }
        assert_eq!(cluster.status().await.workers[0].usage.failing_directories, 1);
        drop(worker);

        cluster.kill_master().await;
        cluster.kill('A').await;
        cluster.start_master().await;
        cluster.restart('A').await.unwrap();
        let held = names.map(|name| cluster.holders(name));
        assert_eq!(held, ["", "", "", "A", "A", "A"]);
        assert_eq!(cluster.status().await.blocks, 6);
    });
}

#[test]
fn a_new_worker_at_an_old_address_is_not_taken_for_the_old_one() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('B').put("a", "old", level("DURABLE")).await.unwrap();
        assert!(cluster.via('A').get("a").await.unwrap().is_some());
        cluster.kill('B').await;
        cluster.add('C', "B:1", Default::default()).await.unwrap();
        // Not absent: its holder may come back.
        let found = cluster.via('A').get("a").await.map_err(|error| error.kind());
        assert_eq!(found, Err(blockyard_core::ErrorKind::Unavailable));
        cluster.via('A').put("b", "new", level("DURABLE_2")).await.unwrap();
        assert_eq!([cluster.listed("a").await, cluster.listed("b").await], ["B", "AC"]);
    });
}
