"""Folding a run's chunks into its open nodes and tool calls, for whoever reads a stream."""

from __future__ import annotations

import attrs

from meshflow._data.chunks import StreamChunk


@attrs.define(eq=False)
class NodeState:
    """One start of a node, as far as its chunks have told."""

    start: StreamChunk
    parent: NodeState | None
    parts: list[str] = attrs.field(factory=list)
    """Its text so far."""
    end: StreamChunk | None = None
    """The chunk that closed it."""


class OpenNodes:
    """The nodes and tool calls that have started and not ended, in the chunks given to `add`."""

    def __init__(self) -> None:
        self.nodes: dict[int, NodeState] = {}
        """By `node_id`, in the order of their starts."""
        self.calls: dict[tuple[int, object], StreamChunk] = {}
        """The `tool_call` chunks that have no result yet."""

    def add(self, chunk: StreamChunk) -> NodeState | None:
        """Take the run's next chunk. Returns the node that it belongs to, if any."""
        node = self.nodes.get(chunk.node_id)
        match chunk.kind:
            case "token" if node:
                node.parts.append(chunk.content)
            case "reset" if node:
                node.parts[:] = [chunk.content]
            case "node_start" | "task_start":
                parent = self.nodes.get(chunk.metadata.get("parent_id", 0))
                node = self.nodes[chunk.node_id] = NodeState(chunk, parent)
            case "node_end" | "task_end" | "node_cancelled" | "error" if node:
                self.nodes.pop(chunk.node_id).end = chunk
            case "tool_call":
                self.calls[chunk.node_id, chunk.metadata.get("call_id")] = chunk
            case "tool_result":
                self.calls.pop((chunk.node_id, chunk.metadata.get("call_id")), None)
        return node
