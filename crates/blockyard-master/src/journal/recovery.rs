//! Replays the journal when a master starts.

use std::path::Path;
use std::sync::Arc;

use blockyard_core::{App, ByteRange, Error, ErrorKind, Result, Selector};
use blockyard_net::messages::{JournalEntry, JournalPage};
use blockyard_store::fs::FileSystem;
use blockyard_store::{Key, Node};
use prost::Message;

use super::file::{FORMAT_VERSION, FileKind, FileName, PageReader, list_files};
use super::log::LogSegment;

const PAGE_APP: &str = "master-journal";

/// The pages that are stored as blocks of the directory's node. Version 1 kept the whole journal there.
/// Version 2 keeps one empty page, which states the version and proves that journal files must exist.
pub(super) struct PageBlocks {
    app: App,
    next_page_number: u64,
    /// The version of the last page, or `None` in a new directory.
    pub(super) version: Option<u32>,
    /// The entries of a version 1 journal.
    pub(super) entries: Vec<JournalEntry>,
}

impl PageBlocks {
    pub(super) async fn read(node: &Node) -> Result<Self> {
        let app = App::new(PAGE_APP)?;
        let blocks = node.list(&app, |_| true)?;
        if node.usage()?.blocks > blocks.len() as u64 || node.cluster().is_some() {
            return Err(ErrorKind::Invalid.because("the directory is a worker's"));
        }
        let mut pages = Self { app, next_page_number: 0, version: None, entries: Vec::new() };
        for block in blocks.iter().rev() {
            let to_corrupt_error = |cause: &dyn std::fmt::Display| {
                ErrorKind::Corrupt
                    .because(format!("journal page {} is unreadable: {cause}", block.id))
            };
            let page_number = u64::from_str_radix(block.id.as_str(), 16)
                .map_err(|error| to_corrupt_error(&error))?;
            pages.next_page_number = pages.next_page_number.max(page_number + 1);
            let reader =
                node.reader(Key::new(&pages.app, block.id.as_str()), ByteRange::ALL).await?;
            let bytes = reader.ok_or_else(|| to_corrupt_error(&"not found"))?.rest().await?;
            let page = JournalPage::decode(&*bytes).map_err(|error| to_corrupt_error(&error))?;
            if page.version > FORMAT_VERSION {
                return Err(ErrorKind::Invalid.because(format!(
                    "the journal has version {}, and this release reads up to version {FORMAT_VERSION}",
                    page.version
                )));
            }
            pages.version.get_or_insert(page.version);
            pages.entries.extend(page.entries.into_iter().rev());
            if page.completes_snapshot {
                break;
            }
        }
        pages.entries.reverse();
        Ok(pages)
    }

    /// Replaces all pages with the version page. The first snapshot must be durable before this call.
    pub(super) async fn write_version_page(&self, node: &Node) -> Result<()> {
        let name = format!("{:016x}", self.next_page_number);
        let page =
            JournalPage { version: FORMAT_VERSION, completes_snapshot: true, ..Default::default() };
        node.put(Key::new(&self.app, &name), page.encode_to_vec().into(), &Default::default())
            .await?;
        let selector = Selector::App(self.app.clone());
        node.remove_if(&selector, |block| block.id.as_str() < name.as_str()).await.map(drop)
    }
}

/// The end of a replayed journal.
pub(super) struct RecoveredLog {
    pub(super) segment: LogSegment,
    pub(super) last_index: u64,
    pub(super) snapshot_len: u64,
}

/// Passes the newest snapshot and the log after it to `apply`. Returns `None` without a snapshot.
///
/// The log ends at the first invalid page. That is corruption, and an error, if a later page shows that
/// the invalid one had been synced.
pub(super) fn replay_files(
    file_system: &dyn FileSystem,
    directory: &Path,
    mut apply: impl FnMut(JournalEntry) -> Result<()>,
) -> Result<Option<RecoveredLog>> {
    let to_error = |error| Error::system("cannot read the journal", &error);
    let create_corrupt_error = |name: FileName, problem: &str| {
        ErrorKind::Corrupt.because(format!(
            "journal file {:?} is {problem}; restore the directory, or start the master on an empty \
             directory and each worker once with --rejoin",
            name.get_path(directory)
        ))
    };
    let open_reader = |&(name, file_len): &(FileName, u64)| {
        let file = file_system.open(&name.get_path(directory)).map_err(to_error)?;
        Result::<_>::Ok(PageReader { file, file_len, offset: 0 })
    };
    let files = list_files(file_system, directory).map_err(to_error)?;
    let Some(snapshot) = files.iter().rfind(|(name, _)| name.kind == FileKind::Snapshot) else {
        return Ok(None);
    };
    let &(snapshot_name, snapshot_len) = snapshot;
    let mut reader = open_reader(snapshot)?;
    loop {
        let page = reader.read_page().map_err(to_error)?;
        let page = page.ok_or_else(|| create_corrupt_error(snapshot_name, "corrupt"))?;
        page.entries.into_iter().try_for_each(&mut apply)?;
        if page.completes_snapshot {
            break;
        }
    }

    let mut last_index = snapshot_name.index;
    let mut last_segment = None;
    let mut stale_logs = Vec::new();
    let mut max_synced_index = 0;
    let is_needed =
        |name: &FileName| name.kind == FileKind::Log && name.index >= snapshot_name.index;
    for log in files.iter().filter(|(name, _)| is_needed(name)) {
        let mut reader = open_reader(log)?;
        if log.0.index == last_index {
            let mut written_len = 0;
            while let Some(page) = reader.read_page().map_err(to_error)?
                && page.previous_index == last_index
            {
                last_index += page.entries.len() as u64;
                written_len = reader.offset;
                page.entries.into_iter().try_for_each(&mut apply)?;
            }
            reader.offset = written_len;
            // The previous process may have been killed before it synced this segment.
            reader.file.sync().map_err(to_error)?;
            last_segment = Some((*log, Arc::clone(&reader.file), written_len));
        } else {
            stale_logs.push(log.0);
        }
        max_synced_index = max_synced_index.max(reader.find_max_synced_index().map_err(to_error)?);
    }
    let first_log = FileName { kind: FileKind::Log, ..snapshot_name };
    let ((name, file_len), file, written_len) =
        last_segment.ok_or_else(|| create_corrupt_error(first_log, "missing"))?;
    if max_synced_index > last_index {
        return Err(create_corrupt_error(name, &format!("corrupt at offset {written_len}")));
    }
    for stale_log in &stale_logs {
        file_system.remove(&stale_log.get_path(directory)).map_err(to_error)?;
        file_system.sync_dir(directory).map_err(to_error)?;
    }
    let segment = LogSegment::open(file, name.get_path(directory), written_len, file_len);
    Ok(Some(RecoveredLog { segment: segment.map_err(to_error)?, last_index, snapshot_len }))
}
