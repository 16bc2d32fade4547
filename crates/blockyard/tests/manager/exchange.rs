//! Shuffles and broadcasts between several workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use blockyard::ErrorKind::{Corrupt, NotFound, Unavailable};
use blockyard::{
    Access, BlockManager, Bytes, ExternalStore, Shuffle, Source, StorageLevel as Level, Timing,
};
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Cluster, UNIT, builder, copies, eventually, kind, pattern, pieces};

/// Has each map written by the worker at its position, with one partition of `len` bytes.
async fn written_by(cluster: &Cluster, writers: &[usize], len: usize, level: Level) -> Shuffle {
    for (map, &worker) in (0..).zip(writers) {
        let shuffle = cluster.workers[worker].shuffle(1, writers.len() as u64, 1).await.unwrap();
        assert!(shuffle.write(map, [pattern(&map.to_string(), len)], level).await.unwrap().won);
    }
    cluster.workers[0].open_shuffle(1).await.unwrap()
}

async fn assert_reads_all(shuffle: &Shuffle, len: usize) {
    let expected =
        (0..shuffle.maps().unwrap()).map(|map| ((map, 0), pattern(&map.to_string(), len).to_vec()));
    assert!(pieces(shuffle, 0..1).await.unwrap().into_iter().eq(expected));
}

#[tokio::test]
async fn a_look_up_gives_only_the_pieces_that_are_not_empty_with_their_holders() {
    let cluster = Cluster::start(3).await;
    for (worker, map, sizes) in [(0, 5, [0, 1000]), (1, 6, [2000, 0])] {
        let shuffle = cluster.workers[worker].shuffle(10, None, 2).await.unwrap();
        shuffle.write(map, sizes.map(|size| vec![0; size]), Level::DURABLE).await.unwrap();
    }
    let shuffle = cluster.connect(2).await.open_shuffle(10).await.unwrap().with_maps([5, 6]);
    let found = shuffle.stat(0..2).await.unwrap();
    let found = found.iter().map(|it| format!("{} {} {}", it.id, it.size, it.locations[0].worker));
    assert_eq!(Vec::from_iter(found), ["shuffle_10_5_1 1000 A", "shuffle_10_6_0 2000 B"]);
    assert_eq!(cluster.workers[2].get("shuffle_10_6_0").await.unwrap().unwrap().len(), 2000);
}

#[tokio::test]
async fn the_epoch_stands_until_an_output_goes_and_then_a_cached_answer_is_not_used() {
    let cluster = Cluster::start(2).await;
    let shuffle = written_by(&cluster, &[0, 1], 100, Level::DURABLE).await;
    let on_b = cluster.workers[1].open_shuffle(1).await.unwrap();
    let epoch = on_b.epoch().await.unwrap();
    assert_reads_all(&on_b, 100).await;
    cluster.workers[0].put("unrelated", "bytes").await.unwrap();
    assert_eq!(on_b.epoch().await.unwrap(), epoch);
    for _ in 0..2 {
        shuffle.remove_map(0).await.unwrap();
        assert!(on_b.epoch().await.unwrap() > epoch);
        assert_eq!(on_b.read(0).await.err().unwrap().missing_maps(), [0]);
    }
}

#[tokio::test]
async fn removing_a_shuffle_frees_every_worker() {
    let cluster = Cluster::start(3).await;
    let shuffle = written_by(&cluster, &[0, 1, 2], 5_000_000, copies(Level::DISK_ONLY, 2)).await;
    assert_eq!(shuffle.remove().await.unwrap(), 3);
    for (worker, directory) in cluster.workers.iter().zip(&cluster.directories) {
        assert_eq!(kind(worker.open_shuffle(1).await), Some(NotFound));
        let files =
            std::fs::read_dir(directory.path()).unwrap().map(|it| it.unwrap().metadata().unwrap());
        assert_eq!(files.filter(|it| it.is_file()).map(|it| it.len()).sum::<u64>(), 0);
    }
}

#[tokio::test]
async fn local_pieces_come_first_and_a_peers_small_ones_take_one_request() {
    let cluster = Cluster::start(2).await;
    written_by(&cluster, &[1, 0, 0, 1, 0], 100, Level::MEMORY_ONLY).await;
    for yard in [cluster.workers[0].clone(), cluster.connect(0).await] {
        let (mut reader, mut order) =
            (yard.open_shuffle(1).await.unwrap().read(0).await.unwrap(), Vec::new());
        while let Some(piece) = reader.next().await.unwrap() {
            order.push((piece.map, piece.data.source()));
        }
        let (local, remote) =
            ([1, 2, 4].map(|it| (it, Source::Memory)), [0, 3].map(|it| (it, Source::Network)));
        assert_eq!((order, reader.requests()), ([&local[..], &remote].concat(), 2));
    }
}

#[tokio::test]
async fn a_request_waits_while_the_bytes_in_flight_are_not_taken() {
    let cluster = Cluster::start(3).await;
    let shuffle = written_by(&cluster, &[1, 2], 1000, Level::MEMORY_ONLY).await;
    for (limit, requests) in [(1000, [1, 2]), (48 << 20, [2, 2])] {
        let mut reader = shuffle.with_max_bytes_in_flight(limit).read(0).await.unwrap();
        for requests in requests {
            assert_eq!(reader.next().await.unwrap().unwrap().data.len(), 1000);
            assert_eq!(reader.requests(), requests);
        }
        assert!(reader.next().await.unwrap().is_none());
    }
}

#[tokio::test]
async fn a_peer_is_asked_for_no_more_pieces_at_a_time_than_allowed() {
    let cluster = Cluster::start(2).await;
    let shuffle = written_by(&cluster, &[1, 1, 1], 100, Level::MEMORY_ONLY).await;
    let mut reader = shuffle.with_max_pieces_per_worker(2).read(0).await.unwrap();
    for requests in [1, 1, 2] {
        reader.next().await.unwrap().unwrap();
        assert_eq!(reader.requests(), requests);
    }
}

#[tokio::test]
async fn one_of_many_attempts_on_different_workers_wins() {
    let cluster = Cluster::start(3).await;
    let attempts = cluster.workers.iter().cycle().zip(1..=9).map(|(worker, len)| async move {
        let shuffle = worker.shuffle(1, 1, 1).await.unwrap();
        (len, shuffle.write(0, [vec![7; len as usize]], copies(Level::DURABLE, 2)).await.unwrap())
    });
    let attempts = join_all(attempts).await;
    let [(len, _)] = Vec::from_iter(attempts.iter().filter(|(_, it)| it.won))[..] else {
        panic!("{attempts:?}")
    };
    assert!(attempts.iter().all(|(_, it)| it.sizes == [*len]));
}

#[tokio::test]
async fn a_reader_fails_over_when_a_holder_stops_during_the_read() {
    for len in [100, 200_000, 3_000_000] {
        let cluster = Cluster::start(3).await;
        let shuffle =
            written_by(&cluster, &[1, 2, 1, 2, 1, 1], len, copies(Level::DISK_ONLY, 2)).await;
        let mut reader = shuffle.with_max_pieces_per_worker(1).read(0).await.unwrap();
        let mut maps = vec![reader.next().await.unwrap().unwrap().map];
        cluster.workers[1].clone().close().await.unwrap();
        while let Some(piece) = reader.next().await.unwrap() {
            assert!(*piece.data == pattern(&piece.map.to_string(), len));
            maps.push(piece.map);
        }
        maps.sort();
        assert_eq!(maps, [0, 1, 2, 3, 4, 5]);
        assert_reads_all(&cluster.connect(2).await.open_shuffle(1).await.unwrap(), len).await;
    }
}

#[tokio::test]
async fn the_maps_of_a_stopped_holder_are_named_and_can_be_run_again_at_once() {
    let cluster = Cluster::start(2).await;
    let shuffle = written_by(&cluster, &[1, 0, 1], 100, Level::DURABLE).await;
    cluster.workers[1].clone().close().await.unwrap();
    let error = pieces(&shuffle, 0..1).await.unwrap_err();
    assert_eq!((error.kind(), error.missing_maps()), (Unavailable, &[0, 2][..]));
    assert!(error.message().contains("worker \"B\""), "{error}");
    for &map in error.missing_maps() {
        assert!(
            shuffle.write(map, [pattern(&map.to_string(), 100)], Level::DURABLE).await.unwrap().won
        );
    }
    assert_reads_all(&shuffle, 100).await;
}

#[tokio::test]
async fn a_failed_attempt_keeps_the_output_of_a_stopped_holder() {
    let cluster = Cluster::start(2).await;
    let shuffle = written_by(&cluster, &[1], 100, Level::DURABLE).await;
    cluster.workers[1].clone().close().await.unwrap();
    let too_large = vec![0; 2000 * UNIT];
    shuffle.write(0, [too_large], Level::MEMORY_ONLY).await.unwrap_err();
    assert_eq!(pieces(&shuffle, 0..1).await.unwrap_err().kind(), Unavailable);

    // An attempt that fails after it has stored a replica leaves one of the two outputs.
    shuffle.write(0, [pattern("0", 100)], copies(Level::DURABLE, 2)).await.unwrap_err();
    match pieces(&shuffle, 0..1).await {
        Ok(_) => assert_reads_all(&shuffle, 100).await,
        Err(error) => assert_eq!(error.kind(), Unavailable),
    }
}

fn damage_all(directory: &TempDir, bytes: &[u8]) {
    for path in std::fs::read_dir(directory.path()).unwrap().map(|it| it.unwrap().path()) {
        let mut content = std::fs::read(&path).unwrap_or_default();
        if let Some(at) = content.windows(bytes.len()).position(|it| it == bytes) {
            content[at] ^= 1;
            std::fs::write(&path, content).unwrap();
        }
    }
}

#[tokio::test]
async fn a_damaged_copy_is_passed_over_and_a_damaged_only_copy_is_named_and_replaced() {
    for count in [2, 1] {
        let cluster = Cluster::start(2).await;
        let shuffle = written_by(&cluster, &[0, 0], 9000, copies(Level::DISK_ONLY, count)).await;
        damage_all(&cluster.directories[0], &pattern("1", 9000)[8000..8016]);
        if count == 1 {
            let error = pieces(&shuffle, 0..1).await.unwrap_err();
            assert_eq!((error.kind(), error.missing_maps()), (Corrupt, &[1][..]));
            assert!(shuffle.write(1, [pattern("1", 9000)], Level::DURABLE).await.unwrap().won);
        }
        assert_reads_all(&shuffle, 9000).await;
        assert!(cluster.workers[0].own_usage().unwrap().1.counters.corrupt_reads > 0);
    }
}

/// Passes connections on to `target`, and flips a bit in as many large answers as `faults` says.
async fn garble(listener: TcpListener, target: std::net::SocketAddr, faults: Arc<AtomicUsize>) {
    while let Ok((near, _)) = listener.accept().await {
        let ((mut from_near, mut to_near), faults) = (near.into_split(), Arc::clone(&faults));
        let (mut from_far, mut to_far) = TcpStream::connect(target).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(len @ 1..) = from_far.read(&mut buffer).await {
                if len > 2000
                    && faults.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
                {
                    buffer[len - 1] ^= 1;
                }
                let _ = to_near.write_all(&buffer[..len]).await;
            }
        });
    }
}

#[tokio::test]
async fn a_piece_that_arrives_garbled_is_fetched_again_and_a_lasting_fault_names_the_map_and_the_worker()
 {
    let mut cluster = Cluster::start_with(1, "127.0.0.1:0", Access::Insecure).await;
    let (proxy, faults) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<AtomicUsize>::default());
    cluster.add_with(|builder| builder.advertise(proxy.local_addr().unwrap().to_string())).await;
    tokio::spawn(garble(proxy, cluster.workers[1].address().unwrap(), Arc::clone(&faults)));
    let shuffle = written_by(&cluster, &[0, 1], 5000, Level::DURABLE).await;

    faults.store(1, SeqCst);
    assert_reads_all(&shuffle, 5000).await;
    assert_eq!(faults.swap(usize::MAX, SeqCst), 0);
    let error = pieces(&shuffle, 0..1).await.unwrap_err();
    assert_eq!((error.kind(), error.missing_maps()), (Corrupt, &[1][..]));
    assert!(
        error.message().contains("map 1") && error.message().contains("worker \"B\""),
        "{error}"
    );
}

#[tokio::test]
async fn outputs_are_read_after_a_drain_has_moved_them() {
    let cluster = Cluster::start(3).await;
    let shuffle = written_by(&cluster, &[1, 1, 2], 700_000, Level::MEMORY_AND_DISK).await;
    assert_reads_all(&shuffle, 700_000).await;
    cluster.workers[0].drain("B", drop).await.unwrap();
    cluster.workers[1].clone().close().await.unwrap();
    assert_reads_all(&shuffle, 700_000).await;
}

#[tokio::test]
async fn registrations_and_outputs_outlive_a_restart_and_removed_ones_stay_removed() {
    let objects = TempDir::new().unwrap();
    let external =
        ExternalStore::open_url(&format!("file://{}", objects.path().display()), false).unwrap();
    for (leads, level) in [(false, Level::DURABLE), (true, Level::DURABLE), (true, Level::EXTERNAL)]
    {
        let directory = TempDir::new().unwrap();
        let open = async || {
            let builder = builder(&directory).access(Access::Insecure);
            let builder =
                if level == Level::EXTERNAL { builder.external(external.clone()) } else { builder };
            if leads { builder.lead(Timing::default()) } else { builder }.open().await.unwrap()
        };
        let yard = open().await;
        for id in [1, 2, 3] {
            yard.shuffle(id, 1, 1)
                .await
                .unwrap()
                .write(0, [pattern("0", 100)], level)
                .await
                .unwrap();
        }
        yard.remove_shuffle(2).await.unwrap();
        yard.remove_shuffle(3).await.unwrap();
        yard.shuffle(3, 4, 4).await.unwrap();
        yard.close().await.unwrap();
        // The second restart reads a journal that the first has written anew.
        for _ in 0..2 {
            let yard = open().await;
            assert_reads_all(&yard.open_shuffle(1).await.unwrap(), 100).await;
            assert_eq!(kind(yard.open_shuffle(2).await), Some(NotFound));
            assert_eq!(yard.open_shuffle(3).await.unwrap().missing_maps().await.unwrap().len(), 4);
            yard.close().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_reader_that_has_located_a_shuffle_reads_it_while_the_master_is_down() {
    let cluster = Cluster::start(3).await;
    written_by(&cluster, &[1, 2], 100, Level::DURABLE).await;
    let shuffle = cluster.workers[1].open_shuffle(1).await.unwrap();
    assert_reads_all(&shuffle, 100).await;
    cluster.workers[0].clone().close().await.unwrap();
    assert_reads_all(&shuffle, 100).await;
}

const PIECES: [&str; 4] =
    ["broadcast_7", "broadcast_7_piece0", "broadcast_7_piece1", "broadcast_7_piece2"];

async fn with_broadcast(workers: usize) -> Cluster {
    let cluster = Cluster::start(workers).await;
    cluster.workers[0]
        .broadcast_in_pieces(7, "0123456789", 4, Level::MEMORY_AND_DISK_SER)
        .await
        .unwrap();
    cluster
}

async fn read(yard: &BlockManager, broadcast: u64) -> Option<Bytes> {
    yard.read_broadcast(broadcast).await.unwrap().map(Into::into)
}

#[tokio::test]
async fn a_reader_of_a_broadcast_becomes_a_source_and_needs_no_network_again() {
    let cluster = with_broadcast(4).await;
    assert_eq!(read(&cluster.workers[1], 7).await.unwrap(), "0123456789");
    let client = cluster.connect(2).await;
    assert!(
        join_all((0..8).map(|_| read(&client, 7)))
            .await
            .iter()
            .all(|it| it.as_deref() == Some(b"0123456789"))
    );
    for name in PIECES {
        assert_eq!(cluster.holders(name).await, "ABC");
    }
    cluster.workers[0].drop_from_memory(PIECES[1]).await.unwrap();
    for worker in [0, 2] {
        cluster.workers[worker].clone().close().await.unwrap();
    }
    assert_eq!(
        cluster.workers[1].read_broadcast(7).await.unwrap().unwrap().source(),
        Source::Memory
    );
    assert_eq!(read(&cluster.workers[3], 7).await.unwrap(), "0123456789");
}

#[tokio::test]
async fn a_piece_that_differs_from_its_checksum_is_named_and_not_kept() {
    let cluster = with_broadcast(2).await;
    cluster.workers[0].remove(PIECES[2]).await.unwrap();
    cluster.workers[0].put(PIECES[2], "XXXX").await.unwrap();
    for worker in &cluster.workers {
        let error = worker.read_broadcast(7).await.unwrap_err();
        assert!(error.kind() == Corrupt && error.message().contains(PIECES[2]), "{error}");
    }
    assert_eq!(cluster.workers[0].survey(PIECES[2]).await.unwrap().unwrap().locations.len(), 1);
}

#[tokio::test]
async fn a_broadcast_is_removed_from_its_readers_only_or_everywhere() {
    let cluster = with_broadcast(3).await;
    let [driver, reader, _] = &cluster.workers[..] else { unreachable!() };
    driver.broadcast(70, "other", Level::DURABLE).await.unwrap();
    for (worker, broadcast) in [(1, 7), (2, 7), (1, 70)] {
        read(&cluster.workers[worker], broadcast).await.unwrap();
    }
    assert_eq!(driver.release_broadcast(7).await.unwrap(), 8);
    for name in PIECES {
        assert_eq!(cluster.holders(name).await, "A");
    }
    assert_eq!(read(reader, 7).await.unwrap(), "0123456789");

    assert_eq!(driver.remove_broadcast(7).await.unwrap(), 4);
    assert!(read(reader, 7).await.is_none() && read(driver, 7).await.is_none());
    assert_eq!(cluster.holders("broadcast_70_piece0").await, "AB");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broadcast_that_is_removed_while_it_is_read_leaves_no_copy() {
    let cluster = Cluster::start(3).await;
    for round in 0..40 {
        let [driver, readers @ ..] = &cluster.workers[..] else { unreachable!() };
        driver
            .broadcast_in_pieces(round, pattern("a", 8000), 1000, Level::MEMORY_ONLY)
            .await
            .unwrap();
        let start = |yard: &BlockManager| {
            let yard = yard.clone();
            tokio::spawn(async move { yard.read_broadcast(round).await.map(drop) })
        };
        let reads = Vec::from_iter(readers.iter().map(start));
        let has_begun = async || readers[0].own_usage().unwrap().1.blocks >= round % 6;
        eventually(has_begun).await;
        driver.remove_broadcast(round).await.unwrap();
        join_all(reads).await;
        assert!(
            cluster.workers.iter().all(|it| it.own_usage().unwrap().1.blocks == 0),
            "round {round}"
        );
    }
}
