"""Pickles that outlive the release that wrote them."""

from __future__ import annotations

from typing import Any

import attrs


class Picklable:
    """A pickle from an earlier release lacks the later fields, which then get their defaults.

    It is for attrs classes with `getstate_setstate=False`.
    """

    __slots__ = ()

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)
