"""Making a turn's record, from its result or from its run's entries alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from meshflow._data.messages import Message, call_ids
from meshflow._data.notes import MadeCall, noted_id, with_notes
from meshflow._data.pairing import tool_message
from meshflow._data.results import FINISHED, Result
from meshflow._data.verdicts import allows
from meshflow._journal import queries, transcripts, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.rows import RUN_NODE, Key, TurnRow
from meshflow._journal.transcripts import TurnRecord
from meshflow._replay.contents import Contents
from meshflow._replay.saved_run import WAITS, SavedNode, SavedTool


def record_of(result: Result[Any], contents: Contents, asked: set[Key]) -> TurnRecord:
    """`asked` has the keys of the calls that have needed a verdict."""
    record = TurnRecord(
        transcript=result.transcript,
        messages=result.messages,
        output=result.output,
        usage=result.total_usage,
    )
    return _with_quiet_calls(record, contents, asked)


def record_from_journal(tx: Transaction, turn: TurnRow, status: str) -> None:
    """Record a turn that has no result, or a paused one, with none of the user's code."""
    turn_queries.set_status(tx, turn, status)
    _put_record(tx, turn, status)


def record_refusals(tx: Transaction, first: TurnRow) -> None:
    """Before `first` works, tell in other turns' records of calls that were refused meanwhile."""

    def outdated() -> list[TurnRow]:
        others = (turn for turn in turn_queries.open_turns(tx, first.thread) if turn.id != first.id)
        return [
            turn for turn in others if queries.has_refused(tx, turn.run) and _is_waiting(tx, turn)
        ]

    if outdated():
        turn_queries.lock(tx, first.thread)  # a stop may be ending one of them
        for turn in outdated():
            _put_record(tx, turn, "paused")


def _is_waiting(tx: Transaction, turn: TurnRow) -> bool:
    records = transcripts.records(tx, turn.thread, [turn.position])
    return bool(records and records[max(records)][0].waiting)


def _put_record(tx: Transaction, turn: TurnRow, status: str) -> None:
    claim = queries.look_up(tx, turn.id, None)
    if claim is None or claim.serial != turn.run:
        return
    contents = Contents(None, claim)
    if not (numbers := contents.at(RUN_NODE, ())):  # its first record has the task
        return
    start = contents.get(RUN_NODE, "start")
    task = Message("user", start["task"], files=map(contents.load_file, start["files"]))
    questions = {
        key: question
        for key, (question, is_open) in claim.questions.items()
        if status == "paused" and allows(claim.verdicts.get(key, is_open))
    }
    root = SavedNode(contents, numbers[0], claim.name)
    if status == "paused":
        refused = queries.refused(claim.questions, claim.verdicts)
        root = attrs.evolve(root, waiting=questions, refused=refused)
    asks = [
        MadeCall(question.node_name, question.call, tool_message(question.call, WAITS, failed=True))
        for key, question in questions.items()
        if question.is_ask and not question.on_client and key not in claim.verdicts
    ]
    record = TurnRecord(
        transcript=with_notes(root.messages(task), asks, claim.name, has_answer=False),
        output=(root.output() or "") if status in FINISHED else "",
        usage=claim.usage,
        waiting=[tool.request for _, tool, _ in _tools(root, False) if tool.so_far],
    )
    record = _with_quiet_calls(record, contents, set(claim.questions))
    quiet = {id: was for id, was in record.quiet.items() if all(id != a.request.id for a in asks)}
    transcripts.put_record(tx, turn.thread, turn.position, attrs.evolve(record, quiet=quiet))


def _with_quiet_calls(record: TurnRecord, contents: Contents, asked: set[Key]) -> TurnRecord:
    ids = {*call_ids(record.transcript), *map(noted_id, record.transcript)} - {"", None}
    quiet = dict.fromkeys(sorted(map(str, ids)), False)
    for number in contents.at(RUN_NODE, ()) if ids else ():
        for node, tool, is_quiet in _tools(SavedNode(contents, number, ""), False):
            if not is_quiet:
                quiet.pop(tool.request.id, None)
            elif (node, tool.key) in asked:
                quiet[tool.request.id] = True
    return attrs.evolve(record, quiet=quiet)


def _tools(node: SavedNode, is_quiet: bool) -> Iterator[tuple[int, SavedTool, bool]]:
    """Yields each call at or beneath `node`, with its agent's number and whether that is quiet."""
    is_quiet = is_quiet or bool(node.entry.get("quiet"))
    for tool in (tool for reply in node.replies() for tool in reply.tools):
        yield node.number, tool, is_quiet
        for child in tool.beneath:
            yield from _tools(child, is_quiet)
    for child in node.children():
        yield from _tools(child, is_quiet)
