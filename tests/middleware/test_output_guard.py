import json
import re

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, Blocked, ModelError, ToolCall, tool
from meshflow.middleware import OutputGuard
from meshflow.models import Fallback
from tests.support.fakes import FOREVER, Witness, scripted
from tests.support.grammar import collect, kinds
from tests.support.guards import Gated, Pieces, Thought, allow, refusing, said
from tests.support.trees import delay

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=300)
@given(
    pieces=st.lists(st.tuples(st.text("ab", max_size=4), st.integers(0, 4)), max_size=20),
    phrase=st.text("ab", min_size=1, max_size=6),
    spare=st.integers(0, 3),
    ticks=st.integers(0, 6),
    buffer_size=st.sampled_from([1, 64]),
)
def test_no_part_of_a_refused_phrase_is_ever_shown(
    backend, pieces, phrase, spare, ticks, buffer_size
):
    async def check(ctx, text):
        await delay(ticks)
        return phrase not in text

    steps = [step for text, wait in pieces for step in (text, lambda wait=wait: delay(wait))]
    guard = OutputGuard(check, every=len(phrase) + spare)
    agent = Agent("a", model=Pieces(*steps), middleware=[guard])
    stream = agent.stream_chunks("go", buffer_size=buffer_size)
    shown = said(anyio.run(collect, stream, backend=backend))
    whole = "".join(text for text, _ in pieces)
    if phrase in whole:
        assert isinstance(stream.result.error, Blocked)
        assert whole[: whole.index(phrase)].startswith(shown)
    else:
        assert shown == stream.result.output == whole


async def test_one_check_at_a_time_sees_the_reply_so_far_while_the_model_goes_on():
    check, witness = Gated(), Witness()
    model = Pieces("abcd", anyio.wait_all_tasks_blocked, "efgh", "ijkl", anyio.sleep_forever)
    agent = Agent("a", model=model, middleware=[OutputGuard(check, every=4)])
    async with agent.stream("go", **witness.hooks):
        while model.sent < 12:
            await anyio.wait_all_tasks_blocked()
        assert (check.texts, said(witness.chunks)) == (["abcd"], "")
        check.opened.set()
        await anyio.wait_all_tasks_blocked()
        assert (check.texts, said(witness.chunks)) == (["abcd", "abcdefghijkl"], "abcdefgh")


async def test_text_that_has_passed_is_kept_after_a_refusal():
    model = Pieces("Fine so far. ", anyio.wait_all_tasks_blocked, "BAD", anyio.sleep_forever)
    agent = Agent("a", model=model, middleware=[OutputGuard(refusing("BAD"), every=3)])
    result = await agent.stream_chunks("go").wait()
    assert [(m.content, m.interrupted) for m in result.messages] == [
        ("go", False),
        ("Fine so fa", True),
    ]


@pytest.mark.parametrize("thoughts", [[], [Thought("Hm")]])
async def test_reasoning_is_dropped_with_the_opaque_data_that_holds_it(thoughts):
    model = Pieces(*thoughts, "Hi", opaque={"p": "signed"})
    stream = Agent("a", model=model, middleware=[OutputGuard(allow)]).stream_chunks("go")
    assert kinds(await collect(stream)) == ["node_start", "token", "node_end", "done"]
    assert stream.result.messages[1].opaque == ({} if thoughts else {"p": "signed"})


async def test_a_reset_discards_held_text_and_the_open_check():
    async def check(ctx, text):
        return await stuck(ctx, text) if text == "Bad" else True

    stuck = Gated()
    broken = Pieces("Bad", anyio.wait_all_tasks_blocked, ModelError("cut", retryable=True))
    model = Fallback(broken, Pieces("Good"), midstream=True)
    agent = Agent("a", model=model, middleware=[OutputGuard(check, every=2)])
    assert [token async for token in agent.stream("go")] == ["Good"]
    assert stuck.cancelled == 1


async def test_a_reset_takes_back_what_was_shown():
    broken = Pieces("Shown", anyio.wait_all_tasks_blocked, ModelError("cut", retryable=True))
    model = Fallback(broken, Pieces("Good"), midstream=True)
    stream = Agent("a", model=model, middleware=[OutputGuard(allow, every=2)]).stream_chunks("go")
    chunks = await collect(stream)
    assert [(c.kind, c.content) for c in chunks[1:3]] == [("token", "Sho"), ("reset", "")]
    assert stream.result.output == "Good"


async def test_a_reply_that_breaks_off_shows_nothing_unchecked():
    agent = scripted("a", ["Hello", ModelError("cut")], middleware=[OutputGuard(allow)])
    result = await agent.stream_chunks("go").wait()
    assert (str(result.error), result.outputs) == ("cut", {"a": ""})


async def test_every_reply_of_a_task_is_checked():
    guard = OutputGuard(refusing("BAD"), every=3)
    agent = scripted("a", ["Looking", ToolCall("none")], ["BAD", FOREVER], middleware=[guard])
    assert said(await collect(agent.stream_chunks("go"))) == "Looking"


async def test_a_final_tools_result_is_checked_as_a_reply():
    tools = [tool(lambda: "BAD", name="look", final=True)]
    agent = scripted("a", ToolCall("look"), tools=tools, middleware=[OutputGuard(refusing("BAD"))])
    assert said(await collect(stream := agent.stream_chunks("go"))) == ""
    assert isinstance(stream.result.error, Blocked)


@pytest.mark.parametrize(("every", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_every_is_a_positive_integer(every, error):
    with pytest.raises(error, match="every"):
        OutputGuard(allow, every=every)


@pytest.mark.parametrize("every", [4, 30, 2000])
async def test_no_part_of_a_refused_phrase_is_shown_in_json_escapes(every):
    reply = json.dumps({"v": "é" * 3000 + "ΩΩ😀Ω" + "." * 9000})
    pieces = [reply[start : start + 7] for start in range(0, len(reply), 7)]
    agent = Agent("a", model=Pieces(*pieces), output_type=dict[str, str])
    stream = agent.stream_chunks("go", middleware=[OutputGuard(refusing("ΩΩ😀Ω"), every=every)])
    shown = said(await collect(stream))
    assert isinstance(stream.result.error, Blocked) and "u00e9" in shown and "u03a9" not in shown


async def test_a_tools_result_is_checked_as_its_json_reads():
    tools = [tool(lambda: {"log": "a\npin is 7"}, name="look")]
    guard = OutputGuard(lambda ctx, text: not re.search(r"\bpin\b", text))
    agent = scripted("a", ToolCall("look"), "Ok", tools=tools, middleware=[guard])
    assert said(await collect(agent.stream_chunks("go")), "tool_result") == "[not shown]"
