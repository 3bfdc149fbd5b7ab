import asyncio
import contextlib
import dataclasses

import anyio
import pytest

from meshflow import Flow, MeshflowError, Message, Team
from tests.support.fakes import FOREVER, Talker, Witness, echo, scripted
from tests.support.grammar import collect, outline


@pytest.mark.anyio
async def test_a_flow_runs_nodes_with_its_own_history_deps_and_quiet_calls():
    a, judge = scripted("a", "one", "two"), scripted("judge", "secret")

    @Flow
    async def twice(ctx, task):
        """Asks twice."""
        first = await ctx.run(a, task + ctx.deps)
        verdict = await ctx.run(judge, first.output, quiet=True)
        return await ctx.run(a, verdict.output, history=[*ctx.history, *first.messages])

    stream = twice.stream("go", deps="!", history=[Message("user", "before")])
    chunks = await collect(stream)
    assert {chunk.node_name for chunk in chunks} == {"a", "twice"}
    assert [m.content for m in a.model.requests[1].messages] == ["before", "go!", "one", "secret"]
    assert (stream.result.output, stream.result.usage.requests) == ("two", 3)
    assert twice.description == "Asks twice."


@pytest.mark.anyio
async def test_published_state_is_a_json_snapshot():
    @dataclasses.dataclass
    class Progress:
        steps: list
        score: float = float("nan")

    @Flow
    async def flow(ctx, task):
        state = Progress([])
        for step in "ab":
            state.steps.append(step)
            await ctx.publish(state)
        await ctx.publish(object())

    first, second, error, _ = await collect(flow.stream("go"))
    assert first.metadata == {"state": {"steps": ["a"], "score": None}}
    assert second.metadata["state"]["steps"] == ["a", "b"]
    assert "state cannot be written as JSON" in error.content


@pytest.mark.anyio
async def test_publishers_wait_for_the_reader():
    @Flow
    async def flow(ctx, task):
        async with anyio.create_task_group() as tasks:
            for number in range(50):
                tasks.start_soon(ctx.publish, number)
        return "ok"

    witness = Witness()
    async with flow.stream("go", buffer_size=4, **witness.hooks) as stream:
        await anyio.wait_all_tasks_blocked()
        assert len(witness.chunks) == 4
        assert len(await collect(stream)) == 51


@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.anyio
async def test_an_unchecked_failure_is_returned_and_returning_it_fails_the_flow(quiet):
    error = OSError("down")

    @Flow
    async def flow(ctx, task):
        result = await ctx.run(scripted("a", error), task, check=False, quiet=quiet)
        assert (result.status, result.error) == ("failed", error)
        return result if task == "give up" else "plan b"

    assert (await flow.run("go")).status == ("completed" if quiet else "partial")
    stream = flow.stream("give up")
    assert sum(chunk.is_error for chunk in await collect(stream)) == 1
    assert (stream.result.status, stream.result.error) == ("failed", error)


@pytest.mark.anyio
async def test_a_failure_in_the_flows_own_task_group_is_reported_once_and_raised_as_itself():
    @Flow
    async def flow(ctx, task):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.run, scripted("slow", FOREVER), task)
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(ctx.run, scripted("broken", OSError("down")), task)

    chunks = await collect(flow.stream("go"))
    assert outline(chunks)[2:] == ["error broken", "node_cancelled slow", "done flow"]
    with pytest.raises(OSError, match="down"):
        await flow.run("go")


@pytest.mark.anyio
async def test_a_flows_own_exception_follows_the_nodes_that_it_brings_down():
    @Flow
    async def flow(ctx, task):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.run, scripted("slow", FOREVER), task)
            await anyio.wait_all_tasks_blocked()
            raise KeyError("mine")

    *_, cancelled, error, _ = await collect(Team([flow], name="outer").stream("go"))
    assert cancelled.kind == "node_cancelled"
    assert (error.node_id, error.node_name, error.metadata["type"]) == (0, "flow", "KeyError")


@pytest.mark.trio
async def test_the_flows_own_scope_stops_one_node_and_the_run_goes_on(autojump_clock):
    @Flow
    async def flow(ctx, task):
        with anyio.move_on_after(5):
            return await ctx.run(scripted("slow", ["so far", FOREVER]), task)
        return await ctx.run(echo("quick"), task)

    result = await flow.run("go")
    assert (result.status, result.outputs) == ("completed", {"slow": "so far", "quick": "go"})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
async def test_calls_that_gather_leaves_behind_are_stopped_with_the_flow():
    talker, contexts = Talker(), []

    @Flow
    async def flow(ctx, task):
        contexts.append(ctx)
        slow, broken = talker.agent("slow", then=FOREVER), talker.agent("broken", then=OSError())
        await asyncio.gather(ctx.run(slow, task), ctx.run(broken, task))

    chunks = await collect(flow.stream("go"))
    assert outline(chunks)[2:] == ["error broken", "node_cancelled slow", "done flow"]
    assert talker.at_work == 0
    with pytest.raises(RuntimeError, match="has ended"):
        await contexts[0].run(echo("late"), "go")


@pytest.mark.parametrize("through_context", [True, False])
@pytest.mark.anyio
async def test_runaway_nesting_stops_at_the_stated_depth(through_context):
    @Flow
    async def forever(ctx, task):
        return await (ctx.run(forever, task) if through_context else forever.run(task))

    with pytest.raises(MeshflowError, match="forever is nested more than 64 levels deep"):
        await forever.run("go")


@pytest.mark.anyio
async def test_a_function_of_the_wrong_shape_is_named():
    async def forgetful(ctx, task):
        pass

    async def generator(ctx, task):
        yield

    with pytest.raises(TypeError, match="forgetful must return a str or a Result, not NoneType"):
        await Flow(forgetful).run("go")
    with pytest.raises(TypeError, match="must be an `async def`"):
        await Flow(lambda ctx, task: "plain").run("go")
    with pytest.raises(TypeError, match="not yields"):
        Flow(generator)


@pytest.mark.anyio
async def test_runaway_nesting_that_branches_stops_too(monkeypatch):
    @Flow
    async def hydra(ctx, task):
        return await ctx.run(Team([hydra, hydra], "parallel"), task)

    monkeypatch.setattr("meshflow._engine.call.MAX_CALLS", 200)
    with pytest.raises(MeshflowError, match="more than 200 nodes"):
        await hydra.run("go")


@pytest.mark.anyio
async def test_a_failure_that_is_recovered_from_comes_before_what_follows_it():
    @Flow
    async def broken(ctx, task):
        raise KeyError

    @Flow
    async def flow(ctx, task):
        with contextlib.suppress(KeyError):
            await ctx.run(broken, task)
        await ctx.publish("recovered")
        return "ok"

    assert outline(await collect(flow.stream("go"))) == ["error broken", "state flow", "done flow"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_publisher_that_the_flow_leaves_behind_does_not_wait_for_ever():
    strays = []

    @Flow
    async def careless(ctx, task):
        strays.extend(asyncio.create_task(ctx.publish(n)) for n in range(3))
        await asyncio.sleep(0)
        return "ok"

    witness = Witness()
    async with careless.stream("go", buffer_size=1, **witness.hooks):
        await witness.wait()
    *_, last = await asyncio.gather(*strays, return_exceptions=True)
    assert "has ended" in str(last)
