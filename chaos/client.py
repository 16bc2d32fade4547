"""A client process. It makes random calls until it has input, verifies every name, and prints its counts."""

import json
import random
import select
import sys

from history import PERMITTED_ERRORS, RETRY_DELAY, History, Version
from interfaces import open_interface

WRITABLE_NAME_COUNT = 200
SIZE_WEIGHTS = {
    0: 5,
    1: 10,
    100: 40,
    4000: 60,
    20_000: 40,
    70_000: 20,
    300_000: 20,
    1 << 20: 2,
    3 << 20: 1,
}
# The first two survive any one fault, and the third also one more on the worker with corrupt files.
LEVELS = ["DURABLE_2", "DISK_ONLY_2", "MEMORY_AND_DISK_3"]


class Workload:
    """Random calls. A name whose put or removal has failed is only read from then on."""

    def __init__(self, history: History, rng: random.Random, ttl: int) -> None:
        self.history = history
        self.rng = rng
        self.ttl = ttl
        self.writable_names: list[int] = []

    def run_call(self) -> bool:
        """Make one call, and return whether it succeeded."""
        if len(self.writable_names) < WRITABLE_NAME_COUNT:
            self.writable_names.append(self.history.allocate_name())
        name = self.rng.choice(self.writable_names)
        (version,) = self.history.possible_versions[name]
        sample = self.rng.random()
        try:
            if sample < 0.05:
                self.history.verify_get(self.rng.randrange(len(self.history.possible_versions)))
            elif sample < (0.86 if version else 0.4):
                self.history.verify_get(name)
            else:
                self.writable_names.remove(name)
                self._write_name(name, version, sample)
                self.writable_names.append(name)
        except PERMITTED_ERRORS:
            return False
        return True

    def _write_name(self, name: int, version: Version | None, sample: float) -> None:
        if version is None or sample < 0.88:
            self.history.put_block(name, version or self._generate_version())
        elif sample < 0.89 and self.history.interface.detects_conflicts:
            self.history.verify_conflict(name, version)
        else:
            self.history.remove_block(name)

    def _generate_version(self) -> Version:
        (base_size,) = self.rng.choices(list(SIZE_WEIGHTS), list(SIZE_WEIGHTS.values()))
        return Version(
            seed=self.rng.getrandbits(60),
            size=base_size and base_size + self.rng.randrange(64),
            level=self.rng.choice(LEVELS),
            ttl=self.rng.choice([None, None, self.ttl]),
        )


def main(kind: str, machine: str, app: str, binary: str, seed: str, delay: str, ttl: str) -> None:
    history = History(open_interface(kind, app, binary, int(machine)), f"{app} ({kind})")
    workload = Workload(history, random.Random(seed + app), int(ttl))
    print("ready", flush=True)
    timeout = 0.0
    while not select.select([sys.stdin], [], [], timeout)[0]:
        timeout = float(delay) if workload.run_call() else RETRY_DELAY
    for name in history.possible_versions:
        history.verify_final_state(name)
    print(json.dumps({"call_counts": history.call_counts, "max_latency": history.max_latency}))


if __name__ == "__main__":
    main(*sys.argv[1:])
