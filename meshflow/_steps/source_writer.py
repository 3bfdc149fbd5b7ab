"""Turns one reply's searches and citations into chunks.

They are sent as they come where no middleware has a say in them. The rest are sent once the reply
has passed the middleware and has been saved.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence

import attrs

from meshflow._data.chunks import StreamChunk, citation_metadata
from meshflow._data.citations import Citation, without_offsets
from meshflow._data.messages import ToolCall, new_call_id
from meshflow._data.searches import SEARCH_TOOL, Search, ShownSearch
from meshflow._engine.open_node import OpenNode
from meshflow._steps.settings import NodeContext
from meshflow._steps.showing import Showing
from meshflow.models._base import Reply

Check = Callable[[Citation], Awaitable[Citation | None]]

CHECKS_AT_ONCE = 8
UNFINISHED = "the reply ended before this search had a result"

_as_json = json.JSONEncoder(ensure_ascii=False).encode


class SourceWriter:
    """`offset` is the length of the node's text before this reply."""

    def __init__(self, ctx: NodeContext, node: OpenNode, offset: int) -> None:
        self.citations: list[Citation] = []
        """Those that have been sent as they came."""
        self.searches: list[ShownSearch] = []
        """Those of the whole reply, as readers get them."""
        self._ctx = ctx
        self._node = node
        self._offset = offset
        self._unnoted: list[StreamChunk] = []
        self._live: dict[str, ShownSearch] = {}
        """The searches that have been sent as they came, by the provider's ids."""
        self._open: dict[str, ShownSearch] = {}
        self._unsent: list[ShownSearch] = []

    # While the model writes

    async def report(self, found: Search | Citation) -> None:
        if isinstance(found, Citation):
            self.citations.append(found)
            self._unnoted.append(self._node.send_unnoted("citation", *self._about(found)))
            return await self._ctx.pace()
        if (key := found.id) not in self._open:
            self._live[key] = self._open[key] = _shown(found, new_call_id())
            self._node.send("tool_call", *self._open[key].call())
            await self._ctx.pace()
        if found.sources is not None and key in self._open:
            self._live[key] = _shown(found, self._open.pop(key).call_id)
            self._node.send("tool_result", *self._live[key].result())
            await self._ctx.pace()
        return None

    def end_searches(self) -> None:
        """Give a result to each that is under way, since its request has ended."""
        while self._open:
            self._node.send("tool_result", *self._open.pop(next(iter(self._open))).result())

    def take_back(self) -> None:
        """The text has been reset, which drops its citations. The searches did happen."""
        self.citations, self._unnoted = [], []

    def note(self) -> None:
        """A journal keeps the reply's tokens as one chunk, which its citations must follow."""
        for chunk in self._unnoted:
            self._ctx.recorder.note(chunk)
        self._unnoted = []

    # Once the reply is whole

    async def settle(
        self, reply: Reply, text: str, showing: Showing | None, check: Check | None
    ) -> Reply:
        """Returns `reply` with its citations as they fit `text`, and as readers may get them."""
        citations = reply.citations
        if reply.cited_text not in (None, text) or any((c.end or 0) > len(text) for c in citations):
            citations = without_offsets(citations)
        if check is not None and citations:
            citations = await self._checked(citations, check)
        for search in reply.searches:
            if (shown := self._live.get(search.id)) is None:
                shown = _shown(search, new_call_id())
                if showing is not None and not self._ctx.is_quiet:
                    call = ToolCall(SEARCH_TOOL, shown.arguments, id=shown.call_id)
                    arguments = await showing.text(call, shown.arguments)
                    outcome = await showing.text(call, shown.outcome)
                    shown = attrs.evolve(shown, arguments=arguments, outcome=outcome)
                self._unsent.append(shown)
            self.searches.append(shown)
        return attrs.evolve(reply, citations=citations)

    async def _checked(self, citations: Sequence[Citation], check: Check) -> tuple[Citation, ...]:
        """Each source is checked once, however many passages cite it."""
        passed: dict[Citation, Citation | None] = {}

        async def check_one(source: Citation) -> None:
            passed[source] = await check(source)

        async with self._ctx.open_group() as group:
            group.start_each(check_one, without_offsets(citations), CHECKS_AT_ONCE)
        return tuple(
            attrs.evolve(source, start=each.start, end=each.end)
            for each in citations
            if (source := passed[without_offsets([each])[0]]) is not None
        )

    async def send_rest(self, reply: Reply, *, is_replayed: bool) -> None:
        await self.send_searches(self._unsent, is_replayed=False)
        sent = set(self.citations)
        for citation in (each for each in reply.citations if each not in sent):
            content, about = self._about(citation)
            self._node.send("citation", content, about | _marks(is_replayed))
            await self._ctx.pace()

    async def send_searches(self, searches: Iterable[ShownSearch], *, is_replayed: bool) -> None:
        for search in searches:
            content, about = search.call()
            self._node.send("tool_call", content, about | _marks(is_replayed))
            try:
                await self._ctx.pace()
            finally:
                content, about = search.result()
                self._node.send("tool_result", content, about | _marks(is_replayed))
            await self._ctx.pace()

    def _about(self, citation: Citation) -> tuple[str, dict[str, object]]:
        return citation.url, citation_metadata(citation, self._offset)


def _marks(is_replayed: bool) -> dict[str, object]:
    return {"replayed": True} if is_replayed else {}


def _shown(search: Search, call_id: str) -> ShownSearch:
    arguments = _as_json({"queries": search.queries})
    if search.sources is None:
        return ShownSearch(call_id, arguments, UNFINISHED, "interrupted")
    if search.error:
        return ShownSearch(call_id, arguments, search.error, "error")
    return ShownSearch(call_id, arguments, _as_json(search.sources))
