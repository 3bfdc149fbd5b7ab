"""A thread's turns, and the line in which they wait. As in `queries`, each may be repeated.

A turn has a *ticket* from when it arrives until it ends or waits for an answer, and works only
while no other turn has an earlier one. The thread's `clock` numbers its turns, their tickets and
their records. A transaction locks any run's row before the thread's.
"""

from __future__ import annotations

import itertools
import secrets
from typing import Any

from meshflow._journal.database import Transaction
from meshflow._journal.encoding import dumps, loads
from meshflow._journal.rows import ENDED, ThreadRow, TurnRow

TICK = 1e-5
"""No two threads are updated at one time, so that a time says where a page of them ends."""

ROOM = 16
"""So many positions lie between two turns, for those that unread messages start."""


# Threads


def find_thread(
    tx: Transaction, owner: str, thread: str, *, lock: bool = False
) -> ThreadRow | None:
    sql = "SELECT serial, node_name FROM meshflow_threads WHERE owner = ? AND id = ?"
    row = tx.execute(sql + " {for_update}" * lock, dumps(owner), dumps(thread)).fetchone()
    return None if row is None else ThreadRow(row[0], loads(row[1]))


def thread_of(tx: Transaction, run_id: str) -> dict[str, Any]:
    """Returns the `thread` and the `owner` of a run that is a turn, and otherwise nothing."""
    row = tx.execute(
        "SELECT t.id, t.owner FROM meshflow_threads t JOIN meshflow_turns turn ON thread = t.serial"
        " JOIN meshflow_runs r ON r.serial = turn.run WHERE turn.id = ?",
        run_id,
    ).fetchone()
    return {} if row is None else {"thread": loads(row[0]), "owner": loads(row[1])}


def open_thread(tx: Transaction, owner: str, thread: str, node_name: str) -> ThreadRow:
    """Lock the thread, which is created if need be."""
    while (found := find_thread(tx, owner, thread, lock=True)) is None:
        tx.execute(
            "INSERT INTO meshflow_threads VALUES (?, ?, ?, ?, NULL, 0, 0)"
            " ON CONFLICT (owner, id) DO NOTHING",
            *(secrets.randbits(63), dumps(owner), dumps(thread), dumps(node_name)),
        )
    return found


def lock(tx: Transaction, thread: int) -> int:
    """Returns its clock, which is 0 if it has been forgotten."""
    sql = "SELECT clock FROM meshflow_threads WHERE serial = ? {for_update}"
    return int((tx.execute(sql, thread).fetchone() or [0])[0])


def tick(tx: Transaction, thread: int, by: int = 1) -> int:
    """Lock the thread, mark it as updated, and return its clock's next number."""
    clock = lock(tx, thread) + by
    now, latest = tx.execute("SELECT {now}, max(updated) FROM meshflow_threads").fetchone()
    sql = "UPDATE meshflow_threads SET clock = ?, updated = ? WHERE serial = ?"
    tx.execute(sql, clock, max(now, (latest or 0) + TICK), thread)
    return clock


# Reading turns


def select(tx: Transaction, condition: str, *values: object) -> list[TurnRow]:
    rows = tx.execute(
        "SELECT id, thread, position, run, status, ticket, seen, is_served = 1, is_stopped = 1,"
        f" is_replaced = 1 FROM meshflow_turns WHERE {condition}",
        *values,
    )
    return [TurnRow(*row) for row in rows.fetchall()]


def find(tx: Transaction, run_id: str, serial: int | None = None) -> TurnRow | None:
    """With `serial`, this ignores a turn whose run has expired, and had the same id."""
    return next((t for t in select(tx, "id = ?", run_id) if serial in (None, t.run)), None)


def in_line(tx: Transaction, thread: int) -> list[TurnRow]:
    return select(tx, "thread = ? AND ticket IS NOT NULL ORDER BY ticket", thread)


def open_turns(tx: Transaction, thread: int) -> list[TurnRow]:
    """Returns those that have not ended, in the order in which they began."""
    paused = select(tx, "thread = ? AND status = 'paused' AND ticket IS NULL", thread)
    return sorted([*paused, *in_line(tx, thread)], key=lambda turn: turn.position)


def has_turns(tx: Transaction, thread: int, after: int = 0) -> bool:
    return bool(select(tx, "thread = ? AND position > ? LIMIT 1", thread, after))


def replaced(tx: Transaction, turn: TurnRow, seen: int) -> set[int]:
    """Returns the positions of the turns that `turn` knows to have been replaced."""
    sql = "SELECT position FROM meshflow_turns WHERE thread = ? AND is_replaced = 1"
    found = {position for (position,) in tx.execute(sql, turn.thread).fetchall()}
    if not turn.is_replaced:
        return found
    sql = "SELECT turn FROM meshflow_thread_entries WHERE thread = ? AND key = 'replaced'"
    later = tx.execute(sql + " AND version >= ?", turn.thread, seen).fetchall()
    return found - {position for (position,) in later}


def answering(tx: Transaction, thread: int, message_id: str) -> TurnRow | None:
    """Returns the turn that a chat client's message began."""
    condition = "thread = ? AND is_replaced = 0 AND message_id = ? ORDER BY position DESC LIMIT 1"
    return next(iter(select(tx, condition, thread, dumps(message_id))), None)


def stopped(tx: Transaction) -> set[str]:
    """Returns the ids of the turns that have been asked to stop, and have yet to."""
    return {turn.id for turn in select(tx, "ticket IS NOT NULL AND is_stopped = 1")}


# Changing turns


def add(
    tx: Transaction,
    thread: int,
    run_id: str,
    run: int,
    title: str,
    message_id: str,
    is_served: bool,
    follows: TurnRow | None,
) -> TurnRow:
    """A turn that `follows` one takes its ticket, and comes before those that have yet to begin."""
    number = ticket = tick(tx, thread, ROOM)
    if follows is not None and follows.ticket is not None:
        later = select(
            tx, "thread = ? AND position > ? ORDER BY position", thread, follows.position
        )
        for before, turn in itertools.pairwise([follows, *later]):
            if turn.ticket is not None and turn.seen is None:
                if before.position + 1 < turn.position:
                    number, ticket = before.position + 1, follows.ticket
                break
    tx.execute(
        "INSERT INTO meshflow_turns VALUES (?, ?, ?, ?, 'queued', ?, NULL, ?, 0, 0, ?, ?, {now})",
        *(run_id, thread, number, run, ticket, int(is_served), dumps(title), dumps(message_id)),
    )
    return TurnRow(run_id, thread, number, run, "queued", ticket, None, is_served, False, False)


def line_up(tx: Transaction, turn: TurnRow) -> None:
    """Put it at the end of the line, unless it is in line."""
    if turn.ticket is None:
        sql = "UPDATE meshflow_turns SET ticket = ?, status = 'queued' WHERE id = ?"
        tx.execute(sql + " AND ticket IS NULL", tick(tx, turn.thread), turn.id)


def mark_stopped(tx: Transaction, turn: TurnRow) -> None:
    """It stays in line until it has ended, so that later turns wait for its record."""
    line_up(tx, turn)
    tx.execute("UPDATE meshflow_turns SET is_stopped = 1 WHERE id = ?", turn.id)


def mark_replaced(tx: Transaction, first: TurnRow, *, alone: bool = False) -> None:
    which = f"WHERE thread = ? AND is_replaced = 0 AND position {'=' if alone else '>='} ?"
    tx.execute(
        "INSERT INTO meshflow_thread_entries"
        f" SELECT thread, 'replaced', position, ?, ? FROM meshflow_turns {which}",
        *(lock(tx, first.thread), b"", first.thread, first.position),
    )
    tx.execute(f"UPDATE meshflow_turns SET is_replaced = 1 {which}", first.thread, first.position)


def begin(tx: Transaction, turn: TurnRow) -> int:
    """Returns the number of the last record in its history, which its first attempt has fixed."""
    seen = lock(tx, turn.thread) if turn.seen is None else turn.seen
    tx.execute("UPDATE meshflow_turns SET status = 'running', seen = ? WHERE id = ?", seen, turn.id)
    return seen


def set_status(tx: Transaction, turn: TurnRow, status: str) -> None:
    tx.execute("UPDATE meshflow_turns SET status = ? WHERE id = ?", status, turn.id)


def leave_line(tx: Transaction, turn: TurnRow, status: str) -> None:
    """A turn that pauses just as it is stopped stays, so that it is still ended."""
    lock(tx, turn.thread)
    tx.execute(
        "UPDATE meshflow_turns SET status = ?, ticket = NULL, is_stopped = 0"
        " WHERE id = ? AND is_stopped <= ?",
        *(status, turn.id, int(status in ENDED)),
    )
