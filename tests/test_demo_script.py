"""Where `scripts/demo` gets torch: the real scripts and pip, and tiny wheels on loopback."""

import os
import shutil
import subprocess
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pip = pytest.importorskip("pip")
pytestmark = pytest.mark.slow

PYPI_BUILD = "torch-2.13.0-py3-none-any.whl"
CPU_BUILD = "torch-2.13.0+cpu-py3-none-any.whl"

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import shutil

def build_editable(folder, config_settings=None, metadata_directory=None):
    shutil.copy("meshflow-1-py3-none-any.whl", folder)
    return "meshflow-1-py3-none-any.whl"
"""


def write_wheel(folder, name, version, *metadata):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "import sys; print(*sys.argv[1:])")
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")


class Handler(SimpleHTTPRequestHandler):
    """A folder's listing is all that pip needs of an index."""

    def log_request(self, code="-", size="-"):
        self.server.requested.append(self.path.replace("%2B", "+"))


class Machine:
    """A clone, with a stand-in for the package, and the indexes `pypi` and `pytorch`."""

    def __init__(self, folder, server):
        self._folder, self._clone = folder, folder / "a clone"
        self._url = f"http://127.0.0.1:{server.server_port}"
        self.requested = server.requested = []
        shutil.copytree(Path(__file__).parents[1] / "scripts", self._clone / "scripts")
        (self._clone / "pyproject.toml").write_text(PYPROJECT)
        (self._clone / "backend.py").write_text(BACKEND)
        extras = "Provides-Extra: local", "Provides-Extra: trio"
        write_wheel(self._clone, "meshflow", "1", *extras, "Requires-Dist: torch>=2.4")
        # Lending it our own pip saves the seconds that installing one takes.
        venv.create(self._clone / ".venv", symlinks=True)
        (folder / "lent").mkdir()
        (folder / "lent/pip").symlink_to(Path(pip.__file__).parent)

        self.publish("pypi", "sympy", "1")
        self.publish("pypi", "cuda", "1")
        for version in ("2.13.0", "2.14.0"):
            self.publish("pypi", "torch", version, "Requires-Dist: cuda")

    def publish(self, index, name, version, *metadata):
        write_wheel(self._folder / index / name, name, version, *metadata)

    def run(self, script, *arguments, system="Linux"):
        uname = self._folder / "lent/uname"
        uname.write_text(f"#!/bin/sh\necho {system}\n")
        uname.chmod(0o755)
        environment = {
            "PATH": f"{uname.parent}:{os.defpath}",
            "PYTHONPATH": str(uname.parent),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{self._url}/pypi",
            "TORCH_INDEX_URL": f"{self._url}/pytorch",
            "no_proxy": "127.0.0.1",
        }
        command = [f"scripts/{script}", *arguments]
        return subprocess.run(
            command, cwd=self._clone, env=environment, capture_output=True, text=True, check=False
        )

    @property
    def downloads(self):
        return [path for path in self.requested if path.endswith(".whl")]


@pytest.fixture
def machine(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield Machine(tmp_path, server)
        finally:
            server.shutdown()
            thread.join()


def test_torch_comes_from_the_cpu_index_and_what_it_needs_from_pips_own(machine):
    machine.publish("pytorch", "torch", "2.13.0+cpu", "Requires-Dist: sympy")
    done = machine.run("demo", "Hi")
    assert (done.returncode, done.stdout) == (0, "run Hi\n"), done.stderr
    assert machine.downloads == [
        f"/pytorch/torch/{CPU_BUILD}",
        "/pypi/sympy/sympy-1-py3-none-any.whl",
    ]


def test_a_cpu_index_that_fails_stops_the_demo_before_any_download(machine):
    done = machine.run("demo", "Hi")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Set TORCH_INDEX_URL" in done.stderr
    assert machine.requested == ["/pypi/torch/", "/pytorch/torch/"]


@pytest.mark.parametrize(("system", "wheel"), [("Linux", CPU_BUILD), ("Darwin", PYPI_BUILD)])
def test_no_other_index_is_asked_if_pips_own_has_the_right_build(machine, system, wheel):
    machine.publish("pypi", "torch", "2.13.0+cpu" if system == "Linux" else "2.13.0")
    done = machine.run("install_torch", ".venv/bin/python", system=system)
    assert done.returncode == 0, done.stderr
    assert machine.requested == ["/pypi/torch/", f"/pypi/torch/{wheel}"]
