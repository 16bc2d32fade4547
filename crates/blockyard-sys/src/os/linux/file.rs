use std::fs::{File, Metadata};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::SendFlags;

/// Reads at `offset` what the page cache holds, without waiting for the device. It fails if that
/// is nothing, or if the file system cannot tell.
pub fn read_cached_at(file: &File, into: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
    Ok(rustix::io::preadv2(file, into, offset, rustix::io::ReadWriteFlags::NOWAIT)?)
}

/// Gives the file blocks for `len` bytes at `offset`, and extends it over them.
pub fn allocate(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), offset, len)?)
}

/// The block device whose space the file system of `path` has to itself. ZFS, btrfs, NFS and overlayfs
/// have an anonymous device for each dataset, subvolume or mount, and those can share their space.
pub(crate) fn find_block_device(path: &Path) -> io::Result<Option<u64>> {
    let device = rustix::fs::stat(path)?.st_dev;
    Ok((rustix::fs::major(device) != 0).then_some(device))
}

fn open_refusing_links(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let opened = rustix::fs::openat2(
        CWD,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    opened.map_err(|error| match error {
        Errno::LOOP => {
            io::Error::new(io::ErrorKind::PermissionDenied, "it is behind a symbolic link")
        }
        other => other.into(),
    })
}

/// Opens a regular file to read, if no part of its path is a symbolic link.
pub fn open_without_links(path: &Path) -> io::Result<(File, Metadata)> {
    // Opening a pipe would wait for its writer.
    let file =
        File::from(open_refusing_links(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    let metadata = Some(file.metadata()?).filter(Metadata::is_file);
    let irregular = || io::Error::new(io::ErrorKind::PermissionDenied, "it is not a regular file");
    Ok((file, metadata.ok_or_else(irregular)?))
}

/// Removes a name, if no directory on the way to it is a symbolic link.
pub fn remove_without_links(path: &Path) -> io::Result<()> {
    let (directory, name) =
        path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let directory = open_refusing_links(directory, OFlags::PATH | OFlags::DIRECTORY)?;
    Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?)
}

/// Sends `header` and a range of a file over a blocking socket. The socket refers to the file's pages
/// after this returns, so they must not change.
pub fn send_file(
    socket: &impl AsFd,
    mut header: &[u8],
    file: &File,
    Range { mut start, end }: Range<u64>,
) -> io::Result<()> {
    while !header.is_empty() {
        let sent = retry_on_intr(|| {
            rustix::net::send(socket, header, SendFlags::MORE | SendFlags::NOSIGNAL)
        })?;
        header = &header[sent..];
    }
    while let len @ 1.. = (end - start).min(1 << 30) as usize {
        if retry_on_intr(|| rustix::fs::sendfile(socket, file, Some(&mut start), len))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
