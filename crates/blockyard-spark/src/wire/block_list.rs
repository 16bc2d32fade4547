//! The blocks that a stream has yet to serve.

use std::ops::Range;

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};

/// What one chunk is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Block {
    Shuffle { shuffle: u32, map: u64, partitions: Range<u32> },
    Rdd { rdd: u32, partition: u32 },
}

/// Clients keep hundreds of thousands outstanding, so each takes only a few bytes here.
#[derive(Clone, Debug, Default)]
pub(crate) struct BlockList {
    /// `None` for the blocks of RDDs.
    shuffle: Option<u32>,
    /// Three numbers for each block. The first is the step from the map or RDD before.
    packed: Bytes,
    last: u64,
    count: u32,
}

impl BlockList {
    /// Each block is its map or RDD, and its partitions.
    pub(super) fn new<E>(
        shuffle: Option<u32>,
        blocks: impl Iterator<Item = Result<(u64, Range<u32>), E>>,
    ) -> Result<Self, E> {
        let (mut packed, mut last, mut count) = (Vec::new(), 0, 0);
        for block in blocks {
            let (owner, partitions) = block?;
            let step = owner.wrapping_sub(std::mem::replace(&mut last, owner)) as i64;
            let small_either_way = (step << 1 ^ step >> 63) as u64;
            for number in [small_either_way, partitions.start.into(), partitions.len() as u64] {
                encode_varint(number, &mut packed);
            }
            count += 1;
        }
        Ok(Self { shuffle, packed: packed.into_boxed_slice().into(), last: 0, count })
    }

    pub(crate) fn remaining(&self) -> u32 {
        self.count
    }

    /// The memory that the remaining blocks take.
    pub(crate) fn weight(&self) -> usize {
        self.packed.len()
    }
}

impl Iterator for BlockList {
    type Item = Block;

    fn next(&mut self) -> Option<Block> {
        self.count = self.count.checked_sub(1)?;
        let [step, start, len] =
            [(); 3].map(|()| decode_varint(&mut self.packed).expect("it was packed here"));
        self.last = self.last.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
        Some(match self.shuffle {
            Some(shuffle) => Block::Shuffle {
                shuffle,
                map: self.last,
                partitions: start as u32..(start + len) as u32,
            },
            None => Block::Rdd { rdd: self.last as u32, partition: start as u32 },
        })
    }
}
