//! Blocks in the external store. Each object is a replica in the index that belongs to no worker.
//!
//! The master lists the store at its start and after interrupted uploads. An object that the index does
//! not list is imported if the journal may lack it, and is otherwise an orphan to delete.

use std::task::Poll;
use std::time::Instant;

use blockyard_core::{BlockKey, Error, ErrorKind, IncidentKind, Result};
use blockyard_net::messages::{CopyState, EXTERNAL_HOLDER, ExternalRecord, JournalEntry};
use blockyard_store::{ObjectId, StoreIdentity};
use foldhash::HashSet;

use super::State;
use crate::directory::{Copy, Entry};

/// The number of index entries that one call visits.
const SLICE_LEN: usize = 20_000;

pub(super) struct External {
    pub(super) url: Option<String>,
    pub(super) record: ExternalRecord,
    /// Whether the store has been listed since the master's start or a takeover.
    is_listed: bool,
    /// Whether an upload may have completed without a commit since the last listing.
    may_have_orphans: bool,
    /// The objects that may be blocks and cannot be imported: their headers are unreadable, or their
    /// names are taken.
    unreadable_objects: Vec<(ObjectId, Error)>,
    /// Why the master does not hold the store's lease.
    pub(super) ownership_error: Option<Error>,
    /// Why the last listing has failed.
    listing_error: Option<Error>,
}

impl External {
    pub(super) fn new(url: Option<&str>) -> Self {
        Self {
            url: url.map(str::to_owned),
            record: ExternalRecord::default(),
            is_listed: url.is_none(),
            may_have_orphans: false,
            unreadable_objects: Vec::new(),
            ownership_error: None,
            listing_error: None,
        }
    }

    /// Returns whether the store may hold any block that the index does not list.
    pub(super) fn is_importing(&self) -> bool {
        !self.is_listed && self.record.first_unindexed_generation == Some(0)
    }

    /// Returns whether deletes have to be kept, because a later listing could import their objects.
    pub(super) fn needs_delete_log(&self) -> bool {
        self.url.is_some() && self.record.first_unindexed_generation.is_some()
    }

    pub(super) fn get_failure(&self) -> Option<Error> {
        self.ownership_error.clone().or_else(|| self.listing_error.clone())
    }

    /// Returns why no name can be called absent yet.
    pub(super) fn find_listing_error(&self) -> Option<Error> {
        match self.get_failure() {
            _ if self.is_listed => None,
            None => Some(
                ErrorKind::Unavailable.because("the master is still listing the external store"),
            ),
            Some(error) => self.is_importing().then_some(error),
        }
    }

    /// Returns the unreadable objects whose path is that of `key`.
    pub(super) fn find_unreadable(
        &self,
        key: &BlockKey,
    ) -> impl Iterator<Item = &(ObjectId, Error)> {
        self.unreadable_objects.iter().filter(|(object, _)| object.key_hash == key.stable_hash())
    }

    /// Stops tracking the unreadable objects of `key`, and returns their generations.
    pub(super) fn take_unreadable(&mut self, key: &BlockKey) -> Vec<u64> {
        let objects = self
            .unreadable_objects
            .extract_if(.., |(object, _)| object.key_hash == key.stable_hash());
        objects.map(|(object, _)| object.generation).collect()
    }

    pub(super) fn note_interrupted_write(&mut self) {
        self.may_have_orphans = true;
    }
}

impl State {
    pub(super) fn begin_external_recovery(&mut self, watermark: u64) {
        if self.external.url.is_some() {
            let record = self.external.record;
            let first_generation = if record.store_id.is_some() { watermark + 1 } else { 0 };
            let first_unindexed_generation =
                record.first_unindexed_generation.or(Some(first_generation));
            self.record_external(ExternalRecord { first_unindexed_generation, ..record });
        }
    }

    fn record_external(&mut self, record: ExternalRecord) {
        if std::mem::replace(&mut self.external.record, record) != record {
            self.record(JournalEntry { external: Some(Box::new(record)), ..Default::default() });
        }
    }

    /// Returns the id that the store must have, unless the index lists no object.
    pub(crate) fn get_required_store_id(&self) -> Option<u64> {
        self.external.record.store_id.filter(|_| self.roster.has_external_replicas())
    }

    /// Is pending until the workers of a master on a wrong directory would have shown that.
    pub(crate) fn poll_may_take_store(&self) -> Poll<Result<()>> {
        self.check_no_conflict()?;
        if self.workers_ready || !self.is_starting { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub(crate) fn report_missing_objects(&mut self, count: usize) {
        if count > 0 {
            let reason = format!(
                "the external store lacks {count} objects of the index, and may be an outdated copy"
            );
            tracing::warn!("{reason}");
            self.note(IncidentKind::Lost, "", None, reason);
        }
    }

    /// Records that this cluster now owns the store. The journal must be synced before the next write.
    pub(crate) fn set_store_identity(&mut self, identity: StoreIdentity, now: Instant) {
        let record = self.external.record;
        if (record.store_id, record.epoch) != (Some(identity.store_id), identity.epoch) {
            if record.store_id != Some(identity.store_id) {
                self.give_up_external_replicas();
            }
            self.external.is_listed = false;
            self.record_external(ExternalRecord {
                store_id: Some(identity.store_id),
                epoch: identity.epoch,
                first_unindexed_generation: Some(0),
            });
        }
        self.external.ownership_error = None;
        self.review_members(now);
    }

    /// Removes all objects from the index, because the operator has replaced or dropped the store.
    pub(crate) fn give_up_external_replicas(&mut self) {
        let blocks = self.directory.all_after(None).filter(|(.., entry)| entry.may_be_external());
        for key in
            Vec::from_iter(blocks.map(|(app, id, _)| BlockKey { app: app.clone(), id: id.clone() }))
        {
            let entry = self.directory.get_mut(&key).expect("the key was just listed");
            let replica = entry
                .take(|replica| replica.slot() == Copy::EXTERNAL)
                .expect("the entry has an object");
            self.roster.count_out(replica);
            if entry.copies().is_empty() {
                self.drop_entry(&key);
            }
            if replica.placement().is_some() {
                self.report_loss(
                    &key,
                    "",
                    "the master no longer uses the external store that held it",
                );
            }
            self.record_block(&key);
            self.assess(&key);
        }
        self.record_external(ExternalRecord {
            first_unindexed_generation: Some(0),
            ..Default::default()
        });
    }

    /// Returns whether the store needs its first listing or, with `includes_relisting`, another one.
    pub(crate) fn needs_listing(&self, includes_relisting: bool) -> bool {
        let External { is_listed, may_have_orphans, unreadable_objects, .. } = &self.external;
        self.workers_ready
            && self.check_directory().is_ok()
            && (!is_listed
                || includes_relisting && (*may_have_orphans || !unreadable_objects.is_empty()))
    }

    pub(crate) fn is_write_locked(&self, object: ObjectId) -> bool {
        self.claims.iter().any(|(key, claim)| ObjectId::new(key, claim.generation) == object)
    }

    pub(crate) fn begin_listing(&mut self) {
        self.external.may_have_orphans = false;
    }

    /// Adds the indexed objects of the slice after `last_key` to `objects`. Returns the slice's last key.
    pub(crate) fn collect_indexed_objects(
        &self,
        last_key: Option<&BlockKey>,
        objects: &mut HashSet<ObjectId>,
    ) -> Option<BlockKey> {
        let mut slice_end = None;
        for (app, id, entry) in self.directory.all_after(last_key).take(SLICE_LEN) {
            let key = slice_end.insert(BlockKey { app: app.clone(), id: id.clone() });
            objects.extend(entry.is_external().then(|| ObjectId::new(key, entry.generation)));
        }
        slice_end
    }

    /// Adds a listed object to the index. Returns `false` if it is an orphan, and `Conflict` if it comes
    /// from another cluster and a block of this one has its name.
    pub(crate) fn add_object(&mut self, key: &BlockKey, replica: CopyState) -> Result<bool> {
        self.check_directory()?;
        self.raise_counter(replica.generation);
        if self.claims.contains_key(key) {
            self.external.may_have_orphans = true;
            return Ok(true);
        }
        if self.removals.covers(key, replica.generation, 0) {
            return Ok(false);
        }
        let is_taken =
            |entry: &Entry| entry.generation != replica.generation && !entry.is_external();
        if self.external.record.first_unindexed_generation == Some(0)
            && self.directory.get(key).is_some_and(is_taken)
        {
            return Err(ErrorKind::Conflict.because(format!(
                "the external store has another {key} than this cluster; both are kept until the \
                 name is removed"
            )));
        }
        self.add_replica(EXTERNAL_HOLDER, key, replica)
    }

    pub(crate) fn finish_listing(
        &mut self,
        mut unreadable_objects: Vec<(ObjectId, Error)>,
        has_orphans: bool,
        now: Instant,
    ) {
        let record = self.external.record;
        unreadable_objects.retain(|(object, _)| {
            record.first_unindexed_generation.is_some_and(|first| object.generation >= first)
        });
        if unreadable_objects.is_empty() && !has_orphans {
            self.record_external(ExternalRecord { first_unindexed_generation: None, ..record });
        }
        for (object, error) in &unreadable_objects {
            if self.external.unreadable_objects.iter().all(|(known, _)| known != object) {
                tracing::warn!("{error}");
                self.note(IncidentKind::Corrupt, "", None, error.message().to_owned());
            }
        }
        self.external.unreadable_objects = unreadable_objects;
        self.external.may_have_orphans |= has_orphans;
        self.external.is_listed = true;
        self.external.listing_error = None;
        self.review_members(now);
    }

    pub(crate) fn set_listing_error(&mut self, error: Error, now: Instant) {
        if self.external.ownership_error.is_none() && self.external.listing_error.is_none() {
            tracing::warn!("{error}");
        }
        self.external.listing_error = Some(error);
        self.review_members(now);
    }

    pub(crate) fn set_ownership_error(&mut self, error: Error, now: Instant) {
        if self.external.ownership_error.is_none() {
            tracing::warn!("{error}");
            self.note(IncidentKind::DiskFailed, "", None, error.message().to_owned());
        }
        self.external.ownership_error = Some(error);
        self.review_members(now);
    }
}
