use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::event::{Timespec, epoll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// The `f_type` of ext4, XFS, btrfs, ZFS, F2FS, tmpfs and overlayfs. On a network file system,
/// inotify misses the changes that other machines make.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];
/// As in the kernel's path resolution.
const MAX_SYMLINK_COUNT: u32 = 40;

/// Tells whether the paths inside a directory can have come to name other files. A poll is one
/// `epoll_wait`, which takes a fifth of the time of a `stat`.
pub struct PathWatch {
    directory: PathBuf,
    epoll: OwnedFd,
    inotify: OwnedFd,
    /// It becomes ready when something is mounted or unmounted.
    _mount_table: File,
}

impl PathWatch {
    /// Watches `directory`, which must be absolute, with every component of its path.
    pub fn new(directory: &Path) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let mount_table = File::open("/proc/self/mountinfo")?;
        epoll::add(&epoll, &inotify, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        epoll::add(&epoll, &mount_table, epoll::EventData::new_u64(0), epoll::EventFlags::PRI)?;
        let watch =
            Self { directory: directory.to_owned(), epoll, inotify, _mount_table: mount_table };
        watch.add_watches().map(|()| watch)
    }

    /// Whether anything was deleted, moved, mounted or unmounted since the last poll. After an
    /// error, later changes can be missed.
    #[inline]
    pub fn poll_changes(&mut self) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit(); 2];
        let (ready, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        if ready.is_empty() {
            return Ok(false);
        }
        while rustix::io::read(&self.inotify, &mut [0; 4096]).is_ok() {}
        // The path can now lead through other directories.
        self.add_watches().map(|()| true)
    }

    fn add_watches(&self) -> io::Result<()> {
        if !LOCAL_FILE_SYSTEMS.contains(&(rustix::fs::statfs(&self.directory)?.f_type as u32)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.watch_components(&self.directory, MAX_SYMLINK_COUNT)?;
        let flags = WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MASK_ADD;
        Ok(inotify::add_watch(&self.inotify, &self.directory, flags).map(drop)?)
    }

    fn watch_components(&self, path: &Path, symlinks_left: u32) -> io::Result<()> {
        let flags = WatchFlags::MOVE_SELF
            | WatchFlags::DELETE_SELF
            | WatchFlags::DONT_FOLLOW
            | WatchFlags::MASK_ADD;
        let mut prefix = PathBuf::new();
        for component in path.components() {
            prefix.push(component);
            inotify::add_watch(&self.inotify, &prefix, flags)?;
            if let Ok(target) = prefix.read_link() {
                let symlinks_left = symlinks_left.checked_sub(1).ok_or(rustix::io::Errno::LOOP)?;
                self.watch_components(&prefix.with_file_name(target), symlinks_left)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn every_change_of_what_the_path_names_is_seen() {
        let changes: [fn(&Path) -> io::Result<()>; 5] = [
            |root| fs::remove_file(root.join("real/data/file")),
            |root| fs::rename(root.join("real/data"), root.join("real/moved")),
            |root| fs::rename(root.join("real"), root.join("moved")),
            |root| fs::remove_file(root.join("link")),
            |root| fs::remove_file(root.join("inner link")),
        ];
        for change in changes {
            let root = tempfile::tempdir().unwrap();
            let root = root.path();
            fs::create_dir_all(root.join("real/data")).unwrap();
            symlink("real", root.join("inner link")).unwrap();
            symlink("inner link", root.join("link")).unwrap();
            let mut watch = PathWatch::new(&root.join("link/data")).unwrap();
            fs::write(root.join("real/data/file"), "bytes").unwrap();
            assert!(!watch.poll_changes().unwrap());
            change(root).unwrap();
            assert!(!matches!(watch.poll_changes(), Ok(false)));
        }
    }
}
