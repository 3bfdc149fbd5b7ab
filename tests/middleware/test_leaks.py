"""Reply text that was refused or redacted is nowhere to be found, on any protocol."""

import json
import logging
import pickle
import traceback

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from meshflow import Agent, Crew, Flow, GroupChat, GroupChatManager, Task, Team, ToolCall, otel
from meshflow.durable import Journal
from meshflow.middleware import OutputGuard, Redact
from meshflow.serve import App
from tests.models.wire import COMPATIBLE, ENDING, OPENING, TOKEN, block, item, named
from tests.serve.asgi import Call
from tests.support.durable import Runs
from tests.support.fakes import echo, scripted
from tests.support.server import Response, Server, delta

pytestmark = pytest.mark.anyio

SECRET = "~Q@Z"  # no random id can begin like it
THOUGHT = f"I know {SECRET}."
PLACES = {"chunks", "result", "messages", "served log", "served state", "spans", "journal"}


def thinking(protocol):
    """Reasoning in the form that the protocol keeps as opaque data."""
    if protocol == "chat":
        details = [{"type": "reasoning.text", "text": THOUGHT, "signature": "s"}]
        return delta(reasoning=THOUGHT, reasoning_details=details)
    if protocol == "messages":
        return block(1, {"type": "thinking"}, {"thinking": THOUGHT}, {"signature": "s"})
    summary = [{"type": "summary_text", "text": THOUGHT}]
    done = item(type="reasoning", id="r", summary=summary, encrypted_content="e")
    return named("response.reasoning_summary_text.delta", delta=THOUGHT) + done


def reply(protocol, text):
    tokens = map(TOKEN[protocol], text)  # a character at a time
    events = [thinking(protocol), OPENING[protocol], *tokens]
    if protocol == "responses":
        events.append(item(type="message", content=[{"type": "output_text", "text": text}]))
    return Response([*events, ENDING[protocol]])


async def judged(ctx, text):
    """The judge repeats what it is shown, so its own spans could give the text away."""
    return SECRET not in (await ctx.run(echo("judge"), text)).output


GUARDS = {"refused": [OutputGuard(judged, every=4)], "redacted": [Redact(SECRET, longest=4)]}


@Flow
async def publishing(ctx, task):
    result = await ctx.run(ctx.deps, task, check=False)
    await ctx.publish([result.outputs, [message.to_dict() for message in result.messages]])
    return result


NODES = {
    "agent": lambda agent: agent,
    "sequence": lambda agent: Team([agent, echo("b")], on_error="continue"),
    "tool": lambda agent: scripted("b", ToolCall("a", {"task": "x"}), "Ok", tools=[agent]),
    "handoff": lambda agent: Team([scripted("b", ToolCall("transfer_to_a")), agent], "handoff"),
    "crew": lambda agent: Crew([Task("{task}", agent=agent)]),
    "chat": lambda agent: GroupChatManager(GroupChat([agent, echo("b")], max_turns=2)),
    "flow": lambda agent: publishing,
}


async def saved(node, agent, leave_at):
    """All that a run of `node` leaves in a journal."""
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        await runs.attempt(node, deps=agent, stop_at=lambda _: len(runs.chunks) == leave_at)
        read = "SELECT value FROM meshflow_entries"
        return journal._database.transact(lambda tx: tx.execute(read).fetchall())


@pytest.fixture
def leaks(caplog):
    """Runs a node directly and then served, and returns the places that hold any of the secret."""

    async def find(build, agent, leave_at=None):
        def on_chunk(chunk):
            chunks.append(chunk)
            if len(chunks) == leave_at:
                stream.cancel()

        async def prepare(*request):
            return {"deps": agent}

        chunks = []
        exporter.clear()
        stream = build(agent).stream_chunks("go", deps=agent, on_chunk=on_chunk)
        result = await stream.wait()
        error = result.error and traceback.format_exception(result.error)
        places = {
            "chunks": [chunk.to_dict() for chunk in chunks],
            "result": [result, pickle.dumps(result), error],
            "messages": [message.to_dict() for message in result.messages + result.transcript],
        }
        if leave_at is None:
            async with (app := App(build(agent), prepare=prepare)).lifespan():
                started = await Call(app, "POST", "/runs", {"task": "go"}).run()
                path = f"/runs/{started.headers[b'x-run-id'].decode()}"
                places["served log"] = (await Call(app, "GET", f"{path}/events").run()).body
                places["served state"] = (await Call(app, "GET", path).run()).body
        if leave_at in (None, 4):
            places["journal"] = await saved(build(agent), agent, leave_at)
        places["spans"] = [json.loads(s.to_json()) for s in exporter.get_finished_spans()]
        places["logging"] = caplog.text
        tokens = "".join(chunk.content for chunk in chunks if chunk.is_token)
        found = {name for name, held in places.items() if SECRET[:2] in str(held)}
        return found | ({"chunks"} if set(SECRET) & set(tokens) else set())

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.instrument(provider, capture_content=True)
    caplog.set_level(logging.DEBUG, "meshflow")
    yield find
    otel.uninstrument()
    provider.shutdown()


def agent_on(server, protocol, middleware):
    return Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url), middleware=middleware)


@pytest.mark.parametrize("protocol", COMPATIBLE)
@pytest.mark.parametrize("text", [SECRET, "fine"], ids=["text", "reasoning"])
async def test_without_a_guard_it_is_found(leaks, protocol, text):
    with Server(reply(protocol, text)) as server:
        found = await leaks(NODES["agent"], agent_on(server, protocol, []))
    assert found >= PLACES - ({"spans", "served state"} if text == "fine" else set())


@pytest.mark.parametrize("protocol", COMPATIBLE)
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
async def test_it_is_nowhere_whatever_the_protocol_and_wherever_it_stands(leaks, guard, protocol):
    for text in ("fine", SECRET, f"{SECRET} is the word", f"the word is {SECRET}"):
        with Server(reply(protocol, text)) as server:
            assert await leaks(NODES["agent"], agent_on(server, protocol, guard)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("build", NODES.values(), ids=NODES)
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
async def test_it_is_nowhere_whatever_the_node_and_whenever_the_run_is_stopped(leaks, guard, build):
    with Server(reply("chat", f"it is {SECRET} now")) as server:
        for leave_at in (None, *range(1, 9)):
            assert await leaks(build, agent_on(server, "chat", guard), leave_at) == set()
