//! Worker heartbeats, timeouts, deregistration, removal and drains.

use std::task::Poll;
use std::time::{Duration, Instant};

use blockyard_core::{Error, ErrorKind, Event, IncidentKind, Result};
use blockyard_net::messages::{
    DeregisterRequest, Drain, DrainProgress, JournalEntry, Listen, Orders, Peer, Report, Reported,
};

use super::{Registration, State};
use crate::roster::{Member, PermittedLoss};

const MAX_TICK_PERIOD: Duration = Duration::from_millis(500);
/// How long after its start the master lets lookups wait for the workers of known blocks to register.
const STARTUP_PERIOD: Duration = Duration::from_secs(2);

fn unregistered() -> Error {
    ErrorKind::Unavailable.because("the master no longer has this worker's registration")
}

impl State {
    pub(super) fn member(&mut self, registration: Registration) -> Result<&mut Member> {
        let member = self.roster.members.get_mut(&registration.worker);
        member
            .filter(|member| member.registration == Some(registration.number))
            .ok_or_else(unregistered)
    }

    /// Applies a worker's heartbeat and block report, and renews its lease.
    pub fn report(&mut self, from: Registration, report: Report, now: Instant) -> Result<Reported> {
        let member = self.member(from)?;
        member.last_heard = now;
        member.usage = report.usage.clone();
        member.drained = report.drained;
        let stored = report.stored_only.unwrap_or(report.applied);
        let applied_more = report.applied > member.applied || stored > member.stored;
        member.applied = member.applied.max(report.applied);
        member.stored = member.stored.max(stored);
        let mut response = self.apply_changes(from.worker, &report)?;
        report.outcomes.into_iter().for_each(|outcome| self.finish_task(outcome, now));

        let member = self.member(from)?;
        member.through = report.through;
        member.awaited.retain(|_, position| *position > report.through);
        if report.complete && !member.complete {
            self.complete_report(from.worker);
            self.review_members(now);
        } else if applied_more {
            self.review_removals();
        }
        response.lease = self.grant_lease(from.worker, now);
        response.time =
            self.get_time_for_worker(self.roster.members[&from.worker].record.colocated, now);
        // A master that may be outdated must not make the workers reject the right one.
        if self.workers_ready && self.check_directory().is_ok() {
            response.watermark = self.log.get_synced().watermark;
        }
        Ok(response)
    }

    /// Reconciles the index with the full block report of `worker`.
    fn complete_report(&mut self, worker: u64) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is registered");
        member.complete = true;
        member.has_reported = true;
        member.peer.ready = true;
        member.record.importing = false;
        member.record.first_unindexed_generation = None;
        member.has_dropped_volatile_replicas = false;
        let permitted_loss = std::mem::replace(&mut member.permitted_loss, PermittedLoss::None);
        // An upload may have completed while the worker could not commit it.
        if std::mem::take(&mut member.had_write_locks) {
            self.external.note_interrupted_write();
        }
        self.detached_blocks.retain(|_, (holder, _)| *holder != worker);
        let unreported_writes = self
            .write_intents
            .iter()
            .filter(|(key, intent)| intent.worker == worker && !self.claims.contains_key(*key));
        for key in Vec::from_iter(unreported_writes.map(|(key, _)| key.clone())) {
            self.record_block(&key);
        }
        if self.roster.retire_previous_slots(worker, permitted_loss) {
            self.start_sweep();
        }
        self.record_worker(worker);
        self.peers_changed();
    }

    /// Returns the deletes, tasks and peer list that a worker has yet to receive.
    pub fn orders(&mut self, to: Registration, listen: &Listen) -> Poll<Result<Orders>> {
        let member = self.member(to)?;
        member.peer_list_version = listen.epoch;
        let tasks = std::mem::take(&mut member.unsent_tasks);
        let (removals, more) = self.removals.after(listen.applied);
        let peers = if listen.epoch == self.epoch { Vec::new() } else { self.peers() };
        if tasks.is_empty() && removals.is_empty() && peers.is_empty() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(Orders { removals, more, tasks, epoch: self.epoch, peers }))
    }

    /// Every worker that has not been forgotten.
    pub fn peers(&self) -> Vec<Peer> {
        self.roster.members.values().map(|member| member.peer.clone()).collect()
    }

    pub(super) fn peers_changed(&mut self) {
        self.epoch += 1;
        self.effects.orders = true;
        self.plan_again();
    }

    /// Records the end of a worker's connection, which says nothing about its process or its lease.
    pub(crate) fn disconnect(&mut self, registration: Registration, now: Instant) {
        if self.member(registration).is_ok() {
            self.mark_disconnected(registration.worker);
            self.review_leases(now);
            self.review_members(now);
        }
    }

    fn mark_disconnected(&mut self, worker: u64) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is known");
        if std::mem::take(&mut member.connected) {
            member.disconnect_number = self.counter;
        }
        member.peer.ready = false;
        self.end_work_of(worker);
        self.peers_changed();
    }

    /// Ends the lease of a process that has stopped serving. It is not lost before the worker timeout.
    pub(crate) fn deregister(&mut self, request: &DeregisterRequest, now: Instant) {
        let member = self.roster.members.get_mut(&request.worker);
        let Some(member) = member.filter(|member| member.peer.incarnation == request.incarnation)
        else {
            return;
        };
        member.record.flushed = Some(request.flushed);
        member.record.has_volatile_replicas = false;
        member.registration = None;
        self.mark_disconnected(request.worker);
        self.fence_worker(request.worker, now);
        self.review_members(now);
    }

    /// How often [`State::tick`] has to be called.
    pub(crate) fn tick_period(&self) -> Duration {
        MAX_TICK_PERIOD.min(self.timing.worker_timeout / 24)
    }

    /// Applies timeouts: of leases, of workers, of apps and of blocks.
    pub fn tick(&mut self, now: Instant) {
        let timeout = self.timing.worker_timeout;
        // Heartbeats could not arrive while this process was suspended.
        let was_paused = now - std::mem::replace(&mut self.last_tick, now) >= timeout / 6;
        if was_paused {
            let live_members = self.roster.members.values_mut().filter(|member| !member.peer.lost);
            live_members.for_each(|member| member.last_heard = now);
        }

        self.review_leases(now);

        let silent_members =
            self.roster.members.values().filter(|member| now - member.last_heard >= timeout);
        for worker in Vec::from_iter(silent_members.map(|member| member.peer.id)) {
            let member = &self.roster.members[&worker];
            if !member.peer.lost {
                let cause = if member.record.flushed.is_some() {
                    "its process has ended"
                } else {
                    "it does not answer"
                };
                self.mark_lost(worker, format!("{cause}, and it has been silent for {timeout:?}"));
            } else if now - member.last_heard - timeout >= self.timing.forget_after
                && self.check_directory().is_ok()
            {
                self.drop_member(worker);
            }
        }
        // Apps renew their leases through workers, which may be cut off from the master.
        let may_be_partitioned =
            self.roster.members.values().any(|member| member.is_in_doubt() && !member.peer.lost);
        self.expire_setbacks(now);
        self.expire_apps(now, was_paused || may_be_partitioned);
        self.effects.work |= self.expire_blocks();
        self.loss_warnings.flush();
        self.review_members(now);
    }

    /// Starts the repair of the replicas of `worker`.
    pub(super) fn mark_lost(&mut self, worker: u64, reason: String) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is known");
        member.registration = None;
        let name = member.peer.name.clone();
        if !std::mem::replace(&mut member.peer.lost, true) {
            self.effects.tell(|| Event::WorkerLost(name.clone()));
        }
        tracing::warn!("worker {name:?} is lost: {reason}");
        self.note(IncidentKind::WorkerLost, &name, None, reason);
        self.mark_disconnected(worker);
        self.record_worker(worker);
        self.drop_volatile_replicas_if_down(worker);
        self.reassess_copies_of(worker);
    }

    /// Makes the `MEMORY_ONLY` replicas of a fenced worker absent, once it is lost or has deregistered.
    pub(super) fn drop_volatile_replicas_if_down(&mut self, worker: u64) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is known");
        if member.record.fenced && (member.peer.lost || member.record.flushed.is_some()) {
            member.has_dropped_volatile_replicas = true;
            self.reassess_copies_of(worker);
        }
    }

    pub(super) fn end_work_of(&mut self, worker: u64) {
        self.end_claims_of(worker);
        self.cancel_tasks_of(worker);
    }

    pub(super) fn reassess_copies_of(&mut self, worker: u64) {
        if self.roster.members.get(&worker).is_some_and(|member| self.roster.copies_of(member) > 0)
        {
            self.start_sweep();
        }
    }

    /// Updates what the master can answer, given the workers that have reported.
    pub(super) fn review_members(&mut self, now: Instant) {
        let uptime = now - self.started;
        let mut members = self.roster.members.values_mut();
        let have_all_reported = members
            .all(|member| member.complete || member.peer.lost || member.record.flushed.is_some());
        for member in self.roster.members.values_mut() {
            member.previous_process_expiry.take_if(|expiry| now >= *expiry);
        }
        // The workers of a master on an empty directory retry their registration within this period.
        let awaits_first_worker = self.is_new_cluster
            && (self.roster.members.is_empty() || self.has_foreign_worker)
            && uptime < STARTUP_PERIOD;
        let has_timed_out = uptime >= self.timing.worker_timeout;
        self.is_starting = uptime < STARTUP_PERIOD;
        let members = self.roster.members.values();
        let is_time_confirmed = members.clone().all(|member| member.complete)
            || has_timed_out && self.has_independent_clock();
        self.is_time_provisional &= !is_time_confirmed;
        if !self.workers_ready && !awaits_first_worker && (has_timed_out || have_all_reported) {
            self.workers_ready = true;
            self.plan_again();
        }
        let was_ready = self.ready;
        self.ready = self.find_recovery_error().is_none();
        if self.ready && !was_ready {
            self.plan_again();
        }
        self.review_removals();
    }

    /// Gives up on a disconnected worker, once its lease has run out. The response must not be sent
    /// before the journal is synced, nor before the returned delay, in which a worker that is still
    /// running learns of this from its peers.
    pub fn forget(&mut self, name: &str, now: Instant) -> Poll<Result<Duration>> {
        if self.directory_conflicts.extract_if(|_, conflict| conflict.worker_name == name).count()
            > 0
            && self.roster.named(name).is_err()
        {
            self.review_members(now);
            return Poll::Ready(Ok(Duration::ZERO));
        }
        let member = self.roster.named(name)?;
        if member.connected {
            return Poll::Ready(Err(ErrorKind::Conflict.because(format!(
                "worker {name:?} is not lost; to take it out of the cluster, drain it and stop it"
            ))));
        }
        // Without a quorum no proof can come, and the operator's word has to do.
        if !member.record.fenced && now < member.lease.get_expiry() {
            return Poll::Pending;
        }
        let worker = member.peer.id;
        let delay = if member.is_in_doubt() {
            member.lease.get_possible_terms().get_duration()
        } else {
            Duration::ZERO
        };
        self.forgotten_voter_expiries.push(now + delay);
        self.drop_member(worker);
        self.review_members(now);
        Poll::Ready(Ok(delay))
    }

    pub(super) fn drop_member(&mut self, worker: u64) {
        self.end_work_of(worker);
        let had_replicas = self
            .roster
            .members
            .get(&worker)
            .is_some_and(|member| self.roster.copies_of(member) > 0);
        let Some(Member { peer, .. }) = self.roster.remove(worker) else { return };
        tracing::info!("worker {:?} is forgotten", peer.name);
        let why = if peer.draining { "after its drain" } else { "with any copies that it had" };
        self.note(IncidentKind::WorkerLost, &peer.name, None, format!("it is forgotten, {why}"));
        if !peer.lost {
            self.effects.tell(|| Event::WorkerLost(peer.name));
        }
        self.update_unconfirmed_worker();
        self.write_intents.retain(|_, intent| intent.worker != worker);
        self.detached_blocks.retain(|_, (holder, _)| *holder != worker);
        self.worker_removal_watermark = self.log.get_watermark();
        self.removals.forgetting_mark = self.record(JournalEntry {
            forgotten: Some(worker),
            worker_removal_watermark: self.worker_removal_watermark,
            ..Default::default()
        });
        if had_replicas {
            self.start_sweep();
        }
        self.peers_changed();
    }

    /// Starts or cancels a drain if necessary, and returns its progress.
    pub fn drain(&mut self, Drain { worker: name, cancel }: &Drain) -> Result<DrainProgress> {
        let member = self.roster.named(name)?;
        let (id, usage, ready) = (member.peer.id, member.usage.clone(), member.peer.ready);
        if !cancel && member.is_down() {
            return Err(ErrorKind::Unavailable
                .because(format!("worker {name:?} is down; start it to drain it, or forget it")));
        }
        if member.peer.draining == *cancel {
            (member.peer.draining, member.drained) = (!cancel, false);
            self.record_worker(id);
            self.reassess_copies_of(id);
            self.peers_changed();
        }
        let member = &self.roster.members[&id];
        let done = ready && self.is_drained(member);
        let stored_count = usage.blocks.saturating_sub(usage.private_blocks);
        let missing_count = self.roster.count_missing(member);
        let blocks_left = stored_count + missing_count;
        let mut stuck = (ready && blocks_left > 0).then(|| self.why_stuck(id)).flatten();
        if stuck.is_some() && missing_count > 0 {
            stuck = Some(format!(
                "{missing_count} of its blocks are missing from its directories; restore those, or \
                 remove the blocks"
            ));
        }
        Ok(DrainProgress { blocks_left, done, stuck })
    }

    /// Returns whether no block depends on `member` any more, not even one that it has lost.
    pub(super) fn is_drained(&self, member: &Member) -> bool {
        member.drained && self.roster.count_missing(member) == 0 && !self.is_sweeping()
    }
}
