"""What is reported when something goes wrong, and in which order."""

import asyncio

import anyio
import pytest

from meshflow import Agent, MeshflowError, Team
from meshflow.testing import FunctionModel
from tests.support.fakes import FOREVER, Talker, Witness, echo, scripted, stray_cancellation
from tests.support.grammar import collect, kinds, outline
from tests.support.leaving import form


def errors_of(chunks):
    return [chunk.content for chunk in chunks if chunk.is_error]


def untidy(name):
    """An agent that speaks, waits, and fails in its cleanup."""

    async def reply(request):
        try:
            yield "x"
            await anyio.sleep_forever()
        finally:
            raise OSError("cleanup")

    return Agent(name, model=FunctionModel(reply))


def failing_last(name):
    async def reply(request):
        await anyio.wait_all_tasks_blocked()
        raise ValueError("boom")
        yield

    return Agent(name, model=FunctionModel(reply))


@pytest.mark.anyio
@pytest.mark.parametrize("tokens", [0, 3])
async def test_what_was_produced_comes_before_the_error(tokens):
    error = ConnectionError()
    stream = Talker().agent("a", tokens, then=error, eager=True).stream_chunks("go")
    chunks = await collect(stream)
    assert kinds(chunks) == ["node_start", *["token"] * tokens, "error", "done"]
    assert chunks[-2].content == chunks[-2].metadata["type"] == "ConnectionError"
    assert chunks[-2].metadata["requests"] == 1
    assert stream.result.error is error


@pytest.mark.anyio
async def test_the_root_cause_is_raised_as_itself_from_any_depth():
    error = ConnectionError("boom")
    inner = Team([scripted("a", ExceptionGroup("", [error])), scripted("b", FOREVER)], "parallel")
    with pytest.raises(ConnectionError) as raised:
        await Team([inner, scripted("c", FOREVER)], "parallel").run("go")
    assert raised.value is error
    assert error.__context__ is None


@pytest.mark.anyio
async def test_real_multiple_failures_are_all_kept():
    stream = scripted("a", ExceptionGroup("", [OSError("x"), OSError("y")])).stream_chunks("go")
    assert errors_of(await collect(stream)) == ["x; y"]
    assert len(stream.result.error.exceptions) == 2


@pytest.mark.anyio
async def test_a_siblings_cleanup_does_not_mask_the_cause_or_lose_finished_work():
    stream = Team([untidy("b"), echo("c"), failing_last("a")], "parallel").stream("go")
    assert errors_of(await collect(stream)) == ["boom", "cleanup"]
    assert stream.result.outputs == {"a": "", "b": "x", "c": "go"}
    assert (stream.result.status, str(stream.result.error)) == ("failed", "boom")


@pytest.mark.anyio
async def test_cleanup_does_not_mask_a_cancel():
    stream = untidy("a").stream_chunks("go", on_chunk=lambda c: c.is_token and stream.cancel())
    assert errors_of(await collect(stream)) == ["cancelled", "cleanup"]
    assert stream.result.status == "cancelled"


@pytest.mark.trio
async def test_cleanup_does_not_mask_a_timeout(autojump_clock):
    stream = Team([untidy("a")], "parallel").stream("go", timeout=1)
    assert errors_of(await collect(stream)) == ["the run of a timed out after 1 s", "cleanup"]
    assert isinstance(stream.result.error, TimeoutError)


@pytest.mark.anyio
async def test_leaving_on_an_error_chunk_leaves_the_run_failed():
    team = Team([failing_last("a"), Talker().agent("b", then=FOREVER)], "parallel")
    async with team.stream("go") as stream:
        async for chunk in stream:
            if chunk.is_error:
                break
    assert stream.result.status == "failed"


@pytest.mark.anyio
async def test_a_model_that_swallows_the_cancel_has_not_completed():
    async def reply(request):
        yield "x"
        try:
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class():
            return

    witness = Witness()
    async with Agent("a", model=FunctionModel(reply)).stream("go", **witness.hooks):
        await anyio.wait_all_tasks_blocked()
    assert witness.check() == "cancelled"
    assert "node_cancelled" in kinds(witness.chunks)


@pytest.mark.anyio
async def test_a_cancellation_that_nobody_asked_for_fails_its_node():
    stray = await stray_cancellation()
    team = Team([scripted("a", stray), echo("b")], "parallel", on_error="continue")
    stream = team.stream("go")
    chunks = await collect(stream)
    assert outline(chunks).count("error a") == 1
    assert "nobody cancelled it" in errors_of(chunks)[0]
    assert stream.result.status == "partial"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("pattern", ["sequential", "parallel"])
async def test_a_task_that_cancels_itself_fails_the_run(pattern):
    async def reply(request):
        asyncio.current_task().cancel()
        await anyio.sleep_forever()
        yield

    with pytest.raises(MeshflowError, match="nobody cancelled it"):
        await Team([Agent("a", model=FunctionModel(reply)), echo("b")], pattern).run("go")


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["node_start", "token", "node_end", "done"])
async def test_an_exception_from_on_chunk_fails_the_run_once(kind):
    def on_chunk(chunk):
        if chunk.kind == kind:
            raise OSError("disk full")

    stream = Team([echo("a"), echo("b")]).stream("go", on_chunk=on_chunk)
    assert errors_of(await collect(stream)) == ["disk full"]
    assert stream.result.status == "failed"


@pytest.mark.anyio
async def test_an_exception_from_on_end_fails_the_run_but_keeps_its_text():
    async def on_end(result):
        raise OSError("disk full")

    stream = echo("a").stream_chunks("go", on_end=on_end)
    assert errors_of(await collect(stream)) == ["disk full"]
    assert (stream.result.status, stream.result.outputs) == ("failed", {"a": "go"})


@pytest.mark.anyio
@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
async def test_an_interrupt_inside_the_run_reaches_the_reader(interrupt, scoped):
    talker, witness = Talker(), Witness()
    team = Team([talker.agent("a", then=interrupt()), talker.agent("b", then=FOREVER)], "parallel")
    with pytest.raises(interrupt):
        async with form(team.stream("go", **witness.hooks), scoped) as stream:
            await stream.wait()
    assert (witness.check(), talker.at_work) == ("cancelled", 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_inside_the_run_ends_the_program_if_the_reader_never_returns(backend):
    async def main():
        stream = scripted("a", ["x", 0, 0, KeyboardInterrupt()]).stream("go")
        await anext(stream)
        await anyio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        anyio.run(main, backend=backend)


@pytest.mark.anyio
async def test_stop_async_iteration_from_a_model_is_not_the_end_of_the_stream():
    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        await anext(scripted("a", StopAsyncIteration()).stream("go"))


@pytest.mark.anyio
async def test_cleanup_does_not_mask_a_cancel_after_a_tolerated_failure():
    team = Team([scripted("a", OSError("boom")), untidy("b")], on_error="continue")
    stream = team.stream("go", on_chunk=lambda chunk: chunk.is_token and stream.cancel())
    assert errors_of(await collect(stream)) == ["boom", "cancelled", "cleanup"]
    assert stream.result.status == "cancelled"


@pytest.mark.trio
async def test_leaving_during_the_cleanup_does_not_hide_a_timeout(autojump_clock):
    async def reply(request):
        try:
            yield "x"
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(5)

    async with Agent("a", model=FunctionModel(reply)).stream("go", timeout=1) as stream:
        await anyio.sleep(2)
    assert isinstance(stream.result.error, TimeoutError)
