"""The checker: the responses that a client has received, and so the values that each name may have."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic, sleep
from typing import Protocol, TypeVar

import blockyard

T = TypeVar("T")

CALL_TIMEOUT = 60.0
RETRY_DELAY = 0.1
RETRY_COUNT = 50
# During a fault, a call may fail with these and with no other error.
PERMITTED_ERRORS = (blockyard.Unavailable, blockyard.Corrupt)


@dataclass(frozen=True)
class Version:
    """The arguments of a put. `ttl` is in seconds."""

    seed: int
    size: int
    level: str
    ttl: int | None = None

    def generate_content(self) -> bytes:
        return random.Random(self.seed).randbytes(self.size)


class Interface(Protocol):
    """A client API. Its calls raise blockyard's exceptions, and `get` returns None for "not found"."""

    detects_conflicts: bool

    def put(self, name: int, version: Version) -> None: ...
    def get(self, name: int) -> bytes | None: ...
    def remove(self, name: int) -> None: ...


class Violation(Exception):
    """The cluster has broken an invariant."""


def retry_call(call: Callable[[], T]) -> T:
    """After a fault, a connection that it has broken may still fail. A block may not stay unreadable."""
    for _ in range(RETRY_COUNT):
        try:
            return call()
        except blockyard.Unavailable:
            sleep(RETRY_DELAY)
    return call()


@dataclass
class History:
    """One client's names. No other client writes them, so each has its last acknowledged value.

    A put or a removal that fails may take effect at any later time, so its name has two possible values.
    """

    interface: Interface
    label: str
    possible_versions: dict[int, set[Version | None]] = field(default_factory=dict)
    """For each name, the versions that a get may return. None stands for "not found"."""
    call_counts: Counter[str] = field(default_factory=Counter)
    max_latency: float = 0.0

    def allocate_name(self) -> int:
        name = len(self.possible_versions)
        self.possible_versions[name] = {None}
        return name

    def verify_get(self, name: int) -> None:
        content = self._time_call("gets", lambda: self.interface.get(name))
        versions = self.possible_versions[name]
        if content is None:
            if None not in versions:
                raise self._create_violation('an acknowledged block is "not found"', name)
        elif versions == {None}:
            raise self._create_violation("a removed block is readable", name)
        elif not any(version and version.generate_content() == content for version in versions):
            raise self._create_violation(f"a get returned {len(content)} wrong bytes", name)

    def put_block(self, name: int, version: Version) -> None:
        """Put a name that is absent or has `version`."""
        self.possible_versions[name].add(version)
        try:
            self._time_call("puts", lambda: self.interface.put(name, version))
        except blockyard.Conflict as error:
            raise self._create_violation(f"a put has a false conflict ({error})", name) from None
        self.possible_versions[name] = {version}

    def remove_block(self, name: int) -> None:
        self.possible_versions[name].add(None)
        self._time_call("removals", lambda: self.interface.remove(name))
        self.possible_versions[name] = {None}

    def verify_conflict(self, name: int, stored_version: Version) -> None:
        other_version = replace(stored_version, size=int(stored_version.size == 0))
        try:
            self._time_call("puts", lambda: self.interface.put(name, other_version))
        except blockyard.Conflict:
            return
        raise self._create_violation("a put has replaced an acknowledged block", name)

    def verify_final_state(self, name: int) -> None:
        try:
            retry_call(lambda: self.verify_get(name))
        except PERMITTED_ERRORS as error:
            raise self._create_violation(f"a get fails with no fault ({error})", name) from None

    def _create_violation(self, message: str, name: int) -> Violation:
        return Violation(
            f"{self.label}: {message}: name={name}, expected={self.possible_versions[name]}"
        )

    def _time_call(self, kind: str, call: Callable[[], T]) -> T:
        self.call_counts[kind] += 1
        start_time = monotonic()
        try:
            return call()
        except PERMITTED_ERRORS:
            self.call_counts["failed"] += 1
            raise
        finally:
            latency = monotonic() - start_time
            self.max_latency = max(self.max_latency, latency)
            if latency > CALL_TIMEOUT:
                raise Violation(f"{self.label}: one of the {kind} took {latency:.0f} s")
