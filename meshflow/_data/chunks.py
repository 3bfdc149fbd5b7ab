"""The one kind of thing that every stream carries."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from meshflow._data.citations import Citation
from meshflow._data.results import Result
from meshflow._data.usage import Usage
from meshflow._util import checks

Cause = Literal["denied", "withdrawn", "interrupted", "error"]
"""Why a tool call has failed."""


@attrs.frozen(weakref_slot=False)
class StreamChunk:
    """One event of a run.

    Args:
        kind: Such as `token`, `node_start`, `node_end`, `error` or `done`. Ignore kinds that you
            do not know.
        content: A token's text, an ending node's whole text, or an error's message.
        node_name: The node that it is about.
        task_index: In a Crew, the task's position, from 0.
        metadata: More about it, such as usage. Always safe to encode as JSON.
        node_id: Numbers each start of a node within the run, from 1. Collect tokens by this key.
    """

    kind: str
    content: str = ""
    node_name: str = ""
    task_index: int = 0
    metadata: dict[str, Any] = attrs.field(factory=dict)
    node_id: int = attrs.field(default=0, kw_only=True)

    @property
    def is_token(self) -> bool:
        return self.kind == "token"

    @property
    def is_done(self) -> bool:
        return self.kind == "done"

    @property
    def is_error(self) -> bool:
        return self.kind == "error"

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which every later release reads."""
        return {
            "kind": self.kind,
            "content": self.content,
            "node_name": self.node_name,
            "task_index": self.task_index,
            "metadata": copy.deepcopy(self.metadata) if self.metadata else {},
            "node_id": self.node_id,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> StreamChunk:
        """Read what `to_dict` wrote. Unknown keys are ignored."""
        if not isinstance(data, Mapping) or "kind" not in data:
            raise ValueError("a stored chunk must be a dict with the key 'kind'")
        return cls(
            checks.instance("kind", data["kind"], str),
            checks.instance("content", data.get("content", ""), str),
            checks.instance("node_name", data.get("node_name", ""), str),
            checks.instance("task_index", data.get("task_index", 0), int),
            copy.deepcopy(checks.instance("metadata", data.get("metadata", {}), dict)),
            node_id=checks.instance("node_id", data.get("node_id", 0), int),
        )


def is_search(chunk: StreamChunk) -> bool:
    """Whether this is the call or the result of a provider's search, which lies within a reply."""
    return "by_provider" in chunk.metadata


def is_between_replies(chunk: StreamChunk) -> bool:
    """Whether the node's next token belongs to another reply."""
    return chunk.kind in ("tool_call", "message", "results_read") and not is_search(chunk)


class _Unfrozen:
    __slots__ = ("content", "kind", "metadata", "node_id", "node_name", "task_index")


def token_chunk(text: str, node_name: str, task_index: int, node_id: int) -> StreamChunk:
    """A `token` chunk at half the cost of a frozen `__init__`: filled in first, then frozen."""
    chunk: Any = _Unfrozen()
    chunk.kind = "token"
    chunk.content = text
    chunk.node_name = node_name
    chunk.task_index = task_index
    chunk.metadata = {}
    chunk.node_id = node_id
    chunk.__class__ = StreamChunk
    return chunk  # type: ignore[no-any-return]


def delta_chunk(
    text: str, node_name: str, task_index: int, node_id: int, metadata: dict[str, Any]
) -> StreamChunk:
    """A `tool_call_delta` chunk, which is made as a token is."""
    chunk: Any = _Unfrozen()
    chunk.kind = "tool_call_delta"
    chunk.content = text
    chunk.node_name = node_name
    chunk.task_index = task_index
    chunk.metadata = metadata
    chunk.node_id = node_id
    chunk.__class__ = StreamChunk
    return chunk  # type: ignore[no-any-return]


def error_chunk(
    message: str, type_name: str, name: str, usage: Usage, task_index: int = 0, node_id: int = 0
) -> StreamChunk:
    metadata = {"type": type_name, **usage.to_dict()}
    return StreamChunk("error", message, name, task_index, metadata, node_id=node_id)


def call_metadata(
    *, needs_approval: bool, on_client: bool, background: bool = False
) -> dict[str, Any]:
    """Returns what a `tool_call` says of whom it waits for, and of whether its agent waits."""
    rare = {"on_client": on_client, "background": background}
    return {"needs_approval": needs_approval} | {key: True for key in rare if rare[key]}


def result_metadata(cause: Cause | None) -> dict[str, Any]:
    """Returns what a `tool_result` says of its outcome. It has failed if there is a `cause`."""
    return {"failed": False} if cause is None else {"failed": True, "cause": cause}


def citation_metadata(citation: Citation, offset: int) -> dict[str, Any]:
    """Its reply begins at `offset` of the node's text."""
    return citation.to_dict() | {"offset": offset}


def done_chunk(name: str, result: Result[Any], speakers: Iterable[int] = ()) -> StreamChunk:
    metadata = {
        "status": result.status,
        "outputs": dict(result.outputs),
        **result.total_usage.to_dict(),
        "finish_reason": result.finish_reason,
        "answered_by": list(speakers) if result.output else [],
    }
    if result.citations:
        metadata["citations"] = [citation.to_dict() for citation in result.citations]
    return StreamChunk("done", result.output, name, 0, metadata)
