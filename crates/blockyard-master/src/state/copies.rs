//! Reconciles the block index with the replicas that workers report.
//!
//! The index decides. A reported replica that it does not list has been deleted, unless the journal is
//! known to have a gap for it. A listed replica that is not reported stays in the index as *missing*,
//! unless its level permits the loss.

use blockyard_core::{
    BlockKey, Durability, ErrorKind, Event, IncidentKind, Placement, Result, Selector,
    StorageLevel, Timestamp,
};
use blockyard_net::messages::{Coded, CopyState, EXTERNAL_HOLDER, Removal, Report, Reported};

use super::State;
use super::expiry::CLOCK_TOLERANCE;
use crate::directory::{Copy, Entry};
use crate::roster::{PermittedLoss, SlotState};

/// The most warnings about single replicas that are logged per tick.
const MAX_LOSS_WARNINGS: u64 = 100;

/// Keeps the loss of a whole disk from flooding the log.
#[derive(Default)]
pub(super) struct LossWarnings {
    count: u64,
}

impl LossWarnings {
    fn warn(&mut self, key: &BlockKey, worker_name: &str, reason: &str) {
        self.count += 1;
        if self.count <= MAX_LOSS_WARNINGS {
            tracing::warn!("replica of {key} on {worker_name:?} is lost: {reason}");
        }
    }

    pub(super) fn flush(&mut self) {
        if let Some(omitted_count @ 1..) =
            std::mem::take(&mut self.count).checked_sub(MAX_LOSS_WARNINGS)
        {
            tracing::warn!("{omitted_count} more replicas are lost");
        }
    }
}

impl State {
    /// Applies the changes in `report`. The response lists the replicas to discard or not to serve yet.
    pub(super) fn apply_changes(&mut self, worker: u64, report: &Report) -> Result<Reported> {
        let mut response = Reported::default();
        for change in &report.changes {
            let key = change.key.checked()?;
            let awaited = self.roster.members[&worker].awaited.get(&key);
            match change.copy {
                // The worker read this state before it stored the replica that a commit has added.
                _ if awaited.is_some_and(|&position| position > report.through) => {}
                None => self.remove_replica(worker, &key),
                Some(replica) if self.removals.covers(&key, replica.generation, report.applied) => {
                    response.uncommitted.push(change.key.clone());
                }
                Some(replica) if self.add_replica(worker, &key, replica)? => {
                    response.uncommitted.extend(self.is_hidden(&key).then(|| change.key.clone()));
                }
                // An index that cannot be trusted causes no deletion.
                Some(_) if let Err(error) = self.check_directory() => return Err(error),
                Some(_)
                    if self.roster.members[&worker].record.importing
                        && !self.roster.members[&worker].is_rejoining =>
                {
                    return Err(ErrorKind::Conflict.because(format!(
                        "the worker's directory and the cluster both have a {key}; nothing is \
                         deleted: remove the cluster's block to keep the worker's, or start the \
                         worker with --rejoin to keep the cluster's"
                    )));
                }
                Some(replica) => {
                    let selector = (&Selector::Block(key)).into();
                    response.discards.push(Removal {
                        number: 0,
                        selector,
                        below: replica.generation + 1,
                    });
                }
            }
        }
        Ok(response)
    }

    /// Adds or updates a replica. Returns `false` if its block has been deleted or replaced.
    pub(super) fn add_replica(
        &mut self,
        worker: u64,
        key: &BlockKey,
        state: CopyState,
    ) -> Result<bool> {
        let CopyState { generation, size, damaged, .. } = state;
        let level = StorageLevel::from_code(state.level)?;
        let placement = Placement::from_code(state.placement)?;
        if (placement == Placement::External) != (worker == EXTERNAL_HOLDER)
            || generation > self.counter
        {
            return Err(
                ErrorKind::Invalid.because(format!("{key} is reported as no worker can hold it"))
            );
        }
        let slot = self.roster.members.get(&worker).map_or(Copy::EXTERNAL, |member| member.slot());
        let replica = Copy::new(slot, level, Some(placement), damaged);
        let expiry = Timestamp::from_expiry_code(state.expiry);
        let listed = self
            .directory
            .get(key)
            .filter(|entry| entry.generation == generation && self.roster.is_held(entry));
        match listed {
            // The usual case: a worker confirms a commit.
            Some(entry)
                if entry.expiry >= expiry
                    && (state.digest.is_none() || entry.get_digest().is_some())
                    && entry.copies().contains(&replica.short_lived(expiry < entry.expiry)) =>
            {
                return Ok(true);
            }
            Some(_) => {}
            None => {
                if !self.accept_generation(worker, key, &state, level) {
                    return Ok(false);
                }
            }
        }

        let entry = self.directory.get_or_insert(key, Entry::new(generation, size));
        let previous = entry.take(|&other| self.roster.owner(other) == Some(worker));
        let is_journaled = previous.is_some_and(|previous| {
            previous.is_persistent() && !previous.is_missing() && previous.level() == level
        }) && entry.expiry >= expiry
            && (state.digest.is_none() || entry.get_digest().is_some());
        entry.stored_size = state.stored_size;
        entry.set_digest(state.digest);
        if entry.expiry < expiry && !self.expiring.is_empty() {
            self.expiring.remove(&(entry.expiry, key.clone()));
        }
        entry.live_until(expiry);
        entry.push(replica.short_lived(expiry < entry.expiry));
        self.roster.count_in(replica);
        previous.inspect(|&previous| self.roster.count_out(previous));
        if previous.and_then(Copy::placement) != Some(placement) {
            self.emit_replica_event(key, worker, Some(placement));
        }
        if !replica.is_persistent() {
            self.mark_volatile_holder(worker);
        } else if !is_journaled && !self.is_hidden(key) {
            self.record_block(key);
        }
        // A locked block is assessed when its write lock ends.
        if !self.claims.contains_key(key) {
            self.assess(key);
        }
        Ok(true)
    }

    /// Decides on a replica whose generation the index does not list. If it is accepted, any other
    /// generation of the block is removed.
    fn accept_generation(
        &mut self,
        worker: u64,
        key: &BlockKey,
        state: &CopyState,
        level: StorageLevel,
    ) -> bool {
        let generation = state.generation;
        let member = self.roster.members.get(&worker);
        let is_importing = member.is_some_and(|member| member.record.importing);
        let is_unindexed = self.is_unindexed(worker, key, generation, level);
        let locked_generation = self.claims.get(key).map(|claim| claim.generation);
        let listed = self.directory.get(key).filter(|entry| self.roster.is_held(entry));
        let is_accepted = match listed {
            _ if locked_generation == Some(generation) => true,
            None => is_unindexed && locked_generation.is_none(),
            // A standalone store has replaced its own block.
            Some(entry)
                if member.is_some_and(|member| member.permitted_loss == PermittedLoss::Any)
                    && entry
                        .copies()
                        .iter()
                        .all(|&other| self.roster.owner(other) == Some(worker)) =>
            {
                self.drop_entry(key);
                return true;
            }
            // Imported generations come from another counter, so they do not order the two blocks.
            Some(entry) => {
                let is_replacement = entry.size == state.size
                    && state.digest.is_some()
                    && entry.get_digest() == state.digest;
                generation > entry.generation && !is_importing && (is_unindexed || is_replacement)
            }
        };
        if !is_accepted {
            let is_discarded = !is_importing || member.is_some_and(|member| member.is_rejoining);
            if is_unindexed && is_discarded && level.durability() > Durability::Disposable {
                let worker_name = member.map_or_default(|member| member.peer.name.clone());
                self.report_loss(
                    key,
                    &worker_name,
                    "it is discarded, because another block has its name",
                );
            }
        } else if listed.is_some() {
            self.replace_generation(key, generation);
        } else {
            self.drop_entry(key);
        }
        is_accepted
    }

    /// Returns whether the index could lack this replica although its block was never deleted.
    fn is_unindexed(
        &self,
        worker: u64,
        key: &BlockKey,
        generation: u64,
        level: StorageLevel,
    ) -> bool {
        let first_unindexed_generation = match self.roster.members.get(&worker) {
            None => self.external.record.first_unindexed_generation,
            Some(member)
                if level.durability() == Durability::Disposable && !member.record.importing =>
            {
                return !member.has_dropped_volatile_replicas
                    || self
                        .detached_blocks
                        .get(key)
                        .is_some_and(|&(_, detached)| detached == generation);
            }
            Some(member) => member.record.first_unindexed_generation,
        };
        first_unindexed_generation.is_some_and(|first| generation >= first)
            || self.write_intents.get(key).is_some_and(|intent| intent.generation == generation)
    }

    /// Journals, once for each process, that a restarted master cannot know all of its replicas.
    fn mark_volatile_holder(&mut self, worker: u64) {
        if let Some(member) = self.roster.members.get_mut(&worker)
            && !std::mem::replace(&mut member.record.has_volatile_replicas, true)
        {
            self.record_worker(worker);
        }
    }

    /// Applies a worker's report that it has no replica of `key`.
    fn remove_replica(&mut self, worker: u64, key: &BlockKey) {
        let was_trimmed = self.is_trimming(key, worker);
        let permitted_loss = self.roster.members[&worker].permitted_loss;
        let is_hidden = self.is_hidden(key);
        let Some(entry) = self.directory.get_mut(key) else { return };
        let is_reported = |replica: &Copy| {
            self.roster.owner(*replica) == Some(worker) && replica.placement().is_some()
        };
        // Until its full report ends, the unreported replicas of a restarted worker stay undecided.
        let is_undecided =
            |replica: &Copy| permitted_loss != PermittedLoss::None && replica.is_persistent();
        let Some(replica) = entry.take(|replica| is_reported(replica) && !is_undecided(replica))
        else {
            return;
        };
        // The worker's clock may be slightly ahead.
        let has_expired = entry.expiry.since(self.cluster_time) <= CLOCK_TOLERANCE;
        if replica.is_persistent() && !is_hidden && !has_expired {
            // `assess` removes the marker if the block has enough other replicas, as after a trim.
            let marker = Copy::new_missing(replica.slot(), replica.level());
            entry.push(marker);
            self.roster.count_in(marker);
            self.roster.count_out(replica);
            if entry.present().next().is_none() {
                let worker_name = self.roster.members[&worker].peer.name.clone();
                self.report_loss(key, &worker_name, MISSING_REASON);
            }
            self.record_block(key);
        } else if !replica.is_persistent() && !was_trimmed {
            entry.push(Copy::new(replica.slot(), replica.level(), None, false));
        } else {
            self.roster.count_out(replica);
            if replica.is_persistent() && !is_hidden {
                self.record_block(key);
            }
        }
        self.emit_replica_event(key, worker, None);
        self.assess(key);
    }

    /// Resolves the replicas of `key` whose worker is removed, is down, or has not reported them.
    /// Returns whether the journaled form of the entry has changed.
    pub(super) fn resolve_stale_replicas(&mut self, key: &BlockKey) -> bool {
        let mut has_changed = false;
        while let Some(entry) = self.directory.get_mut(key)
            && let Some(replica) = entry.take(|&replica| self.roster.is_stale(replica))
        {
            let holder = self.roster.holder(replica);
            let worker_name = self.roster.get_worker_name(replica).to_owned();
            let reason = match self.roster.get_slot_state(replica) {
                SlotState::Removed => "its worker was forgotten",
                SlotState::Retired(permitted_loss)
                    if replica.is_persistent() && !permitted_loss.includes(replica) =>
                {
                    let missing = Copy::new_missing(
                        holder.expect("a retired slot has a worker").slot(),
                        replica.level(),
                    );
                    entry.push(missing);
                    self.roster.count_in(missing);
                    if replica.is_missing() { "" } else { MISSING_REASON }
                }
                SlotState::Retired(PermittedLoss::Any) => "",
                SlotState::Retired(PermittedLoss::Unsynced) => {
                    "its machine stopped before it was synced to disk"
                }
                SlotState::Retired(_) => "it was only in the memory of a worker that has restarted",
                SlotState::Current => {
                    let holder = holder.expect("a current slot has a worker");
                    if holder.record.flushed.is_none() && replica.placement().is_some() {
                        self.detached_blocks
                            .insert(key.clone(), (holder.peer.id, entry.generation));
                    }
                    "it was only in the memory of a worker that is down"
                }
            };
            let was_stored = replica.placement().is_some() || replica.is_missing();
            if !reason.is_empty() && was_stored && entry.expiry > self.cluster_time {
                self.report_loss(key, &worker_name, reason);
            }
            self.roster.count_out(replica);
            has_changed |= replica.is_persistent();
        }
        has_changed
    }

    pub(super) fn report_loss(&mut self, key: &BlockKey, worker_name: &str, reason: &str) {
        self.loss_warnings.warn(key, worker_name, reason);
        self.note(
            IncidentKind::Lost,
            worker_name,
            Some(Selector::Block(key.clone())),
            reason.to_owned(),
        );
    }

    /// Removes `key` from the index without a journal entry or events.
    pub(super) fn remove_index_entry(&mut self, key: &BlockKey) -> Option<Entry> {
        let entry = self.directory.remove(key)?;
        entry.copies().iter().for_each(|&replica| self.roster.count_out(replica));
        Some(entry)
    }

    /// Removes `key` from the index, and returns the workers that held it. The caller journals that.
    pub(super) fn drop_entry(&mut self, key: &BlockKey) -> Vec<u64> {
        let Some(entry) = self.directory.get(key) else { return Vec::new() };
        let holders =
            Vec::from_iter(entry.present().filter_map(|replica| self.roster.owner(replica)));
        if entry.expiry != Timestamp::NEVER {
            self.expiring.remove(&(entry.expiry, key.clone()));
        }
        self.remove_index_entry(key);
        holders.iter().for_each(|&worker| self.emit_replica_event(key, worker, None));
        self.settle(key);
        self.shuffles.note_change(key);
        holders
    }

    fn emit_replica_event(&mut self, key: &BlockKey, worker: u64, placement: Option<Placement>) {
        self.effects.tell(|| {
            let worker =
                self.roster.members.get(&worker).map_or_default(|member| member.peer.name.clone());
            Event::BlockChanged { key: key.clone(), worker, placement }
        });
    }
}

const MISSING_REASON: &str =
    "it is missing from the worker's directories, which may be empty, outdated or corrupt";
