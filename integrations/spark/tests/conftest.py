import pytest
from cluster import prepare


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name, value in prepare(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own(environment):
    """Has a process killed when the test ends."""
    started = []
    yield lambda process: started.append(process) or process
    for process in started:
        process.kill()
