//! File calls that the standard library lacks.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::path::Path;

use rustix::io::{Errno, retry_on_intr};

pub use crate::os::{
    PathWatch, allocate, open_without_links, read_cached_at, remove_without_links,
    send_file as send,
};

/// Reads at `offset`, and gives the number of bytes read.
pub fn read_at(file: &File, into: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
    Ok(retry_on_intr(|| rustix::io::preadv(file, into, offset))?)
}

/// Writes at `offset`, and gives the number of bytes written.
pub fn write_at(file: &File, from: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
    Ok(retry_on_intr(|| rustix::io::pwritev(file, from, offset))?)
}

/// The device and inode numbers of an open file.
pub fn get_file_id(file: &File) -> io::Result<(u64, u64)> {
    Ok(extract_file_id(&rustix::fs::fstat(file)?))
}

/// The device and inode numbers of the file at `path`, or `None` if there is no such file.
#[inline]
pub fn find_file_id(path: &Path) -> io::Result<Option<(u64, u64)>> {
    match rustix::fs::stat(path) {
        Ok(stat) => Ok(Some(extract_file_id(&stat))),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

#[allow(clippy::unnecessary_cast, reason = "the types of the fields depend on the platform")]
fn extract_file_id(stat: &rustix::fs::Stat) -> (u64, u64) {
    (stat.st_dev as u64, stat.st_ino as u64)
}

/// The block device that holds `path`, or 0 if its space can be shared with any other file system,
/// and how many bytes it has free for this user.
pub fn free_space(path: &Path) -> io::Result<(u64, u64)> {
    let stats = rustix::fs::statvfs(path)?;
    let device = crate::os::find_block_device(path)?.unwrap_or(0);
    Ok((device, stats.f_bavail.saturating_mul(stats.f_frsize)))
}
