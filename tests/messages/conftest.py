import pytest

from meshflow.durable import Journal
from tests.support.steering import Store


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def saved():
    with Journal(":memory:") as journal:
        yield {"journal": journal, "run_id": "r"}


@pytest.fixture(params=["plain", "journal"])
def keywords(request):
    return request.getfixturevalue("saved") if request.param == "journal" else {}
