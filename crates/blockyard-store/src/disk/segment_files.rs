//! The names of a segment's files, and the marker that proves that the segment exists.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use super::fs::{unless_full, unless_missing};
use super::markers::{Listing, replace_marker};
use super::segment::Segment;

/// What follows the data file's name in the names of a segment's files.
pub(super) const DATA: &str = "";
pub(super) const INDEX: &str = ".idx";
/// An index is renamed to this to remove its whole segment in one step.
pub(super) const CONDEMNED: &str = ".gone";
/// The id, the kind and the fields of [`SegmentMarker`] follow.
const MARKER_PREFIX: &str = "segment-";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Shared,
    Own,
}

impl Kind {
    const ALL: [Self; 2] = [Self::Shared, Self::Own];

    fn get_extension(self) -> &'static str {
        match self {
            Self::Shared => "seg",
            Self::Own => "blk",
        }
    }

    pub(super) fn file_name(self, id: u64, suffix: &str) -> String {
        format!("{id:016x}.{}{suffix}", self.get_extension())
    }

    fn format_marker_name(
        self,
        id: u64,
        SegmentMarker { boot_id, synced_len }: SegmentMarker,
    ) -> String {
        format!("{MARKER_PREFIX}{id:016x}-{}-{boot_id}-{synced_len}", self.get_extension())
    }
}

/// What tells recovery whether a missing record can be a torn write.
#[derive(Clone, Copy)]
pub(super) struct SegmentMarker {
    /// The boot in which the segment was created.
    pub(super) boot_id: u64,
    /// The length of all records once they are synced, and until then 0.
    pub(super) synced_len: u64,
}

impl SegmentMarker {
    fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.rsplit('-').map(|number| number.parse().ok());
        Some(Self { synced_len: numbers.next()??, boot_id: numbers.next()?? })
    }
}

/// The lengths of those of a segment's files that exist.
#[derive(Default)]
pub(super) struct SegmentFiles {
    pub(super) data_len: Option<u64>,
    pub(super) index_len: Option<u64>,
    pub(super) condemned_len: Option<u64>,
    pub(super) marker: Option<SegmentMarker>,
}

impl SegmentFiles {
    /// The segments in a listing. Any other file is not ours, and is left alone.
    pub(super) fn find_all(listing: &Listing) -> BTreeMap<(u64, Kind), Self> {
        let mut segments = BTreeMap::<_, Self>::new();
        for (name, len) in &listing.0 {
            let id = name.strip_prefix(MARKER_PREFIX).unwrap_or(name).get(..16);
            let Some(Ok(id)) = id.map(|id| u64::from_str_radix(id, 16)) else { continue };
            let marker = SegmentMarker::parse(name);
            for kind in Kind::ALL {
                if *name == kind.file_name(id, DATA) {
                    segments.entry((id, kind)).or_default().data_len = Some(*len);
                } else if *name == kind.file_name(id, INDEX) {
                    segments.entry((id, kind)).or_default().index_len = Some(*len);
                } else if *name == kind.file_name(id, CONDEMNED) {
                    segments.entry((id, kind)).or_default().condemned_len = Some(*len);
                } else if marker.is_some_and(|marker| *name == kind.format_marker_name(id, marker))
                {
                    let known = &mut segments.entry((id, kind)).or_default().marker;
                    *known = known.filter(|known| known.synced_len > 0).or(marker);
                }
            }
        }
        segments
    }

    /// Whether a listing has a file that can hold blocks.
    pub(super) fn exist_in(listing: &Listing) -> bool {
        Self::find_all(listing).values().any(|files| files.data_len.or(files.index_len).is_some())
    }

    /// The length of all records if they are known to have been synced, and otherwise 0.
    pub(super) fn get_synced_len(&self) -> u64 {
        self.marker.map_or(0, |marker| marker.synced_len)
    }

    pub(super) fn get_total_len(&self) -> u64 {
        [self.data_len, self.index_len, self.condemned_len].into_iter().flatten().sum()
    }
}

/// The state of a segment's marker and of its deletion.
#[derive(Default)]
pub(super) struct Names {
    /// `None` if the segment never had a marker.
    marker: Option<SegmentMarker>,
    /// How many syncs of the directory had failed when the deletion began.
    deleted_at: Option<u64>,
}

impl Names {
    pub(super) fn new(files: &SegmentFiles) -> Self {
        Self { marker: files.marker, deleted_at: None }
    }
}

impl Segment {
    pub(super) fn path(&self, suffix: &str) -> PathBuf {
        self.directory.path.join(self.kind.file_name(self.id, suffix))
    }

    pub(super) fn data_path(&self) -> PathBuf {
        self.path(DATA)
    }

    fn get_marker_path(&self, marker: SegmentMarker) -> PathBuf {
        self.directory.path.join(self.kind.format_marker_name(self.id, marker))
    }

    /// It has to follow the creation of the data file, and to precede the first header.
    pub(super) fn create_marker(&self) -> io::Result<()> {
        self.create_marker_of_boot(self.directory.fs.get_boot_id())
    }

    /// Replaces a marker that was lost, and whose boot is therefore unknown.
    pub(super) fn restore_marker(&self) -> io::Result<()> {
        self.create_marker_of_boot(0)
    }

    fn create_marker_of_boot(&self, boot_id: u64) -> io::Result<()> {
        let marker = SegmentMarker { boot_id, synced_len: 0 };
        self.names.lock().marker = Some(marker);
        self.directory.fs.create(&self.get_marker_path(marker)).map(drop)
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.names.lock().deleted_at.is_some()
    }

    pub(super) fn lacks_synced_len(&self) -> bool {
        self.names.lock().marker.is_some_and(|marker| marker.synced_len == 0)
    }

    /// Records that all records end at `synced_len` and are synced, so that recovery takes a missing
    /// one for corruption and not for a torn write.
    pub(super) fn record_synced_len(&self, synced_len: u64) {
        let mut names = self.names.lock();
        if let Names {
            marker: Some(marker @ SegmentMarker { synced_len: 0, .. }),
            deleted_at: None,
        } = &mut *names
        {
            let new_marker = SegmentMarker { synced_len, ..*marker };
            let [old_path, new_path] =
                [*marker, new_marker].map(|marker| Some(self.get_marker_path(marker)));
            // Without it, recovery only has less evidence.
            if replace_marker(&*self.directory.fs, old_path, new_path).is_ok() {
                *marker = new_marker;
            }
        }
    }

    /// Removes the files' names, all but a last one that tells recovery to finish the job. A sync
    /// of the directory has to follow. If the file system has no space for that name,
    /// `write_tombstones` has to make the files harmless instead.
    pub(super) fn condemn(
        &self,
        write_tombstones: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let fs = &self.directory.fs;
        self.directory.verify_identity()?;
        let failed_sync_count = self.directory.get_failed_sync_count();
        let is_dropped =
            *self.names.lock().deleted_at.get_or_insert(failed_sync_count) != failed_sync_count;
        if is_dropped {
            // A failed sync may have dropped the earlier attempt, so each name changes again.
            for path in [self.path(CONDEMNED)].into_iter().chain(self.list_live_paths()) {
                fs.create(&path)?;
            }
        } else if unless_full(unless_missing(fs.rename(&self.path(INDEX), &self.path(CONDEMNED))))?
            .is_none()
        {
            write_tombstones()?;
        } else if failed_sync_count > 0 && self.names.lock().marker.is_some() {
            // The marker's first name has to exist for its removal to be a change.
            unless_full(fs.create(&self.list_live_paths()[0]))?;
        }
        self.unlink_live_files()
    }

    /// The marker first, so that it never outlives the files.
    fn list_live_paths(&self) -> Vec<PathBuf> {
        let marker = self.names.lock().marker;
        // A failed sync can have dropped the marker's rename.
        let first_marker = marker
            .filter(|marker| marker.synced_len > 0)
            .map(|marker| SegmentMarker { synced_len: 0, ..marker });
        let markers =
            first_marker.into_iter().chain(marker).map(|marker| self.get_marker_path(marker));
        markers.chain([self.path(DATA), self.path(INDEX)]).collect()
    }

    pub(super) fn unlink_live_files(&self) -> io::Result<()> {
        let unlink = |path: &PathBuf| unless_missing(self.directory.fs.remove(path)).map(drop);
        self.list_live_paths().iter().try_for_each(unlink)
    }

    /// Removes whatever is left of a segment that cannot bring a record back.
    pub(super) fn unlink_all_files(&self) -> io::Result<()> {
        self.directory.verify_identity()?;
        self.unlink_live_files()?;
        unless_missing(self.directory.fs.remove(&self.path(CONDEMNED))).map(drop)
    }
}
