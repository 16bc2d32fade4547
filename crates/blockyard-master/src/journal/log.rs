//! The log segment that entries are appended to.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use blockyard_store::fs::File;

/// The zeroed space that is kept after the last page. A sync then has no file metadata to write, and
/// deletes and registrations can be journaled on a full file system.
const RESERVED_LEN: u64 = 128 << 10;

pub(super) struct LogSegment {
    pub(super) file: Arc<dyn File>,
    pub(super) path: PathBuf,
    /// The end of the last page.
    pub(super) written_len: u64,
    allocated_len: u64,
}

impl LogSegment {
    /// Continues `file` at `written_len`, and zeroes the pages of an interrupted write after that.
    pub(super) fn open(
        file: Arc<dyn File>,
        path: PathBuf,
        written_len: u64,
        file_len: u64,
    ) -> io::Result<Self> {
        let mut tail = file.read_padded(written_len, file_len - written_len)?;
        if tail.iter().any(|&byte| byte != 0) {
            tail.fill(0);
            file.write_bytes(&tail, written_len)?;
        }
        file.sync()?;
        Ok(Self { file, path, written_len, allocated_len: file_len })
    }

    /// Writes `page` after the last page. After a failure, the next page overwrites it.
    pub(super) fn append(&mut self, page: &[u8]) -> io::Result<()> {
        self.file.write_bytes(page, self.written_len)?;
        self.written_len += page.len() as u64;
        self.allocated_len = self.allocated_len.max(self.written_len);
        Ok(())
    }

    /// Restores the reserved space if appends have used it.
    pub(super) fn reserve_space(&mut self) -> io::Result<()> {
        if self.allocated_len < self.written_len + RESERVED_LEN {
            self.file.write_bytes(&vec![0; RESERVED_LEN as usize], self.allocated_len)?;
            self.allocated_len += RESERVED_LEN;
        }
        Ok(())
    }
}
