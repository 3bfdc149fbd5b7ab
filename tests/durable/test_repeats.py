"""A resume does nothing twice, and gives no other result."""

import asyncio
import dataclasses
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import pydantic
import pytest

from meshflow import (
    Agent,
    Budget,
    BudgetExceeded,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    Task,
    Team,
    ToolCall,
    ToolContext,
    Usage,
    tool,
)
from meshflow.durable import RunChanged, RunTaken
from meshflow.middleware import Middleware
from tests.serve.shop import Play
from tests.support.durable import token
from tests.support.fakes import FOREVER, echo, scripted

pytestmark = pytest.mark.anyio

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def agent(name, *replies, **settings):

    return Agent(name, model=Play(*replies), **settings)


def refunder(outbox, name="refunder"):
    return agent(name, ToolCall("send"), "Refunded.", tools=[outbox.send])


def then_asking(work):
    async def flow(ctx, task):
        await work(ctx)
        await ctx.ask("Go on?", key="question")
        return "over"

    return Flow(flow)


async def deploy(runs, old, new):
    """Pause with the `old` node, and resume with the `new` one."""
    return await runs.approve_and_resume(new, await runs.attempt(old))


def is_changed(result):
    return isinstance(result.fatal_error, RunChanged)


# An owner that has been replaced


def replace_owner(runs):
    """As another process does once the lease has lapsed."""
    sql = "UPDATE meshflow_runs SET leased_until = 0"
    runs.journal._database.transact(lambda tx: tx.execute(sql))


@pytest.mark.parametrize("effect", ["step", "idempotent tool"])
async def test_an_owner_that_was_replaced_starts_nothing_and_reports_the_whole_run(runs, effect):
    charges, attempts = [], []

    async def freeze_once():
        attempts.append(None)
        if len(attempts) == 2:
            replace_owner(runs)
            attempts.append(await node.run("go", **runs.keywords))

    @tool(idempotent=True)
    def charge():
        if len(attempts) == 1:
            raise ConnectionError
        charges.append(900)

    cashier = agent("cashier", ToolCall("charge"), "Paid.", tools=[charge])

    @Flow
    async def node(ctx, task):
        await ctx.run(echo("first"), task)
        await freeze_once()
        await (ctx.step(charge_once) if effect == "step" else ctx.run(cashier, task))
        return await ctx.run(echo("last"), task)

    def charge_once():
        if len(attempts) == 1:
            raise ConnectionError
        charges.append(900)

    assert (await runs.attempt(node)).status == "failed"
    thawed, successor = await runs.attempt(node), attempts[-1]
    assert charges == [900] and isinstance(thawed.fatal_error, RunTaken)
    assert (thawed.run_id, thawed.total_usage) == ("r", successor.total_usage)
    assert thawed.messages == successor.transcript


# The order of returns


@on_asyncio
@pytest.mark.parametrize("delay", [0, 0.01], ids=["at once", "after a sleep"])
@pytest.mark.parametrize("fast", ["klm", "sas"])
async def test_asyncio_wait_has_the_same_winner_in_a_resume(runs, fast, delay):
    booked, seen, has_booked = [], [], anyio.Event()

    async def after_booking(ctx):
        await has_booked.wait()
        return ""

    def book(name):
        booked.append(name)
        has_booked.set()

    async def race(ctx):
        airlines = {
            n: echo(n, instructions="" if n == fast else after_booking) for n in ("klm", "sas")
        }
        tasks = {n: asyncio.ensure_future(ctx.run(a, "Fare?", key=n)) for n, a in airlines.items()}
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        if delay:
            await anyio.sleep(delay)
        seen.append(done := [name for name, task in tasks.items() if task.done()])
        await ctx.step(book, done[0], key=f"book {done[0]}")
        await asyncio.gather(*tasks.values())

    assert (await deploy(runs, *[then_asking(race)] * 2)).status == "completed"
    assert (booked, seen) == ([fast], [[fast]] * 2)


@pytest.mark.trio
async def test_a_call_that_a_deploy_inserts_does_not_undo_the_order(runs, autojump_clock):
    orders, added = [], []

    @Flow
    async def flow(ctx, task):
        for key in added:
            await ctx.run(echo("auditor"), task, key=key)
        orders.append(order := [])

        async def one(number):
            order.append(
                (await ctx.run(agent("a", [9 - number, f"{number}"]), task, key=number)).output
            )

        async with anyio.create_task_group() as tasks:
            for number in range(6):
                tasks.start_soon(one, number)
        return await ctx.ask("Go on?")

    for _ in range(3):
        await runs.attempt(flow)
        added[:] = ["audit"]
    assert orders == [list("543210")] * 3


# A step's arguments


@dataclasses.dataclass
class Payee:
    name: str

    def pay(self):
        return self.name


def capturing(ctx, pay, name):
    payee = Payee(name)

    async def charge():
        pay(payee)

    return ctx.step(charge)


STEPS = {
    "nested function": capturing,
    "method": lambda ctx, pay, name: ctx.step(lambda get: pay(get()), Payee(name).pay),
    "text": lambda ctx, pay, name: ctx.step(pay, name),
    "nested": lambda ctx, pay, name: ctx.step(pay, {"to": [name], "via": object()}),
    "set": lambda ctx, pay, name: ctx.step(pay, {name, "bank"}),
    "dataclass": lambda ctx, pay, name: ctx.step(pay, Payee(name)),
    "partial": lambda ctx, pay, name: ctx.step(partial(pay, name)),
    "lambda": lambda ctx, pay, name: ctx.step(lambda: pay(name)),
    "thread": lambda ctx, pay, name: ctx.step(anyio.to_thread.run_sync, pay, name),
}


def paying(names, paid, step):
    async def work(ctx):
        for name in names:
            await step(ctx, paid.append, name)

    return then_asking(work)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "later", [["cy", "ann", "bob"], ["bob"], ["ann"], ["ann", "bob"]], ids="+".join
)
@pytest.mark.slow
async def test_a_loop_over_a_list_that_has_changed_pays_nobody_wrongly(runs, step, later):
    paid = []
    result = await deploy(runs, paying(["ann", "bob"], paid, step), paying(later, paid, step))
    assert len(paid) == 2 and is_changed(result) == (later != ["ann", "bob"])


@pytest.mark.trio
async def test_with_keys_the_list_may_change_and_so_may_the_arguments(runs, autojump_clock):
    paid = []

    async def step(ctx, pay, name):
        await ctx.step(time.time, key=f"time of {name}")
        await ctx.step(lambda who, token: pay(who), name, uuid.uuid4().hex, key=name)

    result = await deploy(
        runs, paying(["ann", "bob"], paid, step), paying(["cy", "bob"], paid, step)
    )
    assert (result.status, paid) == ("completed", ["ann", "bob", "cy"])


async def test_clients_deps_and_cycles_among_the_arguments_do_not_count(runs):
    @dataclasses.dataclass
    class Client:
        token: str
        lock: object

    async def work(ctx):
        (cycle := []).append(cycle)
        await ctx.step(lambda *_: None, Client(uuid.uuid4().hex, threading.Lock()), ctx.deps, cycle)

    paused = await runs.attempt(then_asking(work), deps={"token": "old"})
    result = await runs.approve_and_resume(then_asking(work), paused, deps={"token": "new"})
    assert result.status == "completed"


async def test_what_a_step_does_to_its_own_arguments_is_no_change(runs):
    async def work(ctx):
        cache, count = {}, 0

        def fetch(url, cache):
            nonlocal count
            cache[url], count = "page", count + 1

        for url in "ab":
            await ctx.step(fetch, url, cache)
        await ctx.step(len, cache)
        await ctx.step(len, ctx.deps["ledger"])

    paused = await runs.attempt(then_asking(work), deps={"ledger": []})
    result = await runs.approve_and_resume(then_asking(work), paused, deps={"ledger": [1]})
    assert result.status == "completed"


async def test_a_step_that_is_inserted_is_told_apart_by_the_function_that_it_is_given(runs):
    done = []

    def check_fraud():
        done.append("check")

    def charge():
        done.append("charge")

    def running(*functions):
        async def work(ctx):
            for fn in functions:
                await ctx.step(anyio.to_thread.run_sync, fn)

        return then_asking(work)

    result = await deploy(runs, running(charge), running(check_fraud, charge))
    assert is_changed(result) and "different arguments" in str(result.fatal_error)
    assert (await runs.attempt(running(charge))).status == "completed" and done == ["charge"]


# A saved effect that can no longer be reached


def calling(node, key, *, in_task=False):
    async def work(ctx):
        if not in_task:
            await ctx.run(node, "Refund", key=key)
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(ctx.run, node, "Refund", key=key))

    return then_asking(work)


@pytest.mark.parametrize(
    ("old", "new", "in_task"),
    [(None, "a", False), ("a", None, False), ("a", "b", False), ("a", "b", True)],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.slow
async def test_a_key_that_changes_does_not_refund_again(
    runs, outbox, old, new, in_task, is_wrapped
):
    first = later = refunder(outbox)
    if is_wrapped:
        later = agent("boss", ToolCall("refunder", {"task": "Go"}), "Done.", tools=[first])
    old_flow = calling(first, old, in_task=in_task)
    assert is_changed(await deploy(runs, old_flow, calling(later, new, in_task=in_task)))
    assert is_changed(await runs.attempt(calling(later, new, in_task=in_task)))
    assert (await runs.attempt(old_flow)).status == "completed" and outbox.sent == ["ann"]


@pytest.mark.trio
@pytest.mark.parametrize("same_task", [False, True])
async def test_a_semaphore_that_admits_twins_in_another_order_is_no_change(
    runs, outbox, same_task, autojump_clock
):
    order = [0, 1, 2, 3]

    @Flow
    async def flow(ctx, task):
        gate = anyio.Semaphore(1)

        async def one(number):
            await anyio.sleep(order[number])
            async with gate:
                await anyio.sleep(10)
                await ctx.run(refunder(outbox), "Go" if same_task else f"Go {number}", key=number)

        async with anyio.create_task_group() as tasks:
            for number in range(4):
                tasks.start_soon(one, number)
        return "over"

    await runs.attempt(flow, stop_at=lambda chunk: len(outbox.sent) == 2, how="suspend")
    order.reverse()
    assert (await runs.attempt(flow)).status == "completed" and len(outbox.sent) == 4


async def test_a_tool_that_middleware_ran_twice_may_need_one_try_in_the_resume(runs, outbox):
    failures = [ConnectionError()] * 2

    class Retry(Middleware):
        async def tool(self, ctx, call, proceed):
            with suppress(ConnectionError):
                return await proceed()
            return await proceed()

    @tool(idempotent=True)
    async def consult(ctx: ToolContext) -> str:
        result = await ctx.run(refunder(outbox), "Go")
        if failures:
            raise failures.pop()
        return result.output

    boss = agent("boss", ToolCall("consult"), "Done.", tools=[consult], middleware=[Retry()])
    assert [(await runs.attempt(boss)).status for _ in range(2)] == ["failed", "completed"]
    assert len(outbox.sent) == 2


async def test_new_code_that_has_lost_a_keyed_effect_starts_no_other(runs):
    done = []

    async def old(ctx, task):
        await ctx.step(done.append, "refund", key="refund")
        return await ctx.ask("Go on?")

    async def new(ctx, task):
        await ctx.step(done.append, "repay", key="repay")
        return await ctx.ask("Go on?")

    result = await deploy(runs, Flow(old, name="flow"), Flow(new, name="flow"))
    assert is_changed(result) and done == ["refund"]


async def test_a_key_that_is_added_does_not_pay_for_a_saved_reply_again(runs):
    writer = agent("writer", "A draft.")
    assert is_changed(await deploy(runs, calling(writer, None), calling(writer, "draft")))
    assert len(writer.model.requests) == 1


async def test_a_call_with_a_key_and_no_effect_may_be_added(runs, outbox):
    async def new(ctx):
        await ctx.run(echo("auditor"), "Look", key="audit")
        await ctx.run(refunder(outbox), "Refund")

    result = await deploy(runs, calling(refunder(outbox), None), then_asking(new))
    assert (result.status, outbox.sent) == ("completed", ["ann"])


@pytest.mark.parametrize("new", ["idempotent", "ordinary", "gone", "back to a node"])
async def test_a_tool_that_changes_its_kind_does_not_refund_again(runs, outbox, new):
    replies = ToolCall("send"), ToolCall("confirm"), "Refunded."
    confirm = tool(lambda: "yes", name="confirm", needs_approval=True)
    inner = agent("refunder", *replies, tools=[outbox.send, confirm])

    async def wrapper(ctx: ToolContext, task: str) -> str:
        return (await ctx.run(inner, task)).output

    def boss(*tools):
        return agent("boss", ToolCall("refunder", {"task": "Go"}), "Done.", tools=tools)

    wrapped = tool(wrapper, name="refunder", idempotent=new != "ordinary")
    nodes = [boss(inner), boss() if new == "gone" else boss(wrapped)]
    result = await deploy(runs, *(nodes[::-1] if new == "back to a node" else nodes))
    assert is_changed(result) and outbox.sent == ["ann"]


@pytest.mark.parametrize("kind", ["team", "crew"])
async def test_a_member_that_is_gone_is_noticed_before_another_acts(runs, outbox, kind):
    def side_by_side(*members):
        if kind == "team":
            return Team(members, "parallel", name="all")
        return Crew([Task("Go", agent=each) for each in members], process="parallel", name="all")

    clerk = outbox.clerk()
    result = await deploy(runs, side_by_side(clerk, refunder(outbox)), side_by_side(clerk))
    assert is_changed(result) and outbox.sent == ["ann"]


def last_of(*members):
    async def flow(ctx, task):
        return [await ctx.run(member, task) for member in members][-1]

    return Flow(flow)


SHORTENED = {
    "team": lambda *members: Team(members, name="all"),
    "parallel": lambda *members: Team(members, "parallel", name="all"),
    "crew": lambda *members: Crew([Task("Go", agent=each) for each in members], name="all"),
    "chat": lambda *m: GroupChatManager(GroupChat([m[0], agent("b", "B")], max_turns=len(m))),
    "flow": last_of,
    "nested": lambda *members: Team([Team(members, name="all")]),
}


@pytest.mark.parametrize("of", SHORTENED.values(), ids=SHORTENED)
async def test_a_finished_run_never_gives_another_output(runs, of):
    a, b = agent("a", "A"), agent("b", "B")
    first = await runs.attempt(of(a, b))
    assert is_changed(await runs.attempt(of(a)))
    assert (await runs.attempt(of(a, b))).output == first.output


# Typed values


@dataclasses.dataclass
class Refund:
    cents: int
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    tags: frozenset[str] = frozenset("abc")


class Doubling(pydantic.BaseModel):
    """Reading its own JSON does not give it back."""

    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def double(cls, cents):
        return 2 * cents


@pytest.mark.parametrize("kind", [Refund, Doubling])
@pytest.mark.parametrize("in_failed_crew", [False, True])
async def test_a_value_is_as_it_left_validate(runs, kind, in_failed_crew):
    values, checks = [], []

    def cap(ctx, refund):
        checks.append(refund.cents)
        refund.cents = min(refund.cents, 5000)

    typed = agent("typed", '{"cents": 900000}', output_type=kind, validate=cap)
    crew = Crew([Task("1", agent=typed), Task("2", agent=agent("broken", ValueError()))])

    async def work(ctx):
        result = await ctx.run(crew if in_failed_crew else typed, "How much?", check=False)
        values.append((result.task_outputs[0] if in_failed_crew else result).value)

    assert (await deploy(runs, *[then_asking(work)] * 2)).output == "over"
    assert values[0] == values[1] and (values[1].cents, len(checks)) == (5000, 1)


async def test_a_value_keeps_what_its_serializer_hides(runs):
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr
        pin: int = pydantic.Field(exclude=True)
        codes: Iterable[int]
        name: str = pydantic.Field(validation_alias="userName")
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    seen = []

    async def work(ctx):
        reply = '{"password": "hunter2", "pin": 7, "codes": [1, 2], "userName": "ann"}'
        login = (await ctx.run(agent("typed", reply, output_type=Login), "Who?")).value
        seen.append((login.password.get_secret_value(), login.pin, list(login.codes), login.id))

    await deploy(runs, *[then_asking(work)] * 2)
    assert seen[0] == seen[1] and seen[1][:3] == ("hunter2", 7, [1, 2])


async def test_validate_runs_again_only_for_what_cannot_be_saved(runs):
    @dataclasses.dataclass
    class Order:
        number: int
        lock: Any = None

    locks = []

    async def work(ctx):
        attach = lambda ctx, order: setattr(order, "lock", threading.Lock())  # noqa: E731
        typed = agent("typed", '{"number": 1}', output_type=Order, validate=attach)
        locks.append((await ctx.run(typed, "Which?")).value.lock)

    await deploy(runs, *[then_asking(work)] * 2)
    assert len(locks) == 2 and all(locks)


# Calls that never started


@pytest.mark.parametrize("waiting_for", ["a thread", "middleware"])
async def test_calls_that_never_started_run_in_the_resume(runs, waiting_for):
    sent, go_on = [], threading.Event()
    limit = anyio.Semaphore(40 if waiting_for == "middleware" else 60)

    class Limit(Middleware):
        async def tool(self, ctx, call, proceed):
            async with limit:
                return await proceed()

    def send(number: int):
        sent.append(number)
        if len(sent) == 40:
            stream.cancel()
            anyio.from_thread.run_sync(go_on.set)
        go_on.wait()

    calls = [ToolCall("send", {"number": number}) for number in range(60)]
    clerk = agent("clerk", calls, "Sent.", tools=[send], middleware=[Limit()])
    stream = clerk.stream_chunks("go", **runs.keywords)
    assert (await stream.wait()).status == "cancelled" and len(sent) == 40
    assert (await runs.attempt(clerk)).status == "completed" and sorted(sent) == list(range(60))


@pytest.mark.parametrize("effect", ["tool", "step"])
async def test_a_budget_that_stopped_a_run_stops_its_resume_too(runs, outbox, effect):
    costly = Usage(input_tokens=500, output_tokens=500)
    clerk = agent("clerk", [ToolCall("send"), costly], "Sent.", tools=[outbox.send])

    async def flow(ctx, task):
        await ctx.run(agent("writer", ["Hi", costly]), task)
        return await ctx.step(outbox.send)

    node = clerk if effect == "tool" else Flow(flow)
    for _ in range(2):
        result = await runs.attempt(node, budget=Budget(tokens=900))
        assert isinstance(result.fatal_error, BudgetExceeded) and outbox.sent == []
    assert (await runs.attempt(node, budget=Budget(tokens=9000))).status == "completed"
    assert (await runs.attempt(node, budget=Budget(tokens=1))).status == "completed"


# Every result has the whole run's messages


@pytest.mark.parametrize("when", ["before the claim", "in the replay"])
@pytest.mark.parametrize("kind", ["agent", "team", "handoff", "chat"])
async def test_a_resume_that_is_stopped_at_once_still_has_the_whole_runs_messages(
    runs, outbox, kind, when
):
    replies = ["Wait.", ToolCall("send")], ["Half", FOREVER]
    clerk, first = scripted("clerk", *replies, tools=[outbox.send]), scripted("a", "One")
    node = {
        "agent": clerk,
        "team": Team([first, clerk]),
        "handoff": Team([scripted("desk", ToolCall("transfer_to_clerk")), clerk], "handoff"),
        "chat": GroupChatManager(GroupChat([Team([first]), clerk], max_turns=2)),
    }[kind]
    stopped = await runs.attempt(node, stop_at=token("Half"))
    if when == "in the replay":
        again = await runs.attempt(node, stop_at=lambda chunk: True)
        assert again.outputs["clerk"] == "Wait."
    else:
        async with node.stream_chunks("go", **runs.keywords) as stream:
            stream.cancel()
        again = stream.result
    assert (again.status, again.run_id) == ("cancelled", "r")
    said = [[(m.role, m.content, m.tool_calls) for m in each.messages] for each in (again, stopped)]
    assert said[0] == said[1][:-1] and again.total_usage == stopped.total_usage


async def test_an_attempt_that_is_refused_has_no_run_id_to_be_stored_under(runs):
    await runs.attempt(echo("a"))
    refused = await runs.attempt(echo("a"), "another task")
    assert is_changed(refused) and refused.run_id is None and len(refused.messages) == 1


async def test_an_answer_that_is_nested_too_deeply_is_refused(runs):
    paused = await runs.attempt(flow := then_asking(lambda ctx: anyio.lowlevel.checkpoint()))
    answer = []
    for _ in range(99):
        answer = [answer]
    with pytest.raises(ValueError, match="more than 100 levels"):
        await runs.answer(paused.pending[0], {"a": answer})
    assert await runs.answer(paused.pending[0], answer)
    assert (await runs.attempt(flow)).status == "completed"
