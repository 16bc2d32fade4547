//! Gathering the buffers of arrays that have no children. A buffer that is compact already is not copied.

use std::collections::HashSet;

use arrow_array::builder::GenericByteViewBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{ByteArrayType, ByteViewType};
use arrow_array::{Array, ArrayRef, GenericByteViewArray, OffsetSizeTrait};
use arrow_buffer::{BooleanBufferBuilder, Buffer, MutableBuffer, NullBuffer, NullBufferBuilder};
use arrow_data::{ArrayData, MAX_INLINE_VIEW_LEN};
use arrow_schema::{ArrowError, Field};

use super::selection::{Segment, Selection};

/// A view array that has a value of this length stores each distinct value once.
const LONG_VALUE_LEN: usize = 256;
/// So does one that has this many repeats in a sample of its values.
const MIN_SAMPLED_REPEATS: usize = 4;

pub(super) fn gather_nulls(
    field: &Field,
    sources: &[ArrayRef],
    selection: &Selection,
) -> Option<NullBuffer> {
    let mut builder = NullBufferBuilder::new(selection.len());
    for &Segment { start, len } in selection.segments() {
        match start.map(|row| sources[row.source].nulls().map(|nulls| nulls.slice(row.index, len)))
        {
            Some(Some(nulls)) => builder.append_buffer(&nulls),
            None if field.is_nullable() => builder.append_n_nulls(len),
            _ => builder.append_n_non_nulls(len),
        }
    }
    builder.finish().filter(|nulls| nulls.null_count() > 0)
}

pub(super) fn gather_booleans(sources: &[ArrayRef], selection: &Selection) -> Buffer {
    let mut builder = BooleanBufferBuilder::new(selection.len());
    for &Segment { start, len } in selection.segments() {
        match start {
            Some(row) => builder
                .append_buffer(&sources[row.source].as_boolean().values().slice(row.index, len)),
            None => builder.append_n(len, false),
        }
    }
    builder.finish().into_inner()
}

/// The selected items of `buffers`, each of `width` bytes. Placeholders are zero.
fn gather_items(buffers: &[Buffer], selection: &Selection, width: usize) -> Buffer {
    if let Some(row) = selection.as_contiguous() {
        return buffers[row.source].slice_with_length(row.index * width, selection.len() * width);
    }
    let mut items = MutableBuffer::new(selection.len() * width);
    for &Segment { start, len } in selection.segments() {
        match start {
            Some(row) => {
                items.extend_from_slice(&buffers[row.source][row.index * width..][..len * width]);
            }
            None => items.resize(items.len() + len * width, 0),
        }
    }
    items.into()
}

/// The values of a fixed-width array, with zeros in its null slots.
pub(super) fn gather_fixed_width(
    sources: &[ArrayRef],
    selection: &Selection,
    nulls: Option<&NullBuffer>,
    width: usize,
) -> Buffer {
    let buffers = sources.iter().map(Array::to_data);
    let buffers =
        Vec::from_iter(buffers.map(|data| data.buffers()[0].slice(data.offset() * width)));
    let items = gather_items(&buffers, selection, width);
    let Some(null_slots) = nulls.map(|nulls| !nulls.inner()) else { return items };
    let byte_ranges = || null_slots.set_slices().map(|(start, end)| start * width..end * width);
    if byte_ranges().all(|range| items[range].iter().all(|&byte| byte == 0)) {
        return items;
    }
    let mut cleared = MutableBuffer::new(items.len());
    cleared.extend_from_slice(&items);
    byte_ranges().for_each(|range| cleared[range].fill(0));
    cleared.into()
}

pub(super) fn to_offset<O: arrow_buffer::ArrowNativeType>(value: usize) -> Result<O, ArrowError> {
    O::from_usize(value).ok_or(ArrowError::OffsetOverflowError(value))
}

/// The offsets of the selected variable-length rows, from 0, and the selection of their items.
pub(super) fn gather_offsets<O: OffsetSizeTrait>(
    sources: &[&[O]],
    selection: &Selection,
) -> Result<(Buffer, Selection), ArrowError> {
    let mut offsets = Vec::with_capacity(selection.len() + 1);
    let mut items = Selection::default();
    offsets.push(O::usize_as(0));
    for &Segment { start, len } in selection.segments() {
        let base = O::usize_as(items.len());
        let Some(row) = start else {
            offsets.resize(offsets.len() + len, base);
            continue;
        };
        let source = &sources[row.source][row.index..=row.index + len];
        items
            .push(Some(row.with_index(source[0].as_usize())), (source[len] - source[0]).as_usize());
        to_offset::<O>(items.len())?;
        offsets.extend(source[1..].iter().map(|&offset| offset - source[0] + base));
    }
    Ok((Buffer::from_vec(offsets), items))
}

/// The offsets and the bytes of a string or binary array.
pub(super) fn gather_bytes<T: ByteArrayType>(
    sources: &[ArrayRef],
    selection: &Selection,
) -> Result<Vec<Buffer>, ArrowError> {
    let arrays = sources.iter().map(|source| source.as_bytes::<T>());
    let offsets = Vec::from_iter(arrays.clone().map(|array| array.value_offsets()));
    let values = Vec::from_iter(arrays.map(|array| array.values().clone()));
    let (offsets, bytes) = gather_offsets(&offsets, selection)?;
    Ok(vec![offsets, gather_items(&values, &bytes, 1)])
}

pub(super) fn gather_views<T: ByteViewType>(
    sources: &[ArrayRef],
    selection: &Selection,
    nulls: Option<&NullBuffer>,
) -> ArrayData
where
    for<'a> &'a T::Native: Default,
{
    let arrays = Vec::from_iter(sources.iter().map(|source| source.as_byte_view::<T>()));
    if let (Some(row), None) = (selection.as_contiguous(), nulls) {
        let slice = arrays[row.source].slice(row.index, selection.len());
        if slice.data_buffers().is_empty() && slice.views().iter().all(has_zero_padding) {
            return slice.into_data();
        }
    }
    let mut builder = GenericByteViewBuilder::<T>::with_capacity(selection.len());
    if should_deduplicate(&arrays, selection) {
        builder = builder.with_deduplicate_strings();
    }
    selection.iter_rows().enumerate().for_each(|(position, row)| match row {
        Some(row) => builder.append_value(arrays[row.source].value(row.index)),
        None if nulls.is_some_and(|nulls| nulls.is_null(position)) => builder.append_null(),
        None => builder.append_value(<&T::Native>::default()),
    });
    builder.finish().into_data()
}

/// Whether the bytes after an inline value, which follows its 4-byte length, are zero.
fn has_zero_padding(view: &u128) -> bool {
    view.unbounded_shr((*view as u32).saturating_add(4).saturating_mul(8)) == 0
}

/// Views can share bytes, as after a join, and a copy for each view would multiply the size. Hashing every
/// value is slow, so this samples about 8 * sqrt(rows) of them, among which values that occur twice give
/// 32 repeats. It depends on the values alone, so equal arrays are stored as equal bytes.
fn should_deduplicate<T: ByteViewType>(
    arrays: &[&GenericByteViewArray<T>],
    selection: &Selection,
) -> bool {
    let threshold = u64::MAX / (selection.len().isqrt() as u64 / 8).max(1);
    let mut sample = HashSet::<&[u8]>::new();
    let mut repeat_count = 0;
    selection.iter_rows().enumerate().any(|(position, row)| {
        let Some(row) = row else { return false };
        let len = arrays[row.source].views()[row.index] as u32;
        if len > MAX_INLINE_VIEW_LEN && hash_position(position) <= threshold {
            repeat_count +=
                usize::from(!sample.insert(arrays[row.source].value(row.index).as_ref()));
        }
        len as usize >= LONG_VALUE_LEN || repeat_count >= MIN_SAMPLED_REPEATS
    })
}

fn hash_position(position: usize) -> u64 {
    blockyard_core::checksum::checksum(&(position as u64).to_le_bytes())
}
