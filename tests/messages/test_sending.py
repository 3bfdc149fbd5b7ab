"""Messages to a run at work, with and without a journal."""

import anyio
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
    RunEnded,
    Task,
    Team,
    ToolCall,
    ToolContext,
    tool,
)
from meshflow.middleware import InputGuard, Middleware, Trim
from meshflow.models import Reply
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, scripted
from tests.support.grammar import check_grammar, check_history
from tests.support.steering import said_by_user, until

pytestmark = pytest.mark.anyio


async def steer(store, node, task, *texts, waiting=1, **options):
    """Send `texts` while the run waits at the store's gate. Returns its result and its chunks."""
    chunks = []
    async with node.stream_chunks(task, on_chunk=chunks.append, buffer_size=999, **options) as run:
        await store.until_waiting(waiting)
        for text in texts:
            await run.send(text)
        store.is_open = True
        result = await run.wait()
    check_grammar(chunks, result)
    check_history(result.transcript)
    return result, chunks


def readers(chunks):
    return [chunk.node_name for chunk in chunks if chunk.kind == "message"]


async def test_a_call_that_has_not_begun_is_withdrawn(store, keywords):
    result, chunks = await steer(store, store.agent(), "hold, ship 7", "no, ship 8", **keywords)
    assert store.effects == ["ship 8"] and result.unread == []
    assert [m.role[0] for m in result.messages] == list("uatuata")
    assert result.messages[3] == Message("user", "no, ship 8")
    assert result.messages[2].failed and "the user has said more" in result.messages[2].content
    assert [c.metadata.get("cause") for c in chunks if c.kind == "tool_result"] == [
        "withdrawn",
        None,
    ]
    (read,) = [chunk for chunk in chunks if chunk.kind == "message"]
    assert (read.content, read.metadata, read.node_id) == ("no, ship 8", {"number": 1}, 1)


async def test_a_call_at_work_finishes_and_the_next_of_its_reply_does_not_run(store, keywords):
    calls = [ToolCall("look_up", {"order": 7}), ToolCall("ship", {"order": 7})]
    options = {"model": ScriptedModel(calls, "Done."), **keywords}
    result, _ = await steer(store, store.agent(parallel_tools=False), "go", "stop", **options)
    assert store.effects == ["look_up 7"]
    assert [m.failed for m in result.messages if m.role == "tool"] == [False, True]


async def test_a_call_that_middleware_holds_up_has_not_begun(store, keywords):
    class Slow(Middleware):
        async def tool(self, ctx, call, proceed):
            await store.wait()
            return await proceed()

    await steer(store, store.agent(middleware=[Slow()]), "ship 7", "ship 8", **keywords)
    assert store.effects == ["ship 8"]


async def test_a_wait_for_an_approver_ends(store, keywords):
    async def approve(call):
        store.waiting += 1
        await anyio.sleep_forever()

    result, _ = await steer(store, store.agent(), "refund 7", "ship 8", approve=approve, **keywords)
    assert result.status == "completed" and store.effects == ["ship 8"]


async def test_an_answer_is_followed_by_another_and_only_that_is_validated(store, keywords):
    judged = []
    agent = store.agent(validate=lambda ctx, text: judged.append(text))
    result, _ = await steer(store, agent, "hold", "one", "two", **keywords)
    assert judged == [result.output] == ["So: hold | one | two"]
    assert [m.content for m in result.messages] == ["hold", "So: hold", "one", "two", result.output]


async def test_the_answer_alone_has_a_blank_line_between_two_replies(store):
    async with store.agent().stream_answer("hold") as stream:
        await store.until_waiting()
        await stream.send("more")
        store.is_open = True
        assert "".join([text async for text in stream]) == "So: hold\n\nSo: hold | more"


async def test_snapshots_start_again():
    agent = scripted("a", ['{"n": 1', 0.01, "}"], '{"n": 2}', output_type=dict[str, int])
    async with agent.stream_values("go") as stream:
        await anext(stream)
        await stream.send("two")
        assert [value async for value in stream][-2:] == [{"n": 2}] * 2


async def test_at_max_steps_the_answer_stands_and_the_message_is_handed_back(store, keywords):
    result, _ = await steer(store, store.agent(max_steps=1), "hold", "late", **keywords)
    assert (result.output, result.unread) == ("So: hold", [Message("user", "late")])
    assert said_by_user(result.messages) == ["hold"]


async def test_a_final_tools_result_is_followed_too(store, keywords):
    model = ScriptedModel(ToolCall("look_up", {"order": 7}), "Noted.")
    agent = Agent("a", model=model, tools=[tool(store.look_up, final=True)])
    result, _ = await steer(store, agent, "go", "thanks", **keywords)
    assert [m.content for m in result.messages[2:]] == ["found 7", "found 7", "thanks", "Noted."]


def trees(store):
    """For each: the node, how many agents wait at once, and who reads."""
    a, b = store.agent("a"), store.agent("b")
    delegates = [ToolCall("a", {"task": "hold"})], "Done."

    @Flow
    async def flow(ctx, task):
        first = await ctx.run(a, task)
        return await ctx.run(b, "go on", history=first.messages)

    async def consult(ctx: ToolContext) -> str:
        return (await ctx.run(a, "hold")).output

    handing = scripted("desk", ToolCall("transfer_to_a"))
    return {
        "sequential": (Team([a, b]), 1, "ab"),
        "parallel": (Team([a, b], "parallel"), 2, "ab"),
        "race": (Team([a, scripted("slow", FOREVER)], "race"), 1, "a"),
        "route": (Team([scripted("router", "a"), a, b], "route"), 1, "a"),
        "hierarchical": (Team([scripted("b", *delegates), a], "hierarchical"), 1, "ab"),
        "handoff": (Team([handing, a], "handoff"), 1, None),
        "crew": (Crew([Task("{task}", agent=a), Task("edit", agent=Team([b]))]), 1, "ab"),
        "chat": (GroupChatManager(GroupChat([a, b], max_turns=3)), 1, "aba"),
        "flow": (flow, 1, "ab"),
        "node as a tool": (scripted("b", *delegates, tools=[a]), 1, "ab"),
        "beneath a tool": (scripted("b", ToolCall("consult"), "Done.", tools=[consult]), 1, "ab"),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "sequential",
        "parallel",
        "race",
        "route",
        "hierarchical",
        "crew",
        "chat",
        "flow",
        "node as a tool",
        "beneath a tool",
    ],
)
async def test_every_agent_of_every_kind_of_node_reads_it_once(store, keywords, kind):
    node, waiting, expected = trees(store)[kind]
    result, chunks = await steer(store, node, "hold", "mind this", waiting=waiting, **keywords)
    assert sorted(readers(chunks)) == sorted(expected) and result.unread == []
    assert said_by_user(store.model.requests[-1]).count("mind this") == 1
    for messages in (result.messages, result.transcript):
        assert said_by_user(messages) == ["hold", "mind this"]
        assert messages[-1].role == "assistant"
    if keywords:  # a replay tells the same, and asks nothing
        asked, again = len(store.model.requests), []
        replay = await node.run("hold", on_chunk=again.append, **keywords)
        assert (replay.messages, replay.transcript) == (result.messages, result.transcript)
        assert len(store.model.requests) == asked and sorted(readers(again)) == sorted(expected)


async def test_a_handoff_keeps_a_message_from_before_a_members_first_reply(store, keywords):
    async def instructions(ctx):
        await store.wait()
        return ""

    second = scripted("second", ToolCall("transfer_to_third"), instructions=instructions)
    third = scripted("third", "Done.")
    team = Team([scripted("first", ToolCall("transfer_to_second")), second, third], "handoff")
    result, chunks = await steer(store, team, "go", "mind this", **keywords)
    assert readers(chunks) == ["second", "third"]
    for messages in (result.messages, third.model.requests[0].messages):
        assert said_by_user(messages) == ["go", "mind this"]


async def test_agents_that_middleware_runs_do_not_read(store):
    judge = scripted("judge", *["fine"] * 2)

    async def check(ctx, text):
        return bool(await ctx.run(judge, f"judge {text}"))

    await steer(store, store.agent(middleware=[InputGuard(check)]), "hold", "more")
    assert [said_by_user(r.messages) for r in judge.model.requests] == [
        ["judge hold"],
        ["judge more"],
    ]


def guard():
    return InputGuard(lambda ctx, text: "poem" not in text or "No poems.")


async def test_a_guard_drops_one_message_and_the_agent_goes_on(store, keywords):
    team = Team([store.agent("a", middleware=[guard()]), store.agent("b")])
    result, chunks = await steer(store, team, "hold", "a poem", "please", **keywords)
    assert (result.status, result.unread) == ("partial", [])
    assert [(c.content, c.node_id) for c in chunks if c.is_error] == [("No poems.", 0)]
    assert "poem" not in str([store.model.requests, result.transcript])
    assert said_by_user(result.messages) == ["hold", "please"]
    if keywords:
        replay = await team.run("hold", **keywords)
        assert (replay.status, replay.messages) == ("partial", result.messages)


async def test_if_all_the_news_is_dropped_the_first_answer_stands(store, keywords):
    agent = store.agent(middleware=[guard()])
    result, _ = await steer(store, agent, "hold", "a poem", **keywords)
    assert (result.output, len(store.model.requests)) == ("So: hold", 1)
    assert [m.content for m in result.messages] == ["hold", "So: hold"]
    if keywords:
        assert (await agent.run("hold", **keywords)).messages == result.messages


async def test_a_later_members_guard_checks_what_a_handoff_brings(store):
    look, transfer = ToolCall("look_up", {"order": 1}), ToolCall("transfer_to_guarded")
    desk = scripted("desk", look, transfer, tools=[store.look_up])
    guarded = scripted("guarded", "Hello.", middleware=[guard()])
    result, _ = await steer(store, Team([desk, guarded], "handoff"), "go", "a poem")
    assert "poem" not in str([guarded.model.requests, result.messages])


@pytest.mark.parametrize("pattern", ["sequential", "hierarchical"])
async def test_the_guard_of_the_first_agent_checks_for_the_others(store, keywords, pattern):
    calls = [ToolCall("clerk", {"task": "hold"})] * (pattern == "hierarchical")
    team = Team([scripted("first", *calls, "Ok.", middleware=[guard()]), store.agent()], pattern)
    result, _ = await steer(store, team, "hold", "a poem, and ship 7", **keywords)
    assert (result.status, result.unread, store.effects) == ("partial", [], [])
    assert "poem" not in str(store.model.requests)


async def test_the_guard_of_an_agent_that_was_a_tool_checks_for_no_other(store):
    calls = ToolCall("helper", {"task": "go"}), ToolCall("look_up", {"order": 1})
    helper = scripted("helper", "Ok.", middleware=[guard()])
    lead = scripted("lead", *calls, "Roses.", tools=[helper, store.look_up])
    result, _ = await steer(store, lead, "go", "a poem")
    assert (result.status, said_by_user(result.messages)) == ("completed", ["go", "a poem"])


async def test_messages_keep_their_order_if_the_deciding_agent_read_only_the_first(store, keywords):
    @Flow
    async def flow(ctx, task):
        draft = await ctx.run(store.agent("writer"), task)
        await stream.send("second")
        await ctx.run(store.agent("critic"), "check")
        return draft

    async with flow.stream("look_up 7", **keywords) as stream:
        await store.until_waiting()
        await stream.send("first")
        store.is_open = True
        result = await stream.wait()
    for messages in (result.messages, result.transcript):
        assert said_by_user(messages) == ["look_up 7", "first", "second"]


async def test_middleware_gets_each_as_new_once(store):
    seen = []

    class Watch(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append([len(ctx.new_messages), len(ctx.sent_messages)])
            with pytest.raises(ValueError, match="new_messages"):
                ctx.refuse(Message("user", "other"), "no")
            return await proceed(request, emit) if ctx.reply_number < 3 else Reply()

    result, _ = await steer(store, store.agent(middleware=[Watch()]), "hold", "ship 8")
    assert seen == [[0, 0], [1, 1], [0, 1]] and result.unread == []


async def test_trim_keeps_the_message_through_a_long_loop(store):
    calls = [["x" * 400, ToolCall("look_up", {"order": n})] for n in range(15)]
    model = ScriptedModel(*calls, "Done.")
    await steer(store, store.agent(middleware=[Trim(600)]), "go", "mind this", model=model)
    last = model.requests[-1].messages
    assert said_by_user(last) == ["go", "mind this"] and len(last) < 16


@pytest.mark.parametrize(
    "how", ["cancel", "fail", pytest.param("time out", marks=pytest.mark.slow)]
)
async def test_a_run_without_an_answer_hands_it_back(store, keywords, how):
    class Failing(Middleware):
        async def tool(self, ctx, call, proceed):
            await proceed()
            raise ValueError

    agent = store.agent(middleware=[Failing()], timeout=3 if how == "time out" else None)
    file = File(b"x", "text/plain")
    async with agent.stream_chunks("look_up 7", **keywords) as stream:
        await store.until_waiting()
        await stream.send("", files=[file])
        store.is_open = how == "fail"
        if how != "cancel":
            assert (await stream.wait()).status == "failed"
    assert stream.result.unread == [Message("user", files=[file])]
    assert said_by_user(stream.result.messages) == ["look_up 7"]


async def test_what_only_a_sub_agent_has_read_stays_in_a_stopped_runs_history(store, keywords):
    boss = scripted("boss", ToolCall("a", {"task": "hold"}), tools=[store.agent("a")])
    async with boss.stream_chunks("go", **keywords) as stream:
        await store.until_waiting()
        await stream.send("look_up 8")
        store.is_open = True
        async for chunk in stream:
            if chunk.kind == "message":
                break
    check_history(stream.result.messages)
    assert said_by_user(stream.result.messages) == ["go", "look_up 8"] and not stream.result.unread


async def test_bad_messages_are_refused_and_nothing_is_lost(store, keywords):
    late = []

    async def on_end(result):
        with pytest.raises(RunEnded):
            await stream.send("during on_end")
        late.append(len(result.unread))

    stream = store.agent().stream_chunks("look_up 7", on_end=on_end, **keywords)
    await stream.send("before the start, look_up 7")
    async with stream:
        await until(lambda: store.waiting)
        with pytest.raises(ValueError, match="blank"):
            await stream.send(" \n")
        with pytest.raises(TypeError, match="text"):
            await stream.send(None)
        for number in range(100):
            await stream.send(str(number))
        with pytest.raises(MeshflowError, match="100 unread"):
            await stream.send("one more")
    with pytest.raises(RunEnded):
        await stream.send("after the end")
    assert [m.content for m in stream.result.unread] == list(map(str, range(100))) and late == [100]
