//! What a node reports about its blocks and about itself.

use crate::{BlockId, BlockKey, Counters, StorageLevel, Timestamp};

/// The tiers of one node that hold a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In memory alone.
    Memory,
    /// On disk alone.
    Disk,
    /// On disk, with a copy cached in memory.
    MemoryAndDisk,
    /// In the external store, and on no node.
    External,
}

impl Placement {
    /// Whether memory holds the block.
    pub fn in_memory(self) -> bool {
        matches!(self, Self::Memory | Self::MemoryAndDisk)
    }

    /// Whether a disk holds the block.
    pub fn on_disk(self) -> bool {
        matches!(self, Self::Disk | Self::MemoryAndDisk)
    }
}

/// One node's copy of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyStatus {
    /// The block's name inside its app.
    pub id: BlockId,
    /// Its length in bytes.
    pub size: u64,
    /// What it takes in a tier: less if it is compressed, and else more if it is live values.
    pub stored_size: u64,
    /// The strongest level at which it was put on this node.
    pub level: StorageLevel,
    /// Tells this block from an earlier one of the same name.
    pub generation: u64,
    /// When it is deleted, which may be [never](Timestamp::NEVER).
    pub expiry: Timestamp,
    /// The tiers that hold it.
    pub placement: Placement,
    /// Whether the cluster is not told of it.
    pub private: bool,
    /// Whether a read has found it damaged on disk.
    pub damaged: bool,
    /// Its [content digest](crate::checksum::compute_content_digest). A replica that is only in
    /// memory has none until the digest has been computed.
    pub digest: Option<u64>,
}

/// What a put stored, and what it cost other blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PutResult {
    /// The block's length in bytes.
    pub size: u64,
    /// The level that the block now has. It is stronger than asked if an earlier put's was.
    pub level: StorageLevel,
    /// Where the first copy landed.
    pub placement: Placement,
    /// How many copies the block has.
    pub copies: u8,
    /// Whether the name already held this content.
    pub existed: bool,
    /// The blocks that left the first copy's memory to make room, in the order they left.
    pub evicted: Vec<Evicted>,
}

/// A block that left memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evicted {
    /// Which block. It may belong to another app.
    pub key: BlockKey,
    /// What became of it.
    pub fate: Fate,
}

/// What became of a block that left memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is gone. This happens only at the `MEMORY_ONLY` levels.
    Dropped,
    /// It is on disk, because it was moved or because it was there already.
    OnDisk,
}

/// Where the bytes of a get came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The node's memory.
    Memory,
    /// The node's disk.
    Disk,
    /// Another worker.
    Network,
    /// The external store.
    External,
    /// The caller's own computation, whose result is now stored.
    Computed,
    /// The caller's own computation, for whose result there was no space.
    ComputedNotStored,
}

/// How full a node is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// How many blocks it holds, in all apps.
    pub blocks: u64,
    /// How many of them are private.
    pub private_blocks: u64,
    /// Bytes of blocks in memory, bookkeeping, and writes in progress.
    pub memory_used: u64,
    /// The memory budget.
    pub memory_limit: u64,
    /// Bytes of blocks on disk, and room kept for blocks that may move there.
    pub disk_used: u64,
    /// The disk budget.
    pub disk_limit: u64,
    /// How many of its directories have failed or been full, and have taken no block since.
    pub failing_directories: u64,
    /// What has happened since the node started.
    pub counters: Counters,
}
