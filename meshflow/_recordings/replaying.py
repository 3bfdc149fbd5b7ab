"""A replay: a resume from a recording, in which nothing new may happen."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs

from meshflow._data.errors import RunChanged, describe
from meshflow._recordings.seeded import SeededAttempt
from meshflow._replay.contents import Keys
from meshflow._replay.fingerprints import Side
from meshflow._replay.playback import Branch
from meshflow._replay.record import Record
from meshflow._replay.saved_run import SavedNode
from meshflow._replay.saved_steps import SavedCall
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext
from meshflow._util.variables import Setting
from meshflow.tools._base import CallSite
from meshflow.tools._context import ToolContext

if TYPE_CHECKING:
    from meshflow._engine.run import Run

T = TypeVar("T")

_unrecorded: ContextVar[list[RunChanged] | None] = ContextVar("meshflow audit", default=None)
"""Within an audit, this collects the tries at work of which no journal keeps anything."""

_ENDINGS = {
    "failed": "the run had failed",
    "cancelled": "the run was stopped",
    "paused": "the run was paused",
    "running": "the run was still at work",
}


@attrs.define(eq=False)
class ReplayRecord(Record):
    """Nothing resumes a replay, so it keeps none of what a branch is made from."""

    keeps_chunks = False

    async def execute(self, body: Callable[[T], Awaitable[Any]], ctx: T) -> Any:
        try:
            return await super().execute(body, ctx)
        finally:
            self.call = None

    @property
    def _replay(self) -> Replay:
        return cast(Replay, self.attempt)

    def require_unfinished(self, keys: Keys) -> None:
        if self.attempt.is_finished:
            raise self.not_recorded(keys)

    async def begin_step(self, keys: Keys = ()) -> None:
        """Only a node in `tools` may go on, since it is made of steps that are checked in turn."""
        contents = self.attempt.contents
        beneath = [] if self.number is None else contents.beneath_step(self.number, keys)
        if not beneath or contents.get(beneath[0], "node")["keys"][-1] == "context":
            raise self.not_recorded(keys)
        await super().begin_step(keys)

    def saved_call(self, call: PendingCall) -> SavedCall:
        return ReplayedCall(self, call)

    def unsaved_child(self, keys: Keys) -> Record:
        raise self._replay.never_recorded(f"{self.node_name} makes a call that has no key")

    async def before_request(self) -> None:
        raise self._replay.never_recorded(f"{self.node_name} asks a model by itself")

    def not_recorded(self, keys: Keys) -> RunChanged:
        data = self._replay.document.data
        lacking = "no result" if keys[1:] else "no such step"
        was: Side = f"{lacking}, and {_ENDINGS.get(data['status'], 'the run had finished')}"
        if data["error"]:
            was = f"{was} with", data["error"]
        now: Side = self.identity
        if keys and self.call is not None:
            now = self._next_step(keys, self.call.task)
        return self.attempt.changed(f"{self.quoted_address(keys)} was not recorded", was, now)

    def _next_step(self, keys: Keys, task: str) -> Side:
        assert self.number is not None
        replies = list(SavedNode(self.attempt.contents, self.number, "").replies())
        calls = (t.request for r in replies[-1:] for t in r.tools if t.key == " / ".join(keys))
        if (call := next(calls, None)) is not None:
            return (
                f"the agent {self.node_name!r} would run the tool {call.name!r} with",
                call.arguments,
            )
        if replies and (correction := replies[-1].correction) is not None:
            return f"the agent {self.node_name!r} would tell its model", correction
        return f"the agent {self.node_name!r} would ask its model, for the task", task

    # Answers

    async def answer(self, text: str) -> str:
        if (saved := await super().answer(text)) != text:
            where = f" at {self.quoted_address(())}" * bool(self.parent)
            how = f"the flow {self.node_name!r}{where} has returned another text"
            raise self.attempt.changed(how, ("the answer", saved), ("the answer", text))
        return text

    def audits(self, verdict: str) -> bool:
        saved = self.get(verdict)
        return self.attempt.is_finished if saved is None else saved["value"] is None

    async def audit(self, code: Callable[[], Awaitable[T]]) -> T | None:
        """If `code` needs a model whose replies are not recorded, the replay goes on without it."""
        tries: list[RunChanged] = []
        with Setting(_unrecorded, tries):
            try:
                outcome = await code()
            except Exception:
                if not tries:
                    raise
        return None if tries else outcome


class ReplayedCall(SavedCall):
    """A node in `tools` is run again from its own steps, so that its code is tested too."""

    def __init__(self, record: ReplayRecord, call: PendingCall) -> None:
        super().__init__(record, call)
        if self._saved is not None and not (self.has_result or call.is_with_client):
            raise record.not_recorded(call.keys)

    async def around(self, run: Callable[[], Awaitable[None]]) -> None:
        if self._call.is_with_client:
            await self.client_result()  # a paused run has none, and so pauses again
        await super().around(run)

    async def _play_back(self, ctx: NodeContext, branches: Sequence[Branch]) -> None:
        call, attempt = self._call, self._attempt
        beneath = attempt.contents.beneath_step(self._key[0], call.keys)
        nodes = [SavedNode(attempt.contents, number, "") for number in beneath]
        answer = nodes[0].output() if len(nodes) == 1 and nodes[0].keys[-1] == "run 1" else None
        if answer is None or call.result.failed or nodes[0].get("ending"):
            return await super()._play_back(ctx, branches)
        where = f"the call {self._record.quoted_address(call.keys)}"
        if isinstance(call.action, Exception) or not call.is_node:
            how = f"{where} was of a node, which is no longer among the tools"
            raise attempt.changed(how, nodes[0].number, "no such node")
        assert call.tool is not None
        call_child = partial(ctx.call, nodes[0].keys, guarded=bool(nodes[0].entry.get("cites")))
        context = ToolContext(ctx.settings.deps, call.request.id)
        try:
            value = await call.action(
                CallSite(context, call_child, None, ctx.files * call.tool.files)
            )
        except Exception as error:
            now = "the failure", f"{type(error).__name__}: {describe(error)}"
            raise attempt.changed(f"{where} fails", ("the answer", answer), now) from error
        if value != answer:
            sides = ("the answer", answer), ("the answer", str(value))
            raise attempt.changed(f"{where} has another answer", *sides)
        return None


class Replay(SeededAttempt):
    record_type = ReplayRecord

    def never_recorded(self, what: str) -> RunChanged:
        """Stop the run, unless it is in an audit. The caller raises what this returns.

        It is safe from any thread.
        """
        saved = "only `ctx.run` and `ctx.step` are recorded, and outside a Flow only with a key"
        error = self.difference(f"{what}; {saved}", None, None)
        if (tries := _unrecorded.get()) is None:
            self.run.ending.stopped(error)
            self.run.loop.call_soon(partial(self.run.stop, error))
        else:
            tries.append(error)
        return error

    def admit(self, inner: Run) -> None:
        inner.stop(self.never_recorded(f"its code starts a run of {inner.name!r} by itself"))
