"""Several nodes on one task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import Any, Unpack

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import OutputError, ToolError
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.group import open_group, start_each
from meshflow._engine.stream import Stream
from meshflow._nodes.agent import Agent
from meshflow._nodes.choosing import by_name, choose
from meshflow._nodes.node import (
    AgentMap,
    Delegate,
    Node,
    RunOptions,
    agents_in,
    check_identity,
    checked_members,
    name_after,
)
from meshflow._nodes.prompts import labelled, with_earlier_work
from meshflow._util import checks
from meshflow.tools._base import CallSite


def _pattern(value: str) -> str:
    return checks.choice("pattern", value, _PATTERNS)


def error_policy(value: str) -> str:
    return checks.choice("on_error", value, ("cancel", "continue"))


@attrs.frozen
class Team(Node[Any]):
    """Members that share a task. A member is an Agent or any other node."""

    agents: tuple[Node[Any], ...] = attrs.field(converter=checked_members)
    pattern: str = attrs.field(default="sequential", converter=_pattern)
    on_error: str = attrs.field(default="cancel", converter=error_policy, kw_only=True)
    """`cancel` stops the others at the first failure; `continue` goes on without that member."""
    max_concurrency: int | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(
        default=attrs.Factory(lambda self: name_after(self.agents), takes_self=True), kw_only=True
    )
    description: str = attrs.field(default="", kw_only=True)
    _agent_map: AgentMap = attrs.field(init=False, repr=False, eq=False)

    @_agent_map.default
    def _gather_agents(self) -> AgentMap:
        return agents_in(self.agents)

    def __attrs_post_init__(self) -> None:
        check_identity(self)
        checks.count("max_concurrency", self.max_concurrency, minimum=1, optional=True)
        if self.pattern in ("route", "hierarchical"):
            leader, *others = self.agents
            if not isinstance(leader, Agent):
                raise TypeError(f"the first member of a {self.pattern} team must be an Agent")
            if not by_name(others):
                raise ValueError(f"a {self.pattern} team needs members beside its first")
            if self.pattern == "hierarchical":
                _leader_of(self)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[StreamChunk]:
        """The same as `stream_chunks`."""
        return self.stream_chunks(task, **options)

    def _agents(self) -> AgentMap:
        return self._agent_map

    async def _execute(self, ctx: Context, task: str) -> str | Result[Any]:
        return await _PATTERNS[self.pattern](self, ctx, task)


async def _sequential(team: Team, ctx: Context, task: str) -> Result[Any]:
    results = []
    outputs: list[tuple[str, str]] = []
    for member in team.agents:
        prompt = with_earlier_work(task, outputs)
        results.append(result := await ctx.call(member, prompt, check=team.on_error == "cancel"))
        if result.status != "failed":
            outputs.append((member.name, result.output))
    return last_success(ctx, results)


async def _parallel(team: Team, ctx: Context, task: str) -> str:
    results: dict[int, Result[Any]] = {}

    async def take_part(index: int) -> None:
        results[index] = await ctx.call(team.agents[index], task, check=team.on_error == "cancel")

    async with open_group(ctx) as group:
        start_each(group, take_part, range(len(team.agents)), team.max_concurrency)
    last_success(ctx, results.values())
    return labelled(
        (member.name, results[index].output)
        for index, member in enumerate(team.agents)
        if results[index].status != "failed"
    )


async def _race(team: Team, ctx: Context, task: str) -> Result[Any]:
    finishers = []

    async def compete(member: Node[Any]) -> None:
        result = await ctx.call(member, task, check=False)
        if result.status != "failed":
            finishers.append(result)
            group.cancel()

    async with open_group(ctx) as group:
        start_each(group, compete, team.agents, team.max_concurrency)
    return last_success(ctx, finishers[:1])


async def _route(team: Team, ctx: Context, task: str) -> Result[Any]:
    router, *others = team.agents
    chosen, answer = await choose(ctx, router, task, "Who should handle this request?", others)
    if chosen is None:
        raise OutputError(
            f"{router.name} was asked twice to pick one of {', '.join(by_name(others))}, "
            f"but answered {answer[:200]!r}"
        )
    return await ctx.call(chosen, task)


async def _hierarchical(team: Team, ctx: Context, task: str) -> Result[Any]:
    places = anyio.Semaphore(team.max_concurrency) if team.max_concurrency else nullcontext()

    async def delegate(site: CallSite, member: Node[Any], task: str) -> str:
        async with places:
            result = await site.call(member, task, check=team.on_error == "cancel")
        if result.status == "failed":
            raise ToolError(f"{member.name} failed with {type(result.error).__name__}")
        return result.output

    return await ctx.call(_leader_of(team, delegate), task)


def _leader_of(team: Team, delegate: Delegate | None = None) -> Agent[Any]:
    leader, *others = team.agents
    assert isinstance(leader, Agent)
    members = [member._as_tool(delegate) for member in by_name(others).values()]
    return attrs.evolve(leader, tools=(*leader.tools, *members))


def last_success(ctx: Context, results: Iterable[Result[Any] | None]) -> Result[Any]:
    """The last of `results` that has an answer. If none has, the first failure is raised."""
    answers = [result for result in results if result is not None and result.status != "failed"]
    if not answers:
        raise ctx.first_failure()
    return answers[-1]


_PATTERNS: dict[str, Callable[[Team, Context, str], Awaitable[str | Result[Any]]]] = {
    "sequential": _sequential,
    "parallel": _parallel,
    "race": _race,
    "route": _route,
    "hierarchical": _hierarchical,
}
