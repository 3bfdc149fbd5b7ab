"""`POST /runs/{id}/messages`, `key` and `background`, in every set-up."""

import anyio
import pytest

from meshflow._util.timings import timings
from meshflow.serve import App, MemoryStore
from tests.serve.desk import open_desk
from tests.support.fakes import echo
from tests.support.steering import until

pytestmark = pytest.mark.anyio

FILE = {"name": "a.txt", "media_type": "text/plain", "data": "eA=="}


@pytest.fixture
def shared(setup):
    """Two Apps with these keywords are replicas of one another."""
    return setup if "journal" in setup or "store" in setup else {"store": MemoryStore()}


async def test_a_message_through_another_replica_withdraws_the_call(store, shared):
    agent = store.agent()
    async with open_desk(agent, **shared) as ann, open_desk(agent, **shared) as elsewhere:
        reply = await ann.attend("hold, ship 7", None)
        await store.until_waiting()
        assert (await elsewhere.tell(reply.id, "ship 8", files=[FILE])).status == 202
        store.is_open = True
        events = (await reply.end()).events
    assert store.effects == ["ship 8"]
    (read,) = [event for event in events if event["kind"] == "message"]
    assert read["metadata"]["files"] == [{"name": "a.txt", "media_type": "text/plain", "size": 1}]
    assert events[-1]["metadata"]["unread"] == [] and b"eA==" not in reply.body


async def test_a_message_ends_a_wait_for_the_servers_own_approver(store, shared):
    async def approve(call):
        store.waiting += 1
        await anyio.sleep_forever()

    agent, options = store.agent(), {"settings": {"approve": approve}, **shared}
    async with open_desk(agent, **options) as ann, open_desk(agent, **options) as elsewhere:
        run_id = await ann.start("refund 7", None)
        await store.until_waiting()
        await elsewhere.tell(run_id, "ship 8")
        await ann.once(run_id, "completed")
    assert store.effects == ["ship 8"]


async def test_bad_messages_are_refused_and_a_stopped_run_hands_the_others_back(store, setup):
    async with open_desk(store.agent(), **setup) as ann:
        run_id = await ann.start("look_up 7", None)
        await store.until_waiting()
        refusals = [
            await ann.tell(run_id, " "),
            await ann.tell(run_id, "x", file=[]),
            await ann.tell(run_id, "x", files=[{"url": "https://example.com/a.png"}]),
            await ann.tell("x" * 24, "x"),
            await ann.named("bob").tell(run_id, "x"),
        ]
        assert [each.status for each in refusals] == [422, 422, 422, 404, 404]
        assert {(await ann.tell(run_id, str(n))).status for n in range(100)} == {202}
        full = await ann.tell(run_id, "more")
        assert full.status == 429 and b"100 unread" in full.body
        await ann.call("DELETE", f"/runs/{run_id}")
        unread = (await ann.once(run_id, "cancelled"))["unread"]
        assert [message["content"] for message in unread] == list(map(str, range(100)))
        late = await ann.tell(run_id, "late")
        assert late.status == 409 and b"has ended" in late.body


async def test_messages_that_race_the_end_are_read_or_handed_back(store, setup):
    async with open_desk(store.agent(max_steps=3), **setup) as ann:
        for _ in range(3):
            run_id, accepted = await ann.start("go", None), []
            while (await ann.tell(run_id, text := f"m{len(accepted)}")).status == 202:
                accepted.append(text)
            run = await ann.once(run_id, "completed")
            said = [
                m["content"] for m in run["messages"][1:] + run["unread"] if m["role"] == "user"
            ]
            assert said == accepted


async def test_a_run_that_no_server_reads_messages_for_takes_none(store, shared):
    agent = store.agent()
    async with open_desk(agent, enable=(), **shared) as old, open_desk(agent, **shared) as new:
        run_id = await old.start("hold", None)
        await store.until_waiting()
        off, refused = await old.tell(run_id, "x"), await new.tell(run_id, "x")
    assert off.status == 404 and b"--enable messages" in off.body
    assert refused.status == 409 and b"takes messages" in refused.body


async def test_a_dead_replicas_run_hands_back_what_it_had_not_read(store, monkeypatch):
    monkeypatch.setattr(timings, "poll", 3600)  # so no lease is renewed
    agent, logs = store.agent(), MemoryStore()
    async with open_desk(agent, store=logs) as dying, open_desk(agent, store=logs) as ann:
        run_id = await dying.start("look_up 7", None)
        await store.until_waiting()
        await ann.tell(run_id, "unheard")
        monkeypatch.setattr(timings, "log_lease", 0)
        run = await ann.once(run_id, "failed")
    assert [message["content"] for message in run["unread"]] == ["unheard"]


async def test_the_repeats_of_an_owners_key_give_one_run(store, shared):
    agent, ids = store.agent(), []

    async def repeat(customer):
        ids.append(await customer.start("ship 7", None, key=" order-7 "))

    async with open_desk(agent, **shared) as ann, open_desk(agent, **shared) as elsewhere:
        async with anyio.create_task_group() as tasks:
            for customer in [ann, elsewhere] * 3:
                tasks.start_soon(repeat, customer)
        again = await ann.say("ship 7", None, key="order-7")
        assert set(ids) == {again.id} and again.events[-1]["content"] == "So: ship 7"
        assert store.effects == ["ship 7"]
        assert await ann.named("bob").start("hi", None, key="order-7") != again.id
        assert (await ann.say("hi", None, key="k" * 201)).status == 422


BODIES = {
    "/vercel": {
        "id": "t",
        "messages": [{"role": "user", "parts": [{"type": "text", "text": "hold"}]}],
    },
    "/ag-ui": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "hold"}],
    },
    "/v1/chat/completions": {"stream": True, "messages": [{"role": "user", "content": "hold"}]},
}


@pytest.mark.parametrize("path", BODIES)
async def test_a_chat_clients_background_run_streams_and_outlives_its_response(store, setup, path):
    async with open_desk(store.agent(), **setup) as ann:
        left = await ann.open("POST", path, BODIES[path] | {"background": True})
        await until(lambda: b"So: " in left.body)
        left.hang_up()
        await left.end()
        store.is_open = True
        await ann.once(left.id, "completed")
        whole = await ann.named("bob").call("POST", path, BODIES[path] | {"background": True})
        attached = await ann.named("eve").call("POST", path, BODIES[path])
    assert [e.get("type") for e in whole.events] == [e.get("type") for e in attached.events]
    assert b"hold" in whole.body


@pytest.mark.parametrize("path", BODIES)
async def test_a_background_run_that_fails_says_so_in_each_protocol(store, path):
    async with open_desk(store.agent(timeout=0.01)) as ann:
        last = (await ann.call("POST", path, BODIES[path] | {"background": True})).events[-2:]
    assert "timed out" in str(last)


def test_enable_is_checked():
    assert App(echo("a"), enable=[" Messages"])
    with pytest.raises(ValueError, match="threads, messages, retry"):
        App(echo("a"), enable=["thread"])
    with pytest.raises(TypeError, match="must be a list"):
        App(echo("a"), enable="messages")
    for name in ("threads", "retry"):
        with pytest.raises(ValueError, match=f"{name} needs a journal"):
            App(echo("a"), enable=[name])


async def test_a_key_finds_its_run_and_a_message_with_one_is_taken_once(store, setup):
    async with open_desk(store.agent(), **setup) as ann:
        assert (await ann.call("GET", "/runs?key=a%20b")).status == 404
        assert (await ann.call("GET", "/runs")).status == 422
        run_id = await ann.start("hold", None, key="a b")
        assert (await ann.call("GET", "/runs?key=a%20b")).json["id"] == run_id
        assert (await ann.named("bob").call("GET", "/runs?key=a%20b")).status == 404
        await store.until_waiting()
        for key, status in [("1", 202), ("1", 202), ("2", 202), ("", 422)]:
            assert (await ann.tell(run_id, f"more {key}", key=key)).status == status
        store.is_open = True
        assert (await ann.once(run_id, "completed"))["output"] == "So: hold | more 1 | more 2"
