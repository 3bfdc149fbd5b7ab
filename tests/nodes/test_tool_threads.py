"""Plain functions as tools: how many threads they take, and whom they hold up."""

import functools
import threading

import anyio
import pytest

from meshflow import ToolCall, tool
from tests.support.fakes import echo, scripted

pytestmark = pytest.mark.anyio

PLACES = 3


@pytest.fixture(autouse=True)
async def _few_threads():
    """anyio's default is 40, and the tools' own limiters follow it."""
    threads = anyio.to_thread.current_default_thread_limiter()
    threads.total_tokens = PLACES
    yield
    threads.total_tokens = 40


async def results(fn, count, **options):
    agent = scripted("a", [ToolCall("work")] * count, "Done", tools=[fn])
    result = await agent.run("go", timeout=20, **options)
    return [message.content for message in result.messages if message.role == "tool"]


def decorated(fn):
    @functools.wraps(fn)
    def wrapper():
        return fn()

    return wrapper


@pytest.mark.parametrize("hide", [decorated, lambda fn: lambda: fn()], ids=["decorator", "lambda"])
async def test_a_coroutine_that_a_plain_function_returns_holds_no_thread(hide):
    arrived, everyone = [], anyio.Event()

    async def work():
        arrived.append(threading.current_thread())
        if len(arrived) == 3 * PLACES:
            everyone.set()
        await everyone.wait()
        return await anyio.to_thread.run_sync(str, "ok")

    assert await results(tool(hide(work), name="work"), 3 * PLACES) == ["ok"] * 3 * PLACES
    assert set(arrived) == {threading.current_thread()}


class Blocked:
    """A tool whose calls wait to be released."""

    def __init__(self):
        self.release, self.started = threading.Event(), threading.Semaphore(0)
        self.at_work, self.most_at_work = [], 0

    def work(self):
        self.at_work.append(1)
        self.most_at_work = max(self.most_at_work, len(self.at_work))
        self.started.release()
        assert self.release.wait(20)
        self.at_work.pop()
        return "ok"

    async def wait_for(self, count):
        for _ in range(count):
            own = anyio.CapacityLimiter(1)
            assert await anyio.to_thread.run_sync(self.started.acquire, True, 20, limiter=own)


async def test_busy_tools_leave_anyios_own_threads_free():
    blocked, billed = Blocked(), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(results, blocked.work, 2 * PLACES)
        await blocked.wait_for(PLACES)
        await echo("b").run("go", on_end=lambda r: anyio.to_thread.run_sync(billed.append, r))
        blocked.release.set()
    assert (len(billed), blocked.most_at_work) == (1, PLACES)


async def test_tools_that_fill_every_place_can_each_run_an_agent_with_a_plain_tool():
    full = threading.Barrier(PLACES, timeout=20)

    def at_depth(depth):
        def work():
            if depth == 2:
                full.wait()
            return anyio.from_thread.run(results, at_depth(depth - 1), PLACES)[0] if depth else "ok"

        return work

    assert await results(at_depth(2), PLACES) == ["ok"] * PLACES


async def test_an_abandoned_thread_keeps_its_place_until_it_ends():
    blocked = Blocked()
    hasty = tool(blocked.work, timeout=0.05, abandon_on_cancel=True)
    try:
        outcomes = await results(hasty, 5 * PLACES)
        assert all(outcome.startswith("timed out after 0.05 s") for outcome in outcomes)
        assert any("all 3 threads are still busy" in outcome for outcome in outcomes)
        assert blocked.most_at_work == PLACES
        async with anyio.create_task_group() as tasks:
            later = tasks.start_soon(results, blocked.work, 2 * PLACES)
            await anyio.wait_all_tasks_blocked()
            blocked.release.set()
    finally:
        blocked.release.set()
    assert (later.return_value, blocked.most_at_work) == (["ok"] * 2 * PLACES, PLACES)


async def test_a_wait_behind_calls_that_are_still_wanted_is_not_timed():
    blocked = Blocked()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(results, blocked.work, PLACES)
        await blocked.wait_for(PLACES)
        hasty = tool(lambda: "ok", name="work", timeout=0)
        async with scripted("b", ToolCall("work"), tools=[hasty]).stream("go") as stream:
            await anyio.wait_all_tasks_blocked()
        blocked.release.set()
    assert stream.result.messages[-1].content == "cancelled before it started"
