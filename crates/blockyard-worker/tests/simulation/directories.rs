//! Workers and masters that start on an empty, outdated or replaced directory.

use std::sync::Arc;

use blockyard_core::ErrorKind::{Conflict, Unavailable};
use blockyard_net::messages::{Forget, List};
use blockyard_store::{Node, Settings};
use tokio::time::sleep;

use crate::cluster::{Cluster, DIRECTORY, TIMEOUT, eventually, key, kind, level, simulate};

#[test]
fn a_worker_on_an_empty_directory_gives_up_no_block_and_the_right_directory_returns() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("kept", "x", level("DURABLE")).await.unwrap();
        cluster.via('A').put("removed", "x", level("DURABLE_2")).await.unwrap();
        cluster.stop('A').await;
        assert_eq!(cluster.via('B').remove_block("removed").await, Ok(1));
        let file_system = cluster.machines[&'A'].fs.clone();
        file_system.move_directory(DIRECTORY, "/saved");
        cluster.restart('A').await.unwrap();
        sleep(3 * TIMEOUT).await;
        assert_eq!(cluster.via('A').read("kept").await, Err(Unavailable));

        cluster.stop('A').await;
        file_system.move_directory("/saved", DIRECTORY);
        cluster.restart('A').await.unwrap();
        assert_eq!(cluster.via('A').read("kept").await, Ok(Some("x".into())));
        assert_eq!(cluster.via('A').read("removed").await, Ok(None));
        assert_eq!(cluster.status().await.workers.len(), 2);
    });
}

#[test]
fn a_standalone_directory_whose_names_clash_with_the_clusters_joins_only_with_rejoin() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("a", "cluster", level("DURABLE")).await.unwrap();
        cluster.stop('B').await;
        let file_system = cluster.machines[&'B'].fs.clone();
        file_system.remove_directory(DIRECTORY);
        let settings = Settings {
            file_system: Arc::new(file_system),
            disk: Some(64 << 20),
            ..Settings::new(DIRECTORY)
        };
        let node = Node::open(settings).unwrap();
        node.put((&key("a")).into(), "standalone".into(), &level("DURABLE")).await.unwrap();
        drop(node);
        assert_eq!(kind(cluster.restart('B').await), Some(Conflict));
        assert_eq!(cluster.holders("a"), "AB");

        cluster.kill('B').await;
        cluster.machines.get_mut(&'B').unwrap().membership.rejoin = true;
        cluster.restart('B').await.unwrap();
        assert_eq!(cluster.via('B').read("a").await, Ok(Some("cluster".into())));
        assert_eq!(cluster.list_loss_reasons("a").await.len(), 1);
    });
}

#[test]
fn a_worker_with_missing_blocks_is_not_drained_and_not_forgotten() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        let file_system = cluster.machines[&'A'].fs.clone();
        file_system.copy_directory(DIRECTORY, "/old");
        cluster.via('A').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.stop('A').await;
        file_system.move_directory("/old", DIRECTORY);
        cluster.restart('A').await.unwrap();
        cluster.drain('A').await;
        sleep(TIMEOUT).await;
        let progress = cluster.drain('A').await;
        assert!(!progress.done && progress.stuck.unwrap().contains("missing"));
        cluster.stop('A').await;
        assert_eq!(cluster.via('B').read("a").await, Err(Unavailable));
    });
}

#[test]
fn a_copied_master_directory_is_not_trusted_before_every_worker_has_confirmed_it() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        let file_system = cluster.master_fs.clone();
        cluster.stop('A').await;
        file_system.copy_directory(DIRECTORY, "/old");
        cluster.via('B').put("b", "x", level("DURABLE")).await.unwrap();
        sleep(TIMEOUT).await;
        cluster.stop('B').await;
        cluster.kill_master().await;
        file_system.move_directory(DIRECTORY, "/saved");
        file_system.move_directory("/old", DIRECTORY);
        cluster.start_master().await;
        cluster.launch('A');
        sleep(3 * TIMEOUT).await;
        assert_eq!(cluster.via('A').read("b").await, Err(Unavailable));
        assert_eq!(
            kind(cluster.via('A').put("b", "other", level("DURABLE")).await),
            Some(Unavailable)
        );

        cluster.kill_master().await;
        file_system.copy_directory("/saved", DIRECTORY);
        cluster.start_master().await;
        cluster.launch('B');
        eventually(async || cluster.via('A').read("b").await == Ok(Some("x".into()))).await;
    });
}

#[test]
fn a_dead_disk_is_replaced_by_forgetting_the_previous_worker() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('A').put("only", "x", level("DURABLE")).await.unwrap();
        cluster.via('A').put("replicated", "x", level("DURABLE_2")).await.unwrap();
        cluster.kill('A').await;
        cluster.machines[&'A'].fs.remove_directory(DIRECTORY);
        cluster.restart('A').await.unwrap();
        eventually(async || cluster.holders("replicated") == "AB").await;
        let previous_name = cluster.status().await.workers.remove(1).name;
        assert!(previous_name.starts_with("A~"));
        cluster.ask_master(Forget { worker: previous_name }).await.unwrap();
        assert_eq!(cluster.via('A').read("only").await, Ok(None));
    });
}

#[test]
fn an_outdated_worker_directory_neither_hides_new_blocks_nor_brings_back_removed_ones() {
    for restarts_master in [false, true] {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            let file_system = cluster.machines[&'A'].fs.clone();
            for name in ["removed", "replaced"] {
                cluster.via('A').put(name, "old", level("DURABLE")).await.unwrap();
                // This caches the location.
                cluster.via('B').read(name).await.unwrap();
            }
            file_system.copy_directory(DIRECTORY, "/old");
            for name in ["removed", "replaced"] {
                assert_eq!(cluster.via('A').remove_block(name).await, Ok(1));
            }
            let new_names = ["replaced", "DISK_ONLY", "MEMORY_AND_DISK"];
            for name in new_names {
                let level_name = if name == "replaced" { "DURABLE" } else { name };
                cluster.via('A').put(name, "new", level(level_name)).await.unwrap();
            }
            cluster.stop('A').await;
            if restarts_master {
                cluster.restart_master().await;
            }
            file_system.move_directory(DIRECTORY, "/saved");
            file_system.move_directory("/old", DIRECTORY);
            cluster.restart('A').await.unwrap();
            for worker in ['B', 'A'] {
                assert_eq!(cluster.via(worker).read("removed").await, Ok(None));
                for name in new_names {
                    assert_eq!(cluster.via(worker).read(name).await, Err(Unavailable), "{name}");
                    assert_eq!(cluster.list_loss_reasons(name).await.len(), 1);
                }
            }

            cluster.kill('A').await;
            file_system.move_directory("/saved", DIRECTORY);
            cluster.restart_master().await;
            cluster.restart('A').await.unwrap();
            for name in new_names {
                assert_eq!(cluster.via('B').read(name).await, Ok(Some("new".into())));
            }
        });
    }
}

#[test]
fn a_master_on_an_empty_or_outdated_directory_calls_nothing_absent_and_deletes_nothing() {
    for (is_outdated, restarts_workers) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            let file_system = cluster.master_fs.clone();
            cluster.via('A').put("removed", "x", level("DURABLE_2")).await.unwrap();
            if is_outdated {
                file_system.copy_directory(DIRECTORY, "/old");
            }
            cluster.via('A').remove_block("removed").await.unwrap();
            cluster.via('A').put("new", "x", level("DURABLE_2")).await.unwrap();
            sleep(TIMEOUT).await;
            cluster.kill_master().await;
            file_system.move_directory(DIRECTORY, "/saved");
            file_system.move_directory("/old", DIRECTORY);
            for name in "AB".chars().filter(|_| restarts_workers) {
                cluster.kill_process(name).await;
                cluster.launch(name);
            }
            cluster.start_master().await;
            for _ in 0..3 {
                assert!(!cluster.is_absent("new").await);
                let error = cluster
                    .ask_master(List { app: "default".into(), ..List::default() })
                    .await
                    .unwrap_err();
                assert!(error.message().contains("the master's directory"), "{error}");
                assert_eq!(
                    kind(cluster.via('A').put("other", "x", level("DURABLE")).await),
                    Some(Unavailable)
                );
                sleep(2 * TIMEOUT).await;
            }

            cluster.kill_master().await;
            file_system.move_directory("/saved", DIRECTORY);
            cluster.start_master().await;
            eventually(async || cluster.via('B').read("removed").await == Ok(None)).await;
            assert_eq!(cluster.via('B').read("new").await, Ok(Some("x".into())));
            assert_eq!(cluster.holders("new"), "AB");
        });
    }
}

#[test]
fn rejoin_rebuilds_the_index_of_a_master_whose_directory_is_lost_or_outdated() {
    for is_outdated in [false, true] {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            if is_outdated {
                cluster.master_fs.copy_directory(DIRECTORY, "/old");
            }
            cluster.via('A').put("a", "x", level("DURABLE")).await.unwrap();
            cluster.via('B').put("b", "x", level("DURABLE")).await.unwrap();
            sleep(TIMEOUT).await;
            cluster.kill_master().await;
            cluster.master_fs.move_directory("/old", DIRECTORY);
            cluster.start_master().await;
            for name in ['A', 'B'] {
                sleep(TIMEOUT).await;
                cluster.kill(name).await;
                sleep(3 * TIMEOUT).await;
                assert!(!cluster.is_absent("b").await);
                cluster.machines.get_mut(&name).unwrap().membership.rejoin = true;
                cluster.launch(name);
            }
            sleep(TIMEOUT).await;
            assert_eq!(cluster.via('A').read("b").await, Ok(Some("x".into())));
            assert_eq!(cluster.via('B').read("a").await, Ok(Some("x".into())));
            assert_eq!(cluster.via('B').read("unknown").await, Ok(None));
        });
    }
}

#[test]
fn a_master_whose_directory_is_replaced_while_it_runs_acknowledges_no_persistent_put() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        cluster.via('A').put("first", "x", level("MEMORY_ONLY")).await.unwrap();
        cluster.master_fs.move_directory(DIRECTORY, "/saved");
        for name in ["DURABLE", "DISK_ONLY", "MEMORY_AND_DISK"] {
            assert_eq!(kind(cluster.via('A').put(name, "x", level(name)).await), Some(Unavailable));
        }
        cluster.via('A').put("cached", "x", level("MEMORY_ONLY")).await.unwrap();
        sleep(TIMEOUT).await;
        assert!(cluster.master_fs.contents().keys().all(|path| !path.starts_with(DIRECTORY)));

        cluster.master_fs.move_directory("/saved", DIRECTORY);
        eventually(async || cluster.via('A').put("a", "x", level("DURABLE")).await.is_ok()).await;
        cluster.stop('A').await;
        cluster.restart_master().await;
        assert_eq!(cluster.listed("a").await, "A");
    });
}
