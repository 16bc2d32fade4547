//! Detects a copy of a directory that was made during a run that was then killed. Such a copy has
//! the current epoch.
//!
//! Each directory's count of changes is written to the directory itself and then to the next one.
//! Neither is synced, so they are compared only within one boot.

use std::io;
use std::sync::Arc;

use blockyard_core::checksum::checksum;
use bytes::{Buf, BufMut};

use super::directory::Directory;
use super::fs::{File, unless_missing};
use super::markers::Marker;
use crate::sync::Mutex;

/// The number is the version of the file's format.
const FILE_NAME: &str = "changes-1";
const ENTRY_LEN: usize = 40;
const OWN_OFFSET: u64 = 0;
/// Of the entry for the previous directory.
const WITNESS_OFFSET: u64 = ENTRY_LEN as u64;

pub(super) struct ChangeCounts(Vec<Counter>);

struct Counter {
    directory: Arc<Directory>,
    file: Mutex<Option<Arc<dyn File>>>,
    count: Mutex<u64>,
}

impl ChangeCounts {
    pub(super) fn new(directories: &[Arc<Directory>]) -> Self {
        let create_counter =
            |directory| Counter { directory, file: Mutex::default(), count: Mutex::default() };
        Self(directories.iter().cloned().map(create_counter).collect())
    }

    /// The directories that have fewer changes than another directory has witnessed.
    pub(super) fn find_outdated(&self) -> impl Iterator<Item = &Directory> {
        let read_entries =
            |offset| Vec::from_iter(self.0.iter().map(|counter| counter.read_entry(offset)));
        let witnessed = read_entries(WITNESS_OFFSET);
        self.0.iter().zip(read_entries(OWN_OFFSET)).filter_map(move |(counter, own_entry)| {
            let get_count = |entry: &Vec<u8>| counter.decode_count(entry);
            (witnessed.iter().map(get_count).max()? > get_count(&own_entry))
                .then_some(&*counter.directory)
        })
    }

    /// Counts a change of `directory`. A failure only makes the evidence weaker.
    #[inline]
    pub(super) fn record_change(&self, directory: &Arc<Directory>) {
        let Some(index) =
            self.0.iter().position(|counter| Arc::ptr_eq(&counter.directory, directory))
        else {
            return;
        };
        let counter = &self.0[index];
        let mut count = counter.count.lock();
        *count += 1;
        let entry = counter.encode_count(*count);
        if counter.write_entry(&entry, OWN_OFFSET).is_ok() {
            let _ = self.0[(index + 1) % self.0.len()].write_entry(&entry, WITNESS_OFFSET);
        }
    }

    /// Deletes the files, once a new epoch has made them useless. Those that stay are ignored.
    pub(super) fn delete_files(&self) {
        for Counter { directory, file, .. } in &self.0 {
            file.lock().take();
            let path = directory.path.join(FILE_NAME);
            let _ = directory
                .verify_identity()
                .and_then(|()| unless_missing(directory.fs.remove(&path)));
        }
    }
}

impl Counter {
    fn encode_count(&self, count: u64) -> Vec<u8> {
        let mut entry = Vec::with_capacity(ENTRY_LEN);
        entry.put_u64_le(count);
        entry.put_u64_le(self.directory.fs.get_boot_id());
        for marker in [Marker::Directory, Marker::Generation] {
            entry.put_u64_le(self.directory.get_marker(marker).unwrap_or(0));
        }
        entry.put_u64_le(checksum(&entry));
        entry
    }

    /// 0 unless `entry` is valid, and of this boot and of the directory's last run.
    fn decode_count(&self, entry: &[u8]) -> u64 {
        let count = (&mut &*entry).try_get_u64_le().unwrap_or(0);
        if self.encode_count(count) == entry { count } else { 0 }
    }

    /// Empty if it cannot be read.
    fn read_entry(&self, offset: u64) -> Vec<u8> {
        let file = self.directory.fs.open(&self.directory.path.join(FILE_NAME));
        file.and_then(|file| file.read_padded(offset, ENTRY_LEN as u64)).unwrap_or_default()
    }

    fn write_entry(&self, entry: &[u8], offset: u64) -> io::Result<()> {
        let mut file = self.file.lock();
        let file = match &mut *file {
            Some(file) => file,
            None => {
                self.directory.verify_identity()?;
                file.insert(self.directory.fs.create(&self.directory.path.join(FILE_NAME))?)
            }
        };
        file.write_bytes(entry, offset)
    }
}
