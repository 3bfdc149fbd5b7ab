"""A fork is live from a step on, and repeats no tool's effect unasked."""

import itertools
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import attrs
import pytest

from meshflow import (
    Approve,
    Budget,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    MeshflowError,
    ModelError,
    RunTimeout,
    Team,
    ToolCall,
    ToolContext,
    ToolError,
    tool,
)
from meshflow._recordings.recording import replay_stream
from meshflow.durable import Journal, RunChanged
from meshflow.middleware import InputGuard, Middleware, Redact
from meshflow.testing import ScriptedModel
from tests.support.durable import Outbox, asked, token
from tests.support.fakes import FOREVER, Witness, echo, live_tasks, prompt_of, scripted
from tests.support.leaving import WAYS
from tests.support.steering import until as wait_until

pytestmark = pytest.mark.anyio


def send(to="ann"):
    return ToolCall("send", {"to": to})


def results_in(result):
    return [message.content for message in result.transcript if message.role == "tool"]


class Approver:
    def __init__(self, verdict=True):
        self.verdict, self.asked = verdict, []

    async def __call__(self, call):
        self.asked.append(call.args)
        return self.verdict


async def test_a_repeated_call_gets_its_result_and_any_other_needs_approval(record):
    effects = []

    @tool(idempotent=True)
    def pay(to: str, cents: int) -> list:
        effects.append(cents)
        return [f"paid {cents}", File(b"receipt", "text/plain")]

    first = ToolCall("pay", '{"to": "ann", "cents": 9}')
    recording = await record(agent := scripted("a", first, "Done.", tools=[pay]))
    calls = [ToolCall("pay", '{"cents":9,"to":"ann"}'), ToolCall("pay", {"to": "ann", "cents": 8})]

    paused = await recording.replay(agent, until="reply 1", model=ScriptedModel(calls))
    assert (paused.status, paused.pending[0].args["cents"], effects) == ("paused", 8, [9])

    model, approver = ScriptedModel(calls, first, "New."), Approver()
    result = await recording.replay(agent, until="reply 1", model=model, approve=approver)
    assert results_in(result) == ["paid 9", "paid 8", "paid 9"] and effects == [9, 8]
    assert len(approver.asked) == 1 and result.messages[2].files[0].data == b"receipt"


async def test_equal_calls_get_their_results_in_order(record):
    recording = await record(agent := ticking())
    model = ScriptedModel([ToolCall("nope"), *[ToolCall("tick")] * 3], "New.")
    result = await recording.replay(agent, until="reply 2", model=model)
    assert [text for text in results_in(result) if text.isdigit()] == ["1", "2", "3", "3"]


def ticking(name="a"):
    counter = itertools.count(1)

    def tick() -> int:
        return next(counter)

    return scripted(name, *[ToolCall("tick")] * 3, "Done.", tools=[tick, Outbox().tool()])


async def test_they_keep_their_order_at_other_addresses_and_across_pauses(record, runs):
    recording = await record(agent := ticking())
    replies = [each for to in "xyz" for each in (send(to), ToolCall("tick"))]
    own = {"journal": runs.journal, "run_id": "fork", "model": ScriptedModel(*replies, "New.")}
    while (result := await recording.replay(agent, until="reply 1", **own)).status == "paused":
        await runs.journal.answer("fork", result.pending[0].id, False)
    assert results_in(result)[1::2] == ["1", "2", "3"]


async def test_a_result_from_before_a_call_that_the_fork_has_made_is_passed_over(record):
    tick = ToolCall("tick")
    recording = await record(agent := ticking(), model=ScriptedModel(tick, send(), tick, "Done."))
    result = await recording.replay(
        agent, until="reply 1", model=ScriptedModel(send(), tick, "New.")
    )
    assert results_in(result) == ["sent to ann", "2"]


async def test_another_agent_gets_a_result_only_from_the_same_function(record):
    outbox = Outbox()

    def other(to: str) -> str:
        return "other"

    def team(choice, function):
        agents = [scripted("a", send(), "A.", tools=[outbox.tool()])]
        agents.append(scripted("b", send(), "B.", tools=[tool(function, name="send")]))
        return Team([scripted("router", choice), *agents], "route")

    recording = await record(team("a", other))
    same = await recording.replay(team("b", outbox.send), until="choice 1 / reply 1")
    assert (same.output, results_in(same), outbox.sent) == ("B.", ["sent to ann"], ["ann"])
    assert (await recording.replay(team("b", other), until="choice 1 / reply 1")).status == "paused"
    twin = Outbox()  # whose method has the same name
    result = await recording.replay(team("b", twin.send), until="choice 1 / reply 1")
    assert (result.status, twin.sent) == ("paused", [])


def look_up(order: int) -> str:
    return f"order {order}"


def looking_in(table):
    def look_up(order: int) -> str:
        return f"{table} {order}"

    return look_up


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [(look_up, look_up, "completed"), (looking_in("orders"), looking_in("staff"), "paused")],
)
async def test_in_a_flow_only_a_modules_own_function_is_known_to_be_the_same(
    record, first, second, status
):
    def flow(name, function):
        agent = scripted(name, ToolCall("look_up", {"order": 7}), "Done.", tools=[function])
        return Flow(lambda ctx, task: ctx.run(agent, task))

    recording = await record(flow("a", first))
    assert (await recording.replay(flow("b", second), until="run 1")).status == status


class Around(Middleware):
    def __init__(self, change):
        self._change = change

    async def tool(self, ctx, call, proceed):
        return await self._change(proceed)


async def test_middleware_runs_around_a_recorded_result_but_never_changes_it_twice(
    record, saved, runs
):
    effects = []

    def find() -> dict:
        effects.append("find")
        return {"cents": 9}

    async def double(proceed):
        await proceed()
        value = await proceed()
        value["cents"] *= 2
        return value

    async def refuse(proceed):
        raise ToolError("not today")

    async def fork(recording, change):
        options = {"model": ScriptedModel("New."), "middleware": [Around(change)]}
        return results_in(await recording.replay(agent, until="reply 1 / call 0", **options))

    agent = scripted("a", *[ToolCall("find"), "Done."] * 2, tools=[find])
    plain = await record(agent, middleware=[Around(lambda proceed: proceed())])
    assert (await fork(plain, double), await fork(plain, refuse)) == (
        ['{"cents":18}'],
        ["not today"],
    )
    assert effects == ["find"]
    await agent.run("go", journal=runs.journal, run_id="changed", middleware=[Around(double)])
    assert await fork(await saved("changed"), double) == ['{"cents":18}'] and len(effects) == 3


@pytest.mark.parametrize("is_in_team", [False, True])
async def test_a_flow_in_tools_is_a_tool_with_effects_unless_the_fork_is_in_it(record, is_in_team):
    outbox = Outbox()

    @Flow
    async def pay(ctx, task):
        await ctx.step(outbox.send, task)
        return await ctx.run(echo("clerk"), "Paid.")

    def call(to):
        return ToolCall("pay", {"task": to})

    node = Team([pay], name="pay") if is_in_team else pay
    recording = await record(agent := scripted("a", call("ann"), "Done.", tools=[node]))
    model, approver = ScriptedModel(call("ann"), call("ann"), call("Ann"), "New."), Approver(False)
    result = await recording.replay(agent, until="reply 1", model=model, approve=approver)
    assert results_in(result) == ["Paid.", "Paid.", "the call was denied"]
    model = ScriptedModel("Settled.", "New.")
    result = await recording.replay(agent, until=recording.steps[-2].address, model=model)
    assert (results_in(result), outbox.sent) == (["Settled."], ["ann"])


async def test_a_step_that_failed_in_another_task_before_the_fork_is_not_run_again(record):
    tries = []

    @Flow
    async def flow(ctx, task):
        failed = anyio.Event()

        async def try_it():
            with suppress(ZeroDivisionError):
                await ctx.step(lambda: tries.append(1) or 1 / 0, key="try")
            failed.set()

        async def wait() -> str:
            await failed.wait()
            return "waited"

        async with anyio.create_task_group() as tasks:
            agent = scripted("a", ToolCall("wait"), "Done.", tools=[wait])
            tasks.start_soon(partial(ctx.run, agent, task, key="agent"))
            tasks.start_soon(try_it)
        return "Over."

    recording = await record(flow)
    await recording.replay(flow, until="key agent / reply 2", model=ScriptedModel("New."))
    assert tries == [1]


async def test_usage_and_a_budget_count_only_the_live_steps(record):
    recording = await record(team := Team([echo("a"), echo("b"), echo("c")]))
    budget = Budget(requests=2)
    for until in (" Member 2/reply 1/ ", "member 2"):
        result = await recording.replay(team, until=until, budget=budget)
        assert (result.usage.requests, result.total_usage.requests) == (1, 3)
    assert budget.spent.requests == 2


async def test_an_unknown_address_is_refused_with_the_nearest(record):
    with pytest.raises(ValueError, match="'reply 7'; the nearest are 'reply 1'"):
        await (await record(echo("a"))).replay(echo("a"), until="reply 7")


async def test_instructions_middleware_and_steps_are_live_from_there_on(record):
    log = []

    def flow(instructions):
        guard = InputGuard(lambda ctx, text: log.append("guard") or True)
        agent = scripted("a", "Hi", instructions=instructions, middleware=[guard])

        async def code(ctx, task):
            await ctx.step(log.append, "before")
            await ctx.run(agent, f"{instructions} {task}")
            await ctx.step(log.append, "after")
            return prompt_of(agent) + agent.model.requests[0].messages[0].content

        return Flow(code)

    recording = await record(flow("Old."))
    log.clear()
    result = await recording.replay(flow("New."), until="run 2 / reply 1")
    assert (result.output, log) == ("New. goNew.", ["guard", "after"])
    with pytest.raises(RunChanged, match=r"'Old\. go'"):
        await recording.replay(flow("New."), until="run 3")


async def test_a_sub_agent_runs_live_and_its_own_calls_are_reused(record):
    outbox = Outbox()

    def boss(said):
        clerk = scripted("clerk", send(), said, tools=[outbox.tool()])
        delegate = tool(clerk, needs_approval=True)
        return scripted("boss", ToolCall("clerk", {"task": "Send"}), "Done.", tools=[delegate])

    recording = await record(boss("Old."), approve=Approver())
    result = await recording.replay(boss("New."), until="reply 1")
    assert (results_in(result), outbox.sent) == (["New."], ["ann"])


@pytest.mark.parametrize("to", ["ann", "bob"])
async def test_an_edited_call_is_not_repeated_in_either_form(record, to):
    outbox = Outbox()
    agent = scripted("a", send(), "Done.", tools=[outbox.tool(needs_approval=True, editable=True)])
    recording = await record(agent, approve=Approver(Approve({"to": "bob"})))
    result = await recording.replay(agent, until="reply 1", model=ScriptedModel(send(to), "New."))
    (text,) = results_in(result)
    assert text.endswith("sent to bob") and text.count("An approver edited") == (to == "ann")
    assert result.messages[1].tool_calls[0].args == {"to": "bob"} and outbox.sent == ["bob"]


@pytest.mark.parametrize("background", [False, True])
async def test_a_denied_call_stays_denied(record, background):
    outbox = Outbox()
    tools = [outbox.tool(needs_approval=True, background=background)]
    agent = scripted("a", send(), "Sorry.", "Sorry!", tools=tools)
    recording = await record(agent, approve=Approver("not her"))
    result = await recording.replay(agent, until="reply 1 / call 0", approve=Approver())
    assert (results_in(result), outbox.sent) == (["the call was denied: not her"], [])


async def test_a_call_that_may_have_acted_is_told_so_once_and_then_needs_approval(record):
    calls = []

    def charge() -> str:
        calls.append(1)
        if len(calls) == 1:
            raise ConnectionError
        return "charged"

    call, approver = ToolCall("charge"), Approver()
    recording = await record(agent := scripted("a", call, call, "Done.", tools=[charge]))
    result = await recording.replay(agent, until="end", approve=approver)
    told, charged = results_in(result)
    assert "may have had some effect" in told and charged == "charged"
    assert (len(calls), len(approver.asked)) == (2, 1)


async def test_a_tool_that_was_unknown_can_be_added(record):
    outbox, replies = Outbox(), (send(), "Done.")
    recording = await record(scripted("a", *replies))
    agent = scripted("a", *replies, tools=[outbox.tool()])
    result = await recording.replay(agent, until="reply 1", approve=Approver())
    assert results_in(result) == ["sent to ann"]


async def test_a_final_tool_and_a_client_tool_give_their_recorded_results(runs, saved):
    log = []

    def locate() -> str: ...

    def close() -> str:
        return log.append("close") or "closed"

    def agent():
        tools = [tool(locate, on_client=True), tool(close, final=True)]
        return scripted("a", ToolCall("locate"), ToolCall("close"), tools=tools)

    paused = await runs.attempt(first := agent())
    await runs.answer(paused.pending[0], "Oslo")
    await runs.attempt(first)
    result = await (await saved()).replay(agent(), until="reply 1")
    assert (result.output, results_in(result), log) == ("closed", ["Oslo", "closed"], ["close"])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_what_a_tool_ran_is_played_back_with_its_result(record, idempotent):
    outbox = Outbox()
    helper = scripted("helper", send(), "Helped.", tools=[outbox.tool()])

    async def look(ctx: ToolContext) -> str:
        return (await ctx.run(helper, "Help")).output

    agent = scripted("a", ToolCall("look"), "Done.", tools=[tool(look, idempotent=idempotent)])
    recording = await record(agent)
    for step in recording.steps[1:]:
        result = await recording.replay(agent, until=step.address, model=ScriptedModel("New."))
        assert result.outputs == {"a": "New.", "helper": "Helped."}
    assert (outbox.sent, asked(helper)) == (["ann"], [2])


async def test_a_new_redact_covers_a_recorded_result(record):
    agent, chunks = scripted("a", send(), "Done.", tools=[Outbox().tool()]), []
    options = {"model": ScriptedModel(send(), "New."), "on_chunk": chunks.append}
    await (await record(agent)).replay(
        agent, until="reply 1", middleware=[Redact("ann")], **options
    )
    assert "sent to" in repr(chunks) and "ann" not in "".join(chunk.content for chunk in chunks)


@pytest.mark.parametrize("where", ["plain code", "a step"])
async def test_calls_that_no_journal_records_need_approval_too(record, where):
    outbox = Outbox()
    helper = scripted("helper", send(), "Sent.", send(), tools=[outbox.tool()])

    @Flow
    async def flow(ctx, task):
        async def step():
            await ctx.run(helper, task)

        await ctx.run(echo("a"), task)
        await (helper.run(task) if where == "plain code" else ctx.step(step))
        return "Done."

    recording = await record(flow)
    with pytest.raises(MeshflowError, match="send needs approval"):
        await recording.replay(flow, until="run 1 / reply 1")
    assert outbox.sent == ["ann"]


async def test_a_question_gets_its_recorded_answer_and_another_waits(runs, saved):
    def flow(*questions):
        async def code(ctx, task):
            await ctx.run(echo("a"), task)
            return repr([await ctx.ask(question) for question in questions])

        return Flow(code)

    for answer in (1, 2):
        await runs.answer((await runs.attempt(flow("How many?", "How many?"))).pending[0], answer)
    await runs.attempt(flow("How many?", "How many?"))
    recording = await saved()
    for step in recording.steps:
        result = await recording.replay(flow(*["How many?"] * 2), until=step.address)
        assert result.output == "[1, 2]"
    for questions in (["Why?"], ["How many?"] * 3):
        assert (await recording.replay(flow(*questions), until="run 2")).status == "paused"


async def test_choices_before_the_step_stand_and_later_ones_are_made_again(record):
    members, order = [echo("a"), echo("b")], iter("abaa" + "bb")
    rules = GroupChat(members, max_turns=4, speaker_selection=lambda *_: next(order))
    recording = await record(chat := GroupChatManager(rules))
    result = await recording.replay(chat, until="turn 1 / reply 1")
    assert [message.sender for message in result.messages[1:]] == list("abbb")


async def test_a_failed_run_goes_on_from_its_end_or_from_the_step_that_failed(record):
    outbox = Outbox()
    agent = scripted("a", send(), ModelError("down"), "One.", "Two.", tools=[outbox.tool()])
    recording = await record(agent)
    assert (await recording.replay(agent, until="reply 2")).output == "One."
    assert (await recording.replay(agent, until="END")).output == "Two." and outbox.sent == ["ann"]


async def test_a_background_call_that_was_at_work_is_not_started_again(record):
    gate, effects = anyio.Event(), []

    @tool(background=True)
    async def build() -> str:
        effects.append("build")
        await gate.wait()
        return "built"

    agent = scripted("a", ToolCall("build"), "Waiting.", "Done.", tools=[build])
    with anyio.fail_after(20):
        recording = await record(
            agent, on_end=None, stop_at=lambda c: token("Waiting.")(c) and gate.set()
        )
    model = ScriptedModel("New.", "New.")
    result = await recording.replay(agent, until="reply 2", model=model)
    assert result.output == "New." and effects == ["build"]
    assert "built" in model.requests[-1].messages[-1].content


# Messages


async def steered(runs, store, saved, node, task, text):
    """The message comes while the first reply is being written."""
    async with node.stream_chunks(task, **runs.keywords) as stream:
        await store.until_waiting()
        await stream.send(text)
        store.is_open = True
        result = await stream.wait()
    return result, await saved()


def said(result):
    return [(message.role, message.content) for message in result.messages]


@pytest.mark.parametrize("task", ["hold", "hold ship 7", "look_up 7"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_message_comes_again_where_it_first_came(runs, store, saved, task, is_nested):
    node = Team([store.agent()], "parallel") if is_nested else store.agent()
    first, recording = await steered(runs, store, saved, node, task, "no, ship 8")
    effects = list(store.effects)
    assert said(await recording.replay(node)) == said(first) and "ship 7" not in effects
    for step in recording.steps:
        result = await recording.replay(node, until=step.address)
        assert (said(result), result.unread, store.effects) == (said(first), [], effects)


async def test_a_transfer_that_a_message_withdrew_is_not_made(runs, saved):
    def team(*replies):
        return Team([scripted("a", *replies), echo("b")], "handoff")

    async with team(ToolCall("transfer_to_b"), "I keep it.").stream(
        "go", buffer_size=0, **runs.keywords
    ) as stream:
        async for chunk in stream:
            if chunk.kind == "tool_call":
                await stream.send("Stay.")
    result = await (await saved()).replay(team("Still mine."), until="turn 0 / reply 1 / call 0")
    assert (stream.result.output, result.output) == ("I keep it.", "Still mine.")


async def test_a_message_that_the_fork_never_comes_to_is_unread(runs, store, saved):
    def team(choice):
        return Team([scripted("router", choice), store.agent(), echo("other")], "route")

    _, recording = await steered(runs, store, saved, team("clerk"), "hold", "ship 8")
    result = await recording.replay(team("other"), until=recording.steps[0].address)
    assert (result.output, [message.content for message in result.unread]) == ("hold", ["ship 8"])


async def test_a_message_that_a_guard_refused_is_judged_again(runs, store, saved):
    guard = InputGuard(lambda ctx, text: "8" not in text or "no eights")
    agent = store.agent(middleware=[guard])
    first, recording = await steered(runs, store, saved, agent, "look_up 7", "and 8")
    for until in (None, "reply 1", "reply 2"):
        result = await recording.replay(agent, until=until)
        assert (result.status, said(result), result.unread) == ("partial", said(first), [])
    assert "and 8" in (await recording.replay(store.agent(), until="reply 2")).output


# With a journal of its own


async def test_a_fork_in_a_journal_pauses_resumes_and_is_exported(record, location, saved):
    outbox = Outbox()
    agent = scripted("a", send(), "Done.", tools=[outbox.tool()])
    recording = await record(agent)
    model = ScriptedModel([send(), send("bob")], ["Half", FOREVER], send("bob"), "New.")
    with Journal(location) as journal:
        own = {"journal": journal, "run_id": "what-if", "model": model}
        paused = await recording.replay(agent, until="reply 1", **own)
        assert (paused.status, paused.run_id, outbox.sent) == ("paused", "what-if", ["ann"])
        await journal.answer("what-if", paused.pending[0].id, True)
        for other in (agent.run("go", **own), recording.replay(agent, until="reply 2", **own)):
            with pytest.raises(RunChanged, match="a different fork"):
                await other
        with anyio.CancelScope() as scope:
            stop = {"on_chunk": lambda chunk: token("Half")(chunk) and scope.cancel()}
            await recording.replay(agent, until="reply 1", **own, **stop)
        result = await recording.replay(agent, until="reply 1", approve=Approver(False), **own)
        again = await saved("what-if", journal)
    assert (result.output, outbox.sent) == ("New.", ["ann", "bob"])
    assert (await again.replay(agent)).messages == result.messages
    fork = await again.replay(agent, until="reply 1", model=ScriptedModel(send("bob"), "Third."))
    assert (results_in(fork), outbox.sent) == (["sent to bob"], ["ann", "bob"])


async def test_a_saved_fork_that_has_failed_or_timed_out_is_retried_with_each_effect_once(
    record, runs
):
    outbox = Outbox()
    recording = await record(agent := scripted("a", send(), "Done.", tools=[outbox.tool()]))
    model = ScriptedModel([send(), send("bob")], ModelError("down"), FOREVER)
    own = {"journal": runs.journal, "run_id": "fork", "model": model, "approve": Approver()}
    with pytest.raises(ModelError):
        await recording.replay(agent, until="reply 1", **own)
    with pytest.raises(RunTimeout):
        await recording.replay(agent, until="reply 1", timeout=0.3, **own)
    model = ScriptedModel(send(), "New.")
    result = await recording.replay(agent, until="reply 1", **own | {"model": model})
    assert (result.output, outbox.sent) == ("New.", ["ann", "bob"])


@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_its_stream_is_left_in_every_way(record, leave, scoped):
    """The command reads a replay or a fork as this stream."""
    outbox = Outbox()
    recording = await record(agent := scripted("a", send(), "Done.", tools=[outbox.tool()]))
    for count in range(1, 5):
        witness, before = Witness(), live_tasks()
        options = {"model": ScriptedModel(send(), ["New", FOREVER]), **witness.hooks}
        with ExitStack() as stack:

            def open_stream(options=options, stack=stack):
                return stack.enter_context(replay_stream(recording, agent, "reply 1", options))

            await leave(open_stream, count, scoped)
            await witness.wait()
        assert witness.check() == "cancelled" and outbox.sent == ["ann"]
        await wait_until(lambda before=before: live_tasks() <= before)


async def test_a_saved_fork_belongs_to_one_recording_and_has_its_history(runs, saved, store):
    agent, journal, recordings = store.agent(), runs.journal, []
    for _ in range(2):
        await agent.run("Hi", journal=journal, thread="t")
        await agent.run("go", journal=journal, thread="t", run_id="r")
        recordings.append(await saved())
        await journal.forget(thread="t")
    own = {"journal": journal, "run_id": "fork", "until": "end"}
    await recordings[0].replay(agent, **own)
    with pytest.raises(RunChanged, match="a different fork"):
        await recordings[1].replay(agent, **own)
    assert (await (await saved("fork")).replay(agent, until="reply 1")).output == "So: Hi | go"


async def test_a_fork_cannot_take_the_place_of_its_run(record, runs):
    recording = await record(agent := echo("a"))
    with pytest.raises(RunChanged, match="a run_id of its own"):
        await recording.replay(agent, until="reply 1", **runs.keywords)
    assert (await runs.journal.export("r")).steps == recording.steps


async def test_many_forks_share_a_recording(record):
    outbox, outputs = Outbox(), []
    recording = await record(agent := scripted("a", send(), "Old.", tools=[outbox.tool()]))

    async def fork(number):
        new = attrs.evolve(agent, model=ScriptedModel(send(), str(number)))
        outputs.append(int((await recording.replay(new, until="reply 1")).output))

    async with anyio.create_task_group() as tasks:
        for number in range(20):
            tasks.start_soon(fork, number)
    assert (sorted(outputs), outbox.sent) == (list(range(20)), ["ann"])
