"""Running nodes on behalf of the user's own code, which may call from any of its tasks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import anyio

from meshflow._data.files import File, checked_files
from meshflow._data.messages import Message, call_ids
from meshflow._data.results import Result
from meshflow._engine.context import Address
from meshflow._engine.open_node import OpenNode
from meshflow._engine.options import checked_history
from meshflow._nodes.node import Node, work_of
from meshflow._steps.settings import NodeContext, Settings
from meshflow._steps.tool_call import PendingCall
from meshflow._util import checks
from meshflow._util.host import current_loop
from meshflow._util.surrogates import fix_surrogates


class ChildRuns:
    """The calls of one flow, one tool call, or the middleware around one reply.

    Args:
        owner: Whose they are, for errors.
        keys: The calls are numbered beneath these, in the order in which they are made.
        settings: For the children, if not the caller's own.
    """

    def __init__(
        self, ctx: NodeContext, owner: str, keys: Address = (), settings: Settings | None = None
    ) -> None:
        self._ctx = ctx
        self._owner = owner
        self._settings = settings
        self._keys = keys
        self._count = 0
        self._calls: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False

    async def run(
        self,
        node: Node[Any],
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None,
        files: Iterable[File],
        quiet: bool,
        check: bool,
    ) -> Result[Any]:
        self.require_open()
        checks.instance("node", node, Node)  # type: ignore[type-abstract]
        text, body = work_of(node, task)
        files = checked_files(files)
        if history is not None:
            history = checked_history(history)
            self._ctx.settings.call_ids.update(call_ids(history))
        self._count += 1
        with anyio.CancelScope() as scope:
            self._calls[scope] = anyio.Event()
            try:
                return await self._ctx.call(
                    (*self._keys, f"run {self._count}"),
                    node.name,
                    body,
                    text,
                    history=history,
                    files=files,
                    quiet=quiet,
                    check=check,
                    settings=self._settings,
                )
            finally:
                self._calls.pop(scope).set()
        raise RuntimeError(f"{self._owner} ended while it was running {node.name}")

    async def send(
        self, sender: NodeContext | OpenNode, kind: str, content: str, metadata: dict[str, Any]
    ) -> None:
        """Send a chunk of the user's own, unless the caller is quiet."""
        ctx = self._ctx
        if ctx.is_quiet:
            await ctx.raise_if_stopped()
        else:
            await ctx.wait_for_room()
            self.require_open()
            sender.send(kind, content, metadata)
        await ctx.pace()

    def require_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"{self._owner} has ended, and its context with it")

    async def close(self) -> None:
        """Stop the calls in tasks that the user's code left behind, as `asyncio.gather` does."""
        self._closed = True

        async def join() -> None:
            for ended in list(self._calls.values()):
                await ended.wait()

        if self._calls:
            for scope in self._calls:
                scope.cancel()
            await current_loop().undisturbed(join)


class ToolCallHost(ChildRuns):
    """Implements `CallHost`."""

    def __init__(self, ctx: NodeContext, node: OpenNode, call: PendingCall) -> None:
        super().__init__(ctx, f"the call of {call.request.name}", (*call.keys, "context"))
        self._node = node
        self._request = call.request

    async def progress(self, text: str) -> None:
        self.require_open()
        metadata = {"tool": self._request.name, "call_id": self._request.id}
        await self.send(self._node, "progress", fix_surrogates(text), metadata)
