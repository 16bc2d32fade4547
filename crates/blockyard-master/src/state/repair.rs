//! Bringing each block to the copies that its level asks for: after a fault, and for a drain.
//!
//! A block has one task at a time. A worker is either told to fetch a copy, or to delete its own once
//! it has found the others intact.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use blockyard_core::{BlockKey, Family, Selector, StorageLevel};
use blockyard_net::messages::{Coded, Outcome, Peer, Task};
use foldhash::HashMap;

use super::State;
use super::queries::holder;
use crate::directory::{Copy, Entry};
use crate::placement::Placer;
use crate::roster::{Member, Roster};

/// How many blocks one call looks at, so that other calls are answered in between.
const SWEEP_SLICE: usize = 20_000;
const PLAN_SLICE: usize = 4096;
/// What one worker may be asked to do at a time.
const MAX_TASKS: usize = 128;
const MAX_TASK_BYTES: u64 = 8 << 20;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(64);

#[derive(Default)]
pub(super) struct Repair {
    /// The blocks that need a task, each with whether it is short of copies.
    unsettled: BTreeMap<BlockKey, bool>,
    pub(super) short: u64,
    planned_to: Option<BlockKey>,
    /// How many blocks planning has still to look at before it can rest.
    unplanned: usize,
    /// How far a pass over the whole directory has come.
    sweep: Option<Option<BlockKey>>,
    sweep_again: bool,
    running: HashMap<BlockKey, Running>,
    keys_by_task: HashMap<u64, BlockKey>,
    /// The number and the bytes of each worker's tasks.
    loads: HashMap<u64, (usize, u64)>,
    setbacks: HashMap<BlockKey, Setback>,
    last_failure: Option<String>,
}

struct Running {
    worker: u64,
    size: u64,
    trim: bool,
}

/// The workers that have failed at a block's tasks, and are not asked again for a while.
struct Setback {
    workers: Vec<u64>,
    until: Instant,
    pause: Duration,
}

/// A block's copies on workers that are not lost.
struct Census<'a> {
    level: StorageLevel,
    wanted: usize,
    /// Those that count: intact, at the block's level and expiry, and staying.
    good: Vec<(Copy, &'a Member)>,
    others: Vec<(Copy, &'a Member)>,
    /// How many of the others would count if their workers were not draining.
    leaving: usize,
    external: bool,
}

impl<'a> Census<'a> {
    fn of(entry: &'a Entry, roster: &'a Roster) -> Self {
        let level = entry.level();
        let evicted = entry.copies().iter().filter(|it| {
            it.placement().is_none()
                && !it.is_missing()
                && it.level() == level
                && it.slot() != Copy::EXTERNAL
        });
        let wanted = usize::from(level.copies()).saturating_sub(evicted.count()).max(1);
        let sound = |copy: Copy| {
            !copy.damaged() && !copy.is_short_lived() && copy.level().merge(level) == copy.level()
        };
        let reachable = roster.holders(entry).filter(|(_, member)| !member.peer.lost);
        let (good, others): (Vec<_>, Vec<_>) =
            reachable.partition(|(copy, member)| sound(*copy) && !member.peer.draining);
        let leaving = others.iter().filter(|(copy, _)| sound(*copy)).count();
        Self { level, wanted, good, others, leaving, external: entry.is_external() }
    }

    fn has_enough_replicas(&self) -> bool {
        self.external || self.good.len() + self.leaving >= self.wanted
    }

    /// `None` if it needs no task, and else whether it is short of copies.
    fn need(&self, key: &BlockKey) -> Option<bool> {
        if self.external {
            return (!self.others.is_empty()).then_some(false);
        }
        // The readers of a broadcast keep their copies, as sources for the others.
        let extra =
            self.good.len() > self.wanted && !matches!(key.id.family(), Some(Family::Broadcast(_)));
        let needy = extra || self.good.len() < self.wanted || !self.others.is_empty();
        needy.then_some(!self.has_enough_replicas())
    }
}

impl Repair {
    pub(super) fn workers_busy_with(&self, selector: &Selector) -> impl Iterator<Item = u64> {
        self.running.iter().filter(|(key, _)| selector.matches(key)).map(|(_, task)| task.worker)
    }

    pub(super) fn is_task_active(&self, key: &BlockKey, task: u64) -> bool {
        self.keys_by_task.get(&task) == Some(key)
    }

    fn end(&mut self, task: u64) -> Option<(BlockKey, Running)> {
        let (key, running) = self.running.remove_entry(&self.keys_by_task.remove(&task)?)?;
        let (tasks, bytes) = self.loads.entry(running.worker).or_default();
        (*tasks, *bytes) = (*tasks - 1, *bytes - running.size);
        Some((key, running))
    }
}

impl State {
    /// Returns whether the index is complete enough to repair, trim and expire blocks.
    pub(super) fn can_repair(&self) -> bool {
        self.workers_ready && !self.external.is_importing() && self.is_directory_trusted()
    }

    /// Resolves a block's stale replicas, and notes what the block needs.
    pub(super) fn assess(&mut self, key: &BlockKey) {
        self.shuffles.note_change(key);
        let mut has_changed = self.resolve_stale_replicas(key);
        let Some(entry) = self.directory.get_mut(key) else { return };
        if entry.list_missing().next().is_some()
            && Census::of(entry, &self.roster).has_enough_replicas()
        {
            while let Some(marker) = entry.take(|replica| replica.is_missing()) {
                self.roster.count_out(marker);
            }
            has_changed = true;
        }
        if !self.roster.is_held(entry) {
            self.drop_entry(key);
        }
        if has_changed && !self.is_hidden(key) {
            self.record_block(key);
        }
        if let Some(entry) = self.directory.get(key).filter(|_| !self.claims.contains_key(key)) {
            let (need, expiry) = (Census::of(entry, &self.roster).need(key), entry.expiry);
            if need.is_some() || entry.may_be_external() {
                self.watch_expiry(key, expiry);
            }
            let Some(short) = need.filter(|_| expiry > self.cluster_time) else {
                return self.settle(key);
            };
            let before = self.repair.unsettled.insert(key.clone(), short);
            self.repair.short =
                self.repair.short + u64::from(short) - u64::from(before == Some(true));
            self.plan_again();
        }
    }

    pub(super) fn settle(&mut self, key: &BlockKey) {
        if let Some(short) = self.repair.unsettled.remove(key) {
            self.repair.short -= u64::from(short);
            self.repair.setbacks.remove(key);
        }
    }

    /// Assesses every block. A small directory is done before this returns.
    pub(super) fn start_sweep(&mut self) {
        self.repair.sweep_again = self.repair.sweep.is_some();
        if !self.repair.sweep_again {
            self.repair.sweep = Some(None);
            self.sweep();
        }
        self.effects.work = true;
    }

    fn sweep(&mut self) {
        let Some(after) = self.repair.sweep.take() else { return };
        let (mut affected, mut last, mut seen) = (Vec::new(), None, 0);
        for (app, id, entry) in self.directory.all_after(after.as_ref()).take(SWEEP_SLICE) {
            let key = BlockKey { app: app.clone(), id: id.clone() };
            let in_service = |&copy: &Copy| {
                !self.roster.is_stale(copy)
                    && !copy.is_missing()
                    && self
                        .roster
                        .holder(copy)
                        .is_some_and(|member| !member.peer.lost && !member.peer.draining)
            };
            let plain = entry.copies().len() == usize::from(entry.level().copies())
                && entry.copies().iter().all(in_service);
            if !plain || self.repair.unsettled.contains_key(&key) {
                affected.push(key.clone());
            }
            (last, seen) = (Some(key), seen + 1);
        }
        affected.iter().for_each(|key| self.assess(key));
        if seen == SWEEP_SLICE {
            self.repair.sweep = Some(last);
        } else if std::mem::take(&mut self.repair.sweep_again) {
            self.repair.sweep = Some(None);
        }
    }

    pub(super) fn plan_again(&mut self) {
        self.repair.unplanned = self.repair.unsettled.len();
        self.effects.work |= self.repair.unplanned > 0;
    }

    /// Does a slice of sweeping and planning, and says whether there is more.
    pub fn work(&mut self) -> bool {
        self.sweep();
        let more_to_expire = self.expire_blocks();
        // Until all have reported, a block may only seem to be short.
        let slice = if self.can_repair() { PLAN_SLICE.min(self.repair.unplanned) } else { 0 };
        // Choosing a worker costs in proportion to their number.
        let slice = slice.min(64 * PLAN_SLICE / self.roster.members.len().max(1));
        let Repair { unsettled, planned_to, .. } = &self.repair;
        let rest = unsettled.range((planned_to.as_ref().map_or(Unbounded, Excluded), Unbounded));
        let keys = Vec::from_iter(rest.chain(unsettled).take(slice).map(|(key, _)| key.clone()));
        keys.iter().for_each(|key| self.plan(key));
        self.repair.unplanned -= slice;
        self.repair.planned_to = keys.last().cloned().or(self.repair.planned_to.take());
        more_to_expire || self.repair.sweep.is_some() || slice > 0 && self.repair.unplanned > 0
    }

    fn plan(&mut self, key: &BlockKey) {
        if self.repair.running.contains_key(key) || self.claims.contains_key(key) {
            return;
        }
        let Some((worker, size, mut task)) = self.choose_task(key) else { return };
        let (tasks, bytes) = self.repair.loads.entry(worker).or_default();
        if *tasks >= MAX_TASKS || *bytes >= MAX_TASK_BYTES {
            return;
        }
        (*tasks, *bytes) = (*tasks + 1, *bytes + size);
        task.number = self.next_number();
        self.repair.running.insert(key.clone(), Running { worker, size, trim: task.trim });
        self.repair.keys_by_task.insert(task.number, key.clone());
        self.roster.members.entry(worker).and_modify(|member| member.unsent_tasks.push(task));
        self.effects.orders = true;
    }

    fn choose_task(&self, key: &BlockKey) -> Option<(u64, u64, Task)> {
        let entry = self.directory.get(key).filter(|entry| !self.has_expired(entry))?;
        let census = Census::of(entry, &self.roster);
        census.need(key)?;
        let Census { level, wanted, good, others, .. } = &census;
        let failed = self.repair.setbacks.get(key).map_or(&[][..], |setback| &setback.workers);
        let usable = |peer: &&Peer| peer.ready && !failed.contains(&peer.id);
        let (good_peers, other_peers) = (peers_of(good), peers_of(others));

        let (generation, level, expiry) =
            (entry.generation, level.code(), entry.expiry.expiry_code());
        let task = Task { key: key.into(), generation, level, expiry, ..Task::default() };
        let takes = |peer: &&Peer| usable(peer) && peer.takes_copies();
        let all = self.roster.members.values().map(|member| &member.peer);
        // For a draining worker, the external store is the last resort.
        let stranded = || {
            good.len() < *wanted
                && !all.clone().filter(takes).any(|it| good_peers.clone().all(|good| good != it))
        };
        if census.external || self.external.url.is_some() && stranded() {
            let mover = other_peers.filter(usable).find(|peer| census.external || peer.draining)?;
            return Some((mover.id, entry.size, Task { export: true, ..task }));
        }
        let trim = good.len() >= *wanted;
        let (worker, holders) = if trim {
            // The first copy stays, and the others as placement would have chosen them.
            let ready = good_peers.filter(|peer| peer.ready);
            let mut keepers = Vec::from_iter(ready.clone().take(1));
            let mut placer = Placer::new(key, keepers.clone());
            keepers.extend(std::iter::from_fn(|| placer.pick(ready.clone())).take(wanted - 1));
            let victim =
                other_peers.chain(ready).filter(usable).find(|peer| !keepers.contains(peer));
            let kept = good.iter().filter(|(_, member)| keepers.contains(&&member.peer));
            (victim.filter(|_| keepers.len() == *wanted)?, Vec::from_iter(kept))
        } else {
            // A damaged or weak copy is mended where it is.
            let elsewhere = || Placer::new(key, good_peers.collect()).pick(all.filter(takes));
            // Even a damaged source is worth a try if there is no other: its fault may have passed.
            (
                other_peers.into_iter().find(takes).or_else(elsewhere)?,
                good.iter().chain(others).collect(),
            )
        };
        let holders =
            Vec::from_iter(holders.into_iter().map(|&(copy, member)| holder(copy, member, true)));
        let task = Task { trim, holders, ..task };
        (!task.holders.is_empty()).then_some((worker.id, entry.size, task))
    }

    pub(super) fn is_trimming(&self, key: &BlockKey, worker: u64) -> bool {
        self.repair.running.get(key).is_some_and(|task| task.trim && task.worker == worker)
    }

    pub(super) fn finish_task(&mut self, Outcome { task, failure }: Outcome, now: Instant) {
        let Some((key, Running { worker, .. })) = self.repair.end(task) else { return };
        if let Some(failure) = failure.filter(|_| self.repair.unsettled.contains_key(&key)) {
            let new = Setback { workers: Vec::new(), until: now, pause: FIRST_RETRY };
            let setback = self.repair.setbacks.entry(key).or_insert(new);
            setback.workers.push(worker);
            setback.until = now + setback.pause;
            self.repair.last_failure = Some(failure);
        }
        self.plan_again();
    }

    pub(super) fn cancel_tasks_of(&mut self, worker: u64) {
        let Repair { keys_by_task, running, .. } = &self.repair;
        let its_own = keys_by_task.iter().filter(|(_, key)| running[*key].worker == worker);
        for task in Vec::from_iter(its_own.map(|(&task, _)| task)) {
            self.repair.end(task);
        }
        self.repair.loads.remove(&worker);
    }

    pub(super) fn expire_setbacks(&mut self, now: Instant) {
        let mut any = false;
        for setback in self.repair.setbacks.values_mut() {
            if setback.until <= now && !std::mem::take(&mut setback.workers).is_empty() {
                (setback.pause, any) = (LAST_RETRY.min(2 * setback.pause), true);
            }
        }
        if any {
            self.plan_again();
        }
    }

    pub(super) fn is_sweeping(&self) -> bool {
        self.repair.sweep.is_some()
    }

    /// Why none of a worker's blocks is moving, if none is.
    pub(super) fn why_stuck(&self, worker: u64) -> Option<String> {
        let Repair { running, sweep, unplanned, setbacks, last_failure, .. } = &self.repair;
        let on_it = |key| {
            self.directory.get(key).is_some_and(|entry| {
                entry
                    .present()
                    .chain(entry.list_missing())
                    .any(|replica| self.roster.owner(replica) == Some(worker))
            })
        };
        if !self.can_repair()
            || sweep.is_some()
            || *unplanned > 0
            || running.keys().chain(self.claims.keys()).any(on_it)
        {
            return None;
        }
        let failure = last_failure.clone().filter(|_| setbacks.keys().any(on_it));
        Some(failure.unwrap_or_else(|| "too few other workers can take their copies".to_owned()))
    }
}

fn peers_of<'a>(copies: &[(Copy, &'a Member)]) -> impl Iterator<Item = &'a Peer> + Clone {
    copies.iter().map(|(_, member)| &member.peer)
}
