"""The inbox, in which somebody answers the calls of other people's runs."""

import itertools

import pytest
from playwright.sync_api import expect

from meshflow import Agent, Flow, ToolCall, tool
from meshflow.serve import App
from tests.serve.desk import EVERYTHING, desk_app
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.page.test_appearance import MARKUP
from tests.serve.peers import balancer
from tests.serve.servers import until
from tests.serve.shop import Play, refund, user_of

pytestmark = in_chromium

UNDECIDED = "Waiting for someone else"


def only_the_boss(request, owner, call):
    return user_of(request) == "boss"


def as_user(visit, url, user):
    return visit(url.rstrip("/"), extra_http_headers={"x-user": user})


def test_a_manager_approves_denies_and_edits_and_the_customers_follow(visit, journal):
    paid = []

    @tool(needs_approval=True, editable=True)
    def pay(cents: int, note: str, account: int) -> str:
        paid.append((cents, note, account))
        return "paid"

    call = ToolCall("pay", {"cents": 900, "note": "a\r\nb", "account": 2**53 + 1})
    clerk = Agent("clerk", model=Play(call, "Done."), tools=[pay])
    ann = visit(desk_app(clerk, journal=journal, may_answer=only_the_boss))
    bob, boss = (as_user(visit, ann.url, user) for user in (MARKUP, "boss"))
    ann.send("Pay Ann", until=UNDECIDED)
    expect(ann.question("pay")).to_contain_text("Someone else must decide")
    expect(ann.button("Approve")).to_have_count(0)
    expect(ann.listed).to_contain_text("Waiting")
    bob.send(MARKUP, until=UNDECIDED)
    expect(boss.inbox).to_have_text("Inbox 2")
    expect(ann.inbox).to_have_text("Inbox")
    boss.inbox.click()
    boss.page.reload()
    items = boss.page.locator("#calls > li")
    expect(items.locator(".about")).to_contain_text(["annasked just now", MARKUP])
    expect(items.locator(".task")).to_have_text(["Pay Ann", MARKUP])

    items.last.get_by_label("Reason").fill("Too much")
    items.first.get_by_role("button", name="Edit arguments").click()
    for typed, told in [("6oo", '"cents" must be JSON'), ('"six"', "cents"), ("600", None)]:
        items.first.get_by_label("cents").fill(typed)
        boss.button("Approve as edited").click()
        if told:
            expect(items.first.get_by_role("alert")).to_contain_text(told)
    expect(ann.answers).to_have_text("Done.")
    expect(ann.turns.locator(".call .arguments")).to_contain_text('"cents": 600')
    items.last.get_by_label("Reason").press("Enter")
    expect(boss.page.locator("#inbox")).to_contain_text("No call waits for you.")
    expect(bob.turns.first.locator(".reply .status")).to_have_text("Completed")
    assert "the call was denied: Too much" in seen_by(clerk)
    assert paid == [(600, "a\r\nb", 2**53 + 1)]


def test_ones_own_question_leads_to_its_conversation_and_a_late_answer_says_so(visit, journal):
    @Flow
    async def review(ctx, task):
        return await ctx.ask("Which title?")

    console, held = visit(desk_app(review, journal=journal)), []
    console.send("Write", until="Waiting for you")
    other = console.new_tab("#inbox")
    other.page.route("**/answers", lambda route: held.append(route))
    other.page.get_by_label("Your answer").fill("Late")
    other.button("Answer").click()
    console.inbox.click()
    console.page.get_by_role("link", name="Open the conversation").click()
    console.turns.get_by_label("Your answer").fill("1984")
    console.button("Answer").click()
    expect(console.answers).to_have_text("1984")
    held[0].continue_()
    expect(other.page.locator("#inbox")).to_contain_text("came too late")


def test_a_paused_turn_frees_its_thread_and_can_be_answered_later(visit, store, journal):
    console = visit(desk_app(store.agent(), journal=journal, enable=["threads"]), "uvicorn")
    for order in range(7):  # more than the browser has connections
        console.send(f"refund {order}", until="Waiting for you")
    console.send("thanks")
    console.page.reload()
    expect(console.inbox).to_have_text("Inbox 7")
    console.button("Go to the waiting call").click()
    expect(first := console.turns.first.get_by_role("form")).to_be_focused()
    console.inbox.click()
    expect(console.box).to_be_hidden()
    console.page.go_back()
    expect(console.box).to_be_visible()
    expect(first).to_be_in_viewport()
    console.turns.nth(6).get_by_role("button", name="Approve").click()
    console.until(lambda: store.effects)
    console.turns.nth(5).get_by_role("button", name="Cancel").click()
    statuses = ["Waiting for you"] * 5 + ["Stopped", "Completed", "Completed"]
    expect(console.turns.locator(".reply .status")).to_have_text(statuses)
    assert store.effects == ["refund 6"]


def test_a_call_that_another_has_answered_keeps_its_place(visit, serve, store, journal):
    http = serve(desk_app(store.agent(), journal=journal))
    runs = [http.once(http.start(f"refund {order}"), "paused") for order in range(3)]
    boss = as_user(visit, str(http.base_url), "boss")
    boss.inbox.click()
    expect(boss.page.get_by_role("heading", name="Calls that wait")).to_be_focused()
    expect(boss.button("Approve")).to_have_count(3)
    aim = boss.button("Approve").nth(1).bounding_box()
    http.answer(runs[0]["id"], runs[0]["pending"][0]["call_id"], False)
    expect(boss.inbox).to_have_text("Inbox 2")
    boss.page.mouse.click(aim["x"] + 5, aim["y"] + 5)
    expect(boss.page.locator("#calls > li:not(:has([inert])) .task")).to_have_text(["refund 2"])
    assert until(lambda: store.effects) == ["refund 1"]


@pytest.mark.parametrize(("place", "height"), [("#calls", 1200), (".turn", 1200), (".turn", 500)])
def test_a_slow_reply_moves_no_other_call_under_the_pointer(visit, shop, place, height):
    clerk = shop.agent([refund(cents) for cents in (1, 2, 3, 4)], "Done.")
    console = visit(App(clerk, **shop.settings()), viewport={"width": 1280, "height": height})
    console.send(until="Waiting for you")
    if place == "#calls":
        console.inbox.click()
    forms, held = console.page.locator(f"{place} .question"), []
    expect(forms).to_have_count(4)
    console.page.route("**/answers", lambda route: held.append(route), times=1)
    forms.first.get_by_role("button", name="Approve").click()
    console.until(lambda: held)
    forms.filter(has_text="3").get_by_role("button", name="Approve").hover()
    held[0].continue_()
    expect(console.page.locator(f"{place} .question:not([inert])")).to_have_count(3)
    console.page.mouse.down()
    console.page.mouse.up()
    console.until(lambda: len(shop.refunds) == 2)
    assert sorted(shop.refunds) == [1, 3]


def test_the_keyboard_goes_on_from_an_answered_call_to_the_next(visit, shop):
    console = visit(App(shop.agent([refund(1), refund(2), refund(3)], "Done."), **shop.settings()))
    console.send(until="Waiting for you")
    forms = console.turns.locator(".question")
    forms.first.get_by_label("Reason").press("Enter")
    expect(forms.nth(1)).to_be_focused()
    console.inbox.click()
    expect(reasons := console.page.locator("#calls").get_by_label("Reason")).to_have_count(2)
    reasons.first.press("Enter")
    expect(console.page.get_by_role("heading", name="Calls that wait")).to_be_focused()


def test_without_owners_the_inbox_names_the_flag(visit, shop):
    console = visit(App(shop.clerk(), may_answer=lambda *_: True))
    console.inbox.click()
    expect(console.page.locator("#inbox")).to_contain_text("--owner")


@pytest.mark.parametrize(("where", "anyio_backend"), [("postgres", "trio")])
def test_two_replicas_take_the_requests_in_turn(visit, cluster, store, where, anyio_backend):
    replicas = cluster.serve(
        store.agent(), answers=["boss"], enable=EVERYTHING, debug=True
    ).replicas
    counts = itertools.count()
    ann = visit(balancer(lambda: replicas[next(counts) % 2].base_url), "uvicorn")
    boss = as_user(visit, ann.url, "boss")
    ann.send("hold, and refund 7", until="Running")
    ann.submit("no, refund 8")
    expect(ann.turns.locator(".sent")).to_contain_text("Not read yet")
    store.is_open = True
    ann.wait_for(UNDECIDED)
    boss.inbox.click()
    expect(boss.page.locator(".task")).to_have_text(["hold, and refund 7", "Then: no, refund 8"])
    expect(boss.question("refund").locator("dd")).to_have_text("8")
    boss.button("Approve").click()
    ann.wait_for("Completed")
    again = as_user(visit, ann.url, "ann")
    again.open("refund 7")
    expect(again.card("clerk").locator(".outcome").last).to_have_text("refunded 8")
    again.button("Regenerate").click()
    again.confirm("Regenerate")
    expect(ann.answers).to_have_text(["So: I have."])
    again.ask_to("Delete", "hold, and refund 7")
    again.confirm("Delete")
    expect(ann.turns).to_have_count(0)
    assert store.effects == ["refund 8"]
