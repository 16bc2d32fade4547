//! Putting a block whose bytes are all at hand, and the steps that a stream shares with that.

use std::ops::ControlFlow;
use std::sync::Arc;

use blockyard_core::{
    Codec, Durability, Error, ErrorKind, Evicted, PIECE_LEN, Placement, PutOptions, PutResult,
    Result, Selector,
};
use bytes::Bytes;

use super::evict::Purpose;
use super::existing::Existing;
use super::{Node, Terms};
use crate::activity::Cause;
use crate::block::{BlockInfo, Form};
use crate::budget::Reservation;
use crate::disk::format::Chunking;
use crate::disk::{Disk, NameGuards, Pending, Ticket};
use crate::key_locks::KeyGuard;
use crate::memory::MemoryBlock;
use crate::packing::Packer;
use crate::{Key, Live, offload};

/// The digest of a larger replica in memory is left to [`Node::inspect`].
const MAX_EAGER_DIGEST_LEN: u64 = 64 << 10;

/// A put in progress.
pub(super) struct Put {
    /// Its size is zero until the length is known.
    pub(super) info: BlockInfo,
    pub(super) existing: Option<Box<Existing>>,
    pub(super) ticket: Option<Arc<Ticket>>,
    pub(super) evicted: Vec<Evicted>,
    pub(super) codec: Codec,
    /// Present for a replica of a cluster's block.
    terms: Option<Terms>,
}

impl Put {
    pub(super) fn durability(&self) -> Durability {
        self.info.level.durability()
    }

    /// Whether memory alone will do. A block that has reached the disk never loses that.
    pub(super) fn may_stay_in_memory(&self) -> bool {
        self.durability() <= Durability::Spillable
            && !self.existing.as_ref().is_some_and(|existing| existing.is_on_disk())
    }

    fn is_gentle(&self) -> bool {
        self.terms.is_some_and(|terms| terms.gentle)
    }

    /// Whether a replica in memory gets its digest at the put, for the report to the master.
    fn needs_digest(&self) -> bool {
        self.terms.is_some()
            && self.durability() > Durability::Disposable
            && self.info.size <= MAX_EAGER_DIGEST_LEN
    }

    pub(super) fn purpose(&self) -> Purpose {
        if self.is_gentle() {
            Purpose::Leftover
        } else if self.durability() == Durability::Disposable {
            Purpose::OnlyCopy
        } else {
            Purpose::Preference
        }
    }
}

/// A node makes one copy.
#[inline]
fn check_level(options: &PutOptions) -> Result<()> {
    match options.least_copies()? {
        _ if options.level.durability() == Durability::External => Err(ErrorKind::Invalid
            .because("level EXTERNAL needs an object store, and is never private")),
        1 => Ok(()),
        least => Err(Error::too_few_workers(least, 1)),
    }
}

impl Node {
    /// Stores a block.
    pub async fn put(&self, key: Key<'_>, bytes: Bytes, options: &PutOptions) -> Result<PutResult> {
        match self.put_at_once(key, bytes, options) {
            ControlFlow::Break(result) => result,
            ControlFlow::Continue(bytes) => Box::pin(self.put_in_steps(key, bytes, options)).await,
        }
    }

    /// A cache's usual put: a new `MEMORY_ONLY` block that fits, or does so after one eviction. Any
    /// other gets its bytes back, for [`Node::put`].
    #[inline]
    pub fn put_at_once(
        &self,
        key: Key<'_>,
        bytes: Bytes,
        options: &PutOptions,
    ) -> ControlFlow<Result<PutResult>, Bytes> {
        let size = bytes.len() as u64;
        if options.level.durability() == Durability::Disposable
            && options.codec.is_none_or(|codec| codec == Codec::None)
            && options.len.is_none_or(|len| len == size)
            && self.memory.pool.debt() == 0
            && check_level(options).is_ok()
            && let Some(_writing) = self.writes.try_lock(key)
            && !self.holds(key)
            && let Ok(info) = self.describe(key, size, options)
        {
            let (budget, charge) = (self.memory.budget(), MemoryBlock::charge(&info));
            let expiry = info.expiry;
            let evicted = match budget.reserve(charge, self.spare_memory()) {
                Some(room) => {
                    self.memory.insert(key, MemoryBlock::new(info, bytes, room, None));
                    Vec::new()
                }
                None => {
                    let cause = Cause::Block(info.key.clone());
                    match self.memory.exchange(key, (info, bytes)) {
                        Ok(evicted) => {
                            self.activity.evict(key.hash, &evicted, cause);
                            vec![evicted]
                        }
                        Err((_, bytes)) => return ControlFlow::Continue(bytes),
                    }
                }
            };
            self.expiries.note(expiry);
            self.memory.pool.trim();
            let (level, placement) = (options.level, Placement::Memory);
            let result = PutResult { size, level, placement, copies: 1, existed: false, evicted };
            return ControlFlow::Break(self.unless_closed(key, result));
        }
        ControlFlow::Continue(bytes)
    }

    #[inline]
    fn describe(&self, key: Key<'_>, size: u64, options: &PutOptions) -> Result<BlockInfo> {
        let key = key.to_block_key()?;
        Ok(BlockInfo {
            chunking: Chunking::suiting(&key.id),
            key,
            size,
            level: options.level,
            generation: self.disk.next_generation(),
            expiry: self.clock.compute_expiry(options.lifetime),
            private: options.private,
            type_description: options.type_description.clone(),
            form: None,
        })
    }

    /// A close that began during a put into memory may not have seen the block.
    #[inline]
    fn unless_closed(&self, key: Key<'_>, result: PutResult) -> Result<PutResult> {
        self.check_open().inspect_err(|_| drop(self.memory.take(key))).map(|()| result)
    }

    async fn put_in_steps(
        &self,
        key: Key<'_>,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<PutResult> {
        if let Some(len) = options.len.filter(|&len| len != bytes.len() as u64) {
            return Err(Error::wrong_length(len, bytes.len() as u64));
        }
        let (put, lock) = self.begin(key, options, None).await?;
        self.put_whole(key, put, lock, bytes).await
    }

    /// Takes the name, and looks at what it holds.
    pub(super) async fn begin(
        &self,
        key: Key<'_>,
        options: &PutOptions,
        terms: Option<Terms>,
    ) -> Result<(Put, KeyGuard<'_>)> {
        check_level(options)?;
        let lock = match self.writes.try_lock(key) {
            Some(lock) => lock,
            None => Box::pin(self.wait_for_write(key, self.writes.lock(key))).await?,
        };
        self.check_open()?;
        let mut info = self.describe(key, 0, options)?;
        info.generation = terms.map_or(info.generation, |terms| terms.generation);
        let mut existing: Option<Box<Existing>> = None;
        if self.holds(key) {
            Box::pin(self.clear_if_expired(&info.key, terms)).await?;
            existing = Box::pin(self.examine(key, &mut info, terms)).await?.map(Box::new);
        }
        let codec = options.codec.unwrap_or_default();
        let is_uncompared =
            existing.as_ref().is_some_and(|existing| !existing.comparison.is_exact());
        let mut put = Put { info, existing, ticket: None, evicted: Vec::new(), codec, terms };
        if is_uncompared {
            put.replace_uncompared();
        }
        Ok((put, lock))
    }

    pub(super) async fn put_whole(
        &self,
        key: Key<'_>,
        mut put: Put,
        lock: KeyGuard<'_>,
        bytes: Bytes,
    ) -> Result<PutResult> {
        if let Some(existing) = &mut put.existing {
            match Box::pin(existing.comparison.compare_whole(&bytes)).await? {
                Some(_pin) => {
                    if let Some(result) = Box::pin(self.conclude_equal_put(key, &mut put)).await? {
                        return Ok(result);
                    }
                }
                None => put.replace_uncompared(),
            }
        }
        self.compress_and_store(key, put, lock, bytes).await
    }

    /// Stores bytes that are known not to conflict, in the form that the put's codec gives them.
    pub(super) async fn compress_and_store(
        &self,
        key: Key<'_>,
        mut put: Put,
        lock: KeyGuard<'_>,
        bytes: Bytes,
    ) -> Result<PutResult> {
        let (codec, len) = (put.codec, bytes.len());
        let (bytes, packed) = match codec {
            Codec::None => (bytes, None),
            _ if len <= PIECE_LEN => Packer::whole(codec, bytes)?,
            _ => Box::pin(offload(move || Packer::whole(codec, bytes))).await?,
        };
        put.info.size = bytes.len() as u64;
        put.info.set_packed(packed);
        self.store(key, put, lock, bytes, self.memory.budget().nothing()).await
    }

    /// Keeps values in memory if there is room, and else stores their bytes.
    pub(super) async fn put_live(
        &self,
        key: Key<'_>,
        mut put: Put,
        lock: KeyGuard<'_>,
        live: Arc<dyn Live>,
    ) -> Result<PutResult> {
        if put.existing.is_none() && put.may_stay_in_memory() {
            (put.info.size, put.info.form) =
                (live.size(), Some(Arc::new(Form::Live(Arc::clone(&live), put.codec))));
            let mut room = self.memory.budget().nothing();
            if put.durability() > Durability::Disposable {
                self.ensure_ticket(&mut put).await?;
            }
            if self.room_for_block(&mut put, &mut room).await? {
                return self.store(key, put, lock, Bytes::new(), room).await;
            }
            put.ticket = None;
        }
        self.put_whole(key, put, lock, offload(move || live.serialize()).await?).await
    }

    /// Places bytes that are known not to conflict. `room` is what has been reserved for them so far.
    pub(super) async fn store(
        &self,
        key: Key<'_>,
        mut put: Put,
        lock: KeyGuard<'_>,
        bytes: Bytes,
        mut room: Reservation,
    ) -> Result<PutResult> {
        let (in_memory, moving) = loop {
            if put.durability() > Durability::Disposable {
                Box::pin(self.ensure_ticket(&mut put)).await?;
            }
            let in_memory =
                put.info.level.uses_memory() && self.room_for_block(&mut put, &mut room).await?;
            // A new name is in no tier, so nobody can be moving it.
            if put.existing.is_none() {
                break (in_memory, None);
            }
            // If the block is gone, the put's own level decides where it goes.
            if let Some(moving) = Box::pin(self.lock_existing(key, &mut put)).await? {
                break (in_memory, Some(moving));
            }
        };
        if in_memory {
            self.memory.pool.trim();
        }
        if !in_memory || !put.may_stay_in_memory() {
            // Otherwise `room` pays for a gathered payload until that has been written.
            let cache = if in_memory { Some(room) } else { None };
            let guards = [moving, Some(lock.into_owned())];
            return Box::pin(self.store_on_disk(key, put, guards, bytes, cache)).await;
        }
        let needs_digest = put.needs_digest();
        let Put { info, existing, ticket, evicted, .. } = put;
        let (size, level, existed) = (info.logical_size(), info.level, existing.is_some());
        let expiry = info.expiry;
        let block = MemoryBlock::new(info, bytes, room, ticket);
        if needs_digest {
            block.cache_digest()?;
        }
        self.memory.insert(key, block);
        self.expiries.note(expiry);
        self.unless_closed(
            key,
            PutResult { size, level, placement: Placement::Memory, copies: 1, existed, evicted },
        )
    }

    /// Gets the put a ticket for its present size, if it has none.
    pub(super) async fn ensure_ticket(&self, put: &mut Put) -> Result<Arc<Ticket>> {
        match &put.ticket {
            Some(ticket) => Ok(Arc::clone(ticket)),
            None => {
                let ticket = self.ticket(&put.info, put.is_gentle(), &mut put.evicted).await?;
                Ok(Arc::clone(put.ticket.insert(ticket)))
            }
        }
    }

    /// Makes room in memory for the block, and says whether it could. It fails if the block has
    /// nowhere else to go.
    pub(super) async fn room_for_block(
        &self,
        put: &mut Put,
        room: &mut Reservation,
    ) -> Result<bool> {
        let (purpose, only_cached) = (put.purpose(), !put.may_stay_in_memory());
        if only_cached && !self.worth_caching(put.info.size) {
            return Ok(false);
        }
        let only_copy = put.durability() == Durability::Disposable;
        let Put { info, evicted, .. } = put;
        match self.make_room(room, MemoryBlock::charge(info), &info.key, purpose, evicted).await {
            Ok(false) if only_copy => Err(self.memory.no_room(info)),
            // Its own write will tell whether the disk works.
            Err(_) if only_cached => Ok(false),
            made => made,
        }
    }

    async fn store_on_disk(
        &self,
        key: Key<'_>,
        mut put: Put,
        guards: NameGuards,
        bytes: Bytes,
        cache: Option<Reservation>,
    ) -> Result<PutResult> {
        let ticket = self.ensure_ticket(&mut put).await?;
        let info = put.info.clone();
        let written = bytes.clone();
        let write = move |disk: &Arc<Disk>| disk.write(&info, &written, &ticket);
        let pending = self.disk.schedule_record(put.info.size, guards, write).await?;
        self.commit(key, put, pending, cache.map(|room| (bytes, room))).await
    }

    /// Makes a written record visible, once it keeps its level's promise. If the put replaces a
    /// block, `pending` holds the guard of [`Node::lock_existing`] first.
    pub(super) async fn commit(
        &self,
        key: Key<'_>,
        put: Put,
        mut pending: Pending,
        cache: Option<(Bytes, Reservation)>,
    ) -> Result<PutResult> {
        let replaces_record = put.existing.as_ref().is_some_and(|existing| existing.is_on_disk());
        if put.durability() == Durability::Synced || replaces_record {
            pending = pending.sync().await?;
        }
        let Put { info, existing, evicted, .. } = put;
        let (size, level, existed) = (info.logical_size(), info.level, existing.is_some());
        let placement = if cache.is_some() { Placement::MemoryAndDisk } else { Placement::Disk };
        let moving = if existed { None } else { Some(self.moves.lock(key).await) };
        self.check_open()?;
        let (has_replaced, [moving_existing, _writing]) = pending.commit();
        let replaced = has_replaced.then(|| Selector::Block(info.key.clone()));
        let expiry = info.expiry;
        match cache {
            Some((bytes, room)) => {
                self.memory.insert(key, MemoryBlock::new(info, bytes, room, None))
            }
            None => drop(self.memory.take(key)),
        }
        drop((moving, moving_existing));
        self.expiries.note(expiry);
        // The block is stored either way, and its removal will not be reported before this is done.
        if let Some(replaced) = replaced
            && let Err(error) = self.disk.settle(&replaced).await
        {
            tracing::warn!("an older record could not be removed: {error}");
        }
        Ok(PutResult { size, level, placement, copies: 1, existed, evicted })
    }
}
