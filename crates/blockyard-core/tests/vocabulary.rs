//! Names, levels, sizes, ranges and digests.

use blockyard_core::checksum::{CHUNK_LEN, Digest, checksum};
use blockyard_core::*;

#[test]
fn spark_names_parse_into_their_kinds_and_print_unchanged() {
    use BlockKind::*;
    let uuid = "123e4567-e89b-12d3-a456-426614174000";
    for (name, kind) in [
        ("rdd_1_2", Rdd { rdd: 1, partition: 2 }),
        ("rdd_0_4294967295", Rdd { rdd: 0, partition: u32::MAX }),
        ("shuffle_1_2_3", Shuffle { shuffle: 1, map: 2, reduce: 3 }),
        ("shuffle_1_8589934592_3", Shuffle { shuffle: 1, map: 1 << 33, reduce: 3 }),
        ("shuffle_1_2_3_5", ShuffleRun { shuffle: 1, map: 2, from: 3, to: 5 }),
        ("shuffle_4_5_0.data", ShuffleData { shuffle: 4, map: 5 }),
        ("shuffle_4_5_0.index", ShuffleIndex { shuffle: 4, map: 5 }),
        ("broadcast_42", Broadcast { broadcast: 42, field: None }),
        ("broadcast_42_piece0", Broadcast { broadcast: 42, field: Some("piece0") }),
        ("taskresult_60", TaskResult { task: 60 }),
        ("input-1-100", Stream { stream: 1, unique: 100 }),
        (&format!("temp_local_{uuid}"), TempLocal { uuid }),
        (&format!("temp_shuffle_{uuid}"), TempShuffle { uuid }),
        ("test_any text", Test { text: "any text" }),
    ] {
        let id = BlockId::new(name).unwrap();
        assert_eq!((id.kind(), id.to_string().as_str()), (kind, name));
    }
    assert_eq!(BlockId::rdd(3, 7).as_str(), "rdd_3_7");
    assert_eq!(BlockId::shuffle(1, 2, 3).family(), Some(Family::Shuffle(1)));
    assert_eq!(BlockId::broadcast(4).family(), Some(Family::Broadcast(4)));
}

#[test]
fn any_other_text_is_a_plain_name() {
    for name in [
        "myblock",
        "rdd_1",
        "rdd_-1_2",
        "rdd_+1_2",
        "rdd_01_2",
        "rdd_1_2_3",
        "rdd_4294967296_0",
        "taskresult_99999999999999999999999",
        "shuffle_1_2_1.data",
        "broadcast_1_",
        "broadcast_1_a-b",
        "temp_local_x",
        "a/../b",
        " ",
        "données 🧱",
        &"x".repeat(1024),
    ] {
        let id = BlockId::new(name).unwrap();
        assert_eq!((id.kind(), id.family(), id.as_str()), (BlockKind::Plain, None, name));
    }
}

#[test]
fn empty_long_and_control_names_are_refused_without_echoing_the_controls() {
    for name in ["", &"x".repeat(1025), "a\nb", "\x1b[2J", "a\0", "a\u{9b}b", "\x7f"] {
        let error = BlockId::new(name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(!error.to_string().contains(char::is_control));
    }
    assert!(App::new(&"x".repeat(256)).is_err());
}

#[test]
fn levels_keep_sparks_flags_and_survive_encoding() {
    for (name, flags, copies) in [
        ("MEMORY_AND_DISK_2", 13, 2),
        ("MEMORY_AND_DISK_SER", 12, 1),
        ("MEMORY_ONLY", 5, 1),
        ("MEMORY_ONLY_SER_39", 4, 39),
        ("DISK_ONLY_3", 8, 3),
        ("OFF_HEAP", 14, 1),
        ("DURABLE_2", 28, 2),
        ("EXTERNAL", 32, 1),
    ] {
        let level: StorageLevel = name.to_lowercase().parse().unwrap();
        assert_eq!((level.flags(), level.copies()), (flags, copies));
        assert_eq!(StorageLevel::from_flags(flags.into(), copies.into()), Ok(level));
        assert_eq!(level.to_string(), name);
    }
    assert_eq!("MEMORY_AND_DISK_DESER".parse(), Ok(StorageLevel::MEMORY_AND_DISK));
}

#[test]
fn levels_that_store_nothing_or_have_no_valid_copy_count_are_refused() {
    for name in ["MEMORY_TWICE", "NONE", "", "DISK_ONLY_0", "DISK_ONLY_40", "DISK_ONLY_258"] {
        assert_eq!(name.parse::<StorageLevel>().unwrap_err().kind(), ErrorKind::Invalid, "{name}");
    }
    assert!(StorageLevel::from_flags(0, 1).is_err());
}

#[test]
fn merged_levels_have_the_stronger_promise_and_the_larger_count() {
    let merge = |a: &str, b: &str| a.parse::<StorageLevel>().unwrap().merge(b.parse().unwrap());
    assert_eq!(merge("MEMORY_ONLY_3", "DISK_ONLY").to_string(), "DISK_ONLY_3");
    assert_eq!(merge("DURABLE", "MEMORY_AND_DISK_2").to_string(), "DURABLE_2");
    assert_eq!(merge("OFF_HEAP", "MEMORY_AND_DISK").to_string(), "OFF_HEAP");
}

#[test]
fn sizes_read_as_their_writers_mean_them() {
    for (text, bytes) in [
        ("4096", 4096),
        ("512MiB", 512 << 20),
        (" 512 mib ", 512 << 20),
        ("2GB", 2_000_000_000),
        ("4g", 4 << 30),
        ("1.5G", 3 << 29),
        ("1Gi", 1 << 30),
    ] {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
    for text in ["", "lots", "-1g", "1,5g", "4 gigs", "g"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn ranges_must_lie_inside_the_block() {
    assert_eq!(ByteRange::new(2..=4).within(5), Ok(2..5));
    assert_eq!(ByteRange::new(5..).within(5), Ok(5..5));
    assert!(ByteRange::new(0..6).within(5).is_err());
    assert!(ByteRange::new(6..).within(5).is_err());
    assert!(ByteRange { start: 3, end: Some(2) }.within(5).is_err());
}

#[test]
fn a_digest_does_not_depend_on_how_the_bytes_were_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for len in [0, 1, CHUNK_LEN - 1, CHUNK_LEN, 3 * CHUNK_LEN, 3 * CHUNK_LEN + 5] {
        let mut bytes = vec![0; len];
        random.fill(&mut bytes);
        for piece_len in [1000, CHUNK_LEN, CHUNK_LEN + 1, 2 * CHUNK_LEN + 7] {
            let mut digest = Digest::default();
            bytes.chunks(piece_len).for_each(|piece| digest.update(piece));
            assert_eq!(digest.value(), Digest::of(&bytes));
        }
        assert_ne!(Digest::of(&bytes), Digest::of(&[&bytes[..], &[0]].concat()));
    }
}

#[test]
fn the_stored_checksum_function_is_xxh3() {
    assert_eq!(checksum(b""), 0x2d06_8005_38d3_94c2);
}
