//! An all-to-all exchange: each map writes a value for each partition, and each reader gets one
//! partition of all maps.
//!
//! A map's output is one block, so it tiers, replicates, repairs and drains as any other does.

mod fetcher;
mod reader;
mod records;
mod resolver;
mod spill;
mod tracker;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use blockyard_core::{BlockId, ErrorKind, MapLayout, PutOptions, Result};
use blockyard_net::messages::{OpenShuffle, RegisteredShuffle, Shape, ShuffleId};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use self::fetcher::{Aim, Fetcher};
pub use self::reader::{Piece, PieceStatus, ShuffleReader};
pub use self::records::{RecordMapWriter, RecordShuffle, RecordShuffleReader};
pub(crate) use self::tracker::LocationCache;
pub use self::writer::{Committed, MapWriter};
use crate::BlockManager;

/// A registered shuffle. It comes from [`BlockManager::shuffle`], and clones are cheap.
#[derive(Clone)]
pub struct Shuffle {
    yard: BlockManager,
    registration: Arc<RegisteredShuffle>,
    layout: MapLayout,
    /// The maps that readers take, in place of all those that are counted.
    chosen_maps: Option<Arc<[u64]>>,
    max_bytes_in_flight: u64,
    max_pieces_per_worker: usize,
    write_buffer: usize,
}

impl BlockManager {
    /// Registers a shuffle, or opens it if it is registered with the same counts.
    ///
    /// The maps are numbered from 0. With `None` for their count they may have any ids, which readers
    /// then give to [`Shuffle::with_maps`].
    pub async fn shuffle(
        &self,
        shuffle: u32,
        maps: impl Into<Option<u64>>,
        partitions: u32,
    ) -> Result<Shuffle> {
        Shuffle::open(self, shuffle, Some(Shape { partitions, maps: maps.into() })).await
    }

    /// Opens a registered shuffle. It is an error if there is none.
    pub async fn open_shuffle(&self, shuffle: u32) -> Result<Shuffle> {
        Shuffle::open(self, shuffle, None).await
    }
}

impl Shuffle {
    async fn open(yard: &BlockManager, number: u32, shape: Option<Shape>) -> Result<Self> {
        let shuffle = ShuffleId::new(&yard.app, number);
        let registration = yard.ask(OpenShuffle { shuffle, shape }).await?;
        let budget = yard.own_usage().map_or(u64::MAX, |(_, usage)| usage.memory_limit);
        Ok(Self {
            yard: yard.scope(Default::default()),
            layout: registration.shape.layout()?,
            registration: Arc::new(registration),
            chosen_maps: None,
            max_bytes_in_flight: 48 << 20,
            max_pieces_per_worker: usize::MAX,
            write_buffer: (64 << 20).min(budget / 8) as usize,
        })
    }

    fn id(&self) -> &ShuffleId {
        &self.registration.shuffle
    }

    /// Fails if the shuffle has been removed, even if another has its id by now.
    async fn check_registered(&self) -> Result<()> {
        let now = self.yard.ask(OpenShuffle { shuffle: self.id().clone(), shape: None }).await?;
        if now.number == self.registration.number { Ok(()) } else { Err(self.id().unknown()) }
    }

    /// Its id.
    pub fn number(&self) -> u32 {
        self.id().number
    }

    /// What tells it from an earlier or later shuffle with the same id.
    pub fn registration(&self) -> u64 {
        self.registration.number
    }

    /// How many maps it was registered with.
    pub fn maps(&self) -> Option<u64> {
        self.registration.shape.maps
    }

    /// How many partitions each map has.
    pub fn partitions(&self) -> u32 {
        self.layout.partitions()
    }

    /// The same shuffle, with readers that take exactly these maps.
    pub fn with_maps(&self, maps: impl IntoIterator<Item = u64>) -> Self {
        let mut maps = Vec::from_iter(maps);
        maps.sort_unstable();
        maps.dedup();
        Self { chosen_maps: Some(maps.into()), ..self.clone() }
    }

    /// The most that one reader has asked for and not handed over. The default is 48 MiB. A larger
    /// piece is fetched when nothing else is in flight.
    pub fn with_max_bytes_in_flight(&self, bytes: u64) -> Self {
        Self { max_bytes_in_flight: bytes.max(1), ..self.clone() }
    }

    /// The most pieces that one reader asks of one worker at a time. By default there is no limit.
    pub fn with_max_pieces_per_worker(&self, pieces: usize) -> Self {
        Self { max_pieces_per_worker: pieces.max(1), ..self.clone() }
    }

    /// The most that a [`MapWriter`] gathers before it spills to its worker's disk. The default is
    /// 64 MiB. An embedded manager lends it as working memory, by default an eighth of its budget at most.
    pub fn with_write_buffer(&self, bytes: usize) -> Self {
        Self { write_buffer: bytes, ..self.clone() }
    }

    /// The maps that a reader needs.
    fn needed_maps(&self) -> Result<impl Iterator<Item = u64>> {
        let counted = match (&self.chosen_maps, self.maps()) {
            (Some(_), _) => 0,
            (None, Some(count)) => count,
            (None, None) => {
                return Err(ErrorKind::Invalid.because(format!(
                    "{} has no count of maps, so a reader must name them",
                    self.id()
                )));
            }
        };
        Ok(self.chosen_maps.iter().flat_map(|maps| maps.iter().copied()).chain(0..counted))
    }

    fn check_map(&self, map: u64) -> Result<()> {
        match self.maps().filter(|&count| map >= count) {
            None => Ok(()),
            Some(count) => Err(ErrorKind::Invalid.because(format!(
                "{} has {count} maps, numbered from 0, and so no map {map}; for other ids, register \
                 it without a count",
                self.id()
            ))),
        }
    }

    /// Commits a map's output, given as one value for each partition.
    pub async fn write(
        &self,
        map: u64,
        partitions: impl IntoIterator<Item: Into<Bytes>>,
        options: impl Into<PutOptions>,
    ) -> Result<Committed> {
        let parts = Vec::<Bytes>::from_iter(partitions.into_iter().map(Into::into));
        let sizes = parts.iter().map(|part| part.len() as u64).collect();
        self.write_sized(map, sizes, stream::iter(parts).map(Ok), options).await
    }

    /// Commits a map's output, given as the partitions' sizes and a stream of all their bytes in order.
    /// If an earlier attempt has won, the stream is not read.
    pub async fn write_sized(
        &self,
        map: u64,
        sizes: Vec<u64>,
        bytes: impl Stream<Item = Result<Bytes>>,
        options: impl Into<PutOptions>,
    ) -> Result<Committed> {
        writer::commit(self, map, options.into(), sizes, bytes).await
    }

    /// Starts a map's output, whose partitions come in any order and may not fit in memory.
    pub fn writer(&self, map: u64, options: impl Into<PutOptions>) -> Result<MapWriter> {
        MapWriter::new(self, map, options.into(), None)
    }

    /// Reads one partition of all maps. It fails at once if an output is known to be missing.
    pub async fn read(&self, partition: u32) -> Result<ShuffleReader> {
        self.read_range(partition..partition.saturating_add(1)).await
    }

    /// Reads a run of partitions, which is much faster than reading each of many small ones.
    pub async fn read_range(&self, partitions: Range<u32>) -> Result<ShuffleReader> {
        Ok(ShuffleReader::new(Fetcher::of_all_maps(self, partitions, Aim::Pieces).await?))
    }

    /// Reads runs of partitions of the given maps. Each run comes as one piece, under its first partition.
    pub async fn read_runs(&self, runs: &[(u64, Range<u32>)]) -> Result<ShuffleReader> {
        Ok(ShuffleReader::new(Fetcher::new(self, runs.iter().cloned(), Aim::Runs).await?))
    }

    /// The size and the holders of each piece of these partitions that is not empty, sorted by map and
    /// partition.
    pub async fn stat(&self, partitions: Range<u32>) -> Result<Vec<PieceStatus>> {
        reader::stat(self, partitions).await
    }

    /// The maps that have no output, or none but on lost workers.
    pub async fn missing_maps(&self) -> Result<Vec<u64>> {
        let (outputs, _) = self.locate().await?;
        Ok(self.needed_maps()?.filter(|&map| outputs.get(map).is_none_or(|it| it.lost)).collect())
    }

    /// A number that rises whenever the outputs or their holders may have changed.
    pub async fn epoch(&self) -> Result<u64> {
        Ok(self.locate().await?.0.epoch)
    }

    /// Removes a map's output, so that another attempt can commit, and says whether there was one.
    pub async fn remove_map(&self, map: u64) -> Result<bool> {
        self.yard.remove(BlockId::map_output(self.number(), map)).await
    }

    /// Removes the registration and all outputs everywhere, and says how many blocks there were.
    pub async fn remove(&self) -> Result<u64> {
        self.yard.remove_shuffle(self.number()).await
    }
}

impl std::fmt::Debug for Shuffle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} with {}", self.id(), self.registration.shape)
    }
}
