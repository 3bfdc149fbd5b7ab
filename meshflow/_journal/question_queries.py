"""Answering the calls that wait. As in `queries`, each function may be repeated."""

from __future__ import annotations

import attrs

from meshflow._journal.database import Transaction
from meshflow._journal.encoding import dumps, load, loads
from meshflow._journal.queries import KEPT, PENDING
from meshflow._journal.rows import Key, Question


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
