"""Reading the searches and citations of a Gemini reply. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from meshflow._data.searches import Search
from meshflow.models._wire.parser import Span, source_in

MAX_LOOKUPS = 100
"""This many passages are looked for in the text, if they are not where Gemini says."""

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Chunk(msgspec.Struct, gc=False):
    web: dict[str, Any] | None = None


class _Segment(msgspec.Struct, rename="camel", gc=False):
    start_index: int = 0
    end_index: int = 0
    text: str | None = None


class _Support(msgspec.Struct, rename="camel", gc=False):
    segment: _Segment = msgspec.field(default_factory=_Segment)
    grounding_chunk_indices: list[int] = []


class Metadata(msgspec.Struct, rename="camel", gc=False):
    web_search_queries: list[str] = []
    grounding_chunks: list[_Chunk] = []
    grounding_supports: list[_Support] = []


class Grounding:
    def __init__(self) -> None:
        self._stated: dict[str, None] = {}
        self._called: dict[str, None] = {}
        self._latest: Metadata | None = None
        self._chunks: list[_Chunk] = []
        self._supports: list[tuple[_Segment, _Chunk]] = []

    @property
    def queries(self) -> dict[str, None]:
        """Some replies have them only in their calls of Google's own tool."""
        return self._stated or self._called

    @property
    def is_of_the_web(self) -> bool:
        """A search of maps or of files has queries too."""
        return not self._chunks or any(chunk.web for chunk in self._chunks)

    def add_call(self, call: object) -> None:
        match call:
            case {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": [*queries]}}:
                self._called |= dict.fromkeys(q for q in queries if q and isinstance(q, str))

    def add(self, metadata: Metadata) -> None:
        if metadata == self._latest:  # each event that has a finish reason may repeat it
            return
        self._latest = metadata
        self._stated |= dict.fromkeys(filter(None, metadata.web_search_queries))
        # Indices count the sources of all the events, unless this one repeats the earlier ones.
        chunks, new = self._chunks, metadata.grounding_chunks
        chunks += new[len(chunks) :] if new[: len(chunks)] == chunks else new
        for support in metadata.grounding_supports:
            cited = (chunks[i] for i in support.grounding_chunk_indices if 0 <= i < len(chunks))
            self._supports += ((support.segment, chunk) for chunk in cited)

    def search(self, id: str) -> Search | None:
        if not self.queries:
            return None
        sources = (source_in(chunk.web, "uri") for chunk in self._chunks)
        return Search(self.queries, list(filter(None, sources)), id=id)

    def cited(self, text: str) -> Iterator[tuple[dict[str, str] | None, Span | None]]:
        """Gemini counts the bytes of UTF-8, and these spans count characters."""
        ends = {end for each, _ in self._supports for end in (each.start_index, each.end_index)}
        at, lookups = _characters_before(ends, text.encode()), dict[str, Span | None]()
        for segment, chunk in self._supports:
            start, end = at.get(segment.start_index), at.get(segment.end_index)
            span, passage = None if start is None or end is None else (start, end), segment.text
            if passage and (span is None or text[start:end] != passage):
                if passage not in lookups and len(lookups) < MAX_LOOKUPS:
                    lookups[passage] = _only_place_of(passage, text)
                span = lookups.get(passage)
            yield source_in(chunk.web, "uri"), span


def _characters_before(offsets: set[int], data: bytes) -> dict[int, int]:
    counts, inside = {0: 0}, sorted(each for each in offsets if 0 < each <= len(data))
    for before, end in itertools.pairwise([0, *inside]):
        counts[end] = counts[before] + len(data[before:end].translate(None, _CONTINUATION_BYTES))
    return counts


def _only_place_of(passage: str, text: str) -> Span | None:
    start = text.find(passage)
    return None if start < 0 or start != text.rfind(passage) else (start, start + len(passage))
