//! Arrow batches for callers that have no async runtime.

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, Schema, SchemaRef};
use blockyard_core::{PutOptions, PutResult, Result};

use super::BlockManager;
use super::waiter::Waiter;
use crate::BatchReader;

impl BlockManager {
    /// See [`crate::BlockManager::put_batches`].
    pub fn put_batches(
        &self,
        name: impl AsRef<str>,
        schema: &Schema,
        batches: impl IntoIterator<Item = RecordBatch>,
        options: impl Into<PutOptions>,
    ) -> Result<PutResult> {
        let mut writer = self.waiter.wait(self.manager.batch_writer(name, schema, options))?;
        for batch in batches {
            self.waiter.wait(writer.write(&batch))?;
        }
        self.waiter.wait(writer.finish())
    }

    /// See [`crate::BlockManager::get_batches`]. Failures come as [`ArrowError::ExternalError`].
    pub fn get_batches(
        &self,
        name: impl AsRef<str>,
    ) -> Result<Option<Box<dyn RecordBatchReader + Send>>> {
        let reader = self.waiter.wait(self.manager.get_batches(name))?;
        Ok(reader.map(|reader| Box::new(Batches { reader, waiter: self.waiter.clone() }) as _))
    }
}

struct Batches {
    reader: BatchReader,
    waiter: Waiter,
}

impl Iterator for Batches {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.waiter
            .wait(self.reader.next())
            .map_err(|it| ArrowError::ExternalError(it.into()))
            .transpose()
    }
}

impl RecordBatchReader for Batches {
    fn schema(&self) -> SchemaRef {
        self.reader.schema()
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        if let Some(reader) = &mut self.reader.reader {
            self.waiter.wait_in_drop(reader.0.settle());
        }
    }
}
