"""The command's exit statuses."""

import os
import sys

OK = 0
FAILED = 1
USAGE = 2
PAUSED = 3
# As a shell reports a death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def discard_output() -> None:
    """After a write has failed. Python flushes stdout once more as it exits, which would too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
