"""`ctx.run`, `ctx.step` and `ctx.ask`, in a run with a journal."""

from __future__ import annotations

import abc
import copy
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from meshflow._data.errors import MeshflowError
from meshflow._data.notes import without_notes
from meshflow._data.results import Result
from meshflow._engine.recorder import CallChild, ChildRun, UserCalls, Work
from meshflow._replay import endings
from meshflow._replay.arguments import Arguments, Code, Digests, without_ambient
from meshflow._replay.asking import ask
from meshflow._replay.contents import BEGAN_AT
from meshflow._replay.fingerprints import Identity, fingerprint
from meshflow._replay.inputs import StepDescriber
from meshflow._steps.settings import NodeContext
from meshflow._util.awaitables import settled
from meshflow._util.json_values import snapshot
from meshflow._util.variables import Setting

if TYPE_CHECKING:
    from meshflow._replay.record import Record

T = TypeVar("T")

_stepping: ContextVar[Record | None] = ContextVar("meshflow ctx.step", default=None)


@attrs.define
class UserCode:
    """A Flow's function, a tool's or middleware, and the node in which it runs."""

    ctx: NodeContext
    caller: str
    fn: object

    @cached_property
    def code(self) -> Code:
        return Code(self.fn)

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.code, self.ctx.settings.deps)

    @cached_property
    def describer(self) -> StepDescriber:
        return StepDescriber(self.ctx.task, self.ctx.settings.deps)


class SavedUserCalls(UserCalls, abc.ABC):
    """Gives each call its identity. A subclass decides where the call is saved."""

    def __init__(self, record: Record, user: UserCode) -> None:
        super().__init__(user.caller)
        self._record = record
        self._user = user

    @abc.abstractmethod
    async def call(
        self,
        key: str | None,
        identity: Callable[[], Identity],
        work: Callable[[Record], Awaitable[T]],
    ) -> T: ...

    def run(self, key: str | None, asked: ChildRun, call: CallChild) -> Awaitable[Result[Any]]:
        kind, name, task, history, files, with_values = asked
        ctx = self._user.ctx

        def identity() -> Identity:
            # The caller's own task and history are left out, since meshflow may have worded them.
            known = len(ctx.history)
            extends = history is not None and history[:known] == ctx.history
            added = None if history is None else without_notes(history[known * extends :])
            inputs = {
                "task": task.split(ctx.task) if ctx.task else [task],
                "history": None if history is None else [extends, added],
                "files": None if files == ctx.files else files,
            }
            extras = [f"{len(history)} messages of history"] if history is not None else []
            extras += (f"the file {file.name!r}" for file in files if files != ctx.files)
            details = {"with": extras} if extras else {}
            return Identity(fingerprint(kind, name, **inputs), details, task)

        async def call_or_replay(record: Record) -> Result[Any]:
            ending, result = record.get("ending"), await call(record)
            if record.is_from_first_release:  # its code was given no notes, and may have used that
                result = attrs.evolve(result, transcript=without_notes(result.transcript))
            return result if ending is None else with_values(result, ending.get("values", []))

        return self.call(key, identity, call_or_replay)

    def step(
        self,
        key: str | None,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        until_closed: Callable[[Work[Any]], Awaitable[Any]],
    ) -> Awaitable[Any]:
        parts, unchanged = self._user.arguments.of(fn, args)
        text = self._user.describer.describe(name, without_ambient(parts[1:]))
        identity = Identity(fingerprint("step", name), {"arguments": [p[2] for p in parts]}, text)
        work = partial(_step, name, partial(fn, *args), unchanged)
        return until_closed(partial(self.call, key, lambda: identity, work))

    def ask(self, key: str | None, question: object) -> Awaitable[Any]:
        question = snapshot("a question", question)
        identity = Identity(
            fingerprint("ask", "ask", question=question),
            {},
            json.dumps(question, ensure_ascii=False),
        )
        return self.call(key, lambda: identity, partial(_ask, self._user.ctx, question))


def running_step_of(record: Record) -> Record | None:
    """Returns the step of `record` that is the caller. A resume would not repeat its calls."""
    step = _stepping.get()
    return step if step is not None and step.parent is record else None


async def _step(
    name: str, fn: Callable[[], object], arguments: Callable[[], Digests], record: Record
) -> Any:
    """`arguments` gives the digests of those that `fn` has left as they were."""
    await record.attempt.run.checkpoint(for_room=False)
    await endings.fail_again(record)
    if (saved := record.get("value")) is None:
        await record.before_effect(None)
        await record.begin_step()
        if record.number is not None:
            await record.attempt.commit()  # a holder that has been replaced learns of it here
            await record.attempt.run.raise_if_stopped()
        try:
            with Setting(_stepping, record if record.number else _stepping.get()):
                value = await settled(fn())
        except Exception as error:
            record.note_failure((), error)
            raise
        finally:
            record.add_details(arguments=arguments(), **{BEGAN_AT: record.began[""]})
        saved = {"value": snapshot(f"what the step {name} returns", value)}
        await record.save("value", saved)
    return copy.deepcopy(saved["value"])


async def _ask(ctx: NodeContext, question: object, record: Record) -> Any:
    if not record.can_pause:
        raise MeshflowError(
            f"{ctx.name} cannot ask, since the run cannot pause here: in a tool, middleware or a "
            "step, or while it is stopping"
        )
    return await ask(ctx, record, {"question": question}, "question", "value")
