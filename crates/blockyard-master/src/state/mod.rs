//! The master's logic. Nothing here does I/O or reads a clock. A call that cannot be answered yet gives
//! `Poll::Pending`, and is made again when [`Effects`] says so.
//!
//! One counter numbers generations, removals, claims, tasks and registrations. It rises across restarts,
//! so any two of them can be put in order.

mod accounts;
mod admission;
mod claims;
mod copies;
mod entry_log;
mod expiry;
mod external;
mod leases;
mod lifetimes;
mod members;
mod persistence;
mod queries;
mod quotas;
mod removals;
mod repair;
mod shuffles;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use blockyard_core::{BlockKey, Event, History, Selector, Timestamp};
use blockyard_net::messages::{JournalEntry, LeaseTerms, WriteIntent};
use foldhash::HashMap;

use self::admission::DirectoryConflict;
use self::claims::OpenClaim;
use self::copies::LossWarnings;
use self::entry_log::EntryLog;
pub use self::entry_log::{EntryBatch, JournalPosition};
use self::external::External;
use self::lifetimes::Lifetimes;
pub(crate) use self::persistence::SnapshotCursor;
pub use self::quotas::Quotas;
use self::quotas::StoredQuotas;
use self::removals::Removals;
use self::repair::Repair;

use self::shuffles::Shuffles;
use crate::DedupCache;
use crate::directory::Directory;
use crate::lease::LeaseBound;
use crate::roster::Roster;

/// More numbers than one run gives out. Recording this bound saves recording each number.
const NUMBERS_PER_RUN: u64 = 1 << 42;

/// How long a master waits for its workers.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The silence after which a worker is lost. The default is 30 seconds.
    pub worker_timeout: Duration,
    /// How long a lost worker's removals are kept for it. The default is seven days.
    pub forget_after: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            worker_timeout: Duration::from_secs(30),
            forget_after: Duration::from_secs(7 * 86_400),
        }
    }
}

/// A worker's standing with this run of the master.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    /// The worker's id.
    pub worker: u64,
    /// What tells it from the worker's other registrations.
    pub number: u64,
}

/// What the driver has to do after a call.
#[derive(Default)]
pub(crate) struct Effects {
    /// Workers may have orders.
    pub(crate) orders: bool,
    /// Other calls that are pending may now be answered.
    pub(crate) progress: bool,
    /// There is something to record, or work for [`State::work`].
    pub(crate) work: bool,
    /// The cluster time to set the master's clock to.
    pub(crate) adjusted_time: Option<Timestamp>,
    /// `None` while nobody subscribes.
    pub(crate) events: Option<Vec<Event>>,
}

impl Effects {
    fn tell(&mut self, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.events {
            events.push(event());
        }
    }
}

/// All that a master knows.
pub struct State {
    cluster: u64,
    timing: Timing,
    counter: u64,
    counter_end: u64,
    /// Changes whenever the list of peers does.
    epoch: u64,
    started: Instant,
    last_tick: Instant,
    /// The boot of the master's machine.
    boot_id: u64,
    /// Whether the journal was empty at the start.
    is_new_cluster: bool,
    /// Whether an empty worker of another cluster has registered, a sign that more may follow.
    has_foreign_worker: bool,
    /// Whether the master has just started, so that its workers are expected to register soon.
    is_starting: bool,
    /// Whether every worker that was known at the start has since reported or timed out.
    workers_ready: bool,
    /// Whether a name that the index does not list is known to be absent.
    ready: bool,
    /// By worker id.
    directory_conflicts: HashMap<u64, DirectoryConflict>,
    directory_id: Option<u64>,
    /// The name of a worker that has yet to confirm that the directory, which is a copy, is not outdated.
    unconfirmed_worker: Option<String>,
    /// Until when each forgotten worker may still vote, because it has yet to hear that it is forgotten.
    forgotten_voter_expiries: Vec<Instant>,
    /// The journal's watermark at the start, and when a worker was last removed.
    startup_watermark: u64,
    worker_removal_watermark: u64,
    /// The terms of new leases.
    lease_terms: LeaseTerms,
    lease_bound: LeaseBound,
    external: External,
    roster: Roster,
    directory: Directory,
    claims: HashMap<BlockKey, OpenClaim>,
    /// The puts of new persistent blocks that are in progress, or were when a previous run ended.
    write_intents: HashMap<BlockKey, WriteIntent>,
    /// The worker and the generation of `MEMORY_ONLY` blocks that are absent while that worker is lost.
    /// They return with it, unless their names are written meanwhile.
    detached_blocks: HashMap<BlockKey, (u64, u64)>,
    removals: Removals,
    repair: Repair,
    recent_calls: DedupCache,
    shuffles: Shuffles,
    lifetimes: Lifetimes,
    pub(crate) quotas: Quotas,
    stored_quotas: StoredQuotas,
    /// The time that decides expiry.
    cluster_time: Timestamp,
    /// The latest time in the journal.
    min_cluster_time: Timestamp,
    /// Whether a registering worker's earlier time still replaces `cluster_time`.
    is_time_provisional: bool,
    /// The blocks that leave something for the master to do when they expire.
    expiring: BTreeSet<(Timestamp, BlockKey)>,
    history: History,
    loss_warnings: LossWarnings,
    log: EntryLog,
    pub(crate) effects: Effects,
}

impl State {
    /// Creates the state of the new cluster `new_cluster`, which replayed journal entries may replace.
    /// [`State::finish_recovery`] must be called before any request.
    pub fn new(
        timing: Timing,
        new_cluster: u64,
        boot_id: u64,
        time: Timestamp,
        external_url: Option<&str>,
        now: Instant,
    ) -> Self {
        Self {
            cluster: new_cluster,
            timing,
            // The time in nanoseconds, as in a standalone store. The random id tells apart two clusters
            // that start in the same millisecond.
            counter: time.0.saturating_mul(1_000_000).saturating_add(new_cluster % 1_000_000),
            counter_end: 0,
            epoch: 1,
            started: now,
            last_tick: now,
            boot_id,
            is_new_cluster: true,
            has_foreign_worker: false,
            is_starting: true,
            workers_ready: false,
            ready: false,
            directory_conflicts: HashMap::default(),
            directory_id: None,
            unconfirmed_worker: None,
            forgotten_voter_expiries: Vec::new(),
            startup_watermark: 0,
            worker_removal_watermark: 0,
            lease_terms: LeaseTerms::NONE,
            lease_bound: LeaseBound::new(LeaseTerms::NONE),
            external: External::new(external_url),
            roster: Roster::default(),
            directory: Directory::default(),
            claims: HashMap::default(),
            write_intents: HashMap::default(),
            detached_blocks: HashMap::default(),
            removals: Removals::default(),
            repair: Repair::default(),
            recent_calls: DedupCache::default(),
            shuffles: Shuffles::default(),
            lifetimes: Lifetimes::default(),
            quotas: Quotas::default(),
            stored_quotas: StoredQuotas::default(),
            cluster_time: time,
            min_cluster_time: Timestamp::default(),
            is_time_provisional: true,
            expiring: BTreeSet::new(),
            history: History::default(),
            loss_warnings: LossWarnings::default(),
            log: EntryLog::default(),
            effects: Effects::default(),
        }
    }

    /// Returns the number of blocks and deletes, which take most of the state's memory.
    pub(crate) fn count_entries(&self) -> usize {
        self.directory.len() + self.detached_blocks.len() + self.removals.count_kept()
    }

    pub(crate) fn shrink_tables(&mut self) {
        self.claims.shrink_to_fit();
        self.write_intents.shrink_to_fit();
        self.detached_blocks.shrink_to_fit();
    }

    pub(crate) fn get_cluster_id(&self) -> u64 {
        self.cluster
    }

    /// Forgets the shuffles and the lifetimes of what a removal takes whole. A quota ends with a lifetime.
    /// It says whether there were any.
    fn end_registrations(&mut self, selector: &Selector) -> bool {
        let before = self.shuffles.len() + self.lifetimes.len();
        self.shuffles.remove(selector);
        for app in self.lifetimes.remove(selector) {
            self.stored_quotas.0.remove(&app);
        }
        self.shuffles.len() + self.lifetimes.len() < before
    }

    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Makes all further numbers larger than `floor`.
    fn raise_counter(&mut self, floor: u64) {
        self.counter = self.counter.max(floor);
        if self.counter.saturating_add(NUMBERS_PER_RUN / 2) > self.counter_end {
            self.counter_end = self.counter.saturating_add(NUMBERS_PER_RUN);
            self.record(self.identity());
        }
    }

    fn identity(&self) -> JournalEntry {
        let (cluster, counter_end) = (Some(self.cluster), Some(self.counter_end));
        JournalEntry {
            cluster,
            counter_end,
            directory_id: self.directory_id,
            ..JournalEntry::default()
        }
    }
}
