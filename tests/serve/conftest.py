from contextlib import ExitStack

import pytest

from meshflow.durable import Journal
from tests.serve.servers import HASTE, Redis, in_thread
from tests.serve.shop import Shop


@pytest.fixture
def journal_files():
    """Closed after the servers in `stack`."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stack(journal_files):
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["uvicorn", "hypercorn"])
def server(request):
    return request.param


@pytest.fixture
def serve(stack):
    """Starts a server for an ASGI app, and returns a client."""
    return lambda app, server="hypercorn": stack.enter_context(in_thread(app, server))


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as redis:
        yield redis


@pytest.fixture
def haste(monkeypatch):
    for name, value in HASTE.items():
        monkeypatch.setattr(f"meshflow.serve.{name}", value)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def database():
    """Unless the test has `on_each_database`."""
    return "sqlite"


@pytest.fixture
def journal(request, database, tmp_path, journal_files, haste):
    location = tmp_path / "runs.db"
    if database == "postgres":
        location = request.getfixturevalue("postgres").new_location()
    return journal_files.enter_context(Journal(location, lease=1))
