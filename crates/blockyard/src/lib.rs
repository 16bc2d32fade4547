//! Immutable blocks, kept in memory while they fit and on disk when they do not.
//!
//! A put says what it stored, and a get returns exactly those bytes or says why it cannot.
//!
//! ```
//! # fn main() -> blockyard::Result<()> {
//! # let temporary = tempfile::tempdir()?;
//! # let directory = temporary.path();
//! let yard = blockyard::blocking::BlockManager::open(directory)?;
//! yard.put("greeting", "hello")?; // Synced to disk.
//! assert_eq!(*yard.get("greeting")?.unwrap(), *b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! [`BlockManager`] is the async form, for Tokio, and [`blocking::BlockManager`] is for threads.
//! Either one is *embedded*, with directories and budgets of its own, or *connected* to a daemon.
//! An embedded one can [join](Builder::join) a cluster as a worker. The operations are the same.
//!
//! ```
//! use blockyard::{BlockId, BlockManager, StorageLevel};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> blockyard::Result<()> {
//! # let temporary = tempfile::tempdir()?;
//! # let directory = temporary.path();
//! let yard = BlockManager::builder(directory).memory(512 << 20).open().await?;
//! let partition = yard
//!     .get_or_compute(BlockId::rdd(7, 0), StorageLevel::MEMORY_AND_DISK, || async {
//!         Ok::<_, blockyard::Error>(vec![42; 1000])
//!     })
//!     .await?;
//! assert_eq!(partition.len(), 1000);
//! assert_eq!(yard.remove_rdd(7).await?, 1);
//! # Ok(())
//! # }
//! ```

mod accounts;
#[cfg(feature = "arrow")]
pub mod arrow;
pub mod blocking;
mod broadcast;
mod builder;
mod compute;
mod control;
mod events;
mod manager;
mod master;
mod reader;
pub mod records;
pub mod shuffle;
mod writer;

pub use accounts::Query;
#[cfg(feature = "arrow")]
pub use arrow::{BatchReader, BatchWriter};
pub use blockyard_core::{
    App, AppStatus, BlockId, BlockKey, BlockKind, BlockStatus, ClusterStatus, Codec, Compression,
    Counter, Counters, Durability, Error, ErrorKind, Event, Evicted, Family, Fate, Footprint,
    GroupStatus, HoldKind, Holder, Incident, IncidentFilter, IncidentKind, Lifetime, Location,
    MemoryStatus, Placement, PutOptions, PutResult, Quota, Result, Scope, Selector, Source,
    StorageLevel, Timestamp, TypeDescription, Usage, WorkerState, WorkerStatus, display_size,
    parse_duration, parse_size,
};
pub use blockyard_master::{Policy, Quotas, Timing};
pub use blockyard_net::{Access, DEFAULT_ADDRESS, Secret, Server, Token};
pub use blockyard_store::{
    Block, BlockStore, DiskStore, ExternalStore, MemoryStore, WorkingMemory, object_store,
};
pub use blockyard_worker::Scratch;
pub use builder::Builder;
pub use bytes::Bytes;
pub use events::Events;
pub use manager::BlockManager;
pub use master::Master;
pub use reader::Reader;
pub use shuffle::Shuffle;
pub use writer::Writer;

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/library.md")]
#[doc = include_str!("../../../docs/records.md")]
#[doc = include_str!("../../../docs/shuffle.md")]
struct Manual;
