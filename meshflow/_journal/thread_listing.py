"""Reading threads and their turns for people."""

from __future__ import annotations

import math

from meshflow._data.usage import Usage
from meshflow._journal import inbox_queries, queries, transcripts, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.encoding import dumps, load, loads
from meshflow._journal.queries import KEPT
from meshflow._journal.rows import Question, ThreadInfo, Turn, TurnDetails

_OF_IT = "FROM meshflow_turns WHERE thread = meshflow_threads.serial"


def threads(
    tx: Transaction,
    *,
    owner: str | None,
    node_name: str | None = None,
    thread: str | None = None,
    limit: int = 1,
    before: float | None = None,
) -> list[ThreadInfo]:
    filters = {"owner": owner, "node_name": node_name, "id": thread}
    given = {name: dumps(value) for name, value in filters.items() if value is not None}
    rows = tx.execute(
        f"SELECT id, owner, coalesce(title, (SELECT title {_OF_IT} AND is_replaced = 0"
        " ORDER BY position LIMIT 1)), updated,"
        f" coalesce((SELECT 'running' {_OF_IT} AND ticket IS NOT NULL LIMIT 1),"
        f" (SELECT status {_OF_IT} AND status = 'paused' LIMIT 1),"
        f" (SELECT status {_OF_IT} ORDER BY position DESC LIMIT 1))"
        f" FROM meshflow_threads WHERE {''.join(f'{name} = ? AND ' for name in given)} updated < ?"
        " ORDER BY updated DESC LIMIT ?",
        *(*given.values(), math.inf if before is None else before, limit),
    )
    return [
        ThreadInfo(
            id=loads(id), owner=loads(who), title=loads(title or b'""'), updated=at, status=status
        )
        for id, who, title, at, status in rows.fetchall()
    ]


def rename(tx: Transaction, thread: int, title: str) -> None:
    tx.execute("UPDATE meshflow_threads SET title = ? WHERE serial = ?", dumps(title), thread)


def turns(
    tx: Transaction, thread: int, *, limit: int = 2**31 - 1, before: int = 2**31 - 1
) -> list[TurnDetails]:
    """Returns the last `limit` of those before a position, in the order in which they began."""
    rows = tx.execute(
        "SELECT position, turns.id, turns.status, started, message_id, serial, fingerprint, usage"
        " FROM meshflow_turns AS turns"
        f" LEFT JOIN meshflow_runs ON serial = run AND {KEPT}"
        " WHERE thread = ? AND is_replaced = 0 AND position < ? ORDER BY position DESC LIMIT ?",
        *(thread, before, limit),
    ).fetchall()[::-1]
    latest = dict(transcripts.versions(tx, thread))
    records = transcripts.records(tx, thread, [row[0] for row in rows])
    open_ids = {turn.id for turn in turn_queries.open_turns(tx, thread)}
    kept, found = transcripts.unread(tx, thread), []
    for position, run_id, status, started, message_id, serial, fingerprint, usage in rows:
        if latest.get(position) not in records:  # it is being forgotten
            continue
        record, is_open = records[latest[position]][0], serial is not None and run_id in open_ids
        questions = _pending(tx, run_id) if is_open else []
        turn = Turn(
            run_id=run_id,
            status=status,
            messages=list(record.messages),
            transcript=list(record.transcript),
            output=record.output,
            usage=load(Usage, loads(usage)) if is_open else record.usage,
            pending=[question.call for question in questions],
            unread=kept.get(position, [])
            if serial is None
            else inbox_queries.unread(tx, serial, fingerprint),
            started=started,
        )
        found.append(TurnDetails(turn, loads(message_id), questions, record.quiet))
    return found


def _pending(tx: Transaction, run_id: str) -> list[Question]:
    return [
        each for _, asked in queries.list_runs(tx, status=None, run_id=run_id) for each in asked
    ]
