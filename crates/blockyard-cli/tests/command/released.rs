//! Directories that commit bdbec2b has written open with all their data.

#[path = "../../../../fixtures/released/archive.rs"]
mod archive;
#[path = "../../../../fixtures/released/values.rs"]
mod values;

use std::time::{Duration, SystemTime};

use blockyard::blocking::BlockManager;
use blockyard::{Access, Codec, ErrorKind, PutOptions, StorageLevel};
use rustix::process::Signal;

use self::archive::{extract_directory, relocate_paths};
use self::values::*;
use crate::support::{Daemon, User, assert_fails, eventually as wait_until};

fn create_user_with(directory_name: &str) -> User {
    let user = User::new();
    extract_directory(directory_name, &user.path(""));
    user
}

fn connect_to(daemon: &Daemon<'_>) -> BlockManager {
    BlockManager::connect_with(&daemon.address, Access::Insecure).unwrap()
}

fn start_master<'a>(user: &'a User, directory: &str, flags: &str) -> Daemon<'a> {
    user.start(&format!(
        "master --dir {directory}/master --listen 127.0.0.1:0 --http off --insecure {flags}"
    ))
}

fn start_worker<'a>(user: &'a User, master: &Daemon<'_>, path: &str) -> Daemon<'a> {
    let name = path.rsplit('/').next().unwrap();
    user.start(&format!("worker --master {} --dir {path} --name {name} --insecure", master.address))
}

#[track_caller]
fn assert_readable(manager: &BlockManager, names: &[&str]) {
    for name in names {
        let block = manager.get(name).unwrap().unwrap_or_else(|| panic!("{name} is not found"));
        assert!(*block == generate_bytes(name, 600), "{name} has other bytes");
    }
}

#[track_caller]
fn assert_not_found(manager: &BlockManager, names: &[&str]) {
    for name in names {
        assert!(manager.get(name).unwrap().is_none(), "{name} exists");
    }
}

fn list_names(manager: &BlockManager) -> Vec<String> {
    manager.list("").unwrap().iter().map(|status| status.id.to_string()).collect()
}

fn assert_byte_shuffle(manager: &BlockManager) {
    let shuffle = manager.open_shuffle(1).unwrap();
    assert_eq!((shuffle.maps(), shuffle.partitions()), (Some(2), 3));
    let mut outputs = <[[String; 3]; 2]>::default();
    for piece in shuffle.read_range(0..3).unwrap().map(Result::unwrap) {
        outputs[piece.map as usize][piece.partition as usize] +=
            str::from_utf8(&piece.data).unwrap();
    }
    assert_eq!(outputs, MAP_OUTPUTS);
}

fn assert_every_format(manager: &BlockManager) {
    for (name, len, codec) in BYTE_BLOCKS {
        let expected = generate_bytes(name, len);
        assert!(*manager.get(name).unwrap().unwrap() == expected, "{name}");
        let range = manager.get_range(name, len as u64 / 2..).unwrap().unwrap();
        assert!(*range == expected[len / 2..], "{name}");
        let stored_size = manager.stat(name).unwrap().unwrap().stored_size;
        assert_eq!(stored_size < len as u64, codec != Codec::None && len > 1000, "{name}");
        // The stored digest still matches that of an equal value.
        manager.put_with(name, expected, PutOptions::default().with_codec(codec)).unwrap();
        assert_eq!(manager.put(name, "other").unwrap_err().kind(), ErrorKind::Conflict, "{name}");
    }
    assert_readable(manager, &["replaced", "disk-only", "memory-and-disk", "ttl", "described"]);
    assert_readable(&manager.app("other").unwrap(), &["in-other-app"]);
    assert_not_found(manager, &["removed", "in-other-app", "unknown"]);
    assert_eq!(manager.stat("disk-only").unwrap().unwrap().level, StorageLevel::DISK_ONLY);
    let reader = manager.reader("described", ..).unwrap().unwrap();
    assert_eq!(reader.type_description().as_bytes(), TYPE_DESCRIPTION.as_bytes());
    let expiry = SystemTime::from(manager.stat("ttl").unwrap().unwrap().expiry.unwrap());
    let put_time = (expiry - TTL).duration_since(SystemTime::UNIX_EPOCH).unwrap();
    let year = Duration::from_secs(365 * 86_400);
    assert!((50 * year..100 * year).contains(&put_time), "the put time is {put_time:?}");

    let rows = manager.records::<Row>();
    assert_eq!(*rows.get_all("rows").unwrap().unwrap(), generate_rows());
    let enum_rows = manager.records::<EnumRow>().get_all("enum-rows").unwrap().unwrap();
    assert_eq!(*enum_rows, generate_enum_rows());

    assert_byte_shuffle(manager);
    let record_shuffle = manager.open_shuffle(2).unwrap().records::<Row>();
    for partition in 0..2 {
        let expected = generate_rows().into_iter().filter(|row| row.0 as u32 % 2 == partition);
        assert!(record_shuffle.read(partition).unwrap().map(Result::unwrap).eq(expected));
    }

    let broadcast = manager.read_broadcast(1).unwrap().unwrap();
    assert!(*broadcast == generate_bytes("broadcast", BROADCAST_LEN));
    assert_eq!(rows.read_broadcast(2).unwrap(), Some(generate_rows()));
}

#[test]
fn a_standalone_directory_opens_with_every_format() {
    let user = create_user_with("standalone");
    // The second pass reads what the first has migrated.
    for _ in 0..2 {
        let manager = BlockManager::open(user.path("standalone")).unwrap();
        assert_every_format(&manager);
        manager.close().unwrap();
    }
}

#[test]
fn a_serve_directory_opens_with_every_format() {
    let user = create_user_with("serve");
    for stop_signal in [Signal::KILL, Signal::TERM] {
        let daemon = user.serve("--dir serve --http off --insecure");
        assert_every_format(&connect_to(&daemon));
        daemon.stop(stop_signal);
    }
}

#[test]
fn a_master_builds_its_index_from_the_workers_of_its_journal() {
    const REMOVED_NAMES: [&str; 3] = ["removed-replicated", "removed-only-c", "unknown"];
    let user = create_user_with("cluster");
    let start_without_c = || {
        let master = start_master(&user, "cluster", "--worker-timeout 3s");
        let workers = ["cluster/a", "cluster/b"].map(|path| start_worker(&user, &master, path));
        wait_until(|| {
            let status = master.json("status --insecure");
            let workers = status["workers"].as_array().unwrap();
            workers.iter().map(|worker| &worker["state"]).eq(["live", "live", "lost"])
        });
        (master, workers)
    };

    let (master, workers) = start_without_c();
    let manager = connect_to(&workers[0]);
    assert_readable(&manager, &["only-a", "only-b", "replicated"]);
    for name in ["only-c", "unknown"] {
        assert_eq!(manager.get(name).unwrap_err().kind(), ErrorKind::Unavailable, "{name}");
    }

    let worker_c = start_worker(&user, &master, "cluster/c");
    for manager in [&connect_to(&worker_c), &manager] {
        assert_not_found(manager, &REMOVED_NAMES);
        assert_readable(manager, &["only-a", "only-b", "only-c", "replicated"]);
        assert_byte_shuffle(manager);
    }
    assert_eq!(manager.stat("replicated").unwrap().unwrap().locations.len(), 3);
    let names = list_names(&manager);
    assert_eq!(names.len(), 6, "{names:?}");
    let limited = manager.app("limited").unwrap();
    assert_readable(&limited, &["within-quota"]);
    assert_eq!(limited.put("excess", vec![0; 600]).unwrap_err().kind(), ErrorKind::NoSpace);

    for daemon in [master, worker_c].into_iter().chain(workers) {
        daemon.stop(Signal::KILL);
    }
    let (master, workers) = start_without_c();
    let manager = connect_to(&workers[0]);
    assert_eq!(list_names(&manager), names);
    assert_not_found(&manager, &REMOVED_NAMES);
    assert_fails(master.run("get only-c --insecure"), 6, "only-c");
    let quota = manager.app("limited").unwrap().quota().unwrap();
    assert_eq!((quota.limit, quota.used), (Some(QUOTA), 600));
    let _worker_c = start_worker(&user, &master, "cluster/c");
    assert_readable(&manager, &["only-c"]);
    assert_byte_shuffle(&manager);
}

#[test]
fn an_external_store_opens_with_its_objects() {
    let user = create_user_with("external");
    let home_directory = user.path("").components().collect::<std::path::PathBuf>();
    relocate_paths(&user.path("external/master/external-store"), &home_directory);
    let flags = format!("--external file://{}", user.path("external/objects").display());
    for _ in 0..2 {
        let master = start_master(&user, "external", &flags);
        let worker = start_worker(&user, &master, "external/a");
        let manager = connect_to(&worker);
        assert_readable(&manager, &["object", "zstd-object"]);
        assert_not_found(&manager, &["removed", "unknown"]);
        assert_eq!(list_names(&manager), ["object", "zstd-object"]);
        assert!(manager.stat("object").unwrap().unwrap().external);
        assert!([worker, master].map(|daemon| daemon.stop(Signal::TERM).success()) == [true; 2]);
    }
}
