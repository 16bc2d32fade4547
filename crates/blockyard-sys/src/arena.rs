//! One mapping from which blocks' memory is cut and into which it returns.
//!
//! Pages that were used before fill several times faster than fresh ones, so freed space stays
//! resident ("warm") until [`Arena::trim`] hands it back to the system ("cold"). Unlike the heap,
//! this lets a caller keep resident memory under a budget whatever sizes come and go.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::ALIGNMENT;
use crate::fork::Process;
use crate::holes::Holes;
use crate::os;

/// The unit in which memory is warm or cold: a multiple of every common page size.
const PAGE: usize = 64 << 10;
/// On x86 and most other machines.
const HUGE_PAGE: usize = 2 << 20;

/// Address space for blocks. Only the parts in use, or warm, take memory.
pub struct Arena {
    mapping: MmapRaw,
    /// What other processes map, if it is shared.
    file: Option<OwnedFd>,
    owner: Process,
    free: Mutex<Free>,
    /// A copy of the warm total, to read without the lock.
    idle: AtomicUsize,
}

#[derive(Default)]
struct Free {
    warm: Holes,
    cold: Holes,
    /// The end of the highest range that was ever handed out.
    frontier: usize,
}

impl Arena {
    /// Maps `len` bytes of address space.
    pub fn new(len: usize) -> io::Result<Arc<Self>> {
        let mapping = MmapOptions::new().len(whole_pages(len)?).no_reserve_swap().map_anon()?;
        Ok(Self::over(mapping.into(), None))
    }

    /// As [`Arena::new`], in memory that other processes can map. Only Linux has that.
    pub fn shared(len: usize) -> io::Result<Arc<Self>> {
        let file = os::memory_file(whole_pages(len)?)?;
        Ok(Self::over(MmapRaw::map_raw(&file)?, Some(file)))
    }

    fn over(mapping: MmapRaw, file: Option<OwnedFd>) -> Arc<Self> {
        os::prefer_huge_pages(&mapping);
        // Otherwise the first few bytes cost a whole huge page, in each of a process's clients.
        os::avoid_huge_pages(&mapping, 0..HUGE_PAGE.min(mapping.len()));
        let mut free = Free::default();
        free.cold.add(0..mapping.len());
        let (owner, free, idle) = (Process::this(), Mutex::new(free), AtomicUsize::new(0));
        Arc::new(Self { mapping, file, owner, free, idle })
    }

    /// What other processes map, if it is shared.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Where these bytes are in the arena, if they are.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<u64> {
        let offset = bytes.as_ptr().addr().checked_sub(self.mapping.as_ptr().addr())?;
        (offset + bytes.len() <= self.mapping.len()).then_some(offset as u64)
    }

    /// Cuts out `len` bytes, which hold whatever was there before. `None` if no hole is that large.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Extent> {
        // Rounding up a length near `usize::MAX` would overflow.
        let span = (len <= self.mapping.len()).then(|| span(len))?;
        let mut free = self.free.lock();
        let start = free.warm.take(span).or_else(|| {
            let pages = span.next_multiple_of(PAGE);
            let start = free.cold.take(pages)?;
            free.warm.add(start + span..start + pages);
            free.frontier = free.frontier.max(start + pages);
            Some(start)
        })?;
        self.idle.store(free.warm.total(), Relaxed);
        Some(Extent { arena: Arc::clone(self), start, len })
    }

    /// How many bytes are resident without being in use.
    #[inline]
    pub fn idle(&self) -> usize {
        self.idle.load(Relaxed)
    }

    /// Gives idle memory back until at most `keep` bytes of it are left, or only holes too small
    /// to give back.
    pub fn trim(&self, keep: usize) {
        while let Some((pages, frontier)) = self.take_idle_pages(keep) {
            // Otherwise the kernel would fill the hole again to make a huge page of its neighbours.
            os::avoid_huge_pages(&self.mapping, 0..frontier);
            // SAFETY: the range came out of the free lists, so no extent refers to it, and it
            // cannot be handed out before it is added to them again below.
            unsafe { os::discard(&self.mapping, pages.clone(), self.file.is_some()) };
            self.free.lock().cold.add(pages);
        }
    }

    fn take_idle_pages(&self, keep: usize) -> Option<(Range<usize>, usize)> {
        let mut free = self.free.lock();
        let excess = free.warm.total().saturating_sub(keep).next_multiple_of(PAGE);
        let hole = free.warm.largest()?;
        let end = hole.end / PAGE * PAGE;
        let start = hole.start.next_multiple_of(PAGE).max(end.saturating_sub(excess));
        if start >= end {
            return None;
        }
        free.warm.remove(hole.start);
        free.warm.add(hole.start..start);
        free.warm.add(end..hole.end);
        self.idle.store(free.warm.total(), Relaxed);
        Some((start..end, free.frontier))
    }
}

fn whole_pages(len: usize) -> io::Result<usize> {
    Ok(len.max(1).checked_next_multiple_of(PAGE).ok_or(io::ErrorKind::OutOfMemory)?)
}

fn span(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGNMENT)
}

/// Bytes of an [`Arena`] that belong to this value alone, until it is dropped.
pub struct Extent {
    arena: Arc<Arena>,
    start: usize,
    len: usize,
}

impl Extent {
    /// Copies `parts` into it, one after the other.
    pub fn filled_with(mut self, parts: &[impl AsRef<[u8]>]) -> Self {
        parts.iter().map(AsRef::as_ref).fold(0, |at, part| {
            self[at..][..part.len()].copy_from_slice(part);
            at + part.len()
        });
        self
    }
}

impl Deref for Extent {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies inside the mapping, which `arena` keeps alive and which is always
        // initialised. The free lists hand a range out once, so only this extent can write to it.
        unsafe { std::slice::from_raw_parts(self.arena.mapping.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Extent {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let mapping = self.arena.mapping.as_mut_ptr();
        // SAFETY: as in `deref`, and `&mut self` rules out every other borrow of the range.
        unsafe { std::slice::from_raw_parts_mut(mapping.add(self.start), self.len) }
    }
}

impl AsRef<[u8]> for Extent {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        // In a forked child the lock may be that of a thread which is gone.
        if !self.arena.owner.is_this() {
            return;
        }
        let mut free = self.arena.free.lock();
        free.warm.add(self.start..self.start + span(self.len));
        self.arena.idle.store(free.warm.total(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_are_aligned_never_overlap_and_all_space_comes_back() {
        const LEN: usize = 8 << 20;
        let arena = Arena::new(LEN).unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let mut held: Vec<(Extent, u8)> = Vec::new();
        for _ in 0..4000 {
            let len = random.usize(0..300_000) >> random.u32(0..12);
            if let Some(mut extent) = arena.allocate(len) {
                assert_eq!((extent.len(), extent.as_ptr().addr() % ALIGNMENT), (len, 0));
                let mark = random.u8(1..);
                extent.fill(mark);
                held.push((extent, mark));
            }
            if held.len() > random.usize(0..400) {
                let (extent, mark) = held.swap_remove(random.usize(..held.len()));
                assert!(*extent == *vec![mark; extent.len()]);
                arena.trim(random.usize(0..LEN / 8));
            }
        }
        held.clear();
        arena.trim(0);
        assert_eq!(arena.idle(), 0);
        assert!(arena.allocate(LEN).is_some());
    }

    #[test]
    fn a_length_beyond_the_mapping_is_refused() {
        let arena = Arena::new(1 << 20).unwrap();
        for len in [usize::MAX, usize::MAX - ALIGNMENT, usize::MAX - PAGE, (1 << 20) + 1] {
            assert!(arena.allocate(len).is_none());
        }
        assert!(crate::Buffers::new(0).unwrap().allocate(usize::MAX).is_err());
    }

    #[test]
    fn a_freed_extent_is_reused_before_fresh_pages() {
        let arena = Arena::new(1 << 20).unwrap();
        let first = arena.allocate(100_000).unwrap();
        let (address, _neighbour) = (first.as_ptr(), arena.allocate(100_000));
        drop(first);
        assert_eq!(arena.allocate(100_000).unwrap().as_ptr(), address);
    }
}
