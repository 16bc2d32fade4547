//! The locks of the memory and disk tiers. In this crate's unit tests, `shuttle` can switch threads
//! at each of them.

pub(crate) use parking_lot::MutexGuard;
#[cfg(not(test))]
pub(crate) use parking_lot::{Mutex, RwLock};
#[cfg(not(test))]
pub(crate) use tokio::time::sleep;

#[cfg(test)]
pub(crate) use crate::race_tests::scheduling::{Mutex, RwLock, sleep};
