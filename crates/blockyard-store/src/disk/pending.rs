//! A record between its write and its commit.

use std::sync::Arc;

use blockyard_core::{Result, Selector};

use super::segment_files::Kind;
use super::{Disk, Record};
use crate::key_locks::KeyGuard;
use crate::{allow_blocking, offload};

/// The locks on a block's name that a write keeps until its record is visible or gone.
pub(crate) type NameGuards = [Option<KeyGuard<'static>>; 2];

/// A record that is on disk but not in the table. Dropping it takes it off the disk again.
pub(crate) struct Pending {
    disk: Arc<Disk>,
    record: Option<Arc<Record>>,
    guards: NameGuards,
}

impl Pending {
    pub(super) fn new(disk: &Arc<Disk>, record: Arc<Record>) -> Self {
        disk.metadata.record_change(&record.segment.directory);
        Self { disk: Arc::clone(disk), record: Some(record), guards: NameGuards::default() }
    }

    /// Waits until the record would survive a loss of power. If that fails, the record is gone when
    /// this returns.
    pub(crate) async fn sync(self) -> Result<Self> {
        match self.record.as_ref().expect("only a commit takes the record").sync().await {
            Ok(()) => Ok(self),
            Err(error) => {
                offload(move || allow_blocking(|| drop(self))).await;
                Err(error)
            }
        }
    }

    /// Makes the block visible. It says whether that left an older record to bury, and gives the
    /// guards back.
    pub(crate) fn commit(mut self) -> (bool, NameGuards) {
        let record = self.record.take().expect("a commit consumes the pending record");
        let replaced = self.disk.records.insert((&record.info.key).into(), Arc::clone(&record));
        if record.segment.kind == Kind::Own {
            self.disk.segment_completed.notify_one();
        }
        let has_replaced = replaced.map(|replaced| self.disk.queue_tombstone(replaced)).is_some();
        (has_replaced, std::mem::take(&mut self.guards))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(record) = self.record.take() {
            self.disk.queue_tombstone(record);
            self.disk.bury_detached(std::mem::take(&mut self.guards));
        }
    }
}

impl Disk {
    /// [Schedules](Disk::schedule) a write of a record. Even if this future is dropped, `guards` are
    /// held until the record is committed or gone.
    pub(crate) async fn schedule_record(
        self: &Arc<Self>,
        len: u64,
        guards: NameGuards,
        write: impl FnOnce(&Arc<Self>) -> Result<Pending> + Send + 'static,
    ) -> Result<Pending> {
        let write_and_hold = move |disk: &Arc<Self>| match write(disk) {
            Ok(mut pending) => {
                pending.guards = guards;
                Ok(pending)
            }
            Err(error) => Err(Box::new((error, guards))),
        };
        let (error, _guards) = match self.schedule(len, write_and_hold).await {
            Ok(pending) => return Ok(pending),
            Err(failure) => *failure,
        };
        // The remains of the write are retried in the background if this fails too.
        let _ = Box::pin(self.settle(&Selector::Everything)).await;
        Err(error)
    }
}
