"""Reading a run's log from any replica, and ending the log of a run whose replica has died."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

import anyio
import attrs

from meshflow._data.chunks import StreamChunk, done_chunk, error_chunk, result_metadata
from meshflow._data.messages import Message, ToolCall
from meshflow._data.notes import MadeCall, note_of
from meshflow._data.open_nodes import NodeState, OpenNodes
from meshflow._data.results import Result, Status
from meshflow._data.usage import Usage
from meshflow._journal.encoding import load
from meshflow._util.timings import timings
from meshflow.serve._runs.log import chunk_line, log_failure, sse, to_line
from meshflow.serve._runs.runner import summary
from meshflow.serve._runs.store import LogHeader, RunLogs, StoreError, with_retries
from meshflow.serve._web.files import served_message
from meshflow.serve._web.response import Write

READER_PATIENCE = 3
"""A follower waits for the store this many times as long as a run does."""
GONE = "the server that was running this has gone"

_UNKNOWN = Usage(estimated=True)


@attrs.frozen
class LogReader:
    store: RunLogs
    name: str
    """The served node's."""
    local: Container[str]
    """Runs that are known to be alive, even if a busy event loop has let their leases lapse."""

    async def look_up(self, run_id: str) -> LogHeader | None:
        has_waited = False
        while True:
            record = await with_retries(self.store.header, run_id)
            if record is None or record.finished or record.leased or run_id in self.local:
                return record
            if has_waited:
                await self._close_abandoned(run_id, record)
            else:  # if it was the store that was away, the run's replica is about to write
                has_waited = True
                await anyio.sleep(timings.log_read)

    async def _read(self, run_id: str, after: int, wait: float) -> list[str]:
        """It outlasts the run's own patience with the store, and so learns how the run ended."""
        for _ in range(READER_PATIENCE - 1):
            with suppress(StoreError):
                return await with_retries(self.store.read, run_id, after, wait)
        return await with_retries(self.store.read, run_id, after, wait)

    async def follow(self, run_id: str, cursor: Cursor, write: Write) -> None:
        """Write the events past `cursor` as SSE. Whatever happens, the last is `done`."""
        wait = 0.0
        try:
            while True:
                if events := await self._read(run_id, cursor.position, wait):
                    numbered = enumerate(events, cursor.position + 1)
                    await write("".join(sse(event, position) for position, event in numbered))
                    cursor.position += len(events)
                    cursor.is_done = json.loads(events[-1])["kind"] == "done"
                    if cursor.is_done:
                        return
                    wait = timings.log_read
                    continue
                record, wait = await self.look_up(run_id), timings.log_read
                if record is None or record.length < cursor.position + record.finished:
                    raise StoreError("the log has been lost")
        except StoreError as error:
            log_failure(f"following the run {run_id}", error)
        await write(
            self.unlogged_ending("failed", "LogUnavailable", "the run's log is unavailable")
        )

    def unlogged_ending(self, status: Status, kind: str, message: str) -> str:
        """An ending for one reader. It is not in the log, and so has no positions."""
        error = error_chunk(message, kind, self.name, _UNKNOWN)
        done = done_chunk(self.name, Result(status=status, usage=_UNKNOWN))
        return "".join(sse(chunk_line(chunk)) for chunk in (error, done))

    async def chunks(self, run_id: str) -> list[StreamChunk]:
        """The whole log so far."""
        events: list[str] = []
        while more := await with_retries(self.store.read, run_id, len(events), 0):
            events += more
        return [StreamChunk.from_dict(json.loads(event)) for event in events]

    async def _close_abandoned(self, run_id: str, record: LogHeader) -> None:
        chunks = await self.chunks(run_id)
        usage = load(Usage, json.loads(record.summary)["usage"]) + _UNKNOWN
        ending = [chunk_line(chunk) for chunk in _ending(chunks, self.name, usage)]
        notes = [served_message(note_of(call, call.caller)) for call in calls_in(chunks)]
        state = to_line(summary("failed", usage) | {"messages": notes})
        # If this is refused, another reader was quicker, or the replica is alive after all.
        await with_retries(self.store.append, run_id, record.length, ending, state, True)


@attrs.define
class Cursor:
    position: int
    is_done: bool = False


def calls_in(chunks: Iterable[StreamChunk]) -> Iterable[MadeCall]:
    calls: dict[str, MadeCall] = {}
    for chunk in chunks:
        if chunk.kind == "tool_call":
            request = ToolCall(chunk.metadata["tool"], chunk.content, id=chunk.metadata["call_id"])
            calls[request.id] = MadeCall(chunk.node_name, request, None)
        elif chunk.kind == "tool_result" and (call := calls.get(chunk.metadata["call_id"])):
            result = Message("tool", chunk.content, failed=chunk.metadata["failed"])
            calls[call.request.id] = attrs.evolve(call, result=result)
    return calls.values()


def _ending(chunks: Iterable[StreamChunk], name: str, usage: Usage) -> Iterator[StreamChunk]:
    closing, outputs = _closing_chunks(chunks)
    yield from closing
    yield error_chunk(GONE, "ReplicaLost", name, usage)
    yield done_chunk(name, Result(status="failed", outputs=outputs, usage=usage))


def _closing_chunks(chunks: Iterable[StreamChunk]) -> tuple[list[StreamChunk], dict[str, str]]:
    """What closes everything that `chunks` leave open, and each agent's latest text."""
    left_open, closing = OpenNodes(), []
    latest: dict[str, NodeState] = {}
    for chunk in chunks:
        if (node := left_open.add(chunk)) is not None and chunk.is_token:
            latest[chunk.node_name] = node

    for (_, call_id), call in left_open.calls.items():
        data = {"tool": call.metadata["tool"], "call_id": call_id}
        data |= result_metadata("interrupted")
        closing.append(
            attrs.evolve(call, kind="tool_result", content="result unknown", metadata=data)
        )
    for node in reversed(left_open.nodes.values()):
        text, data = "".join(node.parts), _UNKNOWN.to_dict()
        closing.append(attrs.evolve(node.start, kind="node_cancelled", content=text, metadata=data))
    return closing, {agent: "".join(node.parts) for agent, node in latest.items()}
