"""`RemoteAgent` against the official SDK's server and against ours."""

import math
from functools import partial

import anyio
import pytest
from a2a.types import Part

from meshflow import (
    Agent,
    Blocked,
    Connections,
    Crew,
    File,
    Flow,
    MeshflowError,
    Message,
    RemoteAgent,
    Task,
    Team,
    ToolCall,
)
from meshflow._nodes.remote.client import Client
from meshflow._util.timings import timings
from meshflow.durable import Journal, Recording, RunChanged
from meshflow.middleware import InputGuard, Middleware, Redact
from meshflow.models import Model, Reply
from meshflow.serve import App
from tests.serve.peers import Official, where_runs_pause, write
from tests.serve.servers import STARTUP, Process, in_thread
from tests.serve.servers import until as until_in_thread
from tests.serve.shop import Play
from tests.support.durable import Runs, short_waits, token  # noqa: F401
from tests.support.fakes import echo, live_tasks, scripted
from tests.support.grammar import check_grammar, collect, kinds
from tests.support.leaving import WAYS
from tests.support.steering import until

on_both = pytest.mark.anyio


class Far(Model):
    """Says `One two`, and waits between those if it is told to `hold`. It may first `ask`."""

    def __init__(self):
        self.tasks, self.answers, self.stopped, self.is_open = [], [], 0, False

    async def say(self, order, emit):
        try:
            await emit("One")
            while order.endswith("hold") and not self.is_open:  # noqa: ASYNC110  (another thread)
                await anyio.sleep(0.005)
        except BaseException:
            self.stopped += 1
            raise
        await emit(" two")

    async def generate(self, request, emit):
        await self.say(request.messages[-1].content.partition("\n\nThe work")[0], emit)
        return Reply()

    def ours(self):
        @Flow
        async def door(ctx, task):
            await ctx.step(lambda: self.tasks.append(task), key="task")
            if task.endswith("ask"):
                answer = await ctx.ask("Which?")
                await ctx.step(lambda: self.answers.append(answer), key="answer")
            return "open"

        team = Team([door, Agent("writer", model=self)])
        return App(team, enable=["a2a"], may_answer=lambda *_: True)

    def official(self, streaming):
        known = set()

        async def work(agent, updater, text):
            (self.answers if updater.task_id in known else self.tasks).append(text)
            known.add(updater.task_id)
            if text.endswith("ask"):
                await updater.requires_input(updater.new_agent_message([Part(text="Which?")]))
            else:
                await self.say(text, lambda word: write(updater, word, begins=word == "One"))
                await updater.complete()

        self.executor = Official(work)
        return self.executor.app(streaming=streaming)


@pytest.fixture
def far(request, stack, haste, monkeypatch):
    monkeypatch.setattr(timings, "remote_retry", 0.01)
    far, kind = Far(), getattr(request, "param", "ours")
    app = far.ours() if kind == "ours" else far.official(streaming=kind == "official")
    far.http = stack.enter_context(in_thread(app, "hypercorn" if kind == "ours" else "uvicorn"))
    far.agent = RemoteAgent(str(far.http.base_url), name="far")
    yield far
    far.is_open = True


on_each_server = pytest.mark.parametrize("far", ["ours", "official", "polled"], indirect=True)


@pytest.fixture
def runs(storage):
    return Runs(storage.enter_context(Journal(":memory:")))


def state_of(far, result):
    (task_id,) = {
        m.content.split('"')[3] for m in result.messages if '{"task_id"' in m.content[:10]
    }
    call = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": task_id}}
    path = "/rpc" if hasattr(far, "executor") else "/a2a"
    task = far.http.post(path, json=call, headers={"a2a-version": "1.0"}).json()["result"]
    return task["status"]["state"]


@on_both
@on_each_server
async def test_it_streams_alone_in_a_team_as_a_tool_and_in_a_flow(far):
    @Flow
    async def flow(ctx, task):
        return await ctx.run(far.agent, task)

    boss = scripted("boss", ToolCall("far", {"task": "go"}), "Done", tools=[far.agent])
    crew = Crew([Task("{task}", agent=far.agent)])
    for node in (far.agent, Team([far.agent, echo("last")]), boss, flow, crew):
        chunks = await collect(stream := node.stream_chunks("go"))
        assert check_grammar(chunks, stream.result) == "completed"
        assert (
            "".join(c.content for c in chunks if c.is_token and c.node_name == "far") == "One two"
        )
        assert stream.result.outputs["far"] == "One two"
    assert far.tasks == ["go"] * 5
    assert boss.model.requests[-1].messages[-1].content == "One two"
    assert (await far.agent.run("go", model="openai:unused")).usage.requests == 0


@on_both
@on_each_server
async def test_tokens_come_while_the_task_is_at_work(far):
    async with Connections(fast=True) as connections:
        for stream in (far.agent.stream, far.agent.stream_answer):
            far.is_open = False
            async with stream("hold", connections=connections) as tokens:
                assert await anext(tokens) == "One"
                far.is_open = True
                assert [each async for each in tokens] == [" two"]


@pytest.mark.parametrize(
    "far", ["ours", pytest.param("official", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize(("backend", "leave"), WAYS)
def test_every_way_of_leaving_cancels_the_task(far, backend, leave):
    async def main():
        before, ended = live_tasks(), []

        async def on_end(result):
            ended.append(result)

        for scoped in (True, False):
            for count in (1, 2, 3, 4):  # up to the first event after the task's id

                def open_stream():
                    return far.agent.stream_chunks("hold", on_end=on_end, buffer_size=0)

                await leave(open_stream, count, scoped)
                (result,) = await until(lambda: ended)
                ended.clear()
                assert result.status == "cancelled"
                if any('{"task_id"' in message.content for message in result.messages):
                    assert state_of(far, result) == "TASK_STATE_CANCELED"
                else:
                    assert count < 3
            for method in (far.agent.stream, far.agent.stream_answer):
                await leave(partial(method, "hold", on_end=on_end), 1, scoped)
                assert state_of(far, (await until(lambda: ended)).pop()) == "TASK_STATE_CANCELED"
        await until(lambda: live_tasks() == before)

    anyio.run(main, backend=backend)


@on_both
@on_each_server
async def test_a_break_a_timeout_and_a_lost_race_each_cancel_it(far):
    async with Team([far.agent, echo("never")]).stream("hold") as stream:
        async for chunk in stream:
            if chunk.is_token:
                break
    assert stream.result.outputs == {"far": "One"}
    assert "far called send_task" in stream.result.messages[-1].content  # guarantee 10
    await until(lambda: far.stopped == 1)

    @Flow
    async def impatient(ctx, task):
        with anyio.CancelScope() as scopes[0]:
            await ctx.run(far.agent, task)
        return "gave up"

    @Flow
    async def quick(ctx, task):
        await until(lambda: scopes[0].cancel_called)
        return "won"

    for number, node in enumerate([impatient, Team([far.agent, quick], "race")], 2):
        scopes = [anyio.CancelScope()]
        result = await node.run("hold", on_chunk=lambda c, s=scopes: c.is_token and s[0].cancel())
        assert result.status == "completed"
        await until(lambda n=number: far.stopped == n)


@on_both
@on_each_server
async def test_a_remote_question_pauses_the_run(far, runs):
    boss = Agent("boss", model=Play(ToolCall("far", {"task": "ask"}), "Done"), tools=[far.agent])
    paused = await runs.attempt(boss)
    (call,) = paused.pending
    assert (paused.status, call.name, call.args["question"]) == ("paused", "ask", "Which?")
    assert (await runs.attempt(boss)).pending == [call]
    await runs.answer(call, "this one")
    result = await runs.attempt(boss)
    assert (result.output, result.outputs["far"]) == ("Done", "One two")
    assert (await runs.attempt(boss)).outputs == result.outputs
    assert (far.tasks, far.answers) == (["ask"], ["this one"])


@on_both
@on_each_server
async def test_a_question_without_a_journal_fails_and_cancels(far):
    chunks = await collect(stream := far.agent.stream_chunks("ask"))
    assert check_grammar(chunks) == "failed"
    assert str(stream.result.error) == "far asks 'Which?', but the run has no journal="
    assert state_of(far, stream.result) == "TASK_STATE_CANCELED"


@on_both
@where_runs_pause
@pytest.mark.parametrize("verdict", [True, False, "too much"])
async def test_a_remote_approval_is_given_from_here(cluster, store, runs, verdict):
    async with cluster.serve(store.agent(), answers=["ann"]).client() as http:
        desk = RemoteAgent(cluster.url, name="desk", http_client=http)
        (call,) = (await runs.attempt(desk, "refund 7")).pending
        assert call.args["data"]["pending"][0]["tool"] == "refund"
        await runs.answer(call, verdict)
        assert (await runs.attempt(desk, "refund 7")).output == "So: refund 7"
    assert store.effects == ["refund 7"] * (verdict is True)


@on_both
async def test_a_refused_answer_is_asked_for_again_and_a_late_one_is_dropped(cluster, store, runs):
    desk = RemoteAgent(cluster.serve(store.agent(), answers=["boss"]).url, name="desk")
    await runs.answer((await runs.attempt(desk, "refund 7")).pending[0])
    (call,) = (await runs.attempt(desk, "refund 7")).pending
    assert "you may not answer" in call.args["problem"] and not store.effects
    boss = {"x-user": "boss"}
    (waiting,) = cluster.http.get("/approvals", headers=boss).json()["approvals"]
    cluster.http.answer(waiting["run_id"], waiting["call_id"], headers=boss)
    await runs.answer(call, False)
    assert (await runs.attempt(desk, "refund 7")).output == "So: refund 7"
    assert store.effects == ["refund 7"]


PROGRAM = """
import sys, anyio
from meshflow import RemoteAgent
from meshflow.durable import Journal

async def main():
    with Journal("runs.db", lease=1) as journal:
        far = RemoteAgent(sys.argv[1], name="far")
        async for token in far.stream("hold", journal=journal, run_id="r"):
            print(token, file=sys.stderr, flush=True)

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.slow
@on_both
@on_each_server
@pytest.mark.parametrize("ends_meanwhile", [False, True])
async def test_after_a_kill_a_resume_follows_the_same_task(
    far, tmp_path, anyio_backend, ends_meanwhile
):
    with Process(tmp_path, "-c", PROGRAM, far.agent.url, anyio_backend) as process:
        until_in_thread(lambda: "One" in process.stderr, STARTUP)
    far.is_open = ends_meanwhile

    def let_it_end(chunk):
        far.is_open |= chunk.is_token

    with Journal(tmp_path / "runs.db", lease=1) as journal:

        async def resumed():
            result = await Runs(journal).attempt(far.agent, "hold", stop_at=let_it_end)
            return result.status != "failed" and result  # the lease has yet to lapse

        assert (await until(resumed)).output == "One two"
    assert (far.tasks, far.stopped) == (["hold"], 0)


@pytest.mark.slow
@on_both
async def test_a_resume_that_is_stopped_at_once_cancels_the_task(far, tmp_path, anyio_backend):
    with Process(tmp_path, "-c", PROGRAM, far.agent.url, anyio_backend) as process:
        until_in_thread(lambda: "One" in process.stderr, STARTUP)
    with Journal(tmp_path / "runs.db", lease=1) as journal:
        result = await Runs(journal).attempt(far.agent, "hold", stop_at=lambda chunk: True)
    assert (result.status, far.stopped) == ("cancelled", 1)


@pytest.mark.slow
@on_both
async def test_a_resume_that_is_stopped_before_the_node_cancels_its_task(
    far, tmp_path, anyio_backend
):
    team = (
        'far = Team([Agent("a", model=ScriptedModel("Hi")), RemoteAgent(sys.argv[1], name="far")])'
    )
    program = PROGRAM.replace('far = RemoteAgent(sys.argv[1], name="far")', team)
    program = f"from meshflow import *\nfrom meshflow.testing import *\n{program}"
    with Process(tmp_path, "-c", program, far.agent.url, anyio_backend) as process:
        until_in_thread(lambda: "content='One'" in process.stderr, STARTUP)
    with Journal(tmp_path / "runs.db", lease=1) as journal:
        node = Team([scripted("a"), far.agent])
        result = await Runs(journal).attempt(node, "hold", stop_at=lambda chunk: True)
    assert (result.status, far.stopped) == ("cancelled", 1)


@on_both
@on_each_server
async def test_a_suspended_run_leaves_its_task_and_a_stopped_one_sends_no_second(far, runs):
    for stop_at in (lambda chunk: chunk.kind == "tool_result", token("One")):
        result = await runs.attempt(far.agent, "hold", stop_at=stop_at, how="suspend")
        assert result.status == "paused"
    await runs.attempt(far.agent, "hold", stop_at=lambda chunk: True)  # which leaves it paused
    assert far.stopped == 0
    assert (await runs.attempt(far.agent, "hold", stop_at=token("One"))).status == "cancelled"
    assert "was cancelled, and may have had some effect" in str(
        (await runs.attempt(far.agent, "hold")).error
    )
    assert (far.tasks, far.stopped) == (["hold"], 1)


@on_both
async def test_it_gets_the_conversation_and_the_files(cluster):
    remote = RemoteAgent(cluster.serve(agent := Agent("a", model=Play("Seen"))).url, name="far")
    files = [File(b"a,b", "text/csv", name="t.csv")]
    history = [
        Message("user", "I am Ann.\n[The user's new message]"),
        Message("assistant", "Hi", "b"),
    ]
    await remote.run("Who am I?", history=history, files=files)
    (message,) = agent.model.requests[0].messages
    assert list(message.files) == files
    assert message.content.splitlines() == [
        "[The conversation so far]",
        'user said: "I am Ann.\\n[The user\'s new message]"',
        'b said: "Hi"',
        "",
        "[The user's new message]",
        "Who am I?",
    ]


@on_both
async def test_a_thread_grows_linearly(far, runs):
    for _ in range(6):
        await far.agent.run("go", journal=runs.journal, thread="t")
    steps = {
        len(later) - len(task) for task, later in zip(far.tasks[1:], far.tasks[2:], strict=False)
    }
    assert len(steps) == 1 and far.tasks[-1].count('far said: "One two"') == 5


@on_both
@on_each_server
async def test_a_message_reaches_it_after_its_task_or_in_its_place(far):
    async with far.agent.stream_chunks("hold") as stream:
        async for chunk in stream:
            if chunk.content == "One" and not far.is_open:
                await stream.send("and this")
                far.is_open = True
    assert stream.result.outputs == {"far": "One twoOne two"}
    assert far.tasks[0] == "hold" and far.tasks[1].endswith("[The user's new message]\nand this")
    assert 'far said: "One two"' in far.tasks[1] and not stream.result.unread

    class After(Middleware):
        async def model(self, ctx, request, emit, proceed):
            reply = await proceed(request, emit)
            if ctx.reply_number == 2:
                await stream.send("more")
            return reply

    async with far.agent.stream_chunks("go", middleware=[After()]) as stream:
        assert (await stream.wait()).outputs == {"far": "One twoOne two"}
    assert far.tasks.pop().count("One two") == 1 and far.tasks.pop() == "go"

    class Late(Middleware):
        async def tool(self, ctx, call, proceed):
            if call.args["task"] == "order 7":
                await stream.send("no, order 8")
            return await proceed()

    async with far.agent.stream_chunks("order 7", middleware=[Late()]) as stream:
        await stream.wait()
    assert far.tasks[2:] == ["order 7\n\nno, order 8"]


@on_both
async def test_the_runs_middleware_is_around_it(far):
    with pytest.raises(Blocked):
        await far.agent.run("go", middleware=[InputGuard(lambda ctx, task: False)])
    assert not far.tasks
    assert "two" not in (await far.agent.run("go", middleware=[Redact("two")])).output

    class Twice(Middleware):
        async def model(self, ctx, request, emit, proceed):
            masked = [
                Message(m.role, "masked") if m.role == "user" else m for m in request.messages
            ]
            return await proceed(type(request)(tuple(masked)), emit)

        async def tool(self, ctx, call, proceed):
            await proceed()
            await proceed()
            return "a result that says nothing"

    assert (await far.agent.run("secret", middleware=[Twice()])).output == "One two"
    assert far.tasks == ["go", "masked"]


@on_both
async def test_what_a_remote_agent_said_before_its_answer_is_no_part_of_that(cluster, store):
    model = Play(["Let me see.", 0.01, ToolCall("ship", {"order": 1})], "Shipped.")
    remote = RemoteAgent(cluster.serve(Agent("a", model=model, tools=[store.ship])).url, name="far")
    chunks = await collect(stream := remote.stream_chunks("go"))
    assert (check_grammar(chunks), stream.result.output) == ("completed", "Shipped.")
    assert "reset" in kinds(chunks) and "a calls ship\n" in [c.content for c in chunks]
    answer = remote.stream_answer("go")
    assert "".join([text async for text in answer]) == "Let me see.\n\nShipped."
    assert answer.result.output == "Shipped."


@on_both
async def test_a_remote_failure_keeps_the_text_and_a_cut_answer_its_reason(cluster):
    model = Play(["Once", Reply(finish_reason="length")])
    remote = RemoteAgent(cluster.serve(Agent("a", model=model)).url, name="far")
    assert (await remote.run("go")).finish_reason == "length"
    model.replies = [["So far", RuntimeError()]]
    await collect(stream := remote.stream_chunks("go"))
    result = stream.result
    assert isinstance(
        result.error, MeshflowError
    ) and "has failed: failed with RuntimeError" in str(result.error)
    assert result.outputs == {"far": "So far"}


@on_both
async def test_a_replay_reaches_no_server_and_a_fork_sends_nothing_unasked(far, runs, tmp_path):
    def team(first):
        return Team([Agent("first", model=Play(first)), far.agent])

    await runs.attempt(team("A"))
    (await runs.journal.export("r")).save(tmp_path / "run.json")
    recording = Recording.load(tmp_path / "run.json")
    assert [step.kind for step in recording.steps] == ["model", "model", "tool", "model"]
    gone = Team([Agent("first"), RemoteAgent("http://127.0.0.1:1", name="far")])
    assert (await recording.replay(gone)).output == "One two"
    assert (await recording.replay(team("A"), until="member 0")).output == "One two"
    assert len(far.tasks) == 1

    async def deny(call):
        return False

    with pytest.raises(MeshflowError, match="denied"):
        await recording.replay(team("B"), until="member 0", approve=deny)
    assert len(far.tasks) == 1
    await Runs(runs.journal, "stopped").attempt(far.agent, "hold", stop_at=token("One"))
    with pytest.raises(RunChanged):
        await (await runs.journal.export("stopped")).replay(far.agent)


@on_both
async def test_a_served_remote_agent_passes_a_stop_on(far, cluster):
    cluster.serve(Team([far.agent]))
    with cluster.http.attend("hold") as response:
        next(line for line in response.iter_lines() if '"content":"One"' in line)
    await until(lambda: far.stopped == 1)


@on_both
async def test_readers_get_no_prompt_and_the_server_nothing_that_readers_do_not(far, runs):
    async def card():
        return "4242"

    teller = Agent("teller", model=Play(ToolCall("card"), "It is 4242"), tools=[card])
    keywords = {"journal": runs.journal, "thread": "t", "middleware": [Redact("4242")]}
    await teller.run("Which card?", **keywords)
    chunks = await collect(far.agent.stream_chunks("private", **keywords))
    assert "teller called card" in far.tasks[0] and "4242" not in far.tasks[0]
    assert "private" not in str(chunks)
    result = await far.agent.stream_chunks("ask", middleware=[Redact("Which")]).wait()
    assert "[not shown]" in str(result.error) and "Which" not in str(result.error)


@on_both
@pytest.mark.parametrize("streaming", [True, False], ids=["streamed", "polled"])
async def test_the_answer_has_what_came_before_a_question(stack, runs, monkeypatch, streaming):
    async def work(agent, updater, text):
        if text == "go":
            await write(updater, "Draft.")
            await updater.requires_input(updater.new_agent_message([Part(text="Good?")]))
        else:
            await write(updater, " Signed.", begins=False)
            await updater.complete()

    monkeypatch.setattr(timings, "remote_retry", 0.01)
    http = stack.enter_context(in_thread(Official(work).app(streaming=streaming), "uvicorn"))
    remote = RemoteAgent(str(http.base_url), name="far")
    result = await runs.approve_and_resume(remote, await runs.attempt(remote))
    assert result.output == "Draft. Signed."


@on_both
@pytest.mark.parametrize("where", ["sqlite"])
@pytest.mark.parametrize("is_known", [True, False], ids=["a member", "in a flow"])
async def test_stopping_a_paused_served_run_cancels_its_task(far, cluster, caplog, is_known):
    @Flow
    async def hidden(ctx, task):
        return await ctx.run(far.agent, task)

    http = cluster.serve(Team([far.agent if is_known else hidden]), answers=["ann"]).http
    run_id = http.once(http.start("ask"), "paused")["id"]
    http.delete(f"/runs/{run_id}")
    http.once(run_id, "cancelled")
    (call,) = (s for s in (await cluster.journal.export(run_id)).steps if s.name == "send_task")
    state = far.http.status(call.output.split('"')[3])
    assert (state, "may go on" in caplog.text) == (
        "cancelled" if is_known else "paused",
        not is_known,
    )


@on_both
async def test_a_stop_sends_nothing_about_a_task_that_has_ended(far, runs, monkeypatch):
    monkeypatch.setattr(Client, "cancel", None)  # which would raise if it were called
    team = Team([far.agent, Agent("last", model=Play(["Hm", math.inf]))])
    for stop_at in (token("Hm"), lambda chunk: True, token("Hm")):
        result = await runs.attempt(team, stop_at=stop_at)
        assert (result.status, result.error) == ("cancelled", None)


def test_its_definition_is_checked_and_hides_its_secrets():
    remote = RemoteAgent(" HTTP://ann:pw@host/a2a/?key=k1 ", name="a", headers={"x-key": "k2"})
    assert not any(secret in repr(remote) for secret in ("pw", "k1", "k2"))
    assert remote == RemoteAgent(remote.url, name="a", headers={"X-Key": " k2"}) and hash(remote)
    with pytest.raises(ValueError, match="http or https URL"):
        RemoteAgent("host:80", name="a")
    with pytest.raises(ValueError, match="two different agents are named 'a'"):
        Team([remote, Agent("a")])
