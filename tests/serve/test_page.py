import math
import shutil
import threading
from contextlib import ExitStack

import anyio
import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from meshflow import Agent, Blocked, Crew, Task, Team, ToolCall, ToolContext, Usage
from meshflow.serve import App
from tests.serve.servers import in_thread
from tests.serve.test_ag_ui import Thinker, adder, agent, quiet_refund, restarter
from tests.serve.test_conversations import REASON, airline, guarded
from tests.support.fakes import scripted

CHROMIUM = shutil.which("chromium")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH"),
]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens an app's page. A script error, a policy violation or a request elsewhere fails."""
    problems = []

    def visit(app, path="/"):
        url = str(stack.enter_context(in_thread(app, "uvicorn")).base_url)
        page = stack.enter_context(browser.new_context()).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url + path) or problems.append(sent))
        page.goto(url + path)
        return page

    with ExitStack() as stack:
        yield visit
    assert problems == []


def run(page, task="Go"):
    page.get_by_label("Task").fill(task)
    page.get_by_label("Task").press("Control+Enter")
    return page.get_by_role("status")


def lane(page, name):
    return page.get_by_role("article", name=name, exact=True)


def test_lanes_fill_under_a_prefix(visit):
    counted = agent("c", ["Counted", Usage(input_tokens=1200, output_tokens=34)])
    app = App(Team([adder("a", 41), Agent("b", model=Thinker()), counted], "parallel"))
    page = visit(Starlette(routes=[Mount("/team", app)], lifespan=app.lifespan), "/team")
    expect(run(page)).to_have_text("Completed")
    expect(lane(page, "a").locator(".text")).to_have_text(["Adding.", "a is done"])
    expect(lane(page, "a").locator(".result")).to_have_text(["→ 42", "failed: not today"])
    expect(lane(page, "b").locator(".thought")).to_contain_text("Let me see.")
    expect(lane(page, "b").locator(".text")).to_have_text("Seen.")
    expect(lane(page, "c")).to_contain_text("1,234 tokens")
    expect(page.locator("#total")).to_contain_text("Total: about 1,")
    expect(page.get_by_role("region", name="Answer")).to_contain_text("Counted")


def test_stop_ends_the_run_and_shows_what_it_used(visit):
    ends = []

    async def on_end(result):
        ends.append(result.status)

    node = agent("a", ["So far", math.inf], "Second")
    page = visit(App(node, prepare=lambda request: {"on_end": on_end}))
    status = run(page)
    expect(lane(page, "a")).to_contain_text("So far")
    expect(status).to_have_text("Running")
    page.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("Stopped")
    assert ends == ["cancelled"]
    expect(lane(page, "a").locator(".state")).to_have_text("Stopped")
    expect(page.locator("#total")).to_contain_text("tokens")
    expect(run(page)).to_have_text("Completed")
    expect(page.locator(".text")).to_have_text(["Second"])


def test_markup_shows_as_text(visit):
    markup = "<img src=x onerror=alert(1)></div><script>alert(2)</script>\n\ndata: &amp;\u2028."
    page = visit(App(agent("<i>a</i>", [markup, ToolCall("<img>", {"x": "<img>"})], [markup])))
    expect(run(page)).to_have_text("Completed")
    assert page.locator(".text, #output").all_text_contents() == [markup] * 3
    expect(lane(page, "<i>a</i>").locator(".tool")).to_contain_text('<img> {"x": "<img>"}')
    assert page.locator("main").locator("img, script, i").count() == 0


def test_a_reset_takes_back_only_the_abandoned_reply(visit):
    page = visit(App(restarter("a")))
    expect(run(page)).to_have_text("Completed")
    assert page.locator(".text").all_text_contents() == ["Kept 🙂.", "Right"]


def test_a_failure_is_shown(visit):
    page = visit(App(agent("a", ["Half", ValueError("secret")])))
    expect(run(page)).to_have_text("Failed")
    expect(page.get_by_role("alert")).to_contain_text("a: failed with ValueError")
    expect(lane(page, "a")).to_contain_text("Half")


def test_the_token_field_appears_when_it_is_needed(visit):
    page = visit(App(agent("a", ["Let in", math.inf]), token="sesame"))
    expect(page.get_by_label("Token")).to_be_hidden()
    expect(run(page)).to_have_text("Not started")
    expect(page.get_by_role("alert")).to_have_text("a bearer token is needed")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(" sesame \n")
    expect(lane(page, "a")).to_contain_text("Let in")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped")


def test_a_crew_asks_for_its_inputs(visit):
    page = visit(App(Crew([Task("Study {topic}", agent=agent("a", "Done"))])))
    run(page, "")
    expect(page.get_by_role("alert")).to_have_text("`inputs` lacks 'topic'")
    page.get_by_label("A JSON object").fill("{topic")
    run(page, "")
    expect(page.get_by_role("alert")).to_contain_text("not JSON")
    page.get_by_label("A JSON object").fill('{"topic": "tides"}')
    expect(run(page, "")).to_have_text("Completed")
    expect(lane(page, "a")).to_contain_text("Study tides")


@pytest.mark.parametrize("is_tidy", [True, False], ids=["ended", "dropped"])
def test_a_broken_connection_does_not_look_finished(visit, is_tidy):
    app = App(agent("a", ["Half", math.inf]))
    shown = threading.Event()  # a browser discards what it has not read when a connection drops

    async def proxy(scope, receive, send):
        async def cut_short(message):
            await send(message)
            if b'"Half"' in message.get("body", b""):
                await anyio.to_thread.run_sync(shown.wait, 60)
                if is_tidy:
                    await send({"type": "http.response.body"})
                raise OSError

        await app(scope, receive, cut_short)

    page = visit(proxy)
    status = run(page)
    expect(lane(page, "a")).to_contain_text("Half")
    shown.set()
    expect(status).to_have_text("Connection lost")
    expect(lane(page, "a").locator(".state")).to_have_text("Connection lost")
    expect(page.get_by_role("alert")).to_contain_text("incomplete")


def test_thousands_of_tokens_make_few_nodes_and_fit_a_phone(visit):
    tokens = [f"{n}\n" if n % 100 == 0 else str(n) for n in range(5000)]
    page = visit(App(agent("a", tokens)))
    page.set_viewport_size({"width": 320, "height": 640})
    expect(run(page)).to_have_text("Completed")
    assert page.locator(".text").text_content() == "".join(tokens)
    assert page.locator(".text").evaluate("text => text.childNodes.length") <= 51
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_policy_stops_scripts_that_are_not_the_pages_own(visit):
    page = visit(App(agent("a")))
    policy = page.reload().headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_a_quiet_agents_call_that_needs_approval_is_shown(visit):
    page = visit(App(quiet_refund(), prepare=lambda request: {"approve": lambda call: True}))
    expect(run(page)).to_have_text("Completed")
    expect(lane(page, "clerk").locator(".result")).to_have_text("→ 2")
    expect(page.locator("main")).not_to_contain_text("Hidden")


def test_a_conversation_keeps_its_senders_and_no_blocked_task(visit):
    desk = guarded(Blocked(REASON, is_task=True), "One", "Two", "Three")
    other = agent("other", ValueError(), "Answered", ValueError(), ValueError())
    page = visit(App(Team([other, desk], on_error="continue", name="team")))
    expect(run(page, "First")).to_have_text("Finished with errors")
    page.get_by_label("Continue the conversation").check()
    expect(run(page, "My homework")).to_have_text("Finished with errors")
    expect(page.get_by_role("alert")).to_have_text(f"desk: {REASON}")
    expect(run(page, "Second")).to_have_text("Finished with errors")
    page.get_by_label("Continue the conversation").uncheck()
    expect(run(page, "Anew")).to_have_text("Finished with errors")
    _, second, anew = ([(m.sender, m.content) for m in r.messages] for r in desk.model.requests)
    assert second == [("", "First"), ("team", "One"), ("", "Second")]
    assert anew == [("", "Anew")]


def test_a_handoff_team_goes_on_with_the_member_who_answered(visit):
    page = visit(App(airline()))
    page.get_by_label("Continue the conversation").check()
    expect(run(page, "Move me")).to_have_text("Completed")
    expect(run(page, "12A")).to_have_text("Completed")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text(["Seats"])
    expect(page.locator("#output")).to_have_text("12A it is")


def test_progress_is_shown_as_text_while_the_call_runs(visit):
    async def search(ctx: ToolContext) -> str:
        await ctx.progress("1 of 2")
        await ctx.progress("<img src=x> 2 of 2")
        await anyio.sleep_forever()

    page = visit(App(scripted("a", ToolCall("search"), tools=[search])))
    run(page)
    expect(lane(page, "a").locator(".result")).to_have_text("<img src=x> 2 of 2")
