"""Calls from one event loop into another."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar, TypeVarTuple

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from meshflow._journal.database import finished

T = TypeVar("T")
Args = TypeVarTuple("Args")


@asynccontextmanager
async def asyncio_thread(name: str) -> AsyncIterator[BlockingPortal]:
    stack = ExitStack()
    portal = stack.enter_context(start_blocking_portal("asyncio", name=name))
    try:
        yield portal
    finally:
        with anyio.CancelScope(shield=True):
            await _in_thread(stack.close)


async def call(portal: BlockingPortal, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await `fn` in the portal's loop. A cancellation is passed on, but is not waited for."""
    # Both starting and cancelling block until that loop takes a turn, and it may be busy.
    future = await _in_thread(lambda: portal.start_task_soon(fn, *args))
    try:
        await finished(future)
    finally:
        if not future.done():
            with anyio.CancelScope(shield=True):
                await _in_thread(future.cancel)
    return future.result()


async def _in_thread(fn: Callable[[], T]) -> T:
    """With a limiter of its own, since the user's code may have used up the default one."""
    return await anyio.to_thread.run_sync(fn, limiter=anyio.CapacityLimiter(1))
