"""The node that runs a group chat."""

from __future__ import annotations

import inspect
import itertools
import random
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import Any, TypeVar, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.stream import Stream
from meshflow._nodes.agent import Agent
from meshflow._nodes.chat.rules import ChatMessage, GroupChat, ends_with_word, name_of
from meshflow._nodes.choosing import choose
from meshflow._nodes.node import (
    AgentMap,
    Node,
    RunOptions,
    agents_in,
    check_identity,
    name_after,
    raising_stream,
)
from meshflow._util import checks
from meshflow.models._base import Model

T = TypeVar("T")

# Carries a turn through the buffer to `GroupChatManager.stream`. Nothing else ever sees one.
_TURN = "turn"

_GO_ON = Message("user", "Continue.")


def _chat(chat: GroupChat) -> GroupChat:
    return checks.instance("chat", chat, GroupChat)


@attrs.frozen
class GroupChatManager(Node[Any]):
    """Gives the members of `chat` their turns. The last turn is the output."""

    chat: GroupChat = attrs.field(converter=_chat)
    model: Model | str | None = attrs.field(default=None, kw_only=True)
    """Picks the speakers if the chat's selection is `auto`."""
    name: str = attrs.field(
        default=attrs.Factory(lambda self: name_after(self.chat.agents), takes_self=True),
        kw_only=True,
    )
    description: str = attrs.field(default="", kw_only=True)
    _selector: Agent = attrs.field(init=False, repr=False, eq=False)

    @_selector.default
    def _make_selector(self) -> Agent:
        return Agent(self.name, model=self.model, instructions="You moderate a conversation.")

    def __attrs_post_init__(self) -> None:
        check_identity(self)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[ChatMessage]:
        """A message as each member finishes. If the run fails, its root cause is raised."""
        reader = self._open(task, options, body=partial(self._execute, announce=True))
        return raising_stream(reader, _announced)

    def _agents(self) -> AgentMap:
        agents = agents_in(self.chat.agents)
        if self.chat.speaker_selection == "auto":
            agents[id(self._selector)] = self._selector
        return agents

    async def _execute(self, ctx: Context, task: str, *, announce: bool = False) -> Result[Any]:
        turns: list[ChatMessage] = []
        position = None
        while True:
            position, selected_by = await self._select(ctx, turns, position)
            member = self.chat.agents[position]
            result = await self._give_turn(ctx, member)
            metadata = {**result.usage.to_dict(), "selected_by": selected_by}
            turns.append(ChatMessage(member.name, result.output, len(turns), metadata))
            if announce:
                ctx.run.buffer.send(StreamChunk(_TURN, metadata={_TURN: turns[-1]}))
            if await self._is_over(turns, position):
                return result
            await ctx.pace()

    async def _select(
        self, ctx: Context, turns: list[ChatMessage], last: int | None
    ) -> tuple[int, str]:
        """The next speaker's position among the members, and how it was arrived at."""
        chat, how = self.chat, self.chat.speaker_selection
        positions = chat._positions_after(last)
        members = [chat.agents[position] for position in positions]
        in_order = next(
            (position for position in positions if last is not None and position > last),
            positions[0],
        )
        if how == "round_robin":
            return in_order, "round_robin"
        if how == "random":
            return random.choice(positions), "random"
        if callable(how):
            name = name_of(await _settled(how(list(turns), list(members))))
            if name not in (names := [member.name for member in members]):
                raise ValueError(
                    f"speaker_selection chose {name!r}, but must choose from {', '.join(names)}"
                )
            return positions[names.index(name)], "function"
        so_far = "\n\n".join(map(_attributed, ctx.messages))
        chosen, _ = await choose(ctx, self._selector, so_far, "Who should speak next?", members)
        return (
            (in_order, "fallback") if chosen is None else (positions[members.index(chosen)], "auto")
        )

    async def _give_turn(self, ctx: Context, member: Node[Any]) -> Result[Any]:
        # In a chat that is itself a member of one, its earlier turns are under its own name.
        others = {self.name, *(other.name for other in self.chat.agents)} - {member.name}
        *history, latest = _as_seen_among(others, [*ctx.history, *ctx.messages])
        child = ctx.child(member, latest.content, history=history)
        try:
            result = await child.execute()
        except BaseException:
            ctx.messages += [message for message in child.messages[-1:] if message.interrupted]
            raise
        ctx.messages.append(Message("assistant", result.output, member.name))
        return result

    async def _is_over(self, turns: list[ChatMessage], position: int) -> bool:
        chat, rule = self.chat, self.chat.termination
        if len(turns) == chat.max_turns or not chat._positions_after(position):
            return True
        if isinstance(rule, str):
            return ends_with_word(turns[-1].content, rule)
        return rule is not None and bool(await _settled(rule(list(turns))))


def _as_seen_among(others: set[str], messages: Iterable[Message]) -> list[Message]:
    """The turns of `others` become what the user says, under their names.

    Roles are made to alternate, since many chat templates insist on it.
    """

    def is_heard(message: Message) -> bool:
        is_turn = message.role == "assistant" and not message.tool_calls
        return message.role == "user" or (is_turn and message.sender in others)

    seen: list[Message] = []
    for heard, group in itertools.groupby(messages, is_heard):
        if heard:
            seen.append(Message("user", "\n\n".join(map(_attributed, group))))
            continue
        for message in group:
            if seen and seen[-1].role == message.role == "assistant":
                seen.append(_GO_ON)
            seen.append(message)
    return seen if seen[-1].role == "user" else [*seen, _GO_ON]


def _attributed(message: Message) -> str:
    return message.content if message.role == "user" else f"{message.sender}: {message.content}"


def _announced(chunk: StreamChunk) -> ChatMessage | None:
    return chunk.metadata[_TURN] if chunk.kind == _TURN else None


async def _settled(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
