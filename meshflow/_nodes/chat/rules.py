"""The rules of a conversation between nodes: who may speak next, and when it is over."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs

from meshflow._nodes.members import agents_in, by_name, checked_members
from meshflow._nodes.node import Node
from meshflow._util import checks


@attrs.frozen
class ChatMessage:
    """One member's turn.

    Args:
        sender: The member's name.
        content: What it said.
        turn: Counts from 0.
        metadata: The turn's usage, and `selected_by`: the way of selecting, `function` or
            `fallback`.
    """

    sender: str
    content: str
    turn: int = 0
    metadata: dict[str, Any] = attrs.field(factory=dict)


Member = Node[Any] | str
Selector = Callable[[list[ChatMessage], list[Node[Any]]], Member | Awaitable[Member]]
Terminator = Callable[[list[ChatMessage]], bool | Awaitable[bool]]


def name_of(member: object) -> str:
    if not isinstance(member, Node | str):
        raise TypeError(f"a member is given as a node or its name, not {type(member).__name__}")
    return member if isinstance(member, str) else member.name


def _selection(value: str | Selector) -> str | Selector:
    ways = ("round_robin", "random", "auto")
    return value if callable(value) else checks.choice("speaker_selection", value, ways)


def _termination(value: str | Terminator | None) -> str | Terminator | None:
    if value is None or callable(value):
        return value
    if not (keyword := checks.instance("termination", value, str).strip()):
        raise ValueError("termination must not be blank; pass None to end by max_turns alone")
    return keyword


def _transitions(value: Mapping[Any, Iterable[Member]] | None) -> dict[str, tuple[str, ...]] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"allowed_transitions must be a dict, not {type(value).__name__}")
    return {
        name_of(speaker): tuple(map(name_of, checks.each("a transition", followers, object)))
        for speaker, followers in value.items()
    }


@attrs.frozen
class GroupChat:
    """Members and rules. A `GroupChatManager` runs it.

    Args:
        agents: The members, each an Agent or any other node.
        max_turns: The chat ends after this many.
        speaker_selection: `round_robin`, `random`, `auto` (a model picks), or a function of the
            turns and the allowed members.
        termination: A keyword that ends a reply, a function of the turns, or `None`.
        allowed_transitions: Who may follow whom. Anybody may follow a member who has no entry,
            and `[]` ends the chat.
    """

    agents: tuple[Node[Any], ...] = attrs.field(converter=checked_members)
    max_turns: int = attrs.field(default=20, kw_only=True)
    speaker_selection: str | Selector = attrs.field(
        default="round_robin", converter=_selection, kw_only=True
    )
    termination: str | Terminator | None = attrs.field(
        default="TERMINATE", converter=_termination, kw_only=True
    )
    allowed_transitions: dict[str, tuple[str, ...]] | None = attrs.field(
        default=None, converter=_transitions, kw_only=True, hash=False
    )

    def __attrs_post_init__(self) -> None:
        agents_in(self.agents)
        members = by_name(self.agents)
        checks.count("max_turns", self.max_turns, minimum=1)
        for speaker, followers in (self.allowed_transitions or {}).items():
            for name in (speaker, *followers):
                if name not in members:
                    raise ValueError(f"allowed_transitions names {name!r}, who is not a member")


def allowed_after(chat: GroupChat, last: int | None) -> list[int]:
    """The positions of the members who may speak after the one at `last`, in order."""
    allowed = None
    if last is not None and chat.allowed_transitions is not None:
        allowed = chat.allowed_transitions.get(chat.agents[last].name)
    return [i for i, member in enumerate(chat.agents) if allowed is None or member.name in allowed]


def ends_with_word(reply: str, keyword: str) -> bool:
    """Whether `keyword` is the last word, whatever punctuation and emphasis are around it."""
    before, found, after = reply.rpartition(keyword)
    # Scripts without letter case, such as Chinese, mostly do without spaces too.
    edge = before.rstrip("_")[-1:]
    joined = keyword[0].isalnum() and (edge.isupper() or edge.islower() or edge.isdigit())
    return bool(found) and not joined and not any(map(str.isalnum, after))
