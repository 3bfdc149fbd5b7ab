"""Models for tests. They run through the real engine, and need no network."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import TypeAlias

import anyio

from meshflow._data.citations import Citation
from meshflow._data.errors import ModelError
from meshflow._data.messages import ToolCall
from meshflow._data.searches import Search
from meshflow._data.usage import Price, Usage
from meshflow._util import checks
from meshflow.models._base import Emit, Model, Reply, Request
from meshflow.models._calling import one_request

__all__ = ["FunctionModel", "ScriptedModel"]

_Step: TypeAlias = str | float | ToolCall | Citation | Search | Usage | Reply | BaseException

_WORD = re.compile(r"\s*\S+|\s+")


class FunctionModel(Model):
    """Replies with what an async generator yields.

    Args:
        fn: Called with each `Request`. It yields the reply's tokens, as `str`.
        name: The key in `Result.usage_by_model`.
        price: What turns its usage into `cost_usd`.
    """

    def __init__(
        self,
        fn: Callable[[Request], AsyncIterator[str]],
        *,
        name: str = "function",
        price: Price | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {type(fn).__name__}")
        self.name = checks.instance("name", name, str)
        self.price = None if price is None else checks.instance("price", price, Price)
        self._fn = fn

    @one_request
    async def generate(self, request: Request, emit: Emit) -> Reply:
        tokens: object = self._fn(request)
        if not isinstance(tokens, AsyncGenerator):
            getattr(tokens, "close", lambda: None)()  # a coroutine would warn as well
            raise TypeError("FunctionModel needs an async generator: an `async def` that yields")
        send = emit.__call__  # or each token would look it up
        async with aclosing(tokens):
            async for token in tokens:
                await send(token)
        return Reply()


class ScriptedModel(Model):
    """Plays `replies` in order, one for each request, and records the requests in `requests`.

    A reply is a text, which is streamed a word at a time, or one step or a list of steps:

    - a `str` is one token;
    - a number is a delay in seconds (`math.inf` waits to be cancelled);
    - a `ToolCall` is made;
    - a `Citation` or a `Search` is added to the reply;
    - a `Usage` gives the provider's count, which is otherwise estimated;
    - an exception is raised;
    - a `Reply` is returned as it is, to script a `finish_reason`.

    `name` is its key in `Result.usage_by_model`, and `price` turns its usage into `cost_usd`.
    """

    def __init__(
        self, *replies: _Step | Sequence[_Step], name: str = "scripted", price: Price | None = None
    ) -> None:
        self.name = checks.instance("name", name, str)
        self.price = None if price is None else checks.instance("price", price, Price)
        self.requests: list[Request] = []
        self._replies = [_steps(reply) for reply in replies]

    @one_request
    async def generate(self, request: Request, emit: Emit) -> Reply:
        self.requests.append(request)
        if len(self.requests) > len(self._replies):
            raise ModelError(
                f"{self.name} has no reply for request {len(self.requests)}: "
                f"its script has {len(self._replies)}"
            )
        calls, citations, searches, usage = [], [], [], None
        for step in self._replies[len(self.requests) - 1]:
            match step:
                case str():
                    await emit(step)
                case int() | float():
                    await anyio.sleep(step)
                case ToolCall():
                    calls.append(step)
                case Citation():
                    citations.append(step)
                case Search():
                    searches.append(step)
                case Usage():
                    usage = step
                    emit.count(input_tokens=step.input_tokens, output_tokens=step.output_tokens)
                case Reply():
                    return step
                case _:
                    raise step
        return Reply(
            tool_calls=calls,
            finish_reason="tool_calls" if calls else "stop",
            usage=usage,
            citations=citations,
            searches=searches,
        )


def _steps(reply: _Step | Sequence[_Step]) -> list[_Step]:
    if isinstance(reply, str):
        return _WORD.findall(reply)
    steps: list[_Step] = list(reply) if isinstance(reply, Sequence) else [reply]
    for step in steps:
        if not isinstance(step, _Step | int):
            raise TypeError(f"a scripted reply cannot hold {step!r}")
    return steps
