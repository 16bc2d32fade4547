//! Who holds what in a cluster.
//!
//! [`State`] is a plain state machine: messages and the time go in, and answers come out. [`Master`]
//! drives it, with the sockets, the timers and the journal. Block bytes never pass through here.
//!
//! The journal holds the index of persistent blocks, the workers, the deletes that a worker has yet to
//! apply, the registered shuffles, and app leases and quotas. `MEMORY_ONLY` blocks are known from the
//! workers' block reports alone.

mod dedup;
mod directory;
mod journal;
mod lease;
pub mod placement;
mod roster;
mod service;
mod state;

pub use dedup::DedupCache;
pub use service::{Master, Policy, RunningMaster};
pub use state::{EntryBatch, JournalPosition, Quotas, Registration, State, Timing};
