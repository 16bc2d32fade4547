"""Which thread of this process computes a block.

The others wait here, so only one thread of a process waits in the store for each name.
"""

import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from ._errors import Invalid, Unavailable

_TIMEOUT_SECONDS = 120


class _NameLock:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.owner: int | None = None


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.name_locks = weakref.WeakValueDictionary[Hashable, _NameLock]()


_registry = _Registry()


def _reset_registry() -> None:
    """A forked child has none of the threads that held locks."""
    global _registry
    _registry = _Registry()


os.register_at_fork(after_in_child=_reset_registry)


@contextmanager
def lock_name(namespace: Hashable, name: str) -> Iterator[None]:
    """`namespace` identifies the store and the app."""
    with _registry.lock:
        name_lock = _registry.name_locks.setdefault((namespace, name), _NameLock())
    if name_lock.owner == threading.get_ident():
        raise Invalid(
            f"get_or_compute({name!r}) is reentrant: its compute function asks for the same name"
        )
    if not name_lock.lock.acquire(timeout=_TIMEOUT_SECONDS):
        raise Unavailable(f"another thread is still computing {name!r} after {_TIMEOUT_SECONDS} s")
    try:
        name_lock.owner = threading.get_ident()
        yield
    finally:
        name_lock.owner = None
        name_lock.lock.release()
