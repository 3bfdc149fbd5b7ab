"""Streams a remote task's text, across broken connections and from servers that only poll."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import anyio

from meshflow._data.errors import MeshflowError
from meshflow._nodes.remote.client import Client, Failure
from meshflow._nodes.remote.task import RemoteTask
from meshflow._nodes.remote.wire import Event
from meshflow._util.timings import timings
from meshflow.models._base import Emit

MAX_FAILURES = 5
"""A task is read again after this many requests in a row have failed in a way that may pass."""
LONGEST_WAIT = 4


async def follow(client: Client, task: RemoteTask, emit: Emit) -> bool:
    """Send the task's whole text until it waits or ends. Returns false if the reply ends first."""
    task.show_from_start()
    failures = quiet = 0
    changes, since = task.changes, anyio.current_time()
    while True:
        if not await _show(task, emit):
            return False
        if not task.is_at_work:
            return True
        if task.changes != changes:
            changes, since, failures, quiet = task.changes, anyio.current_time(), 0, 1
        try:
            with anyio.CancelScope(deadline=since + timings.remote_stall):
                if not await read_event(client, task):
                    await anyio.sleep(_wait(quiet))
                    quiet += 1
                    await _subscribe(client, task)
                    failures = 0
                continue
        except Failure as failure:
            await client.close()
            if not failure.is_passing or (failures := failures + 1) > MAX_FAILURES:
                raise
            continue
        raise Failure(f"its task has had no news for {timings.remote_stall:g} s")


async def _show(task: RemoteTask, emit: Emit) -> bool:
    for report in task.reports():
        await emit.reasoning(report + "\n")
    if (text := task.news()) is None:
        try:
            await emit.reset(rewritten := MeshflowError("the remote agent has begun again"))
        except MeshflowError as error:
            if error is not rewritten:
                raise
            return False  # its reader cannot take text back, so the rest is another reply
        task.show_from_start()
        text = task.news()
    if text:
        await emit(text)
    return True


async def read_event(client: Client, task: RemoteTask) -> bool:
    """Returns whether the open response had another event."""
    if (event := await client.next_event()) is not None:
        _update(task, event)
    return event is not None


async def look_up(client: Client, task: RemoteTask) -> None:
    _update(task, await client.get(task.id))


async def _subscribe(client: Client, task: RemoteTask) -> None:
    await look_up(client, task)
    if task.is_at_work and client.streams:
        try:
            await client.subscribe(task.id)
            await read_event(client, task)
        except Failure as failure:  # it has ended meanwhile, or can only be polled
            if not failure.is_refusal:
                raise


async def retried(
    request: Callable[[], Awaitable[None]], *, tries: int = 3, has_effects: bool = False
) -> None:
    for number in range(1, tries):
        try:
            return await request()
        except Failure as failure:
            if not failure.is_passing or (has_effects and not failure.is_refusal):
                raise
        await anyio.sleep(_wait(number))
    return await request()


def _wait(number: int) -> float:
    return float(number and min(timings.remote_retry * 2 ** min(number - 1, 20), LONGEST_WAIT))


def _update(task: RemoteTask, event: Event) -> None:
    try:
        task.update(event)
    except ValueError as error:
        raise Failure(f"its response cannot be used: {error}") from None
