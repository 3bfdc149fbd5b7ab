"""What providers say when they fail, and what that comes to."""

import json
import pickle

import anyio
import httpx2
import pytest

from meshflow import Agent, ModelError
from meshflow.models import Fallback, OpenAIChat
from meshflow.testing import ScriptedModel
from tests.models import test_http_clock as clock
from tests.models.wire import ENDING, MODELS, OPENING, TOKEN, named, stop
from tests.support.server import CUT, DONE, HANG, Response, Server, answer, delta, event, refusal
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

SOON = {"retry-after-ms": "1"}
OVER = "You exceeded your current quota, please check your plan and billing details."


def gemini(period):
    details = [{"violations": [{"quotaId": f"Requests{period}PerProject"}]}, {"retryDelay": "17s"}]
    return {"code": 429, "message": OVER, "status": "RESOURCE_EXHAUSTED", "details": details}


def through_a_gateway(code, upstream):
    metadata = {"raw": json.dumps({"error": upstream}), "provider_name": "Somebody"}
    return {"code": code, "message": "Provider returned error", "metadata": metadata}


async def failure(protocol, *responses, **settings):
    with Server(*responses) as server:
        model = MODELS[protocol]("m", base_url=server.url, **{"max_retries": 0} | settings)
        with pytest.raises(ModelError) as caught:
            await Agent("a", model=model).run("Hi")
    assert type(caught.value) is ModelError
    return caught.value


CODES = [
    ("context_length", 400, {"code": "context_length_exceeded", "message": "Too much."}),
    ("context_length", 400, {"message": "prompt is too long: 210000 tokens > 200000 maximum"}),
    ("context_length", 400, {"message": "This model's maximum context length is 8192 tokens."}),
    ("context_length", 400, {"message": "This model's maximum prompt length is 131072"}),
    ("context_length", 400, {"message": "The input token count (9) exceeds the maximum (8)."}),
    ("context_length", 400, {"message": "Your request exceeded model token limit: 8192"}),
    ("context_length", 400, through_a_gateway(400, {"type": "exceed_context_size_error"})),
    ("context_length", 400, {"message": "Input 9 exceeds the maximum allowed input length 8"}),
    ("context_length", 400, {"message": "Range of input length should be [1, 30720]"}),
    ("context_length", 400, {"message": "Too many input tokens. Max input tokens: 8192"}),
    ("context_length", 400, {"code": "string_above_max_length", "message": "Invalid string"}),
    ("context_length", 400, {"message": "Too many images in request: 60"}),
    ("context_length", 400, {"message": "too much media: 0 document pages + 101 images > 100"}),
    ("context_length", 413, {"type": "request_too_large", "message": "Over the allowed bytes."}),
    ("quota", 429, {"type": "usage_limit_reached", "message": "No more for this plan."}),
    ("quota", 429, {"message": "You have reached your weekly usage limit."}),
    ("rate_limit", 429, {"type": "too_many_requests"}),
    ("rate_limit", 429, {"message": "Too many tokens, please wait before trying again."}),
    ("rate_limit", 429, {"message": "It would exceed the rate limit of 30,000 input tokens"}),
    ("rate_limit", 429, {"code": "rate_limit_exceeded", "message": "Ask for a quota increase."}),
    ("rate_limit", 429, gemini("PerMinute")),
    ("quota", 429, gemini("PerDay")),
    ("quota", 429, {"type": "insufficient_quota", "message": OVER}),
    ("quota", 429, {"type": "exceeded_current_quota_error", "message": "Suspended."}),
    ("quota", 402, {"message": "Insufficient Balance"}),
    ("quota", 400, {"message": "Your credit balance is too low to access the API."}),
    ("quota", 403, {"message": "Your team has reached its monthly spending limit."}),
    ("quota", 429, {"message": "Rate limit reached on requests per day (RPD)."}),
    ("rate_limit", 429, {"message": "Rate limit reached on tokens per day. Try again in 9s."}),
    ("", 400, {"code": "tool_use_failed", "failed_generation": "my spending limit"}),
    ("", 422, {"detail": [{"msg": "Field required", "input": "What is my credit balance?"}]}),
    ("auth", 401, {"type": "authentication_error"}),
    ("auth", 400, {"message": "API key not valid. Please pass a valid API key."}),
    ("content_filter", 400, {"code": "content_filter", "message": "Filtered."}),
    ("content_filter", 403, {"message": "This model requires moderation. Flagged."}),
    ("", 400, {"message": "max_tokens is too large"}),
    ("", 400, {"message": "context deadline exceeded"}),
]


@pytest.mark.anyio
@pytest.mark.parametrize(("code", "status", "error"), CODES)
async def test_a_cause_has_one_code_whether_it_comes_as_a_status_or_in_the_stream(
    code, status, error
):
    for response in refusal(status, error), Response([event({"error": error})]):
        raised = await failure("chat", response)
        assert (raised.code, raised.retryable) == (code, code == "rate_limit")


@pytest.mark.anyio
async def test_the_rest_of_an_event_has_no_bearing_on_its_error():
    frame = {"error": {"type": "server_error"}, "choices": [{"content_filter_results": {}}]}
    raised = await failure("chat", Response([event(frame)]))
    assert (raised.code, raised.retryable) == ("", True)


@pytest.mark.anyio
async def test_a_code_survives_a_fallback_and_a_pickle():
    models = (ScriptedModel(ModelError("no", code=code)) for code in ("quota", "context_length"))
    with pytest.raises(ModelError) as caught:
        await Agent("a", model=Fallback(*models)).run("Hi")
    assert pickle.loads(pickle.dumps(caught.value)).code == "context_length"
    assert ModelError("no").code == ""


@pytest.mark.anyio
async def test_a_missing_key_is_a_matter_of_auth(monkeypatch):
    monkeypatch.delattr(httpx2.AsyncClient, "send")
    result = await Agent("a", model="openai:m").stream_chunks("Hi").wait()
    assert result.error.code == "auth"


@pytest.mark.anyio
@pytest.mark.parametrize("protocol", MODELS)
@pytest.mark.parametrize(
    "line",
    [
        b'error: {"code": 500, "message": "out of memory"}\n\n',
        b"error:out of memory\r\n\r\n",
        b'{"error": {"message": "out of memory"}}\n',
        event({"object": "error", "message": "out of memory", "type": "BadRequestError"}),
        event({"object": "error", "message": "out of memory", "choices": []}),
        event({"code": 500, "message": "out of memory"}),
    ],
)
async def test_an_error_after_half_an_answer_fails_the_reply(protocol, line):
    steps = [OPENING[protocol], TOKEN[protocol]("Ha"), TOKEN[protocol]("lf"), line]
    assert "out of memory" in str(await failure(protocol, Response([*steps, ENDING[protocol]])))


@pytest.mark.anyio
async def test_groq_reports_an_error_under_its_own_key():
    stopped = event({"choices": [], "x_groq": {"error": "over_capacity"}})
    assert "over_capacity" in str(await failure("chat", Response([stopped, DONE])))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("protocol", "steps"),
    [
        ("chat", [DONE]),
        ("chat", [delta(role="assistant", content=""), DONE]),
        ("chat", [delta("tool_calls"), DONE]),
        ("chat", [delta("tool_calls", tool_calls=[{"index": 0}]), DONE]),
        ("responses", [DONE]),
        ("messages", [named("message_start", message={}), named("message_stop")]),
        ("messages", [stop("tool_use")]),
    ],
)
async def test_a_stream_with_no_reply_is_retried_and_then_falls_back(protocol, steps):
    with Server(Response(steps, 200, SOON)) as server:
        first = MODELS[protocol]("m", base_url=server.url, max_retries=1)
        result = await Agent("a", model=Fallback(first, ScriptedModel("ok"))).run("Hi")
    assert (result.output, len(server.requests)) == ("ok", 2)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("protocol", "ending"),
    [("chat", delta("stop") + DONE), ("responses", ENDING["responses"]), ("messages", stop())],
)
async def test_an_explicit_stop_with_no_text_is_an_answer(protocol, ending):
    with Server(Response([ending])) as server:
        result = await Agent("a", model=MODELS[protocol]("m", base_url=server.url)).run("Hi")
    assert (result.status, result.output, result.finish_reason) == ("completed", "", "stop")


@pytest.mark.anyio
@pytest.mark.parametrize("raw", ["plain words", {"error": {"message": "plain words"}}])
async def test_a_gateway_gives_the_cause_that_it_was_given(raw):
    error = {"message": "Provider returned error", "metadata": {"raw": raw}}
    assert str(await failure("chat", refusal(502, error))).endswith("error: plain words")


@pytest.mark.anyio
async def test_the_cause_behind_a_gateway_is_redacted_and_can_be_worked_around():
    refused = refusal(400, through_a_gateway(400, {"message": "SECRET: no stream_options"}))
    assert "***: no stream_options" in str(await failure("chat", refused, api_key="SECRET"))
    with Server(refused, answer("ok")) as server:
        await Agent("a", model=OpenAIChat("m", base_url=server.url)).run("Hi")
    assert ["stream_options" in request.json for request in server.requests] == [True, False]


FAILED = named("response.failed", response={"status": "failed", "error": None})


@pytest.mark.anyio
async def test_a_failed_response_takes_its_cause_from_the_next_event_and_is_retried():
    cause = named("error", error={"type": "too_many_requests", "message": "Slow down."})
    busy = Response([FAILED, cause], 200, SOON)
    raised = await failure("responses", busy)
    assert ("Slow down." in str(raised), raised.code) == (True, "rate_limit")
    with Server(busy, Response([TOKEN["responses"]("ok"), ENDING["responses"]])) as server:
        result = await Agent("a", model=MODELS["responses"]("m", base_url=server.url)).run("Hi")
    assert result.output == "ok"


@pytest.mark.anyio
@pytest.mark.parametrize("rest", [[], [CUT], [HANG], [ENDING["responses"]]])
async def test_a_failed_response_is_a_failure_whatever_follows(rest):
    response = Response([TOKEN["responses"]("Half"), FAILED, *rest])
    assert "no reason" in str(await failure("responses", response))


@pytest.mark.trio
@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (gemini("PerMinute"), 17),
        (through_a_gateway(429, gemini("PerMinute")), 17),
        ({"message": "Rate limit reached. Please try again in 1m2.5s."}, 62.5),
        ({"message": "Rate limit reached. Please try again in 250ms."}, 0.25),
        ({"message": "Please retry after 6 seconds."}, 6),
    ],
)
async def test_a_wait_that_the_body_asks_for_is_kept(autojump_clock, error, seconds):
    def respond(request):
        status, steps = responses.pop(0)
        return httpx2.Response(status, stream=clock.paced(0, steps)(request).stream)

    responses = [(429, [json.dumps([{"error": error}]).encode()]), (200, answer("ok").steps)]
    assert (await clock.agent(respond).run("Hi")).output == "ok"
    assert anyio.current_time() == seconds
