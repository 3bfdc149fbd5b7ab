"""The command as a user runs it: in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support.server import HANG, Response, Server, answer, refusal, token

pytestmark = pytest.mark.slow

both_backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

APP = """
import itertools
from meshflow import Agent, Crew, Task, Team
from meshflow.testing import FunctionModel, ScriptedModel

print("imported")

async def count(request):
    for number in itertools.count():
        yield f"{number}\\n"

own = Agent("own", model=ScriptedModel("My own words, naïvely."))
mixed = Team([own, Agent("bare")])
endless = Agent("endless", model=FunctionModel(count))
broken = Agent("bro\\x1bken", model=ScriptedModel(RuntimeError("out of \\x1b[31mtea")))
partial = Team([broken, own], on_error="continue")
crew = Crew([Task("Write on {topic} for {task}", agent=own)])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    (tmp_path / "faulty.py").write_text("\nimport absent_dependency")
    # Found before the real ones, so the default model is never downloaded here.
    hide(tmp_path, "torch")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def hide(folder, *modules):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    (folder / "sitecustomize.py").write_text(code)


@pytest.fixture
def serve(monkeypatch):
    @contextmanager
    def serve(*responses):
        with Server(*responses) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            yield server

    return serve


@contextmanager
def started(*arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-W", "error", "-m", "meshflow", "run", *arguments]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments):
    with started(*arguments) as process:
        out, err = process.communicate()
    return process.returncode, out, err


@both_backends
def test_the_built_in_team_streams_from_a_server(serve, backend):
    with serve(answer("Plan", "."), answer("Facts."), answer("Text.")) as server:
        outcome = run("Go", "--model", "openai:m", "--backend", f" {backend.upper()}")
    assert outcome == (0, "[planner]\nPlan.\n\n[researcher]\nFacts.\n\n[writer]\nText.\n", "")
    assert "Facts." in server.requests[2].json["messages"][-1]["content"]


def test_json_shows_the_chunks_of_the_chosen_pattern(serve, monkeypatch):
    monkeypatch.setenv("MESHFLOW_MODEL", "openai:ambient")
    with serve(answer("Hi")) as server:
        status, out, _ = run("Go", "--pattern", "Parallel", "--json")
    last = json.loads(out.splitlines()[-1])
    assert (status, last["kind"]) == (0, "done")
    assert last["content"] == "[planner]\nHi\n\n[researcher]\nHi\n\n[writer]\nHi"
    assert {request.json["model"] for request in server.requests} == {"ambient"}


def test_a_target_keeps_its_own_models_unless_one_is_given(serve, monkeypatch):
    monkeypatch.setenv("MESHFLOW_MODEL", "openai:ambient")
    with serve(answer("Served.")) as server:
        assert "My own words" in run("Go", "--target", "app:mixed")[1]
        assert "My own words" not in run("Go", "--target", "app:mixed", "--model", "openai:flag")[1]
    assert [request.json["model"] for request in server.requests] == ["ambient", "flag", "flag"]


@pytest.mark.parametrize("target", [[], ["--target", "app:mixed"]])
def test_agents_with_no_model_get_the_default_one(target):
    status, out, err = run("Go", *target)
    assert status == 1
    assert "a tiny model" in err
    assert "SmolLM2-135M-Instruct: torch is not installed. Install the `local` extra" in err
    assert ("My own words" in out) == bool(target)


def test_a_target_may_be_a_path_and_the_output_any_encoding(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    outcome = run("Go", "--target", " ./app.py:own")
    assert outcome == (0, "[own]\nMy own words, na?vely.\n", "imported\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "must not be blank"),
        (["Go", "--model", "gpt"], "PROVIDER:NAME"),
        (["Go", "--pattern", "circle"], "pattern must be one of sequential, parallel"),
        (["Go", "--pattern", "parallel", "--target", "app:own"], "not allowed with"),
        (["Go", "--target", "app"], "MODULE:NODE"),
        (["Go", "--target", "absent:team"], "there is no module 'absent'"),
        (["Go", "--target", "faulty:team"], "faulty.py, line 2"),
        (["Go", "--target", "app:team"], "its nodes are: own, mixed"),
        (["Go", "--target", "app:count"], "must be a node"),
        (["Go", "--backend", "trio"], "`trio` extra"),
        (["Go", "\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_a_mistake_on_the_command_line_is_explained(arguments, message, folder):
    hide(folder, "torch", "trio")
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


@both_backends
def test_a_failed_run_exits_with_its_cause(serve, backend):
    with serve(refusal(404, "no such model")):
        status, _, err = run("Go", "--model", "openai:m", "--backend", backend)
    assert status == 1
    assert err.startswith("meshflow: planner failed: ModelError: ")
    assert "no such model" in err


def test_a_partial_run_succeeds_and_reports_its_failure_as_text():
    status, _, err = run("Go", "--target", "app:partial")
    assert status == 0
    assert err.endswith("meshflow: bro\\x1bken failed: RuntimeError: out of \\x1b[31mtea\n")


@posix_only
@both_backends
def test_ctrl_c_closes_the_stream_in_order(serve, backend):
    with (
        serve(Response([token("Hm"), HANG])),
        started("Go", "--model", "openai:m", "--json", "--backend", backend) as process,
    ):
        kinds = [json.loads(process.stdout.readline())["kind"] for _ in range(2)]
        process.send_signal(signal.SIGINT)
        kinds += [json.loads(line)["kind"] for line in process.stdout]
        assert (process.wait(), process.stderr.read()) == (
            130,
            "meshflow: cancelled: interrupted\n",
        )
    assert kinds == ["node_start", "token", "node_cancelled", "error", "done"]


@posix_only
@both_backends
def test_ctrl_c_does_not_wait_for_a_model_to_load(folder, backend):
    hide(folder)
    (folder / "torch.py").write_text(
        "import threading\n"
        "download = threading.Thread(target=threading.Event().wait, daemon=False)\n"
        "download.start(); print('loading', flush=True); download.join()"
    )
    with started("Go", "--backend", backend) as process:
        assert process.stdout.readline() == "loading\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "Traceback" not in process.stderr.read()


@posix_only
@both_backends
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_stops_the_run_quietly(backend, form):
    with started("Go", "--target", "app:endless", "--backend", backend, *form) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, "imported\n")


@posix_only
@pytest.mark.parametrize("has_rich", [True, False])
def test_a_terminal_gets_panes_if_rich_is_installed(folder, has_rich, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    if not has_rich:
        hide(folder, "rich")
    ours, theirs = os.openpty()
    screen = b""
    with open(ours, "rb", 0) as terminal, started("Go", "--target", "app:own", stdout=theirs) as p:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := terminal.read(4096):
                screen += data
        assert p.wait() == 0
    assert b"My own words" in screen
    assert (b"tokens out" in screen) == has_rich


def test_a_crew_takes_inputs_and_its_task_is_optional():
    status, out, _ = run("--target", "app:crew", "--input", " topic = a=b", "kids")
    assert (status, "(task: Write on a=b for kids)" in out) == (0, True)
    status, _, err = run("--target", "app:crew", "--input", "task=kids")
    assert (status, "no input for 'topic'" in err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "app:own"], "a TASK is required"),
        (["go", "--target", "app:own", "--input", "a=b"], "--input is for a Crew"),
        (["--target", "app:crew", "--input", "bees"], "must be KEY=VALUE"),
    ],
)
def test_tasks_and_inputs_must_suit_the_target(arguments, cause):
    status, _, err = run(*arguments)
    assert (status, cause in err) == (2, True)
