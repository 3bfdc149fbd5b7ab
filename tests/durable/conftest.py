import pytest

from meshflow.durable import Journal
from tests.support.durable import Outbox, Runs
from tests.support.postgres import Postgres, find_programs


@pytest.fixture
def runs():
    with Journal(":memory:") as journal:
        yield Runs(journal)


@pytest.fixture
def outbox():
    return Outbox()


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    if find_programs() is None:
        pytest.skip("PostgreSQL is not installed: initdb was not found")
    with Postgres() as server:
        yield server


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
