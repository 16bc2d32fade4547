//! Listing the blocks of a directory after a stop of any kind, and repairing its indexes.
//!
//! It needs no free space: on a full file system the repairs are left out.

use std::io;
use std::sync::Arc;

use blockyard_core::{Durability, ErrorKind, IncidentKind, Result};

use super::directory::Directory;
use super::format::{self, DEAD, Header, LIVE, RECORD_ALIGNMENT, RecordState};
use super::fs::{File, unless_full, unless_missing};
use super::layout::{MAX_SEGMENT_LEN, files_footprint, own_footprint, shared_footprint};
use super::markers::Listing;
use super::membership::Discrepancy;
use super::scan::{Found, Scan};
use super::segment::{NO_INDEX_ENTRY, Segment};
use super::segment_files::{DATA, INDEX, Kind, Names, SegmentFiles};
use super::{Disk, Draft, Record};

/// An index that recovery adds entries to.
struct IndexWriter {
    /// `None` if there was no space to create it.
    file: Option<Arc<dyn File>>,
    len: u64,
}

impl IndexWriter {
    /// Says whether there was space.
    fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        self.len = self.len.max(offset + bytes.len() as u64);
        Ok(unless_full(file.write_bytes(bytes, offset))?.is_some())
    }
}

/// Ignores a lack of space.
pub(super) fn tolerate_no_space(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NoSpace { Ok(()) } else { Err(error) })
}

impl Disk {
    pub(super) fn recover(&self, directory: &Arc<Directory>, listing: &Listing) -> Result<()> {
        let failed_sync_count = directory.get_failed_sync_count();
        let mut condemned = Vec::new();
        for ((id, kind), files) in SegmentFiles::find_all(listing) {
            let segment = Segment::new(id, kind, directory, self.space.nothing());
            segment.syncs.mark_recovered();
            *segment.names.lock() = Names::new(&files);
            let failed =
                |error| directory.failure(&format!("recover {}", kind.file_name(id, DATA)), &error);
            if files.condemned_len.is_some() {
                segment.unlink_live_files().map_err(failed)?;
                condemned.push(segment);
                continue;
            }
            let scan = Scan::new(&segment, &files).map_err(failed)?;
            if scan.has_lost_record {
                self.metadata
                    .accept_discrepancy(&describe_lost_record(&segment), ErrorKind::Corrupt)?;
            }
            self.recover_segment(&segment, &files, scan).map_err(failed)?;
        }
        let synced = directory.sync_since(failed_sync_count);
        if synced.is_ok() {
            condemned.iter().for_each(|segment| self.backlog.unlink_segment(segment));
        }
        tolerate_no_space(synced)
    }

    fn recover_segment(
        &self,
        segment: &Arc<Segment>,
        files: &SegmentFiles,
        mut scan: Scan,
    ) -> io::Result<()> {
        let mut index = IndexWriter {
            file: unless_full(segment.directory.fs.create(&segment.path(INDEX)))?,
            len: files.index_len.unwrap_or(0).min(2 * MAX_SEGMENT_LEN),
        };
        if scan.has_lost_marker {
            unless_full(segment.restore_marker())?;
        }
        let mut is_irregular = scan.has_gap || scan.has_lost_record;
        let mut has_removals = false;
        let mut is_torn = false;
        let mut end = 0;
        let mut written_end = 0;
        for found in std::mem::take(&mut scan.records) {
            let is_live = found.state == RecordState::Live;
            has_removals |= !is_live;
            if let Some(offset) = found.index_offset.filter(|_| found.is_entry_stale) {
                index.write_at(if is_live { &LIVE } else { &DEAD }, offset)?;
            }
            let found_end = found.end();
            let found_written_end = found.header.offset + format::record_len(&found.header.info);
            if !is_live || self.adopt(segment, found, &mut index, &scan)? {
                end = end.max(found_end);
                written_end = found_written_end;
                is_irregular |= is_torn;
            } else {
                is_torn = true;
            }
        }
        if let Some(file) = index.file.filter(|_| has_removals) {
            // A kill may have come between a mark and its sync. The block will now be reported gone.
            unless_full(file.sync())?;
        }
        let mut data_len = files.data_len.unwrap_or(0);
        if data_len > end && unless_full(segment.data()?.truncate(end))?.is_some() {
            data_len = end;
        }
        if files.get_synced_len() > 0 {
            segment.syncs.mark_clean();
        } else {
            self.segment_completed.notify_one();
        }
        let mut state = segment.state.lock();
        state.space.force_to(files_footprint(data_len, index.len));
        state.final_len = (!is_irregular).then_some(written_end);
        drop(state);
        if segment.kind == Kind::Shared {
            self.shared_segments.lock().insert(segment.id, Arc::clone(segment));
        }
        if is_irregular {
            // Its records move, so that no later recovery has to interpret its gaps.
            self.sparse_segments.lock().insert(segment.id, Arc::clone(segment));
        }
        self.note_if_sparse(segment);
        Ok(())
    }

    /// Lists a live record, unless it is a torn write that was never acknowledged as synced. `false`
    /// if it is one that has no entry either.
    fn adopt(
        &self,
        segment: &Arc<Segment>,
        Found { header, offset, index_offset, .. }: Found,
        index: &mut IndexWriter,
        scan: &Scan,
    ) -> io::Result<bool> {
        let Header { info, digest, .. } = header;
        let own = segment.kind == Kind::Own;
        let footprint = if own { own_footprint(&info) } else { shared_footprint(&info) };
        let draft = Draft { ticket: self.forced_ticket(&info, footprint), info, digest };
        let index_offset = match index_offset {
            Some(index_offset) => index_offset,
            None => {
                // In a file of its own the header is written last, so there it proves a complete write.
                if !own && !scan.may_have_lost_entries && !verify_draft(segment, &draft, offset)? {
                    return Ok(false);
                }
                let entry = format::encode_header(&draft.info, digest, segment.id, header.offset);
                let entry_offset = index.len.next_multiple_of(RECORD_ALIGNMENT);
                if index.write_at(&entry, entry_offset)? {
                    entry_offset
                } else {
                    NO_INDEX_ENTRY.into()
                }
            }
        };
        let record = segment.state.lock().enrol(segment, draft, offset, index_offset);
        if scan.may_be_torn
            && record.info.level.durability() < Durability::Synced
            && !record.verify()?
        {
            let key = &record.info.key;
            let reason =
                "it was not synced when the machine stopped, and its level permits its loss";
            tracing::warn!("{key} is lost: {reason}");
            self.activity.note(IncidentKind::Corrupt, key, reason);
            self.queue_tombstone(record);
        } else {
            self.keep_the_better(record)?;
        }
        Ok(true)
    }

    /// A crash can leave two records of a name: during a compaction, or a put over an older one.
    fn keep_the_better(&self, record: Arc<Record>) -> io::Result<()> {
        let key = (&record.info.key).into();
        let Some(rival) = self.records.insert(key, Arc::clone(&record)) else { return Ok(()) };
        let mut pair = [rival, Arc::clone(&record)];
        pair.sort_by_key(|record| {
            let info = &record.info;
            (
                info.generation,
                info.expiry,
                info.level.durability(),
                info.level.copies(),
                !info.private,
            )
        });
        let [older, newer] = &pair;
        let get_content = |record: &Record| {
            (record.digest, record.info.logical_size(), record.info.type_description.clone())
        };
        // Equal digests do not prove equal bytes, so an intact newer record always wins.
        if get_content(older) == get_content(newer) && !newer.verify()? && older.verify()? {
            pair.reverse();
        }
        let [loser, winner] = pair;
        // A removal or a later loss of power must not find the loser gone and the winner unsynced.
        unless_missing(winner.segment.data())?.map_or(Ok(()), |data| data.sync())?;
        self.records.insert(key, winner);
        self.queue_tombstone(loser);
        Ok(())
    }
}

/// Whether the record of `draft` at `offset` passes its checksums.
fn verify_draft(segment: &Arc<Segment>, draft: &Draft, offset: u64) -> io::Result<bool> {
    let record = segment.state.lock().enrol(segment, draft.clone(), offset, NO_INDEX_ENTRY.into());
    segment.state.lock().strike(&record);
    record.verify()
}

fn describe_lost_record(segment: &Segment) -> Discrepancy {
    Discrepancy {
        description: format!(
            "{:?} and its index are both missing or corrupt where they held a block, so its name or its \
             state is unknown",
            segment.data_path()
        ),
        remedy: "restore either file",
        consequence: "give up the blocks that cannot be identified",
        needs_rejoin_in_cluster: false,
    }
}
