"""A setting of the wrong type is refused by name where it is given, and not in some later run."""

from functools import partial
from importlib import import_module

import pytest

from meshflow import Message, ToolCall, Usage, tool
from meshflow.models import AnthropicMessages, Fallback, OpenAIChat, Price, Reply
from meshflow.serve import MemoryStore
from meshflow.testing import FunctionModel, ScriptedModel


def redis_store(**settings):
    pytest.importorskip("coredis")
    return import_module("meshflow.serve.redis").RedisStore("redis://localhost", **settings)


def instrument(**settings):
    pytest.importorskip("opentelemetry")
    return import_module("meshflow.otel").instrument(**settings)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (partial(Price, input=1), "output", None),
        (partial(Price, output=1), "input", None),
        (MemoryStore, "ttl", None),
        (redis_store, "ttl", None),
        (Usage, "input_tokens", None),
        (Usage, "cost_usd", "0.1"),
        (Reply, "usage", {"input_tokens": 1}),
        (Reply, "opaque", None),
        (partial(Message, "user"), "opaque", None),
        (ToolCall, "name", None),
        (partial(ToolCall, "f"), "arguments", None),
        (partial(ToolCall, "f"), "opaque", None),
        (ScriptedModel, "price", 3),
        (ScriptedModel, "name", None),
        (FunctionModel, "fn", None),
    ],
)
def test_a_value_that_would_fail_later_is_refused(make, name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        make(**{name: value})


@pytest.mark.parametrize("value", ["false", None, print])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (tool, "final"),
        (tool, "editable"),
        (tool, "idempotent"),
        (tool, "shield"),
        (tool, "abandon_on_cancel"),
        (partial(Fallback, ScriptedModel()), "midstream"),
        (partial(OpenAIChat, "m"), "require_end_marker"),
        (partial(AnthropicMessages, "m"), "require_end_marker"),
        (instrument, "capture_content"),
    ],
)
def test_a_flag_is_true_or_false(make, name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        make(**{name: value})


def test_approval_is_a_flag_or_a_function_and_only_an_approver_edits():
    with pytest.raises(TypeError, match="needs_approval must be"):
        tool(len, needs_approval="no")
    with pytest.raises(ValueError, match="editable= needs needs_approval="):
        tool(len, editable=True)
