//! A million records in and out, and compression beside the bare codecs.

use std::hint::black_box;

use blockyard::blocking::BlockManager;
use blockyard::{Bytes, Codec, PutOptions, StorageLevel};
use blockyard_core::checksum::CHUNK_LEN;

use crate::race::{Table, Timings, time};

const COUNT: usize = 1_000_000;
/// A number and 16 characters.
const RECORD_LEN: usize = 24;

type Row = (u64, String);

pub fn run(table: &mut Table) {
    let rows = Vec::from_iter(
        (0..COUNT).map(|_| (fastrand::u64(..), format!("{:016x}", fastrand::u64(..)))),
    );
    let directory = tempfile::tempdir().unwrap();
    let yard = BlockManager::open(directory.path()).unwrap();
    let records = yard.records::<Row>();
    let mut round = || {
        let mut timings = Timings::new();
        for (level, put, get) in [
            (StorageLevel::MEMORY_ONLY_SER, "put, MEMORY_ONLY_SER", "get, MEMORY_ONLY_SER"),
            (StorageLevel::DISK_ONLY, "put, DISK_ONLY", "get, DISK_ONLY"),
        ] {
            timings.push((
                put,
                time(1, |_| drop(records.put_slice("rdd_0_0", &rows, level).unwrap())),
            ));
            let characters =
                || records.get("rdd_0_0").unwrap().unwrap().map(|row| row.unwrap().1.len());
            timings.push((get, time(1, |_| assert_eq!(characters().sum::<usize>(), 16 * COUNT))));
            assert!(*records.get_all("rdd_0_0").unwrap().unwrap() == rows);
            yard.clear().unwrap();
        }
        let mut source = Some(rows.clone());
        let put = |_| {
            drop(records.put("rdd_0_0", source.take().unwrap(), StorageLevel::MEMORY_ONLY).unwrap())
        };
        timings.push(("put, MEMORY_ONLY", time(1, put)));
        let characters = || {
            records
                .get_all("rdd_0_0")
                .unwrap()
                .unwrap()
                .iter()
                .map(|row| row.1.len())
                .sum::<usize>()
        };
        timings.push(("get, MEMORY_ONLY", time(1, |_| assert_eq!(characters(), 16 * COUNT))));
        yard.clear().unwrap();
        timings
    };
    table.race(COUNT * RECORD_LEN, &mut [("blockyard", &mut round)]);
}

pub fn run_codecs(table: &mut Table) {
    const TOTAL: usize = 64 << 20;
    let line = |_| {
        format!("{},GET,/item/{},200\n", fastrand::u32(1_700_000..1_800_000), fastrand::u16(..))
    };
    let text = Bytes::from_iter((0..).flat_map(|n: u64| line(n).into_bytes()).take(TOTAL));
    let directory = tempfile::tempdir().unwrap();
    let yard = BlockManager::open(directory.path()).unwrap();
    for (codec, put, get) in
        [(Codec::Lz4, "lz4 put", "lz4 get"), (Codec::Zstd, "zstd put", "zstd get")]
    {
        for size in [64 << 10, TOTAL] {
            let (count, block) = (TOTAL / size, |n: usize| text.slice(n * size..(n + 1) * size));
            let options = PutOptions::from(StorageLevel::MEMORY_ONLY).with_codec(codec);
            let mut stored = || {
                let puts = time(count, |n| {
                    drop(yard.put_with(n.to_string(), block(n), options.clone()).unwrap())
                });
                let gets = time(count, |n| {
                    assert_eq!(yard.get(n.to_string()).unwrap().unwrap().len(), size)
                });
                assert!(*yard.get("0").unwrap().unwrap() == *block(0));
                yard.clear().unwrap();
                vec![(put, puts), (get, gets)]
            };
            let (mut packed, mut sink) = (vec![1; 2 * TOTAL], vec![1; size]);
            let mut bare = || {
                let (puts, gets) = bare_codec(codec, &text, &mut packed, &mut sink);
                vec![(put, puts / count as f64), (get, gets / count as f64)]
            };
            table.race(size, &mut [("blockyard", &mut stored), ("bare codec", &mut bare)]);
        }
    }
}

/// All of `text` in the same chunks, with one context and warm buffers.
fn bare_codec(codec: Codec, text: &[u8], packed: &mut [u8], sink: &mut [u8]) -> (f64, f64) {
    let (mut compressor, mut decompressor) =
        (zstd::bulk::Compressor::new(1).unwrap(), zstd::bulk::Decompressor::new().unwrap());
    let (chunks, mut ends) = (text.len() / CHUNK_LEN, vec![0]);
    let put = time(chunks, |n| {
        let (from, to) = (&text[n * CHUNK_LEN..][..CHUNK_LEN], &mut packed[ends[n]..]);
        ends.push(
            ends[n]
                + match codec {
                    Codec::Zstd => compressor.compress_to_buffer(from, to).unwrap(),
                    _ => lz4_flex::block::compress_into(from, to).unwrap(),
                },
        );
    });
    let get = time(chunks, |n| {
        let at = n * CHUNK_LEN % sink.len();
        let (from, to) = (&packed[ends[n]..ends[n + 1]], &mut sink[at..][..CHUNK_LEN]);
        black_box(match codec {
            Codec::Zstd => decompressor.decompress_to_buffer(from, to).unwrap(),
            _ => lz4_flex::block::decompress_into(from, to).unwrap(),
        });
    });
    (put * chunks as f64, get * chunks as f64)
}
