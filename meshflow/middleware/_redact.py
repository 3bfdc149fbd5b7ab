"""Replacing what a pattern matches, in a reply that comes in pieces."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from meshflow import AgentContext, ToolCall
from meshflow.middleware import Middleware
from meshflow.middleware._shared import Proceed, positive
from meshflow.middleware._substitution import Replacement, Substitution
from meshflow.models import Emit, Reply, Request


class Redact(Middleware):
    """Does `re.sub` on a reply and on its reasoning, however their tokens are split.

    Args:
        pattern: A regular expression, as text or compiled.
        replacement: As for `re.sub`: a template, or a function of the match.
        longest: The most characters that a match may need, with any lookahead or lookbehind.
            The reader is that far behind the model.
    """

    def __init__(
        self,
        pattern: str | re.Pattern[str],
        replacement: Replacement = "[redacted]",
        *,
        longest: int = 200,
    ) -> None:
        self._pattern = re.compile(pattern)
        self._pattern.sub(replacement, "")  # so that a bad template or a bytes pattern fails here
        self._replacement = replacement
        self._longest = positive("longest", longest)

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        redacting = _Redacting(
            emit, partial(Substitution, self._pattern, self._replacement, self._longest)
        )
        reply = await proceed(request, redacting)
        await redacting.end()
        if not redacting.has_replaced:
            return reply
        return attrs.evolve(reply, opaque={}, tool_calls=[*map(self._clean, reply.tool_calls)])

    def _clean(self, call: ToolCall) -> ToolCall:
        """Drop a call's opaque data only if the pattern matches it.

        That data is usually a bare signature, which its provider demands back.
        """
        holds_some = self._pattern.search(json.dumps(call.opaque, ensure_ascii=False))
        return attrs.evolve(call, opaque={}) if holds_some else call


class _Redacting:
    """The model's `Emit`. What it holds when a reply fails is dropped: it may be half a match."""

    def __init__(self, emit: Emit, new_substitution: Callable[[], Substitution]) -> None:
        self.has_replaced = False
        self._emit = emit
        self._new = new_substitution
        self._text, self._reasoning = self._new(), self._new()

    async def __call__(self, text: str) -> None:
        if (shown := self._text.feed(text)) and self._reasoning.has_begun:
            await self._end_reasoning()  # or its last words would come after the text
        await self._emit(shown)

    async def reasoning(self, text: str) -> None:
        await self._emit.reasoning(self._reasoning.feed(text))

    async def _end_reasoning(self) -> None:
        reasoning, self._reasoning = self._reasoning, self._new()
        await self._emit.reasoning(reasoning.finish())
        self.has_replaced |= reasoning.has_replaced

    async def end(self) -> None:
        if self._reasoning.has_begun:
            await self._end_reasoning()
        if self._text.has_begun:
            await self._emit(self._text.finish())
        self.has_replaced |= self._text.has_replaced

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    @property
    def started(self) -> bool:
        return self._text.has_begun or self._reasoning.has_begun or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._text, self._reasoning = self._new(), self._new()
        await self._emit.reset(error)
