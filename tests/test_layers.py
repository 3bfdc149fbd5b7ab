"""What one module may use of another."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

from tests.test_surface import PUBLIC

ROOT = Path(__file__).parent.parent


def test_the_layers_hold_and_an_upward_import_breaks_them(tmp_path):
    def lint():
        command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    shutil.copytree(ROOT / "meshflow", tmp_path / "meshflow")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    assert (clean := lint()).returncode == 0, clean.stdout
    with (tmp_path / "meshflow/_engine/run.py").open("a") as file:
        file.write("import asyncio\nimport meshflow.serve._app\n")
    with (tmp_path / "meshflow/_runs/runner.py").open("a") as file:
        file.write("import starlette\n")
    broken = lint()
    assert broken.returncode == 1 and "0 kept, 4 broken" in broken.stdout


def foreign_private_attributes(tree):
    """`x._name`, where `x` is not `self` and the module does not define `_name` itself."""
    own, used = {"_exit"}, set()  # `os._exit` is public
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                if isinstance(node.ctx, ast.Store):
                    own.add(node.attr)
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                used.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                own.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                own.add(name)
    return used - own


def test_no_module_uses_a_private_attribute_of_another():
    assert foreign_private_attributes(ast.parse("stream._reader.run")) == {"_reader"}
    found = {
        path.name: names
        for path in ROOT.glob("meshflow/**/*.py")
        if (names := foreign_private_attributes(ast.parse(path.read_bytes())))
    }
    assert found == {}


def test_the_built_in_middleware_uses_only_public_names():
    paths = [path for path in ROOT.glob("meshflow/middleware/*.py") if path.stem != "__init__"]
    allowed = {f"meshflow.middleware.{path.stem}" for path in paths}
    used = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module not in allowed:
            used.update(f"{node.module}.{alias.name}" for alias in node.names)
    used = {name for name in used if name.startswith("meshflow")}
    public = {f"{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
    assert "meshflow.Blocked" in used and used - public == set()
