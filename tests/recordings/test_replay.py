"""A replay does nothing new, and says plainly where the code has departed from its recording."""

import dataclasses
import threading
import uuid

import anyio
import attrs
import pytest

from meshflow import (
    Agent,
    Budget,
    Crew,
    File,
    Flow,
    Message,
    ModelError,
    OutputError,
    Task,
    Team,
    ToolCall,
    Toolset,
    Usage,
    tool,
)
from meshflow.durable import RunChanged
from meshflow.middleware import InputGuard
from meshflow.models import Request, ask
from meshflow.testing import ScriptedModel
from tests.support.durable import Outbox, asked
from tests.support.fakes import Witness, echo, live_tasks, scripted

pytestmark = pytest.mark.anyio


async def change_in(recording, node, **options):
    with pytest.raises(RunChanged) as caught:
        await recording.replay(node, **options)
    return str(caught.value).splitlines()


async def test_it_needs_no_model_and_runs_no_instructions_middleware_or_tool(record, runs):
    outbox, log = Outbox(), []
    paused = await runs.attempt(clerk := outbox.clerk())
    first = await runs.approve_and_resume(clerk, paused)
    recording, budget = await record(clerk), Budget(cost_usd=0)
    changes = {"instructions": log.append, "middleware": [InputGuard(lambda *_: log.append(0))]}
    for model in (None, "openai:gpt-6-luna"):
        result = await recording.replay(attrs.evolve(clerk, model=model, **changes), budget=budget)
        assert (result.output, result.messages) == (first.output, first.messages)
        assert (result.usage, result.total_usage, result.run_id) == (
            Usage(),
            first.total_usage,
            None,
        )
    assert (outbox.sent, log, budget.spent) == (["clerk"], [], Usage())


async def test_a_crew_gets_its_inputs_and_its_files(runs, saved):
    def crew(text):
        return Crew([Task(text, agent=echo("writer"))])

    note = File(b"note", "text/plain", name="a.txt")
    await crew("Write of {topic}").kickoff({"topic": "bees"}, files=[note], **runs.keywords)
    result = await (recording := await saved()).replay(crew("Write of {topic}"))
    assert (result.output, result.messages[0].files) == ("Write of bees", (note,))
    assert (await change_in(recording, crew("Sing of {topic}")))[1:] == [
        "  recorded: the agent 'writer', given 'Write of bees'",
        "  now:      the agent 'writer', given 'Sing of bees'",
    ]
    fork = await recording.replay(crew("Sing of {topic}"), until="task 0 / reply 1")
    assert fork.output == "Sing of bees"


async def test_a_history_of_which_the_journal_has_a_digest_must_be_given(record):
    history = [Message("user", "Hi"), Message("assistant", "Hello", "a")]
    recording = await record(agent := echo("a"), history=history)
    with pytest.raises(ValueError, match="give it as history="):
        await recording.replay(agent)
    assert "another history" in (await change_in(recording, agent, history=history[:1]))[0]
    assert (await recording.replay(agent, history=iter(history))).output == "go"


@pytest.mark.parametrize("keyword", ["files", "thread", "journal", "run_id", "tmeout"])
async def test_keywords_that_cannot_apply_are_refused(record, keyword):
    threads = threading.active_count()
    with pytest.raises(TypeError, match=keyword):
        await (await record(echo("a"))).replay(echo("a"), **{keyword: "x"})
    assert threading.active_count() <= threads + 1  # the first journal's


# What has changed


def flow_of(code):
    return Flow(code, name="flow")


async def test_another_task_shows_both_from_where_they_differ(record):
    def flow(verb):
        return flow_of(lambda ctx, task: ctx.run(echo("a"), f"{'x' * 5000} {verb}\x1b {task}"))

    head, was, now = await change_in(await record(flow("Shorten")), flow("Translate"))
    assert (
        head == "the run differs from the recording of 'r': 'run 1' was saved with a different task"
    )
    assert was == f"  recorded: the agent 'a', given ...'{'x' * 99} Shorten\\x1b go'"
    assert now == f"  now:      the agent 'a', given ...'{'x' * 99} Translate\\x1b go'"


async def test_another_history_of_a_call_is_counted_on_both_sides(record):
    def flow(count):
        history = [Message("user", "Hi")] * count
        return flow_of(lambda ctx, task: ctx.run(echo("a"), task, history=history))

    head, was, now = await change_in(await record(flow(2)), flow(3))
    assert "a different history" in head and "with 2 messages" in was and "with 3 messages" in now


async def test_other_arguments_of_a_step_are_shown_and_the_step_is_not_run(record):
    paid = []

    def pay(name, cents):
        paid.append(name)

    def flow(position, cents):
        async def code(ctx, task):
            await ctx.step(pay, (await ctx.step(lambda: ["ann", "bob"]))[position], cents)
            return "paid"

        return flow_of(code)

    head, was, now = await change_in(await record(flow(0, 900)), flow(1, 90))
    assert "'run 2' was saved with different arguments" in head and paid == ["ann"]
    assert was.endswith('''"pay('ann', 900)"''') and now.endswith('''"pay('bob', 90)"''')


@pytest.mark.parametrize(
    ("names", "lines"),
    [
        (
            "abc",
            ["'member 2 / reply 1' was not recorded", "no such step", "'c' would ask its model"],
        ),
        ("a", ["'member 1' was saved, and b is now gone", "the agent 'b'", "nothing"]),
        ("ax", ["'member 1' was saved with the name", "the agent 'b'", "the node 'x'"]),
    ],
)
async def test_a_member_that_is_new_gone_or_renamed_is_named(record, names, lines):
    def team(names):
        return Team([scripted(name, "Hi") for name in names], name="team", on_error="continue")

    said = await change_in(await record(team("ab")), new := team(names))
    assert all(part in line for part, line in zip(lines, said, strict=True))
    assert asked(*new.agents) == [0] * len(names)


async def test_another_root_is_named(record):
    assert (await change_in(await record(echo("a")), Team([echo("a")], name="t")))[1:] == [
        "  recorded: the agent 'a'",
        "  now:      the sequential team 't'",
    ]


async def test_a_flow_that_returns_another_text_or_skips_a_call_has_changed(record):
    def flow(end, calls=2):
        async def code(ctx, task):
            results = [await ctx.run(echo("a"), task) for _ in range(calls)]
            return results[0].output + end

        return flow_of(code)

    recording = await record(flow("."))
    assert (await change_in(recording, flow("!")))[1:] == [
        "  recorded: the answer 'go.'",
        "  now:      the answer 'go!'",
    ]
    head, was, now = await change_in(recording, flow(".", calls=1))
    assert "'run 2'" in head and "the agent 'a'" in was and "the code has returned" in now
    assert (await recording.replay(flow("!"), until="end")).output == "go!"


async def test_a_failed_run_ends_its_replay_where_it_failed(record):
    agent = scripted("a", ModelError("overloaded"), "Fine.")
    head, was, _ = await change_in(await record(agent), agent)
    assert "'reply 1' was not recorded" in head and asked(agent) == [1]
    assert was.endswith("the run had failed with 'ModelError: overloaded'")


async def test_a_fault_in_a_flows_own_code_is_raised_again(record):
    async def code(ctx, task):
        return str(int((await ctx.run(echo("a"), task)).output))

    with pytest.raises(ValueError, match="invalid literal"):
        await (await record(flow_of(code))).replay(flow_of(code))


async def test_a_node_in_tools_is_tested_too(record):
    def boss(divisor=1, **settings):
        async def share(ctx, task):
            return str(
                int((await ctx.run(scripted("clerk", "8", **settings), task)).output) // divisor
            )

        tools = [Flow(share)] if divisor is not None else []
        return scripted("boss", ToolCall("share", {"task": "Count"}), "Done.", tools=tools)

    recording = await record(boss())
    assert (await recording.replay(boss())).outputs == {"boss": "Done.", "clerk": "8"}
    for node, cause in [
        (boss(2), "the answer '4'"),
        (boss(0), "ZeroDivisionError"),
        (boss(None), "no such node"),
        (boss(output_type=Refund), "the refusal"),
    ]:
        head, _, now = await change_in(recording, node)
        assert "'reply 1 / call 0" in head and cause in now


async def test_a_toolset_that_asks_a_model_is_skipped(record):
    async def choose(ctx):
        await ctx.run(echo("picker"), ctx.task)
        return [Outbox().tool()]

    agent = scripted("a", ToolCall("send"), "Done.", tools=[Toolset(choose)])
    assert (await (await record(agent)).replay(agent)).output == "Done."


async def test_a_run_that_waits_for_its_client_pauses_again(record):
    def locate() -> str: ...

    agent = scripted("a", ToolCall("locate"), tools=[tool(locate, on_client=True)])
    assert [call.name for call in (await (await record(agent)).replay(agent)).pending] == ["locate"]


# Answers are judged again


@dataclasses.dataclass
class Refund:
    cents: int
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


def at_most(limit):
    def validate(ctx, refund):
        if refund.cents > limit:
            raise OutputError(f"more than {limit}")
        refund.cents *= 2

    return validate


async def test_validate_runs_and_the_value_is_the_recorded_one(record, runs):
    replies, judged = ('{"cents": 9000}', '{"cents": 900}'), []
    agent = scripted("a", *replies, output_type=Refund, validate=at_most(1000))
    first, recording = await runs.attempt(agent), await record(agent)
    assert [step.failure for step in recording.steps] == ["more than 1000", ""]
    assert (await recording.replay(agent)).value == first.value and first.value.cents == 1800
    await recording.replay(attrs.evolve(agent, validate=lambda ctx, r: judged.append(r.cents)))
    assert judged == [900]
    head, was, now = await change_in(recording, attrs.evolve(agent, validate=at_most(500)))
    assert "'reply 2' is refused" in head
    assert was.endswith("""'{"cents": 900}'""") and now.endswith("'more than 500'")


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_new_output_type_or_validate_judges_an_old_reply(record, retries):
    def refuse(ctx, text):
        raise OutputError("too rude")

    recording = await record(Team([scripted("a", "No.")], name="t", on_error="continue"))
    for settings, cause in [({"validate": refuse}, "too rude"), ({"output_type": Refund}, "JSON")]:
        team = Team([Agent("a", output_retries=retries, **settings)], name="t", on_error="continue")
        head, was, now = await change_in(recording, team)
        assert "'member 0 / reply 1'" in head and "'No.'" in was and cause in now


@pytest.mark.parametrize("how", ["ctx.run", "run", "generate"])
async def test_a_validate_that_asks_a_model_keeps_its_verdict(record, how):
    judge = scripted("judge", "fine", "fine")

    async def validate(ctx, text):
        try:
            if how == "generate":
                await ask_directly(judge.model)
            else:
                await (ctx.run(judge, text, quiet=False) if how == "ctx.run" else judge.run(text))
        except Exception as error:
            raise OutputError("the judge is away") from error

    recording = await record(agent := scripted("a", "Hi", validate=validate))
    result = await recording.replay(agent)
    assert (result.status, result.output, asked(judge)) == ("completed", "Hi", [1])


async def ask_directly(model):
    async def emit(text):
        pass

    return await ask(model, Request([Message("user", "Hi")]), emit)


# Code that no journal records


@pytest.mark.parametrize("how", ["run", "thread", "cleanup"])
async def test_work_that_no_journal_records_is_stopped_before_it_acts(record, how):
    outbox, is_live = Outbox(), True
    model = ScriptedModel(*[ToolCall("send"), "Sent."] * 2)
    helper = Agent("helper", model=model, tools=[outbox.tool()])

    async def code(ctx, task):
        try:
            if how == "run":
                await helper.run(task)
            elif how == "thread":
                await anyio.to_thread.run_sync(helper.run_sync, task)
            else:
                await ctx.run(helper, task if is_live else "another")
        except Exception:
            return "It went on."
        finally:
            with anyio.CancelScope(shield=True):
                if not is_live:
                    await ctx.step(outbox.send)
        return "Done."

    recording = await record(flow_of(code))
    is_live = False
    head, *_ = await change_in(recording, flow_of(code))
    assert ("a different task" if how == "cleanup" else "starts a run of 'helper'") in head
    assert (outbox.sent, asked(helper)) == (["ann"], [2])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_without_a_result_is_named_and_not_run(record, idempotent):
    calls = []

    @tool(idempotent=idempotent)
    async def charge(cents: int) -> str:
        calls.append(cents)
        raise ConnectionError

    agent = scripted("a", ToolCall("charge", {"cents": 9}), tools=[charge])
    head, _, now = await change_in(await record(agent), agent)
    assert "'reply 1 / call 0'" in head and "'charge' with '{\"cents\": 9}'" in now and calls == [9]


@pytest.mark.parametrize("until", [None, "member 1 / reply 1"])
@pytest.mark.parametrize("count", range(7))
async def test_a_cancel_at_any_chunk_leaves_no_task_or_thread(record, until, count):
    recording, witness = await record(team := Team([echo("a"), echo("b")])), Witness()
    tasks, threads = live_tasks(), set(threading.enumerate())

    def on_chunk(chunk):
        witness.hooks["on_chunk"](chunk)
        if len(witness.chunks) == count:
            scope.cancel()

    with anyio.CancelScope() as scope:
        if count == 0:
            scope.cancel()
        await recording.replay(team, until=until, **witness.hooks | {"on_chunk": on_chunk})
    assert scope.cancel_called and live_tasks() <= tasks and set(threading.enumerate()) <= threads
    if witness.chunks:
        witness.check()
