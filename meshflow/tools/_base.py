"""What an agent needs to know of a tool, whatever is behind it."""

from __future__ import annotations

import abc
import re
import types
import typing
import zlib
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol

import attrs

from meshflow._data.files import File
from meshflow._data.messages import ToolCall, ToolSpec
from meshflow._data.results import Result
from meshflow._util import checks
from meshflow.tools._context import Needs, ToolContext
from meshflow.tools._threads import WorkerThread

T = typing.TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Asker(Protocol):
    """Through this a tool of meshflow's own asks a person, as `FlowContext.ask` does."""

    @property
    def parked(self) -> Any:
        """What the call had given to `ask` when an earlier attempt ended, or else `None`."""

    def can_ask(self, *, can_park: bool) -> bool: ...

    async def ask(self, arguments: dict[str, Any], parked: object) -> Any:
        """Returns the answer to the `question` among `arguments`.

        With JSON as `parked` the run may pause, and the tool then runs again and goes on from that.
        With `None`, the run stays at work meanwhile.
        """


@attrs.frozen
class CallSite:
    """What one run of a tool is given."""

    context: ToolContext[Any]
    call_child: Callable[..., Awaitable[Result[Any]]]
    """The calling agent's `Context.call`, with this call's keys filled in."""
    thread: WorkerThread | None
    """Set if the tool has `needs_thread`."""
    files: tuple[File, ...] = ()
    """Those of the calling agent's task, if the tool has `files`."""
    asker: Asker | None = None
    """A call that is in a journal has one."""


Action = Callable[[CallSite], Awaitable[object]]
"""A call whose arguments are valid. What it returns goes to the model, as text or as JSON."""

ApprovalRule = Callable[[ToolContext[Any], ToolCall], bool | Awaitable[bool]]
"""Says whether one call needs approval."""


@attrs.frozen(eq=False)
class Tool(Generic[Needs]):
    """What `tool()` returns. See there for the settings."""

    spec: ToolSpec
    prepare: Callable[[ToolCall], Action] = attrs.field(repr=False)
    """Checks the arguments, and raises `ValueError` if they are wrong. It has no effects."""
    source: Any = attrs.field(default=None, kw_only=True, repr=False)
    """The function or node that it was made from."""
    timeout: float | None = attrs.field(default=None, kw_only=True)
    needs_approval: bool | ApprovalRule = attrs.field(default=False, kw_only=True)
    editable: bool = attrs.field(default=False, kw_only=True)
    idempotent: bool = attrs.field(default=False, kw_only=True)
    background: bool = attrs.field(default=False, kw_only=True)
    on_client: bool = attrs.field(default=False, kw_only=True)
    files: bool = attrs.field(default=False, kw_only=True)
    shield: bool = attrs.field(default=False, kw_only=True)
    needs_thread: bool = attrs.field(default=False, kw_only=True, repr=False)
    abandon_on_cancel: bool = attrs.field(default=False, kw_only=True)
    final: bool = attrs.field(default=False, kw_only=True)
    may_act: bool = attrs.field(default=True, kw_only=True, repr=False)
    """It is false if the tool acts only on the run, or through the tool calls of its agents."""
    transfers_to: str = attrs.field(default="", kw_only=True, repr=False)
    """The member of a handoff team who goes on after a call of it."""

    def __attrs_post_init__(self) -> None:
        if not _NAME.fullmatch(checks.instance("a tool's name", self.spec.name, str)):
            raise ValueError(
                f"a tool's name must be 1 to 64 letters, digits, _ or -; not {self.spec.name!r}"
            )
        checks.amount("timeout", self.timeout)

    @property
    def ends_turn(self) -> bool:
        """Whether the model is asked nothing more once a call of it has succeeded."""
        return self.final or bool(self.transfers_to)

    @property
    def is_stoppable(self) -> bool:
        return not self.shield and (self.abandon_on_cancel or not self.needs_thread)

    def misfit(self, call: ToolCall) -> str:
        """Returns why an approver's edit cannot run, or nothing if it can."""
        try:
            self.prepare(call)
        except Exception as error:  # the text of any but a `ValueError` may hold anything
            cause = (
                error
                if isinstance(error, ValueError)
                else f"checking them raised {type(error).__name__}"
            )
            return f"invalid arguments: {cause}"
        return ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, as a test might."""
        return self.source(*args, **kwargs)


class GetResource(Protocol):
    def __call__(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> Awaitable[T]:
        """The run's one resource under `key`: entered on first use, left when the run ends."""


class ToolProvider(abc.ABC):
    """Tools that are known only once a connection is open."""

    __slots__ = ()

    @abc.abstractmethod
    async def _tools(self, resource: GetResource, *, is_first: bool) -> Iterable[Tool]:
        """Called before each request of an agent. `is_first` says that the agent has none yet."""


async def tools_of(
    provider: ToolProvider, resource: GetResource, *, is_first: bool
) -> Iterable[Tool]:
    return await provider._tools(resource, is_first=is_first)


class ToolSource(abc.ABC, Generic[Needs]):
    """Something other than a function that can be made into a tool, as a node can."""

    __slots__ = ()

    if not typing.TYPE_CHECKING:
        # Python 3.11 has no defaults for type parameters. This can go once 3.13 is the oldest.
        __class_getitem__ = classmethod(types.GenericAlias)

    @abc.abstractmethod
    def _as_tool(self) -> Tool[Needs]: ...


def tool_from(source: ToolSource) -> Tool:
    return source._as_tool()


def wire_name(name: str) -> str:
    """`name` as providers accept it. Where letters are lost, a checksum keeps names apart."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return plain if name.isascii() and len(name) <= 64 else with_checksum(plain, name)


def with_checksum(stem: str, name: str) -> str:
    """The start of `stem` and a checksum of `name`, in at most 64 characters."""
    return f"{stem[:55]}_{zlib.crc32(ascii(name).encode()):08x}"


def with_name(name: str, description: str) -> str:
    """The description of a tool whose `wire_name` does not tell a model what it is called."""
    return f"{name}: {description}" if description else name


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.spec.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.spec.name!r}")
    return named


def checked_choice(agent: str, choice: str, names: Collection[str]) -> str:
    """An agent's `tool_choice`, spelled as a request needs it."""
    if not names:
        raise ValueError(f"{agent} has a tool_choice, but no tools")
    spellings = {name.lower(): name for name in names} | {"required": "required"}
    for spelling in (choice, wire_name(choice)):
        if found := spelling if spelling in names else spellings.get(spelling.lower()):
            return found
    raise ValueError(
        f"the tool_choice of {agent} must be None, 'required' or one of {', '.join(names)}; "
        f"not {choice!r}"
    )
