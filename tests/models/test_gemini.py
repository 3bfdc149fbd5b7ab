"""Google's Gemini protocol: what is sent, and what is made of its events."""

import json

import anyio
import attrs
import pytest

from meshflow import Agent, Connections, File, Message, ModelError, ToolCall, WebSearch, tool
from meshflow.durable import Journal
from meshflow.middleware import Redact
from meshflow.models import Gemini, ToolSpec
from meshflow.models._gemini.parser import GeminiParser
from meshflow.models._names import resolve_model
from tests.models import searching, strict
from tests.models.test_files import FAR_IMAGE, IMAGE, PDF, TABLE
from tests.models.test_profiles import ok, received
from tests.models.wire import body, parse, parts
from tests.support.durable import Outbox, Runs, token
from tests.support.grammar import collect
from tests.support.leaving import WAYS
from tests.support.server import CUT, HANG, Response, Server, event, refusal

pytestmark = pytest.mark.anyio

HI = Message("user", "Hi")
STOP = parts(finishReason="STOP")
LOOK = ToolSpec("look", "Look.", {"type": "object"})


def read(*events, model="gemini-3-flash"):
    return parse(GeminiParser("p", model=model), *events)


def call(**fields):
    return {"functionCall": fields}


def agent_at(server, name="gemini-3-flash", **settings):
    return Agent("a", model=Gemini(name, base_url=server.url, max_retries=1), **settings)


# Addresses


async def test_the_prefix_speaks_it_at_google_with_googles_key(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "own")
    sent = await received(lambda **client: resolve_model("gemini:models/a b?c", **client))
    assert (sent.headers["host"], sent.headers["x-goog-api-key"], sent.path) == (
        "generativelanguage.googleapis.com",
        "own",
        "/v1beta/models/a%20b%3Fc:streamGenerateContent?alt=sse",
    )
    assert "authorization" not in sent.headers


async def test_without_a_key_nothing_is_sent_to_google():
    with pytest.raises(ModelError, match="set GOOGLE_API_KEY"):
        await Agent("a", model="gemini:m").run("Hi")


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/", "/v1beta/models/m:streamGenerateContent?alt=sse"),
        ("/google/v1beta/", "/google/v1beta/models/m:streamGenerateContent?alt=sse"),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
        ("/v1", "/v1/chat/completions"),
    ],
)
async def test_at_a_compatible_address_the_prefix_speaks_chat(given, path, monkeypatch):
    with Server(ok) as server:
        monkeypatch.setenv("GEMINI_BASE_URL", f"http://127.0.0.1:{server.port}{given}")
        assert (await Agent("a", model="gemini:m").run("Hi")).output == "ok"
    assert server.requests[0].path == path


async def test_a_key_from_the_environment_goes_to_no_other_server(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "own")
    with Server(ok) as server:
        await agent_at(server).run("Hi")
    assert "own" not in server.requests[0].headers.values()


# Requests


@attrs.define
class Finding:
    count: int


async def requests_of_a_full_task(name, **settings):
    values = [[IMAGE, FAR_IMAGE, PDF], "Two"]
    look = tool(lambda: values.pop(), name="look")
    replies = [
        lambda sent: strict.reply(sent, "Let me see.", ["a", "b"], thinks=True),
        lambda sent: strict.reply(sent, '{"count": 1}', []),
    ]
    with Server(*replies) as server:
        model = Gemini(name, base_url=server.url, max_tokens=9, temperature=0.5, **settings)
        asked = {"instructions": "Look.", "tool_choice": "look", "reasoning": "low"}
        tools = [look, WebSearch()]
        agent = Agent(
            "a", model=model, tools=tools, output_type=Finding, parallel_tools=False, **asked
        )
        assert (await agent.run("Go", files=[IMAGE, PDF, FAR_IMAGE, TABLE])).value == Finding(1)
    return [request.json for request in server.requests]


def as_the_sdk_has_it(sent):
    """The SDK's types refuse unknown keys. Writing them back shows a wrong spelling too."""
    types = pytest.importorskip("google.genai.types", reason="the vendors' SDKs are in no extra")
    kinds = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
    }

    def rewritten(kind, value):
        if isinstance(value, list):
            return [rewritten(kind, each) for each in value]
        parsed = kind.model_validate_json(json.dumps(value))
        return parsed.model_dump(mode="json", by_alias=True, exclude_none=True)

    return {name: rewritten(kinds[name], value) for name, value in sent.items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:google.genai")
@pytest.mark.parametrize("name", ["gemini-2.5-flash", "gemini-3-flash"])
async def test_requests_fit_the_types_of_googles_sdk(name):
    first, second = await requests_of_a_full_task(name)
    assert (as_the_sdk_has_it(first), as_the_sdk_has_it(second)) == (first, second)
    with pytest.raises(ValueError, match="Extra inputs"):
        as_the_sdk_has_it(json.loads(json.dumps(second).replace('"response"', '"result"')))


async def test_a_task_and_its_results_are_in_the_protocols_forms():
    first, second = await requests_of_a_full_task("gemini-3-flash")
    image = {"inlineData": {"mimeType": "image/png", "data": "aW1hZ2U="}}
    pdf = {"inlineData": {"mimeType": "application/pdf", "data": "JVBERg=="}}
    far = {"fileData": {"mimeType": "image/png", "fileUri": FAR_IMAGE.url}}
    assert first["contents"][0]["parts"][:3] == [image, pdf, far]
    assert first["systemInstruction"]["parts"][0]["text"].startswith("Look.")
    assert first["toolConfig"] == {
        "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]},
        "includeServerSideToolInvocations": True,
    }
    assert "responseMimeType" not in first["generationConfig"]  # beside a forced call
    assert second["generationConfig"]["responseJsonSchema"]["required"] == ["count"]
    _, reply, results = second["contents"]
    assert reply["parts"] == [
        {"text": "Let me see."},
        call(id="a", name="look", args={}) | {"thoughtSignature": strict.GEMINI_SIGNATURE},
        call(id="b", name="look", args={}),
    ]
    one, two, last = results["parts"]
    assert one == {"functionResponse": {"id": "a", "name": "look", "response": {"output": "Two"}}}
    assert (two["functionResponse"]["parts"], last) == ([image, pdf], far)


async def test_an_older_model_and_vertex_are_not_sent_what_they_refuse():
    first, second = await requests_of_a_full_task("gemini-2.5-flash")
    assert "responseJsonSchema" not in second["generationConfig"]
    assert "inlineData" not in str(second["contents"][2]) and "inlineData" in str(
        second["contents"][-1]
    )
    on_vertex, _ = await requests_of_a_full_task("gemini-3-flash", provider="vertex", api_key="t")
    assert [list(each["toolConfig"]) for each in (first, on_vertex)] == [
        ["functionCallingConfig"]
    ] * 2


async def test_signatures_go_back_where_they_were_and_only_to_their_own_service():
    own = [
        {"toolCall": {"id": "s", "toolType": "URL_CONTEXT"}, "thoughtSignature": "QQ=="},
        {"text": "One two"},
        {"text": "", "thoughtSignature": "Qg=="},
    ]
    steps = [
        parts(own[0], {"text": "Hm", "thought": True}),
        parts("One"),
        parts(" two"),
        parts(own[2]),
    ]
    with Server(Response([*steps, STOP])) as server:
        said = (await agent_at(server).run("Hi")).messages

    def sent(*messages, **settings):
        model = Gemini("m", base_url=server.url, api_key="t", **settings)
        return body(model, *messages, HI)["contents"][1]["parts"]

    assert sent(*said) == own
    assert sent(*said, provider="vertex") == [{"text": "One two"}]
    assert sent(said[0], attrs.evolve(said[1], content="Edited")) == [{"text": "Edited"}]


def test_another_models_calls_get_a_placeholder_and_no_id_and_a_failure_is_marked():
    asks = Message("assistant", tool_calls=[ToolCall("f", {"a": 1}, id="x"), ToolCall("g", id="y")])
    results = Message("tool", "2", call_id="y"), Message("tool", "no", call_id="x", failed=True)
    _, reply, answers = body(Gemini("m"), HI, asks, *results)["contents"]
    first = call(name="f", args={"a": 1}) | {"thoughtSignature": strict.UNSIGNED}
    assert reply["parts"] == [first, call(name="g", args={})]
    assert {
        p["functionResponse"]["name"]: p["functionResponse"]["response"] for p in answers["parts"]
    } == {
        "f": {"error": "no"},
        "g": {"output": "2"},
    }


def test_a_signature_that_came_over_chat_goes_back_to_the_same_host():
    signed = {"extra_content": {"google": {"thought_signature": "Uw=="}}}
    opaque = {"openai-chat:generativelanguage.googleapis.com": signed}
    asks = Message("assistant", tool_calls=[ToolCall("f", id="x", opaque=opaque)])
    for settings, signature in ({}, "Uw=="), ({"base_url": "http://127.0.0.1"}, strict.UNSIGNED):
        [part] = body(Gemini("m", **settings), HI, asks)["contents"][1]["parts"]
        assert part["thoughtSignature"] == signature


def test_extra_body_adds_to_the_tools_and_the_settings():
    extra = {"tools": [{"urlContext": {}}], "generationConfig": {"topK": 3}}
    sent = body(Gemini("m", max_tokens=5, extra_body=extra), HI, tools=(LOOK,))
    assert [list(each) for each in sent["tools"]] == [["functionDeclarations"], ["urlContext"]]
    assert sent["generationConfig"] == {"maxOutputTokens": 5, "topK": 3}


async def test_a_file_that_it_cannot_take_fails_before_the_request():
    with Server(ok) as server, pytest.raises(ModelError, match="Gemini takes only") as caught:
        await agent_at(server).run("Hi", files=[File(b"PK\3\4\0", "application/zip")])
    assert (caught.value.code, server.requests) == ("file", [])


# Events


def test_each_count_has_its_latest_value():
    _, reply = read(
        parts("a", usage={"promptTokenCount": 9, "candidatesTokenCount": 40}),
        parts("b", usage={"promptTokenCount": 9, "cachedContentTokenCount": 4}),
        parts("c", usage={"thoughtsTokenCount": 7, "toolUsePromptTokenCount": 20}),
        parts("d", finishReason="STOP"),
        parts("e", usage={"candidatesTokenCount": 5}),
    )
    usage = reply.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (29, 12, 4)


def test_text_may_follow_a_stop_and_other_candidates_are_left_out():
    pieces, reply = read(
        parts(call(name="f"), finishReason="STOP"), parts("x", index=1), parts("a")
    )
    assert (pieces, reply.finish_reason) == ([("text", "a")], "tool_calls")
    assert reply.tool_calls[0].args == {} and reply.tool_calls[0].id


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (parts(finishReason="MAX_TOKENS"), "length"),
        (parts(finishReason="RECITATION"), "content_filter"),
        (event({"promptFeedback": {"blockReason": "OTHER"}}), "content_filter"),
        (parts(finishReason="UNEXPECTED_TOOL_CALL"), "UNEXPECTED_TOOL_CALL"),
        (parts(finishReason="SOMETHING_NEW"), "SOMETHING_NEW"),
    ],
)
async def test_a_reply_that_did_not_end_by_itself_runs_no_call_and_is_no_blank_answer(
    ending, reason
):
    assert read(ending)[1].finish_reason == reason
    acted = []
    with Server(Response([parts(call(name="act")), ending]), Response([ending])) as server:
        agent = agent_at(server, tools=[tool(lambda: acted.append(1), name="act")])
        words = {"length": "max_tokens", "content_filter": "filter"}.get(reason, reason)
        with pytest.raises(ModelError, match=words):
            await agent.run("Hi")
    assert acted == [] and "not run" in str(server.requests[1].json)


def fragments(*given):
    return parts(
        call(partialArgs=[{"jsonPath": at, **value} for at, value in given], willContinue=True)
    )


def test_arguments_that_vertex_streams_are_joined_by_their_paths():
    _, reply = read(
        parts(call(name="f", willContinue=True) | {"thoughtSignature": "Uw=="}),
        fragments(("$.a[0].b", {"stringValue": "x", "willContinue": True})),
        fragments(("$.a[0].b", {"stringValue": "y"}), ("$.a[1]", {"numberValue": 0})),
        fragments(("$['c.\\'d']", {"boolValue": False}), ("$.e", {"nullValue": "NULL_VALUE"})),
        parts(call()),
        parts(call(name="g", willContinue=True)),
        fragments(("$.h", {"stringValue": "i", "willContinue": True})),
        STOP,
    )
    first = {"a": [{"b": "xy"}, 0], "c.'d": False, "e": None}
    assert [(c.name, c.args) for c in reply.tool_calls] == [("f", first), ("g", {"h": "i"})]


@pytest.mark.parametrize(
    "bad",
    [
        *(fragments((at, {"numberValue": 1})) for at in ("$.a[999999999]", "a", "$" + ".a" * 99)),
        fragments(("$.a", {"numberValue": 1}), ("$.a.b", {"numberValue": 1})),
        parts({"text": 7}),
        parts({"functionCall": []}),
        parts(groundingMetadata={"groundingSupports": [{"segment": {"endIndex": "x"}}]}),
        b"data: {nonsense\n\n",
    ],
)
def test_a_malformed_event_is_a_model_error(bad):
    with pytest.raises(ModelError, match="malformed"):
        read(parts(call(name="f", willContinue=True)), bad, STOP)


@pytest.mark.parametrize(("model", "billed"), [("gemini-2.5-pro", 1), ("gemini-3-flash", 2)])
def test_searches_are_counted_as_the_model_bills_them(model, billed):
    metadata = searching.grounding(["a", "", "b", "a"])
    last = parts(usage={"promptTokenCount": 1}, finishReason="STOP", groundingMetadata=metadata)
    _, reply = read(parts(searching.TEXT), last, last, model=model)
    assert (reply.usage.searches, reply.searches[0].queries) == (billed, ("a", "b"))
    assert list(reply.citations) == searching.CITED


def test_a_search_may_show_only_as_a_call_of_googles_tool():
    asked = {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["a"]}}}
    _, reply = read(parts(asked, usage={"promptTokenCount": 1}), STOP)
    assert (reply.usage.searches, reply.searches[0].queries) == (1, ("a",))


@pytest.mark.parametrize(
    ("passage", "span"), [("长城很长。", (8, 13)), ("l", None), ("lost", None)]
)
def test_offsets_that_miss_their_passage_are_mended_or_dropped(passage, span):
    metadata = searching.grounding()
    segment = {"endIndex": 3, "text": passage}
    metadata["groundingSupports"] = [{"segment": segment, "groundingChunkIndices": [0, 9]}]
    _, reply = read(parts(searching.TEXT), parts(finishReason="STOP", groundingMetadata=metadata))
    assert [(each.start, each.end) for each in reply.citations] == [span or (None, None)]


async def test_a_reply_that_the_server_divides_goes_on_and_each_request_is_billed():
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 1}
    first = parts(
        searching.PIECES[0], usage=usage, finishReason="CONTINUATION", continuationToken="T"
    )
    with Server(Response([first]), Response(searching.events("gemini")[1:])) as server:
        result = await agent_at(server).run("Hi")
    one, two = (each.json for each in server.requests)
    assert two == one | {"continuationToken": "T"}
    assert (result.output, result.citations) == (searching.TEXT, searching.CITED)
    assert (result.usage.requests, result.usage.input_tokens, result.messages[1].opaque) == (
        2,
        110,
        {},
    )


async def test_a_call_is_shown_before_it_is_made_and_thoughts_pass_the_guards():
    steps = [
        parts({"text": "PIN 1234", "thought": True}),
        parts(call(name="f", args={"a": 1})),
        STOP,
    ]
    for middleware, pieces, thought in (
        ([], ['{"a": 1}'], "1234"),
        ([Redact(r"\d{4}")], [], "[redacted]"),
    ):
        with Server(Response(steps), ok) as server:
            agent = agent_at(
                server,
                tools=[tool(lambda a: a, name="f", parameters={"type": "object"})],
                middleware=middleware,
            )
            chunks = await collect(agent.stream_chunks("Hi"))
        assert [each.content for each in chunks if each.kind == "tool_call_delta"] == pieces
        assert (
            "".join(each.content for each in chunks if each.kind == "reasoning") == f"PIN {thought}"
        )


@pytest.mark.parametrize("fast", [False, True])
async def test_runs_share_a_connection_on_either_transport(fast):
    with Server(searching.searched) as server:
        async with Connections(fast=fast) as connections:
            for _ in range(2):
                result = await agent_at(server).run("Hi", connections=connections)
    assert (result.citations, server.connections) == (searching.CITED, 1)
    assert server.requests[1].path.endswith(":streamGenerateContent?alt=sse")


@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
@pytest.mark.parametrize("scoped", [True, False])
async def test_leaving_closes_the_connection_and_keeps_the_text(anyio_backend, leave, scoped):
    ended, results = anyio.Event(), []

    async def on_end(result):
        results.append(result)
        ended.set()

    with Server(Response([parts("a", usage={"promptTokenCount": 70}), parts("b"), HANG])) as server:
        await leave(lambda: agent_at(server).stream_chunks("Hi", on_end=on_end), 3, scoped)
        await ended.wait()
        await anyio.to_thread.run_sync(server.join)
    [result] = results
    assert (result.status, result.outputs) == ("cancelled", {"a": "ab"})
    assert (result.usage.tokens, result.usage.estimated) == (72, True)


async def test_a_call_acts_once_across_a_pause_a_stop_and_a_retry_and_keeps_its_signature(tmp_path):
    asks = parts(call(name="send") | {"thoughtSignature": "Uw=="})
    busy = refusal(503, headers={"retry-after-ms": "1"})
    replies = Response([asks, STOP]), Response([parts("So"), HANG]), busy, ok
    with Server(*replies) as server, Journal(tmp_path / "runs.db") as journal:
        outbox, runs = Outbox(), Runs(journal)
        agent = agent_at(server, tools=[outbox.tool(needs_approval=True)])
        await runs.answer((await runs.attempt(agent)).pending[0])
        assert (await runs.attempt(agent, stop_at=token("So"))).status == "cancelled"
        assert (await runs.attempt(agent)).output == "ok"
    assert (outbox.sent, len(server.requests)) == (["ann"], 4)
    assert server.requests[-1].json["contents"][1]["parts"][0]["thoughtSignature"] == "Uw=="


# Failures


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (400, {"message": "API key not valid: SECRETKEY.", "status": "INVALID_ARGUMENT"}, "auth"),
        (400, {"message": "The input token count (9) exceeds the maximum."}, "context_length"),
        (429, {"message": "Slow down.", "details": [{"retryDelay": "900s"}]}, "rate_limit"),
    ],
)
async def test_an_error_has_its_code_and_not_the_key(status, error, code):
    with Server(refusal(status, error)) as server, pytest.raises(ModelError) as caught:
        await Agent("a", model=Gemini("m", base_url=server.url, api_key="SECRETKEY")).run("Hi")
    assert (caught.value.code, len(server.requests)) == (code, 1)
    assert "SECRETKEY" not in str(caught.value)


async def test_a_failure_before_any_text_is_retried_and_one_after_is_not():
    soon = {"retry-after-ms": "1"}
    busy = Response([event({"error": {"code": 503, "message": "Overloaded"}})], headers=soon)
    with Server(busy, ok) as server:
        assert (await agent_at(server).run("Hi")).usage.requests == 2
    for steps, cause in ([parts("a")], "no end marker"), ([parts("a"), CUT], "broke off"):
        with Server(Response(steps)) as server, pytest.raises(ModelError, match=cause):
            await agent_at(server).run("Hi")
        assert len(server.requests) == 1


async def test_a_signature_that_is_refused_is_replaced():
    replies = [
        lambda sent: strict.reply(sent, "", ["a"], thinks=True),
        refusal(400, "Corrupted thought signature."),
        ok,
    ]
    with Server(*replies) as server:
        await agent_at(server, tools=[tool(lambda: "seen", name="look")]).run("Hi")
    assert server.requests[2].json["contents"][1]["parts"][0]["thoughtSignature"] == strict.UNSIGNED


def test_a_reply_may_be_only_so_long():
    with pytest.raises(ModelError, match="longer than 4,194,304"):
        read(*[parts("x" * 2**20)] * 5)


@pytest.mark.parametrize("second", ["bc", "abc"])
def test_a_support_counts_the_sources_of_earlier_events(second):
    def sources(names, **more):
        chunks = [{"web": {"uri": f"https://{name}.test"}} for name in names]
        return parts("x", groundingMetadata={"groundingChunks": chunks, **more})

    support = {"segment": {"endIndex": 2}, "groundingChunkIndices": [1]}
    _, reply = read(sources("a"), sources(second, groundingSupports=[support]), STOP)
    assert [each.url for each in reply.citations] == ["https://b.test"]


def test_fragments_that_contradict_each_other_at_the_end_are_a_model_error():
    given = ("$.a.b", {"stringValue": "x", "willContinue": True}), ("$.a", {"numberValue": 1})
    opening = parts(call(name="f", willContinue=True))
    with pytest.raises(ModelError, match="malformed"):
        read(opening, fragments(*given), parts(finishReason="MAX_TOKENS"))
