//! What has happened on a node: running totals, and the latest incidents with their reasons.
//!
//! Hits and evictions are too quick to share a lock, or even an atomic addition. So each thread has
//! totals of its own, and an eviction is put into words only when someone asks.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use blockyard_core::{
    BlockKey, Counter, Counters, Evicted, Fate, History, Incident, IncidentFilter, IncidentKind,
    Selector, Source, Timestamp,
};
use blockyard_sys::machine::coarse_unix_millis;
use thread_local::ThreadLocal;

use crate::shards::{Padded, Shards};
use crate::sync::Mutex;

/// With 64 shards, that is about the last 4,096 of each fate.
const EVICTIONS_PER_SHARD: usize = 64;

type Eviction = (Timestamp, Evicted, Cause);

/// Only their own thread writes to them.
#[derive(Default)]
pub(crate) struct Totals(Padded<[AtomicU64; Counter::ALL.len()]>);

/// A node's totals and incidents.
pub struct Activity {
    totals: ThreadLocal<Totals>,
    /// By fate, so that harmless ones do not push out those that cost a block.
    evictions: Shards<Mutex<[VecDeque<Eviction>; 2]>>,
    history: Mutex<History>,
    started: Instant,
}

/// What a block has left memory for.
pub(crate) enum Cause {
    Block(BlockKey),
    WorkingMemory,
    Fragments,
    Request,
}

impl Default for Activity {
    fn default() -> Self {
        let (totals, evictions, history) = Default::default();
        Self { totals, evictions, history, started: Instant::now() }
    }
}

impl Totals {
    #[inline]
    fn add(&self, counter: Counter, amount: u64) {
        let total = &self.0[counter as usize];
        total.store(total.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn hit(&self, source: Source, len: u64) {
        let hits = match source {
            Source::Disk => Counter::DiskHits,
            Source::Network => Counter::NetworkHits,
            Source::External => Counter::ExternalHits,
            _ => Counter::MemoryHits,
        };
        self.add(hits, 1);
        self.add(Counter::ReadBytes, len);
    }
}

impl Activity {
    #[inline(always)]
    pub(crate) fn own_totals(&self) -> &Totals {
        #[cold]
        #[inline(never)]
        fn first(totals: &ThreadLocal<Totals>) -> &Totals {
            totals.get_or_default()
        }
        self.totals.get().unwrap_or_else(|| first(&self.totals))
    }

    /// Raises a total.
    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.own_totals().add(counter, amount);
    }

    /// Counts a get that has found `len` bytes.
    #[inline(always)]
    pub fn hit(&self, source: Source, len: u64) {
        self.own_totals().hit(source, len);
    }

    /// Counts a put that has stored `len` bytes.
    #[inline]
    pub fn put(&self, len: u64) {
        let totals = self.own_totals();
        totals.add(Counter::Puts, 1);
        totals.add(Counter::WrittenBytes, len);
    }

    /// `hash` is any that spreads evictions evenly.
    #[inline]
    pub(crate) fn evict(&self, hash: u64, evicted: &Evicted, cause: Cause) {
        let totals = self.own_totals();
        totals.add(Counter::Evicted, 1);
        totals.add(Counter::Dropped, u64::from(evicted.fate == Fate::Dropped));
        let latest = &mut self.evictions.of(hash).lock()[evicted.fate as usize];
        if latest.len() == EVICTIONS_PER_SHARD {
            latest.pop_front();
        }
        latest.push_back((Timestamp(coarse_unix_millis()), evicted.clone(), cause));
    }

    /// Remembers what has happened to a block.
    pub fn note(&self, kind: IncidentKind, key: &BlockKey, reason: impl Into<String>) {
        self.history.lock().note(incident(Timestamp::now(), kind, key, reason.into()));
    }

    pub(crate) fn note_disk_failure(&self, reason: String) {
        let (time, kind) = (Timestamp::now(), IncidentKind::DiskFailed);
        self.history.lock().note(Incident {
            time,
            kind,
            worker: String::new(),
            blocks: None,
            reason,
        });
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        let total =
            |it: Counter| self.totals.iter().map(move |all| all.0[it as usize].load(Relaxed));
        Counters::from_fn(|counter| total(counter).fold(0, u64::wrapping_add))
    }

    /// The time since the totals were zero.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The latest incidents. They do not name the worker.
    pub fn incidents(&self, filter: &IncidentFilter) -> Vec<Incident> {
        let mut incidents = self.history.lock().latest(filter);
        incidents.reverse();
        for shard in self.evictions.iter() {
            let latest = shard.lock();
            let wanted = |key: &BlockKey| filter.block.as_ref().is_none_or(|block| block == key);
            incidents.extend(latest.iter().flatten().filter(|it| wanted(&it.1.key)).map(describe));
        }
        filter.apply(incidents)
    }
}

fn incident(time: Timestamp, kind: IncidentKind, key: &BlockKey, reason: String) -> Incident {
    let blocks = Some(Selector::Block(key.clone()));
    Incident { time, kind, worker: String::new(), blocks, reason }
}

fn describe((time, Evicted { key, fate }, cause): &Eviction) -> Incident {
    let cause = match cause {
        Cause::Block(heir) => format!("to make room for {heir}"),
        Cause::WorkingMemory => "to make room for working memory".to_owned(),
        Cause::Fragments => "because removed blocks have left the heap fragmented".to_owned(),
        Cause::Request => "on request".to_owned(),
    };
    let reason = match fate {
        Fate::Dropped => format!("dropped {cause}; its level keeps it only in memory"),
        Fate::OnDisk => format!("left memory {cause}; it is on disk"),
    };
    incident(*time, IncidentKind::Evicted, key, reason)
}
