"""Background calls across pauses and resumes. `test_sweep` kills them at every point."""

import anyio
import pytest

from meshflow import Agent, Team, ToolContext, tool
from tests.support.background import Chief, Job, start, stop
from tests.support.durable import token
from tests.support.fakes import scripted
from tests.support.steering import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", ["node", "function"])
async def test_an_approval_beneath_a_call_pauses_the_run_once_nothing_else_works(
    stored, outbox, kind
):
    job, model = Job("one"), Chief([start("clerk", task="x"), start("one")])
    node = outbox.clerk()

    @tool(background=True, idempotent=True)
    async def clerk(ctx: ToolContext, task: str):
        return (await ctx.run(node, task)).output

    tools = [tool(node, background=True) if kind == "node" else clerk, job.tool()]
    agent = Agent("a", model=model, tools=tools)

    def end_job(chunk):
        if chunk.content == "Got 0.":
            job.may_end.set()

    paused = await stored.attempt(agent, stop_at=end_job)
    assert [call.name for call in paused.pending] == ["send"] and len(model.requests) == 3
    result = await stored.approve_and_resume(agent, paused)
    assert (result.output, outbox.sent, job.runs, len(model.requests)) == (
        "Got 2.",
        ["clerk"],
        1,
        4,
    )
    assert [c.metadata.get("replayed") for c in stored.of_kind("results_read")] == [True, None]
    again = await stored.attempt(agent)
    assert again.messages == result.messages and len(model.requests) == 4


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_resume_runs_an_interrupted_call_again_only_if_that_is_safe(runs, idempotent):
    job = Job("one")
    agent = Agent("a", model=Chief([start("one")]), tools=[job.tool(idempotent=idempotent)])
    async with agent.stream_chunks("go", **runs.keywords):
        await until(lambda: job.at_work)
    job.may_end.set()
    result = await runs.attempt(agent)
    (read,) = [message for message in result.messages[1:] if message.role == "user"]
    assert (job.runs, read.failed) == ((2, False) if idempotent else (1, True))


async def test_a_stopped_call_stays_stopped_and_its_question_is_withdrawn(runs, outbox):
    async def until_asked():
        await until(lambda: runs.journal.waiting())

    model = Chief([start("clerk", task="x")], [start("until_asked")], [stop("clerk")])
    agent = Agent("a", model=model, tools=[tool(outbox.clerk(), background=True), until_asked])
    await runs.attempt(agent, stop_at=token("Got 1."))
    assert await runs.journal.waiting() == []
    assert ((await runs.attempt(agent)).output, outbox.sent) == ("Got 1.", [])


async def test_a_waiting_agent_gives_up_its_slot_only_for_an_approval(runs, outbox):
    tools = [tool(outbox.clerk(), background=True)]
    chief = Agent("a", model=Chief([start("clerk", task="x")]), tools=tools)
    team = Team([chief, scripted("b", "hi")], "parallel", max_concurrency=1)
    paused = await runs.attempt(team)
    assert paused.outputs["b"] == "hi"
    assert (await runs.approve_and_resume(team, paused)).outputs["a"] == "Got 0.Got 1."


async def test_a_started_call_stays_in_the_background_whatever_a_deploy_makes_of_it(runs, outbox):
    model, clerk = Chief([start("clerk", task="x")]), outbox.clerk()
    paused = await runs.attempt(Agent("a", model=model, tools=[tool(clerk, background=True)]))
    result = await runs.approve_and_resume(Agent("a", model=model, tools=[clerk]), paused)
    assert (result.output, outbox.sent) == ("Got 1.", ["clerk"])


async def test_a_suspended_run_lets_its_function_finish(runs):
    job = Job("one")
    agent = Agent("a", model=Chief([start("one")]), tools=[job.tool()])
    async with agent.stream_chunks("go", **runs.keywords) as stream:
        await until(lambda: job.at_work and len(agent.model.requests) == 2)
        stream.suspend()
        await anyio.wait_all_tasks_blocked()
        job.may_end.set()
        assert (await stream.wait()).status == "paused"
    result = await runs.attempt(agent)
    assert "one ended" in result.messages[-2].content and job.runs == 1


async def test_the_next_turn_knows_of_a_call_that_waits_in_a_paused_one(runs, outbox):
    chat = {"journal": runs.journal, "thread": "t"}
    tools = [tool(outbox.clerk(), background=True)]
    await (
        Agent("a", model=Chief([start("clerk", task="x")]), tools=tools)
        .stream_chunks("go", **chat)
        .wait()
    )
    await (later := scripted("a", "hm")).run("well?", **chat)
    said = "\n".join(message.content for message in later.model.requests[0].messages)
    assert "not finished yet" in said and "waits for a person" in said
