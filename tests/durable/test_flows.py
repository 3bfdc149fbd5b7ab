"""A Flow's plain code runs again in each attempt, and must find all else as it was."""

import datetime
import itertools
from contextlib import suppress

import anyio
import pytest

from meshflow import Flow, MeshflowError, ModelError, Team, ToolCall
from meshflow.durable import RunChanged
from tests.support.durable import asked, token
from tests.support.fakes import FOREVER, echo, prompt_of, scripted

both = pytest.mark.anyio
virtual = pytest.mark.trio


async def pause_and_finish(runs, fn):
    return await runs.approve_and_resume(Flow(fn), await runs.attempt(Flow(fn)))


@both
async def test_a_step_runs_once_and_gives_the_same_json_in_every_attempt(runs):
    numbers, seen = itertools.count(), []

    async def later(start):
        return (start, datetime.date(2026, 1, 2))

    async def flow(ctx, task):
        seen.append([await ctx.step(next, numbers), await ctx.step(later, 1)])
        await ctx.ask("Go on?")
        return f"plain code {next(numbers)}"

    assert (await pause_and_finish(runs, flow)).output == "plain code 1"
    assert (await runs.attempt(Flow(flow))).output == "plain code 1"
    assert seen == [[0, [1, "2026-01-02"]]] * 3


@both
async def test_without_a_journal_a_step_just_calls_and_ask_raises():
    async def flow(ctx, task):
        assert await ctx.step(divmod, 7, 2, key=1) == (3, 1)
        return await ctx.ask("Go on?")

    with pytest.raises(MeshflowError, match="cannot ask, since the run has no journal="):
        await Flow(flow).run("go")


@both
@pytest.mark.parametrize("answer", [None, False, "blue", {"seats": [1, 2]}])
async def test_ask_pauses_and_returns_any_json(stored, answer):
    async def flow(ctx, task):
        return repr(await ctx.ask("Which?"))

    (call,) = (await stored.attempt(Flow(flow))).pending
    assert (call.name, call.args) == ("ask", {"question": "Which?"})
    assert (await stored.attempt(Flow(flow))).pending == [call]
    assert await stored.answer(call, answer) and not await stored.answer(call, "other")
    assert (await stored.attempt(Flow(flow))).output == repr(answer)


@both
async def test_an_answer_is_not_given_to_another_question(runs):
    def asking(question):
        async def flow(ctx, task):
            return str(await ctx.ask(question))

        return Flow(flow)

    await runs.answer((await runs.attempt(asking("Refund 5?"))).pending[0])
    assert "a different question" in str((await runs.attempt(asking("Refund 5000?"))).fatal_error)


@both
async def test_calls_inside_a_step_are_a_part_of_it(runs):
    inner, outer = scripted("inner", "in"), scripted("outer", "out")

    async def flow(ctx, task):
        async def look():
            return (await ctx.run(inner, task)).output

        first = await ctx.step(look)
        second = await ctx.run(outer, task)
        await ctx.ask("Go on?")
        return first + second.output

    result = await pause_and_finish(runs, flow)
    assert result.output == "inout" and result.total_usage.requests == 2


@both
@pytest.mark.parametrize(
    ("keys", "words"),
    [([None], "needs a key="), ([1, "1"], "two calls with the key '1'"), ([()], "str or an int")],
)
async def test_a_missing_or_repeated_key_fails_the_first_attempt(runs, keys, words):
    async def flow(ctx, task):
        async with anyio.create_task_group() as tasks:
            for key in keys:
                tasks.start_soon(lambda key=key: ctx.run(echo("a"), task, key=key))
        return "over"

    assert words in str((await runs.attempt(Flow(flow))).fatal_error)


# The order of returns


def gathering(delays, orders, gate=None, before=lambda number: 0):
    agents = [scripted(f"a{n}", [delay, f"{n}"]) for n, delay in enumerate(delays)]

    async def flow(ctx, task):
        orders.append(order := [])

        async def one(number):
            await anyio.sleep(before(number))
            async with gate or anyio.Semaphore(1):
                order.append((await ctx.run(agents[number], task, key=number)).output)

        async with anyio.create_task_group() as tasks:
            for number in range(len(agents)):
                tasks.start_soon(one, number)
        await ctx.ask("Go on?")
        return "over"

    return flow


@virtual
async def test_calls_return_in_the_order_in_which_they_first_did(runs, autojump_clock):
    await pause_and_finish(runs, gathering([5, 3, 9, 1, 7, 2], orders := []))
    assert orders == [list("351042")] * 2


@virtual
async def test_a_call_that_starts_late_is_waited_for(runs, autojump_clock):
    await pause_and_finish(runs, gathering([60, 1], orders := [], before=lambda n: 30 * n))
    assert orders == [list("10")] * 2


@virtual
async def test_an_order_that_the_flows_semaphore_rules_out_is_given_up(runs, autojump_clock):
    orders = []
    flow = gathering(
        [1, 1, 1], orders, anyio.Semaphore(1), lambda n: n / 10 * (-1) ** len(orders) % 1
    )
    assert (await pause_and_finish(runs, flow)).total_usage.requests == 3
    assert orders[0] != orders[1] and sorted(orders[1]) == list("012")


@virtual
async def test_it_is_given_up_once_and_not_for_each_call(runs, autojump_clock):
    orders = []
    flow = gathering(
        [9] * 20, orders, anyio.Semaphore(1), lambda n: n / 99 * (-1) ** len(orders) % 1
    )
    paused, start = await runs.attempt(Flow(flow)), anyio.current_time()
    await runs.approve_and_resume(Flow(flow), paused)
    assert orders[0] == orders[1][:1] + orders[1][:0:-1] and anyio.current_time() - start < 15


@virtual
@pytest.mark.parametrize("pattern", ["parallel", "race"])
async def test_a_results_outputs_keep_their_order(runs, pattern, autojump_clock):
    members = [
        Team([scripted(n, ["Well", delay]), echo(f"{n}2")]) for n, delay in (("a", 9), ("b", 1))
    ]
    orders = []

    async def flow(ctx, task):
        orders.append(list((await ctx.run(Team(members, pattern), task)).outputs))
        return "over"

    for _ in range(10):
        await runs.attempt(Flow(flow))
    assert orders == orders[:1] * 10 and len(orders[0]) >= 3


# Pausing


@both
async def test_a_tool_that_uses_the_flows_context_cannot_pause(runs):
    async def flow(ctx, task):
        async def ask_user() -> str:
            return await ctx.ask("Which?", key=1)

        return await ctx.run(scripted("a", ToolCall("ask_user"), tools=[ask_user]), task)

    assert "cannot pause here" in str((await runs.attempt(Flow(flow))).fatal_error)


@virtual
async def test_a_flow_that_awaits_its_context_pauses_at_once(runs, outbox, autojump_clock):
    async def flow(ctx, task):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: ctx.step(str, key=1))
        return await ctx.run(outbox.clerk(), task, check=False)

    assert (await runs.attempt(Flow(flow))).status == "paused" and anyio.current_time() == 0


@virtual
async def test_a_flow_that_does_something_else_has_a_second_after_each_call(
    runs, outbox, autojump_clock
):
    steps = []

    async def flow(ctx, task):
        for seconds in (0.9, 0.9, 0.9, 5):
            await anyio.sleep(seconds)
            await ctx.step(steps.append, seconds)
        return "over"

    team = Team([Flow(flow), outbox.clerk()], "parallel")
    paused = await runs.attempt(team)
    assert steps == [0.9] * 3 and anyio.current_time() == pytest.approx(3.7)
    assert (await runs.approve_and_resume(team, paused)).status == "completed" and len(steps) == 4


@both
async def test_calls_in_a_finally_clause_run_at_each_pause_and_take_no_address(runs):
    log = []

    async def flow(ctx, task):
        try:
            await ctx.ask("One?")
            await ctx.step(log.append, "work")
            await ctx.ask("Two?")
            return "over"
        finally:
            with anyio.CancelScope(shield=True):
                log.append((await ctx.run(echo("cleaner"), "clean")).output)

    result = await runs.approve_and_resume(Flow(flow), await pause_and_finish(runs, flow))
    assert result.output == "over" and log == ["clean", "work", "clean", "clean"]
    assert result.total_usage.requests == 3


@both
async def test_so_do_those_of_a_flow_that_a_siblings_failure_cancels(runs):
    worker, started = scripted("worker", FOREVER, "One.", "Two."), anyio.Event()

    async def flow(ctx, task):
        try:
            started.set()
            await ctx.run(worker, "one")
            return await ctx.run(worker, "two")
        finally:
            with anyio.CancelScope(shield=True):
                await ctx.step(str, "clean")

    team = Team([Flow(flow), scripted("b", [*[0] * 20, ModelError("down")], "Back.")], "parallel")
    assert (await runs.attempt(team)).status == "failed"
    assert (await runs.attempt(team)).outputs["worker"] == "Two."


@both
async def test_calls_beneath_the_flows_own_shield_are_saved_as_usual(runs, outbox):
    sender = scripted("sender", ToolCall("send"), "Sent.", tools=[outbox.tool()])

    async def flow(ctx, task):
        with anyio.CancelScope(shield=True):
            await ctx.run(echo("first"), task)
            return await ctx.run(sender, task)

    assert (await runs.attempt(Flow(flow), stop_at=token("go"))).status == "cancelled"
    assert (await runs.attempt(Flow(flow))).output == "Sent." and outbox.sent == ["ann"]


@both
async def test_a_flow_that_swallows_the_pause_has_no_answer(runs):
    async def flow(ctx, task):
        with anyio.CancelScope(shield=True):
            with suppress(Exception):
                return await ctx.ask("Which?")
            return "gave up"

    paused = await runs.attempt(team := Team([Flow(flow), echo("next")]))
    await runs.answer(paused.pending[0], "blue")
    assert "blue" in (await runs.attempt(team)).output


# Timeouts and failures


@virtual
async def test_the_flows_own_timeout_happens_again_without_a_request(runs, outbox, autojump_clock):
    slow, clerk = scripted("slow", ["Well", FOREVER], "Quick now."), outbox.clerk()

    async def flow(ctx, task):
        with anyio.move_on_after(60):
            await anyio.sleep(10)
            return await ctx.run(slow, task)
        return await ctx.run(clerk, "instead")

    result = await pause_and_finish(runs, flow)
    assert result.outputs == {"slow": "Well", "clerk": "clerk is done"} and asked(slow) == [1]


@virtual
@pytest.mark.parametrize("failure", [None, ModelError("down")])
async def test_a_timeout_between_two_calls_comes_at_the_same_place(runs, failure, autojump_clock):
    writer, rounds = scripted("writer", *[[20, failure or "Draft."]] * 9), []

    async def flow(ctx, task):
        rounds.append(0)
        with anyio.move_on_after(90):
            while True:
                await ctx.run(writer, task, check=False)
                rounds[-1] += 1
                await anyio.sleep(30)
        return str(await ctx.ask("Publish?"))

    assert (await pause_and_finish(runs, flow)).output == "True"
    assert rounds == [2, 2] and asked(writer) == [2]


@virtual
async def test_one_that_ended_the_flow_starts_again(runs, autojump_clock):
    replies, log = iter(["no", "no", "ready"]), []

    async def poll():
        await anyio.sleep(20)
        return next(replies)

    async def flow(ctx, task):
        try:
            with anyio.fail_after(90):
                while await ctx.step(poll) != "ready":  # noqa: ASYNC110
                    await anyio.sleep(30)
        except TimeoutError:
            await ctx.step(log.append, "alert")
            raise
        return "over"

    assert [(await runs.attempt(Flow(flow))).output for _ in range(2)] == ["", "over"]


@virtual
async def test_suspend_does_not_wait_for_a_timeout_to_come_again(runs, autojump_clock):
    async def flow(ctx, task):
        with anyio.move_on_after(600):
            await ctx.run(scripted("slow", FOREVER), task)
        return str(await ctx.ask("Go on?"))

    await runs.answer((await runs.attempt(Flow(flow))).pending[0])
    async with Flow(flow).stream("go", **runs.keywords) as stream:
        await anyio.sleep(5)
        stream.suspend()
        assert (await stream.wait()).status == "paused" and anyio.current_time() == 605
    assert (await runs.attempt(Flow(flow))).output == "True"


@virtual
async def test_a_cancellation_that_does_not_come_again_is_a_change(runs, autojump_clock):
    limits = [5, None]

    async def flow(ctx, task):
        with anyio.move_on_after(limits.pop(0)):
            await ctx.run(scripted("slow", FOREVER), task)
        return await ctx.ask("Go on?")

    result = await pause_and_finish(runs, flow)
    assert isinstance(result.error, RunChanged) and "has not cancelled it" in str(result.error)


@both
async def test_a_race_of_the_flows_own_making_has_the_same_winner(runs):
    agents, winners = (
        [scripted("slow", FOREVER, "Quick now."), scripted("quick", [0, 0, "Won."])],
        [],
    )

    async def flow(ctx, task):
        async def compete(agent):
            winners.append((await ctx.run(agent, task, key=agent.name)).output)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for agent in agents:
                tasks.start_soon(compete, agent)
        await ctx.step(str)
        return await ctx.run(
            scripted("last", ["It", FOREVER] if len(winners) == 1 else "Over."), task
        )

    await runs.attempt(Flow(flow), stop_at=token("It"))
    assert (await runs.attempt(Flow(flow))).output == "Over." and winners == ["Won."] * 2


@both
async def test_a_failure_that_the_flow_caught_is_raised_in_it_again(runs):
    class Busy(Exception):
        pass

    primary, tries = scripted("primary", Busy("try later"), "Fine now."), []

    def reserve():
        tries.append(1)
        raise OSError("no seats")

    async def flow(ctx, task):
        try:
            return await ctx.run(primary, task)
        except Busy as busy:
            with pytest.raises(OSError, match="no seats"):
                await ctx.step(reserve)
            return f"{busy}: {await ctx.ask('What now?')}"

    result = await pause_and_finish(runs, flow)
    assert (result.output, asked(primary), tries) == ("try later: True", [1], [1])


@virtual
async def test_a_failure_at_the_very_end_of_a_quiet_second_is_no_stop(runs, autojump_clock):
    async def fail():
        await anyio.sleep(1)
        raise OSError("no seats")

    async def flow(ctx, task):
        for _ in range(30):  # trio runs the tasks that wake together in a random order
            with suppress(OSError):
                await ctx.step(fail)
        return str(await ctx.ask("What now?"))

    assert (await pause_and_finish(runs, flow)).output == "True"


async def plain(ctx, agent, log):
    return await ctx.run(agent, "x")


async def with_cleanup(ctx, agent, log):
    try:
        await ctx.run(agent, "x")
        return await ctx.run(echo("next"), "Back.")
    finally:
        await ctx.step(log.append, "clean")


async def with_an_alert_and_its_own_error(ctx, agent, log):
    try:
        return await ctx.run(agent, "x")
    except ModelError as error:
        await ctx.step(log.append, "alert")
        raise RuntimeError("gave up") from error


async def unchecked(ctx, agent, log):
    if (result := await ctx.run(agent, "x", check=False)).status == "failed":
        raise RuntimeError("gave up")
    return result


async def after_a_fallback(ctx, agent, log):
    with suppress(ModelError):
        return await ctx.run(scripted("primary", "Up." if log else ModelError("down")), "x")
    log.append("fell back")
    return await ctx.run(agent, "x")


async def with_a_deadline(ctx, agent, log):
    try:
        with anyio.fail_after(5):
            await ctx.run(scripted("slow", "Quick." if log else FOREVER), "x")
            with suppress(ModelError):
                await ctx.run(agent, "x")
            return await ctx.run(agent, "x")
    finally:
        await ctx.step(log.append, "clean")


async def with_a_slow_back_off(ctx, agent, log):
    with suppress(ModelError):
        return await ctx.run(agent, "x")
    await anyio.sleep(30)
    raise RuntimeError("gave up")


async def with_a_deadline_and_a_slow_cleanup(ctx, agent, log):
    try:
        with anyio.fail_after(5):
            return await ctx.run(scripted("slow", "Back." if log else FOREVER), "x")
    finally:
        log.append("clean")
        await anyio.sleep(30)


async def with_a_cleanup_in_each_task(ctx, agent, log):
    async def one(node):
        try:
            log.append((await ctx.run(node, "x", key=node.name)).output)
        finally:
            with anyio.CancelScope(shield=True):
                await ctx.step(str, key=f"release {node.name}")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(one, agent)
        tasks.start_soon(one, scripted("b", [5, "Late."]))
    return log[0]


async def with_a_status_for_each_outcome(ctx, agent, log):
    status = "Down."
    try:
        status = (await ctx.run(agent, "x")).output
    finally:
        status = await ctx.step(lambda: status)
    return status


@virtual
@pytest.mark.parametrize(
    "code",
    [
        plain,
        with_cleanup,
        with_an_alert_and_its_own_error,
        unchecked,
        after_a_fallback,
        with_a_deadline,
        with_a_slow_back_off,
        with_a_deadline_and_a_slow_cleanup,
        with_a_cleanup_in_each_task,
        with_a_status_for_each_outcome,
    ],
)
async def test_the_failure_that_ended_a_flow_is_tried_again(runs, code, autojump_clock):
    agent, log = scripted("a", ModelError("down"), "Back."), []
    flow = Flow(lambda ctx, task: code(ctx, agent, log), name="flow")
    assert (await runs.attempt(flow)).status == "failed"
    assert (await runs.attempt(flow)).output == "Back."


@both
async def test_a_failure_stays_if_the_flow_went_on_to_act(runs, outbox):
    first = scripted("first", ModelError("down"), "Back.")
    sender = scripted("sender", ToolCall("send"), "Sent.", tools=[outbox.tool()])

    async def flow(ctx, task):
        result = await ctx.run(first, task, check=False)
        await ctx.run(sender, result.status)
        return result

    for _ in range(2):
        assert (await runs.attempt(Flow(flow))).status == "failed"
    assert outbox.sent == ["ann"] and prompt_of(sender, 0) == "failed"


@both
async def test_a_step_that_cleans_up_runs_once_however_often_the_flow_fails(runs):
    agent, log = scripted("a", ModelError("down"), ModelError("down"), "Back."), []
    flow = Flow(lambda ctx, task: with_an_alert_and_its_own_error(ctx, agent, log), name="flow")
    assert [(await runs.attempt(flow)).output for _ in range(3)] == ["", "", "Back."]
    assert log == ["alert"]
