"""The caller's end of a run: who owns its task group, and what leaving does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._engine.failures import find_interrupt
from meshflow._engine.run import Run
from meshflow._util.host import protected
from meshflow._util.task_group import TaskGroup

LEFT = "the reader left"
NONE_ITEM = object()
"""What a `convert` returns to yield `None`, since `None` itself skips the chunk."""


class Reader:
    """Shared by a Stream and all that are mapped from it. Dropping it cancels the run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._block: TaskGroup | None = None

    def __del__(self) -> None:
        run = self.run
        if run.started and (run.result is None or run.interrupt is not None):
            run.cancel(LEFT)
            run.loop.call_soon(run.interrupt_settled.set)

    def abandon(self) -> None:
        """A loop over the stream has ended. Called from a finalizer."""
        if self.run.started and self._block is None:
            self.run.cancel(LEFT)

    @protected
    async def read(self, convert: Callable[[StreamChunk], Any] | None) -> Any:
        """The next chunk that `convert` does not turn into `None`."""
        run = self.run
        buffer = run.buffer
        if not run.started and run.result is None:
            run.start()
            run.loop.spawn_host(run)
        try:
            while True:
                if run.interrupt is not None and self._block is None:
                    await self.close()
                if (wait := buffer.reader_wait()) is not None:
                    await wait
                await buffer.checkpoint_if_cancelled()
                if buffer.unread:
                    chunk = buffer.take()
                    if convert is None:
                        return chunk
                    if (item := convert(chunk)) is not None:
                        return None if item is NONE_ITEM else item
                elif buffer.closed:
                    break
        except GeneratorExit:
            raise
        except BaseException:
            if self._block is None:
                await self.close()
            raise
        raise StopAsyncIteration

    @protected
    def read_ready(self, convert: Callable[[StreamChunk], Any] | None) -> Iterator[Any]:
        """All that `read` would give without waiting. For the scoped form only."""
        buffer = self.run.buffer
        for _ in range(buffer.unread):
            chunk = buffer.take()
            if (item := chunk if convert is None else convert(chunk)) is not None:
                yield None if item is NONE_ITEM else item

    @protected
    async def close(self) -> None:
        run = self.run
        if not run.started:
            run.close_unstarted()
        elif run.result is None:
            run.stop(LEFT)
            await run.join()
        if self._block is None:
            self._raise_interrupt()

    def _raise_interrupt(self) -> None:
        run = self.run
        if run.interrupt is not None and run.result is not None:
            interrupt, run.interrupt = run.interrupt, None
            if run.started:
                run.interrupt_settled.set()
            raise interrupt

    # The scoped form

    @protected
    async def enter(self) -> None:
        if self.run.started or self.run.result is not None:
            raise RuntimeError("this stream has already been started or closed; make a new one")
        self.run.start()
        self._block = await TaskGroup().__aenter__()
        self._block.start_soon(_host_in_block, self.run, self._block, name="meshflow host")

    @protected
    async def exit(self) -> None:
        run, block = self.run, self._block
        assert block is not None
        if run.result is None:
            run.stop(LEFT)
        # The group is not told of the caller's exception, so it cannot wrap it; and it is
        # shielded, so that a cancelled scope further out cannot replace it.
        block.cancel_scope.shield = True
        try:
            await block.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            run.interrupt = run.interrupt or find_interrupt(group) or group
        finally:
            self._block = None
            run.close_unstarted()  # if asyncio cancelled the task before its first step
            self._raise_interrupt()


@protected
async def _host_in_block(run: Run, block: TaskGroup) -> None:
    # Whatever cancels this task from outside cancels the caller as well, who raises it.
    with suppress(run.loop.cancelled):
        await run.main()
    if run.interrupt is not None:
        block.cancel_scope.cancel()
