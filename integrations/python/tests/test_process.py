"""The client within its process: the environment, waiting threads, and the interpreter's exit."""

import subprocess
import threading
import time
from pathlib import Path

import pytest
from conftest import COMMAND

import blockyard


def test_connect_takes_missing_arguments_from_the_environment(start, monkeypatch, tmp_path):
    subprocess.run([COMMAND, "secret", "secret"], check=True)
    address = start("serve --listen 127.0.0.1:0 --secret-file secret").address
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BLOCKYARD_CONNECT", address)
    monkeypatch.setenv("BLOCKYARD_APP", "scratch")
    monkeypatch.setenv("BLOCKYARD_SECRET_FILE", "~/secret")
    client = blockyard.connect()
    client.put("a", b"one")
    assert client.stat("a")["app"] == "scratch"

    monkeypatch.setenv("BLOCKYARD_CONNECT", "127.0.0.1:1")
    monkeypatch.setenv("BLOCKYARD_SECRET_FILE", "missing")
    assert "a" not in blockyard.connect(address, "default", secret_file="~/secret")


def test_open_expands_a_leading_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    blockyard.open(Path("~/data")).close()
    assert (tmp_path / "home/data").is_dir() and not Path("~").exists()


def test_open_refuses_a_directory_with_missing_blocks_unless_it_rejoins():
    with blockyard.open("data") as yard:
        yard.put("lost", b"one", "DURABLE")
    for path in [*Path("data").rglob("*.seg"), *Path("data").rglob("*.idx")]:
        path.unlink()
    with pytest.raises(blockyard.Error, match="rejoin"):
        blockyard.open("data")
    with blockyard.open("data", rejoin=True) as yard:
        assert "lost" not in yard


def test_exiting_while_daemon_threads_use_an_embedded_store_does_not_panic(spawn):
    script = """
        import threading, time
        yard = blockyard.open("data", memory="16MiB")
        def work(name):
            while True:
                try:
                    yard.put(name, bytes(1 << 20))
                    yard.get_or_compute("shared", lambda: time.sleep(0.01) or b"x")
                    yard.remove(name), yard.remove("shared")
                except blockyard.Error:
                    pass
        for index in range(8):
            threading.Thread(target=work, args=[str(index)], daemon=True).start()
        time.sleep(0.1)
        """
    for _ in range(10):
        process = spawn(script, stderr=subprocess.STDOUT)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_a_reentrant_get_or_compute_fails_at_once(yard):
    with pytest.raises(blockyard.Invalid, match="'a'.* is reentrant"):
        yard.get_or_compute("a", lambda: yard.get_or_compute("a", lambda: b"inner"))
    assert yard.get_or_compute("a", lambda: yard.get_or_compute("b", lambda: b"b")) == b"b"


def test_reentrancy_is_detected_across_clients_of_one_app(daemon, client):
    same_app = blockyard.connect(daemon.address)
    with pytest.raises(blockyard.Invalid, match="reentrant"):
        client.get_or_compute("a", lambda: same_app.get_or_compute("a", lambda: b"x"))
    other_app = blockyard.connect(daemon.address, "other")
    assert client.get_or_compute("a", lambda: other_app.get_or_compute("a", lambda: b"x")) == b"x"


@pytest.mark.parametrize("name_count", [1, 200])
def test_waiting_threads_use_no_cpu(yard, name_count):
    # The turns stand for another process that is computing.
    turns = [yard._store().take_turn(str(index)) for index in range(name_count)]
    results = []

    def wait_for_block(index):
        results.append(bytes(yard.get_or_compute(str(index % name_count), lambda: b"x")))

    threads = [threading.Thread(target=wait_for_block, args=[index]) for index in range(1000)]
    for thread in threads:
        thread.start()
    time.sleep(1)
    start = time.process_time()
    time.sleep(1)
    cpu_seconds = time.process_time() - start
    for turn in turns:
        turn.release()
    for thread in threads:
        thread.join()
    assert results == [b"x"] * 1000
    assert cpu_seconds < 0.03
