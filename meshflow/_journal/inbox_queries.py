"""Accepting a message for a run. As in `queries`, each function may be repeated.

The run's fingerprint counts its messages. So each write of its holder learns of new ones at no
cost, and a release that cannot read them finds that the fingerprint does not match.
"""

from __future__ import annotations

from meshflow._data.errors import RunEnded
from meshflow._data.messages import Message
from meshflow._data.results import FINISHED
from meshflow._data.sent import require_room
from meshflow._data.verdicts import WITHDRAWAL
from meshflow._journal import queries, transcripts, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.encoding import FileSaver, dumps, load, loads, save_message
from meshflow._journal.queries import KEPT, MESSAGES, PENDING
from meshflow._journal.rows import ENDED, RUN_NODE, Question, message_key, outcome_key


def post(
    tx: Transaction, run_id: str, message: Message, post_id: str, *, is_retried: bool = False
) -> int:
    """Save `message`, and withdraw the tool calls that wait. Returns the run's serial.

    With `is_retried`, the caller is about to resume the run even if it has failed or was stopped.
    """
    sql = f"SELECT serial, fingerprint, status FROM meshflow_runs WHERE id = ? AND {KEPT}"
    if (row := tx.execute(sql + " {for_update}", run_id).fetchone()) is None:
        raise RunEnded("the run has been forgotten; start another with this message")
    serial, fingerprint, status = int(row[0]), loads(row[1]), row[2]
    if queries.entry(tx, serial, posted := f"posted {post_id}") is not None:
        return serial
    if status in (FINISHED if is_retried else ENDED):
        raise RunEnded
    count = fingerprint.get(MESSAGES, 0)
    sql = "SELECT count(*) FROM meshflow_entries WHERE run = ? AND node = ? AND key LIKE ?"
    require_room(count - tx.execute(sql, serial, RUN_NODE, outcome_key("%")).fetchone()[0])
    files = FileSaver()
    entries = {message_key(count + 1): save_message(message, files.save), posted: {}}
    turn = turn_queries.find(tx, run_id, serial) if "thread" in fingerprint else None
    queries.put_run_entries(tx, serial, entries | transcripts.shelved(tx, turn, files.entries))
    sql = "UPDATE meshflow_runs SET fingerprint = ? WHERE serial = ?"
    tx.execute(sql, dumps(fingerprint | {MESSAGES: count + 1}), serial)
    sql = f"SELECT node, key, question FROM meshflow_questions WHERE run = ? AND {PENDING}"
    tx.execute_many(
        "UPDATE meshflow_questions SET verdict = ? WHERE run = ? AND node = ? AND key = ?",
        [
            (dumps(WITHDRAWAL), serial, node, key)
            for node, key, question in tx.execute(sql, serial).fetchall()
            if not load(Question, loads(question)).is_ask
        ],
    )
    return serial


def unread(tx: Transaction, serial: int, fingerprint: bytes | None = None) -> list[Message]:
    sent = queries.messages_after(tx, serial, 0, fingerprint).items()
    return [each for number, each in sent if queries.entry(tx, serial, outcome_key(number)) is None]
