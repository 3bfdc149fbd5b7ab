"""Listing and answering the calls that wait. As in `queries`, each function may be repeated."""

from __future__ import annotations

from typing import TypeAlias

import attrs

from meshflow._journal.database import Transaction
from meshflow._journal.encoding import dumps, load, loads
from meshflow._journal.queries import KEPT, PENDING
from meshflow._journal.rows import RUN_NODE, Key, Question, WaitingCall
from meshflow._journal.schema import table_names

Order: TypeAlias = tuple[float, str, str]


def order_of(waiting: WaitingCall) -> Order:
    return waiting.since, waiting.run_id, waiting.call.id


def waiting(
    tx: Transaction, *, owner: str | None, after: Order | None = None, node: str | None = None
) -> list[tuple[WaitingCall, Question]]:
    """Returns the calls that wait, the oldest first. With `node`, only those of its served runs.

    It reads every such call, through their index, and no run that has none. A call that runs on a
    client waits for no approver, and is left out.
    """
    tables, served, thread, joins = table_names(tx), "NULL, NULL, 0", "NULL", ""
    if "meshflow_served" in tables:
        served = "s.node_name, s.run_owner, s.is_stopped"
        joins += " LEFT JOIN meshflow_served s ON s.run = q.run"
    if "meshflow_threads" in tables:
        thread = "t.id"
        joins += " LEFT JOIN meshflow_turns turn ON turn.id = r.id AND turn.run = q.run"
        joins += " LEFT JOIN meshflow_threads t ON t.serial = turn.thread"
    rows = tx.execute(
        f"SELECT r.id, r.updated, question, {thread}, e.value, {served}"
        " FROM meshflow_questions q JOIN meshflow_runs r ON r.serial = q.run"
        " LEFT JOIN meshflow_entries e ON e.run = q.run AND e.node = ? AND e.key = 'owner'"
        f"{joins} WHERE {PENDING} AND r.status IN ('running', 'paused')",
        RUN_NODE,
    )
    found = []
    for run_id, updated, saved, thread_id, entry, name, run_owner, is_stopped in rows.fetchall():
        whose = loads(run_owner) if run_owner else loads(entry)["name"] if entry else ""
        is_nodes = node is None or (name and loads(name) in (node, [node]))
        question = load(Question, loads(saved))
        if is_nodes and owner in (None, whose) and not (is_stopped or question.on_client):
            call = WaitingCall(
                run_id=run_id,
                owner=whose,
                thread=thread_id and loads(thread_id),
                call=question.call,
                node_name=question.node_name,
                since=question.since or updated,
            )
            if after is None or order_of(call) > after:
                found.append((call, question))
    return sorted(found, key=lambda pair: order_of(pair[0]))


def answer(tx: Transaction, run_id: str, call_id: str, verdict: object, verdict_id: str) -> bool:
    """Returns whether this verdict is the first."""
    # The lock puts this before or after the write with which an attempt pauses, never within it.
    sql = f"SELECT serial FROM meshflow_runs WHERE id = ? AND {KEPT} {{for_update}}"
    if (run := tx.execute(sql, run_id).fetchone()) is None:
        raise LookupError(f"the journal has no run {run_id!r}")
    which, call = "run = ? AND call_id = ?", (*run, dumps(call_id))
    sql = f"SELECT question, verdict_id FROM meshflow_questions WHERE {which}"
    if (row := tx.execute(sql, *call).fetchone()) is None:
        raise LookupError(f"the run {run_id!r} has not asked about a call {call_id!r}")
    saved = dumps(load(Question, loads(row[0])).saved_answer(verdict))
    sql = f"UPDATE meshflow_questions SET verdict = ?, verdict_id = ? WHERE {which} AND {PENDING}"
    return bool(row[1] == verdict_id or tx.execute(sql, saved, verdict_id, *call).rowcount)


def reopen(tx: Transaction, serial: int, key: Key, question: Question, misfit: object) -> None:
    """Drop the verdict `misfit`. A repeat of this keeps any other that has come since."""
    tx.execute(
        "UPDATE meshflow_questions SET question = ?, is_open = 1, verdict = nullif(verdict, ?)"
        " WHERE run = ? AND node = ? AND key = ?",
        *(dumps(attrs.asdict(question)), dumps(misfit), serial, *key),
    )
