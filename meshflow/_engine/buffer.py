"""The fan-in point: every task of a run sends here, and the reader takes from here.

Sending and taking are both synchronous, and waiting is a separate step. So no chunk is ever in
flight: a cancellation, even asyncio's native kind, can land at any `await` and lose nothing.
For the same reason the memory object stream is unbounded, and the bound is kept by `has_room`.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._data.usage import Usage
from meshflow._util.host import Event, Loop, ReusableEvent


class Buffer:
    """Holds a run's chunks, in arrival order, until the reader takes them."""

    def __init__(self, buffer_size: int) -> None:
        self.waiting = 0
        """How many chunks there are to take."""
        self.closed = False
        """No more will arrive."""
        self.capacity = max(buffer_size, 1)
        self._half = self.capacity // 2
        self._arrival: ReusableEvent | None = None
        self._is_awaited = False
        self._waiting_senders = OrderedDict[Event, None]()
        # Memory object streams must be closed by a run that may never start, and the reader may
        # come back long after it. So outside the run, chunks lie in a plain queue.
        self._rest: deque[StreamChunk] = deque()
        self._send: Callable[[StreamChunk], None] = self._rest.append
        self._receive: Callable[[], StreamChunk] = self._rest.popleft
        self._close_channel: Callable[[], None] = lambda: None

    def open_channel(self) -> None:
        send, receive = anyio.create_memory_object_stream[StreamChunk](math.inf)

        def close_channel() -> None:
            with send, receive:
                for _ in range(receive.statistics().current_buffer_used):
                    self._rest.append(receive.receive_nowait())

        self._send, self._receive = send.send_nowait, receive.receive_nowait
        self._close_channel = close_channel

    def send(self, chunk: StreamChunk) -> None:
        self._send(chunk)
        self.waiting += 1
        if self._is_awaited and self._arrival is not None:
            self._is_awaited = False
            self._arrival.wake()

    def close(self, last: StreamChunk) -> None:
        self.send(last)
        self._close_channel()
        del self._close_channel, self._send
        self._receive = self._rest.popleft
        self.waiting = len(self._rest)
        self.closed = True
        self.wake_senders()

    def take(self) -> StreamChunk:
        self.waiting -= 1
        # Waking a sender for each free place would cost a task switch for each chunk.
        if self.waiting == self._half and self._waiting_senders:
            self.wake_senders(1)
        return self._receive()

    @property
    def has_room(self) -> bool:
        return self.waiting < self.capacity

    async def wait_in_line(self, loop: Loop, *, again: bool = False) -> None:
        """Wait, first come first served, until the reader has made room.

        To wake all senders would let each send one chunk. So each wakes two more if it finds room:
        few wake while one can fill the buffer, and soon all do if they have little to send.
        """
        self._waiting_senders[turn := loop.new_event()] = None
        self._waiting_senders.move_to_end(
            turn, last=not again
        )  # one who got no place is still next
        try:
            await turn.wait()
        finally:
            self._waiting_senders.pop(turn, None)
            if self.has_room:
                self.wake_senders(2)

    def wake_senders(self, count: int | None = None) -> None:
        for _ in range(len(self._waiting_senders))[:count]:
            self._waiting_senders.popitem(last=False)[0].set()

    def arrival(self, loop: Loop) -> Awaitable[object]:
        if self._arrival is None:
            self._arrival = loop.new_reusable_event()
        self._is_awaited = True
        return self._arrival.wait()


def error_chunk(
    message: str, type_name: str, name: str, usage: Usage, task_index: int = 0, node_id: int = 0
) -> StreamChunk:
    metadata = {"type": type_name, **usage.to_dict()}
    return StreamChunk("error", message, name, task_index, metadata, node_id=node_id)


def done_chunk(name: str, result: Result[Any]) -> StreamChunk:
    metadata = {"status": result.status, "outputs": dict(result.outputs), **result.usage.to_dict()}
    return StreamChunk("done", result.output, name, 0, metadata)
