//! Compacting arrays, batches and tables.

use std::collections::BTreeSet;
use std::iter::zip;
use std::slice;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array, new_empty_array};
use arrow_schema::{ArrowError, Field, SchemaRef};

use super::dictionary::{contains_dictionary, has_equal_dictionaries};
use super::gather::Gatherer;

type Result<T> = std::result::Result<T, ArrowError>;

/// An array with the same values that refers to no other data once it is written as IPC. Buffers that
/// are compact already are not copied.
pub fn compact_array(field: &Field, array: &ArrayRef) -> Result<ArrayRef> {
    Gatherer::default().concatenate(field, slice::from_ref(array)).map(make_array)
}

/// Compact batches for a table of `row_count` rows, given the chunks of each of its `columns`.
///
/// The batches do not depend on the chunks' lengths. There is one batch, unless a dictionary changes
/// between chunks or offsets would overflow.
pub fn compact_table(
    schema: &SchemaRef,
    columns: &[Vec<ArrayRef>],
    row_count: usize,
) -> Result<Vec<RecordBatch>> {
    let has_row_count =
        |chunks: &Vec<ArrayRef>| chunks.iter().map(Array::len).sum::<usize>() == row_count;
    if columns.len() != schema.fields().len() || !columns.iter().all(has_row_count) {
        let message = format!("columns needs {row_count} rows for each field of the schema");
        return Err(ArrowError::InvalidArgumentError(message));
    }
    let mut batch_ends = BTreeSet::from([row_count]);
    for chunks in columns {
        let chunks = Vec::from_iter(chunks.iter().filter(|chunk| !chunk.is_empty()));
        let mut end = 0;
        for group in chunks.chunk_by(|left, right| has_equal_dictionaries(left, right)) {
            end += group.iter().map(|chunk| chunk.len()).sum::<usize>();
            batch_ends.insert(end);
        }
    }
    loop {
        let starts = [0].into_iter().chain(batch_ends.iter().copied());
        let ranges = Vec::from_iter(zip(starts, &batch_ends).map(|(start, &end)| start..end));
        let lens = Vec::from_iter(ranges.iter().map(ExactSizeIterator::len));
        let pieces =
            zip(schema.fields(), columns).map(|(field, chunks)| split(field, chunks, &lens));
        match compact_pieces(schema, pieces, &lens) {
            Err(ArrowError::OffsetOverflowError(_)) if lens.iter().any(|&len| len > 1) => {
                batch_ends.extend(ranges.iter().map(|range| range.start + range.len().div_ceil(2)));
            }
            result => return result,
        }
    }
}

/// One compact batch for each of `batches`. Those that share a dictionary still do.
pub(super) fn compact_batches(batches: &[RecordBatch]) -> Result<Vec<RecordBatch>> {
    let Some(first) = batches.first() else { return Ok(Vec::new()) };
    let pieces = (0..first.num_columns())
        .map(|index| batches.iter().map(|batch| vec![batch.column(index).clone()]).collect());
    let lens = Vec::from_iter(batches.iter().map(RecordBatch::num_rows));
    compact_pieces(first.schema_ref(), pieces, &lens)
}

/// The slices of `chunks` that make up each batch, at least one for each.
fn split(field: &Field, chunks: &[ArrayRef], batch_lens: &[usize]) -> Vec<Vec<ArrayRef>> {
    if batch_lens == [0] {
        let chunk = chunks.first().cloned().unwrap_or_else(|| new_empty_array(field.data_type()));
        return vec![vec![chunk]];
    }
    let mut batches = vec![Vec::new(); batch_lens.len()];
    let (mut batch, mut filled) = (0, 0);
    for chunk in chunks {
        let mut offset = 0;
        while offset < chunk.len() {
            let len = (chunk.len() - offset).min(batch_lens[batch] - filled);
            batches[batch].push(chunk.slice(offset, len));
            offset += len;
            filled += len;
            if filled == batch_lens[batch] {
                (batch, filled) = (batch + 1, 0);
            }
        }
    }
    batches
}

/// `columns` has, for each field and each batch, the arrays to concatenate.
fn compact_pieces(
    schema: &SchemaRef,
    columns: impl Iterator<Item = Vec<Vec<ArrayRef>>>,
    batch_lens: &[usize],
) -> Result<Vec<RecordBatch>> {
    let mut batches = vec![Vec::new(); batch_lens.len()];
    for (field, pieces) in zip(schema.fields(), columns) {
        let arrays = compact_column(field, &pieces).map_err(|error| match error {
            ArrowError::OffsetOverflowError(_) => error,
            _ => ArrowError::InvalidArgumentError(format!("column {:?}: {error}", field.name())),
        })?;
        zip(&mut batches, arrays).for_each(|(batch, array)| batch.push(array));
    }
    let batches = zip(batches, batch_lens).map(|(arrays, &len)| {
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        RecordBatch::try_new_with_options(Arc::clone(schema), arrays, &options)
    });
    batches.collect()
}

fn compact_column(field: &Field, batches: &[Vec<ArrayRef>]) -> Result<Vec<ArrayRef>> {
    let mut arrays = Vec::with_capacity(batches.len());
    for group in batches.chunk_by(|left, right| has_equal_dictionaries(&left[0], &right[0])) {
        let mut gatherer = Gatherer::default();
        if group.len() > 1 && contains_dictionary(field.data_type()) {
            group.iter().try_for_each(|pieces| gatherer.mark_used(field, pieces))?;
        }
        for pieces in group {
            arrays.push(make_array(gatherer.concatenate(field, pieces)?));
        }
    }
    Ok(arrays)
}
