"""What the built-in middleware has in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import attrs

from meshflow.models import Emit, Reply, Request

Proceed = Callable[[Request, Emit], Awaitable[Reply]]

MAX_HELD = 4096
"""How many characters may be held back, beyond those that a middleware's own setting asks for."""


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def without_reasoning(reply: Reply) -> Reply:
    """`reply` without its opaque data, which may hold text that a guard has kept from readers.

    A reply with tool calls keeps it, since providers demand its signed reasoning back.
    """
    return reply if reply.tool_calls else attrs.evolve(reply, opaque={})
