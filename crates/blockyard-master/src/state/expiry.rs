//! Blocks with a time to live.
//!
//! Each replica knows its expiry in the cluster time, and its worker deletes it, with or without a
//! master. So the master only hides an expired block, and removes what no worker will: objects, and
//! replicas that are missing or on lost workers.

use std::time::{Duration, Instant};

use blockyard_core::{BlockKey, IncidentKind, Selector, Timestamp};

use super::State;
use crate::directory::Entry;

/// Each removal is compared with those that are unfinished, so many at once would take quadratic time.
const MAX_UNFINISHED_REMOVALS: usize = 256;
const SLICE: usize = 20_000;
/// Clocks that differ by less are taken to agree.
pub(super) const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

impl State {
    /// Returns the latest time that is known to have passed.
    pub(super) fn get_confirmed_time(&self) -> Timestamp {
        if self.is_time_provisional { self.min_cluster_time } else { self.cluster_time }
    }

    /// Returns whether a worker outside this process, and so with a clock of its own, is connected.
    pub(super) fn has_independent_clock(&self) -> bool {
        self.roster.members.values().any(|member| member.connected && !member.record.colocated)
    }

    /// Returns the cluster time for a worker, or 0 if its replicas should not expire yet. A worker in this
    /// process shares the master's clock, so it waits for another one for up to the worker timeout.
    pub(super) fn get_time_for_worker(&self, colocated: bool, now: Instant) -> u64 {
        let is_unconfirmed = colocated
            && self.is_time_provisional
            && now - self.started < self.timing.worker_timeout
            && !self.has_independent_clock();
        if is_unconfirmed { 0 } else { self.cluster_time.0 }
    }

    /// Sets the cluster time, which decides expiry.
    pub(crate) fn set_time(&mut self, now: Timestamp) {
        self.cluster_time = now;
    }

    pub(super) fn has_expired(&self, entry: &Entry) -> bool {
        entry.expiry <= self.cluster_time
    }

    /// Has [`State::expire_blocks`] look at a block when its time has come.
    pub(super) fn watch_expiry(&mut self, key: &BlockKey, expiry: Timestamp) {
        if expiry != Timestamp::NEVER {
            self.expiring.insert((expiry, key.clone()));
        }
    }

    /// Does a slice of what is due, and says whether there is more.
    pub(super) fn expire_blocks(&mut self) -> bool {
        for _ in 0..SLICE {
            if !self.can_repair()
                || self.expiring.first().is_none_or(|(at, _)| *at > self.get_confirmed_time())
            {
                return false;
            } else if self.removals.count_progressing() >= MAX_UNFINISHED_REMOVALS {
                return self.external.ownership_error.is_none();
            }
            let (_, key) = self.expiring.pop_first().expect("there is a first");
            self.expire(&key);
        }
        true
    }

    /// A claimed block is watched again when its claim ends.
    fn expire(&mut self, key: &BlockKey) {
        let entry = self.directory.get(key).filter(|_| !self.claims.contains_key(key));
        let Some(entry) = entry.filter(|entry| self.has_expired(entry)) else { return };
        if entry.may_be_external() {
            let block = Selector::Block(key.clone());
            self.remove_below(block.clone(), Some(0));
            self.record_block(key);
            self.note(IncidentKind::Expired, "", Some(block), "its time to live has ended".into());
        } else if self.roster.holders(entry).all(|(_, member)| member.peer.lost) {
            let is_persistent = entry.is_persistent();
            self.drop_entry(key);
            if is_persistent {
                self.record_block(key);
            }
        } else {
            self.settle(key);
        }
    }
}
