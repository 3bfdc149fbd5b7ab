"""What InputGuard and OutputGuard have in common."""

from functools import partial

import anyio
import pytest

from meshflow import Agent, Blocked, Budget, BudgetExceeded, MeshflowError, Team, ToolCall
from meshflow.middleware import InputGuard, Middleware, OutputGuard
from meshflow.models import Fallback, OpenAIChat
from tests.support.fakes import FOREVER, Witness, scripted, stray_cancellation
from tests.support.grammar import collect, kinds
from tests.support.guards import Gated, Pieces, allow, said
from tests.support.server import HANG, Response, Server, answer, token
from tests.support.sinks import Through

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[InputGuard, partial(OutputGuard, every=2)], ids=["input", "output"])
def guard(request):
    return request.param


@pytest.mark.parametrize(("verdict", "reason"), [(False, "was refused"), ("", "was"), ("no", "no")])
async def test_a_refusal_fails_the_agent_with_its_reason(guard, verdict, reason):
    agent = scripted("a", ["Hello", FOREVER], middleware=[guard(lambda ctx, text: verdict)])
    chunks = await collect(stream := agent.stream_chunks("go"))
    assert kinds(chunks) == ["node_start", "error", "done"]
    assert isinstance(stream.result.error, Blocked) and reason in stream.result.error.reason


@pytest.mark.parametrize("verdict", [None, 1, 0, ["fine"]])
async def test_anything_but_a_verdict_is_a_mistake_and_no_pass(guard, verdict):
    agent = scripted("a", "Hello there", middleware=[guard(lambda ctx, text: verdict)])
    chunks = await collect(stream := agent.stream_chunks("go"))
    assert said(chunks) == "" and isinstance(stream.result.error, TypeError)


def test_a_check_must_be_a_function(guard):
    with pytest.raises(TypeError, match="check must be a function"):
        guard("no swearing")


async def test_a_check_that_raises_fails_the_agent_and_releases_nothing(guard):
    async def check(ctx, text):
        await anyio.wait_all_tasks_blocked()
        raise error

    error = OSError("the judge is down")
    stream = scripted("a", ["Hello", FOREVER], middleware=[guard(check)]).stream_chunks("go")
    assert said(await collect(stream)) == ""
    assert stream.result.fatal_error is error and stream.result.outputs == {"a": ""}


@pytest.mark.parametrize("where", ["check", "model"])
async def test_a_cancellation_that_nobody_asked_for_fails_the_agent(guard, where):
    async def check(ctx, text):
        raise await stray_cancellation()

    model = Pieces("Hello", *[await stray_cancellation()] * (where == "model"))
    agent = Agent("a", model=model, middleware=[guard(check if where == "check" else allow)])
    with pytest.raises(MeshflowError, match="cancel"):
        await agent.run("go")


async def test_tool_calls_wait_for_the_verdict(guard):
    def pay():
        paid.append(True)

    for verdict in (False, True):
        paid, check, witness = [], Gated(verdict), Witness()
        agent = scripted("a", ["Ok", ToolCall("pay")], "", tools=[pay], middleware=[guard(check)])
        async with agent.stream_chunks("go", **witness.hooks) as stream:
            await anyio.wait_all_tasks_blocked()
            assert kinds(witness.chunks) == ["node_start"]
            check.opened.set()
            await stream.wait()
        assert paid == [True] * verdict
        assert ("tool_call" in kinds(witness.chunks)) == verdict


async def test_nothing_retries_or_falls_back_after_a_refusal(guard):
    first, second = scripted("1", ["7", "77", FOREVER], "8").model, scripted("2", "9").model
    model, refuse = Fallback(first, second, midstream=True), guard(lambda ctx, text: False)
    with pytest.raises(Blocked):
        await Agent("a", model=model, output_type=int, middleware=[refuse]).run("go")
    assert (len(first.requests), len(second.requests)) == (1, 0)


async def test_a_refusal_closes_the_connection_and_the_request_is_charged(guard):
    async def check(ctx, text):
        await has_spoken.wait()
        return False

    async def note(text):
        has_spoken.set()
        return text

    class Listener(Middleware):
        async def model(self, ctx, request, emit, proceed):
            return await proceed(request, Through(emit, note))

    has_spoken = anyio.Event()
    with Server(Response([token("Hello there"), HANG])) as server:
        model = OpenAIChat("m", base_url=server.url)
        agent = Agent("a", model=model, middleware=[guard(check), Listener()])
        result = await agent.stream_chunks("go").wait()
        await server.wait_closed()
    assert isinstance(result.error, Blocked)
    assert result.usage.requests == 1 and result.usage.output_tokens > 0


async def test_held_text_is_bounded_and_the_model_waits(guard):
    check, model = Gated(), Pieces(*["0123456789"] * 2000)
    async with Agent("a", model=model, middleware=[guard(check)]).stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
        assert 4096 < model.sent < 4200
        check.opened.set()
        assert said(await collect(stream)) == "0123456789" * 2000


async def test_a_reader_who_is_behind_still_holds_the_model_up(guard):
    model = Pieces(*["0123456789"] * 5000)
    async with Agent("a", model=model, middleware=[guard(allow)]).stream("go", buffer_size=1):
        await anyio.wait_all_tasks_blocked()
        assert model.sent < 9000


async def test_a_stop_drops_what_is_held_and_cancels_the_check(guard):
    check = Gated()
    agent = scripted("a", ["Hello", FOREVER], middleware=[guard(check)])
    async with agent.stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
    assert said(await collect(stream)) == "" and check.cancelled == 1
    assert [message.content for message in stream.result.messages] == ["go"]


@pytest.mark.parametrize("length", [1, 600])  # the longer reply is more than a guard holds
async def test_a_check_may_use_the_guarded_model_when_that_has_one_place(guard, length):
    def respond(request):
        is_judge = request.json["messages"][-1]["content"] == "Fine?"
        return answer("yes") if is_judge else answer(*["0123456789"] * length)

    async def check(ctx, text):
        return (await ctx.run(Agent("judge", model=model), "Fine?")).output == "yes"

    with Server(respond) as server:
        model = OpenAIChat("m", base_url=server.url, max_concurrency=1)
        agents = [Agent(name, model=model, middleware=[guard(check)]) for name in "ab"]
        result = await Team(agents, "parallel").run("go", timeout=30)
    assert result.outputs == dict.fromkeys("ab", "0123456789" * length)
    assert result.usage.requests == len(server.requests) >= 4


async def test_a_judge_spends_from_the_runs_budget(guard):
    async def check(ctx, text):
        return (await ctx.run(scripted("judge", "yes"), text)).output == "yes"

    with pytest.raises(BudgetExceeded):
        await scripted("a", "Hello", middleware=[guard(check)]).run("go", budget=Budget(requests=1))
