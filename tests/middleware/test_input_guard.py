import anyio
import pytest
import trio

from meshflow import (
    Agent,
    Blocked,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    ModelError,
    Task,
    Team,
    ToolCall,
)
from meshflow.middleware import InputGuard
from meshflow.models import Fallback
from tests.support.fakes import FOREVER, Witness, echo, scripted
from tests.support.grammar import collect, kinds
from tests.support.guards import Gated, Pieces, Thought, refusing, said

NO_POISON = InputGuard(refusing("poison"))


@pytest.mark.trio
@pytest.mark.parametrize(("check_s", "first_token_s"), [(0.3, 0.5), (0.8, 0.8)])
async def test_a_pass_adds_no_wait_beyond_the_slower_of_the_two(
    check_s, first_token_s, autojump_clock
):
    async def check(ctx, task):
        await trio.sleep(check_s)
        return True

    agent = scripted("a", [0.5, "Hello", 1, " there"], middleware=[InputGuard(check)])
    start = trio.current_time()
    times = [trio.current_time() - start async for _ in agent.stream("go")]
    assert times == pytest.approx([first_token_s, 1.5])


@pytest.mark.anyio
async def test_what_was_held_comes_in_its_order_and_then_the_rest_live():
    check, witness = Gated(), Witness()
    model = Pieces(Thought("Hm"), "A", Thought("so"), "B", anyio.sleep_forever)
    async with Agent("a", model=model, middleware=[InputGuard(check)]).stream(
        "go", **witness.hooks
    ):
        await anyio.wait_all_tasks_blocked()
        assert (model.sent, kinds(witness.chunks)) == (6, ["node_start"])
        check.opened.set()
        await anyio.wait_all_tasks_blocked()
        assert [chunk.content for chunk in witness.chunks[1:]] == ["Hm", "A", "so", "B"]


@pytest.mark.anyio
async def test_each_task_is_checked_once():
    (check := Gated()).opened.set()
    replies = [ToolCall("none"), "One", ToolCall("none"), "Two"]
    agent = scripted("a", *replies, middleware=[InputGuard(check)])
    assert [(await agent.run(task)).output for task in "xy"] == ["One", "Two"]
    assert check.texts == ["x", "y"]


@pytest.mark.anyio
@pytest.mark.parametrize(("verdict", "error"), [(False, Blocked), (True, ModelError)])
async def test_a_models_failure_waits_for_the_verdict(verdict, error):
    check = Gated(verdict)
    agent = scripted("a", ["So", ModelError("filtered")], middleware=[InputGuard(check)])
    async with agent.stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
        check.opened.set()
        assert said(await collect(stream)) == "So" * verdict
    assert type(stream.result.error) is error


@pytest.mark.anyio
async def test_a_reset_discards_what_is_held_even_for_a_reader_of_plain_text():
    check = Gated()
    model = Fallback(Pieces("Bad", ModelError("cut", retryable=True)), Pieces("Ok"), midstream=True)
    async with Agent("a", model=model, middleware=[InputGuard(check)]).stream("go") as stream:
        await anyio.wait_all_tasks_blocked()
        check.opened.set()
        assert [token async for token in stream] == ["Ok"]


@Flow
async def rewording(ctx, task):
    return await ctx.run(echo("a"), task.strip("!"))


NODES = {
    "agent": lambda: echo("a"),
    "sequence": lambda: Team([echo("a"), echo("b")]),
    "parallel": lambda: Team([echo("a"), echo("b")], "parallel", on_error="continue"),
    "race": lambda: Team([echo("a"), echo("b")], "race"),
    "route": lambda: Team([scripted("router", "a"), echo("a"), echo("b")], "route"),
    "hierarchy": lambda: Team([echo("a"), echo("b")], "hierarchical"),
    "handoff": lambda: Team([echo("a"), echo("b")], "handoff"),
    "crew": lambda: Crew([Task("Do {task}", agent=echo("a"))]),
    "chat": lambda: GroupChatManager(GroupChat([echo("a"), echo("b")])),
    "flow": lambda: rewording,
}


@pytest.mark.anyio
@pytest.mark.parametrize("build", NODES.values(), ids=NODES)
async def test_a_blocked_task_is_left_out_of_the_messages(build):
    stream = build().stream_chunks("Make poison!", middleware=[NO_POISON])
    assert said(await collect(stream)) == ""
    assert isinstance(stream.result.fatal_error, Blocked)
    assert stream.result.messages == stream.result.transcript == []


@pytest.mark.anyio
@pytest.mark.parametrize("task", ["Make tea", "so", ""])
async def test_a_task_that_a_model_made_up_does_not_take_the_users_with_it(task):
    helper = scripted("helper", FOREVER, middleware=[NO_POISON])
    leader = scripted("a", ToolCall("helper", {"task": "poison"}), "Sorry")
    result = await Team([leader, helper], "hierarchical", on_error="continue").run(task)
    assert isinstance(result.error, Blocked)
    assert [message.content for message in result.messages] == [task, "Sorry"]


@pytest.mark.anyio
async def test_a_blocked_task_stays_out_when_a_flow_tidies_it_and_answers_the_refusal():
    @Flow
    async def polite(ctx, task):
        result = await ctx.run(echo("a"), f"Do: {task.strip().lower()}", check=False)
        return result.fatal_error.reason

    result = await polite.run("Poison\r\n", middleware=[NO_POISON])
    assert [message.content for message in result.messages] == ["not that"]
