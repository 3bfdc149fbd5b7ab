import gc
import os
import signal

import pytest
from hypothesis import settings

from meshflow.models._profiles import PROFILES
from meshflow.models._wire.quirks import learnt_by_string

PROVIDER_VARIABLES = (
    "AWS_",
    "CLOUD_ML_",
    "GOOGLE_",
    "TEMPORAL_",
    *(f"{name.upper()}_" for name in PROFILES),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and our subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Otherwise a2a-sdk 1.4 warns of its own default as it is imported.
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.transports"]


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Tests that collect garbage need not walk through all that earlier ones have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_ambient_providers(monkeypatch):
    """The developer's own keys, servers and proxies play no part in a test."""
    for name in list(os.environ):
        if name.startswith(PROVIDER_VARIABLES) or name in ("MESHFLOW_MODEL", "MESHFLOW_JOURNAL"):
            monkeypatch.delenv(name)
    learnt_by_string.cache_clear()  # an earlier test's server may have had the same port
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres, find_programs

    pytest.importorskip("psycopg")
    if find_programs() is None:
        pytest.skip("PostgreSQL is not installed: initdb was not found")
    with Postgres() as server:
        yield server
