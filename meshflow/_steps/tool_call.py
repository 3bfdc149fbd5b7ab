"""Running the tool calls of one reply."""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import anyio
import anyio.to_thread

from meshflow._data.errors import MeshflowError, ToolError, describe, leaves
from meshflow._data.messages import Message, ToolCall
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.group import open_group, start_each
from meshflow._engine.open_node import OpenNode
from meshflow._util import tracing
from meshflow.tools._base import Action, Tool


async def answer_calls(
    open_node: OpenNode, calls: Iterable[ToolCall], tools: Mapping[str, Tool]
) -> None:
    """Run `calls` side by side. However this is left, each has one result in the messages."""
    ctx = open_node.ctx
    pending = [Call(open_node, call, tools) for call in calls]
    try:
        for call in pending:
            call.announce()
            await ctx.pace()
        if ctx.run.options.approve is None:
            for name in (call.request.name for call in pending if call.needs_approval):
                raise MeshflowError(f"the tool {name} needs approval, but the run has no approve=")
        async with open_group(ctx) as group:
            start_each(group, Call.perform, pending, None)
    finally:
        for call in pending:
            call.report()
        ctx.messages += [call.result for call in pending]


def refuse_calls(ctx: Context, calls: Iterable[ToolCall], reason: str) -> None:
    ctx.messages += [_result(call, reason, failed=True) for call in calls]


def _result(call: ToolCall, content: str, *, failed: bool) -> Message:
    return Message("tool", content, call.name, call_id=call.id, failed=failed)


class Call:
    """Implements `CallSite`."""

    def __init__(self, open_node: OpenNode, request: ToolCall, tools: Mapping[str, Tool]) -> None:
        self.request = request
        self.call_id = request.id
        self.deps = open_node.ctx.run.options.deps
        self._open_node = open_node
        self._tools = tools
        self.tool = tools.get(request.name)
        self.needs_approval = False
        self._action: Action | Exception
        self._is_open = False
        self._stage = "the call did not start, since checking it"
        self._fail("cancelled before it started")

    async def call(self, node: Any, task: str, *, check: bool = True) -> Result[Any]:
        return await self._open_node.ctx.call(node, task, check=check)

    def announce(self) -> None:
        """Check the call first, so that nobody is asked to approve one that cannot run."""
        try:
            if self.tool is None:
                known = ", ".join(self._tools) or "none"
                raise ToolError(f"there is no tool {self.request.name!r}; the tools are: {known}")
            self._action = self.tool.prepare(self.request)
            self.needs_approval = self.tool.needs_approval
        except ValueError as error:
            self._action = ToolError(f"invalid arguments: {error}")
        except Exception as error:
            self._action = error
        self._is_open = True
        self._send("tool_call", self.request.arguments, needs_approval=self.needs_approval)

    def report(self) -> None:
        if self._is_open:
            self._is_open = False
            self._send("tool_result", self.result.content, failed=self.result.failed)

    async def perform(self) -> None:
        ctx = self._open_node.ctx
        try:
            with tracing.tracer.tool(self):
                tool, action = await self._clear()
                async with self._thread() if tool.needs_thread else nullcontext():
                    await self._act(tool, action)
        except Exception as error:
            if not all(isinstance(leaf, ToolError) for leaf in leaves(error)):
                # Its text may hold anything, and this goes into the history.
                self._fail(f"{self._stage} raised {type(next(leaves(error))).__name__}")
                raise
            self._fail(describe(error))
        await ctx.wait_for_room()
        self.report()

    async def _clear(self) -> tuple[Tool, Action]:
        """Everything that must be in order before the call may start."""
        run, tool, action = self._open_node.ctx.run, self.tool, self._action
        if isinstance(action, Exception):
            raise action
        assert tool is not None
        # A reader who leaves on seeing the call, or anything before it, gets the chance to.
        await run.checkpoint(for_room=False)
        if tool.needs_approval and run.options.approve is not None:
            verdict: object = run.options.approve(self.request)
            if inspect.isawaitable(verdict):
                verdict = await verdict
            if verdict is not True:
                reason = f": {verdict}" if verdict and isinstance(verdict, str) else ""
                raise ToolError(f"the call was denied{reason}")
        return tool, action

    @asynccontextmanager
    async def _thread(self) -> AsyncIterator[None]:
        """Waiting for a worker thread is no part of the call, nor of its time."""
        threads = anyio.to_thread.current_default_thread_limiter()
        await threads.acquire_on_behalf_of(self)
        try:
            yield
        finally:
            threads.release_on_behalf_of(self)

    async def _act(self, tool: Tool, action: Action) -> None:
        await self._open_node.ctx.run.raise_if_stopped()
        self._stage = "the tool"
        self._fail("cancelled before it finished; it may have had some effect")
        seconds = math.inf if tool.timeout is None else tool.timeout
        with anyio.move_on_after(seconds, shield=tool.shield) as scope:
            value = await action(self)
            self._stage = "the tool ran, but writing its result as JSON"
            text = _as_text(tool, value)
        if scope.cancelled_caught:
            raise ToolError(f"timed out after {seconds:g} s")
        if scope.cancel_called:  # as a thread does
            raise ToolError(f"timed out after {seconds:g} s, but ran on and returned: {text}")
        self.result = _result(self.request, text, failed=False)

    def _fail(self, reason: str) -> None:
        self.result = _result(self.request, reason, failed=True)

    def _send(self, kind: str, content: str, **metadata: bool) -> None:
        identity = {"tool": self.request.name, "call_id": self.call_id}
        self._open_node.send(kind, content, {**identity, **metadata})


def _as_text(tool: Tool, value: object) -> str:
    from meshflow._util.json_values import to_json

    if isinstance(value, str):
        return value
    return to_json(f"the result of the tool {tool.spec.name}", value).decode()
