"""Prints a run's steps as a tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshflow._data.usage import Usage
from meshflow.cli._terminal import exact

if TYPE_CHECKING:
    from meshflow.durable import RecordedStep, Recording

SHOWN_CHARACTERS = 100


def tree_lines(recording: Recording) -> Iterator[str]:
    """Each step's line begins with its whole address, which `--until` takes."""
    from meshflow._recordings.recording import document_of
    from meshflow._recordings.steps import Heading, StepReader

    in_tree = StepReader(document_of(recording)).in_tree
    times = [placed.step.started for placed in in_tree if placed.step.started is not None]
    start, shown = min(times, default=0), set[Heading]()
    for placed in in_tree:
        for depth, heading in enumerate(placed.above):
            if heading not in shown:
                shown.add(heading)
                yield "  " * depth + _start_of(heading.name)
        indent, step = "  " * len(placed.above), placed.step
        what = step.kind if step.name in ("", step.kind) else f"{step.kind} {step.name}"
        parts = [exact(step.address), _start_of(what), *_figures(step, start)]
        yield indent + "  ".join(parts)
        for label, text in (("in", step.input), ("out", step.output), ("failed", step.failure)):
            if text:
                yield f"{indent}  {label:<7}{_start_of(text)}"


def _figures(step: RecordedStep, start: float) -> Iterator[str]:
    if step.started is not None:
        yield f"at {step.started - start:.2f} s"
    if step.output is None and not step.failure:
        yield "not finished"
    elif step.duration_s is not None:
        yield f"took {step.duration_s:.2f} s"
    if step.usage is not None and step.usage.requests:
        yield usage_in_words(step.usage)


def usage_in_words(usage: Usage) -> str:
    cost = "" if usage.cost_usd is None else f", ${usage.cost_usd:.4f}"
    return f"{usage.tokens} tokens in {usage.requests} request{'s' * (usage.requests != 1)}{cost}"


def _start_of(text: str) -> str:
    return exact(text[:SHOWN_CHARACTERS]) + "..." * (len(text) > SHOWN_CHARACTERS)
