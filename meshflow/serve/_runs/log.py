"""Writing events, and what is kept for the server's log."""

from __future__ import annotations

import json
import logging
import traceback

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import leaves

logger = logging.getLogger("meshflow.serve")

_encode = json.JSONEncoder(separators=(",", ":")).encode  # `dumps` would build one for each token


def log_failure(what: str, error: BaseException) -> None:
    """With the message as a repr, since it may hold a model's newlines and escape sequences.

    Not the exception's own repr: that of a `UnicodeDecodeError` holds all the bytes of a file.
    """
    causes = ", ".join(f"{type(leaf).__name__}({str(leaf)!r})" for leaf in leaves(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed: %s\n%s", what, causes, frames.rstrip())


def to_line(data: object) -> str:
    """JSON in ASCII, in which nothing can pass for the end of a line."""
    return _encode(data)


def chunk_line(chunk: StreamChunk) -> str:
    """`to_line(chunk.to_dict())`, at a fraction of the cost."""
    metadata = _encode(chunk.metadata) if chunk.metadata else "{}"
    return (
        f'{{"kind":{_encode(chunk.kind)},"content":{_encode(chunk.content)},'
        f'"node_name":{_encode(chunk.node_name)},"task_index":{chunk.task_index:d},'
        f'"metadata":{metadata},"node_id":{chunk.node_id:d}}}'
    )


def sse(data: str, event_id: int | str | None = None) -> str:
    return f"data: {data}\n\n" if event_id is None else f"id: {event_id}\ndata: {data}\n\n"
