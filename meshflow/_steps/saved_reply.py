"""The journal's link in the chain of a model call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from meshflow._data.messages import Message
from meshflow._engine.context import Address
from meshflow._engine.durable import playback
from meshflow._steps.reply_writer import ReplyWriter
from meshflow.models._base import Reply

if TYPE_CHECKING:
    from meshflow._engine.durable.record import Record


async def saved_or_new_reply(
    record: Record, keys: Address, writer: ReplyWriter, proceed: Callable[[], Awaitable[Reply]]
) -> Reply:
    key, contents = " / ".join(keys), record.attempt.contents
    if (saved := record.get(key)) is not None:
        message = contents.load_message(saved["message"])
        await playback.play_all(record, saved.get("branches", ()))
        await writer.replay(message.content)
        return Reply(
            tool_calls=message.tool_calls,
            finish_reason=saved["finish_reason"],
            opaque=message.opaque,
        )
    await record.begin_step(keys)
    try:
        reply = await proceed()
    finally:
        writer.note_text()
    message = Message("assistant", writer.text, "", reply.tool_calls, opaque=reply.opaque)
    saved = {"message": contents.save_message(message), "finish_reason": reply.finish_reason}
    if branches := playback.branches_of(record.children_of_step(keys)):
        saved["branches"] = branches
    await record.save(key, saved)
    return reply
