"""The node that runs a group chat."""

from __future__ import annotations

import random
from collections.abc import Awaitable
from functools import partial
from typing import Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message
from meshflow._data.results import FINISHED, Result
from meshflow._engine.recorder import Address
from meshflow._engine.stream import Stream, raising
from meshflow._nodes import prompts
from meshflow._nodes.agent import Agent
from meshflow._nodes.chat.rules import (
    ChatMessage,
    GroupChat,
    allowed_after,
    ends_with_word,
    name_of,
)
from meshflow._nodes.chat.view import Views
from meshflow._nodes.choosing import choose
from meshflow._nodes.members import agents_in, check_identity, name_after
from meshflow._nodes.node import AgentMap, Node, body_of, has_flow, kind_of, start
from meshflow._nodes.options import RunOptions, job_of
from meshflow._steps.settings import NodeContext
from meshflow._steps.step import Step
from meshflow._util import checks
from meshflow._util.awaitables import settled
from meshflow.models._base import Model

# Carries a turn through the buffer to `GroupChatManager.stream`. Nothing else ever sees one.
_TURN = "turn"


def _chat(chat: GroupChat) -> GroupChat:
    return checks.instance("chat", chat, GroupChat)


@attrs.frozen
class GroupChatManager(Node[Any]):
    """Gives the members of `chat` their turns. The last turn is the output.

    Args:
        chat: The members and the rules.
        model: Picks the speakers if the chat's selection is `auto`.
        name: By default, made from the members' names.
        description: What it is good for, as told to a model that chooses between nodes.
    """

    chat: GroupChat = attrs.field(converter=_chat)
    model: Model | str | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(
        default=attrs.Factory(lambda self: name_after(self.chat.agents), takes_self=True),
        kw_only=True,
    )
    description: str = attrs.field(default="", kw_only=True)
    _selector: Agent = attrs.field(init=False, repr=False, eq=False)

    @_selector.default
    def _make_selector(self) -> Agent:
        return Agent(self.name, model=self.model, instructions=prompts.MODERATOR)

    def __attrs_post_init__(self) -> None:
        check_identity(self)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[ChatMessage]:
        """A message as each member finishes. If the run fails, what ended it is raised."""
        job, body = job_of(options, task=task), partial(self._execute, announce=True)
        return raising(start(self, job, options, body=body), _announced)

    def _kind(self) -> str:
        return "chat"

    def _agents(self) -> AgentMap:
        agents = agents_in(self.chat.agents)
        if self.chat.speaker_selection == "auto":
            agents[id(self._selector)] = self._selector
        return agents

    def _has_flow(self) -> bool:
        return any(map(has_flow, self.chat.agents))

    async def _execute(self, ctx: NodeContext, *, announce: bool = False) -> Result[Any]:
        turns: list[ChatMessage] = []
        speaker = None
        # In a chat that is itself a member of one, its earlier turns are under its own name.
        names = [self.name, *(member.name for member in self.chat.agents)]
        views = Views(names, ctx.history, ctx.messages)
        with Step(ctx):  # for the user's own functions
            while True:
                speaker, selected_by = await self._next_speaker(ctx, views, turns, speaker)
                member = self.chat.agents[speaker]
                result = await self._give_turn(ctx, views, turns, member)
                metadata = {**result.usage.to_dict(), "selected_by": selected_by}
                turns.append(ChatMessage(member.name, result.output, len(turns), metadata))
                if announce:
                    ctx.send_to_reader(StreamChunk(_TURN, metadata={_TURN: turns[-1]}))
                if await self._is_over(ctx, turns, speaker):
                    return result
                await ctx.pace()

    async def _next_speaker(
        self, ctx: NodeContext, views: Views, turns: list[ChatMessage], last: int | None
    ) -> tuple[int, str]:
        names = [member.name for member in self.chat.agents]

        async def select() -> tuple[int, str, str]:
            position, how = await self._select(ctx, views, turns, last)
            return position, names[position], how

        position, name, how = await ctx.recorder.decide(f"speaker {len(turns)}", select)
        if name not in names:
            raise ctx.recorder.changed(
                f"{name} had turn {len(turns)} of {ctx.name}, and is no member now"
            )
        return position if names[position : position + 1] == [name] else names.index(name), how

    async def _select(
        self, ctx: NodeContext, views: Views, turns: list[ChatMessage], last: int | None
    ) -> tuple[int, str]:
        """The next speaker's position among the members, and how it was arrived at."""
        chat, how = self.chat, self.chat.speaker_selection
        allowed = allowed_after(chat, last)
        members = [chat.agents[position] for position in allowed]
        in_order = next((each for each in allowed if last is not None and each > last), allowed[0])
        if how == "round_robin":
            return in_order, "round_robin"
        if how == "random":
            return random.choice(allowed), "random"
        if callable(how):
            name = name_of(await settled(how(list(turns), list(members))))
            if name not in (names := [member.name for member in members]):
                raise ValueError(
                    f"speaker_selection chose {name!r}, but must choose from {', '.join(names)}"
                )
            return allowed[names.index(name)], "function"
        chosen = await self._ask_selector(ctx, (f"speaker {len(turns)}",), views, members)
        if not chosen:
            return in_order, "fallback"
        return allowed[[member.name for member in members].index(chosen)], "auto"

    async def _ask_selector(
        self, ctx: NodeContext, keys: Address, views: Views, members: list[Node[Any]]
    ) -> str:
        """The name of the member that the model picks, or nothing."""

        async def ask(ctx: NodeContext, keys: Address, so_far: str) -> str:
            chosen, _ = await choose(ctx, keys, self._selector, so_far, prompts.WHO_SPEAKS, members)
            return "" if chosen is None else chosen.name

        if not ctx.settings.middleware:
            return await ask(ctx, keys, views.as_text())
        # Middleware such as `Trim` may cut a history, but not a task.
        *history, latest = *ctx.history, *views.as_messages()
        body = partial(ask, keys=(), so_far=latest.content)
        result = await ctx.call(keys, self.name, body, latest.content, history=history, quiet=True)
        return result.output

    async def _give_turn(
        self, ctx: NodeContext, views: Views, turns: list[ChatMessage], member: Node[Any]
    ) -> Result[Any]:
        is_first = not views.has_seen(member.name)
        *history, latest = views.for_turn_of(member.name)
        ctx.recorder.omit(views.from_history(member.name, latest) if is_first else "")

        def record(result: Result[Any]) -> None:
            if result.status in FINISHED:
                said = Message("assistant", result.output, member.name, citations=result.citations)
                ctx.messages.append(said)
            elif result.messages and result.messages[-1].interrupted:
                ctx.messages.append(result.messages[-1])

        def body(turn: NodeContext) -> Awaitable[str | Result[Any]]:
            turn.messages[0] = latest  # the same task, with the mark that tells of its parts
            return body_of(member)(turn)

        return await ctx.call(
            (f"turn {len(turns)}",),
            member.name,
            body,
            latest.content,
            history=history,
            files=latest.files,
            kind=kind_of(member),
            inputs=lambda: [turn.content for turn in turns[-1:]],
            on_result=record,
        )

    async def _is_over(self, ctx: NodeContext, turns: list[ChatMessage], speaker: int) -> bool:
        chat, rule = self.chat, self.chat.termination
        if len(turns) == chat.max_turns or not allowed_after(chat, speaker):
            return True
        if isinstance(rule, str):
            return ends_with_word(turns[-1].content, rule)

        async def ask_rule() -> bool:
            return rule is not None and bool(await settled(rule(list(turns))))

        return rule is not None and await ctx.recorder.decide(f"over {len(turns)}", ask_rule)


def _announced(chunk: StreamChunk) -> ChatMessage | None:
    return chunk.metadata[_TURN] if chunk.kind == _TURN else None
