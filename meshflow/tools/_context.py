"""What a tool sees of its run."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._util import checks

T = typing.TypeVar("T")
T_co = typing.TypeVar("T_co", covariant=True)

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", covariant=True, default=Any)
    Needs = TypeVar("Needs", contravariant=True, default=Any)
    """The type of `deps` that a node or a tool takes."""
else:
    Deps = typing.TypeVar("Deps", covariant=True)
    Needs = typing.TypeVar("Needs", contravariant=True)


class Runnable(Protocol[T_co]):
    """A `Node`. That class is in a layer above this one."""

    def run(self, task: str) -> Awaitable[Result[T_co]]: ...


class CallHost(Protocol):
    """The part of a run that serves one tool call."""

    @property
    def idempotency_key(self) -> str: ...

    async def progress(self, text: str) -> None: ...

    async def run(
        self,
        node: Any,
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None,
        files: Iterable[File],
        quiet: bool,
        check: bool,
        key: str | int | None,
    ) -> Result[Any]: ...

    def during(self, code: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Await `code`, which is all that may use this host."""


class _Hosted:
    # No attrs field, so that a context still compares and pickles by `deps` and `call_id` alone.
    __slots__ = ("_host",)
    _host: CallHost


@attrs.frozen
class ToolContext(_Hosted, Generic[Deps]):
    """A tool's parameter of this type is filled in by meshflow, and hidden from the model.

    Its methods are valid until the call has ended. A plain function, which runs in a thread, calls
    them through `anyio.from_thread.run`.

    Args:
        deps: The `deps` that the caller gave to the run.
        call_id: The id of this call, which is unique in the run and its history.
    """

    deps: Deps = attrs.field(repr=False)
    call_id: str = ""

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same in every attempt. Outside a run it is `call_id`."""
        return self._host.idempotency_key if hasattr(self, "_host") else self.call_id

    async def progress(self, text: str) -> None:
        """Send a `progress` chunk, which the model does not see. Outside a run it does nothing."""
        checks.instance("text", text, str)
        if hasattr(self, "_host"):
            await self._host.progress(text)

    async def run(
        self,
        node: Runnable[T],
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None = None,
        files: Iterable[File] = (),
        quiet: bool = False,
        check: bool = True,
        key: str | int | None = None,
    ) -> Result[T]:
        """Run `node` as a part of this run, so within its usage, budget and cancellation.

        It is like `FlowContext.run`, but without files by default. In a journal, its steps are
        saved only if the tool is `idempotent`, since no other is run again.
        """
        if not hasattr(self, "_host"):
            raise RuntimeError("this ToolContext belongs to no run; have an agent call the tool")
        return await self._host.run(
            node, task, history=history, files=files, quiet=quiet, check=check, key=key
        )


def hosted(context: ToolContext[T], host: CallHost) -> ToolContext[T]:
    object.__setattr__(context, "_host", host)
    return context


def as_class(context: ToolContext[T], cls: type[ToolContext[T]]) -> ToolContext[T]:
    """`context` as the subclass that a tool asks for."""
    if cls is ToolContext:
        return context
    own = cls(context.deps, context.call_id)
    return hosted(own, context._host) if hasattr(context, "_host") else own
