"""Several nodes on one task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import OutputError, ToolError
from meshflow._data.notes import labelled_answers
from meshflow._data.results import Result
from meshflow._engine.activity import Slots
from meshflow._engine.call import Share
from meshflow._engine.stream import Stream
from meshflow._nodes import handoff, prompts
from meshflow._nodes.agent import Agent, check_room_for, execute_agent
from meshflow._nodes.as_tool import CallNode, node_tool
from meshflow._nodes.assignment import Assignment
from meshflow._nodes.choosing import choose
from meshflow._nodes.members import (
    agents_in,
    answers_among,
    by_name,
    check_identity,
    checked_members,
    error_policy,
    name_after,
)
from meshflow._nodes.node import AgentMap, Node, body_of, has_flow, kind_of
from meshflow._nodes.options import RunOptions
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.tools._base import Tool


def _pattern(value: str) -> str:
    return checks.choice("pattern", value, _PATTERNS)


@attrs.frozen
class Team(Node[Any]):
    """Members that share a task.

    Args:
        agents: The members, each an Agent or any other node.
        pattern: How they work.
            `sequential`: one after another, each seeing the work so far. The last answers.
            `parallel`: all at once. The answer is all of theirs, labelled.
            `race`: all at once. The first to finish answers, and the rest are cancelled.
            `route`: the first member, an Agent, picks one of the others to answer.
            `hierarchical`: the first member, an Agent, answers, and has the others as tools.
            `handoff`: Agents that pass the conversation to one another, until one answers.
        on_error: `cancel` stops the others at the first failure; `continue` goes on without that
            member.
        max_concurrency: How many members may be at work at once.
        name: By default, made from the members' names.
        description: What it is good for, as told to a model that chooses between nodes.
    """

    agents: tuple[Node[Any], ...] = attrs.field(converter=checked_members)
    pattern: str = attrs.field(default="sequential", converter=_pattern)
    on_error: str = attrs.field(default="cancel", converter=error_policy, kw_only=True)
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
                check_room_for(leader, _members_as_tools(self))
        elif self.pattern == "handoff":
            handoff.check_members(self.agents)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[StreamChunk]:
        """The same as `stream_chunks`."""
        return self.stream_chunks(task, **options)

    def _kind(self) -> str:
        return f"{self.pattern} team"

    def _agents(self) -> AgentMap:
        return self._agent_map

    def _has_flow(self) -> bool:
        return any(map(has_flow, self.agents))

    async def _execute(self, ctx: NodeContext) -> Result[Any]:
        if self.pattern in ("sequential", "parallel", "race"):
            members = enumerate(self.agents)
            ctx.recorder.require_children(
                lambda: {(f"member {n}",): each.name for n, each in members}
            )
        return await _PATTERNS[self.pattern](self, ctx)


def _call_member(
    ctx: NodeContext,
    index: int,
    member: Node[Any],
    task: str,
    *,
    check: bool = True,
    share: Share | None = None,
    inputs: object = None,
) -> Awaitable[Result[Any]]:
    keys, body, kind = (f"member {index}",), body_of(member), kind_of(member)
    return ctx.call(
        keys, member.name, body, task, kind=kind, inputs=lambda: inputs, check=check, share=share
    )


async def _sequential(team: Team, ctx: NodeContext) -> Result[Any]:
    results = []
    outputs: list[tuple[str, str]] = []
    check = team.on_error == "cancel"
    for index, member in enumerate(team.agents):
        prompt = prompts.with_earlier_work(ctx.task, outputs)
        share: Share | None = "whole" if index == len(team.agents) - 1 else None
        result = await _call_member(
            ctx, index, member, prompt, check=check, share=share, inputs=outputs[-1:]
        )
        results.append(result)
        if result.status != "failed":
            outputs.append((member.name, result.output))
    return answers_among(ctx, results)[-1]


async def _parallel(team: Team, ctx: NodeContext) -> Result[Any]:
    results: dict[int, Result[Any]] = {}
    check = team.on_error == "cancel"

    async def take_part(index: int) -> None:
        member = team.agents[index]
        results[index] = await _call_member(ctx, index, member, ctx.task, check=check, share="part")

    async with ctx.open_group() as group:
        group.start_each(take_part, range(len(team.agents)), team.max_concurrency)
    answers = answers_among(ctx, (results[index] for index in sorted(results)))
    parts = [
        (member.name, results[index])
        for index, member in enumerate(team.agents)
        if results[index].status != "failed"
    ]
    output, citations = labelled_answers((name, r.output, r.citations) for name, r in parts)
    reasons = (answer.finish_reason for answer in answers if answer.finish_reason != "stop")
    reason = next(reasons, "stop")
    return Result(status="completed", output=output, finish_reason=reason, citations=citations)


async def _race(team: Team, ctx: NodeContext) -> Result[Any]:
    results, race = [], ctx.recorder.race()
    if (won := await race.replay_losers()) is not None:
        return await _call_member(ctx, won[0], _chosen(team, ctx, *won), ctx.task)

    async def compete(index: int) -> None:
        result = await _call_member(ctx, index, team.agents[index], ctx.task, check=False)
        results.append(result)
        if result.status != "failed":
            group.cancel()
            race.finished(index, team.agents[index].name)

    async with ctx.open_group() as group:
        group.start_each(compete, range(len(team.agents)), team.max_concurrency)
    answer = answers_among(ctx, results)[0]
    await race.save_losers()
    return answer


def _chosen(team: Team, ctx: NodeContext, index: int, name: str) -> Node[Any]:
    """The member of a choice, which an earlier attempt may have made."""
    if index >= len(team.agents) or team.agents[index].name != name:
        raise ctx.recorder.changed(f"{ctx.name} chose {name}, who is no longer its member {index}")
    return team.agents[index]


async def _route(team: Team, ctx: NodeContext) -> Result[Any]:
    router, *others = team.agents
    assert isinstance(router, Agent)

    async def pick() -> tuple[int, str]:
        question = prompts.WHO_HANDLES
        chosen, answer = await choose(ctx, (), router, ctx.task, question, others, ctx.files)
        if chosen is None:
            raise OutputError(
                f"{router.name} was asked twice to pick one of {', '.join(by_name(others))}, "
                f"but answered {answer[:200]!r}"
            )
        return 1 + others.index(chosen), chosen.name

    index, name = await ctx.recorder.decide("route", pick)
    return await _call_member(ctx, index, _chosen(team, ctx, index, name), ctx.task, share="whole")


async def _hierarchical(team: Team, ctx: NodeContext) -> Result[Any]:
    leader = team.agents[0]
    assert isinstance(leader, Agent)
    body = partial(execute_agent, leader, Assignment(tools=_members_as_tools(team)))
    return await ctx.call(("member 0",), leader.name, body, ctx.task, share="whole")


def _members_as_tools(team: Team) -> tuple[Tool, ...]:
    """All but the first. The tools share one limit, so each task needs a set of its own."""
    slots = Slots(team.max_concurrency)

    async def delegate(member: Node[Any], call: CallNode) -> str:
        async with slots.hold():
            result = await call(check=team.on_error == "cancel")
        if result.status == "failed":
            raise ToolError(f"{member.name} failed with {type(result.fatal_error).__name__}")
        return result.output

    members = by_name(team.agents[1:]).values()
    return tuple(
        node_tool(
            each, kind_of(each), body_of(each), partial(delegate, each), has_flow=has_flow(each)
        )
        for each in members
    )


_PATTERNS: dict[str, Callable[[Team, NodeContext], Awaitable[Result[Any]]]] = {
    "sequential": _sequential,
    "parallel": _parallel,
    "race": _race,
    "route": _route,
    "hierarchical": _hierarchical,
    "handoff": lambda team, ctx: handoff.converse(team.agents, ctx),
}
