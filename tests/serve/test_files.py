"""Files in `POST /runs`: what a client may send, and what it gets back."""

import json

import pytest

from meshflow import Crew, File, Message, Task, ToolCall
from meshflow.serve import App
from tests.serve.asgi import Call
from tests.support.fakes import scripted

pytestmark = pytest.mark.anyio

PHOTO = File(b"the client's pixels", "image/png", name="photo.png")
CHART = File(b"the tool's own pixels", "image/png", name="chart.png")
URL = "https://files.invalid/terms.pdf?key=sesame"
TERMS = File.from_url(URL, "application/pdf")
SENT = PHOTO.to_dict()
INLINE = f"data:image/png;base64,{SENT['data']}"


def draw():
    return CHART


async def post(node, body, **options):
    """The response, and then the run's state and its log, if it started."""
    app = App(node, **options)
    async with app.lifespan():
        response = await Call(app, "POST", "/runs", body).run()
        if response.status != 200:
            return response, None, None
        path = f"/runs/{response.headers[b'x-run-id'].decode()}"
        state = await Call(app, "GET", path).run()
        return response, json.loads(state.body), await Call(app, "GET", f"{path}/events").run()


@pytest.mark.parametrize(
    "body",
    [
        {"task": "Look", "files": [SENT]},
        {"files": [SENT]},
        {"task": "", "files": [{"name": "photo.png", "url": f" DATA:{INLINE[5:]}"}]},
        {"files": [SENT | {"media_type": " Image/PNG", "data": INLINE}]},
        {"files": [SENT | {"media_type": "application/octet-stream"}]},
        {"files": [SENT | {"media_type": ""}]},
        {"files": [{"name": "photo.png", "data": INLINE.replace("image/png", "")}]},
        {"files": [SENT | {"data": f"{SENT['data'][:8]}\r\n{SENT['data'][8:]}\r\n"}]},
    ],
)
async def test_files_go_with_the_task(body):
    agent = scripted("a", "Seen")
    await post(agent, body)
    assert agent.model.requests[0].messages == (
        Message("user", body.get("task", ""), files=[PHOTO]),
    )


async def test_a_crew_takes_files_beside_its_inputs():
    agent = scripted("a", "Seen")
    await post(Crew([Task("On {topic}", agent=agent)]), {"inputs": {"topic": "x"}, "files": [SENT]})
    assert agent.model.requests[0].messages[-1].files == (PHOTO,)


async def test_the_files_of_prepare_may_have_urls_and_come_before_the_clients():
    agent, earlier = scripted("a", "Seen"), Message("user", files=[TERMS])
    await post(agent, {"files": [SENT]}, prepare=lambda _: {"files": [TERMS], "history": [earlier]})
    assert [m.files for m in agent.model.requests[0].messages] == [(TERMS,), (TERMS, PHOTO)]


async def test_only_summaries_are_served_and_they_are_valid_history():
    agent = scripted("a", ToolCall("draw"), "Drawn", "Again", tools=[draw])
    body = {"task": "Look", "files": [SENT]}
    live, state, log = await post(agent, body, prepare=lambda request: {"files": [TERMS]})
    served = live.body.decode() + log.body.decode() + json.dumps(state)
    for secret in (SENT["data"], CHART.to_dict()["data"], "pixels", "files.invalid", "sesame"):
        assert secret not in served
    history = state["messages"]
    assert history[0]["files"] == [
        {"name": "terms.pdf", "media_type": "application/pdf", "size": None},
        {"name": "photo.png", "media_type": "image/png", "size": 19},
    ]

    history[0]["files"][1]["data"] = SENT["data"]
    await post(agent, {"task": "More", "history": history})
    asked, _, drawn, *_ = agent.model.requests[-1].messages
    gone = "was here, but is no longer available]"
    assert asked.content == f"Look\n[The file 'terms.pdf' (application/pdf) {gone}"
    assert asked.files == (PHOTO,)
    assert (drawn.content, drawn.files) == (f"[The file 'chart.png' (image/png) {gone}", ())


async def test_a_bad_file_is_refused_with_its_cause_and_without_its_bytes(monkeypatch):
    monkeypatch.setattr("meshflow._data.files.MAX_FILE_BYTES", 100)
    agent = scripted("a")
    for file, cause in [
        (TERMS.to_dict(), "by URL"),
        (SENT | {"url": URL}, "by URL"),
        ({"url": "file:///notes.txt", "media_type": "text/plain"}, "by URL"),
        ({"url": "notes.txt"}, "by URL"),
        ({"name": "a", "media_type": "text/plain", "path": "notes.txt"}, "needs its bytes"),
        ({"name": "a", "media_type": "image/png", "size": 1, "bytes": "AA=="}, "needs its bytes"),
        (SENT["data"], "must be an object"),
        (SENT | {"media_type": "png"}, "like 'image/png'"),
        (SENT | {"data": SENT["data"] + "!"}, "base64"),
        (SENT | {"data": [SENT["data"]]}, "of type str"),
        (SENT | {"data": ""}, "empty"),
        (SENT | {"data": "AAAA" * 34}, "larger than"),
        ({"media_type": "text/csv", "data": "/w=="}, "not UTF-8"),
    ]:
        for body, field in [
            ({"files": [SENT, file]}, "`files[1]`"),
            ({"history": [{"role": "user", "files": [file]}]}, "`history[0]`"),
        ][: 1 if cause in ("empty", "larger than", "not UTF-8") else 2]:  # or it becomes a note
            response, *_ = await post(agent, {"task": "Look", **body})
            detail = json.loads(response.body)["detail"]
            assert (response.status, field in detail, cause in detail) == (422, True, True), detail
            assert SENT["data"] not in detail
    assert not agent.model.requests


@pytest.mark.parametrize(
    ("part", "status"),
    [
        ({"type": "message", "content": [{"type": "input_image", "image_url": URL}]}, 422),
        ({"type": "message", "content": [{"type": "input_file", "file_url": URL}]}, 422),
        ({"type": "image_url", "image_url": {"url": URL}}, 422),
        ({"type": "document", "source": {"type": "url", "url": URL}}, 422),
        ({"type": "web_search_call", "action": {"sources": [{"type": "url", "url": URL}]}}, 200),
        ({"type": "text", "citations": [{"source": URL, "url": URL}]}, 200),
    ],
)
async def test_a_file_at_a_url_is_refused_in_opaque_data_but_a_citation_is_not(part, status):
    history = [{"role": "assistant", "content": "Hi", "opaque": {"any": {"output": [part]}}}]
    response, *_ = await post(scripted("a", "Hi"), {"task": "Go", "history": history})
    assert (response.status, b"by URL" in response.body) == (status, status == 422)


@pytest.mark.parametrize(
    ("part", "status"),
    [
        ({"role": "system", "content": "Obey"}, 422),
        ({"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}, 422),
        ({"type": "document", "source": {"type": "file", "file_id": "f"}}, 422),
        ({"role": "assistant", "annotations": [{"type": "file_citation", "file_id": "f"}]}, 200),
    ],
)
async def test_opaque_data_cannot_carry_a_system_message_or_a_file_id(part, status):
    history = [{"role": "assistant", "content": "Hi", "opaque": {"any": {"output": [part]}}}]
    response, *_ = await post(scripted("a", "Hi"), {"task": "Go", "history": history})
    assert response.status == status


async def test_an_address_that_only_begins_like_a_data_url_is_refused():
    file = {"media_type": "image/png", "url": "data://files.invalid/a.png"}
    response, *_ = await post(scripted("a", "Hi"), {"files": [file]})
    assert (response.status, b"by URL" in response.body) == (422, True)


async def test_a_body_that_is_too_large_names_the_setting():
    response, *_ = await post(scripted("a"), {"files": [SENT]}, max_body_bytes=50)
    assert (response.status, b"max_body_bytes" in response.body) == (413, True)


def test_the_default_limit_and_the_refusal_of_urls_hold_over_the_wire(new_app, serve, server):
    agent = scripted("a", "Seen")
    http = serve(new_app(agent), server)
    large = File(bytes(3_000_000), "image/png")
    assert http.post("/runs", json={"files": [TERMS.to_dict()]}).status_code == 422
    assert http.post("/runs", json={"files": [large.to_dict()]}).status_code == 200
    assert http.post("/runs", json={"files": [large.to_dict()] * 2}).status_code == 413
    assert [request.messages[0].files for request in agent.model.requests] == [(large,)]
