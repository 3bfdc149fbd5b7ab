"""Replacing what a pattern matches, in a reply that comes in pieces and in tool calls."""

from __future__ import annotations

import re
from typing import Any

import attrs

from meshflow import AgentContext, Citation, ToolCall
from meshflow.middleware import Middleware
from meshflow.middleware._json_search import JsonSearch
from meshflow.middleware._search import Replacement, Rule, TooSlow, replaced
from meshflow.middleware._shared import Proceed, flag, positive, without_reasoning
from meshflow.models import Emit, Reply, Request

TEXT_AHEAD = 200
"""How many characters of text wait for reasoning that has broken off in a possible match."""

_CUT_SHORT = ("length", "content_filter", "incomplete")
_LONE_STRING = re.compile(r'\s*"(?:[^"\\]++|\\.)*+"\s*')


class Redact(Middleware):
    """Replaces what a pattern matches in a reply and its reasoning, however their tokens are split.

    It holds text back for as long as that could be the start of a match. Within JSON it matches
    the values too, whatever escapes they are written with.

    Args:
        pattern: A regular expression, as text or compiled.
        replacement: As for `re.sub`: a template, or a function of the match.
        longest: It holds back at most this many characters and 4,096 more. Then the agent fails,
            and none of them is shown.
        tools: Also replace matches in what readers get of tools' arguments, progress and results.
    """

    def __init__(
        self,
        pattern: str | re.Pattern[str],
        replacement: Replacement = "[redacted]",
        *,
        longest: int = 16_384,
        tools: bool = True,
    ) -> None:
        self._rule = Rule(pattern, replacement, positive("longest", longest))
        if not flag("tools", tools):
            self.show = super().show  # type: ignore[method-assign]

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        redacting = _Redacting(emit, self._rule, is_json=request.output_schema is not None)
        reply = await proceed(request, redacting)
        await redacting.end(is_whole=reply.finish_reason not in _CUT_SHORT)
        return without_reasoning(reply) if redacting.has_replaced else reply

    async def check_citation(self, ctx: AgentContext[Any], citation: Citation) -> Citation:
        url, title, quote = map(self._masked, (citation.url, citation.title, citation.quote))
        return attrs.evolve(citation, url=url, title=title, quote=quote)

    def show(self, call: ToolCall, text: str) -> str:
        return self._masked(text)

    def _masked(self, text: str) -> str:
        is_string = _LONE_STRING.fullmatch(text) is not None
        try:
            return _Masking(self._rule, is_json=is_string).feed(text, is_last=True)
        except TooSlow as error:  # the model still gets the text, so the agent can go on
            return f"[not shown: {error}]"


class _Masking:
    """Takes a text in pieces, and gives back as much as is known, with its matches replaced."""

    def __init__(self, rule: Rule, *, is_json: bool = False) -> None:
        self.has_replaced = False
        self.held = ""
        self._search = JsonSearch(rule, is_json=is_json)

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        start = self._search.settled
        spans = self._search.feed(piece, is_last=is_last)
        text, length = self.held + piece, self._search.settled - start
        text, self.held = text[:length], text[length:]
        if not spans:
            return text
        self.has_replaced = True
        return replaced(text, spans, start)


class _Redacting:
    """The model's `Emit`. What it holds when a reply fails is dropped: it may be half a match."""

    def __init__(self, emit: Emit, rule: Rule, *, is_json: bool) -> None:
        self.has_replaced = False
        self._emit = emit
        self._rule = rule
        self._is_json = is_json
        self._start_again()

    def _start_again(self) -> None:
        self._text = _Masking(self._rule, is_json=self._is_json)
        self._has_text = False
        self._reasoning: _Masking | None = None
        self._waiting = ""
        """Text that may be shown once the reasoning before it has been."""

    async def __call__(self, text: str) -> None:
        self._has_text |= bool(text)
        shown = self._text.feed(text)
        if shown and self._reasoning is not None:
            shown, self._waiting = "", self._waiting + shown
            if not self._reasoning.held.strip() or len(self._waiting) > TEXT_AHEAD:
                await self._end_reasoning()
                shown, self._waiting = self._waiting, ""
        await self._emit(shown)

    async def reasoning(self, text: str) -> None:
        if text:
            self._reasoning = self._reasoning or _Masking(self._rule)
            text = self._reasoning.feed(text)
            self.has_replaced |= self._reasoning.has_replaced
        await self._emit.reasoning(text)

    async def _end_reasoning(self) -> None:
        reasoning, self._reasoning = self._reasoning, None
        if reasoning is not None:
            await self._emit.reasoning(reasoning.feed("", is_last=True))
            self.has_replaced |= reasoning.has_replaced

    async def end(self, *, is_whole: bool) -> None:
        """A reply that was cut short may end in most of a match, so what is held is dropped."""
        if is_whole:
            await self._end_reasoning()
        rest = self._text.feed("", is_last=True) if is_whole and self._has_text else ""
        self.has_replaced |= self._text.has_replaced or bool(self._text.held)
        self.has_replaced |= self._reasoning is not None and bool(self._reasoning.held)
        await self._emit(self._waiting + rest)

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    @property
    def started(self) -> bool:
        return self._has_text or self._reasoning is not None or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._start_again()
        await self._emit.reset(error)
