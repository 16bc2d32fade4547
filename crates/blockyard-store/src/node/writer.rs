//! Putting a block piece by piece.
//!
//! Pieces gather in memory for as long as the level and the budget allow, and then go to a file.

use std::sync::Arc;

use blockyard_core::checksum::{CHUNK_LEN, Digest};
use blockyard_core::{
    ByteRange, Codec, Durability, Error, Lifetime, PIECE_LEN, PutOptions, PutResult, Result,
    first_piece,
};
use blockyard_sys::Extent;
use bytes::Bytes;
use tokio::task::yield_now;

use super::put::Put;
use super::{Node, Reader, Terms};
use crate::blocking::may_block;
use crate::budget::Reservation;
use crate::disk::{Disk, OwnFile};
use crate::key_locks::KeyGuard;
use crate::memory::{MemoryBlock, Pool};
use crate::packing::Packer;
use crate::{Key, Live};

/// A put in progress. It holds the block's name, so readers and other writers wait for it. Dropping
/// it before [`Writer::finish`] leaves nothing.
pub struct Writer {
    node: Arc<Node>,
    /// `None` after a write has failed or was cancelled, when part of a piece may be missing.
    progress: Option<Progress>,
    len: Option<u64>,
    lifetime: Lifetime,
    received: u64,
}

struct Progress {
    put: Put,
    /// That of the bytes so far, if they replace a block whose bytes cannot be compared.
    digest: Digest,
    packer: Option<Box<Packer>>,
    sink: Sink,
    /// How many bytes the sink has taken.
    stored: u64,
    /// Last, so that the name is free only when the rest has been cleared away.
    lock: KeyGuard<'static>,
}

enum Sink {
    Memory(Gathered),
    File(Box<OwnFile>),
}

/// Bytes in memory: one buffer if the length is known, and otherwise one for each chunk.
struct Gathered {
    buffers: Vec<Extent>,
    /// How much of the last buffer is not filled yet.
    unfilled: usize,
    room: Reservation,
    /// Whether the bytes are to go to a file, however few they are.
    bypassed: bool,
}

impl Node {
    /// Starts a put. It waits for any other write of the name.
    pub async fn writer(
        self: &Arc<Self>,
        key: Key<'_>,
        options: &PutOptions,
        terms: Option<Terms>,
    ) -> Result<Writer> {
        let (put, lock) = self.begin(key, options, terms).await?;
        let progress = Some(Progress::new(self, put, lock.into_owned()));
        let PutOptions { len, lifetime, .. } = *options;
        Ok(Writer { node: Arc::clone(self), progress, len, lifetime, received: 0 })
    }
}

impl Writer {
    /// Whether the name held a block when this writer got it.
    pub fn exists(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.put.existing.is_some())
    }

    /// How many bytes it has taken.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How many bytes it holds in memory that may have no room on disk yet.
    pub fn gathered(&self) -> u64 {
        let in_memory = self
            .progress
            .as_ref()
            .filter(|it| matches!(it.sink, Sink::Memory(_)) && it.put.ticket.is_none());
        in_memory.map_or(0, |progress| progress.stored)
    }

    /// Announces the block's length. It counts only before the first byte.
    pub fn expect(&mut self, len: u64) {
        if self.received == 0 {
            self.len = self.len.or(Some(len));
        }
    }

    /// Keeps the bytes out of memory. Scratch space could not be evicted there.
    pub fn bypass_memory(&mut self) {
        if let Some(Progress { sink: Sink::Memory(gathered), .. }) = &mut self.progress {
            gathered.bypassed = true;
        }
    }

    /// A time to live starts with the first byte, which may have taken long to compute.
    fn start_lifetime(&mut self) {
        if let Some(Progress { put, .. }) = &mut self.progress
            && self.received == 0
        {
            put.raise_expiry(self.node.clock.compute_expiry(self.lifetime));
        }
    }

    /// Takes the next piece. It waits if the disk is behind.
    pub async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.start_lifetime();
        let mut progress = self.progress.take().ok_or_else(Error::broken_writer)?;
        let offset = self.received;
        self.received += piece.len() as u64;
        if let Some(len) = self.len.filter(|&len| self.received > len) {
            return Err(Error::wrong_length(len, self.received));
        }
        if let Some(existing) = &mut progress.put.existing {
            let comparison = &mut existing.comparison;
            let size = comparison.get_size();
            if self.received > size || self.len.is_some_and(|len| len != size) {
                return Err(progress.put.info.conflict());
            }
            // Equal bytes are not kept: the block has them, should they be needed.
            if let Some(reader) = Box::pin(comparison.compare_piece(&piece)).await? {
                progress.put.replace_uncompared();
                progress =
                    Box::pin(progress.copy_from(&self.node, &reader, offset, self.len)).await?;
            } else if comparison.is_exact() {
                self.progress = Some(progress);
                return Ok(());
            }
        }
        self.progress = Some(progress.push(&self.node, piece, self.len).await?);
        Ok(())
    }

    /// Stores values in the place of bytes, if the level allows. No byte may have been written.
    pub async fn finish_live(mut self, live: Arc<dyn Live>) -> Result<PutResult> {
        self.start_lifetime();
        let Progress { put, lock, .. } =
            self.progress.filter(|_| self.received == 0).ok_or_else(Error::broken_writer)?;
        let key = put.info.key.clone();
        self.node.put_live((&key).into(), put, lock, live).await
    }

    /// Opens what has been written, and stores no block. That makes a writer scratch space, which counts
    /// against the budgets and outlives neither its reader nor the process.
    pub async fn read_back(self) -> Result<Reader> {
        let plain = |it: &Progress| it.packer.is_none() && it.put.existing.is_none();
        let Progress { mut put, sink, stored, .. } =
            self.progress.filter(plain).ok_or_else(Error::broken_writer)?;
        let pool = &self.node.memory.pool;
        Ok(match sink {
            Sink::Memory(gathered) => {
                let (bytes, room) = gathered.join(pool, stored)?;
                put.info.size = stored;
                Reader::of_bytes(MemoryBlock::new(put.info, bytes, room, None), pool)
            }
            Sink::File(file) => {
                Reader::of_record(self.node.disk.schedule(0, |_| file.read_back(None)).await?, pool)
            }
        })
    }

    /// Takes the last piece, which may be empty, and stores the block.
    pub async fn finish(mut self, last: Bytes) -> Result<PutResult> {
        self.start_lifetime();
        let total = self.received + last.len() as u64;
        if let Some(len) = self.len.filter(|&len| len != total) {
            return Err(Error::wrong_length(len, total));
        }
        if self.received > 0 {
            self.write(last.clone()).await?;
        }
        let mut progress = self.progress.ok_or_else(Error::broken_writer)?;
        let (node, owned_key) = (&self.node, progress.put.info.key.clone());
        let key = Key::from(&owned_key);
        if self.received == 0 {
            return node.put_whole(key, progress.put, progress.lock, last).await;
        }
        if let Some(existing) = &mut progress.put.existing
            && let Some(reader) = existing.comparison.finish(total, || progress.digest.value())?
        {
            return Box::pin(progress.finish_equal(node, key, reader, total)).await;
        }
        progress.finish(node, key, total).await
    }
}

impl Progress {
    fn new(node: &Node, put: Put, lock: KeyGuard<'static>) -> Self {
        let sink = Sink::Memory(Gathered::new(node));
        Self { put, digest: Digest::default(), packer: None, sink, stored: 0, lock }
    }

    /// Ends a put whose `size` bytes were all equal to those of `reader`, and so were not kept.
    async fn finish_equal(
        mut self,
        node: &Node,
        key: Key<'_>,
        reader: Reader,
        size: u64,
    ) -> Result<PutResult> {
        if let Some(result) = node.conclude_equal_put(key, &mut self.put).await? {
            return Ok(result);
        }
        let Some((bytes, packed)) = reader.get_stored_in_memory() else {
            let progress = self.copy_from(node, &reader, size, Some(size)).await?;
            drop(reader);
            return progress.finish(node, key, size).await;
        };
        // The old block can now be evicted for the new one, which shares its bytes.
        drop(reader);
        let Self { mut put, lock, .. } = self;
        if packed.is_none() {
            return node.compress_and_store(key, put, lock, bytes).await;
        }
        put.info.set_packed(packed);
        put.info.size = bytes.len() as u64;
        node.store(key, put, lock, bytes, node.memory.budget().nothing()).await
    }

    /// Stores the `size` bytes that have been pushed.
    async fn finish(mut self, node: &Node, key: Key<'_>, size: u64) -> Result<PutResult> {
        loop {
            let (tail, packed) = self.packer.take().map_or_default(|packer| packer.finish(&[]));
            // The name is declared first, so that it is released last.
            let Self { lock, mut put, sink, stored, .. } =
                self.write(node, tail.into(), None).await?;
            put.info.set_packed(packed);
            put.info.size = stored;
            let file = match sink {
                Sink::Memory(gathered) => {
                    let (bytes, room) = gathered.join(&node.memory.pool, stored)?;
                    return node.store(key, put, lock, bytes, room).await;
                }
                Sink::File(file) => file,
            };
            let written_info = put.info.clone();
            let moving = node.lock_existing(key, &mut put).await?;
            if put.info.has_same_terms(&written_info) {
                let guards = [moving, Some(lock)];
                let pending =
                    node.disk.schedule_record(0, guards, move |_| file.finish(packed)).await?;
                return node.commit(key, put, pending, None).await;
            }
            // The file has the terms of a block that has been removed since.
            let open = node.disk.schedule(0, move |_| file.read_back(packed)).await?;
            let reader = Reader::of_record(open, &node.memory.pool);
            put.info.set_packed(None);
            self = Box::pin(Self::new(node, put, lock).copy_from(node, &reader, size, Some(size)))
                .await?;
        }
    }

    /// Pushes the first `count` bytes of `reader`'s block.
    async fn copy_from(
        mut self,
        node: &Node,
        reader: &Reader,
        count: u64,
        len: Option<u64>,
    ) -> Result<Self> {
        let mut rest = 0..count;
        while let Some(range) = first_piece(rest.clone()) {
            rest.start = range.end;
            self = self.push(node, reader.read_at(ByteRange::new(range)).await?, len).await?;
        }
        Ok(self)
    }

    /// Takes a piece of the block, whose whole length is `len` if that is known.
    async fn push(mut self, node: &Node, mut piece: Bytes, len: Option<u64>) -> Result<Self> {
        if self.put.existing.is_some() {
            self.digest.update(&piece);
        }
        while !piece.is_empty() {
            self = if self.put.codec == Codec::None {
                self.write(node, std::mem::take(&mut piece), len).await?
            } else {
                let packed = self.packer()?.push(&piece.split_to(piece.len().min(PIECE_LEN)));
                // Compressing is slow enough to hold up other tasks.
                if !may_block() {
                    yield_now().await;
                }
                self.write(node, packed.into(), None).await?
            };
        }
        Ok(self)
    }

    fn packer(&mut self) -> Result<&mut Packer> {
        let packer =
            self.packer.take().map_or_else(|| Packer::new(self.put.codec).map(Box::new), Ok)?;
        Ok(self.packer.insert(packer))
    }

    /// Takes a piece of the stored form, whose whole length is `len` if that is known.
    async fn write(mut self, node: &Node, piece: Bytes, len: Option<u64>) -> Result<Self> {
        if piece.is_empty() {
            return Ok(self);
        }
        self.stored += piece.len() as u64;
        let (size, announced) = (len.unwrap_or(self.stored), len.is_some());
        self.put.info.size = size;
        let Self { lock, mut put, digest, packer, sink, stored } = self;
        // A write that outlives this future keeps the name until its file has been deleted.
        let (file, lock) = match sink {
            Sink::Memory(mut gathered) => {
                if gathered.make_room(node, &mut put, announced).await? {
                    gathered.extend(&node.memory.pool, &piece, announced.then_some(size))?;
                    return Ok(Self {
                        put,
                        digest,
                        packer,
                        sink: Sink::Memory(gathered),
                        stored,
                        lock,
                    });
                }
                let ticket = node.ensure_ticket(&mut put).await?;
                let info = put.info.clone();
                let len = gathered.room.amount() + piece.len() as u64;
                let start = move |disk: &Arc<Disk>| {
                    let mut file = Box::new(disk.start(&info, &ticket)?);
                    gathered.write_to(&mut file)?;
                    file.write(&piece).map(|()| file)
                };
                node.disk.schedule(len, move |disk| (start(disk), lock)).await
            }
            Sink::File(mut file) => {
                let len = piece.len() as u64;
                let write = move || file.write(&piece).map(|()| file);
                node.disk.schedule(len, move |_| (write(), lock)).await
            }
        };
        Ok(Self { put, digest, packer, sink: Sink::File(file?), stored, lock })
    }
}

impl Gathered {
    fn new(node: &Node) -> Self {
        Self {
            buffers: Vec::new(),
            unfilled: 0,
            room: node.memory.budget().nothing(),
            bypassed: false,
        }
    }

    /// Makes room for the put's present size, and says whether it should stay in memory.
    async fn make_room(&mut self, node: &Node, put: &mut Put, announced: bool) -> Result<bool> {
        let size = put.info.size;
        if self.bypassed || announced && !self.buffers.is_empty() {
            return Ok(!self.bypassed);
        }
        if announced && put.durability() > Durability::Disposable {
            node.ensure_ticket(put).await?;
        }
        // A stream of unknown length may turn out too large, after it has pushed everything out.
        let may_evict = announced || put.may_stay_in_memory() && node.worth_caching(size);
        let uses_memory = put.info.level.uses_memory();
        if uses_memory && may_evict && node.room_for_block(put, &mut self.room).await? {
            return Ok(true);
        }
        // Small blocks are worth gathering at any level, because they can then share a segment.
        let wanted = put.may_stay_in_memory()
            || size <= node.disk.max_shared_len()
            || uses_memory && node.worth_caching(size);
        let charge = MemoryBlock::charge(&put.info);
        if wanted && self.room.grow_to(charge, node.spare_memory()).is_ok() {
            Ok(true)
        } else if put.durability() == Durability::Disposable {
            let why = "a stream of unknown length evicts only for half of the memory budget";
            Err(node.memory.no_room(&put.info).context(why))
        } else {
            // A file needs a buffer of this size as well.
            Ok(size <= CHUNK_LEN as u64)
        }
    }

    fn extend(&mut self, pool: &Pool, mut piece: &[u8], len: Option<u64>) -> Result<()> {
        while !piece.is_empty() {
            if self.unfilled == 0 {
                let buffer = pool.buffer(len.unwrap_or(CHUNK_LEN as u64))?;
                self.unfilled = buffer.len();
                self.buffers.push(buffer);
            }
            let buffer = self.buffers.last_mut().expect("there is a buffer with unfilled bytes");
            let (start, len) = (buffer.len() - self.unfilled, self.unfilled.min(piece.len()));
            buffer[start..][..len].copy_from_slice(&piece[..len]);
            piece = &piece[len..];
            self.unfilled -= len;
        }
        Ok(())
    }

    fn write_to(self, file: &mut OwnFile) -> Result<()> {
        let Some((last, full)) = self.buffers.split_last() else { return Ok(()) };
        full.iter().try_for_each(|buffer| file.write(buffer))?;
        file.write(&last[..last.len() - self.unfilled])
    }

    /// All `len` bytes in one buffer.
    fn join(mut self, pool: &Pool, len: u64) -> Result<(Bytes, Reservation)> {
        if let Some(only) = self.buffers.pop_if(|buffer| buffer.len() as u64 == len) {
            return Ok((Bytes::from_owner(only), self.room));
        }
        let mut whole = pool.buffer(len)?;
        let mut unfilled = &mut whole[..];
        for buffer in self.buffers {
            // A buffer for an announced length can be longer than what was written.
            let into =
                unfilled.split_off_mut(..buffer.len().min(unfilled.len())).unwrap_or_default();
            into.copy_from_slice(&buffer[..into.len()]);
            // Fresh pages take memory only once written, so the bytes are never there twice.
            drop(buffer);
            pool.trim();
        }
        Ok((Bytes::from_owner(whole), self.room))
    }
}
