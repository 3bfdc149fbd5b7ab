"""Exporting runs of every kind and status, and reading their steps."""

import json
import random
import re
import shutil
import time
from functools import partial

import pytest

from meshflow import (
    Agent,
    Crew,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    MeshflowError,
    Message,
    ModelError,
    Task,
    Team,
    ToolCall,
    ToolContext,
    ToolError,
    Usage,
)
from meshflow._recordings.recording import as_json, document_of
from meshflow.durable import Journal, RunChanged
from meshflow.middleware import InputGuard, Trim
from tests.durable.test_formats import FORMATS, START, check, program
from tests.support.durable import Outbox, Runs, token
from tests.support.fakes import FOREVER, echo, prompt_of, scripted

pytestmark = pytest.mark.anyio


def told(recording):
    return [(s.address, s.kind, s.node_name, s.input, s.output) for s in recording.steps]


async def test_each_step_has_its_place_time_usage_input_and_output(location, saved):
    outbox, used = Outbox(), Usage(input_tokens=7, output_tokens=2)
    clerk = scripted("clerk", [ToolCall("send"), used], ["Sent.", used], tools=[outbox.tool()])

    @Flow
    async def desk(ctx, task):
        names = await ctx.step(lambda: ["ann"])
        await ctx.step(len, names[0])
        await ctx.ask({"send": "now?"})
        return await ctx.run(clerk, f"Write to {names[0]}")

    with Journal(location) as journal:
        runs, before = Runs(journal), time.time()
        await runs.approve_and_resume(desk, await runs.attempt(desk))
        recording = await saved(" r ", journal)
    assert told(recording) == [
        ("run 1", "step", "desk", "<lambda>()", '["ann"]'),
        ("run 2", "step", "desk", "len('ann')", "3"),
        ("run 3", "ask", "desk", '{"send": "now?"}', "true"),
        ("run 4 / reply 1", "model", "clerk", "Write to ann", ""),
        ("run 4 / reply 1 / call 0", "tool", "clerk", "{}", "sent to ann"),
        ("run 4 / reply 2", "model", "clerk", "sent to ann", "Sent."),
    ]
    steps = recording.steps
    times = [moment for s in steps for moment in (s.started, round(s.started + s.duration_s, 6))]
    assert times == sorted(times) and before <= times[0] and times[-1] <= time.time() + 0.001
    assert [step.usage.tokens for step in steps] == [0, 0, 0, 9, 0, 9] and steps[4].name == "send"
    assert (recording.task, recording.status, recording.output) == ("go", "completed", "Sent.")


async def test_the_order_holds_when_the_clock_is_set_back(record, monkeypatch):
    def rewind() -> str:
        monkeypatch.setattr("meshflow._replay.contents.time.time", lambda: 1.0)
        return "done"

    recording = await record(scripted("a", ToolCall("rewind"), "Over.", tools=[rewind]))
    assert [s.address for s in recording.steps] == ["reply 1", "reply 1 / call 0", "reply 2"]
    assert all(step.duration_s > 0 for step in recording.steps)


async def test_a_step_pays_for_the_requests_that_its_own_code_makes(record):
    async def look(ctx: ToolContext) -> str:
        return (await ctx.run(Team([echo("x"), echo("y")]), "why")).output

    async def judge(ctx, text):
        return bool((await ctx.run(echo("judge"), text)).output)

    replies = ToolCall("look"), ToolCall("helper", {"task": "help"}), "Over."
    agent = scripted("a", *replies, tools=[look, echo("helper")], middleware=[InputGuard(judge)])

    @Flow
    async def flow(ctx, task):
        async def inner():
            return (await ctx.run(echo("z"), task)).output

        await ctx.step(inner)
        return await ctx.run(agent, task)

    steps = (await record(flow)).steps
    assert [(s.kind, s.name, s.usage.requests) for s in steps if s.kind != "model"] == [
        ("step", "inner", 1),
        ("step", steps[2].name, 1),
        ("tool", "look", 2),
        ("tool", "helper", 0),
    ]
    assert [step.usage.requests for step in steps if step.kind == "model"] == [1] * 4


async def test_a_failed_run_has_its_cause_and_the_reply_that_failed(record):
    def find() -> str:
        raise ToolError("no such order")

    down = ModelError("overloaded", status_code=529)
    recording = await record(scripted("a", ToolCall("find"), down, tools=[find]))
    _, call, reply = recording.steps
    assert (recording.status, recording.error) == ("failed", "ModelError: overloaded")
    assert (call.output, call.failure, recording.output) == ("no such order", "error", None)
    assert (reply.address, reply.output, reply.duration_s) == ("reply 2", None, None)
    assert reply.usage.requests == 1 and reply.input == "no such order"


async def test_a_tolerated_failure_is_on_its_step(record):
    inner = Team([scripted("b", ModelError("out"))])
    team = Team([scripted("a", ModelError("down")), inner, echo("c")], on_error="continue")
    recording = await record(team)
    assert [step.failure for step in recording.steps] == ["ModelError: down", "ModelError: out", ""]
    assert (recording.status, recording.error) == ("partial", "")


@pytest.mark.parametrize("base", [PermissionError, MeshflowError])
async def test_no_key_comes_from_an_exception_or_from_a_steps_arguments(record, base):
    def pay(key, *rest):
        raise type("Refused", (base,), {})(f"refused {key}")

    @Flow
    async def flow(ctx, task):
        key, pin = ctx.deps["key"], ctx.deps["card"]["pin"]
        await ctx.step(pay, key, 900, {"Authorization": key}, task[6:], pin, 4242424242424242)

    recording = await record(flow, "order 42", deps={"key": "sk-secret", "card": {"pin": 7351}})
    (step,) = recording.steps
    assert "secret" not in as_json(recording, ensure_ascii=False)
    assert (step.address, step.failure, recording.error) == ("run 1", "Refused", "Refused")
    shown = re.sub(r" \w{6}>", ">", step.input)
    assert shown == "pay(<str>, 900, <dict>, '42', <int>, <int>)"


@pytest.mark.parametrize("how", ["model", "tool", "answer"])
async def test_the_step_that_ended_a_run_has_its_failure(record, how):
    def divide() -> float:
        return 1 / 0

    reply = {"model": ModelError("down"), "tool": ToolCall("divide"), "answer": "No."}[how]
    agent = scripted("a", reply, tools=[divide], output_type=int, output_retries=0)
    recording = await record(Team([agent, scripted("b", FOREVER)], "parallel"))
    failed = {step.address: step.failure for step in recording.steps if step.failure}
    assert failed == {"member 0 / reply 1" + " / call 0" * (how == "tool"): recording.error}


async def test_a_retry_counts_no_request_twice_and_no_time_between_attempts(runs, saved):
    def divide() -> float:
        return 1 / 0

    first = scripted("a", ToolCall("divide"), "One.", tools=[divide])
    team = Team([first, scripted("b", ModelError("down"), "Two.")], on_error="continue")
    assert (await runs.attempt(team)).status == "failed"
    result, steps = await runs.attempt(team), (await saved()).steps
    assert sum(step.usage.requests for step in steps) == result.total_usage.requests == 4
    assert [(s.failure, s.duration_s) for s in steps if s.kind == "tool"] == [("interrupted", None)]


async def test_a_chat_puts_none_of_its_history_in_the_journal(record):
    members = [scripted("a", "A."), Team([scripted("b", "B.")], name="team")]
    history = [Message("user", "PRIVATE"), Message("assistant", "PRIVATE too", "a")]
    recording = await record(GroupChatManager(GroupChat(members, max_turns=2)), history=history)
    assert "PRIVATE" not in as_json(recording, ensure_ascii=False)
    assert recording.steps[1].input == "[a part of the history]\n\ngo\n\na: A."


async def test_a_stopped_run_has_the_call_that_was_at_work(runs, saved):
    outbox = Outbox()
    outbox.hangs = True
    team = Team([scripted("a", ToolCall("send"), tools=[outbox.tool()])], name="team")
    async with team.stream("go", **runs.keywords) as stream:
        while not outbox.sent:
            await runs.journal.runs()
        assert (await saved()).status == "running"
        stream.cancel()
    recording = await saved()
    call = recording.steps[-1]
    assert (recording.status, call.name, call.output) == ("cancelled", "send", None)
    assert call.started and call.duration_s is None
    with pytest.raises(RunChanged, match="the run was stopped"):
        await recording.replay(team)
    assert outbox.sent == ["ann"]


async def test_a_reply_that_was_stopped_is_a_step_too(record):
    recording = await record(scripted("a", ["Once", FOREVER]), stop_at=token("Once"))
    assert told(recording) == [("reply 1", "model", "a", "go", None)]


async def test_a_paused_run_has_its_waiting_call_and_its_replay_pauses_there(record):
    outbox = Outbox()
    boss = scripted("boss", ToolCall("clerk", {"task": "Send"}), tools=[outbox.clerk()])
    recording = await record(boss)
    assert [(s.name, s.started, s.output) for s in recording.steps[-1:]] == [("send", None, None)]
    result = await recording.replay(boss)
    assert (recording.status, result.status, result.run_id) == ("paused", "paused", None)
    assert [call.name for call in result.pending] == ["send"] and outbox.sent == []


async def test_an_unknown_run_is_a_lookup_error(runs):
    with pytest.raises(LookupError, match="no run 'nope'"):
        await runs.journal.export("nope")


async def test_a_turn_has_the_history_that_it_had_even_once_it_is_replaced(location, saved, store):
    agent = store.agent(middleware=[Trim(100_000)])
    photo = File(b"\x89PNG", "image/png")
    with Journal(location) as journal:
        chat = {"journal": journal, "thread": "t", "owner": "ann"}
        first = await agent.run("ship 7", run_id="1", files=[photo], **chat)
        second = await agent.run("ship 8", run_id="2", **chat)
        await agent.run("ship 9", run_id="3", replaces="1", **chat)
        later, request = await saved("3", journal), store.model.requests[-1]
        recording = await saved("2", journal)
    assert document_of(recording).history == first.transcript
    assert tuple(document_of(later).history) == request[: request.index(Message("user", "ship 9"))]
    assert (await recording.replay(agent)).messages == second.messages
    fork = await recording.replay(agent, until="reply 1")
    assert fork.output == "So: ship 7 | ship 8" and store.effects == ["ship 7", "ship 8", "ship 9"]


def growing(agents, word):
    async def flow(ctx, task):
        said = []
        for agent in agents:
            said.append((await ctx.run(agent, word(task, said))).output)
        return "Done."

    return Flow(flow)


@pytest.mark.parametrize(
    "make",
    [
        lambda agents: Team(agents, name="team"),
        lambda agents: Crew([Task(f"Do {each.name}", agent=each) for each in agents], name="crew"),
        partial(growing, word=lambda task, said: " ".join([task, *said])),
        partial(growing, word=lambda task, said: f"{len(said)} so far: {json.dumps(said)}"),
        partial(growing, word=lambda task, said: f'Question {len(said)} on "{task * 50}"?'),
    ],
    ids=["team", "crew", "one line", "JSON", "a document"],
)
async def test_tasks_that_repeat_earlier_text_are_whole_and_take_linear_room(runs, saved, make):
    chance = random.Random(1)

    def text():
        return " ".join(str(chance.random()) for _ in range(30))

    async def size(count):
        agents = [scripted(f"a{number}", [text()]) for number in range(count)]
        await make(agents).run(text(), journal=runs.journal, run_id=str(count))
        recording = await saved(str(count))
        assert [step.input for step in recording.steps] == list(map(prompt_of, agents))
        return len(as_json(recording, ensure_ascii=False)) / count

    assert await size(80) < min(1.2 * await size(10), 6000)


# What the first release saved


@pytest.fixture
async def old(tmp_path, saved):
    async def export(name, run_id=None):
        with Journal(shutil.copy(FORMATS / name, tmp_path)) as journal:
            return [await saved(run.id, journal) for run in await journal.runs()]

    return export


async def test_a_finished_run_of_the_first_release_is_read_and_replayed(old):
    (recording,), log = await old("journal-1-finished.db"), []
    steps = {step.address: step for step in recording.steps}
    assert {(step.started, step.duration_s) for step in recording.steps} == {(None, None)}
    refund = steps["run 13 / reply 1 / call 0 / run 1 / reply 1 / call 0"]
    assert (refund.input, refund.output) == ('{"cents": 40}', "refunded 40")
    assert steps["run 1 / reply 2"].usage.tokens == 12 and steps["run 12"].output == '"yes"'
    check(await recording.replay(program(log), history=START["history"]))
    assert log == []


async def test_a_run_of_the_first_release_is_forked_without_an_effect(old):
    (recording,) = await old("journal-1-finished.db")
    for until, first in [("run 9 / turn 0 / reply 1", "second"), ("run 13 / reply 1", "boss")]:
        log = []
        result = await recording.replay(program(log), until=until, history=START["history"])
        assert result.output == recording.output and log[0] == first
        assert log[-4:] == ["boss", "clerk", "clerk", "boss"]


async def test_its_paused_and_its_served_runs_are_read_too(old):
    (paused,) = await old("journal-1-paused.db")
    assert (paused.status, paused.steps[-1].name, paused.steps[-1].output) == (
        "paused",
        "refund",
        None,
    )
    served = {each.status: each for each in await old("journal-1-served.db")}
    assert [step.output for step in served["paused"].steps] == ["One moment. ", None]
    result = await served["completed"].replay(Agent("clerk"))
    assert (
        result.output == "It is done."
        and json.loads(served["completed"].steps[1].input)["cents"] == 900
    )
