"""Keeping a host task alive on asyncio until it ends, or until its event loop is closed."""

from __future__ import annotations

import asyncio
import contextvars
import math
import warnings
import weakref
from contextlib import suppress
from functools import partial

LOOP_CLOSED = (
    "the event loop was closed before a meshflow run had ended, so the run was dropped and its "
    "on_end was not called; use asyncio.run(), or `async with stream`, or `await stream.aclose()`"
)


def keep(task: asyncio.Task[None]) -> None:
    # A loop holds its tasks weakly. It holds its timers strongly, and drops them when it is closed.
    timer = task.get_loop().call_later(math.inf, _Keeper(task), context=contextvars.Context())
    task.add_done_callback(partial(_cancel, weakref.ref(timer)))


def _cancel(timer: weakref.ref[asyncio.TimerHandle], _: object) -> None:
    if (pending := timer()) is not None:
        pending.cancel()


class _Keeper:
    """The callback of a timer that never fires."""

    __slots__ = ("_task",)

    def __init__(self, task: asyncio.Task[None]) -> None:
        self._task = task

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not self._task.done() and self._task.get_loop().is_closed():
            try:
                _drop(self._task)
            finally:
                warnings.warn(LOOP_CLOSED, RuntimeWarning, stacklevel=1)


def _drop(host: asyncio.Task[None]) -> None:
    """Let `host` and the tasks beneath it be garbage collected, with their sockets.

    This works around a leak in anyio 4.16, and can go once that is fixed: its table of tasks has
    weak keys, but each value refers to its key. So a task that never leaves its cancel scope is
    kept for ever, and there is no public way to remove it.
    """
    from anyio._backends._asyncio import _task_states

    children: dict[int | None, list[asyncio.Task[object]]] = {}
    for task in asyncio.all_tasks(host.get_loop()):
        if (state := _task_states.get(task)) is not None:
            children.setdefault(state.parent_id, []).append(task)
    tasks: list[asyncio.Task[object]] = [host]
    for task in tasks:
        tasks += children.get(id(task), ())
    for task in reversed(tasks):
        # Closed here, or the collector would run its cleanup inside some later event loop.
        with suppress(Exception):  # that cleanup needs the loop
            if (coroutine := task.get_coro()) is not None:
                coroutine.close()
        _task_states.pop(task, None)
