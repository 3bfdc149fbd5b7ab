"""Tools that are known only once a task has begun, and all that one agent has for its task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Generic, TypeVar, cast

import attrs

from meshflow._data.messages import ToolSpec
from meshflow._data.searches import SEARCH_TOOL, WebSearch
from meshflow._nodes.contexts import AgentContext
from meshflow._steps.background import Background
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.tools._base import GetResource, Tool, ToolProvider, by_name, tools_of
from meshflow.tools._context import Needs
from meshflow.tools._function import declared_tool, tool

T = TypeVar("T")


@attrs.frozen
class Toolset(Generic[Needs]):
    """Among an agent's `tools`, this stands for those that a function chooses for each task.

    Args:
        fn: A function of an `AgentContext`, plain or async. It returns what `tools` takes.
    """

    fn: Callable[[AgentContext[Needs]], Iterable[object] | Awaitable[Iterable[object]]]

    def __attrs_post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"a Toolset takes a function, not {type(self.fn).__name__}")


@attrs.frozen
class ClientTools:
    """Among an agent's `tools`, this stands for those that the run's AG-UI request declares.

    They run on the client. One that has the name of another tool of the agent is left out.
    """


_NO_FUNCTIONS = (ToolProvider, Toolset, ClientTools, WebSearch)


def known_tools(given: Iterable[object]) -> list[Tool]:
    """Returns those of an agent's `tools` that need no run."""
    known = (each for each in given if not isinstance(each, _NO_FUNCTIONS))
    return [each if isinstance(each, Tool) else tool(each) for each in known]


def search_among(given: Iterable[object], names: Container[str]) -> WebSearch | None:
    """Returns the one `WebSearch` of an agent whose other tools have `names`, if it has any."""
    searches = {each for each in given if isinstance(each, WebSearch)}
    if len(searches) > 1:
        raise ValueError("an agent can have only one WebSearch")
    if searches and SEARCH_TOOL in names:
        raise ValueError(f"two tools are named {SEARCH_TOOL!r}: one of them is the WebSearch")
    return next(iter(searches), None)


class AgentTools:
    """`call_function` calls the user's code with an `AgentContext`, as the step of that key.

    The connection to a server that a `Toolset` has given is on `stack`, and so ends with the task.
    """

    def __init__(
        self,
        ctx: NodeContext,
        known: Iterable[Tool],
        given: Iterable[object],
        background: Background,
        call_function: Callable[[tuple[str], Callable[..., object]], Awaitable[object]],
        stack: AsyncExitStack,
    ) -> None:
        self.named: Mapping[str, Tool] = by_name(known)
        self.web_search: WebSearch | None = None
        self.is_gathered = False
        self._ctx = ctx
        self._background = background
        self._call_function = call_function
        self._stack = stack
        self._known = list(self.named.values())
        self._unread: list[Toolset] = []
        self._toolsets: list[Toolset] = []
        self._providers: dict[ToolProvider, GetResource] = {}
        self._resources: dict[Hashable, Any] = {}
        self._declared: list[Tool] = []
        self._searches: list[WebSearch] = []
        self._note(given, ctx.resource)

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(each.spec for each in self.named.values())

    def _note(self, given: Iterable[object], resource: GetResource) -> None:
        for each in given:
            if isinstance(each, Toolset):
                self._unread.append(each)
            elif isinstance(each, ToolProvider):
                self._providers.setdefault(each, resource)
            elif isinstance(each, ClientTools):
                self._declared = list(map(declared_tool, self._ctx.job.client_tools))
            elif isinstance(each, WebSearch):
                self._searches.append(each)

    async def read_toolsets(self) -> None:
        """Ask each once. This needs no server, and so is all that a replay does."""
        while self._unread:
            if (toolset := self._unread.pop(0)) not in self._toolsets:
                self._toolsets.append(toolset)
                made: Any = await self._call_function(
                    (f"toolset {len(self._toolsets)}",), toolset.fn
                )
                given = checks.each(f"what a Toolset of {self._ctx.name} returns", made, object)
                self._known += known_tools(given)
                self._note(given, self._own_resource)
                self.named = by_name(self._known)

    async def gather(self) -> None:
        """Each server is asked whenever this is called."""
        if self.is_gathered and not self._providers:
            return
        await self.read_toolsets()
        tools = list(self._known)
        for provider, resource in self._providers.items():
            tools += await tools_of(provider, resource, is_first=not self.is_gathered)
        if self._background.is_open or any(each.background for each in tools):
            tools.append(self._background.stop_tool())
        try:
            named = by_name(tools)
            if self._searches:
                self.web_search = search_among(self._searches, named)
        except ValueError as clash:
            if not self.is_gathered:
                raise
            import logging  # here, since `import meshflow` has no other use for it

            logging.getLogger("meshflow.tools.mcp").warning(
                "%r keeps its tools, since a server's have changed: %s", self._ctx.name, clash
            )
            return
        for declared in self._declared:
            if not (self.web_search and declared.spec.name == SEARCH_TOOL):
                named.setdefault(declared.spec.name, declared)
        self.named, self.is_gathered = named, True

    def close(self) -> None:
        """Leave no cycle of references to the collector."""
        self._providers.clear()

    async def _own_resource(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        if key not in self._resources:
            self._resources[key] = await self._stack.enter_async_context(open())
        return cast(T, self._resources[key])
