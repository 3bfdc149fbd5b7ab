"""The public names, which may only ever grow, and the direction of imports."""

import ast
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

PUBLIC = {
    "meshflow": """
        Agent Budget BudgetExceeded ChatMessage Crew Flow FlowContext GroupChat GroupChatManager
        MeshflowError Message ModelError Node OutputError Result RunOptions RunTimeout Stream
        StreamChunk Task Team ToolCall ToolContext ToolError Usage tool
    """,
    "meshflow.models": """
        AnthropicMessages Emit Fallback LocalModel Model OpenAIChat OpenAIResponses Price Reply
        Request ToolSpec
    """,
    "meshflow.otel": "instrument uninstrument",
    "meshflow.serve": "App MemoryStore RunSettings StreamResponse",
    "meshflow.serve.redis": "RedisStore",
    "meshflow.testing": "FunctionModel ScriptedModel",
    "meshflow.tools.mcp": "MCPServer",
}

# Each may import those before it. Modules that are not named are plain data, and come first.
LAYERS = ["engine", "models", "testing", "tools", "nodes", "serve", "otel", "cli", "__main__"]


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
    for path in set(ROOT.glob("meshflow/**/*.py")) - {ROOT / "meshflow/__init__.py"}:
        layer = path.relative_to(ROOT / "meshflow").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("meshflow"):
                targets = (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)
                upward += [(path.name, each) for each in targets if rank(each) > rank(layer)]
    assert upward == []
