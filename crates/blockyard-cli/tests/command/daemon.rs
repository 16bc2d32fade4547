//! What a daemon survives, and what it costs.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use blockyard::StorageLevel;
use blockyard::blocking::BlockManager;
use rustix::process::Signal;

use crate::support::{User, assert_fails, pattern, stdout, text};

#[test]
fn a_clean_stop_keeps_blocks_that_were_only_in_memory() {
    for signal in [Signal::INT, Signal::TERM] {
        let user = User::new();
        let daemon = user.serve("--dir one --dir two");
        stdout(daemon.feed("put kept --level MEMORY_AND_DISK", b"bytes"));
        stdout(daemon.feed("put gone --level MEMORY_ONLY", b"bytes"));
        assert!(daemon.stop(signal).success());
        let daemon = user.serve("--dir two --dir one --name w");
        assert_eq!(text(daemon.run("ls")), "kept\t5 B\tMEMORY_AND_DISK\tw: disk\n");
    }
}

#[test]
fn a_daemon_that_cannot_start_says_why() {
    let user = User::new();
    let daemon = user.serve("");
    let serve = |flags: &str| user.command(&format!("serve {flags}")).output().unwrap();
    assert_fails(serve("--listen 127.0.0.1:0"), 6, "in use by another blockyard");
    assert_fails(serve(&format!("--dir other --listen {}", daemon.address)), 6, "in use");
    assert_fails(serve("--dir other --listen 0.0.0.0:0"), 2, "--insecure");
    assert_fails(serve("--dir other --listen 7470"), 2, "7470");
    assert_fails(serve("--memory lots"), 2, "lots");
    assert_fails(serve("--external some/path"), 2, "file://");
    for url in ["s3://bucket", "gs://bucket", "az://container"] {
        assert_fails(serve(&format!("--external {url}")), 2, "no credentials");
    }
}

fn content(number: u64) -> Vec<u8> {
    pattern(number, fastrand::Rng::with_seed(number).usize(..1_500_000) >> (number % 12))
}

/// Puts and removes until the daemon is gone. Gives, for each block whose last call was answered,
/// whether it should be there.
fn churn(yard: &BlockManager, first: u64, calls: &AtomicUsize) -> HashMap<u64, bool> {
    let mut expected = HashMap::new();
    for number in first.. {
        let level = [StorageLevel::DURABLE, StorageLevel::DISK_ONLY][number as usize % 2];
        let Ok(_) = yard.put_with(number.to_string(), content(number), level) else { break };
        expected.insert(number, true);
        if number % 3 == 0 && expected.remove(&(number - 2)).is_some() {
            let Ok(_) = yard.remove((number - 2).to_string()) else { break };
            expected.insert(number - 2, false);
        }
        calls.fetch_add(1, SeqCst);
    }
    expected
}

#[test]
fn a_kill_loses_no_acknowledged_block_and_brings_back_no_removed_one() {
    let (user, mut expected) = (User::new(), HashMap::new());
    for round in 1..=7 {
        let daemon = user.serve("--insecure --memory 8MiB --disk 400MiB");
        let yard = BlockManager::connect(&daemon.address).unwrap();
        for (number, there) in &expected {
            assert_eq!(yard.contains(u64::to_string(number)).unwrap(), *there, "block {number}");
        }
        for status in yard.list("").unwrap() {
            let block = yard.get(&status.id).unwrap().unwrap();
            assert!(*block == content(status.id.as_str().parse().unwrap()), "{}", status.id);
        }
        let calls = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let (yard, calls) = (&yard, &calls);
            let writers = [1, 2, 3, 4]
                .map(|writer| scope.spawn(move || churn(yard, (round * 10 + writer) << 20, calls)));
            while calls.load(SeqCst) < 60 && !writers.iter().any(|writer| writer.is_finished()) {
                std::thread::yield_now();
            }
            daemon.stop(Signal::KILL);
            expected.extend(writers.into_iter().flat_map(|writer| writer.join().unwrap()));
        });
        assert!(calls.into_inner() >= 60);
    }
}

#[test]
fn five_gibibytes_and_nothing_pass_through_a_small_daemon() {
    const PIECES: u64 = 5 << 10;
    let user = User::new();
    let daemon = user.serve("--memory 256MiB --disk 6GiB");
    let mut piece = pattern(1, 1 << 20);
    // Memory is full first, so that the stream has to work within what it can evict.
    let filler = piece.repeat(60);
    for name in ["a", "b", "c", "d"] {
        stdout(daemon.feed(&format!("put {name} --level MEMORY_AND_DISK"), &filler));
    }

    let mut put = daemon.command("put huge").stdin(Stdio::piped()).spawn().unwrap();
    for number in 0..PIECES {
        piece[..8].copy_from_slice(&number.to_le_bytes());
        put.stdin.as_ref().unwrap().write_all(&piece).unwrap();
    }
    drop(put.stdin.take());
    stdout(put.wait_with_output().unwrap());

    let (mut get, mut read) = (daemon.command("get huge").spawn().unwrap(), piece.clone());
    for number in 0..PIECES {
        piece[..8].copy_from_slice(&number.to_le_bytes());
        get.stdout.as_mut().unwrap().read_exact(&mut read).unwrap();
        assert!(read == piece, "piece {number}");
    }
    assert_eq!(stdout(get.wait_with_output().unwrap()), b"");
    assert_eq!(stdout(daemon.run("get huge --range 5119MiB..")), piece);

    stdout(daemon.feed("put empty", b""));
    assert_eq!(stdout(daemon.run("get empty")), b"");
    assert!(daemon.peak_memory() < (256 + 64) << 20, "{}", daemon.peak_memory());
}

#[test]
fn several_workers_start_in_a_new_relative_directory() {
    for directory in ["data", "parent/data"] {
        let user = User::new();
        let daemon = user.serve(&format!("--workers 2 --dir {directory}"));
        stdout(daemon.feed("put block --level DURABLE_2", b"bytes"));
        assert!(user.path(directory).join("worker-2").is_dir());
    }
}
