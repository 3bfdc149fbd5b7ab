"""What a type checker infers in a user's program."""

from pathlib import Path

from mypy import api

PROGRAM = """
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import assert_type

from meshflow import Agent, ChatMessage, Flow, FlowContext, GroupChat, GroupChatManager
from meshflow import AgentContext, File, Result, Stream, Team, ToolContext, Usage, tool
from meshflow.middleware import InputGuard, Middleware, OutputGuard, Redact, Trim
from meshflow.models import Emit, Reply, Request, ask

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

@Flow
async def with_deps(ctx: FlowContext[City], task: str) -> str:
    return assert_type(ctx.deps, City).name

class Guard(Middleware):
    async def model(
        self,
        ctx: AgentContext[City],
        request: Request,
        emit: Emit,
        proceed: Callable[[Request, Emit], Awaitable[Reply]],
    ) -> Reply:
        assert_type((ctx.deps, (await ctx.run(typed, ctx.task)).value), tuple[City, City])
        return await ask("ollama:m", request, emit)

async def on_topic(ctx: AgentContext[City], text: str) -> bool | str:
    return ctx.deps.name in text or "off topic"

def rules(ctx: AgentContext[City]) -> str:
    return ctx.deps.name

def known(ctx: AgentContext[City], city: City) -> None: ...

guards = [InputGuard(on_topic), OutputGuard(on_topic), Redact("a"), Trim(9, summarizer=plain)]
guarded = Agent("e", instructions=rules, output_type=City, validate=known, middleware=guards)
assert_type(guarded.run_sync("go", files=[File(b"", "text/csv")], model=lambda a: None).value, City)
assert_type(Team([typed, plain], "handoff").stream_answer("go"), Stream[str])

async def bill(result: Result) -> None: ...

async def main() -> None:
    assert_type((await typed.run("go")).value, City)
    assert_type(await plain.run("go"), Result[None])
    assert_type((await Agent("c", output_type=list[City]).run("go")).value, list[City])
    assert_type(Team([typed, plain, flow]).stream("go").map(lambda c: c.content), Stream[str])
    assert_type(Agent("d", middleware=[Guard()]).stream("go", middleware=[Guard()]).usage, Usage)
    chat = GroupChat([typed, plain], speaker_selection=lambda turns, agents: agents[0])
    assert_type(GroupChatManager(chat).stream("go"), Stream[ChatMessage])
"""


def test_mypy_infers_the_output_type(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parent.parent)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, _, status = api.run([str(program)])
    assert status == 0, report
