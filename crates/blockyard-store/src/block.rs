//! What the tiers know about a block, and the handle that a get returns.

use std::{any::Any, fmt, ops::Deref, sync::Arc};

use blockyard_core::checksum::compute_content_digest;
use blockyard_core::{
    BlockKey, Codec, CopyStatus, Durability, Error, Fate, Placement, Result, Source, StorageLevel,
    Timestamp, TypeDescription,
};
use bytes::Bytes;

use crate::disk::format::Chunking;
use crate::memory::MemoryBlock;
use crate::packing::Packed;

/// Everything about a stored block but its bytes and their place.
#[derive(Clone)]
#[repr(C)] // What a hit needs comes first, so that it touches few cache lines.
pub(crate) struct BlockInfo {
    pub(crate) key: BlockKey,
    /// `None` if the tiers hold the block's own bytes.
    pub(crate) form: Option<Arc<Form>>,
    pub(crate) expiry: Timestamp,
    pub(crate) type_description: TypeDescription,
    /// The length of the bytes that the tiers hold, or would hold of live values.
    pub(crate) size: u64,
    pub(crate) generation: u64,
    pub(crate) level: StorageLevel,
    pub(crate) private: bool,
    pub(crate) chunking: Chunking,
}

pub(crate) enum Form {
    Packed(Packed),
    /// Only in memory. The codec is for when they move to disk.
    Live(Arc<dyn Live>, Codec),
}

/// Values that stand for a block's bytes, and are serialized only when those are needed.
pub trait Live: Any + Send + Sync {
    /// The memory that they take.
    fn weight(&self) -> u64;
    /// The length of their bytes.
    fn size(&self) -> u64;
    /// Their bytes, which must be the same each time.
    fn serialize(&self) -> Result<Bytes>;
}

impl BlockInfo {
    /// A shared block of plain bytes, with no description and no expiry.
    pub(crate) fn plain(key: BlockKey, size: u64, level: StorageLevel, generation: u64) -> Self {
        let (expiry, (chunking, type_description, form)) = (Timestamp::NEVER, Default::default());
        Self {
            key,
            size,
            level,
            generation,
            expiry,
            private: false,
            chunking,
            type_description,
            form,
        }
    }

    #[inline]
    pub(crate) fn packed(&self) -> Option<Packed> {
        if let Form::Packed(packed) = self.form.as_deref()? { Some(*packed) } else { None }
    }

    pub(crate) fn live(&self) -> Option<(&Arc<dyn Live>, Codec)> {
        if let Form::Live(live, codec) = self.form.as_deref()? {
            Some((live, *codec))
        } else {
            None
        }
    }

    pub(crate) fn set_packed(&mut self, packed: Option<Packed>) {
        self.form = packed.map(|packed| Arc::new(Form::Packed(packed)));
    }

    /// The length of the block as it was put.
    #[inline]
    pub(crate) fn logical_size(&self) -> u64 {
        self.packed().map_or(self.size, |packed| packed.size)
    }

    /// The bytes of live values, if the block consists of those.
    pub(crate) fn serialize(&self) -> Result<Option<Bytes>> {
        let bytes = self.live().map(|(live, _)| live.serialize()).transpose()?;
        match bytes.as_ref().filter(|bytes| bytes.len() as u64 != self.size) {
            Some(bytes) => {
                Err(Error::wrong_length(self.size, bytes.len() as u64).context(&self.key))
            }
            None => Ok(bytes),
        }
    }

    /// The length of the app, the name and the type description together.
    pub(crate) fn text_len(&self) -> usize {
        let BlockKey { app, id } = &self.key;
        app.as_str().len() + id.as_str().len() + self.type_description.as_bytes().len()
    }

    /// The status of a copy that is not known to be damaged. `digest` is that of its bytes.
    pub(crate) fn status(&self, placement: Placement, digest: Option<u64>) -> CopyStatus {
        let Self { level, generation, expiry, private, .. } = *self;
        let live = self.live().filter(|_| placement == Placement::Memory);
        let (size, stored_size) =
            (self.logical_size(), live.map_or(self.size, |(it, _)| it.weight()));
        let id = self.key.id.clone();
        CopyStatus {
            id,
            size,
            stored_size,
            level,
            generation,
            expiry,
            placement,
            private,
            damaged: false,
            digest: digest
                .map(|digest| compute_content_digest(digest, self.type_description.as_bytes())),
        }
    }

    pub(crate) fn has_same_terms(&self, other: &Self) -> bool {
        let get_terms = |info: &Self| (info.level, info.generation, info.expiry, info.private);
        get_terms(self) == get_terms(other)
    }

    /// Returns whether the block is private and not temporary. A temporary one is stored with expiry 1.
    #[inline]
    pub(crate) fn is_private_and_persistent(&self) -> bool {
        self.private && ![Timestamp::AT_STOP, Timestamp(1)].contains(&self.expiry)
    }

    /// What becomes of the block when it leaves memory.
    pub(crate) fn fate(&self) -> Fate {
        if self.level.durability() == Durability::Disposable { Fate::Dropped } else { Fate::OnDisk }
    }

    pub(crate) fn conflict(&self) -> Error {
        Error::conflict(&self.key)
    }
}

/// The bytes of a block, or of a range of it. It dereferences to `[u8]`.
///
/// A block that came from a store's memory is pinned there: it is not evicted while this handle, a
/// clone of it or its [`Bytes`] are alive, and it stays valid if the block is removed.
#[derive(Clone)]
pub struct Block {
    held: Held,
    source: Source,
}

#[derive(Clone)]
enum Held {
    Pinned(Arc<MemoryBlock>),
    Loose(Bytes, TypeDescription),
}

impl Block {
    /// A handle on bytes that came from elsewhere.
    pub fn new(bytes: Bytes, type_description: TypeDescription, source: Source) -> Self {
        Self { held: Held::Loose(bytes, type_description), source }
    }

    #[inline]
    pub(crate) fn pinned(block: Arc<MemoryBlock>, source: Source) -> Self {
        Self { held: Held::Pinned(block), source }
    }

    /// Where the bytes came from.
    pub fn source(&self) -> Source {
        self.source
    }

    /// What the put said the bytes are.
    pub fn type_description(&self) -> &TypeDescription {
        match &self.held {
            Held::Pinned(block) => &block.info.type_description,
            Held::Loose(_, type_description) => type_description,
        }
    }

    /// The values of a block that [`Node::get_live`](crate::Node::get_live) gave.
    pub fn live(&self) -> Option<&dyn Any> {
        let Held::Pinned(block) = &self.held else { return None };
        Some(&**block.info.live()?.0)
    }

    /// The same bytes and the same pin, without a copy.
    pub fn into_bytes(self) -> Bytes {
        match self.held {
            Held::Pinned(_) => Bytes::from_owner(self),
            Held::Loose(bytes, _) => bytes,
        }
    }
}

impl From<Block> for Bytes {
    fn from(block: Block) -> Self {
        block.into_bytes()
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.held {
            Held::Pinned(block) => &block.bytes,
            Held::Loose(bytes, _) => bytes,
        }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("len", &self.len()).field("source", &self.source).finish()
    }
}
