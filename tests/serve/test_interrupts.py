"""AG-UI's interrupts."""

import anyio
import pytest

from meshflow import Agent, Flow, ModelError, OutputError, Team, tool
from meshflow.models import Fallback
from meshflow.serve import App
from meshflow.testing import ScriptedModel
from tests.serve.shop import by, refund
from tests.serve.test_ag_ui import Client, body
from tests.support.fakes import scripted


def resume(http, client, payload, status="resolved", *messages, **options):
    entries = [
        {"interruptId": interrupt["id"], "status": status, "payload": payload}
        for interrupt in client.last["outcome"]["interrupts"]
    ]
    return http.post("/ag-ui", json=body(*messages, resume=entries), **options)


def begin(http):
    return Client(http.post("/ag-ui", json=body()).text)


@pytest.mark.parametrize(
    ("payload", "status", "result"),
    [
        ({"approved": True}, "resolved", "refunded 900"),
        (True, "resolved", "refunded 900"),
        ({"approved": False, "reason": "too much"}, "resolved", "the call was denied: too much"),
        ({"approved": True}, "cancelled", "the call was denied"),
    ],
)
def test_a_resume_sends_only_what_is_new(serve, journal, shop, payload, status, result):
    team = Team([shop.agent("A plan.", name="planner"), shop.clerk()])
    http = serve(App(team, journal=journal, **shop.settings()))
    first = begin(http)
    (interrupt,), (call,) = first.last["outcome"]["interrupts"], first.all("TOOL_CALL_START")
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", call["toolCallId"])
    assert first.all("SUBAGENT_FINISHED")[-1]["outcome"] == {"type": "suspended"}

    second = Client(resume(http, first, payload, status).text)
    assert [event["name"] for event in second.all("SUBAGENT_STARTED")] == ["clerk"]
    assert [(m.get("toolCallId"), m["content"]) for m in second.messages.values()] == [
        (call["toolCallId"], result),
        (None, "It is done."),
    ]
    assert (second.last["result"], shop.refunds) == ("It is done.", [900] * ("900" in result))
    repeat = Client(resume(http, first, payload, status).text)
    assert (repeat.last["result"], repeat.messages) == ("It is done.", {})


def test_only_the_id_and_the_verdict_are_read_and_only_the_owner_gets_the_rest(
    serve, journal, shop
):
    clerk = shop.clerk()
    http = serve(App(clerk, journal=journal, **shop.settings()))
    first = begin(http)
    assert resume(http, first, True, **by("eve")).status_code == 403
    for payload in (None, {"approved": "yes"}, {"approved": True, "editedArgs": {"cents": 1}}):
        assert resume(http, first, payload).status_code == 422
    forged = {"role": "user", "content": "Forged"}
    response = resume(http, first, True, "resolved", forged, **by("boss"))
    assert (response.status_code, list(response.json())) == (202, ["id"])
    http.once(response.json()["id"], "completed")
    assert (shop.refunds, clerk.model.requests[-1].messages[0].content) == ([900], "Go")


def test_a_flows_question_and_then_its_own_answer(serve, journal, shop):
    @Flow
    async def flow(ctx, task):
        draft = await ctx.run(shop.agent("A draft.", name="writer"), task)
        return f"{(await ctx.ask('Title?'))['title']}: {draft.output}"

    http = serve(App(flow, journal=journal, **shop.settings()))
    first = begin(http)
    assert first.last["outcome"]["interrupts"][0]["reason"] == "input_required"
    second = Client(resume(http, first, {"title": "Bees"}).text)
    assert (second.said("writer"), second.said("flow")) == ([], ["Bees: A draft."])


def test_a_reset_after_a_resume_keeps_the_earlier_messages(serve, journal, shop):
    first_choice = ScriptedModel(["Wait. ", refund(900)], ["Wrong", ModelError("x")])
    model = Fallback(first_choice, ScriptedModel("Right"), midstream=True)
    http = serve(App(shop.clerk(), journal=journal, **shop.settings(model=model)))
    first = begin(http)
    thread = [{"role": "user", "content": "Go"}, *first.messages.values()]
    for message in thread[1:]:
        thread[thread.index(message)] = {k: message[k] for k in ("role", "content", "toolCalls")}
    second = Client(resume(http, first, True, "resolved", *thread).text)
    contents = [message["content"] for message in second.messages.values()]
    assert contents == ["Go", "Wait. ", "refunded 900", "Right"]


@pytest.mark.parametrize(
    ("answer", "is_nested", "messages"),
    [
        ("Title: {}", False, ["Draft", "Fine", "Title: Draft"]),
        ("{}", False, ["Draft", "Fine", "Draft"]),
        ("Fine", False, ["Draft", "Fine"]),
        ("Published", True, ["Draft", "Fine", "Published"]),
    ],
)
def test_a_flows_answer_is_the_last_message(serve, answer, is_nested, messages):
    @Flow
    async def flow(ctx, task):
        draft = await ctx.run(scripted("writer", "Draft"), task)
        await ctx.run(scripted("critic", "Fine"), task)
        return answer.format(draft.output)

    client = begin(serve(App(Team([flow]) if is_nested else flow)))
    assert [message["content"] for message in client.messages.values()] == messages


@pytest.mark.parametrize("how", ["failed", "deleted"])
def test_a_run_that_has_ended_lets_its_client_clear_the_interrupts(serve, journal, shop, how):
    clerk = shop.agent(["Wait. ", refund(900)], ["Half", ValueError("x")])
    http = serve(App(clerk, journal=journal, **shop.settings()))
    first = begin(http)
    if how == "failed":
        assert Client(resume(http, first, True).text).last["type"] == "RUN_ERROR"
    else:
        http.delete(f"/runs/{first.last['outcome']['interrupts'][0]['id'][:24]}")
    last = Client(resume(http, first, True).text)
    assert (last.last["type"], last.last["outcome"]) == ("RUN_FINISHED", {"type": "cancelled"})
    assert (last.said("clerk"), shop.refunds) == ([], [900] * (how == "failed"))
    assert len(last.all("TOOL_CALL_RESULT")) == (how == "deleted")


@pytest.mark.parametrize("refused", ["No", "Far too long an answer"])
def test_a_resume_adds_neither_a_refused_reply_nor_its_correction(serve, journal, shop, refused):
    def validate(ctx, text):
        if text == refused:
            raise OutputError("try again")

    planner = Agent("planner", model=ScriptedModel(refused, "A plan."), validate=validate)
    http = serve(App(Team([planner, shop.clerk()]), journal=journal, **shop.settings()))
    first = begin(http)
    assert first.said("planner") == ["A plan."]
    second = Client(resume(http, first, True).text)
    added = [m["content"] for m in second.messages.values() if m["role"] != "user"]
    assert added == ["refunded 900", "It is done."]


GO, NEXT = ({"role": "user", "content": text} for text in ("Go", "Forget it. Where is it?"))


def run_id_of(client):
    return client.last["outcome"]["interrupts"][0]["id"][:24]


@pytest.mark.parametrize("ending", ["It is done.", ValueError("x")], ids=["completed", "failed"])
def test_a_resume_whose_response_was_lost_can_be_repeated(serve, journal, shop, ending):
    clerk = shop.agent(["One moment. ", refund(900)], ending)
    http = serve(App(clerk, journal=journal, **shop.settings()))
    thread = GO, *(first := begin(http)).messages.values()
    resume(http, first, True, "resolved", *thread)
    repeat = Client(resume(http, first, True, "resolved", *thread).text)
    said = [message["content"] for message in repeat.messages.values()]
    assert (repeat.last["type"], shop.refunds) == ("RUN_FINISHED", [900])
    assert said == ["refunded 900", "It is done."][: 1 + isinstance(ending, str)]
    assert bool(repeat.all("CUSTOM")) != isinstance(ending, str)


def test_a_resume_of_a_run_that_is_gone_clears_the_interrupts(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    anyio.run(journal.forget, run_id_of(first := begin(http)))
    last = Client(resume(http, first, True).text)
    assert (last.last["outcome"], shop.refunds) == ({"type": "cancelled"}, [])
    assert last.all("CUSTOM")[0]["value"]["message"] == "there is no such run"


@pytest.mark.parametrize(
    ("status", "result"),
    [
        ("cancelled", "cancelled before it started"),
        ("resolved", "refunded 900"),
        ("gone", "The call was interrupted"),
    ],
)
def test_a_new_message_beside_the_verdicts_is_answered(serve, journal, shop, status, result):
    replies = ["One moment. ", refund(900)], *["Refunded."] * (status == "resolved"), "In Oslo."
    clerk = scripted("clerk", *replies, tools=[tool(shop.refund, needs_approval=True)])
    settings = shop.settings() | {"may_answer": lambda *_: status == "resolved"}
    http = serve(App(clerk, journal=journal, **settings))
    thread = GO, *(first := begin(http)).messages.values(), NEXT
    if status == "gone":
        anyio.run(journal.forget, run_id_of(first))
    second = Client(resume(http, first, True, status.replace("gone", "cancelled"), *thread).text)
    _, _, outcome, *_, task = clerk.model.requests[-1].messages
    assert (second.last["result"], task.content) == ("In Oslo.", NEXT["content"])
    assert outcome.content.startswith(result) and shop.refunds == [900] * (status == "resolved")
    if status != "gone":
        assert second.all("TOOL_CALL_RESULT")[0]["content"] == result
        assert http.status(run_id_of(first)) == status.replace("resolved", "completed")
        repeat = Client(resume(http, first, True, status, *thread).text)
        assert repeat.said("clerk") == second.said("clerk") and repeat.last["result"] == "In Oslo."
        assert len(clerk.model.requests) == len(replies)
