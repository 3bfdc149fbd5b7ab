"""Which failure ended a node, and which reply decided it."""

import pytest

from meshflow import Crew, Flow, GroupChat, GroupChatManager, RunTimeout, Task, Team, ToolCall
from meshflow.models import Reply
from tests.support.fakes import FOREVER, echo, scripted
from tests.support.grammar import collect

pytestmark = pytest.mark.anyio

TOLERATED, FATAL = OSError("tolerated"), KeyError("fatal")


def stumbles_then_fails():
    first = Team([scripted("a", TOLERATED), echo("b")], on_error="continue")
    return Team([first, scripted("c", FATAL)], name="member")


def returning(node, **options):
    async def flow(ctx, task):
        return await ctx.run(node, task, check=False, **options)

    return Flow(flow)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda node: node,
        returning,
        lambda node: Team([node], on_error="continue"),
        lambda node: Team([node], "parallel", on_error="continue"),
        lambda node: Team([node], "race"),
        lambda node: Crew([Task("{task}", agent=node)], on_error="continue"),
    ],
    ids=["itself", "flow", "sequential", "parallel", "race", "crew"],
)
async def test_the_fatal_failure_is_raised_and_not_one_that_was_tolerated_before_it(wrap):
    with pytest.raises(KeyError):
        await wrap(stumbles_then_fails()).run("go")
    stream = wrap(stumbles_then_fails()).stream_chunks("go")
    assert sum(chunk.is_error for chunk in await collect(stream)) == 2
    assert (stream.result.error, stream.result.fatal_error) == (TOLERATED, FATAL)


async def test_a_flow_that_returns_a_quiet_failed_result_fails_with_its_fatal_error():
    result = await returning(stumbles_then_fails(), quiet=True).stream("go").wait()
    assert (result.error, result.fatal_error) == (FATAL, FATAL)


async def test_a_leader_is_told_which_failure_ended_its_member():
    leader = scripted("leader", ToolCall("member", {"task": "x"}), "Sorry.")
    await Team([leader, stumbles_then_fails()], "hierarchical", on_error="continue").run("go")
    assert leader.model.requests[1].messages[-1].content == "member failed with KeyError"


async def test_only_a_failed_run_has_a_fatal_error():
    def team(last):
        return Team([scripted("a", TOLERATED), last], on_error="continue")

    assert (await team(echo("b")).run("go")).fatal_error is None
    stream = team(scripted("b", FOREVER)).stream("go", on_chunk=lambda _: stream.cancel())
    assert (await stream.wait()).fatal_error is None
    late = await team(scripted("b", FOREVER)).stream("go", timeout=0.01).wait()
    assert isinstance(late.fatal_error, RunTimeout) and late.finish_reason == ""


@pytest.mark.parametrize("quiet", [False, True])
async def test_a_quiet_call_keeps_its_failure_and_outputs_from_a_quiet_caller_too(quiet):
    @Flow
    async def inner(ctx, task):
        await ctx.run(scripted("judge", ["secret", TOLERATED]), task, quiet=True, check=False)
        return await ctx.run(echo("a"), task)

    @Flow
    async def outer(ctx, task):
        results.append(await ctx.run(inner, task, quiet=quiet))
        return ""

    results = []
    await outer.run("go")
    [result] = results
    assert (result.status, result.error, result.outputs) == ("completed", None, {"a": "go"})
    assert result.usage.requests == 2


def ending(name, reason, *before):
    return scripted(name, [*before, "text", Reply(finish_reason=reason)])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: ending("a", "length"), "length"),
        (lambda: Team([ending("a", "length"), ending("b", "stop")]), "stop"),
        (lambda: Team([ending("a", "stop"), ending("b", "content_filter")]), "content_filter"),
        (lambda: Team([ending("a", "stop"), ending("b", "stop")], "parallel"), "stop"),
        (
            lambda: Team(
                [ending("a", "stop"), ending("b", "length", 0, 0, 0), ending("c", "other")],
                "parallel",
            ),
            "length",
        ),
        (lambda: Team([ending("a", "stop", FOREVER), ending("b", "length")], "race"), "length"),
        (lambda: returning(ending("a", "length")), "length"),
        (lambda: Crew([Task("{task}", agent=Team([ending("a", "length")]))]), "length"),
        (lambda: GroupChatManager(GroupChat([ending("a", "length")], max_turns=1)), "length"),
    ],
)
async def test_finish_reason_is_that_of_the_deciding_reply(build, reason):
    assert (await build().run("go")).finish_reason == reason


async def test_a_reply_that_decides_nothing_does_not_set_the_finish_reason():
    @Flow
    async def flow(ctx, task):
        answer = await ctx.run(ending("a", "length"), task)
        await ctx.run(ending("b", "content_filter"), task)
        return answer if task == "result" else "my own words"

    assert (await flow.run("text")).finish_reason == "stop"
    chunks = await collect(Crew([Task("result", agent=flow)]).kickoff_stream())
    assert chunks[-2].metadata["finish_reason"] == "length"
