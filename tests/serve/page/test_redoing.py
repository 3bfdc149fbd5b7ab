"""Editing, regenerating and trying again, and replies that are lost."""

import pytest
from playwright.sync_api import expect

from meshflow import Blocked, Flow, Team
from meshflow.serve import App
from tests.serve.desk import desk_app
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.test_conversations import guarded
from tests.support.fakes import scripted

pytestmark = in_chromium

either_keeper = pytest.mark.parametrize("has_threads", [False, True], ids=["browser", "server"])


def lose_the_reply(console, pattern):
    def lose(route):
        route.fetch()
        route.abort()

    console.page.route(pattern, lose, times=1)


@either_keeper
def test_an_edit_and_a_regenerate_keep_the_files_and_repeat_no_effect(
    visit, store, journal, has_threads
):
    console = visit(desk_app(store.agent(), journal=journal if has_threads else None))
    console.attach("kept.txt", b"kept")
    console.attach("dropped.txt", b"dropped")
    console.send("ship 7")
    console.send("thanks")
    console.page.reload()
    console.button("Edit").first.click()
    console.page.get_by_label("Edited text").fill("please ship 7")
    console.button("Remove dropped.txt").click()
    console.page.keyboard.press("Control+Enter")
    expect(console.dialog).to_contain_text("1 later turn will leave")
    expect(console.dialog).to_contain_text("have called ship")
    console.confirm("Cancel")
    console.button("Send the edit").click()
    console.confirm("Send the edit")
    expect(console.answers).to_have_text(["So: I have."])
    expect(console.box).to_have_value("")
    console.page.reload()
    console.button("Regenerate").click()
    console.until(lambda: len(store.model.requests) == 5)
    expect(console.answers).to_have_text(["So: I have."])
    expect(console.titles).to_have_text(["please ship 7"])
    note, task = store.model.requests[-1]
    assert "shipped 7" in note.content and [file.data for file in task.files] == [b"kept"]
    assert store.effects == ["ship 7"]


@either_keeper
def test_with_retry_trying_again_goes_on_from_the_saved_steps(visit, store, journal, has_threads):
    @Flow
    async def desk(ctx, task):
        await ctx.step(store.ship, 1)
        return await ctx.run(Team([store.agent(), writer]), task)

    writer = scripted("writer", ValueError(), "Sent.", "Thanked.")
    enable = ["retry", *["threads"] * has_threads]
    console = visit(desk_app(desk, journal=journal, enable=enable))
    console.send("ship 7", until="Failed")
    other = console.new_tab()
    other.wait_for("Failed")
    lose_the_reply(console, "**/retry")
    console.button("Try again").click()
    for tab in (console, other):
        expect(tab.answers).to_have_text(["Sent."])
        expect(tab.card("clerk").locator(".outcome")).to_have_text("shipped 7")
    console.page.reload()
    console.wait_for("Completed")
    console.button("Regenerate").click()
    expect(console.dialog).to_contain_text("A Flow's own steps")
    assert store.effects == ["ship 1", "ship 7"]


def test_a_refused_task_can_be_edited_in_a_thread(visit, journal):
    desk = guarded(Blocked("not that", is_task=True), "Fine")
    console = visit(desk_app(desk, journal=journal))
    console.send("My homework", until="Failed")
    console.page.reload()
    expect(console.notices).to_contain_text("not that")
    console.button("Edit").click()
    (box := console.page.get_by_label("Edited text")).press("End")
    expect(box).to_have_value("My homework")
    box.fill(" ")
    box.press("Control+Enter")
    expect(console.problem).to_contain_text("must not be blank")
    box.fill("My order")
    box.press("Control+Enter")
    expect(console.turns.locator(".message p")).to_have_text(["My order"])
    console.wait_for("Completed")
    assert seen_by(desk) == ["My order"]


@either_keeper
@pytest.mark.parametrize("reloads", [False, True])
def test_a_run_whose_reply_was_lost_is_found_again(visit, store, journal, has_threads, reloads):
    console = visit(desk_app(store.agent(), journal=journal, enable=["threads"] * has_threads))
    console.wait_until_loaded()
    if reloads:
        console.page.route("**/runs", lambda route: route.fetch(), times=1)
    else:
        lose_the_reply(console, "**/runs")
    console.submit("ship 7")
    if reloads:
        console.until(lambda: store.effects)
        console.page.reload()
    console.wait_for("Completed")
    expect(console.answers).to_have_text(["So: ship 7"])
    expect(console.box).to_have_value("")
    assert store.effects == ["ship 7"]


@pytest.mark.parametrize("has_arrived", [False, True])
def test_long_afterwards_such_a_message_is_only_looked_up(visit, store, journal, has_arrived):
    console, held = visit(App(store.agent(), journal=journal)), []
    console.attach("order.txt", b"7")
    console.page.route("**/runs", lambda route: held.append(has_arrived and route.fetch()), times=1)
    console.submit("ship 7")
    console.until(lambda: held)
    console.page.add_init_script("{ const now = Date.now; Date.now = () => now() + 3_600_000 }")
    console.page.reload()
    if has_arrived:
        expect(console.answers).to_have_text(["So: ship 7"])
    else:
        expect(console.box).to_have_value("ship 7")
        expect(console.page.locator("#attached")).to_contain_text("order.txt")
        expect(console.problem).to_contain_text("not started")
        expect(console.titles).to_have_count(0)
    assert store.effects == ["ship 7"] * has_arrived


@either_keeper
def test_a_message_that_the_page_gave_up_on_is_never_sent_by_itself(
    visit, store, journal, has_threads
):
    console = visit(desk_app(store.agent(), journal=journal, enable=["threads"] * has_threads))
    console.page.route("**/runs*", lambda route: route.abort())
    console.send("ship 7", until="Reconnecting")
    console.send("ship 8", until="Connection lost")
    console.new()
    console.page.reload()
    console.page.unroute("**/runs*")
    console.listed.click()
    expect(console.box).to_have_value("ship 7\n\nship 8")
    assert store.model.requests == []


@either_keeper
def test_a_turn_that_the_reader_has_not_seen_is_not_replaced(visit, store, journal, has_threads):
    first = visit(desk_app(store.agent(), journal=journal if has_threads else None))
    first.send("ship 1")
    second = first.new_tab()
    second.button("Regenerate").click()
    first.send("ship 2")
    second.confirm("Regenerate")
    expect(second.problem).to_contain_text("has changed meanwhile")
    expect(second.turns).to_have_count(2)
    assert len(store.model.requests) == 4


@either_keeper
def test_a_new_try_keeps_a_correction_that_was_not_read(visit, store, journal, has_threads):
    enable = ["messages", *["threads"] * has_threads]
    console = visit(desk_app(store.agent(), journal=journal, enable=enable))
    console.send("hold", until="Running")
    console.until(lambda: store.waiting)
    console.attach("eight.txt", b"8")
    console.submit("and ship 8")
    expect(console.turns.locator(".sent")).to_be_visible()
    console.button("Stop").click()
    console.wait_for("Stopped")
    store.is_open = True
    console.page.reload()
    if has_threads:
        console.button("Edit").click()
        console.button("Send the edit").click()
    else:
        console.button("Try again").click()
    console.wait_for("Completed")
    assert store.effects == ["ship 8"] and store.model.requests[-1][0].files[0].data == b"8"


def test_a_half_typed_edit_lasts_a_reload_and_outlives_its_turn(visit, store, journal):
    first = visit(desk_app(store.agent(), journal=journal))
    first.send("One")
    first.button("Edit").click()
    first.page.get_by_label("Edited text").fill("Half")
    first.page.reload()
    expect(first.page.get_by_label("Edited text")).to_have_value("Half")
    first.new_tab().button("Regenerate").click()
    expect(first.box).to_have_value("Half")
