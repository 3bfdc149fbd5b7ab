"""`stream_answer` and `run_sync`."""

import threading

import anyio
import pytest

from meshflow import (
    Agent,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    ModelError,
    OutputError,
    Task,
    Team,
    ToolCall,
)
from meshflow.models import Fallback
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, scripted
from tests.support.grammar import collect


def other():
    return scripted("other", "Not this")


def flow_of(node):
    async def flow(ctx, task):
        return await ctx.run(node, task)

    return Flow(flow)


LIVE = {
    "agent": lambda a: a,
    "sequential": lambda a: Team([other(), a]),
    "route": lambda a: Team([scripted("router", "a"), other(), a], "route"),
    "hierarchical": lambda a: Team([a, other()], "hierarchical"),
    "handoff": lambda a: Team([scripted("b", ToolCall("transfer_to_a")), a], "handoff"),
    "crew": lambda a: Crew([Task("1", agent=other()), Task("2", agent=a)], process="parallel"),
    "nested": lambda a: Crew([Task("1", agent=Team([other(), Team([a], "handoff")]))]),
}
WHOLE = {
    "continue": lambda a: Team([other(), a], on_error="continue"),
    "crew that continues": lambda a: Crew([Task("1", agent=a)], on_error="continue"),
    "race": lambda a: Team([scripted("slow", ["No", FOREVER]), a], "race"),
    "chat": lambda a: GroupChatManager(GroupChat([other(), a], max_turns=2)),
    "flow": flow_of,
    "a sequence in a flow": lambda a: flow_of(Team([other(), a])),
}


async def answer_of(node):
    return [text async for text in node.stream_answer("go")]


async def who_answers(node):
    chunks = await collect(node.stream_chunks("go"))
    return [chunk.node_name for chunk in chunks if chunk.metadata.get("answers")]


@pytest.mark.anyio
@pytest.mark.parametrize("around", LIVE.values(), ids=LIVE)
async def test_where_structure_tells_who_answers_its_tokens_come_live(around):
    assert await answer_of(around(scripted("a", "The answer"))) == ["The", " answer"]
    assert (await who_answers(around(scripted("a", "The answer"))))[-1] == "a"
    async with around(scripted("a", ["The", FOREVER])).stream_answer("go") as stream:
        assert await anext(stream) == "The"
    assert stream.result.status == "cancelled"


@pytest.mark.anyio
@pytest.mark.parametrize("around", WHOLE.values(), ids=WHOLE)
async def test_elsewhere_it_comes_whole(around):
    assert await answer_of(around(scripted("a", "The answer"))) == ["The answer"]
    assert await who_answers(around(scripted("a", "The answer"))) == []


@pytest.mark.anyio
async def test_a_parallel_team_gives_its_labelled_output():
    team = Team([scripted("a", "A a"), scripted("b", "B b")], "parallel")
    assert await answer_of(team) == ["[a]\nA a\n\n[b]\nB b"]


@pytest.mark.anyio
async def test_text_before_a_call_is_shown_but_a_helpers_is_not():
    leader = scripted("a", ["Wait. ", ToolCall("other", {"task": "x"})], "Done.")
    assert await answer_of(Team([leader, other()], "hierarchical")) == ["Wait. ", "\n\nDone."]


@pytest.mark.anyio
async def test_text_that_may_be_taken_back_is_never_shown():
    def no_drafts(ctx, text):
        if "draft" in text:
            raise OutputError("no drafts")

    assert await answer_of(scripted("a", "A draft", "The end", validate=no_drafts)) == ["The end"]
    assert await answer_of(Team([scripted("a", "oops", "[1, 2]", output_type=list)])) == ["[1, 2]"]
    task = Task("1", agent=Team([scripted("a", "oops", "[1, 2]")]), output_type=list)
    assert await answer_of(Crew([task])) == ["[1, 2]"]


@pytest.mark.anyio
async def test_a_typed_member_answers_whole_after_one_that_spoke_live():
    a = scripted("a", ["Wait. ", ToolCall("transfer_to_b")])
    b = scripted("b", "oops", "[1, 2]", output_type=list)
    assert await answer_of(Team([a, b], "handoff")) == ["Wait. ", "\n\n[1, 2]"]


@pytest.mark.anyio
async def test_only_the_agent_that_is_shown_cannot_start_again():
    def flaky(name):
        models = ScriptedModel(["Half", ModelError("cut")]), ScriptedModel("Whole")
        return Agent(name, model=Fallback(*models, midstream=True))

    assert await answer_of(Team([flaky("a"), scripted("b", "B")])) == ["B"]
    stream = Team([flaky("a")]).stream_answer("go")
    assert await anext(stream) == "Half"
    with pytest.raises(ModelError, match="cut"):
        await anext(stream)


@pytest.mark.anyio
async def test_a_failure_is_raised_and_a_cancel_just_ends_it():
    with pytest.raises(KeyError):
        await answer_of(Team([scripted("a", KeyError()), other()]))
    stream = flow_of(scripted("a", ["Half", FOREVER])).stream_answer("go")
    async with stream:
        await anyio.wait_all_tasks_blocked()
        stream.cancel()
        assert [text async for text in stream] == []


def test_run_sync_needs_no_loop():
    ended = []

    async def on_end(result):
        ended.append(threading.current_thread())

    assert Team([scripted("a", "Hi")]).run_sync("go", on_end=on_end).output == "Hi"
    assert ended == [threading.current_thread()]
    with pytest.raises(KeyError) as raised:
        scripted("a", KeyError()).run_sync("go")
    assert raised.value.__context__ is None


@pytest.mark.anyio
async def test_run_sync_refuses_inside_a_loop_but_works_in_a_thread_beside_it():
    inner = scripted("inner", "one", "two")
    with pytest.raises(RuntimeError, match="would block the event loop"):
        inner.run_sync("go")
    assert (await anyio.to_thread.run_sync(inner.run_sync, "go")).output == "one"

    def ask():
        return inner.run_sync("go").output

    result = await scripted("a", ToolCall("ask"), "ok", tools=[ask]).run("go")
    assert result.messages[2].content == "two"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("first", "second"), [("Wait.", "Done."), ("Wait.\n", "Done."), ("Wait.\n", "\nDone.")]
)
async def test_one_blank_line_goes_between_replies(first, second):
    replies = [[first, ToolCall("none")], ToolCall("none"), [second]]
    front = scripted("front", [first, ToolCall("transfer_to_back")])
    for node in scripted("a", *replies), Team([front, scripted("back", [second])], "handoff"):
        assert "".join([text async for text in node.stream_answer("go")]) == "Wait.\n\nDone."
