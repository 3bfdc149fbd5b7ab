"""What readers get of tool calls, and that a guarded text reaches no client by any road."""

import json
import random

import anyio
import attrs
import pytest

from meshflow import Agent, Blocked, File, Flow, Team, ToolCall, ToolContext, ToolError, tool
from meshflow.durable import Journal
from meshflow.middleware import Middleware, OutputGuard, Redact
from meshflow.models import AnthropicMessages, Model, Reply
from meshflow.serve import App
from tests.models.wire import block, stop
from tests.serve.asgi import Call
from tests.support.durable import Outbox, Runs
from tests.support.fakes import scripted
from tests.support.grammar import collect
from tests.support.guards import Gated, Pieces, refusing, said
from tests.support.server import Response, Server, refusal

pytestmark = pytest.mark.anyio


class Suffix(Middleware):
    def __init__(self, suffix):
        self._suffix = suffix

    def show(self, call, text):
        return text + self._suffix


async def look(ctx: ToolContext, what: str = "") -> str:
    await ctx.progress(f"at {what}")
    return f"saw {what}"


def contents(chunks, *kinds):
    kinds = kinds or ("tool_call", "progress", "tool_result")
    return [chunk.content for chunk in chunks if chunk.kind in kinds]


async def test_readers_get_what_is_shown_and_the_model_and_the_tool_the_real_text():
    agent = scripted("a", ToolCall("look", {"what": "x"}), "Ok", tools=[look])
    stream = agent.stream_chunks("go", middleware=[Suffix("1"), Suffix("2")])
    assert contents(await collect(stream)) == ['{"what": "x"}21', "at x21", "saw x21"]
    for messages in (stream.result.messages, agent.model.requests[1].messages):
        assert (messages[1].tool_calls[0].args, messages[2].content) == ({"what": "x"}, "saw x")


async def test_whoever_must_approve_gets_the_real_arguments():
    tools = [tool(look, needs_approval=True)]
    agent = scripted("a", ToolCall("look", {"what": "7"}), "Ok", tools=tools)
    with Journal(":memory:") as journal:
        runs, options = Runs(journal), {"middleware": [Redact("7", "-")]}
        paused = await runs.attempt(agent, **options)
        assert paused.pending[0].args == {"what": "7"}
        await runs.approve_and_resume(agent, paused, **options)
    assert contents(runs.chunks) == ['{"what": "7"}', "at -", "saw -"]


async def test_a_show_that_raises_fails_the_agent_and_a_resume_keeps_the_result():
    class Broken(Middleware):
        def show(self, call, text):
            return None if text.startswith("saw") else text

    agent = scripted("a", ToolCall("look", {"what": "x"}), "Ok", tools=[look])
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        failed = await runs.attempt(agent, middleware=[Broken()])
        assert "Broken.show" in str(failed.error)
        assert contents(runs.chunks, "tool_result") == ["[not shown]"]
        await runs.attempt(agent, middleware=[Broken()])
    assert agent.model.requests[1].messages[-1].content == "saw x"
    assert not runs.of_kind("progress")


@pytest.mark.parametrize(("tools", "shown"), [(True, "[not shown]"), (False, "saw evil")])
async def test_an_output_guard_hides_what_it_refuses_of_a_call_and_the_agent_goes_on(tools, shown):
    calls = [ToolCall("look", {"what": what}) for what in ("evil", "good")]
    agent = scripted("a", calls, "Ok", tools=[look], parallel_tools=False)
    stream = agent.stream_chunks("go", middleware=[OutputGuard(refusing("evil"), tools=tools)])
    assert contents(await collect(stream), "tool_result") == [shown, "saw good"]
    assert stream.result.output == "Ok"


async def test_a_result_that_waits_for_its_verdict_is_neither_shown_nor_lost_at_a_stop():
    gate = Gated()

    async def check(ctx, text):
        return not text.startswith("saw") or await gate(ctx, text)

    agent = scripted("a", ToolCall("look", {"what": "x"}), tools=[look])
    async with agent.stream_chunks("go", middleware=[OutputGuard(check)]) as stream:
        await anyio.wait_all_tasks_blocked()
        stream.cancel()
        assert contents([chunk async for chunk in stream], "tool_result") == ["[not shown]"]
    assert stream.result.messages[2].content == "saw x"


@pytest.mark.parametrize("guard", [Redact("evil"), OutputGuard(refusing("evil"))])
async def test_a_tools_exception_is_raised_as_it_is_and_its_chunk_has_what_is_shown(guard):
    def count(text: str):
        return int(text)

    agent = scripted("a", ToolCall("count", {"text": "evil"}), tools=[count], middleware=[guard])
    team = Team([agent, scripted("b", "Ok")], on_error="continue")
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        for _ in range(2):
            result = await runs.attempt(team)
            assert runs.of_kind("error") and "evil" not in str(runs.chunks)
            assert isinstance(result.error, ValueError) and "evil" in str(result.error)


async def test_the_names_of_a_final_results_files_are_shown_as_any_others():
    files = [File(b"x", "text/plain", name=name) for name in ("a.txt", "7.txt")]
    tools = [tool(lambda: ["Here", *files], name="say", final=True)]
    agent = scripted("a", ToolCall("say"), tools=tools, middleware=[Redact("7", "-")])
    (result,) = (c for c in await collect(agent.stream_chunks("go")) if c.kind == "tool_result")
    assert [file["name"] for file in result.metadata["files"]] == ["a.txt", "-.txt"]


def as_tool(node, guard):
    return scripted("a", ToolCall("b", {"task": "x"}), "Ok", tools=[node], middleware=[guard])


def in_a_tool(node, guard):
    async def b(ctx: ToolContext, task: str):
        return (await ctx.run(node, task)).output

    return as_tool(tool(b, idempotent=True), guard)


def as_member(node, guard):
    return Team([attrs.evolve(as_tool(node, guard), tools=()), node], "hierarchical")


def in_a_flow(node, guard):
    async def b(ctx, task):
        return (await ctx.run(node, task)).output

    return as_tool(Flow(b), guard)


beneath = pytest.mark.parametrize("around", [as_tool, in_a_tool, as_member, in_a_flow])


@beneath
@pytest.mark.parametrize("guard", [Redact("Ω"), OutputGuard(refusing("Ω"))])
async def test_a_sub_agent_does_not_stream_the_result_that_a_guard_hides(around, guard):
    def node():
        return around(Agent("b", model=Pieces("It is Ω")), guard)

    assert (await node().run("go")).transcript[2].content == "It is Ω"
    for route in BODIES:
        async with (app := App(node())).lifespan():
            posted = await Call(app, "POST", route, BODIES[route]).run()
            summary = await Call(app, "GET", f"/runs/{posted.headers[b'x-run-id'].decode()}").run()
        seen = events_in(posted) + events_in(summary)
        assert "Ok" in str(seen) and not has_secret(seen)


@pytest.mark.parametrize("where", ["on both", "on the run", "not for tools"])
async def test_a_sub_agent_streams_if_the_guard_covers_it_or_no_tools(where):
    guard = Redact("Ω", "-", tools=where != "not for tools")
    node = as_tool(scripted("b", "It is Ω", middleware=[guard] * (where == "on both")), guard)
    chunks = await collect(node.stream_chunks("go", middleware=[guard] * (where == "on the run")))
    assert said(chunks) == ("It is ΩOk" if where == "not for tools" else "It is -Ok")


@beneath
async def test_a_call_beneath_a_guarded_agent_is_approved_and_acts_once(around):
    outbox = Outbox()
    clerk = scripted("b", ToolCall("send"), "Sent Ω", tools=[outbox.tool(needs_approval=True)])
    node = around(clerk, Redact("Ω"))
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        resumed = await runs.approve_and_resume(node, await runs.attempt(node))
        assert "Ω" not in str(runs.chunks)
        await runs.attempt(node)
    assert (resumed.output, outbox.sent, "Ω" in str(runs.chunks)) == ("Ok", ["ann"], False)


@pytest.mark.parametrize("how", ["break", "cancel", "timeout"])
async def test_a_stop_while_a_tools_exception_is_checked_neither_shows_nor_loses_it(how):
    checking = anyio.Event()

    async def check(ctx, text):
        if "invalid" in text:
            checking.set()
            await anyio.sleep_forever()
        return True

    tools = [tool(lambda: int("Ω"), name="count")]
    agent = scripted("a", ToolCall("count"), tools=tools, middleware=[OutputGuard(check)])
    chunks = []
    with anyio.CancelScope() as scope:
        async with agent.stream_chunks("go", on_chunk=chunks.append) as stream:
            while not any(chunk.kind == "tool_call" for chunk in chunks):
                await anext(stream)
            await checking.wait()
            if how != "break":
                (stream if how == "cancel" else scope).cancel()
                await stream.wait()
    assert isinstance(stream.result.error, ValueError) and "Ω" not in str(chunks)


class Refuse(Middleware):
    async def model(self, ctx, request, emit, proceed):
        reply = await proceed(request, emit)
        if ctx.is_final_result:
            raise Blocked("no")
        return reply


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("guard", [OutputGuard(refusing("evil"), tools=False), Refuse()])
async def test_a_final_result_that_is_refused_is_in_no_chunk_or_message(guard, is_durable):
    tools = [tool(lambda: "it is evil", name="say", final=True)]
    team = Team([scripted("a", ToolCall("say"), tools=tools, middleware=[guard])])
    with Journal(":memory:") as journal:
        stream = team.stream_chunks("go", **Runs(journal).keywords if is_durable else {})
        chunks = await collect(stream)
    result = stream.result
    assert isinstance(result.error, Blocked) and "refused its result" in result.messages[1].content
    assert "evil" not in str([chunks, result, result.transcript])


async def test_a_final_result_is_shown_as_the_reply_that_it_becomes_in_a_replay_too():
    tools = [tool(lambda: "pin 77", name="say", final=True)]
    agent = scripted("a", ToolCall("say"), tools=tools, middleware=[Redact(r"\d+", tools=False)])
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        for _ in range(2):
            await runs.attempt(agent)
            kinds = [chunk.kind for chunk in runs.chunks]
            assert kinds[1:4] == ["tool_call", "tool_result", "token"]
            assert contents(runs.chunks, "tool_result", "token") == ["pin [redacted]"] * 2


@pytest.mark.parametrize("guard", [OutputGuard(refusing("77")), Redact("77")])
async def test_a_guarded_agent_can_think_and_use_tools(guard):
    thought = block(0, {"type": "thinking"}, {"thinking": "It is 77."}, {"signature": "s"})
    call = block(1, {"type": "tool_use", "id": "c", "name": "look"})

    def second(request):
        signed = {"type": "thinking", "thinking": "It is 77.", "signature": "s"}
        if request.json["messages"][1]["content"][0] != signed:
            return refusal(400, "Expected `thinking`, but found `tool_use`")
        return Response([block(0, {"type": "text", "text": "Ok"}), stop()])

    with Server(Response([thought, call, stop("tool_use")]), second) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url), tools=[look])
        stream = agent.stream_chunks("go", middleware=[guard])
        assert "77" not in "".join(chunk.content for chunk in await collect(stream))
    assert stream.result.output == "Ok"


# Every road

SECRET = 'ŽΩ"ë\nΩ😀Ωž'
CORE = "Ω"
"""Nothing else that clients get has this letter."""
ROADS = ("text", "reasoning", "typed", "arguments", "name", "progress", "result", "error", "file")


def escaped(value, rng):
    """As JSON, with a random choice of escapes."""

    def one(character):
        units = character.encode("utf-16-be").hex("-", 2).split("-")
        as_codes = "".join(rf"\u{rng.choice([unit, unit.upper()])}" for unit in units)
        return rng.choice([as_codes, json.dumps(character, ensure_ascii=False)[1:-1]])

    return '"' + "".join(map(one, value)) + '"'


class Leaky(Model):
    """Calls a tool and then answers, with the secret on one road, in random pieces."""

    def __init__(self, road, rng):
        self._road, self._rng = road, rng

    def on(self, road):
        return f"so {SECRET} ok" if road == self._road else "fine"

    async def _send(self, send, text):
        while text:
            size = self._rng.randint(1, 6)
            await send(text[:size])
            text = text[size:]

    async def generate(self, request, emit):
        if request.messages[-1].role != "tool":
            await self._send(emit.reasoning, self.on("reasoning"))
            name = self.on("name") if self._road == "name" else "work"
            arguments = f'{{"what": {escaped(self.on("arguments"), self._rng)}}}'
            return Reply(tool_calls=[ToolCall(name, arguments)])
        typed = f'{{"v": {escaped(self.on("typed"), self._rng)}}}'
        await self._send(emit, typed if request.output_schema else self.on("text"))
        return Reply()


def leaky_agent(road, rng, middleware):
    model = Leaky(road, rng)

    async def work(ctx: ToolContext, what: str):
        await ctx.progress(model.on("progress"))
        if road == "error":
            raise ToolError(model.on("error"))
        data = {"nested": json.dumps([model.on("result")])} if rng.random() < 0.5 else None
        return [data or model.on("result"), File(b"x", "text/plain", name=model.on("file"))]

    tools = [tool(work, final=road == "result" and rng.random() < 0.5)]
    kind = dict[str, str] if road == "typed" else None
    return Agent("a", model=model, tools=tools, output_type=kind, middleware=middleware)


def has_secret(value):
    """At any level of JSON within strings, and in any escape."""
    if isinstance(value, dict):
        return has_secret(list(value.values()))
    if isinstance(value, list):
        return any(map(has_secret, value))
    return isinstance(value, str) and (CORE in value or "u03a9" in value.lower())


def events_in(call):
    lines = [line[6:] for line in call.body.decode().splitlines() if line.startswith("data: {")]
    return list(map(json.loads, lines or [call.body]))


BODIES = {
    "/runs": {"task": "go"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "go"}], "stream": True},
    "/vercel": {"messages": [{"role": "user", "parts": [{"type": "text", "text": "go"}]}]},
    "/ag-ui": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "go"}],
    },
}


async def all_that_clients_get(node, routes):
    """From each route, the run's log and its summary; then from a journal, twice."""
    seen = []
    async with (app := App(node)).lifespan():
        for path in routes:
            posted = await Call(app, "POST", path, BODIES[path]).run()
            run = f"/runs/{posted.headers[b'x-run-id'].decode()}"
            for call in (
                posted,
                *[await Call(app, "GET", p).run() for p in (run, run + "/events")],
            ):
                assert call.status == 200
                seen += events_in(call)
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        for _ in range(2):
            await runs.attempt(node)
            seen += [chunk.to_dict() for chunk in runs.chunks]
    return seen


def no_core(ctx, text):
    return CORE not in text


GUARDS = {"redact": Redact(r'ŽΩ"ë\sΩ😀Ωž'), "output guard": OutputGuard(no_core, every=12)}


@pytest.mark.parametrize("road", ROADS)
async def test_without_a_guard_clients_get_it(road):
    assert has_secret(
        await all_that_clients_get(leaky_agent(road, random.Random(0), []), ["/runs"])
    )


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.slow)])
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
@pytest.mark.parametrize("road", ROADS)
async def test_a_guarded_text_reaches_no_client_by_any_road(road, guard, seeds):
    for seed in seeds:
        agent = leaky_agent(road, random.Random(f"{road} {seed}"), [guard])
        node = Team([agent, scripted("b")], "race") if seed % 2 else agent
        assert not has_secret(await all_that_clients_get(node, BODIES))


async def test_an_ending_that_is_built_from_the_journal_has_only_what_was_shown():
    tools = [look, tool(lambda: "", name="pay", needs_approval=True)]
    agent = scripted("a", ToolCall("look", {"what": "Ω"}), ToolCall("pay"), tools=tools)

    async def prepare(*request):
        return {"middleware": [Redact("Ω")]}

    app = App(Team([agent]), prepare=prepare, prepare_resume=prepare, may_answer=lambda *_: True)
    async with app.lifespan():
        posted = await Call(app, "POST", "/runs", {"task": "go"}).run()
        run = f"/runs/{posted.headers[b'x-run-id'].decode()}"
        await Call(app, "DELETE", run).run()
        seen = [events_in(await Call(app, "GET", p).run()) for p in (run + "/events", run)]
    assert seen[1][0]["status"] == "cancelled" and "saw [redacted]" in str(seen[1][0]["messages"])
    assert "saw [redacted]" in str(seen[0]) and not has_secret(seen)
