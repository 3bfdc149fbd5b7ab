"""A provider's own web search: the request, the chunks, the citations and the cost."""

import json

import anyio
import pytest

from meshflow import (
    Agent,
    Budget,
    BudgetExceeded,
    MeshflowError,
    Message,
    ModelError,
    Toolset,
    Usage,
    WebSearch,
    tool,
)
from meshflow.models import (
    AnthropicMessages,
    Fallback,
    Gemini,
    LocalModel,
    OpenAIChat,
    OpenAIResponses,
    Price,
    Request,
)
from meshflow.models._names import resolve_model
from tests.models import searching
from tests.models.searching import AGE, CITED, PIECES, QUERY, TEXT, WALL, model_at, searched
from tests.models.wire import MODELS, PARSERS, body, item, named, parse, stop
from tests.support.fakes import scripted
from tests.support.grammar import check_grammar, collect
from tests.support.leaving import WAYS
from tests.support.server import CUT, HANG, Response, Server

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize("protocol", MODELS)

PRICE = Price(input=0, output=0, search=10)
HI = Message("user", "Hi")


def researcher(server, protocol, **settings):
    return Agent("a", model=model_at(server, protocol, **settings), tools=[WebSearch()])


def of_kind(chunks, kind):
    return [chunk for chunk in chunks if chunk.kind == kind]


@everywhere
async def test_a_search_is_shown_and_counted_and_each_citation_follows_its_text(protocol):
    with Server(searched) as server:
        stream = researcher(server, protocol, price=PRICE).stream_chunks("Go")
        chunks = await collect(stream)
    result = stream.result
    assert (result.output, result.citations) == (TEXT, CITED)
    assert [TEXT[each.start : each.end] for each in result.citations] == [PIECES[1], PIECES[3]]
    assert result.messages[1].citations == tuple(CITED) and len(result.messages) == 2
    assert (result.usage.searches, result.usage.cost_usd) == (1, pytest.approx(0.01))

    [call], [outcome] = of_kind(chunks, "tool_call"), of_kind(chunks, "tool_result")
    assert json.loads(call.content) == {"queries": [QUERY] * (protocol != "chat")}
    assert json.loads(outcome.content) == [WALL, AGE] and not outcome.metadata["failed"]
    assert call.metadata["by_provider"] is outcome.metadata["by_provider"] is True
    cited = of_kind(chunks, "citation")
    assert [each.metadata for each in cited] == [c.to_dict() | {"offset": 0} for c in CITED]
    for chunk in cited:
        before = of_kind(chunks[: chunks.index(chunk)], "token")
        assert sum(len(each.content) for each in before) >= chunk.metadata["end"]
    assert chunks[-1].metadata["citations"] == [each.to_dict() for each in CITED]


@everywhere
def test_a_reply_is_the_same_wherever_its_bytes_are_cut(protocol):
    stream = b"".join(searching.events(protocol))
    whole = parse(PARSERS[protocol]("p"), stream)
    assert list(whole[1].citations) == CITED
    for cut in range(1, len(stream)):
        assert parse(PARSERS[protocol]("p"), stream[:cut], stream[cut:]) == whole


@everywhere
async def test_a_search_puts_no_blank_line_into_the_answer(protocol):
    with Server(searched) as server:
        pieces = [piece async for piece in researcher(server, protocol).stream_answer("Go")]
    assert "".join(pieces) == TEXT


def test_an_emoji_that_is_split_between_events_counts_once():
    halves = ({"text": half} for half in ("\ud83e", "\uddf1"))
    first = searching.block(0, {"type": "text", "text": ""}, *halves)
    _, reply = parse(PARSERS["messages"]("p"), first, searching.claude_text(1, "ab", WALL), stop())
    assert [(each.start, each.end) for each in reply.citations] == [(1, 3)]


def test_only_web_pages_are_cited():
    pages = [{"url": "javascript:alert(1)"}, {"document_index": 0}, {"url": 7}, AGE]
    stream = [searching.claude_text(n, "ab", page) for n, page in enumerate(pages)]
    _, reply = parse(PARSERS["messages"]("p"), *stream, stop())
    assert [(each.url, each.start) for each in reply.citations] == [(AGE["url"], 6)]


def test_responses_may_have_its_citations_only_in_items_and_may_state_the_bill():
    events = [each for each in searching.events("responses")[:-1] if b"annotation.a" not in each]
    bill = {"tool_usage": {"web_search": {"num_requests": 3}}}
    bill["usage"] = {"input_tokens": 1, "output_tokens": 1}
    _, reply = parse(PARSERS["responses"]("p"), *events, named("response.completed", response=bill))
    assert (list(reply.citations), reply.usage.searches) == (CITED, 3)


# The request


def test_each_protocol_is_asked_in_its_own_words():
    asked = {"web_search": WebSearch(2, [" HTTPS://Wall.test/ ", "age.test/Old/"])}
    limits = {"max_uses": 2, "allowed_domains": ["wall.test", "age.test/Old"]}
    assert body(AnthropicMessages("m"), HI, **asked)["tools"] == [
        {"type": "web_search_20250305", "name": "web_search", **limits}
    ]
    assert body(resolve_model("openrouter:m"), HI, **asked)["tools"] == [
        {"type": "openrouter:web_search", "parameters": limits}
    ]
    sent = body(resolve_model("openai:gpt-5"), HI, **asked)
    filters = {"allowed_domains": limits["allowed_domains"]}
    assert sent["tools"] == [{"type": "web_search", "filters": filters}]
    assert (sent["max_tool_calls"], sent["include"]) == (2, ["web_search_call.action.sources"])
    assert body(Gemini("m"), HI, web_search=WebSearch())["tools"] == [{"googleSearch": {}}]


def test_a_search_in_extra_body_takes_the_place_of_the_agents():
    own = {"type": "web_search", "search_context_size": "low"}
    model = OpenAIResponses("m", extra_body={"tools": [own]})
    assert body(model, HI, web_search=WebSearch())["tools"] == [own]


async def test_a_string_moves_to_responses_only_to_search(monkeypatch):
    with Server(searched) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        await Agent("a", model="openai:m", tools=[Toolset(lambda ctx: [WebSearch()])]).run("Go")
        await Agent("a", model="openai:m").run("Go")
    assert [each.path for each in server.requests] == ["/v1/responses", "/v1/chat/completions"]


@pytest.mark.parametrize(
    ("make", "search", "cause"),
    [
        (lambda url: OpenAIChat("m", base_url=url), WebSearch(), "use OpenAIResponses"),
        (lambda url: resolve_model("groq:m", base_url=url), WebSearch(), "no web search"),
        (lambda url: resolve_model("ollama:m", base_url=url), WebSearch(), "no web search"),
        (lambda url: resolve_model("bedrock:anthropic.c", base_url=url), WebSearch(), "no web"),
        (lambda url: Gemini("m", base_url=url), WebSearch(domains=["a.test"]), "neither"),
        (lambda url: Gemini("m", base_url=url), WebSearch(max_uses=1), "neither"),
        (lambda url: LocalModel("m"), WebSearch(), "cannot search the web"),
    ],
)
async def test_a_model_that_cannot_search_fails_before_any_request(make, search, cause):
    with Server(searched) as server, pytest.raises(ModelError, match=cause):
        await Agent("a", model=make(server.url), tools=[search]).run("Go")
    assert server.requests == []


async def test_a_server_that_is_known_to_skip_a_search_is_not_believed():
    skipped = Response([searching.claude_text(0, "Hi"), stop()], headers={"server": "llama.cpp"})
    with Server(skipped) as server, pytest.raises(ModelError, match="no web search"):
        await researcher(server, "messages").run("Go")


async def test_a_fallback_goes_on_to_a_model_that_can_search():
    with Server(searched) as server:
        model = Fallback(OpenAIChat("m", base_url=server.url), model_at(server, "messages"))
        chunks = await collect(Agent("a", model=model, tools=[WebSearch()]).stream_chunks("Go"))
    assert len(of_kind(chunks, "tool_call")) == 1 and len(of_kind(chunks, "citation")) == 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: WebSearch(max_uses=0), "max_uses must be at least 1"),
        (lambda: WebSearch(domains="a.test"), "domains must be a list"),
        (lambda: WebSearch(domains=["a.test b.test"]), "like 'example.org'"),
        (lambda: Agent("a", tools=[WebSearch(), WebSearch(1)]), "only one WebSearch"),
        (lambda: Agent("a", tools=[WebSearch(), tool(lambda: 1, name="web_search")]), "two tools"),
        (lambda: Price(input=1, output=1, search=-1), "search must be zero or more"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


async def test_a_custom_model_is_told_of_the_search():
    await (agent := scripted("a", "Hi", tools=[WebSearch(3)])).run("Go")
    assert (agent.model.requests[0].web_search, agent.model.requests[0].tools) == (WebSearch(3), ())


# Searches that go wrong


async def test_a_failed_search_has_a_failed_result_and_is_not_billed():
    failure = searching.claude_result(1, content={"error_code": "max_uses_exceeded"})
    steps = [searching.claude_search(0), failure, searching.claude_text(2, "Sorry"), stop()]
    with Server(Response(steps)) as server:
        chunks = await collect(stream := researcher(server, "messages").stream_chunks("Go"))
    [outcome] = of_kind(chunks, "tool_result")
    assert (outcome.content, outcome.metadata["cause"]) == ("max_uses_exceeded", "error")
    assert (stream.result.status, stream.result.usage.searches) == ("completed", 0)


async def test_a_search_that_a_pause_divides_is_one_call_and_offsets_span_the_requests():
    whole = searching.events("messages")
    first = [whole[0], whole[1], whole[2], stop("pause_turn", output_tokens=1)]
    with Server(Response(first), Response([whole[0], *whole[3:]])) as server:
        chunks = await collect(stream := researcher(server, "messages").stream_chunks("Go"))
    assert (stream.result.output, stream.result.citations) == (TEXT, CITED)
    assert (stream.result.usage.searches, stream.result.usage.requests) == (1, 2)
    [outcome] = of_kind(chunks, "tool_result")
    assert json.loads(outcome.content) == [WALL, AGE] and len(of_kind(chunks, "citation")) == 2


async def test_the_search_of_a_request_that_breaks_off_is_closed_and_counted():
    broken = Response([searching.claude_search(0), CUT], headers={"retry-after-ms": "1"})
    with Server(broken, searched) as server:
        chunks = await collect(stream := researcher(server, "messages").stream_chunks("Go"))
    assert [each.metadata["failed"] for each in of_kind(chunks, "tool_result")] == [True, False]
    assert (stream.result.citations, stream.result.usage.searches) == (CITED, 2)


async def test_a_reply_that_is_written_again_loses_its_citations():
    broken = Response([*searching.events("messages")[:5], CUT])
    with (
        Server(broken) as first,
        Server(Response([searching.claude_text(0, "New"), stop()])) as second,
    ):
        models = model_at(first, "messages"), model_at(second, "messages")
        agent = Agent("a", model=Fallback(*models, midstream=True), tools=[WebSearch()])
        await collect(stream := agent.stream_chunks("Go"))
    assert (stream.result.output, stream.result.citations) == ("New", [])


@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize("kind", ["tool_call", "citation"])
async def test_leaving_at_a_search_or_a_citation_stops_it_and_keeps_what_there_is(
    anyio_backend, leave, scoped, kind
):
    seen, ended, results = [], anyio.Event(), []

    async def on_end(result):
        results.append(result)
        ended.set()

    steps, count = (3, 3) if kind == "tool_call" else (5, 6)
    with Server(Response([*searching.events("messages")[:steps], HANG])) as server:
        agent = researcher(server, "messages")
        hooks = {"on_chunk": seen.append, "on_end": on_end}
        read, stream = await leave(lambda: agent.stream_chunks("Go", **hooks), count, scoped)
        await ended.wait()
        if stream is not None:
            await stream.aclose()
        await anyio.to_thread.run_sync(server.join)
    while not seen[-1].is_done:
        await anyio.lowlevel.checkpoint()
    [result] = results
    assert read[count - 1].kind == kind and check_grammar(seen, result) == "cancelled"
    assert result.usage.searches == 1
    assert result.messages[-1].citations == tuple(CITED[: kind == "citation"])
    assert [each.url for each in result.citations] == [WALL["url"]] * (kind == "citation")


# Cost


@everywhere
async def test_a_budget_in_dollars_counts_searches(protocol):
    budget = Budget(cost_usd=0.025)
    with Server(searched) as server:
        agent = researcher(server, protocol, price=PRICE)
        for _ in range(2):
            await agent.run("Go", budget=budget)
        with pytest.raises(BudgetExceeded):
            await agent.run("Go", budget=budget)
    assert (budget.spent.searches, budget.spent.cost_usd) == (3, pytest.approx(0.03))


async def test_a_budget_stops_a_request_that_goes_on_searching():
    action = {"type": "search", "query": "q"}
    searches = [item(type="web_search_call", id=f"s{n}", action=action) for n in range(9)]
    budget = Budget(cost_usd=0.025)
    with Server(Response([*searches, HANG])) as server, pytest.raises(BudgetExceeded):
        await researcher(server, "responses", price=PRICE).run("Go", budget=budget)
    assert budget.spent.searches == 3


async def test_searches_that_fail_do_not_use_a_budget_up():
    failure = {"error_code": "max_uses_exceeded"}
    failed = [
        searching.claude_search(0, id) + searching.claude_result(1, id, failure) for id in "abc"
    ]
    with Server(Response([*failed, *searching.events("messages")])) as server:
        agent = researcher(server, "messages", price=PRICE)
        assert (await agent.run("Go", budget=Budget(cost_usd=0.015))).usage.searches == 1


async def test_a_search_without_a_price_is_never_taken_to_be_free():
    with Server(searched) as server:
        agent = researcher(server, "messages", price=Price(input=1, output=1))
        with pytest.raises(MeshflowError, match="price of a search"):
            await agent.run("Go", budget=Budget(cost_usd=1))
        assert server.requests == []
        assert (await agent.run("Go")).usage.cost_usd is None
    assert (Usage(searches=1) + Usage(cost_usd=1.0)).cost_usd is None


async def test_openrouter_says_what_a_search_has_cost():
    with Server(searched) as server:
        assert (await researcher(server, "chat").run("Go")).usage.cost_usd == 0.25


@pytest.mark.parametrize(
    ("name", "dollars"),
    [
        ("anthropic:claude-haiku-4-5", 10),
        ("openai:gpt-5-mini", 10),
        ("gemini:gemini-2.5-flash", 35),
    ],
)
def test_a_search_has_its_list_price(name, dollars):
    pytest.importorskip("genai_prices")
    assert resolve_model(name)._cost(Usage(searches=1000)) == pytest.approx(dollars)


def test_body_takes_only_a_request():
    with pytest.raises(TypeError, match="request must be of type Request"):
        Gemini("m").body([HI])
    assert "secret" not in str(Gemini("m", api_key="secret").body(Request((HI,))))
