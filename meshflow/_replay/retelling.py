"""A run's stream, made from its journal for a run that ends before it has been replayed."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk, call_metadata, citation_metadata, result_metadata
from meshflow._data.marks import shown_call, shown_message
from meshflow._data.messages import ToolCall
from meshflow._data.open_nodes import NodeState, OpenNodes
from meshflow._data.sent import about_message
from meshflow._data.usage import NO_USAGE
from meshflow._journal.encoding import dumps
from meshflow._journal.rows import Question
from meshflow._replay.playback import Branch, renumbered
from meshflow._replay.questions import Questions
from meshflow._replay.saved_run import SavedNode, SavedReply, branches_in, searches_in
from meshflow._replay.spending import Spending

UNANSWERED = "cancelled before it was answered"


def answer_metadata(answer: object) -> dict[str, Any]:
    """For the `tool_result` of a Flow's question. A plain no is a denial, but no failure."""
    return result_metadata(None) | ({"cause": "denied"} if answer is False else {})


class LastStream:
    """What the stream of the attempt before had, and the journal lacks."""

    def __init__(self, chunks: Iterable[StreamChunk] = ()) -> None:
        self._calls: set[str] = set()
        self._nodes = defaultdict[str, dict[NodeState, None]](dict)
        self.state: list[StreamChunk] = []
        nodes, writers = OpenNodes(), dict[str, NodeState]()
        for chunk in chunks:
            if (node := nodes.add(chunk)) is not None:
                self._nodes[chunk.node_name][node] = None
                if chunk.kind == "tool_call":
                    self._calls.add(chunk.metadata["call_id"])
                if chunk.is_token and not chunk.metadata.get("replayed"):
                    writers[chunk.node_name] = node
            elif chunk.kind == "state":
                self.state = [chunk]
        self._texts = {name: "".join(node.parts) for name, node in writers.items()}

    def has_shown(self, node: SavedNode) -> bool:
        """The first release did not save which calls were quiet, so only this can tell."""
        if calls := [tool.request.id for reply in node.replies() for tool in reply.tools]:
            return not self._calls.isdisjoint(calls)
        if text := node.text():
            return any("".join(each.parts).startswith(text) for each in self._nodes[node.name])
        return any(map(self.has_shown, node.children()))

    def text_of(self, name: str) -> str:
        """Of that agent's latest task, if it had sent new text."""
        return self._texts.get(name, "")


@attrs.define
class Retelling:
    """Every chunk is marked `replayed`, and whatever is started is closed."""

    questions: Questions
    spending: Spending
    last: LastStream
    node_ids: Iterator[int] = attrs.field(factory=lambda: itertools.count(1), init=False)
    chunks: list[StreamChunk] = attrs.field(factory=list, init=False)
    outputs: dict[str, str] = attrs.field(factory=dict, init=False)

    def tell(self, node: SavedNode, above: StreamChunk, is_quiet: bool = False) -> None:
        """`above` is the start of the nearest open node, or has no `node_id`."""
        entry, ending = node.entry, node.get("ending") or {}
        is_quiet = is_quiet or (entry["quiet"] if "quiet" in entry else self._was_quiet(node))
        if ending:
            return self._play(branches_in(ending), above, is_quiet)
        if (question := self.questions.get((node.number, "question"))) is not None:
            return self._ask(node, StreamChunk("", node_name=question.node_name), question.call)
        start = None if is_quiet else self._start(node, above)
        voice = start or StreamChunk("", node_name=node.name, task_index=above.task_index)
        replies = list(node.replies())
        offset = 0
        for reply in replies:
            self._reply(node, reply, voice, is_quiet, offset)
            offset += len(reply.message.content) * (reply.correction is None)
        children = node.children()
        if (losers := node.get("losers")) is not None:
            winner = (f"member {node.get('winner')['index']}",)
            told = {c["node_name"] for branch in losers["branches"] for c in branch["chunks"]}
            children = [c for c in children if c.keys == winner or c.name not in told]
            self._play(losers["branches"], start or above, is_quiet)
        for child in children:
            self.tell(child, start or above, is_quiet)
        if start is not None:
            self._close(node, start, replies)
        return None

    def _was_quiet(self, node: SavedNode) -> bool:
        if node.keys and node.keys[-1].startswith("choice "):
            return True
        is_users = bool(node.keys) and node.keys[0].startswith(("run ", "key "))
        return is_users and not self.last.has_shown(node)

    def _start(self, node: SavedNode, above: StreamChunk) -> StreamChunk | None:
        saved = node.entry.get("start")
        if saved is None and ("quiet" in node.entry or node.get("reply 1") is None):
            return None
        saved = saved or {"kind": "node_start", "task_index": above.task_index, "metadata": {}}
        ours = {"parent_id": above.node_id, "time": time.time(), "replayed": True}
        metadata = saved["metadata"] | ours
        number = next(self.node_ids)
        start = StreamChunk(
            saved["kind"], "", node.name, saved["task_index"], metadata, node_id=number
        )
        self.chunks.append(start)
        return start

    def _send(self, voice: StreamChunk, kind: str, content: str, **metadata: Any) -> None:
        marked = {**metadata, "replayed": True}
        self.chunks.append(attrs.evolve(voice, kind=kind, content=content, metadata=marked))

    def _reply(
        self, node: SavedNode, reply: SavedReply, voice: StreamChunk, is_quiet: bool, offset: int
    ) -> None:
        if reply.results and not is_quiet:
            self._send(voice, "results_read", "", call_ids=reply.results)
        for number, message in () if is_quiet else reply.read.items():
            self._send(voice, "message", message.content, **about_message(number, message))
        self._play(reply.entry.get("branches", ()), voice, is_quiet)
        if not is_quiet:
            self._say(reply, voice, offset)
        asked = {t.key: q for t in reply.tools if (q := self.questions.get((node.number, t.key)))}
        for tool in reply.tools:
            question = asked.get(tool.key)
            if question is not None or not is_quiet:
                call = shown_call(tool.request) if question is None else tool.request
                self._call(voice, call, question, is_background=tool.is_started)
        for tool in reply.tools:
            if tool.result is not None:
                self._play(tool.entry.get("branches", ()), voice, is_quiet)
            for child in () if tool.result is not None else tool.beneath:
                self.tell(child, voice, is_quiet)
            if tool.key in asked or not is_quiet:
                result, _ = shown_message(tool.message)
                about = result_metadata(tool.cause)
                if tool.key in asked and asked[tool.key].on_client:
                    about["on_client"] = True
                self._result(voice, shown_call(tool.request), result.content, about)

    def _say(self, reply: SavedReply, voice: StreamChunk, offset: int) -> None:
        for search in searches_in(reply.entry):
            for kind, (text, about) in (
                ("tool_call", search.call()),
                ("tool_result", search.result()),
            ):
                self._send(voice, kind, text, **about)
        if reply.correction is None:
            if reply.message.content:
                self._send(voice, "token", reply.message.content)
            for citation in reply.message.citations:
                self._send(voice, "citation", citation.url, **citation_metadata(citation, offset))

    def _ask(self, node: SavedNode, voice: StreamChunk, call: ToolCall) -> None:
        self._call(voice, call)
        if self.questions.has_verdict(key := (node.number, "question")):
            answer = self.questions.verdict(key)
            self._result(voice, call, dumps(answer).decode(), answer_metadata(answer))
        else:
            self._result(voice, call, UNANSWERED, result_metadata("interrupted"))

    def _call(
        self,
        voice: StreamChunk,
        call: ToolCall,
        question: Question | None = None,
        *,
        is_background: bool = False,
    ) -> None:
        on_client = question is not None and question.on_client
        needs_approval = question is not None and not on_client
        about = call_metadata(
            needs_approval=needs_approval, on_client=on_client, background=is_background
        )
        self._send(voice, "tool_call", call.arguments, tool=call.name, call_id=call.id, **about)

    def _result(self, voice: StreamChunk, call: ToolCall, text: str, about: dict[str, Any]) -> None:
        self._send(voice, "tool_result", text, tool=call.name, call_id=call.id, **about)

    def _close(self, node: SavedNode, start: StreamChunk, replies: list[SavedReply]) -> None:
        output, usage = node.output(), self.spending.own.get(node.number, NO_USAGE).to_dict()
        if unsaved := node.unsaved_text():
            self._send(start, "token", unsaved)
        text = (output or "") if node.children() else node.text() + unsaved
        if not node.children():
            self.outputs[node.name] = text
        if output is None:
            return self._send(start, "node_cancelled", text, **usage)
        reason = replies[-1].entry["finish_reason"] if replies else "stop"
        reason = "handoff" if replies and replies[-1].tools else reason
        kind = start.kind.replace("start", "end")
        return self._send(start, kind, text, **usage, finish_reason=reason, duration_s=0.0)

    def _play(self, branches: Iterable[Branch], above: StreamChunk, is_quiet: bool) -> None:
        for branch in branches:
            texts, node_ids = branch["texts"], dict[int, int]()
            if not is_quiet:
                self.outputs.update({name: texts[at] for name, at in branch["outputs"].items()})
            for saved in branch["chunks"]:
                chunk = renumbered(saved, texts, node_ids, above.node_id, self.node_ids)
                self.chunks.append(chunk)
