"""Orchestration in ordinary Python."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, Unpack

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.options import checked_history
from meshflow._engine.stream import Stream
from meshflow._nodes.node import Node, RunOptions, check_identity
from meshflow._util import checks

T = TypeVar("T")


class FlowContext:
    """What a flow's function works through. It is valid until that function returns."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._calls: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False

    @property
    def deps(self) -> Any:
        """The `deps` that the caller gave to the run."""
        return self._ctx.run.options.deps

    @property
    def history(self) -> tuple[Message, ...]:
        """The conversation that nodes see unless `run` is given another."""
        return self._ctx.history

    async def run(
        self,
        node: Node[T],
        task: str,
        *,
        history: Iterable[Message] | None = None,
        quiet: bool = False,
        check: bool = True,
    ) -> Result[T]:
        """Run `node` as a part of this run. Cancelling the call stops just that node.

        With `quiet`, its usage counts but it sends no chunks. Without `check`, a failure is
        returned instead of raised.
        """
        self._require_open()
        checks.instance("node", node, Node)  # type: ignore[type-abstract]
        checks.instance("task", task, str)
        history = None if history is None else checked_history(history)
        with anyio.CancelScope() as scope:
            self._calls[scope] = anyio.Event()
            try:
                return await self._ctx.call(node, task, history=history, quiet=quiet, check=check)
            finally:
                self._calls.pop(scope).set()
        raise RuntimeError(f"the flow {self._ctx.name} ended while it was running {node.name}")

    async def publish(self, state: object) -> None:
        """Send a `state` chunk that holds a JSON snapshot of `state`."""
        from meshflow._util.json_values import snapshot

        self._require_open()
        ctx, metadata = self._ctx, {"state": snapshot("state", state)}
        await ctx.wait_for_room()
        self._require_open()
        ctx.run.errors.flush()
        ctx.send("state", "", metadata)
        await ctx.pace()

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"the flow {self._ctx.name} has ended, and its context with it")

    async def _close(self) -> None:
        """Stop the calls in tasks that the function left behind, as `asyncio.gather` does."""
        self._closed = True

        async def join() -> None:
            for ended in list(self._calls.values()):
                await ended.wait()

        if self._calls:
            for scope in self._calls:
                scope.cancel()
            await self._ctx.run.loop.undisturbed(join)


def _name_of(flow: Flow) -> str:
    fn = getattr(flow.fn, "func", flow.fn)  # a partial has no name of its own
    return getattr(fn, "__name__", type(fn).__name__)


def _summary_of(flow: Flow) -> str:
    return (inspect.getdoc(flow.fn) or "") if inspect.isroutine(flow.fn) else ""


@attrs.frozen
class Flow(Node[Any]):
    """A node made of `async def fn(ctx, task)`, which returns a text or a node's `Result`."""

    fn: Callable[[FlowContext, str], Awaitable[str | Result[Any]]]
    name: str = attrs.field(default=attrs.Factory(_name_of, takes_self=True), kw_only=True)
    description: str = attrs.field(
        default=attrs.Factory(_summary_of, takes_self=True), kw_only=True
    )
    """By default, the function's docstring."""

    def __attrs_post_init__(self) -> None:
        if not callable(self.fn) or inspect.isasyncgenfunction(self.fn):
            raise TypeError("a flow needs an `async def fn(ctx, task)` that returns, not yields")
        check_identity(self)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[StreamChunk]:
        """The same as `stream_chunks`."""
        return self.stream_chunks(task, **options)

    async def _execute(self, ctx: Context, task: str) -> str | Result[Any]:
        flow_ctx = FlowContext(ctx)
        try:
            if not inspect.isawaitable(work := self.fn(flow_ctx, task)):
                raise TypeError(f"the flow {self.name} must be an `async def`")
            answer: object = await work
        finally:
            await flow_ctx._close()
        if isinstance(answer, Result):
            if answer.status == "failed" and answer.error is not None:
                raise answer.error
            if answer.status not in ("completed", "partial"):
                raise MeshflowError(f"the flow {self.name} returned a {answer.status} result")
        elif not isinstance(answer, str):
            raise TypeError(
                f"the flow {self.name} must return a str or a Result, not {type(answer).__name__}"
            )
        return answer
