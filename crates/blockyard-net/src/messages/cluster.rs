//! The requests about a whole cluster. The master answers them, and a worker passes them on.

use std::time::Duration;

use blockyard_core::{self as core, Location, Result, Timestamp, check_label};
use prost::Message;

use super::{Coded, Key, Selector, Usage};
use crate::CallId;

/// Asks a daemon what it is.
#[derive(Message)]
pub struct Hello {
    /// Whether to name the other daemons too.
    #[prost(bool, tag = 1)]
    pub others: bool,
}

#[derive(Message)]
pub struct Greeting {
    #[prost(bool, tag = 1)]
    pub is_master: bool,
    /// Whether a worker at this address can serve blocks at present.
    #[prost(bool, tag = 2)]
    pub serving: bool,
    #[prost(bool, tag = 3)]
    pub draining: bool,

    /// The addresses of the master and of some workers that are in service.
    #[prost(string, repeated, tag = 5)]
    pub others: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Peer {
    #[prost(fixed64, tag = 1)]
    pub id: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub address: String,
    /// Empty if it has none.
    #[prost(string, tag = 4)]
    pub rack: String,
    #[prost(bool, tag = 5)]
    pub draining: bool,
    #[prost(bool, tag = 6)]
    pub lost: bool,
    /// Whether it is connected to the master and has reported all its blocks.
    #[prost(bool, tag = 7)]
    pub ready: bool,
    /// The random id of the worker's current process.
    #[prost(fixed64, tag = 8)]
    pub incarnation: u64,
    /// Whether other workers must deny this worker's [`LeaseVoteRequest`](super::LeaseVoteRequest).
    #[prost(bool, tag = 9)]
    pub suspended: bool,
}

impl Peer {
    /// Whether new copies may go to it.
    pub fn takes_copies(&self) -> bool {
        self.ready && !self.draining
    }

    /// Its address without the port.
    pub fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or(&self.address, |(host, _)| host)
    }

    /// Checks the texts, which end up in logs and tables.
    pub fn check(&self) -> Result<()> {
        let optional = [("an address", &self.address), ("a rack's name", &self.rack)];
        let mut given = optional.into_iter().filter(|(_, text)| !text.is_empty());
        given.try_for_each(|(what, text)| check_label(what, text))?;
        check_label("a worker's name", &self.name)
    }
}

#[derive(Clone, Message)]
pub struct Holder {
    #[prost(message, required, tag = 1)]
    pub peer: Peer,
    #[prost(uint32, tag = 2)]
    pub placement: u32,
    /// The level of this copy.
    #[prost(uint32, tag = 3)]
    pub level: u32,
    #[prost(bool, tag = 4)]
    pub damaged: bool,
}

#[derive(Clone, Message)]
pub struct BlockStatus {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(uint64, tag = 2)]
    pub size: u64,
    #[prost(uint32, tag = 3)]
    pub level: u32,
    #[prost(uint64, tag = 4)]
    pub generation: u64,
    #[prost(message, repeated, tag = 5)]
    pub holders: Vec<Holder>,
    #[prost(bool, tag = 6)]
    pub private: bool,
    #[prost(uint64, tag = 7)]
    pub stored_size: u64,
    #[prost(bool, tag = 8)]
    pub external: bool,
    /// Zero for never.
    #[prost(uint64, tag = 9)]
    pub expiry: u64,
    /// The content digest in the block index, if it is known.
    #[prost(fixed64, optional, tag = 10)]
    pub digest: Option<u64>,
    /// The clock of `expiry` minus the responding process's wall clock, in milliseconds.
    #[prost(sint64, tag = 11)]
    pub clock_offset_millis: i64,
    /// The names of the workers whose directories lack the replica that the index lists.
    #[prost(string, repeated, tag = 12)]
    pub missing_from: Vec<String>,
}

impl BlockStatus {
    pub fn expires_at(&self) -> Timestamp {
        Timestamp::from_expiry_code(self.expiry)
    }

    /// The status of a block as far as one copy tells.
    pub fn of_copy(copy: &core::CopyStatus, peer: Peer) -> Self {
        let core::CopyStatus { size, stored_size, generation, private, damaged, .. } = *copy;
        let (level, placement) = (copy.level.code(), copy.placement.code());
        let holders = vec![Holder { peer, placement, level, damaged }];
        Self {
            name: copy.id.to_string(),
            size,
            stored_size,
            level,
            generation,
            holders,
            private,
            external: false,
            expiry: copy.expiry.expiry_code(),
            digest: copy.digest,
            ..Self::default()
        }
    }

    pub fn checked(self) -> Result<core::BlockStatus> {
        let Self { size, stored_size, generation, private, external, .. } = self;
        let expiry = Some(self.expires_at()).filter(|&expiry| expiry < Timestamp::AT_STOP);
        let expiry = expiry
            .map(|expiry| Timestamp(expiry.0.saturating_sub_signed(self.clock_offset_millis)));
        let locations = self.holders.into_iter().filter(|it| !it.peer.lost).map(|holder| {
            let (placement, damaged) = (Coded::from_code(holder.placement)?, holder.damaged);
            holder.peer.check().map(|()| Location { worker: holder.peer.name, placement, damaged })
        });
        let (id, level) = (self.name.parse()?, Coded::from_code(self.level)?);
        let locations = locations.collect::<Result<_>>()?;
        Ok(core::BlockStatus {
            id,
            size,
            stored_size,
            level,
            generation,
            expiry,
            private,
            external,
            locations,
        })
    }
}

/// Asks where blocks are. The answer leaves out those that do not exist.
#[derive(Clone, Message)]
pub struct Stat {
    #[prost(string, tag = 1)]
    pub app: String,
    #[prost(string, repeated, tag = 2)]
    pub names: Vec<String>,
    /// How long to wait for puts in progress, if at all.
    #[prost(uint64, optional, tag = 3)]
    pub wait_millis: Option<u64>,
    /// Whether a worker should ask every worker and not the master, which finds private blocks too.
    #[prost(bool, tag = 4)]
    pub survey: bool,
}

/// Asks for a page of the blocks whose names come after `after`.
#[derive(Message)]
pub struct List {
    #[prost(string, tag = 1)]
    pub app: String,
    #[prost(string, tag = 2)]
    pub prefix: String,
    #[prost(string, tag = 3)]
    pub after: String,
}

#[derive(Message)]
pub struct Listing {
    #[prost(message, repeated, tag = 1)]
    pub blocks: Vec<BlockStatus>,
    /// Where the next page starts, if there is one.
    #[prost(string, optional, tag = 2)]
    pub after: Option<String>,
    /// Whether [`Stat::wait_millis`] passed during a put of one of the names. `blocks` is empty then.
    #[prost(bool, tag = 3)]
    pub busy: bool,
}

#[derive(Message)]
pub struct Status {}

#[derive(Message)]
pub struct ClusterStatus {
    #[prost(uint64, tag = 1)]
    pub blocks: u64,
    #[prost(uint64, tag = 2)]
    pub under_replicated: u64,
    #[prost(message, repeated, tag = 3)]
    pub workers: Vec<WorkerStatus>,
}

#[derive(Message)]
pub struct WorkerStatus {
    #[prost(message, required, tag = 1)]
    pub peer: Peer,
    #[prost(message, required, tag = 2)]
    pub usage: Usage,
}

impl ClusterStatus {
    pub fn checked(self) -> Result<core::ClusterStatus> {
        let workers = self.workers.into_iter().map(|WorkerStatus { peer, usage }| {
            peer.check()?;
            let state = match peer {
                Peer { lost: true, .. } => core::WorkerState::Lost,
                Peer { draining: true, .. } => core::WorkerState::Draining,
                _ => core::WorkerState::Live,
            };
            let uptime = Duration::from_millis(usage.uptime_millis);
            let (rack, usage) = (Some(peer.rack).filter(|rack| !rack.is_empty()), usage.into());
            Ok(core::WorkerStatus {
                name: peer.name,
                address: peer.address,
                rack,
                state,
                usage,
                uptime,
            })
        });
        let (blocks, under_replicated) = (self.blocks, self.under_replicated);
        Ok(core::ClusterStatus {
            blocks,
            under_replicated,
            workers: workers.collect::<Result<_>>()?,
        })
    }
}

#[derive(Clone, Message)]
pub struct Remove {
    #[prost(message, required, tag = 1)]
    pub selector: Selector,
    /// For one block: nothing is removed unless it has this generation.
    #[prost(uint64, optional, tag = 2)]
    pub generation: Option<u64>,
    #[prost(message, optional, tag = 3)]
    pub call: Option<CallId>,
}

impl Remove {
    /// A new call, for blocks of any generation.
    pub fn of(selector: &core::Selector) -> Self {
        Self { selector: selector.into(), generation: None, call: Some(CallId::fresh()) }
    }
}

/// Has an app cleared if this is not repeated in time. With zero it only asks. The answer is the app's
/// lifetime, or zero. It is also what is stored.
#[derive(Clone, Message)]
pub struct AppLifetime {
    #[prost(string, tag = 1)]
    pub app: String,
    #[prost(uint64, tag = 2)]
    pub millis: u64,
}

/// Starts a drain, or asks how it is getting on, or ends it.
#[derive(Message)]
pub struct Drain {
    /// A worker's name or address.
    #[prost(string, tag = 1)]
    pub worker: String,
    #[prost(bool, tag = 2)]
    pub cancel: bool,
}

#[derive(Message)]
pub struct DrainProgress {
    #[prost(uint64, tag = 1)]
    pub blocks_left: u64,
    #[prost(bool, tag = 2)]
    pub done: bool,
    /// Why nothing is moving, if nothing is.
    #[prost(string, optional, tag = 3)]
    pub stuck: Option<String>,
}

#[derive(Message)]
pub struct Forget {
    #[prost(string, tag = 1)]
    pub worker: String,
}

/// Leaves a subscription held.
#[derive(Message)]
pub struct Subscribe {}

/// Waits for the next events of a held subscription.
#[derive(Message)]
pub struct NextEvents {}

#[derive(Message)]
pub struct Events {
    #[prost(message, repeated, tag = 1)]
    pub events: Vec<Event>,
}

#[derive(Message)]
pub struct Event {
    /// 0 missed, 1 worker joined, 2 worker lost, 3 block changed.
    #[prost(uint32, tag = 1)]
    kind: u32,
    #[prost(string, tag = 2)]
    worker: String,
    #[prost(message, required, tag = 3)]
    key: Key,
    #[prost(uint32, optional, tag = 4)]
    placement: Option<u32>,
}

impl From<core::Event> for Event {
    fn from(event: core::Event) -> Self {
        match event {
            core::Event::WorkerJoined(worker) => Self { kind: 1, worker, ..Self::default() },
            core::Event::WorkerLost(worker) => Self { kind: 2, worker, ..Self::default() },
            core::Event::BlockChanged { key, worker, placement } => {
                Self { kind: 3, worker, key: (&key).into(), placement: placement.map(Coded::code) }
            }
            _ => Self::default(),
        }
    }
}

impl Event {
    pub fn checked(self) -> Result<core::Event> {
        let (worker, placement) = (self.worker, self.placement.map(Coded::from_code).transpose()?);
        Ok(match self.kind {
            1 => core::Event::WorkerJoined(worker),
            2 => core::Event::WorkerLost(worker),
            3 => core::Event::BlockChanged { key: self.key.checked()?, worker, placement },
            _ => core::Event::Missed,
        })
    }
}
