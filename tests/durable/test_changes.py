"""A resume that is not the run in the journal."""

from contextlib import suppress

import attrs
import pytest

from meshflow import Crew, File, Flow, Message, Task, Team, ToolCall
from meshflow._nodes import prompts
from meshflow.durable import RunChanged
from tests.support.durable import asked
from tests.support.fakes import echo, scripted

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": "other"}, "a different task"),
        ({"history": [Message("user", "Hi")]}, "a different history"),
        ({"files": [File(b"x", "text/plain")]}, "different files"),
        ({"name": "other"}, "the name 'team', not 'other'"),
        ({"pattern": "race"}, "the kind 'sequential team', not 'race team'"),
    ],
)
async def test_a_change_at_the_root_is_refused_before_anything_happens(
    stored, outbox, change, words
):
    team = Team([outbox.clerk()], name="team")
    paused, before = await stored.attempt(team), await stored.info()
    is_node = change.keys() <= {"name", "pattern"}
    node, keywords = (attrs.evolve(team, **change), {}) if is_node else (team, change)
    with pytest.raises(RunChanged, match=words):
        await node.run(**{"task": "go", **keywords}, **stored.keywords)
    assert await stored.info() == before
    assert (await stored.approve_and_resume(team, paused)).status == "completed"


async def test_no_policy_tolerates_a_change_and_the_old_code_then_resumes(runs, outbox):
    clerk, first, last, extra = outbox.clerk(), echo("first"), echo("last"), echo("extra")

    def build(*agents):
        async def work(ctx, task):
            for agent in agents:
                with suppress(Exception):
                    await ctx.run(agent, task, check=False)
            return "over"

        return Team([Flow(work)], on_error="continue")

    paused = await runs.attempt(build(first, clerk, last))
    changed = await runs.attempt(build(first, extra, clerk))
    assert isinstance(changed.fatal_error, RunChanged) and changed.total_usage.requests == 2
    assert "'member 0 / run 2' was saved with the name 'clerk', not 'extra'" in str(changed.error)
    assert ((info := await runs.info()).status, info.pending) == ("paused", paused.pending)
    assert (await runs.approve_and_resume(build(first, clerk, last), paused)).status == "completed"


async def test_what_the_new_code_added_before_it_was_stopped_does_not_stop_the_old(runs, outbox):
    clerk = outbox.clerk()

    def build(second, *, asks_first):
        async def work(ctx, task):
            if asks_first:
                await ctx.run(second, task, key="second")
            await ctx.run(clerk, "changed" if asks_first else task)
            return await ctx.run(second, task, key="second")

        return Flow(work)

    old = build(echo("old"), asks_first=False)
    paused = await runs.attempt(old)
    assert isinstance((await runs.attempt(build(echo("new"), asks_first=True))).error, RunChanged)
    assert "old" in (await runs.approve_and_resume(old, paused)).outputs


async def test_members_that_have_changed_places_are_noticed(runs, outbox):
    router, clerk, other = scripted("router", "clerk"), outbox.clerk(), echo("other")
    await runs.attempt(Team([router, other, clerk], "route", name="t"))
    result = await runs.attempt(Team([router, clerk, other], "route", name="t"))
    assert "chose clerk, who is no longer its member 2" in str(result.fatal_error)


async def test_a_crews_changed_wording_or_inputs_are_noticed(runs, outbox):
    def crew(expected):
        return Crew([Task("Do it", agent=outbox.clerk(), expected_output=expected)])

    await crew("For {who}").kickoff({"who": "Ann"}, **runs.keywords)
    for expected, who in [("For {who}", "Bo"), ("To {who}", "Ann")]:
        with pytest.raises(RunChanged, match="'task 0' was saved with a different task"):
            await crew(expected).kickoff({"who": who}, **runs.keywords)


async def test_meshflows_own_wording_may_change(runs, outbox, monkeypatch):
    clerk = outbox.clerk()

    async def relay(ctx, task):
        return await ctx.run(Crew([Task("Please: {task}", agent=clerk)]), f"<{task}>")

    team = Team([echo("first"), Flow(relay)])
    paused = await runs.attempt(team)
    monkeypatch.setattr(prompts, "with_earlier_work", lambda task, outputs: f"{outputs} {task}")
    assert (await runs.approve_and_resume(team, paused)).status == "completed"


async def test_a_finished_run_spends_nothing_more_whatever_the_code_is_now(runs):
    first, added = scripted("a", "Hi"), scripted("b", "Ho")
    await runs.attempt(Team([first], name="t"))
    result = await runs.attempt(Team([first, added], name="t"))
    assert "it has finished" in str(result.fatal_error) and asked(added) == [0]
    assert (await runs.info()).status == "completed"


async def test_an_answer_that_no_longer_fits_its_type_is_not_asked_for_again(runs, outbox):
    typed = scripted("typed", "[1]", "{}", output_type=list[int])
    await runs.attempt(Team([typed, outbox.clerk()]))
    changed = Team([attrs.evolve(typed, output_type=list[dict]), outbox.clerk()])
    assert isinstance((await runs.attempt(changed)).fatal_error, RunChanged)


async def test_a_handoff_to_a_member_who_is_gone_is_noticed(runs, outbox):
    desk = scripted("desk", ToolCall("transfer_to_clerk"))
    await runs.attempt(Team([desk, outbox.clerk()], "handoff", name="t"))
    result = await runs.attempt(Team([desk, echo("other")], "handoff", name="t"))
    assert "handed to clerk" in str(result.fatal_error)
