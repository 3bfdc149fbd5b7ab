"""A turn joins its thread's line, and moves up. Each function is a part of a transaction."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from meshflow._data.errors import LineFull, ThreadBusy, TurnRefused, UnknownTurn
from meshflow._data.messages import Message
from meshflow._engine.job import Job
from meshflow._journal import inbox_queries, queries, served_queries, transcripts, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.lease import Writer
from meshflow._journal.rows import ENDED, TurnRow, message_key, outcome_key
from meshflow._journal.transcripts import SEED, TurnRecord
from meshflow._replay.turn_records import record_from_journal
from meshflow._util import checks

MAX_WAITING = 20
TITLE_CHARACTERS = 80


@attrs.frozen(kw_only=True)
class Arrival:
    """What a new turn asks of its thread."""

    owner: str
    thread: str
    node_name: str
    task: Message
    seed: Sequence[Message] = ()
    when_busy: str = "queue"
    replaces: str | None = None
    message_id: str = ""
    drops_reply: bool = False
    """It replaces the turn that `message_id` began, if there is one."""
    is_served: bool = False
    follows: TurnRow | None = None
    """That turn has just ended, and this one's task is a message that it left unread."""


def arrival_of(job: Job, node_name: str, task: Message, owner: str) -> Arrival:
    assert job.thread is not None
    if len(owner) > checks.MAX_ID:
        raise TurnRefused(f"the owner of a thread must have at most {checks.MAX_ID} characters")
    return Arrival(
        owner=owner,
        thread=job.thread,
        node_name=node_name,
        task=task,
        seed=job.history,
        when_busy=job.when_busy,
        replaces=job.replaces,
        message_id=job.message_key,
        drops_reply=job.drops_reply,
    )


def join(tx: Transaction, writer: Writer, run_id: str, serial: int, arrival: Arrival) -> TurnRow:
    """Returns the run's turn, which is added to the thread and its line if it is new."""
    if (turn := turn_queries.find(tx, run_id)) is not None:
        if turn.run != serial:
            raise TurnRefused(
                f"the run {run_id!r} is a turn whose steps have expired, so it cannot be resumed; "
                "give a new turn a run_id, or a key, of its own"
            )
        return turn
    if (known := turn_queries.find_thread(tx, arrival.owner, arrival.thread)) is not None:
        _end_unattended(tx, writer, turn_queries.in_line(tx, known.serial), arrival.is_served)
    found = turn_queries.open_thread(tx, arrival.owner, arrival.thread, arrival.node_name)
    thread = found.serial
    if arrival.is_served and found.node_name != arrival.node_name:
        raise TurnRefused("another node has begun a thread with this id; choose another id")
    if arrival.seed and not turn_queries.has_turns(tx, thread):
        transcripts.put_record(tx, thread, SEED, TurnRecord(transcript=arrival.seed))
    elif arrival.seed and not arrival.is_served:  # `prepare` cannot know which turn is the first
        raise TurnRefused(
            f"history= only seeds a new thread, and {arrival.thread!r} has turns; leave it out"
        )
    replaced = _make_way(tx, thread, arrival)
    title, message_id = _title_of(arrival.task), arrival.message_id or f"{run_id}-task"
    turn = turn_queries.add(
        tx, thread, run_id, serial, title, message_id, arrival.is_served, arrival.follows
    )
    transcripts.put_record(tx, thread, turn.position, TurnRecord(transcript=[arrival.task]))
    if replaced is not None:
        for number, message in _amendments(tx, replaced, arrival.task).items():
            inbox_queries.post(tx, run_id, message, f"again {number}")
    return turn


def _amendments(tx: Transaction, replaced: TurnRow, task: Message) -> dict[int, Message]:
    """Returns the messages that were sent to a replaced turn, if `task` is its task again."""
    if queries.entry(tx, replaced.run, message_key(1)) is None:
        return {}
    records = transcripts.records(tx, replaced.thread, [replaced.position]).values()
    if task.content not in (m.content for record, _ in records for m in record.transcript[:1]):
        return {}
    return {
        number: message
        for number, message in queries.messages_after(tx, replaced.run, 0).items()
        if not queries.entry(tx, replaced.run, outcome_key(number))  # it was not refused
    }


def _title_of(task: Message) -> str:
    text = task.content.strip() or " ".join(file.name for file in task.files)
    return " ".join(text[: 4 * TITLE_CHARACTERS].split())[:TITLE_CHARACTERS]


def _make_way(tx: Transaction, thread: int, arrival: Arrival) -> TurnRow | None:
    """Returns the turn that it replaces."""
    replaced = None
    if arrival.replaces is not None:
        replaced = turn_queries.find(tx, arrival.replaces)
        if replaced is None or replaced.thread != thread or replaced.is_replaced:
            raise UnknownTurn(f"`replaces`: the thread has no turn {arrival.replaces!r}")
    elif arrival.drops_reply:
        replaced = turn_queries.answering(tx, thread, arrival.message_id)
    if replaced is not None:
        turn_queries.mark_replaced(tx, replaced)
    ahead = 0
    for turn in turn_queries.open_turns(tx, thread):
        if turn.is_replaced or arrival.when_busy == "interrupt":
            stop(tx, turn)
        elif turn.ticket is not None and not turn.is_stopped:
            ahead += 1
    if ahead and arrival.when_busy == "reject":
        raise ThreadBusy(f"the thread {arrival.thread!r} has a turn at work")
    if ahead > MAX_WAITING and arrival.follows is None:
        raise LineFull(f"the thread {arrival.thread!r} has {MAX_WAITING} turns that wait already")
    return replaced


def require_free(tx: Transaction, writer: Writer, turn: TurnRow, arrival: Arrival) -> None:
    """A turn that is resumed lines up like a new one, and so may be rejected too."""
    if arrival.when_busy == "reject":
        _end_unattended(tx, writer, turn_queries.in_line(tx, turn.thread), by_server=False)
        _make_way(tx, turn.thread, attrs.evolve(arrival, replaces=None))


def stop(tx: Transaction, turn: TurnRow) -> None:
    turn_queries.mark_stopped(tx, turn)
    if turn.is_served:
        served_queries.stop(tx, turn.id, turn.run)


def leave(tx: Transaction, turn: TurnRow, status: str) -> None:
    """Free the thread, which also keeps the turn's unread messages, since it outlives the run."""
    turn_queries.leave_line(tx, turn, status)
    if queries.entry(tx, turn.run, message_key(1)) is not None:
        transcripts.put_unread(tx, turn, inbox_queries.unread(tx, turn.run))


def is_first(tx: Transaction, writer: Writer, turn: TurnRow, *, by_server: bool) -> bool:
    """Put `turn` in line if it is not, and end the turns before it that nobody else will."""
    turn_queries.line_up(tx, turn)
    line = turn_queries.in_line(tx, turn.thread)
    ahead = line[: next((i for i, each in enumerate(line) if each.id == turn.id), 0)]
    return len(ahead) == _end_unattended(tx, writer, ahead, by_server)


def _end_unattended(tx: Transaction, writer: Writer, turns: list[TurnRow], by_server: bool) -> int:
    """Returns how many of `turns` have left the line."""
    count = 0
    for turn in turns:
        if (turn.is_served and by_server) or _fate(tx, writer, turn, lock=False) is None:
            continue
        if (status := _fate(tx, writer, turn, lock=True)) is None:
            continue
        if (fresh := turn_queries.find(tx, turn.id)) != turn:  # it has moved on meanwhile
            count += fresh is None or fresh.ticket is None
            continue
        if turn.is_served:
            served_queries.stop(tx, turn.id, turn.run)
        if status != "paused":
            queries.end_unattended(tx, turn.run, None if turn.is_served else status, writer.ttl)
        record_from_journal(tx, turn, status)
        leave(tx, turn, status)
        count += 1
    return count


def _fate(tx: Transaction, writer: Writer, turn: TurnRow, *, lock: bool) -> str | None:
    """Returns the status with which `turn` must leave the line, if nobody attends to it."""
    if (run := queries.standing(tx, turn.run, writer.lease, lock=lock)) is None:
        return "failed"
    if run.lease_left > 0:
        return None
    if run.status in ENDED and not turn.is_served:
        return run.status
    if turn.is_stopped:
        return "cancelled"
    if turn.is_served:  # a server has one more lease in which to take it up
        has_died = run.lease_left < -writer.lease and served_queries.is_running(tx, turn.run)
        return (run.status if run.status in ENDED else "failed") if has_died else None
    if turn.status == "paused":  # it is suspended
        return None
    return "paused" if run.status == "paused" and run.has_questions else "failed"
