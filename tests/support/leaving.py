"""Every way of leaving a stream.

Each is `async def leave(open_stream, count, scoped)`: it reads `count` chunks and goes. It returns
what it read, and the stream if it still holds it.
"""

import asyncio
from contextlib import nullcontext

import anyio
import pytest

from meshflow import StreamChunk


class Mistake(Exception):
    pass


def form(stream, scoped):
    return stream if scoped else nullcontext(stream)


async def read(stream, scoped, count, seen, then):
    """Call `then` inside the loop at chunk number `count`. A true result breaks."""
    async with form(stream, scoped):
        async for chunk in stream:
            seen.append(chunk)
            if len(seen) == count and await then():
                break


async def stop():
    return True


async def break_and_drop(open_stream, count, scoped):
    seen = []
    await read(open_stream(), scoped, count, seen, stop)
    return seen, None


async def break_and_hold(open_stream, count, scoped):
    seen, stream = [], open_stream()
    await read(stream, scoped, count, seen, stop)
    return seen, stream


async def raise_in_loop(open_stream, count, scoped):
    async def fail():
        raise Mistake

    seen, stream = [], open_stream()
    with pytest.raises(Mistake):
        await read(stream, scoped, count, seen, fail)
    return seen, stream


async def call_cancel(open_stream, count, scoped):
    async def cancel():
        stream.cancel()

    seen, stream = [], open_stream()
    await read(stream, scoped, count, seen, cancel)
    assert stream.result is not None
    assert all(item.is_done for item in seen[-1:] if isinstance(item, StreamChunk))
    return seen, stream


async def call_aclose(open_stream, count, scoped):
    async def close():
        await stream.aclose()
        assert stream.result is not None
        return True

    seen, stream = [], open_stream()
    await read(stream, scoped, count, seen, close)
    return seen, stream


async def cancel_scope(open_stream, count, scoped):
    async def cancel():
        scope.cancel()

    seen, stream = [], open_stream()
    with anyio.CancelScope() as scope:
        await read(stream, scoped, count, seen, cancel)
    assert scope.cancelled_caught
    assert len(seen) == count
    assert stream.result is not None
    return seen, stream


async def stall_then_cancel(open_stream, count, scoped):
    async def stall():
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        await anyio.sleep_forever()

    seen, stream = [], open_stream()
    with anyio.CancelScope() as scope:
        await read(stream, scoped, count, seen, stall)
    return seen, stream


async def asyncio_timeout(open_stream, count, scoped):
    async def expire():
        timeout.reschedule(0)

    seen, stream = [], open_stream()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await read(stream, scoped, count, seen, expire)
    assert stream.result is not None
    return seen, stream


async def task_cancel(open_stream, count, scoped, times=1):
    def cancel(times):
        task.cancel()
        if times > 1:
            asyncio.get_running_loop().call_soon(cancel, times - 1)

    async def schedule():
        asyncio.get_running_loop().call_soon(cancel, times)

    seen, stream = [], open_stream()
    task = asyncio.create_task(read(stream, scoped, count, seen, schedule))
    await asyncio.wait([task])
    assert task.cancelled()
    assert stream.result is not None
    return seen, stream


async def task_cancel_twice(open_stream, count, scoped):
    return await task_cancel(open_stream, count, scoped, times=2)


async def task_cancel_every_tick(open_stream, count, scoped):
    return await task_cancel(open_stream, count, scoped, times=30)


PORTABLE = [
    break_and_drop,
    break_and_hold,
    raise_in_loop,
    call_cancel,
    call_aclose,
    cancel_scope,
    stall_then_cancel,
]
ASYNCIO_ONLY = [asyncio_timeout, task_cancel, task_cancel_twice, task_cancel_every_tick]
WAYS = [
    pytest.param(backend, way, id=f"{backend}-{way.__name__}")
    for backend, ways in [("asyncio", PORTABLE + ASYNCIO_ONLY), ("trio", PORTABLE)]
    for way in ways
]
