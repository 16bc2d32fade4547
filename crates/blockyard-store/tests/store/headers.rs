//! Corruption of both copies of a header, of a state word, or of a whole segment.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use blockyard_core::{ErrorKind, Result, StorageLevel};
use blockyard_simfs::SimFs;
use blockyard_store::{Node, Settings};

use crate::support::{TestNode, key, pattern, settings, wait};

type Files = BTreeMap<PathBuf, Vec<u8>>;

const KEPT_BLOCKS: [(&str, usize); 4] =
    [("first", 50), ("third", 50), ("last", 50), ("large", 200_000)];
/// From the start of a header to the block's name, in the app `default`.
const NAME_OFFSET: usize = 84 + "default".len();

/// Every run is in the same boot.
fn open_node(fs: &SimFs, rejoin: bool) -> Result<TestNode> {
    fs.set_boot_id(u64::MAX);
    Node::open(Settings { rejoin, ..settings(fs, 1 << 20, 2 << 20) }).map(TestNode)
}

/// The kept blocks, with the block `removed` after the first.
fn create_files(is_killed: bool, cluster: Option<u64>) -> Files {
    let fs = SimFs::default();
    let node = open_node(&fs, false).unwrap();
    wait(node.0.set_cluster(cluster)).unwrap();
    for (name, len) in [&KEPT_BLOCKS[..1], &[("removed", 50)], &KEPT_BLOCKS[1..]].concat() {
        node.put(name, &pattern(1, len), StorageLevel::DURABLE).unwrap();
    }
    node.remove("removed").unwrap();
    if is_killed {
        node.kill(&fs)
    } else {
        drop(node)
    }
    fs.get_all_files()
}

/// Calls `corrupt` with the bytes from the block's header on, in each file with one of `extensions`.
fn corrupt_headers(
    files: &Files,
    name: &str,
    extensions: &[&str],
    corrupt: fn(&mut [u8]),
) -> SimFs {
    let mut files = files.clone();
    for (path, bytes) in &mut files {
        if path
            .extension()
            .is_some_and(|extension| extensions.iter().any(|expected| extension == *expected))
            && let Some(position) = memchr::memmem::find(bytes, name.as_bytes())
        {
            corrupt(&mut bytes[position - NAME_OFFSET..]);
        }
    }
    SimFs::with_contents(&files)
}

/// The node opens only with `rejoin`, then has `block_count` blocks, and needs no flag afterwards.
#[track_caller]
fn assert_needs_rejoin(fs: &SimFs, block_count: u64) {
    for _ in 0..2 {
        assert_eq!(open_node(fs, false).map(drop).unwrap_err().kind(), ErrorKind::Corrupt);
    }
    for rejoin in [true, false] {
        let node = open_node(fs, rejoin).unwrap();
        assert_eq!(node.0.get_storage_identity().degraded, rejoin);
        assert_eq!((node.0.usage().unwrap().blocks, node.stat("removed")), (block_count, None));
    }
}

const STATE_CORRUPTIONS: [fn(&mut [u8]); 3] = [
    |header| header[..8].fill(0),
    |header| header[..8].fill(0xff),
    |header| header[..8].iter_mut().for_each(|byte| *byte ^= 0xff),
];

#[test]
fn a_corrupt_state_word_neither_removes_a_block_nor_brings_one_back() {
    let files = create_files(true, None);
    for corrupt in STATE_CORRUPTIONS {
        for name in ["first", "removed", "last", "large"] {
            for extensions in [&["idx"][..], &["seg", "blk"]] {
                let node =
                    open_node(&corrupt_headers(&files, name, extensions, corrupt), false).unwrap();
                assert_eq!(node.stat("removed"), None);
                for (name, len) in KEPT_BLOCKS {
                    assert!(node.get(name).unwrap() == Some(pattern(1, len)));
                }
            }
            let fs = corrupt_headers(&files, name, &["idx", "seg", "blk"], corrupt);
            assert_needs_rejoin(&fs, if name == "removed" { 4 } else { 3 });
        }
    }
}

#[test]
fn a_block_whose_headers_are_both_corrupt_is_never_reported_absent() {
    let corruptions: [fn(&mut [u8]); 3] =
        [|header| header[NAME_OFFSET] ^= 1, |header| header[9] ^= 1, |header| header[..96].fill(0)];
    for files in [create_files(false, None), create_files(true, None)] {
        for (name, _) in KEPT_BLOCKS {
            for corrupt in corruptions {
                assert_needs_rejoin(
                    &corrupt_headers(&files, name, &["idx", "seg", "blk"], corrupt),
                    3,
                );
            }
        }
    }
}

#[test]
fn a_block_whose_entry_and_bytes_are_corrupt_stays_listed() {
    for files in [create_files(false, None), create_files(true, None)] {
        let files =
            corrupt_headers(&files, "last", &["idx"], |header| header[9] ^= 1).get_all_files();
        let fs = corrupt_headers(&files, "last", &["seg"], |header| header[110] ^= 1);
        assert_eq!(
            open_node(&fs, false).unwrap().get("last").unwrap_err().kind(),
            ErrorKind::Corrupt
        );
    }
}

#[test]
fn a_segment_that_is_deleted_or_emptied_is_noticed() {
    for (extension, block_count) in [(".seg", 1), (".blk", 3)] {
        let is_affected = |path: &PathBuf| path.to_str().unwrap().contains(extension);
        for is_killed in [false, true] {
            let mut files = create_files(is_killed, None);
            files.retain(|path, _| !is_affected(path));
            assert_needs_rejoin(&SimFs::with_contents(&files), block_count);
        }
        let mut files = create_files(false, None);
        files.iter_mut().filter(|(path, _)| is_affected(path)).for_each(|(_, bytes)| bytes.clear());
        assert_needs_rejoin(&SimFs::with_contents(&files), block_count);
    }
}

#[test]
fn a_cluster_node_opens_degraded_once_after_losing_a_record() {
    let files = create_files(false, Some(7));
    let fs = corrupt_headers(&files, "third", &["idx", "seg"], |header| header[9] ^= 1);
    for expected_degraded in [true, false] {
        let node = open_node(&fs, false).unwrap();
        assert_eq!(node.0.get_storage_identity().degraded, expected_degraded);
        assert_eq!(node.0.usage().unwrap().blocks, 3);
    }
}

#[test]
fn segments_without_markers_have_zeros_for_live_and_ones_for_removed() {
    let mut files = create_files(false, None);
    files.retain(|_, bytes| !bytes.is_empty());
    for name in ["first", "removed", "third", "last", "large"] {
        let corrupt = STATE_CORRUPTIONS[usize::from(name == "removed")];
        files = corrupt_headers(&files, name, &["idx", "seg", "blk"], corrupt).get_all_files();
    }
    let node = open_node(&SimFs::with_contents(&files), false).unwrap();
    assert_eq!((node.0.usage().unwrap().blocks, node.stat("removed")), (4, None));
}

#[tokio::test(start_paused = true)]
async fn a_torn_block_is_absent_after_a_power_cut_and_a_synced_one_is_corrupt() {
    for is_synced in [false, true] {
        let fs = SimFs::default();
        let node = open_node(&fs, false).unwrap();
        let background = tokio::spawn(node.0.clone().keep_expiring());
        node.0
            .put(key("large"), pattern(1, 200_000), &StorageLevel::DISK_ONLY.into())
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_secs(if is_synced { 200 } else { 1 })).await;
        background.abort();
        let rebooted = corrupt_headers(&fs.get_all_files(), "large", &["blk"], |record| {
            record[512..1024].fill(0)
        });
        let node = Node::open(settings(&rebooted, 1 << 20, 2 << 20)).unwrap();
        assert_eq!(node.holds(key("large")), is_synced);
        assert_eq!(node.activity().incidents(&Default::default()).len(), usize::from(!is_synced));
    }
}
