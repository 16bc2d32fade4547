//! Chooses the blocks that leave memory: the CLOCK approximation of least recently used.
//!
//! A read only sets a flag on its block. The hand gives a flagged block a second chance, and passes
//! over blocks that are pinned or belong to the RDD that wants the room.
//!
//! The clock is in shards, so that threads rarely meet. Among many blocks, the oldest of one shard is
//! nearly the oldest of all and can be taken at once. Otherwise the hand goes through all shards in
//! the order of their blocks' stamps.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use blockyard_core::{App, BlockKey, Family, Fate};
use blockyard_sys::machine::prefetch;

use super::MemoryBlock;
use crate::Key;
use crate::block_map::Entry;
use crate::shards::{Padded, Shards};
use crate::sync::Mutex;

/// The fewest blocks with which a shard may choose a victim by itself.
const MIN_SAMPLE: usize = 16;
/// A shard that does so advances the time only this seldom, because all shards share it.
const LAZY_TICK: u32 = 64;

/// A block's place in the clock, and the time at which it got it.
struct Place(u64, Weak<MemoryBlock>);

type Queue = VecDeque<Place>;

/// An RDD never evicts its own blocks: a scan over one larger than memory would keep none of them.
#[derive(Clone, PartialEq)]
pub(crate) struct Rdd(App, u32);

impl Rdd {
    pub(crate) fn of(key: &BlockKey) -> Option<Self> {
        match key.id.family()? {
            Family::Rdd(rdd) => Some(Self(key.app.clone(), rdd)),
            _ => None,
        }
    }
}

/// Where a block starts.
pub(crate) enum Standing {
    Newest,
    /// It is the next to leave, unless it is read again before then.
    OnTrial,
}

#[derive(Default)]
pub(super) struct Clock {
    shards: Shards<Mutex<Shard>>,
    now: Padded<AtomicU64>,
    /// Held while the hand goes through all shards, because it takes places out meanwhile.
    hand: Padded<Mutex<()>>,
}

#[derive(Default)]
struct Shard {
    /// Oldest first. A block that has left memory leaves the queue when it is next seen.
    queue: Queue,
    /// Blocks that the hand spared for their own RDD. They are first in line for everyone else, and
    /// that RDD's next put does not walk over them again.
    parked: Vec<(Rdd, Queue)>,
    /// The length at which the queues are next cleared of blocks that have left.
    sweep_at: usize,
    /// About how many of them have left. Each keeps its block's allocation, outside the budget.
    removed_count: usize,
    exchanges: u32,
}

/// The blocks to evict, each with what `claim` gave for it.
pub(crate) type Victims<C> = Vec<(Arc<MemoryBlock>, C)>;

/// Too little can be evicted.
pub(crate) struct Shortage {
    /// The bytes that would still be missing if every block that could not be claimed left too.
    pub(crate) missing: u64,
}

impl Clock {
    /// Never zero, which is for blocks on trial.
    fn tick(&self) -> u64 {
        self.now.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn admit(&self, key: Key<'_>, block: Weak<MemoryBlock>, standing: Standing) {
        let mut shard = self.shards.of(key.hash).lock();
        match standing {
            Standing::Newest => shard.queue.push_back(Place(self.tick(), block)),
            Standing::OnTrial => shard.queue.push_front(Place(0, block)),
        }
        if shard.len() > shard.sweep_at {
            shard.sweep();
        }
    }

    /// Records that the block `key` has left memory.
    pub(super) fn record_removal(&self, key: Key<'_>) {
        let mut shard = self.shards.of(key.hash).lock();
        shard.removed_count += 1;
        if shard.removed_count > shard.len() / 8 + 4 {
            shard.sweep();
        }
    }

    /// Offers the oldest block of `key`'s shard to `replace`, which either gives it back or gives the
    /// block for `key` that takes its place.
    #[inline]
    pub(super) fn exchange(
        &self,
        key: Key<'_>,
        spared: Option<&Rdd>,
        replace: impl FnOnce(Arc<MemoryBlock>) -> Result<Arc<MemoryBlock>, Arc<MemoryBlock>>,
    ) -> Option<Arc<MemoryBlock>> {
        let mut shard = self.shards.of(key.hash).lock();
        shard.exchanges = (shard.exchanges + 1) % LAZY_TICK;
        let now = if shard.exchanges == 0 { self.tick() } else { self.now.load(Relaxed) };
        let mut steps = 0..shard.len();
        let (stamp, victim) = loop {
            steps.next().filter(|_| shard.queue.len() >= MIN_SAMPLE)?;
            if let Some((place, block)) = shard.step(spared, || now) {
                break (place.0, block);
            }
        };
        // The next victim has not been touched for as long as any block.
        shard.queue.front().inspect(|place| prefetch(place.1.as_ptr()));
        let replaced = replace(victim);
        match &replaced {
            Ok(successor) => shard.queue.push_back(Place(now, Arc::downgrade(successor))),
            Err(victim) => shard.queue.push_front(Place(stamp, Arc::downgrade(victim))),
        }
        replaced.ok()
    }

    /// Picks blocks that weigh `need` together, or none at all.
    pub(super) fn choose<C>(
        &self,
        need: u64,
        spared: Option<&Rdd>,
        spares_disposable: bool,
        mut claim: impl FnMut(&MemoryBlock) -> Option<C>,
    ) -> Result<Victims<C>, Shortage> {
        let _hand = self.hand.lock();
        let (mut victims, mut freed, mut busy_weight) = (Victims::new(), 0, 0);
        let (mut taken_out, mut steps) = (Vec::new(), 0);
        let mut oldest =
            BinaryHeap::from_iter(self.shards.iter().enumerate().filter_map(|(n, shard)| {
                let mut shard = shard.lock();
                // Two turns, because the first may do nothing but clear flags.
                steps += 2 * shard.len();
                Some(Reverse((shard.front(spared).front()?.0, n)))
            }));
        while freed < need
            && steps > 0
            && let Some(Reverse((_, number))) = oldest.pop()
        {
            steps -= 1;
            let mut shard = self.shards[number].lock();
            if let Some((place, block)) = shard.step(spared, || self.tick()) {
                let kept = spares_disposable && block.info.fate() == Fate::Dropped;
                match claim(&block) {
                    // It was removed or replaced before the claim. A spill would bring it back.
                    Some(_) if !block.is_resident() => {}
                    Some(_) if kept || MemoryBlock::is_pinned(&block) => {
                        shard.queue.push_back(Place(self.tick(), place.1));
                    }
                    Some(claimed) => {
                        freed += block.weight();
                        victims.push((block, claimed));
                        taken_out.push((number, place));
                    }
                    None => {
                        busy_weight += block.weight();
                        taken_out.push((number, place));
                    }
                }
            }
            oldest.extend(shard.front(spared).front().map(|place| Reverse((place.0, number))));
        }
        // They keep their place until they have really left, because a move can fail.
        for (number, place) in taken_out.into_iter().rev() {
            self.shards[number].lock().queue.push_front(place);
        }
        if freed < need {
            return Err(Shortage { missing: need.saturating_sub(freed + busy_weight) });
        }
        Ok(victims)
    }
}

#[inline]
fn shrink_if_sparse(queue: &mut Queue) {
    if queue.capacity() > 4 * (queue.len() + 8) {
        queue.shrink_to(2 * queue.len());
    }
}

impl Shard {
    fn len(&self) -> usize {
        self.queue.len() + self.parked.iter().map(|(_, queue)| queue.len()).sum::<usize>()
    }

    fn sweep(&mut self) {
        for queue in self.parked.iter_mut().map(|(_, queue)| queue).chain([&mut self.queue]) {
            queue.retain(|place| place.1.strong_count() > 0);
            shrink_if_sparse(queue);
        }
        self.parked.retain(|(_, queue)| !queue.is_empty());
        self.removed_count = 0;
        self.sweep_at = self.len() + self.len() / 4 + 4;
    }

    /// Moves the hand by one place, and takes that out if it is neither spared nor recently used.
    #[inline]
    fn step(
        &mut self,
        spared: Option<&Rdd>,
        now: impl FnOnce() -> u64,
    ) -> Option<(Place, Arc<MemoryBlock>)> {
        let queue = self.front(spared);
        let place = queue.pop_front()?;
        shrink_if_sparse(queue);
        let Some(block) = place.1.upgrade().filter(|block| block.is_resident()) else {
            self.removed_count = self.removed_count.saturating_sub(1);
            return None;
        };
        if let Some(rdd) = spared.filter(|&rdd| Rdd::of(block.key()).as_ref() == Some(rdd)) {
            self.park(rdd, place);
        } else if block.take_used() {
            self.queue.push_back(Place(now(), place.1));
        } else {
            return Some((place, block));
        }
        None
    }

    /// The queue that the hand takes from next.
    #[inline]
    fn front(&mut self, spared: Option<&Rdd>) -> &mut Queue {
        self.parked.retain(|(_, queue)| !queue.is_empty());
        let others = self.parked.iter_mut().find(|(rdd, _)| Some(rdd) != spared);
        others.map_or(&mut self.queue, |(_, queue)| queue)
    }

    fn park(&mut self, rdd: &Rdd, place: Place) {
        match self.parked.iter_mut().find(|(parked, _)| parked == rdd) {
            Some((_, queue)) => queue.push_back(place),
            None => self.parked.push((rdd.clone(), Queue::from([place]))),
        }
    }
}
