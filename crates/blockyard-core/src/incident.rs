//! Things that an operator may ask the reason for, and a bounded memory of them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::str::FromStr;

use crate::{BlockKey, Error, ErrorKind, Result, Selector, Timestamp};

/// How many of each kind a process remembers. Frequent kinds cannot push out rare ones.
const KEPT_OF_EACH_KIND: usize = 512;

/// Something that happened, with its reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    /// By the clock of the process that noted it.
    pub time: Timestamp,
    /// What happened.
    pub kind: IncidentKind,
    /// The worker's name. It is empty if no one worker is concerned.
    pub worker: String,
    /// The blocks that it happened to, if any.
    pub blocks: Option<Selector>,
    /// Why, in words.
    pub reason: String,
}

/// What an [`Incident`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IncidentKind {
    /// A block left memory, or moved from a disk to the external store.
    Evicted,
    /// A put failed.
    Refused,
    /// A time to live, or an app's lifetime, ended.
    Expired,
    /// Someone removed blocks from a cluster.
    Removed,
    /// A read found a copy damaged or unreadable.
    Corrupt,
    /// A worker fetched a copy that was missing.
    Repaired,
    /// A worker registered with the master.
    WorkerJoined,
    /// A worker was lost or forgotten.
    WorkerLost,
    /// A worker could not write to one of its directories.
    DiskFailed,
    /// A replica is missing from its worker's directories, or was given up for good.
    Lost,
}

impl IncidentKind {
    /// Each kind with its name, in the order of their definition.
    pub const NAMES: [(Self, &str); 10] = [
        (Self::Evicted, "evicted"),
        (Self::Refused, "refused"),
        (Self::Expired, "expired"),
        (Self::Removed, "removed"),
        (Self::Corrupt, "corrupt"),
        (Self::Repaired, "repaired"),
        (Self::WorkerJoined, "worker-joined"),
        (Self::WorkerLost, "worker-lost"),
        (Self::DiskFailed, "disk-failed"),
        (Self::Lost, "lost"),
    ];
}

impl fmt::Display for IncidentKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for IncidentKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        named.map(|(kind, _)| *kind).ok_or_else(|| {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            ErrorKind::Invalid.because(format!("{text:?} is no kind of event; use one of {names}"))
        })
    }
}

/// Which incidents are wanted.
#[derive(Clone, Debug)]
pub struct IncidentFilter {
    /// Only those of this kind.
    pub kind: Option<IncidentKind>,
    /// Only those that concern this block, which need not exist any more.
    pub block: Option<BlockKey>,
    /// Only the latest so many of each kind. The default is 20.
    pub limit: usize,
}

impl Default for IncidentFilter {
    fn default() -> Self {
        Self { kind: None, block: None, limit: 20 }
    }
}

impl IncidentFilter {
    /// Those that are wanted, the latest first. Of two at the same time, the one given last is later.
    pub fn apply(&self, incidents: impl IntoIterator<Item = Incident>) -> Vec<Incident> {
        let mut wanted = Vec::from_iter(incidents.into_iter().filter(|it| self.matches(it)));
        wanted.sort_by_key(|it| it.time);
        wanted.reverse();
        let mut counts = [0; IncidentKind::NAMES.len()];
        wanted.retain(|it| {
            counts[it.kind as usize] += 1;
            counts[it.kind as usize] <= self.limit
        });
        wanted
    }

    fn matches(&self, Incident { kind, blocks, .. }: &Incident) -> bool {
        self.kind.is_none_or(|wanted| wanted == *kind)
            && self.block.as_ref().is_none_or(|key| blocks.iter().any(|it| it.matches(key)))
    }
}

/// The latest incidents of each kind.
#[derive(Default)]
pub struct History(BTreeMap<IncidentKind, VecDeque<Incident>>);

impl History {
    /// Remembers an incident, in the place of the oldest of its kind if need be.
    pub fn note(&mut self, incident: Incident) {
        let kept = self.0.entry(incident.kind).or_default();
        if kept.len() == KEPT_OF_EACH_KIND {
            kept.pop_front();
        }
        kept.push_back(incident);
    }

    /// See [`IncidentFilter::apply`].
    pub fn latest(&self, filter: &IncidentFilter) -> Vec<Incident> {
        filter.apply(self.0.values().flatten().filter(|it| filter.matches(it)).cloned())
    }
}
