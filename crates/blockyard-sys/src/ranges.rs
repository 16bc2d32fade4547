//! A multiset of byte ranges that can be searched for overlaps.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub(crate) struct RangeSet {
    /// How often each start and end is in the set.
    counts: BTreeMap<(usize, usize), usize>,
    /// No range in the set is longer.
    max_len: usize,
}

impl RangeSet {
    pub(crate) fn insert(&mut self, range: &Range<usize>) {
        self.max_len =
            if self.counts.is_empty() { range.len() } else { self.max_len.max(range.len()) };
        *self.counts.entry((range.start, range.end)).or_default() += 1;
    }

    pub(crate) fn remove(&mut self, range: &Range<usize>) {
        let key = (range.start, range.end);
        match self.counts.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&key)),
        }
    }

    pub(crate) fn overlaps(&self, range: &Range<usize>) -> bool {
        let candidates = (range.start.saturating_sub(self.max_len), 0)..(range.end, 0);
        self.counts
            .range(candidates)
            .any(|(&(start, end), _)| start.max(range.start) < end.min(range.end))
    }
}
