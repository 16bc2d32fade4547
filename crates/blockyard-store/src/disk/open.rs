//! Opening a set of directories as one store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockyard_core::{Error, ErrorKind, Result, Selector};
use foldhash::HashMap;

use super::Disk;
use super::directory::Directory;
use super::fs::{FileSystem, RealFileSystem};
use super::layout::{DIRECTORY_LEN, Layout};
use super::markers::{Listing, Marker};
use super::membership::Candidate;
use super::metadata::NodeMetadata;
use super::recovery::tolerate_no_space;
use super::segment_files::SegmentFiles;
use crate::Changes;
use crate::block_map::BlockMap;
use crate::budget::Budget;
use crate::memory::Pool;
use crate::shards::Padded;

impl Disk {
    /// Locks and recovers `paths`. Bookkeeping and read buffers come from `pool`.
    pub(crate) fn open(
        fs: &Arc<dyn FileSystem>,
        paths: &[PathBuf],
        limit: Option<u64>,
        rejoin: bool,
        pool: &Arc<Pool>,
        changes: Arc<Changes>,
    ) -> Result<Arc<Self>> {
        if paths.is_empty() {
            return Err(ErrorKind::Invalid.because("a store needs at least one directory"));
        }
        let activity = Arc::default();
        let lock = |path: &PathBuf| {
            let (directory, listing) = Directory::lock(fs, path, &activity)?;
            Ok(Candidate { has_segments: SegmentFiles::exist_in(&listing), directory, listing })
        };
        let locked = paths.iter().map(lock).collect::<Result<Vec<_>>>()?;
        let listings = locked.iter().map(|locked| (&*locked.directory.path, &locked.listing));
        let limit = limit.map_or_else(|| half_of_available(&**fs, listings), Ok)?;
        let layout = Layout::new(limit, locked.len() as u64)?;
        let space = Budget::new(limit - locked.len() as u64 * DIRECTORY_LEN);
        let metadata = NodeMetadata::open(&locked, rejoin, &activity)?;
        let disk = Self {
            records: BlockMap::new(changes, pool),
            next_generation: Padded(metadata.get_first_generation().into()),
            metadata,
            activity,
            directories: locked.iter().map(|locked| Arc::clone(&locked.directory)).collect(),
            heads: locked.iter().map(|_| Default::default()).collect(),
            shared_segments: Default::default(),
            sparse_segments: Default::default(),
            graveyard: Default::default(),
            backlog: Default::default(),
            segment_completed: Default::default(),
            maintenance: Default::default(),
            layout,
            promised: Budget::new(limit),
            space,
            pool: Arc::clone(pool),
            turns: Default::default(),
            slow: Default::default(),
            closed: Default::default(),
            unlocked: Default::default(),
        };
        for Candidate { directory, listing, .. } in &locked {
            disk.recover(directory, listing)?;
        }
        let mut has_private_blocks = false;
        if disk.records.totals().private > 0 {
            disk.records.for_each(&Selector::Everything, |record| {
                has_private_blocks |= record.info.is_private_and_persistent()
            });
        }
        disk.metadata.set_has_private_blocks(has_private_blocks);
        let maintenance = disk.maintenance.lock();
        tolerate_no_space(disk.bury(&maintenance, &Selector::Everything))?;
        disk.compact_sparse(&maintenance);
        drop(maintenance);
        Ok(Arc::new(disk))
    }
}

/// Whether a directory holds blocks of a cluster's worker.
pub fn holds_cluster_blocks(path: &Path) -> bool {
    let listing = Listing(RealFileSystem.list(path).unwrap_or_default());
    listing.find_marker(Marker::Cluster).is_some() && SegmentFiles::exist_in(&listing)
}

/// The default disk budget for the nodes in these directories and in those directly inside them.
pub fn default_disk(paths: &[PathBuf]) -> Result<u64> {
    let fs = RealFileSystem;
    let mut all = Vec::new();
    for path in paths {
        let listing = fs.create_dir(path).and_then(|()| fs.list(path));
        let listing = listing.map_err(|error| {
            Error::system(format_args!("cannot use directory {path:?}"), &error)
        })?;
        let inside = listing.into_iter().map(|(name, _)| path.join(name)).chain([path.clone()]);
        all.extend(inside.filter_map(|path| Some((Listing(fs.list(&path).ok()?), path))));
    }
    half_of_available(&fs, all.iter().map(|(listing, path)| (&**path, listing)))
}

/// Half of what the store could take, so that the figure does not shrink as the store fills.
fn half_of_available<'a>(
    fs: &dyn FileSystem,
    directories: impl ExactSizeIterator<Item = (&'a Path, &'a Listing)>,
) -> Result<u64> {
    // On a full disk, what is stored must still open.
    let least = Layout::least_limit(directories.len() as u64);
    let (mut free_by_file_system, mut ours) = (HashMap::default(), 0);
    for (path, listing) in directories {
        let failed =
            |error| Error::system(format_args!("cannot measure free space in {path:?}"), &error);
        let (id, free) = fs.free_space(path).map_err(failed)?;
        let known_free: &mut u64 = free_by_file_system.entry(id).or_default();
        *known_free = free.max(*known_free);
        ours +=
            SegmentFiles::find_all(listing).values().map(SegmentFiles::get_total_len).sum::<u64>();
    }
    // Space without an id can be the same as any other, so it is never added to another.
    let unidentified_free = free_by_file_system.remove(&0).unwrap_or(0);
    let free = free_by_file_system.values().sum::<u64>().max(unidentified_free);
    Ok(least.max((free + ours) / 2))
}
