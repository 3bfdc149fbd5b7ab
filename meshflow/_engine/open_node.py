"""An open node: everything between a start chunk and the one chunk that closes it."""

from __future__ import annotations

from types import TracebackType
from typing import Any, Self

import anyio

from meshflow._data.errors import leaves
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.context import Context


class OpenNode:
    """Sends the start chunk on entry, and the closing chunk however the block is left."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.id = 0
        self.parts: list[str] = []
        """The node's text so far."""
        self.own_usage = NO_USAGE
        self._kind = "node" if ctx.task_description is None else "task"
        self._opened_at = 0.0

    async def __aenter__(self) -> Self:
        ctx = self.ctx
        self._opened_at = anyio.current_time()
        if not ctx.quiet:
            metadata: dict[str, Any] = {"parent_id": ctx.node_id}
            if ctx.task_description is not None:
                metadata["description"] = ctx.task_description
            self.id = ctx.node_id = next(ctx.run.node_ids)
            ctx.run.errors.flush()
            self.send(f"{self._kind}_start", "", metadata)
        try:
            await ctx.pace()
        except BaseException as error:
            self._close(error)
            raise
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not isinstance(error, GeneratorExit):
            self._close(error)

    def send(self, kind: str, content: str, metadata: dict[str, Any]) -> None:
        self.ctx.send(kind, content, metadata, self.id)

    @property
    def usage(self) -> Usage:
        return self.own_usage if self._kind == "node" else self.ctx.usage

    def _close(self, error: BaseException | None) -> None:
        ctx, text = self.ctx, "".join(self.parts)
        metadata = self.usage.to_dict()
        if error is None:
            metadata["finish_reason"] = ctx.finish_reason
            metadata["duration_s"] = anyio.current_time() - self._opened_at
            self.send(f"{self._kind}_end", text, metadata)
            return
        failure = ctx.failure_in(error)
        if failure is None or ctx.knows(failure) or not ctx.report(failure, self.id, self.usage):
            self.send("node_cancelled", text, metadata)
        if failure is not None and failure not in leaves(error):
            raise failure  # made just now, so it must travel on as the one that was reported
