//! How the disk budget is divided, so that whatever a put is promised also fits in real files.

use blockyard_core::{ErrorKind, Result, display_size};

use super::format;
use crate::block::BlockInfo;

/// The unit in which file systems give out space.
const DISK_BLOCK: u64 = 4 << 10;
/// What a segment takes beyond its records: the last block of each file, and their names.
pub(super) const SEGMENT_SLACK: u64 = 2 * DISK_BLOCK + NAMES_LEN;
pub(super) const NAMES_LEN: u64 = 128;
/// The directory itself, with its marker files.
pub(super) const DIRECTORY_LEN: u64 = 4 * DISK_BLOCK;

pub(super) const MAX_SEGMENT_LEN: u64 = 32 << 20;
/// Above this, the cost of creating two files is small beside that of writing the block.
const MAX_SHARED_RECORD_LEN: u64 = 4 << 20;
const MIN_LIMIT_PER_DIRECTORY: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The most that a shared segment and its index hold together.
    pub(super) segment_len: u64,
    /// The part of the budget that is never promised to blocks.
    pub(super) headroom: u64,
}

impl Layout {
    pub(super) fn least_limit(directories: u64) -> u64 {
        directories * MIN_LIMIT_PER_DIRECTORY
    }

    pub(super) fn new(limit: u64, directories: u64) -> Result<Self> {
        let least = Self::least_limit(directories);
        if limit < least {
            let (limit, least) = (display_size(limit), display_size(least));
            return Err(ErrorKind::Invalid.because(format!(
                "a disk budget of {limit} is too small; give it {least} or more"
            )));
        }
        // Large segments need room for compaction and small ones have slack. The root balances them.
        let share = limit / directories;
        let segment_len = (share / 64).max(share.saturating_mul(SEGMENT_SLACK).isqrt());
        let segment_len = segment_len.min(MAX_SEGMENT_LEN);
        let layout = Self { segment_len, headroom: 0 };
        let open_segments = directories * 2 * (layout.allocation_step() + SEGMENT_SLACK);
        // A segment is closed when the next record does not fit, so it is three quarters full.
        let slack = (limit / segment_len * 4 / 3) * SEGMENT_SLACK;
        let headroom =
            layout.compaction_room() + open_segments + slack + directories * DIRECTORY_LEN;
        Ok(Self { headroom, ..layout })
    }

    /// The room that only a compaction may use.
    pub(super) fn compaction_room(self) -> u64 {
        self.segment_len + self.allocation_step() + 2 * SEGMENT_SLACK
    }

    /// The most that a segment is extended ahead of its records.
    pub(super) fn allocation_step(self) -> u64 {
        self.segment_len / 4
    }

    /// The largest block that may go to a shared segment.
    pub(super) fn max_shared_len(self) -> u64 {
        self.allocation_step().min(MAX_SHARED_RECORD_LEN)
    }

    pub(super) fn is_shared(self, info: &BlockInfo) -> bool {
        info.size <= self.max_shared_len() && shared_footprint(info) <= self.max_shared_len()
    }

    /// How much of the budget a block takes.
    pub(super) fn footprint(self, info: &BlockInfo) -> u64 {
        if self.is_shared(info) { shared_footprint(info) } else { own_footprint(info) }
    }
}

/// A record in a shared segment, and its header's copy in the index.
pub(super) fn shared_footprint(info: &BlockInfo) -> u64 {
    format::record_len(info) + format::header_len(info)
}

/// A record in files of its own.
pub(super) fn own_footprint(info: &BlockInfo) -> u64 {
    let header = format::header_len(info);
    files_footprint(header.saturating_add(format::body_len(info)), header)
}

/// A data file and an index of these lengths, with the file system's own map of a large file.
pub(super) fn files_footprint(data_len: u64, index_len: u64) -> u64 {
    let blocks = |len: u64| len.div_ceil(DISK_BLOCK);
    let map = data_len.div_ceil(MAX_SEGMENT_LEN).saturating_sub(1);
    (blocks(data_len) + blocks(index_len) + map)
        .saturating_mul(DISK_BLOCK)
        .saturating_add(NAMES_LEN)
}
