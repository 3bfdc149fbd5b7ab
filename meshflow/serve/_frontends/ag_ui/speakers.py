"""What an AG-UI client has been sent of each agent: its messages, and what is open in them."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
from ag_ui import core

from meshflow._data.citations import Citation

Fields = dict[str, object]
"""An event as it is sent. A message's deltas share theirs, which saves a model for each token."""

Events = Iterator[core.BaseEvent | Fields]


@attrs.define
class Reply:
    """An assistant message, remembered because only a snapshot can take text back."""

    id: str
    parts: list[str] = attrs.Factory(list)
    offset: int = 0
    """Where it begins in its node's text."""
    calls: list[core.ToolCall] = attrs.Factory(list)
    results: list[core.ToolMessage] = attrs.Factory(list)
    citations: list[Citation] = attrs.Factory(list)

    @property
    def metadata(self) -> Fields | None:
        return {"citations": [c.to_dict() for c in self.citations]} if self.citations else None


@attrs.define
class Draft:
    """A call that has started, and whose arguments are still coming."""

    reply: Reply
    call: core.ToolCall
    delta: Fields
    parts: list[str] = attrs.Factory(list)


@attrs.define
class Speaker:
    """A subagent, or with no `id` the run's own agent."""

    id: str | None
    name: str
    parent: Speaker | None = None
    start: core.BaseEvent | None = None
    """Until it is sent. That of a replayed node waits for something that the client lacks."""
    replies: list[Reply] = attrs.Factory(list)
    """Those that a reset may yet cut."""
    length: int = 0
    """Of the text in its replies."""
    calls: dict[str, Reply] = attrs.Factory(dict)
    """The reply that made each call that is under way, by the model's id."""
    drafts: dict[str, Draft] = attrs.Factory(dict)
    calling: Reply | None = None
    """The reply to which a further call belongs."""
    seen_length: int = 0
    """How much of its text the client had before this stream."""
    writing: Reply | None = None
    thought_id: str | None = None
    text_delta: Fields = attrs.Factory(dict)
    thought_delta: Fields = attrs.Factory(dict)

    def announce(self) -> Events:
        if (start := self.start) is not None:
            self.start = None
            if self.parent is not None:
                yield from self.parent.announce()
            yield start

    def end_thought(self) -> Events:
        if (thought := self.thought_id) is not None:
            self.thought_id = None
            yield core.ReasoningMessageEndEvent(message_id=thought, subagent_run_id=self.id)
            yield core.ReasoningEndEvent(message_id=thought, subagent_run_id=self.id)

    def end_message(self) -> Events:
        yield from self.end_thought()
        if (reply := self.writing) is not None:
            self.writing = None
            yield core.TextMessageEndEvent(
                message_id=reply.id, subagent_run_id=self.id, metadata=reply.metadata
            )

    def take_back(self, kept: int) -> None:
        """Cut its text down to that length, at a cost that depends only on what is cut."""
        while self.length > kept:
            reply = self.replies.pop()
            text = "".join(reply.parts)
            self.length -= len(text)
            reply.parts.clear()
            reply.citations.clear()
            if self.length < kept:
                reply.parts.append(text[: kept - self.length])
                self.replies.append(reply)
                self.length = kept
