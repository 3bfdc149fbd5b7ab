"""A failure as JSON, and back as an exception that the same `except` clause catches.

Nothing is imported or unpickled to make one. An exception may hold anything, such as a key or a
client, so only its numbers are kept, and those texts that its message shows anyway.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from meshflow._data.errors import SHOWN, Blocked, ModelError

_OWN_FIELDS = {ModelError: ("code", "advice"), Blocked: ("reason",), OSError: ("errno", "strerror")}
_PYDANTICS = "pydantic_core", "ValidationError"


def save_exception(error: Exception) -> dict[str, Any]:
    if isinstance(error, ExceptionGroup):
        return {"message": error.message, "group": list(map(save_exception, error.exceptions))}
    message = str(error)

    def is_safe(value: object) -> bool:
        is_shown = type(value) is str and value in message
        return is_shown or value is None or type(value) in (bool, int, float)

    attributes = {
        name: value for name, value in vars(error).items() if is_safe(value) or name == SHOWN
    }
    for cls, names in _OWN_FIELDS.items():
        if isinstance(error, cls):
            fields = {name: getattr(error, name) for name in names}
            attributes |= {k: v for k, v in fields.items() if type(v) in (str, int) and v != ""}
    classes = [cls for cls in type(error).__mro__ if issubclass(cls, Exception)]
    saved = {
        "message": message,
        "classes": [(cls.__module__, cls.__qualname__) for cls in classes],
        "args": list(error.args) if all(map(is_safe, error.args)) else [message],
        "attributes": attributes,
    }
    if isinstance(error, _find(*_PYDANTICS) or ()):
        invalid: Any = error
        problems = [(each["type"], each["msg"], each["loc"]) for each in invalid.errors()]
        saved["pydantic"] = {"title": invalid.title, "problems": problems}
    return saved


def describe_saved(saved: dict[str, Any]) -> str:
    """Its type and what readers got of its message, without making the exception."""
    if "group" in saved:
        return "; ".join(map(describe_saved, saved["group"]))
    name = next((qualname for _, qualname in saved["classes"]), "").rpartition(".")[2]
    return f"{name}: {saved['attributes'].get(SHOWN, saved['message'])}"


def load_exception(saved: dict[str, Any]) -> Exception:
    """If its class is gone, it is of the nearest base that is not."""
    if "group" in saved:
        return ExceptionGroup(saved["message"], list(map(load_exception, saved["group"])))
    message, name = saved["message"], saved["classes"][0][1].rpartition(".")[2]
    for cls in filter(None, (_find(*path) for path in saved["classes"])):
        with suppress(Exception):  # its `__str__` may need what was not saved
            if str(error := _make(cls, saved)) == message and cls.__name__ == name:
                return error
        with suppress(Exception):  # it may refuse subclasses
            members = {"__str__": lambda self: message, "__repr__": Exception.__repr__}
            return _make(type(name, (cls,), members), saved)
    return Exception(message)


def _make(cls: type[Exception], saved: dict[str, Any]) -> Exception:
    is_pydantics = hasattr(cls, "from_exception_data")
    error = _new_pydantics(cls, saved["pydantic"]) if is_pydantics else cls.__new__(cls)
    for name, value in {"args": tuple(saved["args"]), **saved["attributes"]}.items():
        object.__setattr__(error, name, value)
    return error


def _new_pydantics(cls: Any, saved: dict[str, Any]) -> Exception:
    custom, problems = sys.modules["pydantic_core"].PydanticCustomError, saved["problems"]
    details = [{"type": custom(kind, text), "loc": tuple(loc)} for kind, text, loc in problems]
    error: Exception = cls.from_exception_data(saved["title"], details)
    return error


def _find(module: str, qualname: str) -> type[Exception] | None:
    if "<locals>" not in qualname:
        start: Any = sys.modules.get(module)
        found = reduce(lambda owner, name: getattr(owner, name, None), qualname.split("."), start)
        return found if isinstance(found, type) and issubclass(found, Exception) else None
    classes = [Exception]
    for cls in classes:
        classes += cls.__subclasses__()
    matches = [cls for cls in classes if (cls.__module__, cls.__qualname__) == (module, qualname)]
    return matches[-1] if matches else None
