"""An open node: everything between a start chunk and the one chunk that closes it."""

from __future__ import annotations

import time
from collections.abc import Awaitable
from types import TracebackType
from typing import Any, Self

import anyio

from meshflow._data.chunks import StreamChunk, delta_chunk, token_chunk
from meshflow._data.errors import leaves
from meshflow._engine.call import Call

_NUMBERED = ("member", "task", "call", "run")


class OpenNode:
    """Sends the start chunk on entry, and the closing chunk however the block is left.

    In a quiet call it sends nothing, and only keeps the text.
    """

    def __init__(
        self, call: Call, kind: str, metadata: dict[str, Any] | None, totals: bool
    ) -> None:
        self.parts: list[str] = []
        """The node's text so far."""
        self.finish_reason = "stop"
        """For the end chunk."""
        self._call = call
        self._run = call.run
        self._kind = kind
        self._metadata = metadata
        self._totals = totals
        self._id = 0
        self._opened_at = 0.0

    async def __aenter__(self) -> Self:
        call, run = self._call, self._run
        self._opened_at = anyio.current_time()
        if not call.quiet:
            metadata = {"parent_id": call.node_id, **(self._metadata or {}), **_place(call)}
            metadata["groups"], metadata["time"] = _groups_around(call), time.time()
            self._id = call.node_id = next(run.node_ids)
            run.send_all(run.ending.went_on())
            self.send(f"{self._kind}_start", "", metadata)
        try:
            await call.pace()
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

    def write(self, text: str) -> Awaitable[None] | None:
        """Keep `text` and send it as a token. Returns what the writer must then await, if any."""
        call, run = self._call, self._run
        if text:
            self.parts.append(text)
            if not call.quiet:
                run.send(token_chunk(text, call.name, call.task_index, self._id))
        return run.checkpoint(for_room=not call.quiet) if run.buffer.sender_must_wait() else None

    def write_arguments(self, text: str, metadata: dict[str, Any]) -> Awaitable[None] | None:
        """Like `write`, for a piece of a call's arguments. The call must not be quiet."""
        call, run = self._call, self._run
        run.send(delta_chunk(text, call.name, call.task_index, self._id, metadata))
        return run.checkpoint(for_room=True) if run.buffer.sender_must_wait() else None

    def drop_arguments(self) -> None:
        """Take back those pieces. No journal keeps them, and so none keeps this."""
        about = {"reason": "a call is being written again", "keeps_text": True}
        self.send_unnoted("reset", "".join(self.parts), about)

    def send(self, kind: str, content: str, metadata: dict[str, Any]) -> None:
        call = self._call
        if not call.quiet:
            chunk = StreamChunk(
                kind, content, call.name, call.task_index, metadata, node_id=self._id
            )
            call.recorder.note(chunk)
            self._run.send(chunk)

    def send_unnoted(self, kind: str, content: str, metadata: dict[str, Any]) -> StreamChunk:
        """Like `send`, but this does not tell the journal. The call must not be quiet."""
        call = self._call
        chunk = StreamChunk(kind, content, call.name, call.task_index, metadata, node_id=self._id)
        self._run.send(chunk)
        return chunk

    def replay(self, text: str) -> None:
        """Write a saved reply."""
        if text:
            self.parts.append(text)
            self.send("token", text, {"replayed": True})

    def note_reply(self, text: str) -> None:
        """Tell the journal of the tokens that `write` has sent, which it keeps as one."""
        call = self._call
        if text and not call.quiet:
            call.recorder.note(token_chunk(text, call.name, call.task_index, self._id))

    def _close(self, error: BaseException | None) -> None:
        call, text = self._call, "".join(self.parts)
        usage = call.usage if self._totals else call.own_usage
        metadata = usage.to_dict()
        if error is None:
            metadata["finish_reason"] = self.finish_reason
            metadata["duration_s"] = anyio.current_time() - self._opened_at
            self.send(f"{self._kind}_end", text, metadata)
            return
        failure = call.failure_in(error)
        if failure is None or call.knows(failure) or not call.report(failure, self._id, usage):
            self.send("node_cancelled", text, metadata)
        if failure is not None and failure not in leaves(error):
            raise failure  # `failure_in` made it, and the parent must see the one that was reported


def _groups_around(call: Call) -> list[dict[str, Any]]:
    """Returns the teams, chats and flows between `call` and its parent node, outermost first."""
    groups, above = [], call.parent
    while above is not None:
        if above.kind not in ("", "agent"):
            groups.append({"name": above.name, "kind": above.kind, **_place(above)})
        has_opened_parent = above.parent is None or above.node_id != above.parent.node_id
        above = None if has_opened_parent else above.parent
    return groups[::-1]


def _place(call: Call) -> dict[str, Any]:
    """`place` is a hash of the address. A secret keeps readers from guessing a Flow's key in it."""
    if call.parent is None:  # this is the hash of no keys, and spares a lone agent the import
        return {"place": "9791547bf874064f", "position": 0}
    import hashlib

    has_key = any(key.startswith("key ") for key in call.address)
    secret = call.run.recorder.secret if has_key else b""
    place = hashlib.blake2b(ascii(call.address).encode(), digest_size=8, key=secret).hexdigest()
    for key in call.address[len(call.parent.address) :]:
        word, _, number = key.partition(" ")
        if word in _NUMBERED:
            return {"place": place, "position": int(number)}
    return {"place": place, "position": 0}
