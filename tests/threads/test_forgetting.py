"""What is stored once, and what is left once it is forgotten."""

import base64
import random

import pytest

from meshflow import File
from meshflow._journal.database import DiskFull
from meshflow._journal.journal import writer_of
from meshflow.durable import Journal, RunTaken
from meshflow.middleware import Trim
from tests.support.fakes import scripted
from tests.support.steering import said_by_user
from tests.threads.reading import once, turns

pytestmark = pytest.mark.anyio


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("runs.db*"))


async def test_a_turn_a_thread_and_an_owner_can_each_be_forgotten(store, chat, journal):
    agent, file = store.agent(), File(b"kept", "text/plain")
    first, _ = [await agent.run(task, files=[file], **chat) for task in ("a", "b")]
    await agent.run("c", **chat | {"thread": "u"})
    await agent.run("d", journal=journal, run_id="plain", owner="ann")
    await agent.run("e", **chat | {"owner": "bob"})

    assert await journal.forget(first.run_id)
    await agent.run("f", **chat)
    assert said_by_user(store.model.requests[-1]) == ["b", "f"]
    assert store.model.requests[-1][0].files == (file,)
    assert (await journal.threads("ann"))[0].title == "b"

    assert not await journal.forget(thread="t")
    assert await journal.forget(thread="t", owner="ann") and await turns(chat) == []
    assert len(await journal.runs()) == 3
    assert await journal.forget(owner="ann") and not await journal.forget(owner="ann")
    assert [info.owner for info in await journal.threads()] == ["bob"]
    (bobs,) = await journal.runs()
    assert await journal.forget(bobs.id) and await journal.threads() == []


@pytest.mark.parametrize("given", [{}, {"run_id": "r", "owner": "ann"}])
async def test_forget_needs_to_know_what(given):
    with Journal(":memory:") as journal, pytest.raises(TypeError, match="forget takes"):
        await journal.forget(**given)


async def test_the_turns_of_a_forgotten_thread_fail_and_leave_nothing(store, chat, journal):
    agent = store.agent()
    async with agent.stream_chunks("hold", **chat) as first:
        await store.until_waiting()
        async with agent.stream_chunks("next", **chat) as second:
            await once(chat, "running", "queued")
            await journal.forget(thread="t", owner="ann")
            for stream in (first, second):
                assert isinstance((await stream.wait()).fatal_error, RunTaken)
    assert await journal.threads() == await journal.runs() == []


@pytest.mark.parametrize("is_full", [False, True])
async def test_nothing_of_an_owner_is_left_in_the_files(store, tmp_path, is_full):
    trim = Trim(300, summarizer=scripted("s", *["SECRET summary"] * 20))
    agent, file = store.agent(middleware=[trim]), File(b"SECRET" * 9, "text/plain", name="SECRET")
    with Journal(tmp_path / "runs.db") as journal:
        chat = {"journal": journal, "thread": "SECRET-id", "owner": "SECRET-name"}
        await agent.run("public", journal=journal, thread="t", owner="bob")
        for _ in range(5):
            done = await agent.run("SECRET " * 20, files=[file], **chat)
        await agent.run("SECRET edit", replaces=done.run_id, **chat)
        paused = agent.stream_chunks("SECRET refund 7", **chat)
        await paused.wait()
        await paused.send("SECRET message")
        assert b"SECRET summary" in on_disk(tmp_path)
        if is_full:
            database = writer_of(journal).database

            async def fail_once(*args, **options):
                del database.run
                raise DiskFull("full")

            database.run = fail_once
        assert await journal.forget(owner="SECRET-name")
        left = on_disk(tmp_path)
        assert b"SECRET" not in left and base64.b64encode(file.data) not in left
        assert b"public" in left


async def test_a_file_that_comes_with_every_turn_is_stored_once(store, tmp_path):
    pdf = File(b"%PDF-" + random.Random(0).randbytes(300_000), "application/pdf")
    with Journal(tmp_path / "runs.db") as journal:
        for _ in range(5):
            await store.agent().run("read", files=[pdf], journal=journal, thread="t")
    assert (tmp_path / "runs.db").stat().st_size < 2 * len(pdf.data)
    assert [message.files for message in store.model.requests[-1][::2]] == [(pdf,)] * 5


async def test_forgetting_a_run_leaves_an_expired_turn_that_had_its_id(store, chat, location):
    with Journal(location, ttl=0) as expiring:
        await store.agent().run("Ann's", run_id="r", **chat | {"journal": expiring})
    await store.agent().run("Bob's", journal=chat["journal"], run_id="r", owner="bob")
    assert await chat["journal"].forget("r")
    assert len(await chat["journal"].turns("t", owner="ann")) == 1
    assert len(await chat["journal"].threads(before=10**30)) == 1
