"""The calls of a run that need a verdict."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from meshflow._data.messages import ToolCall
from meshflow._journal.lease import Lease
from meshflow._journal.rows import Key, Question


class Questions:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._asked = {key: question for key, (question, _) in lease.claimed.questions.items()}
        self._open = {key for key, (_, is_open) in lease.claimed.questions.items() if is_open}
        self.review()

    def get(self, key: Key) -> Question | None:
        return self._asked.get(key)

    def ask(
        self,
        key: Key,
        call: ToolCall,
        node_name: str,
        *,
        is_ask: bool = False,
        editable: bool = False,
        on_client: bool = False,
    ) -> bool:
        """Queue the question, unless it is open or answered. If this returns true, commit."""
        if key in self._open or self.has_verdict(key):
            return False
        question = Question(
            call_id=call.id,
            tool=call.name,
            arguments=call.arguments,
            node_name=node_name,
            is_ask=is_ask or on_client,
            on_client=on_client,
            number=len(self._asked),
            editable=editable,
            since=time.time(),
        )
        if editable or on_client:
            self._lease.fence()
        self._open.add(key)
        self._lease.reads_verdicts = True
        self._lease.put_question(key, self._asked.setdefault(key, question), is_open=True)
        return True

    async def reopen(
        self, key: Key, edit_error: str, commit: Callable[[], Awaitable[None]]
    ) -> None:
        """Have the call wait again, since its verdict is an edit that does not fit."""
        self.close(key)
        self._asked[key] = attrs.evolve(self._asked[key], edit_error=edit_error)
        self._lease.reopen_question(key, self._asked[key])
        await commit()  # an earlier write could still bring that verdict back
        self._lease.forget_verdict(key)
        self._open.add(key)
        self._lease.reads_verdicts = True

    def has_verdict(self, key: Key) -> bool:
        return key in self._lease.verdicts

    def verdict(self, key: Key) -> Any:
        return self._lease.verdicts[key]

    def withdraw(self, is_moot: Callable[[Key], bool]) -> None:
        for key in [key for key in self._open if is_moot(key)]:
            self.close(key)

    def close(self, key: Key) -> None:
        if key in self._open:
            self._open.remove(key)
            self._lease.put_question(key, self._asked[key], is_open=False)

    def review(self) -> None:
        """After new verdicts have been read."""
        self.withdraw(self.has_verdict)  # so that later commits do not read those again
        self._lease.reads_verdicts = bool(self._open)

    @property
    def asked(self) -> set[Key]:
        return set(self._asked)

    @property
    def pending(self) -> list[Question]:
        questions = (self._asked[key] for key in self._open if not self.has_verdict(key))
        return sorted(questions, key=lambda question: question.number)
