"""Renders a run from its log, for a chat client that the run is not attached to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

import anyio
import attrs

from meshflow._data.chunks import StreamChunk, is_search
from meshflow._data.open_nodes import OpenNodes
from meshflow._runs.follower import Follower
from meshflow._runs.log import parse_lines
from meshflow._runs.log_table import cancelled_nodes, lost_result
from meshflow._runs.seen import SavedStream, Seen, tally
from meshflow._runs.view import EndState, Failure, Renderer


async def read_along(
    follower: Follower, renderer: Renderer, write: Callable[[str], Awaitable[None]], *, waits: bool
) -> None:
    """Write the run from its start, up to its end. Unless it `waits`, a pause ends this too.

    So does a pause for one of the client's own tools, whose result it sends only afterwards.
    """
    view = _LoggedView(follower.run_id, "" if follower.table.needs_log else follower.run_id, waits)
    render = renderer(view)

    async def deliver(events: list[tuple[str | None, str]]) -> None:
        rendered = [
            render((None, each, ""))
            for (event_id, _), chunk in zip(events, parse_lines(e[1] for e in events), strict=True)
            for each in view.told(chunk, is_saved="s" in (event_id or ""))
        ]
        if text := "".join(rendered):
            await write(text)
        if waits and not view.waits:
            scope.cancel()

    with anyio.CancelScope() as scope:
        await follower.follow(deliver, waits=waits)


@attrs.define
class _LoggedView:
    """It is the `RunView` of all a run's attempts, as one stream that says nothing twice."""

    run_id: str
    answer_to: str
    waits: bool
    ending: EndState = attrs.field(default=EndState("running"), init=False)
    is_pausing: bool = attrs.field(default=False, init=False)
    has_approver: bool = attrs.field(default=False, init=False)
    _stream: SavedStream = attrs.field(factory=SavedStream, init=False)
    _nodes: OpenNodes = attrs.field(factory=OpenNodes, init=False)
    _counts: Counter[str] = attrs.field(factory=Counter, init=False)
    """The client has this much from earlier attempts."""
    _seen: Seen | None = attrs.field(default=None, init=False)
    _held: list[StreamChunk] = attrs.field(factory=list, init=False)
    """Only what follows these tells whether their nodes have paused."""
    _error: StreamChunk | None = attrs.field(default=None, init=False)

    def has_seen(self, chunk: StreamChunk) -> bool:
        return self._seen is not None and self._seen(chunk)

    def told(self, chunk: StreamChunk, *, is_saved: bool) -> Iterator[StreamChunk]:
        """Render each of these before the next is taken."""
        if self._seen is None and self._counts:
            self._seen = Seen(self._counts, is_saved=is_saved)
        if chunk.kind == "restart":
            ends = [*self._held, *cancelled_nodes(self._nodes)]
            self._stream.add(resets := list(self._resets(ends)))
            # Unlike a tool's call, a search that was cut off does not go on under its id.
            searches = map(lost_result, filter(is_search, self._nodes.calls.values()))
            self._held = [*searches, *resets, *ends]
            self._counts |= tally(self._stream.chunks())
            self._nodes, self._seen = OpenNodes(), None
        self._nodes.add(chunk)
        if chunk.kind == "node_cancelled":
            self._held.append(chunk)
            return
        self._stream.add([chunk])
        self._error = chunk if chunk.is_error else self._error
        self.is_pausing = chunk.is_done and chunk.metadata["status"] == "paused"
        if chunk.is_done:
            self.ending = self._ending(chunk)
            self.waits &= not any("on_client" in call for call in chunk.metadata.get("pending", ()))
        held, self._held = self._held, []
        yield from (*held, chunk)

    def _resets(self, ends: list[StreamChunk]) -> Iterator[StreamChunk]:
        """Take back the replies that were cut off, since the next attempt writes them again."""
        for end in ends:
            if cut := self._stream.open_reply(end.node_id):
                kept, data = end.content.removesuffix(cut), {"reason": "the run has been resumed"}
                yield attrs.evolve(end, kind="reset", content=kept, metadata=data)

    def _ending(self, done: StreamChunk) -> EndState:
        status, failure = done.metadata["status"], None
        if status == "failed" and (said := done.metadata.get("failure")) is not None:
            failure = Failure(said["type"], said["message"], said["metadata"])
        elif status == "failed" and self._error is not None:  # a reader has ended a dead run
            failure = Failure(self._error.metadata["type"], self._error.content, {})
        return EndState(status, done.metadata["finish_reason"], failure)
