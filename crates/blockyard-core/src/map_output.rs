//! A map's output as one block: an index, and then the partitions back to back.
//!
//! The index comes first, so that a partition's entry is found without knowing the block's size.

use std::ops::Range;

use crate::{Error, ErrorKind, Result, TypeDescription};

/// What the type description starts with. The count of partitions, a space, and the description of
/// their values follow.
const FORMAT: &str = "map output 1 ";
const OFFSET_LEN: u64 = 8;

/// Where things are in a map's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapLayout {
    partitions: u32,
}

impl MapLayout {
    /// The most partitions that a shuffle can have, as with Spark's serialized shuffle.
    pub const MAX_PARTITIONS: u32 = 1 << 24;

    /// Accepts 1 to [`MapLayout::MAX_PARTITIONS`] partitions.
    pub fn new(partitions: u32) -> Result<Self> {
        let most = Self::MAX_PARTITIONS;
        (1..=most).contains(&partitions).then_some(Self { partitions }).ok_or_else(|| {
            ErrorKind::Invalid
                .because(format!("a shuffle can have 1 to {most} partitions, not {partitions}"))
        })
    }

    /// The layout of the block with this description, and the description of its values.
    pub fn of(block: &TypeDescription) -> Result<(Self, &[u8])> {
        let parsed = block.as_bytes().strip_prefix(FORMAT.as_bytes()).and_then(|rest| {
            let (count, values) = rest.split_at(rest.iter().position(|&byte| byte == b' ')?);
            Some((Self::new(str::from_utf8(count).ok()?.parse().ok()?).ok()?, &values[1..]))
        });
        parsed.ok_or_else(|| ErrorKind::Corrupt.because("the block is not a map's output"))
    }

    /// The block's description.
    pub fn describe(self, values: &TypeDescription) -> Result<TypeDescription> {
        let own = format!("{FORMAT}{} ", self.partitions);
        TypeDescription::new([own.as_bytes(), values.as_bytes()].concat())
    }

    /// How many partitions there are.
    pub fn partitions(self) -> u32 {
        self.partitions
    }

    /// Fails unless these partitions exist.
    pub fn check(self, Range { start, end }: &Range<u32>) -> Result<()> {
        let count = self.partitions;
        let which = match end.checked_sub(*start) {
            Some(_) if *end <= count => return Ok(()),
            Some(0 | 1) => format!("partition {start}"),
            _ => format!("run of partitions {start}..{end}"),
        };
        Err(ErrorKind::Invalid
            .because(format!("there is no {which} in a shuffle that has {count}")))
    }

    /// The index of partitions with these sizes: the offset of each, and their end.
    pub fn index(sizes: &[u64]) -> Vec<u8> {
        let mut end = 0;
        let ends = sizes.iter().map(|size| (end += size, end).1);
        [0].into_iter().chain(ends).flat_map(u64::to_le_bytes).collect()
    }

    /// Where the offsets that bound these partitions are in the block.
    pub fn entries(partitions: &Range<u32>) -> Range<u64> {
        u64::from(partitions.start) * OFFSET_LEN..(u64::from(partitions.end) + 1) * OFFSET_LEN
    }

    /// The length of the index.
    pub fn index_len(self) -> u64 {
        Self::entries(&(0..self.partitions)).end
    }

    /// Reads [`MapLayout::entries`]. It gives where those partitions are in the block, and their sizes.
    pub fn locate(self, entries: &[u8]) -> Result<(Range<u64>, Vec<u64>)> {
        let offsets = entries.as_chunks().0.iter().map(|offset| u64::from_le_bytes(*offset));
        let sizes =
            offsets.clone().zip(offsets.clone().skip(1)).map(|(at, end)| end.checked_sub(at));
        let in_block = |offset: Option<u64>| offset?.checked_add(self.index_len());
        let (start, end) =
            (in_block(offsets.clone().next()), in_block(offsets.clone().next_back()));
        let range = start.zip(end).map(|(start, end)| start..end);
        range.zip(sizes.collect()).ok_or_else(Self::malformed)
    }

    /// The index does not fit the block.
    pub fn malformed() -> Error {
        ErrorKind::Corrupt.because("the output's index does not agree with its bytes")
    }
}
