"""Runs that have the same application id. As a script, this file is the driver of one run."""

import json
import subprocess
import sys
from operator import add
from pathlib import Path

import pyspark
import pytest
from cluster import PORT, QUICK_START, Daemon, Process, plugin

MAP_COUNT, ROW_COUNT = 4, 4000
SETTINGS = {
    "spark.master": "local-cluster[1,1,1024]",
    "spark.app.name": "nightly",
    "spark.master.useAppNameAsAppId.enabled": "true",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.extraJavaOptions": QUICK_START,
    "spark.executor.extraJavaOptions": QUICK_START,
    "spark.ui.enabled": "false",
    "spark.shuffle.registration.maxAttempts": "1",
}


def run_driver(value, settings):
    """Prints the sum of ROW_COUNT times `value` for each line of standard input."""
    context = pyspark.SparkContext(conf=pyspark.SparkConf().setAll(settings.items()))
    map_log = Path(f"maps-{value}").absolute()

    def generate_rows(_):
        with map_log.open("a") as file:
            print("run", file=file)
        return [(0, value)] * (ROW_COUNT // MAP_COUNT)

    total = context.range(MAP_COUNT, numSlices=MAP_COUNT).mapPartitions(generate_rows)
    total = total.reduceByKey(add, 1).values()
    for _ in sys.stdin:
        print(json.dumps([context.applicationId, *total.collect()]), flush=True)
    context.stop()


class Run(Process):
    def __init__(self, value, settings):
        self.value = value
        command = [sys.executable, __file__, str(value), json.dumps(SETTINGS | settings)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def check_sum(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        application_id, total = json.loads(self.process.stdout.readline())
        # Spark 3.5 has no setting that fixes the id in standalone mode.
        assert application_id == "nightly" or pyspark.__version__ < "4"
        assert total == self.value * ROW_COUNT
        assert len(Path(f"maps-{self.value}").read_text().split()) == MAP_COUNT

    def stop(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


@pytest.mark.parametrize("mode", ["plugin", "service"])
def test_each_run_reads_and_removes_only_its_own_outputs(own, mode):
    own(Daemon(f"serve --workers 2 --spark-listen 127.0.0.1:{PORT} --spark-dir local"))
    settings = {
        # A conf that is copied from an earlier context has that context's token.
        "plugin": plugin() | {"spark.blockyard.runToken": "copied"},
        "service": {"spark.shuffle.service.enabled": "true"},
    }[mode]
    killed = own(Run(3, settings))
    killed.check_sum()
    killed.kill()

    first = own(Run(5, settings))
    first.check_sum()
    concurrent = own(Run(7, settings))
    concurrent.check_sum()
    first.check_sum()
    concurrent.stop()
    first.check_sum()


if __name__ == "__main__":
    run_driver(int(sys.argv[1]), json.loads(sys.argv[2]))
