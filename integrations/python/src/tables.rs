//! Encoding the columns of a pyarrow table, which arrive through the Arrow PyCapsule interface.
#![allow(unsafe_code, reason = "the interface deals in raw pointers")]

use std::sync::Arc;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::{ArrayRef, make_array};
use arrow_buffer::Buffer;
use arrow_ipc::MetadataVersion;
use arrow_ipc::writer::{IpcWriteOptions, StreamEncoder};
use arrow_schema::{ArrowError, DataType, Field, Schema};
use blockyard::Bytes;
use blockyard::arrow::compact_table;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::View;
use crate::stand_ins::StandIn;

/// What the widest Arrow values need. More would only add padding to each column.
const ALIGNMENT: usize = 16;
/// Shorter buffers are copied together, which costs less than a Python object for each.
const MIN_SHARED_LEN: usize = 4096;

/// What `__arrow_c_array__` returns: the schema and the array.
type Capsules<'py> = (Bound<'py, PyCapsule>, Bound<'py, PyCapsule>);

/// The messages that follow the schema in a table's IPC stream. `columns` has the name and the chunks of
/// each, at least one. The caller writes the schema, whose metadata need not be text as it must in Rust.
#[pyfunction]
pub fn encode_columns(
    py: Python<'_>,
    columns: Vec<(String, Vec<Capsules<'_>>)>,
    row_count: usize,
) -> PyResult<Vec<View>> {
    let mut fields = Vec::new();
    let mut arrays = Vec::new();
    for (name, chunks) in columns {
        let (field, chunks) = import_column(&chunks).map_err(|error| {
            PyValueError::new_err(format!("column {name:?}: {}", error.value(py)))
        })?;
        fields.push(field.with_name(name).with_nullable(true));
        arrays.push(chunks);
    }
    let parts = py.detach(|| encode_batches(Schema::new(fields), arrays, row_count));
    Ok(parts.map_err(to_value_error)?.into_iter().map(View::from).collect())
}

fn to_value_error(error: ArrowError) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn import_column(chunks: &[Capsules<'_>]) -> PyResult<(Field, Vec<ArrayRef>)> {
    let mut field = None;
    let mut arrays = Vec::new();
    for (schema, array) in chunks {
        let schema = schema.pointer_checked(Some(c"arrow_schema"))?.cast::<FFI_ArrowSchema>();
        let array_pointer = array.pointer_checked(Some(c"arrow_array"))?.cast::<FFI_ArrowArray>();
        // SAFETY: a capsule of this name holds an `ArrowSchema`.
        let chunk_field = Field::try_from(unsafe { schema.as_ref() }).map_err(to_value_error)?;
        let data_type = field.insert(chunk_field).data_type().clone();
        // SAFETY: a capsule of this name holds an `ArrowArray` of that type, which the consumer may move.
        let data = unsafe {
            from_ffi_and_data_type(FFI_ArrowArray::from_raw(array_pointer.as_ptr()), data_type)
        };
        arrays.push(make_array(data.map_err(to_value_error)?));
    }
    Ok((field.unwrap_or_else(|| Field::new("", DataType::Null, true)), arrays))
}

fn encode_batches(
    schema: Schema,
    mut columns: Vec<Vec<ArrayRef>>,
    row_count: usize,
) -> Result<Vec<Bytes>, ArrowError> {
    let schema = Arc::new(schema);
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    let mut encoder = StreamEncoder::try_new_with_options(&schema, options)?;
    let mut buffers = Vec::new();
    let stand_ins = columns.iter_mut().filter_map(|chunks| StandIn::substitute(chunks).transpose());
    let stand_ins = stand_ins.collect::<Result<Vec<_>, _>>()?;
    let mut resolved_len = 0;
    for batch in compact_table(&schema, &columns, row_count)? {
        for part in encoder.encode(&batch)? {
            match stand_ins.iter().find_map(|stand_in| stand_in.resolve(&part)) {
                Some(slices) => {
                    resolved_len += part.len();
                    buffers.extend(slices);
                }
                None => buffers.push(part),
            }
        }
    }
    // Had the encoder copied a stand-in, its zeros would be stored as the column.
    assert_eq!(resolved_len, stand_ins.iter().map(StandIn::byte_len).sum::<usize>());
    buffers.extend(encoder.finish()?);
    Ok(skip_schema(coalesce_buffers(buffers)))
}

fn coalesce_buffers(buffers: Vec<Buffer>) -> Vec<Bytes> {
    let groups = buffers.chunk_by(|left, right| left.len().max(right.len()) < MIN_SHARED_LEN);
    let parts = groups.map(|group| match group {
        [buffer] => Bytes::from(buffer.clone()),
        _ => Vec::from_iter(group.iter().map(Buffer::as_slice)).concat().into(),
    });
    parts.collect()
}

/// The schema is the first message: a 4-byte marker, a 4-byte length, and that many bytes.
fn skip_schema(mut parts: Vec<Bytes>) -> Vec<Bytes> {
    let mut prefix = parts.iter().flatten().skip(4).copied();
    let len = u32::from_le_bytes(std::array::from_fn(|_| prefix.next().unwrap_or(0)));
    let mut remaining = 8 + len as usize;
    parts.retain_mut(|part| {
        remaining -= part.split_to(remaining.min(part.len())).len();
        !part.is_empty()
    });
    parts
}
