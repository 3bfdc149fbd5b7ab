"""A type's schema and validation, done by pydantic. Import this only for a type that needs it."""

from __future__ import annotations

import inspect
from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from meshflow._util.schemas.epochs import refuse_epochs_in
from meshflow._util.schemas.loose_json import DATE
from meshflow._util.schemas.schema_tree import Schema, subschemas, where
from meshflow._util.schemas.stand_ins import for_pydantic

MAX_PROBLEMS = 5
# From pydantic 2.11 on.
_TAKES_BY_NAME = "by_name" in inspect.signature(pydantic.TypeAdapter.validate_json).parameters


class ByPydantic:
    def __init__(self, kind: Any) -> None:
        try:
            self._adapter = pydantic.TypeAdapter[Any](for_pydantic(kind))
        except pydantic.PydanticSchemaGenerationError as error:
            # It goes on to advise allowing arbitrary types, which no JSON could then give.
            raise TypeError(error.message.partition(". ")[0]) from None
        generator = _Observing()
        self.schema = generator.generate(self._adapter.core_schema)
        # Such a validator may read digits as a date in its own way, so they have to reach it.
        for each in subschemas(self.schema) if generator.has_early_validators else ():
            each.pop(DATE, None)
        synonyms = generator.aliases | (generator.names if generator.reads_names else set())
        self.synonyms = None if generator.reshapes_objects else synonyms

    def validate(self, text: str | bytes, *, strict: bool, by_name: bool) -> Any:
        options: dict[str, Any] = {"by_name": True} if by_name and _TAKES_BY_NAME else {}
        try:
            value = self._adapter.validate_json(text, strict=strict or None, **options)
        except pydantic.ValidationError as error:
            document = msgspec.json.decode(text)
            problems = list(dict.fromkeys(_problem(each, document) for each in error.errors()))
            if (more := len(problems) - MAX_PROBLEMS) > 0:
                problems[MAX_PROBLEMS:] = [f"and {more} more"]
            raise ValueError("; ".join(problems)) from None
        except TypeError as error:  # from a validator, as attrs's raise it; msgspec does the same
            raise ValueError(str(error)) from None
        refuse_epochs_in(value, text)
        return value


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


class _Observing(GenerateJsonSchema):
    """Marks dates, and notes how the type reads more than its JSON Schema says."""

    # A default that JSON cannot hold is left out of the schema, which needs no warning.
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def __init__(self) -> None:
        super().__init__()
        self.has_early_validators = self.reshapes_objects = self.reads_names = False
        self.aliases: set[str] = set()
        self.names: set[str] = set()
        """Of the fields that have aliases."""

    def generate_inner(self, schema: Any) -> Schema:
        generated = super().generate_inner(schema)
        if schema["type"] in ("function-before", "function-wrap"):
            self.has_early_validators = True
            parts = subschemas(generated)
            self.reshapes_objects |= any(each.keys() & {"properties", "$ref"} for each in parts)
        self._note_keys(schema)
        if schema["type"] in ("date", "datetime", "time"):
            generated[DATE] = True
        return generated

    def _note_keys(self, schema: Any) -> None:
        config, fields = schema.get("config") or {}, schema.get("fields", ())
        self.reads_names |= bool(config.get("validate_by_name") or config.get("populate_by_name"))
        if schema["type"] == "dataclass-args":
            fields = {field["name"]: field for field in fields}
        for name, field in fields.items() if isinstance(fields, dict) else ():
            if alias := field.get("validation_alias"):
                self.names.add(name)
                if isinstance(alias, list):  # a path, or a choice of paths
                    paths = alias if isinstance(alias[0], list) else [alias]
                    self.aliases.update(path[0] for path in paths)
