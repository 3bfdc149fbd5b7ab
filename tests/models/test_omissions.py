"""A model goes on without a file only if it must, and only in that conversation."""

import base64
import json

import attrs
import pytest

from meshflow import Agent, File, Message, ModelError
from meshflow.middleware import Middleware
from meshflow.models import Fallback, OpenAIChat
from tests.support.server import Server, answer, refusal

pytestmark = pytest.mark.anyio

AT_ONCE = {"retry-after-ms": "1"}


def image(name, size=1):
    return File(b"\x89PNG\r\n\x1a\n" + name.encode() * size, "image/png", name=f"{name}.png")


def has(request, file):
    return base64.b64encode(file.data).decode() in json.dumps(request.json)


def seen(*files):
    return [
        m for f in files for m in (Message("user", "See", files=[f]), Message("assistant", "Ok"))
    ]


def model_at(server, name="m"):
    return OpenAIChat(name, base_url=server.url)


def refusing(*files, cause="Could not process image"):
    """A server that answers with the model's name."""
    return lambda r: (
        refusal(400, cause) if any(has(r, f) for f in files) else answer(r.json["model"])
    )


@pytest.mark.parametrize("cause", ["See our documentation", "Too many open files", "image pull"])
async def test_a_passing_failure_costs_no_file(cause):
    with Server(refusal(500, cause, headers=AT_ONCE), answer("Ok")) as server:
        await Agent("a", model=model_at(server)).run("Go", history=seen(image("a")))
    assert [has(request, image("a")) for request in server.requests] == [True, True]


async def test_an_outage_is_not_blamed_on_the_tasks_file():
    with Server(refusal(500, "Too many open files", headers=AT_ONCE)) as server:
        result = (
            await Agent("a", model=model_at(server)).stream_chunks("Go", files=[image("a")]).wait()
        )
    assert (result.error.code, result.error.status_code) == ("", 500)


async def test_a_file_that_one_conversation_had_no_room_for_is_sent_in_another():
    manual = image("manual", 300)

    def small(request):
        return refusal(413, "Too large") if len(str(request.json)) > 4000 else answer("Ok")

    with Server(small) as server:
        agent = Agent("a", model=model_at(server))
        await agent.run("Ann's", history=seen(manual), files=[image("photo", 300)])
        await agent.run("Bob's", history=seen(manual))
    assert [has(request, manual) for request in server.requests] == [True, False, True]


async def test_several_refused_uploads_cost_none_of_the_good_files():
    good, bad = list(map(image, "abcd")), list(map(image, "xy"))
    history = seen(*good) + [Message("user", "And this?", files=[file]) for file in bad]
    with Server(refusing(*bad)) as server:
        await Agent("a", model=model_at(server)).run("Next", history=history)
    assert all(has(server.requests[-1], file) for file in good)


async def test_a_message_that_middleware_adds_does_not_make_a_note_of_the_tasks_file():
    class Today(Middleware):
        async def model(self, ctx, request, emit, proceed):
            messages = (*request.messages, Message("user", "Today is Monday."))
            return await proceed(attrs.evolve(request, messages=messages), emit)

    with Server(refusing(image("a"))) as server:
        agent = Agent("a", model=model_at(server), middleware=[Today()])
        with pytest.raises(ModelError) as caught:
            await agent.run("Go", files=[image("a")])
    assert caught.value.code == "file"


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (image("a"), "This model does not support image input"),
        (File(b"%PDF-1.7", "application/pdf"), "prompt is too long"),
    ],
)
async def test_a_fallback_prefers_a_model_that_takes_an_earlier_turns_file(file, cause, is_nested):
    with Server(refusing(file, cause=cause)) as picky, Server(refusing()) as other:
        first, last = model_at(picky, "first"), model_at(other, "last")
        model = Fallback(Fallback(first) if is_nested else first, last)
        for _ in range(2):
            assert (await Agent("a", model=model).run("And?", history=seen(file))).output == "last"


@pytest.mark.parametrize("is_nested", [False, True])
async def test_if_none_takes_it_the_first_goes_on_without_it(is_nested):
    with Server(refusing(image("a"))) as server:
        first, last = model_at(server, "first"), model_at(server, "last")
        agent = Agent("a", model=Fallback(Fallback(first) if is_nested else first, last))
        assert (await agent.run("And?", history=seen(image("a")))).output == "first"
    assert "not shown]" in str(server.requests[-1].json)
