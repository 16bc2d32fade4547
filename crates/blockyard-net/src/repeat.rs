//! Requests that are sent more than once.
//!
//! A sender that gives up on a connection cannot take back what it has sent. That may still arrive, even
//! after the caller's next calls. So a request that changes a name has an id, by which the master keeps
//! it from removing or creating a block a second time.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use prost::Message;
use tokio::time::Instant;

use crate::{Method, random};

/// What a put or a removal has in common with its repeats.
#[derive(Clone, Copy, Message)]
pub struct CallId {
    /// It is random.
    #[prost(fixed64, tag = 1)]
    pub id: u64,
    /// Whether the request has been sent before.
    #[prost(bool, tag = 2)]
    pub repeated: bool,
    /// For how long the request has been retried.
    #[prost(uint64, tag = 3)]
    pub age_millis: u64,
}

impl CallId {
    /// That of a new call.
    pub fn fresh() -> Self {
        Self { id: u64::from_le_bytes(random()), ..Self::default() }
    }
}

/// A request for as long as it may have to be sent again.
pub struct Repeatable<'a, M> {
    first: &'a M,
    sent: AtomicBool,
    created_at: Instant,
}

impl<'a, M: Method> Repeatable<'a, M> {
    /// It has not been sent yet.
    pub fn new(first: &'a M) -> Self {
        Self { first, sent: false.into(), created_at: Instant::now() }
    }

    /// What to send now.
    pub fn next(&self) -> Attempt<'a, M> {
        let create_retry =
            || self.first.repeated(self.created_at.elapsed().as_millis() as u64).map(Box::new);
        Attempt {
            first: self.first,
            retry: self.sent.swap(true, Relaxed).then(create_retry).flatten(),
        }
    }
}

/// The request of one attempt.
pub struct Attempt<'a, M> {
    first: &'a M,
    retry: Option<Box<M>>,
}

impl<M> Deref for Attempt<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.retry.as_deref().unwrap_or(self.first)
    }
}
