"""Reasoning that a model writes into its text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow import Agent, GroupChat, GroupChatManager, Team
from meshflow.models import OpenAIChat
from meshflow.models._think import ThinkSplitter
from tests.models.test_sse import cut
from tests.models.wire import ENDING, MODELS, OPENING, TOKEN
from tests.support.server import Response, Server, answer


def joined(pieces, kind):
    return "".join(text for each, text in pieces if each == kind)


@pytest.mark.anyio
@pytest.mark.parametrize("protocol", MODELS)
async def test_thinking_streams_as_reasoning_and_does_not_reach_the_next_agent(protocol):
    tokens = map(TOKEN[protocol], ["\n<th", "ink>Hm", "m</", "think>", "\n\nYes", " <think>"])
    with Server(Response([OPENING[protocol], *tokens, ENDING[protocol]])) as server:
        team = Team([Agent(name) for name in "ab"])
        stream = team.stream("Hi", model=MODELS[protocol]("m", base_url=server.url))
        pieces = [(chunk.kind, chunk.content) async for chunk in stream if chunk.node_name == "a"]
    assert (joined(pieces, "reasoning"), joined(pieces, "token")) == ("Hmm", "Yes <think>")
    assert stream.result.output == "Yes <think>"
    assert "Hmm" not in str(server.requests[1].json)


@pytest.mark.anyio
async def test_a_keyword_in_thinking_does_not_end_a_chat():
    with Server(answer("<think>", "Not DONE yet.", "</think>", "More.")) as server:
        chat = GroupChat([Agent("a"), Agent("b")], max_turns=3, termination="DONE")
        await GroupChatManager(chat).run("Hi", model=OpenAIChat("m", base_url=server.url))
    assert len(server.requests) == 3


@pytest.mark.anyio
@pytest.mark.parametrize("tokens", [[" ", "<", "b>"], ["\n", "<thi"], ["<thinking>"]])
async def test_text_that_only_resembles_the_tag_keeps_its_tokens(tokens):
    with Server(answer(*tokens)) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url))
        assert [token async for token in agent.stream("Hi")] == tokens


PARTS = st.lists(st.sampled_from(["<think>", "</think>", "<", "</thi", "nk>", " ", "\n", "a"]))


@given(st.sampled_from(["", "<think>", " <think>"]), PARTS, st.lists(st.integers(0)))
def test_the_split_is_the_same_wherever_the_text_is_cut(opening, parts, points):
    text = opening + "".join(parts)
    reasoning, said = "", text
    if text.lstrip().startswith("<think>"):
        reasoning, _, said = text.lstrip().removeprefix("<think>").partition("</think>")
        reasoning, said = reasoning.lstrip(), said.lstrip()
    splitter = ThinkSplitter()
    pieces = [piece for part in cut(text, points) if part for piece in splitter.feed(part)]
    pieces += splitter.end()
    assert (joined(pieces, "reasoning"), joined(pieces, "text")) == (reasoning, said)
    assert all(text for _, text in pieces)
