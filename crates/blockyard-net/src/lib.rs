//! The native protocol. A [`Link`] makes calls, and a [`Server`] has a [`Service`] answer them.
//!
//! One connection carries many calls at a time, answered in any order. An answer may leave something
//! [`Held`] on the server, such as an open block, which later calls can address. It is let go when
//! the client says so or the connection ends, so a client that dies leaks nothing.
//! `docs/formats.md` gives the bytes.

mod access;
mod endpoint;
mod frame;
mod handshake;
mod inbox;
mod link;
mod local;
pub mod messages;
mod network;
mod outbox;
mod repeat;
mod seats;
mod server;
mod session;
mod tls;
mod vigil;

pub use access::{Access, Token, random};
pub use endpoint::Endpoint;
pub use frame::{Allocate, MAX_PAYLOAD_LEN, Method};
pub use link::{Answer, Call, Held, Link};
pub use local::{Borrower, Lender, Loan};
pub use network::{Network, Sink, Source};
pub use repeat::{Attempt, CallId, Repeatable};
pub use seats::Seat;
pub use server::{Listener, Server, bind};
pub use session::{Reply, Request, Service, serve_connection};
pub use tls::{Secret, read_secret};

/// Where a daemon listens, and a client looks for it, unless they are told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";
