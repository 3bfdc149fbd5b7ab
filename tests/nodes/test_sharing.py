"""A definition holds nothing of any run, or of any event loop."""

import re

import anyio
import pytest

from meshflow import Crew, GroupChat, GroupChatManager, Task
from tests.support.fakes import echo

first = Task("{task}", agent=echo("a"))
others = [Task("{task}", agent=echo(name), context=[first]) for name in "bc"]
CREW = Crew([first, *others], process="parallel")
CHAT = GroupChatManager(GroupChat([echo("a"), echo("b")], max_turns=3, speaker_selection="random"))


@pytest.mark.parametrize("node", [CREW, CHAT], ids=["crew", "chat"])
def test_one_node_serves_200_runs_at_once_and_then_the_other_backend(node):
    async def serve(user, seen):
        chunks = [chunk async for chunk in node.stream_chunks(f"user{user}")]
        text = " ".join(chunk.content for chunk in chunks)
        seen[user] = set(re.findall(r"user\d+", text)), chunks[-1].metadata["requests"]

    async def main():
        seen = {}
        async with anyio.create_task_group() as tasks:
            for user in range(200):
                tasks.start_soon(serve, user, seen)
        return seen

    for backend in ("asyncio", "trio", "asyncio"):
        assert anyio.run(main, backend=backend) == {n: ({f"user{n}"}, 3) for n in range(200)}
