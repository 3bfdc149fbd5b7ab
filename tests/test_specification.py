"""The usage that meshflow was specified by: bare loops, some of which break."""

import pytest

from meshflow import Crew, GroupChat, GroupChatManager, Task, Team, Usage
from tests.support.fakes import FOREVER, Witness, scripted

pytestmark = pytest.mark.anyio


def trio_of_agents():
    return [scripted(name, f"{name} at work") for name in ("planner", "researcher", "writer")]


async def test_an_agent_streams_plain_strings():
    assert [t async for t in scripted("a", "Key findings").stream("go")] == ["Key", " findings"]


async def test_an_awaited_team_stream_is_collected_by_current_agent():
    outputs, current = {}, ""
    async for chunk in await Team(agents=trio_of_agents()).stream("go"):
        if chunk.kind == "node_start":
            current = chunk.node_name
            outputs[current] = ""
        elif chunk.is_token:
            outputs[current] += chunk.content
        elif chunk.kind == "done":
            break
    assert outputs == {name: f"{name} at work" for name in ("planner", "researcher", "writer")}


async def test_every_member_of_a_parallel_team_starts():
    team = Team(agents=trio_of_agents(), pattern="parallel")
    started = {c.node_name async for c in await team.stream("go") if c.kind == "node_start"}
    assert started == {"planner", "researcher", "writer"}


async def test_breaking_on_an_error_stops_the_others():
    witness = Witness()
    team = Team([scripted("a", [0, OSError("down")]), scripted("b", FOREVER)], pattern="parallel")
    async for chunk in await team.stream("go", **witness.hooks):
        if chunk.kind == "error":
            break
    assert (chunk.node_name, chunk.content) == ("a", "down")
    await witness.wait()
    assert witness.check() == "failed"


async def test_a_users_generator_catches_the_error_and_keeps_the_text():
    saved = []

    async def relay(agent):
        tokens = []
        try:
            async for token in agent.stream("go"):
                tokens.append(token)
                yield token
        except Exception as error:
            yield f"[{error}]"
        finally:
            saved.append("".join(tokens))

    assert [t async for t in relay(scripted("a", ["x", OSError("down")]))] == ["x", "[down]"]
    assert saved == ["x"]


async def test_a_group_chat_streams_whole_messages():
    manager = GroupChatManager(GroupChat(trio_of_agents(), max_turns=2))
    lines = [f"[{msg.sender}]: {msg.content[:80]}" async for msg in manager.stream("go")]
    assert lines == ["[planner]: planner at work", "[researcher]: researcher at work"]


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_crew_streams_task_by_task(awaited):
    agent = scripted("a", ["Safe", Usage(input_tokens=5, output_tokens=1)])
    stream = Crew([Task("On {topic}", agent=agent)]).kickoff_stream(inputs={"topic": "AI safety"})
    shown = []
    async for chunk in await stream if awaited else stream:
        if chunk.kind == "task_start":
            shown.append(f"Task {chunk.task_index + 1}: {chunk.node_name}")
        elif chunk.is_token:
            shown.append(chunk.content)
        elif chunk.kind == "task_end":
            shown.append(chunk.metadata.get("tokens", "?"))
    assert shown == ["Task 1: a", "Safe", 6]
