//! What all calls share: they run without the GIL, give way to Ctrl-C, and stay in their own process.

use std::pin::pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use blockyard::{Error, ErrorKind, Result, blocking};
use blockyard_sys::fork::{Process, is_main_thread};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use tokio::time::timeout;

/// How often a call that waits lets Python handle signals.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
const ERRORS_MODULE: &str = "blockyard._errors";

/// Gives an error the exception for its kind.
///
/// It must be safe on a daemon thread while the interpreter shuts down. So call it only while attached,
/// since attaching then panics. It runs no Python code either, in which the interpreter would end the
/// thread by unwinding through these frames.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        create_exception(py, &error).map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn create_exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    static CLASSES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static BASE_CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let class = match CLASSES.import(py, ERRORS_MODULE, "BY_CODE")?.get_item(error.kind().code())? {
        Some(class) => class,
        None => BASE_CLASS.import(py, ERRORS_MODULE, "Error")?.clone(),
    };
    let exception = class.call1((error.message(),))?;
    exception.setattr("missing_maps", error.missing_maps())?;
    Ok(exception)
}

/// Runs a call to its end, unless a signal handler raises first. That cancels it.
pub fn wait<T: Send>(
    py: Python<'_>,
    yard: &blocking::BlockManager,
    call: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    let result = py.detach(|| {
        // Python runs signal handlers on the main thread only, so other threads need not wake up.
        if !is_main_thread() {
            return Ok(yard.wait(call));
        }
        let result = {
            let mut call = pin!(call);
            in_slices(|| yard.wait(async { timeout(SIGNAL_CHECK, &mut call).await.ok() }))
        };
        result.inspect_err(|_| settle(yard, std::future::pending()))
    });
    result?.map_err(raise)
}

/// A connection runs only during calls. This gives it a moment to tell the daemon what was given up.
pub fn settle(yard: &blocking::BlockManager, until: impl Future<Output = ()>) {
    let _ = yard.wait(async { timeout(SIGNAL_CHECK, until).await });
}

/// As [`wait`], for work that cannot be cancelled. It is left to end by itself.
pub fn wait_for_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (done, result) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(work())))?;
    py.detach(move || {
        in_slices(|| match result.recv_timeout(SIGNAL_CHECK) {
            Err(RecvTimeoutError::Timeout) => None,
            result => Some(result.expect("the thread has not panicked")),
        })
    })?
    .map_err(raise)
}

/// Handlers run between the slices, outside the runtime, so they may make calls of their own.
fn in_slices<T>(mut slice: impl FnMut() -> Option<T>) -> PyResult<T> {
    loop {
        match slice() {
            Some(result) => return Ok(result),
            None if is_main_thread() => Python::attach(|py| py.check_signals())?,
            None => {}
        }
    }
}

/// Something that a forked child must neither use nor drop: its threads are gone, and its sockets and
/// files are its parent's.
pub struct Owned<T> {
    process: Process,
    value: Option<T>,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { process: Process::this(), value: Some(value) }
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_this()
    }

    /// `None` in a forked child.
    pub fn own(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| !self.is_inherited())
    }

    pub fn get(&self) -> PyResult<&T> {
        let why = "this belongs to the process that was forked, and cannot be used in its child";
        self.own().ok_or_else(|| raise(ErrorKind::Invalid.because(why)))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
