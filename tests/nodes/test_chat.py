import pytest

from meshflow import GroupChat, GroupChatManager, Message, Team, ToolCall
from meshflow._nodes.chat import parts, view
from meshflow._nodes.choosing import named_in
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, Talker, Witness, echo, scripted
from tests.support.grammar import collect, outline

pytestmark = pytest.mark.anyio


def manager(agents="abc", *, model=None, **rules):
    members = [Talker().agent(a, 1) if isinstance(a, str) else a for a in agents]
    return GroupChatManager(GroupChat(members, **rules), model=model)


async def speakers(manager, task="go"):
    return "".join([message.sender async for message in manager.stream(task)])


def seen_by(agent):
    return [(message.role, message.content) for message in agent.model.requests[-1].messages]


async def test_each_member_sees_its_own_turns_as_its_own_and_the_others_by_name():
    a, b, c = scripted("a", "A1", "A2"), scripted("b", "B1"), scripted("c", "C1")
    stream = manager([a, b, c], max_turns=4).stream("go")
    turns = [(message.turn, message.sender, message.content) async for message in stream]

    assert turns == [(0, "a", "A1"), (1, "b", "B1"), (2, "c", "C1"), (3, "a", "A2")]
    assert seen_by(a) == [("user", "go"), ("assistant", "A1"), ("user", "b: B1\n\nc: C1")]
    assert seen_by(c) == [("user", "go\n\na: A1\n\nb: B1")]
    assert stream.result.output == "A2"
    assert [message.sender for message in stream.result.messages] == ["", "a", "b", "c", "a"]


async def test_a_chat_goes_on_from_its_own_messages():
    a, b = scripted("a", "A1", "A2"), scripted("b", "B1", "B2")
    chat = manager([a, b], max_turns=2)
    await chat.run("more", history=(await chat.run("go")).messages)
    assert seen_by(b)[:2] == [("user", "go\n\na: A1"), ("assistant", "B1")]


async def test_a_member_who_speaks_twice_is_asked_to_continue():
    a = scripted("a", "A1", "A2")
    await manager([a], max_turns=2).run("go")
    assert seen_by(a)[1:] == [("assistant", "A1"), ("user", "Continue.")]


async def test_a_view_that_has_grown_is_the_one_that_the_whole_chat_would_give():
    order = "abbacccabacb"
    history = [
        Message("user", "before"),
        Message("assistant", "", "a", [ToolCall("look", id="1")]),
        Message("tool", "found", "look", call_id="1"),
        Message("assistant", "A0", "a"),
    ]
    members = {name: scripted(name, *"1234") for name in "abc"}
    rules = {"max_turns": len(order), "speaker_selection": lambda turns, _: order[len(turns)]}
    result = await manager(members.values(), **rules).run("go", history=history)
    for turn, name in enumerate(order):
        so_far = [*history, parts.as_opening(result.messages[0]), *result.messages[1 : turn + 1]]
        whole = view.as_seen_among(set("abc") - {name}, so_far)
        assert list(members[name].model.requests.pop(0).messages) == whole


@pytest.mark.parametrize("selection", ["round_robin", "auto"])
async def test_a_turn_is_written_out_once_for_each_reader(selection, monkeypatch):
    written, attributed = [], view._attributed
    monkeypatch.setattr(view, "_attributed", lambda said: written.append(said) or attributed(said))
    model = ScriptedModel(*"abc" * 30)
    await manager(speaker_selection=selection, max_turns=90, model=model).run("go")
    assert 90 < len(written) <= 3 * 90


async def test_the_marks_on_what_members_see_stay_out_of_the_chats_messages():
    result = await manager(max_turns=4).run("go")
    assert not any(message.opaque for message in (*result.messages, *result.transcript))


async def test_a_team_is_one_member():
    pair = Team([scripted("x", "draft"), scripted("y", "final")], name="pair")
    witness = Witness()
    stream = manager([pair, echo("b")], max_turns=2).stream("go", **witness.hooks)
    turns = [(message.sender, message.content) async for message in stream]
    assert turns == [("pair", "final"), ("b", "go\n\npair: final")]
    assert outline(witness.chunks)[:-1] == [
        f"node_{e} {n}" for n in "xyb" for e in ("start", "end")
    ]


@pytest.mark.parametrize(
    ("reply", "ends"),
    [
        *((text, True) for text in ["TERMINATE", "Done. TERMINATE.\r\n", "**TERMINATE**!"]),
        ("_TERMINATE_", True),
        *((text, False) for text in ["TERMINATED", "EXTERMINATE", "DO_NOT_TERMINATE", ""]),
        *((text, False) for text in ["Say TERMINATE when done.", "It will terminate."]),
    ],
)  # fmt: skip
async def test_the_keyword_ends_a_chat_only_as_the_last_whole_word_of_a_reply(reply, ends):
    chat = manager([scripted("a", reply), "b"], max_turns=2)
    assert await speakers(chat, "When done, say TERMINATE") == ("a" if ends else "ab")


async def test_functions_choose_the_speaker_and_the_end():
    async def last_allowed(messages, agents):
        return agents[-1]

    async def three_turns(messages):
        return len(messages) == 3

    rules = {"allowed_transitions": {"c": ["a", "b"]}, "termination": three_turns}
    assert await speakers(manager(speaker_selection=last_allowed, **rules)) == "cbc"
    by_name = manager(speaker_selection=lambda m, a: "b", termination=lambda m: m[-1].turn == 1)
    assert await speakers(by_name) == "bb"
    with pytest.raises(ValueError, match="chose 'c', but must choose from a, b"):
        await manager(speaker_selection=lambda m, a: "c", **rules).run("go")


async def test_transitions_bind_every_way_of_choosing():
    a, b, c = (Talker().agent(name, 1) for name in "abc")
    assert await speakers(manager([a, b, c], allowed_transitions={a: [c], c: []})) == "ac"
    rules = {"speaker_selection": "random", "max_turns": 200}
    order = await speakers(manager(allowed_transitions={"a": ["b"]}, **rules))
    assert set(order) == set("abc") and "aa" not in order and "ac" not in order


async def test_auto_asks_quietly_retries_once_and_then_says_that_it_fell_back():
    model = ScriptedModel(" **C**\n", "nobody", "a", "dunno", "still no", name="selector")
    witness = Witness()
    stream = manager(speaker_selection="auto", max_turns=3, model=model).stream(
        "go", **witness.hooks
    )
    turns = [(message.sender, message.metadata["selected_by"]) async for message in stream]

    assert turns == [("c", "auto"), ("a", "auto"), ("b", "fallback")]
    assert "c: c0" in model.requests[1].messages[-1].content
    assert (
        {chunk.node_name for chunk in witness.chunks[:-1]}
        == set(stream.result.outputs)
        == set("abc")
    )
    assert stream.result.usage_by_model["selector"].requests == 5


async def test_an_error_from_the_selecting_model_fails_the_run():
    chat = manager(speaker_selection="auto", model=ScriptedModel("a", OSError("down")))
    chunks = await collect(chat.stream_chunks("go"))
    assert outline(chunks) == ["node_start a", "node_end a", "error a+b+c", "done a+b+c"]
    assert chunks[-1].metadata["status"] == "failed"


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        ("<think>editor or writer?</think>\n  Copy_Editor. ", "copy editor"),
        ("The editor has spoken, and so has the writer.\nNext: **Writer**", "writer"),
        ('{"next": "editor"}', "editor"),
        ("<think>maybe the editor", None),
        ("editor or writer", None),
        ("the writers", None),
        ("", None),
    ],
)
def test_a_choice_is_read_by_whole_names_without_the_reasoning(answer, name):
    assert named_in(answer, ["editor", "copy editor", "writer"]) == name


async def test_the_message_stream_raises_a_failure_after_the_turns_before_it():
    stream = manager(["a", scripted("b", OSError("down"))]).stream("go")
    assert (await anext(stream)).sender == "a"
    with pytest.raises(OSError, match="down"):
        await anext(stream)


async def test_a_turn_that_is_cut_off_is_kept_as_interrupted():
    async with manager(["a", scripted("b", ["so far", FOREVER])]).stream_chunks("go") as stream:
        async for chunk in stream:
            if chunk.content == "so far":
                break
    last = stream.result.messages[-1]
    assert (last.sender, last.content, last.interrupted) == ("b", "so far", True)


def test_mistakes_are_refused_at_construction():
    a, b = echo("a"), echo("b")
    for build, message in [
        (lambda: GroupChat([]), "at least one"),
        (lambda: GroupChat([a], max_turns=0), "max_turns"),
        (lambda: GroupChat([a], speaker_selection="vote"), "speaker_selection must be"),
        (lambda: GroupChat([a], termination=" "), "must not be blank"),
        (lambda: GroupChat([a], allowed_transitions={"a": ["z"]}), "'z', who is not"),
        (lambda: GroupChat([a], allowed_transitions={"a": "a"}), "must be a list"),
        (lambda: GroupChat([a, Team([b], name="a")]), "two different members"),
        (lambda: GroupChatManager([a]), "chat must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            build()


async def test_roles_alternate_across_repeated_turns_and_continued_chats():
    a = scripted("a", *"1234")
    chat = manager([a, "b"], max_turns=3, speaker_selection=lambda turns, _: "aab"[len(turns)])
    await chat.run("more", history=(await chat.run("go")).messages)
    assert [role for role, _ in seen_by(a)] == ["user", "assistant"] * 3 + ["user"]


def test_names_that_differ_only_in_punctuation_are_not_confused():
    assert named_in("**c++**.", ["C", "C++", "C#"]) == "C++"
    assert named_in("A B", ["a-b", "a_b"]) is None
