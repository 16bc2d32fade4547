//! Checksums of chunks, and the digest that identifies a block's bytes.
//!
//! The function is XXH3-64, which runs at several times the speed of a CRC-64. It cannot be
//! combined as a CRC can, so a block's digest is a chain over the checksums of its chunks, and one
//! pass over the bytes gives both. These values are stored: changing them changes the disk format.

use twox_hash::XxHash3_64;

/// How many bytes one checksum covers. A ranged read verifies the whole chunks that it touches.
pub const CHUNK_LEN: usize = 64 << 10;

/// The checksum of `bytes`.
#[inline]
pub fn checksum(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

/// Mixes two numbers into one that depends on both, and on their order.
#[inline]
pub fn chain(first: u64, second: u64) -> u64 {
    checksum(&(u128::from(second) << 64 | u128::from(first)).to_le_bytes())
}

/// Combines the [`Digest`] of a block's bytes with its type description. Different results prove
/// that two blocks differ. Equal results do not prove that they are equal.
#[inline]
pub fn compute_content_digest(digest: u64, type_description: &[u8]) -> u64 {
    chain(digest, checksum(type_description))
}

/// Cuts a stream of pieces into runs of whole chunks.
#[derive(Debug, Default)]
pub struct Chunker {
    /// The start of a chunk whose end has not arrived.
    partial: Vec<u8>,
}

impl Chunker {
    /// Gives `take` the chunks that `piece` completes, in two runs at most. Only what is left over is
    /// copied.
    pub fn push<E>(
        &mut self,
        mut piece: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.partial.is_empty() {
            let head = piece.split_off(..piece.len().min(CHUNK_LEN - self.partial.len()));
            self.partial.extend_from_slice(head.unwrap_or_default());
            if self.partial.len() < CHUNK_LEN {
                return Ok(());
            }
            take(&self.partial)?;
            self.partial.clear();
        }
        let (whole, rest) = piece.split_at(piece.len() / CHUNK_LEN * CHUNK_LEN);
        self.partial.extend_from_slice(rest);
        take(whole)
    }

    /// What is left over: the last chunk, if the stream ends here.
    pub fn rest(&self) -> &[u8] {
        &self.partial
    }
}

/// Identifies a run of bytes, however they were cut into pieces on the way.
#[derive(Debug, Default)]
pub struct Digest {
    chained: u64,
    chunker: Chunker,
}

impl Digest {
    /// The digest of `bytes`.
    pub fn of(bytes: &[u8]) -> u64 {
        Self::extend(0, bytes)
    }

    /// The digest of some whole chunks, which have `digest`, and then `bytes`.
    pub fn extend(digest: u64, bytes: &[u8]) -> u64 {
        bytes.chunks(CHUNK_LEN).map(checksum).fold(digest, chain)
    }

    /// Takes the next piece.
    pub fn update(&mut self, piece: &[u8]) {
        let Ok(()) = self.chunker.push(piece, |chunks| {
            self.chained = Self::extend(self.chained, chunks);
            Ok::<_, !>(())
        });
    }

    /// The digest of all pieces so far.
    pub fn value(&self) -> u64 {
        Self::extend(self.chained, self.chunker.rest())
    }
}
