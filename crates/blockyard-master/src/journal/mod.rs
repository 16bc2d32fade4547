//! The master's journal: a log of entries with snapshots.
//!
//! An append goes to the page cache on the caller's thread, which survives a kill. Callers that need
//! to survive a power cut share one sync. A snapshot is written in slices while the state keeps
//! changing; that is consistent because entries are idempotent and the log is replayed from the index
//! at which the snapshot started. After a failed sync, only a new snapshot makes entries durable.
//!
//! Lock order: `sync_lock`, `writer`, and then the state, which the `take_entries` arguments lock.

mod file;
mod log;
mod recovery;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use blockyard_core::checksum::chain;
use blockyard_core::{Error, ErrorKind, Result};
use blockyard_net::messages::JournalPage;
use blockyard_store::fs::{File, FileSystem};
use blockyard_store::{Node, Settings, offload};
use parking_lot::Mutex;

use self::file::{FORMAT_VERSION, FileKind, FileName, encode_page, list_files};
use self::log::LogSegment;
use self::recovery::{PageBlocks, replay_files};
use crate::state::{EntryBatch, JournalPosition, State};

const NODE_MEMORY_LIMIT: u64 = 16 << 20;
/// A snapshot starts when the log is longer than this and than the previous snapshot.
const MIN_LOG_LEN_FOR_SNAPSHOT: u64 = 4 << 20;
/// The most entry bytes that are kept for a retry of a failed append.
const MAX_BACKLOG_LEN: usize = 16 << 20;

pub(crate) struct Journal {
    /// Provides the directory lock, the cluster id and the clock.
    node: Arc<Node>,
    file_system: Arc<dyn FileSystem>,
    directory: PathBuf,
    /// Identifies the directory, which may be replaced while the master runs.
    lock_file: Arc<dyn File>,
    writer: Mutex<LogWriter>,
    sync_lock: Arc<tokio::sync::Mutex<()>>,
    /// Present until the directory is marked as version 2.
    unmarked_pages: Mutex<Option<PageBlocks>>,
}

#[derive(Default)]
struct LogWriter {
    /// `None` before the first snapshot.
    segment: Option<LogSegment>,
    /// Why the log cannot be replayed up to its end. The next snapshot clears it.
    gap_error: Option<Error>,
    /// Why the reserved space could not be restored.
    space_error: Option<Error>,
    /// Encoded entries after `written_index` whose append has failed.
    backlog: Vec<u8>,
    written_index: u64,
    synced_index: u64,
    snapshot_len: u64,
    is_closed: bool,
}

/// A snapshot that is being written.
pub(crate) struct SnapshotWriter {
    file: Arc<dyn File>,
    index: u64,
    len: u64,
    /// The `gap_error` that the snapshot makes up for.
    repaired_error: Option<Error>,
}

impl Journal {
    /// Locks the directory of `settings`, and replays its journal into the state from `create_state`.
    pub(crate) async fn open(
        settings: Settings,
        create_state: impl FnOnce(&Node) -> State,
    ) -> Result<(Arc<Self>, State)> {
        let file_system = Arc::clone(&settings.file_system);
        let directory = std::path::absolute(&settings.directories[0])?;
        let settings = Settings { memory: Some(NODE_MEMORY_LIMIT), ..settings };
        let node = offload(move || Node::open(settings)).await?;
        let mut pages = PageBlocks::read(&node).await?;
        let mut state = create_state(&node);
        offload(move || {
            let recovered =
                replay_files(&*file_system, &directory, |entry| state.apply_entry(entry))?;
            let is_marked = pages.version == Some(FORMAT_VERSION);
            let mut writer = LogWriter::default();
            match recovered {
                Some(log) => {
                    writer.segment = Some(log.segment);
                    writer.written_index = log.last_index;
                    writer.synced_index = log.last_index;
                    writer.snapshot_len = log.snapshot_len;
                }
                None if is_marked => {
                    return Err(ErrorKind::Corrupt.because(
                        "the journal's snapshot file is missing; restore the directory, or start \
                         the master on an empty directory and each worker once with --rejoin",
                    ));
                }
                None => {
                    pages.entries.drain(..).try_for_each(|entry| state.apply_entry(entry))?;
                    writer.gap_error =
                        Some(ErrorKind::Unavailable.because("the journal has no snapshot"));
                }
            }
            let to_error = |error| Error::system("cannot open the lock file", &error);
            let lock_file = file_system.open(&directory.join("lock")).map_err(to_error)?;
            let directory_id = get_directory_id(&*lock_file).map_err(to_error)?;
            state.finish_recovery(writer.written_index, directory_id);
            let journal = Self {
                node,
                lock_file,
                file_system,
                directory,
                writer: Mutex::new(writer),
                sync_lock: Arc::default(),
                unmarked_pages: Mutex::new((!is_marked).then_some(pages)),
            };
            Ok((Arc::new(journal), state))
        })
        .await
    }

    pub(crate) fn get_node(&self) -> &Arc<Node> {
        &self.node
    }

    fn to_error(&self, error: io::Error) -> Error {
        Error::system(
            format_args!("the master cannot write its journal in {:?}", self.directory),
            &error,
        )
    }

    fn verify_link(&self, file: &dyn File, path: &std::path::Path) -> Result<()> {
        match file.is_linked_at(path) {
            Ok(true) => Ok(()),
            Ok(false) => Err(ErrorKind::Unavailable.because(format!(
                "the master's file {path:?} was deleted or replaced; restore the directory"
            ))),
            Err(error) => Err(self.to_error(error)),
        }
    }

    /// Fails unless this process still owns the directory at `self.directory`.
    fn verify_directory(&self, writer: &LogWriter) -> Result<()> {
        if writer.is_closed {
            return Err(ErrorKind::Unavailable.because("the master has stopped"));
        }
        self.verify_link(&*self.lock_file, &self.directory.join("lock"))
    }

    /// Appends the entries from `take_entries`, and returns the position of the last one.
    pub(crate) fn append(
        &self,
        take_entries: impl FnOnce() -> EntryBatch,
    ) -> Result<JournalPosition> {
        self.append_locked(&mut self.writer.lock(), take_entries())
    }

    fn append_locked(&self, writer: &mut LogWriter, batch: EntryBatch) -> Result<JournalPosition> {
        let EntryBatch { bytes, position } = batch;
        if writer.backlog.is_empty() {
            writer.backlog = bytes;
        } else {
            writer.backlog.extend(bytes);
        }
        if let Err(error) = self.write_backlog(writer) {
            if writer.backlog.len() > MAX_BACKLOG_LEN {
                writer.backlog = Vec::new();
                writer.segment = None;
                writer.gap_error = Some(error.clone());
            }
            return Err(error);
        }
        writer.written_index = position.index;
        writer.gap_error.clone().map_or(Ok(position), Err)
    }

    fn write_backlog(&self, writer: &mut LogWriter) -> Result<()> {
        let Some(segment) = &mut writer.segment else {
            writer.backlog.clear();
            return Ok(());
        };
        if !writer.backlog.is_empty() {
            self.verify_link(&*segment.file, &segment.path)?;
            let page = JournalPage {
                previous_index: writer.written_index,
                synced_index: writer.synced_index,
                ..JournalPage::default()
            };
            segment
                .append(&encode_page(&writer.backlog, page))
                .map_err(|error| self.to_error(error))?;
            writer.backlog = Vec::new();
        }
        writer.space_error = segment.reserve_space().err().map(|error| self.to_error(error));
        Ok(())
    }

    /// Returns why appends have begun to use the reserved space, which is not for new blocks.
    pub(crate) fn get_space_error(&self) -> Option<Error> {
        self.writer.lock().space_error.clone()
    }

    /// Makes the entries up to `index` durable, and passes the position of a new sync to `mark_synced`.
    pub(crate) async fn sync(
        self: &Arc<Self>,
        index: u64,
        take_entries: impl FnOnce() -> EntryBatch,
        mark_synced: impl FnOnce(JournalPosition) + Send + 'static,
    ) -> Result<()> {
        let sync_guard = Arc::clone(&self.sync_lock).lock_owned().await;
        let (position, file) = {
            let mut writer = self.writer.lock();
            if writer.synced_index >= index {
                return Ok(());
            }
            let position = self.append_locked(&mut writer, take_entries())?;
            (position, Arc::clone(&writer.segment.as_ref().expect("the append succeeded").file))
        };
        let journal = Arc::clone(self);
        // The closure records the result, because the kernel reports a lost write only once and this
        // future may be dropped.
        offload(move || {
            let _sync_guard = sync_guard;
            journal.sync_segment(&*file)?;
            journal.writer.lock().synced_index = position.index;
            mark_synced(position);
            Ok(())
        })
        .await
    }

    fn sync_segment(&self, file: &dyn File) -> Result<()> {
        file.sync().map_err(|error| self.to_error(error)).inspect_err(|error| {
            let mut writer = self.writer.lock();
            writer.segment = None;
            writer.gap_error = Some(error.clone());
        })
    }

    /// Returns whether the log is long, is incomplete, or has lost its file.
    pub(crate) fn needs_snapshot(&self) -> bool {
        let writer = self.writer.lock();
        let max_log_len = MIN_LOG_LEN_FOR_SNAPSHOT.max(writer.snapshot_len);
        writer.gap_error.is_some()
            || writer.segment.as_ref().is_some_and(|segment| {
                segment.written_len > max_log_len
                    || !writer.backlog.is_empty()
                        && self.verify_link(&*segment.file, &segment.path).is_err()
            })
    }

    /// Starts a new log segment and a snapshot at the same index. `begin` returns the entries before
    /// that index together with the first entries of the snapshot.
    pub(crate) async fn begin_snapshot(
        self: &Arc<Self>,
        begin: impl FnOnce() -> (EntryBatch, Vec<u8>) + Send + 'static,
    ) -> Result<SnapshotWriter> {
        let sync_guard = Arc::clone(&self.sync_lock).lock_owned().await;
        let journal = Arc::clone(self);
        offload(move || {
            let _sync_guard = sync_guard;

            let (index, first_entries, previous_segment) = journal.switch_segment(begin)?;
            let to_error = |error| journal.to_error(error);
            let names_synced = journal.file_system.sync_dir(&journal.directory).map_err(to_error);
            names_synced
                .inspect_err(|error| journal.writer.lock().gap_error = Some(error.clone()))?;
            previous_segment.map_or(Ok(()), |segment| journal.sync_segment(&*segment.file))?;
            let (file, _) =
                journal.create_file(FileName { index, kind: FileKind::PartialSnapshot })?;
            let repaired_error = journal.writer.lock().gap_error.clone();
            let mut snapshot = SnapshotWriter { file, index, len: 0, repaired_error };
            snapshot.write_page(&first_entries, false).map_err(to_error)?;
            Ok(snapshot)
        })
        .await
    }

    fn switch_segment(
        &self,
        begin: impl FnOnce() -> (EntryBatch, Vec<u8>),
    ) -> Result<(u64, Vec<u8>, Option<LogSegment>)> {
        let mut writer = self.writer.lock();
        self.verify_directory(&writer)?;
        let (batch, first_entries) = begin();
        let index = batch.position.index;
        let append_error = self.append_locked(&mut writer, batch).err();
        let (file, path) = self.create_file(FileName { index, kind: FileKind::Log })?;
        let segment = LogSegment::open(file, path.clone(), 0, 0)
            .and_then(|mut segment| segment.reserve_space().map(|()| segment));
        let segment = segment.map_err(|error| {
            if writer.segment.as_ref().is_none_or(|current| current.path != path) {
                let _ = self.file_system.remove(&path);
            }
            self.to_error(error)
        })?;
        writer.backlog = Vec::new();
        writer.written_index = index;
        writer.gap_error = append_error;
        let previous_segment = writer.segment.replace(segment);
        Ok((index, first_entries, previous_segment.filter(|_| writer.gap_error.is_none())))
    }

    fn create_file(&self, name: FileName) -> Result<(Arc<dyn File>, PathBuf)> {
        let path = name.get_path(&self.directory);
        let file = self.file_system.create(&path).and_then(|file| file.truncate(0).map(|()| file));
        Ok((file.map_err(|error| self.to_error(error))?, path))
    }

    /// Writes the slices from `next_entries` to `snapshot` until it returns `None`, publishes the
    /// snapshot, and deletes the files that it replaces.
    pub(crate) async fn finish_snapshot(
        self: &Arc<Self>,
        mut snapshot: SnapshotWriter,
        mut next_entries: impl FnMut() -> Option<Vec<u8>> + Send + 'static,
        take_entries: impl FnOnce() -> EntryBatch + Send + 'static,
    ) -> Result<()> {
        let journal = Arc::clone(self);
        let index = snapshot.index;
        let snapshot = offload(move || {
            while let Some(entries) = next_entries() {
                snapshot.write_page(&entries, false)?;
            }
            snapshot.write_page(&[], true)?;
            snapshot.file.sync().map(|()| snapshot)
        })
        .await;
        let sync_guard = Arc::clone(&self.sync_lock).lock_owned().await;
        offload(move || {
            let _sync_guard = sync_guard;
            let snapshot = snapshot.map_err(|error| journal.to_error(error));
            let result =
                snapshot.and_then(|snapshot| journal.publish_snapshot(snapshot, take_entries));
            journal.delete_unused_files(if result.is_ok() { index } else { 0 });
            result
        })
        .await?;
        let Some(pages) = self.unmarked_pages.lock().take() else { return Ok(()) };
        pages.write_version_page(&self.node).await
    }

    fn publish_snapshot(
        &self,
        snapshot: SnapshotWriter,
        take_entries: impl FnOnce() -> EntryBatch,
    ) -> Result<()> {
        // The slices reflect entries after the snapshot's index, so those must be durable first.
        let mut writer = self.writer.lock();
        let append_result = self.append_locked(&mut writer, take_entries());
        let is_log_complete =
            writer.backlog.is_empty() && writer.gap_error == snapshot.repaired_error;
        let Some(segment) = writer.segment.as_ref().filter(|_| is_log_complete) else {
            return append_result.map(drop);
        };
        let log_file = Arc::clone(&segment.file);
        drop(writer);
        self.sync_segment(&*log_file)?;

        let get_path = |kind| FileName { index: snapshot.index, kind }.get_path(&self.directory);
        self.verify_directory(&self.writer.lock())?;
        self.file_system
            .rename(&get_path(FileKind::PartialSnapshot), &get_path(FileKind::Snapshot))
            .and_then(|()| self.file_system.sync_dir(&self.directory))
            .map_err(|error| self.to_error(error))?;
        let mut writer = self.writer.lock();
        writer.snapshot_len = snapshot.len;
        if writer.segment.is_some() {
            writer.gap_error = None;
        }
        Ok(())
    }

    /// Deletes partial snapshots and the files before `snapshot_index`. The next snapshot retries failures.
    fn delete_unused_files(&self, snapshot_index: u64) {
        if self.verify_directory(&self.writer.lock()).is_err() {
            return;
        }
        for (name, _) in list_files(&*self.file_system, &self.directory).unwrap_or_default() {
            if name.index < snapshot_index || name.kind == FileKind::PartialSnapshot {
                let _ = self.file_system.remove(&name.get_path(&self.directory));
            }
        }
    }

    /// Appends and syncs the last entries, and releases the directory. Later writes fail.
    pub(crate) fn close(&self, take_entries: impl FnOnce() -> EntryBatch) {
        let mut writer = self.writer.lock();
        let append_result = self.append_locked(&mut writer, take_entries());
        let sync_result = writer.segment.take().map_or(Ok(()), |segment| segment.file.sync());
        writer.gap_error = Some(ErrorKind::Unavailable.because("the master has stopped"));
        writer.is_closed = true;
        let result = append_result.and(sync_result.map_err(|error| self.to_error(error)));
        if let Err(error) = result.and(self.node.close()) {
            tracing::warn!("{error}");
        }
    }
}

/// Returns a number that stays the same across restarts and renames, and differs for a copy.
fn get_directory_id(lock_file: &dyn File) -> io::Result<u64> {
    let (_, inode) = lock_file.get_id()?;
    let creation_time =
        lock_file.get_creation_time().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(chain(inode, creation_time.unwrap_or_default().as_nanos() as u64))
}

impl SnapshotWriter {
    fn write_page(&mut self, encoded_entries: &[u8], completes_snapshot: bool) -> io::Result<()> {
        let page =
            encode_page(encoded_entries, JournalPage { completes_snapshot, ..Default::default() });
        self.file.write_bytes(&page, self.len)?;
        self.len += page.len() as u64;
        Ok(())
    }
}
