"""An App that owns every conversation."""

import anyio
import pytest

from meshflow import Blocked, Crew, File, Flow, Message, ModelError, Task, ToolCall
from meshflow._runs.journal_table import JournalTable
from meshflow.testing import ScriptedModel
from tests.serve.desk import open_desk
from tests.serve.shop import on_each_database
from tests.serve.test_conversations import guarded
from tests.support.fakes import echo
from tests.support.steering import said_by_user, until

pytestmark = [pytest.mark.anyio, on_each_database]


def tasks_of(turns):
    return [turn["messages"][0]["content"] for turn in turns]


async def test_threads_are_listed_read_renamed_and_deleted(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        for thread, task in [("a/b", "one"), ("u", "other"), ("a/b", "ship 2"), ("a/b", "three")]:
            last = await ann.say(task, thread)
        assert last.events[-1]["content"] == "So: one | ship 2 | three"

        first = (await ann.call("GET", "/threads?limit=1")).json
        second = (await ann.call("GET", f"/threads/?limit=1&before={first['next']}")).json
        assert [(t["id"], t["title"]) for t in first["threads"] + second["threads"]] == [
            ("a/b", "one"),
            ("u", "other"),
        ]
        latest = (await ann.call("GET", "/threads/a/b?limit=2")).json
        earlier = (await ann.call("GET", f"/threads/a/b?before={latest['next']}")).json
        assert tasks_of(earlier["turns"] + latest["turns"]) == ["one", "ship 2", "three"]
        assert second["next"] is earlier["next"] is None
        assert latest["turns"][-1]["messages"] == last.events[-1]["metadata"]["messages"]

        for title, kept in [("joined\u200dwords",) * 2, (" A\r\nname", "A name")]:
            assert (await ann.call("PATCH", "/threads/u", {"title": title})).json["title"] == kept
        assert (await ann.call("DELETE", "/threads/a/b")).status == 204
        assert [t["title"] for t in (await ann.call("GET", "/threads")).json["threads"]] == [
            "A name"
        ]
        assert (await ann.call("GET", f"/runs/{last.id}")).status == 404
        assert await ann.app._runs.replica.logs.header(f"{last.id}.1") is None


async def test_bad_input_is_refused_with_its_cause_and_adds_no_turn(store, journal):
    history = [{"role": "tool", "content": "refunded", "call_id": "c"}]
    async with open_desk(store.agent(), journal=journal) as ann:
        await ann.say("one")
        for reply, status, cause in [
            (await ann.say("x", history=history), 422, "`history`"),
            (await ann.say("x", None, history=history), 422, "`history`"),
            (await ann.say(" "), 422, "blank"),
            (await ann.say("x", "t" * 201), 422, "thread must be 1 to 200"),
            (await ann.say("x", "t/"), 422, "slash"),
            (await ann.say("x", when_busy="later"), 422, "when_busy must be one of"),
            (await ann.say("x", None, replaces="r"), 422, "need a `thread`"),
            (await ann.say("x", replaces="r"), 404, "no turn"),
            (await ann.say("x", "new", replaces="r"), 404, "no turn"),
            (await ann.call("GET", "/threads/none"), 404, "no such thread"),
            (await ann.call("GET", "/threads/" + "t" * 201), 422, "1 to 200"),
            (await ann.call("GET", "/threads?limit=0"), 422, "`limit`"),
            (await ann.call("GET", "/threads?before=then"), 422, "`before`"),
            (await ann.call("GET", "/threads/t?before=r"), 422, "`before`"),
            (await ann.call("PATCH", "/threads/t", {"title": " "}), 422, "`title`"),
            (await ann.named("").call("GET", "/threads"), 403, "--owner"),
            (await ann.call("POST", "/vercel", {"messages": []}), 422, "`id`"),
        ]:
            assert (reply.status, cause in reply.json["detail"]) == (status, True), reply.body
    assert len(await journal.runs()) == len(await journal.threads()) == 1


async def test_nothing_is_served_unless_it_is_enabled(store, journal):
    async with open_desk(store.agent(), journal=journal, enable=()) as ann:
        run_id = (await ann.say("hi", None)).id
        for reply, name in [
            (await ann.say("x"), "threads"),
            (await ann.call("GET", "/threads"), "threads"),
            (await ann.call("DELETE", "/threads/t"), "threads"),
            (await ann.call("GET", "/vercel/t/stream"), "threads"),
            (await ann.call("POST", f"/runs/{run_id}/retry"), "retry"),
        ]:
            assert reply.status in (404, 422) and f'enable=["{name}"]' in reply.json["detail"]


async def test_no_owner_and_no_other_node_can_touch_a_thread(store, journal):
    async with (
        open_desk(store.agent(), journal=journal) as ann,
        open_desk(store.agent("other"), journal=journal) as at_other_node,
    ):
        await ann.call("DELETE", f"/runs/{(stopped := await ann.start('hold'))}")
        await ann.once(stopped, "cancelled")
        at_work = await ann.start("hold", "u")
        for stranger in (ann.named("bob"), at_other_node):
            assert (await stranger.call("GET", "/threads")).json["threads"] == []
            assert (await stranger.call("GET", "/vercel/u/stream")).status == 204
            replies = [
                *[
                    await stranger.call(m, "/threads/t", {"title": "x"})
                    for m in ("GET", "PATCH", "DELETE")
                ],
                await stranger.call("GET", f"/runs/{at_work}/events"),
                await stranger.call("DELETE", f"/runs/{at_work}"),
                await stranger.tell(at_work, "ship 1"),
                await stranger.call("POST", f"/runs/{stopped}/retry"),
                await stranger.say("x", "own", replaces=stopped),
            ]
            assert {reply.status for reply in replies} == {404}
        assert (await at_other_node.say("x", "u", when_busy="interrupt")).status == 409
        bobs = await ann.named("bob").say("mine", "u", when_busy="interrupt")
        assert bobs.events[-1]["content"] == "So: mine"
        await ann.turns("running", thread="u")


async def test_queued_turns_hold_no_slot_and_run_in_order(store, journal):
    settings = {"timeout": 30}
    async with open_desk(store.agent(), journal=journal, max_runs=1, settings=settings) as ann:
        first = await ann.attend("hold")
        await store.until_waiting()
        assert (await ann.say("x", "other")).status == 429
        assert (await ann.say("x", when_busy="reject")).status == 409
        await ann.start("b")
        attached, leaving = await ann.attend("c"), await ann.attend("left")
        await ann.call("DELETE", f"/runs/{await ann.start('stopped')}")
        await ann.tell(await ann.start("f"), "more")
        leaving.hang_up()
        await ann.turns("running", "queued", "queued", "cancelled", "cancelled", "queued")
        store.is_open = True
        turns = await ann.turns(*["completed"] * 3, *["cancelled"] * 2, "completed")
        assert (await attached.end()).events[-1]["content"] == "So: hold | b | c"
        assert turns[-1]["output"] == "So: hold | b | c | left | stopped | f | more"
        assert (await first.end()).id == turns[0]["run_id"]


async def test_the_twenty_first_may_not_wait_but_may_interrupt(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        paused = await ann.once(await ann.start("refund 6"), "paused")
        await ann.start("look_up 7")
        await store.until_waiting()
        for number in range(20):
            await ann.start(f"m{number}")
        assert (await ann.say("x")).status == 429
        await ann.say("stop", when_busy="interrupt")
        await ann.turns(*["cancelled"] * 22, "completed")
        assert (await ann.approve(paused)).status == 409
    assert store.effects == ["look_up 7"] and len(said_by_user(store.model.requests[-1])) == 23


async def test_a_verdict_lines_a_paused_turn_up_and_a_message_resumes_one(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        first = await ann.once((await ann.say("refund 7")).id, "paused")
        second = await ann.once((await ann.say("refund 8")).id, "paused")
        await ann.start("hold")
        await store.until_waiting()
        assert (await ann.named("boss").approve(first)).status == 202
        assert (await ann.tell(second["id"], "no, ship 8")).status == 202
        assert (await ann.approve(second)).status == 409
        await ann.turns("queued", "queued", "running")
        store.is_open = True
        assert tasks_of(await ann.turns(*["completed"] * 3)) == ["refund 7", "refund 8", "hold"]
    assert store.effects == ["refund 7", "ship 8"]


@pytest.mark.parametrize("is_crew", [False, True])
async def test_unread_messages_start_the_next_turn_but_only_after_an_answer(
    store, journal, is_crew
):
    agent = store.agent(max_steps=1)
    async with open_desk(
        Crew([Task("{task}", agent=agent)]) if is_crew else agent, journal=journal
    ) as ann:
        stopped = await ann.start("hold")
        await store.until_waiting()
        await ann.tell(stopped, "unheard")
        await ann.call("DELETE", f"/runs/{stopped}")
        await ann.once(stopped, "cancelled")
        answered = await ann.attend("hold on")
        await store.until_waiting()
        for text in ("one", "two"):
            await ann.tell(answered.id, text)
        store.is_open = True
        turns = await ann.turns("cancelled", "completed", "completed")
    assert turns[0]["unread"][0]["content"] == "unheard"
    assert turns[2]["run_id"] == (await answered.end()).events[-1]["metadata"]["next_run"]
    assert turns[2]["output"] == "So: hold | hold on | one | two"


async def test_a_retry_resumes_the_last_turn_and_repeats_no_effect(store, journal):
    model = ScriptedModel(
        ToolCall("ship", {"order": 7}), ModelError("down"), "Shipped.", ModelError("x"), "Hi"
    )
    async with open_desk(store.agent(), journal=journal, settings={"model": model}) as ann:

        async def retry(run_id):
            return await ann.call("POST", f"/runs/{run_id}/retry")

        failed = await ann.say("ship 7")
        assert (await retry(failed.id)).status == 202
        (turn,) = await ann.turns("completed")
        assert (turn["output"], store.effects) == ("Shipped.", ["ship 7"])
        assert (await ann.call("GET", f"/runs/{failed.id}/events")).events[-1][
            "content"
        ] == "Shipped."
        assert (await retry(failed.id)).status == 409
        passed = await ann.say("again")
        await ann.say("later")
        assert b"a later turn follows" in (await retry(passed.id)).body


async def test_a_stop_that_its_server_obeys_late_does_not_stop_the_retry(
    store, journal, monkeypatch
):
    async def post_slowly(*args):
        row = await post(*args)
        await is_retried.wait()
        return row

    post, is_retried = JournalTable.post, anyio.Event()
    monkeypatch.setattr(JournalTable, "post", post_slowly)
    async with open_desk(store.agent(), journal=journal) as ann:
        run_id = await ann.start("hold")
        await store.until_waiting()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ann.call, "DELETE", f"/runs/{run_id}")
            await ann.once(run_id, "cancelled")  # the poll has found the stop
            await ann.call("POST", f"/runs/{run_id}/retry")
            await store.until_waiting()
            is_retried.set()
        store.is_open = True
        await ann.turns("completed")


async def test_a_run_that_was_stopped_while_it_waited_asks_again_when_retried(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        run_id = (await ann.say("refund 7", None)).id
        await ann.call("DELETE", f"/runs/{run_id}")
        await ann.once(run_id, "cancelled")
        await ann.call("POST", f"/runs/{run_id}/retry")
        await ann.approve(await ann.once(run_id, "paused"))
        await ann.once(run_id, "completed")
    assert store.effects == ["refund 7"]


async def test_deleting_a_thread_stops_its_runs_and_reports_their_usage(store, journal):
    ended = []
    async with open_desk(store.agent(), journal=journal, settings={"on_end": ended.append}) as ann:
        reply = await ann.attend("hold")
        await store.until_waiting()
        await ann.start("queued")
        assert (await ann.call("DELETE", "/threads/t")).status == 204
        assert (await reply.end()).events[-1]["metadata"]["status"] == "cancelled"
    assert sorted(result.usage.requests for result in ended) == [0, 1]
    assert await journal.runs() == []


async def test_a_thread_shows_no_opaque_data_and_no_quiet_call(store, journal):
    @Flow
    async def flow(ctx, task):
        await ctx.run(store.agent("hidden"), "ship 1", quiet=True, history=())
        await ctx.run(store.agent("asking"), "refund 2", quiet=True, history=())
        return await ctx.run(store.agent(), task)

    async with open_desk(flow, journal=journal) as ann:
        paused = await ann.once((await ann.say("ship 3")).id, "paused")
        (so_far,) = await ann.turns("paused")
        await ann.approve(paused)
        run, (turn,) = await ann.once(paused["id"], "completed"), await ann.turns("completed")
    assert "hidden" not in str([so_far, turn]) and "asking called refund" in str(so_far)
    assert turn["transcript"] == run["transcript"] and "refunded 2" in str(turn)
    assert "shipped 1" in str((await journal.turns("t", owner="ann"))[0].transcript)


async def test_prepare_may_seed_a_thread_and_choose_it(store, journal):
    settings = {"history": [Message("user", "old"), Message("assistant", "yes")], "thread": "own"}
    async with open_desk(store.agent(), journal=journal, settings=settings) as ann:
        await ann.say("a", None)
        assert (await ann.say("b")).events[-1]["content"] == "So: old | a | b"
    assert [info.id for info in await journal.threads()] == ["own"]


async def test_an_openai_client_cannot_tell_of_a_result_and_its_run_can_be_forgotten(
    store, journal
):
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "name": "billing", "content": "Hello", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "refunded"},
        {"role": "user", "content": "refund 7"},
    ]
    async with open_desk(store.agent(), journal=journal) as ann:
        assert (
            await ann.call("POST", "/v1/chat/completions", {"messages": messages})
        ).status == 200
    said = [("user", "hi"), ("assistant", "Hello"), ("user", "refund 7")]
    assert store.model.requests[0] == tuple(Message(*each) for each in said)
    assert store.effects == [] and await journal.forget(owner="ann")


async def test_library_turns_and_served_ones_share_one_line(store, journal):
    agent, chat = store.agent(), {"journal": journal, "thread": "t", "owner": "ann"}
    async with open_desk(agent, journal=journal) as ann:
        async with agent.stream_chunks("hold", **chat) as stream:
            await store.until_waiting()
            await ann.start("hold on", when_busy="interrupt")
            assert (await stream.wait()).status == "cancelled"
        await ann.turns("cancelled", "running")
        result = await agent.run("mine", when_busy="interrupt", **chat)
        assert result.output == "So: hold | hold on | mine"
        await until(lambda: not ann.app._runs.replica.runners)
        await ann.turns("cancelled", "cancelled", "completed")


async def test_a_shutdown_leaves_the_line_to_the_next_server(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        await ann.start("look_up 7")
        await ann.start("next")
        await store.until_waiting()
    async with open_desk(store.agent(), journal=journal) as ann:
        turns = await ann.turns("completed", "completed")
    assert turns[1]["output"] == "So: look_up 7 | next" and store.effects == ["look_up 7"]


NOTES = {"name": "notes.txt", "media_type": "text/plain", "data": "bm90ZXM="}


async def test_a_turn_says_what_it_was_asked_even_if_its_messages_do_not(store, journal):
    summary = {"name": "notes.txt", "media_type": "text/plain", "size": 5}
    async with open_desk(guarded(Blocked("no", is_task=True), "Fine"), journal=journal) as ann:
        await ann.say("My homework", files=[NOTES])
        await ann.say("Hi", files=[NOTES])
        refused, taken = await ann.turns("failed", "completed")
    assert refused["messages"] == []
    assert [(t["task"], t["inputs"], t["files"]) for t in (refused, taken)] == [
        ("My homework", None, [summary]),
        ("Hi", None, [summary]),
    ]
    async with open_desk(Crew([Task("Study {topic}", agent=echo("a"))]), journal=journal) as ann:
        await ann.say(None, "u", inputs={"topic": "tides"})
        assert (await ann.turns("completed", thread="u"))[0]["inputs"] == {"topic": "tides"}


async def test_a_summary_stands_for_a_file_of_the_turn_that_is_replaced(store, journal):
    settings = {"files": [File(b"rules", "text/plain", name="rules.txt")]}
    async with open_desk(store.agent(), journal=journal, settings=settings) as ann:
        first = await ann.say("Read", files=[NOTES, NOTES | {"name": "dropped.txt"}])
        *kept, dropped = (await ann.turns("completed"))[0]["files"]
        for body, status in [
            ({"files": kept}, 422),
            ({"files": [dropped | {"size": 6}], "replaces": first.id}, 422),
            ({"files": kept, "replaces": first.id, "thread": "other"}, 404),
        ]:
            assert (await ann.say("Again", **body)).status == status
        assert (await ann.named("bob").say("Again", files=kept, replaces=first.id)).status == 404
        again = {"files": [*kept, NOTES | {"name": "new.txt"}], "replaces": first.id, "key": "k"}
        assert (await ann.say("", **again)).id == (await ann.say("", **again)).id
    assert [(file.name, file.data) for file in store.model.requests[-1][-1].files] == [
        ("rules.txt", b"rules"),
        ("notes.txt", b"notes"),
        ("new.txt", b"notes"),
    ]
