"""`meshflow serve` puts a node behind Hypercorn, and `meshflow worker` runs what that queues."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import signal
import socket
from typing import TYPE_CHECKING, Any

import anyio

from meshflow._data.errors import describe
from meshflow._util.extras import missing_extra
from meshflow._util.task_group import TaskGroup
from meshflow.cli import _exits, _hypercorn
from meshflow.cli._served_app import (
    GRACE_SECONDS,
    LOG_FORMAT,
    check_models,
    exit_if_stuck,
    served_app,
)
from meshflow.cli._terminal import say

if TYPE_CHECKING:
    from meshflow.serve import App


DEV_JOURNAL = "meshflow.db"


def serve(arguments: argparse.Namespace) -> int:
    host = arguments.host.strip().strip("[]").lower()
    flags = {"debug": arguments.debug, "owners_may_answer": arguments.approvals}
    return _serve_on(host, arguments, **flags)


def dev(arguments: argparse.Namespace) -> int:
    return _serve_on("127.0.0.1", arguments, dev_journal=DEV_JOURNAL, is_local=True, debug=True)


def _serve_on(host: str, arguments: argparse.Namespace, **flags: Any) -> int:
    token = os.environ.get("MESHFLOW_TOKEN", "").strip()
    with served_app(arguments, token=token, owner=arguments.owner, **flags) as app:
        _check(app, host)
        check_models(app)
        logging.basicConfig(format=LOG_FORMAT)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, arguments.port), family=family) as listener:
                anyio.run(_serve, app, listener, arguments.backend, backend=arguments.backend)
        except Exception as error:
            say(f"cannot serve: {describe(error)}")
            return _exits.FAILED
    return _exits.OK


def _check(app: App, host: str) -> None:
    from meshflow.serve._app import config_of
    from meshflow.serve._config import is_loopback

    if importlib.util.find_spec("hypercorn") is None:
        raise _exits.UsageError(missing_extra("hypercorn", "serve"))
    config = config_of(app)
    # An App that names its hosts means to be reached, and has `prepare` to know its callers.
    if not (config.token or is_loopback(host) or (config.prepare and config.allowed_hosts)):
        raise _exits.UsageError(
            f"others could reach {host!r}, so set MESHFLOW_TOKEN to a bearer token for them to send"
        )


async def _serve(app: App, listener: socket.socket, backend: str) -> None:
    from hypercorn.config import Config

    async def until_signalled() -> None:
        host, port = address
        say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        await anext(signals)
        watch.start_soon(exit_if_stuck, signals, name="meshflow exit")

    async def run_server() -> None:
        await server.serve(_without_lifespan(app), config, shutdown_trigger=until_signalled)

    address = listener.getsockname()[:2]
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = 1024
    config.graceful_timeout = 2 * GRACE_SECONDS  # ours comes first
    config.errorlog = logging.getLogger("hypercorn.error")
    server = importlib.import_module(f"hypercorn.{backend}")
    _hypercorn.mend_http2()
    if backend == "trio":
        _hypercorn.isolate_connections()
    # The lifespan is entered here so that a failure to start is one line, not a traceback.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with TaskGroup() as watch:
            # Hypercorn gets a task of its own, since Python 3.11's `asyncio.TaskGroup` leaves its
            # task marked as cancelled. That can go with support for 3.11.
            async with app.lifespan(), TaskGroup() as tasks:
                tasks.start_soon(run_server, name="hypercorn")
            watch.cancel_scope.cancel()


def _without_lifespan(app: App) -> object:
    from starlette.routing import Mount, Router

    return Router([Mount("", app)])


def worker(arguments: argparse.Namespace) -> int:
    with served_app(arguments, max_runs=arguments.max_runs) as app:
        from meshflow.serve._app import config_of

        if config_of(app).queue is None:
            raise _exits.UsageError("a worker needs --temporal ADDRESS, or an App with a queue")
        check_models(app)
        logging.basicConfig(format=LOG_FORMAT)
        try:
            anyio.run(_work, app, backend=arguments.backend)
        except Exception as error:
            say(f"cannot work: {describe(error)}")
            return _exits.FAILED
    return _exits.OK


async def _work(app: App) -> None:
    from meshflow.serve._app import config_of, work

    async def until_signalled() -> None:
        config = config_of(app)
        say(f"working on {config.node.name}, {config.max_runs} at once, from {config.queue!r}")
        await anext(signals)
        watch.start_soon(exit_if_stuck, signals, name="meshflow exit")

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with TaskGroup() as watch:
            await work(app, until_signalled)
            watch.cancel_scope.cancel()
