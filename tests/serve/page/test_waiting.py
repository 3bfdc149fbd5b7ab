"""Approvals, and a Flow's questions."""

import math
from pathlib import Path

import anyio
import pytest
from playwright.sync_api import expect

from meshflow import Agent, Approve, Flow, Team, ToolCall, tool
from meshflow.serve import App
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.servers import command
from tests.serve.shop import refund
from tests.serve.studio import Studio, order
from tests.serve.test_ag_ui import Thinker
from tests.support.background import Chief, start
from tests.support.fakes import scripted
from tests.support.ports import free_port
from tests.support.steering import until

pytestmark = in_chromium

WAITING = "Waiting for you"


def test_a_waiting_call_survives_a_reload_and_is_approved_in_one_click(visit, shop, server):
    async def ponder(ctx):
        await anyio.sleep(0.3)
        return ""

    clerk = shop.clerk()
    thinker = Agent("thinker", model=Thinker(), instructions=ponder)
    console = visit(App(Team([thinker, clerk]), **shop.settings()), server)
    console.send("Refund me", until=WAITING)
    expect(console.card("clerk").locator("> header .status")).to_have_text("Paused")
    took = console.row("thinker").get_by_role("cell").nth(1).text_content()
    console.page.reload()
    expect(console.question("clerk wants to run refund").locator("dd")).to_have_text("900")
    assert shop.refunds == []
    console.button("Approve").click()
    console.wait_for("Completed")
    expect(console.answers).to_have_text("It is done.")
    assert shop.refunds == [900]

    # The replay has neither the reasoning nor the times.
    console.page.reload()
    expect(console.card("thinker").locator(".reasoning")).to_have_text("Let me see.")
    expect(console.row("thinker").get_by_role("cell").nth(1)).to_have_text(took)
    expect(console.card("clerk").locator(".text")).to_have_text("One moment.")
    console.send("Thanks", until=WAITING)
    assert seen_by(clerk)[:4] == ["Refund me", "One moment. ", "refunded 900", "It is done."]


def test_each_of_several_calls_gets_its_own_verdict(visit, shop):
    clerk = shop.agent([refund(2**53 + 1), refund(2), refund(3)], "Done")
    console = visit(App(clerk, **shop.settings()))
    console.send(until=WAITING)
    questions = console.page.locator(".question:not([inert])")
    expect(questions.locator("dd")).to_have_text(["9007199254740993", "2", "3"])
    questions.last.get_by_label("Reason").fill("Too little")
    questions.first.get_by_role("button", name="Approve").dblclick(delay=300)
    expect(console.card("clerk").locator(".outcome").first).to_contain_text("refunded")
    expect(questions).to_have_count(2)
    questions.last.get_by_label("Reason").press("Enter")
    expect(questions).to_have_count(1)
    questions.get_by_role("button", name="Deny").click()
    console.wait_for("Completed")
    assert seen_by(clerk)[-2:] == ["the call was denied", "the call was denied: Too little"]
    assert shop.refunds == [2**53 + 1]
    expect(console.turns.locator(".call .status")).to_have_text(["Approved", "Denied", "Denied"])


def test_a_call_that_waits_while_others_work_is_not_lost_and_is_asked_once(visit, shop):
    slow = tool(shop.look_up, name="slow", needs_approval=True)
    clerk = shop.agent(ToolCall("slow"), "Done", tools=[slow])
    team = Team([clerk, scripted("talker", ["Still here", math.inf])], "parallel")
    console = visit(App(team, **shop.settings()))
    console.page.route("**/runs/*", lambda route: route.fulfill(status=503), times=1)
    console.send(until=WAITING)
    console.page.reload()
    console.button("Approve").click()
    console.until(lambda: shop.lookups)
    with console.page.expect_response(
        lambda response: "/runs/" in response.url and "events" not in response.url
    ):
        console.page.reload()
    expect(console.card("clerk").locator(".call .status")).to_have_text("Running")
    expect(console.button("Approve")).to_have_count(0)
    expect(console.card("talker").locator(".text")).to_have_text("Still here")


def test_a_flows_question_has_a_box_for_text_or_json(visit, shop):
    @Flow
    async def review(ctx, task):
        return repr([await ctx.ask("Which title?"), await ctx.ask({"pick": [1, 2]})])

    console = visit(App(review, **shop.settings()))
    console.send(until=WAITING)
    question = console.question("review asks")
    expect(question).to_contain_text("Which title?")
    question.get_by_label("Your answer").fill(" 1984 ")
    question.get_by_label("Your answer").press("Control+Enter")
    expect(question).to_contain_text("pick")
    question.get_by_label("Send as JSON").check()
    question.get_by_label("Your answer").fill("{")
    console.button("Answer").click()
    expect(question.get_by_role("alert")).to_contain_text("JSON")
    question.get_by_label("Your answer").fill("9007199254740993")
    console.button("Answer").click()
    expect(console.answers).to_have_text("['1984', 9007199254740993]")


def test_a_refused_answer_leaves_the_call_waiting_and_stop_withdraws_it(visit, shop):
    console = visit(App(shop.clerk(), may_answer=lambda request, *_: request.method == "GET"))
    console.send(until=WAITING)
    console.button("Approve").click()
    expect(console.question("refund")).to_contain_text("you may not answer this call")
    expect(console.card("clerk").locator("> header .status")).to_have_text("Paused")
    used = console.row("clerk").get_by_role("cell").nth(2).text_content()
    console.button("Stop").click()
    console.wait_for("Stopped")
    expect(console.card("clerk").locator(".status")).to_have_text(["Stopped", "Stopped"])
    expect(console.row("clerk").get_by_role("cell").nth(2)).to_have_text(used)
    expect(console.question("refund")).to_have_count(0)
    expect(console.card("clerk").locator(".text")).to_have_text("One moment.")
    assert shop.refunds == []


@pytest.mark.parametrize("has_journal", [False, True])
def test_a_server_that_takes_no_answers_names_the_flag(visit, shop, journal, has_journal):
    console = visit(App(shop.clerk(), journal=journal if has_journal else None))
    console.send(until="Waiting for someone else" if has_journal else "Failed")
    expect(console.turns.locator(".reply")).to_contain_text("--approvals")
    expect(console.button("Approve")).to_have_count(0)


def test_a_waiting_call_outlives_its_server(visit, tmp_path, stack):
    port = str(free_port())
    flags = "--port", port, "--journal", "runs.db", "--approvals"
    setup = "import team, tests.serve.shop as s; team.agent = s.Shop().clerk()"
    root = str(Path(__file__).parents[3])
    with command(tmp_path, *flags, setup=setup, PYTHONPATH=root) as first:
        first.client()
        console = visit(f"http://127.0.0.1:{port}")
        console.send(until=WAITING)
        expect(console.card("clerk").locator("> header .status")).to_have_text("Paused")
    console.wait_for("Reconnecting")
    console.button("Approve").click()
    expect(console.question("refund")).to_contain_text("cannot be reached")
    stack.enter_context(command(tmp_path, *flags, setup=setup, PYTHONPATH=root)).client()
    console.button("Approve").click()
    console.wait_for("Completed")
    expect(console.answers).to_have_text("It is done.")


def test_a_verdict_that_comes_too_late_says_so(visit, shop):
    first = visit(App(shop.clerk(), **shop.settings()))
    first.send(until=WAITING)
    second, held = first.new_tab(), []
    second.page.route("**/answers", lambda route: held.append(route))
    second.button("Deny").click()
    first.button("Approve").click()
    second.wait_for("Completed")
    held[0].continue_()
    expect(second.notices).to_contain_text("Your answer to refund came too late")


def test_a_slow_verdict_takes_no_focus_and_a_long_call_keeps_its_name_in_view(visit, shop):
    write = tool(lambda text: "", name="write", needs_approval=True, parameters={"type": "object"})
    clerk = shop.agent([refund(1), ToolCall("write", {"text": "A line.\n" * 150})], tools=[write])
    console, held = visit(App(clerk, **shop.settings())), []
    console.page.route("**/answers", lambda route: held.append(route))
    console.send(until=WAITING)
    expect(console.page).to_have_title("Waiting for you · Go · clerk · meshflow")
    console.question("refund").get_by_label("Reason").press("Enter")
    reason = console.question("write").get_by_label("Reason")
    reason.fill("Too long")
    console.until(lambda: held)
    held[0].continue_()
    expect(console.question("refund")).to_have_attribute("inert", "")
    expect(reason).to_be_focused()
    expect(console.question("write").locator("dt")).to_contain_text("1,200 characters")
    expect(console.question("write")).to_be_in_viewport(ratio=1)


def test_helpers_keep_their_places_through_an_approval(visit, shop):
    helpers = [shop.clerk("x"), shop.agent("At once", name="y"), shop.clerk("z")]
    lead = shop.agent(
        [ToolCall(name, {"task": "Go"}) for name in "xyz"], "Done", name="lead", tools=helpers
    )
    console = visit(App(lead, **shop.settings()))
    console.send(until=WAITING)
    for name in "xz":
        console.question(f"{name} wants").get_by_role("button", name="Approve").click()
    console.wait_for("Completed")
    expect(console.card("lead").get_by_role("article").get_by_role("heading")).to_have_text(
        [*"xyz"]
    )


@pytest.mark.parametrize("ending", ["Stopped", "Failed"])
def test_trying_again_knows_of_the_refund_that_was_made(visit, shop, ending):
    then = math.inf if ending == "Stopped" else ValueError()
    clerk = scripted("clerk", refund(900), then, "Done.", tools=shop.clerk().tools)
    console = visit(App(Team([clerk, scripted("writer", "Sent.")]), **shop.settings()))
    console.send("Refund me", until=WAITING)
    console.button("Approve").click()
    console.until(lambda: len(clerk.model.requests) == 2)
    if ending == "Stopped":
        console.button("Stop").click()
    console.wait_for(ending)
    console.button("Try again").click()
    expect(console.dialog).to_contain_text("have called refund")
    console.confirm("Try again")
    expect(console.answers.last).to_have_text("Sent.")
    assert any("refunded 900" in text for text in seen_by(clerk)) and shop.refunds == [900]


def test_a_tool_on_the_client_gets_its_result_from_the_box_with_no_may_answer(visit):
    with (studio := Studio()).server:
        console = visit(App(studio.agent()))
        console.send(order("locate", precise=True), until=WAITING)
        question = console.question("artist waits for the result of locate")
        expect(question.locator("dd")).to_have_text("true")
        question.get_by_label("Your answer").fill("Oslo")
        console.button("Answer").click()
        console.wait_for("Completed")
        expect(console.answers).to_have_text("Got Oslo")


def test_the_reply_that_waited_for_a_background_call_is_not_part_of_the_answer(visit):
    async def work():
        await until(lambda: len(model.requests) == 2)

    model = Chief([start("work")])
    console = visit(App(Agent("chief", model=model, tools=[tool(work, background=True)])))
    console.send(until="Completed")
    expect(console.answers).to_have_text("Got 1.")
    expect(console.card("chief").locator(".text")).to_have_text("Got 0.")


def test_a_call_that_somebody_has_edited_shows_the_arguments_with_which_it_ran(visit):
    async def approve(call):
        return Approve({"cents": 50})

    with (studio := Studio()).server:
        settings = {"prepare": lambda _: {"approve": approve}, "prepare_resume": lambda *_: {}}
        console = visit(App(studio.agent(), **settings))
        console.send(order("refund", cents=9000), until="Completed")
        expect(console.turns.locator(".call .arguments")).to_have_text('{"cents": 50}')
