"""Approvals that wait, and `suspend`."""

import pickle

import anyio
import attrs
import pytest

from meshflow import Crew, Flow, MeshflowError, Task, Team, ToolCall, ToolContext, tool
from meshflow._journal import queries
from meshflow.durable import Journal, RunPaused
from meshflow.middleware import InputGuard
from tests.support.durable import Runs, asked, token
from tests.support.fakes import FOREVER, Talker, echo, live_tasks, prompt_of, scripted
from tests.support.grammar import kinds

both = pytest.mark.anyio
virtual = pytest.mark.trio


def calling(name, helper, **settings):
    call = ToolCall(getattr(helper, "name", None) or helper.spec.name, {"task": "x"})
    return scripted(name, call, f"{name} is done", tools=[helper], **settings)


@both
async def test_a_call_that_needs_approval_pauses_the_run_once_the_rest_is_done(stored, outbox):
    team, before = Team([outbox.clerk(), Talker().agent("other", 30)], "parallel"), live_tasks()
    paused = await stored.attempt(team)
    (call,) = paused.pending
    assert (paused.status, paused.output, paused.error, outbox.sent) == ("paused", "", None, [])
    assert stored.chunks[-1].metadata["pending"] == [
        {"call_id": call.id, "tool": "send", "arguments": '{"to": "clerk"}', "node_name": "clerk"}
    ]
    assert kinds(stored.chunks)[-2:] == ["node_cancelled", "done"] and stored.of_kind("node_end")
    assert not stored.of_kind("tool_result") and live_tasks() <= before
    assert ((info := await stored.info()).status, info.pending) == ("paused", [call])

    assert (await stored.attempt(team)).pending == [call]
    result = await stored.approve_and_resume(team, paused)
    assert (result.status, outbox.sent, result.total_usage.requests) == ("completed", ["clerk"], 3)
    assert ((info := await stored.info()).status, info.pending) == ("completed", [])


@both
@pytest.mark.parametrize(("verdict", "told"), [(False, ""), ("too much", ": too much")])
async def test_the_first_verdict_stands(stored, outbox, verdict, told):
    (call,) = (await stored.attempt(clerk := outbox.clerk())).pending
    assert await stored.answer(call, verdict) is True
    assert await stored.answer(call, True) is False
    await stored.attempt(clerk)
    assert outbox.sent == [] and prompt_of(clerk) == f"the call was denied{told}"


@both
async def test_a_verdict_that_cannot_be_used_is_refused(stored, outbox):
    (call,) = (await stored.attempt(outbox.clerk())).pending
    for verdict in (1, None, {"approved": True}):
        with pytest.raises(TypeError, match="True, False or a reason"):
            await stored.answer(call, verdict)
    with pytest.raises(LookupError, match="no run 'x'"):
        await stored.journal.answer("x", call.id, True)
    with pytest.raises(LookupError, match="has not asked about a call 'x'"):
        await stored.journal.answer(" r ", "x", True)
    assert (await stored.info()).pending == [call]


@both
async def test_streams_that_are_not_of_chunks_raise(runs, outbox):
    clerk = outbox.clerk()
    assert (await clerk.run("go", **runs.keywords)).status == "paused"
    for stream in (clerk.stream, clerk.stream_answer):
        with pytest.raises(RunPaused, match="waits for a verdict on send") as raised:
            [text async for text in stream("go", **runs.keywords)]
        assert pickle.loads(pickle.dumps(raised.value)).result.pending[0].name == "send"


@both
async def test_a_deploy_that_drops_needs_approval_does_not_run_a_waiting_call(runs, outbox):
    paused = await runs.attempt(clerk := outbox.clerk())
    careless = attrs.evolve(clerk, tools=[outbox.tool()])
    assert (await runs.attempt(careless)).pending == paused.pending and outbox.sent == []
    await runs.answer(paused.pending[0], False)
    assert (await runs.attempt(careless)).status == "completed" and outbox.sent == []


@both
async def test_a_verdict_from_elsewhere_is_acted_on_while_the_rest_is_at_work(
    stored, location, outbox
):
    team = Team([outbox.clerk(), scripted("other", FOREVER)], "race")
    with Journal(location) as elsewhere:
        async with team.stream("go", **stored.keywords) as stream:
            async for chunk in stream:
                if chunk.kind == "tool_call":
                    assert await elsewhere.answer("r", chunk.metadata["call_id"], True)
    assert stream.result.output == "clerk is done"


@both
async def test_a_verdict_that_comes_just_before_the_pause_keeps_the_run_going(
    stored, location, outbox
):
    with Journal(location) as elsewhere:

        async def answer() -> None:
            (call,) = (await stored.info()).pending
            await Runs(elsewhere).answer(call)

        calls = [ToolCall("send"), ToolCall("answer")]
        agent = scripted("a", calls, "Over.", tools=[outbox.tool(needs_approval=True), answer])
        assert (await stored.attempt(agent)).status == "completed"


@both
async def test_the_verdict_of_approve_is_saved_and_not_asked_for_again(runs, outbox):
    questions = []

    async def approve(call):
        questions.append(call.id)
        return True

    inner = scripted("inner", ["It", FOREVER], "Over.")
    outer = calling("outer", tool(inner, needs_approval=True))
    await runs.attempt(outer, approve=approve, stop_at=token("It"))
    assert (await runs.attempt(outer, approve=approve)).status == "completed" and len(
        questions
    ) == 1


@both
async def test_the_call_of_a_races_loser_is_withdrawn(runs, outbox):
    waiting = anyio.Event()

    async def wait() -> None:
        await waiting.wait()

    quick = scripted("quick", ToolCall("wait"), "Won.", tools=[wait])
    team = Team([Team([outbox.clerk("loser"), quick], "race"), outbox.clerk()])
    calls = []

    def note(chunk):
        if chunk.metadata.get("needs_approval"):
            calls.append(chunk.metadata["call_id"])
            waiting.set()

    paused = await runs.attempt(team, stop_at=note)
    assert [call.id for call in paused.pending] == calls[1:]
    assert await runs.journal.answer("r", calls[0], True) is False
    await runs.approve_and_resume(team, paused)
    assert outbox.sent == ["clerk"]


def limited(kind, members):
    if kind == "team":
        return Team(members, "parallel", max_concurrency=1)
    if kind == "crew":
        return Crew([Task("x", agent=m) for m in members], process="parallel", max_concurrency=1)
    leader = scripted(
        "leader", [ToolCall(member.name, {"task": "x"}) for member in members], "Over."
    )
    return Team([leader, *members], "hierarchical", max_concurrency=1)


@virtual
@pytest.mark.parametrize("kind", ["team", "crew", "leader"])
async def test_a_member_that_waits_gives_up_its_place_and_must_get_it_back(
    runs, kind, autojump_clock
):
    at_work, peak, waiting = set(), [], []

    def member(name, **settings):
        async def work() -> None:
            at_work.add(name)
            peak.append(len(at_work))
            await anyio.sleep(1)
            if name == "last":
                for call in (await runs.info()).pending:
                    waiting.append(await runs.answer(call))
            await anyio.sleep(1)
            at_work.remove(name)

        return scripted(name, ToolCall("work"), "Over.", tools=[tool(work, **settings)])

    nested = Team([member("b", needs_approval=True), member("c")], "parallel", max_concurrency=1)
    node = limited(
        kind, [member("a", needs_approval=True), attrs.evolve(nested, name="bc"), member("last")]
    )
    result = await runs.attempt(node)
    while result.status == "paused":  # a leader's calls start in any order
        result = await runs.approve_and_resume(node, result)
    assert peak == [1] * 4 and (kind == "leader" or waiting == [True, True])


@virtual
async def test_timeouts_start_again_in_each_attempt(runs, outbox, autojump_clock):
    paused = await runs.attempt(clerk := outbox.clerk(timeout=5), timeout=5)
    await anyio.sleep(86400)
    assert (await runs.approve_and_resume(clerk, paused, timeout=5)).status == "completed"


# Beneath a tool


def through_function(clerk, **settings):
    async def relay(ctx: ToolContext, task: str) -> str:
        try:
            return (await ctx.run(clerk, task)).output
        except MeshflowError as error:
            return str(error)

    return tool(relay, **settings)


def through_thread(clerk):
    def relay(ctx: ToolContext, task: str) -> str:
        try:
            return anyio.from_thread.run(ctx.run, clerk, task).output
        except Exception:
            return "failed"

    return tool(relay, idempotent=True)


@both
@pytest.mark.parametrize(
    "wrap",
    [
        lambda clerk: clerk,
        lambda clerk: tool(clerk, shield=True),
        lambda clerk: through_function(clerk, idempotent=True),
        lambda clerk: through_function(clerk, idempotent=True, shield=True),
        through_thread,
    ],
    ids=["node", "shielded node", "idempotent", "shielded", "thread"],
)
async def test_a_run_pauses_beneath_a_node_or_an_idempotent_tool(runs, outbox, wrap):
    team = Team([boss := calling("boss", wrap(outbox.clerk()))], on_error="continue")
    paused = await runs.attempt(team)
    assert paused.error is None and not runs.of_kind("tool_result")
    assert (await runs.approve_and_resume(team, paused)).status == "completed"
    assert prompt_of(boss) == "clerk is done" and outbox.sent == ["clerk"]


@both
async def test_beneath_any_other_tool_or_middleware_the_call_fails_and_names_approve(runs, outbox):
    boss = calling("boss", through_function(outbox.clerk()))
    await runs.attempt(boss)
    assert "no approve=, and cannot pause here" in prompt_of(boss)

    for key in (None, "judge"):
        guard = InputGuard(lambda ctx, task, key=key: ctx.run(outbox.clerk(), task, key=key))
        result = await Runs(runs.journal, f"{key}").attempt(echo("a", middleware=[guard]))
        assert "approve=" in str(result.fatal_error)
    assert outbox.sent == [] and not any(run.pending for run in await runs.journal.runs())


@virtual
@pytest.mark.parametrize("way", ["cancel", "timeout", "scope"])
async def test_a_shield_does_not_keep_a_stopped_run_waiting_for_a_verdict(
    runs, outbox, way, autojump_clock
):
    boss = calling("boss", tool(outbox.clerk(), shield=True))
    team = Team([boss, other := scripted("other", [5, "It", FOREVER], "Over.")], "parallel")
    with anyio.move_on_after(9 if way == "scope" else None):
        stop_at = token("It") if way == "cancel" else None
        await runs.attempt(team, stop_at=stop_at, timeout=9 if way == "timeout" else None)
    assert len(runs.of_kind("error")) == 1 and runs.chunks[-1].is_done
    paused = await runs.attempt(team)
    assert (await runs.approve_and_resume(team, paused)).status == "completed"
    assert asked(boss, other) == [2, 2]


# Suspending


@both
async def test_suspend_lets_steps_finish_and_starts_no_new_one(stored, outbox):
    agent = scripted("a", ["One ", 0, "moment.", ToolCall("send")], "Over.", tools=[outbox.tool()])
    team = Team([agent, later := scripted("b", "Later.")], "parallel", max_concurrency=1)
    paused = await stored.attempt(team, stop_at=token("One "), how="suspend")
    assert (paused.status, paused.pending, paused.outputs) == ("paused", [], {"a": "One moment."})
    assert outbox.sent == [] and not stored.of_kind("error")
    assert (await stored.attempt(team)).status == "completed" and asked(agent, later) == [2, 1]


@both
async def test_suspend_waits_for_a_tool_and_all_that_it_runs(runs):
    boss = calling("boss", through_function(Team([echo("x"), echo("y")])))
    paused = await runs.attempt(boss, stop_at=lambda c: c.node_name == "x", how="suspend")
    assert paused.status == "paused" and len(runs.of_kind("tool_result")) == 1


@both
async def test_suspend_does_not_wait_for_a_person(runs, outbox):
    async def approve(call):
        stream.suspend()
        await anyio.sleep_forever()

    stream = (clerk := outbox.clerk()).stream_chunks("go", approve=approve, **runs.keywords)
    assert (await runs.approve_and_resume(clerk, await stream.wait())).status == "completed"


@both
async def test_suspend_before_the_start_and_after_the_last_step(runs):
    agent = scripted("a", "Hi")
    for status in ("paused", "completed"):
        stream = agent.stream_chunks("go", **runs.keywords)
        stream.suspend()
        assert (await stream.wait()).status == status
        assert (await runs.attempt(agent, stop_at=token("Hi"), how="suspend")).output == "Hi"
        stream.suspend()


@virtual
async def test_suspend_ends_a_flow_that_holds_a_place_and_never_calls(runs, autojump_clock):
    async def idle(ctx, task):
        await ctx.publish("idle")
        await anyio.sleep_forever()

    team = Team([Flow(idle), echo("b")], "parallel", max_concurrency=1)
    paused = await runs.attempt(team, stop_at=lambda chunk: chunk.kind == "state", how="suspend")
    assert paused.status == "paused" and anyio.current_time() == 1


def test_without_a_journal_there_is_no_suspending():
    with pytest.raises(RuntimeError, match="journal="):
        echo("a").stream_chunks("go").suspend()


@both
async def test_a_reader_who_looks_and_leaves_does_not_end_the_pause(runs, outbox):
    clerk = outbox.clerk()
    (call,) = (await runs.attempt(clerk)).pending
    assert (await runs.attempt(clerk, stop_at=bool)).status == "cancelled"
    assert ((info := await runs.info()).status, info.pending) == ("paused", [call])
    await runs.answer(call)
    await runs.attempt(clerk, stop_at=lambda chunk: chunk.kind == "tool_result")
    assert (await runs.info()).status == "cancelled"


@both
async def test_a_verdict_is_not_read_again_with_each_commit(runs, outbox, monkeypatch):
    team = Team([outbox.clerk(f"c{number}") for number in range(20)], "parallel")
    for call in (await runs.attempt(team)).pending[1:]:
        await runs.answer(call)
    read, loads = [], queries.loads
    monkeypatch.setattr(queries, "loads", lambda data: read.append(data) or loads(data))
    assert len((await runs.attempt(team)).pending) == 1 and read.count(b"true") == 19
