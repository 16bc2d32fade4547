//! The client commands.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{User, assert_fails, pattern, stdout, text};

#[test]
fn files_and_pipes_go_in_and_come_out() {
    let (user, bytes) = (User::new(), pattern(1, 3_000_000));
    let daemon = user.serve("");
    fs::write(user.path("in"), &bytes).unwrap();
    assert_eq!(text(daemon.run("put file in")), "stored file: 2.9 MiB, DURABLE, memory+disk\n");
    stdout(daemon.feed("put piped - --level memory_and_disk", &bytes));
    stdout(daemon.run("get piped -o out"));
    assert!(fs::read(user.path("out")).unwrap() == bytes);
    assert!(stdout(daemon.run("get file")) == bytes);
    assert!(stdout(daemon.run("get file -o /dev/stdout --range 5..2MiB")) == bytes[5..2 << 20]);
    assert!(stdout(daemon.run("get file --range 2999990..")) == bytes[2_999_990..]);

    stdout(daemon.run("put made-up-length /proc/version"));
    assert_eq!(stdout(daemon.run("get made-up-length")), fs::read("/proc/version").unwrap());
}

#[test]
fn a_compressed_block_takes_less_and_survives_a_kill() {
    let (user, bytes) = (User::new(), b"the same line again\n".repeat(600_000));
    let daemon = user.serve("");
    stdout(daemon.feed("put a --compress ZSTD", &bytes));
    assert_fails(daemon.feed("put b --compress gzip", b""), 2, "lz4");
    daemon.stop(Signal::KILL);
    let daemon = user.serve("");
    let stat = daemon.json("stat a");
    assert!(
        stat["size"] == bytes.len() && stat["locations"][0]["disk_bytes"].as_u64() < Some(100_000)
    );
    assert!(text(daemon.feed("put a", &bytes)).starts_with("already had"));
    assert_eq!(stdout(daemon.run("get a --range 7000003..7000010")), bytes[7_000_003..7_000_010]);
}

#[test]
fn a_reader_that_has_seen_enough_is_no_failure() {
    let user = User::new();
    let daemon = user.serve("");
    stdout(daemon.feed("put a", &pattern(1, 9_000_000)));
    let mut get = daemon.command("get a").spawn().unwrap();
    get.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = get.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn listings_and_statuses_have_their_fixed_fields() {
    let user = User::new();
    let daemon = user.serve("--name here --memory 64m --disk 1GB");
    stdout(daemon.feed("put a/\"é\" --app mine --level DISK_ONLY", b"12345"));
    stdout(daemon.feed("put b --app mine", b""));
    let block = json!({
        "app": "mine", "name": "a/\"é\"", "size": 5, "level": "DISK_ONLY", "external_bytes": 0,
        "locations": [{"worker": "here", "memory_bytes": 0, "disk_bytes": 5}],
    });
    assert_eq!(daemon.json("stat a/\"é\" --app mine"), block);
    assert_eq!(daemon.json("ls a --app mine"), block);
    assert_eq!(text(daemon.run("ls --app mine --json")).lines().count(), 2);
    let listing = "a/\"é\"\t5 B\tDISK_ONLY\there: disk\nb\t0 B\tDURABLE\there: memory+disk\n";
    assert_eq!(text(daemon.run("ls --app mine")), listing);
    assert_eq!(text(daemon.run("ls")), "");

    let status = daemon.json("status");
    assert_eq!((&status["blocks"], &status["under_replicated"]), (&json!(2), &json!(0)));
    let fields = ["name", "address", "state", "blocks", "memory_limit", "disk_limit"];
    let values = Value::from_iter(fields.map(|field| status["workers"][0][field].clone()));
    assert_eq!(values, json!(["here", daemon.address, "live", 2, 64 << 20, 1_000_000_000]));
    assert!(text(daemon.run("status")).contains("of 64.0 MiB"));
}

#[test]
fn rm_takes_names_families_or_a_whole_app() {
    let user = User::new();
    let daemon = user.serve("");
    for name in "a b c rdd_1_0 rdd_1_1 shuffle_1_0_0 broadcast_1".split(' ') {
        stdout(daemon.feed(&format!("put {name}"), b"x"));
    }
    stdout(daemon.feed("put a --app other", b"x"));
    assert_fails(daemon.run("rm absent a"), 3, "\"absent\"");
    assert_fails(daemon.run("rm"), 2, "required");
    assert_fails(daemon.run("rm b --all"), 2, "cannot be used with");
    for (which, removed) in [
        ("--rdd 1", "2 blocks"),
        ("--shuffle 1", "1 block"),
        ("--broadcast 1", "1 block"),
        ("--all", "2 blocks"),
    ] {
        assert_eq!(text(daemon.run(&format!("rm {which}"))), format!("removed {removed}\n"));
    }
    assert_eq!(daemon.json("status")["blocks"], 1);
}

#[test]
fn each_kind_of_failure_has_its_exit_code_and_names_its_cause() {
    let user = User::new();
    let daemon = user.serve("--memory 1MiB --disk 2MiB");
    stdout(daemon.feed("put a", b"one"));
    assert_fails(daemon.run("get a -o no/such/directory"), 1, "no/such/directory");
    assert_fails(daemon.run("put b absent-file"), 2, "absent-file");
    assert_fails(daemon.run("put b ."), 2, "directory");
    assert_fails(daemon.run("put b --level MEMORY_TWICE"), 2, "MEMORY_AND_DISK");
    assert_fails(daemon.run("get a --range 2..9"), 2, "3 bytes");
    assert_fails(daemon.run("get b -o out"), 3, "\"b\"");
    assert_fails(daemon.run("stat b"), 3, "\"b\"");
    assert_fails(daemon.feed("put a", b"two"), 4, "different content");
    assert_fails(daemon.feed("put b", &pattern(1, 3_000_000)), 5, "2.0 MiB");
    assert_fails(daemon.feed("put b --level DURABLE_2", b"x"), 6, "--min-copies");
    assert_eq!(daemon.json("status")["blocks"], 1);
    assert!(!user.path("out").exists());

    let mut orphan = daemon.command("ls");
    daemon.stop(Signal::TERM);
    assert_fails(orphan.output().unwrap(), 6, "blockyard serve");
}

#[test]
fn damage_on_disk_gives_corrupt_and_leaves_no_file() {
    let user = User::new();
    let daemon = user.serve("");
    stdout(daemon.feed("put large --level DISK_ONLY", &pattern(1, 9_000_000)));
    stdout(daemon.feed("put other --level DISK_ONLY", b"unharmed"));
    let paths =
        fs::read_dir(user.path("blockyard-data")).unwrap().map(|entry| entry.unwrap().path());
    let largest = paths.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    fs::File::options().write(true).open(largest).unwrap().set_len(8_000_000).unwrap();

    fs::create_dir(user.path("results")).unwrap();
    fs::write(user.path("results/old"), "as it was").unwrap();
    assert_fails(daemon.run("get large -o results/new"), 7, "checksum");
    assert_fails(daemon.run("get large -o results/old"), 7, "checksum");
    assert_eq!(fs::read_dir(user.path("results")).unwrap().count(), 1);
    assert_eq!(fs::read(user.path("results/old")).unwrap(), b"as it was");
    assert_eq!(text(daemon.run("get other")), "unharmed");
}

#[test]
fn a_daemon_is_closed_to_other_users_unless_it_is_insecure() {
    let (owner, stranger) = (User::new(), User::new());
    let list =
        |address: &str| stranger.command(&format!("ls --connect {address}")).output().unwrap();
    let daemon = owner.serve("");
    stdout(daemon.feed("put a", b"private"));
    assert_fails(list(&daemon.address), 8, "its own user");
    drop(stranger.serve(""));
    assert_fails(list(&daemon.address), 8, "the user who started it");
    for directory in [".config/blockyard", "blockyard-data"].map(|name| owner.path(name)) {
        let files = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path());
        for path in files.chain([directory]) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
    drop(daemon);
    assert!(text(list(&owner.serve("--insecure").address)).starts_with("a\t"));
}

#[test]
fn bench_measures_and_leaves_nothing_behind() {
    let (user, bench) = (User::new(), "bench --size 100,300KB --seconds 0.02 --data 2MiB");
    let output = stdout(user.command(&format!("{bench} --json")).output().unwrap());
    let results = &serde_json::from_slice::<Value>(&output).unwrap()["results"];
    assert_eq!(results.as_array().unwrap().len(), 2 * 3 * 2 * 2);
    assert!(results.as_array().unwrap().iter().all(|it| it["per_second"].as_f64() > Some(0.0)));
    assert_eq!(fs::read_dir(user.path("")).unwrap().count(), 0);

    let daemon = user.serve("");
    assert_eq!(text(daemon.run(bench)).lines().count(), 1 + 3 * 2 * 2);
    assert_eq!(daemon.json("status")["blocks"], 0);
}
