"""A chat client sends a thread's messages again, and a turn ends with some unread."""

import anyio
import pytest

from meshflow import Crew, Flow, Task
from tests.serve.desk import open_desk
from tests.serve.shop import on_each_database
from tests.serve.test_threads import tasks_of
from tests.support.steering import until

pytestmark = [pytest.mark.anyio, on_each_database]


def lingering(store):
    """After its agent has answered `linger`, it waits for the gate, and so reads no message."""

    @Flow
    async def flow(ctx, task):
        result = await ctx.run(store.agent(), task)
        if task.startswith("linger"):
            await store.wait()
        return result

    return flow


def ag_ui(*messages, **body):
    said = [{"id": id, "role": role, "content": text} for id, role, text in messages]
    return {"threadId": "t", "runId": "r", "messages": said, "tools": [], "context": [], **body}


async def test_unread_messages_come_before_the_turns_that_wait(store, journal):
    async with open_desk(lingering(store), journal=journal) as ann:
        first = await ann.start("linger")
        await store.until_waiting()
        await ann.tell(first, "two")
        await ann.start("three")
        attached = await ann.attend("four")
        store.is_open = True
        turns = await ann.turns(*["completed"] * 4)
        assert (await attached.end()).events[-1]["content"] == "So: linger | two | three | four"
    assert tasks_of(turns) == ["linger", "two", "three", "four"]


@pytest.mark.parametrize("how", ["replace", "interrupt", "stop"])
async def test_what_stops_a_turn_just_after_its_answer_stops_its_unread_messages(
    store, journal, how
):
    is_reporting, may_end = anyio.Event(), anyio.Event()

    async def on_end(result):
        is_reporting.set()
        await may_end.wait()

    async with open_desk(lingering(store), journal=journal, settings={"on_end": on_end}) as ann:
        first = await ann.start("linger")
        await store.until_waiting()
        await ann.tell(first, "ship 7")
        store.is_open = True
        await is_reporting.wait()
        if how == "stop":
            await ann.call("DELETE", f"/runs/{first}")
        body = {"replace": {"replaces": first}, "interrupt": {"when_busy": "interrupt"}}
        await ann.start("last", **body.get(how, {}))
        may_end.set()
        turns = await ann.turns(*["completed", "cancelled"] * (how != "replace"), "completed")
    assert turns[-1]["output"] == "So: " + "linger | ship 7 | " * (how != "replace") + "last"
    assert store.effects == []


async def test_a_crew_that_takes_no_task_hands_a_message_back(store, journal):
    crew = Crew([Task("hold {order}", agent=store.agent(max_steps=1))])
    async with open_desk(crew, journal=journal) as ann:
        run_id = await ann.start(None, inputs={"order": 1})
        await store.until_waiting()
        await ann.tell(run_id, "thanks")
        store.is_open = True
        run, (turn,) = await ann.once(run_id, "completed"), await ann.turns("completed")
    assert turn["unread"][0]["content"] == "thanks" and "next_run" not in run


async def test_a_regenerated_turn_keeps_its_corrections(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        first = await ann.once(await ann.start("refund 7"), "paused")
        await ann.tell(first["id"], "no, nothing")
        await ann.turns("completed")
        again = await ann.say("refund 7", replaces=first["id"])
    assert again.events[-1]["content"] == "So: refund 7 | no, nothing"


async def test_a_repeat_of_vercels_request_gets_the_turn_that_it_began(store, journal):
    def body(text):
        message = {"id": "u1", "role": "user", "parts": [{"type": "text", "text": text}]}
        return {"id": "t", "messages": [message], "trigger": "submit-message"}

    async with open_desk(store.agent(), journal=journal) as ann:
        first, repeat, other = [
            await ann.call("POST", "/vercel", body(text)) for text in ("ship 7", "ship 7", "hi")
        ]
        assert tasks_of(await ann.turns("completed", "completed")) == ["ship 7", "hi"]
    assert first.id == repeat.id != other.id and b"shipped 7" in repeat.body
    assert store.effects == ["ship 7"]


@pytest.mark.parametrize("is_new", [False, True])
async def test_ag_ui_tells_a_new_message_beside_a_resume_by_the_thread(store, journal, is_new):
    """The client has read the thread, so it lacks the ids that the events gave the calls."""
    said = [("u1", "user", "refund 7"), ("a1", "assistant", "So: "), ("u2", "user", "and")]
    async with open_desk(store.agent(), journal=journal) as ann:
        paused = await ann.call("POST", "/ag-ui", ag_ui(said[0]))
        (interrupt,) = paused.events[-1]["outcome"]["interrupts"]
        passing = None if is_new else await ann.call("POST", "/ag-ui", ag_ui(*said))
        resume = {"interruptId": interrupt["id"], "status": "resolved"}
        body = ag_ui(*said, resume=[resume | {"payload": {"approved": True}}])
        for _ in range(2):
            last = await ann.call("POST", "/ag-ui", body)
            turns = await ann.turns("completed", "completed")
            assert tasks_of(turns) == ["refund 7", "and"]
            assert turns[1]["run_id"] == (passing or last).id
    assert store.effects == ["refund 7"]


async def test_forwarded_props_of_the_applications_own_are_left_alone(store, journal):
    body = ag_ui(("u1", "user", "hi"), forwardedProps={"background": "dark", "when_busy": 3})
    async with open_desk(store.agent(), journal=journal, enable=()) as ann:
        assert (await ann.call("POST", "/ag-ui", body)).events[-1]["type"] == "RUN_FINISHED"


async def test_a_client_steers_the_thread_that_prepare_has_chosen(store, journal):
    async with open_desk(store.agent(), journal=journal, settings={"thread": "t"}) as ann:
        first = await ann.start("hold", None)
        assert (await ann.open("GET", "/vercel/chat/stream")).id == first
        assert (await ann.say("x", None, when_busy="reject")).status == 409
        assert (await ann.say("edited", None, replaces=first)).events[-1]["content"] == "So: edited"


async def test_a_deletion_also_stops_a_turn_that_arrives_while_it_waits(store, journal):
    ended, may_end = [], anyio.Event()

    async def on_end(result):
        ended.append(result.status)
        await may_end.wait()

    async with (
        open_desk(store.agent(), journal=journal, settings={"on_end": on_end}) as ann,
        anyio.create_task_group() as tasks,
    ):
        await ann.start("hold")
        await store.until_waiting()
        tasks.start_soon(ann.call, "DELETE", "/threads/t")
        await until(lambda: ended)
        await ann.start("hold on")
        may_end.set()
        await until(lambda: len(ended) == 2)
    assert ended == ["cancelled"] * 2 and await journal.runs() == []
