"""The calls that go on working while their agent does, for as long as that has its task."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import attrs

from meshflow._data.background import result_message
from meshflow._data.errors import ToolError
from meshflow._data.messages import ToolCall, ToolSpec
from meshflow._engine.group import Group
from meshflow._engine.open_node import OpenNode
from meshflow._steps.listener import Listener
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext
from meshflow.tools._base import Action, Tool

_STOP_CALL = ToolSpec(
    "stop_call",
    "Stop a background call whose result you no longer need.",
    {
        "type": "object",
        "properties": {
            "call_id": {"type": "string", "description": "The id that it started with."}
        },
        "required": ["call_id"],
    },
)


@attrs.frozen(eq=False)
class Started:
    call: PendingCall
    perform: Callable[[PendingCall, anyio.CancelScope], Awaitable[None]]
    """It runs the call within that scope, and sends its `tool_result`."""
    close: Callable[[list[PendingCall]], None]
    """It tells readers and the nodes above of a call's end, if they do not know of that yet."""
    scope: anyio.CancelScope = attrs.field(factory=anyio.CancelScope, init=False)
    ended: anyio.Event = attrs.field(factory=anyio.Event, init=False)


class Background:
    """A call is *unread* from its start until its result is among the agent's messages.

    The first call opens a task group on `stack`, since few agents need one.
    """

    def __init__(
        self, ctx: NodeContext, node: OpenNode, listener: Listener, stack: AsyncExitStack
    ) -> None:
        self.unread: dict[str, Started] = {}
        """By the call's id, in the order of their starts."""
        self._ctx = ctx
        self._node = node
        self._listener = listener
        self._ended: dict[str, None] = {}
        """The unread calls that have their results."""
        self._changed = anyio.Event()
        self._group: Group | None = None
        self._stack = stack

    @property
    def is_open(self) -> bool:
        return self._group is not None

    async def open(self) -> None:
        """Call this before `start`, in the agent's own task and in no inner cancel scope."""
        if not self.is_open:
            await self._stack.enter_async_context(self._hold_calls())

    @asynccontextmanager
    async def _hold_calls(self) -> AsyncIterator[None]:
        """However the block is left, each call has ended, and the messages tell how."""
        try:
            async with self._ctx.open_group() as self._group:
                try:
                    yield
                except Exception as error:
                    self._group.fail(error)
        finally:
            messages = self._ctx.messages
            end = len(messages) - messages[-1].interrupted
            calls = [self._take(call_id) for call_id in list(self.unread)]
            messages[end:end] = [result_message(call.request, call.result) for call in calls]

    async def start(self, started: Started) -> None:
        assert self._group is not None
        self.unread[started.call.request.id] = started
        if started.call.recorder.has_result:  # a saved reply may have read it
            await self._perform(started)
        else:
            self._group.start(self._perform, started)

    async def _perform(self, started: Started) -> None:
        await started.perform(started.call, started.scope)
        self._ended[started.call.request.id] = None
        started.ended.set()
        self._changed.set()

    # Waiting

    async def wait_for_next(self) -> None:
        """Wait until a call has ended, or a message has come."""
        while not (self._ended or await self._listener.has_news()):
            with self._listener.until_news():
                await self._wait(lambda: bool(self._ended) or self._listener.has_unread)

    async def wait_for_all(self) -> None:
        await self._wait(lambda: len(self._ended) == len(self.unread))

    async def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._changed = anyio.Event()
            with self._ctx.run_recorder.idle(is_over):
                await self._changed.wait()

    # Reading

    def read(self, reply: int) -> None:
        """Add the results that there are to the messages of the next request."""
        recorder, key = self._ctx.recorder, f"reply {reply} / results"
        if (ids := list(self._ended)) or recorder.get(key) is not None:
            recorder.put(key, {"read": ids})
            self._read(ids)

    async def replay(self, reply: int) -> None:
        """Read again what was read for a saved reply."""
        ids = (self._ctx.recorder.get(f"reply {reply} / results") or {}).get("read", ())
        await self._wait(lambda: all(each in self._ended for each in ids))
        self._read(ids, replayed=True)

    def _read(self, ids: Sequence[str], **metadata: object) -> None:
        for call in map(self._take, ids):
            self._ctx.messages.append(result_message(call.request, call.result))
        if ids:
            self._node.send("results_read", "", {"call_ids": list(ids), **metadata})

    def _take(self, call_id: str) -> PendingCall:
        started = self.unread.pop(call_id)
        self._ended.pop(call_id, None)
        started.close([started.call])
        return started.call

    # Stopping

    def stop_tool(self) -> Tool:
        def prepare(call: ToolCall) -> Action:
            if not isinstance(call_id := call.args.get("call_id"), str):
                raise ValueError("`call_id` must be given, as a string")
            return lambda site: self._stop(call_id.strip())

        return Tool(_STOP_CALL, prepare, idempotent=True, may_act=False)

    async def _stop(self, call_id: str) -> str:
        if (started := self.unread.get(call_id)) is None:
            known = ", ".join(each for each in self.unread if each not in self._ended) or "none"
            raise ToolError(f"no background call has that id; those at work are: {known}")
        call = started.call
        if not call.has_result and not started.ended.is_set():
            if call.tool is not None and not call.tool.is_stoppable:
                raise ToolError(
                    f"a call of {call.request.name} cannot be stopped once it has started"
                )
            started.scope.cancel()
            call.recorder.save_stop()
        await started.ended.wait()
        return "The call has ended, and its result follows."
