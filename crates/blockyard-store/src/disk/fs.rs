//! The seam between the disk tier and the operating system, where tests inject faults.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use blockyard_core::checksum::checksum;
use blockyard_sys::file::{self as sys, PathWatch};
use blockyard_sys::fork::Withheld;
use blockyard_sys::machine::read_boot_id;

/// The calls on names that the disk tier makes.
pub trait FileSystem: Send + Sync {
    /// Creates a private directory with its parents, unless it is there.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The name and length of each file in a directory.
    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>>;
    /// Opens a file to read and write.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Opens a file, and creates it, private, if it is not there.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Renames a file atomically.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a name. Whoever has the file open can go on using it.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes the changes to a directory's names survive a loss of power.
    fn sync_dir(&self, directory: &Path) -> io::Result<()>;
    /// An id of the space that holds `path`, or 0 if it can be shared with any other, and its free bytes.
    fn free_space(&self, path: &Path) -> io::Result<(u64, u64)>;
    /// A number that changes with each boot, and so whenever unsynced writes may have been lost.
    fn get_boot_id(&self) -> u64;
    /// A watch that saves most calls of [`File::is_linked_at`] in `directory`, if there can be one.
    fn watch_directory(&self, _directory: &Path) -> Option<PathWatch> {
        None
    }
}

/// The calls on an open file that the disk tier makes.
pub trait File: Send + Sync {
    /// Reads at `offset`, perhaps less than asked, and gives the length. Zero is the end.
    fn read_at(&self, into: &mut [IoSliceMut<'_>], offset: u64, wait: Wait) -> io::Result<usize>;
    /// Writes at `offset`, perhaps less than asked, and gives the length.
    fn write_at(&self, from: &[IoSlice<'_>], offset: u64) -> io::Result<usize>;
    /// Extends the file with zeros over a range that will be written.
    fn allocate(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Cuts the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Makes the file's contents survive a loss of power.
    fn sync(&self) -> io::Result<()>;
    /// Locks the file until it is closed. `false` if someone else has the lock.
    fn try_lock(&self) -> io::Result<bool>;
    /// The file's device and inode numbers.
    fn get_id(&self) -> io::Result<(u64, u64)>;
    /// When the file was created, if the file system records that.
    fn get_creation_time(&self) -> Option<std::time::SystemTime>;
    /// Whether `path` names this file now. It costs one `stat`.
    fn is_linked_at(&self, path: &Path) -> io::Result<bool>;
}

/// Whether a read may wait for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// It may.
    ForDevice,
    /// It fails instead.
    Never,
}

impl dyn File {
    /// Fills `into`, or as much of it as there is before the end of the file.
    pub(super) fn read_all(
        &self,
        mut into: &mut [IoSliceMut<'_>],
        mut offset: u64,
        wait: Wait,
    ) -> io::Result<()> {
        IoSliceMut::advance_slices(&mut into, 0);
        while !into.is_empty() {
            let len @ 1.. = self.read_at(into, offset, wait)? else { break };
            IoSliceMut::advance_slices(&mut into, len);
            offset += len as u64;
        }
        Ok(())
    }

    /// The `len` bytes at `offset`, with zeros for any past the end of the file.
    pub fn read_padded(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.read_all(&mut [IoSliceMut::new(&mut bytes)], offset, Wait::ForDevice)?;
        Ok(bytes)
    }

    pub(super) fn write_all(
        &self,
        mut from: &mut [IoSlice<'_>],
        mut offset: u64,
    ) -> io::Result<()> {
        IoSlice::advance_slices(&mut from, 0);
        while !from.is_empty() {
            let len @ 1.. = self.write_at(from, offset)? else {
                return Err(io::ErrorKind::WriteZero.into());
            };
            IoSlice::advance_slices(&mut from, len);
            offset += len as u64;
        }
        Ok(())
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_bytes(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all(&mut [IoSlice::new(bytes)], offset)
    }
}

/// The operating system's own files.
pub struct RealFileSystem;

/// A forked child would keep a directory locked, and a deleted file's space taken.
struct RealFile {
    _withheld: Withheld,
    file: std::fs::File,
    id: OnceLock<(u64, u64)>,
}

fn open(path: &Path, create: bool) -> io::Result<Arc<dyn File>> {
    let mut options = std::fs::File::options();
    let file = options.read(true).write(true).create(create).mode(0o600).open(path)?;
    Ok(Arc::new(RealFile { _withheld: Withheld::new(&file), file, id: OnceLock::new() }))
}

impl FileSystem for RealFileSystem {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        // The last ancestor of a relative path is empty, and cannot be synced.
        let path = &std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        path.ancestors().skip(1).take(missing).try_for_each(|parent| self.sync_dir(parent))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<std::fs::DirEntry>| {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            // The directory's owner can rename a file during the listing.
            Ok(unless_missing(entry.metadata())?.map(|metadata| (name, metadata.len())))
        };
        std::fs::read_dir(directory)?.map(describe).filter_map(Result::transpose).collect()
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        open(path, false)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        open(path, true)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        std::fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        std::fs::remove_file(path)
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        std::fs::File::open(directory)?.sync_all()
    }

    fn free_space(&self, path: &Path) -> io::Result<(u64, u64)> {
        sys::free_space(path)
    }

    fn get_boot_id(&self) -> u64 {
        // Where the system has no boot id, each process counts as a boot of its own.
        static BOOT_ID: LazyLock<u64> =
            LazyLock::new(|| read_boot_id().map_or_else(|_| new_id(), |id| checksum(&id)));
        *BOOT_ID
    }

    fn watch_directory(&self, directory: &Path) -> Option<PathWatch> {
        PathWatch::new(directory).ok()
    }
}

impl File for RealFile {
    fn read_at(&self, into: &mut [IoSliceMut<'_>], offset: u64, wait: Wait) -> io::Result<usize> {
        match wait {
            Wait::ForDevice => sys::read_at(&self.file, into, offset),
            Wait::Never => sys::read_cached_at(&self.file, into, offset),
        }
    }

    fn write_at(&self, from: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        sys::write_at(&self.file, from, offset)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        sys::allocate(&self.file, offset, len)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match self.file.try_lock() {
            Ok(()) => Ok(true),
            Err(std::fs::TryLockError::WouldBlock) => Ok(false),
            Err(std::fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn get_creation_time(&self) -> Option<std::time::SystemTime> {
        self.file.metadata().and_then(|metadata| metadata.created()).ok()
    }

    fn get_id(&self) -> io::Result<(u64, u64)> {
        match self.id.get() {
            Some(&id) => Ok(id),
            None => sys::get_file_id(&self.file).map(|id| *self.id.get_or_init(|| id)),
        }
    }

    fn is_linked_at(&self, path: &Path) -> io::Result<bool> {
        Ok(sys::find_file_id(path)? == Some(self.get_id()?))
    }
}

/// Maps a `NotFound` error to `None`.
pub(super) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Maps an error that says that the file system is full to `None`.
pub(super) fn unless_full<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
            ) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// A random id for a node, a directory or a segment.
pub(super) fn new_id() -> u64 {
    // The standard library seeds its hashers from the operating system.
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::time::SystemTime::now())
}
