"""Random trees of every kind of node, with random failures, delays, buffers and ways of leaving."""

from contextlib import suppress

import anyio
import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import MeshflowError, ToolCall
from meshflow._data.errors import describe
from tests.support import leaving
from tests.support.fakes import Witness, live_tasks, scripted
from tests.support.trees import Builder, Fault, trees

ENDS_A_NODE = ("node_end", "task_end", "node_cancelled", "error")
CLOSING = (*ENDS_A_NODE, "tool_result", "done")


@attrs.define
class Gauge:
    """Counts, at each chunk, how many are waiting for the reader."""

    buffer_size: int
    unread: list = attrs.field(factory=list)
    open_nodes: int = 0
    most_open: int = 0
    worst_excess: int = 0

    def sent(self, chunk):
        self.unread.append(chunk)
        self.open_nodes += chunk.kind in ("node_start", "task_start")
        self.most_open = max(self.most_open, self.open_nodes)
        self.open_nodes -= bool(chunk.node_id) and chunk.kind in ENDS_A_NODE
        waiting = sum(chunk.kind not in CLOSING for chunk in self.unread)
        self.worst_excess = max(self.worst_excess, waiting - self.buffer_size - self.most_open)

    def taken(self, chunk):
        assert self.unread.pop(0) is chunk  # in arrival order
        return chunk


async def read_to_the_end(open_stream, count, scoped):
    seen, stream = [], open_stream()
    async with leaving.form(stream, scoped):
        async for chunk in stream:
            seen.append(chunk)
            for _ in range(count % 7):
                await anyio.lowlevel.checkpoint()
    return seen, stream


async def check_run(tree, leave, count, scoped, buffer_size):
    builder, witness, gauge, before = Builder(), Witness(), Gauge(buffer_size), live_tasks()
    node = builder.build(tree)

    def open_stream():
        def on_chunk(chunk):
            gauge.sent(chunk)
            witness.hooks["on_chunk"](chunk)

        hooks = {**witness.hooks, "on_chunk": on_chunk}
        return node.stream_chunks("go", buffer_size=buffer_size, **hooks).map(gauge.taken)

    seen, stream = await leave(open_stream, count, scoped)
    assert witness.is_done or not scoped
    await witness.wait()
    assert builder.at_work == 0 and live_tasks() <= before

    status, (result,) = witness.check(), witness.results
    errors = [chunk for chunk in witness.chunks if chunk.is_error]
    failures = [chunk.content for chunk in errors if chunk.metadata["type"] != "Cancelled"]
    # A flow's own task group may hold several failures that no node has reported.
    faults = [int(fault) for failure in failures for fault in failure.split("; ")]
    assert len(faults) == len(set(faults))
    if failures:
        assert describe(result.error) == failures[0]
    assert status != "cancelled" or leave is not read_to_the_end
    assert status != "failed" or errors[0].content == describe(result.error)

    tokens = (chunk.content for chunk in witness.chunks if chunk.is_token)
    assert [token for token in tokens if token.startswith("#")] == builder.said_aloud
    assert result.usage.requests == builder.requests
    assert gauge.worst_excess <= 0
    rest = [] if stream is None else [chunk async for chunk in stream]
    assert seen + rest == witness.chunks[: count if stream is None else None]


WAYS = [read_to_the_end] * 3 + [
    leaving.break_and_drop,
    leaving.break_and_hold,
    leaving.call_cancel,
    leaving.call_aclose,
    leaving.stall_then_cancel,
]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=400)
@given(trees, st.sampled_from(WAYS), st.integers(1, 25), st.booleans(), st.sampled_from([1, 2, 64]))
def test_every_guarantee_holds(backend, tree, leave, count, scoped, buffer_size):
    anyio.run(check_run, tree, leave, count, scoped, buffer_size, backend=backend)


async def check_answer(tree, leave, count, scoped):
    builder, witness, before = Builder(), Witness(), live_tasks()
    node, seen = builder.build(tree), None
    with suppress(Fault, MeshflowError, ExceptionGroup):
        seen, _ = await leave(lambda: node.stream_answer("go", **witness.hooks), count, scoped)
    await witness.wait()
    assert builder.at_work == 0 and live_tasks() <= before
    status = witness.check()
    if leave is read_to_the_end:
        assert (seen is None) == (status == "failed")
        assert seen is None or "".join(seen) == witness.results[0].output


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=100)
@given(trees, st.sampled_from(WAYS), st.integers(1, 3), st.booleans())
def test_the_answer_of_any_tree_is_its_output(backend, tree, leave, count, scoped):
    anyio.run(check_answer, tree, leave, count, scoped, backend=backend)


async def check_values(tree, leave, count, scoped):
    builder, witness, before = Builder(), Witness(), live_tasks()
    node, seen = builder.build(tree), None
    replies = ToolCall(node.name, {"task": "x"}), ["[1", ", 2", "]"]
    agent = scripted("typed", *replies, tools=[node], output_type=list[int])
    with suppress(Fault, MeshflowError, ExceptionGroup):
        seen, _ = await leave(lambda: agent.stream_values("go", **witness.hooks), count, scoped)
    await witness.wait()
    assert builder.at_work == 0 and live_tasks() <= before
    status = witness.check()
    if leave is read_to_the_end:
        assert seen == (None if status == "failed" else [[1], [1, 2], [1, 2]])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=50)
@given(trees, st.sampled_from(WAYS), st.integers(1, 3), st.booleans())
def test_values_are_the_agents_own_above_any_tree(backend, tree, leave, count, scoped):
    anyio.run(check_values, tree, leave, count, scoped, backend=backend)
