"""Without a journal, the messages to a run go through the store, beside its log."""

from __future__ import annotations

import json

import anyio

from meshflow._data.errors import InboxFull, RunEnded
from meshflow._data.messages import Message
from meshflow._data.sent import INBOX_FULL, MAX_UNREAD
from meshflow._engine.run import Run
from meshflow._runs.errors import TAKES_NO_MESSAGES, Conflict
from meshflow._runs.log import LogWriter, to_line
from meshflow._runs.store import RunLogs, StoreError, with_retries


async def post(logs: RunLogs, run_id: str, message: Message, post_id: str) -> None:
    match await with_retries(logs.post, run_id, post_id, to_line(message.to_dict()), MAX_UNREAD):
        case "ended":
            raise RunEnded
        case "full":
            raise InboxFull(INBOX_FULL)
        case "unopened":
            raise Conflict(TAKES_NO_MESSAGES)


async def left_in(logs: RunLogs, run_id: str) -> dict[int, Message]:
    """Close a dead run's inbox. Returns those of its messages that may be unread, by number."""
    lines = await with_retries(logs.inbox, run_id, 0, 0, True)
    return {number: Message.from_dict(json.loads(line)) for number, line in lines.items()}


class Fetcher:
    """The run calls `fetch` before each step, so a message from any replica comes in time."""

    def __init__(self, logs: RunLogs, log: LogWriter, run: Run) -> None:
        self._logs = logs
        self._log = log
        self._run = run
        self._settled = 0

    async def fetch(self) -> None:
        inbox = self._run.inbox
        while (number := self._settled + 1) in inbox.read or number in inbox.refused:
            self._settled = number
        state = len(inbox.messages), self._settled, inbox.is_closed
        try:
            lines = await with_retries(self._logs.inbox, self._log.id, *state)
        except StoreError as error:  # a call might be made that a message has withdrawn
            self._log.lose(error)
            self._run.cancel("the run's log is unavailable")
            return await anyio.lowlevel.checkpoint()
        while (line := lines.get(len(inbox.messages) + 1)) is not None:
            inbox.messages.append(Message.from_dict(json.loads(line)))
        return inbox.wake()
