"""One daemon with its own network namespace, firewall, wall clock and directory."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

MASTER = 0
WORKERS = [1, 2, 3, 4]
CLIENT_HOST = "10.74.0.1"
PORT = 7470
SPARK_PORT = 7337
SECRET_FILE = "secret"
MEMORY_BUDGET = 16 << 20
WORKER_TIMEOUT = 2
CLOCK_CACHE_SECONDS = 1


def get_host(machine_index: int) -> str:
    return f"10.74.0.{10 + machine_index}"


def get_address(machine_index: int) -> str:
    return f"{get_host(machine_index)}:{PORT}"


def run_command(command_line: str, input_text: str = "") -> str:
    return subprocess.run(
        command_line.split(), input=input_text, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def wait_until(description: str, predicate: Callable[[], object], timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timeout={timeout} s elapsed while waiting until {description}")
        time.sleep(0.05)


def find_faketime_library() -> Path:
    for pattern in ("lib*/faketime", "lib/*/faketime", "local/lib/faketime"):
        for path in Path("/usr").glob(f"{pattern}/libfaketimeMT.so.1"):
            return path
    raise FileNotFoundError("libfaketimeMT.so.1 is not under /usr; install libfaketime")


class Machine:
    def __init__(self, index: int, binary: str) -> None:
        self.index = index
        self.binary = binary
        self.name = f"machine-{index}"
        self.directory = Path(self.name)
        self.clock_file = Path(f"{self.name}.clock").absolute()
        self.faketime_prefix = (
            f"env LD_PRELOAD={find_faketime_library()} FAKETIME_TIMESTAMP_FILE={self.clock_file} "
            f"FAKETIME_CACHE_DURATION={CLOCK_CACHE_SECONDS} FAKETIME_DONT_FAKE_MONOTONIC=1 "
            "FAKETIME_FORCE_MONOTONIC_FIX=0 NO_FAKE_STAT=1"
        )
        self.set_clock_skew(0)
        # It exits at the end of its input, so with this process at the latest.
        self.namespace_owner = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        owner_pid = self.namespace_owner.pid
        namespace = f"/proc/{owner_pid}/ns/net"
        wait_until(
            f"{self.name} has a network namespace",
            lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"),
        )
        self.namespace_prefix = f"nsenter --net={namespace} setpriv --pdeathsig KILL"
        run_command(f"ip link add {self.name} up type veth peer name eth0 netns {owner_pid}")
        run_command(f"{self.namespace_prefix} ip address add {get_host(index)}/24 dev eth0")
        for device in ("eth0", "lo"):
            run_command(f"{self.namespace_prefix} ip link set {device} up")
        self.set_connected(True)

    def start_daemon(self) -> None:
        arguments = f"master --worker-timeout {WORKER_TIMEOUT}s --http off"
        if self.index != MASTER:
            arguments = (
                f"worker --master {get_address(MASTER)} --name {self.name} --disk 2GiB "
                f"--memory {MEMORY_BUDGET} --spark-listen 0.0.0.0:{SPARK_PORT} --insecure"
            )
        command_line = (
            f"{self.namespace_prefix} {self.faketime_prefix} {self.binary} {arguments} "
            f"--listen {get_address(self.index)} --dir {self.directory} --secret-file {SECRET_FILE}"
        )
        with open(f"{self.name}.log", "ab") as log_file:
            self.daemon = subprocess.Popen(command_line.split(), stderr=log_file)

    def stop_daemon(self, stop_signal: signal.Signals, own_exit_code: int | None = None) -> None:
        """The daemon must still be running, unless it has exited with `own_exit_code`."""
        self.daemon.send_signal(stop_signal)
        exit_code = self.daemon.wait(120)
        expected_code = 0 if stop_signal == signal.SIGTERM else -stop_signal
        assert exit_code in (expected_code, own_exit_code), (
            f"{self.name}: {exit_code=}, {expected_code=}"
        )

    @contextmanager
    def freeze_daemon(self) -> Iterator[None]:
        self.daemon.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.daemon.pid, os.WSTOPPED)
        yield
        self.daemon.send_signal(signal.SIGCONT)

    def set_connected(self, is_connected: bool) -> None:
        """The bridge drops a disconnected machine's packets with no notification."""
        run_command(f"ip link set {self.name} {'master switch' if is_connected else 'nomaster'}")

    def add_firewall_rules(self, rules_by_hook: dict[str, str]) -> None:
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}\n"
            for hook, rule in rules_by_hook.items()
        )
        run_command(f"{self.namespace_prefix} nft -f -", f"table ip chaos {{\n{chains}}}\n")

    def clear_firewall(self) -> int:
        """Delete the rules, and return the sum of their packet counters."""
        table = run_command(f"{self.namespace_prefix} nft list table ip chaos")
        run_command(f"{self.namespace_prefix} nft delete table ip chaos")
        return sum(map(int, re.findall(r"counter packets (\d+)", table)))

    def set_clock_skew(self, skew_seconds: int) -> None:
        """The daemon's wall clock follows within `CLOCK_CACHE_SECONDS`."""
        temporary_file = self.clock_file.with_suffix(".tmp")
        temporary_file.write_text(f"{skew_seconds:+}\n")
        temporary_file.replace(self.clock_file)
        measured_skew = int(run_command(f"{self.faketime_prefix} date +%s")) - time.time()
        assert abs(measured_skew - skew_seconds) < 60, f"{skew_seconds=}, {measured_skew=}"

    def get_resource_usage(self) -> dict[str, int]:
        status = Path(f"/proc/{self.daemon.pid}/status").read_text()
        journal_files = list(self.directory.glob("journal-*"))
        return {
            "descriptors": len(os.listdir(f"/proc/{self.daemon.pid}/fd")),
            "block files": len(list_block_files(self.directory)),
            "journal files": len(journal_files),
            "journal KiB": sum(map(_get_file_size, journal_files)) >> 10,
            "resident MiB": int(status.split("VmRSS:")[1].split()[0]) >> 10,
        }


def list_block_files(directory: Path) -> list[Path]:
    suffixes = (".seg", ".blk", ".idx", ".gone")
    return sorted(path for path in directory.iterdir() if path.suffix in suffixes)


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0  # A snapshot has replaced it.
