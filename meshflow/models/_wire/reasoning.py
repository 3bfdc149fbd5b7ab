"""Choosing the level of reasoning that a model has, nearest to the one that was asked. No I/O."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Container

from meshflow.models._profiles import Profile, Quirk, row_for

_SCALE = {
    "none": 0,
    "minimal": 1,
    "low": 2,
    "medium": 3,
    "default": 3,
    "high": 4,
    "xhigh": 5,
    "max": 6,
}

# The first row whose pattern is in a model's name has its levels, at any provider.
_LEVELS = (
    (r"gpt-oss|(^|[/.])o[134](-|$)", "low medium high"),
    (r"gpt-[34]|gpt-5-chat", ""),
    (r"gpt-5\.\d+-chat", "medium"),
    (r"gpt-5-pro", "high"),
    (r"gpt-5\.\d+-pro", "medium high xhigh"),
    (r"gpt-5(\.1)?-codex", "low medium high"),
    (r"gpt-5(-|$)", "minimal low medium high"),
    (r"gpt-5\.1(?!\d)", "none low medium high"),
    (r"gpt-5\.[2-5](?!\d)", "none low medium high xhigh"),
    (r"gpt-(5\.\d|6-(sol|luna)|6\.1-terra)", "none low medium high xhigh max"),
    (r"gpt-[6-9]", "low medium high xhigh max"),
    (r"claude-(instant|2|3(?![-.]7))", ""),
    (r"claude-(fable|mythos|opus-5[-.][5-9]|sonnet-5[-.][6-9]|\w+-[6-9])", "low medium high max"),
    (r"claude", "none low medium high max"),
    (r"gemini-(1|2\.0|2\.5-flash-image)|gemma-?[123]", ""),
    (r"gemini-2\.5-pro", "minimal low medium high"),
    (r"gemini-2\.5", "none low medium high"),
    (r"gemini-3-pro", "low high"),
    (r"gemini-4-(hydrogen|neon)", "low medium high xhigh"),
    (r"gemini-(3\.[7-9]|[4-9]|.*pro)", "low medium high"),
    (r"gemini", "minimal low medium high"),
    (r"grok-(4\.[5-9]|[5-9])", "low medium high"),
)
_USUAL = "none low medium high"

_ABOUT_LEVEL = re.compile(
    r"reasoning.?effort|\beffort\b|thinking.?(level|budget)|thinking.type.disabled"
    r"|reasoning is mandatory|only works in thinking mode|\bthink value"
    r"|unsupported value: .(none|minimal|low|medium|x?high|max)\b",
    re.IGNORECASE,
)
_NO_SUCH_FIELD = re.compile(
    r"(not support|n.t support) (extended )?(thinking|reasoning)\b(?!.{0,9}(effort|level).{0,3}\w)"
    r"|(unsupported|unknown|unrecogni[sz]ed) (request )?(parameter|argument|field|name)"
    r".{0,20}(reasoning|thinking)(?!.summary)|thinking is not supported"
    r"|not support parameter reasoning",
    re.IGNORECASE,
)


def nearest_level(
    asked: str | None,
    model: str,
    profile: Profile,
    quirks: Container[str],
    *,
    lacking: Collection[str] = (),
) -> str | None:
    """Returns the provider's word, or `None` if nothing is to be sent.

    A tie goes to the higher level, and reasoning is turned off only if that was asked.
    """
    if asked is None or Quirk.NO_REASONING in quirks:
        return None
    rows = (*profile.levels, *_LEVELS, ("", profile.other_levels or _USUAL))
    known = (row_for(model, rows) or "").split()
    levels = [each for each in known if each not in lacking and (each != "none" or each == asked)]
    levels.sort(key=lambda each: (abs(_SCALE[each] - _SCALE[asked]), -_SCALE[each]))
    return next((each for n, each in enumerate(levels) if _refused(asked, n) not in quirks), None)


def shown_by(refusal: str, asked: str | None, quirks: Container[str]) -> set[str]:
    """After a refusal of the level that was sent, the next nearest is tried."""
    if asked is None or "/responses" in refusal:  # there it is the protocol that must change
        return set()
    if _NO_SUCH_FIELD.search(refusal):
        return {Quirk.NO_REASONING}
    if not _ABOUT_LEVEL.search(refusal):
        return set()
    tries = (_refused(asked, number) for number in itertools.count())
    return {next(quirk for quirk in tries if quirk not in quirks)}


def _refused(asked: str, number: int) -> str:
    return f"refuses choice {number} for reasoning {asked}"
