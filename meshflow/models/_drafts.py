"""How the pieces of a call's arguments, searches and citations get from a meter to readers.

They go beside the `Emit` protocol, since a sixth member would pass round users' filters. Only
meshflow's own `Emit`s hand a `DraftReader` on, and behind any other there is none.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import attrs

from meshflow._data.citations import Citation
from meshflow._data.searches import Search


@attrs.frozen(eq=False)
class Draft:
    """A tool call that the model is still writing. Its `id` is the provider's, and may be empty."""

    name: str
    id: str


class DraftReader(Protocol):
    def open(self, draft: Draft) -> Callable[[str], Coroutine[Any, Any, None]]:
        """Returns what takes each piece of the call's arguments."""

    async def report(self, found: Search | Citation) -> None:
        """A search has begun or ended, or the text of a citation is out."""

    def abandon(self) -> None:
        """The request has failed, so its calls will not be made."""


class CarriesDrafts:
    drafts: DraftReader | None = None


def drafts_of(emit: object) -> DraftReader | None:
    return emit.drafts if isinstance(emit, CarriesDrafts) else None
