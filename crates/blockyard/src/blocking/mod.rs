//! The block manager for callers that have no async runtime.

#[cfg(feature = "arrow")]
mod arrow;
mod io;
mod records;
mod shuffle;
mod waiter;
mod working;

use std::fmt;
use std::io::Read;
use std::net::SocketAddr;
use std::ops::{ControlFlow, RangeBounds};
use std::path::PathBuf;
use std::time::Duration;

use blockyard_core::{
    App, AppStatus, BlockStatus, ClusterStatus, Error, ErrorKind, Event, Fate, Incident,
    IncidentFilter, MemoryStatus, PIECE_LEN, PutOptions, PutResult, Quota, Result, Scope, Usage,
};
use blockyard_net::{Access, Server};
use blockyard_store::Block;
use bytes::Bytes;

pub use self::io::{Reader, Writer};
pub use self::records::{RecordIter, Records};
pub use self::shuffle::{
    MapWriter, Pieces, RecordMapWriter, RecordShuffle, Shuffle, ShuffledRecords,
};
use self::waiter::Waiter;
pub use self::working::WorkingMemory;
use crate::compute::Lookup;
use crate::{Builder, Query};

/// A [`crate::BlockManager`] whose calls block. Any number of threads may share it.
///
/// # Panics
///
/// A connected one panics if it is called from an async task. Use the async form there.
#[derive(Clone)]
pub struct BlockManager {
    manager: crate::BlockManager,
    waiter: Waiter,
}

/// Writes the blocking form of async methods.
macro_rules! blocking {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("See [`crate::BlockManager::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> Result<$result> {
            self.waiter.wait(self.manager.$name($($argument),*))
        }
    )*};
}

impl crate::BlockManager {
    /// The blocking form of an embedded manager, for a caller that has to do without `await`. It may be
    /// called from an async task, whose thread it then blocks. It starts a thread for its timers.
    pub fn blocking(&self) -> Result<BlockManager> {
        let connected =
            || ErrorKind::Invalid.because("only an embedded manager can be made to block");
        self.worker().ok_or_else(connected)?;
        Ok(BlockManager { manager: self.clone(), waiter: Waiter::embedded()? })
    }
}

impl BlockManager {
    /// Opens an embedded manager with the default budgets.
    pub fn open(directory: impl Into<PathBuf>) -> Result<Self> {
        Self::builder(directory).open_blocking()
    }

    /// The settings for an embedded manager in `directory`. End with [`Builder::open_blocking`].
    pub fn builder(directory: impl Into<PathBuf>) -> Builder {
        crate::BlockManager::builder(directory)
    }

    pub(crate) fn embedded(builder: Builder) -> Result<Self> {
        let waiter = Waiter::embedded()?;
        Ok(Self { manager: waiter.wait(builder.open())?, waiter })
    }

    /// See [`crate::BlockManager::connect`].
    pub fn connect(address: &str) -> Result<Self> {
        Self::connect_with(address, Access::User)
    }

    /// See [`crate::BlockManager::connect_with`].
    pub fn connect_with(address: &str, access: Access) -> Result<Self> {
        let waiter = Waiter::connected()?;
        Ok(Self {
            manager: waiter.wait(crate::BlockManager::connect_with(address, access))?,
            waiter,
        })
    }

    /// The async form, for use with [`BlockManager::wait`].
    pub fn as_async(&self) -> &crate::BlockManager {
        &self.manager
    }

    /// Runs a future that uses the async form, on this thread. That is how to give a call a deadline, or
    /// to cancel it.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.waiter.wait(future)
    }

    /// See [`crate::BlockManager::app`].
    pub fn app(&self, app: impl AsRef<str>) -> Result<Self> {
        Ok(Self { manager: self.manager.app(app)?, waiter: self.waiter.clone() })
    }

    /// See [`crate::BlockManager::scope`].
    pub fn scope(&self, scope: Scope) -> Self {
        Self { manager: self.manager.scope(scope), waiter: self.waiter.clone() }
    }

    /// See [`crate::BlockManager::working_memory`].
    pub fn working_memory(&self) -> Result<WorkingMemory> {
        Ok(WorkingMemory::new(self.manager.working_memory()?, &self.waiter))
    }

    /// See [`crate::BlockManager::own_usage`].
    pub fn own_usage(&self) -> Option<(&str, Usage)> {
        self.manager.own_usage()
    }

    /// See [`crate::BlockManager::address`].
    pub fn address(&self) -> Option<SocketAddr> {
        self.manager.address()
    }

    /// See [`crate::BlockManager::subscribe`]. The iterator waits for each event, and never ends.
    pub fn subscribe(&self) -> Result<impl Iterator<Item = Result<Event>> + use<>> {
        let (mut events, waiter) =
            (self.waiter.wait(self.manager.subscribe())?, self.waiter.clone());
        Ok(std::iter::repeat_with(move || waiter.wait(events.next())))
    }

    blocking! {
        fn listen(address: &str, access: Access) -> Server;
        fn put(name: impl AsRef<str>, bytes: impl Into<Bytes>) -> PutResult;
        fn put_slice(name: impl AsRef<str>, bytes: &[u8], options: impl Into<PutOptions>) -> PutResult;
        fn get_range(name: impl AsRef<str>, range: impl RangeBounds<u64>) -> Option<Block>;
        fn get_many(names: impl IntoIterator<Item: AsRef<str>>) -> Vec<Option<Block>>;
        fn stat(name: impl AsRef<str>) -> Option<BlockStatus>;
        fn contains(name: impl AsRef<str>) -> bool;
        fn list(prefix: &str) -> Vec<BlockStatus>;
        fn stat_many(names: impl IntoIterator<Item: AsRef<str>>) -> Vec<Option<BlockStatus>>;
        fn survey(name: impl AsRef<str>) -> Option<BlockStatus>;
        fn status() -> ClusterStatus;
        fn drain(worker: &str, progress: impl FnMut(u64)) -> ();
        fn cancel_drain(worker: &str) -> ();
        fn forget(worker: &str) -> ();
        fn remove(name: impl AsRef<str>) -> bool;
        fn remove_rdd(rdd: u32) -> u64;
        fn remove_shuffle(shuffle: u32) -> u64;
        fn remove_broadcast(broadcast: u64) -> u64;
        fn release_broadcast(broadcast: u64) -> u64;
        fn broadcast(broadcast: u64, value: impl Into<Bytes>, options: impl Into<PutOptions>) -> ();
        fn broadcast_in_pieces(broadcast: u64, value: impl Into<Bytes>, piece_len: usize, options: impl Into<PutOptions>) -> ();
        fn read_broadcast(broadcast: u64) -> Option<Block>;
        fn clear() -> u64;
        fn keep_app_for(lifetime: Duration) -> ();
        fn app_lifetime() -> Option<Duration>;
        fn quota() -> Quota;
        fn set_quota(limit: Option<u64>) -> Quota;
        fn apps() -> Vec<AppStatus>;
        fn search(query: &Query, limit: usize) -> Vec<(App, BlockStatus)>;
        fn memory() -> Vec<MemoryStatus>;
        fn holders_of(name: impl AsRef<str>) -> Vec<MemoryStatus>;
        fn incidents(filter: &IncidentFilter) -> Vec<Incident>;
        fn drop_from_memory(name: impl AsRef<str>) -> Option<Fate>;
    }

    /// See [`crate::BlockManager::put_with`].
    pub fn put_with(
        &self,
        name: impl AsRef<str>,
        bytes: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<PutResult> {
        let options = options.into();
        match self.manager.put_at_once(name.as_ref(), bytes.into(), &options) {
            ControlFlow::Break(result) => result,
            ControlFlow::Continue(bytes) => {
                self.waiter.wait(self.manager.put_with(name, bytes, options))
            }
        }
    }

    /// Stores all that `source` gives. If it fails, nothing is stored.
    pub fn put_from(
        &self,
        name: impl AsRef<str>,
        mut source: impl Read,
        options: impl Into<PutOptions>,
    ) -> Result<PutResult> {
        let mut writer = self.writer(name, options)?;
        loop {
            let mut piece = Vec::with_capacity(PIECE_LEN);
            let len = source.by_ref().take(PIECE_LEN as u64).read_to_end(&mut piece)?;
            writer.write_bytes(piece)?;
            if len < PIECE_LEN {
                return writer.finish();
            }
        }
    }

    /// See [`crate::BlockManager::writer`].
    pub fn writer(&self, name: impl AsRef<str>, options: impl Into<PutOptions>) -> Result<Writer> {
        Ok(Writer::new(self.waiter.wait(self.manager.writer(name, options))?, &self.waiter))
    }

    /// See [`crate::BlockManager::get_cached`].
    #[inline(always)]
    pub fn get_cached(&self, name: impl AsRef<str>) -> Option<Block> {
        self.manager.get_cached(name)
    }

    /// See [`crate::BlockManager::get`].
    #[inline]
    pub fn get(&self, name: impl AsRef<str>) -> Result<Option<Block>> {
        match self.get_cached(&name) {
            Some(block) => Ok(Some(block)),
            None => self.get_range(name, ..),
        }
    }

    /// See [`crate::BlockManager::reader`].
    pub fn reader(
        &self,
        name: impl AsRef<str>,
        range: impl RangeBounds<u64>,
    ) -> Result<Option<Reader>> {
        let reader = self.waiter.wait(self.manager.reader(name, range))?;
        Ok(reader.map(|reader| Reader::new(reader, &self.waiter)))
    }

    /// See [`crate::BlockManager::get_or_compute`]. `compute` may use the manager itself.
    pub fn get_or_compute<B: Into<Bytes>, E: From<Error>>(
        &self,
        name: impl AsRef<str>,
        options: impl Into<PutOptions>,
        compute: impl FnOnce() -> Result<B, E>,
    ) -> Result<Block, E> {
        if let Some(block) = self.get_cached(&name) {
            return Ok(block);
        }
        match self.waiter.wait(self.manager.look_up(name.as_ref(), options.into()))? {
            Lookup::Found(block) => Ok(block),
            Lookup::Vacant(vacancy) => {
                let bytes = vacancy.run(compute)?.into();
                Ok(self.waiter.wait(vacancy.fill(bytes))?)
            }
        }
    }

    /// See [`crate::BlockManager::close`].
    pub fn close(self) -> Result<()> {
        self.waiter.wait(self.manager.close())
    }
}

impl fmt::Debug for BlockManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.manager.fmt(f)
    }
}
