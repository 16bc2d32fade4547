//! macOS. It has what a node needs, but neither shared memory nor the calls of the Spark port.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::UNIX_EPOCH;

use memmap2::MmapRaw;
use tokio::io::unix::AsyncFd;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, "this needs Linux"))
}

/// Always fails, because the system cannot tell whether a read would wait for the device.
pub fn read_cached_at(_: &File, _: &mut [IoSliceMut<'_>], _offset: u64) -> io::Result<usize> {
    Err(ErrorKind::WouldBlock.into())
}

/// Unsupported, as on some of Linux's file systems, so writes extend the file. The usual substitute sets the
/// file's length, which can cut it short.
pub fn allocate(_: &File, _offset: u64, _len: u64) -> io::Result<()> {
    unsupported()
}

/// Unsupported.
pub fn open_without_links(_: &Path) -> io::Result<(File, Metadata)> {
    unsupported()
}

/// Unsupported.
pub fn remove_without_links(_: &Path) -> io::Result<()> {
    unsupported()
}

/// Unsupported.
pub fn send_file(_: &impl AsFd, _header: &[u8], _: &File, _: Range<u64>) -> io::Result<()> {
    unsupported()
}

/// The monotonic time, which includes the time that the machine was suspended.
pub fn get_time_since_boot() -> std::time::Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Unsupported.
pub fn read_boot_id() -> io::Result<Vec<u8>> {
    unsupported()
}

/// There is never one.
pub struct PathWatch(!);

#[expect(missing_docs, reason = "nothing can call them")]
impl PathWatch {
    pub fn new(_directory: &Path) -> io::Result<Self> {
        unsupported()
    }

    pub fn poll_changes(&mut self) -> io::Result<bool> {
        match self.0 {}
    }
}

/// Never known, because the volumes of an APFS container share its space.
pub(crate) fn find_block_device(_: &Path) -> io::Result<Option<u64>> {
    Ok(None)
}

/// The allocator needs no telling.
pub fn trim_heap() {}

pub(crate) fn memory_file(_len: usize) -> io::Result<OwnedFd> {
    unsupported()
}

pub(crate) fn prefer_huge_pages(_: &MmapRaw) {}

pub(crate) fn avoid_huge_pages(_: &MmapRaw, _: Range<usize>) {}

pub(crate) fn keep_out_of_dumps(_: &MmapRaw) -> io::Result<()> {
    unsupported()
}

pub(crate) fn populate(_: &MmapRaw, _: Range<usize>) {}

/// Gives whole pages back by mapping fresh ones over them. Here `MADV_DONTNEED` frees nothing, and after
/// `MADV_FREE` they could turn to zeros under their next owner.
///
/// # Safety
///
/// Nothing may refer to them, because their contents change.
pub(crate) unsafe fn discard(mapping: &MmapRaw, pages: Range<usize>, _shared: bool) {
    let start = mapping.as_mut_ptr().wrapping_add(pages.start).cast();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: the pages are the mapping's, which is private and anonymous too, and nothing refers to them.
    let mapped = unsafe { libc::mmap(start, pages.len(), access, flags, -1, 0) };
    // The old pages may be gone, so the range must not be handed out again.
    assert_eq!(mapped, start, "cannot replace pages: {}", io::Error::last_os_error());
}

pub(crate) fn find_socket_owner(_source: SocketAddr, _destination: SocketAddr) -> io::Result<u32> {
    unsupported()
}

/// Milliseconds since 1970.
#[inline]
pub fn coarse_unix_millis() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

/// Whether this is the thread that the process started with, or that forked it.
pub fn is_main_thread() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_main_np() == 1 }
}

/// Unsupported.
pub fn is_own_user(_: &impl AsFd) -> io::Result<bool> {
    unsupported()
}

/// Never known.
pub fn peer_process(_: &impl AsFd) -> Option<(u32, String)> {
    None
}

/// Unsupported.
pub fn send_descriptor(_: &impl AsFd, _number: u64, _: BorrowedFd<'_>) -> io::Result<()> {
    unsupported()
}

/// Unsupported.
pub fn receive_descriptor(_: &impl AsFd) -> io::Result<(u64, OwnedFd)> {
    unsupported()
}

/// Unsupported.
pub fn send(_: &impl AsFd, _: &[u8], _may_wait: bool) -> io::Result<usize> {
    unsupported()
}

/// There is never one.
pub struct SocketSet(!);

#[expect(missing_docs, reason = "nothing can call them")]
impl SocketSet {
    pub fn new() -> io::Result<Self> {
        unsupported()
    }

    pub fn add(&self, _: &impl AsFd, _number: u64) -> io::Result<()> {
        match self.0 {}
    }

    pub fn remove(&self, _: &impl AsFd) {
        match self.0 {}
    }

    pub fn readable(&self) -> Vec<u64> {
        match self.0 {}
    }

    pub fn watch(&self) -> io::Result<AsyncFd<OwnedFd>> {
        match self.0 {}
    }
}
