"""A stream as the response of the user's own endpoint."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._engine.stream import Stream, read_ready, run_of
from meshflow._runs.errors import log_failure
from meshflow._runs.log import chunk_line, to_line
from meshflow._runs.view import ClientView, EndState
from meshflow._util import checks
from meshflow._util.json_values import snapshot
from meshflow.serve._frontends.vercel.parts import HEADERS, Translator
from meshflow.serve._web.response import HEARTBEAT_SECONDS, LiveResponse, Write, sse


class StreamResponse(LiveResponse):
    """Sends each item of `stream` as JSON. If the client leaves, the run is stopped and joined.

    Args:
        stream: One that has not been started.
        format: `sse`, `ndjson` for one item a line, or `vercel` for the AI SDK's `useChat`.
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
        self._format = checks.choice("format", format, ("sse", "ndjson", "vercel"))
        checks.amount("heartbeat", heartbeat)
        if not heartbeat:
            raise ValueError("heartbeat must be more than zero; pass math.inf for none")
        self._run = run_of(stream)
        self._view = ClientView(self._run, seen=self._was_sent_before_a_pause)
        if self._format == "ndjson":
            self.media_type, self._beat = "application/x-ndjson", "\n"
        elif self._format == "vercel":
            headers = {**HEADERS, **(headers or {})}
        super().__init__(headers, heartbeat)

    async def _produce(self, write: Write) -> None:
        stream, failure, is_done = self._stream, None, False
        vercel = Translator(self._view) if self._format == "vercel" else None
        render = self._frame if vercel is None else vercel.render
        frames: list[str] = []  # all that has arrived shares one write
        try:
            async with stream:
                async for first in stream:
                    for item in itertools.chain([first], read_ready(stream)):
                        is_done = isinstance(item, StreamChunk) and item.is_done
                        frames.append(render(self._for_client(item)))
                    text, frames = "".join(frames), []
                    if text:
                        await write(text)
        except Exception as error:  # from a stream that has no `error` chunks, or from its `map`
            failure = error
            if not any(error is known for known in self._run.ending.failures):
                log_failure("a response", error)
        finally:
            for each in self._run.ending.failures:
                log_failure("a run", each)
        told = None if failure is None else self._view.failure(failure)
        if vercel is not None and not is_done:
            frames.append(
                vercel.finish(EndState("failed", "", told) if told else self._view.ending)
            )
        elif vercel is None and told is not None:
            chunk = StreamChunk(
                "error", told.message, metadata={"type": told.type, **told.metadata}
            )
            frames.append(("event: error\n" if self._format == "sse" else "") + self._frame(chunk))
        if text := "".join(frames):
            await write(text)

    def _for_client(self, item: object) -> object:
        if isinstance(item, StreamChunk):
            return self._view.chunk(item)
        return item if isinstance(item, str) else snapshot("an item of the stream", item)

    def _frame(self, item: object) -> str:
        line = chunk_line(item) if isinstance(item, StreamChunk) else to_line(item)
        return sse(line) if self._format == "sse" else f"{line}\n"

    def _was_sent_before_a_pause(self, chunk: StreamChunk) -> bool:
        """After a verdict, `useChat` adds to the message that it has."""
        return self._run.recorder.follows_verdict and bool(chunk.metadata.get("replayed"))
