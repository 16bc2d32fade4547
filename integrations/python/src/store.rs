//! A block manager.

use std::path::PathBuf;
use std::time::Duration;

use blockyard::{
    Access, App, BlockManager, ErrorKind, ExternalStore, Lifetime, PutOptions, Quota, Result,
    StorageLevel, TypeDescription, Writer, blocking, parse_duration, parse_size,
};
use blockyard_cli::json::{BlockJson, StatusJson};
use blockyard_core::checksum::checksum;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::buffer::{Described, Parts, described};
use crate::calls::{Owned, raise, wait, wait_for_thread};
use crate::shuffle::Shuffle;

/// How to store a block.
#[pyclass(frozen, module = "blockyard._native")]
pub struct Options(PutOptions);

#[derive(FromPyObject)]
enum Ttl {
    Seconds(f64),
    Text(String),
}

impl Ttl {
    fn checked(self) -> Result<Duration> {
        match self {
            Self::Text(text) => parse_duration(&text),
            Self::Seconds(seconds) => Duration::try_from_secs_f64(seconds).map_err(|_| {
                ErrorKind::Invalid.because(format!("a time to live cannot be {seconds} seconds"))
            }),
        }
    }
}

#[pymethods]
impl Options {
    #[new]
    fn new(
        level: &str,
        min_copies: Option<u8>,
        compress: Option<&str>,
        ttl: Option<Ttl>,
    ) -> PyResult<Self> {
        let ttl = ttl.map(Ttl::checked).transpose().map_err(raise)?;
        let lifetime = ttl.map_or(Lifetime::Unlimited, Lifetime::For);
        let (level, codec) =
            (level.parse().map_err(raise)?, compress.map(str::parse).transpose().map_err(raise)?);
        let options = PutOptions { level, min_copies, codec, lifetime, ..PutOptions::default() };
        options.least_copies().map(|_| Self(options)).map_err(raise)
    }
}

impl Options {
    pub fn described(&self, description: &[u8]) -> PyResult<PutOptions> {
        Ok(self.0.clone().with_type_description(TypeDescription::new(description).map_err(raise)?))
    }
}

#[pyclass(frozen, module = "blockyard._native")]
pub struct Store {
    /// `None` once it is closed.
    yard: Owned<Mutex<Option<blocking::BlockManager>>>,
    app: App,
}

/// The right to compute a block, until it is released or its process ends.
#[pyclass(frozen, module = "blockyard._native")]
pub struct Turn(Owned<Mutex<Option<Writer>>>);

#[pymethods]
impl Turn {
    fn release(&self, py: Python<'_>) {
        if let Some(writer) = self.0.own() {
            py.detach(|| drop(writer.lock().take()));
        }
    }
}

impl Store {
    fn start(
        py: Python<'_>,
        app: &str,
        start: impl FnOnce() -> Result<blocking::BlockManager> + Send + 'static,
    ) -> PyResult<Self> {
        let app = App::new(app).map_err(raise)?;
        let yard = wait_for_thread(py, start)?.app(&app).map_err(raise)?;
        Ok(Self { yard: Owned::new(Some(yard).into()), app })
    }

    fn yard(&self) -> PyResult<blocking::BlockManager> {
        let yard = self.yard.get()?.lock().clone();
        yard.ok_or_else(|| raise(ErrorKind::Invalid.because("the store has been closed")))
    }

    fn call<T: Send, F: Future<Output = Result<T>> + Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(BlockManager) -> F,
    ) -> PyResult<T> {
        let yard = self.yard()?;
        wait(py, &yard, call(yard.as_async().clone()))
    }
}

fn json(value: impl serde::Serialize) -> String {
    serde_json::to_string(&value).expect("statuses have only text for keys")
}

#[pymethods]
impl Store {
    #[staticmethod]
    fn connect(
        py: Python<'_>,
        address: String,
        app: &str,
        secret_file: Option<PathBuf>,
        insecure: bool,
    ) -> PyResult<Self> {
        Self::start(py, app, move || {
            blocking::BlockManager::connect_with(
                &address,
                Access::of_flags(secret_file.as_deref(), insecure)?,
            )
        })
    }

    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are the arguments of `blockyard.open`")]
    fn open(
        py: Python<'_>,
        directory: PathBuf,
        app: &str,
        memory: Option<String>,
        disk: Option<String>,
        external: Option<String>,
        quota: Option<String>,
        rejoin: bool,
    ) -> PyResult<Self> {
        Self::start(py, app, move || {
            let mut builder = BlockManager::builder(directory).rejoin(rejoin);
            if let Some(quota) = quota {
                builder = builder.quota(None, parse_size(&quota)?);
            }
            if let Some(memory) = memory {
                builder = builder.memory(parse_size(&memory)?);
            }
            if let Some(disk) = disk {
                builder = builder.disk(parse_size(&disk)?);
            }
            if let Some(url) = external {
                builder = builder.external(ExternalStore::open_url(&url, false)?);
            }
            builder.open_blocking()
        })
    }

    #[getter]
    fn inherited(&self) -> bool {
        self.yard.is_inherited()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(yard) = self.yard.own().and_then(|yard| yard.lock().take()) else {
            return Ok(());
        };
        py.detach(|| yard.close()).map_err(raise)
    }

    /// It gives the size, the level, the copies, and whether the block existed.
    fn put(
        &self,
        py: Python<'_>,
        name: &str,
        description: &[u8],
        parts: Parts,
        options: &Options,
    ) -> PyResult<(u64, String, u8, bool)> {
        let (parts, options) = (parts.slices(), options.described(description)?);
        let result =
            self.call(py, |yard| async move { yard.put_slices(name, &parts, options).await })?;
        Ok((result.size, result.level.to_string(), result.copies, result.existed))
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Option<Described>> {
        let block = match self.yard()?.get_cached(name) {
            Some(block) => Some(block),
            None => self.call(py, |yard| async move { yard.get(name).await })?,
        };
        Ok(block.map(|block| described(py, block)))
    }

    fn get_many(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Vec<Option<Described>>> {
        let blocks = self.call(py, |yard| async move { yard.get_many(names).await })?;
        Ok(blocks.into_iter().map(|block| Some(described(py, block?))).collect())
    }

    /// Waits until nobody else computes this block. The turn is a put that never finishes, under another
    /// name, because the block's own put needs a description that only the result can give.
    fn take_turn(&self, py: Python<'_>, name: &str) -> PyResult<Turn> {
        let name = format!("turn to compute {:016x}", checksum(name.as_bytes()));
        let writer = self
            .call(py, |yard| async move { yard.writer(name, StorageLevel::MEMORY_ONLY).await })?;
        Ok(Turn(Owned::new(Some(writer).into())))
    }

    fn remove(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.call(py, |yard| async move { yard.remove(name).await })
    }

    fn clear(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |yard| async move { yard.clear().await })
    }

    fn stat(&self, py: Python<'_>, name: &str) -> PyResult<Option<String>> {
        let block = self.call(py, |yard| async move { yard.stat(name).await })?;
        Ok(block.map(|block| json(BlockJson::new(&self.app, &block))))
    }

    fn list(&self, py: Python<'_>, prefix: &str) -> PyResult<String> {
        let blocks = self.call(py, |yard| async move { yard.list(prefix).await })?;
        Ok(json(Vec::from_iter(blocks.iter().map(|block| BlockJson::new(&self.app, block)))))
    }

    fn status(&self, py: Python<'_>) -> PyResult<String> {
        Ok(json(StatusJson::new(&self.call(py, |yard| async move { yard.status().await })?)))
    }

    /// It gives the limit, and what is used.
    fn quota(&self, py: Python<'_>) -> PyResult<(Option<u64>, u64)> {
        let Quota { limit, used } = self.call(py, |yard| async move { yard.quota().await })?;
        Ok((limit, used))
    }

    fn set_quota(&self, py: Python<'_>, limit: Option<&str>) -> PyResult<()> {
        let limit = limit.map(parse_size).transpose().map_err(raise)?;
        self.call(py, |yard| async move { yard.set_quota(limit).await.map(drop) })
    }

    fn shuffle(
        &self,
        py: Python<'_>,
        id: u32,
        maps: Option<u64>,
        partitions: Option<u32>,
        registration: Option<u64>,
    ) -> PyResult<Shuffle> {
        let shuffle = self.call(py, |yard| async move {
            match partitions {
                Some(partitions) => yard.shuffle(id, maps, partitions).await,
                None => yard.open_shuffle(id).await,
            }
        })?;
        if registration.is_some_and(|it| it != shuffle.registration()) {
            return Err(raise(
                ErrorKind::NotFound
                    .because(format!("shuffle {id} was removed, and its id used again")),
            ));
        }
        Ok(Shuffle::new(self.yard()?, shuffle))
    }

    fn remove_shuffle(&self, py: Python<'_>, id: u32) -> PyResult<u64> {
        self.call(py, |yard| async move { yard.remove_shuffle(id).await })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        id: u64,
        description: &[u8],
        parts: Parts,
        options: &Options,
    ) -> PyResult<()> {
        let (parts, options) = (parts.slices(), options.described(description)?);
        self.call(py, |yard| async move { yard.broadcast(id, yard.join(&parts)?, options).await })
    }

    fn read_broadcast(&self, py: Python<'_>, id: u64) -> PyResult<Option<Described>> {
        let block = self.call(py, |yard| async move { yard.read_broadcast(id).await })?;
        Ok(block.map(|block| described(py, block)))
    }

    fn release_broadcast(&self, py: Python<'_>, id: u64) -> PyResult<u64> {
        self.call(py, |yard| async move { yard.release_broadcast(id).await })
    }

    fn remove_broadcast(&self, py: Python<'_>, id: u64) -> PyResult<u64> {
        self.call(py, |yard| async move { yard.remove_broadcast(id).await })
    }
}
