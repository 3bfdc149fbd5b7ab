"""Which proxy a request goes through, and what its errors say of that."""

import socket

import httpx2
import pytest

from meshflow import Agent, ModelError
from meshflow._http.proxies import proxy_for
from meshflow.models import OpenAIChat
from tests.support.server import Response, Server, answer


@pytest.fixture(autouse=True)
def _no_ambient_proxies(monkeypatch):
    for scheme in ("http", "https", "all", "no"):
        monkeypatch.setenv(f"{scheme}_proxy", "")


async def run(url):
    return await Agent("a", model=OpenAIChat("m", base_url=url, max_retries=0)).run("Hi")


@pytest.mark.anyio
async def test_a_proxy_in_the_environment_is_used_whatever_the_others_are(monkeypatch):
    with Server(answer("direct")) as server, Server(answer("proxied")) as proxy:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
        monkeypatch.setenv("all_proxy", "socks4://127.0.0.1:1")
        assert (await run(server.url)).output == "proxied"


@pytest.mark.anyio
async def test_an_unusable_proxy_setting_is_named_but_not_quoted(monkeypatch):
    monkeypatch.setenv("http_proxy", "gopher://me:SECRET@127.0.0.1")
    with Server(answer("ok")) as server, pytest.raises(ModelError, match="HTTP_PROXY") as caught:
        await run(server.url)
    assert "SECRET" not in str(caught.value)


@pytest.mark.anyio
@pytest.mark.parametrize("scheme", ["socks5", "socks", "gopher"])
async def test_a_proxy_that_the_address_is_exempt_from_does_no_harm(scheme, monkeypatch):
    monkeypatch.setenv("all_proxy", f"{scheme}://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "localhost, 127.0.0.1")
    with Server(answer("ok")) as server:
        assert (await run(server.url)).output == "ok"


@pytest.mark.anyio
async def test_a_failure_names_the_proxy_and_the_way_round_it(monkeypatch):
    with (
        Server(answer("ok")) as server,
        Server(Response([b"no route"], 503)) as proxy,
        socket.socket() as unlistened,
    ):
        unlistened.bind(("127.0.0.1", 0))
        for port, cause in (proxy.port, "503"), (unlistened.getsockname()[1], "the proxy running"):
            monkeypatch.setenv("http_proxy", f"http://me:SECRET@127.0.0.1:{port}")
            named = f"proxy 127.0.0.1:{port} of HTTP_PROXY .add 127.0.0.1 to NO_PROXY.*{cause}"
            with pytest.raises(ModelError, match=named) as caught:
                await run(server.url)
            assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "exempt", "other"),
    [
        ("x, *", "http://box", None),
        ("Corp.test", "http://a.corp.test", "http://notcorp.test"),
        (".corp.test", "http://a.corp.test:81", "http://corp.test.other"),
        ("*.corp.test", "http://a.corp.test", "http://box"),
        ("box:81", "http://box:81", "http://box:82"),
        ("10.0.0.0/8", "http://10.1.2.3", "http://11.1.2.3"),
        ("::1", "http://[::1]:81", "http://[::2]"),
        ("[::1]:81", "http://[::1]:81", "http://[::1]:82"),
        ("https://box/", "https://box", "http://box"),
    ],
)
def test_no_proxy_is_read_in_each_of_its_forms(entry, exempt, other, monkeypatch):
    monkeypatch.setenv("all_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", entry)
    assert proxy_for(httpx2.URL(exempt)) is None
    assert other is None or proxy_for(httpx2.URL(other)).variable == "ALL_PROXY"
