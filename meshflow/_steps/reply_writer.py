"""One reply as it is being written: the `emit` that a model is given."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from meshflow._data.chunks import token_chunk
from meshflow._data.errors import describe
from meshflow._engine.open_node import OpenNode
from meshflow._steps.meter import CHARACTERS_PER_TOKEN, Meter
from meshflow.models._base import Model, Request

T = TypeVar("T")


class ReplyWriter:
    """Implements `Emit`."""

    def __init__(self, open_node: OpenNode) -> None:
        self._open_node = open_node
        self._ctx = open_node.ctx
        self._start = len(open_node.parts)
        self._reasoned = False
        self._meter: Meter | None = None

    async def __call__(self, text: str) -> None:
        # Every token passes through here, so `Meter.add` and `Context.pace` are spelled out.
        meter, open_node, ctx = self._meter, self._open_node, self._ctx
        run = ctx.run
        if meter is None or not isinstance(text, str):
            raise self._misuse(text)
        if text:
            open_node.parts.append(text)
            if meter.budget is None:
                meter.guessed += len(text) // CHARACTERS_PER_TOKEN or 1
            else:
                meter.add(text)
            if not ctx.quiet:
                run.send(token_chunk(text, ctx.name, ctx.task_index, open_node.id))
        run.turn -= 1
        if run.turn <= 0 or run.buffer.waiting >= run.buffer.capacity:
            await run.checkpoint(for_room=not ctx.quiet)
            if meter.excess is not None:
                raise meter.excess  # a shield keeps off the cancellation, but may not spend

    async def reasoning(self, text: str) -> None:
        if self._meter is None or not isinstance(text, str):
            raise self._misuse(text)
        if text:
            self._reasoned = True
            self._meter.add(text)
            self._open_node.send("reasoning", text, {})
        await self._ctx.pace()

    def count(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        if self._meter is not None:
            self._meter.count(input_tokens, output_tokens, cached_tokens)

    @property
    def started(self) -> bool:
        return self._reasoned or len(self._open_node.parts) > self._start

    @property
    def text(self) -> str:
        return "".join(self._open_node.parts[self._start :])

    async def reset(self, error: Exception) -> None:
        if self._meter is None:
            raise self._misuse("")
        await self.take_back(error)

    async def take_back(self, error: Exception) -> None:
        open_node, ctx = self._open_node, self._ctx
        await ctx.run.raise_if_stopped()
        if ctx.parent is None and not ctx.run.can_reset:
            if self.text:
                raise error
        elif self.started:
            del open_node.parts[self._start :]
            open_node.send("reset", "".join(open_node.parts), {"reason": describe(error)})
        self._reasoned = False
        await ctx.pace()

    def close(self) -> None:
        self._meter = None

    def _attempt(self, model: Model, request: Request) -> Meter:
        if self._meter is not None:
            self._meter.hand_over()
        self._meter = Meter(self._open_node, model, request)
        return self._meter

    async def _resource(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        return await self._ctx.run.resources.get(key, open)

    def _misuse(self, text: object) -> Exception:
        if self._meter is None:
            return RuntimeError("emit was called after generate had returned")
        return TypeError(f"a model must emit str, not {type(text).__name__}")
