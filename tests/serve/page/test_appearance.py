"""Markdown, markup that must stay text, and the keyboard, a phone and the dark."""

import dataclasses
import math

import pytest
from playwright.sync_api import expect

from meshflow import Agent, Crew, File, Flow, Task, Team, ToolCall, ToolContext, tool
from meshflow.serve import App
from tests.serve.page.console import in_chromium
from tests.serve.shop import Play
from tests.support.fakes import echo, scripted

pytestmark = in_chromium

MARKUP = "<img src=x onerror=alert(1)></div><script>alert(2)</script><i>&amp;</i>"
LINKS = (
    "[a](javascript:alert(3)) [b](JaVa&#x09;Script:alert(4)) [c](data:text/html,x) [d](/runs) "
    "[e](//elsewhere.example) ![f](http://elsewhere.example/f.png) <javascript:alert(5)>"
)
MARKDOWN = """\
# Plan

3. **Go** to [the site](https://example.com/a?b=1)

| Day | Cost |
|---|--:|
| Fri | `£78` |

```python
print("<b>")
```
"""


def test_an_answer_is_plain_while_it_is_written_and_then_markdown_with_copy(visit):
    writer = scripted("a", ["**So** far", math.inf], MARKDOWN)
    console = visit(App(writer), permissions=["clipboard-read", "clipboard-write"])
    console.send(until="Running")
    expect(console.answers).to_have_text("**So** far")
    expect(console.button("Copy")).to_have_count(0)
    console.new()
    console.send()
    answer = console.answers
    expect(answer.get_by_role("heading")).to_have_text("Plan")
    expect(answer.locator("ol[start='3'] strong")).to_have_text("Go")
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a?b=1")
    expect(answer.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(answer.get_by_role("cell", name="£78")).to_have_css("text-align", "right")
    expect(answer.locator("pre")).to_have_text('print("<b>")')
    console.button("Copy").click()
    expect(console.button("Copied")).to_be_visible()
    assert console.page.evaluate("navigator.clipboard.readText()") == MARKDOWN


def test_a_typed_answer_is_its_json_and_one_past_a_limit_is_plain(visit):
    @dataclasses.dataclass
    class Order:
        id: int
        note: str

    typed = scripted("a", '{"id": 9007199254740993, "note": "*a*"}', output_type=Order)
    console = visit(App(typed))
    console.send()
    expect(console.answers.locator("pre")).to_have_text('{ "id": 9007199254740993, "note": "*a*" }')

    console = visit(App(scripted("a", [">" * 200 + "deep"])))
    with console.page.expect_response("**/markdown"):
        console.send()
    expect(console.answers).to_have_text(">" * 200 + "deep")


def test_markup_stays_text_wherever_it_comes_from(visit, shop):
    async def risky(ctx: ToolContext, text: str) -> list:
        await ctx.progress(MARKUP)
        return [MARKUP, File(b"x", "text/plain", name=MARKUP)]

    call = ToolCall("risky", {"text": MARKUP + "\u202e"})
    model = Play([MARKUP, call, ToolCall(MARKUP)], [f"{MARKUP}\n\n{LINKS}\n\ndata: \u2028."])
    agent = Agent(MARKUP, model=model, tools=[tool(risky, needs_approval=True)])

    async def fn(ctx, task):
        await ctx.publish({MARKUP: MARKUP})
        await ctx.ask(MARKUP)
        return await ctx.run(agent, task)

    crew = Crew([Task("{task}", agent=Flow(fn, name="<b>flow</b>"))], name=MARKUP)
    console = visit(App(crew, **shop.settings()))
    unwanted = console.page.locator("body").locator("img, script, i, iframe")
    console.attach("<img src=x onerror=alert(6)>.txt", b"x")
    expect(console.page.locator("#attached")).to_contain_text("<img src=x onerror=alert(6)>")
    console.send(MARKUP, until="Waiting for you")
    expect(console.page.locator(".asked")).to_have_text(MARKUP)
    console.page.get_by_label("Your answer").fill(MARKUP)
    console.button("Answer").click()
    expect(console.question("risky").locator("dd")).to_have_text(MARKUP + "\\u202e")
    assert unwanted.count() == 0
    console.button("Approve").click()
    expect(console.answers.locator(".markdown p").first).to_have_text(MARKUP.replace("&amp;", "&"))
    for place in ("h1#name", ".message p", ".text", ".call bdi", ".description"):
        expect(console.page.locator(place).first).to_have_text(MARKUP)
    assert unwanted.count() == 0
    links = console.answers.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["http://elsewhere.example/f.png"]


def test_the_policy_stops_scripts_that_are_not_the_pages_own(browser, serve):
    with browser.new_page() as page:
        page.goto(str(serve(App(scripted("a"))).base_url))
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>x</b>'")
        blocked = page.evaluate(
            """() => new Promise((resolve) => {
                addEventListener("securitypolicyviolation", (event) => {
                    if (event.blockedURI.endsWith("?again")) resolve(event.effectiveDirective);
                });
                const policy = trustedTypes.createPolicy("test", { createScriptURL: (url) => url });
                const src = policy.createScriptURL("_page/files/dom.js?again");
                document.body.append(Object.assign(document.createElement("script"), { src }));
            })"""
        )
    assert blocked == "script-src-elem"


def test_a_whole_turn_takes_only_the_keyboard(visit, shop):
    console = visit(App(shop.clerk(), **shop.settings()))
    keyboard = console.page.keyboard

    def go_back_to(name):
        for _ in range(20):
            keyboard.press("Shift+Tab")
            if console.button(name).evaluate("button => button === document.activeElement"):
                return expect(console.button(name)).to_have_css("outline-style", "solid")
        raise AssertionError(f"the keyboard never reached {name}")

    expect(console.box).to_be_focused()
    keyboard.type("Two\nlines")
    keyboard.press("Control+Enter")
    console.wait_for("Waiting for you")
    keyboard.press("Shift+Tab")
    expect(console.button("Go to the waiting call")).to_have_css("opacity", "1")
    keyboard.press("Enter")
    keyboard.press("Tab")
    expect(console.button("Approve")).to_be_focused()
    keyboard.press("Enter")
    console.wait_for("Completed")
    expect(console.box).to_be_focused()
    assert console.turns.locator(".message p").text_content() == "Two\nlines"
    go_back_to("New")
    keyboard.press("Space")
    console.wait_for("Ready")


def test_it_fits_a_phone_and_follows_the_dark_scheme(visit, shop):
    wide = "w" * 300
    table = "|" + " column |" * 12 + "\n|" + "-|" * 12 + f"\n\n    {wide}\n\n{wide}"
    team = Team([Team([shop.clerk(wide), scripted("b", wide)], "parallel"), scripted("c", table)])
    phone = {"viewport": {"width": 320, "height": 568}, "color_scheme": "dark", "has_touch": True}
    console = visit(App(team, **shop.settings()), **phone)
    overflow = "[document.documentElement, scroller].map((e) => e.scrollWidth - e.clientWidth)"
    console.send(wide, until="Waiting for you")
    for part in (console.button("Approve"), console.button("Stop"), console.box, console.status):
        expect(part).to_be_in_viewport(ratio=1)
    assert console.page.evaluate(overflow) == [0, 0]
    console.button("Approve").tap()
    expect(console.answers.get_by_role("table")).to_be_visible()
    assert console.page.evaluate(overflow) == [0, 0]
    body = console.page.locator("body")
    expect(body).to_have_css("background-color", "rgb(18, 19, 23)")
    console.page.emulate_media(color_scheme="light")
    expect(body).to_have_css("background-color", "rgb(250, 250, 248)")


def test_a_long_answer_folds_so_that_the_work_is_in_reach(visit):
    long = "A line of the answer.\n\n" * 80
    console = visit(App(Team([scripted(f"agent {n}", long) for n in range(24)], "parallel")))
    console.send()
    expect(console.answers.locator(".markdown")).to_be_visible()
    expect(console.turns.locator(".work > summary")).to_be_in_viewport()
    console.button("Show the whole answer").click()
    assert console.answers.bounding_box()["height"] > 50_000
    console.button("Fold the answer").click()
    expect(console.button("Show the whole answer")).to_be_in_viewport()


def test_on_a_phone_a_crews_form_and_the_buttons_leave_room(visit):
    phone = {"viewport": {"width": 320, "height": 568}, "has_touch": True}
    members = [echo("researcher"), echo("fact_checker"), echo("writer")]
    console = visit(App(Team(members)), **phone)
    lines = """heading => [...heading.childNodes].filter((node) => node.data).map((node) => {
        const range = new Range();
        range.selectNode(node);
        return range.getClientRects().length;
    })"""
    console.wait_until_loaded()
    assert set(console.page.locator("#invitation").evaluate(lines)) == {1}
    console.send()
    console.page.locator("#scroller").evaluate("main => main.scrollTop = main.scrollHeight")
    expect(follow := console.button("Go to the answer")).to_have_css("opacity", "1")
    run_id = console.page.locator(".run-id").bounding_box()
    assert run_id["y"] + run_id["height"] <= follow.bounding_box()["y"]

    console = visit(App(Crew([Task("{task} {a} {b} {c} {d}", agent=echo("a"))])), **phone)
    for name in "abcd":
        console.page.get_by_label(name, exact=True).fill(name)
    console.send()
    assert console.page.locator("#scroller").bounding_box()["height"] > 568 / 2
