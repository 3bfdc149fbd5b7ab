"""A virtual environment for each contestant, and a way to run code in it with nothing reporting."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from benchmarks.compare.contestants import OURS

ROOT = Path(__file__).parents[2]

# These are all the variables a contestant gets, so it sees no key, proxy or exporter of the user's.
# pydantic-ai traces only when asked to in code.
QUIET = {
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYTHON_DOTENV_DISABLED": "1",  # CrewAI would read the user's .env
}


class Environment:
    def __init__(self, cache, name):
        self.name = name
        self.folder = cache / name
        self.python = self.folder / "bin/python"
        self.requirements = Path(__file__).parent / "contestants" / f"{name}.txt"

    def install(self):
        """Build the environment, unless it was built from the same pins."""
        stamp = self.folder / "built-from"
        source = f"{sys.version}\n{ROOT}\n{self.requirements.read_text()}"
        if self.name in OURS:
            source += (ROOT / "pyproject.toml").read_text()
            source += self.requirements.with_name("meshflow.txt").read_text()
        if stamp.exists() and stamp.read_text() == source:
            return
        print(f"Installing {self.name}", file=sys.stderr)
        venv.create(self.folder, clear=True, symlinks=True, with_pip=True)
        # With --ignore-installed the report lists what the pins need, and not what venv put there.
        pip = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", "--ignore-installed"]
        report = self.folder / "report.json"
        subprocess.run([*pip, "--report", report, "-r", self.requirements], cwd=ROOT, check=True)
        stamp.write_text(source)

    def distributions(self):
        report = json.loads((self.folder / "report.json").read_text(encoding="utf-8"))
        found = (item["metadata"] for item in report["install"])
        return {each["name"].lower().replace("_", "-"): each["version"] for each in found}

    def run(self, module, *arguments, borrowing=None):
        """Run a module of this package in a fresh process, and return the JSON that it prints."""
        paths = [ROOT, *(borrowing.folder.glob("lib/*/site-packages") if borrowing else ())]
        with tempfile.TemporaryDirectory() as home:  # CrewAI writes files there
            process = subprocess.run(
                [self.python, "-m", f"{__package__}.{module}", self.name, *arguments],
                env={**QUIET, "HOME": home, "PYTHONPATH": os.pathsep.join(map(str, paths))},
                cwd=home,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=120,
            )
        if process.returncode:
            sys.exit(f"{self.name} failed in {module} {' '.join(arguments)}:\n{process.stderr}")
        return json.loads(process.stdout.splitlines()[-1])
