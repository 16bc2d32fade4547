//! Making room in memory. Victims are chosen under the clock's lock, and moved outside it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use blockyard_core::{
    BlockKey, Counter, ErrorKind, Evicted, Fate, Result, Selector, Timestamp, display_size,
};

use super::Node;
use crate::Key;
use crate::activity::Cause;
use crate::block::BlockInfo;
use crate::block_map::{Entry, Totals};
use crate::budget::Reservation;
use crate::disk::{Disk, Ticket};
use crate::key_locks::KeyGuard;
use crate::memory::{MemoryBlock, Rdd};
use crate::packing::Packer;
use crate::sync::sleep;

/// How often, and for how long, a put looks again for room that other calls are working with.
const RETRY_AFTER: Duration = Duration::from_millis(1);
const MAX_RETRIES: u32 = 1000;

/// What room in memory is wanted for, which decides how hard it is sought.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A block that has nowhere else to go. It waits for others' evictions and writes to end.
    OnlyCopy,
    /// A block that can do without.
    Preference,
    /// Working memory, which can too.
    Working,
    /// Freed heap that cannot be returned to the system. It does not wait either.
    Fragments,
    /// The entry of a block on disk. It may use the part of the budget that blocks' bytes may not,
    /// so that memory full of pinned blocks does not stop puts to disk.
    /// A gentle one drops no block for it.
    Bookkeeping { gentle: bool },
    /// A block that takes only memory that is free.
    Leftover,
}

impl Node {
    /// The part of the memory budget that is kept for bookkeeping.
    pub(super) fn spare_memory(&self) -> u64 {
        self.memory.budget().limit() / 64
    }

    /// Whether a block is small enough to push others out when it does not have to be in memory.
    pub(super) fn worth_caching(&self, size: u64) -> bool {
        size <= self.memory.budget().limit() / 2
    }

    /// Makes `room` exactly `amount`, for the block `key`, and says whether it could.
    pub(super) async fn make_room(
        &self,
        room: &mut Reservation,
        amount: u64,
        key: &BlockKey,
        purpose: Purpose,
        evicted: &mut Vec<Evicted>,
    ) -> Result<bool> {
        let bookkeeping = matches!(purpose, Purpose::Bookkeeping { .. });
        let gentle = purpose == Purpose::Bookkeeping { gentle: true };
        let spare = if bookkeeping { 0 } else { self.spare_memory() };
        let patient =
            !matches!(purpose, Purpose::Preference | Purpose::Working | Purpose::Fragments);
        let (before, debt, mut retries) = (room.amount(), self.memory.pool.debt(), 0);
        while let Err(missing) = room.grow_to(amount, spare) {
            if purpose == Purpose::Leftover || amount > self.memory.budget().limit() - spare {
                return Ok(false);
            }
            let spared = Rdd::of(key).filter(|_| !bookkeeping);
            let claim = |block: &MemoryBlock| self.moves.try_lock(block.key().into());
            let chosen = self.memory.choose_victims(missing + debt, spared.as_ref(), gentle, claim);
            match chosen.or_else(|shortage| match debt {
                0 => Err(shortage),
                _ => self.memory.choose_victims(missing, spared.as_ref(), gentle, claim),
            }) {
                Ok(victims) => {
                    for (victim, mut claim) in victims {
                        if victim.must_spill() {
                            claim = Box::pin(self.spill(&victim, claim)).await?;
                        }
                        let (fate, hash) = (victim.info.fate(), Key::from(victim.key()).hash);
                        let gone = self.memory.evict(victim, room).map(|key| Evicted { key, fate });
                        let cause = || match purpose {
                            Purpose::Working => Cause::WorkingMemory,
                            Purpose::Fragments => Cause::Fragments,
                            _ => Cause::Block(key.clone()),
                        };
                        evicted.extend(gone.inspect(|it| self.activity.evict(hash, it, cause())));
                        drop(claim);
                    }
                }
                Err(shortage) => {
                    room.shrink_to(before);
                    let may_come_free = shortage.missing <= self.in_flight().saturating_sub(before);
                    if !patient || !may_come_free || retries == MAX_RETRIES {
                        return Ok(false);
                    }
                    retries += 1;
                    Box::pin(sleep(RETRY_AFTER)).await;
                }
            }
        }
        if debt > 0 {
            self.memory.pool.repay(room, room.amount() - amount);
        }
        room.shrink_to(amount);
        Ok(true)
    }

    /// The memory that belongs to no stored block: mostly that of writes in progress.
    fn in_flight(&self) -> u64 {
        let stored = self.memory.blocks.totals().weight + self.disk.records.totals().weight;
        self.memory
            .used()
            .saturating_sub(stored + self.memory.pool.stranded() + self.working.load(Relaxed))
    }

    /// Promises a block its room on disk, and the memory to keep track of it there.
    pub(super) async fn ticket(
        &self,
        info: &BlockInfo,
        gentle: bool,
        evicted: &mut Vec<Evicted>,
    ) -> Result<Arc<Ticket>> {
        let (room, mut entry) = (self.disk.reserve(info)?, self.memory.budget().nothing());
        let charge = Ticket::charge(info);
        if self
            .make_room(&mut entry, charge, &info.key, Purpose::Bookkeeping { gentle }, evicted)
            .await?
        {
            return Ok(Disk::ticket(room, entry));
        }
        Err(ErrorKind::NoSpace.because(format!(
            "cannot keep track of {}: the memory budget of {} is taken by the entries of {} blocks \
             on disk and by pinned blocks; remove blocks or raise it",
            info.key,
            display_size(self.memory.budget().limit()),
            self.disk.records.totals().blocks,
        )))
    }

    /// Copies a block to disk. The move keeps its lock to the end even if this future is dropped.
    async fn spill<'a>(&self, block: &MemoryBlock, lock: KeyGuard<'a>) -> Result<KeyGuard<'a>> {
        let (write, lock) = (self.spill_job(block), lock.into_owned());
        // Serializing takes the time of a much longer write.
        let len = block.info.size.saturating_mul(if block.info.live().is_some() { 16 } else { 1 });
        self.disk.schedule(len, move |disk| write(disk).map(|()| lock)).await
    }

    fn spill_job(&self, block: &MemoryBlock) -> impl FnOnce(&Arc<Disk>) -> Result<()> + use<> {
        let (mut info, mut bytes, ticket) =
            (block.info.clone(), block.bytes.clone(), block.ticket.clone());
        let (spilled, totals) = (Arc::clone(&self.memory.spilled), Totals::of(block));
        move |disk| {
            let ticket = ticket.expect("only blocks with tickets spill");
            if let Some(((_, codec), serialized)) = info.live().zip(info.serialize()?) {
                let packed;
                (bytes, packed) = Packer::whole(codec, serialized)?;
                info.set_packed(packed);
                info.size = bytes.len() as u64;
            }
            let written = disk.write(&info, &bytes, &ticket);
            let pending =
                written.map_err(|error| error.context(format_args!("cannot move {}", info.key)))?;
            drop(pending.commit());
            ticket.redeemed.store(true, Relaxed);
            spilled.lock().add(totals);
            disk.activity.add(Counter::Spilled, 1);
            Ok(())
        }
    }

    /// Copies to disk every block that should outlive the process. One failure does not stop the others.
    pub(super) fn spill_all(&self) -> Result<()> {
        let mut result = Ok(());
        for key in self.memory.blocks.keys(&Selector::Everything) {
            let _lock = loop {
                match self.moves.try_lock((&key).into()) {
                    Some(lock) => break lock,
                    None => std::thread::sleep(RETRY_AFTER),
                }
            };
            if let Some(block) = self.memory.blocks.get((&key).into())
                && block.must_spill()
                && block.info.expiry != Timestamp::AT_STOP
            {
                result = result.and(self.spill_job(&block)(&self.disk));
            }
        }
        result
    }

    /// Takes a block out of memory as an eviction would, even a pinned one, whose memory then comes
    /// back with its last pin. `None` if it was not in memory.
    pub async fn drop_from_memory(&self, key: Key<'_>) -> Result<Option<Fate>> {
        self.check_open()?;
        let owned_key = key.to_block_key()?;
        let mut lock = self.moves.lock(key).await;
        let Some(block) = self.memory.blocks.get(key) else { return Ok(None) };
        if block.must_spill() {
            lock = self.spill(&block, lock).await?;
        }
        self.memory.take(key);
        drop(lock);
        let evicted = Evicted { key: owned_key, fate: block.info.fate() };
        self.activity.evict(key.hash, &evicted, Cause::Request);
        Ok(Some(evicted.fate))
    }
}
