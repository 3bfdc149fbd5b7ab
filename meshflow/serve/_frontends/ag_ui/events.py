"""A run's chunks as AG-UI events. Each node is one of the protocol's subagents."""

from __future__ import annotations

import itertools
import json
import secrets
from collections.abc import Iterable

import attrs
from ag_ui import core

from meshflow._data.chunks import StreamChunk, is_search
from meshflow._data.citations import shifted
from meshflow._data.open_nodes import NodeState, OpenNodes
from meshflow._runs.log import to_line
from meshflow._runs.view import Render, RunEvent, RunView
from meshflow.serve._frontends.ag_ui.call_ids import client_call_id, handed_call_id
from meshflow.serve._frontends.ag_ui.speakers import Draft, Events, Fields, Reply, Speaker
from meshflow.serve._frontends.conversation import approval_id, client_metadata, links_in
from meshflow.serve._web.response import sse

_ENDS_REPLY = ("tool_result", "reset", "node_cancelled", "error")
_OF_A_VERDICT = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}


@attrs.define
class _Allowance:
    """Each snapshot repeats every message, so one for every reset would cost quadratic bytes.

    Beyond the first few, snapshots get only as many bytes as the other events have had.
    """

    free: int = 32
    balance: int = 0

    @property
    def has_room(self) -> bool:
        return self.balance >= 0

    def earn(self, size: int) -> None:
        self.balance += size

    def spend(self, size: int) -> None:
        if self.free:
            self.free -= 1
        else:
            self.balance -= size


class Translator:
    """Renders one response, which may have the rest of one run before the whole of the next."""

    _view: RunView

    def __init__(self, request: core.RunAgentInput, task_position: int | None) -> None:
        self._request = request
        self._task_position = task_position
        """Which of the request's messages is the task, if one is."""
        # Ids must differ across a whole thread, and neither a model's nor a client's need to.
        self._salt = prefix = secrets.token_hex(8)
        self._ids = (f"{prefix}-{number}" for number in itertools.count(1))
        self._open_nodes = OpenNodes()
        self._speakers: dict[NodeState, Speaker] = {}
        self._replies: list[tuple[Speaker, Reply]] = []
        self._quiet_callers: dict[str, Speaker] = {}
        self._repliers: dict[int, None] = {}
        """The nodes whose latest replies stand, whichever attempt sent them. The newest is last."""
        self._questions: set[str] = set()
        self._for_client: set[str] = set()
        self._has_results = {each.tool_call_id for each in request.messages if each.role == "tool"}
        self._is_started = False
        self._allowance = _Allowance()
        self._owes_snapshot = False
        """Whether the client has text that has been taken back."""

    def begin(self, view: RunView) -> Render:
        self._view, self._salt = view, view.run_id or self._salt
        self._repliers.clear()
        return self.render

    def render(self, event: RunEvent) -> str:
        text = "".join(map(_frame, self._events(event[1])))
        self._allowance.earn(len(text))
        # A reply's citations come in a row, and one snapshot serves for them all.
        if self._owes_snapshot and self._allowance.has_room and event[1].kind != "citation":
            snapshot = _frame(self._catch_up())
            self._allowance.spend(len(snapshot))
            text += snapshot
        return text

    def _events(self, chunk: StreamChunk) -> Events:
        if not self._is_started:
            self._is_started = True
            yield core.RunStartedEvent(
                thread_id=self._request.thread_id,
                run_id=self._request.run_id,
                parent_run_id=self._request.parent_run_id,
                protocol_version=core.PROTOCOL_VERSION,
            )
        node = self._open_nodes.add(chunk)
        if node is not None and node.start is chunk:
            self._open(node)
        if "on_client" in chunk.metadata:
            self._for_client.add(chunk.metadata["call_id"])
        if chunk.is_token:
            self._repliers[chunk.node_id] = self._repliers.pop(chunk.node_id, None)
        elif is_search(chunk):
            pass
        elif chunk.kind in _ENDS_REPLY and "keeps_text" not in chunk.metadata:
            self._repliers.pop(chunk.node_id, None)
        elif chunk.kind == "tool_call" and not chunk.metadata["needs_approval"]:
            self._questions.add(chunk.metadata["call_id"])  # if it turns out to wait
        speaker = None if node is None else self._speakers[node]
        if speaker is not None and chunk.kind == "reset":
            speaker.seen_length = min(speaker.seen_length, len(chunk.content))
        is_closing = node is not None and node.end is not None
        if self._view.has_seen(chunk) and not (is_closing and speaker and speaker.start is None):
            if speaker is not None and chunk.is_token:
                speaker.seen_length += len(chunk.content)
            return
        if speaker is not None:
            yield from speaker.announce()
        yield from self._translate(chunk, node, speaker)

    def _translate(
        self, chunk: StreamChunk, node: NodeState | None, speaker: Speaker | None
    ) -> Events:
        match chunk.kind, speaker:
            case "token", Speaker() as speaker:
                yield from self._say(speaker, chunk.content)
            case "reasoning", Speaker() as speaker:
                yield from self._think(speaker, chunk.content)
            case "citation", Speaker() as speaker:
                self._cite(speaker, chunk)
            case "tool_call", Speaker() as speaker if is_search(chunk):
                yield from self._search(speaker, chunk)
            case "tool_call_delta", Speaker() as speaker:
                if (call_id := chunk.metadata["call_id"]) not in speaker.drafts:
                    yield from self._start_call(speaker, chunk)
                (draft := speaker.drafts[call_id]).parts.append(chunk.content)
                yield draft.delta | {"delta": chunk.content}
            case "tool_call", Speaker() as speaker:
                yield from self._call(speaker, chunk)
            case "tool_result", _ if self._call_id(chunk.metadata["call_id"]) in self._has_results:
                pass  # the client gave it
            case "tool_result", Speaker() as speaker:
                yield self._result(speaker, chunk)
            case "progress", Speaker() as speaker:
                yield _progress(speaker, chunk, self._call_id(chunk.metadata["call_id"]))
            case "tool_call", None:  # a quiet agent's, which needs approval
                caller = Speaker(None, chunk.node_name)
                self._quiet_callers[chunk.metadata["call_id"]] = caller
                yield from self._call(caller, chunk)
            case "tool_result", None:
                caller = self._quiet_callers.pop(chunk.metadata["call_id"], Speaker(None, ""))
                yield self._result(caller, chunk)
            case "message" | "results_read", Speaker() as speaker:
                speaker.calling = None
                yield from speaker.end_message()
            case "reset", Speaker() as speaker:
                yield from self._drop_drafts(speaker)
                if "keeps_text" not in chunk.metadata:
                    yield from self._reset(speaker, len(chunk.content) - speaker.seen_length)
            case _ if node is not None and node.end is not None:
                is_paused = bool(self._view.answer_to) and self._view.is_pausing
                yield from self._drop_drafts(closed := self._speakers.pop(node))
                yield from _close(closed, chunk, is_paused)
            case "error", None:  # RUN_ERROR would end the run, which may yet recover
                value = {"message": chunk.content, "code": chunk.metadata["type"]}
                yield core.CustomEvent(name="meshflow.error", value=value)
            case "state", _:
                yield core.StateSnapshotEvent(snapshot=chunk.metadata["state"])
            case "done", _:
                yield from self._finish(chunk)

    def _open(self, node: NodeState) -> None:
        chunk, subagent_id = node.start, next(self._ids)
        parent = self._speakers[node.parent] if node.parent else None
        start = core.SubagentStartedEvent(
            subagent_run_id=subagent_id,
            name=chunk.node_name,
            description=chunk.metadata.get("description"),
            parent_subagent_run_id=None if parent is None else parent.id,
        )
        self._speakers[node] = Speaker(subagent_id, chunk.node_name, parent, start)

    def _call_id(self, call_id: str) -> str:
        named = handed_call_id if call_id in self._for_client else client_call_id
        return named(self._salt, call_id)

    def _reply(self, speaker: Speaker) -> Events:
        """See that `speaker` has a message open."""
        yield from speaker.end_thought()
        if speaker.writing is None:
            reply = speaker.writing = Reply(
                next(self._ids), offset=speaker.seen_length + speaker.length
            )
            speaker.replies.append(reply)
            self._replies.append((speaker, reply))
            speaker.text_delta = core.TextMessageContentEvent(
                message_id=reply.id, delta="", subagent_run_id=speaker.id
            ).model_dump(by_alias=True)
            yield core.TextMessageStartEvent(
                message_id=reply.id, role="assistant", name=speaker.name, subagent_run_id=speaker.id
            )

    def _say(self, speaker: Speaker, text: str) -> Events:
        if text:
            yield from self._reply(speaker)
            speaker.replies[-1].parts.append(text)
            speaker.length += len(text)
            yield speaker.text_delta | {"delta": text}

    def _think(self, speaker: Speaker, text: str) -> Events:
        if speaker.thought_id is None:
            thought = speaker.thought_id = next(self._ids)
            speaker.thought_delta = core.ReasoningMessageContentEvent(
                message_id=thought, delta="", subagent_run_id=speaker.id
            ).model_dump(by_alias=True)
            yield core.ReasoningStartEvent(message_id=thought, subagent_run_id=speaker.id)
            yield core.ReasoningMessageStartEvent(
                message_id=thought, role="reasoning", subagent_run_id=speaker.id
            )
        yield speaker.thought_delta | {"delta": text}

    def _cite(self, speaker: Speaker, chunk: StreamChunk) -> None:
        """The end of a message has its citations. One that has ended gets them in a snapshot."""
        if (
            reply := next((each for each in reversed(speaker.replies) if each.parts), None)
        ) is None:
            return
        reply.citations += shifted(links_in(chunk), chunk.metadata.get("offset", 0) - reply.offset)
        self._owes_snapshot |= reply is not speaker.writing

    def _search(self, speaker: Speaker, chunk: StreamChunk) -> Events:
        """It gets a message of its own, since the text of its reply goes on after it."""
        yield from speaker.end_thought()
        call_id, name = self._call_id(chunk.metadata["call_id"]), chunk.metadata["tool"]
        function = core.FunctionCall(name=name, arguments=chunk.content)
        call = core.ToolCall(id=call_id, function=function, metadata={"by_provider": True})
        reply = speaker.calls[chunk.metadata["call_id"]] = Reply(next(self._ids), calls=[call])
        self._replies.append((speaker, reply))
        yield core.ToolCallStartEvent(
            tool_call_id=call_id,
            tool_call_name=name,
            parent_message_id=reply.id,
            subagent_run_id=speaker.id,
            metadata=call.metadata,
        )
        yield core.ToolCallArgsEvent(
            tool_call_id=call_id, delta=chunk.content, subagent_run_id=speaker.id
        )
        yield core.ToolCallEndEvent(tool_call_id=call_id, subagent_run_id=speaker.id)

    def _start_call(self, speaker: Speaker, chunk: StreamChunk) -> Events:
        if speaker.calling is None:
            yield from self._reply(speaker)  # even without text, so that the message has a name
        reply = speaker.calling = speaker.writing or speaker.calling
        assert reply is not None
        yield from speaker.end_message()
        call_id, name = self._call_id(chunk.metadata["call_id"]), chunk.metadata["tool"]
        call = core.ToolCall(id=call_id, function=core.FunctionCall(name=name, arguments=""))
        reply.calls.append(call)
        delta = core.ToolCallArgsEvent(tool_call_id=call_id, delta="", subagent_run_id=speaker.id)
        speaker.drafts[chunk.metadata["call_id"]] = Draft(
            reply, call, delta.model_dump(by_alias=True)
        )
        yield core.ToolCallStartEvent(
            tool_call_id=call_id,
            tool_call_name=name,
            parent_message_id=reply.id,
            subagent_run_id=speaker.id,
        )

    def _call(self, speaker: Speaker, chunk: StreamChunk) -> Events:
        if (call_id := chunk.metadata["call_id"]) not in speaker.drafts:
            yield from self._start_call(speaker, chunk)
        yield from speaker.end_message()
        draft = speaker.drafts.pop(call_id)
        speaker.calls[call_id], draft.call.function.arguments = draft.reply, chunk.content
        if not chunk.content.startswith(sent := "".join(draft.parts)):
            self._owes_snapshot = True  # the server had garbled the pieces
        elif rest := chunk.content[len(sent) :]:
            yield draft.delta | {"delta": rest}
        yield core.ToolCallEndEvent(tool_call_id=draft.call.id, subagent_run_id=speaker.id)

    def _drop_drafts(self, speaker: Speaker) -> Events:
        for draft in speaker.drafts.values():
            draft.reply.calls.remove(draft.call)
            speaker.calling, self._owes_snapshot = None, True
            yield core.ToolCallEndEvent(tool_call_id=draft.call.id, subagent_run_id=speaker.id)
        speaker.drafts.clear()

    def _result(self, speaker: Speaker, chunk: StreamChunk) -> core.BaseEvent:
        if (reply := speaker.calls.pop(chunk.metadata["call_id"], None)) is None:
            self._replies.append((speaker, reply := Reply("")))  # it was made before a pause
        if not (speaker.drafts or is_search(chunk)):
            speaker.calling = None
        fields = {
            "tool_call_id": self._call_id(chunk.metadata["call_id"]),
            "content": chunk.content,
            "role": "tool",
            "metadata": {
                key: chunk.metadata[key] for key in ("failed", "files") if key in chunk.metadata
            },
            "subagent_run_id": speaker.id,
        }
        if "arguments" in chunk.metadata:
            self._correct(self._call_id(chunk.metadata["call_id"]), chunk.metadata["arguments"])
        message = core.ToolMessage.model_validate({"id": next(self._ids), **fields})
        reply.results.append(message)
        return core.ToolCallResultEvent.model_validate({"message_id": message.id, **fields})

    def _correct(self, call_id: str, arguments: str) -> None:
        """Give the client's copy of a call the arguments with which it ran."""
        for message in self.messages():
            for call in getattr(message, "tool_calls", None) or ():
                if call.id == call_id:
                    call.function.arguments, self._owes_snapshot = arguments, True

    def _reset(self, speaker: Speaker, kept: int) -> Events:
        yield from speaker.end_message()
        speaker.calling = None
        if kept < speaker.length:
            speaker.take_back(kept)
            self._owes_snapshot = True

    def _catch_up(self) -> core.BaseEvent:
        self._owes_snapshot = False
        self._replies = [(by, r) for by, r in self._replies if r.parts or r.calls or r.results]
        return _snapshot(self.messages())

    def messages(self) -> list[core.Message]:
        """Those that the client has by now."""
        messages = list(self._request.messages)
        for draft in (draft for each in self._speakers.values() for draft in each.drafts.values()):
            draft.call.function.arguments = "".join(draft.parts)
        for author, reply in self._replies:
            if (text := "".join(reply.parts)) or reply.calls:
                said = core.AssistantMessage(
                    id=reply.id,
                    name=author.name,
                    content=text,
                    tool_calls=reply.calls or None,
                    subagent_run_id=author.id,
                    metadata=reply.metadata,
                )
                messages.append(said)
            messages += reply.results
        return messages

    def _finish(self, done: StreamChunk) -> Events:
        if self._owes_snapshot:
            yield self._catch_up()
        ending = self._view.ending
        usage = core.TokenUsage(
            input_tokens=done.metadata["input_tokens"],
            output_tokens=done.metadata["output_tokens"],
            total_tokens=done.metadata["tokens"],
            cached_input_tokens=done.metadata["cached_tokens"],
        )
        metadata = client_metadata(done)
        if (failure := ending.failure) is not None and ending.status != "failed":
            value = {"message": failure.message, "code": failure.type}
            yield core.CustomEvent(name="meshflow.error", value=value)
        elif failure is not None:
            # A refused task would come back as history, which no guard checks. Calls stay known.
            if failure.metadata.get("is_task"):
                new = self.messages()[len(self._request.messages) :]
                calls = [m for m in new if m.role == "tool" or getattr(m, "tool_calls", None)]
                yield _snapshot([*self._request.messages[: self._task_position], *calls])
            yield core.RunErrorEvent(
                message=failure.message,
                code=failure.type,
                usage=[usage],
                metadata=metadata | failure.metadata,
            )
            return
        # A chat would never show a `result`, so it must end with the answer as a message.
        speakers = done.metadata["answered_by"]
        is_last = len(speakers) > 1 or (speakers and speakers == list(self._repliers)[-1:])
        if done.content.strip() and not is_last:
            speaker = Speaker(None, done.node_name)
            yield from self._say(speaker, done.content)
            speaker.replies[-1].citations += links_in(done)
            yield from speaker.end_message()
        outcome: core.RunFinishedOutcome | None = None
        if ending.status == "cancelled":
            outcome = core.RunFinishedCancelledOutcome()
        elif self._view.answer_to and (pending := done.metadata.get("pending")):
            if asked := [call for call in pending if "on_client" not in call]:
                outcome = core.RunFinishedInterruptOutcome(
                    interrupts=list(map(self._interrupt, asked))
                )
            else:
                ids = [handed_call_id(self._salt, call["call_id"]) for call in pending]
                outcome = core.RunFinishedSuccessOutcome(pending_tool_call_ids=ids)
        yield core.RunFinishedEvent(
            thread_id=self._request.thread_id,
            run_id=self._request.run_id,
            result=done.content if outcome is None else None,
            outcome=outcome,
            usage=[usage],
            metadata=metadata,
        )

    def _interrupt(self, call: dict[str, str]) -> core.Interrupt:
        is_question = call["call_id"] in self._questions
        asks = "asks" if is_question else f"wants to call {call['tool']} with"
        misfit = f" (the last edit failed: {call['edit_error']})" if "edit_error" in call else ""
        fields = _OF_A_VERDICT | (
            {"editedArgs": {"type": "object"}} if call.get("editable") else {}
        )
        verdict = {"type": "object", "properties": fields, "required": ["approved"]}
        return core.Interrupt(
            id=approval_id(self._view.answer_to, call["call_id"]),
            reason="input_required" if is_question else "tool_call",
            message=f"{call['node_name']} {asks} {call['arguments']}{misfit}",
            tool_call_id=self._call_id(call["call_id"]),
            response_schema=json.loads(call["arguments"]).get("schema") if is_question else verdict,
        )


def _frame(event: core.BaseEvent | Fields) -> str:
    # The protocol's own encoder leaves U+2028 bare, and fails on half a surrogate pair.
    # Use it once it does neither.
    return sse(to_line(event if isinstance(event, dict) else event.model_dump(by_alias=True)))


def _snapshot(messages: Iterable[core.Message]) -> core.BaseEvent:
    # A client keeps its reasoning and activities, as long as a snapshot has none.
    kept: list[core.Message] = [m for m in messages if m.role not in ("reasoning", "activity")]
    return core.MessagesSnapshotEvent(messages=kept)


def _progress(speaker: Speaker, chunk: StreamChunk, call_id: str) -> core.BaseEvent:
    """A call has one activity, and each report replaces the one before."""
    return core.ActivitySnapshotEvent(
        message_id=f"{call_id}-progress",
        activity_type="meshflow.progress",
        content={"text": chunk.content, "tool": chunk.metadata["tool"], "toolCallId": call_id},
        subagent_run_id=speaker.id,
    )


def _close(speaker: Speaker, chunk: StreamChunk, is_paused: bool) -> Events:
    yield from speaker.end_message()
    assert speaker.id is not None
    if chunk.kind in ("node_end", "task_end"):
        yield core.SubagentFinishedEvent(
            subagent_run_id=speaker.id, result=chunk.content, metadata=client_metadata(chunk)
        )
    elif is_paused and not chunk.is_error:
        yield core.SubagentFinishedEvent(
            subagent_run_id=speaker.id,
            outcome=core.SubagentFinishedSuspendedOutcome(),
            metadata=client_metadata(chunk),
        )
    else:
        yield core.SubagentErrorEvent(
            subagent_run_id=speaker.id,
            message=chunk.content if chunk.is_error else "stopped before it finished",
            code=chunk.metadata.get("type", "Cancelled"),
            metadata=client_metadata(chunk),
        )
