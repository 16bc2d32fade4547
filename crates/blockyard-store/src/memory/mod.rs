//! The memory tier. A pin is a reference to the block, so it ends when its holder does.

mod clock;
mod heap;
mod pool;
mod promotions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use blockyard_core::checksum::Digest;
use blockyard_core::{
    BlockKey, CopyStatus, Durability, Error, ErrorKind, Evicted, Fate, Placement, PutResult,
    Result, Selector, Source, StorageLevel, display_size,
};
use blockyard_sys::ALIGNMENT;
use bytes::Bytes;

use self::clock::Clock;
pub(crate) use self::clock::{Rdd, Shortage, Standing, Victims};
pub(crate) use self::pool::Pool;
pub(crate) use self::promotions::LastPromotion;
use self::promotions::Promotions;
use crate::block::BlockInfo;
use crate::block_map::{BlockMap, ENTRY_OVERHEAD, Entry, Totals};
use crate::budget::{Budget, Reservation};
use crate::disk::Ticket;
use crate::sync::Mutex;
use crate::{Block, BlockStore, Key};

/// A block's own allocation, that of its `Bytes`, and its places in the table and the clock.
const BLOCK_OVERHEAD: u64 = size_of::<MemoryBlock>() as u64 + 96 + ENTRY_OVERHEAD;

#[repr(C)] // As for `BlockInfo`.
pub(crate) struct MemoryBlock {
    used: AtomicBool,
    resident: AtomicBool,
    pub(crate) bytes: Bytes,
    pub(crate) info: BlockInfo,
    /// The room on disk of a block that has to move there before it may leave memory.
    pub(crate) ticket: Option<Arc<Ticket>>,
    room: Reservation,
    /// Zero until [`MemoryBlock::cache_digest`] is called.
    cached_digest: AtomicU64,
}

impl MemoryBlock {
    pub(crate) fn new(
        info: BlockInfo,
        bytes: Bytes,
        room: Reservation,
        ticket: Option<Arc<Ticket>>,
    ) -> Arc<Self> {
        let (used, resident) = (AtomicBool::new(false), AtomicBool::new(true));
        Arc::new(Self {
            info,
            bytes,
            ticket,
            room,
            used,
            resident,
            cached_digest: AtomicU64::new(0),
        })
    }

    /// How much of the budget such a block takes.
    pub(crate) fn charge(info: &BlockInfo) -> u64 {
        let rest = BLOCK_OVERHEAD + info.text_len() as u64;
        let size = info.live().map_or(info.size, |(live, _)| live.weight());
        size.saturating_add(rest + ALIGNMENT as u64 - 1) & !(ALIGNMENT as u64 - 1)
    }

    /// The digest of the block as it was put.
    pub(crate) fn digest(&self) -> Result<u64> {
        match self.get_known_digest() {
            Some(digest) => Ok(digest),
            None => Ok(Digest::of(self.info.serialize()?.as_ref().unwrap_or(&self.bytes))),
        }
    }

    /// As [`MemoryBlock::digest`], and keeps the result for the block's status.
    pub(crate) fn cache_digest(&self) -> Result<u64> {
        self.digest().inspect(|&digest| self.cached_digest.store(digest, Relaxed))
    }

    /// The digest, if it takes no pass over the bytes.
    pub(crate) fn get_known_digest(&self) -> Option<u64> {
        let cached = self.cached_digest.load(Relaxed);
        // The digest of an empty block is zero.
        let is_known = cached != 0 || self.info.size == 0;
        self.info.packed().map(|packed| packed.digest).or(is_known.then_some(cached))
    }

    pub(crate) fn get_status(&self) -> CopyStatus {
        self.info.status(Placement::Memory, self.get_known_digest())
    }

    /// Whether it has to be copied to disk before it may leave memory.
    pub(crate) fn must_spill(&self) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| !ticket.redeemed.load(Relaxed))
    }

    #[inline]
    fn mark_used(&self) {
        // Writing only on change keeps a hot block's cache line shared between cores.
        if !self.used.load(Relaxed) {
            self.used.store(true, Relaxed);
        }
    }

    fn take_used(&self) -> bool {
        self.used.load(Relaxed) && self.used.swap(false, Relaxed)
    }

    fn is_resident(&self) -> bool {
        self.resident.load(Relaxed)
    }

    /// Whether anyone holds the block but the table and the caller.
    fn is_pinned(block: &Arc<Self>) -> bool {
        Arc::strong_count(block) > 2
    }
}

impl Entry for MemoryBlock {
    #[inline]
    fn info(&self) -> &BlockInfo {
        &self.info
    }

    fn is_copy(&self) -> bool {
        self.ticket.is_none() && self.info.level.durability() > Durability::Disposable
    }

    fn weight(&self) -> u64 {
        self.room.amount()
    }

    #[inline]
    fn get_heap_len(&self, pool: &Pool) -> u64 {
        let arena_len = pool.arena().offset_of(&self.bytes).map_or(0, |_| self.bytes.len());
        self.weight().saturating_sub(arena_len as u64)
    }
}

/// Blocks in memory, under a hard budget that also counts their bookkeeping.
///
/// Used alone, it is a cache: a put drops the least recently used blocks that are not pinned.
pub struct MemoryStore {
    pub(crate) blocks: BlockMap<MemoryBlock>,
    pub(crate) pool: Arc<Pool>,
    /// The blocks here that have been copied to disk, and are counted there too.
    pub(crate) spilled: Arc<Mutex<Totals>>,
    clock: Clock,
    pub(crate) promotions: Promotions,
    /// Makes [`BlockStore::put`] atomic. A node has locks of its own.
    put_turn: Mutex<()>,
}

impl MemoryStore {
    /// An empty store that uses at most `limit` bytes.
    pub fn new(limit: u64) -> Result<Self> {
        Self::with_sharing(limit, false)
    }

    pub(crate) fn with_sharing(limit: u64, shared: bool) -> Result<Self> {
        let pool = Pool::new(&Budget::new(limit), shared)?;
        Ok(Self {
            blocks: BlockMap::new(Arc::default(), &pool),
            pool,
            spilled: Arc::default(),
            clock: Clock::default(),
            promotions: Promotions::new(limit),
            put_turn: Mutex::new(()),
        })
    }

    /// How many bytes of the budget are taken.
    pub fn used(&self) -> u64 {
        self.budget().used()
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        self.pool.budget()
    }

    /// Finds a block, and counts that as a use.
    #[inline]
    pub(crate) fn pin(&self, key: Key<'_>) -> Option<Arc<MemoryBlock>> {
        self.blocks.get(key).inspect(|block| block.mark_used())
    }

    pub(crate) fn insert(&self, key: Key<'_>, block: Arc<MemoryBlock>) {
        self.insert_as(key, block, Standing::Newest);
    }

    pub(crate) fn insert_as(&self, key: Key<'_>, block: Arc<MemoryBlock>, standing: Standing) {
        let entry = Arc::downgrade(&block);
        if let Some(replaced) = self.blocks.insert(key, block) {
            self.note_gone(&replaced);
        }
        self.clock.admit(key, entry, standing);
    }

    /// Takes a block out, pinned or not. Its memory comes back with the last pin.
    pub(crate) fn take(&self, key: Key<'_>) -> Option<Arc<MemoryBlock>> {
        self.take_if(key, |_| true)
    }

    pub(crate) fn take_if(
        &self,
        key: Key<'_>,
        condition: impl FnOnce(&MemoryBlock) -> bool,
    ) -> Option<Arc<MemoryBlock>> {
        let block = self.blocks.remove_if(key, |block| condition(block))?;
        self.note_gone(&block);
        self.clock.record_removal(key);
        Some(block)
    }

    fn note_gone(&self, block: &MemoryBlock) {
        block.resident.store(false, Relaxed);
        if block.ticket.is_some() && !block.must_spill() {
            self.spilled.lock().subtract(Totals::of(block));
        }
    }

    /// Picks blocks that together free `need` bytes. `claim` keeps others from picking the same.
    pub(crate) fn choose_victims<C>(
        &self,
        need: u64,
        spared: Option<&Rdd>,
        spares_disposable: bool,
        claim: impl FnMut(&MemoryBlock) -> Option<C>,
    ) -> Result<Victims<C>, Shortage> {
        self.clock.choose(need, spared, spares_disposable, claim)
    }

    /// Takes a victim out unless it has been pinned since, and gives its key. Its room goes straight
    /// to `heir`, so that nobody else can take what the heir has worked for.
    pub(crate) fn evict(
        &self,
        victim: Arc<MemoryBlock>,
        heir: &mut Reservation,
    ) -> Option<BlockKey> {
        if !self.take_unpinned(&victim) {
            return None;
        }
        self.clock.record_removal(victim.key().into());
        Some(match Arc::try_unwrap(victim) {
            Ok(mut block) => {
                heir.take_from(&mut block.room, u64::MAX);
                block.info.key
            }
            // The clock's hand is on it for an instant. The room then returns to the budget.
            Err(block) => block.key().clone(),
        })
    }

    /// Stores a new block in the place, the room and the allocation of an old one, and says which.
    /// It gives the block back if the next victim is too small, pinned, or may move to disk.
    #[inline]
    #[expect(
        clippy::result_large_err,
        reason = "a box would cost an allocation, and it is inlined"
    )]
    pub(crate) fn exchange(
        &self,
        key: Key<'_>,
        mut block: (BlockInfo, Bytes),
    ) -> Result<Evicted, (BlockInfo, Bytes)> {
        let (charge, spared) = (MemoryBlock::charge(&block.0), Rdd::of(&block.0.key));
        let replace = |mut victim: Arc<MemoryBlock>| {
            if victim.weight() < charge || victim.ticket.is_some() || !self.take_unpinned(&victim) {
                return Err(victim);
            }
            let old = Arc::get_mut(&mut victim).expect("only the table and the clock knew of it");
            // The old bytes are freed by the caller, outside the clock's lock.
            std::mem::swap(&mut old.info, &mut block.0);
            std::mem::swap(&mut old.bytes, &mut block.1);
            old.room.shrink_to(charge);
            *old.cached_digest.get_mut() = 0;
            (*old.used.get_mut(), *old.resident.get_mut()) = (false, true);
            self.blocks.insert(key, Arc::clone(&victim));
            Ok(victim)
        };
        match self.clock.exchange(key, spared.as_ref(), replace) {
            Some(_) => Ok(Evicted { fate: block.0.fate(), key: block.0.key }),
            None => Err(block),
        }
    }

    fn take_unpinned(&self, victim: &Arc<MemoryBlock>) -> bool {
        let unpinned = |block: &_| Arc::ptr_eq(block, victim) && !MemoryBlock::is_pinned(block);
        self.blocks.remove_if(victim.key().into(), unpinned).map(|it| self.note_gone(&it)).is_some()
    }

    pub(crate) fn no_room(&self, info: &BlockInfo) -> Error {
        let (key, size) = (&info.key, display_size(info.size));
        let limit = self.budget().limit();
        let why = if info.size > limit - limit / 32 {
            "is too small for it"
        } else {
            "is held by pinned blocks, the block's own RDD, other writes or bookkeeping"
        };
        let limit = display_size(limit);
        ErrorKind::NoSpace
            .because(format!("cannot keep {key} ({size}) in memory: the budget of {limit} {why}"))
    }
}

impl BlockStore for MemoryStore {
    async fn put(&self, key: &BlockKey, bytes: Bytes) -> Result<PutResult> {
        let _turn = self.put_turn.lock();
        let (size, level) = (bytes.len() as u64, StorageLevel::MEMORY_ONLY_SER);
        let placement = Placement::Memory;
        let mut result =
            PutResult { size, level, placement, copies: 1, existed: true, evicted: Vec::new() };
        if let Some(block) = self.pin(key.into()) {
            return if block.bytes == bytes { Ok(result) } else { Err(block.info.conflict()) };
        }
        let info = BlockInfo::plain(key.clone(), size, level, 0);
        let (charge, mut room) = (MemoryBlock::charge(&info), self.budget().nothing());
        while let Err(missing) = room.grow_to(charge, 0) {
            let victims = self.choose_victims(missing, Rdd::of(key).as_ref(), false, |_| Some(()));
            for (victim, ()) in victims.map_err(|_| self.no_room(&info))? {
                let key = self.evict(victim, &mut room);
                result.evicted.extend(key.map(|key| Evicted { key, fate: Fate::Dropped }));
            }
        }
        room.shrink_to(charge);
        self.pool.trim();
        self.insert(key.into(), MemoryBlock::new(info, bytes, room, None));
        Ok(PutResult { existed: false, ..result })
    }

    async fn get(&self, key: &BlockKey) -> Result<Option<Block>> {
        Ok(self.pin(key.into()).map(|block| Block::pinned(block, Source::Memory)))
    }

    async fn size(&self, key: &BlockKey) -> Result<Option<u64>> {
        Ok(self.blocks.get(key.into()).map(|block| block.info.size))
    }

    async fn remove(&self, key: &BlockKey) -> Result<bool> {
        Ok(self.take(key.into()).is_some())
    }

    async fn clear(&self) -> Result<u64> {
        let keys = self.blocks.keys(&Selector::Everything);
        Ok(keys.iter().filter_map(|key| self.take(key.into())).count() as u64)
    }
}
