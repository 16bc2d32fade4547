//! Write locks: one put of a name at a time in the whole cluster.

use std::task::Poll;

use blockyard_core::{BlockKey, Durability, ErrorKind, Result, Selector, Timestamp};
use blockyard_net::CallId;
use blockyard_net::messages::{
    CallRecord, Claim, Claimed, Commit, EXTERNAL_HOLDER, JournalEntry, Receipt, WriteIntent,
};

use super::{Registration, State};
use crate::directory::Copy;

pub(super) struct OpenClaim {
    number: u64,
    worker: u64,
    pub(super) generation: u64,
    /// Whether the put creates a block, which is not visible before the commit.
    pub(super) is_new: bool,
    /// The size of the block that had the name, which counts against the quota even if it goes meanwhile.
    pub(super) existing_size: u64,
    call: Option<CallId>,
    /// The journal index of the write intent, or 0.
    intent_index: u64,
}

/// What has to happen before the response to a commit is sent.
#[derive(Default)]
pub(crate) struct CommitBarrier {
    /// The delete that undoes a failed put.
    pub(crate) delete_number: Option<u64>,
    /// Whether all journal entries so far have to be written.
    pub(crate) needs_write: bool,
    /// The journal index that has to be synced, or 0.
    pub(crate) sync_index: u64,
}

impl State {
    /// Grants the write lock of `key`, once no other put or delete uses the name.
    pub(crate) fn claim(
        &mut self,
        by: Registration,
        key: &BlockKey,
        request: &Claim,
    ) -> Poll<Result<Claimed>> {
        self.member(by)?;
        std::task::ready!(self.poll_directory())?;
        let existing = self.describe(key, true);
        // An object that has yet to be listed may expire later than the known replicas.
        let has_ttl = existing.as_ref().is_some_and(|block| block.expires_at() != Timestamp::NEVER);
        if existing.is_none() && !self.ready
            || has_ttl && self.external.is_importing()
            || self.claims.contains_key(key)
            || self.is_in_transition(key)
        {
            return Poll::Pending;
        }
        if let Some(number) = self.removals.find_blocking_delete(key) {
            return self
                .get_delete_error(number)
                .map_or(Poll::Pending, |error| Poll::Ready(Err(error)));
        }
        if let Some(error) = self.log.get_error().filter(|_| request.persistent) {
            return Poll::Ready(Err(error.clone()));
        }
        if existing.is_none() {
            self.check_absence(key)?;
            if let Some(call) = request.call {
                self.recent_calls.check_put(call, key, request.persistent, self.cluster_time)?;
            }
        }
        // A worker whose clock lags must not serve the old block once there is a new one.
        if self.directory.get(key).is_some_and(|entry| self.has_expired(entry)) {
            self.remove_below(Selector::Block(key.clone()), None);
            return Poll::Pending;
        }

        let quota = self.quota_of(&key.app).filter(|_| existing.is_none());
        let number = self.next_number();
        let existing_generation = existing.as_ref().map(|block| block.generation);
        let generation = existing_generation
            .filter(|_| existing_generation != request.replaced_generation)
            .unwrap_or(number);
        let mut intent_index = 0;
        if existing.is_none() {
            if !self.detached_blocks.is_empty() {
                self.detached_blocks.remove(key);
            }
            if request.persistent {
                let synced_in_boot = request.synced.then_some(self.boot_id);
                let intent = WriteIntent {
                    key: request.key.clone(),
                    generation,
                    worker: by.worker,
                    synced_in_boot,
                };
                self.write_intents.insert(key.clone(), intent.clone());
                intent_index = self.record_lazily(JournalEntry {
                    write_intent: Some(intent),
                    ..Default::default()
                });
            }
        }
        let claim = OpenClaim {
            number,
            worker: by.worker,
            generation,
            is_new: existing.is_none(),
            existing_size: existing.as_ref().map_or(0, |block| block.size),
            call: request.call,
            intent_index,
        };
        self.claims.insert(key.clone(), claim);
        let external_error =
            self.external.ownership_error.as_ref().map(|error| error.message().to_owned());
        Poll::Ready(Ok(Claimed {
            number,
            existing,
            epoch: self.epoch,
            quota,
            busy: false,
            external_error,
        }))
    }

    /// Returns a current fencing token for the write lock or replication task `number` of `key`.
    pub(crate) fn refresh_token(&self, key: &BlockKey, number: u64) -> Result<u64> {
        let is_active = self.claims.get(key).is_some_and(|claim| claim.number == number)
            || self.repair.is_task_active(key, number);
        is_active.then_some(self.counter).ok_or_else(|| {
            ErrorKind::Unavailable
                .because(format!("the write lock of {key} has ended, by a delete or a disconnect"))
        })
    }

    /// Ends the write lock `number` of `key`, and adds the replicas in `commit` to the index.
    pub(crate) fn commit(
        &mut self,
        key: &BlockKey,
        number: u64,
        commit: &Commit,
    ) -> (Result<()>, CommitBarrier) {
        let index_before = self.log.get_last_index();
        let result = self.add_committed_replicas(key, number, commit);
        if result.is_err() || commit.undo {
            return (
                result,
                CommitBarrier { delete_number: self.abandon(key, number), ..Default::default() },
            );
        }
        let claim = self.claims.remove(key).expect("the lock was checked above");
        // The first `MEMORY_ONLY` replica of a worker is journaled.
        let mut barrier = CommitBarrier {
            needs_write: self.log.get_last_index() > index_before,
            ..Default::default()
        };
        let entry = self.directory.get(key);
        let has_taken_effect = !commit.receipts.is_empty() || !claim.is_new && entry.is_some();
        let durability =
            entry.filter(|_| has_taken_effect).map(|entry| match entry.is_external() {
                true => Durability::External,
                false => entry.level().durability(),
            });
        let is_persistent = durability > Some(Durability::Disposable);
        if claim.intent_index > 0 || claim.is_new && is_persistent {
            self.record_block(key);
        }
        if let Some(call) = claim.call.filter(|_| has_taken_effect) {
            let call = CallRecord { call, delete_number: None, deleted_count: 0 };
            self.recent_calls.insert(call, self.cluster_time);
            if is_persistent {
                self.record_lazily(JournalEntry { call: Some(call), ..Default::default() });
            }
        }
        let is_colocated = |receipt: &Receipt| {
            self.roster.members.get(&receipt.worker).is_some_and(|member| member.record.colocated)
        };
        match durability {
            None | Some(Durability::Disposable) => {}
            // A kill that loses the entry also ends the process that has the block in memory.
            Some(Durability::Spillable)
                if claim.is_new && commit.receipts.iter().all(is_colocated) => {}
            Some(Durability::Spillable | Durability::Written) if claim.is_new => {
                barrier.needs_write = true
            }
            Some(Durability::Synced) if claim.is_new => {
                barrier.needs_write = true;
                barrier.sync_index = claim.intent_index;
            }
            // No write intent stands for an object or for a change to an existing block.
            Some(_) => barrier.sync_index = self.log.get_last_index(),
        }
        self.end_claim(key);
        (result, barrier)
    }

    fn add_committed_replicas(
        &mut self,
        key: &BlockKey,
        number: u64,
        commit: &Commit,
    ) -> Result<()> {
        if self.claims.get(key).is_none_or(|claim| claim.number != number) {
            return Err(ErrorKind::Unavailable.because(format!(
                "{key} was removed during the put, or the put's worker lost touch with the master"
            )));
        }
        self.check_directory()?;
        if let Some(receipt) = commit.receipts.first().filter(|_| self.is_hidden(key)) {
            self.check_quota(key, receipt.copy.size)?;
        }
        for &Receipt { worker, registration, position, copy } in &commit.receipts {
            match self.roster.members.get_mut(&worker) {
                Some(member) if member.registration == Some(registration) => {
                    // Otherwise the worker has already reported a later state of the replica.
                    if member.through < position {
                        member.awaited.insert(key.clone(), position);
                        self.add_replica(worker, key, copy)?;
                    }
                }
                None if worker != EXTERNAL_HOLDER => {}
                // If a worker that has lost its registration lacks the replica, a read finds that out.
                _ => drop(self.add_replica(worker, key, copy)?),
            }
        }
        Ok(())
    }

    /// Ends a write lock without a commit. For a new block, it returns the number of the delete that
    /// removes whatever replicas the put has left.
    pub(crate) fn abandon(&mut self, key: &BlockKey, number: u64) -> Option<u64> {
        let claim = self.claims.get(key).filter(|claim| claim.number == number)?;
        let is_new = claim.is_new;
        self.roster.members.entry(claim.worker).and_modify(|member| member.had_write_locks = true);
        self.external.note_interrupted_write();
        if is_new {
            return Some(self.remove_below(Selector::Block(key.clone()), None).0);
        }
        if let Some(entry) = self
            .directory
            .get_mut(key)
            .filter(|entry| self.external.url.is_some() && !entry.may_be_external())
        {
            let possible_object = Copy::new(Copy::EXTERNAL, entry.level(), None, false);
            entry.push(possible_object);
            self.roster.count_in(possible_object);
        }
        self.end_claim(key);
        None
    }

    fn end_claim(&mut self, key: &BlockKey) {
        self.claims.remove(key);
        self.effects.progress = true;
        self.assess(key);
    }

    pub(super) fn end_claims_of(&mut self, worker: u64) {
        let claims = self.claims.iter().filter(|(_, claim)| claim.worker == worker);
        for (key, number) in Vec::from_iter(claims.map(|(key, claim)| (key.clone(), claim.number)))
        {
            self.abandon(&key, number);
        }
    }
}
