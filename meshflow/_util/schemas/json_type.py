"""A Python type as a JSON Schema and a validator. Import this where it is used: it loads msgspec.

msgspec does the work, unless the type holds anything of pydantic's or msgspec refuses it. Then
pydantic does all of it.
"""

from __future__ import annotations

import copy
import importlib.util
from functools import partial
from typing import Any, Protocol

import msgspec

from meshflow._util.schemas import loose_json, stray_keys
from meshflow._util.schemas.by_msgspec import ByMsgspec
from meshflow._util.schemas.schema_tree import Schema, rewrite, subschemas
from meshflow._util.schemas.type_parts import comes_from, has_fields, parts_of

_PYDANTICS = ("pydantic", "pydantic_core", "annotated_types")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class _Validator(Protocol):
    schema: Schema
    synonyms: set[str] | None
    """Keys that it reads, though the schema does not list them. `None` if it may read any."""

    def validate(self, text: str | bytes, *, strict: bool, by_name: bool) -> Any: ...


class JsonType:
    """Raises `TypeError`, which names `what`, if `kind` cannot be read from JSON in full."""

    def __init__(self, what: str, kind: Any) -> None:
        try:
            self._validator = _validator_for(kind)
        except Exception as error:  # pydantic's have no common base
            cause = str(error).partition("\n\nFor further information")[0]
            if isinstance(error, NameError):
                cause += "; define it at the top level of its module"
            raise TypeError(f"{what} has no JSON Schema: {cause}") from None
        self.schema = _tidied(self._validator.schema)
        self._has_dates = any(
            loose_json.DATE in each for each in subschemas(self._validator.schema)
        )
        self._may_lose_data = any(map(stray_keys.may_lose_data, subschemas(self._validator.schema)))

    def parse(
        self, text: str, *, strict: bool = False, forgiving: bool = False, by_model: bool = True
    ) -> Any:
        """Validate JSON `text`. Raises `ValueError`, which says what is wrong and where.

        Args:
            strict: Refuse `"3"` for 3. Models often write that.
            forgiving: If `text` does not fit as it is, try again with the usual slips put right.
            by_model: A model wrote it, so refuse data that it has put under the wrong key.
                Otherwise it is a program's own value, in which pydantic's fields go by their names.
        """
        try:
            document = loose_json.decode(text)
            try:
                return self._validate(document, text, strict, by_model)
            except (ValueError, msgspec.DecodeError):
                if not forgiving:
                    raise
                mended = rewrite(document, self._validator.schema, loose_json.forgive_slips)
                if mended == document:
                    raise
            return self._validate(mended, msgspec.json.encode(mended), strict, by_model)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None

    def _validate(self, document: Any, text: str | bytes, strict: bool, by_model: bool) -> Any:
        schema, synonyms = self._validator.schema, self._validator.synonyms
        if self._has_dates:
            checked = rewrite(document, schema, partial(loose_json.refuse_epochs, strict=strict))
            if isinstance(self._validator, ByMsgspec):
                checked = rewrite(checked, schema, loose_json.add_seconds)
            if checked != document:
                text = msgspec.json.encode(checked)
        value = self._validator.validate(text, strict=strict, by_name=not by_model)
        if by_model and self._may_lose_data and synonyms is not None:
            rewrite(document, schema, partial(stray_keys.refuse_strays, synonyms=synonyms))
        return value


def _validator_for(kind: Any) -> _Validator:
    if any(map(_is_pydantics, parts_of(kind))):
        if importlib.util.find_spec("pydantic") is None:
            raise TypeError("only pydantic enforces all of it; install that, or use msgspec.Meta")
        return _by_pydantic(kind)
    try:
        return ByMsgspec(kind)
    except (TypeError, NameError) as refusal:
        if importlib.util.find_spec("pydantic") is None:
            raise TypeError(f"{refusal} (more types work if pydantic is installed)") from None
        return _by_pydantic(kind)


def _by_pydantic(kind: Any) -> _Validator:
    from meshflow._util.schemas.by_pydantic import ByPydantic

    return ByPydantic(kind)


def _is_pydantics(part: object) -> bool:
    if comes_from(part, *_PYDANTICS):
        return True
    if hasattr(part, "__get_pydantic_core_schema__") or hasattr(part, "__pydantic_config__"):
        return True
    # As a pydantic dataclass has, or a plain one with a `field_validator`.
    bases = part.__mro__ if isinstance(part, type) and has_fields(part) else ()
    return any(comes_from(value, *_PYDANTICS) for base in bases for value in vars(base).values())


def _tidied(original: Schema) -> Schema:
    """What a model is shown: plain JSON, with its top spelled out and a `type` on every choice."""
    schema: Schema = copy.deepcopy(original)
    for each in subschemas(schema):
        each.pop(loose_json.DATE, None)
    schema = msgspec.json.decode(msgspec.json.encode(schema, enc_hook=str), type=Schema)
    for each in subschemas(schema):
        values = each.get("enum", [each["const"]] if "const" in each else ())
        if names := list(dict.fromkeys(_TYPE_NAMES[type(value)] for value in values)):
            each.setdefault("type", names[0] if len(names) == 1 else names)
    if reference := schema.pop("$ref", None):
        definitions, name = schema["$defs"], reference.rpartition("/")[2]
        is_recursive = any(each.get("$ref") == reference for each in subschemas(schema))
        del schema["$defs"]
        top = copy.deepcopy(definitions[name]) if is_recursive else definitions.pop(name)
        schema = top | schema | ({"$defs": definitions} if definitions else {})
    return schema
