"""Checking a task while the model is already at work on it."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel
import attrs

from meshflow import AgentContext, Blocked, Message
from meshflow.middleware import Middleware
from meshflow.middleware._checking import Check, checked, require_pass, side_by_side
from meshflow.middleware._shared import MAX_HELD, Proceed
from meshflow.models import Emit, Reply, Request


class InputGuard(Middleware):
    """Checks an agent's task while its first request runs, and holds the reply until the verdict.

    A refusal cancels the request, and fails the agent with `Blocked`. A message that is sent to
    the run is checked before the request that has it, and if it is refused the agent goes on.
    So is the task of an earlier turn of the thread, if that turn has no answer.

    Args:
        check: `await check(ctx, task)` returns `True`, or else `False` or a reason for the user.
    """

    def __init__(self, check: Check) -> None:
        self._check = checked(check)

    async def check_message(self, ctx: AgentContext[Any], message: Message) -> None:
        if refusal := await self._refusal_of(ctx, message.content):
            ctx.refuse(message, refusal)

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        for message in ctx.new_messages:  # middleware that wraps this one may call only `model`
            await self.check_message(ctx, message)
        request = await self._without_refused_turns(ctx, request)
        if self in ctx.state:  # the task has passed
            return await proceed(request, emit)
        held, key = _Held(emit), self._key(ctx)
        outcome: Reply | Exception

        async def ask() -> None:
            nonlocal outcome
            try:
                outcome = await proceed(request, held)
            except Exception as error:  # it waits too, since a refusal would be the real cause
                outcome = error

        async def require_passed_task() -> None:
            await require_pass(self._check, ctx, ctx.task, is_task=True)

        async def check() -> None:
            await ctx.step(require_passed_task, key=key)
            ctx.state[self] = True
            await held.release()

        await side_by_side(ask, check)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _without_refused_turns(self, ctx: AgentContext[Any], request: Request) -> Request:
        """The thread keeps the verdicts, so that each such task is checked once."""
        if not (tasks := {m.content for m in request.messages if ctx.is_unanswered(m)}):
            return request
        key = f"{self._key(ctx)} of {ctx.name}"
        passed: dict[str, bool] = ctx.recall(key) or {}
        digests = {text: hashlib.sha256(ascii(text).encode()).hexdigest()[:32] for text in tasks}
        for text in sorted(text for text in tasks if digests[text] not in passed):
            passed[digests[text]] = not await self._refusal_of(ctx, text)
            ctx.remember(key, passed)
        kept = [
            m for m in request.messages if not ctx.is_unanswered(m) or passed[digests[m.content]]
        ]
        return attrs.evolve(request, messages=tuple(kept))

    async def _refusal_of(self, ctx: AgentContext[Any], text: str) -> str:
        """Returns why a message is refused, or nothing. Each text is checked once in a task."""
        refusals: dict[str, str] = ctx.state.setdefault((self, "messages"), {})
        if text not in refusals:
            try:
                await require_pass(self._check, ctx, text, is_task=True)
                refusals[text] = ""
            except Blocked as blocked:
                refusals[text] = blocked.reason or "the message was refused"
        return refusals[text]

    def _key(self, ctx: AgentContext[Any]) -> str:
        """The key under which a journal saves the check, so that a resume does not repeat it."""
        guards = ctx.state.setdefault(InputGuard, [])
        if self not in guards:
            guards.append(self)
        return f"InputGuard {guards.index(self)} {getattr(self._check, '__name__', '')}"


class _Held:
    """An `Emit` that keeps its pieces until `release`, and makes the model wait if that is long."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._pieces: deque[tuple[Callable[[str], Awaitable[None]], str]] = deque()
        self._size = 0
        self._has_passed = False
        self._released = anyio.Event()

    async def release(self) -> None:
        self._has_passed = True
        while self._pieces:
            send, text = self._pieces.popleft()
            await send(text)
        self._released.set()

    async def __call__(self, text: str) -> None:
        await self._send(self._emit, text)

    async def reasoning(self, text: str) -> None:
        await self._send(self._emit.reasoning, text)

    async def _send(self, send: Callable[[str], Awaitable[None]], text: str) -> None:
        if self._released.is_set():
            return await send(text)
        if text:
            self._pieces.append((send, text))
            self._size += len(text)
        return await (
            self._released.wait() if self._size > MAX_HELD else anyio.lowlevel.checkpoint()
        )

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    @property
    def started(self) -> bool:
        return bool(self._pieces) or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._pieces.clear()
        self._size = 0
        if self._has_passed:  # a piece may be on its way
            await self._released.wait()
        await self._emit.reset(error)
