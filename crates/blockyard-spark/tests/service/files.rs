//! Serving the files of registered executors.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, chown, symlink};
use std::time::Duration;

use serde_json::Value;

use crate::support::{
    Service, assert_fails, eventually, int, longs, noise, text, texts, write_output,
};

#[test]
fn reads_and_diagnoses_give_sparks_answers() {
    let vectors: Value = serde_json::from_str(include_str!("../vectors.json")).unwrap();
    let (output, service) = (&vectors["map_output"], Service::start());
    let (mut client, files) = service.with_executor();
    let bytes = |hex: &Value| hex::decode(hex.as_str().unwrap()).unwrap();
    let number = |value: &Value| value.as_u64().unwrap();
    let write = |extension: &str, hex| {
        fs::write(files.join(format!("shuffle_3_7_0.{extension}")), bytes(hex)).unwrap()
    };
    write("data", &output["data_hex"]);
    write("index", &output["index_hex"]);
    for read in output["reads"].as_array().unwrap() {
        let run = (7, number(&read["start"]) as usize, number(&read["end"]) as usize);
        assert_eq!(client.fetch("1", run), Ok(bytes(&read["hex"])));
    }

    let mut diagnose = |checksum, algorithm| {
        client.call(&[
            &[16],
            &text("app"),
            &text("1"),
            &int(3),
            &longs(&[7]),
            &int(2),
            &longs(&[checksum]),
            &text(algorithm),
        ])
    };
    let causes = [
        "DISK_ISSUE",
        "NETWORK_ISSUE",
        "UNKNOWN_ISSUE",
        "CHECKSUM_VERIFY_PASS",
        "UNSUPPORTED_CHECKSUM_ALGORITHM",
    ];
    assert_eq!(diagnose(0, "CRC32"), Ok(vec![17, 2]));
    for (algorithm, hex) in output["checksum_files_hex"].as_object().unwrap() {
        write(&format!("checksum.{algorithm}"), hex);
    }
    for case in output["diagnoses"].as_array().unwrap() {
        write("data", &case["data_hex"]);
        let answer =
            diagnose(number(&case["readerChecksum"]), case["algorithm"].as_str().unwrap()).unwrap();
        assert_eq!(causes[usize::from(answer[1])], case["cause"]);
    }
}

#[test]
fn blocks_of_any_size_come_as_chunks_and_as_streams() {
    let service = Service::start();
    let (mut client, files) = service.with_executor();
    // So many partitions that the index is not kept in memory.
    let sizes = [0, 1, 32_767, 32_768, 49_153, 3_000_000].into_iter().chain([2; 5000]);
    let partitions = Vec::from_iter((0..).zip(sizes).map(|(seed, size)| noise(seed, size)));
    write_output(&files, 1 << 40, &Vec::from_iter(partitions.iter().map(Vec::as_slice)));
    let runs = Vec::from_iter((0..6).chain([5005]).map(|it| (1 << 40, it, it + 1)).chain([(
        1 << 40,
        1,
        5006,
    )]));
    for streamed in [false, true] {
        let stream = client.open("1", &runs);
        for (index, &(_, from, to)) in runs.iter().enumerate() {
            assert!(client.chunk(stream, index, streamed) == Ok(partitions[from..to].concat()));
        }
    }
}

#[test]
fn a_block_of_more_than_2_gib_comes_as_a_stream_only() {
    let (service, len) = (Service::start(), (2 << 30) + 5);
    let (mut client, files) = service.with_executor();
    fs::write(files.join("shuffle_3_0_0.index"), longs(&[0, len])).unwrap();
    fs::File::create(files.join("shuffle_3_0_0.data"))
        .unwrap()
        .write_all_at(b"end", len - 3)
        .unwrap();
    assert_fails(client.fetch("1", (0, 0, 1)), "as a stream");

    let stream = client.open("1", &[(0, 0, 1)]);
    client.send(&[&[6], &text(&format!("{stream}_0"))]);
    assert!(client.frame().unwrap().ends_with(&longs(&[len])));
    let mut end = [0; 3];
    io::copy(&mut (&mut client.0).take(len - 3), &mut io::sink()).unwrap();
    assert_eq!(client.0.read_exact(&mut end).map(|()| &end).unwrap(), b"end");
}

#[test]
fn a_stream_serves_its_own_connection_in_order_and_goes_on_after_a_missing_block() {
    let service = Service::start();
    let (mut client, files) = service.with_executor();
    fs::write(files.join("rdd_4_1"), "cached").unwrap();
    let handle =
        client.call(&[&[0], &text("app"), &text("1"), &texts(&["rdd_4_0", "rdd_4_1"])]).unwrap();
    let stream = u64::from_be_bytes(handle[1..9].try_into().unwrap());
    assert_fails(service.connect().chunk(stream, 0, false), "not the next chunk");
    assert_fails(client.chunk(stream, 1, true), "not the next chunk");
    assert_fails(client.chunk(stream, 0, false), "rdd_4_0");
    assert_eq!(client.chunk(stream, 1, false), Ok("cached".into()));
    assert_fails(client.chunk(stream, 2, false), "not the next chunk");

    write_output(&files, 0, &[b"whole"]);
    assert_fails(client.fetch("2", (0, 0, 1)), "not registered");
    assert_fails(client.fetch("1", (0, 1, 2)), "no entry 2");
    fs::write(files.join("shuffle_3_0_0.data"), "cut").unwrap();
    assert_fails(client.fetch("1", (0, 0, 1)), "does not fit its index");
}

#[test]
fn a_bad_request_gets_a_failure_and_a_bad_frame_ends_only_its_connection() {
    let service = Service::start();
    let (mut client, _) = service.with_executor();
    assert_fails(client.call(&[&[13], &text("app"), &[0; 12]]), "pushed");
    assert_fails(client.call(&[&[77]]), "type 77");
    assert_fails(client.call(&[&[0], &text("app"), &text("1"), &int(i32::MAX as usize)]), "names");
    assert_fails(client.call(&[&[0xea], &text("app"), &text("")]), "--spark-secret-file");
    client.send(&[&[9], &int(0), &[19]]);
    client.send(&[&[11], &[0; 8], &text("app"), &[0; 12]]);
    assert_fails(client.receive(), "pushed");

    client.send(&[&[10], &[0; 8], &int(1), &[12], &longs(&[5])]);
    client.0.get_mut().write_all(b"hello").unwrap();
    assert_fails(client.receive(), "pushed");
    assert_fails(client.receive(), "closed");
    for len in [0, 8, 1 << 30, u64::MAX] {
        let mut client = service.connect();
        client.0.get_mut().write_all(&longs(&[len])).unwrap();
        assert_fails(client.receive(), "closed");
    }
    service.with_executor();
}

#[test]
fn nothing_outside_the_roots_is_read_or_removed_even_through_links() {
    let service = Service::start();
    let ((mut client, files), home) = (service.with_executor(), service.home.path());
    let outside = home.join("root-but-outside");
    fs::create_dir_all(outside.join("00")).unwrap();
    write_output(&outside.join("00"), 0, &[b"private"]);
    symlink(&outside, home.join("root/link")).unwrap();
    for directory in [&outside, &home.join("root/link"), &home.join("root/../root-but-outside")] {
        assert_fails(client.register("2", directory), "--spark-dir");
    }

    write_output(&files, 0, &[b"its own"]);
    assert_eq!(client.fetch("1", (0, 0, 1)), Ok("its own".into()));
    fs::remove_file(files.join("shuffle_3_0_0.data")).unwrap();
    symlink(outside.join("00/shuffle_3_0_0.data"), files.join("shuffle_3_0_0.data")).unwrap();
    assert_fails(client.fetch("1", (0, 0, 1)), "symbolic link");

    let names = texts(&[
        "../../../root-but-outside/00/shuffle_3_0_0.index",
        "shuffle_3_0_0.data",
        "..",
        "",
    ]);
    assert_eq!(client.call(&[&[7], &text("app"), &text("1"), &names]), Ok(vec![8, 0, 0, 0, 1]));
    for swapped in [&*files, files.parent().unwrap()] {
        fs::remove_dir_all(swapped).unwrap();
        symlink(if swapped == files { outside.join("00") } else { outside.clone() }, swapped)
            .unwrap();
        assert_fails(client.fetch("1", (0, 0, 1)), "symbolic link");
        assert_eq!(client.call(&[&[7], &text("app"), &text("1"), &names]), Ok(vec![8, 0, 0, 0, 0]));
    }
    assert_eq!(fs::read_dir(outside.join("00")).unwrap().count(), 2);
}

#[test]
fn a_removed_or_replaced_file_is_never_served_and_its_space_comes_back() {
    let service = Service::start();
    let (mut client, files) = service.with_executor();
    for value in ["first", "again", "a longer one"] {
        write_output(&files, 0, &[b"", value.as_bytes()]);
        assert_eq!(client.fetch("1", (0, 1, 2)), Ok(value.into()));
    }
    write_output(&files, 1, &[b"other"]);
    client.fetch("1", (1, 0, 1)).unwrap();
    fs::remove_dir_all(&files).unwrap();
    assert_fails(client.fetch("1", (0, 1, 2)), "shuffle_3_0_0");
    let open_files =
        || fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|it| fs::read_link(it.path()));
    eventually(|| !open_files().any(|path| path.starts_with(&files)));
}

#[test]
fn a_registration_outlives_a_restart_and_goes_with_its_directories() {
    let mut service = Service::start();
    let (_, files) = service.with_executor();
    fs::write(service.settings.state.join("damaged.json"), "{").unwrap();
    service.restart().unwrap();
    let (mut client, directory) = (service.connect(), files.parent().unwrap());
    let mut local_dirs = |ids: &[&str]| client.call(&[&[10], &text("app"), &texts(ids)]);
    let expected = [vec![11], texts(&["1"]), int(1), int(1), texts(&[directory.to_str().unwrap()])];
    assert_eq!(local_dirs(&["1"]), Ok(expected.concat()));
    assert_fails(local_dirs(&["1", "shuffle-push-merger"]), "not registered");

    fs::remove_dir_all(directory).unwrap();
    eventually(|| local_dirs(&["1"]).is_err());
    assert_eq!(fs::read_dir(&service.settings.state).unwrap().count(), 1);
}

#[test]
fn a_client_that_does_not_read_is_not_read_either_and_holds_up_nobody() {
    let service = Service::start();
    let (mut stalled, files) = service.with_executor();
    write_output(&files, 0, &[&noise(0, 16 << 10)]);
    let stream = stalled.open("1", &vec![(0, 0, 1); 800_000]);
    let requests = (0..800_000)
        .flat_map(|index| [longs(&[21]), vec![0], longs(&[stream]), int(index)].concat());
    let (requests, socket) = (Vec::from_iter(requests), stalled.0.get_mut());
    socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    // The kernel's own buffers can grow to hold all 16 MiB of them, but not 16 times that.
    let flooded = (0..16).try_for_each(|_| socket.write_all(&requests));
    assert_eq!(flooded.unwrap_err().kind(), io::ErrorKind::WouldBlock);
    assert_eq!(service.connect().fetch("1", (0, 0, 1)), Ok(noise(0, 16 << 10)));
    assert_eq!(stalled.receive(), Ok(noise(0, 16 << 10)));
}

#[test]
fn a_second_run_with_the_same_ids_registers_only_once_the_first_runs_directories_are_gone() {
    let mut service = Service::start();
    let (mut client, first_files) = service.with_executor();
    let first_directory = first_files.parent().unwrap();
    let second_directory = service.home.path().join("root/second");
    fs::create_dir_all(second_directory.join("00")).unwrap();
    write_output(&first_files, 0, &[b"run 1"]);
    write_output(&second_directory.join("00"), 0, &[b"run 2"]);
    assert_eq!(client.register("1", first_directory), Ok(Vec::new()));
    for _ in 0..2 {
        assert_fails(client.register("1", &second_directory), "registered by another run");
        assert_eq!(client.fetch("1", (0, 0, 1)), Ok("run 1".into()));
        service.restart().unwrap();
        client = service.connect();
    }

    assert_eq!(client.fetch("1", (0, 0, 1)), Ok("run 1".into()));
    fs::remove_dir_all(first_directory).unwrap();
    assert_eq!(client.register("1", &second_directory), Ok(Vec::new()));
    assert_eq!(client.fetch("1", (0, 0, 1)), Ok("run 2".into()));
}

#[test]
fn a_registration_in_format_1_is_served() {
    let mut service = Service::start();
    let directory = service.home.path().canonicalize().unwrap().join("root/blockmgr");
    fs::create_dir_all(directory.join("00")).unwrap();
    write_output(&directory.join("00"), 0, &[b"kept"]);
    let stored = format!(
        r#"{{"version":1,"app":"app","id":"1","named":[{directory:?}],"directories":[{directory:?}],"subdirectories":1}}"#
    );
    fs::write(service.settings.state.join("stored.json"), stored).unwrap();
    service.restart().unwrap();
    assert_eq!(service.connect().fetch("1", (0, 0, 1)), Ok("kept".into()));
}

#[test]
#[ignore = "needs root; `scripts/test-integrations.sh users` runs it"]
fn other_users_reach_only_their_own_executors() {
    const USER_ID: u32 = 60_001;
    let mut service = Service::start();
    let (mut owner, files) = service.with_executor();
    write_output(&files, 0, &[b"private"]);
    let mut other = service.connect_as(USER_ID);
    assert_fails(other.fetch("1", (0, 0, 1)), "not registered");
    assert_fails(other.call(&[&[10], &text("app"), &texts(&["1"])]), "not registered");
    let names = texts(&["shuffle_3_0_0.data"]);
    assert_fails(other.call(&[&[7], &text("app"), &text("1"), &names]), "not registered");
    let diagnosis = [int(3), longs(&[0]), int(0), longs(&[0]), text("CRC32")].concat();
    assert_fails(other.call(&[&[16], &text("app"), &text("1"), &diagnosis]), "not registered");
    for directory in [files.parent().unwrap(), &files.join("absent")] {
        assert_fails(other.register("2", directory), "not a directory of the client's user");
    }

    let own_directory = service.home.path().join("root/other");
    fs::create_dir_all(own_directory.join("00")).unwrap();
    chown(&own_directory, Some(USER_ID), None).unwrap();
    write_output(&own_directory.join("00"), 0, &[b"its own"]);
    assert_fails(other.register("1", &own_directory), "another user's directories");
    assert_eq!(other.register("2", &own_directory), Ok(Vec::new()));
    assert_eq!(other.fetch("2", (0, 0, 1)), Ok("its own".into()));
    assert_fails(service.connect_as(USER_ID + 1).fetch("2", (0, 0, 1)), "not registered");
    assert_eq!(owner.fetch("1", (0, 0, 1)), Ok("private".into()));

    service.settings.insecure = true;
    service.restart().unwrap();
    assert_eq!(service.connect_as(USER_ID).fetch("1", (0, 0, 1)), Ok("private".into()));
}
