//! Put, get, evict, spill and remove racing on one name, under the schedules of `shuttle`.

pub(crate) mod scheduling;
#[expect(dead_code, reason = "these tests inject no faults")]
#[path = "../../../blockyard-simfs/src/lib.rs"]
mod simfs;

use std::sync::{Arc, LazyLock};

use blockyard_core::{App, ByteRange, Selector, StorageLevel};
use bytes::Bytes;
use shuttle::future::block_on;

use self::scheduling::explore_schedules;
use self::simfs::SimFs;
use crate::{Key, Node, Settings};

const SCHEDULE_COUNT: usize = 1000;
const NAME: &str = "contended";
const BLOCK_LEN: usize = 8 << 10;
/// Space for one block, so that each put evicts the last.
const MEMORY_LIMIT: u64 = 12 << 10;

fn get_key(name: &str) -> Key<'_> {
    static APP: LazyLock<App> = LazyLock::new(App::default);
    Key::new(&APP, name)
}

/// A node that starts with [`NAME`] in memory, filled with ones.
#[derive(Clone)]
struct Fixture {
    node: Arc<Node>,
    settings: Settings,
}

impl Fixture {
    fn new() -> Self {
        let settings = Settings {
            memory: Some(MEMORY_LIMIT),
            disk: Some(8 << 20),
            file_system: Arc::new(SimFs::default()),
            ..Settings::new("/a")
        };
        let fixture = Self { node: Node::open(settings.clone()).unwrap(), settings };
        fixture.put_block(NAME, 1, StorageLevel::MEMORY_AND_DISK);
        fixture
    }

    fn put_block(&self, name: &str, fill: u8, level: StorageLevel) {
        block_on(self.node.put(get_key(name), vec![fill; BLOCK_LEN].into(), &level.into()))
            .unwrap();
    }

    /// The byte that the block is filled with.
    fn get_fill(&self) -> Option<u8> {
        let reader = block_on(self.node.reader(get_key(NAME), ByteRange::ALL)).unwrap()?;
        let bytes: Bytes = block_on(reader.rest()).unwrap().into();
        assert!(bytes == vec![bytes[0]; BLOCK_LEN]);
        Some(bytes[0])
    }

    fn get_generation(&self) -> Option<u64> {
        self.node.stat(get_key(NAME)).unwrap().map(|status| status.generation)
    }

    fn remove_block(&self) {
        let selector = Selector::Block(get_key(NAME).to_block_key().unwrap());
        assert_eq!(block_on(self.node.remove(&selector)), Ok(1));
    }

    fn evict_block(&self) {
        self.put_block("other", 9, StorageLevel::MEMORY_AND_DISK);
    }

    fn spill_block(&self) {
        block_on(self.node.drop_from_memory(get_key(NAME))).unwrap();
    }

    fn run_concurrently(&self, tasks: &[fn(&Self)]) {
        let threads = Vec::from_iter(tasks.iter().map(|&task| {
            let fixture = self.clone();
            shuttle::thread::spawn(move || task(&fixture))
        }));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }

    /// Checks the block before and after a restart, and that no budget has leaked.
    fn assert_final_fill(mut self, expected_fill: Option<u8>) {
        assert_eq!(self.get_fill(), expected_fill);
        self.node.close().unwrap();
        self.node = Node::open(self.settings.clone()).unwrap();
        assert_eq!(self.get_fill(), expected_fill, "after a restart");
        block_on(self.node.remove(&Selector::Everything)).unwrap();
        let usage = self.node.usage().unwrap();
        assert_eq!((usage.blocks, usage.memory_used, usage.disk_used), (0, 0, 0));
    }
}

#[test]
fn an_eviction_never_brings_back_a_removed_block() {
    explore_schedules(SCHEDULE_COUNT, || {
        let fixture = Fixture::new();
        fixture.run_concurrently(&[Fixture::evict_block, Fixture::remove_block]);
        fixture.assert_final_fill(None);
    });
}

#[test]
fn a_name_that_is_put_again_never_has_its_old_bytes() {
    explore_schedules(SCHEDULE_COUNT, || {
        let fixture = Fixture::new();
        fixture.run_concurrently(&[
            Fixture::evict_block,
            Fixture::spill_block,
            |fixture| {
                fixture.remove_block();
                assert_eq!(fixture.get_fill(), None);
                fixture.put_block(NAME, 2, StorageLevel::MEMORY_AND_DISK);
            },
            |fixture| {
                let fills = [fixture.get_fill(), fixture.get_fill()];
                assert!(fills[0] == Some(1) || fills[1] != Some(1), "fills={fills:?}");
            },
        ]);
        fixture.assert_final_fill(Some(2));
    });
}

#[test]
fn a_get_never_misses_a_block_that_is_moving() {
    explore_schedules(SCHEDULE_COUNT, || {
        let fixture = Fixture::new();
        fixture.run_concurrently(&[
            Fixture::evict_block,
            Fixture::spill_block,
            |fixture| fixture.put_block(NAME, 1, StorageLevel::DURABLE),
            |fixture| assert_eq!([fixture.get_fill(), fixture.get_fill()], [Some(1); 2]),
        ]);
        fixture.assert_final_fill(Some(1));
    });
}

#[test]
fn an_equal_put_never_restores_a_removed_generation() {
    explore_schedules(SCHEDULE_COUNT, || {
        let fixture = Fixture::new();
        let removed_generation = fixture.get_generation();
        fixture.run_concurrently(&[Fixture::evict_block, Fixture::remove_block, |fixture| {
            fixture.put_block(NAME, 1, StorageLevel::DURABLE)
        }]);
        let generation = fixture.get_generation();
        assert_ne!(generation, removed_generation);
        fixture.assert_final_fill(generation.map(|_| 1));
    });
}
