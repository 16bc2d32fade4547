"""Small Python values as JSON, exactly. Unlike a pickle, decoding calls only registered constructors.

None, booleans, integers, finite floats and valid Unicode are themselves. Any other value is a list: a
tag, and then the arguments of that tag's constructor.
"""

import base64
import datetime
import decimal
import fractions
import json
import math
import struct
import uuid
import zoneinfo
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from ._errors import Unsupported

_GetArguments = Callable[[Any], Iterable[Any]]
_FLOAT = struct.Struct(">d")


def dump_json(literal: Any) -> str:
    return json.dumps(literal, ensure_ascii=False, separators=(",", ":"))


def is_valid_unicode(text: str) -> bool:
    """Whether `text` has no surrogates, which UTF-8 cannot encode."""
    return text.isascii() or text.encode(errors="replace").decode() == text


class LiteralCodec:
    """Handles the standard library's value types, and those that are registered."""

    def __init__(self) -> None:
        self._by_type: dict[type, tuple[str, _GetArguments]] = {}
        self._by_predicate: list[tuple[Callable[[Any], bool], tuple[str, _GetArguments]]] = []
        self._constructors: dict[str, Callable[..., Any]] = {}
        _register_builtins(self)
        _register_times(self)

    def register(
        self,
        tag: str,
        selector: type | Callable[[Any], bool],
        get_arguments: _GetArguments,
        construct: Callable[..., Any],
    ) -> None:
        """`selector` is an exact type, since a subclass would lose its class, or a predicate."""
        if isinstance(selector, type):
            self._by_type[selector] = tag, get_arguments
        else:
            self._by_predicate.append((selector, (tag, get_arguments)))
        self._constructors[tag] = construct

    def encode(self, value: Any) -> Any:
        value_type = type(value)
        if (
            value is None
            or value_type is bool
            or (value_type is int and value.bit_length() <= 64)
            or (value_type is float and math.isfinite(value))
            or (value_type is str and is_valid_unicode(value))
        ):
            return value
        entry = self._by_type.get(value_type) or next(
            (entry for matches, entry in self._by_predicate if matches(value)), None
        )
        if entry is None:
            raise Unsupported(f"it holds an object of type {value_type.__qualname__}")
        tag, get_arguments = entry
        try:
            arguments = [self.encode(argument) for argument in get_arguments(value)]
        except RecursionError:
            raise Unsupported("it holds an object that contains itself") from None
        # The iteration order of a set differs between processes.
        return [tag, *(sorted(arguments, key=repr) if tag.endswith("set") else arguments)]

    def decode(self, literal: Any) -> Any:
        if type(literal) is not list:
            return literal
        return self._constructors[literal[0]](*map(self.decode, literal[1:]))


def _register_builtins(codec: LiteralCodec) -> None:
    codec.register("int", int, lambda number: [hex(number)], lambda text: int(text, 16))
    codec.register(
        "float",
        float,
        lambda number: [_FLOAT.pack(number).hex()],
        lambda text: _FLOAT.unpack(bytes.fromhex(text))[0],
    )
    codec.register("complex", complex, lambda number: [number.real, number.imag], complex)
    codec.register(
        "str",
        str,
        lambda text: [text.encode(errors="surrogatepass")],
        lambda data: data.decode(errors="surrogatepass"),
    )
    codec.register("bytes", bytes, lambda data: [base64.b64encode(data).decode()], base64.b64decode)
    codec.register("bytearray", bytearray, lambda data: [bytes(data)], bytearray)
    codec.register("list", list, iter, lambda *items: list(items))
    codec.register("tuple", tuple, iter, lambda *items: items)
    codec.register("set", set, iter, lambda *items: set(items))
    codec.register("frozenset", frozenset, iter, lambda *items: frozenset(items))
    codec.register(
        "dict",
        dict,
        lambda mapping: chain.from_iterable(mapping.items()),
        lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    )
    codec.register("decimal", decimal.Decimal, lambda number: [str(number)], decimal.Decimal)
    codec.register(
        "fraction", fractions.Fraction, fractions.Fraction.as_integer_ratio, fractions.Fraction
    )
    codec.register("uuid", uuid.UUID, lambda value: [value.hex], uuid.UUID)


def _get_zone_key(zone: zoneinfo.ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Unsupported("it has a time zone without a key")
    return [zone.key]


def _register_times(codec: LiteralCodec) -> None:
    codec.register("date", datetime.date, lambda day: [str(day)], datetime.date.fromisoformat)

    def register_clock(tag: str, clock: type[datetime.time | datetime.datetime]) -> None:
        codec.register(
            tag,
            clock,
            lambda value: [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold],
            lambda text, zone, fold: clock.fromisoformat(text).replace(tzinfo=zone, fold=fold),
        )

    register_clock("time", datetime.time)
    register_clock("datetime", datetime.datetime)
    codec.register(
        "timedelta",
        datetime.timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        datetime.timedelta,
    )
    codec.register(
        "timezone", datetime.timezone, lambda zone: zone.__getinitargs__(), datetime.timezone
    )
    codec.register("zoneinfo", zoneinfo.ZoneInfo, _get_zone_key, zoneinfo.ZoneInfo)
