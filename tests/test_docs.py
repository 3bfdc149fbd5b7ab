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
import threading
from pathlib import Path
from types import ModuleType

import anyio
import httpx2
import pytest
from werkzeug.serving import make_server

from meshflow import Agent
from meshflow.models import OpenAIChat
from tests.support.server import HANG, Response, Server, answer, token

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


def test_the_flask_recipe_stops_a_silent_model_on_a_real_server():
    recipe = next(
        e[1] for e in EXAMPLE.finditer(read(ROOT / "docs/recipes.md")) if "Flask(" in e[1]
    )
    exec(recipe.replace("move_on_after(1)", "move_on_after(0.02)"), names := {"__name__": __name__})
    with Server(Response([token("Once"), HANG])) as model:
        names["agent"] = Agent("writer", model=OpenAIChat("m", base_url=model.url))
        with make_server("127.0.0.1", 0, names["app"]) as server:
            (thread := threading.Thread(target=server.handle_request, daemon=True)).start()
            url = f"http://127.0.0.1:{server.port}/ask"
            with httpx2.stream("POST", url, data={"task": "go"}) as response:
                assert next(filter(None, response.iter_lines())) == '"Once"'
            model.join()
            thread.join(20)
    assert not thread.is_alive() and [status for status, _ in names["bills"]] == ["cancelled"] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
