use std::io;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The monotonic time, which includes the time that the machine was suspended.
#[inline]
pub fn get_time_since_boot() -> Duration {
    let time = clock_gettime(ClockId::Boottime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Bytes that are different for each boot of each machine.
pub fn read_boot_id() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
}
