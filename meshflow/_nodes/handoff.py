"""Agents that hand a conversation to one another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs

from meshflow._data.errors import MeshflowError
from meshflow._data.messages import Message, ToolSpec
from meshflow._data.results import Result
from meshflow._nodes import prompts
from meshflow._nodes.agent import Agent, check_room_for, execute_agent
from meshflow._nodes.assignment import Assignment, Transfer
from meshflow._nodes.node import Node
from meshflow._nodes.views import with_calls_as_text
from meshflow._steps.settings import NodeContext
from meshflow.tools._base import CallSite, Tool, wire_name

MAX_TRANSFERS = 10


def check_members(members: Sequence[Node[Any]]) -> None:
    agents = _by_name(members)
    for agent in agents.values():
        check_room_for(agent, _transfers_from(agent, agents.values()))


async def converse(members: Sequence[Node[Any]], ctx: NodeContext) -> Result[Any]:
    """Give each member that is handed the conversation a turn, until one answers."""

    def record(result: Result[Any]) -> None:
        ctx.messages.extend(itertools.dropwhile(lambda m: m.role == "user", result.messages))

    agents = _by_name(members)
    last_speaker = next((m.sender for m in reversed(ctx.history) if m.role == "assistant"), "")
    speakers = [last_speaker if last_speaker in agents else members[0].name]
    for turn in range(1 + MAX_TRANSFERS):
        agent = agents[speakers[-1]]
        assignment = Assignment(
            tools=_transfers_from(agent, agents.values()),
            conversation=tuple(_as_seen_by(agent.name, [*ctx.history, *ctx.messages])),
        )
        body = partial(execute_agent, agent, assignment)
        result = await ctx.call(
            (f"turn {turn}",), agent.name, body, ctx.task, decides=True, on_result=record
        )
        if not isinstance(result.value, Transfer):
            return result
        speakers.append(result.value.to)
    raise MeshflowError(
        f"{ctx.name} has no answer after {MAX_TRANSFERS} transfers: {' > '.join(speakers)}"
    )


def _by_name(members: Iterable[Node[Any]]) -> dict[str, Agent[Any]]:
    agents = {}
    for member in members:
        if not isinstance(member, Agent):
            raise TypeError(
                f"the members of a handoff team must be Agents, and {member.name} is a "
                f"{type(member).__name__}; give it to one of them as a tool"
            )
        agents[member.name] = member
    return agents


def _transfers_from(agent: Agent[Any], members: Iterable[Agent[Any]]) -> tuple[Tool, ...]:
    return tuple(_transfer_to(other) for other in members if other is not agent)


def _transfer_to(agent: Agent[Any]) -> Tool:
    async def act(site: CallSite) -> str:
        return prompts.transferred_to(agent.name)

    spec = ToolSpec(
        wire_name(f"transfer_to_{agent.name}"),
        prompts.transfer_to(agent.name, agent.description),
        {"type": "object", "properties": {}},
    )
    return Tool(spec, lambda call: act, transfers_to=agent.name)


def _as_seen_by(name: str, conversation: Iterable[Message]) -> Iterator[Message]:
    def is_anothers(message: Message) -> bool:
        return message.role == "assistant" and message.sender not in ("", name)

    for message in with_calls_as_text(conversation, is_anothers):
        yield attrs.evolve(message, opaque={}) if is_anothers(message) else message
