//! The entries of the master's journal. These messages are a stored format: see `docs/formats.md`.

use prost::Message;

use super::{
    AppLifetime, AppQuota, Key, LeaseTerms, Peer, RegisteredShuffle, Removal, StorageIdentity,
};

/// A batch of consecutive journal entries.
#[derive(Message)]
pub struct JournalPage {
    #[prost(uint32, tag = 1)]
    pub version: u32,
    /// In version 1, the page replaces all earlier pages. In version 2, it ends a snapshot.
    #[prost(bool, tag = 2)]
    pub completes_snapshot: bool,
    #[prost(message, repeated, tag = 3)]
    pub entries: Vec<JournalEntry>,
    /// The log index of the entry before `entries`.
    #[prost(uint64, tag = 4)]
    pub previous_index: u64,
    /// The last log index that was synced when the page was written.
    #[prost(uint64, tag = 5)]
    pub synced_index: u64,
}

impl JournalPage {
    /// Appends `entry` to `encoded_page`. Protobuf messages merge by concatenation.
    pub fn append_entry(encoded_page: &mut Vec<u8>, entry: &JournalEntry) {
        prost::encoding::message::encode(3, entry, encoded_page);
    }
}

/// One change to the master's state. Any field may be absent, and applying an entry twice is harmless.
#[derive(Message)]
pub struct JournalEntry {
    #[prost(fixed64, optional, tag = 1)]
    pub cluster: Option<u64>,
    /// The master's counter stays below this value.
    #[prost(uint64, optional, tag = 2)]
    pub counter_end: Option<u64>,
    #[prost(message, optional, boxed, tag = 3)]
    pub worker: Option<Box<Peer>>,
    /// The last delete that `worker` has stored or, without `worker`, that all workers have stored.
    #[prost(uint64, tag = 4)]
    pub applied: u64,
    /// The id of a worker that is removed from the cluster with its replicas.
    #[prost(fixed64, optional, tag = 5)]
    pub forgotten: Option<u64>,
    /// Also removes the index entries, shuffles and app leases that it selects.
    #[prost(message, optional, tag = 6)]
    pub removal: Option<Removal>,
    #[prost(message, optional, boxed, tag = 7)]
    pub shuffle: Option<Box<RegisteredShuffle>>,
    #[prost(message, optional, tag = 8)]
    pub lifetime: Option<AppLifetime>,
    /// Ends with the app's lease, if the app has one.
    #[prost(message, optional, tag = 9)]
    pub quota: Option<AppQuota>,
    /// Accompanies `worker`. Version 1 has none.
    #[prost(message, optional, boxed, tag = 10)]
    pub worker_record: Option<Box<WorkerRecord>>,
    /// Replaces the index entry of its key. Without replicas, it removes the entry.
    #[prost(message, optional, tag = 11)]
    pub block: Option<BlockRecord>,
    #[prost(message, optional, tag = 12)]
    pub write_intent: Option<WriteIntent>,
    /// The union of the terms of all leases that may be valid.
    #[prost(message, optional, tag = 13)]
    pub lease_bound: Option<LeaseTerms>,
    #[prost(message, optional, boxed, tag = 14)]
    pub external: Option<Box<ExternalRecord>>,
    /// The put or delete that has taken effect with this entry.
    #[prost(message, optional, tag = 15)]
    pub call: Option<CallRecord>,
    /// A lower bound of the journal's watermark: its highest generation or delete number.
    #[prost(uint64, tag = 16)]
    pub watermark: u64,
    /// The watermark when a worker was last removed.
    #[prost(uint64, tag = 17)]
    pub worker_removal_watermark: u64,
    /// A lower bound of the cluster time, in milliseconds since 1970.
    #[prost(uint64, tag = 18)]
    pub time: u64,
    /// The workers that have to apply `removal` or be fenced before it is finished.
    #[prost(fixed64, repeated, tag = 19)]
    pub awaited_workers: Vec<u64>,
    /// Identifies the directory's lock file, and so changes when the directory is copied.
    #[prost(fixed64, optional, tag = 20)]
    pub directory_id: Option<u64>,
}

/// What the master stores about a worker, in addition to its [`Peer`].
#[derive(Clone, Copy, Message)]
pub struct WorkerRecord {
    #[prost(message, required, tag = 1)]
    pub storage: StorageIdentity,
    /// Whether the worker runs in the master's process.
    #[prost(bool, tag = 2)]
    pub colocated: bool,
    /// Whether the worker's lease is proven to have ended.
    #[prost(bool, tag = 3)]
    pub fenced: bool,
    /// Present once the process has deregistered: whether it had flushed its replicas.
    #[prost(bool, optional, tag = 4)]
    pub flushed: Option<bool>,
    /// Whether the process may hold `MEMORY_ONLY` replicas, which the journal does not list.
    #[prost(bool, tag = 5)]
    pub has_volatile_replicas: bool,
    /// Whether the worker brings replicas from outside the cluster that it has yet to report.
    #[prost(bool, tag = 6)]
    pub importing: bool,
    /// The index may lack the worker's replicas from this generation on, until its next full report.
    #[prost(uint64, optional, tag = 7)]
    pub first_unindexed_generation: Option<u64>,
    /// The highest watermark that the worker can have received, if it has not registered since.
    #[prost(uint64, optional, tag = 8)]
    pub watermark_limit: Option<u64>,
    /// Whether a newer worker has taken this worker's name.
    #[prost(bool, tag = 9)]
    pub replaced: bool,
    /// Whether the journal is a copy, and the worker has yet to confirm that it is not outdated.
    #[prost(bool, tag = 10)]
    pub must_confirm_journal: bool,
}

/// The index entry of a persistent block.
#[derive(Message)]
pub struct BlockRecord {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(uint64, tag = 2)]
    pub generation: u64,
    #[prost(uint64, tag = 3)]
    pub size: u64,
    #[prost(uint64, tag = 4)]
    pub stored_size: u64,
    #[prost(fixed64, optional, tag = 5)]
    pub digest: Option<u64>,
    /// Zero for never.
    #[prost(uint64, tag = 6)]
    pub expiry: u64,
    #[prost(message, repeated, tag = 7)]
    pub replicas: Vec<ReplicaRecord>,
}

#[derive(Clone, Copy, Message)]
pub struct ReplicaRecord {
    /// A worker's id, or [`EXTERNAL_HOLDER`](super::EXTERNAL_HOLDER).
    #[prost(fixed64, tag = 1)]
    pub worker: u64,
    #[prost(uint32, tag = 2)]
    pub level: u32,
    /// Whether the worker's directories lack the replica.
    #[prost(bool, tag = 3)]
    pub missing: bool,
}

/// A write lock for a new persistent block. The next [`BlockRecord`] or delete of the key ends it.
#[derive(Clone, Message)]
pub struct WriteIntent {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(uint64, tag = 2)]
    pub generation: u64,
    /// The worker that stores the first replica.
    #[prost(fixed64, tag = 3)]
    pub worker: u64,
    /// The boot of the master's machine, if the put's level survives a power cut.
    #[prost(fixed64, optional, tag = 4)]
    pub synced_in_boot: Option<u64>,
}

/// The external store that the index refers to.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ExternalRecord {
    /// Absent until the master has first owned a store.
    #[prost(fixed64, optional, tag = 1)]
    pub store_id: Option<u64>,
    /// Increases each time another cluster takes the store over.
    #[prost(uint64, tag = 2)]
    pub epoch: u64,
    /// The index may lack objects from this generation on, until the store has been listed.
    #[prost(uint64, optional, tag = 3)]
    pub first_unindexed_generation: Option<u64>,
}

/// The result of a put or a delete, by idempotency key.
#[derive(Clone, Copy, Message)]
pub struct CallRecord {
    #[prost(message, required, tag = 1)]
    pub call: crate::CallId,
    /// The number of a delete. It is absent for a put.
    #[prost(uint64, optional, tag = 2)]
    pub delete_number: Option<u64>,
    #[prost(uint64, tag = 3)]
    pub deleted_count: u64,
}
