"""Where `meshflow.otel` plugs in. Until it does, a span costs one attribute lookup."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

_NOTHING = nullcontext()

in_middleware: ContextVar[bool] = ContextVar("meshflow in middleware", default=False)
"""Spans hold no content while this is set, since a guard shows its judge what it may refuse."""


class Tracer:
    """Each method gives a context that one task enters and leaves, around that piece of work."""

    def run(self, run: Any, /) -> AbstractContextManager[object]:
        return _NOTHING

    def node(self, call: Any, /) -> AbstractContextManager[object]:
        return _NOTHING

    def request(self, account: Any, /) -> AbstractContextManager[object]:
        return _NOTHING

    def tool(self, call: Any, agent: str, /) -> AbstractContextManager[object]:
        return _NOTHING


tracer = Tracer()
