//! What a node stores about itself, as markers in each of its directories.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

use blockyard_core::checksum::chain;
use blockyard_core::{ErrorKind, Result};

use super::change_counts::ChangeCounts;
use super::directory::Directory;
use super::format::VERSION;
use super::markers::Marker;
use super::membership::{
    Candidate, Discrepancy, Membership, Survey, describe_outdated, find_highest,
};
use crate::Activity;
use crate::block::BlockInfo;
use crate::sync::Mutex;

/// More puts than one run makes. Recording this bound at the start saves recording each generation.
const GENERATIONS_PER_RUN: u64 = 1 << 42;
/// A smaller change of the clock's offset is jitter, and is not stored.
const MIN_OFFSET_CHANGE_MILLIS: u64 = 100;

/// Which storage a node runs on, for a master to compare with what the node had before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageIdentity {
    /// Changes with each boot of the machine.
    pub boot_id: u64,
    /// A hash of `boot_id` and of the device and inode of the first directory's lock file. Two
    /// processes with the same value cannot have the node open at once.
    pub lock_id: u64,
    /// Rises with each open, and is stored in the directories.
    pub run: u64,
    /// The `run` that the directories held at open, or 0 if they were new.
    pub previous_run: u64,
    /// Whether a directory of the last run is left out, empty, replaced or an outdated copy, or
    /// recovery met a record that it could not name.
    pub degraded: bool,
}

pub(crate) struct NodeMetadata {
    directories: Vec<Arc<Directory>>,
    membership: Membership,
    change_counts: ChangeCounts,
    activity: Arc<Activity>,
    rejoin: bool,
    node_id: u64,
    run: u64,
    previous_run: u64,
    is_degraded: AtomicBool,
    has_private_blocks: AtomicBool,
    cluster: Mutex<Option<u64>>,
    master_watermark: AtomicU64,
    clock_offset_millis: AtomicI64,
    /// For each directory, whether it holds the markers of this run. Until then it takes no record.
    is_stored: Vec<AtomicBool>,
    /// Held while markers are written.
    write_lock: Mutex<()>,
}

impl NodeMetadata {
    /// Reads the markers, and stores those of a new run. It changes nothing if it refuses the
    /// directories.
    pub(super) fn open(
        candidates: &[Candidate],
        rejoin: bool,
        activity: &Arc<Activity>,
    ) -> Result<Self> {
        let Survey { node_id, mut current, mut discrepancies } = Survey::new(candidates)?;
        let directories =
            Vec::from_iter(candidates.iter().map(|candidate| Arc::clone(&candidate.directory)));
        let find_current =
            |marker| current.iter().find_map(|directory| directory.get_marker(marker));
        let cluster = find_current(Marker::Cluster);
        let clock_offset_millis = find_current(Marker::ClockOffset).unwrap_or(0).cast_signed();
        current.retain(|directory| directory.get_marker(Marker::Cluster) == cluster);
        let previous_run = find_highest(&directories, Marker::Generation);
        let now_nanos = SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_nanos() as u64);
        let run = now_nanos.max(previous_run).saturating_add(GENERATIONS_PER_RUN);
        let change_counts = ChangeCounts::new(&directories);
        discrepancies.extend(change_counts.find_outdated().map(describe_outdated));
        let metadata = Self {
            change_counts,
            has_private_blocks: (find_highest(&directories, Marker::PrivateBlocks) > 0).into(),
            is_stored: directories.iter().map(|_| false.into()).collect(),
            directories,
            membership: Membership::new(candidates, run),
            activity: Arc::clone(activity),
            rejoin,
            node_id,
            run,
            previous_run,
            is_degraded: false.into(),
            cluster: Mutex::new(cluster),
            master_watermark: find_highest(&current, Marker::MasterWatermark).into(),
            clock_offset_millis: clock_offset_millis.into(),
            write_lock: Mutex::default(),
        };
        for discrepancy in &discrepancies {
            metadata.accept_discrepancy(discrepancy, ErrorKind::Conflict)?;
        }
        // A node on a full file system has to open, so that blocks can be removed.
        let may_defer = discrepancies.is_empty() || cluster.is_some();
        let mut errors = metadata.store_run().into_iter().filter_map(Result::err);
        match errors.find(|error| error.kind() != ErrorKind::NoSpace || !may_defer) {
            Some(error) => Err(error),
            None => {
                metadata.change_counts.delete_files();
                Ok(metadata)
            }
        }
    }

    /// Reports `discrepancy` if a master's index or `rejoin` makes up for it, and otherwise fails
    /// with an error of `kind`.
    pub(super) fn accept_discrepancy(
        &self,
        discrepancy: &Discrepancy,
        kind: ErrorKind,
    ) -> Result<()> {
        let Discrepancy { description, consequence, needs_rejoin_in_cluster, .. } = discrepancy;
        let is_indexed = self.get_cluster().is_some() && !self.has_private_blocks.load(SeqCst);
        let message = if is_indexed && !needs_rejoin_in_cluster {
            format!("{description}; the master's index decides which blocks exist")
        } else if self.rejoin {
            format!("{description}; rejoin is set to {consequence}")
        } else {
            return Err(discrepancy.to_error(kind));
        };
        tracing::warn!("{message}");
        self.activity.note_disk_failure(message);
        self.is_degraded.store(true, SeqCst);
        Ok(())
    }

    fn store_run(&self) -> Vec<Result<()>> {
        let _write_lock = self.write_lock.lock();
        let results = self.membership.store(&[
            (Marker::Format, Some(VERSION.into())),
            (Marker::Node, Some(self.node_id)),
            to_optional_marker(Marker::ClockOffset, self.get_clock_offset_millis().cast_unsigned()),
            to_optional_marker(Marker::MasterWatermark, self.get_master_watermark()),
            (Marker::Cluster, self.get_cluster()),
        ]);
        for (is_stored, result) in self.is_stored.iter().zip(&results) {
            is_stored.fetch_or(result.is_ok(), SeqCst);
        }
        results
    }

    /// Stores the markers of this run in a directory that had no space for them at open.
    #[inline]
    pub(super) fn ensure_stored(&self, directory_index: usize) -> Result<()> {
        if self.is_stored[directory_index].load(SeqCst) {
            return Ok(());
        }
        self.store_run().swap_remove(directory_index)
    }

    /// Must precede the write of the record of `info`.
    #[inline]
    pub(super) fn prepare_record(&self, info: &BlockInfo) {
        if info.is_private_and_persistent() {
            self.set_has_private_blocks(true);
        }
    }

    /// A directory that cannot store the marker is failing, and the others then have it.
    pub(super) fn set_has_private_blocks(&self, has_private_blocks: bool) {
        let _write_lock = self.write_lock.lock();
        if self.has_private_blocks.load(SeqCst) != has_private_blocks {
            let markers = [to_optional_marker(Marker::PrivateBlocks, has_private_blocks.into())];
            let results =
                self.directories.iter().map(|directory| directory.store_markers(&markers));
            if results.filter(Result::is_ok).count() > 0 {
                self.has_private_blocks.store(has_private_blocks, SeqCst);
            }
        }
    }

    pub(super) fn record_close(&self) {
        let _write_lock = self.write_lock.lock();
        match self.membership.record_close() {
            Ok(()) => self.change_counts.delete_files(),
            Err(error) => tracing::warn!("the clean stop could not be recorded: {error}"),
        }
    }

    /// It has to follow each write of a record or a tombstone, before that is acknowledged. In a
    /// cluster, the master's index detects an outdated directory instead.
    #[inline]
    pub(super) fn record_change(&self, directory: &Arc<Directory>) {
        if self.directories.len() > 1 && self.get_cluster().is_none() {
            self.change_counts.record_change(directory);
        }
    }

    /// Random, and the same for as long as the directories exist.
    pub(crate) fn get_node_id(&self) -> u64 {
        self.node_id
    }

    /// The time of the open in nanoseconds, unless an earlier run may have passed it.
    pub(super) fn get_first_generation(&self) -> u64 {
        self.run - GENERATIONS_PER_RUN
    }

    pub(crate) fn get_identity(&self) -> StorageIdentity {
        let Directory { fs, lock_file_id: (device, inode), .. } = &*self.directories[0];
        let boot_id = fs.get_boot_id();
        StorageIdentity {
            boot_id,
            lock_id: chain(boot_id, chain(*device, *inode)),
            run: self.run,
            previous_run: self.previous_run,
            degraded: self.is_degraded.load(SeqCst),
        }
    }

    pub(crate) fn get_cluster(&self) -> Option<u64> {
        *self.cluster.lock()
    }

    pub(crate) fn set_cluster(&self, cluster: Option<u64>) -> Result<()> {
        let _write_lock = self.write_lock.lock();
        if cluster != self.get_cluster() {
            self.master_watermark.store(0, SeqCst);
        }
        let watermark = to_optional_marker(Marker::MasterWatermark, self.get_master_watermark());
        for directory in &self.directories {
            directory.store_markers(&[watermark, (Marker::Cluster, cluster)])?;
        }
        *self.cluster.lock() = cluster;
        Ok(())
    }

    pub(crate) fn get_master_watermark(&self) -> u64 {
        self.master_watermark.load(SeqCst)
    }

    pub(crate) fn set_master_watermark(&self, watermark: u64) {
        let _write_lock = self.write_lock.lock();
        self.master_watermark.store(watermark, SeqCst);
        self.try_set_everywhere(Marker::MasterWatermark, watermark);
    }

    pub(crate) fn get_clock_offset_millis(&self) -> i64 {
        self.clock_offset_millis.load(SeqCst)
    }

    pub(crate) fn has_clock_offset_changed(&self, offset_millis: i64) -> bool {
        offset_millis.abs_diff(self.get_clock_offset_millis()) >= MIN_OFFSET_CHANGE_MILLIS
    }

    /// Stores the offset if it has changed. After a failure it still counts as changed.
    pub(crate) fn save_clock_offset(&self, offset_millis: i64) {
        let _write_lock = self.write_lock.lock();
        if self.has_clock_offset_changed(offset_millis)
            && self.try_set_everywhere(Marker::ClockOffset, offset_millis.cast_unsigned())
        {
            self.clock_offset_millis.store(offset_millis, SeqCst);
            for directory in &self.directories {
                // The directory reports its own failure.
                let _ = directory.sync_since(directory.get_failed_sync_count());
            }
        }
    }

    /// Sets a marker in each directory that takes it, and says whether all did.
    fn try_set_everywhere(&self, marker: Marker, value: u64) -> bool {
        let markers = [to_optional_marker(marker, value)];
        let results = self.directories.iter().map(|directory| directory.set_markers(&markers));
        results.filter(Result::is_err).count() == 0
    }
}

/// A marker that has no file while its value is 0.
fn to_optional_marker(marker: Marker, value: u64) -> (Marker, Option<u64>) {
    (marker, (value != 0).then_some(value))
}
