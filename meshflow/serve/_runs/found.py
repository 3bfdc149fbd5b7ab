"""A run that a request has named, and what its owner may do with it."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, Protocol

import attrs
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow.serve._runs.replica import Replica
from meshflow.serve._runs.responses import Following
from meshflow.serve._runs.store import LogHeader
from meshflow.serve._web.bodies import whole_number
from meshflow.serve._web.files import without_opaque


class FoundRun(Protocol):
    @property
    def owner(self) -> str: ...

    async def describe(self) -> dict[str, Any]:
        """The answer to `GET /runs/{id}`."""

    async def stop(self) -> None: ...

    async def final_chunks(self) -> list[StreamChunk] | None:
        """Its whole stream, or `None` if it has not ended yet."""

    def events(self, last_event_id: str) -> Following | None:
        """`None` if no more will ever come."""


@attrs.frozen
class LoggedRun:
    """A run without a journal, of which there is only its log."""

    id: str
    record: LogHeader
    replica: Replica

    @property
    def owner(self) -> str:
        return self.record.owner

    async def describe(self) -> dict[str, Any]:
        return {"id": self.id, **without_opaque(json.loads(self.record.summary))}

    async def stop(self) -> None:
        if not self.record.finished:
            await self.replica.stop(self.id)

    async def final_chunks(self) -> list[StreamChunk] | None:
        record = await self.replica.reader.look_up(self.id)
        return None if record and not record.finished else await self.replica.reader.chunks(self.id)

    def events(self, last_event_id: str) -> Following | None:
        after, length = whole_number(last_event_id or "0"), self.record.length
        if after is None or after > length:
            raise HTTPException(400, f"Last-Event-ID must be a position from 0 to {length}")
        if self.record.finished and after == length:
            return None
        return Following(
            self.replica.follower(self.id), partial(self.replica.follow, self.id, after)
        )
