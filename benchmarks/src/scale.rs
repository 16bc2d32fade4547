//! A million blocks on a real worker, and ten million on the master's state machine.

use std::time::Instant;

use blockyard::blocking::BlockManager;
use blockyard::{Access, BlockId, StorageLevel, Timestamp, Timing};
use blockyard_master::{Registration, State};
use blockyard_net::messages::{Change, Coded, CopyState, Key, Peer, Register, Report, Stat};

use crate::metadata::resident;
use crate::process::blockyard;
use crate::race::{Table, time};

const SIZE: usize = 64;
const SYSTEM: &str = "blockyard";

pub fn run(table: &mut Table) {
    simulate_master(table);
    restart_worker(table);
}

fn restart_worker(table: &mut Table) {
    const BLOCKS: u32 = 1_000_000;
    let (directory, name) =
        (tempfile::tempdir().unwrap(), |n: u32| BlockId::rdd(n / 1000, n % 1000));
    let (path, alone) =
        (directory.path(), BlockManager::open(directory.path().join("full")).unwrap());
    (0..BLOCKS).for_each(|n| {
        drop(alone.put_with(name(n), vec![7; SIZE], StorageLevel::DISK_ONLY).unwrap())
    });
    alone.close().unwrap();

    let (_master, master) = blockyard("master --listen 127.0.0.1:0 --insecure", path);
    let worker = |directory| {
        blockyard(&format!("worker --master {master} --dir {directory} --insecure"), path)
    };
    let _other = worker("other");
    let client = BlockManager::connect_with(&master, Access::Insecure).unwrap();
    client.put("elsewhere", "x").unwrap();
    // The first start is the master's first sight of the blocks, and the others follow a kill.
    for work in [
        "first start to fully listed, ms",
        "restart to fully listed, ms",
        "restart to fully listed, ms",
    ] {
        let (start, mut slowest) = (Instant::now(), 0f64);
        std::thread::scope(|scope| {
            let starting = scope.spawn(|| worker("full"));
            while !starting.is_finished() {
                slowest = slowest.max(time(1, |_| assert!(client.contains("elsewhere").unwrap())));
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            table.add(work, SIZE, SYSTEM, start.elapsed().as_secs_f64() * 1e3);
            assert_eq!(client.status().unwrap().blocks, u64::from(BLOCKS) + 1);
            drop(starting.join());
        });
        table.add("slowest look-up meanwhile, ms", SIZE, SYSTEM, slowest / 1e3);
    }
}

fn simulate_master(table: &mut Table) {
    const WORKERS: u64 = 1000;
    const BLOCKS: u64 = 10_000_000;
    const BATCH: u64 = 1000;
    let (now, before, timing) = (Instant::now(), resident(), Timing::default());
    let mut state = State::new(timing, 1, 1, Timestamp::now(), None, now);
    state.finish_recovery(0, 1);
    // The entries are encoded as for a journal, and then dropped.
    let discard_entries = |state: &mut State| {
        let position = state.take_entries().position;
        state.mark_synced(position);
    };
    let registrations = Vec::from_iter((0..WORKERS).map(|id| {
        let (name, address) = (format!("worker-{id}"), format!("host-{id}:7470"));
        let peer = Peer { id, name, address, ..Peer::default() };
        let registered =
            state.register(Register { peer, ..Register::default() }, false, now).unwrap();
        Registration { worker: id, number: registered.registration }
    }));
    // Each block has two copies, and each worker has a share of every RDD.
    let name =
        |block: u64| BlockId::rdd((block / 10_000) as u32, (block % 10_000) as u32).to_string();
    let level = StorageLevel::DISK_ONLY.with_copies(2).unwrap().code();
    let copy = Some(CopyState {
        generation: 1,
        size: SIZE as u64,
        stored_size: SIZE as u64,
        level,
        placement: 1,
        ..CopyState::default()
    });
    let (batches, mut busy) = (2 * BLOCKS / WORKERS / BATCH, 0.0);
    for (batch, from) in
        (0..batches).flat_map(|batch| registrations.iter().map(move |it| (batch, *it)))
    {
        let blocks = (batch * BATCH..(batch + 1) * BATCH)
            .map(|n| n / 2 * WORKERS + (from.worker + n % 2 * 7) % WORKERS);
        let changes = blocks
            .map(|block| Change { key: Key { app: "default".into(), name: name(block) }, copy });
        let mut report = Some(Report {
            changes: changes.collect(),
            complete: batch + 1 == batches,
            ..Report::default()
        });
        busy += time(1, |_| drop(state.report(from, report.take().unwrap(), now).unwrap()));
        discard_entries(&mut state);
    }
    assert_eq!((state.status().blocks, state.status().under_replicated), (BLOCKS, 0));
    table.add(
        "master: bytes per block",
        SIZE,
        SYSTEM,
        (resident() - before) as f64 / BLOCKS as f64,
    );
    table.add("master: reported copies per second", SIZE, SYSTEM, 2e6 * BLOCKS as f64 / busy);
    let look_up = |_| {
        let stat = Stat {
            app: "default".into(),
            names: vec![name(fastrand::u64(..BLOCKS))],
            ..Stat::default()
        };
        assert!(
            state.stat(&stat).map_ok(|listing| listing.blocks[0].holders.len()) == Ok(2).into()
        );
    };
    table.add("master: look-up, µs", SIZE, SYSTEM, time(100_000, look_up));

    // All but one keep up their heartbeats.
    let start = Instant::now();
    for at in (1..=10).map(|beat| now + timing.worker_timeout * beat / 10) {
        registrations[1..]
            .iter()
            .for_each(|&from| drop(state.report(from, Report::default(), at).unwrap()));
        state.tick(at);
    }
    while state.work() {}
    assert_eq!(state.status().under_replicated, 2 * BLOCKS / WORKERS);
    table.add(
        "master: lost worker to all repairs ordered, ms",
        SIZE,
        SYSTEM,
        start.elapsed().as_secs_f64() * 1e3,
    );
}
