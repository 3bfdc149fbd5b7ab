"""Against a real llama.cpp server, which others may be using at the same time."""

import os
import random

import anyio
import httpx2
import pytest

from meshflow import Agent, Crew, GroupChat, GroupChatManager, Task, Team
from meshflow.models import OpenAIChat

URL = os.environ.get("MESHFLOW_TEST_LLAMA_URL", "").strip().rstrip("/")

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        not URL, reason="set MESHFLOW_TEST_LLAMA_URL to a llama-server, without /v1"
    ),
]


def llama(max_tokens, **fields):
    """A model that writes exactly `max_tokens`."""
    fields = {"ignore_eos": True, **fields}
    return OpenAIChat("smollm2", base_url=f"{URL}/v1", max_tokens=max_tokens, extra_body=fields)


async def test_a_nested_team_streams_real_tokens_with_the_servers_own_counts():
    a, b, c = (Agent(name, model=llama(6)) for name in "abc")
    team = Team([Team([a, b], "parallel"), c])
    chunks = [chunk async for chunk in team.stream("Name a colour.")]

    ends = [chunk for chunk in chunks if chunk.kind == "node_end"]
    assert sorted(end.node_name for end in ends) == ["a", "b", "c"]
    for end in ends:
        tokens = [c.content for c in chunks if c.is_token and c.node_id == end.node_id]
        assert "".join(tokens) == end.content != ""
        assert end.metadata["finish_reason"] == "length"
    done = chunks[-1].metadata
    assert (done["status"], done["output_tokens"], done["estimated"]) == ("completed", 18, False)


async def test_a_break_stops_generation_on_the_server():
    cap, seed = 1500, random.randrange(2**31)  # the seed tells our slot from other people's

    async def our_slot():
        slots = (await client.get(f"{URL}/slots")).json()
        return next((slot for slot in slots if slot.get("params", {}).get("seed") == seed), None)

    async with httpx2.AsyncClient(timeout=60) as client:
        async for _ in Agent("a", model=llama(cap, seed=seed)).stream("Tell a long story."):
            slot = await our_slot()
            assert slot["is_processing"]
            break
        with anyio.fail_after(60):
            while slot and slot["is_processing"]:
                decoded = slot["next_token"][0]["n_decoded"]
                await anyio.sleep(0.02)
                slot = await our_slot()
    assert decoded < cap / 5


async def test_a_crew_counts_each_tasks_real_tokens():
    facts = Task("Name a fact about {topic}.", agent=Agent("researcher", model=llama(5)))
    poem = Task("Put it in verse.", agent=Agent("poet", model=llama(7)), context=[facts])
    stream = Crew([facts, poem], process="parallel").kickoff_stream({"topic": "bees"})
    ends = [chunk.metadata async for chunk in stream if chunk.kind == "task_end"]
    assert [(end["output_tokens"], end["estimated"]) for end in ends] == [(5, False), (7, False)]
    assert ends[1]["input_tokens"] > ends[0]["input_tokens"]


async def test_a_chat_takes_turns_that_the_model_hands_out():
    agents = [Agent(name, model=llama(6)) for name in ("optimist", "sceptic")]
    chat = GroupChat(agents, max_turns=3, speaker_selection="auto")
    # Under a schema, the server may spend all four tokens on a fence that it does not send.
    stream = GroupChatManager(chat, model=llama(4, response_format=None)).stream(
        "Is tea better than coffee?"
    )
    turns = [(message.turn, message.metadata["output_tokens"]) async for message in stream]
    assert turns == [(0, 6), (1, 6), (2, 6)]
    # Each turn takes one or two choices. `requests` would also count a request that is sent again
    # because the server had closed its connection.
    assert stream.result.usage.output_tokens - 3 * 6 in [4 * choices for choices in (3, 4, 5, 6)]


async def test_a_router_that_rambles_is_held_to_the_names():
    model = OpenAIChat("smollm2", base_url=f"{URL}/v1", max_tokens=20, temperature=0)
    team = Team([Agent(name) for name in ("router", "billing", "tech")], "route")
    result = await team.run("I was charged twice.", model=model)
    assert set(result.outputs) in ({"billing"}, {"tech"})
