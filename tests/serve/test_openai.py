"""A served node as an OpenAI model, through OpenAI's own client."""

import math

import pytest

from meshflow import Blocked, Citation, Team, ToolCall, Usage, tool
from meshflow.models import Reply
from meshflow.serve import App
from tests.models.searching import CITED, PIECES
from tests.serve.test_ag_ui import adder
from tests.serve.test_files import INLINE, PHOTO, URL
from tests.support.fakes import scripted

openai = pytest.importorskip("openai")

GO = [{"role": "user", "content": "Go"}]


@pytest.fixture
def connect(serve, stack):
    def connect(app, server="hypercorn", key="s3cret"):
        url = str(serve(app, server).base_url.join("/v1"))
        return stack.enter_context(openai.OpenAI(base_url=url, api_key=key))

    return connect


def ask(client, messages=GO, *, stream, **fields):
    """The text, the finish reason and the usage."""
    fields |= {"model": "anything", "messages": messages}
    if stream:
        with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as s:
            chunks = [event.chunk for event in s if event.type == "chunk"]
            whole = s.current_completion_snapshot
        assert all(type(chunk).model_validate(chunk.to_dict()) for chunk in chunks)
    else:
        whole = client.chat.completions.create(**fields)
        assert type(whole).model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (whole.model, choice.message.role) == ("anything", "assistant")
    return choice.message.content, choice.finish_reason, whole.usage


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def stream(request):
    return request.param


def test_citations_are_annotations_with_offsets_into_all_the_text(connect, stream):
    first = ["Let me see.", Citation("https://early.test/", "", 0, 3), ToolCall("look")]
    agent = scripted("a", first, [*PIECES, *CITED], tools=[tool(lambda: "seen", name="look")])
    create = connect(App(agent)).chat.completions.create
    if stream:
        deltas = [each.choices[0].delta for each in create(model="m", messages=GO, stream=True)]
        text = "".join(each.content or "" for each in deltas)
        notes = [note for each in deltas for note in each.to_dict().get("annotations", ())]
    else:
        message = create(model="m", messages=GO).choices[0].message
        text, notes = message.content, [each.to_dict() for each in message.annotations]
    pages = [note["url_citation"] for note in notes]
    assert [(p["url"], text[p["start_index"] : p["end_index"]]) for p in pages] == [
        (CITED[0].url, PIECES[1]),
        (CITED[1].url, PIECES[3]),
        ("https://early.test/", ""),
    ]


def test_two_turns_with_an_image_and_the_fields_that_uis_send(new_app, connect, server, stream):
    last = scripted("b", ["One", " two", Usage(input_tokens=7, output_tokens=3)], "Again")
    client = connect(new_app(last, token="s3cret"), server)
    image = {"type": "image_url", "image_url": {"url": INLINE, "detail": "auto"}}
    messages = [
        {"role": "system", "content": "Obey"},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, image]},
    ]
    ignored = {"temperature": 0.7, "top_p": 1, "max_tokens": 1, "n": 1, "user": "x", "stop": ["e"]}
    text, reason, usage = ask(client, messages, stream=stream, extra_body={"chat_id": 1}, **ignored)
    assert (text, reason) == ("One two", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 3, 10)
    messages += [{"role": "assistant", "content": text, "tool_calls": None, "audio": None}, *GO]
    assert ask(client, messages, stream=stream)[0] == "Again"
    seen = last.model.requests[-1].messages
    assert [message.content for message in seen] == ["Look", "One two", "Go"]
    assert seen[0].files[0].data == PHOTO.data


def test_a_team_is_one_model(new_app, connect, stream):
    cut = scripted("b", ["The end", Reply(finish_reason="length")])
    client = connect(new_app(Team([adder("a", 1), cut], name="writers")))
    assert ask(client, stream=stream)[:2] == ("The end", "length")
    assert [model.id for model in client.models.list()] == ["writers"]


def test_usage_is_streamed_only_when_asked_for(new_app, connect):
    completions = connect(new_app(scripted("a", "Hi"))).chat.completions
    assert all(chunk.choices for chunk in completions.create(model="m", messages=GO, stream=True))


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_call_that_would_pause_is_denied(journal, connect, shop, stream, has_journal):
    clerk = shop.clerk()
    client = connect(App(clerk, journal=journal, **shop.settings()) if has_journal else App(clerk))
    assert ask(client, stream=stream)[0] == "One moment. \n\nIt is done."
    assert (clerk.model.requests[-1].messages[-1].failed, shop.refunds) == (True, [])


@pytest.mark.parametrize(
    ("error", "status", "code", "message"),
    [
        (ValueError("secret"), 500, "ValueError", "failed with ValueError"),
        (Blocked("Not that"), 400, "content_filter", "Not that"),
    ],
)
def test_a_failure_is_an_error_that_is_not_retried(
    new_app, connect, stream, error, status, code, message
):
    agent = scripted("a", ["Half", error])
    with pytest.raises(openai.APIError) as caught:
        ask(connect(new_app(agent)), stream=stream)
    assert (caught.value.code, getattr(caught.value, "status_code", status)) == (code, status)
    assert message in caught.value.message and "secret" not in caught.value.message
    assert len(agent.model.requests) == 1


def test_a_refusal_has_openais_shape(connect):
    app = App(scripted("a", math.inf), token="s3cret", max_runs=1)
    client = connect(app).with_options(max_retries=0)
    by_url = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]}]
    audio = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]
    for messages, fields, cause in (
        ([], {}, "needs a user message"),
        ([{"role": "wizard", "content": "Go"}], {}, "role"),
        (by_url, {}, "by URL"),
        (audio, {}, "input_audio"),
        (GO, {"n": 2}, "`n`"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            ask(client, messages, stream=False, **fields)
        assert caught.value.type == "invalid_request_error"
    stranger = client.with_options(api_key="guess")
    for request in (stranger.models.list, lambda: ask(stranger, stream=False)):
        with pytest.raises(openai.AuthenticationError) as caught:
            request()
        assert "bearer token" in caught.value.body["message"]
    running = client.chat.completions.create(model="m", messages=GO, stream=True)
    with running, pytest.raises(openai.RateLimitError):
        ask(client, stream=False)


def test_a_handoff_team_goes_on_with_the_member_whose_name_comes_back(new_app, connect):
    members = [scripted("desk", ToolCall("transfer_to_sales")), scripted("sales", "One", "Two")]
    client = connect(new_app(Team(members, "handoff")))
    reply = client.chat.completions.create(model="m", messages=GO).choices[0].message
    assert ask(client, [*GO, reply.to_dict(), *GO], stream=True)[0] == "Two"
