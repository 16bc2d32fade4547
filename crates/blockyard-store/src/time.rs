//! The clock by which a node's blocks expire.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use blockyard_core::{Lifetime, Timestamp};
use blockyard_sys::machine::get_time_since_boot;
use tokio::sync::Notify;

/// A smaller difference from the wall clock counts as none.
const MIN_OFFSET_MILLIS: u64 = 1000;
/// A time that came over the network is late by about this much at most.
const TOLERANCE_MILLIS: i64 = 50;

/// The clocks of a machine.
pub trait TimeSource: Send + Sync {
    /// The wall clock, which can be wrong and can be stepped.
    fn get_wall_time(&self) -> Timestamp;
    /// The time since an arbitrary moment. It never decreases.
    fn get_monotonic_time(&self) -> Duration;
}

/// The operating system's wall clock, and its monotonic clock that counts suspension.
pub struct SystemTimeSource {
    /// Makes the milliseconds of both clocks start together, so that a [`Clock`] with no offset
    /// equals the wall clock.
    phase: Duration,
}

impl Default for SystemTimeSource {
    fn default() -> Self {
        let difference =
            UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(get_time_since_boot());
        Self { phase: Duration::from_nanos(u64::from(difference.subsec_nanos() % 1_000_000)) }
    }
}

impl TimeSource for SystemTimeSource {
    fn get_wall_time(&self) -> Timestamp {
        Timestamp::now()
    }

    fn get_monotonic_time(&self) -> Duration {
        get_time_since_boot() + self.phase
    }
}

/// An anchor plus monotonic time, so that a step of the wall clock expires no block.
pub struct Clock {
    source: Arc<dyn TimeSource>,
    /// The time at which the monotonic clock was zero.
    anchor_millis: AtomicI64,
    /// False while the node of a cluster has not been given the cluster's time.
    is_synchronized: AtomicBool,
    stepped: Notify,
}

impl Clock {
    pub(crate) fn new(
        source: Arc<dyn TimeSource>,
        offset_millis: i64,
        is_synchronized: bool,
    ) -> Self {
        let anchor_millis = measure_wall_anchor(&*source).saturating_add(offset_millis).into();
        Self {
            source,
            anchor_millis,
            is_synchronized: is_synchronized.into(),
            stepped: Notify::new(),
        }
    }

    /// The current time.
    pub fn now(&self) -> Timestamp {
        let millis =
            self.anchor_millis.load(SeqCst).saturating_add(get_monotonic_millis(&*self.source));
        Timestamp(millis.max(0).cast_unsigned())
    }

    /// Sets the current time, and lets blocks expire from now on. A `time` that is at most 50 ms
    /// behind the clock is taken to be late by its latency, and does not move the clock back.
    pub fn set_time(&self, time: Timestamp) {
        let anchor_millis = to_signed_millis(time) - get_monotonic_millis(&*self.source);
        let step_millis = anchor_millis.saturating_sub(self.anchor_millis.load(SeqCst));
        if !(-TOLERANCE_MILLIS..=0).contains(&step_millis) {
            self.anchor_millis.store(anchor_millis, SeqCst);
        }
        if step_millis.saturating_abs() > TOLERANCE_MILLIS {
            self.stepped.notify_one();
        }
        self.mark_synchronized();
    }

    /// [`Clock::now`] minus the wall clock, or 0 if they differ by less than a second.
    pub fn get_offset_millis(&self) -> i64 {
        let offset =
            self.anchor_millis.load(SeqCst).saturating_sub(measure_wall_anchor(&*self.source));
        if offset.unsigned_abs() < MIN_OFFSET_MILLIS { 0 } else { offset }
    }

    /// Whether a block with this `expiry` has expired. A block with no TTL costs no clock read.
    #[inline]
    pub fn has_passed(&self, expiry: Timestamp) -> bool {
        expiry.has_passed_at(|| self.get_expiry_cutoff())
    }

    /// When a block that is stored now expires. A block with no TTL costs no clock read.
    #[inline]
    pub fn compute_expiry(&self, lifetime: Lifetime) -> Timestamp {
        lifetime.compute_expiry(|| self.now())
    }

    /// The latest expiry that counts as passed. On a clock that is not synchronized, that is the
    /// expiry with which the temporary blocks of earlier runs are stored.
    pub(crate) fn get_expiry_cutoff(&self) -> Timestamp {
        if self.is_synchronized.load(SeqCst) { self.now() } else { Timestamp(1) }
    }

    pub(crate) fn mark_synchronized(&self) {
        if !self.is_synchronized.swap(true, SeqCst) {
            self.stepped.notify_one();
        }
    }

    /// Waits until the expiry cutoff jumps. There can be one waiter.
    pub(crate) async fn wait_for_step(&self) {
        self.stepped.notified().await;
    }
}

fn to_signed_millis(time: Timestamp) -> i64 {
    time.0.try_into().unwrap_or(i64::MAX)
}

fn get_monotonic_millis(source: &dyn TimeSource) -> i64 {
    source.get_monotonic_time().as_millis() as i64
}

/// The wall time at which the monotonic clock was zero.
fn measure_wall_anchor(source: &dyn TimeSource) -> i64 {
    // A sample is too low if a millisecond ends between its two reads.
    let take_sample = || to_signed_millis(source.get_wall_time()) - get_monotonic_millis(source);
    take_sample().max(take_sample())
}
