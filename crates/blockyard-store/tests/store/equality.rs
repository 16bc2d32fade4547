//! Equal means the same bytes, and not the same digest.

use std::sync::Arc;

use blockyard_core::checksum::{CHUNK_LEN, Digest};
use blockyard_core::{ByteRange, Codec, ErrorKind, PutOptions, Result, StorageLevel};
use blockyard_simfs::SimFs;
use blockyard_store::{BlockStore, DiskStore, Live, Terms};
use bytes::Bytes;

use crate::support::{TestNode, block_key, key, pattern, settings, wait};

/// Two compressible values with one digest, which differ after `chunk_count` chunks. XXH3 ignores bytes
/// 8 to 15 of a short input whose first 8 bytes equal its default secret.
fn create_collision(chunk_count: usize) -> [Bytes; 2] {
    let values = [b"pay=0001", b"pay=9999"].map(|text| {
        let secret = 0xb8fe_6c39_23a4_4bbe_u64.to_be_bytes();
        Bytes::from([&vec![7; chunk_count * CHUNK_LEN][..], &secret, text, &[0; 16]].concat())
    });
    assert_eq!(Digest::of(&values[0]), Digest::of(&values[1]));
    values
}

fn open_node(fs: &SimFs) -> TestNode {
    TestNode::open(&settings(fs, 4 << 20, 16 << 20))
}

#[test]
fn other_bytes_with_the_same_digest_conflict_in_every_tier_and_form() {
    let levels = [StorageLevel::MEMORY_ONLY, StorageLevel::DISK_ONLY, StorageLevel::DURABLE];
    for [first, second] in [0, 6].map(create_collision) {
        for (level, codec) in
            levels.into_iter().flat_map(|level| [(level, Codec::None), (level, Codec::Lz4)])
        {
            let node = open_node(&SimFs::default());
            node.put_stream("a", &first, &PutOptions::from(level).with_codec(codec)).unwrap();
            for level in levels {
                for result in
                    [node.put("a", &second, level), node.put_stream("a", &second, &level.into())]
                {
                    assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict);
                }
                assert!(node.put_stream("a", &first, &level.into()).unwrap().existed);
                assert!(node.get("a").unwrap() == Some(first.clone()));
            }
        }
    }
}

struct LiveBytes(Bytes);

impl Live for LiveBytes {
    fn weight(&self) -> u64 {
        self.size()
    }

    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn serialize(&self) -> Result<Bytes> {
        Ok(self.0.clone())
    }
}

#[test]
fn live_values_are_compared_by_their_bytes() {
    let [first, second] = create_collision(0);
    let node = open_node(&SimFs::default());
    let put_live = |bytes: &Bytes| {
        let writer = wait(node.0.writer(key("a"), &StorageLevel::MEMORY_ONLY.into(), None))?;
        wait(writer.finish_live(Arc::new(LiveBytes(bytes.clone()))))
    };
    put_live(&first).unwrap();
    assert_eq!(put_live(&second).unwrap_err().kind(), ErrorKind::Conflict);
    assert!(put_live(&first).unwrap().existed);
}

#[tokio::test]
async fn the_disk_store_compares_bytes() {
    let [first, second] = create_collision(1);
    let directory = tempfile::tempdir().unwrap();
    let store = DiskStore::open(&[directory.path().into()], 8 << 20).unwrap();
    store.put(&block_key("a"), first).await.unwrap();
    assert_eq!(store.put(&block_key("a"), second).await.unwrap_err().kind(), ErrorKind::Conflict);
}

#[test]
fn a_put_with_the_digest_of_a_corrupt_block_stores_its_own_bytes() {
    let [first, second] = create_collision(9);
    for (corrupt_offset, is_stream) in
        [(1000, false), (1000, true), (400_000, false), (400_000, true)]
    {
        let fs = SimFs::default();
        open_node(&fs).put("a", &first, StorageLevel::DISK_ONLY).unwrap();
        let mut files = fs.get_all_files();
        files.values_mut().max_by_key(|file| file.len()).unwrap()[corrupt_offset] ^= 1;
        let fs = SimFs::with_contents(&files);
        let node = open_node(&fs);
        let put = |bytes| match is_stream {
            true => node.put_stream("a", bytes, &StorageLevel::DISK_ONLY.into()),
            false => node.put("a", bytes, StorageLevel::DISK_ONLY),
        };
        let other_digest = Bytes::from([&first[..first.len() - 1], &[1]].concat());
        assert_eq!(put(&other_digest).unwrap_err().kind(), ErrorKind::Conflict);
        assert!(put(&second).unwrap().existed);
        drop(node);
        // The old record is back, and intact, as if its removal had failed and its fault had passed.
        files.values_mut().max_by_key(|file| file.len()).unwrap()[corrupt_offset] ^= 1;
        files.extend(fs.get_all_files());
        for fs in [fs, SimFs::with_contents(&files)] {
            assert!(open_node(&fs).get("a").unwrap() == Some(second.clone()));
        }
    }
}

#[test]
fn only_a_higher_generation_replaces_a_replica_with_the_same_digest() {
    let [first, second] = create_collision(0);
    for level in [StorageLevel::MEMORY_ONLY, StorageLevel::DISK_ONLY] {
        let node = open_node(&SimFs::default());
        let put = |bytes: &Bytes, generation| {
            let terms = Some(Terms { generation, gentle: false });
            wait(wait(node.0.writer(key("a"), &level.into(), terms))?.finish(bytes.clone()))
        };
        put(&first, 5).unwrap();
        assert_eq!(put(&second, 5).unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(put(&pattern(1, 32), 6).unwrap_err().kind(), ErrorKind::Conflict);
        put(&second, 6).unwrap();
        assert_eq!(node.get("a").unwrap(), Some(second.clone()));
    }
}

#[test]
fn scratch_space_that_ends_early_holds_only_its_own_bytes() {
    let node = open_node(&SimFs::default());
    let bytes = pattern(1, 200_000);
    let options = PutOptions::from(StorageLevel::MEMORY_AND_DISK).with_len(300_000);
    let mut writer = wait(node.0.writer(key("a"), &options, None)).unwrap();
    wait(writer.write(bytes.clone())).unwrap();
    let reader = wait(writer.read_back()).unwrap();
    assert!(wait(reader.read_at(ByteRange::ALL)).unwrap() == bytes);
}
