"""Tools that are known only once a task has begun, and all that one agent has for its task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic

import attrs

from meshflow._data.messages import ToolSpec
from meshflow._nodes.contexts import AgentContext
from meshflow._steps.background import Background
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.tools._base import Tool, ToolProvider, by_name, tools_of
from meshflow.tools._context import Needs
from meshflow.tools._function import declared_tool, tool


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


_LATE = (ToolProvider, Toolset, ClientTools)


def known_tools(given: Iterable[object]) -> list[Tool]:
    """Returns those of an agent's `tools` that need no run."""
    known = (each for each in given if not isinstance(each, _LATE))
    return [each if isinstance(each, Tool) else tool(each) for each in known]


class AgentTools:
    """`call_function` calls the user's code with an `AgentContext`, as the step of that key."""

    def __init__(
        self,
        ctx: NodeContext,
        known: Iterable[Tool],
        given: Iterable[object],
        background: Background,
        call_function: Callable[[tuple[str], Callable[..., object]], Awaitable[object]],
    ) -> None:
        self.named: Mapping[str, Tool] = by_name(known)
        self._ctx = ctx
        self._background = background
        self._call_function = call_function
        self._known = list(self.named.values())
        self._unread = [each for each in given if isinstance(each, _LATE)]
        self._listed: dict[ToolProvider, Iterable[Tool]] = {}
        self._declared: list[Tool] = []
        self._toolsets: list[Toolset] = []
        self.is_gathered = False

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(each.spec for each in self.named.values())

    async def gather(self) -> None:
        """Each toolset is asked once, and each server whenever this is called."""
        while self._unread:
            if isinstance(each := self._unread.pop(0), Toolset):
                await self._read(each)
            elif isinstance(each, ClientTools):
                self._declared = list(map(declared_tool, self._ctx.job.client_tools))
            else:
                self._listed[each] = ()
        if self.is_gathered and not self._listed:
            return
        for provider in self._listed:
            self._listed[provider] = await tools_of(
                provider, self._ctx.resource, is_first=not self.is_gathered
            )
        tools = [*self._known, *(each for listed in self._listed.values() for each in listed)]
        if self._background.is_open or any(each.background for each in tools):
            tools.append(self._background.stop_tool())
        named = by_name(tools)
        for declared in self._declared:
            named.setdefault(declared.spec.name, declared)
        self.named, self.is_gathered = named, True

    async def _read(self, toolset: Toolset) -> None:
        if toolset in self._toolsets:
            return
        self._toolsets.append(toolset)
        returned: Any = await self._call_function((f"toolset {len(self._toolsets)}",), toolset.fn)
        given = checks.each(f"what a Toolset of {self._ctx.name} returns", returned, object)
        self._known += known_tools(given)
        self._unread += (each for each in given if isinstance(each, _LATE))
