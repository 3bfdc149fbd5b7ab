"""A fork with a journal is killed in a tool and in a reply, and goes on."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys
import anyio
from meshflow import Agent, ToolCall
from meshflow.durable import Journal
from meshflow.models import Model, Reply

backend, dies_in = sys.argv[1:]

def die_in(place):
    if place == dies_in:
        os.kill(os.getpid(), signal.SIGKILL)

async def send(to: str) -> str:
    print(to, flush=True)
    die_in(to)
    return "sent"

class Sender(Model):
    def __init__(self, *names):
        self.names = names

    async def generate(self, request, emit):
        die_in(f"reply {(count := len(request.messages) // 2) + 1}")
        return Reply(tool_calls=[ToolCall("send", {"to": to}) for to in self.names[count:][:1]])

async def approve(call):
    return True

async def main():
    agent = Agent("a", model=Sender("ann"), tools=[send])
    with Journal("runs.db", lease=0.3) as journal:
        await agent.run("go", journal=journal, run_id="r")
        own = {"journal": journal, "run_id": "fork", "model": Sender("bob", "ann", "cy", "ann")}
        recording = await journal.export("r")
        print((await recording.replay(agent, until="reply 1", approve=approve, **own)).status)

anyio.run(main, backend=backend)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_killed_fork_repeats_no_effect_of_its_recording_or_its_own(backend, tmp_path):
    printed = []
    for place in ("bob", "reply 3", "reply 4", "nowhere"):
        command = [sys.executable, "-c", PROGRAM, backend, place]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == (0 if place == "nowhere" else -signal.SIGKILL), process.stderr
        printed += process.stdout.split()
    assert printed == ["ann", "bob", "cy", "completed"]
