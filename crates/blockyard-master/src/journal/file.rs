//! The files of the journal. A log segment and a snapshot are both a sequence of checksummed pages.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockyard_core::checksum::checksum;
use blockyard_net::messages::JournalPage;
use blockyard_store::fs::{File, FileSystem};
use prost::Message;

pub(super) const FORMAT_VERSION: u32 = 2;
const PAGE_MAGIC: &[u8; 4] = b"BYj2";
/// The magic, the payload length (4 bytes) and the payload checksum (8 bytes).
const PAGE_HEADER_LEN: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileKind {
    Log,
    Snapshot,
    /// A snapshot that is being written.
    PartialSnapshot,
}

/// Identifies a journal file. A snapshot covers the entries up to `index`, and a log starts after it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileName {
    pub(super) index: u64,
    pub(super) kind: FileKind,
}

impl FileName {
    const EXTENSIONS: [(FileKind, &str); 3] = [
        (FileKind::Log, "log"),
        (FileKind::Snapshot, "snapshot"),
        (FileKind::PartialSnapshot, "partial"),
    ];

    fn parse(name: &str) -> Option<Self> {
        let (index, extension) = name.strip_prefix("journal-")?.split_once('.')?;
        let (kind, _) = Self::EXTENSIONS.into_iter().find(|(_, known)| *known == extension)?;
        Some(Self { index: u64::from_str_radix(index, 16).ok()?, kind })
    }

    pub(super) fn get_path(self, directory: &Path) -> PathBuf {
        let (_, extension) = Self::EXTENSIONS[self.kind as usize];
        directory.join(format!("journal-{:016x}.{extension}", self.index))
    }
}

/// Returns the journal files in `directory` with their lengths, sorted by log index.
pub(super) fn list_files(
    file_system: &dyn FileSystem,
    directory: &Path,
) -> io::Result<Vec<(FileName, u64)>> {
    let listing = file_system.list(directory)?.into_iter();
    let mut files =
        Vec::from_iter(listing.filter_map(|(name, len)| Some((FileName::parse(&name)?, len))));
    files.sort();
    Ok(files)
}

/// Frames `encoded_entries`, together with the other fields of `page`, as one page.
pub(super) fn encode_page(encoded_entries: &[u8], page: JournalPage) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(encoded_entries.len() + 64);
    bytes.resize(PAGE_HEADER_LEN as usize, 0);
    bytes.extend_from_slice(encoded_entries);
    bytes.extend(JournalPage { version: FORMAT_VERSION, ..page }.encode_to_vec());
    let (header, payload) = bytes.split_at_mut(PAGE_HEADER_LEN as usize);
    header[..4].copy_from_slice(PAGE_MAGIC);
    header[4..8].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[8..].copy_from_slice(&checksum(payload).to_le_bytes());
    bytes
}

/// Reads the pages of one file in order.
pub(super) struct PageReader {
    pub(super) file: Arc<dyn File>,
    pub(super) file_len: u64,
    /// The end of the last page that was read.
    pub(super) offset: u64,
}

impl PageReader {
    /// Returns the next page, or `None` if the bytes at `offset` are not a valid page.
    pub(super) fn read_page(&mut self) -> io::Result<Option<JournalPage>> {
        let header = self.file.read_padded(self.offset, PAGE_HEADER_LEN)?;
        let payload_len = u32::from_le_bytes(header[4..8].try_into().expect("4 bytes"));
        let end = self.offset + PAGE_HEADER_LEN + u64::from(payload_len);
        if !header.starts_with(PAGE_MAGIC) || end > self.file_len {
            return Ok(None);
        }
        let payload = self.file.read_padded(self.offset + PAGE_HEADER_LEN, payload_len.into())?;
        if header[8..] != checksum(&payload).to_le_bytes() {
            return Ok(None);
        }
        self.offset = end;
        JournalPage::decode(&*payload).map(Some).map_err(io::Error::other)
    }

    /// Returns the highest `synced_index` of any valid page from `offset` on, also beyond corruption.
    pub(super) fn find_max_synced_index(mut self) -> io::Result<u64> {
        let start = self.offset;
        let tail = self.file.read_padded(start, self.file_len.saturating_sub(start))?;
        let mut max_synced_index = 0;
        for position in memchr::memmem::find_iter(&tail, PAGE_MAGIC) {
            self.offset = start + position as u64;
            let synced_index = self.read_page()?.map_or(0, |page| page.synced_index);
            max_synced_index = max_synced_index.max(synced_index);
        }
        Ok(max_synced_index)
    }
}
