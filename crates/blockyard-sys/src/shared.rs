//! A daemon's [`Arena`](crate::Arena) as its clients map it, and the calls that bring it to them.
//!
//! Only Linux shares memory. Elsewhere the calls fail as [`io::ErrorKind::Unsupported`].

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::fork::Process;
pub use crate::os::{
    SocketSet, is_own_user, peer_process, receive_descriptor, send, send_descriptor,
};
use crate::ranges::RangeSet;
use crate::{SHARE_LEN, os, share_out};

/// The unit in which a client notes what it has written to before.
const STRETCH: usize = 64 << 10;

/// Another process's arena. What is in it is that process's to guarantee: it leaves a range alone for as
/// long as it has lent it.
pub struct SharedMemory {
    /// Views use a mapping of their own, so that a write through one faults and harms no block.
    readable: MmapRaw,
    writable: MmapRaw,
    written: Box<[AtomicBool]>,
    borrows: Mutex<Borrows>,
    owner: Process,
}

/// The ranges that this process is using. A write overlaps no view and no other write.
#[derive(Default)]
struct Borrows {
    views: RangeSet,
    writes: RangeSet,
}

fn describe_overlap(range: &Range<usize>) -> io::Error {
    io::Error::other(format!("range {range:?} of the shared memory is already in use"))
}

/// Bytes of a [`SharedMemory`].
pub struct View(Arc<SharedMemory>, Range<usize>);

impl SharedMemory {
    /// Maps all of the file.
    pub fn map(file: &OwnedFd) -> io::Result<Arc<Self>> {
        let readable = MmapOptions::new().map_raw_read_only(file)?;
        let writable = MmapOptions::new().map_raw(file)?;
        // A core dump would fill every page.
        [&readable, &writable].into_iter().try_for_each(os::keep_out_of_dumps)?;
        let written = (0..writable.len().div_ceil(STRETCH)).map(|_| false.into()).collect();
        Ok(Arc::new(Self {
            readable,
            writable,
            written,
            borrows: Mutex::default(),
            owner: Process::this(),
        }))
    }

    fn range(&self, offset: u64, len: u64) -> io::Result<Range<usize>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.readable.len() as u64);
        let outside = || io::Error::other("a range is outside the shared memory");
        Ok(offset as usize..end.ok_or_else(outside)? as usize)
    }

    /// A range that has been lent for reading. It fails while a part of the range is being written.
    pub fn view(self: &Arc<Self>, offset: u64, len: u64) -> io::Result<View> {
        let range = self.range(offset, len)?;
        let mut borrows = self.borrows.lock();
        if borrows.writes.overlaps(&range) {
            return Err(describe_overlap(&range));
        }
        borrows.views.insert(&range);
        Ok(View(Arc::clone(self), range))
    }

    /// Fills a range that has been lent for writing. It fails while a part of the range has a view or
    /// is being written.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let range = self.range(offset, bytes.len() as u64)?;
        let mut borrows = self.borrows.lock();
        if borrows.views.overlaps(&range) || borrows.writes.overlaps(&range) {
            return Err(describe_overlap(&range));
        }
        borrows.writes.insert(&range);
        drop(borrows);
        let result =
            share_out(bytes.chunks(SHARE_LEN), |start, share| self.copy(offset + start, share));
        self.borrows.lock().writes.remove(&range);
        result
    }

    fn copy(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Range { start, end } = self.range(offset, bytes.len() as u64)?;
        let stretches = &self.written[start / STRETCH..end.div_ceil(STRETCH)];
        if stretches.iter().filter(|written| !written.swap(true, Relaxed)).count() > 0 {
            // Only for speed: one call in place of a fault for each page.
            os::populate(&self.writable, start..end);
        }
        // SAFETY: the range lies inside the mapping, which lives as long as `self`. `write` has recorded
        // it in `borrows`, so no view, such as `bytes`, and no other write overlaps it.
        unsafe {
            self.writable
                .as_mut_ptr()
                .add(start)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }
}

impl AsRef<[u8]> for View {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        let Self(memory, range) = self;
        // SAFETY: the range lies inside the mapping, which `memory` keeps alive, and whose file cannot
        // shrink. The lender changes nothing that it has lent for reading, and `borrows` keeps this
        // process from writing to it.
        unsafe {
            std::slice::from_raw_parts(memory.readable.as_ptr().add(range.start), range.len())
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let Self(memory, range) = self;
        // In a forked child the lock may be that of a thread which is gone.
        if memory.owner.is_this() {
            memory.borrows.lock().views.remove(range);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_write_never_changes_a_view() {
        let memory = SharedMemory::map(&os::memory_file(STRETCH).unwrap()).unwrap();
        let views = [memory.view(10, 10).unwrap(), memory.view(10, 10).unwrap()];
        for view in views {
            assert!(memory.write(19, b"xx").is_err() && memory.write(0, &[1; 30]).is_err());
            memory.write(0, view.as_ref()).unwrap();
            memory.write(20, b"xx").unwrap();
            assert_eq!(view.as_ref(), [0; 10]);
        }
        memory.write(10, b"xx").unwrap();
    }
}
