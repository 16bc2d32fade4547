//! Files that changed while the node was stopped.

use std::collections::BTreeMap;
use std::path::PathBuf;

use blockyard_core::{ByteRange, ErrorKind, StorageLevel};
use bytes::Bytes;

use crate::support::{TestNode, pattern, settings};
use blockyard_simfs::SimFs;

type Files = BTreeMap<PathBuf, Vec<u8>>;

const KEPT: [&str; 3] = ["first", "third", "last"];

fn open(fs: &SimFs) -> TestNode {
    TestNode::open(&settings(fs, 1 << 20, 1 << 20))
}

fn content(name: &str) -> Bytes {
    pattern(name.bytes().map(u64::from).sum(), 50)
}

/// One segment with three blocks, and a removed one among them.
fn stored_files() -> Files {
    let fs = SimFs::default();
    let node = open(&fs);
    for name in ["first", "removed", "third", "last"] {
        node.put(name, &content(name), StorageLevel::DURABLE).unwrap();
    }
    node.remove("removed").unwrap();
    drop(node);
    fs.contents()
}

/// Damages each file at each position in turn, and gives the blocks that were corrupt each time.
fn corrupt_after(damage: impl Fn(&mut Vec<u8>, usize)) -> Vec<Vec<&'static str>> {
    let (intact, mut outcomes) = (stored_files(), Vec::new());
    for (path, position) in
        intact.iter().flat_map(|(path, it)| (0..it.len()).map(move |n| (path, n)))
    {
        let mut files = intact.clone();
        damage(files.get_mut(path).unwrap(), position);
        let fs = SimFs::with_contents(&files);
        let corrupt = |node: &TestNode| {
            assert_eq!(node.stat("removed"), None, "{path:?} at {position}");
            Vec::from_iter(KEPT.into_iter().filter(|name| match node.get(name) {
                Ok(found) => {
                    assert_eq!(found, Some(content(name)), "{name}: {path:?} at {position}");
                    false
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
                    true
                }
            }))
        };
        let first_start = corrupt(&open(&fs));
        let node = open(&fs);
        assert_eq!(corrupt(&node), first_start, "{path:?} at {position}");
        node.remove("third").unwrap();
        node.kill(&fs);
        assert_eq!(open(&fs).stat("third"), None, "{path:?} at {position}");
        outcomes.push(first_start);
    }
    outcomes
}

#[test]
fn a_flipped_byte_costs_at_most_the_block_it_is_in() {
    let outcomes = corrupt_after(|file, position| file[position] ^= 0xff);
    assert!(outcomes.iter().all(|corrupt| corrupt.len() <= 1));
    // Only a block's own bytes and their checksum have no second copy.
    assert_eq!(outcomes.iter().flatten().count(), KEPT.len() * (50 + 8));
}

#[test]
fn a_missing_byte_costs_at_most_the_block_it_was_in() {
    let outcomes = corrupt_after(|file, position| _ = file.remove(position));
    assert!(outcomes.iter().all(|corrupt| corrupt.len() <= 1));
    assert!(outcomes.iter().flatten().count() >= KEPT.len() * 50);
}

#[test]
fn a_file_cut_short_costs_the_blocks_past_the_cut() {
    let outcomes = corrupt_after(Vec::truncate);
    assert!(outcomes.iter().all(|corrupt| KEPT.ends_with(corrupt)));
    assert!(outcomes.contains(&vec!["last"]) && outcomes.contains(&KEPT.to_vec()));
}

#[test]
fn a_block_whose_file_is_gone_stays_listed_as_corrupt_until_it_is_put_again() {
    for len in [100, 200_000] {
        let (fs, bytes) = (SimFs::default(), pattern(1, len));
        open(&fs).put("a", &bytes, StorageLevel::DISK_ONLY).unwrap();
        let mut files = fs.contents();
        files.retain(|path, _| path.extension().unwrap() == "idx");
        let node = open(&SimFs::with_contents(&files));
        for _ in 0..2 {
            assert_eq!(node.get("a").unwrap_err().kind(), ErrorKind::Corrupt);
            assert_eq!(node.stat("a").unwrap().size, len as u64);
        }
        let other = node.put("a", &pattern(2, len), StorageLevel::DISK_ONLY);
        assert_eq!(other.unwrap_err().kind(), ErrorKind::Conflict);
        node.put("a", &bytes, StorageLevel::DISK_ONLY).unwrap();
        assert_eq!(node.get("a").unwrap(), Some(bytes));
    }
}

#[test]
fn ranges_are_verified_and_those_beside_the_damage_still_read() {
    let (fs, bytes) = (SimFs::default(), pattern(1, 300_000));
    open(&fs).put("a", &bytes, StorageLevel::DISK_ONLY).unwrap();
    let mut files = fs.get_all_files();
    files.values_mut().max_by_key(|file| file.len()).unwrap()[100_000] ^= 1;
    let node = open(&SimFs::with_contents(&files));
    let range = |start, end| node.get_range("a", ByteRange::new(start..end));
    assert_eq!(range(70_000, 70_001).unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(range(10, 65_536).unwrap(), Some(bytes.slice(10..65_536)));
    assert_eq!(range(131_072, 300_000).unwrap(), Some(bytes.slice(131_072..)));
    assert_eq!(node.0.usage().unwrap().counters.corrupt_reads, 1);
}

#[test]
fn a_read_that_threads_share_is_verified_from_end_to_end() {
    let open = |fs: &SimFs| TestNode::open(&settings(fs, 1 << 20, 64 << 20));
    let (fs, bytes) = (SimFs::default(), pattern(1, 9_000_000));
    open(&fs).put("a", &bytes, StorageLevel::DISK_ONLY).unwrap();
    let ragged = ByteRange::new(12_345..8_999_999);
    assert!(open(&fs).get_range("a", ragged).unwrap() == Some(bytes.slice(12_345..8_999_999)));
    for offset in (500_000..9_000_000).step_by(2 << 20) {
        let mut files = fs.get_all_files();
        files.values_mut().max_by_key(|file| file.len()).unwrap()[offset] ^= 1;
        let node = open(&SimFs::with_contents(&files));
        assert_eq!(node.get("a").unwrap_err().kind(), ErrorKind::Corrupt);
        assert_eq!(node.0.usage().unwrap().counters.corrupt_reads, 1);
    }
}

#[test]
fn a_block_that_holds_its_own_segments_files_is_not_taken_for_other_blocks() {
    let fs = SimFs::default();
    let node = open(&fs);
    node.put("removed", &content("removed"), StorageLevel::DISK_ONLY).unwrap();
    let backup = Bytes::from_iter(fs.contents().into_values().flatten());
    node.put("backup", &backup, StorageLevel::DISK_ONLY).unwrap();
    node.remove("removed").unwrap();
    node.kill(&fs);
    let mut files = fs.contents();
    files.retain(|path, _| path.extension().unwrap() != "idx");
    let node = open(&SimFs::with_contents(&files));
    assert_eq!((node.stat("removed"), node.get("backup").unwrap()), (None, Some(backup)));
}
