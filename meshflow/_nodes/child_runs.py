"""Running nodes on behalf of the user's own code, which may call from any of its tasks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio

from meshflow._data.files import File, checked_files
from meshflow._data.messages import Message, call_ids
from meshflow._data.results import Result
from meshflow._engine.job import checked_history
from meshflow._engine.open_node import OpenNode
from meshflow._engine.recorder import Address, ChildRun, Recorder
from meshflow._nodes.node import Node, kind_of, with_values, work_of
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext, Settings
from meshflow._util import checks
from meshflow._util.host import current_loop
from meshflow._util.surrogates import fix_surrogates
from meshflow._util.variables import Setting

T = TypeVar("T")

_InStep: TypeAlias = tuple["ChildRuns", str, Iterator[int]]
"""Whose `ctx.step` is at work, its key in an address, and the numbers for its calls."""

_stepping: ContextVar[_InStep | None] = ContextVar("meshflow step", default=None)


class ChildRuns:
    """The calls of one flow, one tool call, or the middleware around one reply.

    Args:
        caller: Whose they are, for errors.
        keys: The calls are numbered beneath these, in the order in which they are made. A flow's
            have none.
        settings: For the children, if not the caller's own.
        fn: The flow's function, or the tool's.
    """

    def __init__(
        self,
        ctx: NodeContext,
        caller: str,
        keys: Address = (),
        settings: Settings | None = None,
        fn: object = None,
        tool_call: PendingCall | None = None,
    ) -> None:
        self._is_in_step = bool(keys)
        self._ctx = ctx
        self._caller = caller
        self._settings = settings
        self._keys = keys
        self._runs, self._steps = itertools.count(1), itertools.count(1)
        self._calls: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False
        self._recorded = ctx.recorder.user_calls(ctx, caller, keys, fn, tool_call)

    def during(self, code: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Await `code`, which is all that may make calls, and then close."""

        async def then_close() -> T:
            try:
                return await code()
            finally:
                await self.close()

        return self._recorded.during(then_close)

    async def run(
        self,
        node: Node[Any],
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None,
        files: Iterable[File],
        quiet: bool,
        check: bool,
        key: str | int | None,
    ) -> Result[Any]:
        self.require_open()
        checks.instance("node", node, Node)  # type: ignore[type-abstract]
        text, body = work_of(node, task)
        given = checked_files(files)
        seen = None if history is None else checked_history(history)
        if seen is not None:
            self._ctx.settings.call_ids.update(call_ids(seen))
        # A resume skips a saved step, so the calls in one must not take numbers from the others.
        step = self._current_step()
        above = self._keys if step is None else (*self._keys, step[1])
        numbers = self._runs if step is None else step[2]
        keys = (*above, f"run {next(numbers)}" if key is None else f"key {key}")

        hidden = self._if_hidden(node)

        def call(recorder: Recorder | None) -> Awaitable[Result[Any]]:
            return self._ctx.call(
                keys,
                node.name,
                body,
                text,
                history=seen,
                files=given,
                kind=kind_of(node),
                recorder=recorder,
                quiet=quiet,
                guarded=hidden is not None,
                check=check,
                is_in_step=self._is_in_step or step is not None,
                settings=hidden or self._settings,
            )

        asked = ChildRun(kind_of(node), node.name, text, seen, given, partial(with_values, node))
        work = partial(self._recorded.run, _checked_key(key), asked, call)
        return await self._until_closed(f"running {node.name}", work)

    def _if_hidden(self, node: Node[Any]) -> Settings | None:
        """If middleware needs `node` to be quiet, this returns the settings for that."""
        return None

    def _current_step(self) -> _InStep | None:
        return step if (step := _stepping.get()) is not None and step[0] is self else None

    async def step(
        self, fn: Callable[..., Any], args: tuple[Any, ...], key: str | int | None
    ) -> Any:
        self.require_open()
        if not callable(fn):
            raise TypeError(f"a step must be a function, not {type(fn).__name__}")
        until_closed = partial(self._until_closed, f"in the step {(name := name_of_function(fn))}")
        if (step := self._current_step()) is None:
            label = f"step {next(self._steps)}" if key is None else f"key {key}"
            step = self, label, itertools.count(1)
        with Setting(_stepping, step):
            return await self._recorded.step(_checked_key(key), name, fn, args, until_closed)

    async def ask(self, question: object, key: str | int | None) -> Any:
        self.require_open()
        work = partial(self._recorded.ask, _checked_key(key), question)
        return await self._until_closed("asking", work)

    async def _until_closed(self, doing: str, work: Callable[[], Awaitable[T]]) -> T:
        with anyio.CancelScope() as scope:
            self._calls[scope] = anyio.Event()
            try:
                return await work()
            finally:
                self._calls.pop(scope).set()
        raise RuntimeError(f"{self._caller} ended while it was {doing}")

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
            raise RuntimeError(f"{self._caller} has ended, and its context with it")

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


def _checked_key(key: str | int | None) -> str | None:
    """Other types are refused: their text may hold a memory address, which a resume changes."""
    if not isinstance(key, str | int | None):
        raise TypeError(f"key must be a str or an int, not {type(key).__name__}")
    return None if key is None else str(key)


def name_of_function(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # a partial has no name of its own
    return getattr(fn, "__name__", type(fn).__name__)


class ToolCallHost(ChildRuns):
    """Implements `CallHost`."""

    def __init__(self, ctx: NodeContext, node: OpenNode, call: PendingCall) -> None:
        self._node = node
        self._pending = call
        caller, keys = f"the call of {call.request.name}", (*call.keys, "context")
        super().__init__(ctx, caller, keys, fn=call.tool and call.tool.source, tool_call=call)
        self._is_in_step = call.tool is None or not call.tool.idempotent

    def _if_hidden(self, node: Node[Any]) -> Settings | None:
        showing = self._pending.showing
        return showing.beneath(self._ctx.settings) if showing and showing.hides(node) else None

    @functools.cached_property
    def idempotency_key(self) -> str:
        return self._pending.recorder.new_idempotency_key()

    async def progress(self, text: str) -> None:
        self.require_open()
        request, showing = self._pending.request, self._pending.showing
        if showing is not None and not self._ctx.is_quiet:
            text = await showing.text(request, text)
        metadata = {"tool": request.name, "call_id": request.id}
        await self.send(self._node, "progress", fix_surrogates(text), metadata)
