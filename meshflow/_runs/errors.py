"""What the service refuses, and how it logs what has failed."""

from __future__ import annotations

import logging
import traceback

from meshflow._data.errors import leaves

logger = logging.getLogger("meshflow.serve")

NO_SUCH_RUN = "there is no such run"
NOBODY_MAY_ANSWER = "nobody may answer: the server needs --approvals or may_answer="
SHUTTING_DOWN = "the server is shutting down"
TAKES_NO_MESSAGES = "the run was not started by a server that takes messages for it"


def not_enabled(feature: str) -> str:
    if feature == "debug":
        return "the server needs App(debug=True) or --debug for this"
    return f'the server needs App(enable=["{feature}"]) or --enable {feature} for this'


class Refusal(Exception):
    """The service will not do what a client asks. The message is fit for that client."""


class InvalidInput(Refusal):
    """A job lacks something, or an answer does not fit its call."""


class InvalidPosition(Refusal):
    """The run has no event with that id."""


class UnknownRun(Refusal):
    def __init__(self) -> None:
        super().__init__(NO_SUCH_RUN)


class UnknownThread(Refusal):
    def __init__(self) -> None:
        super().__init__("there is no such thread")


class Conflict(Refusal):
    """The run is not in a state for this."""


class Busy(Refusal):
    """The replica is at one of its limits."""


class ShuttingDown(Refusal):
    def __init__(self) -> None:
        super().__init__(SHUTTING_DOWN)


def log_failure(what: str, error: BaseException) -> None:
    """Log the message as a repr, since it may hold a model's newlines and escape sequences.

    The exception's own repr will not do: that of a `UnicodeDecodeError` holds a whole file.
    """
    causes = ", ".join(f"{type(leaf).__name__}({str(leaf)!r})" for leaf in leaves(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed: %s\n%s", what, causes, frames.rstrip())
