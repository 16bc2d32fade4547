"""The store."""

from __future__ import annotations

import builtins
import json
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from . import _native, _tables
from ._compute_locks import lock_name
from ._errors import Conflict, Error, Invalid, NoSpace, NotFound, Unsupported
from ._options import TimeToLive, put_options
from ._shuffle import Shuffle
from ._status import BlockStatus, ClusterStatus
from ._values import decode, encode, has_several_encodings, holds_value

# The address, the app, the secret's file, and whether any daemon is trusted.
_Connection = tuple[str, str, str | None, bool]


class PutResult(NamedTuple):
    """What a put stored."""

    size: int
    level: str
    """It is stronger than asked if an earlier put's was."""
    copies: int
    existed: bool
    """Whether the name already held this content."""


class Quota(NamedTuple):
    """An app's quota."""

    limit: int | None
    used: int
    """What the sizes of its blocks add up to."""


def connect(
    address: str | None = None,
    app: str | None = None,
    *,
    secret_file: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> Yard:
    """Connect to any daemon of a cluster, or to several with commas between them.

    On the daemon's own machine, blocks are read and written in its memory. `app` is the namespace
    of the blocks. `secret_file` and `insecure` are as the command's flags.

    Arguments that are not given come from BLOCKYARD_CONNECT, BLOCKYARD_APP and
    BLOCKYARD_SECRET_FILE. Without those, the address is 127.0.0.1:7470 and the app is "default".
    """
    if address is None:
        address = os.environ.get("BLOCKYARD_CONNECT", "127.0.0.1:7470")
    if app is None:
        app = os.environ.get("BLOCKYARD_APP", "default")
    if secret_file is None:
        secret_file = os.environ.get("BLOCKYARD_SECRET_FILE") or None
    secret = None if secret_file is None else os.path.abspath(os.path.expanduser(secret_file))
    return _connect((address, app, secret, insecure))


def _connect(connection: _Connection) -> Yard:
    return Yard(_native.Store.connect(*connection), connection)


def open(
    directory: str | os.PathLike[str],
    app: str = "default",
    *,
    memory: int | str | None = None,
    disk: int | str | None = None,
    external: str | None = None,
    quota: int | str | None = None,
    rejoin: bool = False,
) -> Yard:
    """Open a store inside this process, with its files in `directory`. A leading `~` is expanded.

    The budgets are bytes, or sizes such as "1GiB". The defaults are a quarter of the machine's
    memory and half of the free disk. `external` is the URL of an object store. `quota` limits
    what each app's blocks add up to. `rejoin` opens a directory as it is, although blocks are
    missing from it or it belongs to a cluster.
    """
    directory = os.path.expanduser(directory)
    store = _native.Store.open(
        directory, app, _size(memory), _size(disk), external, _size(quota), rejoin
    )
    return Yard(store, None)


def _size(size: int | str | None) -> str | None:
    return None if size is None else str(size)


class Yard:
    """The blocks of one app. It comes from `connect` or `open`, and is a context manager.

    Any number of threads may share it. A connected one can also be pickled, and used after a fork.
    """

    def __init__(self, store: _native.Store, connection: _Connection | None) -> None:
        self._own_store, self._connection, self._closed = store, connection, False
        if connection is None:
            # A clean stop is what saves MEMORY_AND_DISK blocks, so it must also come at exit.
            weakref.finalize(self, store.close)

    def _store(self) -> _native.Store:
        if self._closed:
            raise Invalid("the store has been closed")
        if self._own_store.inherited:
            if self._connection is None:
                raise Invalid(
                    "an embedded store cannot be used after a fork; to share blocks between "
                    "processes, run `blockyard serve` and use blockyard.connect"
                )
            self._own_store = _native.Store.connect(*self._connection)
        return self._own_store

    def __reduce__(self) -> tuple[Callable[[_Connection], Yard], tuple[_Connection]]:
        if self._connection is None:
            raise Unsupported("an embedded store stays in its process; use blockyard.connect")
        return _connect, (self._connection,)

    def __repr__(self) -> str:
        where = f"connected to {self._connection[0]!r}" if self._connection else "embedded"
        return f"<blockyard.Yard, {'closed' if self._closed else where}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, or stop an embedded store cleanly. Values that were got stay valid."""
        self._closed = True
        self._own_store.close()

    def put(
        self,
        name: str,
        value: Any,
        level: str = "DURABLE",
        *,
        min_copies: int | None = None,
        compress: str | None = None,
        ttl: TimeToLive = None,
        allow_pickle: bool = False,
    ) -> PutResult:
        """Store a copy of a buffer, a NumPy array, an Arrow table, or a pandas or Polars frame.

        Blocks never change: the same value again succeeds, and another raises `Conflict`. `level`
        is a name such as "MEMORY_AND_DISK_2", and `compress` is "lz4" or "zstd". After `ttl`, which is
        seconds, a timedelta or a text such as "10m", the block is deleted. A value that a get
        would not return exactly raises `Unsupported`, unless `allow_pickle` is set.
        """
        options = put_options(level, min_copies, compress, ttl)
        description, parts = encode(value, allow_pickle)
        try:
            return PutResult(*self._store().put(name, description, parts, options))
        except Conflict:
            block = (
                self._get_equal_block(name, value) if has_several_encodings(description) else None
            )
            if block is None:
                raise
        # A put of the block's own bytes applies the level and the time to live.
        return PutResult(*self._store().put(name, block[0], [block[1]], options))

    def _get_equal_block(self, name: str, value: Any) -> tuple[bytes, _native.View] | None:
        """The block, if it is readable and holds `value` in another encoding."""
        try:
            block = self._store().get(name)
        except Error:
            return None
        return block if block and holds_value(*block, value) else None

    def get(self, name: str, *, allow_pickle: bool = False) -> Any:
        """The value, read-only and of the kind that was put. A buffer comes back as a memoryview.

        On the store's own machine it is not copied, and its block stays in memory while it lives.
        It raises `NotFound` if there is none.
        """
        block = self._store().get(name)
        if block is None:
            raise NotFound(f"there is no block {name!r}")
        return self._decode(block, allow_pickle)

    def _decode(self, block: tuple[bytes, _native.View], allow_pickle: bool) -> Any:
        if block[0] == _tables.DESCRIPTION:
            return _tables.assemble(block[1], self.get_many)
        return decode(*block, allow_pickle)

    def get_many(self, names: Iterable[str], *, allow_pickle: bool = False) -> builtins.list[Any]:
        """One value for each name, or None where there is none. It is faster than many gets."""
        if isinstance(names, str):
            raise Invalid("get_many takes several names; for one, use get")
        blocks = self._store().get_many(builtins.list(names))
        return [block and self._decode(block, allow_pickle) for block in blocks]

    def get_or_compute(
        self,
        name: str,
        compute: Callable[[], Any],
        level: str = "DURABLE",
        *,
        min_copies: int | None = None,
        compress: str | None = None,
        ttl: TimeToLive = None,
        allow_pickle: bool = False,
    ) -> Any:
        """The value, computed and stored first if there is none.

        Of all callers that ask at the same time, in any process, one computes. If it fails, the
        next one does. A result for which there is no space is still returned. If `compute` asks for
        the same name, that call raises `Invalid`.
        """
        store, options = self._store(), put_options(level, min_copies, compress, ttl)
        if block := store.get(name):
            return self._decode(block, allow_pickle)
        with lock_name(self._connection[:2] if self._connection else store, name):
            # Usually the thread that held the lock has stored the block.
            if not (block := store.get(name)):
                turn = store.take_turn(name)
                try:
                    if not (block := store.get(name)):
                        value = compute()
                        # A plain put has been quicker, or the result cannot be kept.
                        with suppress(Conflict, NoSpace):
                            store.put(name, *encode(value, allow_pickle), options)
                        block = store.get(name)
                finally:
                    turn.release()
        return self._decode(block, allow_pickle) if block else value

    def remove(self, name: str) -> bool:
        """Remove a block everywhere, and say whether it was there. Its readers are not disturbed."""
        return self._store().remove(name)

    def clear(self) -> int:
        """Remove all blocks, shuffles and broadcasts of the app, and say how many blocks went."""
        return self._store().clear()

    def __contains__(self, name: str) -> bool:
        return self._store().stat(name) is not None

    def stat(self, name: str) -> BlockStatus:
        """Where a block is. It raises `NotFound` if there is none."""
        text = self._store().stat(name)
        if text is None:
            raise NotFound(f"there is no block {name!r}")
        status: BlockStatus = json.loads(text)
        return status

    def list(self, prefix: str = "") -> builtins.list[BlockStatus]:
        """The blocks whose names start with `prefix`, sorted by name."""
        blocks: builtins.list[BlockStatus] = json.loads(self._store().list(prefix))
        return blocks

    def status(self) -> ClusterStatus:
        """The workers, and how full they are."""
        status: ClusterStatus = json.loads(self._store().status())
        return status

    def quota(self) -> Quota:
        """The app's quota, and how much of it is taken. An embedded store must be opened with one."""
        return Quota(*self._store().quota())

    def set_quota(self, limit: int | str | None) -> None:
        """Have puts raise `NoSpace` where the app's blocks would add up to more than `limit`.

        The limit is stored. With None, the app has what the store was started with.
        """
        self._store().set_quota(_size(limit))

    def shuffle(self, id: int, maps: int | None = None, partitions: int | None = None) -> Shuffle:
        """Register a shuffle, or open it from any process. To only open it, give no counts.

        Maps are numbered from 0. With `partitions` alone they may have any ids, and readers name
        those that they want.
        """
        if maps is not None and partitions is None:
            raise Invalid("a shuffle that is given its maps needs its partitions too")
        return Shuffle(self, id, maps, partitions)

    def remove_shuffle(self, id: int) -> int:
        """Remove a shuffle everywhere, and say how many outputs it had."""
        return self._store().remove_shuffle(id)

    def broadcast(
        self,
        id: int,
        value: Any,
        level: str = "DURABLE",
        *,
        min_copies: int | None = None,
        compress: str | None = None,
        ttl: TimeToLive = None,
        allow_pickle: bool = False,
    ) -> None:
        """Make a value available to every machine. Each that reads it serves it to the others."""
        options = put_options(level, min_copies, compress, ttl)
        self._store().broadcast(id, *encode(value, allow_pickle), options)

    def read_broadcast(self, id: int, *, allow_pickle: bool = False) -> Any:
        """A broadcast's value, read-only. It raises `NotFound` if there is none."""
        block = self._store().read_broadcast(id)
        if block is None:
            raise NotFound(f"there is no broadcast {id}")
        return decode(*block, allow_pickle)

    def release_broadcast(self, id: int) -> int:
        """Delete the copies that a broadcast's readers have kept, and say how many there were."""
        return self._store().release_broadcast(id)

    def remove_broadcast(self, id: int) -> int:
        """Remove a broadcast everywhere, and say how many blocks it had."""
        return self._store().remove_broadcast(id)
