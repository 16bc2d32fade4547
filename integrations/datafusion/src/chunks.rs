//! Cutting a stream of batches into chunks: the runs of rows that are stored and read together.

use std::iter::zip;

use blockyard::arrow::{compact_array, contains_dictionary};
use datafusion::arrow::array::{Array, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::BatchCoalescer;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures_util::TryStreamExt;

pub(crate) struct Chunks {
    source: SendableRecordBatchStream,
    /// Each stored batch costs every later scan a little, so small ones are joined.
    batches: BatchCoalescer,
    chunk_len: usize,
    memory: MemoryReservation,
    ended: bool,
}

impl Chunks {
    pub(crate) fn new(
        source: SendableRecordBatchStream,
        chunk_len: usize,
        task: &TaskContext,
    ) -> Self {
        let rows = task.session_config().batch_size();
        let schema = source.schema();
        // Joining batches joins their dictionaries, which may then have more values than keys.
        let has_dictionary =
            schema.fields().iter().any(|field| contains_dictionary(field.data_type()));
        let max_joined_rows = if has_dictionary { 0 } else { rows / 2 };
        let batches = BatchCoalescer::new(schema, rows);
        let batches = batches.with_biggest_coalesce_batch_size(Some(max_joined_rows));
        let memory = MemoryConsumer::new("blockyard chunk").register(task.memory_pool());
        Self { source, batches, chunk_len, memory, ended: false }
    }

    /// The batches of the next chunk, none of which is empty.
    pub(crate) async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>> {
        self.memory.free();
        let mut len = 0;
        while len < self.chunk_len && !self.ended {
            let Some(batch) = self.source.try_next().await? else {
                self.ended = true;
                break;
            };
            if batch.num_rows() > 0 {
                let batch = compact_batch(batch)?;
                let sizes = batch.columns().iter().map(|it| it.to_data().get_slice_memory_size());
                // Rows count for something even if there is no column.
                let size = sizes.sum::<Result<usize, _>>()?.max(1);
                self.memory.grow(size);
                len += size;
                self.batches.push_batch(batch)?;
            }
        }
        self.batches.finish_buffered_batch()?;
        let batches = Vec::from_iter(std::iter::from_fn(|| self.batches.next_completed_batch()));
        Ok(Some(batches).filter(|batches| !batches.is_empty()))
    }
}

/// Views of strings often point into whole pages of a file, which a chunk should neither hold nor count.
/// Dictionaries are left for the put, which compacts those of all the chunk's batches together.
fn compact_batch(batch: RecordBatch) -> Result<RecordBatch> {
    let (schema, arrays, row_count) = batch.into_parts();
    let arrays = zip(schema.fields(), arrays).map(|(field, array)| {
        if contains_dictionary(field.data_type()) {
            Ok(array)
        } else {
            compact_array(field, &array)
        }
    });
    let arrays = arrays.collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(row_count));
    Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
}
