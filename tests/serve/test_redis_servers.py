"""Redis servers that are set up otherwise than the plain one of the other tests."""

import gc

import pytest
import trustme

from meshflow._runs.store import StoreError, open_store
from meshflow._util.timings import timings
from meshflow.serve.redis import RedisStore
from tests.serve.servers import Redis, until
from tests.serve.test_stores import with_a_log
from tests.support.ports import free_port

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(autouse=True)
def _hasty_and_leaving_nothing_open(monkeypatch):
    monkeypatch.setattr(timings, "store_outage", 0.5)
    yield
    gc.collect()


@pytest.fixture
def with_tls(stack, tmp_path):
    def start(host):
        authority, port = trustme.CA(), free_port()
        authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
        pem = tmp_path / "server.pem"
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(pem)
        flags = ["--tls-port", str(port), "--tls-cert-file", pem, "--tls-key-file", pem]
        redis = stack.enter_context(Redis(tmp_path, *flags, "--tls-auth-clients", "no"))
        redis.call("ACL", "SETUSER", "app", "on", ">hunter2", "~*", "+@all")
        return redis, f"rediss://app:hunter2@127.0.0.1:{port}/0?ssl_ca_certs={trusted}"

    return start


async def test_a_server_with_its_own_certificate_is_used(with_tls):
    _, url = with_tls("127.0.0.1")
    async with with_a_log(RedisStore(url)) as store:
        assert (await store.header("r")).owner == "ann"


async def test_a_certificate_for_another_host_is_refused_before_the_password_is_sent(with_tls):
    redis, url = with_tls("elsewhere.example")
    redis.call("ACL", "SETUSER", "app", "resetpass", ">other")  # so that Redis logs any login
    with pytest.raises(StoreError, match="certificate") as raised:
        async with open_store(RedisStore(url)):
            pass
    assert "hunter2" not in str(raised.value) and redis.call("ACL", "LOG") == "*0"


async def test_a_cluster_is_refused_at_the_start(tmp_path):
    with Redis(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as redis:
        redis.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: "Cluster state changed: ok" in (tmp_path / "redis.log").read_text())
        with pytest.raises(StoreError, match="not a cluster"):
            async with open_store(RedisStore(redis.url)):
                pass
