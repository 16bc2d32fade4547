//! The disk tier used alone, as a [`BlockStore`].

use std::path::PathBuf;
use std::sync::Arc;

use blockyard_core::{BlockKey, Placement, PutResult, Result, Selector, StorageLevel};
use bytes::Bytes;

use super::fs::{FileSystem, RealFileSystem};
use super::{Disk, Ticket};
use crate::block::BlockInfo;
use crate::budget::Budget;
use crate::comparison::Comparison;
use crate::key_locks::KeyLocks;
use crate::memory::Pool;
use crate::{Block, BlockStore, Reader};

/// Blocks in directories, under a hard budget. They have the promise of
/// [`StorageLevel::DISK_ONLY`], and every read is verified.
pub struct DiskStore {
    disk: Arc<Disk>,
    writes: KeyLocks,
}

impl DiskStore {
    /// Opens the directories, and finds the blocks that they hold. The files take at most `limit`
    /// bytes. One store at a time can use a directory.
    ///
    /// It fails if one of the directories of an earlier run is missing or outdated, or if a block's
    /// headers are all lost. Opening a [`Node`](crate::Node) with `rejoin` gives those blocks up.
    pub fn open(directories: &[PathBuf], limit: u64) -> Result<Self> {
        let fs: Arc<dyn FileSystem> = Arc::new(RealFileSystem);
        // With no memory budget, bookkeeping is counted against none and idle buffers are few.
        let disk = Disk::open(
            &fs,
            directories,
            Some(limit),
            false,
            &Pool::new(&Budget::new(0), false)?,
            Arc::default(),
        )?;
        Ok(Self { disk, writes: KeyLocks::default() })
    }

    /// How many bytes of the budget are taken.
    pub fn used(&self) -> u64 {
        self.disk.used()
    }

    async fn remove_selected(&self, selector: Selector) -> Result<u64> {
        let keys = self.disk.records.keys(&selector);
        let removed = keys.iter().filter(|&key| self.disk.take_if(key.into(), |_| true)).count();
        self.disk.settle(&selector).await.map(|()| removed as u64)
    }
}

impl BlockStore for DiskStore {
    async fn put(&self, key: &BlockKey, bytes: Bytes) -> Result<PutResult> {
        let lock = self.writes.lock(key.into()).await.into_owned();
        let (size, level, placement) =
            (bytes.len() as u64, StorageLevel::DISK_ONLY, Placement::Disk);
        let existing = self.disk.records.get(key.into());
        let existed = existing.is_some();
        let result = PutResult { size, level, placement, copies: 1, existed, evicted: Vec::new() };
        if let Some(record) = existing {
            let mut comparison = Comparison::with_record(&self.disk, &record, &self.disk.pool)?;
            if comparison.compare_whole(&bytes).await?.is_some() && record.is_linked() {
                return Ok(result);
            }
        }
        // There is no background task to release the space of failed removals.
        self.disk.retry_cleanup().await;
        let info = BlockInfo::plain(key.clone(), size, level, self.disk.next_generation());
        let bookkeeping = self.disk.pool.budget().force(Ticket::charge(&info));
        let ticket = Disk::ticket(self.disk.reserve(&info)?, bookkeeping);
        let write = move |disk: &Arc<Disk>| disk.write(&info, &bytes, &ticket);
        let (has_replaced, _guards) =
            self.disk.schedule_record(size, [Some(lock), None], write).await?.commit();
        if has_replaced {
            self.disk.settle(&Selector::Block(key.clone())).await?;
        }
        Ok(result)
    }

    async fn get(&self, key: &BlockKey) -> Result<Option<Block>> {
        let Some(open) = self.disk.open_record(key.into())? else { return Ok(None) };
        Reader::of_record(open, &self.disk.pool).rest().await.map(Some)
    }

    async fn size(&self, key: &BlockKey) -> Result<Option<u64>> {
        Ok(self.disk.records.get(key.into()).map(|record| record.info.logical_size()))
    }

    async fn remove(&self, key: &BlockKey) -> Result<bool> {
        Ok(self.remove_selected(Selector::Block(key.clone())).await? > 0)
    }

    async fn clear(&self) -> Result<u64> {
        self.remove_selected(Selector::Everything).await
    }
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        if let Err(error) = self.disk.close() {
            tracing::error!("{error}");
        }
    }
}
