"""What the run went on from stays as it was: winners, speakers and tolerated failures."""

import itertools

import anyio
import attrs
import pydantic
import pytest

from meshflow import (
    Blocked,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    ModelError,
    Task,
    Team,
    ToolCall,
    tool,
)
from meshflow._journal.encoding import dumps, loads
from meshflow._replay.exceptions import load_exception, save_exception
from meshflow.middleware import InputGuard
from tests.support.durable import asked
from tests.support.fakes import FOREVER, echo, prompt_of, scripted

both = pytest.mark.anyio


@both
async def test_a_races_winner_stays_the_winner_and_the_losers_are_shown_but_not_asked(runs, outbox):
    slow = scripted("slow", ["Well", FOREVER], "Now I would win.")
    broken = scripted("broken", ModelError("down"), "So would I.")
    quick = scripted("quick", [0, 0, 0, 0, 0, 0, "Won."])
    team = Team([Team([slow, broken, quick], "race"), clerk := outbox.clerk()])
    result = await runs.approve_and_resume(team, await runs.attempt(team))
    assert result.status == "partial" and asked(slow, broken, quick) == [1, 1, 1]
    assert result.outputs["slow"] == "Well" and "Won." in prompt_of(clerk, 0)
    assert [chunk.node_name for chunk in runs.of_kind("node_cancelled")] == ["slow"]


@pytest.mark.trio
async def test_a_stop_while_the_losers_wind_up_loses_no_failure(runs, autojump_clock):
    async def linger() -> None:
        await anyio.sleep(9)

    slow = scripted("slow", ToolCall("linger"), tools=[tool(linger, shield=True, timeout=60)])
    team = Team(
        [scripted("broken", ModelError("down")), scripted("quick", [1, "Won."]), slow], "race"
    )
    assert (await runs.attempt(team, timeout=5)).status == "failed"
    result = await runs.attempt(team)
    assert (result.output, result.status) == ("Won.", "partial")


@both
async def test_random_speakers_and_a_functions_termination_are_not_chosen_again(runs, outbox):
    rulings = itertools.count(1)
    members = [echo(name) for name in "abcd"]
    chat = GroupChat(members, speaker_selection="random", termination=lambda _: next(rulings) == 9)
    team = Team([GroupChatManager(chat), outbox.clerk()])
    paused = await runs.attempt(team)
    speakers = [chunk.node_name for chunk in runs.of_kind("node_start")]
    await runs.approve_and_resume(team, paused)
    assert [chunk.node_name for chunk in runs.of_kind("node_start")] == speakers
    assert len(speakers) == 10 == next(rulings)


@both
@pytest.mark.parametrize("pattern", ["sequential", "parallel"])
async def test_a_tolerated_failure_is_not_tried_again(runs, outbox, pattern):
    broken = scripted(
        "broken", ["Half", ModelError("down", code="quota", status_code=429)], "Fine."
    )
    team = Team([broken, outbox.clerk()], pattern, on_error="continue")
    paused = await runs.attempt(team)
    assert len(runs.of_kind("error")) == 1
    result = await runs.approve_and_resume(team, paused)
    assert (result.status, asked(broken), result.outputs["broken"]) == ("partial", [1], "Half")
    assert type(result.error) is ModelError and vars(result.error) == vars(paused.error)
    assert runs.of_kind("error")[0].metadata["replayed"]


@both
@pytest.mark.parametrize("pattern", ["sequential", "parallel", "race"])
async def test_failures_that_turned_out_fatal_are_tried_again(runs, pattern):
    members = [scripted(name, ModelError("down"), f"{name} is back") for name in "ab"]
    team = Team(members, pattern, on_error="continue")
    assert (await runs.attempt(team)).status == "failed"
    assert (await runs.attempt(team)).status == "completed"


@both
async def test_a_failure_stays_if_a_later_member_has_acted_on_it(runs, outbox):
    first = scripted("a", ModelError("down"), "Back.")
    second = scripted("b", ToolCall("send"), ModelError("down"), "Sent.", tools=[outbox.tool()])
    team = Team([first, second], on_error="continue")
    assert (await runs.attempt(team)).status == "failed"
    assert (await runs.attempt(team)).output == "Sent."
    assert asked(first) == [1] and outbox.sent == ["ann"]


@pytest.mark.trio
async def test_a_timeout_of_an_agent_or_a_tool_that_was_tolerated_stays(
    runs, outbox, autojump_clock
):
    slow, helper = (
        scripted("slow", FOREVER, "Quick.", timeout=5),
        scripted("helper", FOREVER, "Quick."),
    )
    caller = scripted(
        "caller", ToolCall("helper", {"task": "x"}), "Alone.", tools=[tool(helper, timeout=5)]
    )
    team = Team([slow, caller, outbox.clerk()], on_error="continue")
    result = await runs.approve_and_resume(team, await runs.attempt(team))
    assert isinstance(result.error, TimeoutError) and asked(slow, helper, caller) == [1, 1, 2]


@both
async def test_a_failed_result_is_given_to_the_flow_again(runs, outbox):
    tasks = [
        Task("One", agent=scripted("a", "1")),
        Task("Two", agent=scripted("b", ["2", KeyError("k")])),
    ]
    crew, clerk, seen = Crew(tasks), outbox.clerk(), []

    async def careful(ctx, task):
        seen.append(await ctx.run(crew, task, check=False, quiet=True))
        return await ctx.run(clerk, task)

    result = await runs.approve_and_resume(Flow(careful), await runs.attempt(Flow(careful)))
    assert result.status == "completed" and repr(seen[0]) == repr(seen[1])
    assert seen[1].task_outputs[1].messages[-1].interrupted


@both
async def test_a_task_that_was_blocked_stays_out_of_the_messages(runs):
    guarded = echo("guarded", middleware=[InputGuard(lambda ctx, task: "no")])
    team = Team([guarded, echo("other")], "parallel", on_error="continue")
    first, again = await runs.attempt(team), await runs.attempt(team)
    assert again.messages == first.messages and [m.role for m in again.messages] == ["assistant"]
    assert isinstance(again.error, Blocked) and again.error.reason == "no"


@attrs.define
class Declined(Exception):
    client: object
    status: int

    def __str__(self):
        return f"declined with {self.status}"


def local_error():
    class Local(LookupError):
        pass

    error = Local("order A-1 is gone")
    error.order, error.key, error.count = "A-1", "sk-secret", 2
    return error


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ExceptionGroup("two", [ValueError("a"), OSError("b")]),
        Declined("sk-secret", 402),
        local_error(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_saved_exception_has_its_class_and_message_and_no_hidden_text(error):
    stored = dumps(save_exception(error))
    loaded = load_exception(loads(stored))
    assert isinstance(loaded, type(error)) and type(loaded).__name__ == type(error).__name__
    assert str(loaded) == str(error) and b"sk-secret" not in stored
    for name in ("errno", "order", "count"):
        assert getattr(loaded, name, None) == getattr(error, name, None)


def test_so_has_pydantics_although_only_pydantic_can_make_one():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(list[int]).validate_python([1, "{x}"])
    loaded = load_exception(loads(dumps(save_exception(raised.value))))
    assert isinstance(loaded, pydantic.ValidationError) and str(loaded) == str(raised.value)
    assert [(each["type"], each["loc"]) for each in loaded.errors()] == [("int_parsing", (1,))]


def test_an_exception_whose_class_is_gone_is_of_its_nearest_base():
    saved = save_exception(local_error())
    saved["classes"][0] = ("antigravity", "Gone")
    loaded = load_exception(saved)
    assert isinstance(loaded, LookupError) and type(loaded).__name__ == "Gone"
