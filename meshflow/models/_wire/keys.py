"""Showing a model aliases for those keys of its tools that a provider would refuse.

Only the provider sees them. Approvers, middleware, chunks and messages have a tool's own keys.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TypeVar

import attrs

from meshflow._data.messages import Message, ToolSpec
from meshflow._util.schemas.key_aliases import with_aliases, with_keys_renamed
from meshflow.models._base import Reply, Request

Caller = TypeVar("Caller", Message, Reply)

_accepted = weakref.WeakValueDictionary[int, ToolSpec]()
"""By `id`, the tools that need no aliases, so that no later request reads their schemas."""


def with_accepted_keys(request: Request) -> tuple[Request, dict[str, dict[str, str]]]:
    """Returns `request` with aliases, and by tool the key that each stands for.

    Every protocol needs this, since a gateway may pass a request on to Claude.
    """
    tools, there, back = list(request.tools), {}, {}
    for position, tool in enumerate(request.tools):
        if id(tool) in _accepted:
            continue
        parameters, aliases = with_aliases(tool.parameters)
        if aliases:
            tools[position] = attrs.evolve(tool, parameters=parameters)
            there[tool.name] = aliases
            back[tool.name] = {alias: key for key, alias in aliases.items()}
        else:
            _accepted[id(tool)] = tool
    if not there:
        return request, back
    messages = tuple(renamed(message, there) for message in request.messages)
    return attrs.evolve(request, messages=messages, tools=tuple(tools)), back


def renamed(caller: Caller, names: Mapping[str, Mapping[str, str]]) -> Caller:
    """`names` has the new name of each key, by tool."""
    calls = [
        attrs.evolve(call, arguments=with_keys_renamed(call.arguments, names[call.name]))
        if call.name in names
        else call
        for call in caller.tool_calls
    ]
    return attrs.evolve(caller, tool_calls=calls) if calls else caller
