"""Runs every example in the README and the docs, on both backends.

- The `python` blocks of a page run in order and share their variables. They may `await`.
- Models named by a string, and agents with no model, talk to a loopback server that says
  "Hello there." whatever it is asked, and reasons first if it is asked to.
- A `text` block straight after a `python` block is what that block must print.
- If that text begins with `$ `, it is a shell session. The `python` block is then saved under the
  name in its first line, such as `# app.py`, and each command runs in a process of its own.
- Every `python` block checks its result: it has such a `text` block, or an `assert` that runs.
- `<!-- requires: a, b -->` anywhere in a page names modules without which the page is skipped.
"""

import ast
import inspect
import os
import re
import shlex
import signal
import subprocess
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
from tests.models import wire
from tests.support.server import HANG, Response, Server, answer, token

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PROGRAMS = {"python": [sys.executable], "meshflow": [sys.executable, "-m", "meshflow"]}


def read(page):
    return page.read_text(encoding="utf-8")


def line_of(example):
    return example.string.count("\n", 0, example.start(1)) + 1


def say_hello(request):
    tokens = "Hello", " there."
    if request.path.endswith("/messages"):
        thought = {"type": "thinking_delta", "thinking": "A greeting will do."}
        thinking = wire.block(0, {"type": "thinking", "thinking": ""}, thought)
        text = wire.block(1, {"type": "text", "text": ""}, *({"text": t} for t in tokens))
        return Response([thinking if "thinking" in request.json else b"", text, wire.stop()])
    if request.path.endswith("/responses"):
        thinking = wire.named("response.reasoning_summary_text.delta", delta="A greeting will do.")
        text = [*map(wire.TOKEN["responses"], tokens), wire.ENDING["responses"]]
        return Response([thinking if "reasoning" in request.json else b"", *text])
    return answer(*tokens)


def run_block(source, line, page, module, backend):
    padding = "\n" * (line - 1)  # for true line numbers
    code = compile(padding + source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        anyio.run(eval, code, vars(module), backend=backend)
    else:
        eval(code, vars(module))


def run_session(source, session, backend):
    """Save `source`, run the commands of `session`, and print what a terminal would show."""
    Path(re.match(r"# (\w+\.py)\n", source)[1]).write_text(source, encoding="utf-8")
    for command in re.findall(r"^\$ (.*)", session, re.MULTILINE):
        program, *arguments = shlex.split(command)
        if program == "meshflow":
            arguments += ["--backend", backend]
        process = subprocess.run([*PROGRAMS[program], *arguments], capture_output=True, text=True)
        assert process.returncode in (0, -signal.SIGKILL), process.stderr
        print(f"$ {command}\n{process.stdout}", end="Killed\n" if process.returncode else "")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, backend, monkeypatch, capsys, tmp_path):
    text = read(page)
    for modules in re.findall(r"<!-- requires: (.*?) -->", text):
        for name in modules.split(","):
            pytest.importorskip(name.strip())
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    with Server(say_hello) as server:
        monkeypatch.setenv("MESHFLOW_MODEL", "openai:example")
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
        for provider in ("OPENAI", "ANTHROPIC", "DEEPSEEK", "GROQ"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url.removesuffix("/v1"))
            monkeypatch.setenv(f"{provider}_API_KEY", "example-key")
        for example in EXAMPLE.finditer(text):
            source = re.sub(r"(?m)^(anyio\.run\(\w+)\)", rf"\1, backend={backend!r})", example[1])
            expected = example[2]
            if expected is not None and expected.startswith("$ "):
                run_session(source, expected, backend)
            else:
                run_block(source, line_of(example), page, module, backend)
            printed = capsys.readouterr().out
            if expected is not None:
                assert printed.strip() == expected.strip()


def asserts_something(source):
    """Whether `source` has an `assert` that can fail, at its top or in a function that it runs.

    A function counts as run if it is called, or is given to `anyio.run`.
    """
    functions, called, asserts = {}, set(), []

    def visit(node):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                functions[node.name] = node
                return
            case ast.ClassDef() | ast.Lambda():
                return
            case ast.Assert():
                asserts.append(node.test)
            case ast.Call(ast.Name(name)):
                called.add(name)
            case ast.Call(ast.Attribute(ast.Name("anyio"), "run"), [ast.Name(name), *_]):
                called.add(name)
        for child in ast.iter_child_nodes(node):
            visit(child)

    visit(ast.parse(source))
    while names := called & functions.keys():
        for statement in functions.pop(names.pop()).body:
            visit(statement)
    return any(isinstance(node, ast.Name) for test in asserts for node in ast.walk(test))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("assert (await run()).output", True),
        ("async def main():\n  assert x\nanyio.run(main)", True),
        ("def f():\n  assert x\ndef g():\n  f()\ng()", True),
        ("print(x)", False),
        ("assert 1 + 1 == 2", False),
        ("def f():\n  assert x\n  f()", False),
        ("def f():\n  assert x\nApp(prepare=f)", False),
        ("class A:\n  def f(self):\n    assert x\nA()", False),
    ],
)
def test_only_an_assert_that_runs_and_can_fail_counts(source, expected):
    assert asserts_something(source) is expected


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_every_example_checks_its_result(page):
    examples = list(EXAMPLE.finditer(read(page)))
    assert len(examples) == read(page).count("```python"), "an indented example is not run"
    unchecked = [e for e in examples if not ((e[2] or "").strip() or asserts_something(e[1]))]
    assert [f"{page.name}:{line_of(example)}" for example in unchecked] == []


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


def anchors(page):
    prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_name_a_heading(page):
    links = re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", read(page))
    assert [
        f"{path}#{anchor}"
        for path, anchor in links
        if anchor not in anchors(page.parent / path if path else page)
    ] == []
