"""What a run has done, read from its journal with none of the user's code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import attrs

from meshflow._data.background import result_message, started_message
from meshflow._data.chunks import Cause
from meshflow._data.citations import Citation, with_others
from meshflow._data.messages import Message, ToolCall
from meshflow._data.notes import MadeCall, labelled, with_notes
from meshflow._data.pairing import NOT_STARTED, tool_message
from meshflow._data.searches import ShownSearch
from meshflow._engine.inbox import Inbox
from meshflow._journal.encoding import load, load_cause
from meshflow._journal.rows import Key, Question
from meshflow._replay.contents import Contents, Keys
from meshflow._replay.playback import Branch

INTERRUPTED = (
    "the call was interrupted before it had a result, and was not run again; "
    "it may have had some effect"
)
WAITS = (
    "not run yet: this call waits for a person's answer, and its own turn goes on once that is "
    "given; do not make it again"
)
STARTED = "background"
"""Beneath a call's key, this entry says that the model was told of its start."""
_GOES_ON = "not finished yet: this call goes on when its own turn does; do not make it again"
_WITH_CLIENT = "no result yet: the client was asked to run this call, and may have done so"
_REFUSED = "not run: this call was denied or withdrawn, so its own turn will not run it"


def branches_in(entry: Mapping[str, Any]) -> list[Branch]:
    """The ending of a call that failed has just one, under a key of its own."""
    return list(entry.get("branches") or filter(None, [entry.get("branch")]))


def searches_in(reply: Mapping[str, Any]) -> list[ShownSearch]:
    return [load(ShownSearch, each) for each in reply.get("searches", ())]


@attrs.frozen
class SavedTool:
    """One call of a saved reply."""

    key: str
    request: ToolCall
    entry: Mapping[str, Any]
    beneath: list[SavedNode]
    """What a node or an idempotent tool has run for it."""
    result: Message | None
    so_far: Message | None
    """In a paused turn, this stands in for a result that is yet to come."""
    waits: bool
    is_started: bool

    @property
    def has_begun(self) -> bool:
        return bool(self.entry or self.beneath)

    @property
    def cause(self) -> Cause | None:
        """Why its `message` is a failure, if it is one."""
        if self.result is None:
            return "interrupted"
        return load_cause(self.entry, self.result.content) if self.result.failed else None

    @property
    def message(self) -> Message:
        """Its result, or what stands in for one."""
        text, call = INTERRUPTED if self.has_begun else NOT_STARTED, self.request
        return self.result or self.so_far or tool_message(call, text, failed=True)


@attrs.frozen
class SavedReply:
    message: Message
    entry: Mapping[str, Any]
    tools: list[SavedTool]
    correction: str | None
    """What the model was told, if the reply was refused as an answer."""
    read: dict[int, Message]
    """The messages to the run that the agent read before it, by number."""
    results: list[str]
    """The ids of the background calls whose results it read before those."""


@attrs.frozen
class SavedNode:
    """One call of a node. `drafts` gives the text that an agent had sent when its server died."""

    contents: Contents
    number: int
    name: str
    drafts: Callable[[str], str] = lambda name: ""
    waiting: Mapping[Key, Question] | None = None
    """If the run is paused, this has the calls that wait."""
    refused: Container[Key] = ()
    """A paused run has yet to read that these calls were denied or withdrawn."""

    def get(self, key: str) -> Any:
        return self.contents.get(self.number, key)

    @property
    def entry(self) -> Mapping[str, Any]:
        return self.get("node") or {"keys": [], "fingerprint": {}}

    @property
    def keys(self) -> Keys:
        return tuple(self.entry["keys"])

    def child(self, number: int) -> SavedNode:
        name = self.contents.get(number, "node")["fingerprint"].get("name", self.name)
        return attrs.evolve(self, number=number, name=name)

    def children(self) -> list[SavedNode]:
        """Those of a team, a chat or a Flow. What an agent's own code has run is part of a step."""
        if self.get("reply 1") is not None:
            return []
        children = map(self.child, self.contents.children(self.number))
        return [child for child in children if not child.entry.get("in_step")]

    # An agent's steps

    def replies(self) -> Iterator[SavedReply]:
        for key in map("reply {}".format, itertools.count(1)):
            if (entry := self.get(key)) is None:
                return
            message = attrs.evolve(self.contents.load_message(entry["message"]), sender=self.name)
            tools = [self._tool(key, *each) for each in enumerate(message.tool_calls)]
            refusal = (self.get(f"{key} / verdict") or {}).get("value")
            results = (self.get(f"{key} / results") or {}).get("read", [])
            yield SavedReply(
                message, entry, tools, refusal and refusal[1], self.read_for(key), results
            )

    def read_for(self, reply: str) -> dict[int, Message]:
        numbers = (self.get(f"{reply} / inbox") or {}).get("read", ())
        return {number: self.contents.sent[number - 1] for number in numbers}

    def _tool(self, reply: str, position: int, request: ToolCall) -> SavedTool:
        keys = reply, f"call {position}"
        entry = self.get(key := " / ".join(keys)) or {}
        beneath = list(map(self.child, self.contents.beneath_step(self.number, keys)))
        result = self.contents.load_message(entry["message"]) if "message" in entry else None
        if result is None and (self.number, key) in self.refused:
            result = tool_message(request, _REFUSED, failed=True)
        is_started = self.get(f"{key} / {STARTED}") is not None
        if self.waiting is None or result is not None:
            return SavedTool(key, request, entry, beneath, result, None, False, is_started)
        question = self.waiting.get((self.number, key))
        why = _GOES_ON if question is None else _WITH_CLIENT if question.on_client else WAITS
        so_far, waits = tool_message(request, why, failed=True), question is not None
        return SavedTool(key, request, entry, beneath, None, so_far, waits, is_started)

    # What it amounts to

    def made_calls(self) -> Iterator[MadeCall]:
        """The tool calls that began at or beneath it."""
        for tool in (tool for reply in self.replies() for tool in reply.tools):
            for node in tool.beneath:
                yield from node.made_calls()
            if tool.has_begun or tool.waits:
                yield MadeCall(self.name, tool.request, tool.result or tool.so_far)
        for child in self.children():
            yield from child.made_calls()

    def output(self) -> str | None:
        """Its answer, if it has one."""
        if (saved := self.get("output")) is not None:
            return str(saved["text"])
        if (saved := self.get("answer")) is not None:
            return str(saved["value"])
        if not (replies := list(self.replies())):
            return None
        last = replies[-1]
        if any("transfers_to" in tool.entry for tool in last.tools):
            return ""
        is_followed = last.correction is not None or self.read_for(f"reply {len(replies) + 1}")
        starts = sum(tool.is_started for reply in replies for tool in reply.tools)
        has_unread = starts > sum(len(reply.results) for reply in replies)
        return None if last.tools or is_followed or has_unread else last.message.content

    def citations(self) -> list[Citation]:
        """As its result has them. Only a reply that is the whole answer gives offsets."""
        output, own, others = self.output(), tuple[Citation, ...](), list[Citation]()
        for text, cited in self._cited():
            own = cited if text is not None and text == output else own
            others += cited
        return with_others(own, others)

    def _cited(self) -> Iterator[tuple[str | None, tuple[Citation, ...]]]:
        """The text and the citations of each reply at or beneath it. A branch has no such text."""
        ending, beneath = self.get("ending") or {}, list[SavedNode]()
        entries = [ending, self.get("losers") or {}]
        if not ending:
            beneath += self.children()
            for reply in self.replies():
                if reply.message.citations and reply.correction is None:
                    yield reply.message.content, reply.message.citations
                entries += (reply.entry, *(tool.entry for tool in reply.tools))
                beneath += (node for tool in reply.tools for node in tool.beneath)
        for branch in itertools.chain.from_iterable(map(branches_in, entries)):
            for _, stored in branch.get("citations", ()):
                yield None, tuple(map(Citation.from_dict, stored))
        for node in beneath:
            if node.entry.get("cites", not node.entry.get("quiet")):
                yield from node._cited()

    def text(self) -> str:
        """What its saved replies have sent."""
        return "".join(r.message.content for r in self.replies() if r.correction is None)

    def unsaved_text(self) -> str:
        """The reply that an agent was writing."""
        if self.output() is not None or self.children():
            return ""
        sent, saved = self.drafts(self.name), self.text()
        return sent[len(saved) :] if sent.startswith(saved) else ""

    def draft(self) -> str:
        """Its answer so far."""
        if (output := self.output()) is not None:
            return output
        if not (children := self.children()):
            return self.unsaved_text()
        if deciders := [child for child in children if child.entry.get("share") == "whole"]:
            return deciders[-1].draft()
        parts = ((c.name, c.draft()) for c in children if c.entry.get("share") == "part")
        return labelled(part for part in parts if part[1])

    def messages(self, task: Message) -> list[Message]:
        """As the result of a run that ended here has them."""
        said, children = [] if self._is_task_refused() else [task], self.children()
        turns = [child for child in children if child.keys[0].startswith("turn ")]
        if self.get("speaker 0") is not None:
            said += (message for turn in turns for message in turn._answer())
        elif turns or not children:
            exchange = (message for agent in turns or [self] for message in agent._exchange())
            said += {id(message): message for message in list(exchange)}.values()  # each read once
        else:
            said += self._answer()
        has_answer = self.output() is not None
        said = with_notes(said, self.made_calls(), self.name, has_answer=has_answer)
        return self.contents.restore(Inbox()).merged(said, has_answer=has_answer)

    def _is_task_refused(self) -> bool:
        """Every member of a team is given the team's task."""
        branches = branches_in(self.get("ending") or {})
        members = (child for child in self.children() if child.keys[0].startswith("member "))
        is_own = any(branch["is_blocked"] for branch in branches)
        return is_own or any(member._is_task_refused() for member in members)

    def _answer(self) -> Iterator[Message]:
        if (output := self.output()) is not None:
            yield Message("assistant", output, self.name, citations=self.citations())
        elif draft := self.draft():
            yield Message("assistant", draft, self.name, interrupted=True)

    def _exchange(self) -> Iterator[Message]:
        unread: dict[str, Message] = {}
        for reply in self.replies():
            yield from map(unread.pop, reply.results)
            yield from reply.read.values()
            yield reply.message
            for tool in reply.tools:
                if tool.is_started:
                    unread[tool.request.id] = result_message(tool.request, tool.message)
                yield started_message(tool.request) if tool.is_started else tool.message
            if reply.correction is not None:
                yield Message("user", reply.correction)
        yield from unread.values()
        if text := self.unsaved_text():
            yield Message("assistant", text, self.name, interrupted=True)
