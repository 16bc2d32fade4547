//! Blocks of Arrow record batches, stored as an IPC stream.
//!
//! An array can refer to far more than its values: a slice shares its parent's buffers and dictionary,
//! and a null slot can cover any bytes. Batches are compacted before they are stored, so a block holds
//! none of that.

mod compact;
mod dictionary;
mod flat;
mod gather;
mod selection;

use std::iter::zip;

use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, Schema, SchemaRef};
use blockyard_core::{Error, ErrorKind, PutOptions, PutResult, Result, TypeDescription};
use bytes::Bytes;

use self::compact::compact_batches;
pub use self::compact::{compact_array, compact_table};
pub use self::dictionary::contains_dictionary;
use self::dictionary::{find_dictionaries, has_equal_dictionaries};
use crate::{BlockManager, Reader, Writer};

const DESCRIPTION: &str = "arrow ipc stream";
/// Batches that share dictionaries are compacted together until their rows are this many times the size
/// of the dictionaries. That bounds both the memory held and the share of repeated dictionaries.
const ROWS_TO_DICTIONARY_RATIO: usize = 4;

fn invalid(error: ArrowError) -> Error {
    ErrorKind::Invalid.because(error.to_string())
}

impl BlockManager {
    /// Stores batches, which may not fit in memory. They are compressed only if `options` say so.
    pub async fn put_batches(
        &self,
        name: impl AsRef<str>,
        schema: &Schema,
        batches: impl IntoIterator<Item = RecordBatch>,
        options: impl Into<PutOptions>,
    ) -> Result<PutResult> {
        let mut writer = self.batch_writer(name, schema, options).await?;
        for batch in batches {
            writer.write(&batch).await?;
        }
        writer.finish().await
    }

    /// Starts a put of batches.
    pub async fn batch_writer(
        &self,
        name: impl AsRef<str>,
        schema: &Schema,
        options: impl Into<PutOptions>,
    ) -> Result<BatchWriter> {
        let encoder = StreamWriter::try_new(Vec::new(), schema).map_err(invalid)?;
        let options = options.into().with_type_description(TypeDescription::new(DESCRIPTION)?);
        Ok(BatchWriter {
            encoder,
            schema: schema.clone(),
            pending: Vec::new(),
            pending_size: 0,
            writer: self.writer(name, options).await?,
        })
    }

    /// The batches of a block, or `None` if there is no such block. Those of an uncompressed block in
    /// this process's memory are not copied, and keep it pinned.
    pub async fn get_batches(&self, name: impl AsRef<str>) -> Result<Option<BatchReader>> {
        let Some(reader) = self.reader(&name, ..).await? else { return Ok(None) };
        if reader.type_description().as_bytes() != DESCRIPTION.as_bytes() {
            let key = self.owned_key(name.as_ref())?;
            return Err(ErrorKind::Invalid.because(format!("{key} does not hold Arrow batches")));
        }
        // A batch that lies in two pieces has to be copied, so what is in memory is one piece.
        let (piece, reader) = match reader.0.is_in_memory() {
            true => (reader.rest().await?.into_bytes(), None),
            false => (Bytes::new(), Some(reader)),
        };
        let mut batches =
            BatchReader { decoder: StreamDecoder::new(), piece: piece.into(), reader, first: None };
        // The schema is known once the first batch is, or the end.
        batches.first = batches.next().await?;
        batches
            .decoder
            .schema()
            .ok_or_else(|| ErrorKind::Invalid.because("the block has no schema"))?;
        Ok(Some(batches))
    }
}

/// A put of batches in progress. Dropping it leaves nothing.
pub struct BatchWriter {
    encoder: StreamWriter<Vec<u8>>,
    schema: Schema,
    /// Batches that have equal dictionaries and are not encoded yet.
    pending: Vec<RecordBatch>,
    /// Their size without the dictionaries.
    pending_size: usize,
    writer: Writer,
}

impl BatchWriter {
    /// Takes the next batch, which must have the block's fields.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        // The encoder does not check, and the bytes would be read as the wrong types.
        if batch.schema_ref().fields() != self.schema.fields() {
            let message = format!("a batch has the fields {}, not {}", batch.schema(), self.schema);
            return Err(ErrorKind::Invalid.because(message));
        }
        if let Some(previous) = self.pending.last()
            && !zip(previous.columns(), batch.columns())
                .all(|(left, right)| has_equal_dictionaries(left, right))
        {
            self.flush().await?;
        }
        let (mut size, mut dictionary_size) = (0, 0);
        for column in batch.columns().iter().map(Array::to_data) {
            size += column.get_slice_memory_size().map_err(invalid)?;
            for dictionary in find_dictionaries(&column) {
                dictionary_size += dictionary.get_slice_memory_size().map_err(invalid)?;
            }
        }
        self.pending.push(batch.clone());
        self.pending_size += size.saturating_sub(dictionary_size);
        if self.pending_size >= dictionary_size * ROWS_TO_DICTIONARY_RATIO {
            self.flush().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        for batch in compact_batches(&self.pending).map_err(invalid)? {
            self.encoder.write(&batch).map_err(invalid)?;
        }
        self.pending.clear();
        self.pending_size = 0;
        self.writer.write(std::mem::take(self.encoder.get_mut())).await
    }

    /// Stores the block.
    pub async fn finish(mut self) -> Result<PutResult> {
        self.flush().await?;
        let Self { encoder, mut writer, .. } = self;
        writer.write(encoder.into_inner().map_err(invalid)?).await?;
        // Even a small block goes into the store's own memory, which is aligned as Arrow needs.
        writer.pass_on_gathered().await?;
        writer.finish().await
    }
}

/// The batches of a block, decoded as they are asked for.
pub struct BatchReader {
    decoder: StreamDecoder,
    piece: Buffer,
    pub(crate) reader: Option<Reader>,
    first: Option<RecordBatch>,
}

impl BatchReader {
    /// The schema of all the batches.
    pub fn schema(&self) -> SchemaRef {
        self.decoder.schema().expect("it was read when the block was opened")
    }

    /// The next batch, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        while self.first.is_none() {
            if let Some(batch) = self.decoder.decode(&mut self.piece).map_err(invalid)? {
                return Ok(Some(batch));
            }
            let piece =
                if let Some(reader) = &mut self.reader { reader.next().await? } else { None };
            let Some(piece) = piece else {
                return self.decoder.finish().map(|()| None).map_err(invalid);
            };
            self.piece = piece.into();
        }
        Ok(self.first.take())
    }
}
