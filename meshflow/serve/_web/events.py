"""What clients are shown of a run, and what is kept for the server's log."""

from __future__ import annotations

import json
import logging
import traceback
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._engine.stream import Stream, failures_of

logger = logging.getLogger("meshflow.serve")

# These say only that a limit was reached. Any other error may quote hosts, paths or data.
_PLAIN_ERRORS = ("Cancelled", "RunTimeout", "BudgetExceeded")

_encode = json.JSONEncoder(separators=(",", ":")).encode  # `dumps` would build one for each token


def client_message(kind: object, message: str) -> str:
    """What a client may be told of an error whose type has the name `kind`."""
    if kind in _PLAIN_ERRORS:
        return message
    return f"failed with {kind}; the server's log has the cause"


def redacted(chunk: StreamChunk) -> StreamChunk:
    if chunk.kind == "error":
        return attrs.evolve(
            chunk, content=client_message(chunk.metadata.get("type"), chunk.content)
        )
    if chunk.kind == "reset":
        logger.info("%r starts again: %r", chunk.node_name, chunk.metadata.get("reason"))
        return attrs.evolve(chunk, metadata={"reason": "the reply is being written again"})
    return chunk


def log_failure(what: str, error: BaseException) -> None:
    """With the message as a repr, since it may hold a model's newlines and escape sequences."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed: %r\n%s", what, error, frames.rstrip())


def log_failures(what: str, stream: Stream[Any]) -> None:
    for error in failures_of(stream):
        log_failure(what, error)


def to_line(data: object) -> str:
    """JSON in ASCII, in which nothing can pass for the end of a line."""
    return _encode(data)


def sse(data: str, position: int | None = None) -> str:
    return f"data: {data}\n\n" if position is None else f"id: {position}\ndata: {data}\n\n"
