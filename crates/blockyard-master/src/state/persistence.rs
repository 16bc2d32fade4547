//! Converts between the state and journal entries: recording, replay and snapshots.

use blockyard_core::{
    BlockKey, Durability, Error, Placement, Result, Selector, StorageLevel, Timestamp,
};
use blockyard_net::messages::{
    BlockRecord, Coded, EXTERNAL_HOLDER, JournalEntry, JournalPage, Key, LeaseTerms, Peer,
    ReplicaRecord, WorkerRecord,
};

use super::{EntryBatch, JournalPosition, State};
use crate::directory::{Copy, Entry};
use crate::lease::{LeaseBound, WorkerLease};
use crate::roster::{Member, Roster};

/// The number of index entries that one slice of a snapshot visits.
const SNAPSHOT_SLICE_LEN: usize = 4096;

/// The progress of a snapshot through the block index.
#[derive(Default)]
pub(crate) struct SnapshotCursor {
    last_key: Option<BlockKey>,
    is_finished: bool,
}

fn create_worker_entry(member: &Member) -> JournalEntry {
    JournalEntry {
        worker: Some(Box::new(member.peer.clone())),
        worker_record: Some(Box::new(member.record)),
        applied: member.stored,
        ..JournalEntry::default()
    }
}

fn create_block_record(key: Key, entry: &Entry, roster: &Roster) -> BlockRecord {
    let replicas =
        entry.copies().iter().filter(|replica| replica.is_persistent()).filter_map(|&replica| {
            Some(ReplicaRecord {
                worker: roster.owner(replica)?,
                level: replica.level().code(),
                missing: replica.is_missing(),
            })
        });
    BlockRecord {
        key,
        generation: entry.generation,
        size: entry.size,
        stored_size: entry.stored_size,
        digest: entry.get_digest(),
        expiry: entry.expiry.expiry_code(),
        replicas: replicas.collect(),
    }
}

impl State {
    /// Adds an entry that the driver syncs without delay, and returns its index.
    pub(super) fn record(&mut self, entry: JournalEntry) -> u64 {
        self.effects.work = true;
        self.log.push(&entry, true)
    }

    /// Adds an entry that the driver writes within milliseconds and syncs within a second.
    pub(super) fn record_lazily(&mut self, entry: JournalEntry) -> u64 {
        self.effects.work = true;
        self.log.push(&entry, false)
    }

    pub(super) fn record_worker(&mut self, worker: u64) {
        self.record(create_worker_entry(&self.roster.members[&worker]));
    }

    /// Journals the current index entry of `key`, or that it has none.
    pub(super) fn record_block(&mut self, key: &BlockKey) {
        let block = match self.directory.get(key) {
            Some(entry) => create_block_record(key.into(), entry, &self.roster),
            None => BlockRecord { key: key.into(), ..BlockRecord::default() },
        };
        let depends_on_time = block.expiry != 0 || block.replicas.is_empty();
        let time = if depends_on_time { self.get_confirmed_time().0 } else { 0 };
        self.write_intents.remove(key);
        self.record_lazily(JournalEntry { block: Some(block), time, ..JournalEntry::default() });
    }

    /// Applies one replayed entry. All entries come before [`State::finish_recovery`].
    pub(crate) fn apply_entry(&mut self, entry: JournalEntry) -> Result<()> {
        self.log.observe(&entry);
        self.is_new_cluster = false;
        self.cluster = entry.cluster.unwrap_or(self.cluster);
        self.directory_id = entry.directory_id.or(self.directory_id);
        self.counter = self.counter.max(entry.counter_end.unwrap_or(0));
        self.min_cluster_time = self.min_cluster_time.max(Timestamp(entry.time));
        self.worker_removal_watermark =
            self.worker_removal_watermark.max(entry.worker_removal_watermark);
        match entry.worker {
            Some(peer) => {
                self.restore_worker(*peer, entry.worker_record.map(|record| *record), entry.applied)
            }
            None if entry.applied > 0 => {
                for member in self.roster.members.values_mut() {
                    member.stored = member.stored.max(entry.applied);
                    member.applied = member.stored;
                }
                self.removals.trim(entry.applied);
            }
            None => {}
        }
        if let Some(worker) = entry.forgotten {
            self.roster.remove(worker);
        }
        if let Some(removal) = entry.removal {
            let selector = removal.selector.checked()?;
            self.end_registrations(&selector);
            for key in self.directory.select(&selector) {
                if self.directory.get(&key).is_some_and(|block| block.generation < removal.below) {
                    self.remove_index_entry(&key);
                }
            }
            self.remove_write_intents(&selector, removal.below);
            self.removals.restore(&removal, entry.awaited_workers)?;
        }
        if let Some(intent) = entry.write_intent {
            self.write_intents.insert(intent.key.checked()?, intent);
        }
        if let Some(terms) = entry.lease_bound {
            self.lease_bound = LeaseBound::new(terms);
        }
        if let Some(record) = entry.external {
            self.external.record = *record;
        }
        if let Some(call) = entry.call {
            self.recent_calls.insert(call, self.cluster_time);
        }
        entry.block.map_or(Ok(()), |block| self.restore_block(block))?;
        entry.lifetime.map_or(Ok(()), |lifetime| self.lifetimes.insert(&lifetime, self.started))?;
        entry.quota.map_or(Ok(false), |quota| self.stored_quotas.apply(&quota))?;
        entry.shuffle.map_or(Ok(()), |registration| self.shuffles.insert(*registration))
    }

    pub(super) fn remove_write_intents(&mut self, selector: &Selector, generation_limit: u64) {
        if let Selector::Block(key) = selector {
            if self
                .write_intents
                .get(key)
                .is_some_and(|intent| intent.generation < generation_limit)
            {
                self.write_intents.remove(key);
            }
        } else {
            self.write_intents.retain(|key, intent| {
                intent.generation >= generation_limit || !selector.matches(key)
            });
        }
    }

    fn restore_worker(&mut self, peer: Peer, record: Option<WorkerRecord>, applied: u64) {
        // A version 1 journal has no index, so it lacks all of the worker's replicas.
        let unindexed =
            WorkerRecord { first_unindexed_generation: Some(0), ..WorkerRecord::default() };
        let peer = Peer { ready: false, suspended: false, ..peer };
        self.roster.restore(Member::new(peer, record.unwrap_or(unindexed), applied, self.started));
    }

    fn restore_block(&mut self, record: BlockRecord) -> Result<()> {
        let key = record.key.checked()?;
        self.write_intents.remove(&key);
        self.remove_index_entry(&key);
        let mut entry = Entry::new(record.generation, record.size);
        entry.stored_size = record.stored_size;
        entry.expiry = Timestamp::from_expiry_code(record.expiry);
        entry.set_digest(record.digest);
        for ReplicaRecord { worker, level, missing } in record.replicas {
            let level = StorageLevel::from_code(level)?;
            let (slot, placement) = match self.roster.members.get(&worker) {
                _ if worker == EXTERNAL_HOLDER => (Copy::EXTERNAL, Placement::External),
                // Moves between tiers are not journaled.
                Some(member) if level.durability() == Durability::Spillable => {
                    (member.slot(), Placement::Memory)
                }
                Some(member) => (member.slot(), Placement::Disk),
                // The worker has been removed, or a later entry adds it and then this block again.
                None => continue,
            };
            let replica = if missing {
                Copy::new_missing(slot, level)
            } else {
                Copy::new(slot, level, Some(placement), false)
            };
            entry.push(replica);
            self.roster.count_in(replica);
        }
        if !entry.copies().is_empty() {
            self.directory.get_or_insert(&key, entry);
        }
        Ok(())
    }

    /// Starts a new run in the directory `directory_id`, whose journal has been replayed up to `last_index`.
    pub fn finish_recovery(&mut self, last_index: u64, directory_id: u64) {
        let is_copy = self
            .directory_id
            .replace(directory_id)
            .is_some_and(|previous| previous != directory_id);
        self.log.start_at(last_index);
        let watermark = self.log.get_watermark();
        self.startup_watermark = watermark;
        if self.cluster_time < self.min_cluster_time {
            self.cluster_time = self.min_cluster_time;
            self.effects.adjusted_time = Some(self.cluster_time);
        }
        self.raise_counter(self.counter.max(watermark));
        let previous_terms = self.lease_bound.get_recorded();
        for worker in Vec::from_iter(self.roster.members.keys().copied()) {
            let member = self.roster.members.get_mut(&worker).expect("the id was just listed");
            // The end of the log may have been lost.
            member.record.first_unindexed_generation.get_or_insert(watermark + 1);
            member.record.watermark_limit.get_or_insert(watermark);
            member.record.fenced |= member.record.colocated;
            member.record.must_confirm_journal |=
                is_copy && !(member.peer.lost && member.record.fenced);
            let terms = if member.record.fenced { LeaseTerms::NONE } else { previous_terms };
            member.lease = WorkerLease::new(terms, self.started);
            member.disconnect_number = self.counter;
            self.record_worker(worker);
            self.drop_volatile_replicas_if_down(worker);
        }
        self.update_unconfirmed_worker();
        let members = &self.roster.members;
        self.write_intents.retain(|_, intent| members.contains_key(&intent.worker));
        if !self.is_new_cluster {
            self.recent_calls.mark_restart(self.cluster_time);
        }
        self.begin_external_recovery(watermark);
        self.start_sweep();
        self.review_leases(self.started);
        self.review_members(self.started);
    }

    /// Returns the entries since the last call.
    pub fn take_entries(&mut self) -> EntryBatch {
        self.log.take_batch()
    }

    /// Returns the encoded entries that start a snapshot: all state but the block index.
    pub(crate) fn encode_snapshot_header(&self) -> Vec<u8> {
        let cluster_entry = JournalEntry {
            lease_bound: Some(self.lease_bound.get_recorded()),
            external: Some(Box::new(self.external.record)),
            watermark: self.log.get_watermark(),
            worker_removal_watermark: self.worker_removal_watermark,
            time: self.get_confirmed_time().0,
            ..self.identity()
        };
        let intents = self.write_intents.values().cloned();
        let entries =
            std::iter::once(cluster_entry)
                .chain(self.roster.members.values().map(create_worker_entry))
                // The deletes are older than the remaining state, which they would otherwise remove.
                .chain(self.removals.entries())
                .chain(self.shuffles.entries())
                .chain(self.lifetimes.entries())
                .chain(self.stored_quotas.entries())
                .chain(intents.map(|intent| JournalEntry {
                    write_intent: Some(intent),
                    ..Default::default()
                }))
                .chain(
                    self.recent_calls
                        .list_records()
                        .map(|call| JournalEntry { call: Some(call), ..Default::default() }),
                );
        let mut bytes = Vec::new();
        entries.for_each(|entry| JournalPage::append_entry(&mut bytes, &entry));
        bytes
    }

    /// Returns the encoded index entries of the next slice, or `None` after the last slice.
    pub(crate) fn encode_snapshot_slice(&self, cursor: &mut SnapshotCursor) -> Option<Vec<u8>> {
        if cursor.is_finished {
            return None;
        }
        let mut bytes = Vec::new();
        let mut last_key = None;
        for (app, id, entry) in
            self.directory.all_after(cursor.last_key.as_ref()).take(SNAPSHOT_SLICE_LEN)
        {
            let key = last_key.insert(BlockKey { app: app.clone(), id: id.clone() });
            if entry.is_persistent() && !self.is_hidden(key) {
                let block = Some(create_block_record((&*key).into(), entry, &self.roster));
                JournalPage::append_entry(
                    &mut bytes,
                    &JournalEntry { block, ..Default::default() },
                );
            }
        }
        *cursor = SnapshotCursor { is_finished: last_key.is_none(), last_key };
        Some(bytes)
    }

    /// Records the result of an append. `space_error` is set while the journal uses its reserved space.
    pub(crate) fn mark_written(
        &mut self,
        result: &Result<JournalPosition>,
        space_error: Option<Error>,
    ) {
        self.log.set_error(result.as_ref().err().cloned().or(space_error));
        if let Ok(position) = result {
            self.log.mark_written(*position);
        }
        if self.removals.unfinished() > 0 {
            self.review_removals();
        }
    }

    /// Records that the entries up to `position` survive a power cut.
    pub fn mark_synced(&mut self, position: JournalPosition) {
        self.log.mark_synced(position);
        self.lease_bound.mark_synced(position.index);
        if self.removals.unfinished() > 0 {
            self.review_removals();
        }
    }

    pub(crate) fn get_last_index(&self) -> u64 {
        self.log.get_last_index()
    }

    pub(crate) fn has_unsynced_entries(&self) -> bool {
        self.log.get_synced().index < self.log.get_last_index()
    }

    pub(crate) fn has_urgent_entries(&self) -> bool {
        self.log.has_urgent_entries()
    }
}
