"""The fault kinds. Each function injects one fault, and ends it before it returns."""

import os
import random
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deployment import Cluster, get_foreign_directory
from history import Violation
from machine import (
    CLIENT_HOST,
    CLOCK_CACHE_SECONDS,
    MASTER,
    PORT,
    WORKERS,
    Machine,
    get_host,
    list_block_files,
    wait_until,
)
from probes import Probes

# Only a read detects corruption, so corruption on a second worker could reach a block's last replica.
CORRUPT_WORKER = 2
# Some faults end before the master detects them, and some exceed the worker timeout.
DURATIONS = [0.1, 0.5, 1.5, 2.5, 4.0]
STOP_SIGNALS = [signal.SIGKILL, signal.SIGTERM]
REJECT_VERDICTS = ["reject with tcp reset", "reject", "reject with icmp type admin-prohibited"]
# A worker exits with "conflict" if its directory has another cluster's blocks.
REFUSAL_EXIT_CODE = 4
SUBSTITUTE_DIRECTORY = Path("substitute")
SAVED_DIRECTORY = Path("saved")


@dataclass
class Fault:
    """The parameters of one fault. `duration` and `clock_skew` are in seconds."""

    cluster: Cluster
    probes: Probes
    rng: random.Random
    machine: Machine
    duration: float
    clock_skew: int

    def __post_init__(self) -> None:
        is_master = self.machine.index == MASTER
        self.probed_worker = self.rng.choice(WORKERS) if is_master else self.machine.index

    def log_detail(self, detail: str) -> None:
        print(f"{'':10}{detail}", flush=True)

    def wait_for_duration(self) -> None:
        time.sleep(self.duration)

    def stop_daemon(self, machine: Machine) -> None:
        stop_signal = self.rng.choice(STOP_SIGNALS)
        self.log_detail(f"{stop_signal.name} to {machine.name}")
        machine.stop_daemon(stop_signal)

    @contextmanager
    def probe_blocks(self) -> Iterator[None]:
        with self.probes.read_single_replicas(self.probed_worker):
            yield
            self.cluster.wait_until_healthy()

    def apply_firewall_rules(
        self, rules_by_hook: dict[str, str], start_event: threading.Event | None = None
    ) -> None:
        self.machine.add_firewall_rules(rules_by_hook)
        if start_event:
            start_event.set()
        self.wait_for_duration()
        self.log_detail(f"{self.machine.clear_firewall()} packets matched {rules_by_hook}")


def restart_daemon(stop_signal: signal.Signals, fault: Fault) -> None:
    with fault.probe_blocks():
        fault.machine.stop_daemon(stop_signal)
        fault.wait_for_duration()
        fault.machine.start_daemon()


def freeze_daemon(fault: Fault) -> None:
    with fault.probe_blocks(), fault.machine.freeze_daemon():
        fault.wait_for_duration()


def partition_machine(fault: Fault) -> None:
    with fault.probe_blocks():
        fault.machine.set_connected(False)
        fault.wait_for_duration()
        fault.machine.set_connected(True)


def drain_worker(fault: Fault) -> None:
    machine = fault.machine
    with fault.probe_blocks():
        fault.cluster.retry_command(f"drain {machine.name}")
        # If the drain has left a block's last replica here, this deletes it.
        machine.stop_daemon(signal.SIGTERM)
        for path in list_block_files(machine.directory):
            path.unlink()
        machine.start_daemon()
        fault.cluster.retry_command(f"drain --cancel {machine.name}")


def corrupt_files(fault: Fault) -> None:
    for path in list_block_files(fault.machine.directory):
        try:
            with path.open("r+b", buffering=0) as file:
                file_size = file.seek(0, os.SEEK_END)
                for _ in range(1 + file_size // 100_000):
                    offset = fault.rng.randrange(max(1, file_size))
                    flipped = bytes(byte ^ 0x10 for byte in os.pread(file.fileno(), 1, offset))
                    os.pwrite(file.fileno(), flipped, offset)
        except FileNotFoundError:
            pass  # It has been compacted or removed.


def _format_hosts(machine_indexes: list[int]) -> str:
    return "{ " + ", ".join(map(get_host, machine_indexes)) + " }"


def _choose_peers(fault: Fault) -> list[int]:
    peers = [index for index in WORKERS if index != fault.machine.index]
    return fault.rng.sample(peers, fault.rng.randint(1, len(peers)))


def _reject_connections(fault: Fault, machine_indexes: list[int]) -> None:
    hosts = _format_hosts(machine_indexes)
    # The resets that one rule generates must pass the other.
    action = f"tcp flags & rst == 0 counter {fault.rng.choice(REJECT_VERDICTS)}"
    with fault.probe_blocks():
        fault.apply_firewall_rules(
            {"input": f"ip saddr {hosts} {action}", "output": f"ip daddr {hosts} {action}"}
        )


def reject_master_connections(fault: Fault) -> None:
    _reject_connections(fault, [MASTER])


def reject_peer_connections(fault: Fault) -> None:
    _reject_connections(fault, _choose_peers(fault))


def drop_one_direction(fault: Fault) -> None:
    """Drop all packets in one direction, or only those of the connections opened in that direction."""
    peers = _choose_peers(fault)
    if fault.machine.index != MASTER:
        peers = fault.rng.choice([peers, [MASTER], [MASTER, *peers]])
    hook, address_field = fault.rng.choice([("input", "saddr"), ("output", "daddr")])
    port_match = fault.rng.choice(["", f"tcp dport {PORT} "])
    rule = f"ip {address_field} {_format_hosts(peers)} {port_match}counter drop"
    with fault.probe_blocks():
        fault.apply_firewall_rules({hook: rule})


def lose_responses(verdict: str, fault: Fault) -> None:
    """Segments without data pass, so that a request of any size arrives whole."""
    # An acknowledgement has at most 20 bytes of IP header and 60 of TCP header.
    rule = f"ip daddr {CLIENT_HOST} meta l4proto tcp ip length > 80 counter {verdict}"
    start_event = threading.Event()
    with fault.probes.put_every_size(fault.machine.index, start_event), fault.probe_blocks():
        fault.apply_firewall_rules({"output": rule}, start_event)


def skew_clock(fault: Fault) -> None:
    machine = fault.machine
    skew_seconds = fault.rng.choice([fault.clock_skew, -fault.clock_skew])
    fault.log_detail(f"{skew_seconds=}")
    with fault.probe_blocks():
        machine.set_clock_skew(skew_seconds)
        if fault.rng.random() < 0.5:
            fault.stop_daemon(machine)
            machine.start_daemon()
        time.sleep(CLOCK_CACHE_SECONDS + fault.duration)
        machine.set_clock_skew(0)
        time.sleep(CLOCK_CACHE_SECONDS)


def restart_master_without_holders(fault: Fault) -> None:
    cluster = fault.cluster
    peers = [cluster.machines[index] for index in _choose_peers(fault)]
    with fault.probe_blocks():
        # MEMORY_AND_DISK permits a loss at a kill, so only one holder may be killed.
        fault.stop_daemon(fault.machine)
        for peer in peers:
            fault.log_detail(f"SIGTERM to {peer.name}")
            peer.stop_daemon(signal.SIGTERM)
        fault.stop_daemon(cluster.master)
        cluster.master.start_daemon()
        cluster.retry_command("status")
        fault.wait_for_duration()
        for holder in [fault.machine, *peers]:
            holder.start_daemon()


@contextmanager
def _substitute_directory(machine: Machine) -> Iterator[None]:
    machine.directory.rename(SAVED_DIRECTORY)
    SUBSTITUTE_DIRECTORY.rename(machine.directory)
    yield
    machine.directory.rename(SUBSTITUTE_DIRECTORY)
    SAVED_DIRECTORY.rename(machine.directory)


def _copy_directory(machine: Machine) -> None:
    """Make the substitute a crash-consistent copy, which the following puts make outdated."""
    with machine.freeze_daemon():
        shutil.copytree(machine.directory, SUBSTITUTE_DIRECTORY)


def _restart_on_substitute(fault: Fault, may_refuse: bool = False) -> None:
    cluster = fault.cluster
    machine = fault.machine
    with fault.probe_blocks():
        fault.stop_daemon(machine)
        with _substitute_directory(machine):
            machine.start_daemon()
            # A daemon needs some time to start, which a short fault would not leave it.
            time.sleep(1 + fault.duration)
            machine.stop_daemon(signal.SIGKILL, REFUSAL_EXIT_CODE if may_refuse else None)
        original_names = (
            set() if machine is cluster.master else set(cluster.list_replaced_workers())
        )
        machine.start_daemon()
        wait_until(
            f"{machine.name} has its name again",
            lambda: original_names.isdisjoint(cluster.list_replaced_workers()),
        )
        cluster.wait_until_healthy()
        # The substitute's worker never returns, and repair has replaced its replicas.
        for name in cluster.list_replaced_workers():
            result = cluster.run_command(f"forget {name}")
            fault.log_detail(f"forget {name}: {(result.stdout + result.stderr).strip()}")
        wait_until("no replaced worker is listed", lambda: not cluster.list_replaced_workers())


def start_on_empty_directory(fault: Fault) -> None:
    SUBSTITUTE_DIRECTORY.mkdir()
    _restart_on_substitute(fault)


def start_on_outdated_directory(fault: Fault) -> None:
    _copy_directory(fault.machine)
    _restart_on_substitute(fault)


def start_on_foreign_directory(fault: Fault) -> None:
    def read_blocks(directory: Path) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in list_block_files(directory)}

    foreign_directory = get_foreign_directory(fault.machine)
    shutil.copytree(foreign_directory, SUBSTITUTE_DIRECTORY)
    _restart_on_substitute(fault, may_refuse=fault.machine.index != MASTER)
    if read_blocks(SUBSTITUTE_DIRECTORY) != read_blocks(foreign_directory):
        raise Violation(f"{fault.machine.name} has changed the block files of another cluster")


def replace_directory_while_running(fault: Fault) -> None:
    content = fault.rng.choice(["empty", "outdated", "foreign"])
    fault.log_detail(f"the substitute is {content}")
    if content == "empty":
        SUBSTITUTE_DIRECTORY.mkdir()
    elif content == "outdated":
        _copy_directory(fault.machine)
    else:
        shutil.copytree(get_foreign_directory(fault.machine), SUBSTITUTE_DIRECTORY)
    with fault.probe_blocks(), _substitute_directory(fault.machine):
        fault.wait_for_duration()


ALL_MACHINES = [MASTER, *WORKERS]
# For each kind, its function and the machines that it can affect.
FAULT_KINDS: dict[str, tuple[Callable[[Fault], None], list[int]]] = {
    "kill": (partial(restart_daemon, signal.SIGKILL), ALL_MACHINES),
    "restart": (partial(restart_daemon, signal.SIGTERM), ALL_MACHINES),
    "freeze": (freeze_daemon, ALL_MACHINES),
    "partition": (partition_machine, ALL_MACHINES),
    "drain": (drain_worker, WORKERS),
    "corrupt": (corrupt_files, [CORRUPT_WORKER]),
    "reject-master": (reject_master_connections, WORKERS),
    "reject-peers": (reject_peer_connections, WORKERS),
    "one-way": (drop_one_direction, ALL_MACHINES),
    "drop-responses": (partial(lose_responses, "drop"), WORKERS),
    "reset-responses": (partial(lose_responses, "reject with tcp reset"), WORKERS),
    "holders-down": (restart_master_without_holders, WORKERS),
    **{
        f"{kind}-{role}": (inject, machine_indexes)
        for role, machine_indexes in [("worker", WORKERS), ("master", [MASTER])]
        for kind, inject in [
            ("skewed", skew_clock),
            ("empty", start_on_empty_directory),
            ("outdated", start_on_outdated_directory),
            ("foreign", start_on_foreign_directory),
            ("replaced", replace_directory_while_running),
        ]
    },
}


def generate_schedule(kinds: list[str], seed: int) -> Iterator[tuple[str, int, float, int]]:
    """Yield a kind, a machine index, a duration and a seed. Each round has every kind once, shuffled."""
    rng = random.Random(seed)
    while True:
        for kind in rng.sample(kinds, len(kinds)):
            yield kind, rng.choice(FAULT_KINDS[kind][1]), rng.choice(DURATIONS), rng.getrandbits(60)


def inject_fault(kind: str, fault: Fault) -> None:
    FAULT_KINDS[kind][0](fault)
    fault.cluster.wait_until_healthy()
    if SUBSTITUTE_DIRECTORY.exists():
        shutil.rmtree(SUBSTITUTE_DIRECTORY)
