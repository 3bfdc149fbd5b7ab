"""What a Team or a Crew does when a member fails."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from meshflow._data.results import Result
from meshflow._steps.settings import NodeContext
from meshflow._util import checks


def error_policy(value: str) -> str:
    return checks.choice("on_error", value, ("cancel", "continue"))


def answers_among(ctx: NodeContext, results: Iterable[Result[Any] | None]) -> list[Result[Any]]:
    """The results that have an answer. If all failed, the earliest failure is raised."""
    given = [result for result in results if result is not None]
    if answers := [result for result in given if result.fatal_error is None]:
        return answers
    raise ctx.earliest([result.fatal_error for result in given if result.fatal_error is not None])
