"""Files in tasks and in the results of tools, on all three protocols."""

import base64
import json
import random
import traceback

import pytest

from meshflow import Agent, File, Message, ModelError, ToolCall, tool
from meshflow.models import Fallback, OpenAIChat
from tests.models import strict
from tests.models.wire import COMPATIBLE, ENDING, OPENING, TOKEN, body
from tests.support.server import Response, Server, event, refusal

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize("protocol", COMPATIBLE)

IMAGE = File(b"image", "image/png")
PDF = File(b"%PDF", "application/pdf")
TABLE = File("a,é\n".encode(), "text/csv", name="t.csv")
FAR_IMAGE = File.from_url("https://files.test/?sig=SECRET", "image/png")
FAR_PDF = File.from_url("https://files.test/", "application/pdf")

IMAGE_URL, PDF_URL = "data:image/png;base64,aW1hZ2U=", "data:application/pdf;base64,JVBERg=="
TAGGED = '<file name="t.csv" type="text/csv">\na,é\n</file>'
PARTS = {
    "chat": {
        IMAGE: {"type": "image_url", "image_url": {"url": IMAGE_URL}},
        PDF: {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}},
        FAR_IMAGE: {"type": "image_url", "image_url": {"url": FAR_IMAGE.url}},
    },
    "responses": {
        IMAGE: {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
        PDF: {"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL},
        FAR_IMAGE: {"type": "input_image", "image_url": FAR_IMAGE.url, "detail": "auto"},
        FAR_PDF: {"type": "input_file", "file_url": FAR_PDF.url},
    },
    "messages": {
        IMAGE: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": "aW1hZ2U="},
        },
        PDF: {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
        },
        FAR_IMAGE: {"type": "image", "source": {"type": "url", "url": FAR_IMAGE.url}},
        FAR_PDF: {"type": "document", "source": {"type": "url", "url": FAR_PDF.url}},
    },
}


def text(protocol, words):
    return {"type": "input_text" if protocol == "responses" else "text", "text": words}


def says_hi(request):
    return strict.reply(request, "Hi", [])


def conversation(sent):
    return sent.get("messages") or sent["input"]


def translated(protocol, *messages, **settings):
    model = COMPATIBLE[protocol]("m", base_url="http://127.0.0.1/v1", **settings)
    return conversation(body(model, *messages))


async def after_two_calls(protocol, *values, **settings):
    """What follows the model's reply, in the request that has the tools' results."""
    values = list(values)
    look = tool(lambda: values.pop(0), name="look")
    with Server(lambda request: strict.reply(request, "", ["a", "b"]), says_hi) as server:
        model = COMPATIBLE[protocol]("m", base_url=server.url, **settings)
        await Agent("a", model=model, tools=[look], parallel_tools=False).run("Go")
    strict.check(server.requests[1], any_order=settings.get("provider") == "openai")
    return conversation(server.requests[1].json)[3 if protocol == "responses" else 2 :]


@everywhere
async def test_a_tasks_files_go_in_the_protocols_own_form_before_its_text(protocol):
    with Server(says_hi) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url))
        assert (await agent.run("What?", files=[*PARTS[protocol], TABLE])).output == "Hi"
    [task] = conversation(server.requests[0].json)
    assert task["content"] == [*PARTS[protocol].values(), text(protocol, f"{TAGGED}\n\nWhat?")]


@everywhere
def test_text_files_alone_leave_the_content_a_string(protocol):
    [task] = translated(protocol, Message("user", "Sum it.", files=[TABLE]))
    assert task["content"] == f"{TAGGED}\n\nSum it."


@everywhere
def test_a_name_comes_before_its_file_and_blank_text_is_left_out(protocol):
    named = File(IMAGE.data, "image/png", name='my "cat".png')
    [task] = translated(protocol, Message("user", " ", files=[named]))
    assert task["content"] == [text(protocol, r'File "my \"cat\".png":'), PARTS[protocol][IMAGE]]


@everywhere
def test_merged_messages_keep_their_files_in_order(protocol):
    first, second = Message("user", files=[IMAGE]), Message("user", "And", files=[PDF])
    [task] = translated(protocol, first, Message("assistant"), second, Message("user", "so?"))
    parts = PARTS[protocol]
    assert task["content"] == [parts[IMAGE], parts[PDF], text(protocol, "And\n\nso?")]


@everywhere
def test_a_result_whose_call_was_cut_off_is_left_out_with_its_files(protocol):
    stray = Message("tool", "Heard", call_id="gone", files=[File(b"ID3", "audio/mpeg")])
    assert [m["content"] for m in translated(protocol, stray, Message("user", "Hi"))] == ["Hi"]


def test_mistral_gets_a_pdf_in_its_own_form():
    [task] = translated("chat", Message("user", files=[PDF]), provider="mistral")
    assert task["content"] == [{"type": "document_url", "document_url": PDF_URL}]


async def test_on_responses_a_result_holds_its_files():
    first, second = await after_two_calls("responses", IMAGE, ["Two", PDF, TABLE])
    assert first["output"] == [PARTS["responses"][IMAGE]]
    assert second["output"] == [text("responses", f"Two\n\n{TAGGED}"), PARTS["responses"][PDF]]


async def test_on_messages_a_result_holds_its_files():
    [results] = await after_two_calls("messages", IMAGE, ["Two", PDF, TABLE])
    assert [result["content"] for result in results["content"]] == [
        [PARTS["messages"][IMAGE]],
        [text("messages", f"Two\n\n{TAGGED}"), PARTS["messages"][PDF]],
    ]


@pytest.mark.parametrize("provider", ["openai", None])
async def test_on_chat_the_files_follow_the_last_result(provider):
    *before, last = await after_two_calls("chat", IMAGE, ["Two", PDF, IMAGE], provider=provider)
    assert [(message["role"], message["content"]) for message in before] == [
        ("tool", "(1 file follows)"),
        ("tool", "Two\n(2 files follow)"),
        *[("assistant", "(waiting for the files)")] * (provider is None),
    ]
    assert last["role"] == "user"
    assert last["content"][:-1] == [PARTS["chat"][file] for file in (IMAGE, PDF, IMAGE)]


async def test_on_chat_a_text_file_stays_in_its_result():
    results = await after_two_calls("chat", TABLE, "Two")
    assert [message["content"] for message in results] == [TAGGED, "Two"]


@everywhere
async def test_any_history_with_files_makes_a_valid_request_that_has_them_all(protocol):
    rng = random.Random(0)

    def files():
        made = [File(rng.randbytes(9), "image/png") for _ in range(rng.randrange(3))]
        given.extend(made)
        return made

    def turn():
        ids = [str(rng.random()) for _ in range(rng.randrange(3))]
        if rng.random() < 0.5:
            return [Message("user", rng.choice(["", "Hi"]), files=files())]
        calls = [ToolCall("look", id=id) for id in ids]
        results = [Message("tool", call_id=id, files=files()) for id in ids if rng.random() < 0.8]
        return [Message("assistant", rng.choice(["", "Hm"]), tool_calls=calls), *results]

    with Server(says_hi) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url))
        for _ in range(15):
            given = []
            await agent.run("Go", history=[message for _ in range(6) for message in turn()])
            strict.check(server.requests[-1], any_order=False)
            sent = json.dumps(server.requests[-1].json)
            places = [sent.index(file.to_dict()["data"]) for file in given]
            assert places == sorted(places)


@pytest.mark.parametrize(
    ("protocol", "file", "cause"),
    [
        *(
            (name, File(b"ID3", "audio/mpeg", name="a.mp3"), "a.mp3.*only these")
            for name in COMPATIBLE
        ),
        *((name, File.from_url(FAR_IMAGE.url, "text/csv"), "only as bytes") for name in COMPATIBLE),
        ("chat", FAR_PDF, "application/pdf.*Chat Completions.*only as bytes"),
        ("messages", File(b"II", "image/tiff"), "image/tiff.*only these.*image/png"),
    ],
)
async def test_what_a_protocol_cannot_carry_fails_before_any_request(protocol, file, cause):
    with Server(says_hi) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url))
        result = await agent.stream_chunks("Go", files=[file]).wait()
    with pytest.raises(ModelError, match=f"'m' cannot be sent .*{cause}") as caught:
        raise result.error
    assert not caught.value.retryable and "SECRET" not in str(caught.value)
    assert (server.connections, result.usage.requests, result.usage.tokens) == (0, 0, 0)


async def test_a_fallback_finds_the_model_that_can_carry_a_file_and_nobody_fetches_it():
    with Server(says_hi) as server, Server(refusal(404)) as host:
        model = Fallback(*(COMPATIBLE[name](name, base_url=server.url) for name in COMPATIBLE))
        file = File.from_url(f"{host.url}/a.pdf", "application/pdf")
        result = await Agent("a", model=model).run("Go", files=[file])
    assert (list(result.usage_by_model), host.connections) == (["responses"], 0)


NOISE = File(random.Random(0).randbytes(3000), "image/png")
ENCODED = base64.b64encode(NOISE.data).decode()
ECHOES = {
    "whole": lambda sent: refusal(400, f"bad image in {json.dumps(sent.json)}"),
    "escaped": lambda sent: Response([b"bad image " + ENCODED.replace("/", r"\/").encode()], 400),
    "ends": lambda sent: refusal(422, f"bad image '{ENCODED[:24]}...{ENCODED[-24:]}'"),
    "middle": lambda sent: refusal(400, f"bad image near {ENCODED[900:1100]}"),
    "streamed": lambda sent: Response([event({"error": {"message": f"bad image {sent.json}"}})]),
}


@everywhere
@pytest.mark.parametrize("echo", ECHOES)
async def test_a_file_that_the_server_repeats_is_in_no_error_or_chunk(protocol, echo):
    with Server(ECHOES[echo]) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url, max_retries=0))
        stream = agent.stream_chunks("Go", files=[FAR_IMAGE, NOISE])
        chunks = [chunk.to_dict() async for chunk in stream]
    shown = json.dumps(chunks) + "".join(traceback.format_exception(stream.result.error))
    assert "bad image" in shown and "***" in shown and "SECRET" not in shown
    assert not any(ENCODED[i : i + 12] in shown for i in range(len(ENCODED) - 12))


SIGNED = "https://files.test/private/a.png?expires=3600&signature=0a1b2c3d4e5f60718293"


@pytest.mark.parametrize("quoted", [SIGNED[:-9], SIGNED[-15:], SIGNED.replace("&", "&amp;")])
async def test_a_url_that_the_server_shortens_or_escapes_is_hidden_too(quoted):
    with (
        Server(refusal(400, f"cannot get {quoted}")) as server,
        pytest.raises(ModelError) as caught,
    ):
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url))
        await agent.run("Go", files=[File.from_url(SIGNED, "image/png")])
    assert not any(part in str(caught.value) for part in ("private", "0a1b2c", "718293"))


async def test_an_error_keeps_its_code_and_words_when_the_request_has_files():
    said = "This model's maximum context length is 8192 tokens (see docs.test/guides/vision)."
    with Server(refusal(400, said)) as server, pytest.raises(ModelError) as caught:
        await Agent("a", model=OpenAIChat("m", base_url=server.url)).run("Go", files=[NOISE])
    assert (caught.value.code, said in str(caught.value)) == ("context_length", True)


def blind(protocol, status, words):
    def respond(sent):
        if "aW1hZ2U=" in json.dumps(sent.json):
            return refusal(status, words)
        return Response([OPENING[protocol], TOKEN[protocol]("Ok"), ENDING[protocol]])

    return respond


@everywhere
@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "unknown variant `image_url`, expected `text`"),
        (400, "m is not a multimodal model"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported"),
    ],
)
async def test_a_model_that_cannot_see_gets_a_note_for_a_tools_image_only(protocol, status, words):
    history = [
        Message("user", "Look"),
        Message("assistant", tool_calls=[ToolCall("look", id="a")]),
        Message("tool", "Here", call_id="a", files=[IMAGE, TABLE]),
    ]
    with Server(blind(protocol, status, words)) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url, max_retries=0))
        assert [(await agent.run("Go", history=history)).usage.requests for _ in "12"] == [2, 1]
        sent = json.dumps(server.requests[-1].json)
        assert "Here\\n[image/png, not shown]" in sent and "t.csv" in sent
        with pytest.raises(ModelError, match=words):
            await agent.run("Go", history=history, files=[IMAGE])


async def test_one_bad_image_does_not_pass_for_a_model_that_cannot_see():
    history = [
        Message("assistant", tool_calls=[ToolCall("look", id="a")]),
        Message("tool", call_id="a", files=[IMAGE]),
    ]
    with Server(blind("chat", 400, "unsupported image")) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url))
        await agent.run("Go", history=history)
        history[1] = Message("tool", call_id="a", files=[File(b"other", "image/png")])
        await agent.run("Go", history=history)
    assert ["image_url" in str(each.json) for each in server.requests] == [True, False, True]
