//! A put of a name that already holds a block.
//!
//! The put takes over the block's generation and its stronger terms, but only if the block is still
//! there when the put takes effect. After a removal it is a first put, on its own terms.

use std::sync::atomic::Ordering::Relaxed;

use blockyard_core::{
    Durability, ErrorKind, Placement, PutResult, Result, StorageLevel, Timestamp,
};

use super::put::Put;
use super::{Node, Reader, Terms};
use crate::Key;
use crate::block::BlockInfo;
use crate::comparison::Comparison;
use crate::key_locks::KeyGuard;

/// The block that already has the name.
pub(super) struct Existing {
    pub(super) comparison: Comparison,
    /// Whether its terms are strong enough and it is stored as they require. If not, an equal put
    /// replaces it.
    suffices: bool,
    placement: Placement,
    level: StorageLevel,
    generation: u64,
    /// Whether a cluster knows it by its generation.
    is_in_cluster: bool,
    /// The block that the put would have stored under a free name.
    requested: BlockInfo,
}

impl Existing {
    pub(super) fn is_on_disk(&self) -> bool {
        self.placement.on_disk()
    }
}

impl Put {
    /// Sets the expiry that the put asks for.
    pub(super) fn raise_expiry(&mut self, expiry: Timestamp) {
        if let Some(existing) = &mut self.existing {
            existing.requested.expiry = expiry;
            existing.suffices &= expiry <= self.info.expiry;
        }
        self.info.expiry = self.info.expiry.max(expiry);
    }

    /// Prepares to replace bytes that could not be compared. The new ones can be different, so they
    /// get a new generation, which also decides between the two records after a crash.
    pub(super) fn replace_uncompared(&mut self) {
        if let Some(existing) = &mut self.existing {
            existing.suffices = false;
            if !existing.is_in_cluster {
                self.info.generation = existing.requested.generation;
            }
        }
    }

    /// Makes this a first put, because the block is gone. It fails if that would restore the
    /// generation of a block that was not evicted.
    fn forget_existing(&mut self, may_be_evicted: bool) -> Result<()> {
        let Some(existing) = self.existing.take() else { return Ok(()) };
        let Existing { requested, generation, level, .. } = *existing;
        if requested.generation == generation
            && !(may_be_evicted && level.durability() == Durability::Disposable)
        {
            let message =
                format!("generation {generation} of {} was removed during the put", requested.key);
            return Err(ErrorKind::Unavailable.because(message));
        }
        self.info = BlockInfo { size: self.info.size, form: self.info.form.take(), ..requested };
        if self.durability() == Durability::Disposable {
            self.ticket = None;
        }
        Ok(())
    }
}

impl Node {
    /// Describes the block that has the name, and raises `new`'s terms to keep its promise.
    pub(super) async fn examine(
        &self,
        key: Key<'_>,
        new: &mut BlockInfo,
        terms: Option<Terms>,
    ) -> Result<Option<Existing>> {
        let block = self.memory.blocks.get(key);
        let record = self.disk.records.get(key);
        let (old, placement) = match (&block, &record) {
            (None, None) => return Ok(None),
            (Some(block), None) => (&block.info, Placement::Memory),
            (None, Some(record)) => (&record.info, Placement::Disk),
            (Some(_), Some(record)) => (&record.info, Placement::MemoryAndDisk),
        };
        if old.type_description != new.type_description {
            return Err(old.conflict());
        }
        let requested = new.clone();
        new.level = StorageLevel::merge(old.level, new.level);
        new.private &= old.private;
        new.expiry = new.expiry.max(old.expiry);
        if terms.is_none() {
            new.generation = old.generation;
        }
        let mut suffices = new.has_same_terms(old);
        if let Some(record) = record.as_ref().filter(|_| suffices) {
            // A run that was killed may have written the record and not synced it.
            let synced = old.level.durability() < Durability::Synced || record.sync().await.is_ok();
            // Without a replica in memory, the comparison reads the record.
            let must_verify = block.is_some() || record.damaged.load(Relaxed);
            suffices = synced
                && if must_verify { self.disk.is_intact(record).await } else { record.is_linked() };
        }
        let is_superseded =
            !old.private && terms.is_some_and(|terms| terms.generation > old.generation);
        let compare_digest =
            |digest| Comparison::with_digest(old.key.clone(), old.logical_size(), digest);
        let pool = &self.memory.pool;
        let comparison = match (&block, &record) {
            (_, Some(record)) if is_superseded => compare_digest(record.digest),
            (Some(block), None) if is_superseded => compare_digest(block.digest()?),
            (Some(block), _) => {
                let reader = Reader::of_bytes(self.serialize_if_live(block.clone()).await?, pool);
                Comparison::with_memory(old.key.clone(), reader)
            }
            (None, Some(record)) => Comparison::with_record(&self.disk, record, pool)?,
            (None, None) => return Ok(None),
        };
        let is_in_cluster = !old.private && self.cluster().is_some();
        let BlockInfo { level, generation, .. } = *old;
        Ok(Some(Existing {
            comparison,
            suffices,
            placement,
            level,
            generation,
            is_in_cluster,
            requested,
        }))
    }

    /// The result of a put whose bytes have all been found equal, if there is nothing to store. The
    /// caller still pins the block.
    pub(super) async fn conclude_equal_put(
        &self,
        key: Key<'_>,
        put: &mut Put,
    ) -> Result<Option<PutResult>> {
        self.clear_if_expired(&put.info.key, None).await?;
        if !self.holds(key) {
            put.forget_existing(false)?;
        }
        Ok(put.existing.as_ref().filter(|existing| existing.suffices).map(|existing| PutResult {
            size: existing.comparison.get_size(),
            level: put.info.level,
            placement: existing.placement,
            copies: 1,
            existed: true,
            evicted: Vec::new(),
        }))
    }

    /// Keeps the existing block from being moved or removed until the put has replaced it. `None`
    /// if there is none, and then the put has its own terms.
    pub(super) async fn lock_existing(
        &self,
        key: Key<'_>,
        put: &mut Put,
    ) -> Result<Option<KeyGuard<'static>>> {
        let Some(existing) = &mut put.existing else { return Ok(None) };
        let moving = self.moves.lock(key).await;
        if !self.holds(key) {
            return put.forget_existing(true).map(|()| None);
        }
        // If it has been spilled meanwhile, that record must not outlast this put with its old terms.
        if self.disk.records.contains(key) {
            existing.placement = Placement::Disk;
        }
        Ok(Some(moving.into_owned()))
    }
}
