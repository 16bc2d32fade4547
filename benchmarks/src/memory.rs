//! Hits, and puts that evict, in a cache with room for 20,000 blocks of 4 KiB.

use std::hint::black_box;

use blockyard::blocking::BlockManager;
use blockyard::{Bytes, StorageLevel};

use crate::race::{Table, Timings, noise, time_threads};

const SIZE: usize = 4096;
const SLOTS: usize = 20_000;
const HOT: usize = 10_000;
const STEPS: usize = 200_000;

pub fn run(table: &mut Table) {
    // Many buffers, so that threads do not meet at one reference count.
    let blocks = Vec::from_iter((0..1021).map(|_| noise(SIZE)));
    let block = |n: usize| blocks[n % blocks.len()].clone();
    let names = Vec::from_iter((0..STEPS + 2 * SLOTS).map(|n| format!("block-{n}")));

    let directory = tempfile::tempdir().unwrap();
    let builder = BlockManager::builder(directory.path()).memory((SLOTS * (SIZE + 384)) as u64);
    table.race(
        SIZE,
        &mut [
            ("blockyard", &mut || {
                round(
                    || builder.clone().open_blocking().unwrap(),
                    |yard, n| {
                        drop(yard.put_with(&names[n], block(n), StorageLevel::MEMORY_ONLY).unwrap())
                    },
                    |yard, n| yard.get(&names[n]).unwrap().unwrap().len(),
                )
            }),
            ("foyer", &mut || {
                round(
                    || foyer::CacheBuilder::new(SLOTS).build(),
                    |cache: &foyer::Cache<String, Bytes>, n| {
                        drop(cache.insert(names[n].clone(), block(n)))
                    },
                    |cache, n| cache.get(&names[n]).unwrap().len(),
                )
            }),
            ("quick_cache", &mut || {
                round(
                    || quick_cache::sync::Cache::new(SLOTS),
                    |cache, n| cache.insert(names[n].clone(), block(n)),
                    |cache, n| cache.get(&names[n]).unwrap().len(),
                )
            }),
            ("quick_cache, integer keys", &mut || {
                round(
                    || quick_cache::sync::Cache::new(SLOTS),
                    |cache, n| cache.insert(n, block(n)),
                    |cache, n| cache.get(&n).unwrap().len(),
                )
            }),
        ],
    );
}

fn round<C: Sync>(
    new: impl Fn() -> C,
    put: impl Fn(&C, usize) + Sync,
    get: impl Fn(&C, usize) -> usize + Sync,
) -> Timings {
    let filled = |blocks: std::ops::Range<usize>| {
        let cache = new();
        blocks.for_each(|n| put(&cache, n));
        cache
    };
    let hits = |threads| {
        let cache = filled(0..HOT);
        let hit = |step: usize| assert_eq!(black_box(get(&cache, step * 7919 % HOT)), SIZE);
        time_threads(threads, STEPS, hit)
    };
    let evictions = |threads| {
        let cache = filled(STEPS..STEPS + 2 * SLOTS);
        time_threads(threads, STEPS / threads, |n| put(&cache, n))
    };
    vec![
        ("memory get", hits(1)),
        ("memory get, 2 threads", hits(2)),
        ("put that evicts", evictions(1)),
        ("put that evicts, 2 threads", evictions(2)),
    ]
}
