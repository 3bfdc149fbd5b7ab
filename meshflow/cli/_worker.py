"""`meshflow worker`: runs the background runs that replicas have handed to Temporal."""

from __future__ import annotations

import argparse
import logging
import signal
from typing import TYPE_CHECKING

import anyio

from meshflow._data.errors import describe
from meshflow._util.task_group import TaskGroup
from meshflow.cli import _exits
from meshflow.cli._served_app import LOG_FORMAT, check_models, exit_if_stuck, served_app
from meshflow.cli._terminal import say

if TYPE_CHECKING:
    from meshflow.serve import App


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
