"""Times blockyard, Ray's object store and Valkey from Python, in turns.

Each line of output is a work, a size, a system and microseconds. Gets are the first of each
object, in another process than the writer's. `valkey-server` must be on PATH.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import hiredis  # noqa: F401  Without it, redis-py silently falls back to a slow parser.
import numpy as np
import pyarrow as pa
import ray
import redis

import blockyard

KIB, MIB = 1 << 10, 1 << 20
SIZES = (4 * KIB, 64 * KIB, MIB, 64 * MIB)
MEMORY = 512 * MIB
ROUNDS = 5
# Ray's objects are in memory, and spill when that is full.
LEVEL = "MEMORY_AND_DISK"


def microseconds_each(action: Callable[[Any], object], items: Sequence[Any]) -> float:
    start = time.perf_counter()
    for item in items:
        action(item)
    return (time.perf_counter() - start) / len(items) * 1e6


def make(kind: str, size: int) -> Any:
    data = np.random.default_rng(size).bytes(size)
    array = np.frombuffer(data, dtype=np.int64).copy()
    columns = {f"c{n}": column for n, column in enumerate(np.split(array, 4))}
    return {"bytes": data, "array": array, "table": pa.table(columns)}[kind]


class Store(Protocol):
    name: str

    def put(self, name: str, value: Any) -> Any:
        """Gives what a get takes."""

    def getter(self) -> Callable[[Any], Any]: ...
    def clear(self) -> None: ...


@functools.cache
def connection(address: str) -> Any:
    if address.startswith("unix:"):
        return redis.Redis.from_url(address, single_connection_client=True, socket_read_size=MIB)
    return blockyard.connect(address, insecure=True)


class Blockyard:
    name = "blockyard"

    def __init__(self, address: str) -> None:
        self.address = address

    def put(self, name: str, value: Any) -> str:
        connection(self.address).put(name, value, LEVEL)
        return name

    def getter(self) -> Any:
        return connection(self.address).get

    def clear(self) -> None:
        connection(self.address).clear()


class Valkey(Blockyard):
    name = "Valkey"

    def put(self, name: str, value: Any) -> str:
        # redis-py sends a memoryview without copying it, at the price of two more writes.
        connection(self.address).set(name, memoryview(value) if len(value) >= MIB else value)
        return name

    def clear(self) -> None:
        connection(self.address).flushall()


class Ray:
    name = "Ray"

    def put(self, name: str, value: Any) -> Any:
        return ray.put(value)

    def getter(self) -> Any:
        return ray.get

    def clear(self) -> None:
        # It frees objects in the background, once their references are gone.
        time.sleep(0.5)


def time_gets(store: Store, handles: list[Any], kind: str, size: int) -> float:
    get, expected = store.getter(), make(kind, size)
    microseconds = microseconds_each(get, handles)
    for handle in handles[:: len(handles) // 2]:
        got = get(handle)
        assert np.array_equal(got, expected) if kind == "array" else got == expected
    return microseconds


def one_round(store: Store, kind: str, size: int, count: int) -> dict[str, float]:
    value, handles = make(kind, size), []
    put = microseconds_each(lambda n: handles.append(store.put(str(n), value)), range(count))
    # One of Ray's workers is the other process for all three.
    return {"put": put, "get": ray.get(ray.remote(time_gets).remote(store, handles, kind, size))}


def race(stores: Sequence[Store], kind: str, size: int, count: int, note: str = "") -> None:
    for round in range(3 if note else ROUNDS + 1):
        for store in stores:
            times = one_round(store, kind, size, count)
            store.clear()
            for work, microseconds in times.items() if round else ():
                print(f"{work} {kind}{note}", size, store.name, microseconds, sep="\t")


def time_copies(size: int, count: int) -> None:
    """The limit of a put: one copy into as much warm memory."""
    value, arena = make("array", size), np.ones((count, size // 8), np.int64)
    for _ in range(ROUNDS):
        microseconds = microseconds_each(lambda row: np.copyto(row, value), list(arena))
        print("put array", size, "one copy", microseconds, sep="\t")


@contextmanager
def server(command: str, ready: str, home: str) -> Iterator[str]:
    """Yields what follows `ready` in its output."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command.split(), cwd=home, text=True, **pipes) as process:
        try:
            yield next(it for it in process.stdout or () if ready in it).split(ready)[1].strip()
        finally:
            process.kill()


@contextmanager
def local_ray(home: str) -> Iterator[None]:
    # Ray queries cloud metadata services unless this file exists.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=MEMORY,
        logging_level="warning",
        log_to_driver=False,
        runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}},
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
    )
    try:
        yield
    finally:
        ray.shutdown()


def main(home: str) -> None:
    with ExitStack() as stack:
        serve = f"{sys.executable} -m blockyard serve --listen 127.0.0.1:0 --insecure"
        daemon = server(f"{serve} --memory {MEMORY}", "listening on", home)
        valkey = server(f"valkey-server --port 0 --unixsocket {home}/socket", "Ready to", home)
        stores: list[Store] = [Blockyard(stack.enter_context(daemon)), Ray()]
        stack.enter_context(valkey)
        stack.enter_context(local_ray(home))
        connection(f"unix://{home}/socket").config_set("save", "")
        for size in SIZES:
            count = min(1000, MEMORY // 2 // size)
            race([*stores, Valkey(f"unix://{home}/socket")], "bytes", size, count)
            race(stores, "array", size, count)
            time_copies(size, count)
            race(stores, "table", size, count)
        for size in SIZES[2:]:
            race(stores, "array", size, 3 * MEMORY // size, ", 3 times the memory")


if __name__ == "__main__":
    # Ray reads these when it is imported. Without them it looks for a routable address.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", f"import stores; stores.main({home!r})"]
        environment = {**os.environ, **quiet, "HOME": home}
        subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
