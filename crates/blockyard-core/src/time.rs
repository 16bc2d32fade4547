//! Moments by the wall clock, and how long a block lives.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::{ErrorKind, Result};

/// Milliseconds since 1970. It prints as `2027-01-04T17:00:00Z`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The expiry of a block that has no time to live. It is later than any other.
    pub const NEVER: Self = Self(u64::MAX);
    /// The expiry of a block that ends when its store stops, or its process does.
    pub const AT_STOP: Self = Self(u64::MAX - 1);
    /// The end of the year 9999.
    const LAST_PRINTABLE: u64 = 253_402_300_799_000;

    /// By this machine's clock.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Whether it is now or earlier, by this machine's wall clock.
    #[inline]
    pub fn has_passed(self) -> bool {
        self.has_passed_at(Self::now)
    }

    /// Whether it is at or before `get_now()`, which is not called for [`Self::NEVER`] and
    /// [`Self::AT_STOP`].
    #[inline]
    pub fn has_passed_at(self, get_now: impl FnOnce() -> Self) -> bool {
        self < Self::AT_STOP && self <= get_now()
    }

    /// The time from `earlier` to this, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// An expiry as it is stored and sent: zero stands for never.
    pub fn expiry_code(self) -> u64 {
        if self == Self::NEVER { 0 } else { self.0.max(1) }
    }

    /// The reverse of [`Timestamp::expiry_code`].
    pub fn from_expiry_code(code: u64) -> Self {
        if code == 0 { Self::NEVER } else { Self(code) }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(Timestamp(millis): Timestamp) -> Self {
        Self::UNIX_EPOCH + Duration::from_millis(millis.min(Timestamp::LAST_PRINTABLE))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds((*self).into()).fmt(f)
    }
}

/// How long a block stays, unless it is removed or its level lets it go earlier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    /// Until it is removed.
    #[default]
    Unlimited,
    /// A time to live, which starts when the worker gets the block's first byte.
    For(Duration),
    /// Until this moment.
    Until(Timestamp),
}

impl Lifetime {
    /// When a block that is stored now expires, by this machine's wall clock.
    #[inline]
    pub fn expiry(self) -> Timestamp {
        self.compute_expiry(Timestamp::now)
    }

    /// When a block that is stored at `get_now()` expires. Only a time to live calls `get_now`.
    #[inline]
    pub fn compute_expiry(self, get_now: impl FnOnce() -> Timestamp) -> Timestamp {
        match self {
            Self::Unlimited => Timestamp::NEVER,
            Self::For(ttl) => Timestamp(get_now().0 + millis_in(ttl).min(u64::MAX / 2)),
            Self::Until(expiry) => expiry,
        }
    }
}

/// Rounded up, and at most what fits.
pub fn millis_in(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// Reads `250ms`, `30s`, `1h 30m` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    // humantime takes `M` for months, and refuses the other capitals.
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| {
        let hint = match text.trim().parse::<f64>() {
            Ok(number) if number >= 0.0 => format!("did you mean {number}s?"),
            _ => "write it like 250ms, 30s, 10m, 2h or 7d".to_owned(),
        };
        ErrorKind::Invalid.because(format!("{text:?} is not a length of time; {hint}"))
    })
}
