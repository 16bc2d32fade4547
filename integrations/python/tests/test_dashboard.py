"""The dashboard in a real browser, on a cluster under load.

With SCREENSHOTS set to a directory, each page is saved there in each look.
"""

import itertools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import MIB
from playwright.sync_api import expect, sync_playwright

import blockyard

HOSTILE = [
    "<script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "' onfocus='window.hacked = 1' autofocus='",
    "</title></bdi></table>{{ 7 * 7 }}&amp;",
    "../a?b=c&d#e%2F + f",
    "two  spaces \u202e.exe",
    "W" * 1024,
]
HOSTILE_APP = "<b>a&b</b>"
LOOKS = {
    "light": {"color_scheme": "light", "viewport": {"width": 1280, "height": 800}},
    "dark": {"color_scheme": "dark", "viewport": {"width": 1280, "height": 800}},
    "narrow": {"color_scheme": "light", "viewport": {"width": 360, "height": 740}},
}
# The lowest contrast of any text with the nearest background behind it, as WCAG defines that.
LOWEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(it => (it / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
    };
    return Math.min(...[...document.querySelectorAll("body *")]
        .filter(it => [...it.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
        .map(it => luminance(getComputedStyle(it).color) / luminance(behind(it)))
        .map(ratio => Math.max(ratio, 1 / ratio)));
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def cluster(start):
    """A master, and workers whose memory is too small for the load."""
    master = start("master --listen 127.0.0.1:0 --worker-timeout 3s")
    line = f"worker --master {master.address} --memory 32MiB --disk 1GiB"
    workers = [
        start(f"{line} --dir {n} --name {name}") for n, name in enumerate(["a", "b", "<i>c"])
    ]
    yard, stop = blockyard.connect(workers[0].address), threading.Event()

    def load():
        seeded = random.Random(1)
        for n in itertools.takewhile(lambda _: not stop.wait(0.01), itertools.count()):
            yard.put(f"rdd_{n // 50}_{n % 50}", bytes(MIB // 4), "MEMORY_ONLY")
            yard.get_many(f"rdd_{it // 50}_{it % 50}" for it in [n, seeded.randint(0, n)])

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        yield master, workers
        stop.set()
    loading.result()


@pytest.fixture
def visit(browser):
    """Opens a page, and afterwards checks that it has run no stranger's script and asked no stranger."""
    pages, complaints, requests = [], [], []

    def visit(url, look="light"):
        page = browser.new_page(**LOOKS[look])
        page.on("console", lambda it: "Security Policy" in it.text and complaints.append(it.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda it: requests.append(it.url))
        page.goto(url)
        pages.append(page)
        return page

    yield visit
    for page in pages:
        assert not page.evaluate("window.hacked")
        page.context.close()
    assert not complaints
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def test_the_overview_follows_the_load_and_a_lost_worker_by_itself(cluster, visit):
    master, workers = cluster
    blockyard.connect(workers[2].address).put("everywhere", b"x", "DURABLE_3")
    page = visit(master.url)
    expect(page.get_by_role("heading", name="Healthy")).to_be_visible()
    for rate in ("read [1-9]", "written [1-9]", "dropped [1-9]", "memory [1-9]", "miss [1-9]"):
        expect(page.locator(f"li >> text=/^{rate}/")).to_be_visible()

    workers[2].stop()
    expect(page.get_by_text("1 worker lost · 1 block short of copies")).to_be_visible()
    expect(page.locator("tr", has_text="<i>c")).to_contain_text("lost")
    events = visit(f"{master.url}/events?kind=worker-lost")
    expect(events.locator("tbody tr")).to_contain_text("it does not answer")


def test_a_page_says_so_when_its_daemon_is_gone(daemon, visit):
    page = visit(daemon.url)
    expect(page.get_by_role("status")).to_be_hidden()
    daemon.stop()
    expect(page.get_by_role("status")).to_have_text("The daemon does not answer")


def test_names_are_text_and_lead_to_their_blocks(cluster, visit):
    master, workers = cluster
    yard = blockyard.connect(workers[1].address, app=HOSTILE_APP)
    page = visit(f"{master.url}/blocks")
    for name in HOSTILE:
        yard.put(name, b"the contents", "DURABLE_2")
        page.goto(f"{master.url}/blocks")
        page.get_by_label("Name contains").fill(name)
        page.get_by_role("button", name="Search").click()
        expect(page.locator("tbody tr")).to_have_count(1)
        assert page.get_by_label("Name contains").input_value() == name
        assert not page.evaluate("window.hacked")
        page.locator("tbody a").click()
        expect(page.locator("tbody tr", has_text="no damage found")).to_have_count(2)
        assert page.locator("h1").inner_text() == name
        assert "the contents" not in page.content() and not page.evaluate("window.hacked")


def test_pages_of_blocks_leave_none_out(cluster, visit):
    master, workers = cluster
    yard, names = blockyard.connect(workers[1].address, app="paged"), []
    for n in range(250):
        yard.put(f"{n:03} &#", b"", "MEMORY_ONLY")
    page = visit(f"{master.url}/blocks?app=paged")
    for more in (True, True, False):
        names += page.locator("tbody a").all_inner_texts()
        assert page.get_by_text("Next page").count() == more
        if more:
            with page.expect_navigation():
                page.get_by_text("Next page").click()
    assert names == [f"{n:03} &#" for n in range(250)]


def test_it_says_who_holds_memory_and_why_a_block_was_not_kept(cluster, visit):
    master, workers = cluster
    yard = blockyard.connect(workers[1].address)
    for name in ("first", "held"):
        yard.put(name, bytes(20 * MIB), "MEMORY_ONLY")
    view = yard.get("held")
    with pytest.raises(blockyard.NoSpace):
        yard.put("late", bytes(20 * MIB), "MEMORY_ONLY")

    holder = visit(f"{master.url}/memory").locator("tr", has_text="held")
    expect(holder).to_contain_text(f"process {os.getpid()} (")
    expect(holder).to_contain_text("20.0 MiB")
    for name, why in {"first": 'to make room for block "held"', "late": "held by pinned"}.items():
        expect(visit(f"{master.url}/block?name={name}").locator(".health")).to_contain_text(why)
    del view
    expect(holder).to_have_count(0)


def test_every_page_is_legible_in_every_look(cluster, visit):
    master, workers = cluster
    yard = blockyard.connect(workers[2].address, app=HOSTILE_APP)
    yard.set_quota("1MiB")
    yard.shuffle(1, maps=4, partitions=1).write(0, [b"x"])
    for name in HOSTILE:
        yard.put(name, bytes(MIB // 8), ttl="1h")
        with pytest.raises(blockyard.Conflict):
            yard.put(name, b"")
    _views = yard.get_many(HOSTILE)

    block = f"block?app=%3Cb%3Ea%26b%3C/b%3E&name={HOSTILE[-1]}"
    for look in LOOKS:
        page = visit(master.url, look)
        for path in ("", "apps", "blocks", block, "memory", "events", "nothing"):
            page.goto(f"{master.url}/{path}")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (look, path)
            assert not page.locator("main :is(script, img, i)").count()
            if directory := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{directory}/{path.split('?')[0] or 'overview'}-{look}.png")
        page.goto(f"{master.url}/apps")
        expect(page.locator("tr", has_text="shuffle 1")).to_contain_text("25%")
