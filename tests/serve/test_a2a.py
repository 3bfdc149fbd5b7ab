"""The official A2A client against a served team, over real sockets."""

import base64
import json
import math
import uuid
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest
from a2a import types as a2a
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.helpers import get_data_parts, new_data_part
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import Part, TaskState
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.routing import Mount

from meshflow import Agent, Crew, Flow, Task, Team, ToolCall, tool
from meshflow.middleware import InputGuard
from meshflow.models import Reply
from meshflow.serve import App
from meshflow.testing import ScriptedModel
from tests.serve.peers import everywhere, lenient_with_generators, where_runs_pause
from tests.serve.shop import Play
from tests.support.steering import until

pytestmark = [pytest.mark.anyio, lenient_with_generators]

VERSION = {"a2a-version": "1.0", "x-user": "ann"}


class Caller:
    def __init__(self, streaming, blocking, polling):
        self.streaming, self.blocking, self.polling = streaming, blocking, polling

    def __getattr__(self, name):
        return getattr(self.streaming, name)

    async def stream(self, *parts, **fields):
        """Returns the task that the events add up to, as the SDK adds them."""
        self.events = [
            each async for each in self.streaming.send_message(request(*parts, **fields))
        ]
        return added_up(self.events)

    async def send(self, *parts, client=None, **fields):
        (event,) = [
            e async for e in (client or self.blocking).send_message(request(*parts, **fields))
        ]
        return event.task

    async def start(self, *parts, **fields):
        return await self.send(*parts, client=self.polling, **fields)

    async def get(self, task, **fields):
        return await self.streaming.get_task(a2a.GetTaskRequest(id=task.id, **fields))

    async def once(self, task, wanted):
        async def found():
            return state(now := await self.get(task)) == wanted and now

        return await until(found)

    async def cancel(self, task):
        return await self.streaming.cancel_task(a2a.CancelTaskRequest(id=task.id))

    async def listed(self, **fields):
        return await self.streaming.list_tasks(a2a.ListTasksRequest(**fields))

    def follow(self, task):
        return aclosing(self.streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id)))


@asynccontextmanager
async def calling(cluster, user="ann", **headers):
    async with cluster.client(user, **headers) as http:
        card = await A2ACardResolver(http, cluster.url).get_agent_card()
        modes = {}, {"streaming": False}, {"streaming": False, "polling": True}
        yield Caller(
            *(ClientFactory(ClientConfig(httpx_client=http, **m)).create(card) for m in modes)
        )


def request(*parts, configuration=None, **fields):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    fields.setdefault("message_id", uuid.uuid4().hex)
    message = a2a.Message(role=a2a.Role.ROLE_USER, parts=parts, **fields)
    return a2a.SendMessageRequest(message=message, configuration=configuration)


def added_up(events):
    task = a2a.Task()
    task.CopyFrom(events[0].task)
    assert task.id and task.context_id
    for event in events[1:]:
        if event.HasField("artifact_update"):
            append_artifact_to_task(task, event.artifact_update)
        else:
            assert event.status_update.task_id == task.id
            task.status.CopyFrom(event.status_update.status)
    return task


def state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def text(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


def said(task):
    return task.status.message.parts[0].text


def rpc(cluster, method, params, headers=VERSION):
    body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    return cluster.http.post("/a2a", json=body, headers=headers)


def writer(*replies, **settings):
    return Agent("writer", model=Play(*replies), **settings)


async def test_the_card_is_made_from_the_node(cluster):
    cluster.serve(writer("Hi", description="It writes."), token="secret")
    async with cluster.client(authorization="Bearer secret") as http:
        for base in (cluster.url, f"{cluster.url}/a2a"):
            card = await A2ACardResolver(http, base).get_agent_card()
            assert (card.name, card.description) == ("writer", "It writes.")
            assert [each.url for each in card.supported_interfaces] == [f"{cluster.url}/a2a"]
    assert (card.skills[0].name, card.version) == ("writer", "1")
    assert card.capabilities.streaming and not card.capabilities.push_notifications
    assert card.security_schemes["bearer"].http_auth_security_scheme.scheme == "Bearer"


def test_a_mounted_app_names_its_own_address(serve):
    app = App(writer("Hi"), enable=["a2a"])
    http = serve(Starlette(routes=[Mount("/agents", app)], lifespan=app.lifespan))
    (interface,) = http.get("/agents/.well-known/agent-card.json").json()["supportedInterfaces"]
    assert interface["url"] == str(http.base_url.join("/agents/a2a"))


@everywhere
async def test_a_team_answers_with_and_without_a_stream(cluster):
    team = Team([Agent("planner", model=Play("A plan")), writer(["One", " two", " three"])])
    async with calling(cluster.serve(team)) as caller:
        streamed, whole = await caller.stream("Go"), await caller.send("Go")
        pieces = [e.artifact_update for e in caller.events if e.HasField("artifact_update")]
        assert [p.artifact.parts[0].text for p in pieces] == ["One", " two", " three", ""]
        assert [p.last_chunk for p in pieces] == [False, False, False, True]
        assert caller.events[1].status_update.status.message.parts[0].text == "planner has started"
        for task in (streamed, whole, await caller.get(streamed), await caller.get(whole)):
            assert (state(task), text(task)) == ("completed", "One two three")
        assert (await caller.get(streamed)).context_id == streamed.context_id != whole.context_id
        assert [m.parts[0].text for m in whole.history] == ["Go", "One two three"]
        assert len((await caller.get(whole, history_length=1)).history) == 1
        assert not (await caller.get(whole, history_length=0)).history


@everywhere
async def test_the_artifact_ends_as_the_answer_and_not_as_all_that_was_said(cluster, store):
    clerk = writer(
        ["Let me ship it.", ToolCall("ship", {"order": 1})], "Shipped.", tools=[store.ship]
    )
    both = Team([clerk, Agent("b", model=Play("B"))], "parallel")
    async with calling(cluster.serve(Team([both, clerk]))) as caller:
        assert text(await caller.stream("Go")) == "Shipped."


@everywhere
async def test_hanging_up_leaves_the_task_and_another_replica_follows_it(cluster, store):
    async with calling(cluster.serve(store.agent())) as caller:
        async with aclosing(caller.send_message(request("hold on"))) as events:
            task = (await anext(events)).task
            await store.until_waiting()

        async def has_text():
            return text(await caller.get(task)) == "So: "

        await until(has_text)
        async with caller.follow(task) as first, caller.follow(task) as second:
            snapshots = [await anext(first), await anext(second)]
            assert [(state(e.task), text(e.task)) for e in snapshots] == [("working", "So: ")] * 2
            store.is_open = True
            for snapshot, events in zip(snapshots, (first, second), strict=True):
                ended = added_up([snapshot, *[event async for event in events]])
                assert (state(ended), text(ended)) == ("completed", "So: hold on")
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            async with caller.follow(task) as events:
                await anext(events)


@everywhere
async def test_cancelling_stops_the_run_and_keeps_its_text(cluster, store):
    async with calling(cluster.serve(store.agent())) as caller:
        task = await caller.start("hold on")
        await store.until_waiting()
        cancelled = await caller.cancel(task)
        assert (state(cancelled), text(cancelled), store.waiting) == ("canceled", "So: ", 0)
        assert [result.status for result in cluster.ended] == ["cancelled"]
        with pytest.raises(errors.TaskNotCancelableError):
            await caller.cancel(task)
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await caller.send("More", task_id=task.id)


async def test_a_task_that_nobody_reads_ends_at_its_deadline(cluster):
    async with calling(cluster.serve(writer([math.inf]), background_timeout=0.05)) as caller:
        task = await caller.once(await caller.start("Go"), "failed")
    assert "0.05 s" in said(task)


@everywhere
async def test_a_context_is_a_conversation_that_knows_of_a_stopped_call(cluster, store, where):
    async with calling(cluster.serve(store.agent())) as caller:
        first = await caller.start("look_up 7")
        await store.until_waiting()
        await caller.cancel(first)
        second = await caller.stream("and now?", context_id=first.context_id)
        assert (second.context_id, text(second)) == (first.context_id, "So: look_up 7 | and now?")
        assert any("may have had some effect" in m.content for m in store.model.requests[-1])
        assert text(await caller.send("alone")) == "So: alone"
    async with calling(cluster, "bob") as other:
        assert text(await other.send("mine", context_id=first.context_id)) == "So: mine"
    if cluster.journal is not None:
        turns = await cluster.journal.turns(first.context_id, owner="ann")
        assert [turn.run_id for turn in turns] == [first.id, second.id]


@everywhere
async def test_a_repeated_message_gives_the_same_task(cluster, store):
    async with calling(cluster.serve(store.agent())) as caller:
        first = await caller.send("ship 1", message_id="m")
        again = await caller.stream("ship 1", message_id="m")
        other = await caller.send("ship 2", message_id="m")
    assert (again.id, again.context_id, text(again)) == (first.id, first.context_id, text(first))
    assert other.id != first.id and store.effects == ["ship 1", "ship 2"]


@everywhere
async def test_an_owner_lists_their_own_tasks_in_pages(cluster, store):
    async with calling(cluster.serve(store.agent())) as caller, calling(cluster, "bob") as bob:
        tasks = [await caller.send(f"task {n}", context_id=f"c{n % 2}") for n in range(5)]
        tasks.append(await caller.start("hold on"))
        await store.until_waiting()
        await bob.send("other")
        first = await caller.listed(page_size=4)
        rest = await caller.listed(page_size=4, page_token=first.next_page_token)
        assert [t.id for t in (*first.tasks, *rest.tasks)] == [t.id for t in reversed(tasks)]
        assert (first.total_size, first.page_size, rest.next_page_token) == (6, 4, "")
        assert not any(task.artifacts for task in first.tasks)
        page = await caller.listed(context_id="c1", include_artifacts=True)
        assert list(map(text, page.tasks)) == ["So: task 1 | task 3", "So: task 1"]
        page = await caller.listed(status=TaskState.TASK_STATE_WORKING)
        assert [task.id for task in page.tasks] == [tasks[-1].id]
        page = await caller.listed(status_timestamp_after=first.tasks[1].status.timestamp)
        assert page.total_size == 2
        with pytest.raises(errors.InvalidParamsError, match="pageToken"):
            await caller.listed(page_token="x")
        for attempt in (bob.get, bob.cancel, lambda task: bob.send("yes", task_id=task.id)):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt(tasks[-1])
        with pytest.raises(errors.TaskNotFoundError):
            async with bob.follow(tasks[-1]) as events:
                await anext(events)
    async with calling(cluster, "") as everybody:
        with pytest.raises(A2AClientError, match="403"):
            await everybody.listed()


@everywhere
async def test_text_data_and_files_reach_the_agent_and_urls_do_not(cluster):
    agent = writer("Seen")
    picture = Part(raw=b"\x89PNG\r\n\xff\xfe", media_type="image/png", filename="a.png")
    async with calling(cluster.serve(agent)) as caller:
        await caller.send("Look", new_data_part({"order": "A7"}), picture, Part(url="data:,hi"))
        with pytest.raises(
            errors.InvalidParamsError, match=r"parts\[1\].*cannot give a file by URL"
        ):
            await caller.send("Look", Part(url=f"{cluster.url}/a.png", media_type="image/png"))
    ((message,),) = [each.messages for each in agent.model.requests]
    assert message.content == 'Look\n{"order": "A7"}'
    assert [(file.name, file.data) for file in message.files] == [
        ("a.png", picture.raw),
        ("", b"hi"),
    ]


async def test_base64_may_be_url_safe_and_unpadded(cluster):
    cluster.serve(agent := writer("Seen"))
    raw = base64.urlsafe_b64encode(data := b"\x89PNG\r\n\xff\xfe").decode().rstrip("=")
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"raw": raw}]}
    assert "result" in rpc(cluster, "SendMessage", {"message": message}).json()
    assert agent.model.requests[0].messages[0].files[0].data == data


@dataclass
class City:
    name: str


@everywhere
async def test_a_typed_answer_is_a_data_part(cluster):
    async with calling(cluster.serve(writer('{"name": "Oslo"}', output_type=City))) as caller:
        task = await caller.stream("Go")
        for each in (task, await caller.get(task)):
            assert get_data_parts(each.artifacts[0].parts) == [{"name": "Oslo"}]


async def test_a_data_part_gives_a_crew_its_inputs(cluster):
    crew = Crew([Task("Write on {topic}", agent=(agent := writer("Done")))])
    async with calling(cluster.serve(crew)) as caller:
        assert text(await caller.send(new_data_part({"topic": "tides"}))) == "Done"
        with pytest.raises(errors.InvalidParamsError, match="lacks 'topic'"):
            await caller.send("Go")
    assert "Write on tides" in agent.model.requests[0].messages[-1].content


@everywhere
async def test_a_failure_is_told_as_on_other_routes(cluster):
    guard = InputGuard(lambda ctx, task: "bad" not in task)
    agent = writer(["So far", RuntimeError("key-123")], middleware=[guard])
    async with calling(cluster.serve(agent)) as caller:
        failed, refused = await caller.stream("Go"), await caller.send("bad")
        for task in (failed, await caller.get(failed)):
            assert (state(task), text(task)) == ("failed", "So far")
            assert "RuntimeError" in said(task) and "key-123" not in said(task)
        assert state(refused) == "rejected" and said(refused)


async def test_an_answer_that_was_cut_short_says_so(cluster):
    async with calling(cluster.serve(writer(["Once", Reply(finish_reason="length")]))) as caller:
        task = await caller.stream("Go")
        for each in (task, await caller.get(task)):
            assert each.artifacts[0].metadata["finish_reason"] == "length"


@where_runs_pause
@pytest.mark.parametrize(
    ("answer", "effects"),
    [(" Yes! ", ["refund 7"]), (new_data_part(True), ["refund 7"]), ("yes, if it is cheap", [])],
    ids=["yes", "true", "other words"],
)
async def test_a_waiting_call_is_input_required(cluster, store, answer, effects):
    async with calling(cluster.serve(store.agent(), answers=["ann"])) as caller:
        task = await caller.stream("refund 7")
        async with caller.follow(task) as events:
            (snapshot,) = [event.task async for event in events]
        for each in (task, snapshot, await caller.get(task)):
            assert (state(each), text(each)) == ("input_required", "")
            assert said(each) == 'clerk wants to call refund with {"order": 7}. Do you approve?'
        with pytest.raises(errors.InvalidParamsError, match="contextId"):
            await caller.send(answer, task_id=task.id, context_id="another")
        assert not store.effects
        ended = await caller.stream(answer, task_id=task.id)
    assert (ended.id, ended.context_id) == (task.id, task.context_id)
    assert (state(ended), text(ended), store.effects) == ("completed", "So: refund 7", effects)


@where_runs_pause
async def test_a_repeated_yes_does_not_approve_the_next_call(cluster, store):
    calls = [ToolCall("refund", {"order": order}) for order in (1, 2, 3)]
    agent = writer(calls, "Done", tools=[tool(store.refund, needs_approval=True, editable=True)])
    async with calling(cluster.serve(agent, answers=["ann"])) as caller:
        task = await caller.send("Go")
        asked = {"inReplyTo": task.status.message.message_id}
        for fields in [{"message_id": "m"}] * 2 + [{"metadata": asked}]:
            task = await caller.send("yes", task_id=task.id, **fields)
            assert (state(task), store.effects) == ("input_required", ["refund 1"])
        (waiting,) = get_data_parts(task.status.message.parts)
        second, third = (call["call_id"] for call in waiting["pending"])
        edit = {"call_id": third, "answer": True, "arguments": {"order": 9}}
        parts = map(new_data_part, [{"call_id": second, "answer": False}, edit])
        assert state(await caller.send(*parts, task_id=task.id)) == "completed"
    assert store.effects == ["refund 1", "refund 9"]


@where_runs_pause
async def test_only_whom_may_answer_allows_gives_a_verdict(cluster, store):
    async with calling(cluster.serve(store.agent(), answers=["boss"])) as caller:
        task, other = await caller.send("refund 7"), await caller.send("refund 8")
        with pytest.raises(A2AClientError, match="403"):
            await caller.send("yes", task_id=task.id)
        assert state(await caller.cancel(other)) == "canceled"
        (call,) = cluster.http.get("/approvals", headers={"x-user": "boss"}).json()["approvals"]
        cluster.replicas[-1].answer(task.id, call["call_id"], headers={"x-user": "boss"})
        await caller.once(task, "completed")
    assert store.effects == ["refund 7"]


@where_runs_pause
async def test_a_flow_gets_the_text_or_the_data_of_its_answer(cluster):
    @Flow
    async def survey(ctx, task):
        return json.dumps([await ctx.ask("Which city?"), await ctx.ask({"pick": [1]})])

    async with calling(cluster.serve(survey, answers=["ann"])) as caller:
        task = await caller.send("Go")
        assert said(task) == "Which city?"
        assert said(await caller.stream("yes", task_id=task.id)) == '{"pick": [1]}'
        task = await caller.send("ignored", new_data_part({"a": "b"}), task_id=task.id)
    assert json.loads(text(task)) == ["yes", {"a": "b"}]


@pytest.mark.parametrize("enable", [["a2a"], ["a2a", "messages"]], ids=["off", "on"])
async def test_a_message_to_a_task_at_work_steers_it_if_that_is_enabled(cluster, store, enable):
    async with calling(cluster.serve(store.agent(), enable=enable)) as caller:
        task = await caller.start("hold on")
        await store.until_waiting()
        if "messages" not in enable:
            with pytest.raises(errors.UnsupportedOperationError, match="--enable messages"):
                await caller.start("and more", task_id=task.id)
            return
        await caller.start("and more", task_id=task.id)
        store.is_open = True
        assert text(await caller.once(task, "completed")) == "So: hold on | and more"


@where_runs_pause
async def test_a_repeated_message_is_read_once_and_answers_nothing(cluster, store):
    calls = ToolCall("look_up", {"order": 1}), ToolCall("refund", {"order": 2})
    tools = [store.look_up, tool(store.refund, needs_approval=True)]
    agent = Agent("a", model=(model := ScriptedModel(*calls)), tools=tools)
    cluster.serve(agent, answers=["ann"], enable=["a2a", "messages"])
    async with calling(cluster) as caller:
        task = await caller.start("Go")
        await store.until_waiting()
        for _ in range(2):
            await caller.start("yes", task_id=task.id, message_id="m")
        store.is_open = True
        await caller.once(task, "input_required")
        assert state(await caller.start("yes", task_id=task.id, message_id="m")) == "input_required"
        for words in ("ok?", "thanks", "yes?"):
            with pytest.raises(errors.InvalidParamsError, match="say just yes"):
                await caller.send(words, task_id=task.id)
    assert [m.content for m in model.requests[-1].messages].count("yes") == 1
    assert store.effects == ["look_up 1"]


@everywhere
async def test_a_message_that_nobody_reads_is_handed_back(cluster, store):
    @Flow
    async def deaf(ctx, task):
        await store.wait()
        return task

    async with calling(cluster.serve(deaf, enable=["a2a", "messages"])) as caller:
        task = await caller.start("first")
        for _ in range(2):
            await caller.start("second", task_id=task.id, message_id="m")
        store.is_open = True
        about = (await caller.once(task, "completed")).metadata
        assert list(about["unread"]) == ["second"]
        assert ("nextTaskId" in about) == (cluster.journal is not None)
        if "nextTaskId" in about:
            assert (
                text(await caller.once(a2a.Task(id=about["nextTaskId"]), "completed")) == "second"
            )


@everywhere
async def test_a_context_gets_no_task_past_a_guard(cluster, store):
    async def check(ctx, task):
        await store.wait()
        return "bad" not in task

    async with calling(cluster.serve(store.agent(middleware=[InputGuard(check)]))) as caller:
        task = await caller.start("bad thing")
        await store.until_waiting()
        await caller.cancel(task)
        store.is_open = True
        assert text(await caller.send("do that", context_id=task.context_id)) == "So: do that"


async def test_without_a_journal_no_task_begins_while_its_context_needs_input(cluster, store):
    async with calling(cluster.serve(store.agent(), answers=["ann"])) as caller:
        task = await caller.send("refund 7", context_id="c", message_id="m")
        with pytest.raises(errors.UnsupportedOperationError, match="needs input"):
            await caller.send("refund 7", context_id="c")
        again = await caller.start("refund 7", context_id="c", message_id="m")
    assert (again.id, state(again)) == (task.id, "input_required")


async def test_without_a_journal_a_task_knows_the_calls_of_one_still_at_work(cluster, store):
    async with calling(cluster.serve(store.agent())) as caller:
        await caller.start("look_up 7", context_id="c")
        await store.until_waiting()
        await caller.send("and now?", context_id="c")
    assert any('look_up with {"order": 7}' in m.content for m in store.model.requests[-1])


@pytest.mark.parametrize("method", ["send", "stream", "subscribe"])
async def test_a_client_that_is_cancelled_leaves_the_task_and_no_reader(cluster, store, method):
    async with calling(cluster.serve(store.agent())) as caller:

        async def subscribe(words):
            async with caller.follow(await caller.start(words)) as events:
                return [event async for event in events]

        replica = cluster.apps[0]._runs.replica
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(
                subscribe if method == "subscribe" else getattr(caller, method), "hold"
            )
            await until(lambda: store.waiting and (replica.followers or method != "subscribe"))
            tasks.cancel_scope.cancel()
        await until(lambda: not replica.followers)
        store.is_open = True
        assert (await until(lambda: cluster.ended))[0].output == "So: hold"


async def test_the_protocols_own_errors(cluster):
    async with calling(cluster.serve(agent := writer("Hi"))) as caller:
        push = a2a.TaskPushNotificationConfig(task_id="t", url=cluster.url)
        with pytest.raises(errors.PushNotificationNotSupportedError):
            await caller.create_task_push_notification_config(push)
        with pytest.raises(errors.PushNotificationNotSupportedError):
            await caller.send("Go", configuration={"task_push_notification_config": push})
        with pytest.raises(errors.ContentTypeNotSupportedError):
            await caller.send("Go", configuration={"accepted_output_modes": ["image/png"]})
        with pytest.raises(errors.TaskNotFoundError):
            await caller.get(a2a.Task(id="x" * 24))
        with pytest.raises(errors.InvalidParamsError, match="blank"):
            await caller.stream(" ")
    message = {"messageId": "m", "parts": [{"text": "Go"}]}
    for code, response in [
        (-32009, rpc(cluster, "SendMessage", {"message": message}, {})),
        (-32009, rpc(cluster, "SendMessage", {"message": message}, {"a2a-version": "0.3"})),
        (-32601, rpc(cluster, "message/send", {})),
        (-32004, rpc(cluster, "GetExtendedAgentCard", {})),
        (-32600, rpc(cluster, 5, {})),
        (-32602, rpc(cluster, "GetTask", {})),
        (-32602, rpc(cluster, "ListTasks", {"pageSize": 101})),
        (-32602, rpc(cluster, "SendMessage", {"message": message | {"parts": [{}]}})),
        (-32602, rpc(cluster, "SendMessage", {"message": message | {"role": "ROLE_AGENT"}})),
    ]:
        body = response.json()
        assert (response.status_code, body["id"], body["error"]["code"]) == (200, 7, code)
        assert body["error"]["data"][0]["domain"] == "a2a-protocol.org"
    assert cluster.http.post("/a2a", content="{").json()["error"]["code"] == -32700
    assert not agent.model.requests


async def test_the_token_and_the_limits_hold(cluster, store):
    cluster.serve(store.agent(), token="secret", max_runs=1, max_body_bytes=2000)
    headers = VERSION | {"authorization": "Bearer secret"}

    def send(words, headers=headers):
        message = {"messageId": "m", "parts": [{"text": words}]}
        params = {"message": message, "configuration": {"returnImmediately": True}}
        return rpc(cluster, "SendMessage", params, headers).status_code

    assert cluster.http.get("/.well-known/agent-card.json").status_code == 401
    assert send("hold", VERSION) == 401
    assert send("hold", headers | {"origin": "https://example.com"}) == 403
    assert [send("x" * 2000), send("hold"), send("hold more")] == [413, 200, 429]


def test_nothing_is_served_unless_it_is_enabled(serve):
    http = serve(App(writer("Hi")))
    for name, response in [
        ("a2a", http.get("/.well-known/agent-card.json")),
        ("a2a", http.post("/a2a", json={})),
        ("mcp", http.post("/mcp", json={})),
    ]:
        assert response.status_code == 404 and f"--enable {name}" in response.json()["detail"]
