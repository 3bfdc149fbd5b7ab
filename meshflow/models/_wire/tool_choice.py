"""Telling a model which tools to call, whatever the protocol. No I/O."""

from __future__ import annotations

import re

from meshflow._data.errors import ModelError
from meshflow.models._base import Request
from meshflow.models._profiles import Quirk
from meshflow.models._wire.quirks import Quirks

REQUIRED = "required"

_REFUSED = re.compile(
    r"(not support|unsupported|may not be enabled).{0,40}tool.choice"
    r"|tool.choice.{0,60}(not support|incompatible)",
    re.IGNORECASE,
)


def check_choice(request: Request, model: str) -> None:
    choice, names = request.tool_choice, [tool.name for tool in request.tools]
    if choice is not None and not (names and choice in (REQUIRED, *names)):
        raise ModelError(
            f"model {model!r} cannot be given tool_choice={choice!r}: "
            f"the request's tools are: {', '.join(names) or 'none'}"
        )


def asks_for_one_call(request: Request, quirks: Quirks) -> bool:
    """Whether to send the field that turns off parallel tool calls.

    Servers refuse it in a request without tools. Leaving it out is safe, since the agent then runs
    the calls in order itself.
    """
    is_wanted = bool(request.tools) and not request.parallel_tools
    return is_wanted and Quirk.NO_PARALLEL_FIELD not in quirks


def advice_on_choice(cause: str) -> str:
    """What to add to the error of a server that refuses `tool_choice`.

    The request is not retried without the field, since the model could then skip the call.
    """
    if not _REFUSED.search(cause):
        return ""
    return " (leave out tool_choice; some models take it if their thinking is off)"
