"""On every route, a client that leaves closes the model's connection."""

import json
import socket
from contextlib import contextmanager

import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from meshflow import Agent, ToolCall, tool
from meshflow._runs.journal_table import JournalTable
from meshflow.models import OpenAIChat
from meshflow.serve import App, StreamResponse
from tests.serve.servers import until
from tests.serve.shop import Play, by, refund
from tests.serve.test_ag_ui import body
from tests.serve.test_vercel import Chat, said
from tests.support.server import DONE, HANG, Response, Server, delta, token

GO = [{"role": "user", "content": "Go"}]
ROUTES = {
    "runs": ("/runs", {"task": "Go"}),
    "ag-ui": ("/ag-ui", body()),
    "vercel": ("/vercel", {"messages": [said("Go")]}),
    "v1 streamed": ("/v1/chat/completions", {"messages": GO, "stream": True}),
    "v1 whole": ("/v1/chat/completions", {"messages": GO}),
}


@contextmanager
def connected(http, path, data):
    content = json.dumps(data).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        yield


def leave(http, upstream, shop, path, data):
    requests, ended = len(upstream.requests), len(shop.ended)
    with connected(http, path, data):
        upstream.block_until(lambda: len(upstream.requests) > requests)
    upstream.join()
    assert until(lambda: shop.ended[ended:])[0].status == "cancelled"


@pytest.mark.parametrize("has_journal", [True, False])
def test_leaving_stops_the_run(serve, server, journal, shop, has_journal):
    with Server(*[Response([HANG])] * len(ROUTES), Response([token("Once"), HANG])) as upstream:
        agent = Agent("a", model=OpenAIChat("m", base_url=upstream.url))
        settings = {"journal": journal, **shop.settings()}
        app = App(agent, **settings) if has_journal else App(agent, prepare=settings["prepare"])
        http = serve(app, server)
        for path, data in [*ROUTES.values()] * 2:  # before the first token, and after it
            leave(http, upstream, shop, path, data)


@pytest.mark.parametrize("route", ["ag-ui", "vercel"])
def test_leaving_after_a_verdict_stops_the_run_for_good(serve, server, journal, shop, route):
    call = {"index": 0, "id": "c", "function": {"name": "refund", "arguments": '{"cents": 1}'}}
    asking = Response([delta(tool_calls=[call]), delta("tool_calls"), DONE])
    with Server(asking, Response([HANG])) as upstream:
        model = OpenAIChat("m", base_url=upstream.url)
        agent = Agent("a", model=model, tools=[tool(shop.refund, needs_approval=True)])
        chat = Chat(http := serve(App(agent, journal=journal, **shop.settings()), server)).say()
        (part,) = chat.parts("approval-requested")
        part["state"], part["approval"]["approved"] = "approval-responded", True
        entry = {"interruptId": part["approval"]["id"], "status": "resolved", "payload": True}
        data = {"messages": chat.messages} if route == "vercel" else body(resume=[entry])
        leave(http, upstream, shop, f"/{route}", data)
    http.once(chat.response.headers["x-run-id"], "cancelled")


def test_a_client_that_left_after_its_verdict_can_fetch_what_it_missed(serve, journal, shop):
    model = Play(["Wait. ", ToolCall("look_up")])
    clerk = Agent("a", model=model, tools=[tool(shop.look_up, needs_approval=True)])
    chat = Chat(http := serve(App(clerk, journal=journal, **shop.settings()))).say()
    (part,) = chat.parts("approval-requested")
    part["state"], part["approval"]["approved"] = "approval-responded", True
    with connected(http, "/vercel", {"messages": chat.messages}):
        until(lambda: shop.lookups)
    http.once(chat.response.headers["x-run-id"], "cancelled")
    assert (chat.send().text, chat.events[-1]["type"]) == ("Wait. ", "abort")
    assert "may have had some effect" in part["errorText"]


def test_leaving_while_waiting_for_a_run_frees_the_reader_and_spares_the_run(
    serve, server, journal, shop, monkeypatch
):
    followed, poll = [[]], JournalTable.poll

    def spy(table, held, run_ids, **options):
        followed.append(run_ids)
        return poll(table, held, run_ids, **options)

    monkeypatch.setattr(JournalTable, "poll", spy)
    clerk = shop.agent(refund(900), ToolCall("look_up"), "Done.")
    chat = Chat(http := serve(App(clerk, journal=journal, **shop.settings()), server)).say()
    run_id, (part,) = chat.response.headers["x-run-id"], chat.parts("approval-requested")

    with http.follow(run_id, http.log(run_id).positions[-1]):  # at the end of the paused run
        until(lambda: followed[-1])
    until(lambda: not followed[-1])

    assert http.answer(run_id, part["toolCallId"], **by("boss")).status_code == 202
    part["state"], part["approval"]["approved"] = "approval-responded", True
    with connected(http, "/vercel", {"messages": chat.messages}):  # to catch up
        until(lambda: followed[-1])
    until(lambda: not followed[-1])
    shop.gate.set()
    assert (http.once(run_id, "completed")["output"], shop.refunds) == ("Done.", [900])


def test_leaving_your_own_vercel_endpoint_stops_the_run(serve, server, shop):
    with Server(Response([token("Once"), HANG])) as upstream:
        agent = Agent("a", model=OpenAIChat("m", base_url=upstream.url))

        async def endpoint(request):
            return StreamResponse(agent.stream_chunks("go", on_end=shop.on_end), format="vercel")

        http = serve(Starlette(routes=[Route("/", endpoint, methods=["POST"])]), server)
        leave(http, upstream, shop, "/", {})
