"""The sweep again, with every agent on a real socket."""

import gc
import sys
from subprocess import PIPE, Popen

import pytest

from meshflow import Agent, Team
from meshflow.models import OpenAIChat
from tests.models.wire import TOKEN, block, stop
from tests.support.fakes import Witness, live_tasks, no_cycle_collector
from tests.support.leaving import WAYS
from tests.support.server import HANG, Response, Server, answer, refusal, token
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

LENGTH = 13  # four chunks for each agent that finishes, and five from those that do not


def respond(request):
    steps = {"hangs": [token("x"), token("y"), HANG], "late": [token("x"), HANG]}
    name = request.json["model"]
    return Response(steps[name]) if name in steps else answer("x", "y")


@pytest.mark.anyio
@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
@pytest.mark.slow
async def test_leaving_closes_every_socket(leave, scoped, caplog):
    with Server(respond) as server:

        def agent(name):
            limit = 1 if name in ("a", "hangs") else None  # these have one more task each
            return Agent(name, model=OpenAIChat(name, base_url=server.url, max_concurrency=limit))

        fan_out = Team([Team([agent("b"), agent("late")]), agent("hangs")], "parallel")
        team = Team([agent("a"), fan_out])
        for count in range(1, LENGTH + 1):
            await check_leaving(leave, team, count, scoped, server)
    gc.collect()
    assert not caplog.records


async def check_leaving(leave, team, count, scoped, server):
    witness, before = Witness(), live_tasks()
    with no_cycle_collector():
        await leave(lambda: team.stream("go", **witness.hooks), count, scoped)
        await witness.wait()
        assert live_tasks() <= before
        await server.wait_closed()
    assert witness.check() == "cancelled"


def in_several_requests(request):
    """A turn that is paused and resumed, and a reply that Chat passes on to Responses."""
    if request.path.endswith("/completions"):
        return refusal(400, "Please use /v1/responses.")
    if request.path.endswith("/responses"):
        return Response([*map(TOKEN["responses"], ["<think>", "Hm", "</think>", "x"]), HANG])
    said = block(0, {"type": "text", "text": "x"})
    is_resumed = request.json["messages"][-1]["role"] == "assistant"
    return Response([said, HANG if is_resumed else stop("pause_turn")])


@pytest.mark.anyio
@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_a_reply_of_several_requests_closes_every_socket(
    leave, scoped, monkeypatch, caplog
):
    with Server(in_several_requests) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        for model in ("anthropic:m", "openai:m"):
            for count in (1, 2, 3):  # the start, and two pieces of the reply
                await check_leaving(leave, Team([Agent("a", model=model)]), count, scoped, server)
    gc.collect()
    assert not caplog.records


CLOSED_TOO_SOON = """
import asyncio, gc, sys, threading, warnings, weakref
from meshflow import Agent
from meshflow.models import OpenAIChat

async def main():
    async for _ in Agent("a", model=OpenAIChat("m", base_url=sys.argv[1])).stream("go"):
        break

loop = asyncio.new_event_loop()
loop.run_until_complete(main())
with warnings.catch_warnings(record=True) as caught:
    loop.close()
loop = weakref.ref(loop)
for thread in threading.enumerate()[1:]:  # the one that loaded httpcore2 refers to the loop
    thread.join()
thread = None
gc.collect()
print(loop(), *(warning.message for warning in caught), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_run_whose_loop_is_closed_under_it_is_dropped_with_a_warning():
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "text": True}
    with (
        Server(Response([token("x"), HANG])) as server,
        Popen([sys.executable, "-c", CLOSED_TOO_SOON, server.url], **pipes) as process,
    ):
        printed = process.stdout.readline()
        server.join()  # while the process lives on
        process.communicate()
    assert printed.startswith("None the event loop was closed before a meshflow run had ended")
