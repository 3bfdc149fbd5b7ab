import itertools

import attrs
import pytest

from meshflow import File, GroupChat, GroupChatManager, Message, Team
from meshflow.durable import Journal
from meshflow.middleware import Middleware, Trim
from tests.middleware.trimming import answering, texts_of, turns
from tests.support.durable import Runs, asked, token

pytestmark = pytest.mark.anyio

TASK = "Design a cache, in Rust."


def members(names="abc", **settings):
    return [answering(name, name * 400, **settings) for name in names]


def chat(agents, max_turns=21, model=None, **rules):
    return GroupChatManager(GroupChat(agents, max_turns=max_turns, **rules), model=model)


def check(agents, *tasks):
    for agent in agents:
        assert "left out" in str(texts_of(agent))
        for request in agent.model.requests:
            assert request.estimate() <= 800
            assert all(any(task in m.content for m in request.messages) for task in tasks)


@pytest.mark.parametrize("history", [[], turns(30), turns(30)[:-1]])
@pytest.mark.parametrize("summarizer", [None, answering("s", "In short.")])
async def test_the_opening_task_is_never_cut(history, summarizer):
    agents = members(middleware=[Trim(800, summarizer=summarizer)])
    await chat(agents).run(TASK, history=history)
    check(agents, TASK)


async def test_the_opening_task_outlasts_the_runs_trim_and_the_members_own():
    agents = members(middleware=[Trim(800)])
    await chat(agents).run(TASK, middleware=[Trim(1500)])
    check(agents, TASK)


async def test_the_opening_tasks_files_stay_with_it():
    old, own = (File(name.encode(), "text/plain") for name in ("old", "own"))
    agents = members(middleware=[Trim(800)])
    await chat(agents).run(TASK, files=[own], history=[Message("user", "Hi", files=[old])])
    assert [file for m in agents[2].model.requests[-1].messages for file in m.files] == [own]


async def test_a_member_who_was_silent_for_long_gets_the_opening_and_the_latest_turns():
    agents, order = members(), "ab" * 10 + "c"
    manager = chat(agents, speaker_selection=lambda said, _: order[len(said)])
    await manager.run(TASK, middleware=[Trim(800)])
    check(agents, TASK)
    assert texts_of(agents[2])[-1] == "b: " + "b" * 400


async def test_agents_beneath_a_member_keep_the_openings_of_both_chats():
    inner, team = members("ab"), members("c")
    outer = chat([chat(inner, 4), Team(team, name="team")], 16)
    await outer.run(TASK, middleware=[Trim(800)])
    check([*inner, *team], TASK)


async def test_the_opening_stays_when_other_middleware_has_changed_it():
    class Censor(Middleware):
        async def model(self, ctx, request, emit, proceed):
            messages = [
                attrs.evolve(m, content=m.content.replace("Rust", "C")) for m in request.messages
            ]
            return await proceed(attrs.evolve(request, messages=tuple(messages)), emit)

    agents = members()
    await chat(agents).run(TASK, middleware=[Censor(), Trim(800)])
    check(agents, "Design a cache, in C.")


@pytest.mark.parametrize(
    "parts", [3, [], [3, 4], [{"length": -1, "files": 9, "opening": False}] * 2]
)
async def test_a_message_whose_mark_makes_no_sense_is_an_ordinary_one(parts):
    agent = answering(middleware=[Trim(800)])
    marked = Message("user", "Hello", opaque={"meshflow": {"parts": parts}})
    await agent.run("go", history=[*turns(30), marked])
    assert texts_of(agent)[-2:] == ["Hello", "go"]


def with_selector():
    names, agents = itertools.cycle("abc"), members()
    selector = answering("selector", lambda request: next(names))
    return chat(agents, model=selector.model, speaker_selection="auto"), selector, agents


async def test_on_the_run_it_fits_the_selectors_requests_too():
    manager, selector, agents = with_selector()
    said = [turn async for turn in manager.stream(TASK, middleware=[Trim(800)])]
    assert [(t.sender, t.metadata["selected_by"]) for t in said] == [(n, "auto") for n in "abc" * 7]
    check([selector, *agents], TASK)
    assert texts_of(selector)[-1].startswith("b: bbb")


async def test_a_resume_does_not_ask_the_selector_again():
    manager, selector, _ = with_selector()
    with Journal(":memory:") as journal:
        runs = Runs(journal)
        await runs.attempt(manager, stop_at=token("c" * 400), middleware=[Trim(800)])
        result = await runs.attempt(manager, middleware=[Trim(800)])
    assert (result.status, asked(selector)) == ("completed", [21])
