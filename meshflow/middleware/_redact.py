"""Replacing what a pattern matches, in a reply that comes in pieces."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from meshflow import AgentContext, MeshflowError, ToolCall
from meshflow.middleware import Middleware
from meshflow.middleware._shared import MAX_HELD, Proceed, positive
from meshflow.models import Emit, Reply, Request

Replacement = str | Callable[[re.Match[str]], str]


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
            emit, partial(_Substitution, self._pattern, self._replacement, self._longest)
        )
        reply = await proceed(request, redacting)
        await redacting.end()
        if not redacting.has_replaced:
            return reply
        return attrs.evolve(reply, opaque={}, tool_calls=[*map(self._clean, reply.tool_calls)])

    def _clean(self, call: ToolCall) -> ToolCall:
        """A call's opaque data is usually a bare signature, which its provider demands back."""
        holds_some = self._pattern.search(json.dumps(call.opaque, ensure_ascii=False))
        return attrs.evolve(call, opaque={}) if holds_some else call


class _Substitution:
    """One `re.sub`, fed in pieces. It gives back the text that nothing later can change."""

    def __init__(self, pattern: re.Pattern[str], replacement: Replacement, longest: int) -> None:
        self.has_replaced = False
        self.text = ""
        """Some text that is done with, for lookbehinds, and from `_start` on what is held."""
        self._start = 0
        self._pattern = pattern
        self._replacement = replacement
        self._longest = longest

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        text, position = self.text + piece, self._start
        # Two characters after a match can matter: `$` matches before a last newline.
        settled = len(text) + 1 if is_last else len(text) - self._longest - 1
        if settled <= position:
            self.text = text
            return ""
        matches = list(self._pattern.finditer(text, position))
        # A match that reaches into the unsettled part may yet grow, so all of it is held.
        end = min([settled, *(match.start() for match in matches if match.end() >= settled)])
        if len(text) - end > 2 * self._longest + MAX_HELD:
            raise MeshflowError(f"Redact has a match far past longest={self._longest}; raise that")
        done: list[str] = []
        for match in matches:
            if match.start() < end:
                done += text[position : match.start()], self._replace(match)
                position = match.end()
        cut = max(0, end - self._longest - 1)
        self.text, self._start = text[cut:], end - cut
        return "".join(done) + text[position:end]

    def _replace(self, match: re.Match[str]) -> str:
        self.has_replaced, replacement = True, self._replacement
        return replacement(match) if callable(replacement) else match.expand(replacement)


class _Redacting:
    """The model's `Emit`. What it holds when a reply fails is dropped: it may be half a match."""

    def __init__(self, emit: Emit, new_substitution: Callable[[], _Substitution]) -> None:
        self.has_replaced = False
        self._emit = emit
        self._new = new_substitution
        self._text, self._reasoning = self._new(), self._new()

    async def __call__(self, text: str) -> None:
        if (shown := self._text.feed(text)) and self._reasoning.text:
            await self._end_reasoning()  # or its last words would come after the text
        await self._emit(shown)

    async def reasoning(self, text: str) -> None:
        await self._emit.reasoning(self._reasoning.feed(text))

    async def _end_reasoning(self) -> None:
        reasoning, self._reasoning = self._reasoning, self._new()
        await self._emit.reasoning(reasoning.feed("", is_last=True))
        self.has_replaced |= reasoning.has_replaced

    async def end(self) -> None:
        if self._reasoning.text:
            await self._end_reasoning()
        if self._text.text:
            await self._emit(self._text.feed("", is_last=True))
        self.has_replaced |= self._text.has_replaced

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    @property
    def started(self) -> bool:
        return bool(self._text.text or self._reasoning.text) or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._text, self._reasoning = self._new(), self._new()
        await self._emit.reset(error)
