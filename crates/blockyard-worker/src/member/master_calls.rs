//! Limits on concurrent calls to the master. Together they stay below what one connection may have
//! waiting, so that heartbeats and commits never queue behind calls that wait.

use std::time::Duration;

use blockyard_core::{BlockKey, ErrorKind, Result};
use blockyard_store::KeyLocks;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

const MAX_CALLS_PER_CLASS: usize = 1024;
/// How long one call waits at the master before it lets the waiter of another name take its permit.
const WAIT_SLICE_MILLIS: u64 = 250;

#[derive(Clone, Copy)]
pub(super) enum CallClass {
    /// Waits only while the master recovers.
    Prompt,
    /// Waits for a put or a delete of its name.
    Waiting,
    /// Waits for workers to apply it.
    Delete,
}

impl CallClass {
    pub(super) fn for_wait(wait_millis: u64) -> Self {
        if wait_millis == 0 { Self::Prompt } else { Self::Waiting }
    }
}

pub(super) struct CallLimits([Semaphore; 3]);

impl Default for CallLimits {
    fn default() -> Self {
        Self([(); 3].map(|()| Semaphore::new(MAX_CALLS_PER_CLASS)))
    }
}

impl CallLimits {
    pub(super) async fn acquire(&self, class: CallClass) -> SemaphorePermit<'_> {
        self.0[class as usize].acquire().await.expect("the semaphore is never closed")
    }
}

/// Queues the callers that wait for the same name, so that only one of them waits at the master.
#[derive(Default)]
pub(super) struct NameQueue(KeyLocks);

impl NameQueue {
    /// Calls `attempt` with a wait time in milliseconds until it returns a value, for up to `max_wait`.
    pub(super) async fn wait_for<T, F: Future<Output = Result<Option<T>>>>(
        &self,
        key: &BlockKey,
        max_wait: Duration,
        attempt: impl Fn(u64) -> F,
    ) -> Result<T> {
        if let Some(value) = attempt(0).await? {
            return Ok(value);
        }
        let waiting = async {
            let _queue_guard = self.0.lock(key.into()).await;
            loop {
                if let Some(value) = attempt(WAIT_SLICE_MILLIS).await? {
                    return Ok(value);
                }
            }
        };
        let result =
            if max_wait.is_zero() { None } else { Box::pin(timeout(max_wait, waiting)).await.ok() };
        result.unwrap_or_else(|| {
            Err(ErrorKind::Unavailable.because(format!(
                "{key} is still being written or removed by someone else after {max_wait:?}"
            )))
        })
    }
}
