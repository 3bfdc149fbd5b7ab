import dataclasses
import functools
import json
import threading
from pathlib import Path

import anyio
import pytest

from meshflow import Agent, Crew, MeshflowError, Task, Team, ToolCall, ToolContext, ToolError, tool
from meshflow.testing import FunctionModel, ScriptedModel
from tests.support.fakes import FOREVER, Talker, Witness, echo, scripted, stray_cancellation
from tests.support.grammar import check_history, collect, kinds, outline
from tests.support.leaving import form


def add(a: int, b: int = 1) -> int:
    return a + b


async def hang() -> str:
    await anyio.sleep_forever()


def caller(tools, *calls, **settings):
    return scripted("a", ["Let me see. ", *calls], "Done.", tools=tools, **settings)


def results_in(messages):
    return [(message.content, message.failed) for message in messages if message.role == "tool"]


async def results(tools, *calls, **options):
    stream = caller(tools, *calls).stream_chunks("go", **options)
    await collect(stream)
    assert stream.result.status == "completed"
    return results_in(stream.result.messages)


@pytest.mark.anyio
async def test_a_call_is_streamed_answered_and_kept_out_of_the_output():
    agent = caller([add], ToolCall("add", {"a": 2, "b": "3"}, id="c1"))
    stream = agent.stream_chunks("go")
    _, _, call, result, _, end, _ = await collect(stream)

    assert json.loads(call.content) == {"a": 2, "b": "3"}
    assert call.metadata == {"tool": "add", "call_id": "c1", "needs_approval": False}
    assert (result.content, result.metadata["failed"]) == ("5", False)
    assert (end.content, stream.result.output) == ("Let me see. Done.", "Done.")
    assert list(agent.model.requests[1].messages) == stream.result.messages[:3]


@pytest.mark.anyio
async def test_calls_run_side_by_side_and_their_results_keep_the_order_of_the_calls():
    second_ran = anyio.Event()

    async def first():
        await second_ran.wait()
        return {"n": 1}

    async def second():
        second_ran.set()

    calls = ToolCall("first", id="same"), ToolCall("second", "", id="same")
    assert await results([first, second], *calls) == [('{"n":1}', False), ("null", False)]


@pytest.mark.anyio
async def test_context_is_filled_in_and_plain_functions_run_in_a_thread():
    def whoami(greeting: str, /, ctx: ToolContext[str], secret: str = ""):
        in_thread = threading.current_thread() is not threading.main_thread()
        return f"{greeting} {ctx.deps} {ctx.call_id} {secret} {in_thread}"

    tools = [functools.partial(whoami, secret="s")]
    honest = ToolCall("whoami", {"greeting": "hi"}, id="c1")
    forged = ToolCall("whoami", {"greeting": "hi", "secret": "x"})
    first, second = await results(tools, honest, forged, deps="ada")
    assert first == ("hi ada c1 s True", False)
    assert "unknown field `secret`" in second[0]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (ToolCall("add", '{"a":'), "invalid arguments"),
        (ToolCall("add", "[1]"), "Expected `object`"),
        (ToolCall("add", {"a": "many"}), "`$.a`"),
        (ToolCall("add", {}), "missing required field `a`"),
        (ToolCall("add", '{"a":' + "[" * 100_000), "invalid arguments"),
        (ToolCall("sub"), "no tool 'sub'; the tools are: add, picky, hang"),
        (ToolCall("picky"), "not on Sundays"),
        (ToolCall("hang"), "timed out after 0 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_a_model_can_put_right_goes_back_to_it(call, complaint):
    async def picky():
        async with anyio.create_task_group():
            raise ToolError("not on Sundays")

    ((content, failed),) = await results([add, picky, tool(hang, timeout=0)], call)
    assert failed and complaint in content


@pytest.mark.anyio
async def test_any_other_exception_fails_the_agent_and_stays_out_of_the_history():
    async def crash():
        await anyio.wait_all_tasks_blocked()
        raise TimeoutError("db password is hunter2")

    stream = caller([crash, hang], ToolCall("crash"), ToolCall("hang")).stream_chunks("go")
    assert kinds(await collect(stream))[-4:] == ["tool_result", "tool_result", "error", "done"]
    assert type(stream.result.error) is TimeoutError
    assert results_in(stream.result.messages)[0] == ("the tool raised TimeoutError", True)


@pytest.mark.anyio
async def test_a_cancellation_raised_by_a_tool_fails_the_agent():
    async def stray():
        raise await stray_cancellation()

    with pytest.raises(MeshflowError, match="nobody cancelled it"):
        await caller([stray], ToolCall("stray")).run("go")


@pytest.mark.anyio
@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize("kind", ["token", "tool_call"])
async def test_a_reader_who_leaves_first_keeps_a_call_from_starting(kind, scoped):
    acts, witness = [], Witness()

    async def act():
        acts.append(1)

    stream = caller([act], ToolCall("act")).stream_chunks("go", **witness.hooks)
    async with form(stream, scoped):
        async for chunk in stream:
            if chunk.kind == kind:
                break
    await witness.wait()
    assert (witness.check(), acts) == ("cancelled", [])


@pytest.mark.anyio
async def test_stopping_in_mid_tool_keeps_finished_results_and_a_valid_history():
    async def approve(call):
        await anyio.sleep_forever()

    guarded = tool(add, name="guarded", needs_approval=True)
    calls = ToolCall("add", {"a": 1}), ToolCall("hang"), ToolCall("guarded", {"a": 1})
    agent = caller([add, hang, guarded], *calls)
    async with agent.stream_chunks("go", approve=approve) as stream:
        async for chunk in stream:
            if chunk.kind == "tool_result":
                break
    assert results_in(stream.result.messages) == [
        ("2", False),
        ("cancelled before it finished; it may have had some effect", True),
        ("cancelled before it started", True),
    ]
    await agent.run("again", history=stream.result.messages)
    check_history(agent.model.requests[1].messages)


@pytest.mark.anyio
async def test_a_shielded_call_finishes_despite_a_cancel():
    @tool(shield=True)
    async def pay():
        stream.cancel()
        await anyio.wait_all_tasks_blocked()
        return "paid"

    stream = caller([pay], ToolCall("pay")).stream_chunks("go")
    await collect(stream)
    assert (stream.result.status, stream.result.usage.requests) == ("cancelled", 1)
    assert results_in(stream.result.messages) == [("paid", False)]


@pytest.mark.anyio
@pytest.mark.parametrize("abandon", [False, True])
async def test_a_cancel_waits_for_a_thread_unless_it_may_be_abandoned(abandon):
    release = threading.Event()

    def slow():
        stream.cancel()
        assert release.wait(10)
        return "finished"

    witness = Witness()
    agent = caller([tool(slow, abandon_on_cancel=abandon)], ToolCall("slow"))
    async with agent.stream_chunks("go", **witness.hooks) as stream:
        await (witness.wait() if abandon else anyio.wait_all_tasks_blocked())
        assert witness.is_done == abandon
        release.set()
        await stream.wait()
    assert (results_in(stream.result.messages) == [("finished", False)]) != abandon


@pytest.mark.anyio
async def test_approval_follows_the_chunk_and_only_true_allows():
    witness = Witness()

    async def approve(call):
        assert any(chunk.metadata.get("call_id") == call.id for chunk in witness.chunks)
        return [True, False, "too much", None][call.args["a"]]

    calls = [ToolCall("add", {"a": a}) for a in range(4)]
    guarded = tool(add, needs_approval=True)
    assert await results([guarded], *calls, approve=approve, **witness.hooks) == [
        ("1", False),
        ("the call was denied", True),
        ("the call was denied: too much", True),
        ("the call was denied", True),
    ]
    chunks = await collect(caller([guarded], ToolCall("add", {})).stream_chunks("go"))
    assert chunks[2].metadata["needs_approval"] is False  # it cannot run, so nobody is asked
    with pytest.raises(MeshflowError, match="add needs approval"):
        await caller([guarded], calls[0]).run("go")


@pytest.mark.anyio
async def test_max_steps_ends_a_loop_without_running_calls_that_nobody_would_read():
    agent = scripted("a", *[ToolCall("add", {"a": 1})] * 9, tools=[add], max_steps=2)
    stream = agent.stream_chunks("go")
    await collect(stream)
    assert "max_steps=2" in str(stream.result.error)
    assert [failed for _, failed in results_in(stream.result.messages)] == [False, True]


@pytest.mark.anyio
async def test_a_node_as_a_tool_streams_under_its_caller():
    helpers = Team([echo("b"), echo("c")], "race", name="two helpers", max_concurrency=1)
    call = ToolCall("two_helpers", {"task": "psst"})
    stream = caller([helpers], call).stream_chunks("go")
    chunks = await collect(stream)
    assert outline(chunks)[1:5] == ["tool_call a", "node_start b", "node_end b", "tool_result a"]
    assert chunks[3].metadata["parent_id"] == 1
    assert (chunks[-2].metadata["requests"], stream.result.usage.requests) == (2, 3)
    assert [t async for t in caller([helpers], call).stream("go")] == ["Let me see. ", "Done."]


@pytest.mark.trio
async def test_a_node_that_outlasts_its_time_as_a_tool_is_cancelled(autojump_clock):
    slow = tool(scripted("slow", FOREVER), timeout=5)
    assert await results([slow], ToolCall("slow", {"task": "x"})) == [("timed out after 5 s", True)]


@pytest.mark.anyio
@pytest.mark.parametrize("on_error", ["cancel", "continue"])
async def test_a_leader_has_its_members_as_tools(on_error):
    talker = Talker()
    members = [talker.agent("b"), talker.agent("c", then=OSError("down"))]
    leader = caller([], *(ToolCall(name, {"task": "x"}) for name in "bc"))
    team = Team([leader, *members], "hierarchical", on_error=on_error, max_concurrency=1)
    stream = team.stream("go")
    chunks = await collect(stream)

    assert [spec.name for spec in leader.model.requests[0].tools] == ["b", "c"]
    assert ([c.node_name for c in chunks if c.is_error], talker.most_at_work) == (["c"], 1)
    expected = ("failed", "") if on_error == "cancel" else ("partial", "Done.")
    assert (stream.result.status, stream.result.output) == expected


@pytest.mark.anyio
async def test_a_leader_is_told_the_names_that_its_tools_names_lose():
    crew = Crew([Task("{task}", agent=echo("b"))], name="法务", description="Contracts.")
    members = [
        echo("财务", description="Refunds."),
        crew,
        echo("技术"),
        echo("c", description="C."),
    ]
    leader = scripted("a", "Done.")
    await Team([leader, *members], "hierarchical").run("go")
    told = [spec.description for spec in leader.model.requests[0].tools]
    assert told == ["财务: Refunds.", "法务: Contracts.", "Give a task to 技术.", "C."]


def test_mistakes_are_refused_at_construction():
    def unreadable(x: threading.Event):
        pass

    for tools, message in [
        ([add, tool(hang, name="add")], "two tools are named 'add'"),
        ([lambda: 1], "needs a name"),
        ([tool(add).spec], "must be a function or a node"),
        ([unreadable], "unreadable has no JSON Schema"),
        ([caller], "cannot take \\*calls"),
        ([echo("a")], "two different agents"),
        (add, "tools must be a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Agent("a", model=ScriptedModel(), tools=tools)
    with pytest.raises(ValueError, match="1 to 64 letters"):
        tool(add, name="add up")


@pytest.mark.anyio
async def test_a_call_that_is_waiting_for_a_thread_has_not_started():
    @tool(shield=True)
    def work(folder: Path):
        stream.cancel()
        return folder

    threads = anyio.to_thread.current_default_thread_limiter()
    threads.total_tokens = 1
    stream = caller([work], *[ToolCall("work", {"folder": "a"})] * 2).stream_chunks("go")
    await collect(stream)
    threads.total_tokens = 40
    expected = {('"a"', False), ("cancelled before it started", True)}
    assert set(results_in(stream.result.messages)) == expected


@pytest.mark.anyio
async def test_a_parameters_own_check_may_raise_a_tool_error():
    @dataclasses.dataclass
    class Size:
        def __post_init__(self):
            raise ToolError("too small")

    def grow(size: Size):
        pass

    assert await results([grow], ToolCall("grow", {"size": {}})) == [("too small", True)]


@pytest.mark.anyio
async def test_a_result_gets_its_turn_beside_an_agent_that_keeps_the_buffer_full():
    async def late():
        called.set()
        await full.wait()

    async def talk(request):
        await called.wait()
        for _ in range(1000):
            yield "x"

    called, full = anyio.Event(), anyio.Event()
    talker = Agent("b", model=FunctionModel(talk))
    seen = []
    async with Team([talker, caller([late], ToolCall("late"))], "parallel").stream("go") as stream:
        await anyio.wait_all_tasks_blocked()
        full.set()
        await anyio.wait_all_tasks_blocked()
        async for chunk in stream:
            seen.append(chunk.kind)
            for _ in range(5):
                await anyio.lowlevel.checkpoint()
    assert seen.index("tool_result") < 200
