"""The tree that is ended: a Flow whose numbered stages have every kind of node and of choice."""

import asyncio
import dataclasses
import os
import sys
from functools import partial
from pathlib import Path

import anyio

from meshflow import (
    Agent,
    Crew,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    ModelError,
    Task,
    Team,
    ToolContext,
    tool,
)
from meshflow.middleware import InputGuard, Middleware, OutputGuard
from meshflow.models import OpenAIChat
from meshflow.tools.mcp import MCPServer

FILES = [File(b"Order 42: two tickets", "text/plain", name="order.txt")]
DEPLOYS = (
    "same",
    "move",
    "add",
    "add with a key",
    "remove",
    "give a key",
    "wrap",
    "reorder a list",
)
"""The later versions of the tree."""


@dataclasses.dataclass
class Quote:
    cents: int


@dataclasses.dataclass
class Note:
    mark: str


class Yielding(Middleware):
    async def tool(self, ctx, call, proceed):
        await anyio.lowlevel.checkpoint()
        return await proceed()


def next_turn(url):
    return Agent("sequel", model=OpenAIChat("99-sequel", base_url=url, max_retries=0))


async def gather(*calls):
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        await asyncio.gather(*(call() for call in calls))
    else:
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(call)


async def once_one_is_done(calls, then):
    """Await `then` with the names of the `calls` that are done by that time, and then the rest."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        tasks = {name: asyncio.ensure_future(call()) for name, call in calls.items()}
        try:
            done, _ = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            await then([name for name, task in tasks.items() if task in done])
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return
    names, has_one = [], anyio.Event()

    async def one(name):
        await calls[name]()
        names.append(name)
        has_one.set()

    async with anyio.create_task_group() as group:
        for name in calls:
            group.start_soon(one, name)
        await has_one.wait()
        await then(list(names))


def build(url, attempt, deploy):
    """`attempt` has `log(**event)` and `point(name)`, and the arguments for the MCP server."""

    def model(name):
        return OpenAIChat(name, base_url=url, max_retries=0)

    def agent(name, **settings):
        return Agent(name, model=model(name), **settings)

    def effect(name, stage, mark, **more):
        attempt.point(f"before the effect of {name} in stage {stage}")
        attempt.log(effect=name, stage=stage, uses=[mark], **more)
        attempt.point(f"after the effect of {name} in stage {stage}")

    def send(stage: int, mark: str) -> str:
        effect("send", stage, mark)
        return "sent"

    @tool(needs_approval=True)
    async def refund(stage: int, mark: str) -> str:
        effect("refund", stage, mark)
        return "refunded"

    @tool(idempotent=True)
    async def fetch(ctx: ToolContext, stage: int, mark: str) -> list:
        effect("fetch", stage, mark, key=ctx.idempotency_key)
        return ["fetched", File(b"\x89PNG" + mark.encode(), "image/png")]

    @tool(idempotent=True)
    async def consult(ctx: ToolContext, stage: int, mark: str) -> str:
        return (await ctx.run(agent("2-expert"), mark)).output

    helper = agent("2-helper", tools=[refund])

    @tool(idempotent=True, name="2-helper")
    async def wrapped_helper(ctx: ToolContext, task: str) -> str:
        return (await ctx.run(helper, task)).output

    @tool(final=True, idempotent=True)
    async def close(stage: int, mark: str) -> str:
        return f"closed {mark}"

    async def judged(ctx, text):
        return bool((await ctx.run(agent("3-judge"), text)).output)

    def chosen(stage, value):
        attempt.log(choice=True, stage=stage)
        return value

    def chat(stage, **rules):
        members = [agent(f"{stage}-first"), agent(f"{stage}-second")]
        return GroupChatManager(GroupChat(members, **rules), model=model(f"{stage}-moderator"))

    @Flow
    async def winner(ctx, task):
        await anyio.sleep(0.05)  # so that even in a resume, a loser that ran would be seen
        return await ctx.run(Team([agent("4-a"), agent("4-b")], "parallel"), task)

    server = Path(__file__).with_name("mcp_server.py")
    mcp = MCPServer.stdio(sys.executable, "-S", server, *attempt.arguments, str(os.getpid()))
    guards = [InputGuard(judged), OutputGuard(lambda ctx, text: True, every=4)]
    left, right = (Task("{task}", agent=agent(f"9-{side}")) for side in ("left", "right"))
    merge = Task("Merge", agent=Team([agent("9-merger")]), context=[left, right])
    stages = [
        agent("1-sender", tools=[send, fetch, mcp], middleware=[Yielding()]),
        agent("2-boss", tools=[helper, consult]),
        agent(
            "3-typed",
            output_type=Note,
            middleware=guards,
            validate=lambda ctx, note: chosen(3, None),
        ),
        Team([agent("4-hung", timeout=3), winner], "race"),
        Team([agent("5-broken"), agent("5-next")], on_error="continue"),
        Team([agent("6-router"), agent("6-first"), agent("6-second")], "route"),
        Team([agent("7-leader"), agent("7-deputy", tools=[send])], "hierarchical"),
        Team([agent("8-desk"), agent("8-billing", tools=[close])], "handoff"),
        Crew([left, right, merge], process="parallel", max_concurrency=1),
        Crew([Task("{task}", agent=agent("10-writer")), Task("Edit", agent=agent("10-editor"))]),
        chat(11, speaker_selection="auto", max_turns=1),
        chat(
            12,
            speaker_selection=lambda turns, members: chosen(12, members[len(turns) % 2]),
            termination=lambda turns: chosen(12, len(turns) == 2),
        ),
    ]

    payees, keys = ["ann", "bob"], {}
    match deploy:
        case "move":
            stages[5:7] = stages[6], stages[5]
        case "add":
            stages.insert(3, agent("30-deputy", tools=[send]))
        case "remove":
            del stages[6]
        case "give a key":
            keys[1] = "boss"
        case "wrap":
            stages[1] = agent("2-boss", tools=[wrapped_helper, consult])
        case "reorder a list":
            payees.reverse()

    def cap(ctx, quote):
        quote.cents = min(quote.cents, 5000)

    def act(name):
        attempt.log(step=name)

    async def step(ctx, name, key=None):
        attempt.point(f"before the step {name.partition(':')[0]}")
        await ctx.step(act, name, key=key)
        attempt.log(passed=name)

    async def with_asyncio(ctx, task):
        async def book(names):
            attempt.log(winners=names)
            await step(ctx, f"book: {names[0]}", key=f"book {names[0]}")

        def running(*names):
            return {name: partial(ctx.run, agent(name), task, key=name) for name in names}

        await once_one_is_done(running("18-early", "18-late"), book)
        await gather(*running("19-late", "19-early").values())

    @Flow
    async def everything(ctx, task):
        for position, node in enumerate(stages):
            if position == 3 and deploy == "add with a key":
                await ctx.run(agent("30-deputy", tools=[send]), task, key="added")
            task = (await ctx.run(node, task, key=keys.get(position))).output

        outputs = {}

        async def one(name):
            outputs[name] = (await ctx.run(agent(name), task, key=name)).output

        async with anyio.create_task_group() as tasks:
            for name in ("13-late", "13-early"):
                tasks.start_soon(one, name)
        attempt.log(order=list(outputs))
        task = " ".join(sorted(outputs.values()))
        task += await ctx.step(chosen, 14, " stepped")
        try:
            await ctx.run(agent("15-broken"), task)
        except ModelError as error:
            task += f" {error.status_code}"
        task = (await ctx.run(agent("16-fallback"), task)).output
        task += await ctx.ask("Go on?")
        with anyio.move_on_after(0.1):
            await ctx.run(agent("17-hung"), task)
        await with_asyncio(ctx, task)
        for name in payees:
            await step(ctx, f"pay {name}")
        quote = await ctx.run(agent("20-quoter", output_type=Quote, validate=cap), task)
        await step(ctx, f"pay out: {quote.value.cents}")
        return await ctx.run(agent("21-last"), task)

    return everything
