"""The worker threads that plain functions run in.

Tools have limiters of their own, each as large as anyio's default one. That one also serves DNS
lookups and the user's `on_end`, which busy tools must not hold up.

There is one limiter for each level of nesting. A tool that runs an agent from its thread keeps its
place meanwhile, so that agent's tools would deadlock if they had to wait for the same places.
"""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from meshflow._data.errors import ToolError
from meshflow._util.host import current_loop

_level: ContextVar[int] = ContextVar("meshflow tool threads above this task", default=0)
_pools: RunVar[dict[int, _Pool]] = RunVar("meshflow tool threads")


class _Pool:
    """The places of one level, on one event loop."""

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(1)
        self._abandoned: set[object] = set()
        self._waiting: dict[anyio.CancelScope, float] = {}

    async def acquire(self, token: object, timeout: float) -> None:
        """`timeout` applies only while abandoned threads, which may never end, fill the pool."""
        size = anyio.to_thread.current_default_thread_limiter().total_tokens
        self._limiter.total_tokens = size
        with anyio.move_on_after(timeout if self._is_stuck else math.inf) as scope:
            self._waiting[scope] = timeout
            try:
                return await self._limiter.acquire_on_behalf_of(token)
            finally:
                del self._waiting[scope]
        raise ToolError(
            f"timed out after {timeout:g} s before it started: "
            f"all {size} threads are still busy with calls that were given up"
        )

    def abandon(self, token: object) -> None:
        self._abandoned.add(token)
        if self._is_stuck:
            for scope, timeout in self._waiting.items():
                scope.deadline = anyio.current_time() + timeout

    def release(self, token: object) -> None:
        if self._is_stuck:
            for scope in self._waiting:
                scope.deadline = math.inf
        self._abandoned.discard(token)
        self._limiter.release_on_behalf_of(token)

    @property
    def _is_stuck(self) -> bool:
        return len(self._abandoned) >= self._limiter.total_tokens


class WorkerThread:
    """A place for one call. It is taken on entry, and kept until the call's thread has ended."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._level = _level.get()
        if (pools := _pools.get(None)) is None:
            _pools.set(pools := {})
        self._pool = pools.get(self._level) or pools.setdefault(self._level, _Pool())
        self._token = object()
        self._call_soon = current_loop().call_soon
        self._result: object = None
        self._lock = threading.Lock()
        self._is_running = self._is_left = False

    async def __aenter__(self) -> Self:
        await self._pool.acquire(self._token, self._timeout)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._leave()

    async def call(self, fn: Callable[[], object], *, abandon_on_cancel: bool) -> object:
        """Call `fn` in a thread. If it returns an awaitable, await that here, holding no thread."""
        unlimited = anyio.CapacityLimiter(1)  # this call has its place already
        try:
            await anyio.to_thread.run_sync(
                self._work, fn, abandon_on_cancel=abandon_on_cancel, limiter=unlimited
            )
        except BaseException:
            self._leave()
            _close(self._result)
            raise
        self._leave()
        return await self._result if inspect.isawaitable(self._result) else self._result

    def _work(self, fn: Callable[[], object]) -> None:
        with self._lock:
            if self._is_left:
                return
            self._is_running = True
        _level.set(self._level + 1)
        try:
            self._result = fn()  # not returned, since trio refuses a thread's coroutine
        finally:
            with self._lock:
                self._is_running = False
                if self._is_left:
                    _close(self._result)
                    self._call_soon(lambda: self._pool.release(self._token))

    def _leave(self) -> None:
        with self._lock:
            if self._is_left:
                return
            self._is_left, is_running = True, self._is_running
        (self._pool.abandon if is_running else self._pool.release)(self._token)


def _close(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()  # or it would warn that it was never awaited
