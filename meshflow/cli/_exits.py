"""The command's exit statuses."""

OK = 0
FAILED = 1
USAGE = 2
# As a shell reports a death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class UsageError(Exception):
    """The command line asks for something that cannot be done."""
