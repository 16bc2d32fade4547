"""Reading the named tables that DataFusion stores: a manifest, and a block for each piece of a column."""

import json
from collections.abc import Callable
from typing import Any

from ._errors import NotFound
from ._imports import import_optional

DESCRIPTION = b"arrow table 1"
_KEY = b"blockyard.table"


def assemble(data: Any, get_many: Callable[[list[str]], list[Any]]) -> Any:
    """The Arrow table whose manifest is `data`."""
    arrow = import_optional("pyarrow")
    schema = arrow.ipc.open_stream(arrow.py_buffer(data)).schema
    metadata = dict(schema.metadata)
    manifest = json.loads(metadata.pop(_KEY))
    chunks = [chunk["number"] for partition in manifest["partitions"] for chunk in partition]
    if not schema.names:
        row_count = sum(
            chunk["rows"] for partition in manifest["partitions"] for chunk in partition
        )
        batch = arrow.record_batch([arrow.nulls(row_count)], [""]).select([])
        return arrow.Table.from_batches([batch.replace_schema_metadata(metadata or None)])
    fields, columns = [], []
    for number, (field, column) in enumerate(zip(schema, manifest["columns"], strict=True)):
        parts = get_many([f"{manifest['prefix']}{chunk}.{number}" for chunk in chunks])
        if any(part is None for part in parts):
            raise NotFound(
                "a part of the table is gone: it was dropped, has expired or was evicted"
            )
        arrays = [array for part in parts for array in part.column(0).chunks]
        fields.append(field.with_nullable(column["nullable"]))
        columns.append(arrow.chunked_array(arrays, field.type))
    return arrow.Table.from_arrays(columns, schema=arrow.schema(fields, metadata or None))
