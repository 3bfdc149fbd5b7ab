import anyio
import pytest

from meshflow import Crew, Flow, Task, Team, Usage
from meshflow.models import Reply
from tests.support.fakes import FOREVER, Talker, echo, prompt_of, scripted
from tests.support.grammar import collect, outline


def statuses(result):
    return [output and output.status for output in result.task_outputs]


@pytest.mark.anyio
async def test_tasks_run_in_order_and_see_all_earlier_outputs():
    a, b, c = (scripted(name, name.upper() * 3) for name in "abc")
    tasks = [Task("On {topic}", agent=agent, expected_output="{n} words") for agent in (a, b, c)]
    stream = Crew(tasks).kickoff_stream({"topic": "bees", "n": 3})
    chunks = await collect(stream)

    assert outline(chunks)[:-1] == [f"task_{e} {n}" for n in "abc" for e in ("start", "end")]
    assert [chunk.task_index for chunk in chunks[:-1]] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert chunks[0].metadata.items() >= {"parent_id": 0, "description": "On bees"}.items()
    assert prompt_of(a) == "On bees\n\nExpected output: 3 words"
    assert prompt_of(c).endswith("[task 1: a]\nAAA\n\n[task 2: b]\nBBB")
    assert [output.output for output in stream.result.task_outputs] == ["AAA", "BBB", "CCC"]
    assert [message.role for message in stream.result.messages] == ["user", "assistant"]
    assert stream.result.output == "CCC"


@pytest.mark.anyio
async def test_context_chooses_what_a_task_sees():
    first, second = (Task(name, agent=scripted(name, f"by {name}")) for name in "ab")
    blind = Task("blind", agent=echo("c"), context=[])
    picky = Task("picky", agent=echo("d"), context=[second])
    outputs = (await Crew([first, second, blind, picky]).kickoff()).outputs
    assert outputs["c"] == "blind"
    assert "by b" in outputs["d"] and "by a" not in outputs["d"]


@pytest.mark.anyio
async def test_a_task_by_any_node_ends_with_its_output_and_the_real_count_of_all_it_ran():
    counted = Reply(finish_reason="length", usage=Usage(input_tokens=100, output_tokens=7))
    a, b, c = (scripted(name, [name, counted]) for name in "abc")
    crew = Crew([Task("one", agent=a), Task("two", agent=Team([b, c], name="pair"))])
    chunks = await collect(crew.kickoff_stream())

    ends = [(c.node_name, c.content, c.metadata["tokens"]) for c in chunks if c.kind == "task_end"]
    assert ends == [("a", "a", 107), ("pair", "c", 214)]
    assert chunks[-2].metadata["finish_reason"] == "length"
    inner = [chunk for chunk in chunks if chunk.kind == "node_start"]
    assert [(chunk.task_index, chunk.metadata["parent_id"]) for chunk in inner] == [(1, 2)] * 2


@pytest.mark.anyio
async def test_a_nested_crew_gets_its_task_as_an_input_and_sends_node_pairs():
    inner = Crew([Task("a: {task}", agent=echo("a")), Task("b", agent=Team([echo("b")]))])
    outer = Crew([Task("warm up", agent=echo("z")), Task("go", agent=inner, context=[])])
    chunks = await collect(outer.kickoff_stream())
    assert outline(chunks)[2:-1] == [
        *("task_start a+b", "node_start a", "node_end a", "node_start b", "node_end b"),
        "task_end a+b",
    ]
    assert {chunk.task_index for chunk in chunks[3:-1]} == {1}
    assert (await inner.run("go")).outputs["a"] == "a: go"


@pytest.mark.parametrize(
    ("text", "inputs", "filled"),
    [
        ('{x} as {"a": {"b": 1}}', {"x": 1}, '1 as {"a": {"b": 1}}'),
        ("} { {0} {a b} {}", {}, "} { {0} {a b} {}"),
        ("{x} {y}", {"x": "{y}", "y": r"\1{x}"}, r"{y} \1{x}"),
        ("{thème} {{x}} {x.y}", {"thème": "été", "x": 2}, "été {2} {x.y}"),
        ("a lone {", None, "a lone {"),
    ],
)  # fmt: skip
@pytest.mark.anyio
async def test_only_identifiers_are_replaced_and_only_once(text, inputs, filled):
    assert (await Crew([Task(text, agent=echo("a"))]).kickoff(inputs)).output == filled


@pytest.mark.anyio
async def test_an_earlier_output_is_not_a_template():
    crew = Crew([Task("a", agent=scripted("a", "{x} {y}")), Task("{x}", agent=echo("b"))])
    assert (await crew.kickoff({"x": 1})).output.endswith("{x} {y}")


@pytest.mark.anyio
async def test_every_missing_input_is_named_before_any_request():
    a = scripted("a", "hi")
    crew = Crew([Task("fine", agent=a), Task("{x} {y}", agent=a, expected_output="{z}")])
    with pytest.raises(ValueError, match="no input for 'x', 'z'; it got 'y'"):
        await crew.kickoff({"y": 1})
    assert a.model.requests == []


@pytest.mark.trio
async def test_a_parallel_task_starts_as_soon_as_its_own_context_is_done(autojump_clock):
    quick, slow = Task("q", agent=scripted("q", [1, "q"])), Task("s", agent=scripted("s", [9, "s"]))
    after = Task("a", agent=scripted("a", [1, "a"]), context=[quick])
    both = Task("b", agent=scripted("b", "b"), context=[after, slow])
    crew = Crew([quick, slow, after, both], process=" Parallel ")
    starts = {
        chunk.node_name: anyio.current_time()
        async for chunk in crew.kickoff_stream()
        if chunk.kind == "task_start"
    }
    assert starts == {"q": 0, "s": 0, "a": 1, "b": 9}
    assert prompt_of(slow.agent) == "s"


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.anyio
async def test_a_task_that_waits_for_its_context_takes_no_place(limit):
    talker = Talker()
    first = Task("first", agent=talker.agent("a", 9))
    rest = [Task("next", agent=first.agent, context=[first]) for _ in range(8)]
    result = await Crew([first, *rest], process="parallel", max_concurrency=limit).kickoff()
    assert statuses(result) == ["completed"] * 9
    assert talker.most_at_work == limit


@pytest.mark.parametrize("process", ["sequential", "parallel"])
@pytest.mark.anyio
async def test_continue_skips_what_needs_a_failed_task(process):
    broken = Task("broken", agent=scripted("a", OSError("down")))
    needy = Task("needy", agent=echo("b"), context=[broken])
    free = Task("free", agent=echo("c"))
    needier = Task("needier", agent=echo("d"), context=[needy, free])
    crew = Crew([broken, needy, free, needier], process=process, on_error="continue")
    result = await crew.kickoff()
    assert statuses(result) == ["failed", None, "completed", None]
    assert (result.status, result.output) == ("partial", "free")
    with pytest.raises(OSError, match="again"):
        await Crew(
            [Task("x", agent=scripted("a", OSError("again")))], on_error="continue"
        ).kickoff()


@pytest.mark.anyio
async def test_a_failure_stops_the_other_tasks_and_keeps_what_they_had():
    @Flow
    async def broken(ctx, task):
        await anyio.wait_all_tasks_blocked()
        raise OSError("down")

    agents = [echo("done"), scripted("slow", ["so far", FOREVER]), broken]
    tasks = [Task("go", agent=agent) for agent in agents]
    stream = Crew(
        [*tasks, Task("x", agent=echo("x"), context=tasks)], process="parallel"
    ).kickoff_stream()
    chunks = await collect(stream)
    assert statuses(stream.result) == ["completed", "cancelled", "failed", None]
    assert stream.result.task_outputs[1].outputs == {"slow": "so far"}
    assert outline(chunks)[-4:-1] == [
        "node_cancelled broken",
        "node_cancelled slow",
        "error broken",
    ]
    assert chunks[-2].task_index == 2


def test_mistakes_are_refused_at_construction():
    a, b = echo("a"), echo("b")
    first = Task("first", agent=a)
    for build, message in [
        (lambda: Crew([]), "at least one"),
        (lambda: Crew([Task("x", agent=a, context=[first]), first]), "does not come before"),
        (lambda: Crew([first], process="hierarchical"), "process must be"),
        (lambda: Crew([first], agents=[b]), "'a' has a task"),
        (lambda: Crew([first, Task("x", agent=echo("a"))]), "two different agents"),
        (lambda: Team([Crew([Task("{x}", agent=a)])]), "needs 'x', but a nested"),
        (lambda: Crew([a]), "must be of type Task"),
        (lambda: Task("x", agent="a"), "agent must be"),
        (lambda: Task("x", agent=a, context=first), "context must be a list"),
        (lambda: Crew([first]).kickoff_stream("bees"), "inputs must be a dict"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            build()
    assert Crew([Task("x", agent=Team([a, b]))], agents=[a, b]).name == "a+b"
