"""Real Spark applications, with two executor processes, beside real daemons.

Use it in a network namespace that has only loopback, with the Python whose pyspark is wanted.
BLOCKYARD names the command, and PLUGIN the jar.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

PORT = 7337
SPARK = Path(pyspark.__file__).parent
QUICK_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
# Long enough for the line break in SASL's Base64.
SECRET = "0123456789abcdef" * 4
AUTHENTICATED = {"spark.authenticate": "true", "spark.authenticate.secret": SECRET}


def prepare(home: Path) -> dict[str, str]:
    """Makes `home` fit to be the working directory, and gives the variables that go with it."""
    # Spark's workers write into SPARK_HOME.
    (home / "spark").mkdir()
    for name in ["bin", "jars", "python"]:
        (home / "spark" / name).symlink_to(SPARK / name)
    (home / "secret").write_text(SECRET + "\r\n")
    core = next(SPARK.glob("jars/spark-core_*")).name
    return {
        "SPARK_HOME": str(home / "spark"),
        "SPARK_LOCAL_DIRS": str(home / "local"),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_SCALA_VERSION": core.removeprefix("spark-core_").split("-")[0],
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(Path(__file__).parent),
        "XDG_CONFIG_HOME": str(home),
    }


def plugin() -> dict[str, str]:
    return {
        "spark.shuffle.manager": "org.blockyard.spark.BlockyardShuffleManager",
        "spark.driver.extraClassPath": os.environ["PLUGIN"],
        "spark.executor.extraClassPath": os.environ["PLUGIN"],
        # It has to work with Spark's default.
        "spark.shuffle.readHostLocalDisk": "true",
    }


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.05)


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def descendants(root: int) -> dict[int, str]:
    """The ids and command lines of the processes that `root` has started, however indirectly."""
    found: dict[int, str] = {}
    for children in Path(f"/proc/{root}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                found |= {child: Path(f"/proc/{child}/cmdline").read_text(), **descendants(child)}
    return found


class Process:
    process: subprocess.Popen[bytes]

    def kill(self) -> None:
        if self.process.poll() is None:
            for pid in [self.process.pid, *descendants(self.process.pid)]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Daemon(Process):
    def __init__(self, line: str) -> None:
        log = Path(f"log-{time.monotonic_ns()}")
        with log.open("w") as file:
            self.process = subprocess.Popen([os.environ["BLOCKYARD"], *line.split()], stderr=file)
        eventually(lambda: "listening on" in log.read_text() or self.process.poll())
        assert self.process.poll() is None, log.read_text()


def blockyard(line: str) -> list[Any]:
    output = subprocess.check_output([os.environ["BLOCKYARD"], *line.split(), "--json"])
    return [json.loads(line) for line in output.splitlines()]


class SparkDaemon(Process):
    """One of Spark's own, given as Java's arguments."""

    def __init__(self, line: str, jvm: str = QUICK_START) -> None:
        options = ["-Dspark.shuffle.service.db.enabled=false", "-Dspark.master.rest.enabled=false"]
        command = ["java", *jvm.split(), *options, "-cp", f"{SPARK}/jars/*", *line.split()]
        self.process = subprocess.Popen(command, stdout=sys.stderr)


def sparks_service(jvm: str = QUICK_START) -> Process:
    service = SparkDaemon("org.apache.spark.deploy.ExternalShuffleService", jvm)
    eventually(lambda: listens(PORT))
    return service


class Application(Process):
    def __init__(self, settings: dict[str, str]) -> None:
        # Each has a JVM of its own, whose class path is set when it starts.
        pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None
        conf = {
            "spark.master": "local-cluster[2,1,1024]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.extraJavaOptions": QUICK_START,
            "spark.executor.extraJavaOptions": QUICK_START,
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.locality.wait": "0",
            "spark.shuffle.io.retryWait": "1s",
            "spark.sql.shuffle.partitions": "16",
            # Otherwise blocks on the same host would not cross the socket.
            "spark.shuffle.readHostLocalDisk": "false",
            "spark.storage.localDiskByExecutors.cacheSize": "0",
            # Larger requests are fetched as streams.
            "spark.network.maxRemoteBlockSizeFetchToMem": "512k",
            **settings,
        }
        self.context = pyspark.SparkContext(conf=pyspark.SparkConf().setAll(conf.items()))
        self.process = self.context._gateway.proc
        if not conf["spark.master"].startswith("local["):
            eventually(lambda: len(self.executors()) == 2)

    def get_app_name(self) -> str:
        """The blockyard app that has this run's outputs."""
        run_token = self.context._jsc.sc().conf().get("spark.blockyard.runToken")
        return f"{self.context.applicationId}@{run_token}"

    def sql(self, query: str) -> Any:
        return SparkSession(self.context).sql(query)

    def executors(self) -> set[str]:
        ids = self.context._jsc.sc().getExecutorIds()
        return {ids.apply(n) for n in range(ids.size())}

    def executor_processes(self) -> list[int]:
        started = descendants(self.process.pid).items()
        return [pid for pid, command in started if "CoarseGrainedExecutorBackend" in command]

    def replace_executors(self, meanwhile: Callable[[], object]) -> None:
        old, processes = self.executors(), self.executor_processes()
        assert len(processes) == 2
        for pid in processes:
            os.kill(pid, signal.SIGKILL)
        meanwhile()
        eventually(lambda: len(now := self.executors()) == 2 and not now & old)

    def lose_machine(self, lose_service: Callable[[], object], start: Callable[[], object]) -> None:
        def wipe() -> None:
            lose_service()
            for path in self.files("shuffle_*"):
                path.unlink()
            start()

        self.replace_executors(wipe)

    def files(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in Path("local").rglob(pattern)]

    def measured(self, action: Callable[[], Any]) -> tuple[Any, int]:
        """Gives the action's result, and the bytes that were read from local files.

        Spark hides faults by recomputing, so it checks that bytes crossed the socket at first try.
        """
        group, tracker = f"group {time.monotonic_ns()}", self.context.statusTracker()
        self.context.setJobGroup(group, group)
        result, core = action(), self.context._jsc.sc()
        core.listenerBus().waitUntilEmpty()
        jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(group))
        stages = [core.statusStore().lastStageAttempt(it) for job in jobs for it in job.stageIds]
        assert not any(stage.attemptId() or stage.numFailedTasks() for stage in stages)
        assert sum(stage.shuffleRemoteBytesRead() for stage in stages) > 0
        return result, sum(stage.shuffleLocalBytesRead() for stage in stages)

    def kill(self) -> None:
        super().kill()
        pyspark.SparkContext._active_spark_context = None
        SparkSession._instantiatedSession = SparkSession._activeSession = None
