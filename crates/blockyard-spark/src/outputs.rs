//! The map outputs that the plugin uploads. They are ordinary outputs, in one app for each `SparkContext`.
//!
//! Application ids repeat, so the app's name also has the context's random run token. A client that does not
//! know the token cannot address the app.
//!
//! Each such app has a lifetime, which heartbeats renew. The Spark port touches no app that has none, so
//! it is no way into the blocks of the cluster's other users.

use std::io::{Read, Take};
use std::ops::Range;

use blockyard::shuffle::ShuffleReader;
use blockyard::{BlockManager, Bytes, Reader, Shuffle, WorkerState};
use blockyard_core::{App, BlockId, Error, ErrorKind, MapLayout, PIECE_LEN, Result};
use foldhash::{HashMap, HashSet};
use futures_util::stream;
use quick_cache::sync::Cache;
use tokio::runtime::Handle;

use crate::link::Link;
use crate::wire::{Block, BlockList, Lease, Upload, malformed};

/// The plugin's made-up executor ids are this, the run token, a slash, and the writer's real id.
const EXECUTOR_PREFIX: &str = "blockyard/";
/// How many blocks of a stream are fetched together. Spark's requests have about 10 MB.
const WINDOW: usize = 256;
const CACHED_SHUFFLES: usize = 256;
const MAX_RUN_TOKEN_LEN: usize = 64;

pub(crate) struct Outputs {
    yard: BlockManager,
    runtime: Handle,
    shuffles: Cache<(App, u32), Shuffle>,
}

/// A stream's next blocks. They arrive in any order, and Spark takes them in its own.
pub(crate) struct Prefetch {
    app: App,
    reader: Option<ShuffleReader>,
    /// How many blocks of the stream the reader still has to give.
    left: usize,
    early: HashMap<(u64, u32), Reader>,
}

/// A block's bytes. It has no reader if it is empty.
pub(crate) struct Found(Option<Reader>);

impl Found {
    pub(crate) fn len(&self) -> u64 {
        self.0.as_ref().map_or(0, Reader::remaining)
    }
}

/// `ID@TOKEN`. The token makes it unique, so an id that is too long is truncated.
fn build_app_name(id: &str, run_token: &str) -> Result<App> {
    if !(1..=MAX_RUN_TOKEN_LEN).contains(&run_token.len())
        || !run_token.bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        return Err(malformed(format_args!(
            "has no run token of 1 to {MAX_RUN_TOKEN_LEN} letters and digits; install the \
             blockyard-spark.jar of the daemon's release"
        )));
    }
    let id_len = id.floor_char_boundary(App::MAX_LEN - 1 - run_token.len());
    App::new(&format!("{}@{run_token}", &id[..id_len]))
}

impl Outputs {
    pub(crate) fn new(yard: BlockManager) -> Self {
        Self { yard, runtime: Handle::current(), shuffles: Cache::new(CACHED_SHUFFLES) }
    }

    /// The run token, if the executor is one that the plugin has made up.
    pub(crate) fn parse_run_token(executor: &str) -> Option<&str> {
        Some(executor.strip_prefix(EXECUTOR_PREFIX)?.split_once('/')?.0)
    }

    /// Renews the lifetime of a run's app. A new app starts with the operator's quota for the application id.
    async fn renew_app(&self, id: &str, lease: &Lease<'_>) -> Result<BlockManager> {
        let yard = self.yard.app(build_app_name(id, lease.run_token)?)?;
        if yard.app_lifetime().await?.is_none()
            && let Ok(application) = self.yard.app(id)
            && let Some(limit) = application.quota().await?.limit
            && yard.list("").await?.is_empty()
        {
            yard.set_quota(Some(limit)).await?;
        }
        yard.keep_app_for(lease.timeout).await?;
        Ok(yard)
    }

    /// It also fails if the application's outputs could not get their copies now.
    pub(crate) fn heartbeat(&self, id: &str, lease: &Lease<'_>) -> Result<()> {
        let Lease { options, quota, .. } = lease;
        let least = options.least_copies()?;
        self.runtime.block_on(async {
            let yard = self.renew_app(id, lease).await?;
            // An application can lower the operator's quota, and not raise it.
            if quota.is_some() && yard.quota().await?.limit.is_none_or(|it| Some(it) > *quota) {
                yard.set_quota(*quota).await?;
            }
            let live = yard
                .status()
                .await?
                .workers
                .iter()
                .filter(|it| it.state == WorkerState::Live)
                .count();
            if live >= least.into() || options.level.durability() == blockyard::Durability::External
            {
                return Ok(());
            }
            Err(ErrorKind::Unavailable.because(format!(
                "{} needs {least} workers, and the cluster has {live}; start more, or lower \
                 spark.blockyard.level or spark.blockyard.minCopies",
                options.level
            )))
        })
    }

    pub(crate) fn upload(
        &self,
        id: &str,
        lease: &Lease<'_>,
        upload: Upload,
        body: &mut Take<&mut Link>,
    ) -> Result<()> {
        let Upload { shuffle, map, sizes } = upload;
        if sizes.iter().try_fold(0, |sum: u64, size| sum.checked_add(*size)) != Some(body.limit()) {
            return Err(malformed("has other bytes than its partitions add up to"));
        }
        let mut pieces = std::iter::from_fn(|| {
            let mut piece = vec![0; body.limit().min(PIECE_LEN as u64) as usize];
            (!piece.is_empty())
                .then(|| Ok::<_, Error>(body.read_exact(&mut piece).map(|()| Bytes::from(piece))?))
        });
        self.runtime.block_on(async {
            let yard = self.renew_app(id, lease).await?;
            let shuffle = yard.shuffle(shuffle, None, sizes.len() as u32).await?;
            // If the application has ended in between, nothing would ever remove this output.
            if yard.app_lifetime().await?.is_none() {
                shuffle.remove().await?;
                return Err(ErrorKind::NotFound.because("the application has ended"));
            }
            let committed = shuffle
                .write_sized(map, sizes.clone(), stream::iter(&mut pieces), lease.options.clone())
                .await?;
            // Each attempt at a map has its own id, so only a retry of the same upload may find an output.
            if committed.won
                || committed.sizes == sizes && equals_output(&yard, &shuffle, map, pieces).await?
            {
                return Ok(());
            }
            Err(ErrorKind::Conflict.because(format!("map {map} has another output already")))
        })
    }

    /// `None` unless the app is one of Spark's.
    async fn existing(&self, app: &App) -> Result<Option<BlockManager>> {
        let yard = self.yard.app(app)?;
        Ok(yard.app_lifetime().await?.map(|_| yard))
    }

    pub(crate) fn remove_shuffle(&self, id: &str, run_token: &str, shuffle: u32) -> Result<()> {
        self.runtime.block_on(async {
            let Some(yard) = self.existing(&build_app_name(id, run_token)?).await? else {
                return Ok(());
            };
            yard.remove_shuffle(shuffle).await.map(drop)
        })
    }

    pub(crate) fn end(&self, id: &str, run_token: &str) -> Result<()> {
        self.runtime.block_on(async {
            let Some(yard) = self.existing(&build_app_name(id, run_token)?).await? else {
                return Ok(());
            };
            yard.clear().await.map(drop)
        })
    }

    pub(crate) fn prefetch(&self, id: &str, run_token: &str) -> Result<Prefetch> {
        Ok(Prefetch {
            app: build_app_name(id, run_token)?,
            reader: None,
            left: 0,
            early: HashMap::default(),
        })
    }

    /// `later` are the blocks that the stream has after this one.
    pub(crate) fn locate(
        &self,
        prefetch: &mut Prefetch,
        block: Block,
        later: &BlockList,
    ) -> Result<Found> {
        let Block::Shuffle { shuffle, map, partitions } = block.clone() else {
            return Err(malformed("asks the plugin's outputs for a cached block"));
        };
        let (key, mut may_retry) = ((prefetch.app.clone(), shuffle), true);
        loop {
            let (cached, first) = (self.shuffles.get(&key), block.clone());
            let found = self.runtime.block_on(async {
                if prefetch.left == 0 {
                    let runs = window([first].into_iter().chain(later.clone()));
                    let shuffle = match cached.clone() {
                        Some(shuffle) => shuffle,
                        None => self.open(&key).await?,
                    };
                    prefetch.reader = Some(shuffle.read_runs(&runs).await.map_err(lost_for_good)?);
                    prefetch.left = runs.len();
                }
                prefetch.left -= 1;
                prefetch.take((map, partitions.start)).await
            });
            if found.is_err() || prefetch.left == 0 {
                (prefetch.reader, prefetch.left) = (None, 0);
                prefetch.early.clear();
            }
            match found {
                // It may have been removed and registered again, which can show at any point of a read.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && std::mem::take(&mut may_retry)
                        && cached.is_some() =>
                {
                    self.shuffles.remove(&key);
                }
                found => return found,
            }
        }
    }

    async fn open(&self, key @ (app, number): &(App, u32)) -> Result<Shuffle> {
        let gone = || {
            ErrorKind::NotFound
                .because(format!("application {app:?} has ended, or has uploaded nothing"))
        };
        let shuffle = self.existing(app).await?.ok_or_else(gone)?.open_shuffle(*number).await?;
        self.shuffles.insert(key.clone(), shuffle.clone());
        Ok(shuffle)
    }

    pub(crate) fn send(&self, Found(reader): Found, link: &mut Link) -> Result<()> {
        let Some(mut reader) = reader else { return Ok(()) };
        while reader.remaining() > 0 {
            link.send(&self.runtime.block_on(reader.next())?.unwrap_or_default())?;
        }
        Ok(())
    }
}

/// Whether `buffers`, whose total length is that of the map's stored partitions, have the same bytes.
async fn equals_output(
    yard: &BlockManager,
    shuffle: &Shuffle,
    map: u64,
    buffers: impl Iterator<Item = Result<Bytes>>,
) -> Result<bool> {
    let name = BlockId::map_output(shuffle.number(), map);
    let index_len = MapLayout::new(shuffle.partitions())?.index_len();
    let mut reader = yard.reader(&name, index_len..).await?.ok_or_else(|| {
        ErrorKind::Unavailable
            .because(format!("the output of map {map} was removed during its upload"))
    })?;
    let mut stored = Bytes::new();
    for uploaded in buffers {
        let mut uploaded = uploaded?;
        while !uploaded.is_empty() {
            if stored.is_empty() {
                let Some(next) = reader.next().await? else { return Ok(false) };
                stored = next;
            }
            let common_len = uploaded.len().min(stored.len());
            if uploaded.split_to(common_len) != stored.split_to(common_len) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Maps that are missing before a read has begun are those that the master has given up on. Closing the
/// connection for them would only use up the retries of the other streams on it.
fn lost_for_good(error: Error) -> Error {
    if error.missing_maps().is_empty() {
        error
    } else {
        ErrorKind::NotFound.because(error.message())
    }
}

/// The first blocks, for as long as their maps and first partitions tell them apart.
fn window(blocks: impl Iterator<Item = Block>) -> Vec<(u64, Range<u32>)> {
    let mut seen = HashSet::default();
    let runs = blocks.take(WINDOW).map_while(|block| match block {
        Block::Shuffle { map, partitions, .. } if seen.insert((map, partitions.start)) => {
            Some((map, partitions))
        }
        _ => None,
    });
    runs.collect()
}

impl Prefetch {
    async fn take(&mut self, wanted: (u64, u32)) -> Result<Found> {
        let reader = self.reader.as_mut().expect("there is a reader while blocks are left");
        while !self.early.contains_key(&wanted)
            && let Some(piece) = reader.next_reader().await?
        {
            self.early.insert((piece.map, piece.partition), piece.data);
        }
        Ok(Found(self.early.remove(&wanted)))
    }
}
