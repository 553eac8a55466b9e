import threading

import pytest

from iceveil.copies import executors
from tests.copies.harness import PEOPLE, open_catalog, people, running


@pytest.fixture
def catalog(tmp_path):
    return open_catalog(tmp_path)


@pytest.fixture(scope="session")
def three_files(tmp_path_factory):
    """Three appends; no row of the last is visible. Never change it."""
    table = open_catalog(tmp_path_factory.mktemp("lake")).create_table("db.people", PEOPLE)
    for ids in [(0, 1, 2, 3), (11, 12, 15), (20, 25)]:
        table.append(people(*ids))
    return table


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
async def proxy(store):
    async with running(store) as proxy:
        yield proxy


class Builds(list):
    """The task of each real build, in order of starting. Builds wait while `allowed` is clear."""

    def __init__(self):
        self.allowed = threading.Event()
        self.allowed.set()


@pytest.fixture
def builds(monkeypatch):
    seen, build_file = Builds(), executors.build_file

    def watched(task, destination):
        seen.append(task)
        assert seen.allowed.wait(30)
        return build_file(task, destination)

    monkeypatch.setattr(executors, "build_file", watched)
    yield seen
    seen.allowed.set()
