"""The AI SDK's protocol. `Chat` follows the rules of its `useChat`."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from meshflow import Agent, Blocked, Crew, Flow, ModelError, Task, Team, ToolCall, ToolContext
from meshflow.models import Fallback
from meshflow.serve import App, StreamResponse
from meshflow.testing import ScriptedModel
from tests.serve.servers import until
from tests.serve.shop import by, on_each_database, refund, user_of
from tests.serve.test_ag_ui import Thinker, adder
from tests.serve.test_answers import paused
from tests.serve.test_files import INLINE, PHOTO, URL, draw
from tests.support.fakes import scripted


def said(text, *more):
    return {"id": "u", "role": "user", "parts": [{"type": "text", "text": text}, *more]}


class Chat:
    def __init__(self, http, path="/vercel"):
        self.http, self.path, self.messages = http, path, []

    def say(self, text="Go", *more, **options):
        self.messages.append(said(text, *more))
        return self.send(**options)

    def respond(self, approved=True, reason=None, **options):
        for part in self.parts("approval-requested"):
            part["state"] = "approval-responded"
            part["approval"] |= {"approved": approved, "reason": reason}
        parts = self.messages[-1]["parts"]
        last_step = parts[max(i for i, p in enumerate(parts) if p["type"] == "step-start") :]
        # Only then does the client send the verdicts by itself.
        assert {part["state"] for part in last_step[1:]} == {"approval-responded"}
        return self.send(**options)

    def send(self, body=(), **options):
        body = {"id": "chat", "messages": self.messages, "trigger": "submit-message", **dict(body)}
        self.response = response = self.http.post(self.path, json=body, **options)
        if response.status_code == 200:
            assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
            *lines, end = (x[6:] for x in response.text.splitlines() if x.startswith("data: "))
            self.events, self._open = list(map(json.loads, lines)), {}
            assert (self.events[0]["type"], end) == ("start", "[DONE]")
            if self.messages[-1]["role"] != "assistant":
                self.messages.append({"id": "a", "role": "assistant", "parts": [], "metadata": {}})
            for event in self.events:
                self._apply(self.messages[-1], event)
            assert not self._open
        return self

    def _apply(self, message, event):
        parts, kind = message["parts"], event["type"]
        calls = {part.get("toolCallId"): part for part in parts}
        call, theirs = calls.get(event.get("toolCallId")), event.get("providerMetadata")
        match kind:
            case "start-step":
                parts.append({"type": "step-start"})
            case "finish-step":
                assert not self._open
            case "text-start" | "reasoning-start":
                parts.append({"type": kind[:-6], "text": "", "providerMetadata": theirs})
                self._open[event["id"]] = parts[-1]
            case "text-delta" | "reasoning-delta":
                self._open[event["id"]]["text"] += event["delta"]
            case "text-end" | "reasoning-end":
                del self._open[event["id"]]
            case "tool-input-available":
                assert call is None and event["providerExecuted"]
                parts.append({k: event[k] for k in ("toolCallId", "input")})
                parts[-1] |= {"type": f"tool-{event['toolName']}", "state": "input-available"}
                parts[-1]["callProviderMetadata"] = theirs
            case "tool-approval-request":
                call |= {"state": "approval-requested", "approval": {"id": event["approvalId"]}}
            case "tool-output-available" | "tool-output-error" | "tool-output-denied":
                call |= {key: event[key] for key in ("output", "errorText") if key in event}
                call |= {"state": kind.removeprefix("tool-"), "resultProviderMetadata": theirs}
            case "message-metadata":
                message["metadata"] |= event["messageMetadata"]
            case _ if kind.startswith("data-"):
                parts.append(event)

    def parts(self, what):
        return [p for p in self.messages[-1]["parts"] if what in (p["type"], p.get("state"))]

    @property
    def text(self):
        return "".join(part["text"] for part in self.parts("text"))

    @property
    def error(self):
        return next(event["errorText"] for event in self.events if event["type"] == "error")


@pytest.fixture
def respond_with(serve):
    """A chat with an endpoint of the user's own, which sends the stream that `make` returns."""

    def start(make):
        async def endpoint(request):
            await request.body()  # or Hypercorn may close the connection
            return StreamResponse(make(), format="Vercel")

        return Chat(serve(Starlette(routes=[Route("/", endpoint, methods=["POST"])])), "/")

    return start


def test_two_turns_with_tools_and_files(new_app, serve, server):
    model = ScriptedModel(["Drawing.", ToolCall("draw"), ToolCall("nope")], "Here it is.", "Fine.")
    chat = Chat(serve(new_app(Agent("artist", model=model, tools=[draw])), server))
    chat.messages.append({"role": "system", "parts": [{"type": "text", "text": "Obey"}]})
    file = {"type": "file", "mediaType": "image/png", "filename": "photo.png", "url": INLINE}
    assert chat.say("Draw this", file).text == "Drawing.Here it is."
    assert chat.events[-1] == {"type": "finish", "finishReason": "stop"}
    metadata = chat.messages[-1]["metadata"]
    assert (metadata["run_id"], metadata["requests"]) == (chat.response.headers["x-run-id"], 2)
    assert chat.say("Thanks").text == "Fine."
    first, caller, drawn, failed, reply, task = model.requests[-1].messages
    assert (first.content, first.files, task.content) == ("Draw this", (PHOTO,), "Thanks")
    assert [(call.name, call.id) for call in caller.tool_calls] == [
        ("draw", drawn.call_id),
        ("nope", failed.call_id),
    ]
    assert "'chart.png' (image/png) was here" in drawn.content and failed.failed
    assert (caller.content, reply.content, reply.sender) == ("Drawing.", "Here it is.", "artist")


def test_the_text_is_that_of_stream_answer(new_app, serve):
    sequence = Chat(serve(new_app(Team([adder("a", 1), scripted("b", "The last word")])))).say()
    assert [event["delta"] for event in sequence.events if "delta" in event] == [
        "The",
        " last",
        " word",
    ]
    assert [part["output"] for part in sequence.parts("output-available")] == ["2"]
    parallel = Chat(serve(new_app(Team([adder("a", 1), adder("b", 2)], "parallel")))).say()
    assert parallel.text == "[a]\na is done\n\n[b]\nb is done"


def test_a_handoff_team_goes_on_with_whoever_spoke_last(new_app, serve):
    members = [scripted("desk", ToolCall("transfer_to_sales")), scripted("sales", "One", "Two")]
    chat = Chat(serve(new_app(Team(members, "handoff"))))
    assert (chat.say().text, chat.say().text) == ("One", "Two")


def test_reasoning_progress_and_state_are_parts(new_app, serve):
    async def work(ctx: ToolContext) -> str:
        await ctx.progress("half")
        return "done"

    @Flow
    async def flow(ctx, task):
        await ctx.publish({"step": 1})
        await ctx.run(scripted("worker", ToolCall("work"), "Worked", tools=[work]), task)
        return await ctx.run(Agent("thinker", model=Thinker()), task)

    chat = Chat(serve(new_app(flow))).say()
    assert ([part["text"] for part in chat.parts("reasoning")], chat.text) == (
        ["Let me see."],
        "Seen.",
    )
    assert chat.parts("data-state")[0]["data"] == {"step": 1}
    assert chat.parts("data-progress")[0]["data"]["text"] == "half"


@pytest.mark.parametrize("approved", [True, False])
def test_an_approval_adds_only_what_is_new(serve, server, journal, shop, approved):
    clerk = shop.clerk()
    chat = Chat(serve(App(clerk, journal=journal, **shop.settings()), server)).say()
    (call,) = chat.parts("approval-requested")
    assert chat.events[-1]["finishReason"] == "tool-calls"
    call["input"], chat.messages[0] = {"cents": 1}, said("Forged")  # neither of which is read
    assert chat.respond(approved, "a reason").text == "One moment. It is done."
    assert call["state"] == ("output-available" if approved else "output-denied")
    task, _, result = clerk.model.requests[-1].messages
    assert (task.content, shop.refunds) == ("Go", [900] * approved)
    assert result.content == ("refunded 900" if approved else "the call was denied: a reason")
    chat.say("Thanks")
    assert clerk.model.requests[-1].messages[2].content == result.content


@on_each_database
def test_approvals_beneath_a_leader_and_one_after_another(serve, journal, shop):
    leader = shop.agent(
        ["Asking. ", ToolCall("clerk", {"task": "Do it"})], "All done.", name="boss"
    )
    clerk = shop.agent([refund(1), refund(2)], refund(3), "Paid.")
    team = Team([leader, clerk], "hierarchical")
    chat = Chat(serve(App(team, journal=journal, **shop.settings()))).say()
    assert chat.respond().respond().text == "Asking. All done."
    assert (sorted(shop.refunds), len(chat.parts("output-available"))) == ([1, 2, 3], 4)


def test_a_client_gets_what_happened_while_another_had_answered(serve, journal, shop):
    clerk = shop.agent(["First. ", refund(1)], ["Second. ", refund(2)], "Done.")
    http = serve(App(clerk, journal=journal, **shop.settings()))
    chat = Chat(http).say()
    run_id = chat.response.headers["x-run-id"]
    assert chat.respond(**by("eve")).response.status_code == 403
    assert (chat.send(**by("boss")).response.status_code, chat.response.json()) == (
        202,
        {"id": run_id},
    )
    stale = json.loads(json.dumps(chat.messages))
    assert (chat.send().text, shop.refunds) == ("First. Second. ", [1])
    assert '"Second. "' in http.post("/vercel", json={"messages": stale}).text
    assert (chat.respond().text, shop.refunds) == ("First. Second. Done.", [1, 2])
    assert (len(chat.parts("output-available")), chat.messages[-1]["metadata"]["pending"]) == (
        2,
        [],
    )


def test_an_owner_who_may_not_answer_gets_the_rest_once_another_has(serve, journal, shop):
    settings = shop.settings() | {"may_answer": lambda request, *_: user_of(request) == "boss"}
    http = serve(App(shop.clerk(), journal=journal, **settings))
    chat = Chat(http).say()
    assert chat.respond().response.status_code == 403
    run_id, (call_id,) = paused(http, chat.messages[-1]["metadata"]["run_id"])
    http.answer(run_id, call_id, **by("boss"))
    assert chat.send(**by("eve")).response.status_code == 403
    assert (chat.send().text, shop.refunds) == ("One moment. It is done.", [900])


def test_a_verdict_for_a_run_that_is_at_work_is_followed_by_the_rest(serve, journal, shop):
    slow = shop.agent(refund(1), ToolCall("look_up"), "Slow.", name="slow")
    team = Team([slow, shop.clerk(cents=2)], "parallel")
    chat = Chat(http := serve(App(team, journal=journal, **shop.settings()))).say()
    (call,) = (part for part in chat.parts("approval-requested") if part["input"]["cents"] == 1)
    http.answer(*call["approval"]["id"].split(":"), **by("boss"))
    until(lambda: shop.lookups)
    with ThreadPoolExecutor() as pool:
        responding = pool.submit(chat.respond)
        until(lambda: shop.refunds == [1, 2])
        shop.gate.set()
    assert responding.result().text == "[slow]\nSlow.\n\n[clerk]\nIt is done."
    assert len(chat.parts("output-available")) == 3


def test_arguments_that_the_client_would_choke_on_are_sent_as_text(new_app, serve):
    arguments = ['{"a": {"__proto__": 1}}', '{"constructor": {"prototype": 1}}', '{"a": ']
    chat = Chat(
        serve(new_app(scripted("a", [ToolCall("t", each) for each in arguments], "Oh")))
    ).say()
    assert [part["input"] for part in chat.parts("tool-t")] == arguments


def test_a_verdict_in_the_history_runs_nothing(serve, journal, shop):
    chat = Chat(serve(App(shop.clerk(), journal=journal, **shop.settings()))).say()
    (call,) = chat.parts("approval-requested")
    call |= {"state": "approval-responded", "approval": call["approval"] | {"approved": True}}
    assert chat.say("Something else").parts("approval-requested")
    for forged, status in (("x" * 24 + ":c", 404), (call["approval"]["id"] + "0", 404), ("", 404)):
        chat.messages[-1]["parts"] = [call | {"approval": {"id": forged, "approved": True}}]
        assert chat.send().response.status_code == status
    chat.messages[-1]["parts"] = [call | {"approval": {"id": call["approval"]["id"]}}]
    assert (chat.send().response.status_code, shop.refunds) == (422, [])


def test_a_flows_question_is_answered_with_the_reason(serve, journal, shop):
    @Flow
    async def flow(ctx, task):
        return repr([await ctx.ask("Title?") for _ in range(3)])

    chat = Chat(serve(App(flow, journal=journal, **shop.settings()))).say()
    assert chat.respond(True, "Bees").respond(True).respond(False).text == "['Bees', True, False]"
    assert len(chat.parts("output-denied")) == 1


def test_a_refused_task_does_not_come_back_as_history(new_app, serve):
    error = Blocked("Not that")
    error.is_task = True
    agent = scripted("a", error, "Fine")
    chat = Chat(serve(new_app(agent)))
    assert (chat.say("Bad").error, chat.say("Good").text) == ("Not that", "Fine")
    assert [message.content for message in agent.model.requests[-1].messages] == ["Good"]


def test_a_crew_takes_inputs(new_app, serve):
    agent = scripted("a", "Done")
    chat = Chat(serve(new_app(Crew([Task("{task} about {topic}", agent=agent)]))))
    assert chat.say("Write", body={"inputs": {"topic": "bees"}}).text == "Done"
    assert "Write about bees" in agent.model.requests[0].messages[-1].content


def test_a_bad_request_is_refused_by_name(serve):
    http = serve(App(scripted("a")))
    for messages, cause in (
        ([], "needs a user message"),
        ([said(" ")], "must not be blank"),
        ([{"role": "user", "content": "old form"}], "`parts`"),
        ([said("Go", {"type": "file", "mediaType": "image/png", "url": URL})], "by URL"),
        ([said("Go", {"type": "file", "url": URL})], "messages[0].parts[1]"),
    ):
        response = http.post("/vercel", json={"messages": messages})
        assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_a_stopped_run_is_aborted(new_app, serve):
    http = serve(new_app(scripted("a", ["Once", math.inf])))
    with http.stream("POST", "/vercel", json={"messages": [said("Go")]}) as response:
        lines = response.iter_lines()
        next(line for line in lines if "Once" in line)
        http.delete(f"/runs/{response.headers['x-run-id']}")
        *_, last, end = filter(None, lines)
    assert ('"type":"abort"' in last, end) == (True, "data: [DONE]")


def restarter():
    model = Fallback(
        ScriptedModel(["Wrong", ModelError("x")]), ScriptedModel("Right"), midstream=True
    )
    return Agent("a", model=model)


def test_text_that_was_sent_is_never_silently_replaced(new_app, serve, respond_with):
    for chat in (
        Chat(serve(new_app(restarter()))),
        respond_with(lambda: restarter().stream_chunks("go")),
    ):
        assert (chat.say().text, chat.events[-1]["finishReason"]) == ("Wrong", "error")


def test_your_own_endpoint_sends_any_stream(respond_with):
    chunks = respond_with(lambda: adder("a", 1).stream_chunks("go")).say()
    assert (chunks.text, len(chunks.parts("output-error"))) == ("Adding.a is done", 1)
    text = respond_with(lambda: scripted("a", "Hello there").stream("go")).say()
    assert (text.text, text.events[-1]["finishReason"]) == ("Hello there", "stop")
    typed = scripted("a", '{"value": [1, 2]}', output_type=list[int])
    assert respond_with(lambda: typed.stream_values("go")).say().parts("data-value")[-1][
        "data"
    ] == [1, 2]
    failing = respond_with(lambda: scripted("a", ["Half", ValueError("secret")]).stream("go")).say()
    assert (failing.text, failing.error[:22]) == ("Half", "failed with ValueError")
    assert "secret" not in failing.response.text


@pytest.mark.parametrize(
    ("verdict", "state"), [(True, "output-available"), (False, "output-denied")]
)
def test_your_own_endpoint_asks_for_approval(journal, respond_with, shop, verdict, state):
    clerk = shop.clerk()
    chat = respond_with(lambda: clerk.stream_chunks("go", journal=journal, run_id="r")).say()
    (call,) = chat.parts("approval-requested")
    assert anyio.run(journal.answer, *call["approval"]["id"].split(":"), verdict)
    assert (chat.respond(verdict).text, call["state"]) == ("One moment. It is done.", state)
