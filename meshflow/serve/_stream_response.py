"""A stream as the response of the user's own endpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import describe
from meshflow._engine.stream import Stream, failures_of
from meshflow._util import checks
from meshflow._util.json_values import snapshot
from meshflow.serve._web.events import (
    log_failure,
    log_failures,
    redacted,
    redacted_error,
    sse,
    to_line,
)
from meshflow.serve._web.response import HEARTBEAT_SECONDS, LiveResponse, Write


class StreamResponse(LiveResponse):
    """Sends each item of `stream` as JSON. If the client leaves, the run is stopped and joined.

    Args:
        stream: One that has not been started.
        format: `sse`, or `ndjson` for one item a line.
        heartbeat: Seconds of silence after which a comment, or a blank line, is sent.
        headers: Added to the response's.
    """

    def __init__(
        self,
        stream: Stream[Any],
        *,
        format: str = "sse",
        heartbeat: float = HEARTBEAT_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._stream = checks.instance("stream", stream, Stream)
        self._is_sse = checks.choice("format", format, ("sse", "ndjson")) == "sse"
        checks.amount("heartbeat", heartbeat)
        if not heartbeat:
            raise ValueError("heartbeat must be more than zero; pass math.inf for none")
        if not self._is_sse:
            self.media_type, self._beat = "application/x-ndjson", "\n"
        super().__init__(headers, heartbeat)

    async def _produce(self, write: Write) -> None:
        stream, failure = self._stream, None
        try:
            async with stream:
                async for item in stream:
                    await write(self._frame(item))
        except Exception as error:  # from a stream that has no `error` chunks, or from its `map`
            failure = error
            if not any(error is known for known in failures_of(stream)):
                log_failure("a response", error)
        finally:
            log_failures("a run", stream)
        if failure is not None:
            chunk = StreamChunk(
                "error", describe(failure), metadata={"type": type(failure).__name__}
            )
            frame = self._frame(redacted_error(chunk, [failure]).to_dict())
            await write(("event: error\n" if self._is_sse else "") + frame)

    def _frame(self, item: object) -> str:
        if isinstance(item, StreamChunk):
            item = redacted(item, self._stream).to_dict()
        elif not isinstance(item, str):
            item = snapshot("an item of the stream", item)
        return sse(to_line(item)) if self._is_sse else f"{to_line(item)}\n"
