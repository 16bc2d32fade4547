"""Whole frames: a column of the stream for each column and index level, and a layout in the schema."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from .. import _arrow
from .._errors import Unsupported
from .._formats import ARROW, Encoded
from .._literals import dump_json
from .arrays import (
    decode_array,
    decode_index,
    embed_arrays,
    encode_array,
    encode_index,
    extract_arrays,
)
from .scalars import LITERALS

_LAYOUT_KEY = b"blockyard.pandas"
_Result = TypeVar("_Result")


def _encode_part(subject: str, encode: Callable[[Any], _Result], part: Any) -> _Result:
    try:
        return encode(part)
    except (ValueError, pa.ArrowException) as error:
        raise Unsupported(f"{subject}: {error}") from None


def _to_field_name(label: Any) -> str:
    return str(label).encode(errors="replace").decode()


def encode_frame(frame: Any) -> Encoded:
    if type(frame) is not pd.DataFrame:
        raise Unsupported(f"a {type(frame).__qualname__} would lose its class")
    label_layout, label_arrays = _encode_part("the column labels", encode_index, frame.columns)
    names, layouts, arrays = [], [], []
    for label, series in frame.items():
        array_layout, array = _encode_part(f"column {label!r}", encode_array, series)
        names.append(_to_field_name(label))
        layouts.append(array_layout)
        arrays.append(array)
    are_field_names = [array.type for array in label_arrays] == [pa.large_string()] and (
        label_arrays[0].to_pylist() == names
    )
    index_subject = f"the index {list(frame.index.names)}"
    index_layout, index_arrays = _encode_part(index_subject, encode_index, frame.index)
    layout = {
        "columns": layouts,
        "labels": [label_layout, None if are_field_names else embed_arrays(label_arrays)],
        "index": index_layout,
        "attrs": _encode_part("attrs", LITERALS.encode, frame.attrs),
        "allows_duplicate_labels": frame.flags.allows_duplicate_labels,
    }
    for level, name in enumerate(frame.index.names[: len(index_arrays)]):
        names.append(f"__index_level_{level}__" if name is None else _to_field_name(name))
    arrays += index_arrays
    fields = [(name, array.type) for name, array in zip(names, arrays, strict=True)]
    metadata = {_arrow.KIND_KEY: b"pandas 2", _LAYOUT_KEY: dump_json(layout).encode()}
    return ARROW, _arrow.encode_stream(pa.schema(fields, metadata), arrays, len(frame))


def decode_frame(table: Any) -> Any:
    layout = json.loads(table.schema.metadata[_LAYOUT_KEY])
    columns = iter(table.columns)
    arrays = [decode_array(array_layout, next(columns)) for array_layout in layout["columns"]]
    rows = pd.RangeIndex(table.num_rows)
    for position, array in enumerate(arrays):
        # The frame's constructor would infer another dtype for objects.
        if isinstance(array, np.ndarray) and array.dtype == object:
            arrays[position] = pd.Series(array, rows, object, copy=False)
    frame = pd.DataFrame(dict(enumerate(arrays)), rows, copy=False)
    frame.index = decode_index(layout["index"], columns)
    label_layout, embedded = layout["labels"]
    if embedded is None:
        label_arrays = iter([pa.array(table.schema.names[: len(arrays)], pa.large_string())])
    else:
        label_arrays = extract_arrays(embedded)
    frame.columns = decode_index(label_layout, label_arrays)
    frame.attrs = LITERALS.decode(layout["attrs"])
    frame.flags.allows_duplicate_labels = layout["allows_duplicate_labels"]
    return frame
