//! A file system in memory that can fail, be killed, and lose power.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use blockyard_store::fs::{File, FileSystem, Wait};
use fastrand::Rng;
use parking_lot::Mutex;

const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One call fails, and a write leaves a part of its bytes.
    Once,
    /// That call and all later ones fail, as if the process had ended.
    Kill,
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    /// What a loss of power is sure to leave.
    durable: Vec<u8>,
    dirty: BTreeSet<usize>,
    lock: Weak<()>,
}

/// Different for each boot of each simulated machine.
struct BootId(u64);

impl Default for BootId {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(NEXT_ID.fetch_add(1, Relaxed))
    }
}

type Names = BTreeMap<PathBuf, usize>;

#[derive(Default)]
struct State {
    boot_id: BootId,
    inodes: Vec<Inode>,
    /// Alive while the inode at the same position is open.
    handles: Vec<Weak<()>>,
    names: Names,
    durable_names: Names,
    /// The names after each change since the last sync. A journal keeps them in order.
    journal: Vec<Names>,
    /// How many more changes succeed, and what happens then.
    plan: Option<(u32, Fault)>,
    broken_directory: Option<PathBuf>,
    is_full: bool,
    /// Names whose change a failed sync has dropped. No sync by the same process stores them until
    /// they change again.
    dropped_names: BTreeSet<PathBuf>,
    /// Whether a failed sync has dropped writes since the last power cut.
    has_dropped_writes: bool,
    dead: bool,
    faults: u32,
    sync_time: std::time::Duration,
    syncs: u32,
    peak_use: u64,
}

#[derive(Clone, Default)]
pub struct SimFs(Arc<Mutex<State>>);

struct SimFile {
    fs: SimFs,
    inode: usize,
    path: PathBuf,
    _handle: Arc<()>,
    lock: Arc<()>,
}

impl State {
    /// Every call that changes something passes through here.
    fn step(&mut self, path: &Path) -> io::Result<()> {
        let planned = self.plan.take_if(|(left, _)| *left == 0);
        self.plan.iter_mut().for_each(|(left, _)| *left -= 1);
        self.dead |= planned.is_some_and(|(_, fault)| fault == Fault::Kill);
        let broken = self.broken_directory.as_ref().is_some_and(|it| path.starts_with(it));
        if self.dead || broken || planned.is_some() {
            self.faults += 1;
            return Err(io::Error::other("injected fault"));
        }
        Ok(())
    }

    /// Every call that needs a new name or new bytes passes through here.
    fn check_space(&self) -> io::Result<()> {
        if self.is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn resize(&mut self, inode: usize, len: usize) {
        let file = &mut self.inodes[inode];
        let old = file.bytes.len();
        file.dirty.extend(old.min(len) / SECTOR..old.max(len).div_ceil(SECTOR));
        file.bytes.truncate(len);
        file.bytes.extend_from_slice(&vec![0; len.saturating_sub(old)]);
        self.peak_use = self.peak_use.max(self.used());
    }

    fn used(&self) -> u64 {
        let open = (0..self.inodes.len()).filter(|&inode| self.handles[inode].strong_count() > 0);
        let alive = BTreeSet::from_iter(self.names.values().copied().chain(open));
        alive
            .iter()
            .map(|&inode| self.inodes[inode].bytes.len().next_multiple_of(4096) as u64)
            .sum()
    }

    fn add_inode(&mut self, bytes: Vec<u8>) -> usize {
        self.inodes.push(Inode { durable: bytes.clone(), bytes, ..Inode::default() });
        self.handles.push(Weak::new());
        self.inodes.len() - 1
    }

    /// Makes `files` the names under `directory`, durably.
    fn set_directory(&mut self, directory: &Path, files: &Names) {
        self.names.retain(|path, _| !path.starts_with(directory));
        self.names.extend(files.clone());
        self.set_durable_names(directory, files);
    }

    fn set_durable_names(&mut self, directory: &Path, files: &Names) {
        for names in self.journal.iter_mut().chain([&mut self.durable_names]) {
            names.retain(|path, _| !path.starts_with(directory));
            names.extend(files.clone());
        }
        self.journal.dedup();
    }

    fn change_names(&mut self, change: impl FnOnce(&mut Names) -> Option<usize>) -> io::Result<()> {
        let before = self.names.clone();
        change(&mut self.names).ok_or(io::ErrorKind::NotFound)?;
        self.dropped_names.retain(|path| before.get(path) == self.names.get(path));
        self.journal.push(self.names.clone());
        Ok(())
    }
}

impl Inode {
    fn persist(&mut self, mut reaches_disk: impl FnMut() -> bool) {
        if reaches_disk() {
            let missing = self.bytes.len().saturating_sub(self.durable.len());
            self.durable.truncate(self.bytes.len());
            self.durable.extend_from_slice(&vec![0; missing]);
        }
        let len = self.bytes.len().min(self.durable.len());
        for sector in std::mem::take(&mut self.dirty).into_iter().filter(|_| reaches_disk()) {
            let range = (sector * SECTOR).min(len)..((sector + 1) * SECTOR).min(len);
            self.durable[range.clone()].copy_from_slice(&self.bytes[range]);
        }
    }
}

impl SimFs {
    /// Makes each sync of a file take this long, as a device would.
    pub fn slow_syncs(&self, time: std::time::Duration) {
        self.0.lock().sync_time = time;
    }

    /// Lets `changes` calls succeed before the fault.
    pub fn plan(&self, changes: u32, fault: Fault) {
        self.0.lock().plan = Some((changes, fault));
    }

    pub fn kill(&self) {
        let mut state = self.0.lock();
        state.dead = true;
        state.dropped_names.clear();
    }

    pub fn is_dead(&self) -> bool {
        self.0.lock().dead
    }

    pub fn break_directory(&self, path: &str) {
        self.0.lock().broken_directory = Some(path.into());
    }

    /// Makes every call fail that creates a name or extends a file.
    pub fn fill(&self) {
        self.0.lock().is_full = true;
    }

    pub fn set_boot_id(&self, boot_id: u64) {
        self.0.lock().boot_id = BootId(boot_id);
    }

    /// Ends all faults.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        (state.dead, state.plan, state.broken_directory) = (false, None, None);
        state.is_full = false;
    }

    /// Keeps what was synced, and with the chance `luck` each thing that was not.
    pub fn cut_power(&self, random: &mut Rng, luck: f64) {
        let state = &mut *self.0.lock();
        state.boot_id = BootId::default();
        state.dropped_names.clear();
        state.has_dropped_writes = false;
        let survived = (state.journal.len() as f64 * luck) as usize;
        let journal = std::mem::take(&mut state.journal);
        state.names = journal[..survived].last().unwrap_or(&state.durable_names).clone();
        state.durable_names = state.names.clone();
        for inode in &mut state.inodes {
            inode.persist(|| random.f64() < luck);
            inode.bytes = inode.durable.clone();
        }
    }

    /// Replaces the files under `to` with those under `from`, which stay open under their new names.
    pub fn move_directory(&self, from: &str, to: &str) {
        self.replace_directory(from, to, |_, inode| inode);
        self.remove_directory(from);
    }

    /// Replaces the files under `to` with synced copies of those under `from`.
    pub fn copy_directory(&self, from: &str, to: &str) {
        self.replace_directory(from, to, |state, inode| {
            state.add_inode(state.inodes[inode].bytes.clone())
        });
    }

    /// Deletes the files under `path`.
    pub fn remove_directory(&self, path: &str) {
        self.0.lock().set_directory(path.as_ref(), &Names::new());
    }

    fn replace_directory(&self, from: &str, to: &str, map_inode: fn(&mut State, usize) -> usize) {
        let state = &mut *self.0.lock();
        let files = state.names.clone().into_iter().filter_map(|(path, inode)| {
            Some((Path::new(to).join(path.strip_prefix(from).ok()?), map_inode(state, inode)))
        });
        let files = files.collect();
        state.set_directory(to.as_ref(), &files);
    }

    pub fn has_dropped_writes(&self) -> bool {
        self.0.lock().has_dropped_writes
    }

    pub fn faults(&self) -> u32 {
        self.0.lock().faults
    }

    pub fn syncs(&self) -> u32 {
        self.0.lock().syncs
    }

    /// The bytes that files take, in whole blocks: now, and at most so far.
    pub fn used(&self) -> (u64, u64) {
        let state = self.0.lock();
        (state.used(), state.peak_use)
    }

    /// Every file that has content.
    pub fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        self.get_all_files().into_iter().filter(|(_, bytes)| !bytes.is_empty()).collect()
    }

    /// Every file, the empty ones too.
    pub fn get_all_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let state = self.0.lock();
        state
            .names
            .iter()
            .map(|(path, &inode)| (path.clone(), state.inodes[inode].bytes.clone()))
            .collect()
    }

    pub fn with_contents(contents: &BTreeMap<PathBuf, Vec<u8>>) -> Self {
        let fs = Self::default();
        for (path, bytes) in contents {
            fs.create(path).unwrap().write_at(&[IoSlice::new(bytes)], 0).unwrap();
        }
        fs
    }
}

impl FileSystem for SimFs {
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        let state = self.0.lock();
        let inside = state.names.iter().filter(|(path, _)| path.parent() == Some(directory));
        let name = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
        Ok(inside.map(|(path, &it)| (name(path), state.inodes[it].bytes.len() as u64)).collect())
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let mut state = self.0.lock();
        let inode = *state.names.get(path).ok_or(io::ErrorKind::NotFound)?;
        let handle = state.handles[inode].upgrade().unwrap_or_default();
        state.handles[inode] = Arc::downgrade(&handle);
        let (fs, path) = (self.clone(), path.to_owned());
        Ok(Arc::new(SimFile { fs, inode, path, _handle: handle, lock: Arc::default() }))
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let mut state = self.0.lock();
        if !state.names.contains_key(path) {
            state.check_space()?;
            state.step(path)?;
            let inode = state.add_inode(Vec::new());
            state.change_names(|names| names.insert(path.to_owned(), inode).or(Some(inode)))?;
        }
        drop(state);
        self.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        state.check_space()?;
        state.step(from)?;
        state.change_names(|names| {
            let inode = names.remove(from)?;
            names.insert(to.to_owned(), inode).or(Some(inode))
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        state.step(path)?;
        state.change_names(|names| names.remove(path))
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        let state = &mut *self.0.lock();
        if let Err(error) = state.step(directory) {
            let State { names, durable_names, dropped_names, dead, .. } = state;
            let is_dropped = |path: &&PathBuf| {
                !*dead
                    && path.starts_with(directory)
                    && names.get(*path) != durable_names.get(*path)
            };
            dropped_names
                .extend(names.keys().chain(durable_names.keys()).filter(is_dropped).cloned());
            return Err(error);
        }
        // Only this directory's names become safe.
        let mut files = state.names.clone();
        for path in &state.dropped_names {
            files.remove(path);
            files.extend(state.durable_names.get(path).map(|&inode| (path.clone(), inode)));
        }
        files.retain(|path, _| path.starts_with(directory));
        state.set_durable_names(directory, &files);
        Ok(())
    }

    fn free_space(&self, _: &Path) -> io::Result<(u64, u64)> {
        Ok((0, 1 << 30))
    }

    fn get_boot_id(&self) -> u64 {
        self.0.lock().boot_id.0
    }
}

impl File for SimFile {
    fn read_at(&self, into: &mut [IoSliceMut<'_>], offset: u64, _: Wait) -> io::Result<usize> {
        let state = self.fs.0.lock();
        let mut rest = state.inodes[self.inode].bytes.get(offset as usize..).unwrap_or_default();
        // One slice at a time, as a real short read may.
        io::Read::read(&mut rest, &mut into[0])
    }

    fn write_at(&self, from: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        let mut state = self.fs.0.lock();
        if state.dead {
            return state.step(&self.path).map(|()| 0);
        }
        let outcome = state.step(&self.path);
        let mut bytes = Vec::from_iter(from.iter().map(|slice| &**slice)).concat();
        if outcome.is_err() {
            // Whole sectors, which for a small write is all of it or none.
            let end = (offset as usize + bytes.len() / 2).next_multiple_of(SECTOR);
            bytes.truncate(if state.faults.is_multiple_of(2) { end - offset as usize } else { 0 });
        }
        let range = offset as usize..offset as usize + bytes.len();
        if !bytes.is_empty() {
            if range.end > state.inodes[self.inode].bytes.len() {
                state.check_space()?;
                state.resize(self.inode, range.end);
            }
            let inode = &mut state.inodes[self.inode];
            inode.dirty.extend(range.start / SECTOR..range.end.div_ceil(SECTOR));
            inode.bytes[range].copy_from_slice(&bytes);
        }
        outcome.map(|()| bytes.len())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fs.0.lock().check_space()?;
        let old = self.fs.0.lock().inodes[self.inode].bytes.len() as u64;
        self.truncate(old.max(offset + len))
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        let mut state = self.fs.0.lock();
        state.step(&self.path).map(|()| state.resize(self.inode, len as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.fs.0.lock();
        let outcome = state.step(&self.path);
        state.syncs += 1;
        if !state.dead {
            // As on Linux, a failed sync forgets which pages it did not write.
            state.has_dropped_writes |=
                outcome.is_err() && !state.inodes[self.inode].dirty.is_empty();
            state.inodes[self.inode].persist(|| outcome.is_ok());
        }
        let sync_time = state.sync_time;
        drop(state);
        std::thread::sleep(sync_time);
        outcome
    }

    fn get_creation_time(&self) -> Option<std::time::SystemTime> {
        None
    }

    fn get_id(&self) -> io::Result<(u64, u64)> {
        Ok((0, self.inode as u64))
    }

    fn is_linked_at(&self, path: &Path) -> io::Result<bool> {
        Ok(self.fs.0.lock().names.get(path) == Some(&self.inode))
    }

    fn try_lock(&self) -> io::Result<bool> {
        let lock = &mut self.fs.0.lock().inodes[self.inode].lock;
        Ok(lock.strong_count() == 0 && {
            *lock = Arc::downgrade(&self.lock);
            true
        })
    }
}
