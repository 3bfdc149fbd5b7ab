"""Finding the user's own node from MODULE:NODE."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from contextlib import redirect_stdout
from operator import attrgetter
from types import ModuleType
from typing import Any

from meshflow._data.errors import describe
from meshflow._nodes.node import Node
from meshflow.cli._exits import UsageError


def load_target(text: str) -> Node[Any]:
    node: Node[Any] = load_object(text, Node, "a node, such as an Agent or a Team")
    return node


def load_object(text: str, kind: Any, wanted: str) -> Any:
    """Import MODULE:NAME, which must be an instance of `kind`. Errors call that `wanted`."""
    path, _, attribute = (part.strip() for part in text.partition(":"))
    # A shell completes `./app/team.py`, which means the module `app.team`.
    name = os.path.normpath(path).removesuffix(".py").replace(os.sep, ".")
    if not attribute or not all(name.split(".")):
        raise UsageError(
            "a target is written MODULE:NODE, such as 'app:team' for the variable team "
            f"in app.py in the current folder; not {text!r}"
        )
    module = _import(name)
    try:
        node = attrgetter(attribute)(module)
    except AttributeError:
        nodes = ", ".join(key for key, value in vars(module).items() if isinstance(value, kind))
        raise UsageError(f"{name} has no {attribute!r}; its nodes are: {nodes or 'none'}") from None
    if not isinstance(node, kind):
        raise UsageError(f"{name}:{attribute} must be {wanted}, not {type(node).__name__}")
    return node


def _import(name: str) -> ModuleType:
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # stdout may be a stream of JSON
            return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name!r} in {folder}") from None
        frames = traceback.extract_tb(error.__traceback__)
        places = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
        raise UsageError(
            f"importing {name} raised {type(error).__name__}: {describe(error)}"
            + "".join(places[:1])
        ) from error
