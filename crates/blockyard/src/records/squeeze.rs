//! Compressing records before they are sent, for a block that is read in many small parts.
//!
//! Each chunk of the frames becomes a frame itself. In place of a count it has its true length, with the
//! codec in the top byte. Squeezed bytes can therefore be joined, as frames can.

use blockyard_core::checksum::CHUNK_LEN;
use blockyard_core::{Codec, Result};
use blockyard_store::{Deflater, Inflater};
use bytes::{BufMut, Bytes};

use super::frames::{Splitter, malformed};

const CODEC_SHIFT: u32 = 24;

pub(crate) struct Squeezer(Codec, Deflater);

impl Squeezer {
    pub(crate) fn new(codec: Codec) -> Result<Self> {
        Ok(Self(codec, Deflater::new(codec)?))
    }

    pub(crate) fn squeeze(&mut self, frames: &[u8]) -> Vec<u8> {
        let (Self(codec, deflater), mut out) = (self, Vec::new());
        for chunk in frames.chunks(CHUNK_LEN) {
            let stored = if *codec == Codec::None { chunk } else { deflater.deflate(chunk) };
            out.put_u32_le(stored.len() as u32);
            out.put_u32_le((*codec as u32) << CODEC_SHIFT | chunk.len() as u32);
            out.put_slice(stored);
        }
        out
    }
}

#[derive(Default)]
pub(super) struct Expander {
    pub(super) squeezed: Splitter,
    inflater: Inflater,
}

impl Expander {
    /// The next chunk of frames, unless that needs another piece.
    pub(super) fn next(&mut self) -> Result<Option<Bytes>> {
        let Some((stored, word)) = self.squeezed.next() else { return Ok(None) };
        let (codec, len) =
            (Codec::from_code(word >> CODEC_SHIFT)?, word as usize % (1 << CODEC_SHIFT));
        if len == stored.len() {
            return Ok(Some(stored));
        }
        let mut chunk = (len <= CHUNK_LEN).then(|| vec![0; len]).ok_or_else(malformed)?;
        self.inflater.inflate(codec, &stored, &mut chunk).map(|()| Some(chunk.into()))
    }
}
