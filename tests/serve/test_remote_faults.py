"""`RemoteAgent` against servers that stall, fail, send too much, or bend the protocol."""

import base64
import itertools
import json
import threading

import anyio
import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow import MeshflowError, RemoteAgent
from meshflow._nodes.remote import task as remote_task
from meshflow._nodes.remote import wire
from meshflow._util.timings import timings
from meshflow.durable import Journal
from tests.support.durable import Runs
from tests.support.grammar import check_grammar
from tests.support.server import CUT, HANG, Response, Server, event
from tests.support.steering import until

on_both = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _haste(monkeypatch):
    monkeypatch.setattr(timings, "remote_retry", 0.001)


def whole(data, status=200, **headers):
    return Response(
        [json.dumps(data).encode()], status, {"content-type": "application/json", **headers}
    )


def card(url="/rpc"):
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return whole({"supportedInterfaces": [interface], "capabilities": {"streaming": True}})


def status(state, words=None):
    said = {"message": {"parts": [{"text": words}]}} if words else {}
    return {"state": f"TASK_STATE_{state}", **said}


def task(state="WORKING", *texts):
    artifacts = [{"artifactId": "a", "parts": [{"text": text} for text in texts]}] * bool(texts)
    return {"id": "t", "contextId": "c", "status": status(state), "artifacts": artifacts}


def began(*arguments):
    return event({"result": {"task": task(*arguments)}})


def became(*arguments):
    return event({"result": {"statusUpdate": {"taskId": "t", "status": status(*arguments)}}})


def piece(*parts, id="a", **flags):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    update = {
        "taskId": "t",
        "artifact": {"artifactId": id, "parts": parts},
        "append": True,
        **flags,
    }
    return event({"result": {"artifactUpdate": update}})


class Peer(Server):
    """Each keyword is a method, with its response or a list of them."""

    def __init__(self, card=card(), **methods):  # noqa: B008
        methods.setdefault("CancelTask", whole({"result": task("CANCELED")}))
        self._by_method = {
            name: itertools.chain(each[:-1], itertools.repeat(each[-1]))
            for name, given in (methods | {"card": card}).items()
            for each in [given if isinstance(given, list) else [given]]
        }
        super().__init__(lambda request: next(self._by_method[request.json.get("method", "card")]))

    @property
    def methods(self):
        return [request.json.get("method", "card") for request in self.requests]

    def agent(self, **settings):
        return RemoteAgent(self.url, name="far", **settings)


def streaming(*steps, **methods):
    return Peer(SendStreamingMessage=Response(steps), **methods)


async def outcome(peer, **settings):
    async with peer.agent(**settings).stream_chunks("go") as stream:
        chunks = [chunk async for chunk in stream]
    check_grammar(chunks, stream.result)
    await peer.wait_closed()
    return stream.result


def pings():
    while True:
        yield b": ping\n\n"
        threading.Event().wait(0.005)


DEEP = b'data: {"result":{"message":{"parts":[{"data":' + b"[" * 5000 + b"]" * 5000 + b"}]}}}\n\n"
OTHER = event({"result": {"statusUpdate": {"taskId": "u", "status": status("COMPLETED")}}})
MIDWAY = {
    "not JSON": (lambda: [b"data: <html>\n\n"], "not A2A 1.0"),
    "a wrong type": (lambda: [piece({"text": 5})], r"Expected `str \| null`, got `int`"),
    "an empty result": (lambda: [event({"result": {}})], "has no task, message"),
    "no result": (lambda: [event({})], "neither `result` nor `error`"),
    "deep": (lambda: [DEEP], "not A2A 1.0"),
    "another task": (lambda: [OTHER], "about another task"),
    "an unknown state": (lambda: [became("GREAT")], "no state 'TASK_STATE_GREAT'"),
    "an error": (
        lambda: [event({"error": {"code": -32001, "message": "lost\x1b[2J"}})],
        "-32001: lost\ufffd",
    ),
    "authentication": (lambda: [became("AUTH_REQUIRED", "Log in")], "needs authentication.*Log in"),
    "a long event": (lambda: [b"data: " + b"x" * 9 * 2**20], "longer than 8 MiB"),
    "a long answer": (lambda: itertools.repeat(piece("x" * 2**20)), "8,000,000 characters"),
    "many artifacts": (
        lambda: (piece("x", id=str(n)) for n in itertools.count()),
        "1,000 artifacts",
    ),
}


@on_both
@pytest.mark.parametrize("fault", MIDWAY)
async def test_a_fault_amid_a_task_is_named_keeps_the_text_and_cancels(fault):
    steps, cause = MIDWAY[fault]
    response = Response(itertools.chain([began(), piece("So far")], steps(), [HANG]))
    with Peer(SendStreamingMessage=response) as peer:
        result = await outcome(peer)
    with pytest.raises(
        MeshflowError, match=rf"^the remote agent far \(http://127.0.0.1:\d+\): .*{cause}"
    ):
        raise result.error
    assert result.outputs["far"].startswith("So far")
    assert peer.methods == ["card", "SendStreamingMessage", "CancelTask"]


@on_both
@pytest.mark.parametrize(
    ("limit", "steps", "cause"),
    [
        ("remote_silence", lambda: [began(), HANG], "stalled for 0.3 s"),
        ("remote_stall", lambda: itertools.chain([began()], pings()), "no news for 0.3 s"),
        ("remote_stall", lambda: itertools.repeat(became("WORKING")), "no news for 0.3 s"),
        ("remote_stall", pings, "not begun the task within 0.3 s"),
    ],
    ids=["silent", "only pings", "only repeats", "no first event"],
)
async def test_a_stall_ends_at_its_limit(monkeypatch, limit, steps, cause):
    monkeypatch.setattr(timings, limit, 0.3)
    with Peer(SendStreamingMessage=Response(steps())) as peer:
        assert cause in str((await outcome(peer)).error)
    assert ("CancelTask" in peer.methods) == (steps is not pings)


@on_both
async def test_a_slow_reader_is_no_stall(monkeypatch):
    monkeypatch.setattr(timings, "remote_stall", 0.3)
    with streaming(
        began(), piece("a"), became("WORKING", "Hm"), piece("b"), became("COMPLETED")
    ) as peer:
        async with peer.agent().stream_chunks("go", buffer_size=0) as stream:
            async for chunk in stream:
                await anyio.sleep(0.4 * (chunk.content == "a"))
    assert stream.result.output == "ab"


@on_both
@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (whole({"detail": "no"}, 404), "its card at .*/v1/.well-known/agent-card.json .* 404"),
        (Response([b"<html>"]), "card .* not A2A 1.0"),
        (whole({"protocolVersion": "0.3.0", "url": "/"}), "no JSON-RPC interface .* version 0.3.0"),
        (card("file:///etc/passwd"), "no http URL"),
        (whole({}, 307, location="/elsewhere"), "answered 307"),
        (Response(itertools.repeat(b" " * 2**20)), "longer than 8 MiB"),
    ],
    ids=["missing", "a page", "old", "a file", "moved", "endless"],
)
async def test_a_bad_card_is_named_and_nothing_is_sent(response, cause):
    with Peer(response) as peer, pytest.raises(MeshflowError, match=cause):
        await peer.agent().run("go")
    assert peer.methods == ["card"]


@on_both
async def test_a_server_that_is_down_is_named():
    with Peer() as peer:
        pass
    with pytest.raises(MeshflowError, match="connection refused"):
        await peer.agent().run("go")


@on_both
@pytest.mark.parametrize(
    ("failure", "is_repeated"),
    [
        (whole({}, 401), True),
        (whole({"error": {"code": -32602, "message": "no"}}), True),
        (whole({"error": {"code": -32603, "message": "oops"}}), False),
        (whole({}, 504), False),
        (Response([CUT]), False),
        (Response([]), False),
    ],
    ids=["unauthorized", "refused", "internal", "gateway", "cut", "empty"],
)
async def test_a_resume_sends_a_task_again_only_if_it_was_refused(failure, is_repeated):
    responses = [failure, Response([began("COMPLETED", "Done")])]
    with Peer(SendStreamingMessage=responses) as peer, Journal(":memory:") as journal:
        assert (await Runs(journal).attempt(peer.agent())).status == "failed"
        assert peer.methods.count("SendStreamingMessage") == 1
        result = await Runs(journal).attempt(peer.agent())
    assert peer.methods.count("SendStreamingMessage") == 1 + is_repeated
    assert result.output == "Done" if is_repeated else "not sent again" in str(result.error)


@on_both
async def test_a_broken_stream_is_followed_again_with_no_text_lost_or_repeated():
    snapshots = [whole({}, 503), whole({"result": task("WORKING", "One", " two")})]
    rest = Response([began("WORKING", "One two", " three"), piece(" four"), became("COMPLETED")])
    with streaming(began(), piece("One"), CUT, GetTask=snapshots, SubscribeToTask=rest) as peer:
        tokens = [text async for text in peer.agent().stream("go")]
    assert tokens == ["One", " two three", " four"]
    with streaming(began(), CUT, GetTask=whole({}, 503)) as peer:
        assert "answered 503" in str((await outcome(peer)).error)
    assert peer.methods[2:] == ["GetTask"] * 5 + ["CancelTask"]


@on_both
async def test_a_stop_before_the_tasks_id_is_known_still_cancels_it(monkeypatch, caplog):
    with streaming(gate := threading.Event(), began(), HANG) as peer:
        async with peer.agent().stream_chunks("go") as stream:
            await until(lambda: len(peer.requests) == 2)
            stream.cancel()
            await anyio.wait_all_tasks_blocked()
            gate.set()
        assert (peer.methods[-1], stream.result.status) == ("CancelTask", "cancelled")
    monkeypatch.setattr(timings, "remote_stop", 0.2)
    for steps in ([HANG], [began(), HANG]):
        with streaming(*steps, CancelTask=Response([HANG])) as peer:
            async with peer.agent().stream_chunks("go") as stream:
                await until(lambda: len(peer.requests) == 2)
            assert stream.result.status == "cancelled"
            await peer.wait_closed()
    assert "its id came too late" in caplog.text
    assert "its task t may go on: it did not answer in time" in caplog.text


@on_both
async def test_a_busy_server_is_asked_again():
    with Peer(SendStreamingMessage=[whole({}, 429), Response([began("COMPLETED", "Hi")])]) as peer:
        assert (await outcome(peer)).output == "Hi"


@on_both
async def test_a_question_that_has_its_answer_is_not_asked_again():
    asking = task() | {"status": status("INPUT_REQUIRED", "Pay?")}
    stale = event({"result": {"task": task("INPUT_REQUIRED")}})
    snapshots = [asking, task("INPUT_REQUIRED"), task("INPUT_REQUIRED"), task("COMPLETED", "Paid")]
    peer = Peer(
        SendStreamingMessage=[Response([event({"result": {"task": asking}})]), Response([stale])],
        GetTask=[whole({"result": each}) for each in snapshots],
        SubscribeToTask=Response([stale]),
    )
    with peer, Journal(":memory:") as journal:
        await (runs := Runs(journal)).answer((await runs.attempt(peer.agent())).pending[0])
        await runs.attempt(peer.agent(), stop_at=lambda c: "answer" in c.content, how="suspend")
        assert (await runs.attempt(peer.agent())).output == "Paid"
    assert peer.methods.count("SendStreamingMessage") == 2


def test_a_server_that_calls_each_piece_the_last_is_streamed_to_the_end():
    remote = remote_task.RemoteTask()
    artifact = wire.Artifact("a", [wire.Part("x" * 100)])
    for _ in range(5000):
        remote.update(
            wire.Event(artifact_update=wire.ArtifactUpdate("t", artifact, "", True, True))
        )
        assert remote.news() == "x" * 100


CSV = base64.b64encode(b"a,b").decode()
ANSWERS = {
    "a lone message": ([event({"result": {"message": {"parts": [{"text": "Hi"}]}}})], "Hi"),
    "only a status": ([began(), became("WORKING", "Hm"), became("COMPLETED", "Hi")], "Hi"),
    "unpadded": (
        [piece({"raw": "YT4_Yg", "mediaType": "text/plain"}), became("COMPLETED")],
        "a>?b",
    ),
    "no task first": ([piece("Hi"), became("COMPLETED", "That is all")], "Hi"),
    "resent whole": (
        [piece("H", append=False), piece("Hi", append=False), became("COMPLETED")],
        "Hi",
    ),
    "interleaved": ([piece("a"), piece("c", id="2"), piece("b"), became("COMPLETED")], "ab\n\nc"),
    "data and files": (
        [
            piece("See", {"data": {"n": 1.0}}, {"raw": CSV, "mediaType": "text/csv"}),
            piece(
                {"raw": CSV, "mediaType": "image/png", "filename": "a.png"}, {"url": "https://x/y"}
            ),
            became("COMPLETED"),
        ],
        "See\n{\"n\": 1}\na,b\n[The file 'a.png' (image/png) is not shown]\n"
        "[The file (application/octet-stream) is at https://x/y]",
    ),
}


@on_both
@pytest.mark.parametrize("form", ANSWERS)
async def test_each_form_of_answer_is_streamed_as_text(form):
    steps, expected = ANSWERS[form]
    with streaming(*steps) as peer:
        stream = peer.agent().stream("go")
        assert "".join([text async for text in stream]) == stream.result.output == expected
    assert peer.methods == ["card", "SendStreamingMessage"]


UPDATES = st.tuples(st.sampled_from("xyz"), st.text("ab", max_size=2), st.booleans(), st.booleans())


@given(st.lists(UPDATES, max_size=12))
def test_what_is_shown_ends_as_the_artifacts_whatever_their_updates(updates):
    remote, artifacts, shown = remote_task.RemoteTask(), {}, ""
    events = [wire.Event(status_update=wire.StatusUpdate("t", wire.Status("completed")))]
    for key, text, appends, is_last in updates:
        artifacts[key] = artifacts.get(key, "") * appends + text
        artifact = wire.Artifact(key, [wire.Part(text)])
        events.insert(
            -1, wire.Event(artifact_update=wire.ArtifactUpdate("t", artifact, "", appends, is_last))
        )
    for each in events:
        remote.update(each)
        if (text := remote.news()) is None:
            remote.show_from_start()
            shown, text = "", remote.news()
        shown += text
    assert shown == "\n\n".join(filter(None, artifacts.values()))


@on_both
@pytest.mark.parametrize("has_client", [False, True])
async def test_credentials_go_only_to_the_origin_of_its_url(has_client):
    async with httpx2.AsyncClient(
        auth=("ann", "pw"), headers={"x-own": "1"}, follow_redirects=True
    ) as http:
        settings = {"headers": {"x-key": "secret-1"}, "http_client": http if has_client else None}
        with streaming(began("COMPLETED", "Hi")) as other:
            with Peer(card(f"{other.url}/rpc")) as peer:
                assert (await peer.agent(**settings).run("go")).output == "Hi"
            assert peer.requests[0].headers["x-key"] == "secret-1"
            assert ("authorization" in peer.requests[0].headers) == has_client
            moved = whole({"echo": "secret-1"}, 307, location=other.url)
            with Peer(SendStreamingMessage=moved) as peer, pytest.raises(MeshflowError) as raised:
                await peer.agent(**settings).run("go")
    assert "307" in str(raised.value) and "secret-1" not in str(raised.value)
    (request,) = other.requests
    assert not request.headers.keys() & {"x-key", "authorization", "x-own"}


@pytest.mark.parametrize(
    ("named", "used"),
    [
        *((f"http://{host}/rpc", "https://a.example/rpc") for host in ("a.example", "b.example")),
        *(
            (f"https://{host}/rpc", "https://a.example/rpc")
            for host in ("localhost:9", "0.0.0.0", "[::1]", "10.0.0.1", "db", "0x7f.1")
        ),
        ("https://b.example/rpc", "https://b.example/rpc"),
    ],
)
@on_both
async def test_a_card_cannot_name_an_inner_address_or_plain_http(named, used):
    urls = []

    def respond(request):
        urls.append(str(request.url))
        steps = card(named).steps if request.method == "GET" else [began("COMPLETED", "Hi")]
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, stream=httpx2.ByteStream(steps[0])
        )

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(respond)) as http:
        await RemoteAgent("https://a.example/", name="far", http_client=http).run("go")
    assert urls == ["https://a.example/.well-known/agent-card.json", used]
