import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import blockyard

MIB = 1 << 20
COMMAND = str(Path(sys.executable).with_name("blockyard"))


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(120))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.005)


def memory_used(yard):
    return yard.status()["workers"][0]["memory_used"]


def churn(yard):
    """Writes over all the memory that is not pinned, several times."""
    for n in range(100):
        yard.put(f"churn {n}", bytes([n]) * (2 * MIB), "MEMORY_ONLY")
    for n in range(100):
        yard.remove(f"churn {n}")


class Daemon:
    def __init__(self, line, prefix=()):
        self.process = subprocess.Popen(
            [*prefix, COMMAND, *line.split()], stderr=subprocess.PIPE, text=True
        )
        for logged in self.process.stderr:
            if "dashboard is at " in logged:
                self.url = logged.split()[-1].rstrip("/")
            elif "listening on " in logged:
                break
        self.address = logged.split("listening on ")[1].strip()

    def stop(self, signal=9):
        self.process.send_signal(signal)
        self.process.communicate()
        return self.process.returncode


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for variable in ("BLOCKYARD_CONNECT", "BLOCKYARD_APP", "BLOCKYARD_SECRET_FILE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    daemons = []

    def start(line, prefix=()):
        daemons.append(Daemon(line, prefix))
        return daemons[-1]

    yield start
    for daemon in daemons:
        if daemon.process.poll() is None:
            daemon.stop()


@pytest.fixture
def daemon(start):
    return start("serve --listen 127.0.0.1:0 --memory 64MiB")


@pytest.fixture
def client(daemon):
    with blockyard.connect(daemon.address) as yard:
        yield yard


@pytest.fixture
def store():
    with blockyard.open("data", memory="64MiB") as yard:
        yield yard


@pytest.fixture(params=["embedded", "connected"])
def yard(request):
    return request.getfixturevalue("client" if request.param == "connected" else "store")


@pytest.fixture
def spawn():
    """Starts a script in another Python, which reads its input when it has to wait."""
    processes = []

    def spawn(script, python=sys.executable, prefix=(), **options):
        source = "import os, sys, blockyard\n" + textwrap.dedent(script)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([*prefix, python, "-uc", source], **pipes, **options))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.stdin.close()
        process.stdout.close()
        process.wait()


class Child:
    """A forked child that runs `work` when it is told to. Its exit code says how that went."""

    def __init__(self, work):
        told, self.tell = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self.tell)
                os.read(told, 1)
                work()
                os._exit(0)
            except BaseException as error:  # noqa: BLE001  Nothing may return into pytest.
                print(repr(error), file=sys.__stderr__)
                os._exit(1)
        os.close(told)

    def succeeds(self):
        os.write(self.tell, b".")
        os.close(self.tell)
        return os.waitpid(self.pid, 0)[1] == 0
