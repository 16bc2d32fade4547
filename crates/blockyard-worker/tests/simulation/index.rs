//! The journaled block index: "not found" is a fact after any order of restarts.

use std::io::IoSlice;

use blockyard_core::ErrorKind::{Conflict, Corrupt, Unavailable};
use blockyard_net::messages::Forget;
use blockyard_simfs::Fault;
use blockyard_store::fs::FileSystem;
use fastrand::Rng;
use tokio::time::sleep;

use crate::cluster::{Cluster, DIRECTORY, TIMEOUT, eventually, kind, level, simulate};

#[test]
fn a_block_on_a_stopped_worker_is_unavailable_and_not_replaced_after_master_restarts() {
    for (level_name, cuts_power) in
        [("DURABLE", true), ("DISK_ONLY", false), ("MEMORY_AND_DISK", false)]
    {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            cluster.via('B').put("a", "old", level(level_name)).await.unwrap();
            // The master stops at once, before any background write.
            if cuts_power {
                cluster.kill_master().await
            } else {
                cluster.kill_master_process().await
            }
            cluster.stop('B').await;
            for _ in 0..2 {
                cluster.start_master().await;
                sleep(3 * TIMEOUT).await;
                let worker = cluster.via('A');
                assert_eq!(worker.read("a").await, Err(Unavailable), "{level_name}");
                assert!(matches!(
                    kind(worker.put("a", "new", level("DURABLE")).await),
                    Some(Conflict | Unavailable)
                ));
                assert_eq!(worker.read("unknown").await, Ok(None));
                cluster.kill_master().await;
            }
            cluster.start_master().await;
            cluster.restart('B').await.unwrap();
            assert_eq!(cluster.via('A').read("a").await, Ok(Some("old".into())));
        });
    }
}

#[test]
fn an_unsynced_block_outlives_a_power_cut_of_the_master_alone() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('B').put("a", "bytes", level("DISK_ONLY")).await.unwrap();
        cluster.restart_master().await;
        assert_eq!(cluster.via('A').read("a").await, Ok(Some("bytes".into())));
    });
}

#[test]
fn a_loss_that_the_level_permits_makes_the_block_absent_with_an_event() {
    for (cuts_power, absent_levels) in [
        (false, &["MEMORY_ONLY", "MEMORY_AND_DISK"][..]),
        (true, &["MEMORY_ONLY", "MEMORY_AND_DISK", "DISK_ONLY"]),
    ] {
        simulate(async {
            let mut cluster = Cluster::start("A").await;
            let levels = ["DURABLE", "MEMORY_ONLY", "MEMORY_AND_DISK", "DISK_ONLY"];
            for name in levels {
                cluster.via('A').put(name, "x", level(name)).await.unwrap();
            }
            if cuts_power {
                cluster.kill('A').await
            } else {
                cluster.kill_process('A').await
            }
            cluster.restart('A').await.unwrap();
            for name in levels {
                let is_absent = absent_levels.contains(&name);
                assert_eq!(
                    cluster.via('A').read(name).await,
                    Ok((!is_absent).then(|| "x".into())),
                    "{name}"
                );
                assert_eq!(
                    cluster.list_loss_reasons(name).await.len(),
                    usize::from(is_absent),
                    "{name}"
                );
            }
        });
    }
}

#[test]
fn forgetting_a_worker_gives_up_its_blocks_with_an_event() {
    simulate(async {
        let mut cluster = Cluster::start("AB").await;
        cluster.via('B').put("a", "x", level("DURABLE")).await.unwrap();
        cluster.kill('B').await;
        cluster.ask_master(Forget { worker: "B".into() }).await.unwrap();
        assert_eq!(cluster.list_loss_reasons("a").await, ["its worker was forgotten"]);
        cluster.restart_master().await;
        assert_eq!(cluster.via('A').read("a").await, Ok(None));
    });
}

#[test]
fn the_index_is_exact_after_snapshots_and_faults_at_any_step_of_the_journal() {
    for seed in 0..12 {
        simulate(async {
            let mut cluster = Cluster::start("A").await;
            let mut random = Rng::with_seed(seed);
            // Whether each name must exist, or `None` after a failed call.
            let mut expected = [Some(false); 16];
            for _ in 0..12 {
                let fault = random.choice([Fault::Kill, Fault::Once, Fault::Once]).unwrap();
                cluster.master_fs.plan(random.u32(..60), fault);
                for _ in 0..12 {
                    let index = random.usize(..expected.len());
                    let (name, is_put) = (index.to_string(), random.u32(..3) > 0);
                    let has_succeeded = match is_put {
                        true => cluster.via('A').put(&name, "x", level("DURABLE")).await.is_ok(),
                        false => cluster.via('A').remove_block(&name).await.is_ok(),
                    };
                    expected[index] = has_succeeded.then_some(is_put);
                    sleep(TIMEOUT / 100).await;
                }
                // With the worker down, only the journal can tell.
                cluster.master_fs.kill();
                cluster.kill('A').await;
                cluster.kill_master_process().await;
                cluster.master_fs.cut_power(&mut random, 0.5);
                cluster.start_master().await;
                sleep(2 * TIMEOUT).await;
                for (index, must_exist) in expected.iter().enumerate() {
                    let is_absent = cluster.is_absent(&index.to_string()).await;
                    assert_ne!(*must_exist, Some(is_absent), "seed {seed}, block {index}");
                }
                cluster.restart('A').await.unwrap();
            }
        });
    }
}

#[test]
fn a_long_log_is_replaced_by_a_snapshot() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        let names = Vec::from_iter((0..2500).map(|index| format!("{index:01000}")));
        for name in &names {
            cluster.via('A').put(name, "", level("MEMORY_AND_DISK")).await.unwrap();
        }
        sleep(TIMEOUT).await;
        let files = cluster.master_fs.list(DIRECTORY.as_ref()).unwrap();
        let get_lengths = |extension| {
            Vec::from_iter(
                files.iter().filter(|(name, _)| name.ends_with(extension)).map(|(_, len)| *len),
            )
        };
        assert!(
            matches!(
                (&get_lengths(".snapshot")[..], &get_lengths(".log")[..]),
                ([1_000_000..10_000_000], [..2_000_000])
            ),
            "{files:?}"
        );
        cluster.stop('A').await;
        cluster.restart_master().await;
        assert_eq!(cluster.status().await.blocks, 2500);
    });
}

#[test]
fn a_corrupt_or_missing_journal_file_stops_the_master_and_deletes_nothing() {
    for (extension, is_deleted) in
        [(".log", false), (".snapshot", false), (".log", true), (".snapshot", true)]
    {
        simulate(async {
            let mut cluster = Cluster::start("A").await;
            for name in ["a", "b"] {
                cluster.via('A').put(name, "x", level("DURABLE")).await.unwrap();
            }
            cluster.kill_master_process().await;
            let file_system = cluster.master_fs.clone();
            file_system.copy_directory(DIRECTORY, "/saved");
            let mut files = file_system.contents().into_iter();
            let (path, bytes) = files
                .find(|(path, _)| {
                    path.starts_with(DIRECTORY) && path.to_string_lossy().ends_with(extension)
                })
                .unwrap();
            if is_deleted {
                file_system.remove(&path).unwrap();
            } else {
                file_system
                    .open(&path)
                    .unwrap()
                    .write_at(&[IoSlice::new(&[!bytes[20]])], 20)
                    .unwrap();
            }
            assert_eq!(kind(cluster.try_start_master().await), Some(Corrupt), "{path:?}");
            file_system.move_directory("/saved", DIRECTORY);
            cluster.start_master().await;
            eventually(async || cluster.via('A').read("a").await == Ok(Some("x".into()))).await;
        });
    }
}
