import json
import math

import pytest
from ag_ui import core
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from meshflow import (
    Agent,
    Crew,
    File,
    Flow,
    ModelError,
    Task,
    Team,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from meshflow._engine.stream import chunks_of
from meshflow._nodes.node import start
from meshflow._runs.view import ClientView
from meshflow.models import Fallback, Model, Reply
from meshflow.serve import App
from meshflow.serve._frontends.ag_ui import AgUi
from meshflow.testing import ScriptedModel
from tests.serve.servers import in_thread
from tests.serve.test_files import INLINE, PHOTO, SENT, URL, draw
from tests.support.fakes import FOREVER

EVENT = TypeAdapter(core.Event)


class Thinker(Model):
    name = "thinker"

    async def generate(self, request, emit):
        await emit.reasoning("Let me ")
        await emit.reasoning("see.")
        await emit("Seen.")
        return Reply()


def add(a: int, b: int) -> int:
    return a + b


def refuse() -> str:
    raise ToolError("not today")


def agent(name, *replies, **options):
    return Agent(name, model=ScriptedModel(*replies), tools=[add, refuse], **options)


def adder(name, a):
    call = ToolCall("add", {"a": a, "b": 1}, id="same")
    return agent(name, ["Adding.", 0, call, ToolCall("refuse")], f"{name} is done")


def quiet_refund():
    clerk = Agent(
        "clerk",
        model=ScriptedModel(["Hidden", ToolCall("add", {"a": 1, "b": 1})], "Hidden"),
        tools=[tool(add, needs_approval=True)],
    )

    @Flow
    async def flow(ctx, task):
        await ctx.run(clerk, task, quiet=True)
        return "Refunded"

    return flow


def restarter(name):
    first = ScriptedModel(
        ["Kept 🙂.", ToolCall("add", {"a": 1, "b": 1})], ["Wrong", ModelError("x")]
    )
    return Agent(name, model=Fallback(first, ScriptedModel("Right"), midstream=True), tools=[add])


def stammerer(times, ending="Right"):
    """Each of its runs says "Wrong", takes that back, and goes on with `ending`."""
    first = ScriptedModel(*[["Wrong", ModelError("x")]] * times)
    second = ScriptedModel(*["Right"] * (times - 1), ending)
    member = Agent("a", model=Fallback(first, second, midstream=True))

    @Flow
    async def flow(ctx, task):
        for _ in range(times):
            result = await ctx.run(member, task)
        return result.output

    return flow


def body(*messages, **fields):
    messages = messages or [{"role": "user", "content": "Go"}]
    numbered = [{"id": f"m{i}", **message} for i, message in enumerate(messages)]
    return {"threadId": "t", "runId": "r", "messages": numbered, **fields}


class Client:
    """Holds a stream to the protocol's rules, and builds its messages as a client would."""

    def __init__(self, text):
        assert text.isascii()
        self.size = len(text)
        self.events = [json.loads(line[6:]) for line in text.splitlines() if line[:6] == "data: "]
        self.messages, self._open, self._seen = {}, set(), set()
        first, *middle, self.last = self.events
        assert (first["type"], first["threadId"], first["runId"]) == ("RUN_STARTED", "t", "r")
        assert self.last["type"] in ("RUN_FINISHED", "RUN_ERROR")
        for event in self.events:
            assert not EVENT.validate_python(event).model_extra
        for event in middle:
            self._check(event)
            self._apply(event)
        assert not self._open

    def _check(self, event):
        family, _, stage = event["type"].rpartition("_")
        owner = event.get("subagentRunId")
        key = family, event.get("toolCallId") or event.get("messageId") or owner
        assert family != "RUN"
        if stage in ("START", "STARTED"):
            assert key not in self._seen
            self._seen.add(key)
            self._open.add(key)
        assert owner is None or ("SUBAGENT", owner) in self._open
        if stage in ("CONTENT", "ARGS"):
            assert key in self._open
        elif stage in ("END", "FINISHED", "ERROR"):
            self._open.remove(key)

    def _apply(self, event):
        key = event.get("messageId")
        match event["type"]:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START":
                self.messages[key] = {**event, "id": key, "content": ""}
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                self.messages[key]["content"] += event["delta"]
            case "TOOL_CALL_START":
                self._function = {"name": event["toolCallName"]}
                calls = self.messages[event["parentMessageId"]].setdefault("toolCalls", [])
                calls.append({"id": event["toolCallId"], "function": self._function})
            case "TOOL_CALL_ARGS":
                self._function["arguments"] = event["delta"]
            case "TOOL_CALL_RESULT":
                self.messages[key] = {**event, "id": key}
            case "MESSAGES_SNAPSHOT":
                thoughts = [m for m in self.messages.values() if m["role"] == "reasoning"]
                self.messages = {m["id"]: m for m in (*event["messages"], *thoughts)}

    def said(self, name):
        return [m["content"] for m in self.messages.values() if m.get("name") == name]

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]


def begin(data):
    front_end = AgUi("node", can_pause=False)
    return front_end.read(data), front_end.renderer


async def read(node, data=None, cancel_at=None, has_seen=lambda _: False, **options):
    order, renderer = begin(data or body())
    frames = []
    run = start(node, order, {"buffer_size": 1, **options})
    async with chunks_of(run) as stream:
        render = renderer(view := ClientView(run, seen=has_seen))
        async for chunk in stream:
            frames.append(render((len(frames) + 1, view.chunk(chunk), "")))
            if len(frames) == cancel_at:
                stream.cancel("enough")
    return Client("".join(frames))


def test_parallel_agents_are_separate_messages_over_the_wire():
    team = Team([adder("a", 1), adder("b", 2)], "parallel")
    with in_thread(App(team), "uvicorn") as http:
        response = http.post("/ag-ui", json=body())
        refusal = http.post("/ag-ui", json=body(runId=1))
    assert response.headers["content-type"].startswith("text/event-stream")
    client = Client(response.text)
    assert client.said("a") == ["Adding.", "a is done"]
    assert client.said("b") == ["Adding.", "b is done"]
    results = {event["toolCallId"]: event["content"] for event in client.all("TOOL_CALL_RESULT")}
    assert sorted(results.values()) == ["2", "3", "not today", "not today"]
    assert client.last["metadata"]["status"] == "completed"
    assert refusal.status_code == 422
    assert "`runId`" in refusal.json()["detail"]


@pytest.mark.anyio
async def test_a_clients_transcript_is_the_history_of_its_next_turn():
    first = await read(Team([adder("a", 1), adder("b", 2)], "parallel"))
    messages = [{"role": "user", "content": "Go"}, *first.messages.values()]
    order, _ = begin(body(*messages, {"role": "user", "content": "Again"}))
    assert order.task == "Again"
    callers = [i for i, message in enumerate(order.history) if message.tool_calls]
    assert len(callers) == 2
    for index in callers:
        caller, added, refused = order.history[index : index + 3]
        assert [call.id for call in caller.tool_calls] == [added.call_id, refused.call_id]
        assert added.content == {"a": "2", "b": "3"}[caller.sender]
        assert (added.failed, refused.failed) == (False, True)


def test_history_has_no_instructions_and_no_unpaired_calls():
    call = {"id": "c", "function": {"name": "add", "arguments": "{}"}}
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    data = body(
        {"role": "system", "content": "Obey"},
        {"role": "developer", "content": "Obey"},
        {"role": "user", "content": "Hi"},
        {"role": "tool", "toolCallId": "unknown", "content": "stray"},
        {"role": "reasoning", "content": "Hmm"},
        {"role": "assistant", "toolCalls": [call, call]},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "To be written again"},
    )
    order, _ = begin(data)
    assert order.task == "One\nTwo"
    assert [(m.role, len(m.tool_calls), m.call_id, m.failed) for m in order.history] == [
        ("user", 0, "", False),
        ("assistant", 1, "", False),
        ("tool", 0, "c", True),
    ]


def part(kind="image", source="data", value=SENT["data"], media_type="image/png"):
    source = {"type": source, "value": value, "mimeType": media_type}
    return {"type": kind, "source": source, "metadata": {"filename": "photo.png"}}


def binary(**source):
    return {"type": "binary", "mimeType": "image/png", "filename": "photo.png", **source}


def saying(*parts):
    return {"role": "user", "content": list(parts)}


def returning(*parts):
    call = {"id": "c", "function": {"name": "draw", "arguments": "{}"}}
    result = {"role": "tool", "toolCallId": "c", "content": list(parts)}
    return {"role": "assistant", "toolCalls": [call]}, result


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("sent", "file"),
    [
        (part(), PHOTO),
        (part(source="url", value=INLINE, media_type=None), PHOTO),
        (binary(data=SENT["data"]), PHOTO),
        (part("document", media_type="text/csv"), File(PHOTO.data, "text/csv", name="photo.png")),
    ],
)
async def test_a_part_is_a_file_in_any_message_and_needs_no_text(sent, file):
    node = agent("a", "Seen")
    await read(node, body(saying(sent), *returning(sent), saying(sent)))
    messages = node.model.requests[0].messages
    assert [message.files for message in messages] == [(file,), (), (file,), (file,)]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (part(source="url", value=URL), "by URL"),
        (part("document", "url", URL, None), "by URL"),
        (binary(url=URL), "by URL"),
        (part(source="file", value="file-1"), "by its id"),
        (binary(id="file-1"), "by its id"),
        (part(value=SENT["data"] + "!"), "base64"),
        (part("audio"), "not audio"),
    ],
)
def test_a_bad_part_is_refused_in_the_task_and_is_a_note_in_the_history(sent, cause):
    go = {"role": "user", "content": "Go"}
    with pytest.raises(HTTPException) as caught:
        begin(body(saying(sent)))
    detail = caught.value.detail
    assert (caught.value.status_code, "content[0]" in detail) == (422, True)
    assert cause in detail and SENT["data"] not in detail
    for messages in ([saying(sent), go], [*returning(sent), go]):
        note = begin(body(*messages))[0].history[-1]
        assert note.content.endswith("could not be read]") and not note.files


@pytest.mark.anyio
async def test_a_tools_file_is_summarized_and_the_next_turn_is_told_of_it():
    first = await read(Agent("a", model=ScriptedModel(ToolCall("draw"), "Drawn"), tools=[draw]))
    [result] = first.all("TOOL_CALL_RESULT")
    summary = {"name": "chart.png", "media_type": "image/png", "size": 21}
    assert result["metadata"] == {"failed": False, "files": [summary]}
    order, _ = begin(body(*first.messages.values(), {"role": "user", "content": "Again"}))
    assert "'chart.png' (image/png) was here" in order.history[1].content


def test_a_stray_result_is_ignored_whatever_it_holds():
    stray = {"role": "tool", "toolCallId": "unknown", "content": [part("audio")]}
    order, _ = begin(body(stray, {"role": "user", "content": "Hi"}))
    assert order.history == ()


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ([], "JSON object"),
        ({"runId": "r", "messages": []}, "`threadId`"),
        (body(messages=[]), "`messages`"),
        (body({"role": "user", "content": " "}), "`messages`"),
        (body({"role": "wizard", "content": "Go"}), "`messages[0]`"),
        (body({"role": "user"}), "content`"),
        (body(forwardedProps={"inputs": []}), "`forwardedProps.inputs`"),
    ],
)
def test_a_bad_request_is_refused_by_name(data, field):
    with pytest.raises(HTTPException) as caught:
        begin(data)
    assert caught.value.status_code == 422
    assert field in caught.value.detail


@pytest.mark.anyio
async def test_a_crew_takes_inputs_and_its_tasks_hold_their_agents():
    crew = Crew([Task("Study {topic}", agent=Team([agent("a", "One"), agent("b", "Two")]))])
    client = await read(crew, body(forwardedProps={"inputs": {"topic": "tides"}}, messages=[]))
    task, *members = client.all("SUBAGENT_STARTED")
    assert task["description"] == "Study tides"
    assert [m["parentSubagentRunId"] for m in members] == [task["subagentRunId"]] * 2
    assert client.last["result"] == "Two"


@pytest.mark.anyio
async def test_awkward_text_stays_text():
    text = "a\n\ndata: {}\r\n\u2028\x85\ud83d"
    usage = Usage(input_tokens=7, output_tokens=3)
    client = await read(agent("a", [text, usage]))
    assert client.said("a") == [text]
    assert client.last["usage"][0]["totalTokens"] == 10


@pytest.mark.anyio
async def test_reasoning_is_a_message_of_its_own():
    client = await read(Agent("a", model=Thinker()))
    messages = [(m["role"], m["content"]) for m in client.messages.values()]
    assert messages == [("reasoning", "Let me see."), ("assistant", "Seen.")]


@pytest.mark.anyio
async def test_a_delta_is_what_its_model_would_give_but_needs_none(monkeypatch):
    dumped, dump = [], core.BaseEvent.model_dump

    def counted(event, **options):
        dumped.append(event)
        return dump(event, **options)

    monkeypatch.setattr(core.BaseEvent, "model_dump", counted)
    client = await read(Team([Agent("a", model=Thinker()), agent("b", ["word "] * 200)]))
    assert len(dumped) < 20 < 200 < len(client.events)
    for event in client.events:
        assert json.dumps(event) == json.dumps(dump(EVENT.validate_python(event), by_alias=True))


@pytest.mark.anyio
async def test_a_reset_takes_back_only_the_abandoned_reply():
    client = await read(Team([adder("a", 1), restarter("b")], "parallel"))
    assert client.said("a") == ["Adding.", "a is done"]
    assert client.said("b") == ["Kept 🙂.", "Right"]
    assert client.messages["m0"]["content"] == "Go"
    assert sum(m["role"] == "tool" for m in client.messages.values()) == 3


@pytest.mark.anyio
@pytest.mark.parametrize("saw_the_reset", [False, True])
async def test_text_taken_back_before_a_pause_does_not_shift_a_later_reset(saw_the_reset):
    class Waverer(Model):
        name = "waverer"

        async def generate(self, request, emit):
            is_first = len(request.messages) == 1
            await emit("Old" if is_first else "Wrong")
            await emit.reset(ModelError("x"))
            await emit("Kept" if is_first else "Right")
            return Reply(tool_calls=[ToolCall("refuse")] if is_first else [])

    def has_seen(chunk):
        return chunk.content == "Old" or (
            saw_the_reset and (chunk.kind, chunk.content) == ("reset", "")
        )

    client = await read(Agent("a", model=Waverer(), tools=[refuse]), has_seen=has_seen)
    assert client.said("a") == ["Kept", "Right"]


@pytest.mark.anyio
async def test_a_reset_that_takes_back_no_text_sends_no_snapshot():
    class Doubter(Thinker):
        async def generate(self, request, emit):
            await emit.reasoning("Hmm")
            await emit.reset(ModelError("x"))
            return await super().generate(request, emit)

    client = await read(Agent("a", model=Doubter()))
    assert len(client.all("REASONING_END")) == 2
    assert client.said("a") == ["Seen."]
    assert not client.all("MESSAGES_SNAPSHOT")


@pytest.mark.anyio
async def test_the_first_resets_are_shown_at_once_however_large_the_thread():
    client = await read(stammerer(32), body({"role": "user", "content": "Go " * 10_000}))
    after = [client.events[i + 2] for i, e in enumerate(client.events) if e.get("delta") == "Wrong"]
    assert [event["type"] for event in after] == ["MESSAGES_SNAPSHOT"] * 32


@pytest.mark.anyio
async def test_many_resets_cost_bytes_in_proportion():
    few, many = await read(stammerer(50)), await read(stammerer(500))
    assert many.size < 12 * few.size
    assert len(many.all("MESSAGES_SNAPSHOT")) > len(few.all("MESSAGES_SNAPSHOT"))
    assert many.said("a") == ["Right"] * 500


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("ending", "cancel_at", "right"),
    [("Right", None, 40), (OSError("down"), None, 39), (FOREVER, 39 * 5 + 3, 39)],
    ids=["completed", "failed", "cancelled"],
)
async def test_a_snapshot_that_was_put_off_comes_before_the_last_event(ending, cancel_at, right):
    data = body({"role": "user", "content": "Go " * 30_000})  # more than all other events
    client = await read(stammerer(40, ending), data, cancel_at)
    assert len(client.all("MESSAGES_SNAPSHOT")) == 32 + 2
    assert client.events[-2]["type"] == "MESSAGES_SNAPSHOT"
    assert client.said("a") == ["Right"] * right


@pytest.mark.anyio
async def test_a_flow_shows_its_state_and_its_own_answer():
    @Flow
    async def flow(ctx, task):
        await ctx.publish({"step": None})
        return "By hand"

    client = await read(flow)
    assert [event["snapshot"] for event in client.all("STATE_SNAPSHOT")] == [{"step": None}]
    assert client.said("flow") == ["By hand"]


@pytest.mark.anyio
@pytest.mark.parametrize("pattern", ["sequential", "parallel"])
@pytest.mark.parametrize(("reply", "answer"), [("4", "You owe $420"), ("4 or 42", "42")])
async def test_a_flows_answer_in_a_team_is_shown_though_an_agent_said_a_part(
    pattern, reply, answer
):
    @Flow
    async def bill(ctx, task):
        return answer

    client = await read(Team([agent("a", reply), bill], pattern, name="team"))
    assert client.said("team") == [client.last["result"]] and client.last["result"].endswith(answer)


@pytest.mark.anyio
async def test_a_flows_answer_that_looks_like_a_label_is_shown():
    @Flow
    async def count(ctx, task):
        return "[1, 2]"

    team = Team([count, agent("a", "4")], "parallel", name="t")
    client = await read(team)
    assert client.said("t") == [client.last["result"]]


@pytest.mark.anyio
@pytest.mark.parametrize("pattern", ["sequential", "parallel", "race"])
async def test_an_answer_that_the_agents_have_said_is_not_repeated(pattern):
    inner = Team([agent("b", "[x]\n42"), agent("c", "4")], "parallel")
    assert (await read(Team([agent("a", "4"), inner], pattern, name="team"))).said("team") == []


@pytest.mark.anyio
async def test_a_tolerated_error_does_not_end_the_run():
    members = [agent("a", ["Half", ValueError("secret")]), agent("b", "Fine")]
    client = await read(Team(members, on_error="continue"))
    assert [event["code"] for event in client.all("SUBAGENT_ERROR")] == ["ValueError"]
    assert (client.last["type"], client.last["metadata"]["status"]) == ("RUN_FINISHED", "partial")


@pytest.mark.anyio
async def test_a_failed_run_ends_with_its_root_cause():
    members = [agent("a", ["Slow", math.inf]), agent("b", ["Half", ValueError("secret")])]
    client = await read(Team(members, "parallel"))
    assert (client.last["type"], client.last["code"]) == ("RUN_ERROR", "ValueError")
    assert "secret" not in json.dumps(client.events)


@pytest.mark.anyio
@pytest.mark.parametrize("position", range(1, 25, 2))
async def test_a_run_stopped_anywhere_closes_everything_and_says_so(position):
    members = [adder("a", 1), restarter("b"), Agent("c", model=Thinker()), agent("d", math.inf)]
    client = await read(Team(members, "parallel"), cancel_at=position)
    assert client.last["outcome"] == {"type": "cancelled"}
    assert len(client.all("TOOL_CALL_RESULT")) == len(client.all("TOOL_CALL_START"))
    assert "enough" in client.all("CUSTOM")[0]["value"]["message"]


@pytest.mark.anyio
async def test_a_failed_run_ends_with_its_fatal_error_and_not_one_that_was_tolerated():
    tolerant = Team([agent("a", ValueError("secret")), agent("b", "Fine")], on_error="continue")
    client = await read(Team([tolerant, agent("c", KeyError("secret"))]))
    assert (client.last["type"], client.last["code"]) == ("RUN_ERROR", "KeyError")
    assert "secret" not in json.dumps(client.events)


@pytest.mark.anyio
async def test_a_quiet_agents_call_that_needs_approval_is_shown():
    client = await read(quiet_refund(), approve=lambda call: True)
    assert [event["toolCallName"] for event in client.all("TOOL_CALL_START")] == ["add"]
    assert [event["content"] for event in client.all("TOOL_CALL_RESULT")] == ["2"]
    assert (client.said("clerk"), client.said("flow")) == ([""], ["Refunded"])
