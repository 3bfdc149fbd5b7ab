"""Runs every example in the README and the docs, on both backends.

- The `python` blocks of a page run in order and share their variables. They may `await`.
- Models named by a string, and agents with no model, talk to a loopback server that says
  "Hello there." whatever it is asked.
- A `text` block straight after a `python` block is what that block must print.
- `<!-- requires: a, b -->` anywhere in a page names modules without which the page is skipped.
"""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import anyio
import pytest

from tests.support.server import Server, answer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in read(p)], ids=lambda p: p.name)
def test_examples_run(page, backend, monkeypatch, capsys, tmp_path):
    text = read(page)
    for modules in re.findall(r"<!-- requires: (.*?) -->", text):
        for name in modules.split(","):
            pytest.importorskip(name.strip())
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    with Server(answer("Hello", " there.")) as server:
        monkeypatch.setenv("MESHFLOW_MODEL", "openai:example")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "example-key")
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        for example in EXAMPLE.finditer(text):
            padding = "\n" * text.count("\n", 0, example.start(1))  # for true line numbers
            code = compile(padding + example[1], page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if code.co_flags & inspect.CO_COROUTINE:
                anyio.run(eval, code, vars(module), backend=backend)
            else:
                eval(code, vars(module))
            printed = capsys.readouterr().out
            if example[2] is not None:
                assert printed.strip() == example[2].strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
