"""How a response's events become writes."""

import json

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow import Agent, StreamChunk
from meshflow._runs import journal_table
from meshflow._runs.log import chunk_line, to_line
from meshflow.durable import Journal
from meshflow.serve import App, StreamResponse
from meshflow.testing import ScriptedModel
from tests.serve.asgi import Call


def saying(*steps):
    return Agent("a", model=ScriptedModel(list(steps)))


async def writes_of(response, seconds_each=0):
    """Fails if two overlap, which ASGI does not allow."""
    writes, guard = [], anyio.ResourceGuard()

    async def send(message):
        with guard:
            await anyio.sleep(seconds_each)
            writes.append(message.get("body", b"").decode())

    await response({"type": "http"}, anyio.sleep_forever, send)
    return writes[1:-1]


@given(st.text(st.characters()), st.text(st.characters()), st.integers(0), st.booleans())
def test_a_chunks_line_is_the_json_of_its_dict(content, name, number, has_metadata):
    metadata = {"a": [content]} if has_metadata else {}
    chunk = StreamChunk(name, content, name, number, metadata, node_id=number + 1)
    assert chunk_line(chunk) == to_line(chunk.to_dict())


@pytest.mark.anyio
async def test_items_that_have_arrived_share_a_write_each_as_it_was_when_it_was_read():
    def add(text):
        state["count"] += 1
        return state if state["count"] % 2 else None

    state = {"count": 0}
    stream = saying(*"x" * 1000).stream("go").map(add)
    writes = await writes_of(StreamResponse(stream, format="ndjson"))
    assert [json.loads(line)["count"] for line in "".join(writes).split()] == [*range(1, 1000, 2)]
    assert len(writes) < 50


@pytest.mark.anyio
async def test_a_failure_among_them_loses_none_that_came_before_it():
    stream = saying("1", "2", "x", "4").stream("go").map(int)
    lines = "".join(await writes_of(StreamResponse(stream, format="ndjson"))).splitlines()
    assert (lines[:2], json.loads(lines[2])["kind"], len(lines)) == (["1", "2"], "error", 3)


@pytest.mark.trio
@pytest.mark.parametrize("seconds_each", [0.1, 0.7, 3])
async def test_a_heartbeat_and_a_slow_write_never_overlap(autojump_clock, seconds_each):
    stream = saying(*(step for n in range(30) for step in (n / 3, "x"))).stream("go")
    writes = await writes_of(StreamResponse(stream, format="ndjson", heartbeat=1), seconds_each)
    assert "".join(writes).split() == ['"x"'] * 30 and "\n" in writes


@pytest.mark.anyio
async def test_stalled_readers_share_one_copy_of_a_saved_stream(monkeypatch, haste):
    class Stalled(Call):
        async def _send(self, message):
            if message.get("body"):
                self.responded.set()
                await anyio.sleep_forever()

    encoded = []
    monkeypatch.setattr(
        journal_table, "chunk_line", lambda one: encoded.append(one) or chunk_line(one)
    )
    with Journal(":memory:") as journal:
        async with (app := App(saying("Hi"), journal=journal)).lifespan():
            call = await Call(app, "POST", "/runs", {"task": "go"}).run()
        path = f"/runs/{call.headers[b'x-run-id'].decode()}/events"
        async with (app := App(saying(), journal=journal)).lifespan():  # which has no log of it
            readers = [Stalled(app, "GET", path) for _ in range(5)]
            async with anyio.create_task_group() as tasks:
                for reader in readers:
                    tasks.start_soon(reader.run)
                for reader in readers:
                    await reader.responded.wait()
                tasks.cancel_scope.cancel()
    assert [chunk.kind for chunk in encoded] == ["node_start", "token", "node_end", "done"]
