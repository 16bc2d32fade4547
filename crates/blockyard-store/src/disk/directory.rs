//! One data directory: its lock, its markers, its open descriptors and its health.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::fork::Process;
use blockyard_sys::machine::{descriptor_limit, lacks_descriptors};

use super::format::VERSION;
use super::fs::{File, FileSystem};
use super::markers::{Listing, Marker, Markers};
use super::name_watch::NameWatch;
use super::segment::Segment;
use crate::Activity;
use crate::sync::Mutex;

const LOCK_FILE_NAME: &str = "lock";
/// How many segments keep a descriptor for reading, if the process may have 32 times as many.
const MAX_OPEN_SEGMENTS: u64 = 96;
/// How long other directories are preferred to one that has failed.
const REST: Duration = Duration::from_secs(10);

pub(super) struct Directory {
    pub(super) path: PathBuf,
    pub(super) fs: Arc<dyn FileSystem>,
    lock: Mutex<Option<Arc<dyn File>>>,
    /// The device and inode numbers of the lock file.
    pub(super) lock_file_id: (u64, u64),
    /// A forked child does not have the lock.
    owner: Process,
    markers: Markers,
    name_watch: Mutex<NameWatch>,
    /// Held during a sync, so that no sync succeeds before an earlier failure is counted.
    sync_lock: Mutex<()>,
    failed_sync_count: AtomicU64,
    /// In the order in which they were opened.
    open_segments: Mutex<VecDeque<Weak<Segment>>>,
    max_open_segments: usize,
    /// Its last failure, until it takes a block after its rest.
    failed_at: Mutex<Option<Instant>>,
    activity: Arc<Activity>,
}

impl Directory {
    /// Creates the directory if need be and locks it. Nothing in it is changed yet.
    pub(super) fn lock(
        fs: &Arc<dyn FileSystem>,
        path: &Path,
        activity: &Arc<Activity>,
    ) -> Result<(Arc<Self>, Listing)> {
        let failed = |error| Error::system(format_args!("cannot use directory {path:?}"), &error);
        // The process may change its working directory later.
        let path = std::path::absolute(path).map_err(failed)?;
        fs.create_dir(&path).map_err(failed)?;
        let lock = fs.create(&path.join(LOCK_FILE_NAME)).map_err(failed)?;
        if !lock.try_lock().map_err(failed)? {
            return Err(ErrorKind::Unavailable.because(format!(
                "directory {path:?} is in use by another blockyard, or is named twice"
            )));
        }
        let listing = Listing(fs.list(&path).map_err(failed)?);
        if let Some(version) =
            listing.find_marker(Marker::Format).filter(|&v| v != u64::from(VERSION))
        {
            return Err(ErrorKind::Invalid.because(format!(
                "directory {path:?} has format {version}, and this release reads format {VERSION}"
            )));
        }
        let directory = Self {
            markers: Markers::new(fs, &path, &listing),
            owner: Process::this(),
            name_watch: Mutex::default(),
            sync_lock: Mutex::default(),
            failed_sync_count: AtomicU64::new(0),
            lock_file_id: lock.get_id().map_err(failed)?,
            path,
            fs: Arc::clone(fs),
            lock: Mutex::new(Some(lock)),
            open_segments: Mutex::default(),
            max_open_segments: MAX_OPEN_SEGMENTS.min(descriptor_limit() / 32) as usize,
            failed_at: Mutex::default(),
            activity: Arc::clone(activity),
        };
        Ok((Arc::new(directory), listing))
    }

    /// Fails unless the path still leads to the directory that was locked. That is not so after the
    /// directory was deleted, renamed, replaced or unmounted.
    pub(super) fn verify_identity(&self) -> io::Result<()> {
        self.owner
            .is_this()
            .ok_or_else(|| io::Error::other("the store was opened before a fork"))?;
        let lock =
            self.lock.lock().clone().ok_or_else(|| io::Error::other("the store is closed"))?;
        lock.is_linked_at(&self.path.join(LOCK_FILE_NAME))?.ok_or_else(|| {
            io::Error::other("the directory has been deleted, moved, replaced or unmounted")
        })
    }

    /// See [`NameWatch::poll_version`].
    pub(super) fn poll_name_version(&self) -> u64 {
        if !self.owner.is_this() {
            // A poll would take the parent's events.
            return u64::MAX;
        }
        self.name_watch.lock().poll_version(&*self.fs, &self.path)
    }

    pub(super) fn get_marker(&self, marker: Marker) -> Option<u64> {
        self.markers.get(marker)
    }

    /// Sets markers in order, and removes those whose value is `None`. It does not sync.
    pub(super) fn set_markers(&self, markers: &[(Marker, Option<u64>)]) -> io::Result<()> {
        self.verify_identity()?;
        markers.iter().try_for_each(|&(marker, value)| self.markers.set(marker, value))
    }

    /// Sets markers and syncs the directory.
    pub(super) fn store_markers(&self, markers: &[(Marker, Option<u64>)]) -> Result<()> {
        self.change_and_sync(|| self.set_markers(markers))
    }

    /// Makes the changes to names that `change` makes survive a loss of power.
    pub(super) fn change_and_sync(&self, change: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let failed_sync_count = self.get_failed_sync_count();
        let changed = self.verify_identity().and_then(|()| change());
        changed.map_err(|error| self.failure("write", &error))?;
        self.sync_since(failed_sync_count)
    }

    pub(super) fn get_failed_sync_count(&self) -> u64 {
        self.failed_sync_count.load(SeqCst)
    }

    /// Syncs the changes to names that were made after `failed_sync_count` was read. It fails if a
    /// sync has failed since then: the kernel may have dropped them, and a retry would not say so.
    pub(super) fn sync_since(&self, failed_sync_count: u64) -> Result<()> {
        let _sync_lock = self.sync_lock.lock();
        let sync = || {
            self.verify_identity()?;
            if self.get_failed_sync_count() != failed_sync_count {
                return Err(io::Error::other("an earlier sync of the directory has failed"));
            }
            self.fs.sync_dir(&self.path).inspect_err(|error| {
                self.failed_sync_count.fetch_add(u64::from(!lacks_descriptors(error)), SeqCst);
            })?;
            self.verify_identity()
        };
        sync().map_err(|error| self.failure("sync", &error))
    }

    pub(super) fn unlock(&self) {
        *self.name_watch.lock() = NameWatch::default();
        self.lock.lock().take();
    }

    /// Notes that `segment` now keeps a descriptor, and closes the oldest if there are too many.
    pub(super) fn note_open(&self, segment: &Arc<Segment>) {
        let mut open = self.open_segments.lock();
        open.push_back(Arc::downgrade(segment));
        let oldest = (open.len() > self.max_open_segments).then(|| open.pop_front()).flatten();
        drop(open);
        if let Some(oldest) = oldest.and_then(|oldest| oldest.upgrade()) {
            oldest.close_reader();
        }
    }

    #[cold]
    pub(super) fn failure(&self, verb: &str, cause: &io::Error) -> Error {
        let error = Error::system(format_args!("cannot {verb} in {:?}", self.path), cause);
        if !lacks_descriptors(cause) && self.failed_at.lock().replace(Instant::now()).is_none() {
            tracing::warn!("{error}");
            self.activity.note_disk_failure(error.message().to_owned());
        }
        error
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failed_at.lock().is_some()
    }

    pub(super) fn is_resting(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < REST)
    }

    pub(super) fn note_success(&self) {
        self.failed_at.lock().take_if(|at| at.elapsed() >= REST);
    }
}
