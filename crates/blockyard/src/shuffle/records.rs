//! A shuffle of Rust values. Writers compress them, so that they travel compressed too.

use std::ops::Range;

use blockyard_core::{BlockId, Codec, Error, ErrorKind, PutOptions, Result};
use futures_util::Stream;

use super::{Committed, MapWriter, Shuffle, ShuffleReader};
use crate::records::{Postcard, Record, RecordReader, Records, Serializer};

/// A shuffle whose partitions are records of type `T`. It comes from [`Shuffle::records`].
#[derive(Clone)]
pub struct RecordShuffle<T, S = Postcard> {
    shuffle: Shuffle,
    format: Records<T, S>,
}

impl Shuffle {
    /// Writes and reads records of type `T`.
    pub fn records<T: Record>(&self) -> RecordShuffle<T> {
        self.records_as(self.yard.records())
    }

    /// As [`Shuffle::records`], with the serializer and the compression of `format`.
    pub fn records_as<T, S>(&self, format: Records<T, S>) -> RecordShuffle<T, S> {
        RecordShuffle { shuffle: self.clone(), format }
    }
}

impl<T: Record, S: Serializer> RecordShuffle<T, S> {
    /// See [`Shuffle::writer`].
    pub fn writer(
        &self,
        map: u64,
        options: impl Into<PutOptions>,
    ) -> Result<RecordMapWriter<T, S>> {
        let name = BlockId::map_output(self.shuffle.number(), map);
        let options = self.format.options(name.as_str(), options.into())?;
        let (codec, description) = (options.codec, self.format.squeezed_description()?);
        let options = options.with_codec(Codec::None).with_type_description(description);
        let writer = MapWriter::new(&self.shuffle, map, options, codec)?;
        Ok(RecordMapWriter { writer, format: self.format.clone() })
    }

    /// Commits a map's output, given as records that each come with their partition.
    pub async fn write(
        &self,
        map: u64,
        records: impl IntoIterator<Item = (u32, T)>,
        options: impl Into<PutOptions>,
    ) -> Result<Committed> {
        let mut writer = self.writer(map, options)?;
        for (partition, record) in records {
            writer.write(partition, &record).await?;
        }
        writer.commit().await
    }

    /// See [`Shuffle::read`].
    pub async fn read(&self, partition: u32) -> Result<RecordShuffleReader<T, S>> {
        self.read_range(partition..partition.saturating_add(1)).await
    }

    /// See [`Shuffle::read_range`].
    pub async fn read_range(&self, partitions: Range<u32>) -> Result<RecordShuffleReader<T, S>> {
        let (pieces, format) = (self.shuffle.read_range(partitions).await?, self.format.clone());
        Ok(RecordShuffleReader { pieces, format, current: None, failure: None })
    }
}

/// A [`MapWriter`] for records.
pub struct RecordMapWriter<T, S = Postcard> {
    pub(crate) writer: MapWriter,
    format: Records<T, S>,
}

impl<T: Record, S: Serializer> RecordMapWriter<T, S> {
    /// Appends a record to a partition.
    #[inline]
    pub async fn write(&mut self, partition: u32, record: &T) -> Result<()> {
        if self.gather(partition, record)? {
            Box::pin(self.writer.make_room()).await?;
        }
        Ok(())
    }

    /// It says whether room has to be made now.
    #[inline]
    pub(crate) fn gather(&mut self, partition: u32, record: &T) -> Result<bool> {
        self.writer.gather(partition, |to| to.push(record, &self.format.serializer).map(drop))
    }

    /// See [`MapWriter::commit`].
    pub async fn commit(self) -> Result<Committed> {
        self.writer.commit().await
    }
}

/// The records of some partitions, piece after piece. Those of one map and partition keep their order.
/// It ends and fails as a [`ShuffleReader`] does, and its memory is bounded however large a piece is.
pub struct RecordShuffleReader<T, S = Postcard> {
    pieces: ShuffleReader,
    format: Records<T, S>,
    /// With its map.
    current: Option<(u64, RecordReader<T, S>)>,
    failure: Option<Error>,
}

impl<T: Record, S: Serializer> RecordShuffleReader<T, S> {
    /// The next record, or `None` after the last.
    #[inline]
    pub async fn next(&mut self) -> Result<Option<T>> {
        loop {
            match self.next_at_hand() {
                Some(record) => return record.map(Some),
                None if Box::pin(self.fetch()).await? => {}
                None => return Ok(None),
            }
        }
    }

    /// The next record, if that needs no waiting.
    #[inline]
    pub(crate) fn next_at_hand(&mut self) -> Option<Result<T>> {
        let record = self.current.as_mut()?.1.next_at_hand()?;
        Some(record.map_err(|error| self.failure.insert(error).clone()))
    }

    /// Gets more bytes, and says whether there were any.
    async fn fetch(&mut self) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.advance().await.inspect_err(|error| self.failure = Some(error.clone()))
    }

    async fn advance(&mut self) -> Result<bool> {
        if let Some((map, records)) = &mut self.current {
            match records.fetch().await {
                Ok(false) => self.current = None,
                Err(cause) if cause.kind() != ErrorKind::Invalid => {
                    return Err(self.pieces.lost(*map, cause));
                }
                more => return more,
            }
        }
        let Some(piece) = self.pieces.next_reader().await? else { return Ok(false) };
        let records =
            self.format.decode(piece.data, &format_args!("the output of map {}", piece.map))?;
        self.current = Some((piece.map, records));
        Ok(true)
    }

    /// The records as a stream, which ends after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<T>> {
        futures_util::stream::try_unfold(self, |mut reader| async {
            Ok(reader.next().await?.map(|record| (record, reader)))
        })
    }

    pub(crate) async fn settle(&mut self) {
        if let Some((_, records)) = &mut self.current {
            records.settle().await;
        }
        self.pieces.settle().await;
    }
}
