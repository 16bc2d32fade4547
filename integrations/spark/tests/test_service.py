"""Unmodified Spark, with blockyard as its external shuffle service."""

import subprocess

import pyspark
import pytest
from cluster import AUTHENTICATED, PORT, Application, Daemon, eventually
from jobs import MAPS, Grouping, check_small_and_streamed_shuffles, check_sql, rows

SERVE = f"serve --spark-listen 127.0.0.1:{PORT} --spark-dir local"
SERVICE = {
    "spark.shuffle.service.enabled": "true",
    "spark.shuffle.service.fetch.rdd.enabled": "true",
    "spark.shuffle.service.removeShuffle": "true",
}


def check_output_outlives_executors(spark, lose_them):
    shuffled, cached = Grouping(spark, 64), Grouping(spark, 64)
    cached.source.persist(pyspark.StorageLevel.DISK_ONLY)
    shuffled.grouped.union(cached.source).count()
    lose_them()
    assert shuffled.check(spark) == 0
    assert cached.source.collect() == [row for part in range(MAPS) for row in rows(part, 64)]
    assert shuffled.runs() == cached.runs() == MAPS

    dependency = shuffled.grouped._jrdd.rdd().dependencies().head()
    while not dependency.getClass().getName().endswith("ShuffleDependency"):
        dependency = dependency.rdd().dependencies().head()
    patterns = ["rdd_*", f"shuffle_{dependency.shuffleId()}_*.data"]
    assert len(spark.files(*patterns)) == 2 * MAPS
    cached.source.unpersist(blocking=True)
    shuffled.grouped.cleanShuffleDependencies(blocking=True)
    eventually(lambda: not spark.files(*patterns))


def test_jobs_run_and_nothing_is_recomputed_when_executors_and_the_service_are_killed(own):
    service, spark = own(Daemon(SERVE)), own(Application(SERVICE))
    check_small_and_streamed_shuffles(spark)
    check_sql(spark)

    def kill_all():
        spark.replace_executors(lambda: (service.kill(), own(Daemon(SERVE))))

    check_output_outlives_executors(spark, kill_all)


def test_dynamic_allocation_retires_executors_whose_output_is_still_needed(own):
    own(Daemon(SERVE))
    dynamic = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "false",
        "spark.dynamicAllocation.initialExecutors": "2",
        "spark.dynamicAllocation.executorIdleTimeout": "3s",
    }
    spark = own(Application(SERVICE | dynamic))

    def retire_all():
        eventually(lambda: not spark.executors() and not spark.executor_processes())

    check_output_outlives_executors(spark, retire_all)


def engine(version, mode):
    return {
        "spark.network.crypto.enabled": "true",
        "spark.network.crypto.saslFallback": "false",
        "spark.network.crypto.authEngineVersion": version,
        "spark.network.crypto.cipher": f"AES/{mode}/NoPadding",
    }


def tls(tmp_path):
    """Spark's own servers take the key from a store, and blockyard from PEM files."""
    for line in [
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out chain.pem",
        "pkcs12 -export -inkey key.pem -in chain.pem -out store.p12 -passout pass:password",
    ]:
        subprocess.run(["openssl", *line.split()], check=True, capture_output=True)
    enabled = {"spark.ssl.rpc.enabled": "true"}
    pem = {"spark.ssl.rpc.privateKey": "key.pem", "spark.ssl.rpc.certChain": "chain.pem"}
    store = {"spark.ssl.rpc.keyStore": str(tmp_path / "store.p12")}
    return enabled | pem, enabled | store | {"spark.ssl.rpc.keyStorePassword": "password"}


# Spark 3.5 has no TLS. Between them, the two releases try each version with each cipher.
KINDS = (
    ["1 CTR", "2 GCM", "SASL"] if pyspark.__version__ < "4" else ["2 CTR", "1 GCM", "SASL", "TLS"]
)


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_authenticate_and_encrypt(own, tmp_path, kind):
    both = engine(*kind.split()) if " " in kind else {}
    ours, theirs = tls(tmp_path) if kind == "TLS" else (both, both)
    flags = " ".join(f"--spark-conf {key}={value}" for key, value in ours.items())
    own(Daemon(f"{SERVE} --spark-secret-file secret {flags}"))
    check_small_and_streamed_shuffles(own(Application(SERVICE | AUTHENTICATED | theirs)))
