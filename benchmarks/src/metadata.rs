//! What 100,000 blocks of 64 bytes cost to keep, and to remove.

use std::path::Path;
use std::process::Command;

use blockyard::blocking::BlockManager;
use blockyard::{Access, BlockId, StorageLevel, Timing};

use crate::process::output_of;
use crate::race::{Table, time};

/// The argument that makes this program weigh one level, with a heap that nothing else has used.
pub const WEIGH: &str = "--weigh";
const COUNT: u32 = 100_000;
const SIZE: usize = 64;

fn fill(yard: &BlockManager, rdd: u32, count: u32, level: StorageLevel) {
    for partition in 0..count {
        yard.put_with(BlockId::rdd(rdd, partition), vec![7; SIZE], level).unwrap();
    }
}

fn open(directory: &Path, with_master: bool) -> BlockManager {
    let builder = BlockManager::builder(directory).access(Access::Insecure);
    if with_master { builder.lead(Timing::default()) } else { builder }.open_blocking().unwrap()
}

pub fn run(table: &mut Table) {
    for (work, level, with_master) in [
        ("bytes per block", "MEMORY_ONLY", "false"),
        ("bytes per block on disk", "DISK_ONLY", "false"),
        ("bytes per block, with a master", "MEMORY_ONLY", "true"),
    ] {
        let bytes = output_of(Command::new(std::env::current_exe().unwrap()).args([
            WEIGH,
            level,
            with_master,
        ]));
        table.add(work, SIZE, "blockyard", bytes.trim().parse().unwrap());
    }
    let directory = tempfile::tempdir().unwrap();
    let yard = open(directory.path(), true);
    let remove = |rdd, count| time(1, |_| assert_eq!(yard.remove_rdd(rdd), Ok(u64::from(count))));
    let mut round = || {
        fill(&yard, 1, COUNT, StorageLevel::MEMORY_ONLY_SER);
        fill(&yard, 2, 10, StorageLevel::MEMORY_ONLY_SER);
        vec![
            ("remove an RDD of 10 among 100,000", remove(2, 10)),
            ("remove an RDD of 100,000", remove(1, COUNT)),
        ]
    };
    table.race(SIZE, &mut [("blockyard", &mut round)]);
}

/// Prints the growth of resident memory per block, less the bytes of blocks in memory.
pub fn weigh(level: &str, with_master: bool) {
    let (directory, level) = (tempfile::tempdir().unwrap(), level.parse::<StorageLevel>().unwrap());
    let yard = open(directory.path(), with_master);
    let before = resident();
    fill(&yard, 1, COUNT, level);
    println!(
        "{}",
        (resident() - before) / COUNT as usize - SIZE * usize::from(level.uses_memory())
    );
}

pub fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
