"""A level of reasoning in the terms of the Messages protocol. No I/O."""

from __future__ import annotations

import itertools
from typing import Any

import attrs

from meshflow.models._profiles import Quirk, claude_version
from meshflow.models._wire.history import THINKING
from meshflow.models._wire.quirks import Quirks

LEAST_BUDGET = 1024

_BUDGETS = {"minimal": LEAST_BUDGET, "low": 2048, "medium": 8192, "high": 16_384}
_MOST_BUDGET = 32_768


@attrs.frozen
class Thinking:
    """`field` is the request's `thinking`. A model has either an `effort` or a `budget`."""

    field: dict[str, Any] | None = None
    effort: str | None = None
    budget: int = 0


def thinking_for(
    level: str | None, model: str, quirks: Quirks, cap: int | None, messages: list[dict[str, Any]]
) -> Thinking:
    if level is None:
        return Thinking()
    version = claude_version(model)
    if level == "none":
        thinks_between = version == (5, 5) and "sonnet" in model.lower()
        return Thinking({"type": "between_tools" if thinks_between else "disabled"})
    if version >= (4, 6) or "mythos" in model.lower() or Quirk.NO_THINKING_BUDGET in quirks:
        return Thinking({"type": "adaptive", "display": "summarized"}, effort=level)
    budget = _BUDGETS.get(level, _BUDGETS["high"] if Quirk.SMALL_CAP in quirks else _MOST_BUDGET)
    if cap is not None:  # the answer needs room too
        budget = max(min(budget, cap * 3 // 4), LEAST_BUDGET)
    if (cap is not None and budget >= cap) or _began_without_thinking(messages):
        return Thinking()
    return Thinking({"type": "enabled", "budget_tokens": budget}, budget=budget)


def _began_without_thinking(messages: list[dict[str, Any]]) -> bool:
    """With a budget, the server demands the thinking that led to this turn's first calls.

    Another model's calls have none, so the rest of such a turn is done without.
    """
    turn = list(itertools.takewhile(_is_within_turn, reversed(messages)))
    return bool(turn) and _types_in(turn[-1]).isdisjoint(THINKING)


def _is_within_turn(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" or "tool_result" in _types_in(message)


def _types_in(message: dict[str, Any]) -> set[str]:
    content = message["content"]
    return {block["type"] for block in content} if isinstance(content, list) else set()
