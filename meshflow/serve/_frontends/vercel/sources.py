"""A run's citations as the AI SDK's sources. No I/O."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import Citation, shifted
from meshflow.serve._frontends.conversation import links_in


class Sources:
    """A client cannot remove a source, so citations are held until their reply stands.

    The client's message has a source for each of `known` from an earlier response.
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        self.held: dict[int, list[Citation]] = {}
        """By node, with offsets into all that node's text."""
        self._sent = set(known)

    def hold(self, chunk: StreamChunk) -> None:
        cited = shifted(links_in(chunk), chunk.metadata.get("offset", 0))
        self.held.setdefault(chunk.node_id, []).extend(cited)

    def parts(self, citations: Iterable[Citation]) -> Iterator[dict[str, Any]]:
        """Returns a part for each page that the client lacks."""
        for citation in citations:
            if citation.url not in self._sent:
                self._sent.add(citation.url)
                yield {"type": "source-url", "sourceId": _id(citation), **_page(citation)}


def passages(citations: Iterable[Citation], text: str, offset: int) -> list[dict[str, Any]]:
    """Returns the `citations` of a `text-end`, whose `text` begins at `offset` of theirs.

    Their offsets count what JavaScript's strings do, in which an emoji is two.
    """
    inside = [c for c in shifted(citations, -offset) if c.end is not None and c.end <= len(text)]
    ends = sorted({0, *(end or 0 for each in inside for end in (each.start, each.end))})
    units = {0: 0}
    for before, end in itertools.pairwise(ends):
        units[end] = units[before] + len(text[before:end].encode("utf-16-le", "surrogatepass")) // 2
    return [
        {
            "source": {"type": "source", "sourceType": "url", "id": _id(each), **_page(each)},
            "startIndex": units[each.start or 0],
            "endIndex": units[each.end or 0],
            **({"citedText": each.quote} if each.quote else {}),
        }
        for each in inside
    ]


def _id(citation: Citation) -> str:
    return hashlib.sha256(ascii(citation.url).encode()).hexdigest()[:16]


def _page(citation: Citation) -> dict[str, str]:
    return {"url": citation.url, **({"title": citation.title} if citation.title else {})}
