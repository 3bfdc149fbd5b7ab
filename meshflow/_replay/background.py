"""A helper task that lasts as long as some work, and changes nothing about how that work ends."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from meshflow._util.host import protected
from meshflow._util.task_group import TaskGroup

T = TypeVar("T")


@protected
async def with_background_task(
    helper: Callable[[], Awaitable[None]], work: Callable[[], Awaitable[T]]
) -> T:
    """Await `work` in this task, while `helper` runs in another. `helper` must not fail."""
    scope, error = anyio.CancelScope(), None
    async with TaskGroup() as tasks:
        tasks.start_soon(_help, scope, helper, name="meshflow journal")
        try:
            value = await work()
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = raised  # raised below, so that the group does not wrap it
        scope.cancel()
        tasks.cancel_scope.shield = True
    if error is not None:
        raise error
    return value


@protected
async def _help(scope: anyio.CancelScope, helper: Callable[[], Awaitable[None]]) -> None:
    with scope:
        await helper()
