"""The tree that is killed: a Flow whose numbered stages have every kind of node and of choice."""

import dataclasses
import os
import sys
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
from meshflow.middleware import InputGuard, OutputGuard
from meshflow.models import OpenAIChat
from meshflow.tools.mcp import MCPServer

FILES = [File(b"Order 42: two tickets", "text/plain", name="order.txt")]


@dataclasses.dataclass
class Note:
    mark: str


def build(url, attempt):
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
        agent("1-sender", tools=[send, fetch, mcp]),
        agent("2-boss", tools=[agent("2-helper", tools=[refund]), consult]),
        agent(
            "3-typed",
            output_type=Note,
            middleware=guards,
            validate=lambda ctx, note: chosen(3, None),
        ),
        Team([agent("4-hung"), winner], "race"),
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

    @Flow
    async def everything(ctx, task):
        for node in stages:
            task = (await ctx.run(node, task)).output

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
        return await ctx.run(agent("18-last"), task)

    return everything
