"""The command's exit statuses."""

import os
import sys

from meshflow._data.errors import describe
from meshflow.cli._terminal import say

OK = 0
FAILED = 1
USAGE = 2
PAUSED = 3
# As a shell reports a death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def after_failed_write(error: OSError, *, if_pipe_closed: int = PIPE_CLOSED) -> int:
    """Give up on stdout, and return the exit status."""
    # Python flushes it once more as it exits, which would fail too.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        return if_pipe_closed
    say(f"cannot write the output: {describe(error)}")
    return FAILED
