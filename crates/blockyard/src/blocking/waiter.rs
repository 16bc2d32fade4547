//! Runs a future to its end on the calling thread.

use std::pin::pin;
use std::sync::Arc;

use blockyard_core::Result;
use blockyard_store::allow_blocking;
use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::coop::unconstrained;

#[derive(Clone)]
pub(super) struct Waiter(Arc<Owned>);

struct Owned {
    /// Taken only on drop.
    runtime: Option<Runtime>,
    /// Whether the runtime has no thread, so that callers drive it.
    driven: bool,
}

impl Waiter {
    /// For a store in this process. Callers do their own work, and the runtime's thread does that
    /// of timers and peers.
    pub(super) fn embedded() -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("blockyard").enable_all().build()?;
        Ok(Self(Arc::new(Owned { runtime: Some(runtime), driven: false })))
    }

    /// For a connection. The caller reads the socket itself, because being woken by another thread
    /// would take as long as the round trip.
    pub(super) fn connected() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self(Arc::new(Owned { runtime: Some(runtime), driven: true })))
    }

    #[inline]
    pub(super) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let runtime = self.0.runtime.as_ref().expect("the runtime lives as long as its waiter");
        if self.0.driven {
            return runtime.block_on(future);
        }
        let _entered = runtime.enter();
        let mut future = pin!(unconstrained(future));
        allow_blocking(|| {
            (&mut future).now_or_never().unwrap_or_else(|| pollster::block_on(future))
        })
    }

    /// Drives a connection from a destructor, which must not panic if it runs in an async task.
    pub(super) fn wait_in_drop(&self, future: impl Future<Output = ()>) {
        if self.0.driven && Handle::try_current().is_err() {
            self.wait(future);
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Unlike a plain drop, this is allowed in an async task.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
