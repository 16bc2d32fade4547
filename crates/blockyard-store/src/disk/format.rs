//! The bytes of a record: a header, then chunks that are each followed by a checksum.
//! `docs/formats.md` gives the layout and its reasons.

use blockyard_core::checksum::{CHUNK_LEN, chain, checksum};
use blockyard_core::{
    App, BlockId, BlockKey, BlockKind, Codec, StorageLevel, Timestamp, TypeDescription,
};
use bytes::{Buf, BufMut};

use crate::block::BlockInfo;
use crate::packing::Packed;

/// The version of the whole directory's format.
pub(crate) const VERSION: u32 = 1;

/// Records start at multiples of this, so that a header's state never spans two sectors.
pub(crate) const RECORD_ALIGNMENT: u64 = 8;
/// The first word of a live record's header. Most of its bits are zeros.
pub(crate) const LIVE: [u8; 8] = [0x12, 0x48, 0x84, 0x21, 0x28, 0x14, 0x41, 0x82];
/// Written over [`LIVE`] to remove the record. Most of its bits are ones. Neither word is the
/// complement of the other or one repeated byte, so no usual damage turns one into the other.
pub(crate) const DEAD: [u8; 8] = [0x7e, 0xdb, 0xe7, 0xbd, 0xee, 0x77, 0xdd, 0xbb];
/// The unit in which a loss of power keeps or drops a write.
pub(crate) const SECTOR_LEN: u64 = 512;
pub(crate) const CHECKSUM_LEN: usize = 8;
pub(crate) const MAX_HEADER_LEN: u64 =
    (FIXED_LEN + App::MAX_LEN + BlockId::MAX_LEN + TypeDescription::MAX_LEN) as u64 + 8;

const MAGIC: &[u8; 4] = b"BYr1";
/// The state, the magic, the header's length and its checksum.
pub(crate) const PREFIX_LEN: usize = 24;
pub(crate) const FIXED_LEN: usize = 84;
/// Stored beside the level's flags.
const PRIVATE: u8 = 64;

/// The length of a block's header, with padding.
pub(crate) fn header_len(info: &BlockInfo) -> u64 {
    ((FIXED_LEN + info.text_len()) as u64).next_multiple_of(RECORD_ALIGNMENT)
}

/// How many of a record's bytes one checksum covers: two to this power.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Chunking(u8);

impl Default for Chunking {
    fn default() -> Self {
        Self(CHUNK_LEN.ilog2() as u8)
    }
}

impl Chunking {
    /// 4 KiB, for blocks that are read in small ranges. Each read verifies whole chunks.
    pub(super) const FINE: Self = Self(12);

    #[inline]
    pub(crate) fn suiting(id: &BlockId) -> Self {
        let is_map_output =
            id.as_str().ends_with(".data") && matches!(id.kind(), BlockKind::ShuffleData { .. });
        if is_map_output { Self::FINE } else { Self::default() }
    }

    pub(crate) const fn len(self) -> usize {
        1 << self.0
    }

    /// The length of `size` bytes with their checksums.
    pub(crate) fn body_len(self, size: u64) -> u64 {
        size.saturating_add(size.div_ceil(self.len() as u64) * CHECKSUM_LEN as u64)
    }
}

/// The length of a block's bytes with their checksums.
pub(crate) fn body_len(info: &BlockInfo) -> u64 {
    info.chunking.body_len(info.size)
}

/// The distance from a record in a shared segment to the next.
pub(crate) fn record_len(info: &BlockInfo) -> u64 {
    header_len(info) + body_len(info).next_multiple_of(RECORD_ALIGNMENT)
}

/// What is stored after a chunk. It also depends on whose chunk that is, and on its place, so that
/// intact bytes of the wrong block fail as damaged ones do.
#[inline]
pub(crate) fn seal(checksum: u64, generation: u64, chunk: u64) -> [u8; CHECKSUM_LEN] {
    chain(checksum, chain(generation, chunk)).to_le_bytes()
}

/// The header of a record at `offset` of segment `segment`.
pub(crate) fn encode_header(info: &BlockInfo, digest: u64, segment: u64, offset: u64) -> Vec<u8> {
    let len = header_len(info) as usize;
    let (app, name) = (info.key.app.as_str(), info.key.id.as_str());
    let type_description = info.type_description.as_bytes();
    let flags = info.level.flags() | if info.private { PRIVATE } else { 0 };
    let mut header = Vec::with_capacity(len);
    header.put_slice(&LIVE);
    header.put_slice(MAGIC);
    header.put_u32_le(len as u32);
    header.put_u64_le(0); // The checksum, below.
    header.put_u64_le(offset);
    header.put_u64_le(info.generation);
    header.put_u64_le(info.logical_size());
    header.put_u64_le(info.size);
    header.put_u64_le(digest);
    // The next run is to find that a temporary block has expired.
    header.put_u64_le(if info.expiry == Timestamp::AT_STOP {
        1
    } else {
        info.expiry.expiry_code()
    });
    header.put_u32_le(info.chunking.len() as u32);
    header.put_slice(&[flags, info.level.copies(), info.packed().map_or(0, |it| it.codec as u8)]);
    header.put_u8(app.len() as u8);
    header.put_u16_le(name.len() as u16);
    header.put_u16_le(type_description.len() as u16);
    header.put_slice(app.as_bytes());
    header.put_slice(name.as_bytes());
    header.put_slice(type_description);
    header.resize(len, 0);
    let check = chain(checksum(&header[PREFIX_LEN..]), segment);
    header[PREFIX_LEN - CHECKSUM_LEN..PREFIX_LEN].copy_from_slice(&check.to_le_bytes());
    header
}

/// A header that passed its checksum.
#[derive(Clone)]
pub(crate) struct Header {
    pub(crate) info: BlockInfo,
    pub(crate) digest: u64,
    /// Where the record was written in its segment.
    pub(crate) offset: u64,
    /// Its first word, which the checksum does not cover.
    pub(crate) state_word: u64,
}

/// What a header's first word says.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RecordState {
    Live,
    Dead,
    Corrupt,
}

impl RecordState {
    /// Reads the word at `position` of a file, and tolerates one corrupt byte. A segment that has no
    /// marker can also have all zeros for a live record and all ones for a removed one.
    pub(crate) fn decode(word: u64, position: u64, has_marker: bool) -> Self {
        let is_near = |expected| (word ^ u64::from_le_bytes(expected)).count_ones() <= u8::BITS;
        // A word that ends a sector can be lost to a power cut without the rest of its header.
        let is_unwritten = word == 0 && (position + LIVE.len() as u64).is_multiple_of(SECTOR_LEN);
        if is_near(DEAD) || !has_marker && is_near([0xff; 8]) {
            Self::Dead
        } else if is_near(LIVE) || is_unwritten || !has_marker && is_near([0; 8]) {
            Self::Live
        } else {
            Self::Corrupt
        }
    }
}

/// The length that the header at the start of `bytes` claims to have, if it is a possible one.
pub(crate) fn peek_header_len(bytes: &[u8]) -> Option<u64> {
    let len = u64::from(bytes.get(LIVE.len() + MAGIC.len()..)?.try_get_u32_le().ok()?);
    (FIXED_LEN as u64..=MAX_HEADER_LEN).contains(&len).then_some(len)
}

/// The header at the start of `bytes`, if an intact one of this segment is there.
pub(crate) fn decode_header(bytes: &[u8], segment: u64) -> Option<Header> {
    let mut prefix = bytes.get(..PREFIX_LEN)?;
    let state_word = prefix.get_u64_le();
    let mut stored_checksum = prefix.strip_prefix(MAGIC)?.get(size_of::<u32>()..)?;
    let mut fields = bytes.get(PREFIX_LEN..peek_header_len(bytes)? as usize)?;
    if stored_checksum.get_u64_le() != chain(checksum(fields), segment) {
        return None;
    }
    let [offset, generation, logical_size, size, digest, expiry] =
        [(); 6].map(|()| fields.get_u64_le());
    let chunk_len = fields.get_u32_le() as usize;
    let chunking =
        [Chunking::default(), Chunking::FINE].into_iter().find(|it| it.len() == chunk_len)?;
    let [flags, copies, codec, app_len] = [(); 4].map(|()| fields.get_u8());
    let [name_len, description_len] = [(); 2].map(|()| fields.get_u16_le());
    let app = App::new(str::from_utf8(fields.split_off(..usize::from(app_len))?).ok()?).ok()?;
    let id = BlockId::new(str::from_utf8(fields.split_off(..usize::from(name_len))?).ok()?).ok()?;
    let type_description = TypeDescription::new(fields.get(..description_len.into())?).ok()?;
    let level = StorageLevel::from_flags((flags & !PRIVATE).into(), copies.into()).ok()?;
    let private = flags & PRIVATE != 0;
    let mut info = BlockInfo {
        key: BlockKey { app, id },
        size,
        level,
        generation,
        expiry: Timestamp::from_expiry_code(expiry),
        private,
        chunking,
        type_description,
        form: None,
    };
    let codec = Codec::from_code(codec.into()).ok()?;
    info.set_packed((codec != Codec::None).then_some(Packed { codec, size: logical_size, digest }));
    Some(Header { info, digest, offset, state_word })
}

/// Every intact header of this segment in `bytes`, with its position. Damage costs only the header
/// that it touches, because each is found by its magic and not through the one before.
pub(crate) fn find_headers(bytes: &[u8], segment: u64) -> impl Iterator<Item = (u64, Header)> {
    memchr::memmem::find_iter(bytes, MAGIC).filter_map(move |magic| {
        let start = magic.checked_sub(DEAD.len())?;
        Some((start as u64, decode_header(&bytes[start..], segment)?))
    })
}
