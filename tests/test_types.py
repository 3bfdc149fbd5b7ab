"""What a type checker infers in a user's program."""

from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from meshflow import Agent, ChatMessage, Flow, FlowContext, GroupChat, GroupChatManager
from meshflow import Result, Stream, Team, ToolContext, tool

@dataclass
class City:
    name: str

@tool(timeout=1)
def look(ctx: ToolContext[City]) -> str:
    return assert_type(ctx.deps, City).name

typed, plain = Agent("a", output_type=City, tools=[look]), Agent("b")

@Flow
async def flow(ctx: FlowContext, task: str) -> Result[City]:
    return assert_type(await ctx.run(typed, task), Result[City])

async def bill(result: Result) -> None: ...

async def main() -> None:
    assert_type((await typed.run("go")).value, City)
    assert_type(await plain.run("go"), Result[None])
    assert_type((await Agent("c", output_type=list[City]).run("go")).value, list[City])
    assert_type(Team([typed, plain, flow]).stream("go").map(lambda c: c.content), Stream[str])
    chat = GroupChat([typed, plain], speaker_selection=lambda turns, agents: agents[0])
    assert_type(GroupChatManager(chat).stream("go"), Stream[ChatMessage])
"""


def test_mypy_infers_the_output_type(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parent.parent)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, _, status = api.run([str(program)])
    assert status == 0, report
