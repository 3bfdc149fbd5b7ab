"""The one chain that every step passes through.

journal → the run's middleware → the agent's middleware → budget and retries → provider or function

The journal's links are the `Recorder`'s `reply` and a `CallRecorder`. A saved step skips the rest.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import ParamSpec, TypeVar

from meshflow._steps.step import Step
from meshflow.models._calling import paid_by

P = ParamSpec("P")
T = TypeVar("T")
Layer = TypeVar("Layer")


def chain(
    step: Step,
    middleware: Sequence[Layer],
    link: Callable[[Layer, Callable[P, Awaitable[T]]], Callable[P, Awaitable[T]]],
    innermost: Callable[P, Awaitable[T]],
) -> Callable[P, Awaitable[T]]:
    """`innermost`, wrapped so that the first of `middleware` is outermost.

    `link(layer, proceed)` returns a function like `proceed` that goes through `layer` first.
    """

    async def within_step(*args: P.args, **kwargs: P.kwargs) -> T:
        if not step.is_open:
            raise RuntimeError("proceed was called after its middleware had returned")
        with paid_by(step):  # middleware may proceed from a task that it did not start here
            return await innermost(*args, **kwargs)

    proceed: Callable[P, Awaitable[T]] = within_step
    for layer in reversed(middleware):
        proceed = link(layer, proceed)
    return proceed
