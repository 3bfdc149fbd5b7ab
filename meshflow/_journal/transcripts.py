"""What a thread keeps beside its turns' rows. Each message and file is there once.

A turn's *record* has a version. A later turn points at its history by the latest version that it
has seen, so an older one is kept only while some turn has seen it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message, ToolCall
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._journal import turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.encoding import (
    FILE,
    FileSaver,
    compact,
    dumps,
    load,
    load_message,
    loads,
    save_message,
)
from meshflow._journal.queries import SHARED, placeholders
from meshflow._journal.rows import TurnRow

SEED = 0
"""The history with which a thread was begun is the record at this position."""

_PUT = (
    "INSERT INTO meshflow_thread_entries VALUES (?, ?, ?, ?, ?)"
    " ON CONFLICT (thread, key, turn, version) DO NOTHING"
)


@attrs.frozen(kw_only=True)
class TurnRecord:
    transcript: Sequence[Message]
    messages: Sequence[Message] = attrs.Factory(lambda self: self.transcript, takes_self=True)
    output: str = ""
    usage: Usage = NO_USAGE
    quiet: Mapping[str, bool] = attrs.Factory(dict)
    """For each call of a quiet agent, by id, it says whether that needed a verdict."""
    waiting: Sequence[ToolCall] = ()
    """A paused turn has yet to finish these calls."""


# Records


def put_record(tx: Transaction, thread: int, position: int, record: TurnRecord) -> None:
    files = FileSaver()
    data, where = dumps(_saved(record, files)), "thread = ? AND key = 'record' AND turn = ?"
    turn_queries.lock(tx, thread)
    sql = f"SELECT version, value FROM meshflow_thread_entries WHERE {where} ORDER BY version DESC"
    version, value = tx.execute(sql + " LIMIT 1", thread, position).fetchone() or (None, b"")
    if bytes(value) == data:
        return
    later = "thread = ? AND position > ? AND seen >= ? LIMIT 1"
    if version is not None and not turn_queries.select(tx, later, thread, position, version):
        sql = f"DELETE FROM meshflow_thread_entries WHERE {where} AND version = ?"
        tx.execute(sql, thread, position, version)
    put_files(tx, thread, position, files.entries)
    tx.execute(_PUT, thread, "record", position, turn_queries.tick(tx, thread), data)


def _saved(record: TurnRecord, files: FileSaver) -> dict[str, Any]:
    transcript = record.transcript
    saved = compact(record) | {"transcript": [save_message(m, files.save) for m in transcript]}
    saved.pop("messages", None)
    if list(record.messages) != list(transcript):
        places = {id(message): place for place, message in enumerate(transcript)}
        saved["messages"] = [
            places[id(m)] if id(m) in places else save_message(m, files.save)
            for m in record.messages
        ]
    if transcript and record.output and record.output == transcript[-1].content:
        saved["output"] = True
    if record.waiting:
        saved["waiting"] = [{"name": c.name, "arguments": c.arguments} for c in record.waiting]
    return saved | {"usage": compact(record.usage)}


def versions(tx: Transaction, thread: int) -> list[tuple[int, int]]:
    """Returns the position and the version of each record, in that order."""
    sql = "SELECT turn, version FROM meshflow_thread_entries WHERE thread = ? AND key = 'record'"
    return tx.execute(sql + " ORDER BY turn, version", thread).fetchall()  # type: ignore[no-any-return]


def records(
    tx: Transaction, thread: int, positions: Sequence[int]
) -> dict[int, tuple[TurnRecord, int]]:
    """Returns all the records of those turns by version, each with its size."""
    found, load_file = {}, _file_loader(tx, thread)
    for first in range(0, len(positions), 500):
        some = positions[first : first + 500]
        rows = tx.execute(
            "SELECT version, value FROM meshflow_thread_entries"
            f" WHERE thread = ? AND key = 'record' AND turn IN ({placeholders(some)})",
            *(thread, *some),
        )
        for version, value in rows.fetchall():
            record = _loaded(loads(value), load_file)
            in_files = sum(len(file.data) for each in record.transcript for file in each.files)
            found[version] = record, len(value) + in_files
    return found


def _loaded(saved: dict[str, Any], load_file: Callable[[str], File]) -> TurnRecord:
    transcript = [load_message(each, load_file) for each in saved["transcript"]]
    messages = [
        transcript[each] if isinstance(each, int) else load_message(each, load_file)
        for each in saved.get("messages", range(len(transcript)))
    ]
    output = saved.get("output", "")
    return TurnRecord(
        transcript=transcript,
        messages=messages,
        output=transcript[-1].content if output is True else output,
        usage=load(Usage, saved["usage"]),
        quiet=saved.get("quiet", {}),
        waiting=[load(ToolCall, call) for call in saved.get("waiting", ())],
    )


# The messages that each turn has left unread


def put_unread(tx: Transaction, turn: TurnRow, messages: Sequence[Message]) -> None:
    sql = "DELETE FROM meshflow_thread_entries WHERE thread = ? AND key = 'unread' AND turn = ?"
    tx.execute(sql, turn.thread, turn.position)
    if messages:  # the thread has their files already
        saved = [save_message(message, FileSaver().save) for message in messages]
        tx.execute(_PUT, turn.thread, "unread", turn.position, 0, dumps(saved))


def unread(tx: Transaction, thread: int) -> dict[int, list[Message]]:
    sql = "SELECT turn, value FROM meshflow_thread_entries WHERE thread = ? AND key = 'unread'"
    rows, load_file = tx.execute(sql, thread).fetchall(), _file_loader(tx, thread)
    return {turn: [load_message(each, load_file) for each in loads(value)] for turn, value in rows}


# Files. An empty entry at a turn's position says that the turn has the file.


def put_files(tx: Transaction, thread: int, position: int, files: Mapping[str, object]) -> None:
    sql = "SELECT 1 FROM meshflow_thread_entries WHERE thread = ? AND key = ? AND turn = ?"
    for key, file in files.items():
        turn_queries.lock(tx, thread)
        if tx.execute(sql, thread, key, SHARED).fetchone() is None:
            tx.execute(_PUT, thread, key, SHARED, 0, dumps(file))
        tx.execute(_PUT, thread, key, position, 0, b"")


def shelved(
    tx: Transaction, turn: TurnRow | None, entries: Mapping[str, object]
) -> dict[str, object]:
    """Give the thread the files among a run's `entries`. Returns what the run itself then keeps."""
    if turn is None:
        return dict(entries)
    files = {key: value for key, value in entries.items() if key.startswith(FILE)}
    put_files(tx, turn.thread, turn.position, files)
    return {**entries, **{key: {"thread": turn.thread} for key in files}}


def _file_loader(tx: Transaction, thread: int) -> Callable[[str], File]:
    sql = "SELECT value FROM meshflow_thread_entries WHERE thread = ? AND key = ? AND turn = ?"
    return functools.cache(
        lambda key: File.from_dict(loads(tx.execute(sql, thread, key, SHARED).fetchone()[0]))
    )


# What middleware remembers. Its version counts the turns that have been forgotten.


def memory(tx: Transaction, thread: int) -> tuple[int, dict[str, Any]]:
    sql = "SELECT version, value FROM meshflow_thread_entries WHERE thread = ? AND key = 'memory'"
    version, value = tx.execute(sql, thread).fetchone() or (0, b"{}")
    return version, loads(value)


def put_memory(tx: Transaction, thread: int, version: int, data: bytes) -> None:
    """If a turn has been forgotten since `version`, `data` may tell of it, and is not saved."""
    turn_queries.lock(tx, thread)
    if memory(tx, thread)[0] == version:
        _replace_memory(tx, thread, version, data)


def _replace_memory(tx: Transaction, thread: int, version: int, data: bytes) -> None:
    tx.execute("DELETE FROM meshflow_thread_entries WHERE thread = ? AND key = 'memory'", thread)
    tx.execute(_PUT, thread, "memory", SHARED, version, data)


# Deleting


def delete_turn(tx: Transaction, turn: TurnRow) -> None:
    thread = turn.thread
    turn_queries.lock(tx, thread)
    tx.execute("DELETE FROM meshflow_turns WHERE id = ?", turn.id)
    if not turn_queries.has_turns(tx, thread):
        return delete_threads(tx, [thread])
    tx.execute(
        "DELETE FROM meshflow_thread_entries WHERE thread = ? AND turn = ?", thread, turn.position
    )
    tx.execute(
        "DELETE FROM meshflow_thread_entries WHERE thread = ? AND turn = ? AND key != 'memory'"
        " AND key NOT IN (SELECT key FROM meshflow_thread_entries WHERE thread = ? AND turn != ?)",
        *(thread, SHARED) * 2,
    )
    return _replace_memory(tx, thread, memory(tx, thread)[0] + 1, b"{}")


def delete_threads(tx: Transaction, threads: Iterable[int]) -> None:
    rows = [(thread,) for thread in threads]
    tx.execute_many("DELETE FROM meshflow_thread_entries WHERE thread = ?", rows)
    tx.execute_many("DELETE FROM meshflow_turns WHERE thread = ?", rows)
    tx.execute_many("DELETE FROM meshflow_threads WHERE serial = ?", rows)
