"""Agents whose models keep no state, so that any attempt in any process can go on with them."""

import threading

import anyio
import pytest

from meshflow import Agent, ToolCall, tool
from meshflow.models import Model, Reply
from meshflow.testing import ScriptedModel

on_each_database = pytest.mark.parametrize(
    "database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)]
)
with_a_short_lease = pytest.mark.parametrize("lease", [1], ids=["short lease"])
"""Only for a test that waits for a lease to lapse, since a stall that long causes a takeover."""


class Play(Model):
    """A `ScriptedModel` that knows its place from the replies since the last user message."""

    name = "play"

    def __init__(self, *replies):
        self.replies, self.requests = replies, []

    async def generate(self, request, emit) -> Reply:
        self.requests.append(request)
        roles = "".join(message.role[0] for message in request.messages)
        reply = self.replies[roles.rpartition("u")[2].count("a")]
        return await ScriptedModel(reply).generate(request, emit)


class Shop:
    """Counts its refunds outside any journal. A lookup takes until `gate` is set."""

    def __init__(self):
        self.refunds, self.lookups, self.ended = [], 0, []
        self.gate = threading.Event()

    async def refund(self, cents: int) -> str:
        self.refunds.append(cents)
        return f"refunded {cents}"

    async def look_up(self) -> str:
        self.lookups += 1
        while not self.gate.is_set():  # noqa: ASYNC110  (it is set from another thread)
            await anyio.sleep(0.01)
        return "found"

    async def on_end(self, result):
        self.ended.append(result)

    def agent(self, *replies, name="clerk", **options):
        tools = [tool(self.refund, needs_approval=True), self.look_up, *options.pop("tools", ())]
        return Agent(name, model=Play(*replies), tools=tools, **options)

    def clerk(self, name="clerk", cents=900):
        return self.agent(["One moment. ", refund(cents)], "It is done.", name=name)

    def settings(self, **more):
        """Keywords of an App whose owners are named by a header."""
        return {
            "prepare": lambda request: {"owner": user_of(request), "on_end": self.on_end, **more},
            "prepare_resume": lambda owner, run_id: {"on_end": self.on_end, **more},
            "may_answer": lambda request, owner, call: user_of(request) in (owner, "boss"),
        }


def refund(cents):
    return ToolCall("refund", {"cents": cents})


def user_of(request):
    return request.headers.get("x-user", "ann")


def by(user):
    return {"headers": {"x-user": user}}
