"""A question for a person: a Flow's, or one that an MCP server has in the middle of a call."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from meshflow._data.chunks import result_metadata
from meshflow._data.messages import ToolCall, new_call_id
from meshflow._engine.activity import current_activity
from meshflow._journal.encoding import dumps
from meshflow._replay.contents import BEGAN_AT
from meshflow._replay.retelling import UNANSWERED, answer_metadata
from meshflow._steps.settings import NodeContext
from meshflow._util.awaitables import settled

if TYPE_CHECKING:
    from meshflow._replay.record import Record

Show = Callable[[str], Awaitable[str]]
"""Gives a text as readers get it."""


async def ask(
    ctx: NodeContext,
    record: Record,
    arguments: dict[str, Any],
    name: str,
    shown: str,
    show: Show = settled,
) -> Any:
    """`name` is the question's key, and the entry `shown` says that readers have had its answer."""
    attempt, questions = record.attempt, record.attempt.questions
    await ctx.wait_for_room()
    key = record.key_for_writing(name)
    if (asked := questions.get(key)) is None:
        record.require_unfinished(())
        await record.before_effect(None)
    call = ToolCall("ask", arguments, id=new_call_id()) if asked is None else asked.call
    if questions.ask(key, call, ctx.name, is_ask=True):
        record.answer_if_known(key, call)
        await attempt.commit()

    def send(kind: str, content: str, *, replayed: bool, **metadata: object) -> None:
        flag = {"replayed": True} if replayed else {}
        ctx.send(kind, content, {"tool": call.name, "call_id": call.id, **metadata, **flag})

    send("tool_call", call.arguments, replayed=asked is not None, needs_approval=False)
    try:
        await attempt.wait_until(lambda: questions.has_verdict(key))
        text = await show(dumps(questions.verdict(key)).decode())
    except BaseException as error:
        if not (ctx.is_paused or isinstance(error, GeneratorExit)):
            send("tool_result", UNANSWERED, replayed=False, **result_metadata("interrupted"))
        raise
    answer, was_shown = questions.verdict(key), record.get(shown) is not None
    if not was_shown:
        record.put(shown, {})
    send("tool_result", text, replayed=was_shown, **answer_metadata(answer))
    return copy.deepcopy(answer)


@attrs.frozen
class CallAsker:
    """Implements `Asker` for the call whose entry is `name`."""

    ctx: NodeContext
    record: Record
    name: str
    show: Show

    @property
    def parked(self) -> Any:
        return (self.record.get(self.name) or {}).get("parked")

    def can_ask(self, *, can_park: bool) -> bool:
        job = self.ctx.job
        return self.record.can_pause and job.can_answer and (can_park or not job.is_chat)

    async def ask(self, arguments: dict[str, Any], parked: object) -> Any:
        record, activity = self.record, current_activity()
        assert activity is not None
        arguments = arguments | {"question": await self.show(arguments["question"])}
        # Middleware may run the tool again, and no answer may pass for that to another question.
        keys = (f"{self.name} / ask {number}" for number in itertools.count(1))
        unused = (
            key for key in keys if not record.attempt.questions.get(record.key_for_writing(key))
        )
        key = (record.get(self.name) or {}).get("question") or next(unused)
        answered = partial(ask, self.ctx, record, arguments, key, f"{key} / shown", self.show)
        if parked is None:
            activity.add(1)
            try:
                return await answered()
            finally:
                activity.add(-1)
        record.attempt.lease.fence()
        began = {k: v for k, v in record.get(self.name).items() if k in ("began", BEGAN_AT)}
        record.put(self.name, {**began, "parked": parked, "question": key})
        answer = await answered()
        record.put(self.name, began)  # from here on, it may act
        await record.attempt.commit()
        return answer
