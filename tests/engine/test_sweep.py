"""Every way of leaving, at every chunk, in both forms, on both backends."""

import asyncio
import gc
import signal
from functools import partial

import anyio
import pytest

from meshflow import Team, ToolCall
from meshflow.middleware import Redact
from tests.support.fakes import FOREVER, Talker, Witness, live_tasks, no_cycle_collector, scripted
from tests.support.leaving import WAYS, read, stop
from tests.support.scenarios import SCENARIOS

both_forms = pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
each_scenario = pytest.mark.parametrize(("build", "length"), SCENARIOS.values(), ids=SCENARIOS)


@pytest.fixture(autouse=True)
def _nothing_is_logged_or_left_to_warn(caplog):
    yield
    gc.collect()
    assert not caplog.get_records("call") and not caplog.records


@pytest.mark.anyio
@each_scenario
async def test_scenario_has_the_stated_length(build, length):
    witness = Witness()
    async with build(Talker()).stream_chunks("go", buffer_size=999, **witness.hooks):
        await anyio.wait_all_tasks_blocked()
        assert len(witness.chunks) == length


@pytest.mark.anyio
@pytest.mark.parametrize(
    "scoped",
    [pytest.param(True, id="scoped"), pytest.param(False, id="bare", marks=pytest.mark.slow)],
)
@each_scenario
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_stops_everything_and_loses_nothing(leave, build, length, scoped):
    for count in range(1, length + 1):
        await check_leaving(leave, build, count, scoped, buffer_size=(1, 64, 3)[count % 3])


async def check_leaving(leave, build, count, scoped, buffer_size):
    talker, witness, before = Talker(), Witness(), live_tasks()
    node = build(talker)
    with no_cycle_collector():
        seen, stream = await leave(
            lambda: node.stream_chunks("go", buffer_size=buffer_size, **witness.hooks),
            count,
            scoped,
        )
        assert witness.is_done or not scoped
        await witness.wait()
    assert talker.at_work == 0
    assert live_tasks() <= before
    assert witness.check() == "cancelled"
    assert "never" not in witness.results[0].outputs
    if stream is None:
        assert seen == witness.chunks[:count]
    else:
        assert seen + [chunk async for chunk in stream] == witness.chunks


def answers(talker, **options):
    first = scripted("a", ["Hm", ToolCall("transfer_to_b")])
    handoff = Team([first, talker.agent("b", then=FOREVER)], "handoff")
    return Team([talker.agent("c"), handoff]).stream_answer("go", **options)


def values(talker, **options):
    redact = Redact("a0", '{"a": "', longest=2)
    agent = talker.agent("a", 4, then=FOREVER, output_type=dict[str, str], middleware=[redact])
    return agent.stream_values("go", **options)


@pytest.mark.anyio
@both_forms
@pytest.mark.parametrize("open_stream", [answers, values])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_an_answer_or_its_values_stops_everything(leave, open_stream, scoped):
    for count in (1, 2, 3):
        talker, witness, before = Talker(), Witness(), live_tasks()
        with no_cycle_collector():
            await leave(partial(open_stream, talker, **witness.hooks), count, scoped)
            assert witness.is_done or not scoped
            await witness.wait()
        assert talker.at_work == 0 and live_tasks() <= before
        assert witness.check() == "cancelled"


@pytest.mark.anyio
@both_forms
@pytest.mark.parametrize("open_stream", [answers, values])
async def test_an_outer_timeout_stops_an_answer_or_its_values(open_stream, scoped):
    async def expire():
        scope.deadline = anyio.current_time() + 0.001  # the model never finishes

    talker, witness, before = Talker(), Witness(), live_tasks()
    with pytest.raises(TimeoutError), anyio.fail_after(None) as scope:
        await read(open_stream(talker, **witness.hooks), scoped, 3, [], expire)
    await witness.wait()
    assert talker.at_work == 0 and live_tasks() <= before
    assert witness.check() == "cancelled"


@each_scenario
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("leaves_first", [True, False])
@pytest.mark.parametrize("ticks", [0, 1, 2, 3, 6])
@pytest.mark.slow
def test_the_loop_ending_closes_the_run(backend, build, length, leaves_first, ticks):
    async def main(count, talker, witness, held):
        stream = build(talker).stream_chunks("go", **witness.hooks)
        if leaves_first:
            await read(stream, False, count, [], stop)
        else:
            held.append(stream)
            for _ in range(count):
                await anext(stream)
        for _ in range(ticks):  # so that the end lands at various points of the closing
            await anyio.lowlevel.checkpoint()

    for count in range(1, length + 1):
        talker, witness = Talker(), Witness()
        anyio.run(main, count, talker, witness, [], backend=backend)
        assert witness.check() == "cancelled"
        assert talker.at_work == 0


@each_scenario
def test_asyncio_ending_closes_a_scoped_run_in_a_background_task(build, length):
    async def main(count, talker, witness):
        async def carry_on():
            reached.set()

        reached = asyncio.Event()
        stream = build(talker).stream_chunks("go", **witness.hooks)
        reader = asyncio.create_task(read(stream, True, count, [], carry_on))
        await reached.wait()
        return reader

    for count in range(1, length + 1):
        talker, witness = Talker(), Witness()
        assert asyncio.run(main(count, talker, witness)).cancelled()
        assert witness.check() == "cancelled"
        assert talker.at_work == 0


@pytest.mark.slow
@both_forms
@each_scenario
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("lands_in", ["reader", "run"])
def test_ctrl_c_closes_the_run_and_is_raised(backend, build, length, scoped, lands_in):
    async def main(count, talker, witness):
        async def press():
            if lands_in == "reader":
                signal.raise_signal(signal.SIGINT)

        def on_chunk(chunk):
            witness.hooks["on_chunk"](chunk)
            if lands_in == "run" and len(witness.chunks) == count:
                signal.raise_signal(signal.SIGINT)

        stream = build(talker).stream_chunks("go", **{**witness.hooks, "on_chunk": on_chunk})
        await read(stream, scoped, count, [], press)

    for count in range(1, length + 1):
        talker, witness = Talker(), Witness()
        with pytest.raises(KeyboardInterrupt):
            anyio.run(main, count, talker, witness, backend=backend)
        assert witness.check() == "cancelled"
        assert talker.at_work == 0
