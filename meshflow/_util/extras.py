"""Telling the user which extra an optional part needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def missing_extra(module: str | None, extra: str) -> str:
    return (
        f"{module} is not installed. Install the `{extra}` extra: "
        f"in a checkout of meshflow, pip install '.[{extra}]'"
    )


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(missing_extra(error.name, extra), name=error.name) from None
