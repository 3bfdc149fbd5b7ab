"""Random trees with approvals, edits, background calls and messages, replayed and forked."""

import re
import zlib
from collections import Counter
from contextlib import suppress

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, Approve, RunEnded, ToolCall, tool
from meshflow._data.usage import NO_USAGE
from meshflow._steps.step import current_step
from meshflow.durable import Journal, Recording, RunChanged
from meshflow.models import Reply
from tests.support.durable import short_waits  # noqa: F401
from tests.support.fakes import Witness, live_tasks
from tests.support.trees import Builder, Fault, Pushing, delay, trees

BACKENDS = ("asyncio", "trio")


class Clerks(Builder):
    """Each agent calls one kind of tool, and then gives a reply that depends on its request."""

    def __init__(self):
        super().__init__()
        self.effects, self.asked_at = Counter(), set()
        self.is_predictable = True
        """Whether a live step does what the recorded one did, whatever the tasks' order."""
        self._beneath_a_guard = 0

    def guarded(self, *args):
        self.is_predictable = False
        self._beneath_a_guard += 1
        node = super().guarded(*args)
        self._beneath_a_guard -= 1
        return node

    def team(self, name, quiet, members, pattern, *rest):
        self.is_predictable &= pattern != "race"
        self.is_predictable &= pattern != "hierarchical" or "flow" not in repr(members)
        return super().team(name, quiet, members, pattern, *rest)

    def handoff(self, name, quiet, members):
        self.is_predictable &= "flow" not in repr(members)  # whose call gets its recorded result
        return super().handoff(name, quiet, members)

    def agent(self, name, quiet, tokens, ticks, fails, _):
        if self._beneath_a_guard:
            return super().agent(name, quiet, tokens, ticks, fails, False)
        self.is_predictable &= not (fails or tokens == 4)

        async def act(by: str, cents: int) -> str:
            self.effects[current_step().address] += 1
            await delay(ticks * 5)
            return f"paid {cents}"

        async def generate(request, emit):
            self.requests += 1
            self.asked_at.add(" / ".join(current_step().address))
            said = [re.sub(r"call_\w+", "", message.content) for message in request.messages]
            await delay(ticks)
            await emit(f"{name}:{zlib.crc32(repr(said).encode())}")
            if not any(m.tool_calls and m.sender == name for m in request.messages):
                return Reply(tool_calls=[ToolCall("act", {"by": name, "cents": ticks})])
            if fails:
                raise Fault(name)
            return Reply()

        options = {"needs_approval": ticks > 0, "editable": ticks > 0, "background": tokens == 4}
        return Agent(name, model=Pushing(generate), tools=[tool(act, **options)])


def verdict_on(call):
    return [None, True, Approve(call.args | {"cents": 7}), "too much"][call.args["cents"]]


async def record(node, journal, sends):
    """The run pauses for each approval. A message is sent at each chunk of a number in `sends`."""
    count = 0
    while True:
        async with node.stream_chunks("go", journal=journal, run_id="r", buffer_size=0) as stream:
            async for _ in stream:
                if (count := count + 1) in sends:
                    with suppress(RunEnded):
                        await stream.send(f"and {count}")
        if stream.result.status != "paused":
            return stream.result, await journal.export("r")
        for call in stream.result.pending:
            await journal.answer("r", call.id, verdict_on(call))


async def replay(recording, node, **options):
    witness, before = Witness(), live_tasks()
    with suppress(Exception):
        await recording.replay(node, **witness.hooks, **options)
    assert live_tasks() <= before
    witness.check()
    return witness.results[0]


async def deny(call):
    return False


def check_tree(tree, sends, backend, path):
    builder = Clerks()
    node = builder.build(tree)
    with Journal(":memory:") as journal:
        first, exported = anyio.run(record, node, journal, sends, backend=backend)
    exported.save(path)
    recording, effects, requests = Recording.load(path), builder.effects.copy(), builder.requests
    steps = recording.steps
    assert steps == exported.steps and len({step.address for step in steps}) == len(steps)
    assert sum((step.usage for step in steps), NO_USAGE) == first.total_usage

    for each in BACKENDS:
        result = anyio.run(replay, recording, node, backend=each)
        assert (builder.requests, builder.effects, result.usage) == (requests, effects, NO_USAGE)
        if first.status == "failed":
            assert isinstance(result.fatal_error, RunChanged | Fault)
            continue
        assert (result.status, result.output) == (first.status, first.output)
        assert (result.messages, result.unread) == (first.messages, first.unread)
        assert result.outputs == first.outputs and result.total_usage == first.total_usage

    for position, step in enumerate(steps):
        if step.started is None:
            continue
        builder.asked_at = set()

        async def fork(step=step):
            return await replay(recording, node, until=step.address, approve=deny)

        result = anyio.run(fork, backend=BACKENDS[position % 2])
        assert builder.effects == effects and not isinstance(result.fatal_error, RunChanged)
        replies = {each.address: each for each in steps if each.kind == "model"}
        live = {address for address, each in replies.items() if not ended_before(each, step)}
        assert builder.asked_at & replies.keys() <= live
        if builder.is_predictable and not sends and first.status != "failed":
            own = {address for address in live if replies[address].node_name.startswith("agent")}
            assert builder.asked_at == own
            assert result.usage.requests == sum(replies[each].usage.requests for each in live)
            assert (result.status, result.output) == (first.status, first.output)


def ended_before(step, other):
    return step.duration_s is not None and round(step.started + step.duration_s, 6) < other.started


sends = st.one_of(st.just(()), st.lists(st.integers(1, 30), min_size=1, max_size=2))


@settings(max_examples=30)
@given(trees, sends, st.sampled_from(BACKENDS))
def test_a_replay_does_nothing_and_a_fork_runs_only_its_later_steps(
    tmp_path_factory, tree, sends, backend
):
    check_tree(tree, sends, backend, tmp_path_factory.mktemp("recording") / "run.json")
