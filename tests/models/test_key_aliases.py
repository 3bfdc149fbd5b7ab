"""Aliases for the keys of a tool's schema that Claude refuses."""

import copy
import json
import re

import pytest

from meshflow._util.schemas.key_aliases import with_aliases, with_keys_renamed

ODD = ["$top", "@top", "filter[id]", "a b", "城市", "国家", "", "x" * 65, "x" * 66, "top\n"]


def holding(*keys):
    return {"properties": {key: {"type": "string"} for key in keys}, "required": list(keys)}


def test_each_odd_key_gets_an_accepted_alias_of_its_own_and_is_named_in_its_description():
    given = holding("top", "a.b-c", *ODD)
    original = copy.deepcopy(given)
    schema, aliases = with_aliases(given)
    assert (list(aliases), given) == (ODD, original)
    assert list(schema["properties"]) == schema["required"] == ["top", "a.b-c", *aliases.values()]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in schema["properties"])
    assert [schema["properties"][alias]["description"] for alias in aliases.values()] == ODD


def test_keys_are_replaced_at_any_depth_and_references_follow_them():
    def schema(key, step, **note):
        inner = {"properties": {key: note}, "dependentRequired": {"x": [key]}}
        return {
            "properties": {
                key: note,
                "default": {"items": [inner], "anyOf": [{"$ref": f"#/properties/{step}"}]},
                "properties": {"default": holding("$data")},
            },
            "$defs": {"A<B>": inner},
            "definitions": {"enum": {"if": inner}},
        }

    adapted, aliases = with_aliases(schema("$a/b", "%24a~1b"))
    [alias] = aliases.values()
    assert adapted == schema(alias, alias, description="$a/b")


@pytest.mark.parametrize("schema", [holding("a"), {"properties": None, "required": True}])
def test_any_other_schema_is_left_as_it_is(schema):
    assert with_aliases(schema) == (schema, {})


def test_only_keys_are_renamed_and_all_else_stays_as_written():
    text = r'{"a" : [{"\u0061": 1.10}], "b": "a", "c": "\"a\": 1", "a'
    renamed = r'{"城" : [{"城": 1.10}], "b": "a", "c": "\"a\": 1", "a'
    assert with_keys_renamed(text, {"a": "城"}) == renamed


def test_a_long_string_with_no_end_is_read_once():
    text = json.dumps('"' * 200_000)[:-1]
    assert with_keys_renamed(text, {"a": "b"}) == text
