"""A view never changes, and a process that goes away holds nothing."""

import multiprocessing
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import MIB, Child, churn, eventually, memory_used

import blockyard

VALUE = np.arange(MIB)


def viewed(yard, name="a"):
    yard.put(name, VALUE, "MEMORY_ONLY")
    return yard.get(name)


def assert_intact(view):
    assert np.array_equal(view, VALUE)


def mapping_of(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line


def test_a_view_is_the_daemons_own_memory_and_cannot_be_written(client):
    view = viewed(client)
    assert " r--s " in mapping_of(view) and "memfd:blockyard" in mapping_of(view)


def test_a_view_outlasts_removal_and_eviction_and_then_frees_its_memory(yard):
    part = viewed(yard)[1000:]
    yard.remove("a")
    churn(yard)
    assert np.array_equal(part, VALUE[1000:]) and memory_used(yard) > VALUE.nbytes
    del part
    assert memory_used(yard) < MIB


def test_a_view_outlasts_its_client(daemon, client):
    with blockyard.connect(daemon.address) as other:
        view = viewed(other)
    del other
    client.remove("a")
    churn(client)
    assert_intact(view)
    del view
    assert memory_used(client) < MIB


def test_a_view_outlasts_an_embedded_store():
    with blockyard.open("data") as yard:
        view = viewed(yard)
    del yard
    assert_intact(view)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_view_outlasts_the_daemon_and_the_client_maps_the_next(daemon, client, start, how):
    churn(client)
    view = viewed(client)
    daemon.stop(how)
    start(f"serve --listen {daemon.address} --memory 64MiB")
    churn(client)
    assert_intact(view)
    assert "memfd" in mapping_of(viewed(client, "b")) != mapping_of(view)


def test_a_forked_child_keeps_a_view_that_its_parent_lets_go_of(yard):
    views = [viewed(yard)]
    child = Child(lambda: assert_intact(views[0]))
    views.clear()
    yard.remove("a")
    churn(yard)
    assert child.succeeds()
    eventually(lambda: memory_used(yard) < MIB)


def test_a_parent_keeps_a_view_that_its_child_lets_go_of(yard):
    views = [viewed(yard)]
    assert Child(views.clear).succeeds()
    yard.remove("a")
    churn(yard)
    assert_intact(views[0])


def test_a_living_child_holds_nothing_that_was_got_after_the_fork(client):
    viewed(client, "before")
    child = Child(lambda: None)
    viewed(client)
    client.clear()
    assert memory_used(client) < MIB and child.succeeds()


def test_a_child_keeps_using_its_parents_client(client):
    shuffle = client.shuffle(0, 4, 1)

    def work(number):
        assert_intact(client.get("a"))
        shuffle.write(number, [bytes([number])])

    viewed(client)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=work, args=[number]) for number in range(4)]
    for child in children:
        child.start()
        assert_intact(client.get("a"))
    assert [child.join() or child.exitcode for child in children] == [0] * 4
    assert sorted(piece[0] for piece in shuffle.read(0)) == [0, 1, 2, 3]


def test_an_embedded_store_is_refused_in_a_child_which_does_not_keep_it_locked():
    def use():
        with pytest.raises(blockyard.Error, match="after a fork"):
            yard.get("a")
        yard.close()

    yard = blockyard.open("data")
    yard.put("a", b"one")
    children = [Child(use), Child(use)]
    assert children[0].succeeds() and yard.get("a") == b"one"
    yard.close()
    eventually(lambda: can_open("data"))
    assert children[1].succeeds()


def can_open(directory):
    try:
        return blockyard.open(directory).close() is None
    except blockyard.Unavailable:
        return False


def test_a_killed_clients_pins_are_released(daemon, client, spawn):
    viewed(client)
    holder = spawn(f"view = blockyard.connect('{daemon.address}').get('a'); print(); input()")
    holder.stdout.readline()
    client.remove("a")
    assert memory_used(client) > VALUE.nbytes
    holder.kill()
    eventually(lambda: memory_used(client) < MIB)


def test_a_half_written_block_is_released_even_if_its_writers_child_lives_on(daemon, client, spawn):
    # The copy runs into pages that have no file behind them, and that kills the writer.
    script = f"""
        import mmap
        yard, file = blockyard.connect("{daemon.address}"), open("source", "wb+")
        yard.put("first", bytes(1 << 20), "DISK_ONLY")
        file.truncate(16 << 20)
        source = mmap.mmap(file.fileno(), 0)
        file.truncate(8 << 20)
        if os.fork() == 0:
            print()
            sys.stdin.read()
        else:
            yard.put("a", source)
        """
    writer = spawn(script)
    assert writer.wait() == -signal.SIGBUS
    eventually(lambda: memory_used(client) < MIB)
    assert not client.put("a", b"other").existed


def test_with_all_memory_pinned_a_put_goes_to_disk_or_is_refused(yard):
    views = [viewed(yard, str(n)) for n in range(7)]
    with pytest.raises(blockyard.NoSpace, match="pinned"):
        yard.put("a", VALUE, "MEMORY_ONLY")
    yard.put("a", VALUE, "MEMORY_AND_DISK")
    assert yard.stat("a")["locations"][0]["memory_bytes"] == 0
    for view in [*views, yard.get("a")]:
        assert_intact(view)


def test_with_memory_fragmented_by_pins_a_large_put_succeeds(client):
    views = []
    for size in [1 << shift for shift in range(15, 25)]:
        for n in range(min(40 * MIB // size, 400)):
            client.put(f"{size} {n}", np.full(size, n % 251, "u1"), "MEMORY_AND_DISK")
            client.put(f"pin {size} {n}", bytes([n % 251]) * 20_000, "MEMORY_ONLY")
            views.append((n % 251, client.get(f"pin {size} {n}")))
    large = np.arange(3 * MIB)
    client.put("large", large, "MEMORY_AND_DISK")
    assert np.array_equal(client.get("large"), large)
    assert all(bytes(view) == bytes([mark]) * 20_000 for mark, view in views)


def test_a_small_dev_shm_is_no_limit(start):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "-"]
    yard = blockyard.connect(start("serve --listen 127.0.0.1:0 --memory 512MiB", prefix).address)
    yard.put("a", np.ones(200 * MIB, "u1"), "MEMORY_ONLY")
    assert "memfd" in mapping_of(view := yard.get("a")) and view.all()


def test_a_client_on_another_machine_gets_copies(start, spawn):
    # Each end of a virtual cable is in a network namespace of its own.
    script = """
        import numpy
        print()
        yard = blockyard.connect(input(), insecure=True)
        yard.put("b", yard.get("a") + 1)
        print(yard.get("b").sum(), "memfd" in open("/proc/self/maps").read())
        """
    remote = spawn(script, prefix=["unshare", "--net"])
    remote.stdout.readline()
    cable = f"""
        ip link add near type veth peer name far netns {remote.pid}
        ip address add 10.9.0.1/30 dev near; ip link set near up
        nsenter -t {remote.pid} -n sh -ec 'ip address add 10.9.0.2/30 dev far; ip link set far up'
        """
    assert spawn(f"sys.exit(os.system({'set -e;' + cable!r}) != 0)").wait() == 0
    address = start("serve --listen 10.9.0.1:0 --insecure").address
    blockyard.connect(address, insecure=True).put("a", VALUE)
    print(address, file=remote.stdin, flush=True)
    assert remote.stdout.read() == f"{(VALUE + 1).sum()} False\n"
