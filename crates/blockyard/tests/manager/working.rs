//! Working memory. The budget is 1,000 units, of which half is protected and 1/64 is for bookkeeping.

use blockyard::StorageLevel as Level;
use blockyard::blocking::BlockManager;

use crate::support::{Mode, UNIT, kind, pattern};

const LENDABLE: u64 = units(1000) - units(1000) / 64;

const fn units(count: u64) -> u64 {
    count * UNIT as u64
}

/// Stores blocks that take 50 units each, with their bookkeeping.
fn store(yard: &BlockManager, total: u64) {
    for n in 0..total / 50 {
        yard.put_with(n.to_string(), pattern("a", 50 * UNIT - 400), Level::MEMORY_ONLY).unwrap();
    }
}

fn stored(yard: &BlockManager) -> u64 {
    50 * yard.status().unwrap().blocks
}

#[test]
fn a_request_is_granted_in_part_and_giving_back_too_much_leaves_nothing() {
    let yard = Mode::Embedded.open_blocking();
    let mut memory = yard.working_memory().unwrap();
    assert_eq!(
        [110, 1000, 1].map(|it| memory.grow(units(it)).unwrap()),
        [units(110), LENDABLE - units(110), 0]
    );
    memory.shrink(u64::MAX);
    assert_eq!((memory.size(), yard.own_usage().unwrap().1.memory_used), (0, 0));
}

#[test]
fn a_request_for_all_or_nothing_keeps_what_was_held_if_it_is_refused() {
    let yard = Mode::Embedded.open_blocking();
    let mut memory = yard.working_memory().unwrap();
    assert_eq!(
        [100, 200, 500, 1_000_000].map(|it| memory.try_grow(units(it)).unwrap()),
        [true, true, true, false]
    );
    memory.shrink(units(100));
    assert_eq!(yard.own_usage().unwrap().1.memory_used, units(700));
    drop(memory);
    assert_eq!(yard.own_usage().unwrap().1.memory_used, 0);
}

#[test]
fn it_evicts_only_what_it_needs_and_nothing_of_the_protected_share() {
    let yard = Mode::Embedded.open_blocking();
    store(&yard, 750);
    let mut memory = yard.working_memory().unwrap();
    assert_eq!((memory.grow(units(100)), stored(&yard)), (Ok(units(100)), 750));
    assert_eq!((memory.grow(units(180)), stored(&yard)), (Ok(units(180)), 700));
    assert!(memory.grow(units(1000)).unwrap() < units(210));
    assert_eq!((memory.grow(units(100)).unwrap() / units(1), stored(&yard)), (0, 500));
}

#[test]
fn it_takes_what_is_free_when_the_blocks_are_pinned() {
    let yard = Mode::Embedded.open_blocking();
    store(&yard, 750);
    let _pins = yard.get_many((0..15).map(|n| n.to_string())).unwrap();
    assert_eq!(
        (yard.working_memory().unwrap().grow(units(400)).unwrap() / units(1), stored(&yard)),
        (234, 750)
    );
}

#[test]
fn blocks_never_evict_it_and_evict_nothing_in_vain() {
    let yard = Mode::Embedded.open_blocking();
    let mut memory = yard.working_memory().unwrap();
    memory.grow(units(800)).unwrap();
    store(&yard, 100);
    let refused = yard.put_with("a", pattern("a", 250 * UNIT), Level::MEMORY_ONLY);
    assert_eq!((kind(refused), stored(&yard)), (Some(blockyard::ErrorKind::NoSpace), 100));
    memory.grow(u64::MAX).unwrap();
    yard.put_with("spill", pattern("a", 250 * UNIT), Level::MEMORY_AND_DISK).unwrap();
}
