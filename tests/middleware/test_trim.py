import itertools

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, File, MeshflowError, Message, ModelError, Team, ToolCall
from meshflow.middleware import Trim
from meshflow.testing import FunctionModel
from tests.support.fakes import echo, prompt_of, scripted
from tests.support.grammar import check_history

pytestmark = pytest.mark.anyio

TOO_LONG = ModelError("too long", code="context_length")


def turns(count, length=100):
    return [
        Message(role, f"{role} {number} ".ljust(length, "."))
        for number in range(count)
        for role in ("user", "assistant")
    ]


def read(length: int) -> str:
    return "x" * length


def reading(*rounds, **settings):
    """An agent whose replies read texts of these lengths, and that then answers."""
    calls = ([ToolCall("read", {"length": length}) for length in lengths] for lengths in rounds)
    return scripted("a", *calls, "Done", tools=[read], max_steps=99, **settings)


def cuts(requests):
    """The requests that do not go on from the one before, and so miss a prompt cache."""
    return [
        later
        for earlier, later in itertools.pairwise(requests)
        if later.messages[: len(earlier.messages)] != earlier.messages
    ]


lengths = st.integers(0, 400) | st.integers(0, 3000)
rounds = st.lists(st.lists(lengths, min_size=1, max_size=3), max_size=4)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=120)
@given(
    st.lists(st.tuples(lengths, rounds), max_size=4), rounds, st.integers(250, 900), st.booleans()
)
def test_every_request_is_a_valid_history_within_the_size(backend, earlier, now, tokens, summarize):
    async def main():
        for length, calls in earlier:
            history.extend((await reading(*calls).run("q" * length, history=history)).messages)
        return await agent.run("The task", history=history)

    history = []
    trim = Trim(tokens, summarizer=echo("summarizer") if summarize else None)
    agent = reading(*now, instructions="The rules", middleware=[trim])
    result = anyio.run(main, backend=backend)
    for request in agent.model.requests:
        system, *rest = request.messages
        assert request.estimate() <= tokens
        assert (system.content, rest[0].role) == ("The rules", "user")
        assert Message("user", "The task") in rest
        check_history(rest)
    results = [len(message.content) for message in result.messages if message.role == "tool"]
    assert results == list(itertools.chain(*now))


async def test_a_request_that_fits_is_left_alone():
    agent = scripted("a", "Hi", middleware=[Trim(1000, summarizer=scripted("unused"))])
    await agent.run("go", history=turns(5))
    assert agent.model.requests[0].messages == (*turns(5), Message("user", "go"))


async def test_each_cut_of_a_conversation_frees_a_quarter_so_that_caches_keep_hitting():
    agent, history = scripted("a", *[["." * 100]] * 60, middleware=[Trim(1000)]), []
    for number in range(60):
        history += (await agent.run(f"{number}".ljust(100), history=history)).messages
    requests = agent.model.requests
    assert len(history) == 120 and max(request.estimate() for request in requests) <= 1000
    assert 5 < len(cuts(requests)) < 13
    assert all(600 < request.estimate() <= 750 + 60 for request in cuts(requests))


async def test_it_works_inside_one_long_tool_loop():
    agent = reading(*[[200]] * 40, middleware=[Trim(1000)])
    await agent.run("go")
    requests = agent.model.requests
    assert {request.messages[0].content for request in requests} == {"go"}
    assert 3 < len(cuts(requests)) < 8
    assert all(600 < request.estimate() <= 750 for request in cuts(requests))


async def test_a_summary_replaces_what_is_cut_once_for_each_cut():
    summarizer = scripted("s", *(f"Summary {number}" for number in range(20)))
    agent = reading(*[[200]] * 40, middleware=[Trim(1000, summarizer=summarizer)])
    result = await agent.run("go", history=[Message("user", "I am Ann")])
    cut = cuts(agent.model.requests)
    assert len(cut) == len(summarizer.model.requests) > 2
    assert cut[-1].messages[1].content.endswith(f"Summary {len(cut) - 1}")
    assert "I am Ann" in prompt_of(summarizer, 0)
    assert "I am Ann" not in prompt_of(summarizer, 1) and "Summary 0" in prompt_of(summarizer, 1)
    assert (result.usage.requests, list(result.outputs)) == (41 + len(cut), ["a"])


async def test_a_summarizer_that_cannot_read_all_that_is_cut_gets_it_in_parts():
    async def summarize(request):
        if request.estimate() > 1200:
            raise TOO_LONG
        parts.append(request.messages[-1].content)
        yield f"Summary {len(parts)}."

    parts, summarizer = [], Agent("s", model=FunctionModel(summarize))
    agent = scripted("a", "Hi", middleware=[Trim(1000, summarizer=summarizer)])
    await agent.run("go", history=turns(200))
    assert 10 < len(parts) < 20 and "".join(parts).count(".") > 185 * 2 * 85
    assert all(f"Summary {number}." in part for number, part in enumerate(parts[1:], 1))
    assert f"Summary {len(parts)}." in str(agent.model.requests[0])


@pytest.mark.parametrize("error", [ModelError("down"), TOO_LONG])
async def test_a_summarizers_failure_is_the_agents(error):
    trim = Trim(200, summarizer=scripted("s", *[error] * 3))
    with pytest.raises(ModelError, match=str(error)):
        await scripted("a", middleware=[trim]).run("go", history=turns(9))


async def test_a_result_that_is_too_large_alone_is_shortened_and_says_so():
    agent = reading([50_000], middleware=[Trim(500)])
    await agent.run("go")
    assert prompt_of(agent).startswith("x" * 1000) and "left out" in prompt_of(agent)


async def test_files_count_and_the_tasks_are_kept():
    old, new = (File(name.encode(), "image/png", name=name) for name in ("old", "new"))
    agent = scripted("a", "Hi", middleware=[Trim(1500)])
    await agent.run("go", files=[new], history=[Message("user", "Look", files=[old]), *turns(1)])
    assert [file for m in agent.model.requests[0].messages for file in m.files] == [new]


async def test_a_task_that_cannot_fit_is_an_error_before_the_request():
    agent = scripted("a", middleware=[Trim(100)])
    with pytest.raises(MeshflowError, match="cannot fit a request of a into 100 tokens"):
        await agent.run("x" * 1000)
    assert agent.model.requests == []


async def test_on_context_length_it_cuts_harder_and_stays_there():
    agent = scripted("a", TOO_LONG, ToolCall("none"), "Hi", middleware=[Trim(10_000)])
    assert (await agent.run("go", history=turns(20))).output == "Hi"
    first, *later = (request.estimate() for request in agent.model.requests)
    assert max(later) < first * 0.55


@pytest.mark.parametrize(
    ("error", "history", "requests"),
    [(TOO_LONG, turns(20), 2), (TOO_LONG, [], 1), (ModelError("down"), turns(20), 1)],
)
async def test_it_tries_once_more_at_most_and_only_if_that_could_help(error, history, requests):
    agent = scripted("a", error, error, "Hi", middleware=[Trim(10_000)])
    with pytest.raises(ModelError, match=str(error)):
        await agent.run("go", history=history)
    assert len(agent.model.requests) == requests


async def test_after_a_handoff_the_users_task_is_what_is_kept():
    calls = [ToolCall("read", {"length": 9000}), ToolCall("transfer_to_a")]
    team = Team([scripted("first", calls, tools=[read]), agent := reading()], "handoff")
    await team.run("The task", history=turns(9), middleware=[Trim(600)])
    (request,) = agent.model.requests
    assert request.estimate() <= 600 and Message("user", "The task") in request.messages


@pytest.mark.parametrize("settings", [{"tokens": 0}, {"tokens": "8k"}, {"summarizer": print}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        Trim(**{"tokens": 100, **settings})
