//! Shuffles for callers that have no async runtime.

use std::ops::Range;

use blockyard_core::{PutOptions, Result};
use bytes::Bytes;

use super::waiter::Waiter;
use super::{BlockManager, Reader, Records};
use crate::records::{Postcard, Record, Serializer};
use crate::shuffle::{self, Committed, Piece, PieceStatus};

const UNCOMMITTED: &str = "committing consumes the writer";

/// A [`shuffle::Shuffle`] whose calls block.
#[derive(Clone)]
pub struct Shuffle {
    shuffle: shuffle::Shuffle,
    waiter: Waiter,
}

impl BlockManager {
    /// See [`crate::BlockManager::shuffle`].
    pub fn shuffle(
        &self,
        shuffle: u32,
        maps: impl Into<Option<u64>>,
        partitions: u32,
    ) -> Result<Shuffle> {
        let shuffle = self.waiter.wait(self.manager.shuffle(shuffle, maps, partitions))?;
        Ok(Shuffle { shuffle, waiter: self.waiter.clone() })
    }

    /// See [`crate::BlockManager::open_shuffle`].
    pub fn open_shuffle(&self, shuffle: u32) -> Result<Shuffle> {
        let shuffle = self.waiter.wait(self.manager.open_shuffle(shuffle))?;
        Ok(Shuffle { shuffle, waiter: self.waiter.clone() })
    }
}

/// Writes the blocking form of a shuffle's methods: those that wait, and those that give another.
macro_rules! delegate {
    (
        $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*
        ---
        $(fn $with:ident($setting:ident: $setting_type:ty);)*
    ) => {
        $(
            #[doc = concat!("See [`shuffle::Shuffle::", stringify!($name), "`].")]
            pub fn $name(&self, $($argument: $type),*) -> Result<$result> {
                self.waiter.wait(self.shuffle.$name($($argument),*))
            }
        )*
        $(
            #[doc = concat!("See [`shuffle::Shuffle::", stringify!($with), "`].")]
            pub fn $with(&self, $setting: $setting_type) -> Self {
                Self { shuffle: self.shuffle.$with($setting), waiter: self.waiter.clone() }
            }
        )*
    };
}

impl Shuffle {
    delegate! {
        fn write(map: u64, partitions: impl IntoIterator<Item: Into<Bytes>>, options: impl Into<PutOptions>) -> Committed;
        fn stat(partitions: Range<u32>) -> Vec<PieceStatus>;
        fn missing_maps() -> Vec<u64>;
        fn epoch() -> u64;
        fn remove_map(map: u64) -> bool;
        fn remove() -> u64;
        ---
        fn with_maps(maps: impl IntoIterator<Item = u64>);
        fn with_max_bytes_in_flight(bytes: u64);
        fn with_max_pieces_per_worker(pieces: usize);
        fn with_write_buffer(bytes: usize);
    }

    /// See [`shuffle::Shuffle::maps`].
    pub fn maps(&self) -> Option<u64> {
        self.shuffle.maps()
    }

    /// See [`shuffle::Shuffle::partitions`].
    pub fn partitions(&self) -> u32 {
        self.shuffle.partitions()
    }

    /// See [`shuffle::Shuffle::writer`].
    pub fn writer(&self, map: u64, options: impl Into<PutOptions>) -> Result<MapWriter> {
        Ok(MapWriter {
            writer: Some(self.shuffle.writer(map, options)?),
            waiter: self.waiter.clone(),
        })
    }

    /// See [`shuffle::Shuffle::read`].
    pub fn read(&self, partition: u32) -> Result<Pieces> {
        self.read_range(partition..partition.saturating_add(1))
    }

    /// See [`shuffle::Shuffle::read_range`].
    pub fn read_range(&self, partitions: Range<u32>) -> Result<Pieces> {
        let reader = self.waiter.wait(self.shuffle.read_range(partitions))?;
        Ok(Pieces { reader, waiter: self.waiter.clone(), failed: false })
    }

    /// See [`shuffle::Shuffle::records`].
    pub fn records<T: Record>(&self) -> RecordShuffle<T> {
        RecordShuffle { shuffle: self.shuffle.records(), waiter: self.waiter.clone() }
    }

    /// See [`shuffle::Shuffle::records_as`].
    pub fn records_as<T, S>(&self, format: Records<T, S>) -> RecordShuffle<T, S> {
        RecordShuffle {
            shuffle: self.shuffle.records_as(format.records),
            waiter: self.waiter.clone(),
        }
    }
}

/// A [`shuffle::MapWriter`] whose calls block.
pub struct MapWriter {
    /// Taken only by `commit`.
    writer: Option<shuffle::MapWriter>,
    waiter: Waiter,
}

impl MapWriter {
    /// Appends a copy of `bytes` to a partition.
    pub fn write(&mut self, partition: u32, mut bytes: &[u8]) -> Result<()> {
        let writer = self.writer.as_mut().expect(UNCOMMITTED);
        while writer.write_some(partition, &mut bytes)? {
            self.waiter.wait(writer.make_room())?;
        }
        Ok(())
    }

    /// See [`shuffle::MapWriter::commit`].
    pub fn commit(mut self) -> Result<Committed> {
        self.waiter.wait(self.writer.take().expect(UNCOMMITTED).commit())
    }
}

impl Drop for MapWriter {
    fn drop(&mut self) {
        self.writer.iter_mut().for_each(|writer| self.waiter.wait_in_drop(writer.settle()));
    }
}

/// A [`shuffle::ShuffleReader`] as an iterator, which ends after an error.
pub struct Pieces {
    reader: shuffle::ShuffleReader,
    waiter: Waiter,
    failed: bool,
}

impl Pieces {
    /// See [`shuffle::ShuffleReader::next_reader`].
    pub fn next_reader(&mut self) -> Result<Option<Piece<Reader>>> {
        let piece = self.waiter.wait(self.reader.next_reader())?;
        Ok(piece.map(|Piece { map, partition, data }| Piece {
            map,
            partition,
            data: Reader::new(data, &self.waiter),
        }))
    }
}

impl Iterator for Pieces {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        if self.failed {
            return None;
        }
        let next = self.reader.next_at_hand().map(Ok);
        next.or_else(|| {
            self.waiter.wait(self.reader.next()).inspect_err(|_| self.failed = true).transpose()
        })
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        self.waiter.wait_in_drop(self.reader.settle());
    }
}

/// A [`shuffle::RecordShuffle`] whose calls block. A source of records may use the manager itself.
#[derive(Clone)]
pub struct RecordShuffle<T, S = Postcard> {
    shuffle: shuffle::RecordShuffle<T, S>,
    waiter: Waiter,
}

impl<T: Record, S: Serializer> RecordShuffle<T, S> {
    /// See [`shuffle::RecordShuffle::writer`].
    pub fn writer(
        &self,
        map: u64,
        options: impl Into<PutOptions>,
    ) -> Result<RecordMapWriter<T, S>> {
        let writer = Some(self.shuffle.writer(map, options)?);
        Ok(RecordMapWriter { writer, waiter: self.waiter.clone() })
    }

    /// See [`shuffle::RecordShuffle::write`].
    pub fn write(
        &self,
        map: u64,
        records: impl IntoIterator<Item = (u32, T)>,
        options: impl Into<PutOptions>,
    ) -> Result<Committed> {
        let mut writer = self.writer(map, options)?;
        records.into_iter().try_for_each(|(partition, record)| writer.write(partition, &record))?;
        writer.commit()
    }

    /// See [`shuffle::RecordShuffle::read`].
    pub fn read(&self, partition: u32) -> Result<ShuffledRecords<T, S>> {
        self.read_range(partition..partition.saturating_add(1))
    }

    /// See [`shuffle::RecordShuffle::read_range`].
    pub fn read_range(&self, partitions: Range<u32>) -> Result<ShuffledRecords<T, S>> {
        let reader = self.waiter.wait(self.shuffle.read_range(partitions))?;
        Ok(ShuffledRecords { reader, waiter: self.waiter.clone(), failed: false })
    }
}

/// A [`shuffle::RecordMapWriter`] whose calls block.
pub struct RecordMapWriter<T, S = Postcard> {
    /// Taken only by `commit`.
    writer: Option<shuffle::RecordMapWriter<T, S>>,
    waiter: Waiter,
}

impl<T: Record, S: Serializer> RecordMapWriter<T, S> {
    /// Appends a record to a partition.
    #[inline]
    pub fn write(&mut self, partition: u32, record: &T) -> Result<()> {
        let records = self.writer.as_mut().expect(UNCOMMITTED);
        if records.gather(partition, record)? {
            self.waiter.wait(records.writer.make_room())?;
        }
        Ok(())
    }

    /// See [`shuffle::MapWriter::commit`].
    pub fn commit(mut self) -> Result<Committed> {
        self.waiter.wait(self.writer.take().expect(UNCOMMITTED).commit())
    }
}

impl<T, S> Drop for RecordMapWriter<T, S> {
    fn drop(&mut self) {
        self.writer.iter_mut().for_each(|it| self.waiter.wait_in_drop(it.writer.settle()));
    }
}

/// A [`shuffle::RecordShuffleReader`] as an iterator, which ends after an error.
pub struct ShuffledRecords<T: Record, S: Serializer = Postcard> {
    reader: shuffle::RecordShuffleReader<T, S>,
    waiter: Waiter,
    failed: bool,
}

impl<T: Record, S: Serializer> Iterator for ShuffledRecords<T, S> {
    type Item = Result<T>;

    #[inline]
    fn next(&mut self) -> Option<Result<T>> {
        if self.failed {
            return None;
        }
        let next = self.reader.next_at_hand();
        next.or_else(|| self.waiter.wait(self.reader.next()).transpose())
            .inspect(|it| self.failed = it.is_err())
    }
}

impl<T: Record, S: Serializer> Drop for ShuffledRecords<T, S> {
    fn drop(&mut self) {
        self.waiter.wait_in_drop(self.reader.settle());
    }
}
