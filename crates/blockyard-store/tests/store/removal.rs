//! A removal is final, and its space comes back without a restart.

use std::time::Duration;

use blockyard_core::{PutOptions, Selector, StorageLevel};
use blockyard_simfs::{Fault, SimFs};
use blockyard_store::fs::FileSystem;
use blockyard_store::{Node, Settings, Terms};
use bytes::Bytes;
use fastrand::Rng;

use crate::support::{TestNode, block_key, key, pattern, settings, wait};

/// One for a shared segment, and one for a file of its own.
const LENS: [usize; 2] = [100, 600_000];

fn create_settings(fs: &SimFs) -> Settings {
    settings(fs, 4 << 20, 16 << 20)
}

#[test]
fn a_private_put_that_began_before_a_removal_stores_a_private_block_on_its_own_terms() {
    let levels = [StorageLevel::MEMORY_AND_DISK, StorageLevel::DISK_ONLY, StorageLevel::DURABLE];
    for (bytes, is_corrupt) in
        LENS.into_iter().flat_map(|len| [(pattern(1, len), false), (pattern(1, len), true)])
    {
        for (old_level, new_level) in
            levels.into_iter().flat_map(|old| levels.map(|new| (old, new)))
        {
            for written_len in [0, bytes.len()] {
                let mut fs = SimFs::default();
                let mut node = TestNode::open(&create_settings(&fs));
                wait(node.0.set_cluster(Some(7))).unwrap();
                let terms = Some(Terms { generation: 5, gentle: false });
                wait(
                    wait(node.0.writer(key("a"), &old_level.into(), terms))
                        .unwrap()
                        .finish(bytes.clone()),
                )
                .unwrap();
                if is_corrupt {
                    drop(node);
                    let mut files = fs.get_all_files();
                    files.values_mut().max_by_key(|file| file.len()).unwrap()[150] ^= 1;
                    fs = SimFs::with_contents(&files);
                    node = TestNode::open(&create_settings(&fs));
                }
                let options = PutOptions { private: true, ..new_level.into() };
                let mut writer = wait(node.0.writer(key("a"), &options, None)).unwrap();
                wait(writer.write(bytes.slice(..written_len))).unwrap();
                assert_eq!(node.remove("a"), Ok(1));
                wait(writer.finish(bytes.slice(written_len..))).unwrap();
                drop(node);
                let node = TestNode::open(&create_settings(&fs));
                let status = node.stat("a").unwrap();
                assert!(
                    status.private && status.generation != 5 && status.level == new_level,
                    "{status:?}"
                );
                assert!(node.get("a").unwrap() == Some(bytes.clone()));
            }
        }
    }
}

#[test]
fn a_replica_that_began_before_a_removal_does_not_restore_its_generation() {
    let node = TestNode::open(&create_settings(&SimFs::default()));
    let terms = Some(Terms { generation: 5, gentle: false });
    let open_writer =
        |level: StorageLevel| wait(node.0.writer(key("a"), &level.into(), terms)).unwrap();
    wait(open_writer(StorageLevel::DISK_ONLY).finish(pattern(1, 9))).unwrap();
    let writer = open_writer(StorageLevel::DURABLE);
    assert_eq!(node.remove("a"), Ok(1));
    assert!(wait(writer.finish(pattern(1, 9))).is_err());
    assert_eq!(node.stat("a"), None);
}

#[tokio::test(start_paused = true)]
async fn the_space_of_a_failed_removal_and_of_a_cancelled_put_comes_back() {
    let fs = SimFs::default();
    let node = Node::open(create_settings(&fs)).unwrap();
    tokio::spawn(node.clone().keep_expiring());
    let options = StorageLevel::DISK_ONLY.into();
    node.put(key("removed"), pattern(1, 600_000), &options).await.unwrap();
    let mut writer = node.writer(key("cancelled"), &options, None).await.unwrap();
    writer.write(pattern(2, 600_000)).await.unwrap();
    fs.break_directory("/a");
    drop(writer);
    assert!(node.remove(&Selector::Everything).await.is_err());
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(fs.used().0 > 1_200_000);
    fs.heal();
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!((fs.used().0, node.usage().unwrap().disk_used), (0, 0));
}

#[tokio::test]
async fn a_cancelled_put_has_left_nothing_when_its_name_is_released() {
    for len in LENS {
        let fs = SimFs::default();
        let node = Node::open(create_settings(&fs)).unwrap();
        fs.slow_syncs(Duration::from_millis(5));
        let options = StorageLevel::DURABLE.into();
        let mut put = Box::pin(node.put(key("a"), pattern(1, len), &options));
        assert!(futures_util::FutureExt::now_or_never(&mut put).is_none());
        drop(put);
        let next_writer = node.writer(key("a"), &options, None).await.unwrap();
        let copy = Node::open(create_settings(&SimFs::with_contents(&fs.get_all_files()))).unwrap();
        assert!(!next_writer.exists() && !copy.holds(key("a")));
    }
}

#[test]
fn what_is_acknowledged_after_a_failed_call_survives_a_power_cut() {
    // The fault falls on each call in turn, and so also on each sync of the directory.
    for (len, call_count) in LENS.into_iter().flat_map(|len| (0..40).map(move |count| (len, count)))
    {
        let fs = SimFs::default();
        let node = TestNode::open(&create_settings(&fs));
        let bytes = pattern(1, len);
        let retry = |call: &dyn Fn() -> bool| assert!(call() || call(), "call_count={call_count}");
        fs.plan(call_count, Fault::Once);
        for name in ["removed", "kept"] {
            retry(&|| node.put(name, &bytes, StorageLevel::DURABLE).is_ok());
        }
        retry(&|| node.remove("removed").is_ok());
        node.kill(&fs);
        fs.cut_power(&mut Rng::with_seed(0), 0.0);
        let node = TestNode::open(&create_settings(&fs));
        assert!(
            node.stat("removed").is_none() && node.get("kept").unwrap() == Some(bytes),
            "call_count={call_count}"
        );
    }
}

#[test]
fn a_node_restarts_and_removes_blocks_on_a_full_file_system() {
    for has_indexes in [true, false] {
        let fs = SimFs::default();
        let node = TestNode::open(&create_settings(&fs));
        for (name, len) in [("small", 100), ("large", 600_000), ("kept", 100)] {
            node.put(name, &pattern(1, len), StorageLevel::DURABLE).unwrap();
        }
        node.kill(&fs);
        for path in fs
            .contents()
            .into_keys()
            .filter(|path| !has_indexes && path.extension().unwrap() == "idx")
        {
            fs.remove(&path).unwrap();
        }
        fs.fill();
        let node = TestNode::open(&create_settings(&fs));
        assert_eq!([node.remove("small"), node.remove("large")], [Ok(1), Ok(1)]);
        assert!(
            fs.used().0 < 100_000 && node.put("new", &Bytes::new(), StorageLevel::DURABLE).is_err()
        );
        fs.heal();
        node.put("new", &Bytes::new(), StorageLevel::DURABLE).unwrap();
        let run = node.0.get_storage_identity().run;
        node.kill(&fs);
        fs.cut_power(&mut Rng::with_seed(0), 0.0);
        let node = TestNode::open(&create_settings(&fs));
        assert_eq!(node.0.get_storage_identity().previous_run, run);
        assert_eq!(
            ["small", "large", "kept", "new"].map(|name| node.0.holds((&block_key(name)).into())),
            [false, false, true, true]
        );
    }
}
