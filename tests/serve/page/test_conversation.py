"""Turns, their history and files, and coming back to them."""

import json
import math
from pathlib import Path

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from meshflow import Blocked, Crew, Task, Team, ToolCall
from meshflow.serve import App
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.test_conversations import REASON, airline, guarded
from tests.support.fakes import echo, scripted

pytestmark = in_chromium


def test_a_follow_up_carries_the_history_through_a_reload_until_new(visit):
    tutor = scripted("tutor", "One", "Two", "Three", "Four")
    app = App(tutor)
    mounted = Starlette(routes=[Mount("/team", app)], lifespan=app.lifespan)
    console = visit(mounted, "uvicorn", path="/team")
    expect(console.page.get_by_role("heading", level=1)).to_have_text("tutor")
    console.send("First")
    console.send("Second")
    expect(console.box).to_have_value("")
    console.page.reload()
    console.send("Third")
    expect(console.answers).to_have_text(["One", "Two", "Three"])
    assert seen_by(tutor) == ["First", "One", "Second", "Two", "Third"]

    console.new()
    console.send("Anew")
    expect(console.answers).to_have_text(["Four"])
    assert seen_by(tutor) == ["Anew"]


def test_a_stopped_turn_is_carried_and_a_failed_or_refused_one_is_not(visit, shop):
    replies = ["So far", math.inf], ["Half", ValueError()], "Done"
    desk = guarded(Blocked(REASON, is_task=True), *replies)
    console = visit(App(desk, prepare=lambda request: {"on_end": shop.on_end}))
    console.send("First", until="Running")
    expect(console.answers).to_have_text("So far")
    console.button("Stop").click()
    console.wait_for("Stopped")
    assert [result.status for result in shop.ended] == ["cancelled"]
    expect(console.turns.locator("summary")).to_contain_text("tokens")
    console.send("Fail", until="Failed")
    expect(console.notices).to_contain_text("will not remember this turn")
    console.send("My homework", until="Failed")
    expect(console.notices).to_contain_text(f"desk: {REASON}")
    console.send("Last")
    assert seen_by(desk) == ["First", "So far", "Last"]


def test_a_handoff_is_marked_and_its_member_goes_on(visit):
    console = visit(App(airline()))
    console.send("Move me")
    expect(console.turns.locator(".handoff")).to_have_text("triage hands off to Seats")
    console.send("12A")
    expect(console.answers).to_have_text(["Which seat?", "12A it is"])


@pytest.mark.parametrize("way", ["reload", "back", "another tab"])
def test_leaving_stops_a_run_and_the_page_says_so_on_return(visit, shop, way):
    team = Team([scripted("a", "Planned"), scripted("b", ["So far", math.inf])])
    console = visit(App(team, prepare=lambda request: {"on_end": shop.on_end}))
    console.send("Write", until="Running")
    expect(console.answers).to_have_text("So far")
    if way == "reload":
        console.page.reload()
    elif way == "back":
        console.page.goto(console.url + "node")
        console.until(lambda: shop.ended)
        console.page.evaluate("history.back()")
    else:
        console.page.close()
        console = console.new_tab("")
        console.open("Write")
    console.wait_for("Stopped")
    expect(console.notices).to_contain_text("the page was left")
    expect(console.answers).to_have_text("So far")
    expect(console.card("a").locator(".text")).to_have_text("Planned")
    assert [result.status for result in shop.ended] == ["cancelled"]


def test_with_a_journal_a_run_goes_on_through_a_reload(visit, journal, shop):
    console = visit(App(shop.agent(["Looking.", ToolCall("look_up")], "Found"), journal=journal))
    console.send(until="Running")
    console.until(lambda: any(record["chunks"] for _, record in console.stored()))
    console.page.reload()
    console.wait_for("Running")
    shop.gate.set()
    console.wait_for("Completed")
    expect(console.card("clerk").locator(".text")).to_have_text("Looking.")
    expect(console.answers).to_have_text("Found")
    assert shop.lookups == 1


@pytest.mark.parametrize("is_durable", [False, True])
def test_tabs_share_the_conversation_and_deleting_it_stops_its_run(
    visit, journal, shop, is_durable
):
    settings = shop.settings() | {"journal": journal}
    settings = settings if is_durable else {"prepare": settings["prepare"]}
    first = visit(App(scripted("a", ["So far", math.inf]), **settings))
    second = first.new_tab()
    second.wait_until_loaded()
    first.send(until="Running")
    second.open("Go")
    expect(second.answers).to_have_text("So far")
    second.ask_to("Delete", "Go")
    second.confirm("Delete")
    expect(first.turns).to_have_count(0)
    first.until(lambda: shop.ended)
    assert (shop.ended[0].status, first.all_stored()) == ("cancelled", [])


def test_another_user_of_the_browser_has_another_conversation(visit):
    user = {"owner": "ann"}
    console = visit(App(echo("a"), prepare=lambda request: user))
    console.send("Private")
    user["owner"] = "bob"
    console.page.reload()
    expect(console.problem).to_contain_text("no such conversation")
    console.send("Hello")
    expect(console.answers).to_have_text(["Hello"])
    expect(console.titles).to_have_text(["Hello"])


def test_files_go_again_while_they_fit(visit):
    reader = scripted("reader", "One", "Two", "Three")
    console = visit(App(reader, max_body_bytes=8000))
    console.attach("oops.txt", b"oops")
    console.attach("notes.md", b"n" * 3000, "")
    console.button("Remove oops.txt").click()
    console.send("")
    expect(console.page.get_by_role("list", name="Attached files")).to_be_hidden()
    console.page.reload()
    console.send("And now?")
    (file,) = reader.model.requests[1].messages[0].files
    assert (file.name, file.media_type, file.data) == ("notes.md", "text/markdown", b"n" * 3000)

    console.attach("more.txt", b"m" * 3000)
    console.send("And this?")
    expect(console.notices).to_contain_text("no room to send these again: notes.md")
    first, *_, last = reader.model.requests[2].messages
    assert "no longer available" in first.content
    assert last.files[0].data == b"m" * 3000


def test_a_file_can_be_dropped_or_pasted(visit):
    reader = scripted("reader", "Read")
    console = visit(App(reader))
    console.box.evaluate(
        """box => {
            const [dataTransfer, clipboardData] = ["dropped.txt", "pasted.txt"].map((name) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File(["text"], name));
                return transfer;
            });
            box.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
        }"""
    )
    console.send()
    files = reader.model.requests[0].messages[0].files
    assert [file.name for file in files] == ["dropped.txt", "pasted.txt"]


def test_a_crew_has_a_field_for_each_input_and_no_other(visit):
    student = scripted("a", "Studied", "Studied again")
    console = visit(App(Crew([Task("Study {topic} for {__proto__}", agent=student)])))
    fields = console.page.get_by_role("textbox")
    expect(fields).to_have_count(2)
    console.page.get_by_label("topic").fill(" tides ")
    console.button("Run").click()
    expect(console.problem).to_have_text('Fill in "__proto__" first.')
    console.page.keyboard.type("sailors")
    console.page.keyboard.press("Control+Enter")
    console.wait_for("Completed")
    expect(console.turns.locator(".message dd")).to_have_text(["tides", "sailors"])
    console.page.get_by_label("topic").fill("winds")
    console.page.reload()
    console.button("Run").click()
    expect(console.answers).to_have_text(["Studied", "Studied again"])
    assert [seen_by(student, n) for n in (0, 1)] == [
        ["Study tides for sailors"],
        ["Study winds for sailors"],
    ]

    console = visit(App(Crew([Task("{task} in {tongue}", agent=echo("a"))])))
    console.page.get_by_label("tongue").fill("Welsh")
    console.send("Sing")
    expect(console.answers).to_have_text("Sing in Welsh")

    console = visit(App(Crew([Task("Just do it", agent=echo("a"))])))
    console.button("Run").click()
    expect(console.answers).to_have_text("Just do it")
    expect(console.box).to_be_hidden()


def test_a_stored_conversation_of_format_1_opens_whole(visit):
    stored = json.loads((Path(__file__).parents[2] / "formats/page-1.json").read_text("utf-8"))
    writer = scripted("writer", "Again")
    console = visit(App(Team([echo("planner"), writer], name="team")))
    console.store(stored)
    console.open("Add these")
    expect(console.answers.locator("strong")).to_have_text("Done")
    expect(console.card("planner").locator(".outcome")).to_have_text("42")
    expect(console.row("planner")).to_contain_text("$0.00002")
    console.send("More")
    assert seen_by(writer)[:2] == ["Add these", "**Done**"]
    assert writer.model.requests[0].messages[0].files[0].data == b"41,1"


def test_it_works_without_storage_and_says_so(visit):
    console = visit(App(echo("a")))
    console.page.add_init_script("indexedDB.open = () => { throw new Error('denied') }")
    console.page.reload()
    console.send("Hello")
    expect(console.problem).to_contain_text("a reload will lose it")
    console.new()
    console.open("Hello")
    expect(console.answers).to_have_text("Hello")


def test_a_failed_turn_can_be_tried_again_with_its_files(visit):
    reader = scripted("reader", ValueError(), "Read")
    console = visit(App(reader))
    console.attach("notes.txt", b"notes")
    console.send("Read this", until="Failed")
    console.button("Try again").click()
    expect(console.answers).to_have_text("Read")
    assert reader.model.requests[0].messages == reader.model.requests[1].messages
    expect(console.button("Try again")).to_have_count(0)


def test_a_tab_that_fell_behind_does_not_undo_a_finished_turn(visit, shop):
    first = visit(App(shop.agent(["Half", ToolCall("look_up")], "Whole")))
    first.send(until="Running")
    first.until(lambda: "Half" in repr(first.stored()))
    first.page.context.route("**/events", lambda route: route.fulfill(status=403))
    second = first.new_tab()
    second.wait_for("Connection lost")
    shop.gate.set()
    first.until(lambda: "markdown" in first.stored()[0][1])
    first.send("Again")
    expect(second.answers.first).to_have_text("Whole")
    first.page.reload()
    expect(first.answers).to_have_text(["Whole", "Whole"])


def test_a_typed_answer_keeps_its_digits_and_the_order_of_its_keys(visit):
    value = {"30": 2**53 + 1, "4": 1, 'a,"5":': 2}
    console = visit(App(scripted("a", json.dumps(value), output_type=dict[str, int])))
    console.send()
    assert console.answers.text_content() == json.dumps(value, indent=2)


def test_with_threads_the_server_has_the_conversation_through_a_reload_until_new(visit, journal):
    tutor = scripted("tutor", "One", "Two", "Three")
    console = visit(App(tutor, journal=journal, enable=["threads"]))
    console.send("First")
    console.page.reload()
    console.send("Second")
    expect(console.answers).to_have_text(["One", "Two"])
    assert seen_by(tutor) == ["First", "One", "Second"]
    console.new()
    console.send("Anew")
    expect(console.answers).to_have_text(["Three"])
    assert seen_by(tutor) == ["Anew"]
