//! What the machine gives this process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

pub use crate::os::{coarse_unix_millis, get_time_since_boot, read_boot_id, trim_heap};

/// The machine's memory in bytes, or the limit of this process's cgroup if that is lower.
pub fn memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let cgroup = sysinfo::get_current_pid().ok().and_then(|pid| {
        let this_process = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(this_process, false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    Some(cgroup.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether a call has failed because the process or the machine has too many files open.
pub fn lacks_descriptors(error: &std::io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Raises the soft limit on open descriptors as far as the hard one allows.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // A daemon that stays at the lower limit still works, for fewer clients at a time.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Asks the CPU to bring a value into its cache. The address need not be valid.
#[inline]
pub fn prefetch<T>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>() + crate::ALIGNMENT).step_by(crate::ALIGNMENT) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // It starts a little early, to take in the counts of an `Arc`.
        let line = value.cast::<i8>().wrapping_add(offset).wrapping_sub(16);
        // SAFETY: every x86-64 has the instruction, which neither reads a value nor faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line) };
    }
    let _ = value;
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    #[test]
    fn the_coarse_clock_is_close_to_the_exact_one() {
        let exact = || UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let (before, coarse, after) = (exact(), super::coarse_unix_millis(), exact());
        assert!((before - 1000..=after).contains(&coarse));
    }
}
