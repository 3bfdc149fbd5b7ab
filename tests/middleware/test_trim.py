import itertools

import anyio
import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, File, MeshflowError, Message, ModelError, Team, ToolCall, tool
from meshflow.middleware import Trim
from meshflow.testing import FunctionModel
from tests.middleware.trimming import TOO_LONG, answering, texts_of, turns
from tests.support.fakes import echo, prompt_of, scripted
from tests.support.grammar import check_history

pytestmark = pytest.mark.anyio

NOTICE = "[Earlier messages have been left out, to save room.]"


def exchange(result="", files=()):
    """A call of an earlier turn, and its result."""
    call = ToolCall("read", id="old")
    return [
        Message("assistant", tool_calls=[call]),
        Message("tool", result, "read", call_id=call.id, files=files),
    ]


def files_in(request):
    return [file for message in request.messages for file in message.files]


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


@pytest.mark.slow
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
    whole = [*history, *result.messages]
    ends = [end for end in range(len(history), len(whole)) if whole[end].role == "assistant"]
    for request, end in zip(agent.model.requests, ends, strict=True):
        system, *rest = request.messages
        assert rest == whole[:end] or "left out" in str(rest)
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


@pytest.mark.parametrize(("error", "history"), [(TOO_LONG, []), (ModelError("down"), turns(20))])
async def test_it_tries_again_only_if_that_could_help(error, history):
    agent = scripted("a", error, "Hi", middleware=[Trim(10_000)])
    with pytest.raises(ModelError, match=str(error)):
        await agent.run("go", history=history)
    assert len(agent.model.requests) == 1


@pytest.mark.parametrize("summarizer", [None, answering("s", "In short.")])
async def test_it_cuts_until_the_provider_takes_the_request(summarizer):
    agent = answering(refuses=lambda request: request.estimate() > 1000)
    trim = Trim(100_000, summarizer=summarizer)
    await agent.run("go", history=turns(300), middleware=[trim])
    *_, taken = agent.model.requests
    assert len(agent.model.requests) <= 6 and taken.estimate() > 250


async def test_refusals_are_logarithmic_in_number_and_end_when_only_the_task_is_left():
    agent = answering(refuses=lambda request: True)
    with pytest.raises(ModelError, match="too long"):
        await agent.run("go", history=turns(100, 4000), middleware=[Trim(1_000_000)])
    assert len(agent.model.requests) <= 18
    assert texts_of(agent) == [NOTICE, "go"]


@pytest.mark.parametrize("role", ["user", "tool", "latest tool"])
async def test_images_that_pile_up_go_until_the_provider_takes_the_rest(role):
    images = [File(b"png", "image/png", name=str(number)) for number in range(40)]
    history = {
        "user": [m for image in images for m in (Message("user", files=[image]), *turns(1)[1:])],
        "tool": [m for image in images for m in exchange(files=[image])],
        "latest tool": [],
    }[role]
    calls = [ToolCall("look")] * (role == "latest tool")
    agent = answering(calls=calls, refuses=lambda request: len(files_in(request)) > 5)
    agent = attrs.evolve(agent, tools=[tool(lambda: images, name="look")])
    await agent.run("go", history=history, middleware=[Trim(100_000)])
    assert len(agent.model.requests) <= 7 and files_in(agent.model.requests[-1])
    assert "left out" in str(texts_of(agent))


async def test_text_that_was_sent_before_each_refusal_is_taken_back():
    agent = scripted("a", ["No", TOO_LONG], ["No", TOO_LONG], "Hi", middleware=[Trim(10_000)])
    assert (await agent.run("go", history=turns(20))).output == "Hi"


ANN = [Message("user", "My name is Ann."), Message("assistant", "Hello, Ann.")]
HUGE = "first " + "x" * 200_000 + " last"


@pytest.mark.parametrize("summarizer", [None, scripted("unused")])
@pytest.mark.parametrize("rounds", [[[200_000]], [[200_000] * 9], [[200_000]] * 5, [[15_000]] * 4])
async def test_large_results_are_shortened_before_any_history_is_cut(rounds, summarizer):
    agent = reading(*rounds, middleware=[Trim(8000, summarizer=summarizer)])
    await agent.run("go", history=ANN)
    for request in agent.model.requests[1:]:
        assert list(request.messages[:2]) == ANN and 3500 < request.estimate() <= 8000


@pytest.mark.parametrize(
    "large",
    [
        exchange(HUGE),
        exchange(files=[File(HUGE.encode(), "text/plain")]),
        [Message("user", "Read it", files=[File(HUGE.encode(), "application/json")])],
        [Message("user", HUGE)],
        [Message("user", "Read it", files=[File(bytes(2_000_000), "application/pdf")])],
        exchange(HUGE.replace("x", "语")),
    ],
    ids=["result", "result's file", "user's file", "user's text", "pdf", "chinese"],
)
async def test_something_huge_in_an_earlier_turn_pushes_nothing_out(large):
    agent = scripted("a", "Hi", middleware=[Trim(8000)])
    await agent.run("go", history=[*ANN, *large, *turns(2)])
    (request,) = agent.model.requests
    assert list(request.messages[:2]) == ANN and len(request.messages) == len(large) + 7
    seen = str([texts_of(agent), [file.data for file in files_in(request)]])
    assert request.estimate() <= 8000 and "left out" in seen
    assert ("first" in seen and "last" in seen) or "Files are left out" in seen


@pytest.mark.parametrize("where", ["instructions", "task"])
async def test_a_result_gets_a_share_of_what_the_instructions_and_the_task_leave(where):
    given = {"instructions": "", "task": "go", where: "." * 28_000}
    agent = reading([200_000], instructions=given["instructions"], middleware=[Trim(8000)])
    await agent.run(given["task"], history=ANN)
    assert "My name is Ann." in texts_of(agent)


async def test_a_latest_result_of_up_to_half_the_room_is_whole_in_a_full_conversation():
    agent = reading([15_000], middleware=[Trim(8000)])
    await agent.run("go", history=turns(130))
    assert prompt_of(agent) == "x" * 15_000


async def test_a_shortened_result_keeps_its_opaque_and_its_length_from_turn_to_turn():
    reply, result = exchange(HUGE)
    history = [*ANN, reply, attrs.evolve(result, opaque={"mark": 1})]
    agent = answering(middleware=[Trim(8000)])
    for _ in range(10):
        history += (await agent.run("go", history=history)).messages
    assert cuts(agent.model.requests) == []
    assert agent.model.requests[0].messages[3].opaque == {"mark": 1}


async def test_the_model_is_told_of_a_cut_in_the_history_or_after_the_task():
    agent = reading(*[[200]] * 20, middleware=[Trim(1000)])
    await agent.run("go", history=turns(40))
    assert (texts_of(agent, 0)[0], texts_of(agent)[:2]) == (NOTICE, ["go", NOTICE])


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
