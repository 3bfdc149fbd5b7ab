"""An MCP server as a subprocess on POSIX: one JSON message a line, and a process group to end.

The `stdio_client` of mcp 2.4 signals the group only if the server itself fails to exit, so a
helper process survives a server that exits properly. It also notices a death only by the end of
stdout, which a helper may hold open. It does not expose the process, so neither can be fixed from
outside. This module can go once the SDK has fixed both.
"""

from __future__ import annotations

import json
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.client import stdio
from mcp.shared.message import SessionMessage

from meshflow._util.surrogates import fix_surrogates
from meshflow._util.task_group import TaskGroup

MAX_LINE_BYTES = 256 * 2**20
# For messages that are already on their way, in either direction, when one side ends.
FLUSH_SECONDS = 0.25
POLL_SECONDS = 0.01

logger = logging.getLogger("meshflow.tools.mcp")

_PIPE_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


@asynccontextmanager
async def open_process(
    parameters: stdio.StdioServerParameters, on_gone: Callable[[], None]
) -> AsyncIterator[tuple[Any, Any]]:
    """Yields the two streams that the SDK's client needs. Calls `on_gone` if the server ends."""
    process = await anyio.open_process(
        [parameters.command, *parameters.args],
        env=stdio.get_default_environment() | (parameters.env or {}),
        cwd=parameters.cwd,
        stderr=None,
        start_new_session=True,
    )
    server = _Server(process, on_gone)
    async with TaskGroup() as tasks:
        for job in (server.read, server.write, server.watch):
            tasks.start_soon(job, name="meshflow MCP process")
        try:
            yield server.incoming, server.outgoing
        finally:
            with anyio.CancelScope(shield=True):
                await server.stop()
            tasks.cancel_scope.cancel()


class _Server:
    def __init__(self, process: Process, on_gone: Callable[[], None]) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout
        self._to_client, self.incoming = anyio.create_memory_object_stream[SessionMessage]()
        self.outgoing, self._from_client = anyio.create_memory_object_stream[SessionMessage]()
        self._all_read, self._all_written = anyio.Event(), anyio.Event()
        self._on_gone = on_gone
        self._group_has_ended = False

    async def read(self) -> None:
        lines = BufferedByteReceiveStream(self._stdout)
        with (
            self._to_client,
            suppress(*_PIPE_ERRORS, anyio.IncompleteRead, anyio.DelimiterNotFound),
        ):
            while True:
                message = _parse(await lines.receive_until(b"\n", MAX_LINE_BYTES))
                # Once the client has gone, read on: a server that cannot write cannot exit.
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    if message is not None:
                        await self._to_client.send(message)
        self._all_read.set()
        self._on_gone()

    async def write(self) -> None:
        try:
            async for each in self._from_client:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await self._stdin.send(f"{line}\n".encode())
        except _PIPE_ERRORS:
            self._to_client.close()  # no answer will come
        finally:
            self._from_client.close()
            self._all_written.set()

    async def watch(self) -> None:
        """Tell the client of the server's death, whoever still holds its stdout."""
        await self._process.wait()
        self._on_gone()
        with anyio.move_on_after(FLUSH_SECONDS):
            await self._all_read.wait()
        self._to_client.close()
        await self._end_group()

    async def stop(self) -> None:
        self.incoming.close()
        self.outgoing.close()
        with anyio.move_on_after(FLUSH_SECONDS):
            await self._all_written.wait()
        with suppress(*_PIPE_ERRORS):
            await self._stdin.aclose()
        with anyio.move_on_after(stdio.PROCESS_TERMINATION_TIMEOUT):
            await self._process.wait()
        await self._end_group()
        with anyio.move_on_after(stdio.FORCE_KILL_TIMEOUT):
            await self._process.wait()
        if self._process.returncode is not None:  # else it is not ours to kill, as under sudo
            await self._process.aclose()
        self._to_client.close()
        self._from_client.close()

    async def _end_group(self) -> None:
        # A helper that has died stays in the group until init reaps it, so the waits are limited.
        for number, seconds in (
            (signal.SIGTERM, stdio.FORCE_KILL_TIMEOUT),
            (signal.SIGKILL, FLUSH_SECONDS),
        ):
            self._signal_group(number)
            with anyio.move_on_after(seconds):
                while self._signal_group(0):  # noqa: ASYNC110 - a group cannot be waited for
                    await anyio.sleep(POLL_SECONDS)
        self._group_has_ended = True

    def _signal_group(self, number: int) -> bool:
        """Returns whether the group still exists. Once it is gone, its id may be another's."""
        if not self._group_has_ended:
            try:
                os.killpg(self._process.pid, number)
            except (ProcessLookupError, PermissionError):
                self._group_has_ended = True
        return not self._group_has_ended


def _parse(line: bytes) -> SessionMessage | None:
    try:
        data = json.loads(line.decode(errors="replace"))
        if b"\\ud" in line.lower():  # perhaps half a surrogate pair, which the SDK cannot take
            data = json.loads(fix_surrogates(json.dumps(data, ensure_ascii=False)))
        return SessionMessage(types.jsonrpc_message_adapter.validate_python(data, by_name=False))
    except (ValueError, RecursionError):
        # The line itself is not logged, since it may hold a key.
        logger.warning("an MCP server wrote a line that is not JSON-RPC to its stdout")
        return None
