"""The team and the model that the command uses when it is given none."""

from __future__ import annotations

from meshflow._nodes.agent import Agent
from meshflow._nodes.team import Team

MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 120

NOTICE = (
    f"using {MODEL}, a tiny model that is often wrong (the first run downloads 272 MB). "
    "For a better one, pass --model ollama:NAME or --model openai:NAME, or set MESHFLOW_MODEL."
)


def team(pattern: str) -> Team:
    planner = Agent(
        "planner",
        description="Breaks a task into steps.",
        instructions="You are a planner. Reply with a numbered list of three short steps.",
    )
    researcher = Agent(
        "researcher",
        description="Finds the facts that matter.",
        instructions="You are a researcher. Reply with three key facts, one sentence each.",
    )
    writer = Agent(
        "writer",
        description="Writes the final answer.",
        instructions="You are a writer. Reply with the final answer in one short paragraph.",
    )
    return Team([planner, researcher, writer], pattern)
