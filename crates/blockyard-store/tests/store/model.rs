//! Random operations, restarts and disk faults, checked against a model after every step.

use std::collections::BTreeMap;

use blockyard_core::{
    App, ByteRange, Codec, Durability, ErrorKind, Family, PutOptions, PutResult, Result, Selector,
    StorageLevel,
};
use blockyard_store::{Node, Settings};
use bytes::Bytes;
use fastrand::Rng;

use crate::support::{TestNode, block_key, key, pattern, settings, wait};
use blockyard_simfs::{Fault, SimFs};

const MEMORY: u64 = 400 << 10;
const DISK: u64 = 2 << 20;
const LEVELS: [StorageLevel; 4] = [
    StorageLevel::MEMORY_ONLY,
    StorageLevel::MEMORY_AND_DISK,
    StorageLevel::DISK_ONLY,
    StorageLevel::DURABLE,
];

#[derive(Default)]
struct Name {
    stored: Option<Stored>,
    /// Contents that a restart may bring, because their put or their removal failed.
    doubtful: Vec<Bytes>,
}

struct Stored {
    bytes: Bytes,
    /// The strongest promise that a put has made for it.
    promised: Durability,
    on_disk: bool,
    /// It was not synced when power was lost, so it may read as corrupt.
    torn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Clean,
    Kill,
    PowerCut,
}

struct Simulation {
    random: Rng,
    fs: SimFs,
    settings: Settings,
    node: Option<TestNode>,
    names: BTreeMap<String, Name>,
    pins: Vec<(Bytes, Bytes)>,
    dropped: u64,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let fs = SimFs::default();
        let mut settings = settings(&fs, MEMORY, DISK);
        settings.directories.extend(seed.is_multiple_of(3).then(|| "/b".into()));
        let names = (0..40).map(|n| match n % 4 {
            3 => format!("plain {n}"),
            rdd => format!("rdd_{rdd}_{n}"),
        });
        let names = names.map(|name| (name, Name::default())).collect();
        let (node, random) = (Some(TestNode::open(&settings)), Rng::with_seed(seed));
        Self { random, fs, settings, node, names, pins: Vec::new(), dropped: 0 }
    }

    fn node(&self) -> &TestNode {
        self.node.as_ref().unwrap()
    }

    fn step(&mut self) {
        if self.random.u32(..8) == 0 {
            let fault = if self.random.u32(..3) == 0 { Fault::Kill } else { Fault::Once };
            self.fs.plan(self.random.u32(..12), fault);
        }
        let name = self.random.choice(self.names.keys()).unwrap().clone();
        match self.random.u32(..100) {
            0..55 => self.put(&name),
            55..68 => self.get(&name),
            68..72 => drop(wait(self.node().0.drop_from_memory(key(&name)))),
            72..95 => self.remove(&Selector::Block(block_key(&name))),
            95..97 => {
                let rdd = Family::Rdd(self.random.u32(..3));
                self.remove(&Selector::Family(App::default(), rdd));
            }
            _ => {
                let stop = self.random.choice([Stop::Clean, Stop::Kill, Stop::PowerCut]);
                self.restart(stop.unwrap());
            }
        }
        if self.fs.is_dead() {
            let stop = self.random.choice([Stop::Kill, Stop::PowerCut]);
            self.restart(stop.unwrap());
        }
        self.check();
    }

    fn put(&mut self, name: &str) {
        let longest =
            self.random.choice([0, 100, 12_000, 12_000, 12_000, 150_000, 450_000]).unwrap();
        let fresh = pattern(self.random.u64(..), self.random.usize(..=longest));
        // Half of them can be compressed.
        let fresh =
            if self.random.bool() { fresh.iter().map(|byte| byte / 128).collect() } else { fresh };
        let old = self.names[name].stored.as_ref().map(|stored| stored.bytes.clone());
        let bytes = old.clone().filter(|_| self.random.bool()).unwrap_or(fresh);
        let (level, faults) = (self.random.choice(LEVELS).unwrap(), self.fs.faults());
        let Some(result) = self.put_somehow(name, &bytes, level) else { return };
        let conflicts = old.is_some_and(|old| old != bytes);
        let model = self.names.get_mut(name).unwrap();
        match result {
            Ok(result) => {
                assert!(!conflicts, "{name} was overwritten");
                let promised = result.level.durability();
                assert!(promised >= level.durability());
                let on_disk = model.stored.as_ref().is_some_and(|stored| stored.on_disk);
                model.stored = Some(Stored { bytes, promised, on_disk, torn: false });
            }
            Err(_) if self.fs.faults() > faults => model.doubtful.push(bytes),
            Err(error) if error.kind() == ErrorKind::Conflict => assert!(conflicts, "{error}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::NoSpace, "{error}"),
        }
    }

    /// Puts at once or as a stream. `None` if the stream was abandoned.
    fn put_somehow(
        &mut self,
        name: &str,
        bytes: &Bytes,
        level: StorageLevel,
    ) -> Option<Result<PutResult>> {
        if self.random.bool() {
            return Some(self.node().put(name, bytes, level));
        }
        let codec = self.random.choice([Codec::None, Codec::None, Codec::Lz4, Codec::Zstd]);
        let len = self.random.bool().then_some(bytes.len() as u64);
        let (options, node) =
            (PutOptions { len, codec, ..level.into() }, &self.node.as_ref().unwrap().0);
        let (mut rest, random) = (bytes.clone(), &mut self.random);
        let streamed = wait(async {
            let mut writer = node.writer(key(name), &options, None).await?;
            while random.u32(..4) > 0 {
                writer.write(rest.split_to(random.usize(..=rest.len()))).await?;
            }
            if random.u32(..8) == 0 { Ok(None) } else { writer.finish(rest).await.map(Some) }
        });
        streamed.transpose()
    }

    fn get(&mut self, name: &str) {
        let (got, stored) = (self.node().get(name), &self.names[name].stored);
        if !stored.as_ref().is_some_and(|stored| stored.torn && got.is_err()) {
            let (got, expected) =
                (got.unwrap(), stored.as_ref().map(|stored| stored.bytes.clone()));
            assert!(got == expected, "{name} reads wrongly");
            self.pins.extend(got.zip(expected));
        }
        if self.pins.len() > 2 {
            let (pin, expected) = self.pins.remove(0);
            assert!(pin == expected, "pinned bytes changed");
        }
    }

    fn remove(&mut self, selector: &Selector) {
        let (faults, result) = (self.fs.faults(), wait(self.node().0.remove(selector)));
        let mut removed = 0;
        for (_, model) in
            self.names.iter_mut().filter(|(name, _)| selector.matches(&block_key(name)))
        {
            removed += u64::from(model.stored.is_some());
            model.doubtful.extend(model.stored.take().map(|stored| stored.bytes));
            model.doubtful.retain(|_| result.is_err());
        }
        assert!(
            result == Ok(removed) || result.is_err() && self.fs.faults() > faults,
            "{result:?}"
        );
    }

    fn restart(&mut self, mut stop: Stop) {
        let node = self.node.take().unwrap();
        if stop == Stop::Clean && node.0.close().is_err() {
            stop = Stop::Kill;
        }
        node.kill(&self.fs);
        let has_dropped_writes = self.fs.has_dropped_writes();
        if stop == Stop::PowerCut {
            let luck = self.random.choice([0.0, 0.5, 0.99, 1.0]).unwrap();
            self.fs.cut_power(&mut self.random, luck);
        }
        // Recovery can be killed too.
        self.fs.plan(self.random.u32(..20), Fault::Kill);
        drop(Node::open(self.settings.clone()).map(|node| TestNode(node).kill(&self.fs)));
        self.fs.heal();
        let node = self.node.insert(TestNode::open(&self.settings));
        self.dropped = 0;
        for (name, model) in &mut self.names {
            model.recover(name, node, stop, has_dropped_writes);
        }
    }

    fn check(&mut self) {
        let node = self.node.as_ref().unwrap();
        for (name, model) in &mut self.names {
            let (Some(stored), status) = (&mut model.stored, node.stat(name)) else {
                assert_eq!(node.stat(name), None, "{name} came from nowhere");
                continue;
            };
            let Some(status) = status else {
                assert_eq!(stored.promised, Durability::Disposable, "{name} was lost");
                (model.stored, self.dropped) = (None, self.dropped + 1);
                continue;
            };
            let must_be_on_disk = stored.on_disk || stored.promised >= Durability::Written;
            stored.on_disk = status.placement.on_disk();
            assert!(stored.on_disk || !must_be_on_disk, "{name} is not on disk");
            assert_eq!(status.size, stored.bytes.len() as u64);
            if status.size < 2 {
                // Any read of it is a whole one, and could evict a block that was just checked.
                continue;
            }
            match read_in_place(node, name, status.size) {
                Ok(bytes) => assert!(bytes == stored.bytes, "{name} reads wrongly"),
                Err(error) => assert!(stored.torn && error.kind() == ErrorKind::Corrupt, "{error}"),
            }
        }
        let status = node.0.usage().unwrap();
        assert_eq!(
            status.blocks,
            self.names.values().filter(|it| it.stored.is_some()).count() as u64
        );
        assert!(status.counters.dropped >= self.dropped, "a drop was not counted");
        assert!(status.memory_used <= MEMORY && status.disk_used <= DISK, "{status:?}");
        assert!(self.fs.used().1 <= DISK, "the files took {} bytes", self.fs.used().1);
    }

    fn check_that_all_space_comes_back(&mut self) {
        self.fs.heal();
        self.pins.clear();
        self.remove(&Selector::Everything);
        let status = self.node().0.usage().unwrap();
        assert_eq!((status.blocks, status.memory_used, status.disk_used), (0, 0, 0));
        self.restart(Stop::PowerCut);
        assert_eq!(self.fs.used().0, 0);
    }
}

impl Name {
    /// Checks what a restart has left under this name, and goes on from there.
    fn recover(&mut self, name: &str, node: &TestNode, stop: Stop, has_dropped_writes: bool) {
        let before = self.stored.take();
        let kept = before.as_ref().filter(|stored| match stop {
            Stop::Clean => stored.promised >= Durability::Spillable,
            Stop::Kill => stored.on_disk,
            Stop::PowerCut => stored.promised == Durability::Synced,
        });
        let Some(status) = node.stat(name) else {
            assert!(kept.is_none(), "{name} was lost in a {stop:?}");
            // What was never synced can also go from the page cache and leave what was under it.
            self.doubtful.extend(before.filter(|it| it.on_disk).map(|it| it.bytes));
            return;
        };
        let may_be_torn = before.as_ref().is_some_and(|it| it.torn) || kept.is_none();
        let found = read_in_place(node, name, status.size);
        let mut candidates = before
            .iter()
            .map(|it| &it.bytes)
            .chain(self.doubtful.iter().filter(|_| kept.is_none()));
        let bytes = match &found {
            Ok(found) => candidates.find(|&bytes| bytes == found),
            Err(_) => candidates.find(|bytes| bytes.len() as u64 == status.size),
        };
        let bytes = bytes.unwrap_or_else(|| panic!("{name} came back, or changed, in a {stop:?}"));
        assert!(found.is_ok() || may_be_torn, "{name} was damaged by a {stop:?}");
        // A torn `DURABLE` put cannot be told from an acknowledged one, and a later run cannot know
        // what a failed sync has dropped.
        let may_stay_listed = status.level.durability() == Durability::Synced
            || has_dropped_writes
            || before.as_ref().is_some_and(|stored| stored.torn);
        assert!(found.is_ok() || may_stay_listed, "{name} is listed after a {stop:?} tore it");
        let promised = kept.map_or(Durability::Spillable, |stored| stored.promised);
        self.stored =
            Some(Stored { bytes: bytes.clone(), promised, on_disk: true, torn: found.is_err() });
    }
}

/// Reads in two ranges, which unlike a whole read does not move the block.
fn read_in_place(node: &TestNode, name: &str, size: u64) -> Result<Bytes> {
    let halves = [ByteRange::new(..size / 2), ByteRange::new(size / 2..)];
    let [first, second] = halves.map(|half| node.get_range(name, half));
    Ok([first?.unwrap(), second?.unwrap()].concat().into())
}

/// `BLOCKYARD_MODEL_SEEDS=1000` makes a longer run, and `BLOCKYARD_MODEL_FIRST_SEED` another one.
#[test]
fn budgets_and_contents_hold_through_random_operations_faults_and_restarts() {
    let seeds = std::env::var("BLOCKYARD_MODEL_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    let first_seed =
        std::env::var("BLOCKYARD_MODEL_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first_seed..first_seed + seeds {
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed);
        (0..400).for_each(|_| simulation.step());
        simulation.check_that_all_space_comes_back();
    }
}
