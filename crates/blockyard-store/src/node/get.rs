//! Getting blocks: whole, by range, or piece by piece.

use std::ops::Range;
use std::sync::Arc;

use blockyard_core::checksum::CHUNK_LEN;
use blockyard_core::{ByteRange, Codec, Error, Result, Source, TypeDescription, first_piece};
use bytes::Bytes;
use tokio::sync::OnceCell;

use super::Node;
use super::evict::Purpose;
use crate::block::BlockInfo;
use crate::disk::OpenRecord;
use crate::external::OpenObject;
use crate::memory::{MemoryBlock, Pool, Standing};
use crate::packing::Packed;
use crate::{Block, Key, offload};

/// An open block, or a range of one. Removing the block does not disturb it.
pub struct Reader {
    origin: Origin,
    remaining: Range<u64>,
    unpacking: Option<Box<Unpacking>>,
}

struct Unpacking {
    packed: Packed,
    pool: Arc<Pool>,
    /// Where each chunk ends in the stored form.
    ends: OnceCell<Bytes>,
}

enum Origin {
    Memory(Arc<MemoryBlock>, Source),
    Disk(OpenRecord),
    External(Box<OpenObject>, Arc<Pool>),
}

impl Node {
    /// The block, if its bytes are in memory as they were put. It counts the hit, and never waits.
    // A `Block` that is built and then moved stalls the processor for as long as the look-up takes.
    #[inline(always)]
    pub fn get_cached(&self, key: Key<'_>) -> Option<Block> {
        // Found first, so that the processor does it while the look-up waits for memory.
        let totals = self.activity.own_totals();
        let block = self.pin_bytes(key)?;
        totals.hit(Source::Memory, block.bytes.len() as u64);
        Some(Block::pinned(block, Source::Memory))
    }

    /// As [`Node::get_cached`], without counting.
    #[inline(always)]
    pub fn peek(&self, key: Key<'_>) -> Option<Block> {
        Some(Block::pinned(self.pin_bytes(key)?, Source::Memory))
    }

    #[inline(always)]
    fn pin_bytes(&self, key: Key<'_>) -> Option<Arc<MemoryBlock>> {
        self.memory
            .pin(key)
            .filter(|block| block.info.form.is_none() && !self.clock.has_passed(block.info.expiry))
    }

    /// The block, if it is in memory as values. It has no bytes, only [`Block::live`].
    pub fn get_live(&self, key: Key<'_>) -> Option<Block> {
        self.memory
            .pin(key)
            .filter(|block| {
                block.info.live().is_some() && !self.clock.has_passed(block.info.expiry)
            })
            .map(|block| Block::pinned(block, Source::Memory))
    }

    /// Opens a range of a block, and waits for the block if it is being written. Opening a whole
    /// block on disk brings it into memory, if its level allows.
    pub async fn reader(&self, key: Key<'_>, range: ByteRange) -> Result<Option<Reader>> {
        self.open_reader(key, range, true).await
    }

    /// As [`Node::reader`], but the block stays where it is unless `promote` is set.
    pub async fn open_reader(
        &self,
        key: Key<'_>,
        range: ByteRange,
        promote: bool,
    ) -> Result<Option<Reader>> {
        let origin = match self.find(key)? {
            Some(origin) => origin,
            None => match Box::pin(self.find_after_writes(key)).await? {
                Some(origin) => origin,
                None => return Ok(None),
            },
        };
        let (info, size) = (origin.info(), origin.info().logical_size());
        let remaining = range.within(size).map_err(|error| error.context(&info.key))?;
        let wanted_in_memory = promote
            && remaining == (0..size)
            && info.level.uses_memory()
            && self.worth_caching(info.size);
        let origin = match origin {
            Origin::Disk(record) if wanted_in_memory => Box::pin(self.promote(key, record)).await?,
            Origin::Memory(block, source) if block.info.live().is_some() => {
                Origin::Memory(Box::pin(self.serialize_if_live(block)).await?, source)
            }
            origin => origin,
        };
        Ok(Some(Reader::new(origin, remaining, &self.memory.pool)))
    }

    /// The block itself, or for live values a temporary block of their bytes.
    pub(super) async fn serialize_if_live(
        &self,
        block: Arc<MemoryBlock>,
    ) -> Result<Arc<MemoryBlock>> {
        if block.info.live().is_none() {
            return Ok(block);
        }
        let room = self.memory.budget().nothing();
        offload(move || {
            let bytes = block.info.serialize()?.unwrap_or_default();
            Ok(MemoryBlock::new(BlockInfo { form: None, ..block.info.clone() }, bytes, room, None))
        })
        .await
    }

    /// Opens a block where it is, without waiting for a write. Live values count as missing.
    pub fn open_stored(&self, key: Key<'_>) -> Result<Option<Reader>> {
        Ok(self.find(key)?.filter(|origin| origin.info().live().is_none()).map(|origin| {
            let all = 0..origin.info().logical_size();
            Reader::new(origin, all, &self.memory.pool)
        }))
    }

    fn find(&self, key: Key<'_>) -> Result<Option<Origin>> {
        let origin = match self.memory.pin(key) {
            Some(block) => Some(Origin::Memory(block, Source::Memory)),
            None => self.check_open().and_then(|()| self.disk.open_record(key))?.map(Origin::Disk),
        };
        Ok(origin.filter(|origin| !self.clock.has_passed(origin.info().expiry)))
    }

    async fn find_after_writes(&self, key: Key<'_>) -> Result<Option<Origin>> {
        key.to_block_key()?;
        // If a write fails, another that waited for it may take the name at once.
        let found = async {
            while let Some(released) = self.writes.released(key) {
                released.await;
                if let Some(origin) = self.find(key)? {
                    return Ok(Some(origin));
                }
            }
            self.find(key)
        };
        match self.writes.released(key) {
            Some(_) => self.wait_for_write(key, found).await?,
            None => self.find(key),
        }
    }

    /// Reads a block into memory if there is room. The copy on disk stays.
    async fn promote(&self, key: Key<'_>, open: OpenRecord) -> Result<Origin> {
        let (info, mut room) = (&open.record.info, self.memory.budget().nothing());
        let (charge, evicted) = (MemoryBlock::charge(info), &mut Vec::new());
        let made = self.make_room(&mut room, charge, &info.key, Purpose::Preference, evicted).await;
        if made != Ok(true) {
            return Ok(Origin::Disk(open));
        }
        let block = MemoryBlock::new(info.clone(), open.read(0..info.size).await?, room, None);
        let returns = self.memory.promotions.note(&open.record.last_promotion, charge);
        let standing =
            if returns || evicted.is_empty() { Standing::Newest } else { Standing::OnTrial };
        if let Some(_moving) = self.moves.try_lock(key)
            && self.disk.is_current(&open.record)
            && self.memory.blocks.get(key).is_none()
            && self.check_open().is_ok()
        {
            self.memory.insert_as(key, Arc::clone(&block), standing);
        }
        Ok(Origin::Memory(block, Source::Disk))
    }
}

impl Origin {
    fn info(&self) -> &BlockInfo {
        match self {
            Self::Memory(block, _) => &block.info,
            Self::Disk(open) => &open.record.info,
            Self::External(object, _) => &object.info,
        }
    }
}

impl Reader {
    fn new(origin: Origin, remaining: Range<u64>, pool: &Arc<Pool>) -> Self {
        let unpacking =
            |packed| Box::new(Unpacking { packed, pool: Arc::clone(pool), ends: OnceCell::new() });
        Self { unpacking: origin.info().packed().map(unpacking), origin, remaining }
    }

    pub(super) fn of_bytes(block: Arc<MemoryBlock>, pool: &Arc<Pool>) -> Self {
        let all = 0..block.info.logical_size();
        Self::new(Origin::Memory(block, Source::Memory), all, pool)
    }

    pub(crate) fn of_record(open: OpenRecord, pool: &Arc<Pool>) -> Self {
        let all = 0..open.record.info.logical_size();
        Self::new(Origin::Disk(open), all, pool)
    }

    pub(crate) fn of_object(
        mut object: OpenObject,
        range: ByteRange,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let size = object.info.logical_size();
        let range = range.within(size).map_err(|error| error.context(&object.info.key))?;
        object.stream = match object.info.packed() {
            None => range.clone(),
            // Where a part of it is stored is not known yet.
            Some(_) if range.end - range.start < size / 2 => 0..0,
            Some(packed) => {
                0..packed.ends_at(object.info.size)?.start / CHUNK_LEN as u64 * CHUNK_LEN as u64
            }
        };
        Ok(Self::new(Origin::External(Box::new(object), Arc::clone(pool)), range, pool))
    }

    /// The block's stored form, if that is in memory. It does not pin the block.
    pub(super) fn get_stored_in_memory(&self) -> Option<(Bytes, Option<Packed>)> {
        let Origin::Memory(block, _) = &self.origin else { return None };
        Some((block.bytes.clone(), block.info.packed()))
    }

    /// What the block is compressed with here.
    pub fn codec(&self) -> Codec {
        self.unpacking.as_ref().map_or(Codec::None, |it| it.packed.codec)
    }

    /// How many bytes are still to come.
    pub fn remaining(&self) -> u64 {
        self.remaining.end - self.remaining.start
    }

    /// Where the bytes come from.
    pub fn source(&self) -> Source {
        match self.origin {
            Origin::Memory(_, source) => source,
            Origin::Disk(_) => Source::Disk,
            Origin::External(..) => Source::External,
        }
    }

    /// The offsets of the bytes that are still to come.
    pub fn range(&self) -> Range<u64> {
        self.remaining.clone()
    }

    /// The block's generation.
    pub fn generation(&self) -> u64 {
        self.origin.info().generation
    }

    /// Whether pieces are views of the block in memory, and take no memory of their own.
    pub fn is_pinned(&self) -> bool {
        matches!(self.origin, Origin::Memory(..)) && self.unpacking.is_none()
    }

    /// What the put said the bytes are.
    pub fn type_description(&self) -> &TypeDescription {
        &self.origin.info().type_description
    }

    /// The next piece, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(range) = first_piece(self.remaining.clone()) else { return Ok(None) };
        let piece = self.read(range.clone()).await?;
        self.remaining.start = range.end;
        Ok(Some(piece))
    }

    /// Any range of the block, whatever has been read so far.
    pub async fn read_at(&self, range: ByteRange) -> Result<Bytes> {
        self.read(range.within(self.origin.info().logical_size())?).await
    }

    /// All the bytes that are still to come.
    pub async fn rest(&self) -> Result<Block> {
        match &self.origin {
            Origin::Memory(block, source)
                if self.is_pinned() && self.remaining == (0..block.info.size) =>
            {
                Ok(Block::pinned(Arc::clone(block), *source))
            }
            _ => {
                let bytes = self.read(self.remaining.clone()).await?;
                Ok(Block::new(bytes, self.type_description().clone(), self.source()))
            }
        }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        match &self.unpacking {
            None => self.read_stored(range).await,
            Some(unpacking) => Box::pin(self.unpack(unpacking, range)).await,
        }
    }

    async fn unpack(
        &self,
        Unpacking { packed, pool, ends }: &Unpacking,
        mut range: Range<u64>,
    ) -> Result<Bytes> {
        let (info, mut filled) = (self.origin.info(), 0);
        let named = |error: Error| error.context(&info.key);
        let ends_at = packed.ends_at(info.size).map_err(named)?;
        let ends = ends.get_or_try_init(|| self.read_stored(ends_at.clone())).await?;
        let mut buffer = pool.buffer(range.end - range.start)?;
        while let Some(piece) = first_piece(range.clone()) {
            let at = packed.locate(ends, &piece).map_err(named)?;
            let stored =
                self.read_stored(at.start.min(ends_at.start)..at.end.min(ends_at.start)).await?;
            let into = &mut buffer[filled..][..(piece.end - piece.start) as usize];
            packed.unpack(ends, &piece, &stored, into).map_err(named)?;
            (range.start, filled) = (piece.end, filled + into.len());
        }
        Ok(Bytes::from_owner(buffer))
    }

    async fn read_stored(&self, range: Range<u64>) -> Result<Bytes> {
        match &self.origin {
            Origin::Memory(block, source) => {
                let mut bytes = Block::pinned(Arc::clone(block), *source).into_bytes();
                bytes.truncate(range.end as usize);
                Ok(bytes.split_off(range.start as usize))
            }
            Origin::Disk(open) => open.read(range).await,
            Origin::External(object, pool) => {
                let mut buffer = pool.buffer(range.end - range.start)?;
                Box::pin(object.read(range.start, &mut buffer)).await?;
                Ok(Bytes::from_owner(buffer))
            }
        }
    }
}
