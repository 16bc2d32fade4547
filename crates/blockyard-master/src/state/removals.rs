//! Removals. Each goes to every worker, and is kept until all have stored it.
//!
//! A delete is finished when it is durable, and every worker that could serve one of its blocks has
//! applied it or is fenced. A delete that changes nothing else in the journal is also durable once
//! every worker has stored it. A fenced worker serves nothing until it has applied all deletes.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::task::Poll;

use blockyard_core::{
    BlockKey, Durability, Error, ErrorKind, Family, IncidentKind, Result, Selector,
};
use blockyard_net::CallId;
use blockyard_net::messages::{CallRecord, JournalEntry, Removal};
use foldhash::HashSet;

use super::State;
use crate::directory::Entry;
use crate::roster::Member;

const MAX_REMOVALS_PER_ORDER: usize = 1024;

#[derive(Default)]
pub(super) struct Removals {
    /// Each one's selector, and the generation that it spares.
    kept: BTreeMap<u64, (Selector, u64)>,
    unfinished: BTreeMap<u64, Unfinished>,
    /// The journal's place of the last worker to be forgotten. A next run that lacks that would take the
    /// worker back.
    pub(super) forgetting_mark: u64,
}

struct Unfinished {
    selector: Selector,
    waits_for: HashSet<u64>,
    /// The blocks and generations to delete from the external store.
    objects: Vec<(BlockKey, u64)>,
    /// Its place in the journal.
    mark: u64,
    /// The journal index that has to be synced even if every worker has stored the delete.
    sync_mark: u64,
    /// The journal index that has to be written even if every worker has stored the delete.
    write_mark: u64,
    /// Whether it only removes replicas that a block of the same content has replaced.
    is_replacement: bool,
    /// Why the last attempt to delete `objects` has failed.
    object_error: Option<Error>,
}

fn message((&number, (selector, below)): (&u64, &(Selector, u64))) -> Removal {
    Removal { number, selector: selector.into(), below: *below }
}

fn create_entry(removal: Removal, unfinished: Option<&Unfinished>) -> JournalEntry {
    let awaited_workers =
        unfinished.map_or_default(|unfinished| unfinished.waits_for.iter().copied().collect());
    JournalEntry { removal: Some(removal), awaited_workers, ..JournalEntry::default() }
}

impl Removals {
    /// Returns how many deletes wait only for the external store, and have not failed.
    pub(super) fn count_progressing(&self) -> usize {
        self.unfinished
            .values()
            .filter(|removal| removal.waits_for.is_empty() && removal.object_error.is_none())
            .count()
    }

    pub(super) fn count_kept(&self) -> usize {
        self.kept.len()
    }

    pub(super) fn get_last_number(&self) -> u64 {
        self.kept.keys().next_back().copied().unwrap_or(0)
    }

    /// Drops the deletes up to `number`.
    pub(super) fn trim(&mut self, number: u64) {
        self.kept = self.kept.split_off(&(number + 1));
    }

    pub(super) fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Adds a replayed delete, which is unfinished until `awaited_workers` have applied it.
    pub(super) fn restore(&mut self, removal: &Removal, awaited_workers: Vec<u64>) -> Result<()> {
        let selector = removal.selector.checked()?;
        self.kept.insert(removal.number, (selector.clone(), removal.below));
        if !awaited_workers.is_empty() {
            let unfinished = Unfinished {
                selector,
                waits_for: awaited_workers.into_iter().collect(),
                objects: Vec::new(),
                mark: 0,
                sync_mark: 0,
                write_mark: 0,
                is_replacement: removal.below < removal.number,
                object_error: None,
            };
            self.unfinished.insert(removal.number, unfinished);
        }
        Ok(())
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = JournalEntry> {
        self.kept.iter().map(|kept| create_entry(message(kept), self.unfinished.get(kept.0)))
    }

    /// The next removals for a worker, and whether there are more.
    pub(super) fn after(&self, applied: u64) -> (Vec<Removal>, bool) {
        let mut later = self.kept.range((Excluded(applied), Unbounded));
        (later.by_ref().take(MAX_REMOVALS_PER_ORDER).map(message).collect(), later.next().is_some())
    }

    /// Whether a copy is removed by one that came after `applied`.
    pub(super) fn covers(&self, key: &BlockKey, generation: u64, applied: u64) -> bool {
        let mut later = self.kept.range((Excluded(applied), Unbounded));
        later.any(|(_, (selector, below))| generation < *below && selector.matches(key))
    }

    /// Returns the number of an unfinished delete that a put of `key` has to wait for.
    pub(super) fn find_blocking_delete(&self, key: &BlockKey) -> Option<u64> {
        let mut unfinished = self.unfinished.iter();
        unfinished
            .find(|(_, removal)| !removal.is_replacement && removal.selector.matches(key))
            .map(|(&number, _)| number)
    }
}

impl State {
    /// Starts a removal, once the directory can tell what it removes. It gives the number to ask
    /// [`State::is_removed`] about, and how many blocks there were.
    pub(crate) fn remove(
        &mut self,
        selector: &Selector,
        generation: Option<u64>,
        call: Option<CallId>,
    ) -> Poll<Result<(u64, u64)>> {
        self.check_directory()?;
        if let Some(error) = self.external.get_failure().filter(|_| self.external.is_importing()) {
            return Poll::Ready(Err(error));
        }
        let previous_result = call.and_then(|call| self.recent_calls.get_result(call));
        let (number, deleted_count) = match previous_result {
            Some(result) => result,
            None => std::task::ready!(self.start_removal(selector, generation)),
        };
        // A delete that has done nothing may as well be done by its retry.
        if let Some(call) = call.filter(|call| call.repeated || number > 0) {
            let call = CallRecord { call, delete_number: Some(number), deleted_count };
            self.recent_calls.insert(call, self.cluster_time);
            self.record_lazily(JournalEntry { call: Some(call), ..Default::default() });
        }
        Poll::Ready(Ok((number, deleted_count)))
    }

    fn start_removal(&mut self, selector: &Selector, generation: Option<u64>) -> Poll<(u64, u64)> {
        let members = self.roster.members.values();
        if self.external.is_importing()
            || !self.workers_ready
                && members.clone().any(|member| !member.complete && !member.is_down())
        {
            return Poll::Pending;
        }
        if let (Selector::Block(key), Some(generation)) = (selector, generation)
            && self.describe(key, false).is_none_or(|block| block.generation != generation)
        {
            return Poll::Ready((0, 0));
        }
        if let Selector::Block(key) = selector
            && self.directory.get(key).is_none()
            && !self.claims.contains_key(key)
            && self.removals.find_blocking_delete(key).is_none()
            && self.check_absence(key).is_ok()
            && !self.external.needs_delete_log()
            && self.repair.workers_busy_with(selector).next().is_none()
            && members.clone().all(|member| member.peer.ready)
        {
            return Poll::Ready((0, 0));
        }
        self.recent_calls.record_delete_time(selector, self.cluster_time);
        let (number, count) = self.remove_below(selector.clone(), None);
        if count > 0 {
            let reason = match selector {
                Selector::Block(_) => "a client has removed it".to_owned(),
                _ => format!("a client has removed its blocks, {count} in all"),
            };
            self.note(IncidentKind::Removed, "", Some(selector.clone()), reason);
        }
        Poll::Ready((number, count))
    }

    /// Whether no worker can serve the blocks of this removal any more, whatever happens.
    pub(crate) fn is_removed(&self, number: u64) -> bool {
        !self.removals.unfinished.contains_key(&number)
    }

    /// Removes the generations of `key` before `generation`, which replaces them.
    pub(super) fn replace_generation(&mut self, key: &BlockKey, generation: u64) {
        let own_claim = self
            .claims
            .extract_if(|other, claim| other == key && claim.generation == generation)
            .next();
        let (number, _) = self.remove_below(Selector::Block(key.clone()), Some(generation));
        if let Some((key, claim)) = own_claim {
            self.removals
                .unfinished
                .entry(number)
                .and_modify(|removal| removal.is_replacement = true);
            self.claims.insert(key, claim);
        }
    }

    /// Returns whether only a sync of the journal keeps a restarted master from listing a deleted `entry`.
    /// A power cut excuses the absence of an unsynced replica on the master's own machine.
    fn needs_synced_delete(&self, entry: &Entry) -> bool {
        entry.copies().iter().filter(|replica| replica.is_persistent()).any(|&replica| {
            replica.is_missing()
                || replica.level().durability() >= Durability::Synced
                || self.roster.holder(replica).is_none_or(|member| !member.record.colocated)
        })
    }

    /// Deletes the generations before `below`, or else all so far. Returns the delete's number and the
    /// number of visible blocks that it removes.
    pub(super) fn remove_below(&mut self, selector: Selector, below: Option<u64>) -> (u64, u64) {
        let number = self.next_number();
        let mut count = 0;
        let mut objects = Vec::new();
        let mut waits_for = HashSet::from_iter(self.repair.workers_busy_with(&selector));
        // Any reader of a broadcast may be taking a replica, unknown to the master.
        let mut may_be_anywhere = false;
        let mut needs_sync = self.end_registrations(&selector);
        let mut needs_write = false;
        let mut oldest_generation = u64::MAX;
        for key in self.directory.select(&selector) {
            let Some(entry) = self.directory.get(&key) else { continue };
            may_be_anywhere |= matches!(key.id.family(), Some(Family::Broadcast(_)));
            needs_sync |= self.needs_synced_delete(entry);
            needs_write |= entry.is_persistent();
            oldest_generation = oldest_generation.min(entry.generation);
            count += u64::from(self.is_visible(&key.app, &key.id, entry));
            objects.extend(entry.may_be_external().then(|| (key.clone(), entry.generation)));
            waits_for.extend(self.drop_entry(&key));
        }
        if let Selector::Block(key) = &selector {
            let generations = self.external.take_unreadable(key);
            count = count.max(u64::from(!generations.is_empty()));
            objects.extend(generations.into_iter().map(|generation| (key.clone(), generation)));
        }
        // The replicas of a put may be on their way to any worker.
        for (key, claim) in Vec::from_iter(self.claims.extract_if(|key, _| selector.matches(key))) {
            may_be_anywhere = true;
            oldest_generation = oldest_generation.min(claim.generation);
            self.external.note_interrupted_write();
            objects.extend(self.external.url.is_some().then_some((key, claim.generation)));
        }
        self.remove_write_intents(&selector, below.unwrap_or(number));
        let may_hold_unlisted = |member: &&Member| {
            let is_unreported = !member.complete;
            let may_be_older = member.connected || oldest_generation <= member.disconnect_number;
            (may_be_anywhere || is_unreported) && may_be_older
                || !member.has_reported
                    && (member.record.has_volatile_replicas || member.record.importing)
        };
        waits_for.extend(
            self.roster.members.values().filter(may_hold_unlisted).map(|member| member.peer.id),
        );

        let mark = self.log.get_last_index() + 1;
        let mut sync_mark = if needs_sync { mark } else { 0 };
        let mut write_mark = if needs_write { mark } else { 0 };
        for earlier in
            self.removals.unfinished.values().filter(|earlier| earlier.selector.overlaps(&selector))
        {
            waits_for.extend(&earlier.waits_for);
            objects.extend(earlier.objects.iter().cloned());
            sync_mark = sync_mark.max(earlier.sync_mark);
            write_mark = write_mark.max(earlier.write_mark);
        }
        objects.sort_unstable();
        objects.dedup();

        let kept = (selector.clone(), below.unwrap_or(number));

        let removal = Unfinished {
            selector,
            waits_for,
            objects,
            mark,
            sync_mark,
            write_mark,
            is_replacement: false,
            object_error: None,
        };
        self.record(create_entry(message((&number, &kept)), Some(&removal)));
        self.removals.kept.insert(number, kept);
        self.removals.unfinished.insert(number, removal);
        (self.effects.orders, self.effects.progress) = (true, true);
        (number, count)
    }

    /// Returns the first delete after `previous_number` whose objects can be deleted now, with those.
    /// With `is_retry`, it looks at the deletes that have failed, and otherwise at the others.
    pub(crate) fn find_due_objects(
        &self,
        is_retry: bool,
        previous_number: u64,
    ) -> Option<(u64, Vec<(BlockKey, u64)>)> {
        let (number, removal) =
            self.removals.unfinished.range(previous_number + 1..).find(|(_, removal)| {
                !removal.objects.is_empty()
                    && removal.object_error.is_some() == is_retry
                    && removal.waits_for.is_empty()
                    && removal.mark <= self.log.get_synced().index
            })?;
        Some((*number, removal.objects.clone()))
    }

    pub(crate) fn finish_object_delete(&mut self, number: u64, result: Result<()>) {
        if let Some(removal) = self.removals.unfinished.get_mut(&number) {
            match result {
                Ok(()) => removal.objects.clear(),
                Err(error) if removal.object_error.is_some() => removal.object_error = Some(error),
                Err(error) => tracing::warn!("{}", removal.object_error.insert(error)),
            }
        }
        self.review_removals();
    }

    /// Returns why the delete `number` cannot finish before an operator or another system acts.
    pub(crate) fn get_delete_error(&self, number: u64) -> Option<Error> {
        let removal = self.removals.unfinished.get(&number)?;
        let mut workers =
            removal.waits_for.iter().filter_map(|worker| self.roster.members.get(worker));
        let is_blocking =
            |member: &&Member| member.peer.lost && member.is_in_doubt() && !self.is_starting;
        let error = match workers.find(is_blocking) {
            Some(Member { peer, .. }) => ErrorKind::Unavailable.because(format!(
                "worker {0:?} may still serve the block, because most workers are unreachable; \
                 start them or, if they have stopped for good, run `blockyard forget {0}`",
                peer.name
            )),
            None if removal.objects.is_empty() => return None,
            None => {
                removal.object_error.clone().or_else(|| self.external.ownership_error.clone())?
            }
        };
        Some(error.context(format_args!(
            "the removal of {} is recorded, and is tried again",
            removal.selector
        )))
    }

    pub(super) fn review_removals(&mut self) {
        let members = &self.roster.members;
        let Removals { kept, unfinished, forgetting_mark } = &mut self.removals;
        let stored_by_all =
            members.values().map(|member| member.stored).min().unwrap_or(self.counter);
        let synced_index = self.log.get_synced().index;
        unfinished.retain(|&number, removal| {
            removal.waits_for.retain(|worker| {
                members.get(worker).is_some_and(|member| member.may_serve_deleted(number))
            });
            let is_durable = removal.mark <= synced_index
                || number <= stored_by_all
                    && removal.sync_mark.max(*forgetting_mark) <= synced_index
                    && removal.write_mark <= self.log.get_written_index();
            !(is_durable && removal.waits_for.is_empty() && removal.objects.is_empty())
        });
        self.effects.progress = true;

        let Some(&oldest) = kept.keys().next() else { return };
        let applied = if self.external.needs_delete_log() { 0 } else { stored_by_all };
        if oldest <= applied {
            self.removals.trim(applied);
            self.record_lazily(JournalEntry { applied, ..JournalEntry::default() });
        }
    }
}
