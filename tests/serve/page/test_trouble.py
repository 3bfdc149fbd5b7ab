"""Tokens, refusals, and servers that are down, frozen or cut off."""

import math
import signal
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from meshflow.serve import App
from tests.serve.page.console import in_chromium, seen_by
from tests.serve.servers import command, model_of
from tests.support.fakes import echo, scripted
from tests.support.server import HANG, Response, Server, token

pytestmark = in_chromium


def test_a_wrong_token_is_called_wrong_and_the_right_one_lasts_a_reload(visit):
    console = visit(App(echo("a"), token="sésame"))
    field, prompt = console.page.get_by_label("Token"), console.page.locator("#login-prompt")
    expect(field).to_be_focused()
    expect(console.button("New")).to_have_count(0)
    for wrong in ("open", "\u201csésame\u201d"):
        expect(prompt).to_have_text("This server needs a token.")
        expect(field).to_be_focused()
        field.fill(wrong)
        field.press("Enter")
        expect(prompt).to_contain_text("That token is wrong")
        field.fill("")
        field.press("Enter")
    field.fill(" sésame ")
    field.press("Enter")
    expect(console.box).to_be_focused()
    console.send("Let in")
    console.page.reload()
    expect(console.answers).to_have_text("Let in")
    expect(field).to_be_hidden()
    assert "sésame" not in repr(console.stored())


def test_a_message_that_is_refused_keeps_its_text_and_the_last_result(visit):
    refusals = []

    def prepare(request):
        if refusals:
            raise refusals.pop()
        return {}

    console = visit(App(echo("a"), prepare=prepare, max_body_bytes=2000))
    console.send("Kept")
    expect(console.answers.locator(".markdown")).to_be_visible()
    refusals.append(HTTPException(402, "your credit is used up"))
    for text, told in [("Again", "credit is used up"), (" ", "Type a"), ("x" * 2000, "2,000 b")]:
        console.submit(text)
        expect(console.problem).to_contain_text(told)
        console.wait_for("Not started")
        expect(console.box).to_have_value(text)
        expect(console.answers).to_have_text(["Kept"])
    console.send("Next")
    expect(console.problem).to_be_hidden()


def test_stop_gives_up_on_a_frozen_server_and_a_dead_one_starts_nothing(visit, tmp_path, stack):
    upstream = stack.enter_context(Server(Response([token("So far"), HANG])))
    process = stack.enter_context(command(tmp_path, **model_of(upstream)))
    console = visit(str(process.client().base_url).rstrip("/"))
    console.page.clock.install()
    console.send(until="Running")
    expect(console.answers).to_have_text("So far")
    process.popen.send_signal(signal.SIGSTOP)
    console.button("Stop").click()
    console.wait_for("Stopping")
    console.page.clock.fast_forward(5000)
    console.wait_for("Stop not confirmed")

    console.submit("While it is frozen")
    console.wait_for("Starting")
    console.button("Stop").click()
    console.wait_for("Not started")
    process.popen.send_signal(signal.SIGCONT)
    expect(console.turns.locator(".reply .status")).to_have_text("Stopped")
    upstream.join()

    process.kill()
    console.submit("While it is down")
    expect(console.problem).to_contain_text("not started: the server cannot be reached")
    console.wait_for("Not started")
    expect(console.answers).to_have_text(["So far"])


def test_a_background_run_that_starts_after_its_stop_is_stopped(visit, journal, shop):
    gate, settings = threading.Event(), shop.settings()

    async def prepare(request):
        if request.method == "POST":
            await anyio.to_thread.run_sync(gate.wait, 60)
        return settings["prepare"](request)

    console = visit(App(scripted("a", math.inf), **settings | {"prepare": prepare}))
    with console.page.expect_request("**/runs"):
        console.submit()
    console.wait_for("Starting")
    console.button("Stop").click()
    console.wait_for("Stopping")
    gate.set()
    console.wait_for("Stopped")
    assert shop.ended[0].status == "cancelled"


def test_after_a_reload_while_a_background_run_is_starting_it_runs_once(visit, server, shop):
    arrived, gate, statuses = threading.Event(), threading.Event(), []

    async def prepare(request):
        if request.url.path == "/runs" and not arrived.is_set():
            arrived.set()
            await anyio.to_thread.run_sync(gate.wait, 60)
        return {}

    app = App(agent := scripted("a", "Once"), **shop.settings() | {"prepare": prepare})

    async def watched(scope, receive, send):
        async def note(message):
            statuses.append((scope.get("method"), message.get("status")))
            await send(message)

        await app(scope, receive, note)

    console = visit(watched, server)
    console.submit("Not lost")
    console.until(arrived.is_set)
    console.page.reload()
    expect(console.answers).to_have_text(["Once"])
    expect(console.box).to_have_value("")
    gate.set()
    console.until(lambda: ("POST", 400) in statuses)
    assert len(agent.model.requests) == 1


def test_what_is_typed_before_the_server_has_answered_lasts_a_reload(visit):
    console = visit(App(echo("a"), token="s3cret"))  # so the page cannot learn what is served
    expect(console.page.get_by_label("Token")).to_be_focused()
    console.box.fill("Not lost")
    console.page.reload()
    (field := console.page.get_by_label("Token")).fill("s3cret")
    field.press("Enter")
    expect(console.box).to_have_value("Not lost")


def test_a_server_that_has_changed_is_noticed_at_the_next_message(visit, shop):
    clerk = shop.clerk()
    apps = [App(clerk), App(clerk, may_answer=lambda *_: True), App(other := scripted("b", "Hi"))]

    async def current(scope, receive, send):
        await apps[0](scope, receive, send)

    @asynccontextmanager
    async def lifespan(_):
        async with apps[0].lifespan(), apps[1].lifespan(), apps[2].lifespan():
            yield

    console = visit(Starlette(routes=[Mount("", current)], lifespan=lifespan))
    console.send(until="Failed")
    apps.pop(0)
    console.button("Try again").click()
    console.confirm("Try again")
    console.button("Approve").click()
    console.wait_for("Completed")
    apps.pop(0)
    console.submit("Hello")
    expect(console.problem).to_contain_text("has changed")
    expect(console.turns).to_have_count(0)
    console.button("Send").click()
    console.wait_for("Completed")
    assert seen_by(other) == ["Hello"]


@pytest.mark.parametrize("is_tidy", [True, False], ids=["ended", "dropped"])
def test_a_broken_connection_does_not_look_finished(visit, is_tidy):
    app = App(scripted("a", ["Half", math.inf]))
    shown = threading.Event()  # a browser discards what it has not read when a connection drops

    async def proxy(scope, receive, send):
        async def cut_short(message):
            await send(message)
            if b'"Half"' in message.get("body", b"") and scope["method"] == "POST":
                await anyio.to_thread.run_sync(shown.wait, 60)
                if is_tidy:
                    await send({"type": "http.response.body"})
                raise OSError

        await app(scope, receive, cut_short)

    console = visit(proxy, "uvicorn")
    console.page.route("**/events", lambda route: route.abort())
    console.send(until="Running")
    expect(console.answers).to_have_text("Half")
    shown.set()
    console.wait_for("Connection lost")
    expect(console.notices).to_contain_text("incomplete")
    console.page.unroute("**/events")
    console.button("Reconnect").click()
    console.wait_for("Stopped")
    expect(console.answers).to_have_text("Half")


def test_a_run_that_the_server_has_forgotten_keeps_what_was_seen(visit):
    console = visit(App(scripted("a", ["Half", math.inf], "Next")))
    console.send(until="Running")
    console.until(lambda: "Half" in repr(console.stored()))
    gone = {"status": 404, "json": {"detail": "there is no such run"}}
    console.page.route("**/events", lambda route: route.fulfill(**gone))
    console.page.reload()
    expect(console.notices).to_contain_text("no longer has this run")
    console.wait_for("Stopped")
    console.send()
    expect(console.answers).to_have_text(["Half", "Next"])


def test_a_token_that_expires_can_be_replaced_and_deleting_loses_no_run_meanwhile(visit, shop):
    settings, right = shop.settings(), {"token": None}

    def prepare(request):
        # Only the first 401 moves the focus, so the page's own requests must not get it.
        if request.url.path.endswith("/answers"):
            right["token"] = "Bearer renewed"
        if request.headers.get("authorization") != right["token"]:
            raise HTTPException(401, "expired")
        return settings["prepare"](request)

    console = visit(App(shop.clerk(), **settings | {"prepare": prepare}))
    console.send(until="Waiting for you")
    console.button("Approve").click()
    expect(console.page.get_by_label("Token")).to_be_focused()
    console.page.keyboard.type("ren")
    console.ask_to("Delete", "Go")
    console.dialog.get_by_role("button", name="Delete").click()  # which gets another 401
    expect(console.dialog).to_contain_text("could not be stopped")
    console.confirm("Cancel")
    console.button("Stop").click()
    console.page.get_by_label("Token").focus()
    console.page.keyboard.type("ewed\n")
    console.wait_for("Stopped")
    assert (shop.ended[-1].status, shop.refunds) == ("cancelled", [])


def test_half_a_surrogate_pair_does_not_block_the_next_message(visit):
    console = visit(App(scripted("a", ["Hi \ud83d"], "Fine")))
    console.send()
    console.send()
    expect(console.answers.last).to_have_text("Fine")
