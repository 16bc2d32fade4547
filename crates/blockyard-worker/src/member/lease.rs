//! A worker's read lease: its right to serve its replicas.
//!
//! A delete does not wait for a worker whose lease has ended. The master renews the lease with each
//! heartbeat. Without the master, the votes of a quorum of workers extend it; a worker denies its vote
//! once the master has suspended the requester. Connection errors are never taken as evidence.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use blockyard_core::Result;
use blockyard_net::messages::{LeaseTerms, LeaseVote, LeaseVoteRequest};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{CONTACT_WAIT, MasterAt, Member};

/// The last renewal by the master.
#[derive(Clone, Copy, PartialEq)]
struct Grant {
    terms: LeaseTerms,
    /// Whether the master had reconciled all replicas with its index.
    covers_any: bool,
    requested_at: Instant,
}

/// Times are in nanoseconds from `origin`.
pub(crate) struct Lease {
    origin: Instant,
    /// The master's worker timeout.
    timeout: AtomicU64,
    /// Until when a replica may be served to a reader that names its generation.
    named_until: AtomicU64,
    /// Until when any replica may be served.
    any_until: AtomicU64,
    grant: Mutex<Option<Grant>>,
    ended: AtomicBool,
    renewed: Notify,
}

impl Lease {
    pub(super) fn new() -> Self {
        let ([timeout, named_until, any_until], grant, ended, renewed) = Default::default();
        Self { origin: Instant::now(), timeout, named_until, any_until, grant, ended, renewed }
    }

    #[inline]
    fn nanos(&self, at: Instant) -> u64 {
        (at - self.origin).as_nanos() as u64
    }

    #[inline]
    fn runs(&self, until: &AtomicU64) -> bool {
        self.nanos(Instant::now()) < until.load(SeqCst) && !self.ended.load(SeqCst)
    }

    pub(crate) fn covers_named(&self) -> bool {
        self.runs(&self.named_until)
    }

    #[inline]
    pub(crate) fn covers_any(&self) -> bool {
        self.runs(&self.any_until)
    }

    /// Waits up to [`CONTACT_WAIT`] until `covers` is true, and returns whether it is.
    pub(super) async fn wait(&self, covers: fn(&Self) -> bool) -> bool {
        let covered = async {
            loop {
                let renewed = self.renewed.notified();
                if covers(self) {
                    break;
                }
                renewed.await;
            }
        };
        covers(self) || Box::pin(timeout(CONTACT_WAIT, covered)).await.is_ok()
    }

    pub(super) fn set_timeout(&self, timeout: Duration) {
        self.timeout.store(timeout.as_nanos() as u64, SeqCst);
    }

    /// Returns how long a heartbeat may take before the master counts as unreachable. It is zero until
    /// the first registration.
    pub(super) fn get_heartbeat_timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout.load(SeqCst) / 6)
    }

    pub(super) fn get_heartbeat_interval(&self) -> Duration {
        let lease_duration =
            self.grant.lock().map_or(Duration::ZERO, |grant| grant.terms.get_duration());
        let max_interval =
            if lease_duration.is_zero() { CONTACT_WAIT / 4 } else { lease_duration / 4 };
        self.get_heartbeat_timeout().min(max_interval)
    }

    /// Applies the master's response to a heartbeat that was sent at `requested_at`. A process serves
    /// nothing before its first full report, because its directories may hold deleted blocks.
    pub(super) fn renew(&self, requested_at: Instant, terms: LeaseTerms, covers_any: bool) {
        let mut grant = self.grant.lock();
        if grant.is_some() || covers_any {
            self.set_expiry(requested_at, *grant.insert(Grant { terms, covers_any, requested_at }));
        }
    }

    /// Extends the lease on votes that were requested at `requested_at`, unless `grant` is outdated.
    fn extend(&self, requested_at: Instant, grant: Grant) {
        let current_grant = self.grant.lock();
        if *current_grant == Some(grant) {
            self.set_expiry(requested_at, grant);
        }
    }

    /// Ends the lease of `grant` until the master renews it, unless `grant` is outdated.
    fn cancel(&self, grant: Grant) {
        if *self.grant.lock() == Some(grant) {
            self.revoke();
        }
    }

    fn set_expiry(&self, requested_at: Instant, grant: Grant) {
        // A tenth of the duration is the margin for clock drift.
        let expiry = self.nanos(requested_at + grant.terms.get_duration() / 10 * 9);
        self.named_until.store(expiry, SeqCst);
        if grant.covers_any {
            self.any_until.store(expiry, SeqCst);
        } else {
            self.any_until.fetch_min(expiry, SeqCst);
        }
        self.renewed.notify_waiters();
    }

    fn get_remaining_time(&self) -> Duration {
        Duration::from_nanos(
            self.named_until.load(SeqCst).saturating_sub(self.nanos(Instant::now())),
        )
    }

    /// Ends the lease until a master grants a new one.
    pub(super) fn revoke(&self) {
        let mut grant = self.grant.lock();
        *grant = None;
        [&self.named_until, &self.any_until].iter().for_each(|until| until.store(0, SeqCst));
    }

    pub(crate) fn end(&self) {
        self.ended.store(true, SeqCst);
    }
}

impl Member {
    /// Fails unless `covers` is true of the lease within [`CONTACT_WAIT`].
    pub(crate) async fn wait_for_lease(&self, covers: fn(&Lease) -> bool) -> Result<()> {
        if self.lease.wait(covers).await { Ok(()) } else { Err(self.no_master()) }
    }

    /// Requests votes whenever half of the lease has passed without a renewal.
    pub(crate) async fn run_lease_extension_loop(self: Arc<Self>) {
        let lease = &self.lease;
        loop {
            let renewed = lease.renewed.notified();
            let grant =
                lease.grant.lock().filter(|grant| grant.terms.quorum != LeaseTerms::NO_QUORUM);
            let Some(grant) = grant else {
                renewed.await;
                continue;
            };
            let duration = grant.terms.get_duration();
            let slack = lease.get_remaining_time().saturating_sub(duration / 2);
            if !slack.is_zero() {
                sleep(slack).await;
                continue;
            }
            let _ = timeout(duration / 4, self.collect_votes(grant)).await;
            sleep(duration / 20).await;
        }
    }

    /// Extends the lease of `grant` once a quorum, this worker included, has voted for that. It ends the
    /// lease if any worker knows that the operator has given up on this one.
    async fn collect_votes(&self, grant: Grant) {
        let requested_at = Instant::now();
        let peers = self.peers();
        let voters = peers.list.iter().filter(|peer| !peer.lost && peer.id != self.me.id);
        let mut votes = FuturesUnordered::from_iter(voters.map(|peer| async {
            let request = LeaseVoteRequest { incarnation: self.me.incarnation, voter: peer.id };
            self.connection(peer).call_with_priority(&request).await.unwrap_or_default()
        }));
        let mut vote_count = 1;
        while let Some(vote) = votes.next().await {
            if vote.is_removed {
                return self.lease.cancel(grant);
            }
            vote_count += u32::from(vote.granted);
            if vote.granted && vote_count == grant.terms.quorum {
                self.lease.extend(requested_at, grant);
            }
        }
    }

    /// Returns this worker's vote on extending the lease of the sender of `request`.
    pub(crate) fn cast_vote(&self, request: &LeaseVoteRequest) -> LeaseVote {
        let peers = self.peers();
        let is_voter = request.voter == self.me.id && self.lease.covers_named();
        let candidate = peers.list.iter().find(|peer| peer.incarnation == request.incarnation);
        LeaseVote {
            granted: is_voter
                && matches!(self.master, MasterAt::Address(_))
                && candidate.is_some_and(|peer| !peer.suspended),
            is_removed: is_voter && candidate.is_none() && self.in_contact(),
        }
    }
}
