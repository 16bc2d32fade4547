"""Blocks that exist for one fault, and that a fault affects more surely than those of the random clients."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from history import PERMITTED_ERRORS, RETRY_DELAY, History, Version, retry_call
from interfaces import INTERFACE_KINDS, open_interface
from machine import MASTER

PUT_SIZES = [0, 1, 4000, 65_537, 300_000, 1 << 20, (1 << 20) + 1, 5 << 20]


class Probes:
    def __init__(self, binary: str, seed: int, ttl: int) -> None:
        self.binary = binary
        self.rng = random.Random(seed)
        self.ttl = ttl
        self.apps: list[str] = []
        """The apps that may have blocks. Each history has its own."""

    def _create_history(self, kind: str, machine_index: int) -> History:
        app = f"probe{len(self.apps)}@run"
        self.apps.append(app)
        interface = retry_call(lambda: open_interface(kind, app, self.binary, machine_index))
        return History(interface, f"{app} ({kind})")

    @contextmanager
    def read_single_replicas(self, worker_index: int) -> Iterator[None]:
        """Put unreplicated blocks on a worker through each interface, and read them during the body.

        The body must leave the cluster healthy. The blocks must then be readable, and are removed.
        """
        histories = []
        for kind in INTERFACE_KINDS:
            history = self._create_history(kind, worker_index)
            for ttl in (None, self.ttl):
                version = Version(self.rng.getrandbits(60), 4000, "DURABLE", ttl)
                retry_call(partial(history.put_block, history.allocate_name(), version))
            # The reads have to work while that worker is down.
            history.interface = retry_call(
                partial(open_interface, kind, self.apps[-1], self.binary, MASTER)
            )
            histories.append(history)
        stop_event = threading.Event()
        with ThreadPoolExecutor(len(histories)) as pool:
            readers = [pool.submit(_read_blocks, history, stop_event) for history in histories]
            try:
                yield
            finally:
                stop_event.set()
                for reader in readers:
                    reader.result()
        for history in histories:
            for name in history.possible_versions:
                history.verify_final_state(name)
                retry_call(partial(history.remove_block, name))

    @contextmanager
    def put_every_size(self, worker_index: int, start_event: threading.Event) -> Iterator[None]:
        """At `start_event`, put a block of each size through a worker, and remove it once acknowledged.

        The connections are open before that, so that the response to the put is the first one lost. The
        body must leave the cluster healthy. No retry or late request may then have restored a block.
        """
        histories = [self._create_history("python", worker_index) for _ in PUT_SIZES]
        for history in histories:
            history.verify_final_state(history.allocate_name())
        with ThreadPoolExecutor(len(histories)) as pool:
            writers = [
                pool.submit(_put_and_remove, history, size, start_event)
                for history, size in zip(histories, PUT_SIZES, strict=True)
            ]
            try:
                yield
            finally:
                start_event.set()
        for history, writer in zip(histories, writers, strict=True):
            writer.result()
            history.verify_final_state(0)
            retry_call(partial(history.remove_block, 0))


def _read_blocks(history: History, stop_event: threading.Event) -> None:
    while not stop_event.wait(RETRY_DELAY):
        with suppress(*PERMITTED_ERRORS):
            history.verify_get(random.choice(list(history.possible_versions)))


def _put_and_remove(history: History, size: int, start_event: threading.Event) -> None:
    start_event.wait()
    with suppress(*PERMITTED_ERRORS):
        history.put_block(0, Version(size, size, "DURABLE_2"))
        history.verify_get(0)
        history.remove_block(0)
