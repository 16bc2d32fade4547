"""Arrow tables and batches as IPC streams. The native module compacts and encodes the columns."""

import struct
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from . import _native
from ._errors import Unsupported
from ._formats import ARROW, Encoded

# In the schema's metadata, so that Rust and other readers see a plain Arrow stream.
KIND_KEY = b"blockyard.kind"
BATCH_KIND = b"batch"
# A message starts with a marker and its length.
_PREFIX = struct.Struct("<iI")
_ALIGNMENT = 64
_EXTENSION_KEY = b"ARROW:extension"
_DICTIONARY_ID = pa.dictionary(pa.int8(), pa.int8()).id


def encode_table(table: Any) -> Encoded:
    """`table` is a `Table` or a `RecordBatch`."""
    schema = table.schema
    metadata = schema.metadata or {}
    if KIND_KEY in metadata:
        raise Unsupported(f"the schema's metadata has the reserved key {KIND_KEY.decode()!r}")
    if isinstance(table, pa.RecordBatch):
        schema = schema.with_metadata({**metadata, KIND_KEY: BATCH_KIND})
    return ARROW, encode_stream(schema, table.columns, table.num_rows)


def encode_stream(schema: Any, columns: Sequence[Any], row_count: int) -> list[Any]:
    """The parts of the stream. `columns` are arrays or chunked arrays."""
    message, chunks = schema.serialize().to_pybytes(), []
    # Other schemas are always read back unchanged.
    needs_check = _EXTENSION_KEY in message
    for name, column in zip(schema.names, columns, strict=True):
        data_type = column.type
        needs_check = needs_check or data_type.num_fields or data_type.id == _DICTIONARY_ID
        chunks.append((name, _export_chunks(column)))
    if needs_check:
        _check_schema(schema, pa.ipc.read_schema(pa.py_buffer(message)))
    try:
        batches = _native.encode_columns(chunks, row_count)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    header = message[_PREFIX.size :] + bytes(-len(message) % _ALIGNMENT)
    return [_PREFIX.pack(-1, len(header)) + header, *batches]


def _export_chunks(column: Any) -> list[tuple[object, object]]:
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return [
        (chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk).__arrow_c_array__()
        for chunk in chunks or [pa.nulls(0, column.type)]
    ]


def _check_schema(schema: Any, decoded: Any) -> None:
    if not decoded.equals(schema):
        for field, decoded_field in zip(schema, decoded, strict=True):
            if not field.equals(decoded_field):
                raise Unsupported(
                    f"column {field.name!r} would change from {field.type} to {decoded_field.type}, "
                    "as an extension type does that is not registered"
                )
    for name, data_type in zip(schema.names, schema.types, strict=True):
        # Type equality ignores these names, and pyarrow's reader resets them.
        if _has_renamed_map_field(data_type):
            raise Unsupported(f"column {name!r} has a map whose fields are not `key` and `value`")
        # pyarrow numbers nested dictionaries in another order than the native module does.
        if count_dictionary_depth(data_type) > 1:
            raise Unsupported(f"column {name!r} has a dictionary inside a dictionary")


def _has_renamed_map_field(data_type: Any) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return _has_renamed_map_field(data_type.storage_type)
    if isinstance(data_type, pa.DictionaryType):
        return _has_renamed_map_field(data_type.value_type)
    if isinstance(data_type, pa.MapType):
        field_names = (data_type.key_field.name, data_type.item_field.name)
        if field_names != ("key", "value"):
            return True
    children = (data_type.field(index) for index in range(data_type.num_fields))
    return any(_has_renamed_map_field(child.type) for child in children)


def count_dictionary_depth(data_type: Any) -> int:
    if isinstance(data_type, pa.BaseExtensionType):
        return count_dictionary_depth(data_type.storage_type)
    if isinstance(data_type, pa.DictionaryType):
        return 1 + count_dictionary_depth(data_type.value_type)
    if not data_type.num_fields:
        return 0
    children = map(data_type.field, range(data_type.num_fields))
    return max(count_dictionary_depth(child.type) for child in children)


def open_stream(data: Any) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(data))


def read_batch(reader: Any) -> Any:
    metadata = {key: value for key, value in reader.schema.metadata.items() if key != KIND_KEY}
    return reader.read_next_batch().replace_schema_metadata(metadata or None)


def unify_dictionaries(table: Any) -> Any:
    """The table with one dictionary for all chunks of a column, if Arrow can merge them."""
    try:
        return table.unify_dictionaries()
    except pa.ArrowException:
        return table
