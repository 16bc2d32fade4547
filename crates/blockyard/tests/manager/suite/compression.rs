//! Compressed blocks.

use blockyard::ErrorKind::Conflict;
use blockyard::{BlockManager, Bytes, Codec, Compression, PutOptions, StorageLevel as Level};
use futures_util::{TryStreamExt, stream};

use super::MODE;
use crate::support::{kind, pattern, usage};

/// Runs that shrink and runs that do not, across the edges of chunks.
fn mixed(len: usize) -> Bytes {
    let noise = pattern("noise", len);
    (0..len).map(|at| if at / 150_000 % 3 == 2 { noise[at] } else { (at / 40) as u8 }).collect()
}

async fn stored_size(yard: &BlockManager, name: &str) -> u64 {
    yard.stat(name).await.unwrap().unwrap().stored_size
}

#[tokio::test]
async fn compressed_blocks_come_back_whole_by_range_and_in_pieces() {
    let (yard, mut random) = (MODE.open().await, fastrand::Rng::with_seed(4));
    for (codec, level, size, streamed) in [
        (Codec::Lz4, Level::MEMORY_ONLY, 5000, false),
        (Codec::Zstd, Level::DISK_ONLY, 65_536, true),
        (Codec::Zstd, Level::MEMORY_AND_DISK, 700_000, false),
        (Codec::Lz4, Level::DURABLE, 1_300_001, true),
        (Codec::Lz4, Level::MEMORY_AND_DISK, 14_000_000, true),
    ] {
        let (name, bytes, options) =
            (size.to_string(), mixed(size), PutOptions::from(level).with_codec(codec));
        let pieces = stream::iter(
            bytes.chunks(70_001).map(|it| blockyard::Result::<_>::Ok(bytes.slice_ref(it))),
        );
        let result = match streamed {
            true => yard.put_stream(&name, pieces, options).await,
            false => yard.put_with(&name, bytes.clone(), options).await,
        };
        assert_eq!(
            (result.unwrap().size, yard.stat(&name).await.unwrap().unwrap().size),
            (size as u64, size as u64)
        );
        assert!(stored_size(&yard, &name).await < size as u64 / 2, "{name}");
        assert!(yard.bytes(&name).await.unwrap() == bytes);
        for _ in 0..20 {
            let start = random.usize(..=size);
            let end = random.usize(start..=size.min(start + 200_000));
            assert!(
                *yard.get_range(&name, start as u64..end as u64).await.unwrap().unwrap()
                    == bytes[start..end]
            );
        }
        let read: Vec<Bytes> = yard
            .reader(&name, 7..)
            .await
            .unwrap()
            .unwrap()
            .into_stream()
            .try_collect()
            .await
            .unwrap();
        assert!(read.concat() == bytes[7..]);
    }
}

#[tokio::test]
async fn bytes_that_do_not_shrink_are_stored_as_they_are() {
    let yard = MODE.open().await;
    for (size, codec) in [(0, Codec::Lz4), (3, Codec::Zstd), (900_000, Codec::Lz4)] {
        let (name, bytes) = (size.to_string(), pattern("a", size));
        yard.put_with(&name, bytes.clone(), PutOptions::default().with_codec(codec)).await.unwrap();
        assert!(
            stored_size(&yard, &name).await == size as u64
                && yard.bytes(&name).await.unwrap() == bytes
        );
    }
}

#[tokio::test]
async fn the_codec_is_no_part_of_the_content() {
    let yard = MODE.open().await;
    for size in [10_000, 900_000] {
        let (name, bytes) = (size.to_string(), mixed(size));
        let steps = [
            (Level::MEMORY_ONLY, Codec::Lz4),
            (Level::MEMORY_AND_DISK, Codec::None),
            (Level::DISK_ONLY, Codec::Zstd),
            (Level::DURABLE, Codec::Lz4),
        ];
        for (step, (level, codec)) in steps.into_iter().enumerate() {
            let options = PutOptions::from(level).with_codec(codec);
            assert_eq!(
                yard.put_with(&name, bytes.clone(), options.clone()).await.unwrap().existed,
                step > 0
            );
            assert_eq!(
                kind(yard.put_with(&name, [&bytes[1..], b"!"].concat(), options).await),
                Some(Conflict)
            );
            assert!(yard.bytes(&name).await.unwrap() == bytes);
        }
    }
}

#[tokio::test]
async fn each_switch_compresses_the_records_of_its_own_kind_of_block() {
    let (yard, zeros) = (MODE.open().await, [vec![0u8; 10_000]]);
    let off = Compression {
        broadcast: false,
        shuffle: false,
        rdd: false,
        spill: false,
        ..Default::default()
    };
    let spill = "temp_local_00000000-0000-0000-0000-000000000000";
    for (switches, compressed) in [
        (Compression { shuffle: true, ..off }, "shuffle_0_0_0"),
        (Compression { broadcast: true, ..off }, "broadcast_0"),
        (Compression { rdd: true, ..off }, "rdd_0_0"),
        (Compression { spill: true, codec: Codec::Zstd, ..off }, spill),
    ] {
        for name in ["shuffle_0_0_0", "broadcast_0", "rdd_0_0", spill, "plain"] {
            let records = yard.records().with_compression(switches);
            records.put_slice(name, &zeros, Level::MEMORY_ONLY_SER).await.unwrap();
            let used = usage(&yard).await.memory_used;
            assert!(
                if name == compressed { used <= 1000 } else { used >= 10_000 },
                "{name}: {used}"
            );
            assert!(*yard.records::<Vec<u8>>().get_all(name).await.unwrap().unwrap() == zeros);
            yard.clear().await.unwrap();
        }
    }
}
