"""Putting together the arguments of a call that Vertex AI streams by JSON path. No I/O."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from meshflow._data.errors import ModelError
from meshflow.models._wire.parser import MAX_DEPTH

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")


class Fragment(msgspec.Struct, rename="camel", gc=False):
    json_path: str
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None
    will_continue: bool = False


class Arguments:
    def __init__(self, given: dict[str, Any]) -> None:
        self._root = given
        self._strings: dict[str, list[str]] = {}
        """The pieces of each string that is yet to end, by its path."""

    def add(self, fragment: Fragment) -> None:
        path = fragment.json_path
        if fragment.string_value is not None or path in self._strings:
            self._strings.setdefault(path, []).append(fragment.string_value or "")
            self._set(path, "" if fragment.will_continue else "".join(self._strings.pop(path)))
        else:
            is_number = fragment.number_value is not None
            self._set(path, fragment.number_value if is_number else fragment.bool_value)

    def as_json(self) -> str:
        try:
            for path, pieces in self._strings.items():
                self._set(path, "".join(pieces))
        except ValueError as error:
            raise ModelError(f"the server sent a malformed call ({error})") from None
        return json.dumps(self._root, ensure_ascii=False)

    def _set(self, path: str, value: object) -> None:
        keys, node = _keys(path), self._root
        for key, following in zip(keys, [*keys[1:], None], strict=True):
            node = _put(node, key, value, following)


def _put(node: Any, key: str | int, value: object, following: str | int | None) -> Any:
    """Set `node[key]` to `value`, or else return what is there for the `following` key."""
    made = value if following is None else [] if isinstance(following, int) else {}
    if isinstance(node, dict) and isinstance(key, str):
        node.setdefault(key, made)
    elif isinstance(node, list) and isinstance(key, int) and key <= len(node):
        node += [made] * (key == len(node))
    else:
        raise ValueError("a path does not fit the arguments so far")
    if following is None:
        node[key] = value
    return node[key]


def _keys(path: str) -> list[str | int]:
    keys: list[str | int] = []
    end = 1
    while len(keys) < MAX_DEPTH and (step := _STEP.match(path, end)):
        name, index, quoted = step.groups()
        keys.append(name or (_unquoted(quoted) if index is None else int(index)))
        end = step.end()
    if not (keys and path.startswith("$") and end == len(path)):
        raise ValueError("the path of an argument cannot be read")
    return keys


def _unquoted(quoted: str) -> str:
    as_json = {"\\'": "'", '"': '\\"'}
    inner = re.sub(r'\\.|"', lambda mark: as_json.get(mark[0], mark[0]), quoted[1:-1])
    return str(json.loads(f'"{inner}"'))
