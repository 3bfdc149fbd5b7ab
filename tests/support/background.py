"""A model that starts background calls, and functions for it to start."""

import anyio

from meshflow import ToolCall, tool
from meshflow.models import Model, Reply


def start(name, **arguments):
    return ToolCall(name, arguments, id=name)


def stop(call_id):
    return ToolCall("stop_call", {"call_id": call_id}, id=f"stop {call_id}")


class Chief(Model):
    """It makes each round of calls, and from then on says how many results it has read."""

    def __init__(self, *rounds):
        self._rounds, self.requests = rounds, []

    async def generate(self, request, emit):
        self.requests.append(request)
        made = sum(bool(message.tool_calls) for message in request.messages)
        if made < len(self._rounds):
            return Reply(tool_calls=self._rounds[made])
        await emit(f"Got {sum(m.role == 'user' and bool(m.call_id) for m in request.messages)}.")
        return Reply()


class Job:
    def __init__(self, name, *, ends=False):
        self.name, self.may_end = name, anyio.Event()
        self.runs = self.at_work = 0
        if ends:
            self.may_end.set()

    async def work(self):
        self.runs += 1
        self.at_work += 1
        try:
            await self.may_end.wait()
        finally:
            self.at_work -= 1
        return f"{self.name} ended"

    def tool(self, **settings):
        return tool(self.work, name=self.name, background=True, **settings)
