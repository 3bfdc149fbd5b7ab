import asyncio

import anyio
import attrs
import pytest

from meshflow import (
    Agent,
    Budget,
    BudgetExceeded,
    Message,
    ModelError,
    Team,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from meshflow.middleware import Middleware
from meshflow.models import Reply
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, Talker, echo, scripted
from tests.support.grammar import collect, kinds, outline
from tests.support.sinks import Through, upper

pytestmark = pytest.mark.anyio


def on_model(fn):
    return type("OnModel", (Middleware,), {"model": staticmethod(fn)})()


def on_tool(fn):
    return type("OnTool", (Middleware,), {"tool": staticmethod(fn)})()


@attrs.define
class Log(Middleware):
    label: str
    log: list

    async def model(self, ctx, request, emit, proceed):
        self.log.append(f"{self.label} {ctx.name}")
        return await proceed(request, emit)

    async def tool(self, ctx, call, proceed):
        self.log.append(f"{self.label} {call.name}()")
        return await proceed()


async def add(a: int) -> int:
    return a + 1


def adder(*middleware, fn=add):
    call = ToolCall("add", {"a": 1}, id="c")
    return scripted("a", call, "Done", tools=[fn], middleware=middleware)


def result_in(result):
    [message] = (message for message in result.messages if message.role == "tool")
    return message.content, message.failed


async def test_the_runs_middleware_is_outside_the_agents_and_survives_a_change_of_model():
    log = []
    agent = Agent("a", tools=[add], middleware=[Log("3", log), Middleware(), Log("4", log)])
    model = ScriptedModel(ToolCall("add", {"a": 1}), "Done", "Hi")
    team = Team([agent, Agent("b")])
    await team.run("go", model=model, middleware=(Log(label, log) for label in "12"))
    replies, calls = ([f"{n} {what}" for n in "1234"] for what in ("a", "add()"))
    assert log == [*replies, *calls, *replies, "1 b", "2 b"]
    assert hash(agent) == hash(attrs.evolve(agent))


async def test_it_may_change_the_request_the_text_and_the_reply():
    async def change(ctx, request, emit, proceed):
        request = attrs.evolve(request, messages=(Message("user", "other"),))
        reply = await proceed(request=request, emit=Through(emit, upper))
        return attrs.evolve(reply, finish_reason="length", usage=Usage(input_tokens=999))

    result = await echo("a", middleware=[on_model(change)]).run("go")
    assert [message.content for message in result.messages] == ["go", "OTHER"]
    assert (result.finish_reason, result.usage.tokens) == ("length", 6)


async def test_one_that_answers_by_itself_costs_nothing():
    async def cached(ctx, request, emit, proceed):
        await emit("From the cache")
        return Reply(usage=Usage(input_tokens=999))

    agent = scripted("a", middleware=[on_model(cached)])
    result = await agent.run("go", budget=Budget(requests=0, tokens=0))
    assert (result.output, result.usage) == ("From the cache", Usage())


async def test_each_proceed_is_a_request():
    async def retry(ctx, request, emit, proceed):
        try:
            return await proceed(request, emit)
        except ModelError as error:
            await emit.reset(error)
            return await proceed(request, emit)

    stream = scripted("a", ["Hel", ModelError("cut")], "Hi").stream_chunks(
        "go", middleware=[on_model(retry)]
    )
    assert kinds(await collect(stream))[1:4] == ["token", "reset", "token"]
    assert (stream.result.output, stream.result.usage.requests) == ("Hi", 2)


async def test_a_request_that_a_worker_of_its_own_makes_is_paid_for():
    async def queued(ctx, request, emit, proceed):
        await jobs.send(lambda: proceed(request, emit))
        await finished.wait()
        return Reply()

    async def work():
        await (await waiting.receive())()
        finished.set()

    (jobs, waiting), finished = anyio.create_memory_object_stream(), anyio.Event()
    async with jobs, waiting, anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        result = await echo("a").run("go", middleware=[on_model(queued)])
    assert (result.output, result.usage.requests) == ("go", 1)


async def test_the_context_describes_the_task_and_its_state_lasts_for_that_task():
    async def note(ctx, request, emit, proceed):
        ctx.state["replies"] = ctx.state.get("replies", 0) + 1
        seen.append((ctx.name, ctx.task, ctx.deps, ctx.files, ctx.reply_number, dict(ctx.state)))
        return await proceed(request, emit)

    seen = []
    await Team([adder(), echo("b")], "parallel", max_concurrency=1).run(
        "go", deps=7, middleware=[on_model(note)]
    )
    assert seen == [
        ("a", "go", 7, (), 1, {"replies": 1}),
        ("a", "go", 7, (), 2, {"replies": 2}),
        ("b", "go", 7, (), 1, {"replies": 1}),
    ]


def judging(judge, **options):
    async def guard(ctx, request, emit, proceed):
        await ctx.run(judge, ctx.task, **options)
        return await proceed(request, emit)

    return on_model(guard)


async def test_a_node_that_it_runs_is_quiet_paid_for_and_outside_the_runs_middleware():
    log = []
    judge = Team([adder(Log("own", log))])
    stream = echo("b").stream_chunks("go", middleware=[Log("run's", log), judging(judge)])
    assert outline(await collect(stream)) == ["node_start b", "node_end b", "done b"]
    assert log == ["run's b", "own a", "own add()", "own a"]
    assert (stream.result.outputs, stream.result.usage.requests) == ({"b": "go"}, 3)


async def test_a_node_that_it_runs_may_be_loud_and_is_within_the_budget():
    guard = judging(echo("judge"), quiet=False)
    chunks = await collect(echo("a").stream_chunks("go", middleware=[guard]))
    assert (chunks[1].node_name, chunks[1].metadata["parent_id"]) == ("judge", 1)
    with pytest.raises(BudgetExceeded):
        await echo("a").run("go", middleware=[guard], budget=Budget(requests=1))


async def test_a_node_that_it_runs_stops_with_the_run_and_fails_the_agent():
    talker = Talker()
    guard = judging(talker.agent("judge", then=FOREVER))
    async with echo("a").stream("go", middleware=[guard]) as stream:
        await anyio.wait_all_tasks_blocked()
    assert (talker.at_work, stream.result.usage.output_tokens) == (0, 2)

    guard = judging(scripted("judge", OSError("down")))
    chunks = await collect(echo("a").stream_chunks("go", middleware=[guard]))
    assert outline(chunks) == ["node_start a", "error a", "done a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_what_it_leaves_behind_is_stopped_or_refused():
    async def careless(ctx, request, emit, proceed):
        stray = asyncio.create_task(ctx.run(talker.agent("b", then=FOREVER), "x", quiet=False))
        await anyio.wait_all_tasks_blocked()
        kept.extend([stray, ctx.run(echo("c"), "x"), proceed(request, emit), emit("late")])
        return Reply()

    talker, kept = Talker(), []
    await collect(echo("a").stream_chunks("go", middleware=[on_model(careless)]))
    assert (talker.at_work, len(kept)) == (0, 4)
    for late in kept:
        with pytest.raises(RuntimeError, match=r"ended|had returned"):
            await late


async def test_it_sees_a_tools_own_value_and_may_replace_it():
    async def double(ctx, call, proceed):
        return [ctx.deps, ctx.call_id, call.args, 2 * await proceed()]

    assert result_in(await adder(on_tool(double)).run("go", deps=7)) == ('[7,"c",{"a":1},4]', False)


async def test_it_may_refuse_a_call_and_any_other_exception_fails_the_agent():
    async def refuse(ctx, call, proceed):
        raise ctx.deps

    assert result_in(await adder(on_tool(refuse)).run("go", deps=ToolError("no"))) == ("no", True)
    result = await adder(on_tool(refuse)).stream_chunks("go", deps=OSError("secret")).wait()
    assert result.status == "failed"
    assert result_in(result) == ("the call did not start, since checking it raised OSError", True)


async def test_it_never_sees_a_call_that_is_invalid_or_denied():
    log, calls = [], [ToolCall("add", {"a": "x"}), ToolCall("add", {"a": 1}), ToolCall("nothing")]
    agent = scripted("a", calls, "Done", tools=[tool(add, needs_approval=True)])
    await agent.run("go", approve=lambda _: False, middleware=[Log("", log)])
    assert log == [" a", " a"]


async def twice(ctx, call, proceed):
    return [await proceed(), await proceed()]


async def twice_at_once(ctx, call, proceed):
    async with anyio.create_task_group() as tasks:
        other = tasks.start_soon(proceed)
        value = await proceed()
    return [value, other.return_value]


@pytest.mark.parametrize("repeat", [twice, twice_at_once])
@pytest.mark.parametrize("needs_approval", [False, True])
async def test_a_tool_runs_at_each_proceed_unless_it_needed_approval(repeat, needs_approval):
    async def take(items: list[int]):
        runs.append(items.pop())
        await anyio.lowlevel.checkpoint()
        return runs[-1]

    runs, tools = [], [tool(take, needs_approval=needs_approval)]
    agent = scripted("a", ToolCall("take", {"items": [1, 2]}), "Done", tools=tools)
    result = await agent.run("go", approve=lambda _: True, middleware=[on_tool(repeat)])
    assert (runs, result_in(result)) == ([2] if needs_approval else [2, 2], ("[2,2]", False))


@pytest.mark.parametrize("first", ["fails", "is cancelled"])
async def test_an_approved_call_is_not_run_again_after_it_went_wrong(first):
    async def pay(a: int):
        runs.append(a)
        if first == "fails":
            raise ToolError("declined")
        scope.cancel()
        await anyio.sleep_forever()

    async def retry(ctx, call, proceed):
        with scope, pytest.raises(ToolError):
            await proceed()
        return await proceed()

    runs, scope = [], anyio.CancelScope()
    agent = adder(on_tool(retry), fn=tool(pay, name="add", needs_approval=True))
    content, failed = result_in(await agent.run("go", approve=lambda _: True))
    assert (runs, failed) == ([1], True)
    assert ("declined" if first == "fails" else "may have had some effect") in content


@pytest.mark.parametrize("again", [False, True])
async def test_after_a_stop_a_shielded_result_gets_out_but_nothing_starts_again(again):
    @tool(name="add", shield=True)
    async def pay(a: int):
        runs.append(a)
        stream.cancel()
        await anyio.wait_all_tasks_blocked()
        return "paid"

    async def audit(ctx, call, proceed):
        value = await proceed()
        await anyio.lowlevel.checkpoint()
        return await proceed() if again else f"{value}, audited"

    runs, stream = [], adder(on_tool(audit), fn=pay).stream_chunks("go")
    await collect(stream)
    assert (stream.result.status, runs) == ("cancelled", [1])
    assert (result_in(stream.result) == ("paid, audited", False)) != again


async def test_mistakes_are_named():
    async def forgetful(ctx, request, emit, proceed):
        await proceed(request, emit)

    with pytest.raises(TypeError, match=r"what OnModel\.model returns must be of type Reply"):
        await echo("a").run("go", middleware=[on_model(forgetful)])
    for wrong in (Middleware(), [Middleware], [forgetful]):
        with pytest.raises(TypeError, match="middleware must be"):
            Agent("a", middleware=wrong)
        with pytest.raises(TypeError, match="middleware must be"):
            echo("a").stream("go", middleware=wrong)


@pytest.mark.parametrize(
    ("shield", "outcome"),
    [(True, "timed out after 0.05 s in middleware"), (False, "cancelled before its result")],
)
async def test_middleware_that_hangs_after_its_tool_has_run_does_not_hold_up_a_stop(
    shield, outcome
):
    async def hang(ctx, call, proceed):
        await proceed()
        stream.cancel()
        await anyio.sleep_forever()

    stream = adder(on_tool(hang), fn=tool(add, shield=shield, timeout=0.05)).stream_chunks("go")
    await collect(stream)
    content, failed = result_in(stream.result)
    assert failed and content.startswith("the tool ran, but") and outcome in content
