"""Where a node stands in its run's tree. Teams, chats and flows send no chunks of their own."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from meshflow._engine.call import Call

_NUMBERED = re.compile(r"(?:member|task|call|run) (\d+)")


def placement(call: Call) -> dict[str, Any]:
    """For a detailed run's start chunk. `groups` are those inside its parent, outermost first."""
    groups = [
        {"name": each.name, "kind": each.kind, **_place(each)}
        for each in _up_to_open_node(call)
        if each.kind not in ("", "agent")
    ]
    return {**_place(call), "groups": groups[::-1]}


def _up_to_open_node(call: Call) -> Iterator[Call]:
    """The calls above `call`. The last is the one that opened its parent node, or the root."""
    above = call.parent
    while above is not None:
        yield above
        if above.parent is None or above.node_id != above.parent.node_id:
            return
        above = above.parent


def _place(call: Call) -> dict[str, Any]:
    """`place` is the same in every attempt. As a hash it is short, and quotes no Flow's key."""
    place = hashlib.blake2b(ascii(call.address).encode(), digest_size=8).hexdigest()
    own_keys = call.address[len(call.parent.address) :] if call.parent else ()
    numbered = filter(None, map(_NUMBERED.fullmatch, own_keys))
    return {"place": place, "position": next((int(match[1]) for match in numbered), 0)}
