//! One node's blocks. [`MemoryStore`] and [`DiskStore`] each hold bytes under a budget, and a
//! [`Node`] moves blocks between the two as their storage levels allow.
//!
//! There are no background threads. Work is done by the call that needs it: on its own thread where
//! that is quick, and on Tokio's blocking pool where it may wait for a device.

// The race tests compile `SimFs` against this build of the crate.
#[cfg(test)]
extern crate self as blockyard_store;

mod activity;
mod block;
mod block_map;
mod blocking;
mod budget;
mod changes;
mod comparison;
mod disk;
mod external;
mod key;
mod key_locks;
mod memory;
mod node;
mod packing;
#[cfg(test)]
mod race_tests;
mod shards;
mod store;
mod sync;
mod time;

pub use activity::Activity;
pub use block::{Block, Live};
pub use blocking::{allow_blocking, offload};
pub use changes::Changes;
pub use disk::{DiskStore, StorageIdentity, default_disk, fs, holds_cluster_blocks};
pub use external::{
    ExternalStore, ExternalWriter, ListedObject, ObjectId, StoreIdentity, StoreLease,
};
pub use key::Key;
pub use key_locks::{KeyGuard, KeyLocks};
pub use memory::MemoryStore;
pub use node::{
    Content, Node, Reader, Settings, Terms, Unrolling, WorkingMemory, Writer, default_memory,
};
pub use object_store;
pub use packing::{Deflater, Inflater};
pub use store::BlockStore;
pub use time::{Clock, SystemTimeSource, TimeSource};
