//! The rows of several source arrays that make up one new array.

use arrow_buffer::NullBuffer;

/// A row of one of the source arrays.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Row {
    pub(super) source: usize,
    pub(super) index: usize,
}

impl Row {
    pub(super) fn with_index(self, index: usize) -> Self {
        Self { index, ..self }
    }

    pub(super) fn advance(self, count: usize) -> Self {
        self.with_index(self.index + count)
    }
}

/// Consecutive rows of one source, or placeholders if `start` is `None`. A placeholder is a slot that the
/// layout needs and no reader sees, such as the field of a null struct. It is null if its field is
/// nullable, and zero or empty otherwise.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) start: Option<Row>,
    pub(super) len: usize,
}

#[derive(Clone, Default)]
pub(super) struct Selection {
    segments: Vec<Segment>,
    len: usize,
}

impl Selection {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Appends `len` rows from `start` on, or `len` placeholders.
    pub(super) fn push(&mut self, start: Option<Row>, len: usize) {
        self.len += len;
        match self.segments.last_mut() {
            _ if len == 0 => {}
            Some(last) if last.start.map(|row| row.advance(last.len)) == start => last.len += len,
            _ => self.segments.push(Segment { start, len }),
        }
    }

    /// The first row, if all rows are consecutive rows of one source.
    pub(super) fn as_contiguous(&self) -> Option<Row> {
        if let [segment] = self.segments[..] { segment.start } else { None }
    }

    /// Each row, with `None` for a placeholder.
    pub(super) fn iter_rows(&self) -> impl Iterator<Item = Option<Row>> {
        self.segments.iter().flat_map(|&Segment { start, len }| {
            (0..len).map(move |offset| start.map(|row| row.advance(offset)))
        })
    }

    /// The same selection with placeholders at the positions that are null in `nulls`.
    pub(super) fn mask(&self, nulls: Option<&NullBuffer>) -> Self {
        let Some(nulls) = nulls else { return self.clone() };
        let mut masked = Self::default();
        for &Segment { start, len } in &self.segments {
            let mut position = 0;
            for (first, end) in nulls.inner().slice(masked.len, len).set_slices() {
                masked.push(None, first - position);
                masked.push(start.map(|row| row.advance(first)), end - first);
                position = end;
            }
            masked.push(None, len - position);
        }
        masked
    }

    /// The selection of the child rows, if each row has `factor` of them.
    pub(super) fn scale(&self, factor: usize) -> Self {
        let mut scaled = Self::default();
        for &Segment { start, len } in &self.segments {
            scaled.push(start.map(|row| row.with_index(row.index * factor)), len * factor);
        }
        scaled
    }
}
