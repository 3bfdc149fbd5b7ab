"""The list of conversations, whether the server keeps them or the browser."""

import json
import math
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from meshflow import Crew, Task, Team
from meshflow.serve import App
from tests.serve.desk import desk_app
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.page.test_appearance import MARKUP
from tests.serve.servers import until
from tests.support.fakes import echo, scripted

pytestmark = in_chromium

FORMATS = Path(__file__).parents[2] / "formats"


def one_after_another(apps):
    """An app that passes each request to the first of `apps`, as if a port had changed hands."""

    async def current(scope, receive, send):
        await apps[0](scope, receive, send)

    @asynccontextmanager
    async def lifespan(_):
        async with apps[0].lifespan(), apps[1].lifespan():
            yield

    return Starlette(routes=[Mount("", current)], lifespan=lifespan)


@pytest.mark.parametrize("keeper", ["browser", "server", "server that lists none"])
def test_conversations_stay_in_a_list_until_they_are_deleted(visit, store, journal, keeper):
    options = {"journal": journal, "enable": ["threads"]} if keeper != "browser" else {}
    app = (desk_app if keeper == "server" else App)(store.agent(), **options)
    console = visit(app)
    console.send(MARKUP)
    first = console.address
    console.new()
    console.send("hold on", until="Running")
    console.new()
    expect(console.titles).to_have_text(["hold on", MARKUP])
    expect(console.listed.first).to_contain_text("At work just now")
    store.is_open = True
    expect(console.listed.first).not_to_contain_text("At work")
    console.page.go_back()
    expect(console.answers).to_have_text("So: hold on")

    other = console.new_tab(first)
    other.send("more")
    assert store.model.requests[-1][0].content == MARKUP
    other.ask_to("Rename", MARKUP)
    other.page.get_by_label("Title").fill("  My   order ")
    other.page.keyboard.press("Enter")
    expect(console.titles).to_have_text(["My order", "hold on"])

    console.ask_to("Delete", "My order")
    console.confirm("Cancel")
    console.page.reload()
    console.ask_to("Delete", "My order")
    console.confirm("Delete")
    expect(other.titles).to_have_text(["hold on"])
    expect(other.turns).to_have_count(0)
    assert "So: hold on" in console.answers.text_content() and "onerror" not in repr(
        console.all_stored()
    )
    expect(console.new_tab(first).problem).to_contain_text("no such conversation")


def test_a_thread_opens_whole_in_another_browser_and_follows_it(visit, store, journal):
    app = desk_app(Team([store.agent(), scripted("writer", *["**Sent.**"] * 3)]), journal=journal)
    first = visit(app)
    first.attach("order.txt", b"7")
    first.send("ship 7")
    second = visit(first.url.rstrip("/"))
    second.open("ship 7")
    expect(second.answers.locator("strong")).to_have_text("Sent.")
    expect(second.turns.locator(".message")).to_contain_text("order.txt")
    expect(second.card("clerk").locator(".outcome")).to_have_text("shipped 7")
    expect(second.timeline.get_by_role("rowheader")).to_have_text(["clerk", "ship", "writer"])
    first.send("hold", until="Running")
    expect(second.turns).to_have_count(2)
    expect(second.card("clerk").locator(".text")).to_have_text("So: ")
    second.button("Stop").click()
    first.wait_for("Stopped")
    assert first.stored() == [] and store.effects == ["ship 7"]


def test_a_turn_whose_run_has_expired_keeps_its_answer_and_its_calls(visit, store, journal):
    console = visit(desk_app(store.agent(), journal=journal))
    console.send("ship *7*")
    console.send("ship 7")
    gone = {"status": 404, "json": {"detail": "there is no such run"}}
    console.page.route("**/runs/**", lambda route: route.fulfill(**gone))
    console.page.reload()
    expect(console.answers.first.locator("em")).to_have_text("7")
    expect(console.card("clerk").locator(".outcome")).to_have_text("shipped 7")
    expect(console.turns.last).to_contain_text("The run has expired")
    console.wait_for("Completed")


def test_a_thread_of_another_client_has_an_address_whatever_its_id(visit, serve, store, journal):
    http = serve(desk_app(store.agent(), journal=journal))
    threads = ["..", "a/b?c#d %2F é"]
    for thread in threads:
        http.post("/runs", json={"task": f"in {thread}", "thread": thread})
    console = visit(str(http.base_url))
    for thread in threads:
        console.open(f"in {thread}")
        console.page.reload()
        expect(console.answers).to_have_text([f"So: in {thread}"])


def test_a_crew_without_a_task_has_a_thread_for_each_run(visit, journal):
    student = scripted("a", "One", "Two", "Three")
    console = visit(desk_app(Crew([Task("Study {topic}", agent=student)]), journal=journal))
    for topic, answer in [("tides", "One"), ("winds", "Two")]:
        console.page.get_by_label("topic").fill(topic)
        console.button("Run").click()
        expect(console.answers).to_have_text([answer])
    console.page.go_back()
    expect(console.turns.locator(".message dd")).to_have_text("tides")
    console.button("Regenerate").click()
    expect(console.answers).to_have_text(["Three"])
    assert [seen_by(student, n) for n in range(3)] == [
        [f"Study {topic}"] for topic in ("tides", "winds", "tides")
    ]


def test_another_project_on_the_same_port_does_not_go_on_unasked(visit, store):
    theirs = scripted("assistant", "Fine")
    apps = [App(store.agent("assistant")), App(theirs)]
    console = visit(one_after_another(apps))
    console.send("Private")
    apps.pop(0)
    console.submit("Hello")
    expect(console.problem).to_contain_text("Another project")
    console.page.reload()
    console.button("Send").click()
    console.wait_for("Not started")
    assert theirs.model.requests == []
    console.button("Go on with it").click()
    console.send("Hello")
    assert seen_by(theirs) == ["Private", "So: Private", "Hello"]


def test_what_the_browser_has_stays_readable_once_the_server_has_threads(visit, journal):
    apps = [App(echo("a")), App(echo("a"), journal=journal, enable=["threads"])]
    console = visit(one_after_another(apps))
    console.send("Before")
    apps.pop(0)
    console.submit("After")
    expect(console.page.locator("#obstacle")).to_contain_text("cannot go on with this one")
    expect(console.answers).to_have_text(["Before"])
    expect(console.box).to_have_value("After")
    console.new()
    console.send("After")
    expect(console.titles).to_have_text(["After", "Before"])


def test_stored_conversations_of_format_1_open_whole(visit):
    console = visit(
        App(Team([echo("planner"), writer := scripted("writer", "Again")], name="team"))
    )
    names = ("page-1.json", "page-1-conversations.json")
    console.store(
        [pair for name in names for pair in json.loads((FORMATS / name).read_text("utf-8"))]
    )
    expect(console.titles).to_have_text(["Renamed", "Add these"])
    console.open("Renamed")
    expect(console.turns.locator(".message p")).to_have_text(["Edited", "And this"])
    expect(console.answers).to_have_text("Second")
    console.button("Go on with it").click()
    console.send("More")
    note, *said = seen_by(writer)
    assert "called add" in note and said[0] == "Edited" and "Second" in said


def test_a_long_thread_fetches_only_the_work_that_is_near_the_view(visit, serve, journal):
    http = serve(desk_app(echo("a"), journal=journal))
    for number in range(60):
        http.post("/runs", json={"task": f"*Turn {number}*", "thread": "long"})
    for number in range(9):
        http.post("/runs", json={"task": f"Other {number}", "thread": str(number)})
    console, fetched = visit(str(http.base_url)), []
    console.page.on("request", lambda sent: fetched.append(sent.url))
    console.page.get_by_label("Find a conversation").fill(" TURN ")
    expect(console.titles).to_have_text(["*Turn 0*"])
    console.open("Turn 0")
    expect(console.turns).to_have_count(60)
    expect(console.turns.last.locator("em")).to_be_in_viewport()
    assert sum(url.endswith("/events") for url in fetched) < 20
    console.page.locator("#scroller").evaluate("main => main.scrollTop = 0")
    expect(console.turns.first.locator("em")).to_be_in_viewport()
    expect(console.turns.first.locator("summary")).to_contain_text("1 agent")


def test_the_list_takes_only_the_keyboard_and_is_a_drawer_on_a_phone(visit):
    console = visit(App(echo("a")), viewport={"width": 320, "height": 568})
    keyboard, menu = console.page.keyboard, console.button("Conversations")
    for task in ("One", "Two"):
        console.new()
        console.send(task)
    expect(console.listed).to_have_count(0)
    menu.focus()
    for key in ("Enter", "Tab", "ArrowDown", "Enter"):
        keyboard.press(key)
    expect(console.answers).to_have_text("One")
    expect(menu).to_be_focused()
    for key in ("Enter", "Tab", "Tab", "Tab"):
        keyboard.press(key)
    expect(console.button("Delete One")).to_be_focused()
    keyboard.press("Enter")
    expect(console.button("Cancel")).to_be_focused()
    expect(console.dialog).to_be_in_viewport(ratio=1)
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(console.titles).to_have_text(["Two"])
    expect(console.box).to_be_focused()
    expect(console.problem).to_be_hidden()


def test_runs_in_other_conversations_leave_connections_for_stop(visit, shop):
    settings = {"prepare": lambda request: {"on_end": shop.on_end}}
    console = visit(App(scripted("a", *[["Hm", math.inf]] * 5), **settings), "uvicorn")
    for number in range(4):
        console.send(f"Run {number}", until="Running")
        console.new()
    console.submit("One too many")
    expect(console.problem).to_contain_text("4 other conversations are at work")
    console.ask_to("Delete", "Run 0")
    console.confirm("Delete")
    console.send("One too many", until="Running")
    assert [result.status for result in until(lambda: shop.ended)] == ["cancelled"]


def test_a_stop_is_asked_for_until_it_is_heard_wherever_the_reader_goes(visit, store, journal):
    console = visit(desk_app(store.agent(), journal=journal))
    console.send("hold, and ship 3", until="Running")
    console.page.route("**/runs/*", lambda route: route.abort())
    with console.page.expect_request(lambda sent: sent.method == "DELETE"):
        console.button("Stop").click()
    console.new()
    console.page.reload()
    expect(console.listed).to_contain_text("At work")
    console.page.unroute("**/runs/*")
    expect(console.listed).not_to_contain_text("At work")
    console.open("ship 3")
    console.wait_for("Stopped")
    assert console.all_stored() == []


def test_the_browser_stores_the_end_of_a_run_that_is_out_of_view(visit, store, journal):
    console = visit(App(store.agent(), journal=journal))
    console.send("hold, and ship 3", until="Running")
    console.new()
    store.is_open = True
    console.until(lambda: console.stored()[0][1]["hasEnded"])
    assert "shipped 3" in repr(console.stored())


def test_a_message_does_not_begin_a_deleted_thread_anew(visit, serve, store, journal):
    http = serve(desk_app(store.agent(), journal=journal))
    console, held = visit(str(http.base_url)), []
    console.send("One")
    # No new poll tells of the deletion. One may be under way, so the message is submitted first.
    console.page.route("**/threads?*", lambda route: route.abort())
    console.page.route("**/node", lambda route: held.append(route), times=1)
    console.submit("Two")
    console.until(lambda: held)
    http.delete(f"/threads/{console.address.removeprefix('#thread/')}")
    held[0].continue_()
    expect(console.turns).to_have_count(0)
    expect(console.problem).to_contain_text("conversation")
    expect(console.box).to_have_value("Two")
    assert len(store.model.requests) == 1
