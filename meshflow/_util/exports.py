"""Giving what private modules define the `__module__` of the public one that exports it."""

from __future__ import annotations

import sys
from typing import Any, ForwardRef


def export(module: str, *objects: Any) -> None:
    """Make `module` the `__module__` of `objects`, so reprs and pickles hold a stable path."""
    for each in objects:
        if isinstance(each, type):
            # `get_type_hints` looks names up in `__module__`, so tell it where they really are.
            hints = each.__annotations__
            for name, hint in hints.items():
                if isinstance(hint, str):
                    hints[name] = ForwardRef(hint, module=each.__module__, is_class=True)
        each.__module__ = module


def export_all(module: str) -> None:
    """`export` everything in the module's `__all__` that it has imported so far."""
    names = vars(sys.modules[module])
    export(module, *(names[name] for name in names["__all__"] if name in names))
