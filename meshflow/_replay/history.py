"""What a turn is told of the other turns of its thread."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import attrs

from meshflow._data.marks import marked
from meshflow._data.messages import Message, ToolCall, call_ids
from meshflow._data.notes import (
    RESULT_CHARACTERS,
    MadeCall,
    as_lines,
    as_replaced,
    note_of,
    noted_id,
    quoted,
    told,
)
from meshflow._journal import transcripts, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.record_cache import RecordCache
from meshflow._journal.rows import TurnRow
from meshflow._journal.transcripts import SEED, TurnRecord

_MEANWHILE = (
    "[This turn was waiting while the conversation went on as below. It is no new task: "
    "finish this turn, and do not repeat what has been done.]"
)


@attrs.frozen(kw_only=True)
class Past:
    history: tuple[Message, ...]
    meanwhile: tuple[Message, ...]
    """Each tells of a turn that the history lacks, so that `Trim` can cut them one by one."""
    later_ids: set[str]
    """These are the ids of those turns' calls."""
    waiting: list[ToolCall]
    """These calls of other turns wait for a verdict, or to run after one."""
    memory_version: int
    memory: dict[str, Any]

    def waits(self, call: ToolCall) -> bool:
        return any(_is_same(call, other) for other in self.waiting)


def _is_same(one: ToolCall, other: ToolCall) -> bool:
    with suppress(ValueError):
        return one.name == other.name and one.args == other.args
    return False


def past_of(tx: Transaction, cache: RecordCache, turn: TurnRow, seen: int) -> Past:
    """`seen` is the last version that the turn's history has."""
    fixed: dict[int, TurnRecord] = {}
    latest: dict[int, tuple[int, TurnRecord]] = {}
    for position, version, record in cache.read(tx, turn.thread):
        if position != turn.position:
            latest[position] = version, record
            if position < turn.position and version <= seen:
                fixed[position] = record
    replaced = turn_queries.replaced(tx, turn, seen)
    history: list[Message] = []
    for position, record in fixed.items():
        if position in replaced:
            speakers = (m.sender for m in reversed(history) if m.role == "assistant")
            history += _notes_of(record.transcript, next(speakers, ""))
        elif position == SEED or _has_answer(record.transcript):
            history += record.transcript
        else:
            history += (marked(m, "unanswered", m.role == "user") for m in record.transcript[:1])
            history += record.transcript[1:]
    news = [
        _notes_of(record.transcript, "") if position in replaced else record.transcript
        for position, (version, record) in latest.items()
        if (version > seen or position > turn.position)
        and any(message.role != "user" for message in record.transcript)
    ]
    version, memory = transcripts.memory(tx, turn.thread)
    return Past(
        history=tuple(history),
        meanwhile=tuple(_meanwhile(transcript) for transcript in news if transcript),
        later_ids=call_ids(itertools.chain(*news)),
        waiting=[call for _, record in latest.values() for call in record.waiting],
        memory_version=version,
        memory=memory,
    )


def _has_answer(transcript: Sequence[Message]) -> bool:
    if not transcript or (last := transcript[-1]).role != "assistant":
        return False
    return not (last.interrupted or last.tool_calls or (last.opaque and noted_id(last) is not None))


def _calls_in(message: Message, results: dict[str, Message]) -> Iterator[MadeCall]:
    return (MadeCall(message.sender, call, results.get(call.id)) for call in message.tool_calls)


def _notes_of(transcript: Sequence[Message], sender: str) -> list[Message]:
    """Only these stay of a turn that has been replaced."""
    results, notes = {message.call_id: message for message in transcript}, []
    for message in transcript:
        notes += [message] * (noted_id(message) is not None)
        notes += (note_of(call, sender) for call in _calls_in(message, results))
    return [as_replaced(note, sender) for note in notes]


def _meanwhile(transcript: Sequence[Message]) -> Message:
    lines, results = [_MEANWHILE], {message.call_id: message for message in transcript}
    for message in (message for message in transcript if not message.call_id):
        who = "The user" if message.role == "user" else message.sender
        if noted_id(message) is not None:
            lines += message.content.splitlines()[1:]
        elif message.content:
            lines.append(f"{who} said: {quoted(message.content)}")
        lines += (f"{who} sent the file {quoted(file.name)}" for file in message.files)
        for call in _calls_in(message, results):
            lines += told(call, RESULT_CHARACTERS)
    return marked(Message("user", as_lines(lines)), "relayed", True)
