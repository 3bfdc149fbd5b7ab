"""What clients are shown of a run, and what is kept for the server's log."""

from __future__ import annotations

import json
import logging
import traceback
from collections.abc import Iterable
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import Blocked, describe, leaves
from meshflow._engine.stream import Stream, failures_of

logger = logging.getLogger("meshflow.serve")

# These say only that a limit was reached. Any other error may quote hosts, paths or data.
_PLAIN_ERRORS = ("Cancelled", "RunTimeout", "BudgetExceeded")

_encode = json.JSONEncoder(separators=(",", ":")).encode  # `dumps` would build one for each token


def client_error(
    kind: object, message: str, failures: Iterable[Exception]
) -> tuple[str, dict[str, Any]]:
    """The text that a client may be told of an error, and what to add to its metadata.

    `kind` is only the name of its type, which a subclass of `Blocked` lacks and another library's
    exception may have. So the exception itself is looked for among `failures`.
    """
    for error in (each for each in failures if isinstance(each, Blocked)):
        if type(error).__name__ == kind and describe(error) == message:
            reason = str(error.reason).strip() or "blocked"  # a subclass may say more in its `str`
            return reason, {"blocked": True, "is_task": bool(error.is_task)}
    if kind in _PLAIN_ERRORS:
        return message, {}
    return f"failed with {kind}; the server's log has the cause", {}


def redacted_error(chunk: StreamChunk, failures: Iterable[Exception]) -> StreamChunk:
    content, added = client_error(chunk.metadata.get("type"), chunk.content, failures)
    return attrs.evolve(chunk, content=content, metadata=chunk.metadata | added)


def redacted(chunk: StreamChunk, stream: Stream[Any]) -> StreamChunk:
    if chunk.kind == "error":
        return redacted_error(chunk, failures_of(stream))
    if chunk.kind == "reset":
        logger.info("%r starts again: %r", chunk.node_name, chunk.metadata.get("reason"))
        return attrs.evolve(chunk, metadata={"reason": "the reply is being written again"})
    return chunk


def log_failure(what: str, error: BaseException) -> None:
    """With the message as a repr, since it may hold a model's newlines and escape sequences.

    Not the exception's own repr: that of a `UnicodeDecodeError` holds all the bytes of a file.
    """
    causes = ", ".join(f"{type(leaf).__name__}({str(leaf)!r})" for leaf in leaves(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed: %s\n%s", what, causes, frames.rstrip())


def log_failures(what: str, stream: Stream[Any]) -> None:
    for error in failures_of(stream):
        log_failure(what, error)


def to_line(data: object) -> str:
    """JSON in ASCII, in which nothing can pass for the end of a line."""
    return _encode(data)


def sse(data: str, position: int | None = None) -> str:
    return f"data: {data}\n\n" if position is None else f"id: {position}\ndata: {data}\n\n"
