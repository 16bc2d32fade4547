//! Sparing a chunked column of plain numbers the copy that would join its chunks.
//!
//! The encoder needs one array, and passes its buffer on without reading it. So it gets a stand-in of
//! untouched zero pages, and the chunks' own buffers then take the stand-in's place in its output.

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::ArrowError;

/// A shorter column is copied faster than pages are mapped.
const MIN_COLUMN_LEN: usize = 256 << 10;

pub struct StandIn {
    buffer: Buffer,
    chunks: Vec<Buffer>,
}

impl StandIn {
    /// Replaces `chunks` with one stand-in array, if their bytes need no compaction.
    pub fn substitute(chunks: &mut Vec<ArrayRef>) -> Result<Option<Self>, ArrowError> {
        let [first, _, ..] = &chunks[..] else { return Ok(None) };
        let data_type = first.data_type().clone();
        let row_count = chunks.iter().map(Array::len).sum::<usize>();
        let Some(width) = data_type.primitive_width() else { return Ok(None) };
        if row_count * width < MIN_COLUMN_LEN || chunks.iter().any(|chunk| chunk.null_count() > 0) {
            return Ok(None);
        }
        let buffers = chunks.iter().map(Array::to_data).map(|data| {
            data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width)
        });
        let buffer =
            Buffer::from_vec(vec![0_u128; (row_count * width).div_ceil(size_of::<u128>())]);
        let stand_in = Self { buffer: buffer.clone(), chunks: buffers.collect() };
        *chunks = vec![make_array(
            ArrayData::builder(data_type).len(row_count).add_buffer(buffer).build()?,
        )];
        Ok(Some(stand_in))
    }

    pub fn byte_len(&self) -> usize {
        self.chunks.iter().map(Buffer::len).sum()
    }

    /// The chunks' bytes for `part`, if it is a slice of this stand-in.
    pub fn resolve(&self, part: &Buffer) -> Option<Vec<Buffer>> {
        if part.data_ptr() != self.buffer.data_ptr() {
            return None;
        }
        let mut skipped = part.ptr_offset();
        let mut remaining = part.len();
        let slices = self.chunks.iter().map(|chunk| {
            let start = skipped.min(chunk.len());
            let len = remaining.min(chunk.len() - start);
            skipped -= start;
            remaining -= len;
            chunk.slice_with_length(start, len)
        });
        Some(slices.collect())
    }
}
