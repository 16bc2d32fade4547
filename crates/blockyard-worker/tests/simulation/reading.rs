//! Gets from other workers.

use blockyard_core::ErrorKind::{Corrupt, Unavailable};
use blockyard_core::Selector;
use blockyard_worker::{Membership, Wanted};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, MASTER, TIMEOUT, eventually, key, kind, level, pattern, simulate};

#[test]
fn a_get_survives_all_holders_but_one_and_is_then_unavailable_in_bounded_time() {
    for killed in [true, false] {
        simulate(async {
            let (mut cluster, bytes) = (Cluster::start("BC").await, pattern(1, 1000));
            cluster.via('B').put("a", bytes.clone(), level("DURABLE_2")).await.unwrap();
            // Too slow to get a copy of its own during the test.
            cluster
                .add('A', "A:1", Membership { repair_rate: 1, ..Membership::default() })
                .await
                .unwrap();
            for (worker, expected) in [('B', Ok(Some(bytes))), ('C', Err(Unavailable))] {
                if killed {
                    cluster.kill(worker).await
                } else {
                    cluster.isolate(&format!("{worker}:1"))
                }
                let start = Instant::now();
                assert_eq!(cluster.via('A').get("a").await.map_err(|it| it.kind()), expected);
                assert!(start.elapsed().as_secs() < 15);
            }
            sleep(2 * TIMEOUT).await;
            assert_eq!(kind(cluster.via('A').get("a").await), Some(Unavailable));
        });
    }
}

#[test]
fn copies_are_tried_on_the_own_host_then_in_the_own_rack_and_then_elsewhere() {
    simulate(async {
        let mut cluster = Cluster::start("").await;
        let in_rack = |rack: &str| Membership { rack: rack.into(), ..Membership::default() };
        for (name, address, rack) in
            [('F', "far:1", "2"), ('R', "near:1", "1"), ('H', "own:2", "1")]
        {
            cluster.add(name, address, in_rack(rack)).await.unwrap();
        }
        cluster.via('F').put("a", "bytes", level("DURABLE_3")).await.unwrap();
        cluster.add('A', "own:1", in_rack("1")).await.unwrap();
        cluster.net.0.lock().refusing.extend(["own:2".into(), "near:1".into()]);
        assert_eq!(cluster.via('A').get("a").await.unwrap().unwrap(), "bytes");
        assert_eq!(cluster.dialled_by('A'), "HRF");
    });
}

#[test]
fn a_get_whose_known_holders_have_all_failed_asks_the_master_again() {
    simulate(async {
        let mut cluster = Cluster::start("BCDEF").await;
        cluster.via('B').put("a", "bytes", level("DURABLE_5")).await.unwrap();
        for name in ['A', 'G'] {
            cluster.add(name, &format!("{name}:1"), Membership::default()).await.unwrap();
        }
        cluster.via('A').get("a").await.unwrap().unwrap();
        cluster.via('G').put("a", "bytes", level("DURABLE_6")).await.unwrap();
        for name in "BCDEF".chars() {
            cluster.kill(name).await;
        }
        assert_eq!(cluster.via('A').get("a").await.unwrap().unwrap(), "bytes");
    });
}

#[test]
fn a_holder_that_lacks_a_listed_block_corrects_the_master() {
    simulate(async {
        let cluster = Cluster::start("AB").await;
        let node = cluster.via('B').0.node().clone();
        cluster.via('B').put("a", "bytes", level("DURABLE")).await.unwrap();
        sleep(TIMEOUT).await;
        node.changes().watch(false);
        node.remove(&Selector::Everything).await.unwrap();
        assert_eq!(cluster.listed("a").await, "B");
        assert_eq!(kind(cluster.via('A').get("a").await), Some(Unavailable));
        assert_eq!(cluster.listed("a").await, "");
    });
}

#[test]
fn gets_of_one_block_at_the_same_time_fetch_it_once() {
    simulate(async {
        let (cluster, bytes) = (Cluster::start("AB").await, pattern(1, 2_000_000));
        cluster.via('B').put("a", bytes.clone(), level("DURABLE")).await.unwrap();
        let reader = cluster.via('A');
        let blocks = join_all((0..20).map(|_| reader.get("a"))).await;
        assert!(blocks.into_iter().all(|block| block.unwrap().unwrap() == bytes));
        assert!(cluster.net.0.lock().received["A:1"] < 2_100_000);
    });
}

#[test]
fn a_stream_goes_on_at_another_copy_when_its_holder_dies() {
    simulate(async {
        let (mut cluster, bytes) = (Cluster::start("BC").await, pattern(1, 9_000_000));
        cluster.via('B').put("a", bytes.clone(), level("DISK_ONLY_2")).await.unwrap();
        cluster.add('A', "A:1", Membership::default()).await.unwrap();
        let mut reader = cluster.via('A').0.reader(Wanted::new(key("a"))).await.unwrap().unwrap();
        let first = reader.next().await.unwrap().unwrap();
        cluster.kill(cluster.dialled_by('A').pop().unwrap()).await;
        assert!([&first[..], &reader.rest().await.unwrap()].concat() == bytes);
    });
}

#[test]
fn a_damaged_copy_is_passed_over_and_mended() {
    for size in [1000, 5_000_000] {
        simulate(async {
            let (mut cluster, bytes) = (Cluster::start("AB").await, pattern(1, size));
            cluster.via('A').put("a", bytes.clone(), level("DISK_ONLY_2")).await.unwrap();
            cluster.damage('A', size as u64 * 9 / 10);
            assert!(cluster.via('A').get("a").await.unwrap().unwrap() == bytes);
            let node = cluster.via('A').0.node().clone();
            assert!(node.usage().unwrap().counters.corrupt_reads > 0);
            eventually(async || {
                !node.inspect((&key("a")).into()).await.unwrap().unwrap().0.damaged
            })
            .await;
            cluster.kill('B').await;
            assert!(cluster.via('A').get("a").await.unwrap().unwrap() == bytes);
        });
    }
}

#[test]
fn an_only_copy_that_is_damaged_stays_listed_and_is_mended_by_a_put() {
    simulate(async {
        let (cluster, bytes) = (Cluster::start("AB").await, pattern(1, 1000));
        cluster.via('A').put("a", bytes.clone(), level("DISK_ONLY")).await.unwrap();
        cluster.damage('A', 900);
        for worker in ['A', 'B', 'A'] {
            assert_eq!(kind(cluster.via(worker).get("a").await), Some(Corrupt));
            sleep(TIMEOUT).await;
        }
        assert_eq!(
            (cluster.listed("a").await, cluster.status().await.under_replicated),
            ("A".into(), 1)
        );
        cluster.via('B').put("a", bytes, level("DISK_ONLY")).await.unwrap();
        eventually(async || cluster.holders("a") == "B").await;
    });
}

#[test]
fn blocks_stay_readable_for_as_long_as_the_master_or_its_machine_is_down() {
    for killed in [true, false] {
        simulate(async {
            let mut cluster = Cluster::start("ABC").await;
            cluster.via('A').put("a", "bytes", level("DURABLE")).await.unwrap();
            if killed {
                cluster.kill_master().await
            } else {
                cluster.isolate(MASTER)
            }
            for _ in 0..100 {
                for (_, worker) in cluster.running() {
                    assert_eq!(worker.get("a").await.unwrap().unwrap(), "bytes");
                }
                sleep(TIMEOUT / 7).await;
            }
            assert_eq!(kind(cluster.via('B').get("unknown").await), Some(Unavailable));
            assert_eq!(
                kind(cluster.via('B').put("new", "x", level("DURABLE")).await),
                Some(Unavailable)
            );
        });
    }
}

#[test]
fn a_worker_that_is_cut_off_stops_serving_before_a_removal_passes_it_by() {
    simulate(async {
        let cluster = Cluster::start("ABC").await;
        cluster.via('A').put("a", "bytes", level("DURABLE_3")).await.unwrap();
        cluster.isolate("A:1");
        assert_eq!(cluster.via('B').remove(Selector::Block(key("a"))).await, Ok(1));
        assert_eq!(
            (cluster.holders("a"), kind(cluster.via('A').get("a").await)),
            ("A".into(), Some(Unavailable))
        );
        cluster.heal();
        eventually(async || cluster.holders("a").is_empty()).await;
    });
}
