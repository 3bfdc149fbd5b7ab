"""What a type checker infers in a user's program."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from mypy import api

from meshflow import Agent, Flow, Node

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


# Each line that ends in `# refused` must have an error, and no other may.
DEPS = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type

import attrs

from meshflow import Agent, AgentContext, ClientTools, Flow, FlowContext, Node, Result, Team
from meshflow import ToolContext, Toolset, tool

@dataclass
class Shop:
    name: str

class Outlet(Shop): ...

class Bank: ...

def stock(ctx: ToolContext[Shop], item: str) -> int: return 1
async def pay(ctx: ToolContext[Bank], cents: int) -> str: return ""
def add(a: float, b: float) -> float: return a + b
def now() -> str: return ""
def pick(size: Literal["s", "m"]) -> str: return size
def of_shop(ctx: AgentContext[Shop]) -> str: return ctx.deps.name
def of_bank(ctx: AgentContext[Bank]) -> str: return ""
def for_bank(ctx: AgentContext[Bank]) -> list[object]: return []

@tool(timeout=1)
def transfer(ctx: ToolContext[Bank]) -> str: return ""

teller = Agent("teller", deps_type=Bank, tools=[pay, transfer])
clerk = Agent("clerk", deps_type=Shop, tools=[stock, add, now, tool(pick)], instructions=of_shop)
typed = Agent("a", deps_type=Outlet, output_type=Shop, tools=[stock, tool(stock), clerk])
Agent("a", deps_type=Shop, tools=[ClientTools(), Toolset(lambda ctx: [stock]), Team([teller])])
assert_type(clerk, Agent[None, Shop])
assert_type(typed.run_sync("go", deps=Outlet("x")).value, Shop)
clerk.run_sync("go", deps=Outlet("x"))

clerk.run_sync("go", deps=Bank())  # refused
clerk.stream("go", deps=None)  # refused
clerk.stream_chunks("go", deps="shop")  # refused
typed.stream_values("go", deps=Shop("x"))  # refused
a = Agent("a", deps_type=Shop, tools=[pay])  # refused
b = Agent("a", deps_type=Shop, tools=[tool(stock), transfer])  # refused
c = Agent("a", deps_type=Shop, tools=[tool(pay, background=True)])  # refused
d = Agent("a", deps_type=Shop, tools=[teller])  # refused
e = Agent("a", deps_type=Shop, tools=[Toolset(for_bank)])  # refused
f = Agent("a", deps_type=Shop, instructions=of_bank)  # refused

loose = Agent("loose", tools=[stock, pay, transfer, pick, teller], instructions=of_bank)
assert_type(loose, Agent[None, Any])
loose.run_sync("go", deps=3)
class Own(Agent):
    def greet(self) -> str: return self.name
Own("own").greet()
class Desk:
    def open(self, ctx: ToolContext[Shop]) -> str: return ""
Agent("a", deps_type=Shop, tools=[Desk().open])
named: Agent[Shop] = Agent("a", output_type=Shop)
nodes: list[Node[Any]] = [clerk, teller, attrs.evolve(loose, name="other")]

@Flow
async def flow(ctx: FlowContext[Outlet], task: str) -> Result[Shop]:
    return await ctx.run(typed, task)

assert_type(flow.run_sync("go", deps=3).value, Shop)
"""


def by_mypy(paths):
    report, _, _ = api.run(list(map(str, paths)))
    return report, re.findall(r"(\w+)\.py:(\d+): error", report)


def by_pyright(paths):
    pytest.importorskip("pyright")
    if shutil.which("node") is None:
        pytest.skip("pyright would download Node.js")
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, *paths]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    report = subprocess.run(command, env=offline, capture_output=True, text=True).stdout
    return report, re.findall(r"(\w+)\.py:(\d+):\d+ - error", report)


@pytest.mark.parametrize("check", [by_mypy, pytest.param(by_pyright, marks=pytest.mark.slow)])
def test_a_checker_infers_the_output_type_and_refuses_wrong_deps(monkeypatch, tmp_path, check):
    monkeypatch.chdir(Path(__file__).parent.parent)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "deps.py").write_text(DEPS)
    report, errors = check(sorted(tmp_path.glob("*.py")))
    lines = enumerate(DEPS.splitlines(), 1)
    refused = {("deps", str(number)) for number, line in lines if line.endswith("# refused")}
    assert set(errors) == refused, report


def test_the_types_can_be_written_out_in_a_program_that_runs():
    assert Agent[int]("a").name == Agent[int, str]("a", deps_type=str).name == "a"
    assert get_args(Node[int, str]) == (int, str) and get_args(Flow[int]) == (int,)
