"""One verdict is for one call, and somebody gets to see that call."""

import anyio
import pytest

from meshflow import Agent, Flow, Message, Team, ToolCall, tool
from meshflow.durable import Journal
from meshflow.models import OpenAIChat
from tests.support.durable import Outbox, Runs
from tests.support.fakes import Witness, scripted
from tests.support.grammar import collect, outline
from tests.support.server import DONE, Response, Server, answer, delta

pytestmark = pytest.mark.anyio


def refunding():
    @tool(needs_approval=True)
    async def refund(cents: int):
        paid.append(cents)

    paid = []
    return refund, paid


def call(cents=1, id="call_0"):
    return ToolCall("refund", {"cents": cents}, id=id)


def ids_in(chunks):
    return [chunk.metadata["call_id"] for chunk in chunks if chunk.kind == "tool_call"]


async def test_a_server_that_repeats_an_id_gets_no_second_use_of_an_approval():
    def calling(cents):
        function = {"name": "refund", "arguments": f'{{"cents": {cents}}}'}
        return Response([delta(tool_calls=[{"id": "call_0", "function": function}]), DONE])

    async def approve(call):
        return call.id == "call_0"

    refund, paid = refunding()
    with Server(calling(900), calling(9_000_000), answer("Done")) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url), tools=[refund])
        chunks = await collect(agent.stream_chunks("go", approve=approve))
    assert paid == [900]
    sent = server.requests[-1].json["messages"]
    assert [m["tool_call_id"] for m in sent if m["role"] == "tool"] == ids_in(chunks)


@pytest.mark.parametrize("where", ["history", "cut history", "flow's history", "other agents"])
async def test_an_id_is_unique_in_the_run_and_its_history(where):
    refund, _ = refunding()
    earlier = [Message("assistant", tool_calls=[call()]), Message("tool", "ok", call_id="call_0")]
    a, b = (scripted(name, [call(), call(id=name)], "Done", tools=[refund]) for name in "ab")

    @Flow
    async def flow(ctx, task):
        return await ctx.run(a, task, history=earlier)

    node, history = {
        "history": (a, earlier),
        "cut history": (a, earlier[1:]),
        "flow's history": (flow, ()),
        "other agents": (Team([a, b], "parallel"), ()),
    }[where]
    ids = ids_in(await collect(node.stream_chunks("go", history=history, approve=lambda _: True)))
    assert len(set(ids)) == len(ids) and "a" in ids
    assert ids.count("call_0") == (where == "other agents")


def quietly(*agents):
    async def flow(ctx, task):
        return await ctx.run(Team(agents, "parallel"), task, quiet=True)

    return Flow(flow)


async def test_a_quiet_agent_shows_just_the_call_that_needs_approval():
    async def look():
        return "secret"

    async def approve(call):
        assert ids_in(witness.chunks) == [call.id]
        return True

    (refund, paid), witness = refunding(), Witness()
    agent = scripted("a", ["Hm", ToolCall("look"), call(900)], "Done", tools=[look, refund])
    chunks = await collect(quietly(agent).stream("go", approve=approve, **witness.hooks))
    assert outline(chunks) == ["tool_call a", "tool_result a", "done flow"]
    assert (chunks[0].node_id, chunks[0].metadata["needs_approval"], paid) == (0, True, [900])


async def test_quiet_calls_that_need_approval_wait_for_room_and_are_closed_by_a_stop():
    (refund, paid), witness = refunding(), Witness()
    agents = [scripted(f"a{n}", call(), tools=[refund]) for n in range(20)]
    options = {"approve": lambda _: anyio.sleep_forever(), "buffer_size": 3, **witness.hooks}
    async with quietly(*agents).stream("go", **options):
        await anyio.wait_all_tasks_blocked()
        assert len(witness.chunks) == 3
    assert (witness.check(), paid) == ("cancelled", [])


@pytest.mark.anyio
@pytest.mark.parametrize(
    "word",
    [
        "Yes",
        " ok :) ",
        "APPROVE IT",
        "yes, go ahead.",
        "**true**",
        "¡Sí!",
        "👍🏻",
        "ok thanks",
        "네",
        "Please",
        " ok! ",
        "APPROVED",
        "true",
        "Sí",
        "👍",
        "हाँ",
    ],
)
async def test_a_bare_word_of_assent_neither_denies_nor_allows_a_call(word):
    outbox = Outbox()
    with pytest.raises(ValueError, match="reads as an approval"):
        await outbox.clerk().run("go", approve=lambda call: word)
    with Journal(":memory:") as journal:
        runs, clerk = Runs(journal), outbox.clerk()
        (call,) = (await runs.attempt(clerk)).pending
        with pytest.raises(ValueError, match="reads as an approval"):
            await runs.answer(call, word)
        assert ((await runs.attempt(clerk)).pending, outbox.sent) == ([call], [])
        assert await runs.answer(call, f"{word} but not today")


@pytest.mark.anyio
@pytest.mark.parametrize("reason", ["-1", "No thanks", "not ok"])
async def test_a_reason_that_has_a_word_of_assent_in_it_denies(reason):
    outbox = Outbox()
    result = await outbox.clerk().run("go", approve=lambda call: reason)
    assert (result.messages[2].content, outbox.sent) == (f"the call was denied: {reason}", [])
