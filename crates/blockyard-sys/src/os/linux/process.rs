/// Milliseconds since 1970. It may lag by a tick of the kernel, and is several times cheaper for that.
#[inline]
pub fn coarse_unix_millis() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Whether this is the thread that the process started with, or that forked it.
pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Has the C allocator give its free pages to the system. Only glibc's needs to be told.
pub fn trim_heap() {
    // SAFETY: it takes the allocator's locks, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
