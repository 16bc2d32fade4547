//! A node on the network.
//!
//! A [`Worker`] has the operations on blocks, for a node by itself or for a member of a cluster, and
//! answers the native protocol with them. A [`Client`] has the same operations, on a worker elsewhere.

mod accounts;
mod batch;
mod client;
mod client_buffers;
mod connection;
mod control;
mod holds;
mod host;
mod lending;
mod local_calls;
mod member;
mod reader;
mod remote_writer;
mod scratch;
mod service;
mod shuffle;
mod worker;
mod writer;

pub use client::Client;
pub use host::{Host, Membership};
pub use member::MasterAt;
pub use reader::{Reader, Wanted};
pub use scratch::Scratch;
pub use shuffle::Run;
pub use worker::Worker;
pub use writer::{Last, Writer};
