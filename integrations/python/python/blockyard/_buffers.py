"""Objects with the buffer protocol as blocks of plain bytes."""

import re
import sys
from typing import Any

from ._errors import Unsupported
from ._formats import Encoded
from ._imports import is_subclass

# In a buffer's format: objects, pointers, functions and C strings. `Zf`, `Zd` and `Zg` are complex.
_POINTER_CODE = re.compile(r"[OP&Xz]|Z(?![fdg])")
_FORMAT_ITEM = re.compile(r"([^:]*)(?::([^:]*):)?")


def encode_buffer(value: Any) -> Encoded:
    try:
        view = memoryview(value)
    except TypeError:
        raise Unsupported(
            f"a {type(value).__qualname__} is not a buffer, a plain array or a table"
        ) from None
    exporter: Any = view.obj
    if not isinstance(exporter, (bytes, bytearray)):
        # A cast hides the format of the memory, which its exporter still has.
        _check_format(memoryview(exporter if exporter is not None else view).format)
        _check_ctypes_type(type(exporter))
        if is_subclass(type(exporter), "numpy", "ndarray") and view.itemsize == exporter.itemsize:
            from . import _numpy

            if _numpy.get_padding_mask(exporter.dtype) is not None:
                items = sys.modules["numpy"].frombuffer(view.tobytes(), exporter.dtype)
                return b"", [_numpy.get_item_bytes(items)]
    return b"", [view if view.c_contiguous and view.ndim else view.tobytes()]


def _check_format(buffer_format: str) -> None:
    for codes, name in _FORMAT_ITEM.findall(buffer_format):
        if _POINTER_CODE.search(codes):
            _reject_pointers(name)


def _check_ctypes_type(value_type: Any, field_name: str = "") -> None:
    """ctypes gives unions and packed structures the format of plain bytes, whatever they hold."""
    if is_subclass(value_type, "ctypes", "Array"):
        _check_ctypes_type(value_type._type_, field_name)
    elif any(is_subclass(value_type, "ctypes", name) for name in ("Structure", "Union")):
        for base in value_type.__mro__:
            for name, field_type, *_ in vars(base).get("_fields_", ()):
                _check_ctypes_type(field_type, name)
    elif any(is_subclass(value_type, "ctypes", name) for name in ("_Pointer", "_CFuncPtr")) or (
        is_subclass(value_type, "ctypes", "_SimpleCData") and value_type._type_ in "OPzZ"
    ):
        _reject_pointers(field_name)


def _reject_pointers(field_name: str) -> None:
    subject = f"field {field_name!r} of the buffer" if field_name else "the buffer"
    raise Unsupported(f"{subject} holds addresses, which mean nothing in another process")
