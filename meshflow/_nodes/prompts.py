"""The words that meshflow itself puts into prompts."""

from __future__ import annotations

from collections.abc import Iterable


def labelled(outputs: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(f"[{name}]\n{output}" for name, output in outputs)


def with_earlier_work(task: str, outputs: list[tuple[str, str]]) -> str:
    return f"{task}\n\nThe work so far:\n\n{labelled(outputs)}" if outputs else task
