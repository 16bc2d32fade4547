//! The seam between a cluster and its sockets, where a simulation injects faults.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use blockyard_core::Result;
use blockyard_sys::fork::Withheld;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Access, handshake};

/// The receiving half of a connection.
pub type Source = Pin<Box<dyn AsyncRead + Send>>;
/// The sending half.
pub type Sink = Pin<Box<dyn AsyncWrite + Send>>;

struct WithheldSource(#[expect(dead_code, reason = "it is only held")] Withheld, Source);

impl AsyncRead for WithheldSource {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.1.as_mut().poll_read(cx, into)
    }
}

/// A client's connection, kept from its forked children. It has to end when the client dies, because that
/// is what frees the names that it was writing.
pub(crate) fn withheld(descriptor: Withheld, (source, sink): (Source, Sink)) -> (Source, Sink) {
    (Box::pin(WithheldSource(descriptor, source)), sink)
}

/// A way to reach other processes.
pub trait Network: Send + Sync {
    /// Connects and authenticates.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<(Source, Sink)>>;
}

/// TCP, with these credentials.
impl Network for Access {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<(Source, Sink)>> {
        Box::pin(handshake::connect(address, self))
    }
}
