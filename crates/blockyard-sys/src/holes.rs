//! A set of free ranges with best-fit allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Disjoint ranges. Neighbours merge, so a freed range can always hold its own size again.
#[derive(Default)]
pub(crate) struct Holes {
    len_by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl Holes {
    pub(crate) fn total(&self) -> usize {
        self.total
    }

    pub(crate) fn largest(&self) -> Option<Range<usize>> {
        self.by_len.last().map(|&(len, start)| start..start + len)
    }

    pub(crate) fn add(&mut self, Range { mut start, mut end }: Range<usize>) {
        if start == end {
            return;
        }
        if let Some((&before, &len)) = self.len_by_start.range(..start).next_back()
            && before + len == start
        {
            start = self.remove(before).start;
        }
        if self.len_by_start.contains_key(&end) {
            end = self.remove(end).end;
        }
        self.len_by_start.insert(start, end - start);
        self.by_len.insert((end - start, start));
        self.total += end - start;
    }

    /// Takes `len` bytes from the front of the smallest hole that has them, and gives their start.
    pub(crate) fn take(&mut self, len: usize) -> Option<usize> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let hole = self.remove(start);
        self.add(start + len..hole.end);
        Some(start)
    }

    /// Removes the hole that begins at `start`.
    pub(crate) fn remove(&mut self, start: usize) -> Range<usize> {
        let len = self.len_by_start.remove(&start).expect("a hole begins there");
        self.by_len.remove(&(len, start));
        self.total -= len;
        start..start + len
    }
}
