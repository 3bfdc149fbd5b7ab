"""The `meshflow` command. Its flags and its output are public; its modules are not."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from meshflow._data.errors import describe
from meshflow.cli import _exits
from meshflow.cli._arguments import build_parser
from meshflow.cli._terminal import say
from meshflow.models._local.loading import is_loading

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    status: int
    try:
        arguments = build_parser().parse_args(argv)
        status = arguments.command(arguments)
    except _exits.UsageError as error:
        say(describe(error))
        status = _exits.USAGE
    except KeyboardInterrupt:
        status = _exits.INTERRUPTED
    if is_loading():
        # A load cannot be stopped, and an orderly exit would wait for it or crash beneath it.
        sys.stdout.flush()
        os._exit(status)
    return status
