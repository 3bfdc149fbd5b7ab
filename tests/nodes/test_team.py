import anyio
import pytest

from meshflow import Message, RunTimeout, Team
from tests.support.fakes import FOREVER, Talker, echo, prompt_of, scripted
from tests.support.grammar import collect, outline


@pytest.mark.anyio
async def test_sequential_members_see_the_task_and_earlier_outputs():
    a, b, c = scripted("a", "one"), scripted("b", "two"), scripted("c", "three")
    history = [Message("user", "earlier")]
    result = await Team([a, b, c], name="team").run("go", history=history)
    assert prompt_of(a) == "go"
    assert prompt_of(c) == "go\n\nThe work so far:\n\n[a]\none\n\n[b]\ntwo"
    assert c.model.requests[0].messages[0] == history[0]
    assert (result.output, result.usage.requests) == ("three", 3)
    assert result.messages == [Message("user", "go"), Message("assistant", "three", "team")]


@pytest.mark.trio
async def test_parallel_tokens_interleave_and_outputs_keep_member_order(autojump_clock):
    a, b = scripted("a", [1, "a1", 3, "a2"]), scripted("b", [2, "b1", 1, "b2"])
    chunks = await collect(Team([a, b], " Parallel ").stream("go"))
    assert [chunk.content for chunk in chunks if chunk.is_token] == ["a1", "b1", "b2", "a2"]
    assert chunks[-1].content == "[a]\na1a2\n\n[b]\nb1b2"


@pytest.mark.anyio
async def test_fan_out_then_synthesis():
    last = scripted("last", "sum")
    analysts = Team([scripted("a", "one"), scripted("b", "two")], "parallel")
    assert (await Team([echo("entry"), analysts, last]).run("go")).output == "sum"
    assert prompt_of(last).endswith("[a+b]\n[a]\none\n\n[b]\ntwo")


@pytest.mark.anyio
async def test_max_concurrency_limits_the_members_at_work():
    talker = Talker()
    team = Team([talker.agent(f"a{n}", 9) for n in range(10)], "parallel", max_concurrency=3)
    assert len((await team.run("go")).outputs) == 10
    assert talker.most_at_work == 3


@pytest.mark.anyio
async def test_a_failure_stops_a_sequential_team():
    stream = Team([scripted("a", OSError()), echo("b")], name="t").stream("go")
    assert outline(await collect(stream)) == ["node_start a", "error a", "done t"]


@pytest.mark.anyio
@pytest.mark.parametrize(("pattern", "output"), [("sequential", "go"), ("parallel", "[b]\ngo")])
async def test_continue_goes_on_without_the_failed_members(pattern, output):
    members = [scripted("a", ["lost", OSError()]), echo("b"), scripted("c", OSError())]
    result = await Team(members, pattern, on_error="continue").run("go")
    assert (result.status, result.output, result.outputs["a"]) == ("partial", output, "lost")


@pytest.mark.anyio
@pytest.mark.parametrize("pattern", ["sequential", "parallel"])
async def test_continue_fails_when_nothing_succeeds(pattern):
    shared = OSError("boom")
    team = Team([scripted("a", shared), scripted("b", shared)], pattern, on_error="continue")
    stream = team.stream("go")
    assert sum(chunk.is_error for chunk in await collect(stream)) == 2
    assert (stream.result.status, stream.result.error) == ("failed", shared)


def test_one_team_serves_concurrent_runs_under_successive_loops():
    team = Team([echo("a"), echo("b")], "parallel", max_concurrency=1)
    results = {}

    async def serve(marker):
        results[marker] = await team.run(marker)

    async def main(backend):
        async with anyio.create_task_group() as tasks:
            for number in range(50):
                tasks.start_soon(serve, f"{backend} {number}")

    for backend in ("asyncio", "trio"):
        anyio.run(main, backend, backend=backend)
    assert len(results) == 100
    assert all(result.outputs == {"a": key, "b": key} for key, result in results.items())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Team([]), "at least one"),
        (lambda: Team(echo("a")), "must be a list of Node"),
        (lambda: Team(["a"]), "must be of type Node"),
        (lambda: Team([echo("a")], "swarm"), "pattern must be one of"),
        (lambda: Team([echo("a")], on_error="ignore"), "on_error must be one of"),
        (lambda: Team([echo("a")], max_concurrency=0), "at least 1"),
        (lambda: Team([echo("a"), Team([echo("a")])]), "two different agents are named 'a'"),
    ],
)
def test_a_mistake_in_the_definition_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.trio
async def test_a_tolerated_failure_does_not_hide_the_one_that_ends_the_run(autojump_clock):
    team = Team([scripted("a", OSError()), scripted("b", FOREVER)], on_error="continue")
    with pytest.raises(RunTimeout):
        await team.run("go", timeout=5)
