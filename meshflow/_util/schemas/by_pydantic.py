"""A type's schema and validation, done by pydantic. Import this only for a type that needs it."""

from __future__ import annotations

from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails, SchemaValidator, core_schema

from meshflow._util.schemas import overrides
from meshflow._util.schemas.loose_json import DATE_EXAMPLES, OWN_READER
from meshflow._util.schemas.schema_tree import Schema, alternatives, where
from meshflow._util.schemas.stand_ins import for_pydantic
from meshflow._util.variables import Setting

MAX_PROBLEMS = 5


class ByPydantic:
    def __init__(self, kind: Any) -> None:
        try:
            self._adapter = pydantic.TypeAdapter[Any](for_pydantic(kind))
        except pydantic.PydanticSchemaGenerationError as error:
            # It goes on to advise allowing arbitrary types, which no JSON could then give.
            raise TypeError(error.message.partition(". ")[0]) from None
        self.schema = self._adapter.json_schema(schema_generator=_NotingReaders)
        overrides.fill_in_schemas(self.schema)

    def validate(self, text: str | bytes, *, strict: bool) -> Any:
        try:
            with Setting(overrides.is_strict, strict):
                return self._adapter.validate_json(text, strict=strict or None)
        except pydantic.ValidationError as error:
            document = msgspec.json.decode(text)
            problems = list(dict.fromkeys(_problem(each, document) for each in error.errors()))
            if (more := len(problems) - MAX_PROBLEMS) > 0:
                problems[MAX_PROBLEMS:] = [f"and {more} more"]
            raise ValueError("; ".join(problems)) from None
        except TypeError as error:  # from a validator, as attrs's raise it; msgspec does the same
            raise ValueError(str(error)) from None


def _problem(error: ErrorDetails, value: Any) -> str:
    """Beside keys and indexes, pydantic's `loc` has its own names for the members of a union."""
    path = []
    for number, step in enumerate(error["loc"], 1):
        is_key = isinstance(value, dict) and step in value
        if is_key or (isinstance(value, list) and isinstance(step, int) and step < len(value)):
            value = value[step]
            path.append(step)
        elif error["type"].startswith("missing") and number == len(error["loc"]):
            path.append(step)
    return f"{error['msg']} - at {where(tuple(path))}"


class _NotingReaders(GenerateJsonSchema):
    """Notes each validator that sees a date before pydantic does, as it may read digits itself."""

    # A default that JSON cannot hold is left out of the schema, which needs no warning.
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        return _noted(super().function_before_schema(schema), schema)

    def function_wrap_schema(self, schema: core_schema.WrapValidatorFunctionSchema) -> Schema:
        return _noted(super().function_wrap_schema(schema), schema)


def _noted(schema: Schema, validator: Any) -> Schema:
    def read(text: bytes) -> object:
        alone = {"type": validator["type"], "function": validator["function"]}
        return SchemaValidator({**alone, "schema": core_schema.any_schema()}).validate_json(text)

    for option in alternatives([schema], {}):
        if option.get("format") in DATE_EXAMPLES:
            option.setdefault(OWN_READER, read)
    return schema
