"""What the page's runs send beyond the documented chunks. It is private, and so free to change.

| Chunk                        | Also has                                                         |
|------------------------------|------------------------------------------------------------------|
| All but tokens and reasoning | `time`, so that a log that is read later still tells when        |
| `node_start`, `task_start`   | `place`, `position` and `groups`, from `_engine/placement.py`    |
| `request_failed`             | The cause, with `debug`. Only a detailed run sends this kind     |
| `state`                      | JSON as `content`, since JavaScript would round a long integer   |
| `done`                       | `messages`, `transcript`, `finish_reason`, and so `value_json`   |

Browsers store these chunks, so the page must go on reading those of earlier releases.
"""

from __future__ import annotations

import json
import time
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk

PAGE_HEADER = "x-meshflow-page"

_KEYS = ("time", "place", "position", "groups", "messages", "transcript", "value_json")


def with_details(chunk: StreamChunk, ending: dict[str, Any]) -> StreamChunk:
    """`ending` is what a `done` gets."""
    content, metadata = chunk.content, chunk.metadata | {"time": time.time()}
    if chunk.kind == "state":
        content = _indented(metadata["state"])
    elif chunk.is_done:
        metadata |= ending
        if "value" in metadata:
            metadata["value_json"] = _indented(metadata["value"])
    return attrs.evolve(chunk, content=content, metadata=metadata)


def without_details(chunk: StreamChunk) -> StreamChunk:
    """For another front end, which may answer a run that the page has begun."""
    if "time" not in chunk.metadata:
        return chunk
    added = (*_KEYS, "finish_reason") if chunk.is_done else _KEYS
    kept = {key: value for key, value in chunk.metadata.items() if key not in added}
    return attrs.evolve(chunk, metadata=kept)


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
