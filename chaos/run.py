"""Runs a cluster under load through a seeded sequence of faults, and verifies its invariants.

It needs the Python package, iproute2, util-linux, nftables, libfaketime, and permission to create user
namespaces. All traffic stays in network namespaces of its own. docs/reliability.md lists the checks.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from deployment import Cluster
from faults import FAULT_KINDS, Fault, generate_schedule, inject_fault
from history import CALL_TIMEOUT, Violation
from machine import MASTER, MEMORY_BUDGET, WORKERS, Machine, run_command, wait_until
from probes import Probes

ISOLATED_VARIABLE = "CHAOS_IS_ISOLATED"
# The interface, the machine to connect to, whether the client runs on it, and the delay between calls.
CLIENTS = [
    *[("python", MASTER, False, 0.001)] * 2,
    ("python", 2, False, 0.001),
    ("python", 3, False, 0.001),
    ("python", 1, True, 0.001),  # It uses that worker's shared memory.
    ("command", MASTER, False, 0.1),
    ("spark", MASTER, False, 0.01),
]
MAX_RESOURCE_GROWTH = {
    # Up to three connections to each peer and three from it, and two open segments with their indexes.
    "descriptors": 6 * len(WORKERS) + 4,
    "block files": 4,
    # A log of up to 4 MiB, and one snapshot.
    "journal files": 2,
    "journal KiB": 5 << 10,
    "resident MiB": (MEMORY_BUDGET >> 20) + 48,
}


def start_clients(cluster: Cluster, seed: int, ttl: int) -> dict[str, subprocess.Popen[str]]:
    clients = {}
    script = Path(__file__).with_name("client.py")
    for client_index, (kind, machine_index, is_local, delay) in enumerate(CLIENTS):
        app = f"client{client_index}@run"
        prefix = "setpriv --pdeathsig KILL"
        if is_local:
            prefix = cluster.machines[machine_index].namespace_prefix
        arguments = [script, kind, machine_index, app, cluster.binary, seed, delay, ttl]
        command = [*prefix.split(), sys.executable, *map(str, arguments)]
        clients[app] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    for client in clients.values():
        assert client.stdout and client.stdout.readline() == "ready\n"
    return clients


def verify_no_leaks(cluster: Cluster, apps: list[str], initial_usage: list[dict[str, int]]) -> None:
    for app in apps:
        cluster.run_command(f"rm --all --app {app}").check_returncode()

    def is_empty() -> bool:
        (status,) = cluster.query_json("status")
        keys = ("blocks", "memory_used", "disk_used")
        usage = status["blocks"] + sum(worker[key] for worker in status["workers"] for key in keys)
        return usage == 0 and not any(worker["holders"] for worker in cluster.query_json("memory"))

    def is_within_limits(machine: Machine) -> bool:
        return all(
            value <= initial_usage[machine.index][key] + MAX_RESOURCE_GROWTH[key]
            for key, value in machine.get_resource_usage().items()
        )

    wait_until("no block, pin or reservation is left", is_empty, 30)
    for machine in cluster.machines:
        try:
            wait_until(f"{machine.name} releases its resources", partial(is_within_limits, machine))
        finally:
            print(
                f"{machine.name}: {initial_usage[machine.index]} -> {machine.get_resource_usage()}"
            )


def run_test(binary: str, minutes: float, seed: int, kinds: list[str]) -> None:
    # No block may expire during the run, and a skewed clock is past every expiry time.
    ttl = int(60 * minutes) + 3600
    clock_skew = 2 * ttl
    cluster = Cluster(binary)
    initial_usage = [machine.get_resource_usage() for machine in cluster.machines]
    clients = start_clients(cluster, seed, ttl)
    probes = Probes(binary, seed, ttl)
    fault_counts = Counter[str]()
    start_time = time.monotonic()
    for kind, machine_index, duration, fault_seed in generate_schedule(kinds, seed):
        time.sleep(1)
        for app, client in clients.items():
            if client.poll() is not None:
                raise Violation(f"{app} has exited; its error is above")
        elapsed = time.monotonic() - start_time
        if elapsed >= 60 * minutes:
            break
        machine = cluster.machines[machine_index]
        timestamp = time.strftime("%H:%M:%SZ", time.gmtime())
        print(f"{elapsed:6.0f} s  {kind} {machine.name} {duration=} at {timestamp}", flush=True)
        rng = random.Random(fault_seed)
        inject_fault(kind, Fault(cluster, probes, rng, machine, duration, clock_skew))
        fault_counts[kind] += 1

    call_counts = Counter[str]()
    max_latency = 0.0
    for client in clients.values():
        print("stop", file=client.stdin, flush=True)
    for app, client in clients.items():
        output, _ = client.communicate(timeout=10 * CALL_TIMEOUT)
        if client.returncode:
            raise Violation(f"{app} has failed its final verification; its error is above")
        print(app, output.strip())
        report = json.loads(output)
        call_counts.update(report["call_counts"])
        max_latency = max(max_latency, report["max_latency"])
    verify_no_leaks(cluster, [*clients, *probes.apps], initial_usage)
    failed_count = call_counts.pop("failed", 0)
    if 2 * failed_count > call_counts.total():
        raise Violation(
            f"{failed_count} of {call_counts.total()} calls failed, so little was tested"
        )
    print(f"Passed: {fault_counts.total()} faults {dict(fault_counts)};")
    print(f"{call_counts.total()} calls {dict(call_counts)}, of which {failed_count} failed")
    print(f"as unavailable or corrupt, and the slowest took {max_latency:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--command", default=str(Path(sys.executable).with_name("blockyard")))
    parser.add_argument("--faults", nargs="+", choices=FAULT_KINDS, default=list(FAULT_KINDS))
    options = parser.parse_args()
    if ISOLATED_VARIABLE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", command, {**os.environ, ISOLATED_VARIABLE: "1"})
    # libfaketime leaves files there when its process is killed.
    run_command("mount -t tmpfs tmpfs /dev/shm")
    binary = os.path.abspath(options.command)
    directory = tempfile.mkdtemp(prefix="blockyard-chaos-")
    print(f"Seed {options.seed}. After a failure, the logs and the data stay in {directory}.")
    os.chdir(directory)
    # A rebuild during the run must not change what the daemons restart with.
    run_test(
        os.path.abspath(shutil.copy(binary, ".")), options.minutes, options.seed, options.faults
    )
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
