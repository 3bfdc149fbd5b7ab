"""Calling a user's function that may be plain or async."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def settled(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
