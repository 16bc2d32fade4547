"""NumPy arrays as blocks: the items, with the dtype, shape, order and class in the description."""

import ast
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from ._errors import Unsupported
from ._formats import NUMPY_1, NUMPY_2, Encoded
from ._literals import LiteralCodec, dump_json

_CLASSES: dict[str, Any] = {"ndarray": np.ndarray, "memmap": np.memmap, "recarray": np.recarray}
_MAX_DESCRIPTION_LENGTH = 60_000
# An x87 long double has 10 bytes, and is padded to 12 or 16.
_IS_X87 = np.finfo(np.longdouble).nmant == 63
_X87_SIZE = 10
_DTYPE_LITERALS = LiteralCodec()


def describe_dtype(dtype: Any) -> Any:
    """The dtype as JSON, with what `==` ignores: metadata, alignment and the scalar type."""
    description: dict[str, Any]
    if dtype.names is not None:
        if dtype.kind != "V":
            raise Unsupported(f"the fields {dtype.names} overlay the type {dtype.str}")
        description = {"fields": [_describe_field(dtype, name) for name in dtype.names]}
        description |= {"itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
        description["record"] = dtype.type is np.record
    elif dtype.subdtype is not None:
        description = {"base": describe_dtype(dtype.base), "shape": dtype.shape}
    elif dtype.hasobject or dtype.kind not in "biufcmMSUV" or np.dtype(dtype.str) != dtype:
        raise Unsupported(f"the items of dtype {dtype} are not plain bytes of a known type")
    else:
        # The size alone does not tell `long` from `long long`.
        is_ambiguous = np.dtype(dtype.str).type is not dtype.type
        description = {"type": dtype.str[0] + dtype.char if is_ambiguous else dtype.str}
    if dtype.metadata is not None:
        try:
            description["metadata"] = _DTYPE_LITERALS.encode(dict(dtype.metadata))
        except Unsupported as error:
            raise Unsupported(f"the dtype's metadata: {error}") from None
    return description


def _describe_field(dtype: Any, name: str) -> list[Any]:
    field_dtype, offset, *title = dtype.fields[name]
    try:
        labels = map(_DTYPE_LITERALS.encode, [name, title[0] if title else None])
        return [*labels, describe_dtype(field_dtype), offset]
    except Unsupported as error:
        raise Unsupported(f"field {name!r}: {error}") from None


def build_dtype(description: Any) -> Any:
    dtype: Any
    if "fields" in description:
        fields = description["fields"]
        layout: Any = {
            "names": [_DTYPE_LITERALS.decode(field[0]) for field in fields],
            "titles": [_DTYPE_LITERALS.decode(field[1]) for field in fields],
            "formats": [build_dtype(field[2]) for field in fields],
            "offsets": [field[3] for field in fields],
            "itemsize": description["itemsize"],
        }
        dtype = np.dtype(layout, align=description["aligned"])
        if description["record"]:
            dtype = np.dtype((np.record, dtype))
    elif "base" in description:
        dtype = np.dtype((build_dtype(description["base"]), tuple(description["shape"])))
    else:
        dtype = np.dtype(description["type"])
    if "metadata" in description:
        dtype = np.dtype(dtype, metadata=_DTYPE_LITERALS.decode(description["metadata"]))
    return _reject_objects(dtype)


def _reject_objects(dtype: Any) -> Any:
    if dtype.hasobject:
        raise Unsupported("the block claims to be an array of objects, which put never writes")
    return dtype


def _find_value_bytes(dtype: Any) -> Any:
    """For each byte of an item, whether it is part of the value rather than padding."""
    if dtype.subdtype is not None:
        return np.tile(_find_value_bytes(dtype.base), int(np.prod(dtype.shape)))
    if dtype.names is not None and dtype.kind == "V":
        mask = np.zeros(dtype.itemsize, bool)
        for field_dtype, offset, *_ in dtype.fields.values():
            mask[offset : offset + field_dtype.itemsize] |= _find_value_bytes(field_dtype)
        return mask
    if dtype.char in "gG" and _IS_X87:
        component = np.arange(np.dtype(np.longdouble).itemsize) < _X87_SIZE
        return np.resize(component if dtype.isnative else component[::-1], dtype.itemsize)
    return np.ones(dtype.itemsize, bool)


@functools.lru_cache(maxsize=256)
def get_padding_mask(dtype: Any) -> Any:
    """What clears an item's padding by a bitwise and, or None if the dtype has no padding."""
    if dtype.names is None and dtype.char not in "gG":
        return None
    value_bytes = _find_value_bytes(dtype)
    return None if value_bytes.all() else value_bytes * np.uint8(0xFF)


def get_item_bytes(array: Any) -> Any:
    """The items in C order. Padding, which holds leftover memory or excluded fields, is zero."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    # As bytes, because dates and some other types are no buffers.
    items = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    mask = get_padding_mask(array.dtype)
    return items if mask is None else (items.reshape(-1, len(mask)) & mask).reshape(-1)


def encode_array(array: Any) -> Encoded:
    array_class = type(array)
    dtype = array.dtype
    is_fortran = array.flags.fnc
    order = "F" if is_fortran else "C"
    description = None
    # Equal dtypes share a cache entry, so what `==` ignores is tested first.
    if array_class is np.ndarray and dtype.names is None and dtype.metadata is None:
        description = _describe_plain_array(dtype, dtype.char, array.shape, order)
    if description is None:
        if array_class not in _CLASSES.values():
            raise Unsupported(f"a {array_class.__qualname__} would lose its class")
        layout = [describe_dtype(dtype), array.shape, order, array_class.__name__]
        description = NUMPY_2 + dump_json(layout).encode()
        if len(description) > _MAX_DESCRIPTION_LENGTH:
            raise Unsupported(f"the dtype's description takes {len(description)} bytes")
    return description, [get_item_bytes(array.T if is_fortran else array)]


@functools.lru_cache(maxsize=256)
def _describe_plain_array(
    dtype: Any, _char: str, shape: tuple[int, ...], order: str
) -> bytes | None:
    if describe_dtype(dtype) != {"type": dtype.str}:
        return None
    return NUMPY_1 + repr((dtype.str, shape, order)).encode()


@functools.lru_cache(maxsize=256)
def _get_version_1_decoder(description: bytes) -> Callable[[Any], Any]:
    descr, shape, order = ast.literal_eval(description[len(NUMPY_1) :].decode())
    dtype = _reject_objects(descr_to_dtype(descr))
    return lambda data: np.ndarray(shape, dtype, data, 0, None, order)


def decode_array(description: bytes, data: Any) -> Any:
    if description.startswith(NUMPY_1):
        return _get_version_1_decoder(description)(data)
    # Field names and metadata are mutable, so each array gets a dtype of its own.
    dtype_description, shape, order, class_name = json.loads(description[len(NUMPY_2) :])
    array = np.ndarray(shape, build_dtype(dtype_description), data, 0, None, order)
    return array if class_name == "ndarray" else array.view(_CLASSES[class_name])
