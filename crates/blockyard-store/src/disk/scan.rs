//! Reading a segment's headers after a stop of any kind. Nothing here changes a file.
//!
//! An index that agrees with the end of its data file is believed. Otherwise there was a crash or
//! there is damage, and the data file is searched for headers: that finds records whose entries
//! never reached the index, and records that lost bytes before them have shifted.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Buf;

use super::format::{
    self, FIXED_LEN, Header, LIVE, MAX_HEADER_LEN, PREFIX_LEN, RecordState, SECTOR_LEN,
};
use super::fs::{File, unless_missing};
use super::layout::MAX_SEGMENT_LEN;
use super::segment::Segment;
use super::segment_files::{Kind, SegmentFiles};

/// A record that recovery knows of.
pub(super) struct Found {
    pub(super) header: Header,
    /// Where it is now.
    pub(super) offset: u64,
    /// Where its entry is in the index, if it has one.
    pub(super) index_offset: Option<u64>,
    pub(super) state: RecordState,
    /// Whether `state` comes from the data file, and the index's entry says something else.
    pub(super) is_entry_stale: bool,
}

impl Found {
    pub(super) fn end(&self) -> u64 {
        self.offset + format::record_len(&self.header.info)
    }

    /// Takes into account the state in the data file's copy of the header.
    fn merge_data_state(&mut self, data_state: RecordState) {
        if data_state != self.state
            && (data_state == RecordState::Dead || self.state == RecordState::Corrupt)
        {
            self.state = data_state;
            self.is_entry_stale = true;
        }
    }
}

/// What a segment's files hold.
pub(super) struct Scan {
    /// Sorted by the offsets at which they were written.
    pub(super) records: Vec<Found>,
    /// Whether the records leave a gap before the last one.
    pub(super) has_gap: bool,
    /// Whether the files prove that a record was written whose name or state is now unknown.
    pub(super) has_lost_record: bool,
    /// Whether a record can lack an entry for another reason than a torn write.
    pub(super) may_have_lost_entries: bool,
    /// Whether a power cut can have torn a record that has an entry.
    pub(super) may_be_torn: bool,
    /// Whether it has no marker although it was written with one, as after a power cut.
    pub(super) has_lost_marker: bool,
}

impl Scan {
    pub(super) fn new(segment: &Arc<Segment>, files: &SegmentFiles) -> io::Result<Self> {
        let has_marker = files.marker.is_some();
        let index_len = files.index_len.unwrap_or(0).min(2 * MAX_SEGMENT_LEN);
        let entries =
            segment.open_index()?.map(|index| index.read_padded(0, index_len)).transpose()?;
        let entries = entries.unwrap_or_default();
        let mut records =
            Vec::from_iter(format::find_headers(&entries, segment.id).map(|(position, header)| {
                Found {
                    offset: header.offset,
                    index_offset: Some(position),
                    state: RecordState::decode(header.state_word, position, has_marker),
                    is_entry_stale: false,
                    header,
                }
            }));
        let unparsed = find_unparsed(&entries, &records);
        records.sort_by_key(|found| found.offset);

        let data = unless_missing(segment.data())?;
        let mut searched_bytes = Vec::new();
        if let Some(data) = &data
            && (!unparsed.is_empty() || !is_index_complete(segment, &records, &**data)?)
        {
            let max_len =
                if segment.kind == Kind::Own { MAX_HEADER_LEN } else { 2 * MAX_SEGMENT_LEN };
            searched_bytes = data.read_padded(0, files.data_len.unwrap_or(0).min(max_len))?;
            search_data(segment, &searched_bytes, has_marker, &mut records);
        }

        let gaps = find_gaps(&records);
        let has_gap = gaps.len() > 1;
        let is_index_suspect = files.index_len.is_none() || !unparsed.is_empty();
        // A file of its own has no room for a second record.
        let may_have_last_gap =
            is_index_suspect && (segment.kind == Kind::Shared || records.is_empty());
        // Without a power cut, an entry is only ever written after its whole record. The failed write
        // of a record leaves at most a tombstone in the index.
        let is_same_boot =
            files.marker.is_some_and(|marker| marker.boot_id == segment.directory.fs.get_boot_id());
        let has_unindexed_record = records.iter().any(|found| found.index_offset.is_none());
        let is_last_part_unparsed = unparsed.last().is_some_and(|bytes| {
            bytes.len() >= FIXED_LEN && bytes.as_ptr_range().end == entries.as_ptr_range().end
        });
        let has_orphan_entry = is_last_part_unparsed
            && !has_unindexed_record
            && !is_zero(searched_bytes.get(gaps[gaps.len() - 1] as usize..).unwrap_or_default());
        let has_lost_header = match files.get_synced_len() {
            synced_len @ 1.. => gaps[0] < synced_len,
            _ if data.is_none() => {
                has_gap || !unparsed.is_empty() || has_marker && records.is_empty()
            }
            _ if is_same_boot && (has_gap || may_have_last_gap && has_orphan_entry) => true,
            _ => gaps[..gaps.len() - usize::from(!may_have_last_gap)].iter().any(|&start| {
                // The next record's tombstone can be in a sector that is otherwise still zeros.
                let next_offset =
                    records.iter().map(|found| found.header.offset).find(|&offset| offset > start);
                let bytes = next_offset.and_then(|offset| searched_bytes.get(..offset as usize));
                is_written_header(bytes.unwrap_or(&searched_bytes), start, segment.kind)
            }),
        };
        let has_explicit_state = |found: &Found| found.header.state_word.to_le_bytes() == LIVE;
        let is_valid_with_marker = |found: &Found| {
            RecordState::decode(
                found.header.state_word,
                found.index_offset.unwrap_or(found.offset),
                true,
            ) != RecordState::Corrupt
        };
        let has_lost_marker = !has_marker
            && records.iter().any(has_explicit_state)
            && records.iter().all(is_valid_with_marker);
        let may_be_torn = (has_marker || has_lost_marker)
            && !is_same_boot
            && files.get_synced_len() == 0
            && data.is_some();
        let has_lost_state = records.iter().any(|found| found.state == RecordState::Corrupt);
        let may_have_lost_entries = files.get_synced_len() > 0
            || has_marker && files.index_len.is_none()
            || unparsed.iter().any(|bytes| !is_zero(bytes));
        Ok(Self {
            records,
            has_gap,
            has_lost_record: has_lost_header || has_lost_state,
            may_have_lost_entries,
            may_be_torn,
            has_lost_marker,
        })
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// The parts of an index that belong to none of its `records`, which are in the index's order.
fn find_unparsed<'a>(entries: &'a [u8], records: &[Found]) -> Vec<&'a [u8]> {
    let mut parts = Vec::new();
    let mut end = 0;
    for found in records {
        let start = found.index_offset.unwrap_or_default() as usize;
        parts.extend(entries.get(end..start).filter(|part| !part.is_empty()));
        end = start + format::header_len(&found.header.info) as usize;
    }
    parts.extend(entries.get(end..).filter(|part| !part.is_empty()));
    parts
}

/// The start of each gap between the records as they were written, and then the end of the last.
fn find_gaps(records: &[Found]) -> Vec<u64> {
    let mut gaps = Vec::new();
    let mut end = 0;
    for Found { header, .. } in records {
        gaps.extend((header.offset > end).then_some(end));
        end = end.max(header.offset + format::record_len(&header.info));
    }
    gaps.push(end);
    gaps
}

/// Whether the undecodable bytes at `start` were a complete header. One that a kill or a power cut
/// tore has a sector that is still zeros, and that of a failed write has a tombstone.
fn is_written_header(data: &[u8], start: u64, kind: Kind) -> bool {
    let bytes = data.get(start as usize..).unwrap_or_default();
    let header_len = format::peek_header_len(bytes).unwrap_or(FIXED_LEN as u64);
    if (bytes.len() as u64) < header_len
        || RecordState::decode((&mut &*bytes).get_u64_le(), start, false) == RecordState::Dead
    {
        return false;
    }
    // In a file of its own, the bytes after the header are written before it.
    let limit = if kind == Kind::Own { header_len } else { data.len() as u64 };
    let first_byte = start + LIVE.len() as u64;
    (first_byte / SECTOR_LEN..(start + header_len).div_ceil(SECTOR_LEN)).all(|sector| {
        let range = first_byte.max(sector * SECTOR_LEN)..limit.min((sector + 1) * SECTOR_LEN);
        !is_zero(&data[range.start as usize..range.end as usize])
    })
}

/// Whether the entries have valid states and leave no gap, the last is where it says, and nothing
/// follows it.
fn is_index_complete(
    segment: &Segment,
    records: &[Found],
    data: &(dyn File + 'static),
) -> io::Result<bool> {
    let Some(last) = records.last() else { return Ok(false) };
    if find_gaps(records).len() > 1
        || records.iter().any(|found| found.state == RecordState::Corrupt)
    {
        return Ok(false);
    }
    if segment.kind == Kind::Own {
        return Ok(true);
    }
    let header = data.read_padded(last.offset, format::header_len(&last.header.info))?;
    Ok(format::decode_header(&header, segment.id)
        .is_some_and(|header| header.offset == last.offset)
        && is_zero(&data.read_padded(last.end(), PREFIX_LEN as u64)?))
}

/// Corrects and completes `records` from the bytes of the data file.
fn search_data(segment: &Segment, data: &[u8], has_marker: bool, records: &mut Vec<Found>) {
    // A block may hold a copy of this very file, so of two equal headers the nearer one is meant.
    let mut nearest = BTreeMap::<u64, (u64, Header)>::new();
    for (position, header) in format::find_headers(data, segment.id) {
        let meant = header.offset;
        let best = nearest.entry(meant).or_insert((position, header.clone()));
        if position.abs_diff(meant) < best.0.abs_diff(meant) {
            *best = (position, header);
        }
    }
    let decode_state =
        |position, header: &Header| RecordState::decode(header.state_word, position, has_marker);
    for found in records.iter_mut() {
        if let Some((position, header)) = nearest.remove(&found.header.offset) {
            found.offset = position;
            // All ones over a live record's word is damage, and only `DEAD` proves a removal.
            let is_doubtful = found.state == RecordState::Live
                && RecordState::decode(header.state_word, position, true) != RecordState::Dead;
            if !is_doubtful {
                found.merge_data_state(decode_state(position, &header));
            }
        }
    }
    let unindexed = nearest.into_values().filter(|(position, header)| *position == header.offset);
    records.extend(unindexed.map(|(offset, header)| Found {
        state: decode_state(offset, &header),
        header,
        offset,
        index_offset: None,
        is_entry_stale: false,
    }));
    records.sort_by_key(|found| found.header.offset);
}
