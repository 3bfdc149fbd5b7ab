"""A thread's history, and what becomes of turns that pause, stop or are replaced."""

import pytest

from meshflow import Agent, Crew, File, Flow, MeshflowError, Message, Task, Team, ToolCall
from meshflow.durable import Journal, RunChanged
from meshflow.middleware import InputGuard, Middleware, Trim
from meshflow.testing import ScriptedModel
from tests.support.fakes import scripted
from tests.support.grammar import check_history
from tests.support.steering import said_by_user, until
from tests.threads.reading import statuses, text_of, turns

pytestmark = pytest.mark.anyio


async def test_each_turn_gets_the_earlier_transcripts_in_any_process(store, chat, location):
    team = Team([store.agent()])
    first = await team.run("ship 7", **chat)
    with Journal(location) as other:
        second = await team.run("thanks", **chat | {"journal": other})
    assert store.model.requests[-1] == (*first.transcript, Message("user", "thanks"))
    for turn, result in zip(await turns(chat), [first, second], strict=True):
        assert (turn.run_id, turn.status, turn.output) == (
            result.run_id,
            "completed",
            result.output,
        )
        assert (turn.messages, turn.transcript) == (result.messages, result.transcript)
        assert (turn.usage, turn.pending) == (result.usage, [])


async def test_two_owners_threads_never_meet(store, chat, journal):
    agent = store.agent()
    anns = await agent.run("I am Ann", **chat)
    assert (await agent.run("Bob", **chat | {"owner": "bob"})).output == "So: Bob"
    assert (await agent.run("Nobody", journal=journal, thread=" t\n")).output == "So: Nobody"
    assert [(t.owner, t.id) for t in await journal.threads()] == [
        (o, "t") for o in ("", "bob", "ann")
    ]
    for other in ({"owner": "bob"}, {"thread": "u"}, {"thread": None}):
        with pytest.raises(MeshflowError, match=r"another owner's|different thread"):
            await agent.run("I am Ann", run_id=anns.run_id, **chat | other)
    with pytest.raises(LookupError, match="no turn"):
        await agent.run("Mine", replaces=anns.run_id, **chat | {"owner": "bob"})
    assert len(await journal.runs()) == 3 and await journal.turns("t", owner="eve") == []


async def test_history_seeds_only_a_new_thread(store, chat):
    agent, seed = store.agent(), [Message("user", "old"), Message("assistant", "yes")]
    for _ in range(2):
        assert (await agent.run("a", history=seed, run_id="1", **chat)).output == "So: old | a"
    assert (await agent.run("b", **chat)).output == "So: old | a | b"
    with pytest.raises(ValueError, match="only seeds a new thread"):
        await agent.run("c", history=seed, **chat)
    assert await statuses(chat) == ["completed"] * 2


async def test_a_repeat_adds_no_turn_and_has_the_history_of_its_first_attempt(store, chat):
    @Flow
    async def count(ctx, task):
        return await ctx.run(store.agent(), f"{len(ctx.history)} before")

    first = await count.run("go", run_id="1", **chat)
    await count.run("go", **chat)
    assert (await count.run("go", run_id="1", **chat)).output == first.output == "So: 0 before"
    assert len(await turns(chat)) == len(store.model.requests) == 2
    with pytest.raises(RunChanged):
        await count.run("other", run_id="1", **chat)


async def test_a_stopped_turn_is_in_the_history_and_a_refused_task_is_not(store, chat):
    team = Team([store.agent(middleware=[InputGuard(lambda ctx, task: "poem" not in task)])])
    async with team.stream("look_up 7", **chat):
        await store.until_waiting()
    await team.stream("a poem", **chat).wait()
    assert (await team.run("and?", **chat)).output == "So: look_up 7 | and?"
    assert "may have had some effect" in text_of(store.model.requests[-1])
    assert await statuses(chat) == ["cancelled", "failed", "completed"]


async def test_a_guard_checks_once_the_tasks_that_were_stopped_before_it_saw_them(store, chat):
    checked = []

    def check(ctx, task):
        checked.append(task)
        return "poem" not in task

    team = Team([store.agent(middleware=[InputGuard(check)])])
    paused = await team.run("refund 7", run_id="1", **chat)
    async with team.stream("hold", **chat):
        await store.until_waiting()
        for count, task in enumerate(["a poem", "order 8"], 3):
            async with team.stream(task, **chat):
                await until(lambda count=count: has_turns(chat, count))
    for task in ("do it", "thanks"):
        output = (await team.run(task, **chat)).output
    assert output == "So: refund 7 | hold | order 8 | do it | thanks"
    assert checked.count("a poem") == checked.count("order 8") == checked.count("do it") == 1
    await chat["journal"].answer("1", paused.pending[0].id, True)
    await team.run("refund 7", run_id="1", **chat)
    assert "thanks" in text_of(store.model.requests[-1])
    assert not any("poem" in text_of(request) for request in store.model.requests)


async def has_turns(chat, count):
    return len(await turns(chat)) == count


async def test_a_regenerated_turn_keeps_its_corrections_and_an_edited_one_does_not(store, chat):
    agent = store.agent()
    first = agent.stream_chunks("ship 7", **chat)
    await first.send("no, nothing")
    result = await first.wait()
    for task, output in [("ship 7", "So: ship 7 | no, nothing")] * 2 + [("hi", "So: hi")]:
        result = await agent.run(task, replaces=result.run_id, **chat)
        assert result.output == output
    assert store.effects == []


async def test_a_thread_keeps_unread_messages_when_their_run_expires(store, chat, location):
    file = File(b"order", "text/plain")
    with Journal(location, ttl=0) as journal:
        async with store.agent().stream("hold", **chat | {"journal": journal}) as stream:
            await store.until_waiting()
            await stream.send("more", files=[file])
        assert await journal.runs() == []
    assert (await turns(chat))[0].unread == [Message("user", "more", files=[file])]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_later_turns_pass_a_paused_one_which_then_goes_on_in_its_place(
    store, chat, is_nested
):
    node = Team([store.agent()]) if is_nested else store.agent()
    paused = await node.run("refund 7", run_id="1", **chat)
    assert [(t.status, t.pending) for t in await turns(chat)] == [("paused", paused.pending)]

    repeat = await node.run("please refund 7", **chat)
    assert "waits for a person's answer" in text_of(store.model.requests[1])
    check_history(store.model.requests[1])
    assert "an earlier turn has made this same call" in text_of(repeat.transcript)
    await node.run("ship 8", **chat)
    assert (await chat["journal"].threads("ann"))[0].status == "paused"

    await chat["journal"].answer("1", paused.pending[0].id, True)
    resumed = await node.run("refund 7", run_id="1", **chat)
    *own, _, meanwhile = store.model.requests[-1]
    assert said_by_user(own) == ["refund 7"] and own[-1].content == "refunded 7"
    assert 'The user said: "ship 8"' in meanwhile.content and "shipped 8" in meanwhile.content
    assert store.effects == ["ship 8", "refund 7"] and "ship" not in text_of(resumed.transcript)

    await node.run("thanks", **chat)
    last = store.model.requests[-1]
    assert said_by_user(last) == ["refund 7", "please refund 7", "ship 8", "thanks"]
    assert last[: len(resumed.transcript)] == tuple(resumed.transcript)


async def test_a_paused_turns_history_stays_fixed_and_it_is_told_what_has_changed(store, chat):
    agent, journal = store.agent(), chat["journal"]
    paused = [await agent.run(f"refund {n}", run_id=str(n), **chat) for n in (1, 2)]
    for n, result in enumerate(paused, 1):
        await journal.answer(str(n), result.pending[0].id, True)
        await agent.run(f"refund {n}", run_id=str(n), **chat)
    *before, meanwhile = store.model.requests[-1]
    assert "not run yet" in before[2].content and "refunded 1" in meanwhile.content


async def test_a_flows_question_is_in_the_history_while_it_waits(store, chat):
    @Flow
    async def flow(ctx, task):
        return await (ctx.ask("Which?") if task == "ask" else ctx.run(store.agent(), task))

    await flow.run("ask", **chat)
    await flow.run("hello", **chat)
    assert "Which?" in text_of(store.model.requests[0])


async def test_replaced_turns_leave_only_notes_of_their_calls(store, chat):
    agent = store.agent()
    await agent.run("hello", **chat)
    edited = await agent.run("ship 7", **chat)
    await Team([agent]).run("ship 8", **chat)
    waiting = await agent.run("refund 9", **chat)
    result = await agent.run("goodbye", replaces=edited.run_id, **chat)
    assert result.output == "So: hello | goodbye"
    await agent.run("again", **chat)
    for request in store.model.requests[-2:]:
        notes = [m.content for m in request if m.content.startswith("[A note")]
        assert "shipped 7" in notes[0] and "shipped 8" in notes[1] and "replaced" in notes[1]
        assert not any(message.tool_calls for message in request)
    assert [t.messages[0].content for t in await turns(chat)] == ["hello", "goodbye", "again"]
    assert not await chat["journal"].answer(waiting.run_id, waiting.pending[0].id, True)
    with pytest.raises(MeshflowError, match="has been replaced"):
        await agent.run("refund 9", run_id=waiting.run_id, **chat)
    with pytest.raises(LookupError, match="no turn"):
        await agent.run("twice", replaces=edited.run_id, **chat)


async def test_a_handoff_goes_on_with_the_member_from_before_the_replaced_turn(chat):
    model = ScriptedModel(ToolCall("transfer_to_b"), "b", ToolCall("transfer_to_c"), "c", "again")
    team = Team([Agent(name, model=model) for name in "abc"], "handoff")
    await team.run("one", **chat)
    second = await team.run("two", **chat)
    assert (await team.run("two", replaces=second.run_id, **chat)).messages[-1].sender == "b"


async def test_a_retry_after_later_turns_does_not_make_the_calls_that_they_may_have(store, chat):
    agent = store.agent()
    async with agent.stream_chunks("ship 7", run_id="1", **chat) as stream:
        async for chunk in stream:
            if chunk.kind == "tool_call":
                break
    assert store.effects == []
    await agent.run("then ship 7", **chat)
    await agent.run("ship 7", run_id="1", **chat)
    assert store.effects == ["ship 7"] and await statuses(chat) == ["completed"] * 2


async def test_a_thread_outlives_its_runs_with_its_files(store, location):
    file = File(b"1,2", "text/csv", name="sums.csv")
    with Journal(location, ttl=0) as journal:
        chat = {"journal": journal, "thread": "t"}
        await store.agent().run("", files=[file], run_id="1", **chat)
        await store.agent().run("and?", **chat)
        assert await journal.runs() == [] and store.model.requests[-1][0].files == (file,)
        assert (await journal.threads())[0].title == "sums.csv"
        with pytest.raises(MeshflowError, match="expired"):
            await store.agent().run("", files=[file], run_id="1", **chat)


async def test_a_crew_and_its_files_resume_in_a_thread(store, chat):
    crew, file = Crew([Task("refund {n}", agent=store.agent())]), File(b"x", "text/plain")
    paused = await crew.kickoff({"n": 7}, files=[file], run_id="1", **chat)
    await chat["journal"].answer("1", paused.pending[0].id, True)
    await crew.kickoff({"n": 7}, files=[file], run_id="1", **chat)
    assert store.effects == ["refund 7"] and (await turns(chat))[0].messages[0].files == (file,)


async def test_a_turn_has_what_was_sent_to_it_read_or_not(store, chat):
    stream = store.agent().stream_chunks("hi", **chat)
    await stream.send("look_up 1", files=[File(b"x", "text/plain")])
    async with stream:
        await until(lambda: store.effects)
        await stream.send("late")
    (turn,) = await turns(chat)
    assert turn.messages[1].files and turn.unread == stream.result.unread == [
        Message("user", "late")
    ]


async def test_trim_pays_for_each_summary_once_whichever_process_has_the_turn(chat):
    async def talk(new_trim, **keywords):
        summarizer, history = scripted("summarizer", *[f"summary {n}" for n in range(40)]), []
        trim = Trim(400, summarizer=summarizer)
        for number in range(20):
            trim = Trim(400, summarizer=summarizer) if new_trim else trim
            agent = scripted("a", "y" * 100, middleware=[trim])
            given = keywords or {"history": history}
            history += (await agent.run(f"{number} {'x' * 100}", **given)).messages
        return [request.messages[-1].content for request in summarizer.model.requests]

    assert await talk(True, **chat) == (in_one_process := await talk(False))
    assert 2 < len(in_one_process) < 10


async def test_what_middleware_remembers_lasts_until_a_turn_is_forgotten(store, chat):
    seen = []

    class Count(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append(ctx.recall("count"))
            ctx.remember("count", (seen[-1] or 0) + 1)
            return await proceed(request, emit)

    agent = store.agent(middleware=[Count()])
    results = [await agent.run("a", **chat) for _ in range(3)]
    await agent.run("a", **chat | {"owner": "bob"})
    await agent.run("a")
    async with agent.stream_chunks("hold, ship 1", **chat) as stream:
        await store.until_waiting()
        await chat["journal"].forget(results[0].run_id)
        store.is_open = True
        await stream.wait()
    await agent.run("a", **chat)
    assert seen == [None, 1, 2, None, None, 3, 4, None]


async def test_threads_are_listed_in_pages_the_latest_first(store, journal):
    assert await journal.threads() == await journal.turns("t") == []
    for name in [*"abcde", "b"]:
        await store.agent().run(f"  about\r\n{name} " + "x" * 99, journal=journal, thread=name)
    first = await journal.threads("", limit=2)
    second = await journal.threads("", limit=2, before=first[-1])
    third = await journal.threads("", before=second[-1].updated)
    assert [info.id for info in (*first, *second, *third)] == list("bedca")
    assert (first[0].title, first[0].status) == ("about b " + "x" * 72, "completed")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"thread": " "}, "thread must be 1 to 200 printable"),
        ({"thread": "x" * 201}, "thread must be 1 to 200 printable"),
        ({"thread": 7}, "thread must be of type str"),
        ({"thread": "t", "journal": None}, "thread= needs a journal"),
        ({"thread": "t", "owner": None}, "owner must be of type str"),
        ({"thread": "t", "owner": "x" * 201}, "at most 200"),
        ({"thread": "t", "when_busy": "wait"}, "queue, interrupt, reject"),
        ({"run_id": "r", "replaces": "q"}, "need a `thread`"),
    ],
)
def test_bad_keywords_are_refused_at_once(keywords, cause):
    with Journal(":memory:") as journal, pytest.raises((TypeError, ValueError), match=cause):
        Agent("a").stream("go", **{"journal": journal} | keywords)
