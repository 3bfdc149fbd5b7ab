"""A chief with four background calls: two of nodes and two of functions. It stops one of each."""

import re

import anyio

from meshflow import Agent, ToolCall, ToolContext, tool
from meshflow.models import Model, Reply

STOPPED = ("crawl", "dreamer")
STARTS = {"buyer": {"task": "buy"}, "dreamer": {"task": "dream"}, "index": {}, "crawl": {}}


def made(messages):
    """Returns each call that was not withdrawn, with the text of its `tool` message."""
    results = {m.call_id: m.content for m in messages if m.role == "tool"}
    calls = (call for message in messages for call in message.tool_calls)
    return [(call, results[call.id]) for call in calls if "said more" not in results[call.id]]


class Chief(Model):
    def __init__(self, points):
        self._points = points

    async def generate(self, request, emit):
        messages, calls = request.messages, made(request.messages)
        ids = {call.name: call.id for call, _ in calls}
        stopped = {call.args["call_id"] for call, _ in calls if call.name == "stop_call"}
        read = [m for m in messages if m.role == "user" and m.call_id]
        said = [m.content for m in messages if m.role == "user" and not m.call_id]
        self._points.log(heard=said, has_stopped=[n for n in STOPPED if ids.get(n) in stopped])
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        self._points.log(conversation=[m.content for m in messages], replies=replies)
        self._points.point(f"in the chief's request after {len(calls)} calls")
        if missing := [name for name in STARTS if name not in ids]:
            return Reply(tool_calls=[ToolCall(name, STARTS[name]) for name in missing])
        if unwanted := [ids[name] for name in STOPPED if ids[name] not in stopped]:
            return Reply(tool_calls=[ToolCall("stop_call", {"call_id": id}) for id in unwanted])
        await emit("I have: ")
        await emit(" ".join(sorted(re.search(r"\n(\w+)", m.content)[1] for m in read)))
        return Reply()


class Worker(Model):
    """It makes each of `calls` in turn, and then answers, or with none never does."""

    def __init__(self, points, *calls):
        self._points, self._calls = points, calls

    async def generate(self, request, emit):
        if not self._calls:
            self._points.log(began="dreamer")
            await emit("Once ")
            await anyio.sleep_forever()
        done = {call.name for call, _ in made(request.messages)}
        self._points.point(f"in the buyer's request after {len(done)} calls")
        if name := next((name for name in self._calls if name not in done), None):
            return Reply(tool_calls=[ToolCall(name)])
        await emit("bought")
        return Reply()


def build(name, points):
    def effect(name):
        async def act() -> str:
            points.point(f"before the effect {name}")
            points.log(effect=name)
            points.point(f"after the effect {name}")
            await anyio.sleep(0.02)
            return "done"

        return act

    async def crawl(ctx: ToolContext) -> str:
        points.log(began="crawl")
        await ctx.progress("crawling")
        await anyio.sleep_forever()

    steps = [
        tool(effect("order"), name="order"),
        tool(effect("pay"), name="pay", needs_approval=True),
    ]
    tools = [
        tool(Agent("buyer", model=Worker(points, "order", "pay"), tools=steps), background=True),
        tool(Agent("dreamer", model=Worker(points)), background=True),
        tool(effect("index"), name="index", background=True),
        tool(crawl, idempotent=True, background=True),
    ]
    return Agent(name, model=Chief(points), tools=tools)
