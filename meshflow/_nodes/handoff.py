"""Agents that hand a conversation to one another."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from meshflow._data.errors import MeshflowError
from meshflow._data.messages import Message, ToolSpec
from meshflow._data.notes import without_notes
from meshflow._data.results import Result
from meshflow._nodes import prompts
from meshflow._nodes.agent import Agent, check_room_for, execute_agent
from meshflow._nodes.assignment import Assignment, Handoff
from meshflow._nodes.node import Node
from meshflow._steps.settings import NodeContext
from meshflow.tools._base import CallSite, Tool, wire_name

MAX_TRANSFERS = 10


def check_members(members: Sequence[Node[Any]]) -> None:
    agents = _by_name(members)
    for agent in agents.values():
        check_room_for(agent, _transfers_from(agent, agents.values()))


async def converse(members: Sequence[Node[Any]], ctx: NodeContext) -> Result[Any]:
    """Give each member that is handed the conversation a turn, until one answers."""

    def is_task(message: Message) -> bool:
        return message.role == "user" and not ctx.inbox.holds(message)

    def record(result: Result[Any]) -> None:
        said = without_notes(result.messages)  # the team's own result has them
        ctx.messages.extend(itertools.dropwhile(is_task, said))

    agents = _by_name(members)
    speakers = [_holder(ctx.history, agents) or members[0].name]
    for turn in range(1 + MAX_TRANSFERS):
        agent = agents[speakers[-1]]
        assignment = Assignment(
            tools=_transfers_from(agent, agents.values()),
            conversation=(*ctx.history, *ctx.messages),
        )
        body = partial(execute_agent, agent, assignment)
        result = await ctx.call(
            (f"turn {turn}",), agent.name, body, ctx.task, share="whole", on_result=record
        )
        if not isinstance(result.value, Handoff):
            return result
        speakers.append(result.value.to)
    raise MeshflowError(
        f"{ctx.name} has no answer after {MAX_TRANSFERS} transfers: {' > '.join(speakers)}"
    )


def _holder(history: Sequence[Message], names: Collection[str]) -> str | None:
    """The member who wrote the last reply, or to whom that one had handed the conversation."""
    targets = {_tool_name(name): name for name in names}
    speaker, succeeded, has_replies = None, set[str](), False
    for message in reversed(history):
        if message.role == "tool" and not message.failed:
            succeeded.add(message.call_id)
        elif message.role == "user" and not message.call_id and has_replies:
            break
        elif message.role == "assistant" and message.sender in names:
            # A stranger has written since. That is a sub-agent only if this reply made calls.
            is_superseded = speaker is None and has_replies and not message.tool_calls
            if is_superseded or speaker not in (None, message.sender):
                break
            speaker = message.sender
            for call in message.tool_calls:
                if call.name in targets and call.id in succeeded:
                    return targets[call.name]
        has_replies |= message.role == "assistant"
    return speaker


def _tool_name(member: str) -> str:
    return wire_name(f"transfer_to_{member}")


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
        _tool_name(agent.name),
        prompts.transfer_to(agent.name, agent.description),
        {"type": "object", "properties": {}},
    )
    return Tool(spec, lambda call: act, may_act=False, transfers_to=agent.name)
