"""What the tests of `Trim` have in common."""

import anyio

from meshflow import Agent, Message, ModelError
from meshflow.models import Model, Reply

TOO_LONG = ModelError("too long", code="context_length")


def turns(count, length=100):
    return [
        Message(role, f"{role} {number} ".ljust(length, "."))
        for number in range(count)
        for role in ("user", "assistant")
    ]


class Answering(Model):
    def __init__(self, text, calls, refuses):
        self.requests, self._text, self._calls, self._refuses = [], text, calls, refuses

    async def generate(self, request, emit):
        self.requests.append(request)
        await anyio.lowlevel.checkpoint()
        if self._refuses(request):
            raise TOO_LONG
        await emit(self._text(request) if callable(self._text) else self._text)
        return Reply(tool_calls=self._calls if len(self.requests) == 1 else ())


def answering(name="a", text="Hi", *, calls=(), refuses=lambda request: False, **settings):
    """An agent that answers any number of requests, and keeps them. It makes `calls` first."""
    return Agent(name, model=Answering(text, calls, refuses), **settings)


def texts_of(agent, request=-1):
    return [message.content for message in agent.model.requests[request].messages]
