"""Checking a reply as it is written, and showing only what has passed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from meshflow import AgentContext, Blocked, Citation
from meshflow.middleware import Middleware
from meshflow.middleware._checking import Check, checked, require_pass, side_by_side
from meshflow.middleware._escapes import LONGEST_ESCAPE, readings
from meshflow.middleware._shared import MAX_HELD, Proceed, flag, positive, without_reasoning
from meshflow.models import Emit, Reply, Request

PIECES_PER_CHECKPOINT = 64


class OutputGuard(Middleware):
    """Checks the reply so far while the model goes on, and shows only text that has passed.

    A refusal cancels the request, and fails the agent with `Blocked`. Reasoning is dropped, and
    tool calls wait for the last verdict.

    Args:
        check: `await check(ctx, text)` returns `True`, or else `False` or a reason for the user.
            JSON that has escapes is checked as it is written, and again as it reads.
        every: How many new characters call for a check. Text is shown once a check has passed it
            and this many more, so no part of a refused phrase up to this length is ever shown.
        tools: Also check tools' arguments, progress and results. Readers do not get one that is
            refused, and the agent goes on.
    """

    def __init__(self, check: Check, *, every: int = 200, tools: bool = True) -> None:
        self._check = checked(check)
        self._every = positive("every", every)
        if not flag("tools", tools):
            self.may_show = super().may_show  # type: ignore[method-assign]

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        gate = _Gate(emit, partial(self._require_pass, ctx), self._every)
        reply: Reply

        async def ask() -> None:
            nonlocal reply
            reply = await proceed(request, gate)
            gate.end()

        await side_by_side(ask, gate.check_and_release)
        return without_reasoning(reply) if gate.has_reasoned else reply

    async def check_citation(self, ctx: AgentContext[Any], citation: Citation) -> Citation | None:
        text = "\n".join(filter(None, (citation.title, citation.url, citation.quote)))
        return citation if await self._passes(ctx, text) else None

    async def may_show(self, ctx: AgentContext[Any], text: str) -> bool:
        return await self._passes(ctx, text)

    async def _passes(self, ctx: AgentContext[Any], text: str) -> bool:
        try:
            await self._require_pass(ctx, text)
        except Blocked:
            return False
        return True

    async def _require_pass(self, ctx: AgentContext[Any], text: str) -> None:
        for reading in readings(text) if '"' in text else [text]:
            await require_pass(self._check, ctx, reading, is_task=False)


def _tail_of(text: str, wanted: int) -> int:
    """The length of an end of `text` that says `wanted` characters, whatever escapes it has."""
    length = wanted
    if "\\" in text[-wanted - LONGEST_ESCAPE :]:
        wanted += 2 * LONGEST_ESCAPE  # either end may be part of one
    while length < len(text) and len([*readings(text[-length:])][-1]) < wanted:
        length += (wanted + 1) // 2
    return length


class _Draft:
    """The text since the last reset. `checked` and `shown` are lengths."""

    def __init__(self, tail: int) -> None:
        self.parts: list[str] = []
        self.length = self.checked = self.shown = 0
        self.tail = tail
        """How much of what has passed is held, since it may begin a phrase that will not."""
        self.scope = anyio.CancelScope()


class _Gate:
    """The model's `Emit`. Run `check_and_release` beside the model, and call `end` after it."""

    def __init__(self, emit: Emit, check: Callable[[str], Awaitable[None]], every: int) -> None:
        self.has_reasoned = False
        self._emit = emit
        self._check = check
        self._every = every
        self._draft = _Draft(every)
        self._pieces = 0
        self._has_ended = False
        self._due, self._progress = anyio.Event(), anyio.Event()
        self._sending = anyio.Lock(fast_acquire=True)

    async def check_and_release(self) -> None:
        while True:
            draft = self._draft
            with draft.scope:
                while not (self._has_ended and draft.shown == draft.length):
                    await self._advance(draft)
            if draft is self._draft:
                return

    async def _advance(self, draft: _Draft) -> None:
        while not self._has_ended and draft.length - draft.checked < self._every:
            self._due = anyio.Event()
            await self._due.wait()
        draft.parts = [text := "".join(draft.parts)]
        if draft.checked < len(text):
            await self._check(text)
            draft.checked = len(text)
        is_whole = self._has_ended and draft.checked == draft.length
        draft.tail = 0 if is_whole else _tail_of(text, self._every)
        end = len(text) - draft.tail
        if end > draft.shown:
            async with self._sending:
                await self._emit(text[draft.shown : end])
            draft.shown = end
        self._wake_the_model()

    def _wake_the_model(self) -> None:
        self._progress.set()
        self._progress = anyio.Event()

    def end(self) -> None:
        self._has_ended = True
        self._due.set()

    async def __call__(self, text: str) -> None:
        draft = self._draft
        if text:
            draft.parts.append(text)
            draft.length += len(text)
        if draft.length - draft.checked >= self._every:
            self._due.set()
        while self._draft.length - self._draft.shown > self._draft.tail + self._every + MAX_HELD:
            await self._progress.wait()
        await self._pace()

    async def reasoning(self, text: str) -> None:
        self.has_reasoned |= bool(text)
        await self._pace()

    async def _pace(self) -> None:
        """Let the check, or a cancel, get at a model that never waits for anything."""
        self._pieces += 1
        if self._pieces % PIECES_PER_CHECKPOINT == 0:
            await anyio.lowlevel.checkpoint()

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    @property
    def started(self) -> bool:
        return self._draft.length > 0 or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._draft.scope.cancel()
        self._draft = _Draft(self._every)
        self._wake_the_model()
        async with self._sending:
            await self._emit.reset(error)
