"""A fork: a resume from the start of a recording, whose later tool calls get recorded results."""

from __future__ import annotations

import json
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import anyio
import attrs

from meshflow._data.errors import ToolError
from meshflow._data.marks import mark_of, marked
from meshflow._data.messages import ToolCall
from meshflow._data.pairing import edit_notice, tool_message
from meshflow._data.results import Result
from meshflow._engine.recorder import Work
from meshflow._journal.encoding import digest
from meshflow._journal.lease import Lease
from meshflow._journal.rows import RUN_NODE, Key, outcome_key
from meshflow._nodes.agent import own_tools_of
from meshflow._nodes.node import AgentMap
from meshflow._recordings import cutting
from meshflow._recordings.document import Document, joined
from meshflow._recordings.recorded_calls import (
    AS_ASKED,
    REUSES,
    RecordedCall,
    RecordedCalls,
    is_same,
    was_refused,
)
from meshflow._recordings.seeded import SeededAttempt
from meshflow._recordings.steps import StepReader
from meshflow._replay import playback
from meshflow._replay.contents import Keys
from meshflow._replay.record import Record
from meshflow._replay.saved_run import INTERRUPTED, SavedTool
from meshflow._replay.saved_steps import SavedCall, function_of
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.reply_writer import ReplyWriter
from meshflow.models._base import Reply

if TYPE_CHECKING:
    from meshflow._engine.call import Call
    from meshflow._engine.run import Run


class ReusedCall(SavedCall):
    """It gets a recorded result, and runs no tool.

    Middleware runs around that result only if it is what the tool returned. Any other has been
    through middleware already, or has lost its type.
    """

    def __init__(self, record: Record, call: PendingCall, found: RecordedCall) -> None:
        assert found.tool is not None and call.tool is not None
        call.needs_approval = False
        call.is_background &= found.tool.is_started or not was_refused(found.tool)
        super().__init__(record, call)
        self.has_begun = True
        self._found, self._recorded = found, found.tool
        self._text = found.tool.message.content.removeprefix(edit_notice(found.tool.request))
        self._form = "" if call.is_for_client else found.tool.entry.get("raw", "")
        # Middleware that proceeds again has the tool prepare the call anew.
        call.tool = attrs.evolve(call.tool, prepare=lambda request: self._recorded_value)
        call.action = self._recorded_value

    async def around(self, run: Callable[[], Awaitable[None]]) -> None:
        call, entry, old = self._call, self._recorded.entry, self._recorded.message
        await self._record.begin_step(call.keys)
        if not is_same(call.request, self._recorded.request):
            await self._edit_again()
        if self._form and not old.failed:
            return await run()
        await self._recorded_value(None)
        result = tool_message(call.request, self._text, failed=old.failed)
        call.refusal = self._recorded.cause or "error"
        call.value = self._text if entry.get("final") == "text" else None
        return call.give(attrs.evolve(result, files=old.files, opaque=old.opaque))

    async def _recorded_value(self, site: object) -> object:
        if not self._skipped:  # middleware may proceed twice
            self._skipped += self._recorded.entry.get("branches", ())
            await playback.play_all(self._record, self._skipped)
        with suppress(ValueError):  # the file may have been edited
            return json.loads(self._text) if self._form == "json" else self._text
        return self._text

    def _origin(self) -> dict[str, str]:
        origin, as_asked = super()._origin() | {REUSES: self._found.label}, self._found.as_asked
        return (
            origin
            if as_asked == self._recorded.request.arguments
            else origin | {AS_ASKED: as_asked}
        )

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
        fork, key = self._fork, joined(*call.keys)
        is_known = self.get(key) or fork.questions.get((self.number, key))
        if is_known or isinstance(call.action, Exception):
            return SavedCall(self, call)
        if (found := fork.calls.withdrawn(call.request, self.address(call.keys))) is not None:
            return ReusedCall(self, call, found)
        acts = call.may_act or call.is_for_client
        if acts or call.is_node:
            found = fork.calls.take(
                call.request,
                self.address(()),
                self.node_name,
                is_same_tool=partial(fork.is_same_tool, call),
                may_repeat=acts,
            )
        if found is not None and found.tool is not None and self._stands_for(found.tool, call):
            return ReusedCall(self, call, found)
        saved = SavedCall(self, call)
        is_resumed = saved.has_begun or fork.is_within(self.address(call.keys))
        was_allowed = found is not None and found.tool and is_same(found.tool.request, call.request)
        if call.is_node and (is_resumed or (was_allowed and not acts)):
            call.needs_approval, saved.has_begun = False, True
        elif call.is_started and acts:  # it is too late to ask for approval
            call.action, call.refusal = ToolError(INTERRUPTED), "interrupted"
        return saved

    def _stands_for(self, recorded: SavedTool, call: PendingCall) -> bool:
        """Agents run again, since their own calls follow these rules. So does the chosen step."""
        if was_refused(recorded):
            return True
        if call.is_node and (not call.may_act or self._fork.is_within(self.address(call.keys))):
            return False
        return recorded.result is not None or not call.may_repeat

    def answer_if_known(self, key: Key, call: ToolCall) -> None:
        fork = self._fork
        if key[1] != "question" or self.parent is None:
            return
        found = fork.calls.take(call, self.parent.address(()), self.node_name)
        if found is not None and found.tool is None:
            self.add_details(**{REUSES: found.label})
            fork.lease.put_verdict(key, fork.document.claim.verdicts[found.key[0], "question"])


class Fork(SeededAttempt):
    """A recorded message is sent again once the fork has come to where it was first read."""

    record_type = ForkRecord
    asks_always = True

    def __init__(
        self, lease: Lease, document: Document, until: str, agents: AgentMap, *, is_kept: bool
    ) -> None:
        self._agents = agents
        self._reader = reader = StepReader(document)
        self._address, self._moment = cutting.find(reader, until)
        super().__init__(lease, document, cutting.before(reader, self._moment), is_kept=is_kept)
        self.read_before: dict[str, int] = {}
        self.read_after: dict[str, int] = {}
        """By a reply's address, these count the messages that it has, and that follow an answer."""
        self._delivery = anyio.Lock()
        self._place_messages(reader)

    def attach(self, root: Call) -> None:
        super().attach(root)
        # So nothing but this same fork resumes it, and no resume runs a tool unasked.
        data = json.dumps(self.document.data, sort_keys=True) if self._is_kept else ""
        self.identity["fork"] = digest([data, self._address])

    @cached_property
    def calls(self) -> RecordedCalls:
        """Use it once the run is claimed."""
        own = (v for k, v in self.lease.claimed.entries.items() if k not in self._seed.entries)
        used = {entry[REUSES] for entry in own if REUSES in entry}
        return RecordedCalls(self._reader, self._moment, used)

    def is_same_tool(self, call: PendingCall, found: RecordedCall) -> bool:
        """Whether another agent's recorded call is sure to have been of the tool that `call` is."""
        if call.tool is None or found.tool is None:
            return False
        if function_of(call) == found.tool.entry.get("function"):
            return True
        agent = self._agents.get(found.node_name)
        theirs = agent and own_tools_of(agent).get(call.request.name)
        return theirs is not None and bool(theirs.source == call.tool.source)

    def is_within(self, call: str) -> bool:
        """Whether the fork begins beneath the call at that address."""
        return self._address.startswith(f"{call} / ")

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
