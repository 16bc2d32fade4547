//! Blocks of Rust values.
//!
//! At `MEMORY_ONLY` and `MEMORY_AND_DISK` an embedded manager keeps the values themselves. Everywhere
//! else they are bytes, which any worker can hold and none decodes.

mod frames;
mod live;
mod reader;
mod serializer;
mod shape;
mod skipped_fields;
mod squeeze;
mod unroll;

use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;

use blockyard_core::{
    BlockId, Compression, ErrorKind, PutOptions, PutResult, Result, Scope, TypeDescription,
};
use blockyard_worker::Last;
pub use get_size2::GetSize;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::frames::Framer;
pub use self::live::Values;
use self::live::{LiveRecords, heap_size};
pub use self::reader::RecordReader;
use self::serializer::Descriptions;
pub use self::serializer::{Postcard, Serializer};
pub(crate) use self::squeeze::Squeezer;
pub(crate) use self::unroll::Unroller;
pub use self::unroll::{Refused, Returned};
use crate::{BlockManager, Reader};

/// What the description of squeezed records starts with.
const SQUEEZED: &[u8] = b"squeezed ";

/// What a block can be made of.
pub trait Record: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Record for T {}

/// A manager's blocks, as records of type `T`. It comes from [`BlockManager::records`].
#[derive(Clone)]
pub struct Records<T, S = Postcard> {
    yard: BlockManager,
    pub(crate) serializer: S,
    compression: Compression,
    descriptions: Descriptions,
    record: PhantomData<fn() -> T>,
}

impl BlockManager {
    /// Puts and gets records of type `T`.
    pub fn records<T: Record>(&self) -> Records<T> {
        Records {
            yard: self.clone(),
            serializer: Postcard,
            compression: Compression::default(),
            descriptions: Descriptions::new::<T>(&Postcard),
            record: PhantomData,
        }
    }
}

impl<T, S> Records<T, S> {
    pub(crate) fn squeezed_description(&self) -> Result<TypeDescription> {
        TypeDescription::new([SQUEEZED, self.descriptions.current.clone()?.as_bytes()].concat())
    }

    pub(crate) fn options(&self, name: &str, options: PutOptions) -> Result<PutOptions> {
        let codec = options.codec.unwrap_or(self.compression.codec_for(&name.parse()?));
        Ok(PutOptions {
            len: None,
            ..options.with_codec(codec).with_type_description(self.descriptions.current.clone()?)
        })
    }
}

impl<T: Record, S: Serializer> Records<T, S> {
    /// The same records in another format.
    pub fn with_serializer<Other: Serializer>(self, serializer: Other) -> Records<T, Other> {
        let Self { yard, compression, record, .. } = self;
        let descriptions = Descriptions::new::<T>(&serializer);
        Records { yard, serializer, compression, descriptions, record }
    }

    /// Which kinds of block are compressed, where a put does not say. Reading needs no setting.
    pub fn with_compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Stores records that may not fit in memory. They are read once, and come back with the error if
    /// there is no room for them at a `MEMORY_ONLY` level.
    pub async fn put<I: IntoIterator<Item = T>>(
        &self,
        name: impl AsRef<str>,
        records: I,
        options: impl Into<PutOptions>,
    ) -> Result<PutResult, Refused<T, I::IntoIter, S>>
    where
        T: GetSize,
    {
        let mut source = records.into_iter();
        let mut unroller = match Unroller::begin(self, name.as_ref(), options.into(), true).await {
            Ok(unroller) => unroller,
            Err(error) => return Err(Refused::untouched(error, source)),
        };
        let stored = async {
            while unroller.take(&mut source) {
                unroller = unroller.flush().await?;
            }
            unroller.finish().await
        };
        stored.await.map_err(|failure| failure.with_rest(source))
    }

    /// Stores the bytes of records, at any level.
    pub async fn put_slice(
        &self,
        name: impl AsRef<str>,
        records: &[T],
        options: impl Into<PutOptions>,
    ) -> Result<PutResult> {
        let (mut unroller, mut source) =
            (Unroller::begin(self, name.as_ref(), options.into(), false).await?, records.iter());
        let stored = async {
            while unroller.serialize(&mut source) {
                unroller = unroller.flush().await?;
            }
            unroller.finish().await
        };
        stored.await.map_err(|failure| failure.with_rest(()).error)
    }

    /// Stores records and hands them back, whether or not that succeeds, as Spark's `returnValues`
    /// does. Live ones are shared with the store and not copied.
    pub async fn put_and_return(
        &self,
        name: impl AsRef<str>,
        mut records: Vec<T>,
        options: impl Into<PutOptions>,
    ) -> (Result<PutResult>, Values<T>)
    where
        T: GetSize,
    {
        records.shrink_to_fit();
        let (name, records, options) = (name.as_ref(), Arc::new(records), options.into());
        let stored = async {
            if !options.level.is_deserialized() || self.yard.worker().is_none() {
                return self.put_slice(name, &records, options).await;
            }
            let live = LiveRecords::measure(
                &records,
                records.iter().map(heap_size).sum(),
                &self.serializer,
            )?;
            self.yard
                .writer(name, self.options(name, options)?)
                .await?
                .finish_with(Last::Live(live))
                .await
        };
        let stored = stored.await;
        let pinned = self.get_live(name).filter(|stored| Arc::ptr_eq(&stored.records, &records));
        (stored, pinned.unwrap_or_else(|| Values::unpinned(records)))
    }

    fn get_live(&self, name: &str) -> Option<Values<T>> {
        let worker = self.yard.worker().filter(|_| self.yard.scope != Scope::Remote)?;
        Values::of::<S>(worker.get_live(self.yard.key(name))?)
    }

    /// The records of a block, one by one, or `None` if there is no such block. A block of another
    /// type or format is an error.
    pub async fn get(&self, name: impl AsRef<str>) -> Result<Option<RecordReader<T, S>>> {
        let name = name.as_ref();
        if let Some(values) = self.get_live(name) {
            return Ok(Some(RecordReader::live(values)));
        }
        let Some(reader) = self.yard.reader(name, ..).await? else { return Ok(None) };
        self.decode(reader, &self.yard.owned_key(name)?).map(Some)
    }

    /// The records in the bytes of `what`, if they are of this type.
    pub(crate) fn decode(&self, reader: Reader, what: &dyn Display) -> Result<RecordReader<T, S>> {
        let found = reader.type_description().as_bytes();
        let squeezed = found.strip_prefix(SQUEEZED);
        if !self.descriptions.accepts(squeezed.unwrap_or(found)) {
            let expected = self.descriptions.current.clone()?;
            let [found, expected] = [found, expected.as_bytes()]
                .map(|bytes| String::from_utf8_lossy(bytes).chars().take(200).collect::<String>());
            return Err(ErrorKind::Invalid.because(format!(
                "{what} does not hold records of type {}: it is described as {found:?}, and they as {expected:?}",
                serializer::short_name::<T>(),
            )));
        }
        let squeezed = squeezed.is_some();
        Ok(RecordReader::serialized(reader, &self.serializer, squeezed))
    }

    /// See [`BlockManager::broadcast`].
    pub async fn broadcast(
        &self,
        broadcast: u64,
        records: &[T],
        options: impl Into<PutOptions>,
    ) -> Result<()> {
        let options = self.options(BlockId::broadcast(broadcast).as_str(), options.into())?;
        self.yard
            .broadcast(broadcast, Framer::all(records, &self.serializer, |_| {})?, options)
            .await
    }

    /// See [`BlockManager::read_broadcast`].
    pub async fn read_broadcast(&self, broadcast: u64) -> Result<Option<Vec<T>>> {
        let Some(block) = self.yard.read_broadcast(broadcast).await? else { return Ok(None) };
        let records = self.decode(Reader(block.into()), &BlockId::broadcast(broadcast))?;
        records.collect().await.map(Some)
    }

    /// All the records of a block. Live ones are not copied.
    pub async fn get_all(&self, name: impl AsRef<str>) -> Result<Option<Values<T>>> {
        if let Some(values) = self.get_live(name.as_ref()) {
            return Ok(Some(values));
        }
        let Some(reader) = self.get(name).await? else { return Ok(None) };
        Ok(Some(Values::unpinned(Arc::new(reader.collect().await?))))
    }
}
