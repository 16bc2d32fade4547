//! The table in which a tier finds its blocks.
//!
//! A lookup takes one shard's read lock. Each shard also has an index by app and family, so that
//! selecting an RDD costs what the RDD holds and not what the table holds.

use std::sync::Arc;

use blockyard_core::{App, BlockKey, Family, Selector};
use foldhash::HashMap;
use hashbrown::HashTable;
use slab::Slab;

use crate::block::BlockInfo;
use crate::budget::Reservation;
use crate::memory::Pool;
use crate::shards::Shards;
use crate::sync::RwLock;
use crate::{Changes, Key};

/// What one block costs in the table and the index, with their unused capacity.
pub(crate) const ENTRY_OVERHEAD: u64 = 64;

/// How much a shard's heap has to change before the pool is told, so that shards rarely meet there.
const HEAP_REPORT_LEN: u64 = 32 << 10;

/// What a group and an app cost in the index, with their unused capacity.
const GROUP_OVERHEAD: u64 = 256;
const APP_OVERHEAD: u64 = 256;
/// What each shard's groups and apps take outside the budget.
const UNCHARGED_INDEX_LEN: u64 = 8 << 10;

pub(crate) trait Entry {
    fn info(&self) -> &BlockInfo;

    #[inline]
    fn key(&self) -> &BlockKey {
        &self.info().key
    }

    /// Whether it is only a cached copy of another tier's block. It must not change.
    fn is_copy(&self) -> bool;

    /// How much of the memory budget the entry holds. It must not change.
    fn weight(&self) -> u64;

    /// The part of its weight that is not in `pool`'s arena. It must not change.
    fn get_heap_len(&self, pool: &Pool) -> u64;
}

pub(crate) struct BlockMap<T> {
    shards: Shards<RwLock<Shard<T>>>,
    pub(crate) changes: Arc<Changes>,
    pool: Arc<Pool>,
}

#[repr(C)] // What a lookup needs comes first, in the cache line of the lock.
struct Shard<T> {
    table: HashTable<Slot<T>>,
    totals: Totals,
    index: Index,
    /// How much the entries' heap has grown since the pool was last told.
    heap_change: i64,
    /// For the index's groups, of which there can be one for each block.
    index_room: Option<Reservation>,
}

impl<T> Default for Shard<T> {
    fn default() -> Self {
        Self {
            table: HashTable::new(),
            totals: Totals::default(),
            index: Index::default(),
            heap_change: 0,
            index_room: None,
        }
    }
}

impl<T: Entry> Shard<T> {
    fn insert_new(&mut self, hash: u64, entry: Arc<T>) {
        let member = self.index.add(entry.key(), hash);
        self.table.insert_unique(hash, Slot { entry, member }, |slot| self.index.hash(slot.member));
    }

    /// Rebuilds the table and the index if most of either is unused. Neither can shrink in place.
    #[inline]
    fn shrink_if_sparse(&mut self) {
        if self.index.capacity.max(self.table.num_buckets()) > 6 * (self.table.len() + 8) {
            let old_index = std::mem::take(&mut self.index);
            let table = HashTable::with_capacity(self.table.len());
            for Slot { entry, member } in std::mem::replace(&mut self.table, table) {
                self.insert_new(old_index.hash(member), entry);
            }
        }
    }

    /// Charges the budget for the index's present groups.
    #[inline]
    fn charge_index(&mut self, pool: &Pool) {
        let Index { groups, by_name, .. } = &self.index;
        let len = groups.len() as u64 * GROUP_OVERHEAD + by_name.len() as u64 * APP_OVERHEAD;
        let charge = len.saturating_sub(UNCHARGED_INDEX_LEN);
        let old_charge = self.index_room.as_ref().map_or(0, Reservation::amount);
        if charge != old_charge {
            self.index_room.get_or_insert_with(|| pool.budget().nothing()).force_to(charge);
            self.totals.weight = self.totals.weight + charge - old_charge;
            self.record_heap_change(charge as i64 - old_charge as i64, pool);
        }
    }

    #[inline]
    fn record_heap_change(&mut self, change: i64, pool: &Pool) {
        self.heap_change += change;
        if self.heap_change.unsigned_abs() >= HEAP_REPORT_LEN {
            pool.freed_heap.record_entry_change(std::mem::take(&mut self.heap_change));
        }
    }
}

struct Slot<T> {
    entry: Arc<T>,
    member: Member,
}

/// A block's place in the index.
#[derive(Clone, Copy, PartialEq)]
struct Member {
    group: u32,
    position: u32,
}

#[derive(Default)]
struct Index {
    groups: Slab<Group>,
    by_name: HashMap<App, HashMap<Option<Family>, usize>>,
    /// The group of the latest block, which the next one usually shares.
    latest: usize,
    /// The capacities of all groups together.
    capacity: usize,
}

/// The hashes of the blocks of one family, or of an app's blocks that have none.
struct Group {
    app: App,
    family: Option<Family>,
    hashes: Slab<u64>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// Cached copies are not counted here or in the next two.
    pub(crate) blocks: u64,
    /// Blocks whose level asks for more than one copy.
    pub(crate) wanting_copies: u64,
    pub(crate) private: u64,
    pub(crate) weight: u64,
}

impl Totals {
    pub(crate) fn of(entry: &impl Entry) -> Self {
        let blocks = u64::from(!entry.is_copy());
        let wanting_copies = if entry.info().level.copies() > 1 { blocks } else { 0 };
        let private = if entry.info().private { blocks } else { 0 };
        Self { blocks, wanting_copies, private, weight: entry.weight() }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.wanting_copies += other.wanting_copies;
        self.private += other.private;
        self.weight += other.weight;
    }

    pub(crate) fn subtract(&mut self, other: Self) {
        self.blocks = self.blocks.saturating_sub(other.blocks);
        self.wanting_copies = self.wanting_copies.saturating_sub(other.wanting_copies);
        self.private = self.private.saturating_sub(other.private);
        self.weight = self.weight.saturating_sub(other.weight);
    }
}

impl<T: Entry> BlockMap<T> {
    pub(crate) fn new(changes: Arc<Changes>, pool: &Arc<Pool>) -> Self {
        Self { shards: Shards::default(), changes, pool: Arc::clone(pool) }
    }

    #[inline]
    pub(crate) fn get(&self, key: Key<'_>) -> Option<Arc<T>> {
        let shard = self.shards.of(key.hash).read();
        let slot = shard.table.find(key.hash, |slot| key.names(slot.entry.key()));
        slot.map(|slot| Arc::clone(&slot.entry))
    }

    #[inline]
    pub(crate) fn contains(&self, key: Key<'_>) -> bool {
        self.shards
            .of(key.hash)
            .read()
            .table
            .find(key.hash, |slot| key.names(slot.entry.key()))
            .is_some()
    }

    /// Adds `entry`, whose key is `key`, and gives back the one it replaces.
    pub(crate) fn insert(&self, key: Key<'_>, entry: Arc<T>) -> Option<Arc<T>> {
        let shard = &mut *self.shards.of(key.hash).write();
        shard.totals.add(Totals::of(&*entry));
        shard.record_heap_change(entry.get_heap_len(&self.pool) as i64, &self.pool);
        self.note_change(&entry);
        let Some(slot) = shard.table.find_mut(key.hash, |slot| key.names(slot.entry.key())) else {
            shard.insert_new(key.hash, entry);
            shard.charge_index(&self.pool);
            return None;
        };
        let replaced = std::mem::replace(&mut slot.entry, entry);
        self.subtract_entry(shard, &replaced);
        Some(replaced)
    }

    #[inline]
    fn subtract_entry(&self, shard: &mut Shard<T>, entry: &T) {
        shard.totals.subtract(Totals::of(entry));
        shard.record_heap_change(-(entry.get_heap_len(&self.pool) as i64), &self.pool);
    }

    /// Puts `new` in the place of `old`, if that is still there. They must weigh the same.
    pub(crate) fn swap(&self, old: &Arc<T>, new: &Arc<T>) -> bool {
        let hash = Key::from(old.key()).hash;
        let mut shard = self.shards.of(hash).write();
        let slot = shard.table.find_mut(hash, |slot| Arc::ptr_eq(&slot.entry, old));
        slot.map(|slot| slot.entry = Arc::clone(new)).is_some()
    }

    /// Removes the entry if `condition` holds. Nobody can look it up while that is decided.
    pub(crate) fn remove_if(
        &self,
        key: Key<'_>,
        condition: impl FnOnce(&Arc<T>) -> bool,
    ) -> Option<Arc<T>> {
        let shard = &mut *self.shards.of(key.hash).write();
        let found = shard.table.find_entry(key.hash, |slot| key.names(slot.entry.key())).ok()?;
        let (slot, _) = condition(&found.get().entry).then(|| found.remove())?;
        self.subtract_entry(shard, &slot.entry);
        shard.index.remove(slot.member);
        self.note_change(&slot.entry);
        shard.shrink_if_sparse();
        shard.charge_index(&self.pool);
        Some(slot.entry)
    }

    /// Whoever reads the change waits for the shard's lock, so this may come before the change does.
    #[inline]
    pub(crate) fn note_change(&self, entry: &T) {
        if !entry.info().private {
            self.changes.note_if_watched(entry.key());
        }
    }

    /// Visits the selected entries, under a shard's lock. One that is added or removed meanwhile
    /// may be left out.
    pub(crate) fn for_each(&self, selector: &Selector, mut visit: impl FnMut(&Arc<T>)) {
        if let Selector::Block(key) = selector {
            return self.get(key.into()).iter().for_each(visit);
        }
        for shard in self.shards.iter() {
            let Shard { table, index, .. } = &*shard.read();
            for (member, hash) in index.members(selector) {
                let slot = table.find(hash, |slot| slot.member == member);
                visit(&slot.expect("the index lists what the table holds").entry);
            }
        }
    }

    pub(crate) fn keys(&self, selector: &Selector) -> Vec<BlockKey> {
        let mut keys = Vec::new();
        self.for_each(selector, |entry| keys.push(entry.key().clone()));
        keys
    }

    pub(crate) fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.shards.iter().for_each(|shard| totals.add(shard.read().totals));
        totals
    }
}

impl Index {
    fn add(&mut self, BlockKey { app, id }: &BlockKey, hash: u64) -> Member {
        let family = id.family();
        if !self.groups.get(self.latest).is_some_and(|it| it.family == family && it.app == *app) {
            let group = self.by_name.entry(app.clone()).or_default().entry(family);
            self.latest = *group.or_insert_with(|| {
                self.capacity += 1;
                self.groups.insert(Group {
                    app: app.clone(),
                    family,
                    hashes: Slab::with_capacity(1),
                })
            });
        }
        let hashes = &mut self.groups[self.latest].hashes;
        let old_capacity = hashes.capacity();
        let position = hashes.insert(hash);
        self.capacity += hashes.capacity() - old_capacity;
        Member { group: self.latest as u32, position: position as u32 }
    }

    fn hash(&self, member: Member) -> u64 {
        self.groups[member.group as usize].hashes[member.position as usize]
    }

    fn remove(&mut self, member: Member) {
        let hashes = &mut self.groups[member.group as usize].hashes;
        hashes.remove(member.position as usize);
        if hashes.is_empty() {
            self.capacity -= hashes.capacity();
            let Group { app, family, .. } = self.groups.remove(member.group as usize);
            let families = self.by_name.get_mut(&app).expect("every group's app is indexed");
            families.remove(&family);
            if families.is_empty() {
                self.by_name.remove(&app);
            }
        }
    }

    /// The place and hash of every block of the selected groups.
    fn members(&self, selector: &Selector) -> impl Iterator<Item = (Member, u64)> {
        let groups: Vec<&usize> = match selector {
            Selector::Family(app, family) => {
                Vec::from_iter(self.by_name.get(app).and_then(|app| app.get(&Some(*family))))
            }
            Selector::App(app) | Selector::Block(BlockKey { app, .. }) => {
                self.by_name.get(app).into_iter().flat_map(HashMap::values).collect()
            }
            Selector::Everything => self.by_name.values().flat_map(HashMap::values).collect(),
        };
        groups.into_iter().flat_map(|&group| {
            self.groups[group].hashes.iter().map(move |(position, &hash)| {
                (Member { group: group as u32, position: position as u32 }, hash)
            })
        })
    }
}
