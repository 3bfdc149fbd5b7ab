"""Messages to a run with a journal, across its pauses and attempts."""

import anyio
import pytest

from meshflow import Flow, Message, RunEnded, Team, ToolCall
from meshflow.durable import RunChanged
from tests.support.fakes import scripted
from tests.support.steering import said_by_user

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_message_withdraws_a_paused_runs_call(store, saved, is_approved):
    agent, journal = store.agent(), saved["journal"]
    first = agent.stream_chunks("refund 7", **saved)
    (call,) = (await first.wait()).pending
    if is_approved:
        assert await journal.answer("r", call.id, True)
    await first.send("no, ship 8")
    assert (await journal.runs())[0].pending == [] and not await journal.answer("r", call.id, True)
    result = await agent.run("refund 7", **saved)
    assert store.effects == ["ship 8"] and said_by_user(result.messages)[1:] == ["no, ship 8"]


async def test_a_half_done_delegation_goes_on_and_repeats_nothing(store, saved):
    ship, refund = ToolCall("ship", {"order": 1}), ToolCall("refund", {"order": 1})
    helper = scripted("helper", ship, refund, "Only shipped.", tools=store.agent().tools)
    boss = scripted("boss", ToolCall("helper", {"task": "do it"}), "Done.", tools=[helper])
    paused = boss.stream_chunks("go", **saved)
    await paused.wait()
    await paused.send("no refund")
    result = await boss.run("go", **saved)
    assert [m.content for m in result.messages[2:]] == ["Only shipped.", "no refund", "Done."]
    assert store.effects == ["ship 1"]


async def test_a_flows_question_goes_on_waiting(store, saved):
    @Flow
    async def flow(ctx, task):
        return await ctx.run(store.agent(), await ctx.ask("Which?"))

    paused = flow.stream("go", **saved)
    await paused.wait()
    await paused.send("mind this")
    again = await flow.run("go", **saved)
    assert (again.status, again.unread) == ("paused", [])
    await saved["journal"].answer("r", again.pending[0].id, "that")
    assert (await flow.run("go", **saved)).output == "So: that | mind this"


async def test_a_member_that_has_answered_is_not_opened_again(store, saved):
    team = Team([first := scripted("first", "refund 7"), store.agent()])
    paused = team.stream("go", **saved)
    await paused.wait()
    await paused.send("never mind")
    result = await team.run("go", **saved)
    assert result.output.endswith("never mind") and len(first.model.requests) == 1


async def test_a_retry_reads_what_a_stopped_attempt_handed_back(store, saved):
    agent = store.agent()
    async with agent.stream_chunks("hold", **saved) as stream:
        await store.until_waiting()
        await stream.send("more")
    assert stream.result.unread == [Message("user", "more")]
    result = await agent.run("hold", **saved)
    assert (result.output, result.unread) == ("So: hold | more", [])


async def test_a_finished_run_takes_none_and_another_task_cannot_send(store, saved):
    agent = store.agent()
    await agent.run("hi", **saved)
    with pytest.raises(RunEnded):
        await agent.stream("hi", **saved).send("more")
    with pytest.raises(RunChanged, match="different task"):
        await agent.stream("other", **saved).send("more")


async def test_a_second_sender_reaches_the_attempt_at_work(store, saved):
    agent = store.agent()
    async with agent.stream_chunks("hold, ship 7", **saved) as stream:
        await store.until_waiting()
        await agent.stream("hold, ship 7", **saved).send("ship 8")
        store.is_open = True
        await stream.wait()
    assert store.effects == ["ship 8"]


@pytest.mark.parametrize("delay", range(0, 60, 3))
async def test_a_message_at_any_moment_is_read_or_handed_back_or_refused(store, saved, delay):
    is_accepted = True
    async with store.agent().stream_chunks("ship 7", **saved) as stream:
        for _ in range(delay):
            await anyio.lowlevel.checkpoint()
        try:
            await stream.send("more")
        except RunEnded:
            is_accepted = False
        result = await stream.wait()
    assert said_by_user([*result.messages, *result.unread]).count("more") == is_accepted
