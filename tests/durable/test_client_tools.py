"""Tools whose result the run's owner gives."""

import pytest

from meshflow import Approve, Deny, Flow, MeshflowError, ToolCall, ToolContext, ToolError, tool
from meshflow.durable import RunChanged
from meshflow.middleware import Middleware, Redact
from tests.support.durable import asked
from tests.support.fakes import scripted

pytestmark = pytest.mark.anyio


def locate(precise: bool) -> str:
    """Says where the user is."""
    raise AssertionError("only the client runs this")


def guide(arguments='{"precise": true}', **settings):
    call = ToolCall("locate", arguments)
    return scripted("guide", call, "Near.", tools=[tool(locate, on_client=True)], **settings)


@pytest.mark.parametrize(
    ("answer", "content", "failed"),
    [
        ("Oslo", "Oslo", False),
        ("yes", "yes", False),
        (False, "false", False),
        ({"error": None}, '{"error":null}', False),
        (Deny("no signal"), "no signal", True),
        (Deny(), "the client did not run it", True),
    ],
)
async def test_the_call_waits_for_its_result(runs, answer, content, failed):
    paused = await runs.attempt(agent := guide())
    (call,), (announced,) = paused.pending, runs.of_kind("tool_call")
    assert announced.metadata["on_client"] and runs.chunks[-1].metadata["pending"][0]["on_client"]
    assert await runs.journal.waiting() == []
    assert (await runs.attempt(agent)).pending == paused.pending
    with pytest.raises(TypeError, match="takes its result"):
        await runs.answer(call, Approve())
    assert await runs.answer(call, answer) and not await runs.answer(call, "late")
    result = await runs.attempt(agent)
    assert (result.messages[2].content, result.messages[2].failed) == (content, failed)
    assert (await runs.attempt(agent)).messages == result.messages and asked(agent) == [2]


async def test_a_reader_can_answer_as_soon_as_it_sees_the_call_even_a_quiet_agents(stored):
    flow = Flow(lambda ctx, task: ctx.run(agent, task, quiet=True), name="flow")
    agent = guide()
    async with flow.stream_chunks("go", **stored.keywords) as stream:
        async for chunk in stream:
            if chunk.kind == "tool_call":
                assert await stored.journal.answer("r", chunk.metadata["call_id"], "Oslo")
    assert (await stored.attempt(flow)).output == "Near."


class Forbidding(Middleware):
    async def tool(self, ctx, call, proceed):
        raise ToolError("not allowed")


@pytest.mark.parametrize(
    "settings", [{"arguments": '{"precise": "true"}'}, {"middleware": [Forbidding()]}]
)
async def test_a_call_that_does_not_fit_or_that_a_guard_refuses_never_reaches_the_client(
    runs, settings
):
    result = await runs.attempt(guide(**settings))
    assert result.status == "completed" and result.messages[2].failed
    assert "on_client" not in runs.of_kind("tool_call")[0].metadata


async def test_a_deploy_cannot_run_on_the_server_what_the_client_was_asked_to(runs):
    await runs.attempt(guide())
    result = await runs.attempt(scripted("guide", tools=[locate]))
    assert isinstance(result.fatal_error, RunChanged)


async def test_a_later_turn_is_told_that_the_client_has_the_call_and_may_make_it_again(runs):
    chat = {"journal": runs.journal, "thread": "t"}
    await guide().stream_chunks("go", **chat).wait()
    result = await (later := guide()).stream_chunks("well?", **chat).wait()
    assert "the client was asked" in later.model.requests[0].messages[2].content
    assert [call.name for call in result.pending] == ["locate"]


async def test_without_a_journal_the_run_fails_and_says_why():
    with pytest.raises(MeshflowError, match="runs on the client, but the run has no journal="):
        await guide().run("go")


def test_settings_that_do_not_go_together():
    with pytest.raises(ValueError, match="on the client takes no"):
        tool(on_client=True, needs_approval=True)
    with pytest.raises(TypeError, match="runs on the server"):
        tool(scripted("a"), on_client=True)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("setting", ["on_client", "needs_approval"])
async def test_a_guard_above_masks_the_result_that_its_quiet_helper_sends(
    runs, setting, is_wrapped
):
    secret = tool(lambda: "SECRET-1", name="secret", **{setting: True})
    helper = scripted("helper", ToolCall("secret"), "ok", tools=[secret])

    @tool(name="helper", idempotent=True)
    async def wrapped(ctx: ToolContext, task: str):
        return (await ctx.run(helper, task)).output

    tools = [wrapped if is_wrapped else helper]
    top = scripted(
        "top", ToolCall("helper", {"task": "x"}), "done", tools=tools, middleware=[Redact("SECRET")]
    )
    (call,) = (await runs.attempt(top)).pending
    await runs.answer(call, "SECRET-1" if setting == "on_client" else True)
    for _ in range(2):
        assert (await runs.attempt(top)).output == "done" and "SECRET" not in repr(runs.chunks)
    assert helper.model.requests[1].messages[-1].content == "SECRET-1"
