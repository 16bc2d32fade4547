//! SIGINT and SIGTERM.

use blockyard::{ErrorKind, Result};
use tokio::signal::unix::{SignalKind, signal};

/// From this call on, the signals do not end the process but complete the future.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Runs `work`, but drops it on a signal, so that it can clear up after itself.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        () = stop_requested()? => Err(ErrorKind::Other.because("interrupted")),
        result = work => result,
    }
}
