"""A fork: a resume from the start of a recording, whose later tool calls get recorded results."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, cast

import anyio
import attrs

from meshflow._data.errors import ToolError
from meshflow._data.marks import mark_of, marked
from meshflow._data.messages import ToolCall
from meshflow._data.pairing import edit_notice, tool_message
from meshflow._data.results import Result
from meshflow._engine.recorder import Work
from meshflow._journal.encoding import digest, load_cause
from meshflow._journal.lease import Lease
from meshflow._journal.rows import RUN_NODE, Key, outcome_key
from meshflow._recordings import cutting
from meshflow._recordings.document import Document, joined
from meshflow._recordings.recorded_calls import RecordedCalls, is_same, was_refused
from meshflow._recordings.seeded import SeededAttempt
from meshflow._recordings.steps import StepReader
from meshflow._replay import playback
from meshflow._replay.contents import Keys
from meshflow._replay.record import Record
from meshflow._replay.saved_run import INTERRUPTED, SavedTool
from meshflow._replay.saved_steps import SavedCall
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.reply_writer import ReplyWriter
from meshflow.models._base import Reply

if TYPE_CHECKING:
    from meshflow._engine.call import Call
    from meshflow._engine.run import Run


class ReusedCall(SavedCall):
    """It gets a recorded result, which has passed its middleware already, and runs nothing."""

    def __init__(self, record: Record, call: PendingCall, recorded: SavedTool) -> None:
        call.needs_approval = False
        call.is_background &= recorded.is_started or not was_refused(recorded)
        super().__init__(record, call)
        self.has_begun = True
        self._recorded = recorded

    async def around(self, run: Callable[[], Awaitable[None]]) -> None:
        record, call, recorded = self._record, self._call, self._recorded
        await record.begin_step(call.keys)
        if not is_same(call.request, recorded.request):
            await self._edit_again()
        self._skipped += recorded.entry.get("branches", ())
        await playback.play_all(record, self._skipped)
        old = recorded.message
        text = old.content.removeprefix(edit_notice(recorded.request))
        result = tool_message(call.request, text, failed=old.failed)
        call.refusal = load_cause(recorded.entry, text)
        call.give(attrs.evolve(result, files=old.files, opaque=old.opaque))
        call.value = text if recorded.entry.get("final") == "text" else None

    async def _edit_again(self) -> None:
        """The model has made the call that an approver then edited."""
        call, as_run = self._call, self._recorded.request
        request = attrs.evolve(call.request, arguments=as_run.arguments)
        for name in ("edited", "shown"):
            request = marked(request, name, mark_of(as_run, name))
        if call.showing is not None:
            request = await call.showing.call(request, is_known=True)
        call.request = request
        self.save_edit()


@attrs.define(eq=False)
class ForkRecord(Record):
    @property
    def _fork(self) -> Fork:
        return cast(Fork, self.attempt)

    async def reply(self, keys: Keys, writer: ReplyWriter, proceed: Work[Reply]) -> Reply:
        fork, address = self._fork, self.address(keys)
        if is_new := self.number is not None and self.get(joined(*keys)) is None:
            await fork.deliver(fork.read_before.get(address, 0))
        reply = await super().reply(keys, writer, proceed)
        if is_new and not reply.tool_calls:
            await fork.deliver(fork.read_after.get(address, 0))
        return reply

    def saved_call(self, call: PendingCall) -> SavedCall:
        assert self.number is not None
        key = joined(*call.keys)
        is_known = self.get(key) or self.attempt.questions.get((self.number, key))
        if is_known or isinstance(call.action, Exception) or (call.tool and call.tool.is_own):
            return SavedCall(self, call)
        recorded = self._fork.calls.tool(call.request, self.address(call.keys))
        if recorded is not None and _stands_for(recorded, call):
            return ReusedCall(self, call, recorded)
        saved = SavedCall(self, call)
        if call.is_node and recorded is not None and is_same(recorded.request, call.request):
            call.needs_approval, saved.has_begun = False, True  # its own calls are checked in turn
        elif call.is_started and not call.is_node:  # it is too late to ask for approval
            call.action, call.refusal = ToolError(INTERRUPTED), "interrupted"
        return saved

    def answer_if_known(self, key: Key, call: ToolCall) -> None:
        fork = self._fork
        if key[1] == "question" and (asked := fork.calls.question(call, self.address(()))):
            fork.lease.put_verdict(key, fork.document.claim.verdicts[asked])


def _stands_for(recorded: SavedTool, call: PendingCall) -> bool:
    """A node is run again. So is an idempotent tool that has no result, once it is approved."""
    if call.is_node:
        return was_refused(recorded)
    return recorded.result is not None or not call.may_repeat


class Fork(SeededAttempt):
    """A recorded message is sent again once the fork has come to where it was first read."""

    record_type = ForkRecord
    asks_always = True

    def __init__(self, lease: Lease, document: Document, until: str, *, is_kept: bool) -> None:
        reader = StepReader(document)
        self._moment = moment = cutting.moment_of(reader, until)
        super().__init__(lease, document, cutting.before(document, reader, moment), is_kept=is_kept)
        self.calls = RecordedCalls(document, reader, moment)
        self.read_before: dict[str, int] = {}
        self.read_after: dict[str, int] = {}
        """By a reply's address, these count the messages that it has, and that follow an answer."""
        self._delivery = anyio.Lock()
        self._place_messages(reader)

    def attach(self, root: Call) -> None:
        super().attach(root)
        # So nothing but this same fork resumes it, and no resume runs a tool unasked.
        self.identity["fork"] = digest([self.document.data["run_id"], str(self._moment)])

    def admit(self, inner: Run) -> None:
        inner.recorder.asks_always = True

    # Messages

    def _place_messages(self, reader: StepReader) -> None:
        contents, saved = self.document.contents, reader.timeline.saved
        numbers = range(1, len(contents.sent) + 1)
        moments = ((n, saved[RUN_NODE, outcome_key(n)]) for n in numbers)
        refused = [(number, moment) for number, moment in moments if math.isfinite(moment)]
        following: dict[int, tuple[int, int]] = {}
        """For each agent: what the reply after this one has read, and all its later ones."""
        for placed in reversed([each for each in reader.in_order if each.step.kind == "model"]):
            (node, key), address = placed.key, placed.step.address
            by_next, by_later = following.get(node, (0, 0))
            if (contents.get(node, key) or {}).get("message", {}).get("tool_calls"):
                self.read_after[address] = by_later
            elif contents.get(node, f"{key} / verdict") is None:
                self.read_after[address] = by_next
            read = [*(contents.get(node, f"{key} / inbox") or {}).get("read", ())]
            read += (n for n, moment in refused if placed.began < moment < saved[placed.key])
            self.read_before[address] = count = max(read, default=0)
            following[node] = count, max(count, by_later)

    async def deliver(self, count: int) -> None:
        """Send the recorded messages up to the number `count`."""
        if count > len(self.lease.messages):
            async with self._delivery:
                for message in self.document.claim.messages[len(self.lease.messages) : count]:
                    await self.run.post(message)

    def amend(self, result: Result[Any]) -> Result[Any]:
        result = super().amend(result)
        if result.status == "paused" or not self.has_begun:
            return result
        unsent = self.document.claim.messages[len(self.lease.messages) :]
        return attrs.evolve(result, unread=[*result.unread, *unsent])
