"""Citations on their way from a reply to a result: through nodes, guards, journals and threads."""

import json
import pickle

import anyio
import attrs
import pytest

from meshflow import (
    Agent,
    Citation,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    Message,
    OutputError,
    Task,
    Team,
    ToolCall,
    ToolContext,
    WebSearch,
    tool,
)
from meshflow.durable import Journal
from meshflow.middleware import InputGuard, Middleware, OutputGuard, Redact, Trim
from meshflow.models import Model, Search, ask
from meshflow.testing import ScriptedModel
from tests.models.searching import AGE, CITED, PIECES, QUERY, TEXT, WALL, model_at, searched
from tests.support.durable import Outbox, Runs, asked
from tests.support.fakes import FOREVER, scripted
from tests.support.grammar import collect
from tests.support.guards import allow, refusing
from tests.support.leaving import WAYS
from tests.support.server import Server

pytestmark = pytest.mark.anyio

REPLY = [Search([QUERY], [WALL, AGE]), *PIECES, *CITED]
SOURCES = [attrs.evolve(each, start=None, end=None) for each in CITED]
OTHER = Citation("https://other.test/", "Other", 0, 2)
DELEGATES = ToolCall("finder", {"task": "Find"})


def finder(name="finder", **settings):
    return scripted(name, REPLY, **settings)


def passages(result):
    return [result.output[c.start : c.end] for c in result.citations if c.start is not None]


def shown(chunks):
    kinds = ("token", "citation", "tool_call", "tool_result")
    return [(c.kind, c.content) for c in chunks if c.kind in kinds and c.node_name == "finder"]


@pytest.fixture
def journal(tmp_path):
    with Journal(tmp_path / "runs.db") as journal:
        yield journal


async def test_they_survive_their_stored_forms():
    result = await finder().run("Go")
    stored = json.loads(json.dumps([each.to_dict() for each in result.messages]))
    assert [Message.from_dict(each) for each in stored] == result.messages
    assert "citations" not in stored[0] and stored[1]["citations"][0] == WALL | {
        "start": 8,
        "end": 13,
        "quote": "",
    }
    assert pickle.loads(pickle.dumps(result)).citations == CITED


@pytest.mark.parametrize("span", [(None, 1), (1, None), (-1, 1), (2, 1), ("0", 1)])
def test_offsets_that_make_no_sense_are_refused(span):
    with pytest.raises((TypeError, ValueError), match="a citation's"):
        Citation("https://a.test/", "", *span)


# Nodes


async def returns_result(ctx, task):
    return await ctx.run(finder(), task, quiet=True)


async def returns_text(ctx, task):
    return (await ctx.run(finder(), task)).output


def handoff():
    front = scripted("front", ToolCall("transfer_to_finder"))
    return Team([front, finder()], "handoff")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Team([scripted("first", "Hi"), finder()]),
        lambda: Team([scripted("first", "🧱 Hi"), finder()], "parallel"),
        lambda: Team([scripted("slow", FOREVER), finder()], "race"),
        lambda: Team([scripted("router", "finder"), finder(), Agent("other")], "route"),
        lambda: Crew([Task("{task}", agent=finder())]),
        lambda: GroupChatManager(GroupChat([scripted("first", "Hi"), finder()], max_turns=2)),
        lambda: Flow(returns_result),
        lambda: Flow(returns_text),
        handoff,
        lambda: scripted("lead", DELEGATES, tools=[tool(finder(), final=True)]),
    ],
)
async def test_the_answers_citations_keep_their_passages_in_any_node(make):
    await collect(stream := make().stream_chunks("Go"))
    assert passages(stream.result) == [PIECES[1], PIECES[3]] and len(stream.result.citations) == 2
    assert list(stream.result.messages[-1].citations) == stream.result.citations


async def rewrites(ctx, task):
    result = await ctx.run(finder(), task)
    return attrs.evolve(result, output=f"So: {result.output}")


async def returns_an_earlier_reply(ctx, task):
    result = await ctx.run(scripted("a", ["First", ToolCall("nothing")], REPLY), task)
    return attrs.evolve(result, output="First")


@pytest.mark.parametrize(
    ("make", "own"),
    [
        (lambda: Team([finder(), scripted("writer", ["So", OTHER])]), [OTHER]),
        (lambda: scripted("lead", DELEGATES, ["So", OTHER], tools=[finder()]), [OTHER]),
        (lambda: Team([scripted("lead", DELEGATES, TEXT), finder()], "hierarchical"), []),
        (lambda: scripted("a", [*REPLY, ToolCall("nothing")], "So"), []),
        (lambda: Flow(rewrites), []),
        (lambda: Flow(returns_an_earlier_reply), []),
    ],
)
async def test_the_sources_of_others_follow_without_offsets(make, own):
    assert (await make().run("Go")).citations == [*own, *SOURCES]


async def test_a_quiet_agents_and_a_refused_replys_are_left_out():
    async def flow(ctx, task):
        await ctx.run(finder(), task, quiet=True)
        return "Done"

    def validate(ctx, text):
        if text == TEXT:
            raise OutputError("Again")

    async def same_words(ctx, task):
        await ctx.run(finder(), task, quiet=True)
        return (await ctx.run(scripted("b", TEXT), task)).output

    gives_up = scripted("a", REPLY, validate=validate, output_retries=0)
    tolerant = Team([gives_up, scripted("b", "Done")], on_error="continue")
    for node in (
        Flow(flow),
        Flow(same_words),
        tolerant,
        scripted("a", REPLY, "Done", validate=validate),
    ):
        assert (await node.run("Go")).citations == []


async def test_a_later_reply_says_where_it_begins():
    agent = scripted("a", ["Wait. ", ToolCall("nothing")], REPLY)
    chunks = await collect(agent.stream_chunks("Go"))
    assert [c.metadata["offset"] for c in chunks if c.kind == "citation"] == [6, 6]


async def test_they_wait_for_a_slow_reader():
    many = [Citation(f"https://a.test/{n}", "", 0, 1) for n in range(50)]
    sent, read = [], 0
    agent = scripted("a", ["Hi", *[Search(["q"])] * 20, *many])
    async with agent.stream_chunks("Go", buffer_size=2, on_chunk=sent.append) as stream:
        async for _ in stream:
            assert len(sent) - (read := read + 1) <= 5
    assert read == 94


# Middleware


class Prefixing(Middleware):
    async def model(self, ctx, request, emit, proceed):
        await emit("Note: ")
        return await proceed(request, emit)


class PrefixingModel(Model):
    def __init__(self, inner):
        self.inner = inner

    async def generate(self, request, emit):
        await emit("Note: ")
        return await ask(self.inner, request, emit)


@pytest.mark.parametrize(
    ("middleware", "wrap", "expected"),
    [
        ([Trim(9000), InputGuard(allow), OutputGuard(allow), Redact("never")], None, CITED),
        ([Trim(9000)], None, CITED),
        ([Redact("Well")], None, SOURCES),
        ([Prefixing()], None, SOURCES),
        ([], PrefixingModel, SOURCES),
    ],
)
async def test_offsets_hold_only_for_the_text_that_the_model_wrote(middleware, wrap, expected):
    with Server(searched) as server:
        model = model_at(server, "messages")
        model = wrap(model) if wrap else model
        agent = Agent("a", model=model, tools=[WebSearch()], middleware=middleware)
        chunks = await collect(stream := agent.stream_chunks("Go"))
    assert [Citation.from_dict(c.metadata) for c in chunks if c.kind == "citation"] == expected
    assert stream.result.citations == expected
    assert [c.kind for c in chunks if "by_provider" in c.metadata] == ["tool_call", "tool_result"]


def leaking(field):
    cited = attrs.evolve(OTHER, **{field: "https://PIN1234"})
    return [
        Search(["PIN1234"], [{"url": cited.url, "title": cited.title}]),
        "Hi",
        cited,
        attrs.evolve(CITED[1], start=0, end=1),
    ]


@pytest.mark.parametrize("field", ["url", "title", "quote"])
@pytest.mark.parametrize("tools", [True, False])
@pytest.mark.parametrize("is_dropped", [True, False])
async def test_a_citation_passes_the_guards(field, tools, is_dropped):
    guard = (
        OutputGuard(refusing("PIN"), tools=tools) if is_dropped else Redact(r"PIN\d+", tools=tools)
    )
    chunks = await collect(
        stream := scripted("a", leaking(field), middleware=[guard]).stream_chunks("Go")
    )
    checked = [c for c in chunks if tools or "by_provider" not in c.metadata]
    assert "PIN" not in str([checked, stream.result]) and stream.result.output == "Hi"
    assert [c.start for c in stream.result.citations] == [0] * (2 - is_dropped)


async def test_a_sub_agents_citations_pass_its_leaders_guards_and_survive_a_resume(journal):
    outbox, runs = Outbox(), Runs(journal)
    tools = [scripted("finder", leaking("title")), outbox.tool(needs_approval=True)]
    lead = scripted(
        "lead", DELEGATES, ToolCall("send"), "Done", tools=tools, middleware=[Redact(r"PIN\d+")]
    )
    paused = await runs.attempt(lead)
    assert "PIN" not in str(runs.chunks)
    result = await runs.approve_and_resume(lead, paused)
    assert [each.title for each in result.citations] == ["https://[redacted]", AGE["title"]]
    assert paused.citations == result.citations


async def test_a_leaders_guard_checks_the_sources_of_a_sub_agent_that_streams():
    tools = [tool(scripted("finder", leaking("url")), final=True)]
    lead = scripted("lead", DELEGATES, tools=tools, middleware=[Redact(r"PIN\d+", tools=False)])
    chunks = await collect(stream := lead.stream_chunks("Go"))
    assert "PIN" not in str([[c for c in chunks if "by_provider" not in c.metadata], stream.result])
    assert [each.url for each in stream.result.citations] == ["https://[redacted]", AGE["url"]]


async def test_each_source_is_checked_once_and_beside_the_others(journal):
    checked, both = [], anyio.Event()

    class Counting(Middleware):
        async def check_citation(self, ctx, citation):
            checked.append(citation)
            if len(checked) == 2:
                both.set()
            await both.wait()
            return citation

    agent = scripted("a", [*REPLY, attrs.evolve(CITED[0], start=0)], middleware=[Counting()])
    for _ in range(2):
        assert len((await Runs(journal).attempt(agent)).citations) == 3
    assert sorted(checked, key=SOURCES.index) == SOURCES


@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
@pytest.mark.parametrize("scoped", [True, False])
async def test_leaving_stops_the_checks_and_shows_no_unchecked_source(anyio_backend, leave, scoped):
    at_work, ended, results = [], anyio.Event(), []

    class Slow(Middleware):
        async def check_citation(self, ctx, citation):
            at_work.append(citation)
            try:
                if len(at_work) == 2:
                    await ctx.run(scripted("judge", ["Hm", FOREVER]), "Fine?", quiet=False)
                await anyio.sleep_forever()
            finally:
                at_work.remove(citation)

    async def on_end(result):
        results.append((result.status, result.citations, result.outputs["finder"], len(at_work)))
        ended.set()

    agent = finder(middleware=[Slow()])
    read, _ = await leave(lambda: agent.stream_chunks("Go", on_end=on_end), 7, scoped)
    await ended.wait()
    assert (read[6].content, results) == ("Hm", [("cancelled", [], TEXT, 0)])


async def test_what_middleware_hides_of_tools_it_hides_of_citations():
    class Hiding(Middleware):
        def show(self, call, text):
            return text.replace("长城", "*")

        async def may_show(self, ctx, text):
            return text != AGE["title"]

    result = await finder(middleware=[Hiding()]).run("Go")
    assert result.citations == [attrs.evolve(CITED[0], title="* <b>")]


async def test_a_search_is_not_shown_before_the_task_has_passed():
    with Server(searched) as server:
        guard = InputGuard(refusing("Go"))
        agent = Agent(
            "a", model=model_at(server, "messages"), tools=[WebSearch()], middleware=[guard]
        )
        chunks = await collect(agent.stream_chunks("Go"))
    assert [chunk.kind for chunk in chunks] == ["node_start", "error", "done"]


# Journals and threads


@pytest.mark.parametrize("shape", ["root", "member", "tool", "function"])
async def test_a_resume_has_the_same_searches_and_citations_and_asks_nobody(journal, shape):
    async def find(ctx: ToolContext) -> str:
        return (await ctx.run(agent, "Find")).output

    runs = Runs(journal)
    with Server(searched) as server:
        agent = Agent("finder", model=model_at(server, "messages"), tools=[WebSearch()])
        node = {
            "root": agent,
            "member": Team([agent, scripted("writer", "So")]),
            "tool": scripted("lead", DELEGATES, "So", tools=[agent]),
            "function": scripted("lead", ToolCall("find"), "So", tools=[find]),
        }[shape]
        first = await runs.attempt(node)
        ids = [chunk.metadata["call_id"] for chunk in runs.of_kind("tool_call")]
        again = await runs.attempt(node)
    assert first.citations == again.citations == (CITED if shape == "root" else SOURCES)
    assert (again.messages, again.total_usage.searches, len(server.requests)) == (
        first.messages,
        1,
        1,
    )
    kinds = ["tool_call", "tool_result", "token", "citation", "citation"]
    assert [kind for kind, _ in shown(runs.chunks)] == kinds
    assert [chunk.metadata["call_id"] for chunk in runs.of_kind("tool_call")] == ids
    assert all(chunk.metadata["replayed"] for chunk in runs.of_kind("citation"))


async def test_a_stop_amid_the_citations_loses_no_reply(journal):
    runs, agent = Runs(journal), finder()
    stopped = await runs.attempt(agent, stop_at=lambda chunk: chunk.kind == "tool_call")
    assert (stopped.status, stopped.citations) == ("cancelled", SOURCES)
    assert ((await runs.attempt(agent)).citations, asked(agent)) == (CITED, [1])


async def test_those_of_a_member_that_failed_later_survive_a_resume(journal):
    failing = scripted("finder", [*REPLY, ToolCall("nothing")], OSError("down"))
    team, runs = Team([failing, scripted("writer", "So")], on_error="continue"), Runs(journal)
    for _ in range(2):
        assert (await runs.attempt(team)).citations == SOURCES


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: finder(), CITED),
        (handoff, CITED),
        (lambda: scripted("lead", DELEGATES, "So", tools=[finder()]), SOURCES),
    ],
)
async def test_a_thread_keeps_them(journal, make, expected):
    await make().run("Go", journal=journal, thread="t")
    [turn] = await journal.turns("t")
    assert list(turn.messages[-1].citations) == expected
    await Agent("next", model=(model := ScriptedModel("Hi"))).run(
        "More", journal=journal, thread="t"
    )
    assert list(model.requests[0].messages[-2].citations) == expected
