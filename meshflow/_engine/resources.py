"""Connections that a run opens on first use and closes when it ends."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, cast

import anyio
import attrs

from meshflow._data.errors import MeshflowError, leaves
from meshflow._http.pool import Pool
from meshflow._util.host import protected
from meshflow._util.task_group import TaskGroup

T = TypeVar("T")

CLOSE_SECONDS = 10

_CLOSED = "the run has already closed its connections"


@attrs.define
class _Resource:
    scope: anyio.CancelScope = attrs.field(factory=anyio.CancelScope)
    settled: anyio.Event = attrs.field(factory=anyio.Event)
    is_open: bool = False
    value: Any = None
    error: BaseException | None = None


class Resources:
    """A resource that is a context manager has a task of its own, since its scopes must be left by
    the task that entered them, and the agent that asked first may finish long before the others.

    The pool has no scopes and only needs closing, so it is kept without the cost of a task.
    """

    def __init__(self, tasks: TaskGroup, on_error: Callable[[BaseException], None]) -> None:
        self._tasks = tasks
        self._on_error = on_error
        self._resources: dict[Hashable, _Resource] = {}
        self._pool: Pool | None = None
        self._closing = anyio.Event()

    @property
    def pool(self) -> Pool:
        if self._closing.is_set():
            raise MeshflowError(_CLOSED)
        self._pool = self._pool or Pool()
        return self._pool

    async def get(self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        if key not in self._resources:
            self._resources[key] = _Resource()
            self._tasks.start_soon(self._keep, key, open, name="meshflow resource")
        resource = self._resources[key]
        if not resource.settled.is_set():
            await resource.settled.wait()
        if not resource.is_open:
            await anyio.lowlevel.checkpoint()
            raise resource.error or MeshflowError(_CLOSED)
        return cast(T, resource.value)

    def close(self) -> None:
        """Tell the resources' tasks to end. The run's task group waits for them."""
        self._closing.set()
        for resource in self._resources.values():
            resource.scope.deadline = anyio.current_time() + (
                CLOSE_SECONDS if resource.is_open else 0
            )

    async def close_pool(self) -> None:
        if self._pool is not None:
            try:
                await self._pool.aclose()
            except BaseException as error:
                self._on_error(error)
                if isinstance(error, GeneratorExit):
                    raise

    @protected
    async def _keep(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[object]]
    ) -> None:
        resource = self._resources[key]
        try:
            with resource.scope:
                async with open() as resource.value:
                    # Shielded, because the cleanup of a cancelled user may still need it.
                    resource.scope.shield = resource.is_open = True
                    resource.settled.set()
                    await self._closing.wait()
        except Exception as error:
            if resource.is_open:
                self._on_error(error)
            resource.error = next(leaves(error))
        except BaseException as error:
            self._on_error(error)
            if isinstance(error, GeneratorExit):
                raise
        finally:
            resource.is_open = False
            resource.settled.set()
            del self._resources[key]  # whoever asks next tries again
