import copy
import dataclasses
import threading
from functools import partial

import anyio
import pytest

from meshflow import File, Flow, MeshflowError, Message, ModelError, Team, ToolCall, tool
from meshflow.durable import Journal
from meshflow.middleware import Middleware, Trim, _summaries
from meshflow.models import Reply
from tests.middleware.trimming import answering, texts_of, turns
from tests.support.durable import Runs, asked
from tests.support.fakes import prompt_of, scripted

pytestmark = pytest.mark.anyio

BAD_SUMMARIES = [
    ([""], "was blank"),
    ([" \n"], "was blank"),
    (["The user is", Reply(finish_reason="length")], "max_tokens"),
    (["The", Reply(finish_reason="content_filter")], "content filter"),
    (["The", Reply(finish_reason="incomplete")], "broke off"),
]


@pytest.fixture
def runs():
    with Journal(":memory:") as journal:
        yield Runs(journal)


def trimmed(summarizer, *replies, **settings):
    middleware = [Trim(1000, summarizer=summarizer)]
    if replies:
        return scripted("a", *replies, middleware=middleware, **settings)
    return answering(middleware=middleware)


@pytest.mark.parametrize(("bad", "cause"), BAD_SUMMARIES)
async def test_a_summary_that_is_blank_or_cut_is_asked_for_again(bad, cause):
    agent = trimmed(scripted("s", bad, "Whole."))
    await agent.run("go", history=turns(30))
    assert texts_of(agent)[0].endswith("\nWhole.")


@pytest.mark.parametrize(("bad", "cause"), BAD_SUMMARIES)
async def test_a_second_bad_summary_fails_the_agent_and_is_not_remembered(bad, cause):
    agent = trimmed(scripted("s", bad, bad, "Whole."))
    with pytest.raises(MeshflowError, match=f"asked s for a summary twice.*{cause}"):
        await agent.run("go", history=turns(30))
    await agent.run("go", history=turns(30))
    assert asked(agent) == [1] and texts_of(agent)[0].endswith("\nWhole.")


async def test_after_a_summary_that_hit_its_limit_it_asks_for_half_as_much():
    summarizer = scripted("s", ["word " * 80, Reply(finish_reason="length")], "Whole.")
    await trimmed(summarizer).run("go", history=turns(30))
    assert "at most 40 words" in prompt_of(summarizer)


async def test_a_run_that_failed_on_blank_summaries_resumes(runs):
    agent = trimmed(scripted("s", [""], [""], "Whole."))
    statuses = [(await runs.attempt(agent, history=turns(30))).status for _ in range(2)]
    assert statuses == ["failed", "completed"]


async def test_the_summarizer_reads_the_text_files_of_what_is_cut():
    files = [
        File("code,ünï\n4711".encode(), "text/csv", name="a.csv"),
        File(b"pixels", "image/png", name="b.png"),
    ]
    summarizer = answering("s")
    await trimmed(summarizer).run("go", history=[Message("user", files=files), *turns(30)])
    prompt = prompt_of(summarizer)
    assert "code,ünï\n4711" in prompt and "b.png" in prompt and "pixels" not in prompt


async def test_a_summarizer_with_far_less_room_than_the_agent_gets_parts():
    summarizer = answering("s", refuses=lambda request: request.estimate() > 4000)
    agent = answering(middleware=[Trim(40_000, summarizer=summarizer)])
    assert (await agent.run("go", history=turns(21, 4000))).output == "Hi"


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_hundred_turns_take_at_most_half_the_input(is_served):
    async def input_of(*middleware):
        agent, history, total = answering(text="." * 600, middleware=middleware), [], 0
        for number in range(100):
            result = await agent.run(f"{number}".ljust(600, "."), history=history)
            history, total = history + result.messages, total + result.usage.input_tokens
            if is_served:
                history = [Message(message.role, message.content) for message in history]
        return total

    summarizer = answering("s", "word " * 500)
    assert await input_of(Trim(4000, summarizer=summarizer)) <= await input_of() / 2
    read = "".join(prompt_of(summarizer, n) for n in range(len(summarizer.model.requests)))
    assert {read.count(f"user: {number}.") for number in range(85)} == {1}


async def test_a_later_run_builds_on_the_summary_whatever_became_of_ids_and_opaque():
    def history(count, id, opaque):
        call = Message("assistant", tool_calls=[ToolCall("look", id=id)], opaque=opaque)
        return [*turns(1), call, Message("tool", "Found", "look", call_id=id), *turns(count)]

    agent = trimmed(summarizer := scripted("s", "First.", "Second."))
    await agent.run("go", history=history(30, "1", {"provider": {"signature": "x"}}))
    await agent.run("go", history=history(30, "2", {}))
    assert asked(summarizer) == [1]
    await agent.run("go", history=history(40, "3", {}))
    assert "First." in prompt_of(summarizer) and "Found" not in prompt_of(summarizer)


@pytest.mark.parametrize(
    "first",
    [
        lambda secret: Message("user", secret),
        lambda secret: Message("user", files=[File(secret.encode(), "text/plain")]),
    ],
)
async def test_conversations_that_differ_anywhere_before_the_cut_share_no_summary(first):
    agent = trimmed(scripted("s", "Of Ann.", "Of Bob."))
    for user in ("Ann", "Bob"):
        await agent.run("go", history=[first(user), *turns(30)])
        assert texts_of(agent)[0].endswith(f"Of {user}.")


@dataclasses.dataclass
class User:
    name: str
    client: object = None


def personal_agent():
    return answering("s", lambda r: r.messages[0].content, instructions=lambda ctx: ctx.deps.name)


async def personal_flow(ctx, task):
    return ctx.deps.name


@pytest.mark.parametrize("summarizer", [personal_agent(), Flow(personal_flow)])
@pytest.mark.parametrize("client", [None, threading.Lock()])
async def test_a_summary_that_may_hold_a_users_deps_goes_to_no_other_user(summarizer, client):
    agent, user = trimmed(summarizer), User("", client)
    for user.name in ("Ann", "Bob"):
        await agent.run("go", history=turns(30), deps=user)
        assert texts_of(agent)[0].endswith(user.name)


async def test_equal_deps_share_summaries_and_so_do_any_if_the_summarizer_cannot_read_them():
    personal, plain = personal_agent(), answering("s")
    for agent in (trimmed(personal), trimmed(plain)):
        for name in ("Ann", "Bob", "Ann"):
            await agent.run("go", history=turns(30), deps=User(name))
    assert asked(personal, plain) == [2, 1]


async def test_agents_that_need_a_summary_at_once_pay_for_one():
    team, summarizer = Team([answering(name) for name in "abc"], "parallel"), answering("s")
    await team.run("go", history=turns(30), middleware=[Trim(1000, summarizer=summarizer)])
    assert asked(summarizer) == [1]


async def test_a_run_that_waits_for_anothers_summary_does_not_share_its_failure():
    agent, statuses = trimmed(scripted("s", ModelError("down"), "Whole.")), []

    async def run():
        statuses.append((await agent.stream_chunks("go", history=turns(30)).wait()).status)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        tasks.start_soon(run)
    assert sorted(statuses) == ["completed", "failed"]


async def test_other_threads_and_event_loops_get_the_summary():
    agent = trimmed(summarizer := answering("s"))
    run = partial(agent.run, "go", history=turns(30))
    await run()
    for backend in ("asyncio", "trio"):
        await anyio.to_thread.run_sync(partial(anyio.run, run, backend=backend))
    assert asked(summarizer, agent) == [1, 3]


async def test_the_summary_that_was_used_least_lately_is_forgotten(monkeypatch):
    monkeypatch.setattr(_summaries, "MAX_CHARACTERS", 1000)
    agent, paid = trimmed(summarizer := answering("s", "." * 250)), []
    for user in "abacab":
        await agent.run("go", history=[Message("user", user), *turns(30)])
        paid += asked(summarizer)
    assert paid == [1, 2, 2, 3, 3, 4]


def test_a_trim_can_be_copied():
    assert isinstance(copy.deepcopy(Trim(1000)), Trim)


LOOK = tool(lambda: "Found", name="look", needs_approval=True)


async def test_a_resume_in_another_process_gets_a_summary_that_came_from_the_cache(runs):
    agent = trimmed(scripted("s", "Cached."), "Hi", ToolCall("look"), tools=[LOOK])
    await agent.run("go", history=turns(30))
    paused = await runs.attempt(agent, history=turns(30))
    agent = trimmed(scripted("s"), "Over.", tools=[LOOK])
    await runs.approve_and_resume(agent, paused, history=turns(30))
    assert texts_of(agent)[0].endswith("Cached.")


@pytest.mark.parametrize(("saved", "used"), [("Saved.", "Saved."), ("", "New.")])
async def test_a_summary_that_an_earlier_release_saved_is_used_unless_blank(runs, saved, used):
    def _summarize(text):
        return saved

    class EarlierTrim(Middleware):
        async def model(self, ctx, request, emit, proceed):
            await ctx.step(_summarize, "the text", key="Trim 58dfa95acd90fe3fa9dc3c0c1662eba0")
            return await proceed(request, emit)

    earlier = scripted("a", ToolCall("look"), tools=[LOOK], middleware=[EarlierTrim()])
    paused = await runs.attempt(earlier, history=turns(30))
    agent = trimmed(scripted("s", "New."), "Over.", tools=[LOOK])
    await runs.approve_and_resume(agent, paused, history=turns(30))
    assert texts_of(agent)[0].endswith(used)


async def test_no_summary_is_paid_for_if_the_task_alone_cannot_fit():
    summarizer = answering("s")
    with pytest.raises(ModelError, match="cannot fit"):
        await trimmed(summarizer).run("word " * 2000, history=turns(30, 3000))
    assert not summarizer.model.requests


async def test_the_agent_does_not_cut_again_what_trim_has_given_up_on():
    history = [Message("user", "Read", files=[File(b"row " * 9000, "text/plain")]), *turns(1)[1:]]
    agent = answering(refuses=lambda request: True, middleware=[Trim(20_000)])
    with pytest.raises(ModelError, match="too long"):
        await agent.run("go", history=history)
    sizes = [request.estimate() for request in agent.model.requests]
    assert sizes == sorted(set(sizes), reverse=True)


async def test_a_task_stays_in_the_messages_if_only_the_summarizers_prompt_is_filtered():
    summarizer = scripted("s", *[ModelError("no", code="content_filter")] * 2)
    result = await trimmed(summarizer).stream_chunks("go", history=turns(30)).wait()
    assert (result.status, result.messages) == ("failed", [Message("user", "go")])
