//! Locks that let `shuttle` choose the next thread. Outside [`explore_schedules`] they are plain locks.
//!
//! `shuttle` runs all its threads on one thread of the system, so a contended lock has to yield.

use std::cell::Cell;
use std::time::Duration;

use parking_lot::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};
use shuttle::scheduler::PctScheduler;
use shuttle::{Config, Runner};

use crate::allow_blocking;

const SEED: u64 = 17;
/// How many times a schedule can change its threads' priorities, plus one.
const DEPTH: usize = 3;

thread_local! {
    static IS_EXPLORING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `test` under `schedule_count` schedules.
pub(super) fn explore_schedules(schedule_count: usize, test: fn()) {
    // Timeouts register with this runtime, which never runs and so never fires them.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _context = runtime.enter();
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    let runner = Runner::new(PctScheduler::new_from_seed(SEED, DEPTH, schedule_count), config);
    IS_EXPLORING.set(true);
    allow_blocking(|| runner.run(test));
    IS_EXPLORING.set(false);
}

fn acquire<G>(try_lock: impl Fn() -> Option<G>, lock: impl FnOnce() -> G) -> G {
    if !IS_EXPLORING.get() || std::thread::panicking() {
        return lock();
    }
    // This is a scheduling point, and takes no time.
    shuttle::thread::sleep(Duration::ZERO);
    loop {
        match try_lock() {
            Some(guard) => return guard,
            None => shuttle::thread::yield_now(),
        }
    }
}

pub(crate) async fn sleep(duration: Duration) {
    if IS_EXPLORING.get() {
        shuttle::future::yield_now().await
    } else {
        tokio::time::sleep(duration).await
    }
}

#[derive(Default)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        acquire(|| self.0.try_lock(), || self.0.lock())
    }
}

#[derive(Default)]
pub(crate) struct RwLock<T>(parking_lot::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        acquire(|| self.0.try_read(), || self.0.read())
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        acquire(|| self.0.try_write(), || self.0.write())
    }
}
