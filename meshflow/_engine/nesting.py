"""Which runs the current task is inside.

A tool, a model or a flow may start a run of its own, and a context variable tells that run who
started it. A background task inherits the variable too and may outlive its starter, so each entry
is emptied when the run or tool call that it stands for ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio
import attrs

if TYPE_CHECKING:
    from meshflow._engine.run import Run


@attrs.define(eq=False)
class Caller:
    """A run, or one tool call of a run."""

    run: Run | None
    """`None` once it has ended."""
    is_tool_call: bool = False


_callers: ContextVar[tuple[Caller, ...]] = ContextVar("meshflow callers", default=())


def enclosing_runs() -> list[Run]:
    """The runs that the current task is inside, outermost first."""
    return [caller.run for caller in _callers.get() if caller.run is not None]


def enter_run(run: Run) -> Caller:
    """Mark the current task, and those that it starts, as inside `run`."""
    caller = Caller(run)
    _callers.set((*(each for each in _callers.get() if each.run is not None), caller))
    return caller


@contextmanager
def tool_call(run: Run) -> Iterator[None]:
    """For a task that makes one tool call. What it leaves running is then outside the run."""
    caller = Caller(run, is_tool_call=True)
    _callers.set((*(each for each in _callers.get() if each.run is not run), caller))
    try:
        yield
    finally:
        caller.run = None


def is_awaited_by(run: Run, main_task: int) -> bool:
    """Whether `run`, which encloses the current task, cannot end before that task goes on."""
    innermost = next(caller for caller in reversed(_callers.get()) if caller.run is not None)
    if innermost.is_tool_call or innermost.run is not run:
        return True
    parents = {task.id: task.parent_id for task in anyio.get_running_tasks()}
    task: int | None = anyio.get_current_task().id
    while task is not None and task != main_task:
        task = parents.pop(task, None)
    return task is not None
