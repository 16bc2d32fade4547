"""Pickles that are exact and hold a value's own bytes only, where a library's own pickles are not.

Stored pickles name the `restore_*` functions, so their names and parameters are part of the format.
"""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ._errors import Unsupported
from ._imports import import_optional, is_subclass


def dump_pickle(value: Any) -> memoryview:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getbuffer()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        value_type: type = type(value)
        reduce = _find_reducer(value_type)
        return NotImplemented if reduce is None else reduce(value)


@functools.lru_cache(maxsize=256)
def _find_reducer(value_type: type) -> Callable[[Any], Any] | None:
    for module, name, reduce in _REDUCERS:
        if is_subclass(value_type, module, name):
            base = getattr(sys.modules[module], name)
            hooks = ("__reduce__", "__reduce_ex__", "__getstate__")
            # A subclass that defines how it is pickled knows its state best.
            if all(getattr(value_type, hook) is getattr(base, hook) for hook in hooks):
                return reduce
    return None


def _reduce_with_attributes(
    restore: Callable[..., Any], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    return restore, arguments, attributes or None, None, None, restore_attributes


def restore_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _reduce_array(array: Any) -> Any:
    """NumPy's pickles drop a subclass's attributes, can change the byte order, and keep padding."""
    from . import _numpy

    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ndarray:
        attributes = {} if isinstance(array, numpy.memmap) else getattr(array, "__dict__", {})
        arguments = (numpy.ndarray.view(array, numpy.ndarray), type(array))
        return _reduce_with_attributes(restore_array_class, arguments, attributes)
    dtype = array.dtype
    if dtype.hasobject or (dtype.isnative and _numpy.get_padding_mask(dtype) is None):
        return NotImplemented
    items = _numpy.get_item_bytes(array.T if array.flags.fnc else array)
    order = "F" if array.flags.fnc else "C"
    return numpy.ndarray, (array.shape, dtype, bytearray(items), 0, None, order)


def restore_array_class(array: Any, array_class: type) -> Any:
    return array.view(array_class)


def _reduce_masked_array(array: Any) -> Any:
    attributes = dict(vars(array))
    return _reduce_with_attributes(restore_array_class, (array.data, type(array)), attributes)


def _reduce_dtype(dtype: Any) -> Any:
    """NumPy's pickles do not tell `long long` from `long`."""
    if dtype.char not in "qQ":
        return NotImplemented
    metadata = () if dtype.metadata is None else (False, False, dict(dtype.metadata))
    return sys.modules["numpy"].dtype, (dtype.str[0] + dtype.char, *metadata)


def _reduce_scalar(scalar: Any) -> Any:
    from . import _numpy

    if _numpy.get_padding_mask(scalar.dtype) is None:
        return NotImplemented
    return restore_scalar, (sys.modules["numpy"].asarray(scalar),)


def restore_scalar(array: Any) -> Any:
    return array[()]


def _reduce_arrow(value: Any) -> Any:
    """pyarrow's pickles hold the whole buffers of a slice."""
    from . import _arrow

    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.ExtensionArray):
        return arrow.ExtensionArray.from_storage, (value.type, value.storage)
    is_column = isinstance(value, (arrow.Array, arrow.ChunkedArray))
    table = arrow.table([value], [""]) if is_column else value
    try:
        parts = _arrow.encode_stream(table.schema, table.columns, table.num_rows)
    except Unsupported:
        return NotImplemented
    form = "Array" if isinstance(value, arrow.Array) else type(value).__name__
    return restore_arrow, (form, b"".join(parts))


def restore_arrow(form: str, stream: bytes) -> Any:
    reader = import_optional("pyarrow").ipc.open_stream(stream)
    if form in ("RecordBatch", "Array"):
        value = reader.read_next_batch()
    else:
        value = reader.read_all()
    return value.column(0) if form.endswith("Array") else value


def _reduce_polars_frame(frame: Any) -> Any:
    """By columns, and with a subclass's attributes, which Polars drops."""
    attributes = {name: value for name, value in vars(frame).items() if name != "_df"}
    arguments = (type(frame), frame.get_columns(), frame.height)
    return _reduce_with_attributes(restore_polars_frame, arguments, attributes)


def restore_polars_frame(frame_class: Any, columns: list[Any], height: int) -> Any:
    frame = frame_class.__new__(frame_class)
    by_name = {column.name: column for column in columns}
    import_optional("polars").DataFrame.__init__(frame, by_name or None, height=height)
    return frame


def _reduce_polars_series(series: Any) -> Any:
    """Polars cannot pickle objects, and its pickles of nested slices hold the parent's rows."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:
        return type(series), (series.name, series.to_list(), series.dtype)
    if type(series) is polars.Series and series.dtype.is_nested():
        with contextlib.suppress(ImportError, Unsupported):
            from . import _polars

            return restore_polars_series, (b"".join(_polars.encode_frame(series.to_frame())[1]),)
    return NotImplemented


def restore_polars_series(stream: bytes) -> Any:
    table = restore_arrow("Table", stream)
    from . import _polars

    return _polars.decode_frame(table).to_series()


def _reduce_multi_index(index: Any) -> Any:
    """The levels of a slice hold the labels of all its parent's rows."""
    return index.remove_unused_levels().__reduce__()


_REDUCERS: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("numpy.ma", "MaskedArray", _reduce_masked_array),
    ("numpy", "ndarray", _reduce_array),
    ("numpy", "dtype", _reduce_dtype),
    ("numpy", "generic", _reduce_scalar),
    ("pyarrow", "Array", _reduce_arrow),
    ("pyarrow", "ChunkedArray", _reduce_arrow),
    ("pyarrow", "RecordBatch", _reduce_arrow),
    ("pyarrow", "Table", _reduce_arrow),
    ("pandas", "MultiIndex", _reduce_multi_index),
    ("polars", "DataFrame", _reduce_polars_frame),
    ("polars", "Series", _reduce_polars_series),
]
