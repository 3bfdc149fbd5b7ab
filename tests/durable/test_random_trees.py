"""Random trees that are stopped, suspended and paused at random, and resumed on either backend."""

import zlib
from collections import Counter

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, ToolCall, ToolContext, tool
from meshflow._data.usage import NO_USAGE
from meshflow._steps.step import current_step
from meshflow.durable import Journal
from meshflow.models import Reply
from tests.support.durable import short_waits  # noqa: F401
from tests.support.fakes import Witness, live_tasks
from tests.support.trees import Builder, Fault, Pushing, delay, trees


class Workers(Builder):
    """Each agent uses a tool, and then gives a reply that depends on its whole request."""

    def __init__(self):
        super().__init__()
        self.replies, self.effects, self.approved = Counter(), Counter(), set()
        self._beneath_a_guard = 0

    def guarded(self, *args):
        self._beneath_a_guard += 1  # where a reply is saved only once it has passed
        node = super().guarded(*args)
        self._beneath_a_guard -= 1
        return node

    def agent(self, name, quiet, tokens, ticks, fails, fails_in_cleanup):
        if self._beneath_a_guard:
            return super().agent(name, quiet, tokens, ticks, fails, False)

        async def act(ctx: ToolContext) -> str:
            assert ticks % 2 == 0 or ctx.call_id in self.approved
            self.effects[current_step().address, ctx.call_id] += 1
            await delay(ticks)
            return "acted"

        async def generate(request, emit):
            self.requests += 1
            asked = tuple(message.content for message in request.messages)
            for _ in range(tokens):
                await delay(ticks)
                await emit(f"{name}:{zlib.crc32(repr(asked).encode())} ")
            is_last = request.messages[-1].role == "tool"
            if fails and is_last:
                raise Fault(name)
            self.replies[current_step().address, asked] += 1
            return Reply(tool_calls=[] if is_last else [ToolCall("act", id="call_0")])

        return Agent(
            name, model=Pushing(generate), tools=[tool(act, needs_approval=ticks % 2 == 1)]
        )


async def attempt(builder, node, journal, way, count):
    witness, before = Witness(), live_tasks()
    stream = node.stream_chunks("go", journal=journal, run_id="r", buffer_size=2, **witness.hooks)
    async with stream:
        async for chunk in stream:
            if way == "answer" and chunk.metadata.get("needs_approval"):
                builder.approved.add(chunk.metadata["call_id"])
                await journal.answer("r", chunk.metadata["call_id"], True)
            if (count := count - 1) == 0 and way in ("cancel", "suspend"):
                getattr(stream, way)()
    assert live_tasks() <= before
    witness.check()
    for call in stream.result.pending[: None if way == "finish" else 1]:
        builder.approved.add(call.id)
        assert await journal.answer("r", call.id, True)
    return stream.result, witness.chunks


def shown(chunks):
    kinds = ("node_end", "task_end", "tool_call", "tool_result")
    return Counter((c.kind, c.node_name, c.content) for c in chunks if c.kind in kinds)


def check_resumes(tree, stops, location):
    builder, results = Workers(), []
    node = builder.build(tree)
    with Journal(location) as journal:

        def go(backend, way="finish", count=0):
            result, chunks = anyio.run(attempt, builder, node, journal, way, count, backend=backend)
            results.append(result)
            return result, chunks

        for stop in stops:
            go(*stop)
        while (last := go(stops[0][0]))[0].status == "paused":
            assert last[0].pending and len(results) < 200
        (result, chunks), requests = last, builder.requests
        assert result.status != "cancelled"
        assert result.status != "failed" or "Run" not in type(result.fatal_error).__name__
        if result.status != "failed":
            again, replayed = go(stops[-1][0])
            assert builder.requests == requests
            assert (again.status, again.output) == (result.status, result.output)
            assert (
                again.messages == result.messages and again.outputs.keys() == result.outputs.keys()
            )
            assert shown(replayed) == shown(chunks)
            assert all(chunk.metadata["replayed"] for chunk in replayed if chunk.is_token)
    assert set(builder.effects.values()) <= {1} and set(builder.replies.values()) <= {1}
    total = results[-1].total_usage
    assert sum((each.usage for each in results), NO_USAGE) == total
    assert total.requests == builder.requests


stops = st.lists(
    st.tuples(
        st.sampled_from(["asyncio", "trio"]),
        st.sampled_from(["cancel", "suspend", "answer", "read"]),
        st.integers(1, 25),
    ),
    min_size=1,
    max_size=4,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(trees, stops)
def test_nothing_is_done_twice_and_usage_adds_up(tree, stops):
    check_resumes(tree, stops, ":memory:")


@pytest.mark.slow
@settings(max_examples=25)
@given(trees, stops)
def test_the_same_holds_when_writes_take_time(tmp_path_factory, tree, stops):
    check_resumes(tree, stops, tmp_path_factory.mktemp("journal") / "runs.db")
