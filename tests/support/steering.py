"""A model that keeps no state and obeys the user's latest words, and the shop that it works in."""

import re

import anyio

from meshflow import Agent, ToolCall, tool
from meshflow.models import Model, Reply


def said_by_user(messages):
    return [m.content for m in messages if m.role == "user" and not m.content.startswith("[")]


class Obedient(Model):
    """It calls `TOOL N` if the user's latest message says so and that has no result yet.

    It heeds the note of a replaced turn. Otherwise it repeats all that the user has said. With
    `hold` in that message, it stops after its first token until the shop's gate opens.
    """

    name = "obedient"

    def __init__(self, shop):
        self._shop, self.requests = shop, []

    async def generate(self, request, emit):
        self.requests.append(messages := request.messages)
        latest = (said := said_by_user(messages))[-1]
        since = messages[max(i for i, m in enumerate(messages) if m.content == latest) + 1 :]
        await emit("So: ")
        if "hold" in latest and not since:
            await self._shop.wait()
        order = re.search(r"(refund|ship|look_up) (\d+)", latest)
        notes = [
            m.content
            for m in messages
            if m.content.startswith("[A note") and "replaced" in m.content
        ]
        if order and any(f'{order[1]} with {{"order": {order[2]}}}' in note for note in notes):
            await emit("I have.")
            return Reply()
        if order and not any(message.role == "tool" for message in since):
            return Reply(tool_calls=[ToolCall(order[1], {"order": int(order[2])})])
        await emit(" | ".join(said))
        return Reply()


class Store:
    """Counts its effects outside any journal. A refund needs approval, and a lookup takes time."""

    def __init__(self):
        self.effects, self.is_open, self.waiting = [], False, 0
        self.model = Obedient(self)

    async def wait(self):
        self.waiting += 1
        try:
            while not self.is_open:  # noqa: ASYNC110  (another thread may open it)
                await anyio.sleep(0.002)
        finally:
            self.waiting -= 1

    async def until_waiting(self, count=1):
        await until(lambda: self.waiting >= count)

    async def refund(self, order: int) -> str:
        self.effects.append(f"refund {order}")
        return f"refunded {order}"

    async def ship(self, order: int) -> str:
        self.effects.append(f"ship {order}")
        return f"shipped {order}"

    async def look_up(self, order: int) -> str:
        self.effects.append(f"look_up {order}")
        await self.wait()
        return f"found {order}"

    def agent(self, name="clerk", **options):
        tools = [tool(self.refund, needs_approval=True), self.ship, self.look_up]
        return Agent(name, model=self.model, tools=[*tools, *options.pop("tools", ())], **options)


async def until(condition):
    """Returns the first true value of `condition`, which may be async."""
    with anyio.fail_after(20):
        while True:
            value = condition()
            if value := (await value if hasattr(value, "__await__") else value):
                return value
            await anyio.sleep(0.002)
