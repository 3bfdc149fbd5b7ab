"""Backpressure, fairness and time limits."""

import collections
import math

import anyio
import pytest
import trio

from meshflow import RunTimeout, Team, ToolCall, tool
from tests.support.fakes import FOREVER, Talker, Witness, scripted
from tests.support.grammar import collect, outline


@pytest.mark.anyio
@pytest.mark.parametrize("buffer_size", [0, 1, 8, 64])
async def test_a_stalled_reader_holds_the_agents_back(buffer_size):
    talker, witness = Talker(), Witness()
    team = Team([talker.agent(name, math.inf, eager=True) for name in "abc"], "parallel")
    async with team.stream("go", buffer_size=buffer_size, **witness.hooks) as stream:
        for read in range(100):
            if read % 33 == 0:
                await anyio.wait_all_tasks_blocked()
            assert len(witness.chunks) - read <= buffer_size + 3
            await anext(stream)
    assert witness.check() == "cancelled"


@pytest.mark.anyio
@pytest.mark.parametrize("buffer_size", [64, 1_000_000])
async def test_an_agent_that_never_awaits_starves_nobody(buffer_size):
    talker = Talker()
    team = Team([talker.agent(name, math.inf, eager=True) for name in "ab"], "parallel")
    speakers = set()
    async with team.stream("go", buffer_size=buffer_size) as stream:
        for _ in range(1000):
            chunk = await anext(stream)
            speakers.add(chunk.is_token and chunk.node_name)
    assert {"a", "b"} <= speakers
    assert talker.tokens < 3000  # two agents' turns for each of the reader's


@pytest.mark.anyio
async def test_a_reader_with_a_backlog_starves_nobody():
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await anyio.lowlevel.checkpoint()

    async with Talker().agent("a", 1000, eager=True).stream("go", buffer_size=2000) as stream:
        await anyio.wait_all_tasks_blocked()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        assert len([token async for token in stream]) == 1000
        tasks.cancel_scope.cancel()
    assert turns >= 10


@pytest.mark.trio
async def test_a_token_is_delivered_as_it_arrives(autojump_clock):
    stream = scripted("a", ["x", 5, "y", 5, "z"]).stream("go")
    assert [trio.current_time() async for _ in stream] == [0, 5, 10]


@pytest.mark.trio
async def test_the_runs_timeout_counts_from_its_start(autojump_clock):
    team = Team([scripted("a", ["x", FOREVER]), scripted("b", FOREVER)], "parallel", name="team")
    stream = team.stream("go", timeout=30)
    await trio.sleep(100)
    chunks = await collect(stream)
    assert trio.current_time() == 130
    assert sorted(outline(chunks)[2:4]) == ["node_cancelled a", "node_cancelled b"]
    assert outline(chunks)[4:] == ["error team", "done team"]
    assert (chunks[-2].node_id, chunks[-2].metadata["type"]) == (0, "RunTimeout")
    assert (stream.result.status, stream.result.outputs["a"]) == ("failed", "x")


@pytest.mark.trio
async def test_timeouts_run_on_while_the_reader_is_stalled(autojump_clock):
    talker = Talker()
    async with talker.agent("a", math.inf).stream("go", timeout=30) as stream:
        await trio.sleep(31)
        assert talker.at_work == 0
        assert isinstance(stream.result.error, TimeoutError)


@pytest.mark.trio
async def test_an_agents_timeout_names_it_and_fails_only_it(autojump_clock):
    slow = scripted("slow", ["x", FOREVER], timeout=5)
    stream = Team([slow, scripted("b", [9, "y"])], "parallel", on_error="continue").stream("go")
    (error,) = [chunk for chunk in await collect(stream) if chunk.is_error]
    assert (error.node_name, error.content) == ("slow", "the agent slow timed out after 5 s")
    assert error.node_id and stream.result.status == "partial"


@pytest.mark.anyio
async def test_run_raises_its_timeout():
    with pytest.raises(RunTimeout, match="timed out"):
        await scripted("a", FOREVER).run("go", timeout=0.001)


@pytest.mark.trio
async def test_on_end_is_time_limited(autojump_clock):
    stream = scripted("a", "hi").stream_chunks("go", on_end=lambda _: anyio.sleep_forever())
    chunks = await collect(stream)
    assert trio.current_time() == 10
    assert (stream.result.status, chunks[-2].content) == ("failed", "on_end timed out after 10 s")


@pytest.mark.anyio
async def test_agents_that_outnumber_the_buffer_all_get_their_turns():
    talker = Talker()
    team = Team([talker.agent(f"a{n}", math.inf, eager=True) for n in range(30)], "parallel")
    counts = collections.Counter()
    async with team.stream("go", buffer_size=8) as stream:
        async for chunk in stream:
            counts[chunk.node_name] += chunk.is_token
            if counts.total() == 3000:
                break
    assert len(counts) == 30 and min(counts.values()) >= 10


@pytest.mark.anyio
async def test_after_a_stop_a_shielded_node_finishes_without_waiting_for_the_reader():
    helper = tool(Talker().agent("b", 100), shield=True)
    agent, witness = scripted("a", ToolCall("b", {"task": "x"}), tools=[helper]), Witness()
    async with agent.stream_chunks("go", buffer_size=4, **witness.hooks) as stream:
        await anyio.wait_all_tasks_blocked()
        assert len(witness.chunks) == 4
    assert witness.check() == "cancelled"
    assert sum([chunk.is_token async for chunk in stream]) == 100
