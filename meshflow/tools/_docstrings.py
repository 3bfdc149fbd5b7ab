"""A tool's description and its parameters', from a Google, Sphinx or NumPy docstring."""

from __future__ import annotations

import re
from collections.abc import Iterable

_PARAMETERS = re.compile(
    r"^(?:(?:Args|Arguments|Parameters):[ \t]*\n|Parameters\n-+\n|(?=:param ))", re.MULTILINE
)


def describe_function(docstring: str, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The text before the list of parameters, and what that list says of each of `names`."""
    summary, *rest = _PARAMETERS.split(docstring, maxsplit=1)
    described = {}
    for name in names if rest else ():
        heading = (
            rf":param (?:[^:\n]+ )?{name}:"  # Sphinx
            rf"|{name}(?: : .*)?$"  # NumPy
            rf"|{name}(?: ?\(.*?\))?:"  # Google
        )
        # An entry goes on for as long as its lines are indented further than its heading.
        entry = rf"^(?P<indent>[ \t]*)(?:{heading})(?P<text>.*(?:\n(?P=indent)[ \t]+.*)*)"
        if match := re.search(entry, rest[0], re.MULTILINE):
            described[name] = " ".join(match["text"].split())
    return summary.strip(), described
