"""Tools that are chosen for each task, and the files that a node gets as a tool."""

import pytest

from meshflow import Agent, File, ToolCall, Toolset, tool
from meshflow.durable import Journal
from tests.support.background import Chief, Job, start
from tests.support.durable import Outbox, Runs
from tests.support.fakes import scripted

pytestmark = pytest.mark.anyio


def names(agent, request=0):
    return [spec.name for spec in agent.model.requests[request].tools]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_was_not_given_is_unknown_and_reaches_no_approver(is_async):
    outbox, asked, chosen = Outbox(), [], []

    def choose(ctx):
        chosen.append(ctx.deps)
        return [outbox.tool(needs_approval=True), scripted("b")] if ctx.deps == "admin" else []

    async def choose_later(ctx):
        return choose(ctx)

    async def approve(call):
        asked.append(call.name)
        return True

    toolset = Toolset(choose_later if is_async else choose)
    for role in ("guest", "admin"):
        agent = scripted("a", ToolCall("send"), "ok", tools=[toolset])
        result = await agent.run("go", deps=role, approve=approve)
        assert result.messages[2].failed == (role == "guest")
    assert (names(agent), chosen) == (["send", "b"], ["guest", "admin"])
    assert (asked, outbox.sent) == (["send"], ["ann"])


async def test_a_toolset_may_give_another_and_background_tools():
    inner = Toolset(lambda ctx: [Job("one", ends=True).tool()])
    agent = Agent("a", model=Chief([start("one")]), tools=[Toolset(lambda ctx: [inner])])
    assert (await agent.run("go")).output == "Got 1." and names(agent) == ["one", "stop_call"]


async def test_a_right_that_is_lost_during_a_pause_is_not_used():
    outbox = Outbox()
    toolset = Toolset(lambda ctx: [outbox.tool(needs_approval=True)] * ctx.deps)
    agent = scripted("a", ToolCall("send"), "ok", tools=[toolset])
    with Journal(":memory:") as journal:
        paused = await (runs := Runs(journal)).attempt(agent, deps=True)
        result = await runs.approve_and_resume(agent, paused, deps=False)
    assert "there is no tool 'send'" in result.messages[2].content and not outbox.sent


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (None, TypeError, "what a Toolset of a returns"),
        ([3], TypeError, "must be a function or a node"),
        ([Outbox().send, Outbox().send], ValueError, "two tools are named 'send'"),
    ],
)
async def test_what_a_toolset_returns_is_checked(given, error, words):
    with pytest.raises(error, match=words):
        await scripted("a", "ok", tools=[Toolset(lambda ctx: given)]).run("go")


async def test_a_toolset_that_gives_itself_ends():
    toolset = Toolset(lambda ctx: [toolset])
    assert (await scripted("a", "ok", tools=[toolset]).run("go")).output == "ok"


@pytest.mark.parametrize("files", [False, True])
async def test_a_node_gets_the_users_files_only_if_its_tool_says_so(files):
    invoice, reader = File(b"42", "text/plain", name="invoice.txt"), scripted("b", "read")
    agent = scripted("a", ToolCall("b", {"task": "x"}), "ok", tools=[tool(reader, files=files)])
    await agent.run("go", files=[invoice])
    assert reader.model.requests[0].messages[-1].files == (invoice,) * files


def test_bad_definitions():
    with pytest.raises(TypeError, match="takes a function"):
        Toolset([])
    with pytest.raises(TypeError, match="files= is for a node"):
        tool(Outbox().send, files=True)


@pytest.mark.parametrize("max_steps", [1, 5])
async def test_a_final_tool_that_a_toolset_gave_is_replayed(max_steps):
    final = tool(scripted("b", '```json\n{"value": 7}\n```'), final=True)
    tools = [Toolset(lambda ctx: [final])]
    agent = scripted(
        "a", ToolCall("b", {"task": "x"}), tools=tools, output_type=int, max_steps=max_steps
    )
    with Journal(":memory:") as journal:
        assert [(await Runs(journal).attempt(agent)).value for _ in range(2)] == [7, 7]
