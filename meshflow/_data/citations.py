"""The web pages that a reply rests on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from meshflow._util import checks
from meshflow._util.pickling import Picklable


@attrs.frozen(getstate_setstate=False)
class Citation(Picklable):
    """A web page that supports a part of a reply.

    Args:
        url: The page's address, as the provider gave it.
        title: The page's title, which may be empty.
        start: Where that part begins, in characters of the reply's text. It is `None` if the
            provider names no part, or if the text is not the one that the model wrote.
        end: Where it ends, exclusive. It is `None` whenever `start` is.
        quote: The page's own words, if the provider gives them.
    """

    url: str
    title: str
    start: int | None
    end: int | None
    quote: str = ""

    def __attrs_post_init__(self) -> None:
        for name in ("url", "title", "quote"):
            checks.instance(f"a citation's {name}", getattr(self, name), str)
        if (self.start, self.end) != (None, None):
            checks.count("a citation's start", self.start, minimum=0)
            checks.count("a citation's end", self.end, minimum=self.start or 0)

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which every later release reads."""
        return attrs.asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Citation:
        """Read what `to_dict` wrote. Only `url` is required, and unknown keys are ignored."""
        if not isinstance(data, Mapping) or "url" not in data:
            raise ValueError("a stored Citation must be a dict with the key 'url'")
        title, quote = data.get("title") or "", data.get("quote") or ""
        return cls(data["url"], title, data.get("start"), data.get("end"), quote)


def checked_citations(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    return checks.each("citations", citations, Citation)


def is_web_address(url: str) -> bool:
    """Clients make links of citations, and a link of another scheme could run a script."""
    return url[:8].lower().startswith(("http://", "https://"))


def without_offsets(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    """Each source comes once, since it was only their offsets that told its citations apart."""
    return tuple(dict.fromkeys(attrs.evolve(each, start=None, end=None) for each in citations))


def shifted(citations: Iterable[Citation], distance: int) -> tuple[Citation, ...]:
    """Returns them for a text in which theirs begins at `distance`."""
    moved: list[Citation] = []
    for each in citations:
        if each.start is None or each.end is None or each.start + distance < 0:
            moved += without_offsets([each])
        else:
            moved.append(attrs.evolve(each, start=each.start + distance, end=each.end + distance))
    return tuple(moved)


def with_others(own: Sequence[Citation], others: Iterable[Citation]) -> list[Citation]:
    """Returns an answer's `own` citations, and then the other sources, without their offsets."""
    placed = [each for each in own if each.start is not None]
    known = set(without_offsets(placed))
    return [*placed, *(each for each in without_offsets([*own, *others]) if each not in known)]
