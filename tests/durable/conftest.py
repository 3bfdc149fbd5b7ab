import pytest

from meshflow.durable import Journal
from tests.support.durable import Outbox, Runs


@pytest.fixture
def runs():
    with Journal(":memory:") as journal:
        yield Runs(journal)


@pytest.fixture
def outbox():
    return Outbox()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_location()


@pytest.fixture
def stored(location):
    """Like `runs`, on each real database."""
    with Journal(location) as journal:
        yield Runs(journal)
