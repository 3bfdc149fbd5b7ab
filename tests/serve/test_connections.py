"""An App's runs share its connections."""

import pytest

from meshflow import Agent, Connections, tool
from meshflow._http.by_httptools import HttptoolsConnection
from meshflow.models import OpenAIChat
from meshflow.serve import App
from tests.serve.asgi import Call
from tests.serve.fleet import obey
from tests.serve.servers import command, in_thread, model_of
from tests.serve.test_answers import paused
from tests.support.server import Server, answer
from tests.support.transports import on_both_kinds

WITHOUT_HTTPX2 = "import httpx2; httpx2.AsyncClient.send = None"


@pytest.fixture
def sent_fast(monkeypatch):
    def spy(self, request):
        requests.append(request)
        return send(self, request)

    requests, send = [], HttptoolsConnection.send
    monkeypatch.setattr(HttptoolsConnection, "send", spy)
    return requests


@on_both_kinds
def test_runs_and_resumes_share_one_until_the_app_ends(fast, server, journal, shop, sent_fast):
    async def refund() -> str:
        return "done"

    with Server(obey) as upstream:
        model = OpenAIChat("m", base_url=upstream.url)
        agent = Agent("a", model=model, tools=[tool(refund, needs_approval=True)])
        with in_thread(App(agent, journal=journal, fast=fast, **shop.settings()), server) as http:
            for _ in range(2):
                run_id, (call_id,) = paused(http, http.start("refund"))
                http.answer(run_id, call_id)
                http.once(run_id, "completed")
            assert (upstream.connections, upstream.open_connections) == (1, 1)
        upstream.join()
    assert len(sent_fast) == 4 * fast


@pytest.mark.anyio
async def test_those_that_prepare_gives_come_first(sent_fast):
    with Server(answer("ok")) as upstream:
        agent = Agent("a", model=OpenAIChat("m", base_url=upstream.url))
        async with Connections(fast=True) as own:
            app = App(agent, prepare=lambda request: {"connections": own})
            for _ in range(2):
                async with app.lifespan():
                    await Call(app, "POST", "/runs", {"task": "go"}).run()
    assert (len(sent_fast), upstream.connections) == (2, 1)


@pytest.mark.slow
def test_the_command_has_a_flag_for_fast(tmp_path):
    with (
        Server(answer("ok")) as upstream,
        command(tmp_path, "--fast", setup=WITHOUT_HTTPX2, **model_of(upstream)) as process,
    ):
        http = process.client()
        assert [http.once(http.start(), "completed")["output"] for _ in "12"] == ["ok"] * 2
    assert upstream.connections == 1


def test_the_flag_without_its_extra_is_one_line(tmp_path):
    with command(tmp_path, "--fast", setup="sys.modules['httptools'] = None") as process:
        assert process.wait() == 2
    [line] = process.stderr.splitlines()
    assert "`fast` extra" in line
