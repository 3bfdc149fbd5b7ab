"""`Result.transcript`: a node's messages, with the deciding agent's tool calls."""

import pytest

from meshflow import Crew, Flow, GroupChat, GroupChatManager, Message, Result, Task, Team, ToolCall
from meshflow._data.notes import without_notes
from tests.support.fakes import FOREVER, scripted
from tests.support.grammar import check_history

pytestmark = pytest.mark.anyio


def booker(name, answer="Booked."):
    def book():
        return f"booked by {name}"

    return scripted(name, ["Wait.", ToolCall("book")], answer, tools=[book])


def passing_on(node):
    async def flow(ctx, task):
        return await ctx.run(node, task)

    return Flow(flow)


def tool_results(messages):
    return [message.content for message in messages if message.role == "tool"]


KNOWN_BEFOREHAND = {
    "sequential": lambda b: Team([booker("a"), b]),
    "route": lambda b: Team([scripted("router", "b"), booker("a"), b], "route"),
    "hierarchical": lambda b: Team([b, booker("a")], "hierarchical"),
    "crew": lambda b: Crew([Task("1", agent=booker("a")), Task("2", agent=Team([b]))]),
    "nested": lambda b: Team([booker("a"), Team([Team([b], "handoff")])]),
}
KNOWN_AFTERWARDS = {
    "race": lambda b: Team([scripted("a", FOREVER), b], "race"),
    "continue": lambda b: Team([b, scripted("a", ValueError())], on_error="continue"),
    "chat": lambda b: GroupChatManager(GroupChat([booker("a"), b], max_turns=2)),
    "flow": passing_on,
}
ALL = KNOWN_BEFOREHAND | KNOWN_AFTERWARDS


@pytest.mark.parametrize("around", ALL.values(), ids=ALL)
async def test_it_keeps_the_deciding_agents_calls_just_before_the_answer(around):
    result = await around(booker("b")).run("Book it")
    *before, call, outcome, answer = without_notes(result.transcript)
    assert [*before, answer] == result.messages
    assert (call.sender, call.content, outcome.content) == ("b", "Wait.", "booked by b")
    check_history(result.transcript)


@pytest.mark.parametrize("around", KNOWN_BEFOREHAND.values(), ids=KNOWN_BEFOREHAND)
@pytest.mark.parametrize("then", [FOREVER, ValueError()], ids=["stopped", "failed"])
async def test_a_booking_that_was_made_outlives_the_run(around, then):
    async with around(booker("b", ["Half", then])).stream_chunks("Book it") as stream:
        async for chunk in stream:
            if chunk.content == "Half" and then is FOREVER:
                break
    *_, note, so_far = stream.result.messages
    assert "booked by b" in note.content and (so_far.content, so_far.interrupted) == ("Half", True)
    assert stream.result.transcript[-1] == so_far
    assert tool_results(stream.result.transcript) == ["booked by b"]
    check_history(stream.result.transcript)


async def test_an_agents_is_its_messages_in_a_list_of_its_own():
    result = await booker("a").run("Book it")
    assert result.transcript == result.messages and result.transcript is not result.messages


async def test_a_reply_that_was_taken_back_is_not_kept():
    def book():
        return "booked"

    typed = scripted("a", ToolCall("book"), "oops", "1", tools=[book], output_type=int)
    result = await Team([typed]).run("go")
    assert [m.content for m in result.transcript] == ["go", "", "booked", "1"]


async def test_without_one_deciding_agent_every_call_is_a_note():
    async def own_words(ctx, task):
        await ctx.run(booker("c"), task)
        return "Fine."

    for node in (Team([booker("a"), booker("b")], "parallel"), Flow(own_words)):
        result = await node.run("go")
        task, *notes, answer = result.transcript
        assert result.messages == [task, answer] and len(notes) == len(result.outputs)
        assert all(f"booked by {name}" in str(notes) for name in result.outputs)


def test_a_result_made_by_hand_has_its_messages():
    messages = [Message("user", "Hi")]
    assert Result(status="completed", messages=messages).transcript == messages


async def test_in_a_chats_next_run_one_members_calls_are_text_to_the_others():
    a, b = scripted("a", "One", "Three"), scripted("b", ToolCall("look"), "Two", "Four")
    chat = GroupChatManager(GroupChat([a, b], max_turns=2))
    await chat.run("More", history=(await chat.run("go")).transcript)
    to_a, to_b = a.model.requests[-1].messages, b.model.requests[-1].messages
    assert [m.role for m in to_a] == ["user", "assistant", "user"]
    assert "b called look" in to_a[-1].content and any(m.role == "tool" for m in to_b)
