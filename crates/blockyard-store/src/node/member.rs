//! What a node offers to the worker that makes it part of a cluster.

use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use blockyard_core::{BlockKey, Codec, CopyStatus, Result, Selector, Timestamp, TypeDescription};

use super::Node;
use crate::block::BlockInfo;
use crate::{Changes, Key, StorageIdentity, offload};

/// The terms on which a node stores a copy of a cluster's block.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The block's generation, which the master gave out.
    pub generation: u64,
    /// Whether the copy must do without dropping another block.
    pub gentle: bool,
}

/// What identifies a block's content, and the terms of the copy that tells.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    /// Its length.
    pub size: u64,
    /// The digest of its bytes.
    pub digest: u64,
    /// What the put said the bytes are.
    pub type_description: TypeDescription,
    /// What the copy is compressed with.
    pub codec: Codec,
    /// When it expires.
    pub expiry: Timestamp,
}

impl Content {
    pub(crate) fn of(info: BlockInfo, digest: u64) -> Self {
        let (size, codec) = (info.logical_size(), info.packed().map_or(Codec::None, |it| it.codec));
        Self { size, digest, codec, expiry: info.expiry, type_description: info.type_description }
    }
}

impl Node {
    /// Random, and the same for as long as the directories live.
    pub fn id(&self) -> u64 {
        self.disk.metadata.get_node_id()
    }

    /// A number that is larger each time, also across restarts.
    pub fn next_number(&self) -> u64 {
        self.disk.next_generation()
    }

    /// How long a call waits for another's write of the same name.
    pub fn write_wait(&self) -> std::time::Duration {
        self.write_wait
    }

    /// The cluster that the directories belong to.
    pub fn cluster(&self) -> Option<u64> {
        self.disk.metadata.get_cluster()
    }

    /// Records the cluster that the directories belong to. Another cluster resets the master's
    /// watermark, and with `None` blocks expire without a call to [`Clock::set_time`](crate::Clock::set_time).
    pub async fn set_cluster(&self, cluster: Option<u64>) -> Result<()> {
        self.disk.check_locked()?;
        let disk = Arc::clone(&self.disk);
        offload(move || disk.metadata.set_cluster(cluster)).await?;
        if cluster.is_none() {
            self.clock.mark_synchronized();
        }
        Ok(())
    }

    /// Which storage this run uses, and what its directories held at open.
    pub fn get_storage_identity(&self) -> StorageIdentity {
        self.disk.metadata.get_identity()
    }

    /// The last value of [`Node::set_master_watermark`], or else the highest in the directories.
    pub fn get_master_watermark(&self) -> u64 {
        self.disk.metadata.get_master_watermark()
    }

    /// Keeps a number of the cluster's master in the directories. It is not synced, and a failure
    /// is ignored.
    pub async fn set_master_watermark(&self, watermark: u64) {
        let disk = Arc::clone(&self.disk);
        offload(move || disk.metadata.set_master_watermark(watermark)).await;
    }

    /// The changes to blocks that are not private.
    pub fn changes(&self) -> &Changes {
        &self.memory.blocks.changes
    }

    /// Visits the name and generation of each block that is not private, perhaps twice.
    pub fn for_each_shared(&self, mut visit: impl FnMut(&BlockKey, u64)) {
        let mut visit = |info: &BlockInfo| {
            if !info.private {
                visit(&info.key, info.generation);
            }
        };
        self.memory.blocks.for_each(&Selector::Everything, |block| visit(&block.info));
        self.disk.records.for_each(&Selector::Everything, |record| visit(&record.info));
    }

    /// How many more bytes the disk budget can promise to blocks, and how many in all.
    pub fn disk_room(&self) -> (u64, u64) {
        (self.disk.unpromised(), self.disk.capacity())
    }

    /// Shared blocks that take `len` bytes of the disk budget, if there are that many. Those that have
    /// not been read lately come first, and those in memory last, each in the order of their puts.
    pub fn coldest(&self, len: u64) -> Vec<BlockKey> {
        // Only the best so far are kept, because there may be millions.
        let (mut chosen, mut total) = (BinaryHeap::new(), 0);
        let mut consider = |warmth: u8, info: &BlockInfo| {
            if self.clock.has_passed(info.expiry) {
                return;
            }
            chosen.push((
                warmth,
                info.generation,
                info.key.clone(),
                info.size + info.text_len() as u64,
            ));
            total += info.size + info.text_len() as u64;
            while let Some(warmest) = chosen.peek_mut().filter(|warmest| total - warmest.3 >= len) {
                total -= PeekMut::pop(warmest).3;
            }
        };
        self.disk.records.for_each(&Selector::Everything, |record| {
            if !record.info.private && !record.damaged.load(Relaxed) {
                consider(record.used.swap(false, Relaxed).into(), &record.info);
            }
        });
        self.memory.blocks.for_each(&Selector::Everything, |block| {
            if !block.info.private && block.must_spill() {
                consider(2, &block.info);
            }
        });
        chosen.into_sorted_vec().into_iter().map(|(_, _, key, _)| key).collect()
    }

    /// Reads a whole copy, to find out what it holds and whether it is damaged. Its status
    /// has a digest from then on.
    pub async fn inspect(&self, key: Key<'_>) -> Result<Option<(CopyStatus, Content)>> {
        let (info, digest) = match (self.memory.blocks.get(key), self.disk.records.get(key)) {
            (None, None) => return Ok(None),
            (_, Some(record)) => {
                self.disk.is_intact(&record).await;
                (record.info.clone(), record.digest)
            }
            (Some(block), None) => {
                let was_known = block.get_known_digest().is_some();
                let pinned = Arc::clone(&block);
                let digest = offload(move || pinned.cache_digest()).await?;
                if !was_known {
                    self.memory.blocks.note_change(&block);
                }
                (block.info.clone(), digest)
            }
        };
        let status = self.stat(key)?.filter(|status| status.generation == info.generation);
        Ok(status.map(|status| (status, Content::of(info, digest))))
    }
}
