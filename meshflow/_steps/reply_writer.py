"""The last `Emit` in the chain, which turns one reply into chunks."""

from __future__ import annotations

from collections.abc import Sequence

from meshflow._data.errors import describe
from meshflow._data.searches import ShownSearch
from meshflow._engine.open_node import OpenNode
from meshflow._steps.draft_writer import DraftWriter
from meshflow._steps.settings import NodeContext
from meshflow._steps.source_writer import SourceWriter
from meshflow.models._meter import OwnEmit, misuse_of_emit


class ReplyWriter(OwnEmit):
    """Implements `Emit`. Without `can_reset`, the reader has no way to take text back."""

    drafts: DraftWriter | None = None
    sources: SourceWriter | None = None
    """It is made only for a reply that may have searches or citations."""

    def __init__(self, ctx: NodeContext, node: OpenNode, *, can_reset: bool) -> None:
        self.runs_user_code = ctx.has_on_chunk
        self._ctx = ctx
        self._node = node
        self._can_reset = can_reset
        self._start = len(node.parts)
        self._reasoned = False
        self._is_open = True

    async def __call__(self, text: str) -> None:
        if not (self._is_open and isinstance(text, str)):
            raise misuse_of_emit(text, is_open=self._is_open)
        if (wait := self._node.write(text)) is not None:
            await wait

    async def reasoning(self, text: str) -> None:
        if not (self._is_open and isinstance(text, str)):
            raise misuse_of_emit(text, is_open=self._is_open)
        if text:
            self._reasoned = True
            self._node.send("reasoning", text, {})
        await self._ctx.pace()

    def count(self, **totals: int | None) -> None:
        """Counts stop at the meter of the request that they are about."""

    @property
    def started(self) -> bool:
        return self._reasoned or len(self._node.parts) > self._start

    async def reset(self, error: Exception) -> None:
        if not self._is_open:
            raise misuse_of_emit("", is_open=False)
        await self.take_back(error)

    @property
    def text(self) -> str:
        return "".join(self._node.parts[self._start :])

    def open_sources(self) -> SourceWriter:
        if self.sources is None:
            offset = sum(map(len, self._node.parts[: self._start]))
            self.sources = SourceWriter(self._ctx, self._node, offset)
        return self.sources

    async def take_back(self, error: Exception) -> None:
        """`reset`, for the agent, which may still refuse a reply once it is whole."""
        node = self._node
        await self._ctx.raise_if_stopped()
        if not self._can_reset:
            if self.text:
                raise error
        elif self.started:
            del node.parts[self._start :]
            node.send("reset", "".join(node.parts), {"reason": describe(error)})
            if self.drafts is not None:
                self.drafts.forget()
            if self.sources is not None:
                self.sources.take_back()
        if self.drafts is not None:
            self.drafts.take_back()
        self._reasoned = False
        await self._ctx.pace()

    async def replay(self, text: str, searches: Sequence[ShownSearch]) -> None:
        self.close()
        await self._ctx.raise_if_stopped()
        if searches:
            await self.open_sources().send_searches(searches, is_replayed=True)
        self._node.replay(text)
        await self._ctx.pace()

    def note_text(self) -> None:
        self._node.note_reply(self.text)
        if self.sources is not None:
            self.sources.note()

    def close(self) -> None:
        if self.drafts is not None:  # a task that middleware has left behind may still write
            self.drafts.close()
        if self.sources is not None:
            self.sources.end_searches()
        self._is_open = False
