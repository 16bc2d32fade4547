//! Markers: empty files whose names carry a directory's metadata, so there is no content to tear.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::fs::{FileSystem, unless_missing};
use crate::sync::Mutex;

/// A marker whose name is a prefix and a decimal number.
#[derive(Clone, Copy)]
pub(super) enum Marker {
    Format,
    Node,
    Directory,
    Cluster,
    /// A bound on the generations of the last run, and so the number of that run.
    Generation,
    /// The epoch that the directory reached at a clean stop.
    Closed,
    /// An epoch that every directory of the node has reached.
    Committed,
    /// The clock's offset in milliseconds, in two's complement.
    ClockOffset,
    MasterWatermark,
    /// Present if the node may have private blocks on disk, which no master's index lists.
    PrivateBlocks,
    /// Only read: how many directories the last run had, before they had ids.
    DirectoryCount,
    /// Only read: the last run that lacked a directory, before directories had ids.
    Incomplete,
}

/// In the order of the variants of [`Marker`].
const PREFIXES: [&str; 12] = [
    "blockyard-format-",
    "node-",
    "directory-",
    "cluster-",
    "generation-",
    "closed-",
    "committed-",
    "clock-offset-",
    "master-watermark-",
    "private-blocks-",
    "directories-",
    "incomplete-",
];

/// The names and lengths of a directory's files when it was opened.
pub(super) struct Listing(pub(super) Vec<(String, u64)>);

impl Listing {
    /// The rest of each name that starts with `prefix`.
    pub(super) fn find_suffixes(&self, prefix: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(move |(name, _)| name.strip_prefix(prefix))
    }

    pub(super) fn find_marker(&self, marker: Marker) -> Option<u64> {
        self.find_highest_number(PREFIXES[marker as usize])
    }

    fn find_highest_number(&self, prefix: &str) -> Option<u64> {
        self.find_suffixes(prefix).filter_map(|suffix| suffix.parse().ok()).max()
    }
}

/// The markers of one directory.
pub(super) struct Markers {
    fs: Arc<dyn FileSystem>,
    directory: PathBuf,
    values: Mutex<[Option<u64>; PREFIXES.len()]>,
}

impl Markers {
    pub(super) fn new(fs: &Arc<dyn FileSystem>, directory: &Path, listing: &Listing) -> Self {
        let values = Mutex::new(PREFIXES.map(|prefix| listing.find_highest_number(prefix)));
        Self { fs: Arc::clone(fs), directory: directory.to_owned(), values }
    }

    pub(super) fn get(&self, marker: Marker) -> Option<u64> {
        self.values.lock()[marker as usize]
    }

    /// Creates, renames or, for `None`, removes the marker's file. It does not sync.
    pub(super) fn set(&self, marker: Marker, value: Option<u64>) -> io::Result<()> {
        let current = &mut self.values.lock()[marker as usize];
        let to_path = |value| self.directory.join(format!("{}{value}", PREFIXES[marker as usize]));
        if *current != value {
            replace_marker(&*self.fs, current.map(to_path), value.map(to_path))?;
            *current = value;
        }
        Ok(())
    }
}

/// Replaces the marker file `old_path` with `new_path` in one step. Either can be absent.
pub(super) fn replace_marker(
    fs: &dyn FileSystem,
    old_path: Option<PathBuf>,
    new_path: Option<PathBuf>,
) -> io::Result<()> {
    match (old_path, new_path) {
        (Some(old_path), Some(new_path)) => {
            match unless_missing(fs.rename(&old_path, &new_path))? {
                Some(()) => Ok(()),
                None => fs.create(&new_path).map(drop),
            }
        }
        (None, Some(new_path)) => fs.create(&new_path).map(drop),
        (Some(old_path), None) => unless_missing(fs.remove(&old_path)).map(drop),
        (None, None) => Ok(()),
    }
}
