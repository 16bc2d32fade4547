"""pandas arrays and indexes as Arrow arrays, each with a JSON layout that says how to rebuild it.

Arrays and indexes are in one module because each can hold the other, as a categorical holds its
categories.
"""

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .. import _arrow, _numpy
from .._errors import Unsupported
from . import objects
from .scalars import LITERALS

Layout = list[Any]
"""A tag, and then the arguments of that tag's decoder."""

_MASKED_ARRAYS = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_FLAT_INDEXES = (
    pd.Index,
    pd.CategoricalIndex,
    pd.DatetimeIndex,
    pd.IntervalIndex,
    pd.PeriodIndex,
    pd.TimedeltaIndex,
)


def encode_array(values: Any) -> tuple[Layout, Any]:
    """The layout and the Arrow array for the values of a series or a flat index."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype):
        return _encode_numpy(np.asarray(values))
    array = values.array
    if type(array) in _MASKED_ARRAYS:
        return ["masked", dtype.name], array.__arrow_array__()
    if type(dtype) is pd.StringDtype:
        return _encode_strings(array)
    if type(dtype) is pd.ArrowDtype:
        return ["arrow"], array.__arrow_array__()
    if type(array) is pd.Categorical:
        layout, codes = _encode_codes(array.codes, dtype.categories)
        return ["categorical", layout, dtype.ordered], codes
    if type(dtype) is pd.DatetimeTZDtype:
        instants = pa.array(array.tz_convert(None).to_numpy(), pa.timestamp(dtype.unit, "UTC"))
        return ["zoned", LITERALS.encode(dtype.tz)], instants
    if type(dtype) is pd.PeriodDtype:
        return ["period", LITERALS.encode(dtype.freq)], pa.array(array.asi8)
    if type(dtype) is pd.IntervalDtype:
        layout, left = encode_array(array.left)
        bounds = pa.StructArray.from_arrays([left, encode_array(array.right)[1]], ["left", "right"])
        return ["interval", layout, dtype.closed], bounds
    if type(dtype) is pd.SparseDtype and hasattr(array, "from_indices"):
        layout, stored = _encode_numpy(array.sp_values)
        embedded = embed_arrays([stored, pa.array(array.sp_index.indices)])
        fill_value = LITERALS.encode(dtype.fill_value)
        return ["sparse", layout, embedded, fill_value, array.kind], pa.nulls(len(array))
    raise Unsupported(f"its dtype {dtype} is a {type(dtype).__qualname__}")


def _encode_numpy(values: Any) -> tuple[Layout, Any]:
    dtype = values.dtype
    if dtype.kind == "O" and dtype.metadata is None:
        return objects.encode_objects(values)
    if dtype.isnative and dtype.metadata is None and dtype.char in "?bhilBHILefdmM":
        return ["numpy"], pa.array(values, from_pandas=False)
    description = _numpy.describe_dtype(dtype)
    buffers = [None, pa.py_buffer(_numpy.get_item_bytes(values))]
    return ["items", description], pa.Array.from_buffers(
        pa.binary(dtype.itemsize), len(values), buffers
    )


def _encode_strings(array: Any) -> tuple[Layout, Any]:
    dtype = array.dtype
    if dtype.storage == "python":
        layout, column = objects.encode_objects(np.asarray(array))
    else:
        layout, column = ["arrow"], array.__arrow_array__()
    return ["string", layout, dtype.storage, dtype.na_value is pd.NA], column


def decode_array(layout: Layout, column: Any) -> Any:
    """The NumPy array or the pandas extension array for an Arrow array, chunked or not."""
    if not isinstance(column, pa.ChunkedArray):
        column = pa.chunked_array([column])
    return _ARRAY_DECODERS[layout[0]](column, *layout[1:])


def _combine_chunks(column: Any) -> Any:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _decode_numpy(column: Any) -> Any:
    return _combine_chunks(column).to_numpy(zero_copy_only=False)


def _decode_items(column: Any, description: Any) -> Any:
    array = _combine_chunks(column)
    dtype = _numpy.build_dtype(description)
    return np.ndarray(len(array), dtype, array.buffers()[1] or b"", array.offset * dtype.itemsize)


def _decode_masked(column: Any, dtype_name: str) -> Any:
    dtype = pd.api.types.pandas_dtype(dtype_name)
    values = np.array(_decode_numpy(column.fill_null(dtype.numpy_dtype.type(0).item())))
    return dtype.construct_array_type()(values, _decode_numpy(column.is_null()))


def _decode_strings(column: Any, layout: Layout, storage: str, is_nullable: bool) -> Any:
    dtype = pd.StringDtype(storage) if is_nullable else pd.StringDtype(storage, np.nan)
    if storage == "python":
        return pd.array(decode_array(layout, column), dtype)
    return dtype.__from_arrow__(column)


def _decode_categorical(column: Any, layout: Layout, is_ordered: bool) -> Any:
    codes, categories = _decode_codes(layout, column)
    return pd.Categorical.from_codes(codes, dtype=pd.CategoricalDtype(categories, is_ordered))


def _decode_zoned(column: Any, zone: Any) -> Any:
    dtype = pd.DatetimeTZDtype(column.type.unit, LITERALS.decode(zone))
    # Integers are taken as UTC, and are not copied.
    return pd.DatetimeIndex(_decode_numpy(column).view(np.int64), dtype=dtype, copy=False).array


def _decode_period(column: Any, frequency: Any) -> Any:
    return pd.arrays.PeriodArray(_decode_numpy(column), pd.PeriodDtype(LITERALS.decode(frequency)))


def _decode_interval(column: Any, layout: Layout, closed: str) -> Any:
    left, right = (decode_array(layout, bounds) for bounds in column.flatten())
    return pd.arrays.IntervalArray.from_arrays(left, right, closed)


def _decode_sparse(
    column: Any, layout: Layout, embedded: list[str], fill_value: Any, kind: str
) -> Any:
    stored, indices = extract_arrays(embedded)
    values = np.array(decode_array(layout, stored))
    return pd.arrays.SparseArray.from_indices(
        values, _decode_numpy(indices), len(column), LITERALS.decode(fill_value), kind, values.dtype
    )


_ARRAY_DECODERS: dict[str, Callable[..., Any]] = {
    "arrow": pd.arrays.ArrowExtensionArray,
    "categorical": _decode_categorical,
    "interval": _decode_interval,
    "items": _decode_items,
    "literals": objects.decode_literals,
    "masked": _decode_masked,
    "numpy": _decode_numpy,
    "objects": objects.decode_objects,
    "period": _decode_period,
    "sparse": _decode_sparse,
    "string": _decode_strings,
    "zoned": _decode_zoned,
}


def encode_index(index: Any) -> tuple[Layout, list[Any]]:
    """The layout, and an Arrow array for each level. A range needs none."""
    if type(index) is pd.MultiIndex:
        levels = [_encode_level(*level) for level in zip(index.codes, index.levels, strict=True)]
        names = LITERALS.encode(list(index.names))
        layout = ["multi", [level for level, _ in levels], names, index.sortorder]
        return layout, [codes for _, codes in levels]
    name = LITERALS.encode(index.name)
    if type(index) is pd.RangeIndex:
        return ["range", index.start, index.stop, index.step, name], []
    if type(index) not in _FLAT_INDEXES:
        raise Unsupported(f"a {type(index).__qualname__} would lose its class")
    layout, array = encode_array(index)
    frequency = index.freq if type(index) in (pd.DatetimeIndex, pd.TimedeltaIndex) else None
    if frequency is not None and not isinstance(frequency, pd.offsets.Tick):
        # Setting it validates it, which must not fail only at the get.
        index.copy(deep=True).freq = frequency
    return ["flat", layout, name, LITERALS.encode(frequency)], [array]


def _encode_level(codes: Any, level: Any) -> tuple[Layout, Any]:
    """A slice of a MultiIndex keeps the labels of all its parent's rows. They are dropped here."""
    # A missing label has the code -1, and so the extra last element.
    is_used = np.zeros(len(level) + 1, bool)
    is_used[codes] = True
    if not is_used[:-1].all() and type(level) is not pd.RangeIndex:
        level = level[is_used[:-1]]
        new_codes = np.append(is_used[:-1].cumsum() - 1, -1)
        codes = new_codes.astype(np.min_scalar_type(-len(level) - 2))[codes]
    return _encode_codes(codes, level)


def decode_index(layout: Layout, columns: Iterator[Any]) -> Any:
    """It takes as many of `columns` as `encode_index` gave."""
    tag, *arguments = layout
    if tag == "range":
        *bounds, name = arguments
        return pd.RangeIndex(*bounds, name=LITERALS.decode(name))
    if tag == "multi":
        level_layouts, names, sortorder = arguments
        decoded = [_decode_codes(level, next(columns)) for level in level_layouts]
        codes, levels = zip(*decoded, strict=True)
        names = LITERALS.decode(names)
        return pd.MultiIndex(levels, codes, sortorder, names, verify_integrity=False)
    array_layout, name, frequency = arguments
    values = decode_array(array_layout, next(columns))
    name = LITERALS.decode(name)
    index = pd.Index(values, values.dtype, copy=False, name=name, tupleize_cols=False)
    if frequency is not None:
        offset = LITERALS.decode(frequency)
        # The public setter generates the whole range again to compare it, so it is the fallback.
        index._freq = offset
        if index.freq is None:
            index.freq = offset
    return index


def _encode_codes(codes: Any, labels: Any) -> tuple[Layout, Any]:
    """`codes` are positions in the index `labels`, or -1."""
    layout, arrays = encode_index(labels)
    keys = pa.array(codes, mask=codes < 0)
    if len(arrays) != 1 or _arrow.count_dictionary_depth(arrays[0].type):
        return [layout, embed_arrays(arrays)], keys
    # Compaction keeps the unused values of an ordered dictionary.
    dictionary = _combine_chunks(arrays[0])
    return [layout, None], pa.DictionaryArray.from_arrays(
        keys, dictionary, ordered=True, safe=False
    )


def _decode_codes(layout: Layout, column: Any) -> tuple[Any, Any]:
    index_layout, embedded = layout
    if embedded is None:
        arrays = iter([column.chunk(0).dictionary])
        column = pa.chunked_array([chunk.indices for chunk in column.chunks])
    else:
        arrays = extract_arrays(embedded)
    codes = _decode_numpy(column.fill_null(-1) if column.null_count else column)
    return codes, decode_index(index_layout, arrays)


def embed_arrays(arrays: Sequence[Any]) -> list[str]:
    """Arrays as text, for those that do not have the frame's row count."""
    streams = (
        _arrow.encode_stream(pa.schema([("", array.type)]), [array], len(array)) for array in arrays
    )
    return [base64.b64encode(b"".join(parts)).decode() for parts in streams]


def extract_arrays(embedded: list[str]) -> Iterator[Any]:
    return (_arrow.open_stream(base64.b64decode(text)).read_all().column(0) for text in embedded)
