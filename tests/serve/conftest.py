import uuid
from contextlib import ExitStack

import pytest

from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.serve.servers import HASTE, Redis, in_thread
from tests.serve.shop import Shop
from tests.support.steering import Store


@pytest.fixture
def storage():
    """It holds journals and Redis, and closes them after the servers in `stack` have stopped."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stack(storage):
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
def redis(request, tmp_path, storage):
    return storage.enter_context(Redis(tmp_path, *getattr(request, "param", ())))


@pytest.fixture
def haste(monkeypatch):
    for name, value in HASTE.items():
        monkeypatch.setattr(timings, name, value)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def database():
    """Unless the test has `on_each_database`."""
    return "sqlite"


@pytest.fixture
def lease():
    """Unless the test has `with_a_short_lease`."""
    return 10


@pytest.fixture
def journal(request, database, lease, tmp_path, storage, haste):
    location = tmp_path / "runs.db"
    if database == "postgres":
        location = request.getfixturevalue("postgres").new_location()
    return storage.enter_context(Journal(location, lease=lease))


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(
    params=[
        "memory",
        "sqlite",
        pytest.param("redis", marks=pytest.mark.slow),
        pytest.param("postgres", marks=pytest.mark.slow),
    ]
)
def setup(request, monkeypatch, tmp_path, storage):
    """The keywords of an App that say where it keeps its runs. PostgreSQL comes with Redis."""
    monkeypatch.setattr(timings, "suspend", 0.01)  # tests leave runs that never end
    keywords = {}
    if request.param in ("redis", "postgres"):
        url = request.getfixturevalue("shared_redis").url
        keywords["store"] = RedisStore(url, prefix=uuid.uuid4().hex)
    if request.param in ("sqlite", "postgres"):
        location = tmp_path / "setup.db"
        if request.param == "postgres":
            location = request.getfixturevalue("postgres").new_location()
        keywords["journal"] = storage.enter_context(Journal(location))
        keywords["prepare_resume"] = lambda owner, run_id: {}
    return keywords


@pytest.fixture
def new_app(setup):
    """Makes an App, so that a test of the routes runs on every set-up."""
    return lambda node, **options: App(node, **setup | options)


@pytest.fixture
def store(haste, monkeypatch):
    """The shop of `tests.support.steering`."""
    monkeypatch.setattr(timings, "line", 0.02)
    monkeypatch.setattr(timings, "suspend", 0.01)
    return Store()


@pytest.fixture
def where():
    """Unless the test runs on each of the set-ups in `tests.serve.peers`."""
    return "memory"


@pytest.fixture
def cluster(request, where, anyio_backend, stack, storage, tmp_path, store):
    """Its servers are on the same backend as the test."""
    from tests.serve.peers import Cluster

    server = "uvicorn" if anyio_backend == "asyncio" else "hypercorn"
    return Cluster(request, where, server, stack, storage, tmp_path)
