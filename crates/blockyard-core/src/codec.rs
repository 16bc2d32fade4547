//! What blocks are compressed with, and which ones are by default.

use std::{fmt, str::FromStr};

use crate::{BlockId, BlockKind, Error, ErrorKind, Family, Result};

/// A way to compress a block. It is no part of the block's content. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Codec {
    /// The bytes are stored as they are.
    #[default]
    None = 0,
    /// Fast.
    Lz4 = 1,
    /// Smaller, and several times slower.
    Zstd = 2,
}

impl Codec {
    const NAMES: [(&str, Self); 3] =
        [("none", Self::None), ("lz4", Self::Lz4), ("zstd", Self::Zstd)];

    /// The codec with this number.
    pub fn from_code(code: u32) -> Result<Self> {
        let unknown = || ErrorKind::Invalid.because(format!("no codec has the number {code}"));
        Self::NAMES.get(code as usize).map(|(_, codec)| *codec).ok_or_else(unknown)
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let unknown = || ErrorKind::Invalid.because(format!("{text:?} is not none, lz4 or zstd"));
        known.map(|(_, codec)| *codec).ok_or_else(unknown)
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].0)
    }
}

/// Spark's switches: which kinds of block are compressed when records are serialized into them. All are
/// on by default, with LZ4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    /// The codec for all four.
    pub codec: Codec,
    /// `broadcast_*`
    pub broadcast: bool,
    /// `shuffle_*` and `temp_shuffle_*`
    pub shuffle: bool,
    /// `rdd_*`
    pub rdd: bool,
    /// `temp_local_*`
    pub spill: bool,
}

impl Default for Compression {
    fn default() -> Self {
        Self { codec: Codec::Lz4, broadcast: true, shuffle: true, rdd: true, spill: true }
    }
}

impl Compression {
    /// The codec for a block with this name.
    pub fn codec_for(&self, id: &BlockId) -> Codec {
        let on = match (id.family(), id.kind()) {
            (Some(Family::Broadcast(_)), _) => self.broadcast,
            (Some(Family::Shuffle(_)), _) | (_, BlockKind::TempShuffle { .. }) => self.shuffle,
            (Some(Family::Rdd(_)), _) => self.rdd,
            (None, kind) => self.spill && matches!(kind, BlockKind::TempLocal { .. }),
        };
        if on { self.codec } else { Codec::None }
    }
}
