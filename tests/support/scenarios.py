"""Nested runs that never finish by themselves, to be left at each of their chunks."""

from functools import partial

import anyio

from meshflow import (
    Agent,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    Message,
    Task,
    Team,
    ToolCall,
    ToolContext,
    tool,
)
from meshflow._util.task_group import TaskGroup
from meshflow.middleware import InputGuard, Middleware, OutputGuard, Redact, Trim
from meshflow.models import Fallback
from tests.support.fakes import FOREVER, scripted
from tests.support.sinks import Collector


def teams(talker):
    pair = Team([talker.agent("b"), talker.agent("c", eager=True)])
    fan_out = Team([pair, talker.agent("d", then=FOREVER), talker.agent("e")], "parallel")
    return Team([talker.agent("a"), fan_out, talker.agent("never")])


def crew(talker):
    first = Task("first", agent=talker.agent("a"))
    race = Team([talker.agent("b"), talker.agent("c", 0, then=FOREVER)], "race")
    second = Task("second", agent=race, context=[first])
    endless = Task("endless", agent=Team([talker.agent("d", then=FOREVER)]))
    last = Task("last", agent=talker.agent("never"), context=[second, endless])
    return Crew([first, second, endless, last], process="parallel")


def chat(talker):
    @Flow
    async def debate(ctx, task):
        await ctx.publish({"stage": "opening"})
        async with TaskGroup() as tasks:
            tasks.start_soon(ctx.run, talker.agent("c"), task, name="c")
            tasks.start_soon(ctx.run, talker.agent("d", then=FOREVER), task, name="d")
            await ctx.run(talker.agent("e"), task, quiet=True)
        return "unreachable"

    route = Team([scripted("router", "b"), talker.agent("never"), talker.agent("b")], "route")
    members = GroupChat([talker.agent("a"), route, debate], speaker_selection="auto")
    return GroupChatManager(members, model=scripted("s", "a", route.name, "debate").model)


def tools(talker):
    @tool(shield=True)
    async def quick():
        await anyio.lowlevel.checkpoint()
        return "ok"

    typed = scripted("typed", "oops", "1", output_type=int)
    calls = [ToolCall(name, {"task": "x"}) for name in ("typed", "b")]
    leader = scripted("a", ["Hm", ToolCall("quick")], calls, tools=[quick])
    members = [typed, talker.agent("b", then=FOREVER), talker.agent("never")]
    return Team([leader, *members], "hierarchical")


class Judged(Middleware):
    """Holds each reply back until a judge, who works meanwhile, has finished."""

    def __init__(self, judge):
        self._judge = judge

    async def model(self, ctx, request, emit, proceed):
        async with TaskGroup() as tasks:
            tasks.start_soon(partial(ctx.run, quiet=False), self._judge, "x", name="judge")
            reply = await proceed(request, held := Collector())
        await emit(held.text)
        return reply


def middleware(talker):
    wrapped = Agent(
        "a", model=Fallback(talker.agent("a").model), middleware=[Judged(talker.agent("b"))]
    )
    stuck = talker.agent("c", middleware=[Judged(talker.agent("d", then=FOREVER))])
    return Team([wrapped, stuck, talker.agent("never")])


def handoff(talker):
    @tool(final=True)
    async def look(ctx: ToolContext):
        await ctx.progress("looking")
        await ctx.run(talker.agent("c", 1, then=FOREVER), "x", quiet=False)

    calls = ["Hm", ToolCall("transfer_to_b"), ToolCall("d", {"task": "x"})]
    first = scripted("a", calls, tools=[talker.agent("d", 1)])
    second = scripted("b", ToolCall("look"), tools=[look])
    return Team([first, second, talker.agent("never")], "handoff")


def guards(talker):
    def judged_by(judge):
        async def check(ctx, text):
            await ctx.run(judge, text, quiet=False)  # its chunks are places to leave at
            return True

        return check

    passing = [InputGuard(judged_by(talker.agent("b", 1))), Redact("a0", longest=2)]
    stuck = OutputGuard(judged_by(talker.agent("d", 1, then=FOREVER)), every=1)
    trimmed = [
        talker.agent(name, 1, middleware=[Trim(100, summarizer=talker.agent("s", then=then))])
        for name, then in (("e", None), ("f", FOREVER))
    ]
    fan_out = Team([talker.agent("c", then=FOREVER, middleware=[stuck]), *trimmed], "parallel")
    team = Team([talker.agent("a", middleware=passing), fan_out, talker.agent("never")])

    @Flow
    async def with_a_history(ctx, task):
        return await ctx.run(team, task, history=[Message("user", "." * 400)])

    return with_a_history


def background(talker):
    async def watch(ctx: ToolContext):
        await ctx.progress("watching")
        await ctx.run(talker.agent("d", 1, then=FOREVER), "x", quiet=True)

    async def idle():
        await anyio.sleep_forever()

    calls = [ToolCall("c", {"task": "x"}), ToolCall("watch"), ToolCall("idle", id="i")]
    replies = calls, ToolCall("stop_call", {"call_id": "i"}), "Waiting."
    tools = [
        tool(each, background=True) for each in (talker.agent("c", 1, then=FOREVER), watch, idle)
    ]
    return Team([scripted("a", *replies, tools=tools), talker.agent("never")])


# Each with the number of chunks that it sends before it falls silent.
SCENARIOS = {
    "teams": (teams, 19),
    "crew": (crew, 16),
    "chat": (chat, 16),
    "tools": (tools, 15),
    "middleware": (middleware, 11),
    "handoff": (handoff, 15),
    "guards": (guards, 14),
    "background": (background, 12),
}
