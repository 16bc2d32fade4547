"""A master and its workers on one bridge, and the operator's commands."""

import json
import signal
import subprocess
from pathlib import Path
from typing import Any

from machine import (
    CLIENT_HOST,
    MASTER,
    SECRET_FILE,
    WORKERS,
    Machine,
    get_address,
    run_command,
    wait_until,
)


def get_foreign_directory(machine: Machine) -> Path:
    """A directory of another cluster, for a daemon with the role of `machine`."""
    return Path("foreign-master" if machine.index == MASTER else "foreign-worker")


class Cluster:
    def __init__(self, binary: str) -> None:
        self.binary = binary
        run_command(f"{binary} secret {SECRET_FILE}")
        run_command("ip link set lo up")
        run_command("ip link add switch up type bridge")
        run_command(f"ip address add {CLIENT_HOST}/24 dev switch")
        self.machines = [Machine(index, binary) for index in [MASTER, *WORKERS]]
        self.master, *self.workers = self.machines
        self._create_foreign_directories()
        for machine in self.machines:
            machine.start_daemon()
        self.wait_until_healthy()

    def _create_foreign_directories(self) -> None:
        machines = [self.master, self.workers[0]]
        for machine in machines:
            machine.start_daemon()
        self.retry_command(f"put foreign {SECRET_FILE}")
        for machine in reversed(machines):
            machine.stop_daemon(signal.SIGTERM)
            machine.directory.rename(get_foreign_directory(machine))

    def run_command(self, arguments: str) -> subprocess.CompletedProcess[str]:
        flags = f"--connect {get_address(MASTER)} --secret-file {SECRET_FILE}"
        command = f"{self.binary} {arguments} {flags}".split()
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def retry_command(self, arguments: str) -> None:
        wait_until(f"`{arguments}` succeeds", lambda: self.run_command(arguments).returncode == 0)

    def query_json(self, arguments: str) -> list[Any]:
        """One value for each line of the command's output, so none if it fails."""
        output = self.run_command(f"{arguments} --json").stdout
        return [json.loads(line) for line in output.splitlines()]

    def list_replaced_workers(self) -> list[str]:
        """The workers whose name a worker with another directory has taken."""
        return [
            worker["name"]
            for status in self.query_json("status")
            for worker in status["workers"]
            if "~" in worker["name"]
        ]

    def wait_until_healthy(self) -> None:
        """Wait until every machine's worker has sent its block report, and every block has its replicas."""
        expected_names = {machine.name for machine in self.workers}

        def is_healthy() -> bool:
            for machine in self.machines:
                exit_code = machine.daemon.poll()
                assert exit_code is None, f"{machine.name} has exited by itself: {exit_code=}"
            # `memory` lists only the workers whose block report is complete.
            return len(self.query_json("memory")) == len(WORKERS) and any(
                status["under_replicated"] == 0 and get_live_names(status) == expected_names
                for status in self.query_json("status")
            )

        def get_live_names(status: Any) -> set[str]:
            return {worker["name"] for worker in status["workers"] if worker["state"] == "live"}

        wait_until("the cluster is healthy", is_healthy)
