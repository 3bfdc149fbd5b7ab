import pytest

from meshflow._util.timings import timings
from meshflow.durable import Journal
from tests.support.steering import Store


@pytest.fixture
def store():
    return Store()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def location(request, tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "line", 0.02)
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_location()


@pytest.fixture
def journal(location):
    with Journal(location) as journal:
        yield journal


@pytest.fixture
def chat(journal):
    """The keywords of a turn of Ann's thread."""
    return {"journal": journal, "thread": "t", "owner": "ann"}
