//! The calls that only a cluster has, over real sockets. Faults are in the worker crate's simulation.

use blockyard::ErrorKind::{Conflict, Denied, NoSpace, Unavailable};
use blockyard::{
    Access, BlockManager, Event, Placement, PutOptions, Scope, Secret, Source,
    StorageLevel as Level, Token,
};
use futures_util::stream;
use tempfile::TempDir;

use crate::support::{Cluster, UNIT, builder, copies, eventually, kind, pattern};

#[tokio::test]
async fn a_put_returns_with_exactly_its_copies_at_its_level() {
    let cluster = Cluster::start(5).await;
    let levels = [Level::MEMORY_ONLY, Level::DISK_ONLY, Level::MEMORY_AND_DISK, Level::DURABLE];
    let places = [Placement::Memory, Placement::Disk, Placement::Memory, Placement::MemoryAndDisk];
    for (count, (level, place)) in
        (1..=5).flat_map(|n| levels.into_iter().zip(places).map(move |it| (n, it)))
    {
        let (level, name) = (copies(level, count), copies(level, count).to_string());
        let result = cluster.workers[1].put_with(&name, "bytes", level).await.unwrap();
        let status = cluster.workers[2].stat(&name).await.unwrap().unwrap();
        assert_eq!(
            (result.copies, status.locations.len(), status.level),
            (count as u8, count as usize, level)
        );
        assert!(
            status.locations.iter().all(|it| it.placement == place)
                && cluster.holders(&name).await.contains('B')
        );
    }
}

#[tokio::test]
async fn a_block_elsewhere_is_read_over_the_network_and_not_copied() {
    let cluster = Cluster::start(3).await;
    for size in [0, 400, 1_000_000, 9_000_000] {
        let (name, bytes) = (size.to_string(), pattern("a", size));
        cluster.workers[1].put(&name, bytes.clone()).await.unwrap();
        for reader in [cluster.workers[0].clone(), cluster.connect(2).await] {
            let block = reader.get(&name).await.unwrap().unwrap();
            assert!(block.source() == Source::Network && *block == bytes);
            assert!(
                *reader.get_range(&name, size as u64 / 3..).await.unwrap().unwrap()
                    == bytes[size / 3..]
            );
            let (mut pieces, mut read) =
                (reader.reader(&name, ..).await.unwrap().unwrap(), Vec::new());
            while let Some(piece) = pieces.next().await.unwrap() {
                assert!(piece.len() <= 1 << 20);
                read.extend(piece);
            }
            assert!(read == bytes);
        }
        assert_eq!(cluster.holders(&name).await, "B");
    }
}

#[tokio::test]
async fn a_get_can_be_kept_to_local_or_to_remote_copies() {
    let cluster = Cluster::start(2).await;
    cluster.workers[0].put("here", "x").await.unwrap();
    cluster.workers[1].put("there", "x").await.unwrap();
    cluster.workers[0].put_with("both", "x", copies(Level::DURABLE, 2)).await.unwrap();
    for yard in [cluster.workers[0].clone(), cluster.connect(0).await] {
        let sources = async |scope| {
            let blocks = yard.scope(scope).get_many(["here", "there", "both"]).await.unwrap();
            Vec::from_iter(blocks.iter().map(|block| block.as_ref().map(|block| block.source())))
        };
        assert_eq!(sources(Scope::Local).await, [Some(Source::Memory), None, Some(Source::Memory)]);
        assert_eq!(
            sources(Scope::Remote).await,
            [None, Some(Source::Network), Some(Source::Network)]
        );
    }
}

#[tokio::test]
async fn content_is_compared_across_workers_and_an_equal_put_adds_copies() {
    let (cluster, bytes) = (Cluster::start(3).await, pattern("a", 700_000));
    let [a, b, c] = &cluster.workers[..] else { unreachable!() };
    a.put_with("a", bytes.clone(), Level::MEMORY_ONLY).await.unwrap();
    let other = [&bytes[..699_999], b"!"].concat();
    assert_eq!(
        kind(b.put_with("a", other.clone(), copies(Level::DURABLE, 3)).await),
        Some(Conflict)
    );
    let pieces =
        stream::iter(other.chunks(99_999).map(|it| blockyard::Result::<_>::Ok(it.to_vec())));
    assert_eq!(kind(b.put_stream("a", pieces, copies(Level::DURABLE, 3)).await), Some(Conflict));
    assert!(b.put_with("a", bytes.clone(), Level::MEMORY_ONLY).await.unwrap().existed);
    assert_eq!(cluster.holders("a").await, "A");

    let result = c.put_with("a", bytes, copies(Level::DISK_ONLY, 2)).await.unwrap();
    assert_eq!((result.existed, result.copies, cluster.holders("a").await), (true, 2, "AC".into()));
    assert!(
        a.stat("a")
            .await
            .unwrap()
            .unwrap()
            .locations
            .iter()
            .all(|it| it.placement == Placement::Disk)
    );
}

#[tokio::test]
async fn a_block_that_another_worker_has_is_not_computed() {
    let cluster = Cluster::start(2).await;
    cluster.workers[1].put("a", "stored").await.unwrap();
    let never = || async { Err::<&str, _>(Conflict.because("it was computed")) };
    assert_eq!(
        *cluster.workers[0].get_or_compute("a", Level::DURABLE, never).await.unwrap(),
        *b"stored"
    );
}

#[tokio::test]
async fn live_and_compressed_records_are_read_elsewhere_and_stay_compressed_when_they_move() {
    let cluster = Cluster::start(3).await;
    let [a, b, c] = &cluster.workers[..] else { unreachable!() };
    for (name, level) in
        [("live", Level::MEMORY_ONLY), ("rdd_0_0", copies(Level::MEMORY_AND_DISK, 2))]
    {
        b.records().put(name, vec![7u32; 300_000], level).await.unwrap();
        assert!(*a.records::<u32>().get_all(name).await.unwrap().unwrap() == [7; 300_000]);
    }
    b.remove("live").await.unwrap();
    a.drain("B", |_| ()).await.unwrap();
    assert!(
        [a, c].iter().all(|it| (1000..10_000).contains(&it.own_usage().unwrap().1.memory_used))
    );
}

#[tokio::test]
async fn a_private_block_is_known_to_its_own_worker_alone() {
    let cluster = Cluster::start(2).await;
    let [a, b] = &cluster.workers[..] else { unreachable!() };
    b.put("shared", "x").await.unwrap();
    b.put_with("private", "x", PutOptions::default().private()).await.unwrap();
    assert_eq!((a.list("").await.unwrap().len(), b.list("").await.unwrap().len()), (1, 2));
    assert!(
        a.get("private").await.unwrap().is_none()
            && a.survey("private").await.unwrap().unwrap().private
    );
    assert_eq!((a.remove("private").await, a.clear().await), (Ok(false), Ok(1)));
    assert!(b.get("private").await.unwrap().is_some() && b.remove("private").await.unwrap());
}

#[tokio::test]
async fn a_removal_reaches_every_worker_before_it_returns() {
    let cluster = Cluster::start(3).await;
    let [a, b, c] = &cluster.workers[..] else { unreachable!() };
    for (worker, name) in [(a, "rdd_0_0"), (b, "rdd_0_1"), (b, "rdd_1_0")] {
        worker
            .put_with(name, pattern(name, 200 * UNIT), copies(Level::MEMORY_ONLY, 2))
            .await
            .unwrap();
    }
    let found = c.stat_many(["rdd_0_1", "absent", "rdd_0_1"]).await.unwrap();
    assert!(found.iter().map(Option::is_some).eq([true, false, true]));
    assert_eq!((c.list("rdd_0_").await.unwrap().len(), c.remove_rdd(0).await), (2, Ok(2)));
    let held = || cluster.workers.iter().map(|it| it.own_usage().unwrap().1);
    assert_eq!(held().map(|usage| usage.blocks).sum::<u64>(), 2);
    assert_eq!(a.remove("rdd_1_0").await, Ok(true));
    assert!(held().all(|usage| usage.memory_used == 0));
}

#[tokio::test]
async fn a_put_that_finds_no_room_for_its_copies_leaves_none() {
    let cluster = Cluster::start(2).await;
    let [a, b] = &cluster.workers[..] else { unreachable!() };
    b.put_with("rdd_0_0", pattern("a", 700 * UNIT), Level::MEMORY_ONLY).await.unwrap();
    for writer in [a, b] {
        let put =
            writer.put_with("rdd_0_1", pattern("b", 400 * UNIT), copies(Level::MEMORY_ONLY, 2));
        assert_eq!(kind(put.await), Some(NoSpace));
        assert_eq!(
            (a.own_usage().unwrap().1.blocks, cluster.holders("rdd_0_1").await),
            (0, "".into())
        );
    }
}

#[tokio::test]
async fn a_listing_has_every_block_of_many_pages_once() {
    let cluster = Cluster::start(1).await;
    let names = Vec::from_iter((0..4200).map(|n| format!("{n:04}")));
    for (n, name) in names.iter().enumerate() {
        let options = PutOptions { private: n % 100 == 0, ..Level::MEMORY_ONLY.into() };
        cluster.workers[0].put_with(name, "", options).await.unwrap();
    }
    let listed = cluster.connect(0).await.list("").await.unwrap();
    assert!(listed.iter().map(|block| block.id.as_str()).eq(&names));
}

#[tokio::test]
async fn a_subscriber_hears_of_workers_and_blocks() {
    let mut cluster = Cluster::start(2).await;
    let mut subscribers = [
        cluster.workers[0].subscribe().await.unwrap(),
        cluster.connect(1).await.subscribe().await.unwrap(),
    ];
    cluster.add_with(|builder| builder).await;
    let c = cluster.workers.pop().unwrap();
    c.put_with("a", "x", Level::MEMORY_AND_DISK).await.unwrap();
    c.drop_from_memory("a").await.unwrap();
    c.stat("a").await.unwrap();
    c.remove("a").await.unwrap();
    c.close().await.unwrap();
    eventually(async || cluster.workers[0].forget("C").await.is_ok()).await;
    for events in &mut subscribers {
        assert_eq!(events.next().await, Ok(Event::WorkerJoined("C".into())));
        for expected in [Some(Placement::Memory), Some(Placement::Disk), None] {
            let Ok(Event::BlockChanged { key, worker, placement }) = events.next().await else {
                panic!()
            };
            assert_eq!((key.id.as_str(), &*worker, placement), ("a", "C", expected));
        }
        assert_eq!(events.next().await, Ok(Event::WorkerLost("C".into())));
    }
}

#[tokio::test]
async fn a_client_carries_on_through_another_worker_even_in_the_middle_of_a_read() {
    let (mut cluster, bytes) = (Cluster::start(3).await, pattern("a", 20_000_000));
    let client = cluster.connect(2).await;
    client.put_with("a", bytes.clone(), copies(Level::DISK_ONLY, 2)).await.unwrap();
    let mut reader = client.reader("a", ..).await.unwrap().unwrap();
    let first = reader.next().await.unwrap().unwrap();
    cluster.workers.pop().unwrap().close().await.unwrap();
    assert!([&first[..], &reader.rest().await.unwrap()].concat() == bytes);
    client.put("b", "after").await.unwrap();
}

#[tokio::test]
async fn a_secret_admits_only_those_who_have_it_on_any_kind_of_address() {
    let secret = |text: &str| Access::Secret(Secret::new(text.repeat(16).as_bytes()).unwrap());
    for listen in ["[::1]:0", "localhost:0"] {
        let (cluster, bytes) =
            (Cluster::start_with(2, listen, secret("a")).await, pattern("a", 3_000_000));
        let client = cluster.connect(1).await;
        client.put_with("a", bytes.clone(), copies(Level::DURABLE, 2)).await.unwrap();
        assert!(*client.scope(Scope::Remote).get("a").await.unwrap().unwrap() == bytes);

        let address = cluster.workers[0].address().unwrap().to_string();
        for stranger in [secret("b"), Access::Insecure, Access::Token(Token::generate())] {
            assert_eq!(
                kind(BlockManager::connect_with(&address, stranger.clone()).await),
                Some(Denied)
            );
            let directory = TempDir::new().unwrap();
            assert_eq!(
                kind(builder(&directory).access(stranger).join(&address).open().await),
                Some(Denied)
            );
        }
    }
    let open = Cluster::start_with(1, "127.0.0.1:0", Access::Insecure).await;
    let address = open.workers[0].address().unwrap().to_string();
    assert_eq!(kind(BlockManager::connect_with(&address, secret("a")).await), Some(Denied));
}

#[tokio::test]
async fn a_directory_with_a_clashing_name_joins_a_cluster_and_leaves_it_only_on_request() {
    let (cluster, directory) = (Cluster::start(1).await, TempDir::new().unwrap());
    let alone = builder(&directory).open().await.unwrap();
    for name in ["brought", "clashing"] {
        alone.put(name, "from outside").await.unwrap();
    }
    alone.close().await.unwrap();
    let leader = &cluster.workers[0];
    leader.put("clashing", "from inside").await.unwrap();

    let joining = builder(&directory)
        .access(cluster.access.clone())
        .join(leader.address().unwrap().to_string());
    assert_eq!(kind(joining.clone().open().await), Some(Conflict));
    let joined = joining.rejoin(true).wait_for_master().open().await.unwrap();
    assert_eq!(*leader.get("brought").await.unwrap().unwrap(), *b"from outside");
    assert_eq!(*joined.get("clashing").await.unwrap().unwrap(), *b"from inside");
    joined.close().await.unwrap();
    assert_eq!(kind(builder(&directory).open().await), Some(Conflict));
    assert!(
        builder(&directory).rejoin(true).open().await.unwrap().contains("brought").await.unwrap()
    );

    leader.clone().close().await.unwrap();
    assert!(
        builder(&cluster.directories[0]).open().await.unwrap().contains("clashing").await.unwrap()
    );
}

#[tokio::test]
async fn a_leaders_directory_opened_alone_does_not_call_other_workers_blocks_absent() {
    let cluster = Cluster::start(2).await;
    cluster.workers[0].put("own", "x").await.unwrap();
    cluster.workers[1].put("other", "x").await.unwrap();
    for worker in cluster.workers.iter().rev() {
        worker.clone().close().await.unwrap();
    }
    let alone = builder(&cluster.directories[0]).open().await.unwrap();
    assert_eq!(*alone.get("own").await.unwrap().unwrap(), *b"x");
    assert_eq!(kind(alone.get("other").await), Some(Unavailable));
    assert!(alone.get("unknown").await.unwrap().is_none());
}

#[tokio::test]
async fn a_leader_does_not_start_without_the_directory_that_has_its_master() {
    let [first, second] = [(); 2].map(|()| TempDir::new().unwrap());
    let lead = |it: blockyard::Builder| it.access(Access::Insecure).lead(Default::default()).open();
    let yard = lead(builder(&first).directory(second.path())).await.unwrap();
    for name in ["a", "b"] {
        yard.put(name, name).await.unwrap();
    }
    yard.close().await.unwrap();
    assert_eq!(kind(lead(builder(&second)).await), Some(Conflict));
    let yard = lead(builder(&second).directory(first.path())).await.unwrap();
    assert_eq!(yard.list("").await.unwrap().len(), 2);
}
