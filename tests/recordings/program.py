"""The program that wrote `tests/formats/recording-1.json`, so its names and keys must stay."""

import anyio

from meshflow import (
    Agent,
    Approve,
    Citation,
    Crew,
    Flow,
    ModelError,
    Task,
    ToolCall,
    tool,
)
from meshflow.middleware import Redact
from meshflow.testing import ScriptedModel
from tests.durable.test_formats import Scripted
from tests.durable.test_formats import program as first_program

TASK = "Order 42 \N{EURO SIGN} \udc80\n" + "A line that is long enough to be pointed at. " * 3


def program(log):
    """Beside all that the first release could save, it makes each kind of entry added since."""

    @tool(background=True)
    async def build() -> str:
        log.append("build")
        return "built"

    @tool(needs_approval=True, editable=True)
    async def pay(cents: int) -> str:
        log.append("pay")
        return f"paid {cents} by card 4242"

    @tool(on_client=True)
    def locate() -> str: ...

    def agent(name, *replies, **settings):
        return Agent(name, model=Scripted(name, replies, log), **settings)

    calls = [ToolCall("build"), ToolCall("pay", {"cents": 900}), ToolCall("locate")]
    cashier = agent(
        "cashier", calls, "Paid.", tools=[build, pay, locate], middleware=[Redact("4242")]
    )
    scholar = Agent(
        "scholar", model=ScriptedModel(["Bees.", Citation("https://b.example", "B", 0, 4)])
    )
    crew = Crew(
        [Task("Go", agent=agent("keen", "Yes.")), Task("On", agent=agent("out", ModelError("out")))]
    )

    @Flow
    async def newer(ctx, task):
        first = await ctx.run(first_program(log), task)
        await ctx.run(scholar, f"{task}\nAnd bees?")
        await ctx.run(crew, task, check=False)
        return f"{first.output} | {(await ctx.run(cashier, task)).output}"

    return newer


async def record(journal, node):
    answers = {"ask": "yes", "refund": True, "pay": Approve({"cents": 9}), "locate": "Oslo"}
    for attempt in range(9):
        stream = node.stream_chunks(TASK, journal=journal, run_id="order-42")
        if attempt == 1:
            await stream.send("And hurry.")
        with anyio.fail_after(20):
            if (result := await stream.wait()).status != "paused":
                break
        for call in result.pending:
            await journal.answer("order-42", call.id, answers[call.name])
    return result, await journal.export("order-42")
