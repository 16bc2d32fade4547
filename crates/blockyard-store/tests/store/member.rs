//! What a cluster needs of a node: its clock, digests, the watermark and a durable close.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use blockyard_core::checksum::{Digest, compute_content_digest};
use blockyard_core::{Lifetime, PutOptions, StorageLevel, Timestamp};
use blockyard_simfs::SimFs;
use blockyard_store::{Settings, Terms, TimeSource};
use fastrand::Rng;

use crate::support::{TestNode, block_key, key, pattern, settings, wait};

const HOUR_MILLIS: u64 = 3_600_000;

struct ManualTime {
    wall_millis: AtomicU64,
    monotonic_millis: AtomicU64,
}

impl TimeSource for ManualTime {
    fn get_wall_time(&self) -> Timestamp {
        Timestamp(self.wall_millis.load(SeqCst))
    }

    fn get_monotonic_time(&self) -> Duration {
        Duration::from_millis(self.monotonic_millis.load(SeqCst))
    }
}

/// A node at hour 100 whose block `a` expires at hour 101.
fn open_with_expiring_block() -> (TestNode, Settings, Arc<ManualTime>) {
    let time = Arc::new(ManualTime {
        wall_millis: (100 * HOUR_MILLIS).into(),
        monotonic_millis: 0.into(),
    });
    let settings =
        Settings { time_source: time.clone(), ..settings(&SimFs::default(), 1 << 20, 8 << 20) };
    let node = TestNode::open(&settings);
    let lifetime = Lifetime::For(Duration::from_millis(HOUR_MILLIS));
    wait(node.0.put(key("a"), pattern(1, 9), &PutOptions { lifetime, ..Default::default() }))
        .unwrap();
    (node, settings, time)
}

#[test]
fn a_step_of_the_wall_clock_expires_nothing_even_after_a_restart() {
    let (node, settings, time) = open_with_expiring_block();
    time.wall_millis.fetch_add(2 * HOUR_MILLIS, SeqCst);
    assert_eq!(node.0.clock().get_offset_millis(), -2 * HOUR_MILLIS as i64);
    assert!(node.stat("a").is_some());
    drop(node);
    let node = TestNode::open(&settings);
    assert!(node.stat("a").is_some());
    time.monotonic_millis.fetch_add(HOUR_MILLIS, SeqCst);
    assert_eq!(node.stat("a"), None);
}

#[test]
fn a_cluster_node_expires_nothing_until_it_is_given_the_time() {
    let (node, settings, time) = open_with_expiring_block();
    wait(node.0.set_cluster(Some(7))).unwrap();
    drop(node);
    time.wall_millis.fetch_add(2 * HOUR_MILLIS, SeqCst);
    let node = TestNode::open(&settings);
    assert!(node.stat("a").is_some());
    node.0.clock().set_time(Timestamp(100 * HOUR_MILLIS));
    assert!(node.stat("a").is_some());
    node.0.clock().set_time(Timestamp(101 * HOUR_MILLIS));
    assert_eq!(node.stat("a"), None);
}

#[test]
fn a_replica_in_memory_has_a_digest_if_it_is_small_or_was_inspected() {
    let node = TestNode::open(&settings(&SimFs::default(), 1 << 20, 8 << 20));
    node.0.changes().watch(true);
    for (name, len, is_known_at_put) in [("small", 65_536, true), ("large", 65_537, false)] {
        let bytes = pattern(1, len);
        let expected = Some(compute_content_digest(Digest::of(&bytes), b""));
        let terms = Some(Terms { generation: 1, gentle: false });
        let writer = wait(node.0.writer(key(name), &StorageLevel::MEMORY_AND_DISK.into(), terms));
        wait(writer.unwrap().finish(bytes)).unwrap();
        assert_eq!(node.stat(name).unwrap().digest, expected.filter(|_| is_known_at_put));
        node.0.changes().take(|_| true);
        assert_eq!(wait(node.0.inspect(key(name))).unwrap().unwrap().0.digest, expected);
        let changed_keys = node.0.changes().take(|_| true).0;
        assert_eq!(changed_keys.contains(&block_key(name)), !is_known_at_put);
        wait(node.0.drop_from_memory(key(name))).unwrap();
        assert_eq!(node.stat(name).unwrap().digest, expected);
    }
}

#[test]
fn the_watermark_survives_a_restart_and_not_a_change_of_cluster() {
    let settings = settings(&SimFs::default(), 1 << 20, 8 << 20);
    for (cluster, expected_watermark) in [(7, 0), (7, 42), (8, 0)] {
        let node = TestNode::open(&settings);
        wait(node.0.set_cluster(Some(cluster))).unwrap();
        assert_eq!(node.0.get_master_watermark(), expected_watermark);
        wait(node.0.set_master_watermark(42));
    }
}

#[test]
fn a_power_cut_after_a_clean_stop_loses_nothing() {
    let fs = SimFs::default();
    let settings = settings(&fs, 1 << 20, 8 << 20);
    let blocks = [
        ("from a killed run", 100, StorageLevel::DISK_ONLY),
        ("spilled", 100, StorageLevel::MEMORY_AND_DISK),
        ("large", 300_000, StorageLevel::DISK_ONLY),
    ];
    let mut node = TestNode::open(&settings);
    for (index, (name, len, level)) in blocks.into_iter().enumerate() {
        node.put(name, &pattern(1, len), level).unwrap();
        if index == 0 {
            node.kill(&fs);
            node = TestNode::open(&settings);
        }
    }
    let boot_id = node.0.get_storage_identity().boot_id;
    node.0.close().unwrap();
    fs.cut_power(&mut Rng::with_seed(0), 0.0);
    let node = TestNode::open(&settings);
    assert_ne!(node.0.get_storage_identity().boot_id, boot_id);
    for (name, len, _) in blocks {
        assert_eq!(node.get(name).unwrap(), Some(pattern(1, len)), "{name}");
    }
}
