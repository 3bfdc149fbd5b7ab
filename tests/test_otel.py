import json

import anyio
import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from meshflow import Agent, File, Team, ToolCall, otel, tool
from meshflow.middleware import Middleware
from meshflow.models import Fallback, OpenAIChat
from tests.models.searching import model_at, searched
from tests.support.fakes import FOREVER, scripted
from tests.support.server import DONE, Response, Server, answer, delta, event, refusal
from tests.support.sinks import Through, upper

pytestmark = pytest.mark.anyio


@pytest.fixture
def provider(caplog):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    otel.instrument(provider)
    yield provider
    otel.uninstrument()
    provider.shutdown()
    assert not caplog.get_records("call")  # such as a failure to detach a context


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return (path(by_id[span.parent.span_id]) + " > " if span.parent else "") + span.name

    return sorted(map(path, spans))


def secretive():
    def look(query: str):
        return "SECRET result"

    calls = [ToolCall("look", {"query": "SECRET"}), ToolCall("SECRET")]
    reply = ["SECRET reply", OSError("SECRET error")]
    return scripted("a", calls, reply, tools=[look], instructions="SECRET rules")


async def test_spans_nest_under_the_callers(provider):
    helper = scripted("b", "hi")
    team = Team([scripted("a", ToolCall("b", {"task": "x"}), "ok"), helper], "hierarchical")
    with provider.get_tracer("app").start_as_current_span("request"):
        async for _ in team.stream("go"):
            pass
    leader = "request > invoke_workflow a+b > invoke_agent a+b > invoke_agent a"
    assert paths(provider.spans())[3:] == [
        leader,
        *[f"{leader} > chat scripted"] * 2,
        f"{leader} > execute_tool b",
        f"{leader} > execute_tool b > invoke_agent b",
        f"{leader} > execute_tool b > invoke_agent b > chat scripted",
    ]
    (call,) = (span for span in provider.spans() if span.name == "execute_tool b")
    assert call.attributes["gen_ai.agent.name"] == "a"


async def test_each_request_has_a_span_with_its_own_counts(provider):
    with Server(refusal(500, headers={"retry-after-ms": "1"}), answer("Hi")) as server:
        await Agent("a", model=OpenAIChat("m", base_url=server.url)).run("go")
    refused, answered, _, run = (span.attributes for span in provider.spans())
    assert (refused["error.type"], refused["gen_ai.provider.name"]) == ("ModelError", "openai")
    assert answered["gen_ai.usage.input_tokens"] == run["meshflow.usage.input_tokens"] == 10


async def test_spans_end_when_another_task_closes_the_stream(provider):
    stream = scripted("a", ["Hi", FOREVER]).stream("go")
    await anext(stream)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream.aclose)
    assert [span.attributes["meshflow.status"] for span in provider.spans()] == ["cancelled"] * 3
    assert provider.spans()[0].attributes["meshflow.usage.estimated"]


async def test_no_text_is_recorded_unless_asked_for(provider):
    await secretive().stream_chunks("SECRET task").wait()
    assert provider.spans()[-1].attributes["error.type"] == "OSError"
    assert not any("SECRET" in span.to_json() for span in provider.spans())

    otel.instrument(provider, capture_content=True)
    await secretive().stream_chunks("SECRET task").wait()
    recorded = "".join(span.to_json() for span in provider.spans())
    assert all(
        f"SECRET {part}" in recorded for part in ("task", "rules", "result", "reply", "error")
    )


async def test_nothing_is_traced_once_uninstrumented(provider):
    otel.uninstrument()
    await scripted("a", "Hi").run("go")
    assert provider.spans() == ()


async def test_a_key_that_the_server_repeats_is_in_no_span(provider):
    otel.instrument(provider, capture_content=True)
    with Server(lambda sent: refusal(401, f"bad: {sent.headers['authorization']}")) as server:
        model = OpenAIChat("m", base_url=server.url, api_key="sk-SECRET")
        await Agent("a", model=model).stream_chunks("go").wait()
    assert all("bad: ***" in span.to_json() for span in provider.spans())
    assert not any("SECRET" in span.to_json() for span in provider.spans())


async def test_a_span_has_only_the_name_type_and_size_of_a_file(provider):
    otel.instrument(provider, capture_content=True)
    image = File(b"SECRET pixels", "image/png", name="a.png")
    far = File.from_url("https://files.test/b.png?SECRET", "image/png")
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    asks = Response([delta("tool_calls", tool_calls=[call]), DONE])
    with Server(asks, lambda sent: refusal(400, f"bad: {sent.json}")) as server:
        model = OpenAIChat("m", base_url=server.url)
        agent = Agent("a", model=model, tools=[tool(lambda: far, name="f")])
        await agent.stream_chunks("go", files=[image]).wait()
    second = [span for span in provider.spans() if span.name == "chat m"][1]
    task, _, result = json.loads(second.attributes["gen_ai.input.messages"])
    assert [task["parts"][-1], result["parts"][-1]] == [
        {"type": "attachment", "name": "a.png", "media_type": "image/png", "size": 13},
        {"type": "attachment", "name": "b.png", "media_type": "image/png", "size": None},
    ]
    recorded = "".join(span.to_json() for span in provider.spans())
    assert "base64,***" in recorded
    assert "SECRET" not in recorded and image.to_dict()["data"] not in recorded


async def test_only_real_requests_have_spans_and_they_hold_what_middleware_let_through(provider):
    class Shout(Middleware):
        async def model(self, ctx, request, emit, proceed):
            return await proceed(request, Through(emit, upper))

    otel.instrument(provider, capture_content=True)
    with Server(refusal(401), answer("hu", "sh")) as server:
        models = (OpenAIChat(name, base_url=server.url, max_concurrency=1) for name in "12")
        await Agent("a", model=Fallback(*models), middleware=[Shout()]).run("go")
    agent = "invoke_workflow a > invoke_agent a"
    assert paths(provider.spans())[1:] == [agent, f"{agent} > chat 1", f"{agent} > chat 2"]
    assert "HUSH" in provider.spans()[1].attributes["gen_ai.output.messages"]


async def test_a_requests_span_follows_the_conventions_from_its_start(provider):
    class AtStart(SpanProcessor):
        def on_start(self, span, parent_context=None):
            at_start[span.name] = dict(span.attributes)

    at_start = {}
    provider.add_span_processor(AtStart())
    otel.instrument(provider, capture_content=True)
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    counts = {"prompt_tokens": 9, "completion_tokens": 1, "cache_creation_input_tokens": 4}
    asks = Response([delta("tool_calls", tool_calls=[call]), event({"usage": counts}), DONE])
    with Server(asks, answer("1")) as server:
        model = OpenAIChat("m", provider="groq", base_url=server.url)
        await Agent("a", model=model, tools=[tool(lambda: 1, name="f")], output_type=int).run("go")
    assert at_start["chat m"] == {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.provider.name": "groq",
        "gen_ai.request.stream": True,
        "gen_ai.output.type": "json",
        "server.address": "127.0.0.1",
        "server.port": server.port,
    }
    first, second = (span.attributes for span in provider.spans() if span.name == "chat m")
    assert first["gen_ai.usage.cache_write.input_tokens"] == 4
    assert first["gen_ai.response.finish_reasons"] == ("tool_calls",)
    assert second["gen_ai.response.finish_reasons"] == ("stop",)
    part = {"type": "tool_call", "id": "c", "name": "f", "arguments": "{}"}
    assert json.loads(first["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [part], "finish_reason": "tool_call"}
    ]


async def test_a_model_of_your_own_has_its_calls_and_its_failure_in_its_spans(provider):
    otel.instrument(provider, capture_content=True)
    await secretive().stream_chunks("go").wait()
    first, second = (span.attributes for span in provider.spans() if span.name == "chat scripted")
    assert (first["gen_ai.output.type"], "server.address" in first) == ("text", False)
    assert len(json.loads(first["gen_ai.output.messages"])[0]["parts"]) == 2
    assert json.loads(second["gen_ai.output.messages"])[0]["finish_reason"] == "error"


async def test_a_token_that_is_fetched_is_in_no_span_and_searches_are_counted(provider):
    otel.instrument(provider, capture_content=True)
    with Server(refusal(401, "Bad token SECRETTOKEN"), searched) as server:
        model = model_at(server, "gemini", api_key=lambda: "SECRETTOKEN")
        await Agent("a", model=Fallback(model, model)).run("Go")
    assert not any("SECRETTOKEN" in span.to_json() for span in provider.spans())
    refused, answered = (span for span in provider.spans() if span.name.startswith("chat gemini"))
    assert "Bad token ***" in refused.status.description
    assert answered.attributes["meshflow.usage.searches"] == 1
