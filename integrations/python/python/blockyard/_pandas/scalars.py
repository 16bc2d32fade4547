"""The literals for labels, names, `attrs`, time zones, frequencies and the cells of object columns."""

from typing import Any

import numpy as np
import pandas as pd
from dateutil import tz  # type: ignore[import-untyped, unused-ignore]

from .. import _numpy
from .._errors import Unsupported
from .._imports import import_optional, is_subclass
from .._literals import LiteralCodec

LITERALS = LiteralCodec()


def _get_array_arguments(value: Any) -> list[Any]:
    description, [data] = _numpy.encode_array(np.asarray(value))
    return [description.decode(), data.tobytes()]


def _build_array(description: str, data: bytes) -> Any:
    return _numpy.decode_array(description.encode(), bytearray(data))


def _build_object_array(shape: tuple[int, ...], *items: Any) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _build_timestamp(instant: Any, zone: Any) -> Any:
    timestamp = pd.Timestamp(instant)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def _build_offset(class_name: str, count: int, normalize: bool, keywords: dict[str, Any]) -> Any:
    offset_class = getattr(pd.offsets, class_name)
    if not issubclass(offset_class, pd.offsets.BaseOffset):
        raise Unsupported(f"the block claims that {class_name} is a frequency")
    return offset_class(count, normalize, **keywords)


def _get_offset_arguments(offset: Any) -> list[Any]:
    keywords = {key: value for key, value in offset.kwds.items() if key != "calendar"}
    arguments: list[Any] = [type(offset).__name__, offset.n, offset.normalize, keywords]
    is_builtin = getattr(pd.offsets, type(offset).__name__, None) is type(offset)
    if not is_builtin or _build_offset(*arguments) != offset:
        raise Unsupported(f"the frequency {offset!r} cannot be rebuilt from its arguments")
    return arguments


def _get_dateutil_key(zone: Any) -> list[str]:
    key = getattr(zone, "key", None) or zone._filename.rpartition("zoneinfo/")[2]
    if tz.gettz(key) != zone:
        raise Unsupported(f"the time zone {zone!r} is not in the time zone database")
    return [key]


def _get_pytz_key(zone: Any) -> list[str]:
    if zone.zone is None or import_optional("pytz").timezone(zone.zone) is not zone:
        raise Unsupported(f"the time zone {zone!r} cannot be rebuilt from its name")
    return [zone.zone]


LITERALS.register("na", type(pd.NA), lambda _: [], lambda: pd.NA)
LITERALS.register("nat", type(pd.NaT), lambda _: [], lambda: pd.NaT)
LITERALS.register("pd.Timestamp", pd.Timestamp, lambda time: [time.asm8, time.tz], _build_timestamp)
LITERALS.register("pd.Timedelta", pd.Timedelta, lambda delta: [delta.asm8], pd.Timedelta)
LITERALS.register(
    "pd.Period",
    pd.Period,
    lambda period: [period.ordinal, period.freq],
    lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
)
LITERALS.register(
    "pd.Interval",
    pd.Interval,
    lambda interval: [interval.left, interval.right, interval.closed],
    pd.Interval,
)
LITERALS.register(
    "pd.offset",
    lambda value: isinstance(value, pd.offsets.BaseOffset),
    _get_offset_arguments,
    _build_offset,
)
LITERALS.register("np.str", np.str_, lambda text: [str.__str__(text)], np.str_)
LITERALS.register("np.bytes", np.bytes_, lambda data: [bytes(memoryview(data))], np.bytes_)
LITERALS.register(
    "np.scalar",
    lambda value: isinstance(value, np.generic) and type(value) is value.dtype.type,
    _get_array_arguments,
    lambda description, data: _build_array(description, data)[()],
)
LITERALS.register(
    "np.objects",
    lambda value: type(value) is np.ndarray and value.dtype == object,
    lambda array: [array.shape, *array.flat],
    _build_object_array,
)
LITERALS.register(
    "np.array", lambda value: type(value) is np.ndarray, _get_array_arguments, _build_array
)
LITERALS.register("dateutil.utc", tz.tzutc, lambda _: [], tz.tzutc)
LITERALS.register(
    "dateutil.offset",
    tz.tzoffset,
    lambda zone: [zone.tzname(None), zone.utcoffset(None)],
    tz.tzoffset,
)
LITERALS.register("dateutil.file", tz.tzfile, _get_dateutil_key, tz.gettz)
LITERALS.register(
    "pytz",
    lambda value: is_subclass(type(value), "pytz", "BaseTzInfo"),
    _get_pytz_key,
    lambda key: import_optional("pytz").timezone(key),
)
