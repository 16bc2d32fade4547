"""Spark with blockyard's shuffle manager."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import (
    AUTHENTICATED,
    PORT,
    Application,
    Daemon,
    SparkDaemon,
    blockyard,
    eventually,
    listens,
    plugin,
    sparks_service,
)
from jobs import MAPS, Grouping, check_small_and_streamed_shuffles, check_sql
from py4j.protocol import Py4JJavaError
from pyspark import TaskContext

NEAR = f"worker --master 127.0.0.1:7470 --dir near --spark-listen 127.0.0.1:{PORT}"


def blocks():
    return sum(worker["blocks"] for worker in blockyard("status")[0]["workers"])


def test_losing_a_machine_costs_no_recomputation(own, tmp_path):
    own(Daemon("serve --workers 2"))
    near, spark = own(Daemon(NEAR)), own(Application(plugin()))
    job = Grouping(spark, 1024)
    job.grouped.count()
    outputs = blockyard(f"ls --app {spark.get_app_name()}")
    assert [len(output["locations"]) for output in outputs] == [2] * MAPS
    assert not spark.files("shuffle_*")

    spark.lose_machine(lambda: (near.kill(), shutil.rmtree("near")), lambda: own(Daemon(NEAR)))
    assert job.check(spark) == 0 and job.runs() == MAPS

    # Nor does losing executors in the middle of a stage, whose last map waits for that.
    def hold_the_last(part):
        while part == MAPS - 1 and not (tmp_path / "go").exists():
            time.sleep(0.05)

    def maps_done():
        tracker = spark.context.statusTracker()
        return sum(tracker.getStageInfo(it).numCompletedTasks for it in tracker.getActiveStageIds())

    job = Grouping(spark, 16, hold_the_last)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(job.grouped.collectAsMap)
        eventually(lambda: maps_done() == MAPS - 1)
        spark.replace_executors(lambda: None)
        (tmp_path / "go").touch()
    assert answer.result() == job.expected() and job.runs() == MAPS


def test_with_sparks_own_service_the_same_loss_runs_the_maps_again(own):
    service = own(sparks_service())
    spark = own(Application({"spark.shuffle.service.enabled": "true"}))
    job = Grouping(spark, 1024)
    job.grouped.count()
    spark.lose_machine(service.kill, lambda: own(sparks_service()))
    assert job.grouped.collectAsMap() == job.expected() and job.runs() == 2 * MAPS


def two_hosts(own):
    """Spark speculates only on another host than the slow attempt's."""
    master = "spark://127.0.0.1:7077"
    secret = " ".join(f"-D{key}={value}" for key, value in AUTHENTICATED.items())
    own(SparkDaemon(f"{secret} org.apache.spark.deploy.master.Master --host 127.0.0.1"))
    eventually(lambda: listens(7077))
    for host in ["127.0.0.2", "127.0.0.3"]:
        flags = f"--host {host} --cores 1 --memory 1g --work-dir work-{host}"
        own(SparkDaemon(f"{secret} org.apache.spark.deploy.worker.Worker {flags} {master}"))
    return {"spark.master": master}


def check_skewed_join(spark):
    """Nine rows of ten have one key, and most partitions are empty."""
    left = "select if(id % 10 = 0, id % 3, 7) as k, id, sha2(string(id), 256) as h"
    query = f"""select k, l.id, h from ({left} from range(0, 60000, 1, 6)) l
        join (select id as k from range(0, 8, 1, 2)) r using (k)"""
    joined = spark.sql(query)
    rows, _ = spark.measured(joined.collect)
    assert "skew=true" in joined._jdf.queryExecution().executedPlan().toString()
    assert sorted(row[:2] for row in rows) == sorted(
        (7 if n % 10 else n % 3, n) for n in range(60000)
    )


def check_speculation(spark, marks):
    """The first attempt at map 0 waits until the job has ended without it."""

    def compute(part, _):
        attempt = TaskContext.get().attemptNumber()
        (marks / f"attempt-{part}-{attempt}").touch()
        while (part, attempt) == (0, 0) and not (marks / "done").exists():
            time.sleep(0.05)
        return [(n % 5, part) for n in range(100)] if part < 3 else []

    rdd = spark.context.range(4, numSlices=4).mapPartitionsWithIndex(compute)
    answer, _ = spark.measured(rdd.reduceByKey(int.__add__, 9).collectAsMap)
    (marks / "done").touch()
    assert answer == dict.fromkeys(range(5), 60) and (marks / "attempt-0-1").exists()


def test_jobs_give_the_right_answers_and_leave_nothing(own, tmp_path):
    encrypted = {"spark.network.crypto.enabled": "true"}
    own(Daemon("serve --workers 2"))
    own(Daemon(f"{NEAR} --spark-secret-file secret --spark-conf spark.network.crypto.enabled=true"))
    adaptive = {
        "spark.sql.autoBroadcastJoinThreshold": "-1",
        "spark.sql.adaptive.advisoryPartitionSizeInBytes": "512k",
        "spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes": "512k",
        "spark.speculation": "true",
        "spark.speculation.quantile": "0.75",
        "spark.speculation.efficiency.enabled": "false",
    }
    spark = own(Application(plugin() | AUTHENTICATED | encrypted | adaptive | two_hosts(own)))
    job = Grouping(spark, 16)
    job.check(spark)
    assert blocks() >= 2 * MAPS
    job.grouped.cleanShuffleDependencies(blocking=True)
    eventually(lambda: blocks() == 0)

    assert check_small_and_streamed_shuffles(spark) == 0
    check_sql(spark)
    check_skewed_join(spark)
    check_speculation(spark, tmp_path)
    assert blocks() > 0
    spark.context.stop()
    eventually(lambda: blocks() == 0)


def test_the_driver_names_a_bad_set_up_and_its_blocks_go_only_once_it_is_dead(own):
    timeout = 3
    local = {"spark.master": "local[2]", "spark.blockyard.appTimeout": f"{timeout}s"}
    spark = own(Application(plugin() | local))
    with pytest.raises(Py4JJavaError, match=f"no blockyard worker answers at localhost:{PORT}"):
        Grouping(spark, 16).grouped.count()
    own(Daemon(f"serve --worker-timeout 6s --spark-listen 127.0.0.1:{PORT}"))
    with pytest.raises(Py4JJavaError, match="MEMORY_AND_DISK_2 needs 2 workers"):
        Grouping(spark, 16).grouped.count()

    own(Daemon("worker --master 127.0.0.1:7470 --dir second"))
    job = Grouping(spark, 16)
    job.grouped.count()
    # Nothing happening for more than the timeout is what is tested.
    quiet_until = time.monotonic() + 2 * timeout
    while time.monotonic() < quiet_until:
        assert blocks() == 2 * MAPS
    job.check(spark)
    spark.kill()
    eventually(lambda: blocks() == 0)
