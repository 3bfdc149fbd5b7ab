"""Approval on a real terminal. Each process is asked several questions, since starting is slow."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cli.test_command import both_backends, posix_only

pytestmark = posix_only

APP = r"""
import fcntl, os, signal, termios, threading
import anyio
from meshflow import Agent, Flow, Team, ToolCall, ToolContext, tool
from meshflow.testing import FunctionModel, ScriptedModel

if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that the key Ctrl-C sends a signal

@tool(needs_approval=True)
async def pay(to: str) -> str:
    with open("paid", "a") as file:
        print(to[:3], file=file)
    return "paid"

def clerk(*names):
    calls = [ToolCall("pay", {"to": name}) for name in names]
    return Agent("cl\x1b[2Jerk", model=ScriptedModel([*calls], "All done"), tools=[pay])

async def signalled():
    with anyio.open_signal_receiver(signal.SIGUSR1) as signals:
        await anext(signals)

async def chatter(request):
    await signalled()
    for _ in range(200):  # more than the buffer holds
        yield "chat "
    os.write(2, b"<chatted>")

several = Team(
    [
        Agent("other", model=FunctionModel(chatter)),
        clerk("ann\x1b[2J\x9b\r\u202e é[/b]" + "x" * 5000 + "end", "bob", "cat", "dan"),
    ],
    "parallel",
)
one = clerk("ann")

@tool(shield=True)
async def delegate(ctx: ToolContext) -> str:
    return (await ctx.run(clerk("cat"), "Go")).output

@Flow
async def timed(ctx, task):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: ctx.run(clerk("ann"), task, quiet=True))
        await signalled()
        tasks.cancel_scope.deadline = anyio.current_time()
    os.write(2, b"<%d thread>" % threading.active_count())
    boss = Agent("boss", model=ScriptedModel(ToolCall("delegate")), tools=[delegate])
    return await ctx.run(boss if task == "shielded" else clerk("bob"), task)
"""

COMMAND = [sys.executable, "-W", "error", "-m", "meshflow", "run"]


@pytest.fixture(autouse=True)
def paid(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    (tmp_path / "paid").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    return lambda: (tmp_path / "paid").read_text().split()


class Terminal:
    def __init__(self, file, process):
        self.file, self.process, self._unread = file, process, b""

    def until(self, text):
        """What is printed from now until the end of `text`."""
        while (at := self._unread.find(text.encode())) < 0:
            assert select.select([self.file], [], [], 30)[0], self._unread
            self._unread += self.file.read(65536)
        end = at + len(text.encode())
        shown, self._unread = self._unread[:end], self._unread[end:]
        return shown.decode()

    def type(self, keys):
        self.file.write(keys.encode())

    def answer(self, keys):
        shown = self.until("Allow pay? [y/n] ")
        self.type(keys)
        return shown


@contextmanager
def on_terminal(*arguments, stdout=None):
    ours, theirs = os.openpty()
    streams = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
    with (
        open(ours, "r+b", 0) as file,
        subprocess.Popen([*COMMAND, *arguments], **streams, start_new_session=True) as process,
    ):
        os.close(theirs)
        try:
            yield Terminal(file, process)
        finally:
            process.kill()


@both_backends
def test_calls_are_asked_about_in_turn_while_the_panes_wait(backend, paid):
    with on_terminal("Go", "--target", "app:several", "--backend", backend) as terminal:
        terminal.type("y\n")  # too early to count
        question = terminal.until("[y/n] ").rpartition("cl\\u001b[2Jerk wants to call pay with ")[2]
        assert json.loads(question.partition("Allow")[0])["to"].endswith("x" * 5000 + "end")
        assert "ann\\u001b[2J\\u009b\\r\\u202e é[/b]" in question
        assert not re.search("[\x1b\x9b\u202e]", question)
        terminal.process.send_signal(signal.SIGUSR1)
        assert terminal.until("<chatted>") == "<chatted>"
        terminal.type("yeah, no\n")
        assert "Please type y or n" in terminal.answer("\n")
        assert "Please type y or n" in terminal.answer(" No \n")
        shown = terminal.answer("  YES \r\n")
        assert (shown.count("chat"), '"bob"' in shown) == (200, True)
        assert '"to": "cat"\r\n}' in terminal.answer("\x04")
        assert "no answer, so it is denied" in terminal.answer("y\r")
        assert "All done" in terminal.until("total")
        assert terminal.process.wait() == 0
    assert paid() == ["bob", "dan"]


@pytest.mark.parametrize(
    ("backend", "task"), [("asyncio", "plain"), ("trio", "plain"), ("asyncio", "shielded")]
)
def test_a_timeout_or_ctrl_c_withdraws_the_question(backend, task, paid, tmp_path):
    arguments = [task, "--target", "app:timed", "--json", "--backend", backend]
    with (tmp_path / "out").open("w") as out, on_terminal(*arguments, stdout=out) as terminal:
        terminal.answer("y")
        terminal.until("y")
        terminal.process.send_signal(signal.SIGUSR1)
        assert "withdrawn" in terminal.until("<1 thread>")
        terminal.answer("\n")  # which does not finish the earlier answer
        assert "Please type y or n" in terminal.answer("y\x03")
        assert "withdrawn" in terminal.until("meshflow: cancelled: interrupted")
        assert terminal.process.wait() == 130
    last = json.loads((tmp_path / "out").read_text().splitlines()[-1])
    assert (last["kind"], last["metadata"]["status"], paid()) == ("done", "cancelled", [])


def test_with_no_terminal_nothing_is_approved(paid):
    command = [*COMMAND, "Go", "--target", "app:one"]
    process = subprocess.run(command, input="y\n", capture_output=True, text=True, check=False)
    assert (process.returncode, paid()) == (1, [])
    assert "the tool pay needs approval" in process.stderr
    assert "there is no terminal to ask on" in process.stderr
