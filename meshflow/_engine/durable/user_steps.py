"""`ctx.step` and `ctx.ask`, in a run with a journal."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from meshflow._data.errors import MeshflowError
from meshflow._data.messages import ToolCall, new_call_id
from meshflow._engine.context import Context
from meshflow._engine.durable import endings
from meshflow._engine.durable.arguments import Digests
from meshflow._engine.durable.record import Record
from meshflow._engine.durable.retelling import UNANSWERED
from meshflow._journal.encoding import dumps
from meshflow._util.awaitables import settled
from meshflow._util.json_values import snapshot
from meshflow._util.variables import Setting

_stepping: ContextVar[Record | None] = ContextVar("meshflow ctx.step", default=None)


def is_in_step_of(record: Record) -> bool:
    """Whether one of the steps of `record` is the caller. A resume would not repeat its calls."""
    step = _stepping.get()
    return step is not None and step.parent is record


async def step(
    name: str, fn: Callable[[], object], arguments: Callable[[], Digests], record: Record
) -> Any:
    """`arguments` gives the digests of those that `fn` has left as they were."""
    await record.attempt.run.checkpoint(for_room=False)
    await endings.fail_again(record)
    if (saved := record.get("value")) is None:
        await record.before_effect(None)
        await record.begin_step()
        if record.number is not None:
            await record.attempt.commit()  # an owner that has been replaced learns of it here
            await record.attempt.run.raise_if_stopped()
        try:
            with Setting(_stepping, record if record.number else _stepping.get()):
                value = await settled(fn())
        finally:
            record.add_details(arguments=arguments())
        saved = {"value": snapshot(f"what the step {name} returns", value)}
        await record.save("value", saved)
    return copy.deepcopy(saved["value"])


async def ask(ctx: Context[Any], question: object, record: Record) -> Any:
    attempt, questions = record.attempt, record.attempt.questions
    if not record.can_pause:
        raise MeshflowError(
            f"{ctx.name} cannot ask, since the run cannot pause here: in a tool, middleware or a "
            "step, or while it is stopping"
        )
    await ctx.wait_for_room()
    key = record.key_for_writing("question")
    if (asked := questions.get(key)) is None:
        record.require_unfinished(())
        await record.before_effect(None)
    new = ToolCall("ask", {"question": question}, id=new_call_id())
    call = new if asked is None else asked.call
    if questions.ask(key, call, ctx.name, is_ask=True):
        await attempt.commit()

    def send(kind: str, content: str, *, replayed: bool, **metadata: object) -> None:
        flag = {"replayed": True} if replayed else {}
        ctx.send(kind, content, {"tool": call.name, "call_id": call.id, **metadata, **flag})

    send("tool_call", call.arguments, replayed=asked is not None, needs_approval=False)
    try:
        await attempt.wait_until(lambda: questions.has_verdict(key))
    except BaseException as error:
        if not (ctx.is_paused or isinstance(error, GeneratorExit)):
            send("tool_result", UNANSWERED, replayed=False, failed=True)
        raise
    answer, was_shown = questions.verdict(key), record.get("value") is not None
    if not was_shown:
        record.put("value", {})
    send("tool_result", dumps(answer).decode(), replayed=was_shown, failed=False)
    return copy.deepcopy(answer)
