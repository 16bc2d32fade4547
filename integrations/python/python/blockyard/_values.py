"""Values as blocks: a type description, and buffers that are copied once, straight into the store.

A value is stored so that a get returns it exactly, or it is rejected. This module selects the codec.
"""

import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any

from ._buffers import encode_buffer
from ._errors import Unsupported
from ._formats import ARROW, NUMPY_1, NUMPY_2, PICKLE, Encoded
from ._imports import import_optional, is_subclass
from ._pickling import dump_pickle

# The libraries that each codec imports.
_DEPENDENCIES = {
    "_numpy": ["numpy"],
    "_arrow": ["pyarrow"],
    "_pandas.frames": ["pyarrow", "pandas"],
    "_polars": ["pyarrow", "polars"],
}
# A library and its class, and the codec and its function.
_ENCODERS = [
    ("numpy", "ndarray", "_numpy", "encode_array"),
    ("pyarrow", "Table", "_arrow", "encode_table"),
    ("pyarrow", "RecordBatch", "_arrow", "encode_table"),
    ("pandas", "DataFrame", "_pandas.frames", "encode_frame"),
    ("polars", "DataFrame", "_polars", "encode_frame"),
]


@functools.cache
def _import_codec(name: str) -> Any:
    for dependency in _DEPENDENCIES[name]:
        import_optional(dependency)
    return importlib.import_module(f".{name}", __package__)


def encode(value: Any, allow_pickle: bool) -> Encoded:
    try:
        value_type: type = type(value)
        return _find_encoder(value_type)(value)
    except Unsupported as error:
        if not allow_pickle:
            raise Unsupported(f"{error}; say allow_pickle=True to both put and get") from None
        reason = error
    try:
        return PICKLE, [dump_pickle(value)]
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise Unsupported(f"{reason}, and it cannot be pickled: {error}") from error


@functools.lru_cache(maxsize=256)
def _find_encoder(value_type: type) -> Callable[[Any], Encoded]:
    for module, name, codec, function in _ENCODERS:
        if is_subclass(value_type, module, name):
            encoder: Callable[[Any], Encoded] = getattr(_import_codec(codec), function)
            return encoder
    # These are buffers too, but would come back without their type.
    if is_subclass(value_type, "numpy", "generic") and not issubclass(value_type, bytes):
        return _reject_scalar
    return encode_buffer


def _reject_scalar(value: Any) -> Encoded:
    raise Unsupported(f"a {type(value).__qualname__} is a scalar, not an array")


def decode(description: bytes, data: Any, allow_pickle: bool) -> Any:
    if description.startswith((NUMPY_1, NUMPY_2)):
        return _import_codec("_numpy").decode_array(description, data)
    if description == ARROW:
        return _decode_stream(data)
    if description != PICKLE:
        return memoryview(data)
    if not allow_pickle:
        raise Unsupported("the value is a pickle, which can run code; say allow_pickle=True")
    return pickle.loads(data)


def _decode_stream(data: Any) -> Any:
    arrow = _import_codec("_arrow")
    reader = arrow.open_stream(data)
    kind = (reader.schema.metadata or {}).get(arrow.KIND_KEY)
    if kind == arrow.BATCH_KIND:
        return arrow.read_batch(reader)
    table = reader.read_all()
    if kind == b"pandas 2":
        return _import_codec("_pandas.frames").decode_frame(table)
    if kind == b"pandas":
        import_optional("pandas")
        # Columns stay apart, because joining them would copy them.
        return table.to_pandas(split_blocks=True)
    if kind == b"polars":
        return _import_codec("_polars").decode_frame(table)
    return table


def has_several_encodings(description: bytes) -> bool:
    """Whether a block with other bytes can hold the same value.

    One that Rust or an earlier version wrote can, and so can a table with other dictionaries.
    """
    return description.startswith((ARROW, NUMPY_1, NUMPY_2))


def holds_value(description: bytes, data: Any, value: Any) -> bool:
    """Whether a get of the block returns `value`."""
    try:
        return has_several_encodings(description) and (
            _encode_canonically(decode(description, data, False)) == _encode_canonically(value)
        )
    except (ImportError, Unsupported):
        return False


def _encode_canonically(value: Any) -> tuple[bytes, bytes]:
    if is_subclass(type(value), "pyarrow", "Table"):
        value = _import_codec("_arrow").unify_dictionaries(value)
    description, parts = encode(value, False)
    return description, b"".join(parts)
