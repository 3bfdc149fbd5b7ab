"""Running nodes on behalf of the user's own code, which may call from any of its tasks."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import attrs

from meshflow._data.errors import NobodyToAsk
from meshflow._data.files import File, checked_files
from meshflow._data.messages import Message, call_ids
from meshflow._data.notes import without_notes
from meshflow._data.results import Result
from meshflow._engine.context import Address
from meshflow._engine.open_node import OpenNode
from meshflow._engine.options import checked_history
from meshflow._nodes.node import Node, kind_of, with_values, work_of
from meshflow._steps.settings import NodeContext, Settings
from meshflow._steps.step import current_step
from meshflow._steps.tool_call import PendingCall
from meshflow._util import checks
from meshflow._util.awaitables import settled
from meshflow._util.host import current_loop
from meshflow._util.surrogates import fix_surrogates
from meshflow._util.variables import Setting

if TYPE_CHECKING:
    from meshflow._engine.durable.arguments import Arguments
    from meshflow._engine.durable.code import Code
    from meshflow._engine.durable.fingerprints import Identity
    from meshflow._engine.durable.record import Record
    from meshflow._engine.durable.user_calls import CallsInStep, RepeatedCalls

T = TypeVar("T")

_stepping: ContextVar[ChildRuns | None] = ContextVar("meshflow steps' owner", default=None)


class ChildRuns:
    """The calls of one flow, one tool call, or the middleware around one reply.

    Args:
        owner: Whose they are, for errors.
        keys: The calls are numbered beneath these, in the order in which they are made. A flow's
            have none.
        settings: For the children, if not the caller's own.
        fn: The flow's function, or the tool's.
    """

    def __init__(
        self,
        ctx: NodeContext,
        owner: str,
        keys: Address = (),
        settings: Settings | None = None,
        fn: object = None,
    ) -> None:
        self._fn = fn
        self._is_in_step = bool(keys)
        self._ctx = ctx
        self._owner = owner
        self._settings = settings
        self._keys = keys
        self._count = 0
        self._calls: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False
        self._saved = None if ctx.record is None else self._saving(ctx.record)

    def _saving(self, record: Record) -> CallsInStep | RepeatedCalls:
        from meshflow._engine.durable.user_calls import CallsInStep, RepeatedCalls

        if self._keys or record.number is None:
            return CallsInStep(record, self._owner, self._keys)
        record.details["code"] = self._code.digest
        return RepeatedCalls(record, self._owner, self._is_beneath)

    @functools.cached_property
    def _code(self) -> Code:
        from meshflow._engine.durable.code import Code

        return Code(self._fn)

    @functools.cached_property
    def _arguments(self) -> Arguments:
        from meshflow._engine.durable.arguments import Arguments

        return Arguments(self._code, self._ctx.settings.deps)

    def _is_beneath(self) -> bool:
        """Whether the current task is in another node's step.

        A tool is, if it is defined inside a flow and uses that flow's context.
        """
        step = current_step()
        return step is not None and step.ctx is not self._ctx and step.address != step.ctx.address

    def during(self, code: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Await `code`, which is all that may make calls, and then close."""

        async def then_close() -> T:
            try:
                return await code()
            finally:
                await self.close()

        return then_close() if self._saved is None else self._saved.during(then_close)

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
        self._count += 1
        keys = (*self._keys, f"run {self._count}" if key is None else f"key {key}")

        def call(record: Record | None) -> Awaitable[Result[Any]]:
            return self._ctx.call(
                keys,
                node.name,
                body,
                text,
                history=seen,
                files=given,
                kind=kind_of(node),
                record=record,
                quiet=quiet or self._hides(node),
                check=check,
                is_in_step=self._is_in_step or _stepping.get() is self,
                settings=self._settings,
            )

        async def call_or_replay(record: Record) -> Result[Any]:
            ending, result = record.get("ending"), await call(record)
            if record.is_from_first_release:  # its code was given no notes, and may have used that
                result = attrs.evolve(result, transcript=without_notes(result.transcript))
            return result if ending is None else with_values(node, result, ending.get("values", []))

        identity = partial(self._fingerprint, node, text, seen, given)
        work = call if self._saved is None else call_or_replay
        return await self._call(f"running {node.name}", key, identity, work)

    def _hides(self, node: Node[Any]) -> bool:
        return False

    def _fingerprint(
        self,
        node: Node[Any],
        task: str,
        history: tuple[Message, ...] | None,
        files: tuple[File, ...],
    ) -> Identity:
        """The caller's own task and history are left out, since meshflow may have worded them."""
        from meshflow._engine.durable.fingerprints import fingerprint

        ctx, known = self._ctx, len(self._ctx.history)
        extends = history is not None and history[:known] == ctx.history
        added = None if history is None else without_notes(history[known * extends :])
        marks = fingerprint(
            kind_of(node),
            node.name,
            task=task.split(ctx.task) if ctx.task else [task],
            history=None if history is None else [extends, added],
            files=None if files == ctx.files else files,
        )
        return marks, {}

    async def step(
        self, fn: Callable[..., Any], args: tuple[Any, ...], key: str | int | None
    ) -> Any:
        self.require_open()
        if not callable(fn):
            raise TypeError(f"a step must be a function, not {type(fn).__name__}")
        if self._saved is None:
            _checked_key(key)
            with Setting(_stepping, self):
                return await settled(fn(*args))
        from meshflow._engine.durable import user_steps
        from meshflow._engine.durable.fingerprints import fingerprint

        name, (digests, unchanged) = name_of_function(fn), self._arguments.of(fn, args)
        identity: Identity = fingerprint("step", name), {"arguments": digests}
        work = partial(user_steps.step, name, partial(fn, *args), unchanged)
        with Setting(_stepping, self):
            return await self._call(f"in the step {name}", key, lambda: identity, work)

    async def ask(self, question: object, key: str | int | None) -> Any:
        self.require_open()
        if self._saved is None:
            message = f"{self._owner} cannot ask, since the run has no journal="
            raise NobodyToAsk(message, f"{self._owner} has a question")
        from meshflow._engine.durable import user_steps
        from meshflow._engine.durable.fingerprints import fingerprint
        from meshflow._util.json_values import snapshot

        question = snapshot("a question", question)
        identity: Identity = fingerprint("ask", "ask", question=question), {}
        work = partial(user_steps.ask, self._ctx, question)
        return await self._call("asking", key, lambda: identity, work)

    async def _call(
        self,
        doing: str,
        key: str | int | None,
        identity: Callable[[], Identity],
        work: Callable[[Any], Awaitable[T]],
    ) -> T:
        name = _checked_key(key)
        with anyio.CancelScope() as scope:
            self._calls[scope] = anyio.Event()
            try:
                saved = self._saved
                return await (work(None) if saved is None else saved.call(name, identity, work))
            finally:
                self._calls.pop(scope).set()
        raise RuntimeError(f"{self._owner} ended while it was {doing}")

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
        super().__init__(
            ctx,
            f"the call of {call.request.name}",
            (*call.keys, "context"),
            fn=call.tool and call.tool.source,
        )
        self._is_in_step = call.tool is None or not call.tool.idempotent

    def _saving(self, record: Record) -> CallsInStep | RepeatedCalls:
        from meshflow._engine.durable.user_calls import CallsInStep, RepeatedCalls

        tool, is_saved = self._pending.tool, self._pending.saved is not None
        if tool is None or not (tool.idempotent and is_saved):
            return CallsInStep(record.child(self._keys, None), self._owner, ())
        own = record.child(self._keys, ({}, {"code": self._code.digest}))
        return RepeatedCalls(
            own, self._owner, self._is_beneath, is_step=True, in_thread=tool.needs_thread
        )

    def _hides(self, node: Node[Any]) -> bool:
        return (showing := self._pending.showing) is not None and showing.hides(node)

    @functools.cached_property
    def idempotency_key(self) -> str:
        saved = self._pending.saved
        return os.urandom(16).hex() if saved is None else saved.idempotency_key

    async def progress(self, text: str) -> None:
        self.require_open()
        request, showing = self._pending.request, self._pending.showing
        if showing is not None and not self._ctx.is_quiet:
            text = await showing.text(request, text)
        metadata = {"tool": request.name, "call_id": request.id}
        await self.send(self._node, "progress", fix_surrogates(text), metadata)
