"""Telling a model which tools to call, whatever the protocol. No I/O."""

from __future__ import annotations

from meshflow._data.errors import ModelError
from meshflow.models._base import Request
from meshflow.models._profiles import Quirk
from meshflow.models._wire.quirks import Quirks

REQUIRED = "required"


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


def choice_in_words(request: Request, quirks: Quirks) -> str:
    """What to tell a model that cannot be forced to call a tool, if this request would force it."""
    if request.tool_choice is None or Quirk.NO_FORCED_CHOICE not in quirks:
        return ""
    which = "one of your tools" if request.tool_choice == REQUIRED else request.tool_choice
    return f"Call {which} now, before you answer."
