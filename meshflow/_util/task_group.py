"""anyio's task group, with one workaround."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Self, TypeVarTuple

import anyio

Args = TypeVarTuple("Args")


class TaskGroup:
    """Works around a fault in anyio 4.16, and can go once that is fixed.

    When asyncio's shutdown cancels a task before its first step, anyio drops the coroutine, which
    then warns that it was never awaited. This group closes such coroutines.
    """

    def __init__(self) -> None:
        self._group = anyio.create_task_group()
        self._coroutines: list[Coroutine[Any, Any, object]] = []
        self._sweep_at = 64

    @property
    def cancel_scope(self) -> anyio.CancelScope:
        return self._group.cancel_scope

    def start_soon(
        self, fn: Callable[[*Args], Coroutine[Any, Any, object]], *args: *Args, name: str
    ) -> None:
        def begin() -> Coroutine[Any, Any, object]:
            self._coroutines.append(fn(*args))
            return self._coroutines[-1]

        if len(self._coroutines) >= self._sweep_at:  # a server's group lasts as long as it does
            self._coroutines = [
                each for each in self._coroutines if getattr(each, "cr_frame", None)
            ]
            self._sweep_at = 2 * len(self._coroutines) + 64
        self._group.start_soon(begin, name=name)

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return await self._group.__aexit__(exc_type, error, traceback)
        finally:
            while self._coroutines:
                self._coroutines.pop().close()
