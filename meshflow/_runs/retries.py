"""What a server must remember of a client's messages, since the client's history does not say.

Each list is kept as a log of its own, under an id that no route takes for a run's.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence

import attrs

from meshflow._data.files import File
from meshflow._data.marks import turns_in
from meshflow._data.messages import Message
from meshflow._runs.errors import log_failure
from meshflow._runs.store import RunLogs, StoreError, with_retries

MAX_ITEMS = 100
LONGEST_REASON = 2000


@attrs.frozen
class Listing:
    """Keeps a short list of strings in the store, such as the runs that answered one message."""

    store: RunLogs
    log_id: str

    @classmethod
    def under(cls, store: RunLogs, owner: str, key: str) -> Listing:
        return cls(store, _digest(owner, key))

    async def items(self) -> list[str]:
        header = await with_retries(self.store.header, self.log_id)
        return [] if header is None else list(json.loads(header.summary))

    async def add(self, item: str) -> None:
        try:
            others = [each for each in await self.items() if each != item]
            items = json.dumps([*others, item][-MAX_ITEMS:])
            await with_retries(self.store.delete, self.log_id)
            await with_retries(self.store.create, self.log_id, "", items)
            await self.store.append_with_retries(self.log_id, 0, ["{}"], items, True)
        except StoreError as error:
            log_failure("remembering a client's message", error)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@attrs.frozen
class RefusedTasks:
    """Remembers one owner's, for a protocol that cannot tell its client to drop such a task.

    The same words may pass in another chat, so a task that has an answer is never left out.
    """

    _store: RunLogs
    _owner: str

    async def add(self, task: str, files: Iterable[File], reason: str) -> None:
        await self._listing(task, files).add("refused")
        await self._reasons.add(reason)

    async def sift(self, history: Sequence[Message]) -> list[Message]:
        """Returns `history` without them. A client may have kept the reason as a reply."""
        if not (turns := list(turns_in(history))):
            return list(history)
        reasons = await self._reasons.items()

        def is_answer(message: Message) -> bool:
            text = message.content.strip()
            is_reason = len(text) < LONGEST_REASON and any(reason in text for reason in reasons)
            return message.role == "assistant" and bool(text) and not is_reason

        unanswered = [turn for turn in turns if not any(is_answer(history[i]) for i in turn)]
        refused: set[int] = set()
        for turn in unanswered[-MAX_ITEMS:]:
            if await self._listing(history[turn[0]].content, history[turn[0]].files).items():
                refused.update(turn)
        return [message for i, message in enumerate(history) if i not in refused]

    @property
    def _reasons(self) -> Listing:
        return Listing.under(self._store, self._owner, "reasons for refusals")

    def _listing(self, task: str, files: Iterable[File]) -> Listing:
        contents = [hashlib.sha256(file.data).hexdigest() for file in files]
        return Listing.under(self._store, self._owner, f"refused {_digest(task.strip(), contents)}")
