"""An all-to-all exchange."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._formats import Encoded
from ._options import TimeToLive, put_options
from ._values import decode, encode

if TYPE_CHECKING:
    from ._yard import Yard

# An output has one description. Where its values need their own, each piece starts with the
# lengths of that and of the value.
_DESCRIBED = b"python values 1"
_LENGTHS = struct.Struct("<QQ")
_ALIGNMENT = 16


class Committed(NamedTuple):
    """How an attempt at a map has ended."""

    won: bool
    """Whether this attempt is the map's output. If not, an earlier one is."""
    sizes: list[int]
    """The bytes of each partition in the map's output."""


def _wrap(value: Encoded) -> list[Any]:
    description, parts = value
    size = sum(memoryview(part).nbytes for part in parts)
    if not description and not size:
        return []
    header = _LENGTHS.pack(len(description), size) + description
    return [header, bytes(-len(header) % _ALIGNMENT), *parts, bytes(-size % _ALIGNMENT)]


def _unwrap(description: bytes, data: Any, allow_pickle: bool) -> Any:
    if description != _DESCRIBED:
        return memoryview(data)
    piece = memoryview(data)
    length, size = _LENGTHS.unpack_from(piece)
    end = _LENGTHS.size + length
    start = end + -end % _ALIGNMENT
    return decode(bytes(piece[_LENGTHS.size : end]), piece[start : start + size], allow_pickle)


class Shuffle:
    """A registered shuffle. It comes from `Yard.shuffle`, and can be pickled if its yard can."""

    def __init__(
        self,
        yard: Yard,
        id: int,
        maps: int | None,
        partitions: int | None,
        registration: int | None = None,
    ) -> None:
        self._yard, self.id, store = yard, id, yard._store()
        self._opened = store, store.shuffle(id, maps, partitions, registration)
        self.maps, self.partitions, self._registration = self._opened[1].registration

    def _shuffle(self) -> _native.Shuffle:
        store = self._yard._store()
        if self._opened[0] is not store:
            self._opened = store, store.shuffle(self.id, None, None, self._registration)
        return self._opened[1]

    def __reduce__(self) -> tuple[Callable[..., Shuffle], tuple[Any, ...]]:
        return Shuffle, (self._yard, self.id, None, None, self._registration)

    def __repr__(self) -> str:
        return f"<blockyard.Shuffle {self.id}: maps={self.maps}, partitions={self.partitions}>"

    def write(
        self,
        map: int,
        values: Iterable[Any],
        level: str = "DURABLE",
        *,
        min_copies: int | None = None,
        compress: str | None = None,
        ttl: TimeToLive = None,
        allow_pickle: bool = False,
    ) -> Committed:
        """Commit a map's output: a value for each partition, of any kind that `Yard.put` takes.

        None and empty buffers leave their partition empty. The first attempt at a map wins.
        """
        encoded = [(b"", []) if it is None else encode(it, allow_pickle) for it in values]
        described = any(description for description, _ in encoded)
        partitions = [_wrap(value) if described else value[1] for value in encoded]
        options = put_options(level, min_copies, compress, ttl)
        description = _DESCRIBED if described else b""
        return Committed(*self._shuffle().write(map, description, partitions, options))

    def read(
        self, partition: int, maps: Iterable[int] | None = None, *, allow_pickle: bool = False
    ) -> Iterator[Any]:
        """The values that all maps, or those named, wrote to a partition, in any order.

        It never ends early. If outputs are missing, it raises an `Error` with `missing_maps`.
        """
        pieces = self._shuffle().read(partition, None if maps is None else list(maps))
        # After an exception, a generator would seem to have ended.
        return starmap(partial(_unwrap, allow_pickle=allow_pickle), pieces)

    def missing_maps(self, maps: Iterable[int] | None = None) -> list[int]:
        """The maps that have no output, or none but on lost workers."""
        return self._shuffle().missing_maps(None if maps is None else list(maps))

    def remove(self) -> int:
        """Remove the shuffle everywhere, and say how many outputs it had."""
        return self._yard.remove_shuffle(self.id)
