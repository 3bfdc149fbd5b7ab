"""The public names, which may only ever grow, and their documentation."""

import importlib
import inspect
import re
from pathlib import Path
from typing import ForwardRef, get_type_hints

import pytest

ROOT = Path(__file__).parent.parent

PUBLIC = {
    "meshflow": """
        Agent AgentContext Approve Blocked Budget BudgetExceeded ChatMessage Citation ClientTools
        Connections Crew Deny File Flow FlowContext GroupChat GroupChatManager MeshflowError Message
        ModelError Node OutputError RemoteAgent Result RunEnded RunOptions RunTimeout Stream
        StreamChunk Task Team ToolCall ToolContext ToolError Toolset Usage WebSearch tool
    """,
    "meshflow.models": """
        AnthropicMessages Emit Fallback Gemini LocalModel Model OpenAIChat OpenAIResponses Price
        Reply Request Search ToolSpec ask
    """,
    "meshflow.durable": """
        Journal RecordedStep Recording RunChanged RunInfo RunPaused RunTaken ThreadBusy ThreadInfo
        Turn WaitingCall
    """,
    "meshflow.durable.temporal": "TemporalQueue",
    "meshflow.middleware": "InputGuard Middleware OutputGuard Redact Trim",
    "meshflow.otel": "instrument uninstrument",
    "meshflow.serve": "App MemoryStore RunSettings StreamResponse",
    "meshflow.serve.redis": "RedisStore",
    "meshflow.testing": "FunctionModel ScriptedModel",
    "meshflow.tools.mcp": "MCPServer",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_pinned_and_in_the_reference(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = reference.partition(f"## `{name}`\n")[2].partition("\n## ")[0]
    for each in module.__all__:
        assert getattr(module, each).__doc__
        assert re.search(rf"`{each}[`(]", section)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_objects_report_their_public_module_and_their_hints_resolve(name):
    module = importlib.import_module(name)
    for each in (getattr(module, attribute) for attribute in module.__all__):
        assert each.__module__ == name
        assert not any(isinstance(h, str | ForwardRef) for h in get_type_hints(each).values())


# Users get these from meshflow, and do not call their constructors.
NOT_CONSTRUCTED = {"AgentContext", "FlowContext", "MCPServer", "Stream"}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_class_names_its_arguments_in_its_docstring(name):
    module, missing = importlib.import_module(name), []
    for label in set(module.__all__) - NOT_CONSTRUCTED:
        cls = getattr(module, label)
        if inspect.isclass(cls) and inspect.isfunction(cls.__init__):
            for argument in set(inspect.signature(cls.__init__).parameters) - {
                "self",
                "args",
                "kwargs",
            }:
                if not re.search(
                    rf"`{argument}`|^ +(\w+, )*{argument}(, \w+)*:", cls.__doc__, re.M
                ):
                    missing.append(f"{label}.{argument}")
    assert sorted(missing) == []
