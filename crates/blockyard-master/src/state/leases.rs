//! Grants read leases and fences workers. [`crate::lease`] describes the protocol.

use std::time::Instant;

use blockyard_net::messages::{JournalEntry, LeaseTerms};

use super::State;
use crate::lease::choose_terms;

impl State {
    /// Renews the lease of `worker`, unless it has yet to apply deletes that did not wait for it.
    pub(super) fn grant_lease(&mut self, worker: u64, now: Instant) -> Option<LeaseTerms> {
        self.unfence_worker(worker);
        let is_trusted = self.is_directory_trusted();
        let member = self.roster.members.get_mut(&worker)?;
        if member.applied < member.required_delete
            || !member.record.colocated
                && (member.unfenced_index > self.log.get_synced().index || !is_trusted)
        {
            return None;
        }
        // A worker in this process ends with the master, so no restart has to wait for its lease.
        let terms = match member.record.colocated {
            true => choose_terms(self.timing.worker_timeout, 0),
            false => self.lease_bound.restrict(self.lease_terms),
        };
        member.lease.grant(terms, now);
        if std::mem::take(&mut member.peer.suspended) {
            self.peers_changed();
        }
        Some(terms)
    }

    /// Makes deletes wait for `worker` again.
    fn unfence_worker(&mut self, worker: u64) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is registered");
        if std::mem::take(&mut member.record.fenced) {
            member.required_delete = self.removals.get_last_number();
            member.unfenced_index = self.log.get_last_index() + 1;
            self.record_worker(worker);
            self.update_lease_terms();
        }
    }

    /// Adapts the terms of new grants to the number of workers, and journals a bound on all leases.
    pub(super) fn update_lease_terms(&mut self) {
        let voters = self.roster.members.values().filter(|member| member.is_voter());
        self.lease_terms = choose_terms(self.timing.worker_timeout, voters.clone().count());
        let bound = voters
            .map(|member| member.lease.get_possible_terms())
            .fold(self.lease_terms, LeaseTerms::union);
        if bound != self.lease_bound.get_recorded() {
            let index =
                self.record(JournalEntry { lease_bound: Some(bound), ..JournalEntry::default() });
            self.lease_bound.set_recorded(bound, index);
        }
    }

    /// Suspends the workers that miss their heartbeats, and fences those whose leases have ended.
    pub(super) fn review_leases(&mut self, now: Instant) {
        let mut any_suspended = false;
        for member in self.roster.members.values_mut() {
            if !member.peer.suspended && (!member.connected || member.lease.is_renewal_overdue(now))
            {
                member.peer.suspended = true;
                member.lease.suspend(self.epoch + 1);
                any_suspended = true;
            }
        }
        if any_suspended {
            self.peers_changed();
        }

        let voters = self.roster.members.values().filter(|member| member.is_voter());
        let applied_versions =
            Vec::from_iter(voters.map(|member| (member.peer.id, member.peer_list_version)));
        self.forgotten_voter_expiries.retain(|&expiry| now < expiry);
        let forgotten_voter_count = self.forgotten_voter_expiries.len();
        let mut fenced_workers = Vec::new();
        for member in self.roster.members.values_mut() {
            let worker = member.peer.id;
            let count_supporters = |suspended_version| {
                let supports = |&&(voter, version): &&(u64, u64)| {
                    voter == worker || version < suspended_version
                };
                applied_versions.iter().filter(supports).count() + forgotten_voter_count
            };
            // A worker that sends heartbeats is about to get a lease again.
            let is_silent = now - member.last_heard >= self.lease_terms.get_duration() / 2;
            if member.peer.suspended
                && !member.record.fenced
                && member.lease.check_ended(now, count_supporters)
                && (is_silent || !member.connected)
            {
                fenced_workers.push(worker);
            }
        }
        fenced_workers.into_iter().for_each(|worker| self.fence_worker(worker, now));
        self.update_lease_terms();
    }

    /// Records that `worker` serves no block before it has applied all deletes.
    pub(super) fn fence_worker(&mut self, worker: u64, now: Instant) {
        let member = self.roster.members.get_mut(&worker).expect("the worker is known");
        member.record.fenced = true;
        member.reset_lease(self.epoch + 1, now);
        let member = &self.roster.members[&worker];
        if member.peer.draining && self.is_drained(member) && !member.connected {
            return self.drop_member(worker);
        }
        self.record_worker(worker);
        self.drop_volatile_replicas_if_down(worker);
        self.peers_changed();
    }
}
