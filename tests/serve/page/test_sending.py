"""Drafts, their files, and messages that are sent while a run is at work."""

import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from meshflow import Crew, Flow, Task
from meshflow.middleware import InputGuard
from meshflow.serve import App
from tests.serve.desk import desk_app
from tests.serve.page.console import in_chromium
from tests.serve.page.test_redoing import either_keeper, lose_the_reply
from tests.support.fakes import echo, scripted

pytestmark = in_chromium


def app_of(node, journal, has_threads, *enable):
    return desk_app(
        node, journal=journal if has_threads else None, enable=[*enable, *["threads"] * has_threads]
    )


@either_keeper
def test_a_message_steers_the_run_and_shows_when_it_is_read(visit, store, journal, has_threads):
    console = visit(app_of(store.agent(), journal, has_threads, "messages"))
    console.send("hold, and ship 7", until="Running")
    console.until(lambda: store.waiting)
    lose_the_reply(console, "**/messages")
    console.attach("eight.txt", b"8")
    console.submit("no, ship 8")
    later = console.turns.locator(".sent")
    expect(later).to_contain_text("Not read yet")
    expect(console.box).to_have_value("")
    if has_threads:
        console.page.reload()
        expect(later).to_contain_text("Not read yet")
    store.is_open = True
    expect(later).to_contain_text("Read by clerk")
    expect(console.answers).to_have_text(["So: hold, and ship 7 | no, ship 8"])
    expect(console.card("clerk").locator(".call .status")).to_have_text(["Withdrawn", "Completed"])
    console.send("thanks")
    assert [f.data for m in store.model.requests[-1] for f in m.files] == [b"8"]
    console.button("Edit").first.click()
    expect(console.page.get_by_label("Edited text")).to_have_value("hold, and ship 7\n\nno, ship 8")
    assert store.effects == ["ship 8"]


@either_keeper
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_message_that_nobody_read_is_not_lost(visit, store, journal, has_threads, is_stopped):
    @Flow
    async def slow(ctx, task):
        await store.wait()
        return f"Did {task}"

    console = visit(app_of(slow, journal, has_threads, "messages"))
    console.send("one", until="Running")
    console.submit("two")
    expect(console.turns.locator(".sent")).to_contain_text("Not read yet")
    if is_stopped:
        console.button("Stop").click()
        console.button("Put it in the box").click()
        expect(console.box).to_have_value("two")
    else:
        store.is_open = True
        for _ in range(2):
            expect(console.answers).to_have_text(["Did one", "Did two"])
            expect(console.turns.locator(".message p")).to_have_text(["one", "two"])
            console.page.reload()


def test_a_message_that_a_guard_refuses_says_so(visit, store):
    def check(ctx, text):
        return "secret" not in text or "not that"

    console = visit(desk_app(store.agent(middleware=[InputGuard(check)])))
    console.send("hold", until="Running")
    console.submit("the secret")
    expect(console.turns.locator(".sent")).to_be_visible()
    store.is_open = True
    expect(console.turns.locator(".sent")).to_contain_text("Refused")
    expect(console.notices).to_contain_text("not that")


@either_keeper
def test_otherwise_messages_wait_their_turn_through_a_reload(visit, store, journal, has_threads):
    app = desk_app(store.agent(), journal=journal, enable=["threads"] * has_threads)
    console = visit(app, "uvicorn")
    console.send("hold", until="Running")
    for task in "abcdefg":  # more than the browser has connections
        console.send(task, until="Running")
    expect(console.page.locator("#outbox")).to_have_text("7 messages queued.")
    console.page.reload()
    console.turns.nth(2).get_by_role("button", name="Cancel").click()
    expect(console.page.locator("#outbox")).to_have_text("6 messages queued.")
    expect(console.box).to_have_value("" if has_threads else "b")
    console.new()
    store.is_open = True
    expect(console.listed).not_to_contain_text("At work")
    console.open("hold")
    said = "hold | a | b | c" if has_threads else "hold | a | c"
    expect(console.answers.last).to_have_text(f"So: {said} | d | e | f | g")
    assert len(store.model.requests) == 7


def test_stop_gives_back_the_messages_that_the_browser_has_queued(visit, store):
    console = visit(App(store.agent()))
    for task in ("hold", "ship 1", "ship 2"):
        console.send(task, until="Running")
    console.box.fill("typed")
    console.button("Stop").click()
    console.wait_for("Stopped")
    expect(console.box).to_have_value("ship 1\n\nship 2\n\ntyped")
    expect(console.turns).to_have_count(1)
    assert store.effects == []


def test_each_conversation_keeps_its_draft_and_its_files_through_a_reload(visit):
    console = visit(App(reader := scripted("reader", "One", "Two")))
    console.send("First")
    console.attach("notes.txt", b"notes")
    console.box.fill("Half")
    console.new()
    expect(console.page.locator("#attached")).to_be_hidden()
    console.box.fill("Other")
    console.open("First")
    console.page.reload()
    expect(console.box).to_have_value("Half")
    console.send("Whole")
    assert reader.model.requests[1].messages[-1].files[0].data == b"notes"
    console.new()
    expect(console.box).to_have_value("Other")
    assert [key for key, _ in console.all_stored() if key[0] == "file"] == []


def test_a_file_that_cannot_be_sent_stays_and_says_why_until_it_is_removed(visit):
    console = visit(App(reader := scripted("a")))
    notice = console.page.locator("#file-problem")
    console.attach("report.pdf", b"x" * 3_145_000, "application/pdf")
    console.submit("Read it")
    expect(notice).to_contain_text(
        "report.pdf is 3,145,000 bytes, and a message has room for 3,144,978"
    )
    expect(notice).to_contain_text("the server takes 4.2 MB")
    console.wait_for("Not started")
    console.button("Remove report.pdf").click()
    expect(console.page.get_by_role("alert")).to_have_count(0)

    console.page.add_init_script("indexedDB.open = () => { throw new Error('denied') }")
    console.page.reload()
    console.attach("notes.txt", b"notes")
    console.page.reload()
    expect(notice).to_contain_text("notes.txt was not kept")
    assert reader.model.requests == []


def test_phone_photos_are_scaled_down_to_fit(visit):
    noise = Image.frombytes("RGB", (1008, 756), random.Random(0).randbytes(1008 * 756 * 3))
    (exif := Image.Exif())[0x0112] = 6  # the phone was held upright
    noise.resize((4032, 3024)).save(photo := io.BytesIO(), "JPEG", quality=85, exif=exif)
    assert 3_300_000 < photo.tell() < 9_000_000
    console = visit(App(viewer := scripted("a", "Seen")))
    for name in ("one.jpeg", "two.jpeg"):
        console.attach(name, photo.getvalue(), "image/jpeg")
    expect(console.page.locator("#attached li")).to_contain_text(["scaled down from"] * 2)
    console.send("Look")
    sizes = [
        Image.open(io.BytesIO(f.data)).size for f in viewer.model.requests[0].messages[0].files
    ]
    assert len(sizes) == 2 and set(sizes) <= {(1920, 2560), (1200, 1600)}


def test_a_half_typed_answer_lasts_a_reload(visit, shop):
    @Flow
    async def review(ctx, task):
        return repr(await ctx.ask("How many?"))

    console = visit(App(review, **shop.settings()))
    console.send(until="Waiting for you")
    console.page.get_by_label("Your answer").fill("[1, 2]")
    console.page.get_by_label("Send as JSON").check()
    console.page.reload()
    console.button("Answer").click()
    expect(console.answers).to_have_text("[1, 2]")


def test_a_steering_message_whose_reply_a_reload_lost_is_read_once(visit, store, journal):
    console, held = visit(desk_app(store.agent(), journal=journal)), []
    console.send("hold", until="Running")
    console.page.route("**/messages", lambda route: held.append(route.fetch()), times=1)
    console.submit("more")
    console.until(lambda: held)
    console.page.reload()
    store.is_open = True
    console.wait_for("Completed")
    expect(console.box).to_have_value("more")
    console.button("Send").click()
    expect(console.box).to_have_value("")
    expect(console.answers).to_have_text(["So: hold | more"])


def test_a_late_message_runs_once_with_two_tabs_and_out_of_view(visit, store):
    tasks = []

    @Flow
    async def slow(ctx, task):
        tasks.append(task)
        await store.wait()
        return f"Did {task}"

    first = visit(desk_app(slow))
    first.send("one", until="Running")
    second = first.new_tab()
    second.wait_for("Running")
    first.submit("two")
    expect(second.turns.locator(".sent")).to_contain_text("Not read yet")
    first.new()
    store.is_open = True
    expect(second.answers).to_have_text(["Did one", "Did two"])
    first.open("one")
    expect(first.turns.locator(".message p")).to_have_text(["one", "two"])
    assert tasks == ["one", "two"]


def test_a_refused_message_brings_back_those_that_are_queued_behind_it(visit, store):
    console = visit(App(store.agent()))
    for task in ("hold", "a", "b"):
        console.send(task, until="Running")
    console.page.route("**/runs", lambda route: route.fulfill(status=429), times=1)
    store.is_open = True
    expect(console.box).to_have_value("a\n\nb")
    assert len(store.model.requests) == 1


def test_stop_keeps_the_inputs_of_a_crews_queued_runs(visit, store):
    console = visit(App(Crew([Task("hold {topic}", agent=store.agent())])))
    for count, topic in enumerate(("a", "b", "c"), 1):
        console.page.get_by_label("topic").fill(topic)
        console.button("Run").click()
        expect(console.turns).to_have_count(count)
    console.button("Stop").click()
    console.wait_for("Stopped")
    console.page.reload()
    expect(console.page.get_by_label("topic")).to_have_value("c")
    console.button("Not run: b").click()
    expect(console.page.get_by_label("topic")).to_have_value("b")


def test_the_next_user_of_a_tab_does_not_get_a_draft(visit):
    user = {"owner": "ann"}
    console = visit(App(echo("a"), prepare=lambda request: user))
    console.attach("private.txt", b"private")
    console.box.fill("Private")
    for owner, text, files in [("bob", "", 0), ("ann", "Private", 1)]:
        user["owner"] = owner
        console.page.reload()
        console.wait_until_loaded()
        expect(console.box).to_have_value(text)
        expect(console.page.locator("#attached li")).to_have_count(files)
