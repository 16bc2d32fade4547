//! The plugin's messages.

use std::io::Write;

use blockyard::{Access, BlockManager, StorageLevel, WorkerState};

use crate::support::{Client, Outcome, Service, assert_fails, eventually, int, longs, noise, text};

const RUN: &str = "run1";
const APP: &str = "app@run1";
const WRITER: &str = "blockyard/run1/0";
const HOUR: u64 = 3_600_000;

fn message(run_token: &str, kind: u8) -> Vec<u8> {
    [vec![0x60, 2], text("app"), text(run_token), vec![kind]].concat()
}

fn lease(run_token: &str, kind: u8, millis: u64, level: &str) -> Vec<u8> {
    limited_lease(run_token, kind, millis, level, [0, 0])
}

/// With a time to live and a quota.
fn limited_lease(run_token: &str, kind: u8, millis: u64, level: &str, limits: [u64; 2]) -> Vec<u8> {
    [message(run_token, kind), longs(&[millis]), text(level), vec![0], longs(&limits)].concat()
}

fn upload(client: &mut Client, lease: Vec<u8>, map: u64, partitions: &[Vec<u8>]) -> Outcome {
    let sizes = longs(&Vec::from_iter(partitions.iter().map(|it| it.len() as u64)));
    let (meta, body) = (
        [lease, int(3), longs(&[map]), int(partitions.len()), sizes].concat(),
        partitions.concat(),
    );
    client.send(&[&[10], &[0; 8], &int(meta.len()), &meta, &longs(&[body.len() as u64])]);
    client.0.get_mut().write_all(&body).unwrap();
    client.receive()
}

#[test]
fn uploads_are_ordinary_outputs_and_come_back_in_the_order_asked_from_any_worker() {
    let service = Service::start();
    let builder = BlockManager::builder(service.home.path().join("other")).access(Access::Insecure);
    let other = builder.join(service.yard.address().unwrap().to_string()).open_blocking().unwrap();
    let output = |map: u64| {
        Vec::from_iter([10, 0, 700_000 * usize::from(map < 3), 30].map(|len| noise(map, len)))
    };
    let mut client = service.connect();
    upload(&mut client, lease(RUN, 1, HOUR, "DISK_ONLY"), 0, &output(0)).unwrap();
    let shuffle = other.app(APP).unwrap().open_shuffle(3).unwrap();
    for map in 1..300 {
        match map % 2 {
            0 => drop(
                upload(&mut client, lease(RUN, 1, HOUR, "MEMORY_AND_DISK_2"), map, &output(map))
                    .unwrap(),
            ),
            _ if map == 1 => {
                drop(shuffle.write(map, output(map), StorageLevel::DISK_ONLY).unwrap())
            }
            _ => drop(shuffle.write(map, output(map), StorageLevel::MEMORY_ONLY).unwrap()),
        }
    }
    let runs = (0..300).rev().map(|map| (map, map as usize % 3, 3 + map as usize % 2));
    let runs = Vec::from_iter(runs.chain([(1, 0, 1), (1, 0, 4), (1, 1, 2), (1, 2, 2)]));
    for streamed in [false, true] {
        let stream = client.open(WRITER, &runs);
        for (index, &(map, from, to)) in runs.iter().enumerate() {
            assert!(
                client.chunk(stream, index, streamed) == Ok(output(map)[from..to].concat()),
                "{index}"
            );
        }
    }

    // What is lost fails, and what may come back closes the connection, which Spark retries.
    assert_fails(client.fetch(WRITER, (777, 0, 1)), "map 777");
    other.close().unwrap();
    assert_eq!(client.fetch(WRITER, (2, 0, 1)), Ok(noise(2, 10)));
    assert_fails(client.fetch(WRITER, (1, 0, 1)), "closed");
    eventually(|| {
        service.yard.status().unwrap().workers.iter().any(|it| it.state == WorkerState::Lost)
    });
    assert_fails(service.connect().fetch(WRITER, (1, 0, 1)), "holders are lost");
    // A `MEMORY_ONLY` output ends with its worker.
    assert_fails(service.connect().fetch(WRITER, (3, 0, 1)), "lacks the output of map 3");
}

#[test]
fn an_upload_may_be_repeated_and_each_run_of_an_application_is_kept_apart() {
    let service = Service::start();
    let mut client = service.connect();
    let mut put = |run_token, level, bytes: &str| {
        upload(&mut client, lease(run_token, 1, HOUR, level), 0, &[bytes.into()])
    };
    assert_fails(put(RUN, "DURABLE_2", "one"), "2 copies");
    assert_eq!(
        [put(RUN, "DURABLE", "one"), put(RUN, "DURABLE", "one"), put("2", "DURABLE", "two")],
        [const { Ok(Vec::new()) }; 3]
    );
    assert_fails(put(RUN, "DURABLE", "other"), "another output");
    assert_fails(put(RUN, "DURABLE", "two"), "another output");
    assert_eq!(client.fetch("blockyard/2/0", (0, 0, 1)), Ok("two".into()));
    assert_eq!(client.fetch(WRITER, (0, 0, 1)), Ok("one".into()));

    client.call(&[&message(RUN, 2), &int(3)]).unwrap();
    assert_fails(client.fetch(WRITER, (0, 0, 1)), "removed");
    assert_eq!(service.yard.status().unwrap().blocks, 1);
    client.call(&[&message("2", 3)]).unwrap();
    assert_eq!(service.yard.status().unwrap().blocks, 0);
}

#[test]
fn the_port_is_no_way_into_the_apps_of_other_users() {
    let service = Service::start();
    let (mut client, yard) = (service.connect(), service.yard.app(APP).unwrap());
    yard.shuffle(3, None, 1).unwrap().write(0, ["private"], StorageLevel::DURABLE).unwrap();
    assert_fails(client.call(&[&lease(RUN, 0, 1, "DURABLE")]), "not meant to expire");
    assert_fails(client.fetch(WRITER, (0, 0, 1)), "uploaded nothing");
    client.call(&[&message(RUN, 2), &int(3)]).and(client.call(&[&message(RUN, 3)])).unwrap();
    assert_eq!(yard.list("").unwrap().len(), 1);
}

#[test]
fn a_silent_application_is_cleared_even_after_the_master_has_restarted() {
    let service = Service::start();
    let mut client = service.connect();
    upload(&mut client, lease("quiet", 1, HOUR, "DURABLE"), 0, &["kept".into()]).unwrap();
    upload(&mut client, lease(RUN, 1, 2000, "DURABLE"), 0, &["left".into()]).unwrap();
    service.yard.clone().close().unwrap();

    let timing = blockyard::Timing {
        worker_timeout: std::time::Duration::from_secs(3),
        ..Default::default()
    };
    let builder = BlockManager::builder(service.home.path().join("data")).access(Access::Insecure);
    let yard = builder.lead(timing).open_blocking().unwrap();
    eventually(|| yard.status().unwrap().blocks == 1);
    assert_eq!(yard.app(APP).unwrap().app_lifetime(), Ok(None));
    assert_eq!(yard.app("app@quiet").unwrap().list("").unwrap().len(), 1);
}

#[test]
fn an_application_can_give_its_outputs_a_time_to_live_and_lower_its_quota() {
    let service = Service::start();
    let (mut client, yard) = (service.connect(), service.yard.app(APP).unwrap());
    let terms = |kind, quota| limited_lease(RUN, kind, HOUR, "DURABLE", [HOUR, quota]);
    client.call(&[&terms(0, 1000)]).and(client.call(&[&terms(0, 5000)])).unwrap();
    upload(&mut client, terms(1, 1000), 0, &[noise(0, 600)]).unwrap();
    assert_fails(upload(&mut client, terms(1, 1000), 1, &[noise(1, 600)]), "quota of 1000 B");
    assert!(yard.list("").unwrap()[0].expiry.is_some());
    client.call(&[&message(RUN, 3)]).unwrap();
    assert_eq!(yard.quota().unwrap().limit, None);
}

#[test]
fn a_repeated_upload_succeeds_only_with_the_same_bytes() {
    let service = Service::start();
    let mut client = service.connect();
    let output = vec![noise(0, 1_500_000), Vec::new(), noise(1, 900_001)];
    for (map, level) in [(0, "MEMORY_ONLY"), (1, "DISK_ONLY")] {
        let mut send_upload = |partitions: &[Vec<u8>]| {
            upload(&mut client, lease(RUN, 1, HOUR, level), map, partitions)
        };
        assert_eq!(send_upload(&output), Ok(Vec::new()));
        assert_eq!(send_upload(&output), Ok(Vec::new()));
        for (partition, offset) in [(0, 0), (0, 1 << 20), (2, 900_000)] {
            let mut changed = output.clone();
            changed[partition][offset] ^= 1;
            assert_fails(send_upload(&changed), "another output");
        }
        assert_fails(send_upload(&[output.concat(), Vec::new(), Vec::new()]), "another output");
        assert!(client.fetch(WRITER, (map, 0, 3)) == Ok(output.concat()));
    }
}

#[test]
fn runs_with_one_application_id_share_neither_outputs_nor_quota() {
    let service = Service::start();
    let mut client = service.connect();
    let get_limit = |app: &str| service.yard.app(app).unwrap().quota().unwrap().limit;
    service.yard.app("app").unwrap().set_quota(Some(1000)).unwrap();
    client.call(&[&limited_lease(RUN, 0, HOUR, "DURABLE", [0, 700])]).unwrap();
    upload(&mut client, lease(RUN, 1, HOUR, "DURABLE"), 0, &[noise(1, 600)]).unwrap();
    assert_fails(client.fetch("blockyard/run2/0", (0, 0, 1)), "uploaded nothing");
    upload(&mut client, lease("run2", 1, HOUR, "DURABLE"), 0, &[noise(2, 600)]).unwrap();
    assert_eq!([APP, "app@run2"].map(get_limit), [Some(700), Some(1000)]);
    assert_eq!(client.fetch(WRITER, (0, 0, 1)), Ok(noise(1, 600)));

    client.call(&[&message(RUN, 2), &int(3)]).unwrap();
    client.call(&[&message(RUN, 3)]).unwrap();
    assert_eq!(client.fetch("blockyard/run2/0", (0, 0, 1)), Ok(noise(2, 600)));
    assert_eq!(["app", "app@run2"].map(get_limit), [Some(1000); 2]);
}

#[test]
fn an_older_jar_and_an_invalid_run_token_are_rejected() {
    let service = Service::start();
    let mut client = service.connect();
    assert_fails(client.call(&[&[0x60, 1], &text("app"), &text(""), &[3]]), "message version 1");
    assert_fails(client.fetch("blockyard//0", (0, 0, 1)), "blockyard-spark.jar");
    for run_token in ["", "a@b", &"a".repeat(65)] {
        assert_fails(client.call(&[&lease(run_token, 0, HOUR, "DURABLE")]), "run token");
    }
    let long_id = text(&"é".repeat(200));
    assert_eq!(client.call(&[&[0x60, 2], &long_id, &text(RUN), &[3]]), Ok(Vec::new()));
}
