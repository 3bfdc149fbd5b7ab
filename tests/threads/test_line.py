"""One turn is at work at a time."""

from contextlib import AsyncExitStack

import anyio
import pytest

from meshflow import Flow, Message, ToolCall
from meshflow._journal.journal import writer_of
from meshflow.durable import Journal, RunTaken, ThreadBusy
from meshflow.testing import ScriptedModel
from tests.support.steering import said_by_user
from tests.threads.reading import once, statuses, text_of, turns

pytestmark = pytest.mark.anyio


@pytest.fixture
def elsewhere(chat, location):
    """The same thread, as another process has it."""
    with Journal(location) as other:
        yield chat | {"journal": other}


async def test_turns_wait_in_order_of_arrival_with_their_clocks_stopped(store, chat, elsewhere):
    agent, streams = store.agent(), []
    async with AsyncExitStack() as stack:
        for number, task in enumerate(["hold", "b", "dropped", "d"]):
            keywords = {**(chat, elsewhere)[number % 2], "timeout": 3 if task == "b" else None}
            streams.append(await stack.enter_async_context(agent.stream_chunks(task, **keywords)))
            await once(chat, "running", *["queued"] * number)
        await streams[2].aclose()
        await streams[3].send("more")
        await anyio.sleep(3)  # all of that timeout, which must be ample for a busy machine
        store.is_open = True
        results = [await stream.wait() for stream in streams]
    assert results[1].output == "So: hold | b"
    assert results[3].output == "So: hold | b | dropped | d | more"
    assert await statuses(chat) == ["completed", "completed", "cancelled", "completed"]


async def test_reject_adds_nothing_and_the_twenty_first_may_not_wait(store, chat, journal):
    agent = store.agent()
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(agent.stream("hold", **chat))
        await store.until_waiting()
        with pytest.raises(ThreadBusy, match="at work"):
            await agent.run("no", when_busy=" Reject", **chat)
        for _ in range(20):
            await stack.enter_async_context(agent.stream("wait", **chat))
        await once(chat, "running", *["queued"] * 20)
        with pytest.raises(ThreadBusy, match="20 turns"):
            await agent.run("no", **chat)
        assert len(await journal.runs()) == 21
    assert (await agent.run("yes", when_busy="reject", **chat)).status == "completed"


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_interrupt_stops_all_earlier_turns_and_knows_what_they_did(
    store, chat, elsewhere, is_elsewhere
):
    agent = store.agent()
    paused = await agent.run("refund 6", **chat)
    async with agent.stream_chunks("look_up 7", **chat) as first:
        await store.until_waiting()
        async with agent.stream_chunks("ship 8", **chat) as second:
            await once(chat, "paused", "running", "queued")
            await agent.run("stop", when_busy="interrupt", **(elsewhere if is_elsewhere else chat))
            assert [(await each.wait()).status for each in (first, second)] == ["cancelled"] * 2
    assert await statuses(chat) == ["cancelled"] * 3 + ["completed"]
    last = store.model.requests[-1]
    assert said_by_user(last) == ["refund 6", "look_up 7", "ship 8", "stop"]
    assert "may have had some effect" in text_of(last) and "not run yet" not in text_of(last)
    assert not await chat["journal"].answer(paused.run_id, paused.pending[0].id, True)
    assert store.effects == ["look_up 7"]


async def test_a_suspended_turn_keeps_the_thread(store, chat):
    agent = store.agent()
    async with agent.stream_chunks("hold, ship 7", run_id="1", **chat) as stream:
        await store.until_waiting()
        stream.suspend()
        store.is_open = True
        assert (await stream.wait()).status == "paused"
    async with agent.stream_chunks("next", run_id="2", **chat) as later:
        await once(chat, "paused", "queued")
        later.suspend()
        assert (await later.wait()).status == "paused"
    await agent.run("hold, ship 7", run_id="1", **chat)
    await agent.run("next", run_id="2", **chat)
    assert "shipped 7" in text_of(store.model.requests[-1])


async def test_an_answered_turn_waits_behind_the_one_at_work_which_cannot_repeat_its_call(
    store, chat
):
    agent = store.agent()
    paused = await agent.run("refund 7", run_id="1", **chat)
    async with agent.stream_chunks("hold, refund 7", **chat) as second:
        await store.until_waiting()
        await chat["journal"].answer("1", paused.pending[0].id, True)
        async with agent.stream_chunks("refund 7", run_id="1", **chat) as first:
            await once(chat, "queued", "running")
            assert store.effects == []
            store.is_open = True
            assert [(await each.wait()).status for each in (second, first)] == ["completed"] * 2
    assert store.effects == ["refund 7"]


async def test_the_next_turn_ends_one_whose_holder_has_gone(store, chat, location):
    agent = store.agent()
    with Journal(location, lease=0.1) as dying:
        async with agent.stream_chunks("look_up 7", **chat | {"journal": dying}) as stream:
            await store.until_waiting()
            await stream.send("unheard")
            writer = writer_of(dying)
            writer.schedule = lambda lease, waiter=None: None  # it is frozen
            await agent.run("and?", **chat)
            del writer.schedule
            assert isinstance((await stream.wait()).fatal_error, RunTaken)
    dead, _ = await turns(chat)
    assert (dead.status, dead.unread) == ("failed", [Message("user", "unheard")])
    assert "may have had some effect" in text_of(store.model.requests[-1])
    assert [info.status for info in await chat["journal"].runs()] == ["failed", "completed"]


async def test_many_callers_on_two_journals_each_see_all_earlier_turns(store, chat, elsewhere):
    async def say(number):
        await store.agent().run(f"m{number}", **(chat, elsewhere)[number % 2])

    async with anyio.create_task_group() as tasks:
        for number in range(12):
            tasks.start_soon(say, number)
    tasks = [turn.messages[0].content for turn in await turns(chat)]
    assert [said_by_user(r) for r in store.model.requests] == [tasks[: n + 1] for n in range(12)]


@pytest.mark.parametrize("how", ["leave", "cancel"])
async def test_a_turn_that_is_stopped_before_its_first_step_does_not_wait(store, chat, how):
    agent = store.agent()
    async with agent.stream("hold", **chat):
        await store.until_waiting()
        async with agent.stream("two", **chat) as stream:
            if how == "cancel":
                stream.cancel()
                await stream.wait()
        assert stream.result.status == "cancelled"
        assert (await agent.run("three", when_busy="interrupt", **chat)).status == "completed"


async def test_a_turn_that_never_began_is_shown_the_later_ones_when_it_is_repeated(store, chat):
    agent = store.agent()
    async with agent.stream("hold", **chat):
        await store.until_waiting()
        async with agent.stream("hello", run_id="2", **chat):
            await once(chat, "running", "queued")
    await agent.run("ship 7", **chat)
    await agent.run("hello", run_id="2", **chat)
    assert "shipped 7" in store.model.requests[-1][-1].content


async def test_a_resumed_turn_may_be_rejected_like_a_new_one(store, chat):
    agent = store.agent()
    paused = await agent.run("refund 7", run_id="1", **chat)
    await chat["journal"].answer("1", paused.pending[0].id, True)
    async with agent.stream("hold", **chat):
        await store.until_waiting()
        with pytest.raises(ThreadBusy):
            await agent.run("refund 7", run_id="1", when_busy="reject", **chat)
        assert await statuses(chat) == ["paused", "running"]
    await agent.run("refund 7", run_id="1", when_busy="reject", **chat)
    assert store.effects == ["refund 7"]


async def test_a_turn_does_not_wait_for_the_turn_that_has_started_it(store, chat):
    @Flow
    async def outer(ctx, task):
        return await store.agent().run("inner", **chat)

    with pytest.raises(ValueError, match="would wait for ever"):
        await outer.run("outer", **chat)
    assert await statuses(chat) == ["failed", "failed"]


async def test_a_message_to_a_turn_that_never_starts_belongs_to_its_thread(store, chat, journal):
    agent = store.agent()
    async with agent.stream("hold", **chat):
        await store.until_waiting()
        with pytest.raises(ThreadBusy):
            await agent.stream("rejected", when_busy="reject", **chat).send("more")
    await (stream := agent.stream("two", **chat)).send("more")
    await stream.aclose()
    (_, turn) = await turns(chat)
    assert (turn.status, turn.unread) == ("cancelled", [Message("user", "more")])
    assert await journal.forget(thread="t", owner="ann") and await journal.runs() == []


@pytest.mark.parametrize("how", ["deny", "withdraw"])
async def test_a_call_that_will_never_run_keeps_no_later_turn_from_making_it(store, chat, how):
    agent = store.agent()
    paused = await agent.run("refund 7", run_id="1", **chat)
    if how == "deny":
        await chat["journal"].answer("1", paused.pending[0].id, False)
    else:
        await (stream := agent.stream("refund 7", run_id="1", **chat)).send("no")
        await stream.aclose()
    await agent.run("now refund 7", approve=lambda call: True, **chat)
    assert store.effects == ["refund 7"]
    told = text_of(store.model.requests[-1])
    assert "denied or withdrawn" in told and "waits" not in told
    await agent.run("refund 7", run_id="1", **chat)
    assert store.effects == ["refund 7"] and await statuses(chat) == ["completed"] * 2


async def test_a_denied_call_that_is_asked_about_again_still_waits(store, chat):
    agent, calls = store.agent(), [ToolCall("refund", {"order": 7}) for _ in range(2)]
    first = chat | {"run_id": "1", "model": ScriptedModel(*calls)}
    paused = await agent.run("refund 7", **first)
    await chat["journal"].answer("1", paused.pending[0].id, False)
    assert (await agent.run("refund 7", **first)).status == "paused"
    await agent.run("now refund 7", approve=lambda call: True, **chat)
    assert store.effects == []


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_turn_that_is_left_while_it_waits_never_runs(store, chat, how):
    agent = store.agent()
    async with agent.stream("hold", **chat) as first:
        await store.until_waiting()
        with anyio.move_on_after(20) as outer:
            async with agent.stream("ship 7", **chat) as second:
                await once(chat, "running", "queued")
                if how == "cancel":
                    second.cancel()
                else:
                    outer.deadline = anyio.current_time()
                await second.wait()
        assert outer.cancelled_caught == (how == "timeout")
        store.is_open = True
        await first.wait()
    await agent.run("last", **chat)
    assert await statuses(chat) == ["completed", "cancelled", "completed"] and store.effects == []


async def test_a_turn_keeps_its_history_when_an_earlier_call_is_denied_meanwhile(store, chat):
    agent, journal = store.agent(), chat["journal"]
    first = await agent.run("refund 7", run_id="1", **chat)
    second = await agent.run("refund 8", run_id="2", **chat)
    history = store.model.requests[-1]
    await journal.answer("1", first.pending[0].id, False)
    await journal.answer("2", second.pending[0].id, True)
    await agent.run("refund 8", run_id="2", **chat)
    resumed = store.model.requests[-1]
    assert resumed[: len(history)] == history and store.effects == ["refund 8"]
    assert "denied or withdrawn" in text_of(resumed[len(history) :])
    assert await statuses(chat) == ["paused", "completed"]
