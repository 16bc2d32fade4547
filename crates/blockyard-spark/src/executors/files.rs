//! Finding a block's bytes in an executor's files.
//!
//! A map's two files stay open between blocks. Each use checks that their names still lead to them, and
//! the sweep closes all, so that a deleted file's space comes back.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockyard_core::{Error, ErrorKind, Result};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::{Executor, Executors};
use crate::wire::Block;

const MAX_OPEN_OUTPUTS: u64 = 4096;
/// The memory for indexes, and the longest that is kept whole. That is 4,000 partitions.
const INDEXES_LEN: u64 = 4 << 20;
const MAX_KEPT_INDEX_LEN: u64 = 32 << 10;

pub(super) struct OpenFile {
    path: PathBuf,
    pub(super) file: Arc<File>,
    stamp: Stamp,
}

/// What changes if a file is replaced or written to.
#[derive(PartialEq)]
struct Stamp {
    len: u64,
    inode: (u64, u64),
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            len: file.len(),
            inode: (file.dev(), file.ino()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let doing = format_args!("cannot read {path:?}");
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            ErrorKind::NotFound.because(format!("{doing}: {error}"))
        }
        _ => Error::system(doing, error),
    }
}

impl OpenFile {
    pub(super) fn open(executor: &Executor, name: &str) -> Result<Self> {
        let path = executor.path_of(name);
        match blockyard_sys::file::open_without_links(&path) {
            Ok((file, metadata)) => {
                Ok(Self { path, file: Arc::new(file), stamp: Stamp::of(&metadata) })
            }
            Err(error) => Err(unreadable(&path, &error)),
        }
    }

    fn is_current(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|now| Stamp::of(&now) == self.stamp)
    }

    /// The number at this position of an array of them.
    pub(super) fn number(&self, position: u32) -> Result<u64> {
        let (mut bytes, at) = ([0; 8], u64::from(position) * 8);
        if at + 8 > self.stamp.len {
            return Err(
                ErrorKind::NotFound.because(format!("{:?} has no entry {position}", self.path))
            );
        }
        self.file.read_exact_at(&mut bytes, at).map_err(|error| unreadable(&self.path, &error))?;
        Ok(u64::from_be_bytes(bytes))
    }
}

struct Output {
    index: OpenFile,
    /// All of the index if it is short, and else nothing.
    offsets: Box<[[u8; 8]]>,
    data: OpenFile,
}

impl Output {
    fn open(executor: &Executor, shuffle: u32, map: u64) -> Result<Self> {
        let open =
            |extension| OpenFile::open(executor, &format!("shuffle_{shuffle}_{map}_0.{extension}"));
        let (index, data) = (open("index")?, open("data")?);
        let kept_len = Some(index.stamp.len).filter(|&len| len <= MAX_KEPT_INDEX_LEN).unwrap_or(0);
        let mut offsets = vec![[0; 8]; kept_len as usize / 8].into_boxed_slice();
        index
            .file
            .read_exact_at(offsets.as_flattened_mut(), 0)
            .map_err(|it| unreadable(&index.path, &it))?;
        Ok(Self { index, offsets, data })
    }

    fn range(&self, partitions: &Range<u32>) -> Result<Range<u64>> {
        let offset = |position: u32| match self.offsets.get(position as usize) {
            Some(offset) => Ok(u64::from_be_bytes(*offset)),
            None => self.index.number(position),
        };
        let (start, end) = (offset(partitions.start)?, offset(partitions.end)?);
        let misfit =
            || ErrorKind::Corrupt.because(format!("{:?} does not fit its index", self.data.path));
        (start <= end && end <= self.data.stamp.len).then_some(start..end).ok_or_else(misfit)
    }
}

/// By registration, shuffle and map.
type Key = (u64, u32, u64);

/// Each output weighs at least this, which bounds the descriptors too.
#[derive(Clone)]
struct AtLeast(u64);

impl Weighter<Key, Arc<Output>> for AtLeast {
    fn weight(&self, _: &Key, output: &Arc<Output>) -> u64 {
        self.0.max(size_of_val(&*output.offsets) as u64)
    }
}

pub(super) struct OpenOutputs(Cache<Key, Arc<Output>, AtLeast>);

impl OpenOutputs {
    /// They may take a quarter of the process's descriptors.
    pub(super) fn new() -> Self {
        let count = (blockyard_sys::machine::descriptor_limit() / 8).clamp(1, MAX_OPEN_OUTPUTS);
        Self(Cache::with_weighter(count as usize, INDEXES_LEN, AtLeast(INDEXES_LEN / count)))
    }

    pub(super) fn close_all(&self) {
        self.0.clear();
    }
}

impl Executors {
    pub(crate) fn locate(
        &self,
        executor: &Executor,
        block: &Block,
    ) -> Result<(Arc<File>, Range<u64>)> {
        let (shuffle, map, partitions) = match block {
            Block::Shuffle { shuffle, map, partitions } => (*shuffle, *map, partitions),
            Block::Rdd { rdd, partition } => {
                let OpenFile { file, stamp, .. } =
                    OpenFile::open(executor, &format!("rdd_{rdd}_{partition}"))?;
                return Ok((file, 0..stamp.len));
            }
        };
        let (OpenOutputs(cache), key) = (&self.open, (executor.serial, shuffle, map));
        let output =
            match cache.get(&key).filter(|it| it.index.is_current() && it.data.is_current()) {
                Some(output) => output,
                None => {
                    cache.remove(&key);
                    let output = Arc::new(Output::open(executor, shuffle, map)?);
                    cache.insert(key, Arc::clone(&output));
                    output
                }
            };
        Ok((Arc::clone(&output.data.file), output.range(partitions)?))
    }
}
