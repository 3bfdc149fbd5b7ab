"""`meshflow mcp`, as a host starts it."""

import json
import signal
import subprocess
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client

from tests.serve.servers import PATIENCE, until
from tests.support import steering

TEAM = """
import atexit, os, subprocess, sys
from pathlib import Path
import anyio
from meshflow import Agent, ToolCall, tool
from meshflow.models import Model, Reply
from meshflow.serve import App

print("imported")
os.write(1, b"imported, beneath Python\\n")
atexit.register(print, "exiting")

def shout():
    print("shouted")
    sys.__stdout__.write("shouted, past sys.stdout\\n")
    subprocess.run("echo a child read [$(cat)]", shell=True)
    return "ok"

async def hang():
    Path("began").touch()
    await anyio.sleep_forever()

class Obedient(Model):
    async def generate(self, request, emit):
        if (last := request.messages[-1]).role == "user":
            return Reply(tool_calls=[ToolCall(last.content)])
        await emit(last.content)
        return Reply()

async def on_end(result):
    Path(result.status).touch()

refund = tool(lambda: "refunded", name="refund", needs_approval=True)
agent = Agent("clerk", model=Obedient(), tools=[shout, hang, refund])
settings = {"on_end": on_end}
app = App(agent, token="t", prepare=lambda request: settings, prepare_resume=lambda *_: settings)
"""


@pytest.fixture
def command(tmp_path, anyio_backend):
    (tmp_path / "team.py").write_text(TEAM)
    return lambda name: [
        sys.executable,
        "-m",
        "meshflow",
        "mcp",
        f"team:{name}",
        "--backend",
        anyio_backend,
    ]


def started(command, folder, task, capabilities=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    call(process := subprocess.Popen(command, cwd=folder, text=True, **pipes), task, capabilities)
    return process


def call(process, task, capabilities, **more):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": dict(capabilities),
    }
    params = {"name": "clerk", "arguments": {"task": task}, "_meta": meta, **more}
    request = {"jsonrpc": "2.0", "id": len(more), "method": "tools/call", "params": params}
    print(json.dumps(request), file=process.stdin, flush=True)


def test_stdout_has_only_the_protocol(command, tmp_path):
    with started(command("agent"), tmp_path, "shout") as process:
        response = json.loads(process.stdout.readline())
        rest, log = process.communicate(timeout=PATIENCE)
    assert (response["result"]["content"][0]["text"], rest, process.returncode) == ("ok", "", 0)
    assert set(log.splitlines()) == {
        *("imported", "imported, beneath Python", "shouted", "shouted, past sys.stdout"),
        *("a child read []", "exiting"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("how", ["end of input", "SIGTERM"])
def test_a_host_that_leaves_stops_the_run(command, tmp_path, how):
    with started(command("app"), tmp_path, "hang") as process:
        until((tmp_path / "began").exists, 60)
        process.send_signal(signal.SIGTERM) if how == "SIGTERM" else process.stdin.close()
        assert process.wait(PATIENCE) == 0
    assert (tmp_path / "cancelled").exists()


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_approves_and_cancels(command, tmp_path, mode):
    async def approve(context, params):
        return types.ElicitResult(action="accept", content={})

    program, *arguments = command("app")
    server = StdioServerParameters(command=program, args=arguments, cwd=tmp_path)
    with (tmp_path / "log").open("w") as log:
        async with Client(
            stdio_client(server, log), mode=mode, elicitation_callback=approve
        ) as client:
            result = await client.call_tool("clerk", {"task": "refund"})
            assert result.content[0].text == "refunded"
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.call_tool, "clerk", {"task": "hang"})
                await steering.until((tmp_path / "began").exists)
                tasks.cancel_scope.cancel()
            await steering.until((tmp_path / "cancelled").exists)


@pytest.mark.slow
def test_an_approved_run_does_not_outlive_a_killed_server(command, tmp_path):
    team = TEAM.replace("hang, refund]", "tool(hang, needs_approval=True)]")
    opened = (
        "from meshflow.durable import Journal\napp = App(agent, journal=Journal('j.db', lease=1),"
    )
    (tmp_path / "team.py").write_text(team.replace("app = App(agent,", opened))
    with started(command("app"), tmp_path, "hang", {"elicitation": {}}) as process:
        asked = json.loads(process.stdout.readline())["result"]
        answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
        call(process, "hang", {}, inputResponses=answers, requestState=asked["requestState"])
        until((tmp_path / "began").exists)
        process.kill()
    with subprocess.Popen(command("app"), cwd=tmp_path, stdin=subprocess.PIPE):
        until((tmp_path / "failed").exists, 60)
    assert not (tmp_path / "completed").exists()
