from contextlib import ExitStack

import pytest

from tests.serve.servers import HASTE, Redis, in_thread


@pytest.fixture
def stack():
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
