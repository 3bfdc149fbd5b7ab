"""What holds on all three protocols."""

import itertools
import json
import random
import re
import socket

import pytest

from meshflow import Agent, Message, ModelError, ToolCall
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses
from tests.models.test_sse import cut
from tests.models.wire import ENDING, MODELS, OPENING, PARSERS, RECORDED, TOKEN, body, parse
from tests.support.server import DONE, Response, Server, delta, refusal, token
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

KEY = "sk-SECRET"


@pytest.fixture(params=MODELS)
def protocol(request):
    return request.param


def agent(protocol, url, **settings):
    return Agent("a", model=MODELS[protocol]("tiny", base_url=url, api_key=KEY, **settings))


def endless(protocol):
    tokens = itertools.repeat(TOKEN[protocol]("x" * 2**16))
    return Response(itertools.chain([OPENING[protocol]], tokens))


FAILURES = {
    "401 .*API key": lambda _: refusal(401, f"wrong key {KEY}"),
    "404 .*no such model": lambda _: refusal(404, "no such model"),
    "429 .*slow down": lambda _: refusal(429, "slow down"),
    "400 .*exceeds the context": lambda _: refusal(400, "the prompt exceeds the context"),
    "text/html": lambda _: Response([b"<h1>Log in"], 200, {"content-type": "text/html"}),
    "8 MiB": lambda _: Response(itertools.repeat(b"x" * 2**16)),
    "4,194,304 characters": endless,
    "cut off": lambda protocol: Response([OPENING[protocol], TOKEN[protocol]("Hi")]),
}


@pytest.mark.anyio
@pytest.mark.parametrize("cause", FAILURES)
async def test_a_failure_names_the_model_and_the_cause_but_not_the_key(protocol, cause):
    with Server(FAILURES[cause](protocol)) as server:
        with pytest.raises(ModelError, match=f"'tiny'.*{cause}") as caught:
            await agent(protocol, server.url, max_retries=0).run("Hi")
        await server.wait_closed()
    assert KEY not in str(caught.value)


@pytest.mark.anyio
async def test_a_refused_connection_says_so(protocol):
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistened.getsockname()[1]}"
        with pytest.raises(ModelError, match=r"'tiny'.*connection refused"):
            await agent(protocol, url, max_retries=0).run("Hi")


@pytest.mark.anyio
async def test_an_overload_is_retried_and_awkward_text_survives_one_byte_reads(protocol):
    busy = Response([b"event: error\ndata: overloaded\n\n"], 200, {"retry-after-ms": "1"})
    raw = TOKEN[protocol]("RAW").replace(b"RAW", "你\u2028".encode())
    halves = TOKEN[protocol]("\ud83d") + b":\n\ndata: : keepalive\n\n" + TOKEN[protocol]("\ude00")
    stream = OPENING[protocol] + raw + halves + ENDING[protocol]
    with Server(busy, Response([bytes([byte]) for byte in stream])) as server:
        result = await agent(protocol, server.url).run("Hi")
    assert (result.output, result.usage.requests) == ("你\u2028😀", 2)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_stream_gives_the_same_reply_wherever_it_is_cut(path):
    _, protocol, content = path.stem.split("-")
    stream, rng = path.read_bytes(), random.Random(0)
    pieces, reply = whole = parse(PARSERS[protocol]("here"), stream)
    if content == "tool":
        assert [(c.name, c.args) for c in reply.tool_calls] == [("get_weather", {"city": "Rome"})]
    else:
        assert len(pieces) >= 5
        assert reply.usage.output_tokens == 6
    for _ in range(50):
        points = rng.sample(range(len(stream)), rng.choice([1, 5, 50, 500]))
        assert parse(PARSERS[protocol]("here"), *cut(stream, points)) == whole


def exchange(*calls, failed=False):
    results = [Message("tool", "", call_id=call.id, failed=failed) for call in calls]
    return [Message("assistant", " ", tool_calls=calls), *results]


AWKWARD = [
    Message("assistant", "I begin."),
    Message("system", "One."),
    Message("user", ""),
    Message("user", "Again."),
    Message("assistant", ""),
    Message("assistant", "Cut o", interrupted=True),
    Message("assistant", "\n"),
    *exchange(ToolCall("f", '{"n":', id="functions.f:0"), ToolCall("no such!", "[]", id="x" * 99)),
    Message("system", "Two."),
    *exchange(ToolCall("f", '{"n": NaN}', id="call_0"), failed=True),
    *exchange(ToolCall("f", '{"n":' * 900 + "1" + "}" * 900, id="call_0")),
    Message("user", "Go on."),
]


def check_calls(calls, answered, id_pattern):
    ids, names, arguments = zip(*calls, strict=True)
    assert (list(ids), len(set(ids))) == (answered, 4)
    assert all(re.fullmatch(id_pattern, id) for id in ids)
    assert (names, arguments) == (("f", "no_such_", "f", "f"), ({},) * 4)


@pytest.mark.parametrize(
    ("url", "id_pattern", "roles"),
    [
        (None, ".{1,40}", "asuuaattsatatu"),
        ("https://api.mistral.ai/v1", "[a-zA-Z0-9]{9}", "suauattatatau"),
    ],
)
def test_an_awkward_history_makes_a_valid_chat_request(url, id_pattern, roles):
    sent = body(OpenAIChat("m", base_url=url), *AWKWARD)["messages"]
    calls = [call | call["function"] for m in sent for call in m.get("tool_calls", ())]
    calls = [(c["id"], c["name"], json.loads(c["arguments"])) for c in calls]
    check_calls(calls, [m["tool_call_id"] for m in sent if m["role"] == "tool"], id_pattern)
    assert "".join(message["role"][0] for message in sent) == roles
    assert {"I begin.", "Cut o"} <= {message["content"] for message in sent}


def test_an_awkward_history_makes_a_valid_responses_request():
    sent = body(OpenAIResponses("m"), *AWKWARD)["input"]
    calls = [(i["call_id"], i["name"], json.loads(i["arguments"])) for i in sent if "name" in i]
    check_calls(calls, [i["call_id"] for i in sent if "output" in i], ".{1,64}")
    assert [i["output"] for i in sent if "output" in i] == ["", "", "Error: ", ""]


def test_an_awkward_history_makes_a_valid_messages_request():
    sent = body(AnthropicMessages("m"), *AWKWARD)
    assert sent["system"] == "One.\n\nTwo."
    assert "".join(turn["role"][0] for turn in sent["messages"]) == "uauuaauauauu"
    assert all(turn["content"] for turn in sent["messages"])
    blocks = [b for t in sent["messages"] if isinstance(t["content"], list) for b in t["content"]]
    assert [sent["messages"][n]["content"] for n in (1, 4)] == ["I begin.", "Cut o"]
    assert not [b for b in blocks if b["type"] == "text"]
    results = [b for b in blocks if b["type"] == "tool_result"]
    assert [b["content"] for b in results if b.get("is_error")] == ["(empty)"]
    calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
    check_calls(calls, [b["tool_use_id"] for b in results], r"[\w-]+")


@pytest.mark.anyio
async def test_reasoning_returns_with_its_calls_and_broken_arguments_never_run():
    ran = []

    def note(n: int = 0) -> str:
        ran.append(n)
        return "noted"

    calls = [{"id": id, "function": {"name": "note", "arguments": '{"n":'}} for id in "ab"]
    calls[0]["function"]["arguments"] = '{"n":1}'
    asks = Response([delta(reasoning_content="Hm"), delta("tool_calls", tool_calls=calls), DONE])
    with Server(asks, Response([token("ok"), DONE])) as server:
        await Agent("a", model=OpenAIChat("m", base_url=server.url), tools=[note]).run("Hi")
    _, asked, _, failed = server.requests[1].json["messages"]
    assert (ran, asked["reasoning_content"]) == ([1], "Hm")
    assert asked["tool_calls"][1]["function"]["arguments"] == "{}"
    assert failed["content"].startswith("Error: ")
