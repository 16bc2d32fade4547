import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from conftest import COMMAND, MIB, eventually

import blockyard


def test_blocks_are_looked_up_listed_and_removed(yard):
    yard.put("a1", b"one", "DISK_ONLY")
    yard.put("a2", b"2" * 100_000, compress="zstd")
    yard.put("b", b"")
    assert [None if it is None else bytes(it) for it in yard.get_many(["b", "c", "a1"])] == [
        b"",
        None,
        b"one",
    ]
    assert [(it["name"], it["size"]) for it in yard.list("a")] == [("a1", 3), ("a2", 100_000)]
    assert yard.stat("a2")["locations"][0]["disk_bytes"] < 1000
    assert yard.status()["blocks"] == 3
    assert set(yard.status()["workers"][0]) == set(blockyard.WorkerStatus.__annotations__)
    assert "a1" in yard and yard.remove("a1") and not yard.remove("a1") and "a1" not in yard
    assert yard.clear() == 2


def test_each_failure_has_its_own_exception_and_names_its_cause(yard):
    yard.put("a", b"one")
    for exception, cause, call in [
        (KeyError, "^there is no block 'b'$", lambda: yard.get("b")),
        (blockyard.NotFound, "'b'", lambda: yard.stat("b")),
        (blockyard.Conflict, "different content", lambda: yard.put("a", b"two")),
        (blockyard.NoSpace, "budget", lambda: yard.put("b", bytes(65 * MIB), "MEMORY_ONLY")),
        (blockyard.Unavailable, "2 copies", lambda: yard.put("b", b"", "DURABLE_2")),
        (ValueError, "MEMORY_ONLY", lambda: yard.put("b", b"", "MEMORY")),
        (ValueError, "control characters", lambda: yard.get("a\n")),
        (blockyard.Unavailable, "blockyard serve", lambda: blockyard.connect("127.0.0.1:1")),
        (ValueError, "lots", lambda: blockyard.open("other", memory="lots")),
    ]:
        with pytest.raises(exception, match=cause) as raised:
            call()
        assert isinstance(pickle.loads(pickle.dumps(raised.value)), blockyard.Error)
    yard.close()
    with pytest.raises(blockyard.Error, match="closed"):
        yard.get("a")


def test_damage_on_disk_is_an_error(yard):
    value = os.urandom(1000)
    yard.put("a", value, "DISK_ONLY")
    for path in Path().glob("*/*.seg"):
        path.write_bytes(path.read_bytes().replace(value[:16], bytes(16)))
    with pytest.raises(blockyard.Corrupt):
        yard.get("a")


def test_a_daemon_with_a_secret_admits_only_those_who_have_it(start):
    subprocess.run([COMMAND, "secret", "secret"], check=True)
    address = start("serve --listen 127.0.0.1:0 --secret-file secret").address
    with pytest.raises(blockyard.Denied):
        blockyard.connect(address)
    yard = blockyard.connect(address, "mine", secret_file="secret")
    yard.put("a", b"one")
    assert pickle.loads(pickle.dumps(yard)).stat("a")["app"] == "mine"


def test_an_embedded_store_saves_its_blocks_even_if_it_is_never_closed(spawn):
    script = "blockyard.kept = blockyard.open('data'); blockyard.kept.put('a', b'1', 'OFF_HEAP')"
    assert spawn(script).wait() == 0
    with blockyard.open("data") as yard:
        assert yard.get("a") == b"1"


def test_more_data_than_memory_spills_and_outlives_its_writer(daemon, client, spawn):
    script = f"""
        import numpy
        yard = blockyard.connect("{daemon.address}")
        for n in range(40):
            yard.put(str(n), numpy.full(1 << 19, n), "MEMORY_AND_DISK")
        os._exit(0)
        """
    assert spawn(script).wait() == 0
    assert all((client.get(str(n)) == n).all() for n in range(40))
    assert client.status()["workers"][0]["spilled"] >= 24


def test_a_copy_is_read_after_its_first_worker_is_killed(daemon, start):
    worker = start(f"worker --master {daemon.address} --dir second")
    yard, value = blockyard.connect(worker.address), np.arange(MIB)
    assert yard.put("a", value, "MEMORY_ONLY_2").copies == 2
    worker.stop()
    assert np.array_equal(yard.get("a"), value)


def test_one_client_serves_many_threads_and_one_of_them_computes(yard):
    runs = []

    def work(thread):
        for n in range(20):
            value = np.full(1 << n, thread, "u1")
            yard.put(f"{thread} {n}", value, "MEMORY_AND_DISK")
            assert np.array_equal(yard.get(f"{thread} {n}"), value)
        return yard.get_or_compute("once", lambda: runs.append(thread) or np.arange(5)).sum()

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(12))) == [10] * 12
    assert len(runs) == 1


def test_a_failed_computation_leaves_the_turn_to_the_next_and_a_large_result_is_returned(yard):
    with pytest.raises(ZeroDivisionError):
        yard.get_or_compute("a", lambda: 1 / 0)
    assert len(yard.get_or_compute("a", lambda: bytes(65 * MIB), "MEMORY_ONLY")) == 65 * MIB
    assert "a" not in yard


@pytest.mark.parametrize("wait_call", ["acquire", "take_turn"])
def test_ctrl_c_interrupts_a_wait_while_other_threads_run(yard, wait_call):
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    computing, finish = threading.Event(), threading.Event()

    def slowly():
        computing.set()
        finish.wait()
        return b"result"

    def is_waiting(frame):
        return frame.f_globals["__name__"].startswith("blockyard") and wait_call in line_of(frame)

    def interrupt():
        # This thread gets to run only if the call that waits has released the GIL.
        main = threading.main_thread().ident
        eventually(lambda: is_waiting(sys._current_frames()[main]))
        os.kill(os.getpid(), signal.SIGINT)

    def compute_as_another_process():
        turn = yard._store().take_turn("a")
        yard.put("a", slowly())
        turn.release()
        return yard.get("a")

    with ThreadPoolExecutor() as pool:
        if wait_call == "acquire":
            first = pool.submit(yard.get_or_compute, "a", slowly)
        else:
            first = pool.submit(compute_as_another_process)
        computing.wait()
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            yard.get_or_compute("a", lambda: b"never")
        finish.set()
    assert first.result() == yard.get("a") == b"result"


def line_of(frame):
    return Path(frame.f_code.co_filename).read_text().splitlines()[frame.f_lineno - 1]


def test_ctrl_c_interrupts_a_call_to_a_frozen_daemon(daemon, client):
    client.put("a", bytes(MIB))
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    for call in [lambda: client.get("a"), lambda: blockyard.connect(daemon.address)]:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt) as raised:
            call()
        assert raised.value.__context__ is None
    daemon.process.send_signal(signal.SIGCONT)
    client.remove("a")
    eventually(lambda: client.status()["workers"][0]["memory_used"] < MIB)


def test_a_shuffle_exchanges_values_and_names_missing_maps(yard):
    shuffle = yard.shuffle(7, maps=2, partitions=3)
    assert shuffle.write(0, [b"a", b"", b"ccc"]) == (True, [1, 0, 3])
    with pytest.raises(blockyard.NotFound) as raised:
        list(shuffle.read(2))
    assert raised.value.missing_maps == shuffle.missing_maps() == [1]

    table = pa.table({"n": [1, 2]})
    yard.shuffle(7).write(1, [np.arange(3.0), None, table], level="MEMORY_AND_DISK")
    assert not shuffle.write(1, [b"late"] * 3).won
    assert sorted(type(it).__name__ for it in shuffle.read(2)) == ["Table", "memoryview"]
    assert list(shuffle.read(2, maps=[1])) == [table] and list(shuffle.read(1)) == []
    [numbers] = shuffle.read(0, maps=[1])
    assert numbers.tolist() == [0, 1, 2] and numbers.flags.aligned

    assert shuffle.remove() == 2
    with pytest.raises(blockyard.NotFound, match="removed"):
        shuffle.read(0)


def test_a_failed_reader_keeps_failing_and_a_stale_task_stays_out_of_the_next_shuffle(client):
    shuffle = client.shuffle(7, 1, 1)
    shuffle.write(0, [b"a"])
    reader, task = shuffle.read(0), pickle.dumps(shuffle)
    shuffle.remove()
    client.shuffle(7, 1, 1)
    for call in [lambda: next(reader), lambda: next(reader), lambda: pickle.loads(task)]:
        with pytest.raises(blockyard.NotFound, match="removed"):
            call()


def test_a_broadcast_reaches_another_worker(daemon, client, start):
    value = np.arange(2 * MIB).reshape(2, -1)
    client.broadcast(4, value)
    reader = blockyard.connect(start(f"worker --master {daemon.address} --dir second").address)
    assert np.array_equal(reader.read_broadcast(4), value)
    assert client.release_broadcast(4) == 5 and client.remove_broadcast(4) == 5
    with pytest.raises(blockyard.NotFound):
        reader.read_broadcast(4)


def test_the_wheel_has_the_command(daemon, client):
    client.put("a", np.frombuffer(b"text", "u1"))
    get = [COMMAND, "get", "--connect", daemon.address]
    assert subprocess.check_output([*get, "a"]) == b"text"
    assert subprocess.run([*get, "b"], check=False).returncode == 3
    assert daemon.stop(signal.SIGINT) == 0


@pytest.mark.parametrize("example", ["pool.py", "dask_tables.py"])
def test_the_examples_check_their_answers(daemon, example):
    path = Path(__file__).parent.parent / "examples" / example
    output = subprocess.check_output([sys.executable, path, daemon.address], text=True)
    assert "right" in output


def test_a_time_to_live_may_be_seconds_a_timedelta_or_text(yard):
    yard.put("seconds", b"x", ttl=0.2)
    yard.get_or_compute("timedelta", lambda: b"x", ttl=timedelta(milliseconds=200))
    yard.broadcast(1, b"x", ttl="200ms")
    yard.shuffle(1, 1, 1).write(0, [b"x"], ttl=0.2)
    yard.put("later", b"x", ttl=3600)
    eventually(lambda: [it["name"] for it in yard.list()] == ["later"])
    assert "expires" in yard.stat("later")
    for ttl in (0, -1, float("nan"), "soon"):
        with pytest.raises(blockyard.Invalid):
            yard.put("never", b"x", ttl=ttl)


def test_a_quota_refuses_what_goes_beyond_it(client):
    client.set_quota("1KiB")
    with blockyard.open("data", quota=1024) as embedded:
        for yard in (client, embedded):
            yard.put("a", bytes(1000))
            with pytest.raises(blockyard.NoSpace, match="quota"):
                yard.put("b", bytes(1000))
            assert yard.quota() == (1024, 1000)
            yard.set_quota(2000)
            yard.put("b", bytes(1000))
