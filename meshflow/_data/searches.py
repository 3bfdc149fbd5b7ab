"""A provider's own web search: how an agent asks for it, and how readers are shown a use of it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import attrs

from meshflow._data.chunks import Cause, call_metadata, result_metadata
from meshflow._util import checks
from meshflow._util.environment import tidy

SEARCH_TOOL = "web_search"

_DOMAIN = r"(?i)(?:https?://)?([^\s/:@*?#,]+)(/[^\s?#]*)?"


def _domains(domains: Iterable[str]) -> tuple[str, ...]:
    """Providers take neither a scheme nor a slash at the end."""
    names = []
    for domain in checks.each("domains", domains, str):
        if (match := re.fullmatch(_DOMAIN, tidy(domain))) is None:
            raise ValueError(f"each of domains must be like 'example.org', not {domain!r}")
        names.append(match[1].lower() + (match[2] or "").rstrip("/"))
    return tuple(dict.fromkeys(names))


@attrs.frozen
class WebSearch:
    """Among an agent's `tools`, this lets its model use the provider's own web search.

    Args:
        max_uses: The most searches that one request may make.
        domains: If any are given, only these and their subdomains are searched.
    """

    max_uses: int | None = None
    domains: tuple[str, ...] = attrs.field(default=(), converter=_domains)

    def __attrs_post_init__(self) -> None:
        checks.count("max_uses", self.max_uses, minimum=1, optional=True)


def limits_of(search: WebSearch) -> dict[str, Any]:
    """Returns those that are set, by the names that Anthropic and OpenRouter share."""
    limits = {"max_uses": search.max_uses, "allowed_domains": list(search.domains)}
    return {name: limit for name, limit in limits.items() if limit}


def _queries(queries: Iterable[str]) -> tuple[str, ...]:
    return checks.each("queries", queries, str)


def _sources(sources: Iterable[dict[str, str]] | None) -> tuple[dict[str, str], ...] | None:
    return None if sources is None else checks.each("sources", sources, dict)


@attrs.frozen
class Search:
    """One use of a provider's own web search.

    Args:
        queries: What it searched for. Some providers do not say.
        sources: The `url` and `title` of each page that it found, as far as the provider says. It
            is `None` while the search is under way.
        error: Why it failed, if it did.
        id: Tells it from the reply's other searches.
    """

    queries: tuple[str, ...] = attrs.field(converter=_queries)
    sources: tuple[dict[str, str], ...] | None = attrs.field(
        default=(), converter=_sources, hash=False
    )
    error: str = attrs.field(default="", kw_only=True)
    id: str = attrs.field(default="", kw_only=True)


@attrs.frozen
class ShownSearch:
    """A search as its two chunks have it. A journal saves this, so it is a format."""

    call_id: str
    arguments: str
    outcome: str
    cause: Cause | None = None

    def call(self) -> tuple[str, dict[str, Any]]:
        """Returns the content and the metadata of its `tool_call`."""
        return self.arguments, self._about | call_metadata(needs_approval=False, on_client=False)

    def result(self) -> tuple[str, dict[str, Any]]:
        return self.outcome, self._about | result_metadata(self.cause)

    @property
    def _about(self) -> dict[str, Any]:
        return {"tool": SEARCH_TOOL, "call_id": self.call_id, "by_provider": True}
