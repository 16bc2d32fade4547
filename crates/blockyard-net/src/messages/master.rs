//! What workers and the master say to each other.

use blockyard_core::CopyStatus;
use prost::Message;

use super::{BlockStatus, Coded, Holder, Key, Peer, Quota, Selector, Usage};

/// Joins a cluster, and leaves the registration held. The worker's other calls address that.
#[derive(Clone, Message)]
pub struct Register {
    #[prost(message, required, tag = 1)]
    pub peer: Peer,
    /// The cluster that the worker's directories belong to.
    #[prost(fixed64, optional, tag = 2)]
    pub cluster: Option<u64>,
    /// The highest generation among its shared blocks, if it has any.
    #[prost(uint64, optional, tag = 3)]
    pub highest_generation: Option<u64>,
    #[prost(bool, tag = 4)]
    pub rejoin: bool,
    /// The URL of its external store, if it was given one.
    #[prost(string, optional, tag = 5)]
    pub external: Option<String>,
    #[prost(message, required, tag = 6)]
    pub storage: StorageIdentity,
    /// The highest [`Reported::watermark`] that the worker's directories have recorded.
    #[prost(uint64, tag = 7)]
    pub master_watermark: u64,
    /// Whether this process has been registered before, with any master.
    #[prost(bool, tag = 8)]
    pub was_registered: bool,
    /// The cluster time according to the worker's clock, in milliseconds since 1970.
    #[prost(uint64, tag = 9)]
    pub time: u64,
}

/// Identifies the machine boot and the version of the directories that a worker process has opened.
#[derive(Clone, Copy, Message)]
pub struct StorageIdentity {
    #[prost(fixed64, tag = 1)]
    pub boot_id: u64,
    /// Identifies the directory's lock file. Two live processes never have the same value.
    #[prost(fixed64, tag = 2)]
    pub lock_id: u64,
    /// Increases each time the directories are opened.
    #[prost(uint64, tag = 3)]
    pub run: u64,
    /// The `run` that the directories held when they were opened.
    #[prost(uint64, tag = 4)]
    pub previous_run: u64,
    /// Whether a directory is missing, empty, outdated or has unreadable records.
    #[prost(bool, tag = 5)]
    pub degraded: bool,
}

/// The duration of a worker's read lease, and the number of votes that extend it without the master.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct LeaseTerms {
    #[prost(uint64, tag = 1)]
    pub duration_millis: u64,
    /// Includes the worker's own vote. [`LeaseTerms::NO_QUORUM`] forbids extension.
    #[prost(uint32, tag = 2)]
    pub quorum: u32,
}

impl LeaseTerms {
    pub const NO_QUORUM: u32 = u32::MAX;
    /// The terms of a worker that holds no lease.
    pub const NONE: Self = Self { duration_millis: 0, quorum: Self::NO_QUORUM };

    pub fn get_duration(self) -> std::time::Duration {
        std::time::Duration::from_millis(self.duration_millis)
    }

    /// Returns the terms that permit whatever `self` or `other` permits.
    pub fn union(self, other: Self) -> Self {
        Self {
            duration_millis: self.duration_millis.max(other.duration_millis),
            quorum: self.quorum.min(other.quorum),
        }
    }

    /// Returns the terms that permit only what both `self` and `other` permit.
    pub fn intersect(self, other: Self) -> Self {
        Self {
            duration_millis: self.duration_millis.min(other.duration_millis),
            quorum: self.quorum.max(other.quorum),
        }
    }
}

/// Tells the master that a worker process has stopped serving for good, which ends its lease.
#[derive(Message)]
pub struct DeregisterRequest {
    #[prost(fixed64, tag = 1)]
    pub worker: u64,
    #[prost(fixed64, tag = 2)]
    pub incarnation: u64,
    /// Whether every replica at a persistent level is synced to disk.
    #[prost(bool, tag = 3)]
    pub flushed: bool,
}

/// Requests a current fencing token for the write lock or replication task `number`, if it is active.
#[derive(Message)]
pub struct RefreshTokenRequest {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(uint64, tag = 2)]
    pub number: u64,
}

#[derive(Message)]
pub struct Registered {
    #[prost(fixed64, tag = 1)]
    pub cluster: u64,
    /// Like generations and the numbers of removals and tasks, it comes from the master's one counter.
    #[prost(uint64, tag = 2)]
    pub registration: u64,
    #[prost(uint64, tag = 3)]
    pub timeout_millis: u64,
    /// The last removal that the worker need not apply.
    #[prost(uint64, tag = 4)]
    pub applied: u64,
    /// The URL of the cluster's external store.
    #[prost(string, optional, tag = 5)]
    pub external: Option<String>,
    /// As [`Reported::time`].
    #[prost(uint64, tag = 6)]
    pub time: u64,
}

/// Waits until there are orders.
#[derive(Message)]
pub struct Listen {
    #[prost(uint64, tag = 1)]
    pub applied: u64,
    /// That of the peers which the worker knows, or zero.
    #[prost(uint64, tag = 2)]
    pub epoch: u64,
}

#[derive(Message)]
pub struct Orders {
    #[prost(message, repeated, tag = 1)]
    pub removals: Vec<Removal>,
    /// Whether more removals are waiting.
    #[prost(bool, tag = 2)]
    pub more: bool,
    #[prost(message, repeated, tag = 3)]
    pub tasks: Vec<Task>,
    #[prost(uint64, tag = 4)]
    pub epoch: u64,
    /// All workers, if the epoch is new.
    #[prost(message, repeated, tag = 5)]
    pub peers: Vec<Peer>,
}

/// Removes the selected copies of generations before `below`.
#[derive(Clone, Message)]
pub struct Removal {
    #[prost(uint64, tag = 1)]
    pub number: u64,
    #[prost(message, required, tag = 2)]
    pub selector: Selector,
    #[prost(uint64, tag = 3)]
    pub below: u64,
}

/// Tells a worker to fetch a copy from one of `holders`, or to delete its own once it has found all
/// of theirs intact.
#[derive(Clone, Message)]
pub struct Task {
    #[prost(uint64, tag = 1)]
    pub number: u64,
    #[prost(bool, tag = 2)]
    pub trim: bool,
    #[prost(message, required, tag = 3)]
    pub key: Key,
    #[prost(uint64, tag = 4)]
    pub generation: u64,
    /// The block's level.
    #[prost(uint32, tag = 5)]
    pub level: u32,
    #[prost(message, repeated, tag = 6)]
    pub holders: Vec<Holder>,
    /// The worker is to move its copy to the external store instead.
    #[prost(bool, tag = 7)]
    pub export: bool,
    /// That of the block, or zero.
    #[prost(uint64, tag = 8)]
    pub expiry: u64,
}

/// A batch of changes, and the worker's heartbeat. One is under way at a time.
#[derive(Message)]
pub struct Report {
    #[prost(message, repeated, tag = 1)]
    pub changes: Vec<Change>,
    /// The position of the last of them among the worker's changes.
    #[prost(uint64, tag = 2)]
    pub through: u64,
    /// Whether the worker has now reported every block since it registered.
    #[prost(bool, tag = 3)]
    pub complete: bool,
    /// The last removal that was applied before the changes were read.
    #[prost(uint64, tag = 4)]
    pub applied: u64,
    #[prost(message, repeated, tag = 5)]
    pub outcomes: Vec<Outcome>,
    #[prost(message, required, tag = 6)]
    pub usage: Usage,
    /// Whether it refuses new copies and has no shared block left.
    #[prost(bool, tag = 7)]
    pub drained: bool,
    /// If a failing directory keeps it from storing a removal: the last one before that.
    #[prost(uint64, optional, tag = 8)]
    pub stored_only: Option<u64>,
}

#[derive(Message)]
pub struct Change {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    /// Absent if the worker has no copy.
    #[prost(message, optional, tag = 2)]
    pub copy: Option<CopyState>,
}

#[derive(Clone, Copy, Message)]
pub struct CopyState {
    #[prost(uint64, tag = 1)]
    pub generation: u64,
    #[prost(uint64, tag = 2)]
    pub size: u64,
    #[prost(uint32, tag = 3)]
    pub level: u32,
    #[prost(uint32, tag = 4)]
    pub placement: u32,
    #[prost(bool, tag = 5)]
    pub damaged: bool,
    #[prost(uint64, tag = 6)]
    pub stored_size: u64,
    /// Zero for never.
    #[prost(uint64, tag = 7)]
    pub expiry: u64,
    /// The content digest, if the worker has computed it.
    #[prost(fixed64, optional, tag = 8)]
    pub digest: Option<u64>,
}

impl From<&CopyStatus> for CopyState {
    fn from(copy: &CopyStatus) -> Self {
        let CopyStatus { generation, size, stored_size, damaged, .. } = *copy;
        Self {
            generation,
            size,
            level: copy.level.code(),
            placement: copy.placement.code(),
            damaged,
            stored_size,
            expiry: copy.expiry.expiry_code(),
            digest: copy.digest,
        }
    }
}

#[derive(Message)]
pub struct Outcome {
    #[prost(uint64, tag = 1)]
    pub task: u64,
    #[prost(string, optional, tag = 2)]
    pub failure: Option<String>,
}

#[derive(Message)]
pub struct Reported {
    /// Reported copies that have lost to another block of their name. They are not numbered.
    #[prost(message, repeated, tag = 1)]
    pub discards: Vec<Removal>,
    /// The renewed lease, counted from when the request was sent. Absent while deletes are unapplied.
    #[prost(message, optional, tag = 2)]
    pub lease: Option<LeaseTerms>,
    /// The cluster time in milliseconds since 1970, or 0 while no other machine has confirmed it.
    #[prost(uint64, tag = 3)]
    pub time: u64,
    /// The highest generation or delete number in the synced journal, or 0 while the master recovers.
    #[prost(uint64, tag = 4)]
    pub watermark: u64,
    /// The reported replicas whose put has not committed, or whose delete the worker has not applied.
    #[prost(message, repeated, tag = 5)]
    pub uncommitted: Vec<Key>,
}

/// Waits until the name is free for a put, and leaves the claim held. Letting go of it without a
/// [`Commit`] removes whatever the put may have stored.
#[derive(Message)]
pub struct Claim {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(uint64, tag = 2)]
    pub wait_millis: u64,
    #[prost(message, optional, tag = 3)]
    pub call: Option<crate::CallId>,
    /// Whether the put's level survives a restart, so that the block needs a journal entry.
    #[prost(bool, tag = 4)]
    pub persistent: bool,
    /// Whether the put's level survives a power cut, so that the journal entry needs a sync.
    #[prost(bool, tag = 5)]
    pub synced: bool,
    /// The generation of an existing block with no readable replica. If it is still current, the put
    /// gets a new generation, which replaces it.
    #[prost(uint64, optional, tag = 6)]
    pub replaced_generation: Option<u64>,
}

#[derive(Message)]
pub struct Claimed {
    /// It is the generation too, unless the block exists.
    #[prost(uint64, tag = 1)]
    pub number: u64,
    #[prost(message, optional, tag = 2)]
    pub existing: Option<BlockStatus>,
    /// That of the present peers.
    #[prost(uint64, tag = 3)]
    pub epoch: u64,
    /// That of the app, if it has a limit and the block is new.
    #[prost(message, optional, tag = 4)]
    pub quota: Option<Quota>,
    /// Whether [`Claim::wait_millis`] passed while the name was locked. No lock is granted then.
    #[prost(bool, tag = 5)]
    pub busy: bool,
    /// Why nothing may be uploaded to the external store.
    #[prost(string, optional, tag = 6)]
    pub external_error: Option<String>,
}

/// Ends a claim.
#[derive(Message)]
pub struct Commit {
    #[prost(message, repeated, tag = 1)]
    pub receipts: Vec<Receipt>,
    /// The put has failed and may have left copies. The answer comes when they are gone.
    #[prost(bool, tag = 2)]
    pub undo: bool,
}

/// Stands for the external store where a worker's id is expected.
pub const EXTERNAL_HOLDER: u64 = u64::MAX;

/// A worker's word that it has stored a copy.
#[derive(Clone, Copy, Message)]
pub struct Receipt {
    #[prost(fixed64, tag = 1)]
    pub worker: u64,
    #[prost(uint64, tag = 2)]
    pub registration: u64,
    /// The position of a change with which the worker reports the copy itself.
    #[prost(uint64, tag = 3)]
    pub position: u64,
    #[prost(message, required, tag = 4)]
    pub copy: CopyState,
}
