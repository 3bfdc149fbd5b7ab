"""`meshflow mcp` serves a node to the MCP host that has started it, on stdin and stdout."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, TextIO

import anyio

from meshflow._data.errors import describe
from meshflow._util.task_group import TaskGroup
from meshflow.cli import _exits
from meshflow.cli._served_app import LOG_FORMAT, check_models, exit_if_stuck, served_app
from meshflow.cli._terminal import say

if TYPE_CHECKING:
    from meshflow.serve import App


def mcp(arguments: argparse.Namespace) -> int:
    # From the import of the target to the last exit handler, whatever is printed goes to stderr.
    with open(os.dup(1), "w", encoding="utf-8", newline="\n") as protocol:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        with served_app(arguments, is_local=True, debug=arguments.debug) as app:
            check_models(app)
            logging.basicConfig(format=LOG_FORMAT)
            try:
                anyio.run(_serve, app, protocol, backend=arguments.backend)
            except Exception as error:
                say(f"cannot serve: {describe(error)}")
                return _exits.FAILED
    return _exits.OK


async def _serve(app: App, protocol: TextIO) -> None:
    from meshflow.serve._app import serve_mcp

    async def speak() -> None:
        await begun.wait()
        await serve_mcp(app, protocol)
        is_over.set()

    async def until_signalled() -> None:
        await anext(signals)
        signalled.set()
        is_over.set()
        await exit_if_stuck(signals)

    begun, is_over, signalled = anyio.Event(), anyio.Event(), anyio.Event()
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with TaskGroup() as tasks:
            tasks.start_soon(speak, name="meshflow mcp")
            tasks.start_soon(until_signalled, name="meshflow exit")
            async with app.lifespan():
                begun.set()
                await is_over.wait()
            if signalled.is_set():  # the thread that reads stdin cannot be stopped
                os._exit(_exits.OK)
            tasks.cancel_scope.cancel()
