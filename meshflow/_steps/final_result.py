"""A final tool's result as a reply. Readers get neither until middleware has passed it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from meshflow._data.errors import Blocked
from meshflow._steps.settings import ProceedWithModel
from meshflow.models._base import Emit, Reply, Request


@attrs.frozen
class FinalResult:
    text: str
    settle: Callable[[str | Blocked], None]
    """Gets the reply's text or its refusal, before any of that is sent."""

    async def write(self, request: Request, emit: Emit) -> Reply:
        """What stands in for the model."""
        await emit(self.text)
        return Reply()

    async def through(self, middleware: ProceedWithModel, request: Request, emit: Emit) -> Reply:
        draft = _Draft(emit)
        try:
            reply = await middleware(request, draft)
        except Blocked as refusal:
            self.settle(refusal)
            raise
        self.settle(text := "".join(draft.parts))
        await emit(text)
        return reply


class _Draft:
    """An `Emit` that keeps the text."""

    def __init__(self, emit: Emit) -> None:
        self.parts: list[str] = []
        self._emit = emit

    async def __call__(self, text: str) -> None:
        self.parts.append(text)

    async def reasoning(self, text: str) -> None:
        await self._emit.reasoning(text)

    def count(self, **totals: Any) -> None:
        """No model is asked, so there is nothing to count."""

    @property
    def started(self) -> bool:
        return any(self.parts) or self._emit.started

    async def reset(self, error: Exception) -> None:
        self.parts.clear()
        await self._emit.reset(error)
