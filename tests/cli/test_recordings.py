"""`meshflow runs show --steps`, `runs export` and `run --replay`."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.cli.test_runs import commands, meshflow  # noqa: F401

TEAM = """
from desk import Clerk, send, trusted
from meshflow import Agent, Team, ToolCall
from meshflow.testing import ScriptedModel

noisy = Agent("no\\x1bisy", model=ScriptedModel("\\x1b[2J\\r\\n" + "x" * 200))
team = Team([trusted, noisy], name="team")
other = Team([trusted, Agent("quiet")], name="team")
eager = Agent("trusted", model=ScriptedModel(ToolCall("send", {"to": "bob"})), tools=[send])
"""


@pytest.fixture
def command(meshflow, monkeypatch):  # noqa: F811
    Path("teams.py").write_text(TEAM)
    monkeypatch.setenv("MESHFLOW_JOURNAL", "runs.db")
    yield meshflow
    sys.modules.pop("teams", None)


def sent():
    return sys.modules["desk"].sent


def test_the_steps_are_a_tree_with_control_characters_spelled_out(command):
    assert command("run --target teams:team --run-id r 'Write\nnow'")[0] == 0
    status, out, _ = command("runs show r --steps")
    tree = re.sub(r"\d+\.\d\d s", "T", re.sub(r"\d+ tokens", "N tokens", out)).partition("\n\n")[2]
    assert status == 0 and tree.splitlines()[:8] == [
        "team",
        "  trusted",
        "    member 0 / reply 1  model  at T  took T  N tokens in 1 request",
        "      in     Write\\nnow",
        "    member 0 / reply 1 / call 0  tool send  at T  took T",
        '      in     {"to": "a\\u202enn"}',
        "      out    sent",
        "    member 0 / reply 2  model  at T  took T  N tokens in 1 request",
    ]
    assert "  no\\u001bisy\n" in out and out.endswith(f"\\u001b[2J\\r\\n{'x' * 94}...\n")
    assert all(line.isprintable() for line in out.split("\n"))
    shown = json.loads(command("runs show r --steps --json")[1])
    assert shown["steps"][-1]["output"] == "\x1b[2J\r\n" + "x" * 200
    assert sum(step["usage"]["tokens"] for step in shown["steps"]) == shown["usage"]["tokens"]
    assert "steps" not in json.loads(command("runs show r --json")[1])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_exported_run_is_replayed_and_forked(command, backend):
    _, first, _ = command("run --target teams:team --run-id r Write")
    status, out, _ = command("runs export r")
    assert status == 0 and out.isascii() and command("runs export r -o run.json")[:2] == (0, "")
    assert json.loads(out) == json.loads(Path("run.json").read_bytes())
    replay = f"run --replay run.json --backend {backend} --target"
    assert command(f"{replay} teams:team") == (0, first, "")
    status, _, err = command(f"{replay} teams:other")
    assert status == 1 and "recorded: the agent 'no\\x1bisy'" in err and "'quiet'" in err
    sys.modules.pop("teams")
    status, out, _ = command(f"{replay} teams:team --until 'member 0 / reply 1' --json")
    assert (status, json.loads(out.splitlines()[-1])["metadata"]["status"]) == (0, "completed")
    assert len(sent()) == 1


def test_a_fork_waits_for_approval_and_says_how_to_go_on(command):
    command("run --target desk:trusted --run-id r Write")
    command("runs export r --output run.json")
    fork = "run --target teams:eager --replay run.json --until 'reply 1'"
    status, _, err = command(fork)
    assert status == 3 and "add --journal" in err and len(sent()) == 1
    sys.modules.pop("teams")
    status, _, err = command(f"{fork} --run-id fork")
    approve, _, resume = commands(err)
    assert status == 3 and "'--until=reply 1'" in resume and command(approve)[0] == 0
    command(resume)
    assert sent()[1:] == ["bob"]


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("runs export nope", 1, "no run 'nope'"),
        ("runs export r -o missing/run.json", 2, "cannot write 'missing/run.json'"),
        ("runs export r -o ./runs.db", 2, "the journal itself"),
        ("run --until end Hi", 2, "--until goes with --replay"),
        ("run --replay run.json Hi", 2, "takes no TASK"),
        ("run --replay run.json --run-id x", 2, "give it an --until"),
        ("run --replay nope.json", 2, "cannot read 'nope.json'"),
        ("run --replay note.txt", 2, "it is not JSON"),
        ("run --target desk:trusted --replay run.json --until x", 2, "no step at the address 'x'"),
    ],
)
def test_a_mistake_is_named(command, line, status, cause):
    command("run --target desk:trusted --run-id r Write")
    command("runs export r -o run.json")
    got, out, err = command(line)
    assert (got, out) == (status, "") and cause in err
