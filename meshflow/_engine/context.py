"""What a node sees of its run. Contexts form a tree, with one for each call of a node."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError, describe, leaves
from meshflow._data.messages import Message
from meshflow._data.results import Result, Status
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.buffer import error_chunk
from meshflow._engine.failures import find_interrupt, scope_is_cancelled, stray_cancellation
from meshflow._util import tracing
from meshflow._util.host import protected

if TYPE_CHECKING:
    from meshflow._engine.run import Run

MAX_DEPTH = 64
# Nesting that branches as it goes would use up the memory long before it got that deep.
MAX_CALLS = 100_000

Body = Callable[["Context", str], Awaitable[str | Result[Any]]]
"""The work of a node. It returns its output, or the result that stands for its own."""


class Runnable(Protocol):
    @property
    def name(self) -> str: ...
    async def _execute(self, ctx: Context, task: str) -> str | Result[Any]: ...


@attrs.define(eq=False)
class Context:
    """One call of one node, and the tally of everything beneath it."""

    run: Run
    name: str
    body: Body
    task: str
    history: tuple[Message, ...] = attrs.field(kw_only=True)
    parent: Context | None = attrs.field(default=None, kw_only=True)
    depth: int = attrs.field(default=0, kw_only=True)
    quiet: bool = attrs.field(default=False, kw_only=True)
    task_index: int = attrs.field(default=0, kw_only=True)
    node_id: int = attrs.field(default=0, kw_only=True)
    """Of the nearest open node, which is the parent of any that opens beneath."""
    task_description: str | None = attrs.field(default=None, init=False)
    """Set if the node that opens here is a Crew's task."""

    schema_hint: dict[str, Any] | None = attrs.field(default=None, init=False)
    """For an agent with no `output_type`: a schema to use only if its model can."""

    messages: list[Message] = attrs.field(init=False)
    """The body may add to these. If it does not, its answer is added."""
    task_outputs: list[Result[Any] | None] = attrs.field(factory=list, init=False)
    began: bool = attrs.field(default=False, init=False)
    answer: Result[Any] | None = attrs.field(default=None, init=False)
    failure: Exception | None = attrs.field(default=None, init=False)

    outputs: dict[str, str] = attrs.field(factory=dict, init=False)
    finish_reason: str = attrs.field(default="stop", init=False)
    """Of the latest reply at or beneath this context."""
    usage_by_model: dict[str, Usage] = attrs.field(factory=dict, init=False)
    errors: dict[int, Exception] = attrs.field(factory=dict, init=False)
    """The failures reported at or beneath this context, by identity."""

    def __attrs_post_init__(self) -> None:
        self.messages = [Message("user", self.task)]

    # Calling other nodes

    def child(
        self,
        node: Runnable,
        task: str,
        *,
        history: Iterable[Message] | None = None,
        quiet: bool = False,
    ) -> Context:
        return Context(
            self.run,
            node.name,
            node._execute,
            task,
            history=self.history if history is None else tuple(history),
            parent=self,
            depth=self.depth + 1,
            quiet=self.quiet or quiet,
            task_index=self.task_index,
            node_id=self.node_id,
        )

    async def call(
        self,
        node: Runnable,
        task: str,
        *,
        history: Iterable[Message] | None = None,
        quiet: bool = False,
        check: bool = True,
    ) -> Result[Any]:
        return await self.child(node, task, history=history, quiet=quiet).execute(check=check)

    @protected
    async def execute(self, *, check: bool = True) -> Result[Any]:
        """Run the body. A failure is reported, then raised as itself or, unchecked, returned."""
        self.run.calls += 1
        try:
            if self.run.calls > MAX_CALLS:
                self.run.stop(MeshflowError(f"more than {MAX_CALLS:,} nodes are running at once"))
            await self.run.checkpoint(for_room=False)
            if self.depth > MAX_DEPTH:
                raise MeshflowError(f"{self.name} is nested more than {MAX_DEPTH} levels deep")
            self.began = True
            with tracing.tracer.node(self):
                answer = await self.body(self, self.task)
        except BaseException as error:
            self.failure = self.failure_in(error)
            if self.failure is None:
                raise
        else:
            self.answer = (
                Result(status="completed", output=answer) if isinstance(answer, str) else answer
            )
            if len(self.messages) == 1:
                self.messages.append(Message("assistant", self.answer.output, self.name))
            return self.outcome()
        finally:
            self.run.calls -= 1

        # Out of the `except`, so that the group it came in does not become its context.
        if not self.knows(self.failure):
            self.report(self.failure)
        if check:
            raise self.failure
        await self.run.raise_if_stopped()
        self.run.errors.flush()
        await self.pace()
        return self.outcome()

    # Failures

    def failure_in(self, error: BaseException) -> Exception | None:
        """The failure that `error` amounts to; `None` if it is a cancellation or an interrupt."""
        if find_interrupt(error) is not None:
            return None
        failures = [leaf for leaf in leaves(error) if isinstance(leaf, Exception)]
        if not failures:
            return None if self.is_cancelled() else stray_cancellation(self.name, error)
        # The user's own task groups wrap failures that their nodes have already reported.
        new = [failure for failure in failures if not self.knows(failure)]
        if len(new) > 1:
            return ExceptionGroup(f"failures in {self.name}", new)
        if new:
            return new[0]
        present = {id(failure) for failure in failures}
        return next((e for key, e in self.errors.items() if key in present), failures[0])

    def is_cancelled(self) -> bool:
        """Whether anybody has asked the current task to stop."""
        run = self.run
        return run.is_stopping() or scope_is_cancelled() or run.loop.native_cancels()() > 0

    def knows(self, error: Exception) -> bool:
        """Whether `error` has been reported from beneath here, or will be by the run itself."""
        return id(error) in self.errors or error is self.run.cause

    def first_failure(self) -> Exception:
        failure = next(iter(self.errors.values()), self.run.cause)
        assert isinstance(failure, Exception)
        return failure

    def report(self, error: Exception, node_id: int = 0, usage: Usage | None = None) -> bool:
        """Record a failure. Returns whether its `error` chunk was sent, closing the node."""
        for ctx in self._listeners():
            ctx.errors.update({id(part): error for part in (error, *leaves(error))})
        if self.quiet:
            return False
        log, message, kind = self.run.errors, describe(error), type(error).__name__
        chunk = error_chunk(message, kind, self.name, usage or self.usage, self.task_index)
        if self.run.is_stopping() or (log.first is None and scope_is_cancelled()):
            log.defer(error, chunk)
        elif node_id:
            log.report(error, attrs.evolve(chunk, node_id=node_id))
            return True
        else:
            log.hold(error, chunk)
        return False

    # Chunks and tallies

    def send(self, kind: str, content: str, metadata: dict[str, Any], node_id: int = 0) -> None:
        if not self.quiet:
            self.run.send(
                StreamChunk(kind, content, self.name, self.task_index, metadata, node_id=node_id)
            )

    async def pace(self) -> None:
        """After sending: wait if the reader is behind, and give other tasks their turn."""
        if self.run.needs_checkpoint():
            await self.run.checkpoint(for_room=not self.quiet)

    async def wait_for_room(self) -> None:
        """Before sending from a task that is no open node, and so has no place past the buffer."""
        run, buffer, again = self.run, self.run.buffer, False
        await run.raise_if_stopped()
        while not (self.quiet or buffer.has_room or buffer.closed or run.is_stopping()):
            await buffer.wait_in_line(run.loop, again=again)
            await run.raise_if_stopped()
            again = True

    def record_text(self, text: str) -> None:
        for ctx in self._listeners():
            ctx.outputs[self.name] = text

    def record_ending(self, finish_reason: str) -> None:
        for ctx in self._listeners():
            ctx.finish_reason = finish_reason

    def charge(self, model: str, usage: Usage) -> None:
        ctx: Context | None = self
        while ctx is not None:
            so_far = ctx.usage_by_model.get(model)
            ctx.usage_by_model[model] = usage if so_far is None else so_far + usage
            ctx = ctx.parent

    def _listeners(self) -> Iterator[Context]:
        """This context and those above it, up to where a quiet call began."""
        ctx: Context | None = self
        while ctx is not None and ctx.quiet == self.quiet:
            yield ctx
            ctx = ctx.parent

    @property
    def usage(self) -> Usage:
        first, *others = self.usage_by_model.values() or [NO_USAGE]
        return sum(others, first)

    def outcome(self) -> Result[Any]:
        """This call's result, however `execute` was left."""
        error = next(iter(self.errors.values()), self.failure)
        if self.answer is not None:
            return self.result("completed" if error is None else "partial", error)
        return self.result("cancelled" if self.failure is None else "failed", error)

    def result(self, status: Status, error: Exception | None) -> Result[Any]:
        answer = self.answer if status in ("completed", "partial") else None
        return Result(
            status=status,
            output=answer.output if answer else "",
            value=answer.value if answer else None,
            outputs=dict(self.outputs),
            usage=self.usage,
            usage_by_model=dict(self.usage_by_model),
            error=error,
            messages=list(self.messages),
            task_outputs=list(self.task_outputs),
        )
