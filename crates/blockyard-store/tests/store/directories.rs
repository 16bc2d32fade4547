//! Directories that are missing, empty, outdated or replaced.

use blockyard_core::{ErrorKind, IncidentFilter, IncidentKind, Result, StorageLevel};
use blockyard_simfs::SimFs;
use blockyard_store::fs::FileSystem;
use blockyard_store::{Node, Settings};

use crate::support::{TestNode, key, pattern, settings, wait};

const BOTH: &[&str] = &["/a", "/b"];

fn open_node(fs: &SimFs, directories: &[&str], rejoin: bool) -> Result<TestNode> {
    let directories = directories.iter().map(Into::into).collect();
    Node::open(Settings { directories, rejoin, ..settings(fs, 1 << 20, 64 << 20) }).map(TestNode)
}

fn put_blocks(node: &TestNode, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        node.put(&seed.to_string(), &pattern(seed, 9), StorageLevel::DURABLE).unwrap();
    }
}

fn count_blocks(node: TestNode) -> u64 {
    node.0.usage().unwrap().blocks
}

fn list_disk_events(node: &TestNode) -> Vec<String> {
    let filter = IncidentFilter { kind: Some(IncidentKind::DiskFailed), ..Default::default() };
    node.0.activity().incidents(&filter).into_iter().map(|event| event.reason).collect()
}

#[track_caller]
fn assert_refused(fs: &SimFs, directories: &[&str], expected_text: &str) {
    let error = open_node(fs, directories, false).map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
    assert!(
        error.message().contains(expected_text) && error.message().contains("--rejoin"),
        "{error}"
    );
}

#[test]
fn a_standalone_node_needs_all_its_directories_in_any_order() {
    let fs = SimFs::default();
    put_blocks(&open_node(&fs, &["/a", "/b", "/c"], false).unwrap(), 0..9);
    assert_eq!(open_node(&fs, &["/d", "/c", "/a", "/b"], false).map(count_blocks), Ok(9));
    assert_refused(&fs, &["/a", "/c", "/d"], "\"/b\"");
    fs.move_directory("/b", "/moved");
    assert_refused(&fs, &["/a", "/b", "/c", "/d"], "\"/b\"");
    assert_eq!(open_node(&fs, &["/a", "/moved", "/c", "/d"], false).map(count_blocks), Ok(9));
}

#[test]
fn rejoin_gives_a_directory_up_and_is_needed_to_take_it_back() {
    let fs = SimFs::default();
    put_blocks(&open_node(&fs, BOTH, false).unwrap(), 0..8);
    let node = open_node(&fs, &["/a"], true).unwrap();
    assert!(matches!(&list_disk_events(&node)[..], [event] if event.contains("\"/b\"")));
    drop(node);
    assert_eq!(open_node(&fs, &["/a"], false).map(count_blocks), Ok(4));
    assert_refused(&fs, BOTH, "\"/b\"");
    assert_eq!(open_node(&fs, BOTH, true).map(count_blocks), Ok(8));
    assert_eq!(open_node(&fs, BOTH, false).map(count_blocks), Ok(8));
}

#[test]
fn a_standalone_node_refuses_an_outdated_copy_until_the_current_directory_is_back() {
    for (is_copied_while_running, is_killed) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let fs = SimFs::default();
        let mut node = open_node(&fs, BOTH, false).unwrap();
        if is_copied_while_running {
            fs.copy_directory("/b", "/copy");
        } else {
            drop(node);
            fs.copy_directory("/b", "/copy");
            node = open_node(&fs, BOTH, false).unwrap();
        }
        put_blocks(&node, 0..4);
        if is_killed {
            node.kill(&fs)
        } else {
            drop(node)
        }
        assert_refused(&fs, &["/a", "/copy"], "\"/copy\" is an outdated copy");
        assert_eq!(open_node(&fs, BOTH, false).map(count_blocks), Ok(4));
    }
}

#[test]
fn a_cluster_node_opens_degraded_with_a_missing_or_returning_directory() {
    let fs = SimFs::default();
    let node = open_node(&fs, BOTH, false).unwrap();
    wait(node.0.set_cluster(Some(7))).unwrap();
    put_blocks(&node, 0..8);
    let mut last_identity = node.0.get_storage_identity();
    assert_eq!((last_identity.previous_run, last_identity.degraded), (0, false));
    drop(node);
    for (directories, degraded, block_count) in
        [(&BOTH[..1], true, 4), (&BOTH[..1], false, 4), (BOTH, true, 8), (BOTH, false, 8)]
    {
        let node = open_node(&fs, directories, false).unwrap();
        let identity = node.0.get_storage_identity();
        assert_eq!((identity.previous_run, identity.degraded), (last_identity.run, degraded));
        assert!(identity.run > last_identity.run && identity.lock_id == last_identity.lock_id);
        assert_eq!(list_disk_events(&node).len(), usize::from(degraded));
        assert_eq!(count_blocks(node), block_count);
        last_identity = identity;
    }
}

#[test]
fn the_markers_of_directories_without_ids_are_honoured() {
    let fs = SimFs::default();
    let create_markers = |directory: &str, names: &[&str]| {
        for name in ["blockyard-format-1", "node-5", "directories-2"].iter().chain(names) {
            fs.create(format!("{directory}/{name}").as_ref()).unwrap();
        }
    };
    create_markers("/a", &["generation-20"]);
    assert_refused(&fs, BOTH, "\"/b\"");
    create_markers("/a", &["cluster-7", "incomplete-20"]);
    create_markers("/b", &["cluster-7", "generation-10", "0000000000000001.seg"]);
    assert_refused(&fs, BOTH, "\"/b\" is an outdated copy or was left out");
    assert_eq!(open_node(&fs, BOTH, true).unwrap().0.id(), 5);
    assert!(!open_node(&fs, BOTH, false).unwrap().0.get_storage_identity().degraded);
}

#[test]
fn nothing_is_acknowledged_into_a_replaced_directory_and_the_right_one_is_used_again() {
    for (len, is_replaced_by_copy) in [(9, false), (9, true), (600_000, false), (600_000, true)] {
        let fs = SimFs::default();
        let node = open_node(&fs, &["/a"], false).unwrap();
        let bytes = pattern(1, len);
        node.put("before", &bytes, StorageLevel::DISK_ONLY).unwrap();
        node.put("removed", &bytes, StorageLevel::DISK_ONLY).unwrap();
        node.put("in memory", &bytes, StorageLevel::MEMORY_AND_DISK).unwrap();
        fs.move_directory("/a", "/moved");
        if is_replaced_by_copy {
            fs.copy_directory("/moved", "/a");
        }
        let replaced_files = fs.get_all_files().into_keys().collect::<Vec<_>>();
        for name in ["before", "during"] {
            let error = node.put(name, &bytes, StorageLevel::DISK_ONLY).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
        }
        assert!(
            wait(node.0.drop_from_memory(key("in memory"))).is_err()
                && node.remove("removed").is_err()
        );
        assert!(fs.get_all_files().into_keys().eq(replaced_files));
        fs.move_directory("/moved", "/a");
        node.put("after", &bytes, StorageLevel::DISK_ONLY).unwrap();
        node.remove("removed").unwrap();
        drop(node);
        let node = open_node(&fs, &["/a"], false).unwrap();
        for name in ["before", "in memory", "after"] {
            assert!(node.get(name).unwrap() == Some(bytes.clone()));
        }
        assert_eq!(count_blocks(node), 3);
    }
}

#[test]
fn puts_avoid_a_real_directory_that_is_moved_after_many_appends() {
    let root = tempfile::tempdir().unwrap();
    let [first, second, moved] = ["first", "second", "moved"].map(|name| root.path().join(name));
    let open = |directories: &[&std::path::PathBuf], rejoin| {
        let directories = directories.iter().map(|path| path.join("data")).collect();
        TestNode::open(&Settings { directories, rejoin, disk: Some(64 << 20), ..Settings::new("") })
    };
    let node = open(&[&first, &second], false);
    let put = |seed: u64| {
        node.put(&seed.to_string(), &pattern(seed, 9), StorageLevel::DISK_ONLY).map(drop)
    };
    (0..1200).try_for_each(put).unwrap();
    std::fs::rename(&second, &moved).unwrap();
    (1200..1210).try_for_each(put).unwrap();
    drop(node);
    assert_eq!(count_blocks(open(&[&first], true)), 610);
}

#[test]
fn a_worker_with_private_blocks_needs_all_its_directories_because_no_index_lists_them() {
    let fs = SimFs::default();
    let node = open_node(&fs, BOTH, false).unwrap();
    wait(node.0.set_cluster(Some(7))).unwrap();
    let options = blockyard_core::PutOptions::default().private();
    for name in ["a", "b"] {
        wait(node.0.put(key(name), "x".into(), &options)).unwrap();
    }
    drop(node);
    fs.move_directory("/b", "/moved");
    assert_refused(&fs, BOTH, "\"/b\"");
    fs.move_directory("/moved", "/b");
    assert_eq!(open_node(&fs, BOTH, false).map(count_blocks), Ok(2));
}
