//! The external tier, on a directory. The S3 suite of the command has a real server.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use blockyard::ErrorKind::{Conflict, Corrupt, Invalid, Unavailable};
use blockyard::{
    Access, BlockManager, Builder, Codec, ExternalStore, Placement, PutOptions, Source,
    StorageLevel as Level, Timing,
};
use futures_util::future::try_join_all;
use futures_util::stream;
use tempfile::TempDir;

use crate::support::{builder, eventually, kind, pattern};

struct Site {
    objects: TempDir,
    directories: Vec<TempDir>,
}

impl Site {
    fn new() -> Self {
        Self { objects: TempDir::new().unwrap(), directories: Vec::new() }
    }

    /// For a node with an empty directory, and 16 MiB of disk.
    fn node(&mut self) -> Builder {
        let url = format!("file://{}", self.objects.path().display());
        let directory = self.directories.push_mut(TempDir::new().unwrap());
        builder(directory)
            .disk(16 << 20)
            .access(Access::Insecure)
            .external(ExternalStore::open_url(&url, false).unwrap())
    }

    fn files(&self) -> Vec<PathBuf> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            let Ok(entries) = path.read_dir() else {
                return Vec::from_iter(path.is_file().then(|| path.into()));
            };
            entries.flat_map(|entry| walk(&entry.unwrap().path())).collect()
        }
        walk(&self.objects.path().join("blocks-1"))
    }
}

async fn reads(yard: &BlockManager, name: &str, len: usize) -> bool {
    *yard.get(name).await.unwrap().unwrap() == pattern(name, len)
}

#[tokio::test]
async fn external_blocks_are_read_through_any_worker_and_by_a_new_cluster() {
    let (mut site, sizes) = (Site::new(), [0, 1000, 65_536, 20_000_000]);
    let leader = site.node().lead(Timing::default()).open().await.unwrap();
    let other = site.node().join(leader.address().unwrap().to_string()).open().await.unwrap();
    for size in sizes {
        let (name, bytes) = (size.to_string(), pattern(&size.to_string(), size));
        let result =
            leader.put_with(&name, bytes.clone(), Level::EXTERNAL.with_copies(3).unwrap()).await;
        assert_eq!(result.unwrap().placement, Placement::External);
        let part = other.get_range(&name, size as u64 / 3..size as u64 / 2).await.unwrap().unwrap();
        assert!(part.source() == Source::External && *part == bytes[size / 3..size / 2]);
        assert!(other.put(&name, bytes).await.unwrap().existed);
        assert_eq!(kind(other.put(&name, "other").await), Some(Conflict));
    }
    let compressed = PutOptions::from(Level::EXTERNAL).with_codec(Codec::Lz4);
    other.records().put("records", 0..900_000u32, compressed).await.unwrap();
    let status = other.status().await.unwrap();
    assert!(
        status.under_replicated == 0
            && status.workers.iter().all(|it| it.usage.memory_used + it.usage.disk_used == 0)
    );
    assert!(other.remove("1000").await.unwrap());
    try_join_all([other.close(), leader.close()]).await.unwrap();

    let new = site.node().open().await.unwrap();
    let listed = new.list("").await.unwrap();
    assert!(listed.len() == 4 && listed.iter().all(|it| it.external && it.locations.is_empty()));
    assert!(reads(&new, "0", 0).await && reads(&new, "20000000", 20_000_000).await);
    assert!(
        new.records::<u32>()
            .get_all("records")
            .await
            .unwrap()
            .unwrap()
            .iter()
            .copied()
            .eq(0..900_000)
    );
    assert_eq!((new.clear().await, site.files()), (Ok(4), Vec::new()));
}

#[tokio::test]
async fn a_lost_or_damaged_object_stays_listed_and_gives_corrupt() {
    let mut site = Site::new();
    let yard = site.node().open().await.unwrap();
    yard.put_with("a", pattern("a", 300_000), Level::EXTERNAL).await.unwrap();
    let (path, intact) = (&site.files()[0], std::fs::read(&site.files()[0]).unwrap());
    for at in [200_000, intact.len() - 20, intact.len() - 3] {
        let mut damaged = intact.clone();
        damaged[at] ^= 1;
        std::fs::write(path, damaged).unwrap();
        assert_eq!(kind(yard.get("a").await), Some(Corrupt));
    }
    std::fs::remove_file(path).unwrap();
    assert_eq!((kind(yard.get("a").await), yard.contains("a").await), (Some(Corrupt), Ok(true)));
    assert_eq!((yard.remove("a").await, yard.contains("a").await), (Ok(true), Ok(false)));
}

#[tokio::test]
async fn the_coldest_blocks_move_out_when_the_disk_budget_is_spent() {
    for level in [Level::DISK_ONLY, Level::MEMORY_AND_DISK] {
        let mut site = Site::new();
        let yard = site.node().open().await.unwrap();
        for name in (0..60).map(|n| n.to_string()) {
            let bytes = pattern(&name, 700_000);
            let pieces = stream::iter(
                bytes.chunks(100_000).map(|it| blockyard::Result::<_>::Ok(bytes.slice_ref(it))),
            );
            match name.len() {
                1 => yard.put_with(&name, bytes.clone(), level).await.unwrap(),
                _ => yard.put_stream(&name, pieces, level).await.unwrap(),
            };
            assert!(reads(&yard, "0", 700_000).await);
        }
        let external = async |name| yard.stat(name).await.unwrap().unwrap().external;
        assert_eq!(
            [external("0").await, external("1").await, external("59").await],
            [false, true, false]
        );
        let too_large = yard.put_with("huge", pattern("huge", 20_000_000), level).await.unwrap();
        assert_eq!(too_large.placement, Placement::External);
        for name in (0..60).map(|n| n.to_string()) {
            assert!(reads(&yard, &name, 700_000).await);
        }
        assert_eq!((yard.clear().await, site.files()), (Ok(61), Vec::new()));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 6)]
async fn writers_and_removals_that_race_with_overflow_leave_no_stray_object() {
    let mut site = Site::new();
    let yard = site.node().open().await.unwrap();
    let writer = |rdd: u32| {
        let yard = yard.clone();
        tokio::spawn(async move {
            for name in (0..60).map(|n| format!("rdd_{rdd}_{n}")) {
                yard.put_with(&name, pattern(&name, 300_000), Level::DISK_ONLY).await.unwrap();
            }
            assert!(reads(&yard, &format!("rdd_{rdd}_0"), 300_000).await);
            assert_eq!(yard.remove_rdd(rdd).await, Ok(60));
        })
    };
    try_join_all((0..6).map(writer)).await.unwrap();
    eventually(async || site.files().is_empty()).await;
}

#[tokio::test]
async fn a_drain_with_no_peers_falls_back_to_the_external_store() {
    let mut site = Site::new();
    let yard = site.node().name("only").open().await.unwrap();
    for (name, level) in [("a", Level::DURABLE), ("b", Level::MEMORY_ONLY)] {
        yard.put_with(name, pattern(name, 100_000), level).await.unwrap();
    }
    yard.drain("only", |_| ()).await.unwrap();
    yard.close().await.unwrap();
    let new = site.node().open().await.unwrap();
    assert!(reads(&new, "a", 100_000).await && reads(&new, "b", 100_000).await);
}

#[tokio::test]
async fn a_directory_that_had_an_external_store_does_not_open_without_one() {
    let mut site = Site::new();
    site.node().open().await.unwrap().close().await.unwrap();
    let without = builder(&site.directories[0]).access(Access::Insecure);
    assert_eq!(kind(without.clone().open().await), Some(Invalid));
    assert_eq!(kind(without.lead(Timing::default()).open().await), Some(Invalid));
}

#[tokio::test]
async fn a_worker_takes_its_masters_store_and_may_not_name_another() {
    let (mut site, directory) = (Site::new(), TempDir::new().unwrap());
    let leader = site.node().lead(Timing::default()).open().await.unwrap();
    let (address, mut elsewhere) = (leader.address().unwrap().to_string(), Site::new());
    assert_eq!(kind(elsewhere.node().join(&address).open().await), Some(Invalid));
    let worker = builder(&directory).access(Access::Insecure).join(address).open().await.unwrap();
    worker.put_with("a", "x", Level::EXTERNAL).await.unwrap();
    assert_eq!(site.files().len(), 1);
}

#[tokio::test]
async fn objects_are_private_in_a_directory_that_others_can_read() {
    let mut site = Site::new();
    std::fs::set_permissions(site.objects.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let manager = site.node().open().await.unwrap();
    // The store removes directories that become empty.
    for name in ["first", "second"] {
        manager.put_with(name, "x", Level::EXTERNAL).await.unwrap();
        let metadata = site.objects.path().join("blocks-1").metadata().unwrap();
        assert_eq!(metadata.permissions().mode() & 0o777, 0o700);
        assert!(manager.remove(name).await.unwrap());
    }
}

#[tokio::test]
async fn the_staging_file_of_a_killed_upload_is_deleted() {
    let mut site = Site::new();
    let directory = site.objects.path().join("blocks-1/0123456789abcdef");
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join("0000000000000001#1"), "partial").unwrap();
    let _manager = site.node().open().await.unwrap();
    eventually(async || !directory.exists()).await;
}

#[tokio::test]
async fn a_store_that_is_replaced_while_the_cluster_runs_takes_no_block_until_it_is_back() {
    let mut site = Site::new();
    let manager = site.node().open().await.unwrap();
    manager.put_with("a", "x", Level::EXTERNAL).await.unwrap();
    let saved = TempDir::new().unwrap();
    std::fs::rename(site.objects.path(), saved.path()).unwrap();
    assert_eq!(kind(manager.put_with("b", "x", Level::EXTERNAL).await), Some(Unavailable));
    assert!(manager.get("a").await.is_err() && !site.objects.path().exists());
    manager.put("local", "x").await.unwrap();

    std::fs::rename(saved.path(), site.objects.path()).unwrap();
    eventually(async || manager.put_with("b", "x", Level::EXTERNAL).await.is_ok()).await;
    assert_eq!(*manager.get("a").await.unwrap().unwrap(), *b"x");
}
