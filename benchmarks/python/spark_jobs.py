"""Times whole Spark jobs on Spark's own shuffle service, and on blockyard with the plugin.

Each line of output is a work, a size, a system and seconds. BLOCKYARD names the command, and PLUGIN
the jar. It starts applications as the plugin's tests do.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, chdir
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "integrations/spark/tests"))
import cluster

ROUNDS = 3
SORT_ROWS, JOIN_ROWS = 8_000_000, 1_000_000
ROW_LEN = 48
SETTINGS = {
    "spark.master": "local-cluster[2,1,2048]",
    "spark.executor.memory": "2g",
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.executor.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.network.maxRemoteBlockSizeFetchToMem": "200m",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
}


def table(rows: int, maps: int) -> str:
    columns = ", ".join(f"xxhash64(id, {n}) as c{n}" for n in range(ROW_LEN // 8 - 1))
    return f"(select id, {columns} from range(0, {rows}, 1, {maps}))"


SORT = f"select * from {table(SORT_ROWS, 16)} order by c0"
JOIN = f"select * from {table(JOIN_ROWS, 100)} a join {table(JOIN_ROWS, 100)} b using (c0)"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def job(spark: cluster.Application, query: str, partitions: int, rows: int) -> Callable[[], None]:
    """Running it again uses the same shuffles."""
    spark.sql(f"set spark.sql.shuffle.partitions={partitions}")
    result = spark.sql(query)._jdf.queryExecution().toRdd()

    def run() -> None:
        assert result.count() == rows

    return run


def start_service(stack: ExitStack, level: str | None) -> Callable[[], None]:
    """Gives what kills it and deletes its data."""
    if level is None:
        service = cluster.sparks_service(
            "-XX:+UseParallelGC -Dio.netty.leakDetection.level=disabled"
        )
        stack.callback(service.kill)
        return service.kill
    directory = tempfile.mkdtemp(dir=".")
    flags = f"--dir {directory} --memory 1GiB --spark-listen 127.0.0.1:{cluster.PORT}"
    worker = cluster.Daemon(f"worker --master 127.0.0.1:7470 {flags}")
    stack.callback(worker.kill)

    def lose() -> None:
        worker.kill()
        shutil.rmtree(directory)

    return lose


def measure(system: str, level: str | None, stack: ExitStack) -> None:
    def report(work: str, rows: int, value: float) -> None:
        print(work, rows * ROW_LEN, system, value, sep="\t")

    settings = SETTINGS | {"spark.shuffle.service.enabled": "true"}
    if level:
        stack.callback(cluster.Daemon("serve --workers 2 --memory 2GiB").kill)
        settings |= cluster.plugin() | {"spark.blockyard.level": level}
    lose_service = start_service(stack, level)
    spark = cluster.Application(settings)
    stack.callback(spark.kill)
    for round in range(ROUNDS + 1):
        sort = seconds(lambda: job(spark, SORT, 16, SORT_ROWS)())
        join = seconds(lambda: job(spark, JOIN, 200, JOIN_ROWS)())
        if round:
            report("sort, 16 by 16", SORT_ROWS, sort)
            report("join, twice 100 by 200", 2 * JOIN_ROWS, join)

    read_sorted = job(spark, SORT, 16, SORT_ROWS)
    read_sorted()
    spark.lose_machine(lose_service, lambda: start_service(stack, level))
    report("the sort's last stage, after a machine is lost", SORT_ROWS, seconds(read_sorted))


def main() -> None:
    systems = {"Spark": None, "1 copy": "MEMORY_AND_DISK", "2 copies": "MEMORY_AND_DISK_2"}
    for system, level in systems.items():
        with tempfile.TemporaryDirectory() as home, chdir(home), ExitStack() as stack:
            os.environ.update(cluster.prepare(Path(home)))
            measure(system, level, stack)


if __name__ == "__main__":
    main()
