"""`meshflow serve`: the user's node behind Hypercorn."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import anyio

from meshflow._data.errors import describe
from meshflow._util.extras import needing_extra
from meshflow._util.task_group import TaskGroup
from meshflow.cli import _exits
from meshflow.cli._target import load_target
from meshflow.cli._terminal import say

if TYPE_CHECKING:
    from meshflow.serve import App

# Longer than `on_end` may take, and shorter than the 30 seconds that Kubernetes allows.
GRACE_SECONDS = 20


def serve(arguments: argparse.Namespace) -> int:
    host = arguments.host.strip().strip("[]").lower()
    try:
        app = _build(arguments, host)
    except (ImportError, ValueError) as error:
        raise _exits.UsageError(describe(error)) from error
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, arguments.port), family=family) as listener:
            anyio.run(_serve, app, listener, arguments.backend, backend=arguments.backend)
    except Exception as error:
        say(f"cannot serve: {describe(error)}")
        return _exits.FAILED
    return _exits.OK


def _build(arguments: argparse.Namespace, host: str) -> App:
    from meshflow.serve import App
    from meshflow.serve._web.access import is_loopback

    with needing_extra("serve"):
        importlib.import_module("hypercorn")
    token = os.environ.get("MESHFLOW_TOKEN", "").strip() or None
    if token is None and not is_loopback(host):
        raise ValueError(
            f"others could reach {host!r}, so set MESHFLOW_TOKEN to a bearer token for them to send"
        )
    store = None
    if arguments.redis is not None:
        from meshflow.serve.redis import RedisStore

        store = RedisStore(arguments.redis)
    return App(load_target(arguments.target), store=store, token=token)


async def _serve(app: App, listener: socket.socket, backend: str) -> None:
    from hypercorn.config import Config

    async def until_signalled() -> None:
        host, port = address
        say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        await anext(signals)
        watch.start_soon(_exit_if_stuck, signals, name="meshflow exit")

    async def run_server() -> None:
        await server.serve(_without_lifespan(app), config, shutdown_trigger=until_signalled)

    address = listener.getsockname()[:2]
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = 1024
    config.graceful_timeout = 2 * GRACE_SECONDS  # ours comes first
    config.errorlog = logging.getLogger("hypercorn.error")
    server = importlib.import_module(f"hypercorn.{backend}")
    # The lifespan is entered here so that a failure to start is one line, not a traceback.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with TaskGroup() as watch:
            # In a task of its own, since on Python 3.11 it leaves its task marked as cancelled.
            async with app.lifespan(), TaskGroup() as tasks:
                tasks.start_soon(run_server, name="hypercorn")
            watch.cancel_scope.cancel()


async def _exit_if_stuck(signals: AsyncIterator[signal.Signals]) -> None:
    """Neither a write to a stalled client nor a tool's thread can always be cancelled."""
    with anyio.move_on_after(GRACE_SECONDS):
        await anext(signals)
    say("exiting without waiting any longer")
    os._exit(_exits.FAILED)


def _without_lifespan(app: App) -> object:
    from starlette.routing import Mount, Router

    return Router([Mount("", app)])
