"""`meshflow run --journal` and `meshflow runs`."""

import json
import os
import shlex
import signal
import sys

import pytest

from meshflow.cli import main

APP = """
import os, signal
from meshflow import Agent, Crew, Flow, Task, ToolCall, tool
from meshflow.models import Model, Reply

sent, presses = [], []

class Clerk(Model):
    async def generate(self, request, emit):
        task, *_, last = *request.messages, request.messages[-1]
        if last.role == "tool":
            await emit(f"{task.content} with {len(task.files)} files: {last.content}")
            return Reply()
        if task.content == "deploy":
            os.kill(os.getpid(), signal.SIGTERM)
        if task.content == "interrupt" and not presses:
            presses.append(signal.raise_signal(signal.SIGINT))
        call_id = "a\\u200bb " if task.content == "hide" else "-x; rm $HOME"
        return Reply(tool_calls=[ToolCall("send", {"to": "a\\u202enn"}, id=call_id)])

def send(to: str) -> str:
    sent.append(to)
    return "sent"

clerk = Agent("clerk", model=Clerk(), tools=[tool(send, needs_approval=True)])
editor = Agent("editor", model=Clerk(), tools=[tool(send, needs_approval=True, editable=True)])
browser = Agent("browser", model=Clerk(), tools=[tool(send, on_client=True)])
trusted = Agent("trusted", model=Clerk(), tools=[send])
crew = Crew([Task("Write to {who}", agent=clerk)])

@Flow
async def curious(ctx, task):
    return repr(await ctx.ask("How many?"))
"""


@pytest.fixture
def meshflow(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, and returns its status, stdout and stderr."""
    (tmp_path / "desk.py").write_text(APP)
    (tmp_path / "note.txt").write_text("A note.")
    (tmp_path / "empty.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line):
        try:
            status = main(shlex.split(line.strip().removeprefix("meshflow ")))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    yield call
    sys.modules.pop("desk", None)


def commands(text):
    return [line for line in text.splitlines() if line.startswith("  meshflow ")]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("start", "output"),
    [
        ("Hello --file note.txt --target desk:clerk", "Hello with 1 files: sent"),
        ("--input who=Ann --target desk:crew", "Write to Ann with 0 files: sent"),
    ],
)
def test_a_paused_run_prints_the_commands_that_finish_it(meshflow, backend, start, output):
    status, _, told = meshflow(
        f"run {start} --journal 'my runs.db' --run-id 42 --backend {backend}"
    )
    assert status == 3 and 'clerk wants to call send with {"to": "a\\u202enn"}' in told
    approve, deny, resume = commands(told)
    assert meshflow(resume)[0] == 3
    assert meshflow(approve) == (0, "", "")
    status, _, told = meshflow(deny)
    assert status == 1 and "has a verdict already" in told
    for line in (resume, f"run {start} --journal 'my runs.db' --run-id 42"):
        status, printed, _ = meshflow(line)
        assert status == 0 and output in printed and len(sys.modules["desk"].sent) == 1


def test_a_call_whose_id_is_not_printable_can_be_answered(meshflow):
    told = meshflow("run hide --target desk:clerk --journal runs.db")[2]
    approve, _, resume = commands(told)
    assert "\u200b" not in told and meshflow(approve) == (0, "", "")
    assert "sent" in meshflow(resume)[1]


def test_runs_lists_shows_answers_and_forgets(meshflow, monkeypatch):
    monkeypatch.setenv("MESHFLOW_JOURNAL", "runs.db")
    meshflow("run Hello --target desk:clerk --run-id one")
    meshflow("run Hello --target desk:curious --run-id two")
    meshflow("run Hello --target desk:trusted --run-id three")
    meshflow("run Hello --target desk:trusted")  # without an id, the variable is not used
    rows = [line.split()[:3] for line in meshflow("runs")[1].splitlines()[1:]]
    assert rows == [["one", "paused", "1"], ["two", "paused", "1"], ["three", "completed", "0"]]
    for line in ("runs --status Paused --json", "runs --json list --status paused"):
        one, two = map(json.loads, meshflow(line)[1].splitlines())
        assert one["pending"][0]["tool"] == "send" and one["usage"]["requests"] == 1
    assert json.loads(meshflow("runs show two --json")[1]) == {**two, "task": "Hello"}

    waiting = map(json.loads, meshflow("runs waiting --json")[1].splitlines())
    assert [(call["run_id"], call["tool"]) for call in waiting] == [("one", "send"), ("two", "ask")]
    assert meshflow("runs waiting --owner ann")[1] == ""

    shown = meshflow("runs show two")[1]
    assert commands(meshflow("runs waiting")[1])[2:] == commands(shown)
    assert 'curious asks {"question": "How many?"}' in shown and "task     Hello" in shown
    assert meshflow(commands(shown)[0].replace("JSON", "'[3]'"))[0] == 0
    assert "[3]" in meshflow("run --target desk:curious --run-id two")[1]
    meshflow(
        commands(meshflow("runs show one")[1])[1].replace("--deny", "--deny --reason 'not now'")
    )
    assert "denied: not now" in meshflow("run --target desk:clerk --run-id one")[1]

    assert [meshflow(f"runs {action} one")[0] for action in ("forget", "forget", "show")] == [
        0,
        1,
        1,
    ]


def test_an_edit_is_checked_when_the_run_resumes(meshflow):
    _, edit, _, resume = commands(meshflow("run Hello --target desk:editor --journal runs.db")[2])
    assert meshflow(edit.replace("JSON", "'[1]'"))[0] == 2
    assert meshflow(edit.replace("JSON", """'{"to": 1}'"""))[0] == 0
    assert "the last edit failed: invalid arguments: Expected `str`" in meshflow(resume)[2]
    assert meshflow(edit.replace("JSON", """'{"to": "bob"}'"""))[0] == 0
    assert meshflow(resume)[0] == 0 and sys.modules["desk"].sent == ["bob"]


@pytest.mark.parametrize(
    ("given", "told"), [("--value '[1]'", "[1]"), ("--deny --reason offline", "offline")]
)
def test_a_tool_on_the_client_takes_its_result(meshflow, given, told):
    run = "run go --target desk:browser --journal runs.db --run-id r"
    answer = "runs answer --journal runs.db {} -- r '-x; rm $HOME'".format
    assert "waits for the result of send" in "".join(meshflow(run)[1:])
    assert "runs on the client" in meshflow(answer("--approve"))[2]
    assert meshflow(answer(given))[0] == 0
    assert f"0 files: {told}" in meshflow(run)[1] and not sys.modules["desk"].sent


def test_a_run_without_an_id_is_given_one(meshflow):
    _, _, told = meshflow("run Hello --target desk:trusted --journal runs.db")
    assert json.loads(meshflow("runs --journal runs.db --json")[1])["id"] == told.split()[-1]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigterm_suspends_the_run(meshflow):
    before = signal.getsignal(signal.SIGTERM)
    status, _, told = meshflow("run deploy --target desk:trusted --journal runs.db --run-id r")
    assert (status, sys.modules["desk"].sent) == (3, []) and signal.getsignal(
        signal.SIGTERM
    ) == before
    assert meshflow(*commands(told))[0] == 0


def test_ctrl_c_says_how_to_resume(meshflow):
    status, _, told = meshflow("run interrupt --target desk:trusted --journal runs.db")
    assert status == 130 and meshflow(*commands(told))[0] == 0


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        ("clerk", "--approve", "--value '\"yes\"'"),
        ("curious", "--value JSON", "--deny --reason no"),
    ],
)
def test_a_verdict_of_the_wrong_kind_is_refused(meshflow, target, right, wrong):
    line = commands(meshflow(f"run Hello --target desk:{target} --journal runs.db")[2])[0]
    status, _, told = meshflow(line.replace(right, wrong))
    assert status == 2 and right in told and meshflow(line.replace("JSON", "3"))[0] == 0


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run Hello --target desk:clerk --run-id r", 2, "--journal FILE"),
        ("run Hello --target desk:clerk --journal note.txt", 2, "not a meshflow journal"),
        ("run --target desk:clerk --journal runs.db --run-id typo", 2, "has no run 'typo'"),
        ("run Other --target desk:clerk --journal runs.db --run-id r", 1, "a different task"),
        ("run --target desk:trusted --journal runs.db --run-id r", 1, "the name 'clerk'"),
        ("runs --journal typo.db", 2, "there is no journal typo.db"),
        ("runs --journal empty.txt", 2, "there is no journal empty.txt"),
        (f"runs --journal {'x' * 300}", 2, "there is no journal"),
        ("runs --journal 'host=db password=hunter2'", 2, "not 'host=...'"),
        ("run Hello --target desk:clerk --journal :memory:", 2, "give a file"),
        ("run --target desk:crew --journal runs.db --run-id typo", 2, "an --input for 'who'"),
        ("runs --journal runs.db --status done", 2, "status must be one of"),
        ("runs answer r typo --approve --journal runs.db", 1, "has not asked about a call 'typo'"),
        ("runs answer r c --journal runs.db", 2, "--approve --deny --value is required"),
        ("runs answer r c --value yes --journal runs.db", 2, "--value must be JSON"),
        ("runs answer r c --approve --reason x --journal runs.db", 2, "goes with --deny"),
    ],
)
def test_mistakes_name_their_cause(meshflow, line, status, words):
    meshflow("run Hello --target desk:clerk --journal runs.db --run-id r")
    got, _, told = meshflow(line)
    assert got == status and words in told and not os.path.exists("typo.db")
