"""The public names, which may only ever grow, and the direction of imports."""

import ast
import importlib
import re
from pathlib import Path
from typing import ForwardRef, get_type_hints

import pytest

ROOT = Path(__file__).parent.parent

PUBLIC = {
    "meshflow": """
        Agent AgentContext Budget BudgetExceeded ChatMessage Crew Flow FlowContext GroupChat
        GroupChatManager MeshflowError Message ModelError Node OutputError Result RunOptions
        RunTimeout Stream StreamChunk Task Team ToolCall ToolContext ToolError Usage tool
    """,
    "meshflow.models": """
        AnthropicMessages Emit Fallback LocalModel Model OpenAIChat OpenAIResponses Price Reply
        Request ToolSpec ask
    """,
    "meshflow.middleware": "Middleware",
    "meshflow.otel": "instrument uninstrument",
    "meshflow.serve": "App MemoryStore RunSettings StreamResponse",
    "meshflow.serve.redis": "RedisStore",
    "meshflow.testing": "FunctionModel ScriptedModel",
    "meshflow.tools.mcp": "MCPServer",
}

# Each may import those before it. Modules that are not named come first.
LAYERS = [
    "_engine",
    "_http",
    "models",
    "testing",
    "tools",
    "_nodes",
    "middleware",
    "serve",
    "otel",
    "cli",
]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_pinned_and_in_the_reference(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = reference.partition(f"## `{name}`\n")[2].partition("\n## ")[0]
    for each in module.__all__:
        assert getattr(module, each).__doc__
        assert re.search(rf"`{each}[`(]", section)


def test_imports_point_one_way():
    def rank(part):
        return LAYERS.index(part) if part in LAYERS else -1

    upward = []
    for path in set(ROOT.glob("meshflow/**/*.py")) - {
        *ROOT.glob("meshflow/_*.py"),
        *ROOT.glob("meshflow/_steps/*"),
    }:
        layer = path.relative_to(ROOT / "meshflow").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("meshflow"):
                targets = (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)
                upward += [(path.name, each) for each in targets if rank(each) > rank(layer)]
    assert upward == []


@pytest.mark.parametrize("name", PUBLIC)
def test_public_objects_report_their_public_module_and_their_hints_resolve(name):
    module = importlib.import_module(name)
    for each in (getattr(module, attribute) for attribute in module.__all__):
        assert each.__module__ == name
        assert not any(isinstance(h, str | ForwardRef) for h in get_type_hints(each).values())
