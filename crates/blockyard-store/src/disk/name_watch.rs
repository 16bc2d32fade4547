//! Saves the `stat` that would otherwise come with each append, and add a quarter to its time.

use std::path::Path;

use blockyard_sys::file::PathWatch;

use super::fs::FileSystem;

/// A watch takes one of the user's few inotify instances, so only a directory that has had this
/// many appends without one gets it.
const POLLS_BEFORE_WATCH: u32 = 256;

#[derive(Default)]
pub(super) struct NameWatch {
    watch: Option<PathWatch>,
    unwatched_poll_count: u32,
    version: u64,
}

impl NameWatch {
    /// A number above 0 that is the same as at the last poll only if every path in `directory`
    /// still names the same file.
    pub(super) fn poll_version(&mut self, fs: &dyn FileSystem, directory: &Path) -> u64 {
        match self.watch.as_mut().map(PathWatch::poll_changes) {
            Some(Ok(false)) => return self.version,
            Some(Ok(true)) => {}
            Some(Err(_)) => self.watch = None,
            None => {
                self.unwatched_poll_count = (self.unwatched_poll_count + 1) % POLLS_BEFORE_WATCH;
                if self.unwatched_poll_count == 0 {
                    self.watch = fs.watch_directory(directory);
                }
            }
        }
        self.version += 1;
        self.version
    }
}
