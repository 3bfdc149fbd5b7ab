"""The target of the tests that kill servers and workers. It keeps its witnesses in the cwd."""

import os
import signal
from pathlib import Path

import anyio

from meshflow import Agent, tool


def witness(line):
    with open("effects", "a") as file:
        file.write(f"{line}\n")


async def work(name: str) -> str:
    """Takes until there is a file called `name`."""
    witness(f"{name} {os.getpid()} {anyio.get_cancelled_exc_class().__module__}")
    while not Path(name).exists():  # noqa: ASYNC110, ASYNC240  (another process makes it)
        await anyio.sleep(0.01)
    return f"{name} is done"


def refund() -> str:
    witness("refund")
    return "refunded"


def crash() -> str:
    witness("crash")
    os.kill(os.getpid(), signal.SIGKILL)


agent = Agent(
    "clerk", tools=[work, tool(refund, needs_approval=True), tool(crash, idempotent=True)]
)
