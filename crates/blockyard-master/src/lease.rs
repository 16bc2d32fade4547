//! The master's view of read leases. Only time, or time and a quorum, prove that a lease has ended.
//!
//! A heartbeat renews a worker's lease. Without the master, the worker extends it with the votes of a
//! quorum of workers, each of which holds a valid lease itself. To end a lease, the master *suspends*
//! the worker in the peer list, which makes the others deny it their votes. Once too few workers are
//! left to form a quorum and the lease duration has passed, the worker is *fenced*.

use std::time::{Duration, Instant};

use blockyard_net::messages::LeaseTerms;

const MAX_EXTENSIBLE_DURATION: Duration = Duration::from_secs(5);

/// Returns the terms for a cluster with `voter_count` unfenced workers outside the master's process.
pub(crate) fn choose_terms(worker_timeout: Duration, voter_count: usize) -> LeaseTerms {
    // A single worker cannot tell a master outage from a partition, so it gets a long lease instead.
    let (duration, quorum) = match voter_count {
        0 | 1 => (worker_timeout, LeaseTerms::NO_QUORUM),
        _ => (MAX_EXTENSIBLE_DURATION.min(worker_timeout * 3 / 5), voter_count as u32 / 2 + 1),
    };
    LeaseTerms { duration_millis: duration.as_millis() as u64, quorum }
}

/// The lease of one worker.
pub(crate) struct WorkerLease {
    granted_at: Instant,
    last_terms: LeaseTerms,
    /// The union of the last two grants, because the response with the last one may be lost.
    possible_terms: LeaseTerms,
    /// The first version of the peer list in which the worker is suspended.
    suspended_version: Option<u64>,
    /// Since when the worker has been unable to collect a quorum.
    blocked_at: Option<Instant>,
}

impl WorkerLease {
    /// Creates a lease that may have been granted under `terms` at any time up to `now`.
    pub(crate) fn new(terms: LeaseTerms, now: Instant) -> Self {
        Self {
            granted_at: now,
            last_terms: terms,
            possible_terms: terms,
            suspended_version: None,
            blocked_at: None,
        }
    }

    /// Renews the lease, which ends a suspension.
    pub(crate) fn grant(&mut self, terms: LeaseTerms, now: Instant) {
        *self = Self { possible_terms: self.last_terms.union(terms), ..Self::new(terms, now) };
    }

    /// Records that the worker has a new connection, so that it may have missed the last grant.
    pub(crate) fn forget_last_grant(&mut self) {
        self.last_terms = self.possible_terms;
    }

    pub(crate) fn get_possible_terms(&self) -> LeaseTerms {
        self.possible_terms
    }

    /// Returns when the lease ends unless votes extend it.
    pub(crate) fn get_expiry(&self) -> Instant {
        self.blocked_at.unwrap_or(self.granted_at) + self.possible_terms.get_duration()
    }

    pub(crate) fn is_renewal_overdue(&self, now: Instant) -> bool {
        now >= self.granted_at + self.last_terms.get_duration() / 2
    }

    pub(crate) fn suspend(&mut self, peer_list_version: u64) {
        self.suspended_version.get_or_insert(peer_list_version);
    }

    /// Returns whether votes can no longer extend the lease, so that it ends at a known time.
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked_at.is_some() || self.possible_terms.quorum == LeaseTerms::NO_QUORUM
    }

    /// Returns whether the lease is proven to have ended. `count_supporters` returns the number of
    /// unfenced workers, this one included, that may still use a peer list before the given version.
    pub(crate) fn check_ended(
        &mut self,
        now: Instant,
        count_supporters: impl FnOnce(u64) -> usize,
    ) -> bool {
        if !self.is_blocked()
            && self.suspended_version.is_some_and(|version| {
                count_supporters(version) < self.possible_terms.quorum as usize
            })
        {
            self.blocked_at = Some(now);
        }
        self.is_blocked() && now >= self.get_expiry()
    }
}

/// The journaled bound on all leases, under which a restarted master waits them out.
pub(crate) struct LeaseBound {
    recorded: LeaseTerms,
    recorded_index: u64,
    /// The intersection of all bounds that a restart could find in the journal.
    durable: LeaseTerms,
}

impl LeaseBound {
    pub(crate) fn new(terms: LeaseTerms) -> Self {
        Self { recorded: terms, recorded_index: 0, durable: terms }
    }

    pub(crate) fn get_recorded(&self) -> LeaseTerms {
        self.recorded
    }

    /// Sets the bound that the journal entry at `index` holds.
    pub(crate) fn set_recorded(&mut self, terms: LeaseTerms, index: u64) {
        *self =
            Self { recorded: terms, recorded_index: index, durable: self.durable.intersect(terms) };
    }

    pub(crate) fn mark_synced(&mut self, synced_index: u64) {
        if self.recorded_index <= synced_index {
            self.durable = self.recorded;
        }
    }

    /// Restricts `terms` to what a restarted master would wait for.
    pub(crate) fn restrict(&self, terms: LeaseTerms) -> LeaseTerms {
        terms.intersect(self.durable)
    }
}
