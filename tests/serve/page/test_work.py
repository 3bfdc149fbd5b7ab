"""The work beneath an answer: its shape, its timeline, and what stays in view."""

import math
import re
import threading

import anyio
import pytest
from playwright.sync_api import expect

from meshflow import (
    Agent,
    Citation,
    Crew,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    Task,
    Team,
    ToolCall,
    ToolContext,
    WebSearch,
    tool,
)
from meshflow.durable import Recording
from meshflow.models import OpenAIChat, Price, Reply, Search
from meshflow.serve import App
from meshflow.testing import FunctionModel
from tests.models import searching
from tests.models.wire import streamed_call
from tests.serve.page.console import in_chromium
from tests.serve.page.test_appearance import MARKUP
from tests.serve.test_ag_ui import adder, quiet_refund, restarter
from tests.support.fakes import echo, scripted
from tests.support.server import DONE, HANG, Response, Server, answer, delta, refusal, token, usage

pytestmark = in_chromium

LONG = "A line of the reply.\n" * 12


def tops(console, *names):
    return [box["top"] for box in console.boxes(*names)]


@pytest.mark.parametrize("width", [768, 1280])
def test_parallel_agents_after_a_planner_share_one_row(visit, width):
    # One at a time and at once, so that only the team's structure can tell.
    trio = Team([scripted(name, LONG) for name in "abc"], "parallel", max_concurrency=1)
    team = Team([scripted("planner", LONG), trio, scripted("writer", "The end")])
    console = visit(App(team), viewport={"width": width, "height": 700})
    console.send()
    planner, a, b, c, writer = console.boxes("planner", "a", "b", "c", "writer")
    assert planner["bottom"] < a["top"] == b["top"] == c["top"] < a["bottom"] < writer["top"]
    assert a["right"] < b["left"] < b["right"] < c["left"]
    expect(console.answers).to_be_in_viewport(ratio=1)
    assert console.bar("planner")[1] <= console.bar("a")[0] <= console.bar("writer")[0]
    console.row("writer").get_by_role("button").click()
    expect(console.card("writer")).to_be_in_viewport()
    expect(console.card("writer")).to_be_focused()


def test_sequences_inside_a_crews_parallel_task_are_columns(visit):
    columns = Team([Team([echo("a"), echo("b")]), Team([echo("c"), echo("d")])], "parallel")
    console = visit(App(Crew([Task("Do {task}", agent=columns)])))
    console.send("it")
    a, b, c, d = console.boxes(*"abcd")
    assert a["left"] == b["left"] < c["left"] == d["left"]
    assert a["top"] == c["top"] < b["top"]
    expect(console.card(columns.name).locator(".description")).to_have_text("Do it")


def test_helpers_are_under_their_caller(visit):
    calls = [ToolCall(name, {"task": "Look"}) for name in "xy"]
    helpers = [scripted(name, [0.1, f"From {name}"]) for name in "xy"]
    console = visit(
        App(Team([scripted("lead", ["Asking.", *calls], "Done"), *helpers], "hierarchical"))
    )
    console.send()
    expect(console.card("lead").get_by_role("article")).to_have_count(2)
    expect(console.card("lead").locator(".text").first).to_have_text("Asking.")
    assert len(set(tops(console, "x", "y"))) == 1
    expect(console.timeline.get_by_role("rowheader")).to_have_count(3)
    expect(console.answers).to_have_text("Done")


def test_a_flow_shows_its_latest_state_and_its_agents_as_they_ran(visit):
    @Flow
    async def survey(ctx, task):
        await ctx.publish({"step": "first"})
        await ctx.run(echo("a"), task)
        await ctx.publish({"order": 2**53 + 1})
        async with anyio.create_task_group() as tasks:
            for name in "bc":
                tasks.start_soon(ctx.run, scripted(name, ["Hm", math.inf]), task)

    console = visit(App(survey))
    console.send(until="Running")
    a, b, c = tops(console, *"abc")
    assert a < b == c
    state = console.page.get_by_role("region", name="State of survey")
    expect(state.locator("pre")).to_have_text('{ "order": 9007199254740993 }')
    console.page.reload()
    console.wait_for("Stopped")
    expect(state).to_contain_text("9007199254740993")


def test_a_long_chat_keeps_its_live_turn_in_view_and_then_its_answer(visit):
    gate, turns = threading.Event(), []

    async def speak(request):
        turns.append(None)
        yield f"{LONG}Turn {len(turns)}"
        if len(turns) == 30:
            await anyio.to_thread.run_sync(gate.wait, 60, abandon_on_cancel=True)

    speakers = [Agent(name, model=FunctionModel(speak)) for name in "abc"]
    console = visit(App(GroupChatManager(GroupChat(speakers, max_turns=30))))
    console.send(until="Running")
    live = console.page.get_by_text("Turn 30", exact=True)
    for part in (live, console.button("Stop"), console.box, console.status):
        expect(part).to_be_in_viewport(ratio=1)
    expect(console.page.get_by_role("article").get_by_role("heading")).to_have_text([*"abc"] * 10)
    expect(console.row("a").locator(".bar")).to_have_count(10)

    console.page.locator("#scroller").evaluate("main => main.scrollTop = 2000")
    expect(console.button("Follow the run")).to_have_css("opacity", "1")
    assert console.page.locator("#scroller").evaluate("main => main.scrollTop") == 2000
    console.button("Follow the run").click()
    expect(live).to_be_in_viewport()
    gate.set()
    console.wait_for("Completed")
    expect(console.answers).to_be_in_viewport(ratio=1)


def test_two_dozen_agents_lose_no_token_and_have_the_timeline_as_their_overview(visit):
    tokens = [f"{n}\n" if n % 100 == 0 else f"{n} " for n in range(1500)]
    agents = [scripted(f"agent {n}", [*tokens, math.inf]) for n in range(24)]
    console = visit(App(Team(agents, "parallel")), viewport={"width": 1280, "height": 800})
    console.send(until="Running")
    console.box.press_sequentially("Typed meanwhile")
    texts = console.page.locator(".text")
    expect(texts).to_have_text([re.compile("1499 $")] * 24)
    assert set(texts.all_text_contents()) == {"".join(tokens)}
    assert texts.first.evaluate("text => text.childElementCount") <= 16
    expect(console.timeline.get_by_role("rowheader")).to_have_text([a.name for a in agents])
    expect(console.timeline).to_be_in_viewport(ratio=1)
    console.button("Stop").click()
    console.wait_for("Stopped")
    expect(console.box).to_have_value("Typed meanwhile")
    ((_, record),) = console.stored()
    assert len(record["chunks"]) == 24 * 3 + 2


def test_calls_show_their_progress_results_and_files(visit):
    async def search(ctx: ToolContext) -> str:
        await ctx.progress("1 of 2")
        await ctx.progress("2 of 2")
        await anyio.sleep_forever()

    def draw() -> File:
        return File(b"1,2", "text/csv", name="chart.csv")

    seeker = scripted("b", [ToolCall("search"), ToolCall("draw")], tools=[search, draw])
    console = visit(App(Team([adder("a", 41), seeker], "parallel")))
    console.send(until="Running")
    expect(console.card("a").locator(".text")).to_have_text(["Adding.", "a is done"])
    expect(console.card("a").locator(".outcome")).to_have_text(["42", "not today"])
    expect(console.card("a").locator(".call .status")).to_have_text(["Completed", "Failed"])
    expect(console.card("b").locator(".outcome").first).to_have_text("2 of 2")
    expect(console.card("b").get_by_role("listitem")).to_contain_text("chart.csv")
    expect(console.row("search")).to_be_visible()


def test_a_quiet_agent_shows_only_its_call_that_needs_approval(visit):
    console = visit(App(quiet_refund(), prepare=lambda request: {"approve": lambda call: True}))
    console.send()
    expect(console.turns.locator(".outcome")).to_have_text("2")
    expect(console.turns).not_to_contain_text("Hidden")


def test_a_reset_takes_back_only_the_abandoned_reply(visit):
    console = visit(App(restarter("a")))
    console.send()
    for _ in range(2):
        expect(console.answers).to_have_text("Right")
        expect(console.card("a").locator(".text")).to_have_text("Kept 🙂.")
        expect(console.card("a").locator(".withdrawn")).to_have_text("Wrong")
        expect(console.card("a").locator(".retry")).to_have_count(1)
        console.page.reload()


def over_http(name, upstream, **options):
    model = OpenAIChat(
        "m", base_url=upstream.url, api_key="sk-secret-key", price=Price(input=1, output=5)
    )
    return Agent(name, model=model, **options)


def test_a_providers_retry_reasoning_and_cost_are_shown(visit, stack):
    thought = [delta(reasoning_content=text) for text in ("Let me ", "see.")]
    reply = Response([*thought, token("Seen."), delta("stop"), usage(10, 2), DONE])
    upstream = stack.enter_context(
        Server(refusal(429, "slow down", {"retry-after-ms": "1"}), reply)
    )
    console = visit(App(over_http("a", upstream), debug=True))
    console.send()
    expect(console.card("a").locator(".retry")).to_contain_text("slow down")
    expect(console.card("a").locator(".reasoning")).to_have_text("Let me see.")
    expect(console.answers).to_have_text("Seen.")
    expect(console.row("a").get_by_role("cell")).to_contain_text(["12", "$0.00002"])
    summary = console.turns.locator(".work > summary")
    expect(summary).to_contain_text("12 tokens (10 in, 2 out) · $0.00002")


@pytest.mark.parametrize("debug", [False, True])
def test_a_providers_error_gives_its_cause_or_the_way_to_it(visit, stack, debug):
    upstream = stack.enter_context(Server(refusal(401, "sk-secret-key has expired")))
    console = visit(App(over_http("a", upstream), debug=debug))
    console.send(until="Failed")
    ((_, record),) = console.stored()
    told = (
        ["ModelError: ", "has expired", record["runId"]]
        if debug
        else ["ModelError", record["runId"], "--debug"]
    )
    for words in told:
        expect(console.notices).to_contain_text(words)
    console.turns.locator("summary").click()
    expect(console.card("a").locator(".status")).to_have_text("Failed")
    expect(console.card("a").locator(".retry")).to_have_count(0)
    assert "sk-secret-key" not in repr(console.stored())


def test_a_cut_or_filtered_reply_never_looks_completed(visit, stack):
    filtered = Response([token("Well"), delta("content_filter"), usage(10, 1), DONE])
    upstream = stack.enter_context(Server(filtered, answer("Fine")))
    first = scripted("first", "Whole", ["Half", Reply(finish_reason="length")])
    console = visit(App(Team([first, over_http("last", upstream)])))
    console.send(until="Filtered")
    expect(console.notices).to_contain_text("last was stopped by the provider's content filter")
    expect(console.status).to_have_attribute("data-tone", "warn")
    console.send(until="Finished with warnings")
    expect(console.card("first").locator(".status")).to_have_text("Cut off")
    expect(console.notices).to_contain_text("first was cut off")


def test_following_resumes_at_the_end_and_a_click_on_older_work_stays_put(visit):
    more = threading.Semaphore(0)

    async def write(request):
        for part in range(3):
            yield f"{LONG * 4}Part {part}\n"
            await anyio.to_thread.run_sync(more.acquire, True, 60, abandon_on_cancel=True)

    writer = Agent("writer", model=FunctionModel(write))
    console = visit(App(Team([echo("planner"), writer])))
    main = console.page.locator("#scroller")
    console.send(until="Running")
    expect(console.answers.get_by_text("Part 0")).to_be_in_viewport()
    main.evaluate("main => main.scrollTop = 0")
    expect(console.button("Follow the run")).to_have_css("opacity", "1")
    main.evaluate("main => main.scrollTop = main.scrollHeight")
    more.release()
    expect(console.answers.get_by_text("Part 1")).to_be_in_viewport()

    console.button("Stop").click()
    console.wait_for("Stopped")
    console = visit(App(Team([echo("a"), echo("b")])))
    console.send("One")
    console.send("Two")
    summary = console.turns.first.locator("summary")
    summary.scroll_into_view_if_needed()
    top = summary.bounding_box()["y"]
    summary.click()
    expect(console.turns.first.get_by_role("table")).to_be_visible()
    console.page.wait_for_function("() => follow.className === ''")
    assert summary.bounding_box()["y"] == top


def test_a_chain_of_tasks_beside_a_slow_one_is_a_column(visit):
    slow = Task("Wait", agent=scripted("slow", ["Hm", math.inf]))
    first = Task("First", agent=scripted("a", [0.05, "One"]))
    second = Task("Second", agent=echo("b"), context=[first])
    console = visit(App(Crew([slow, first, second], process="parallel")))
    console.button("Run").click()
    waiter, a, b = console.boxes("slow", "a", "b")
    assert waiter["right"] < a["left"] == b["left"]
    assert waiter["top"] == a["top"] < b["top"]


def test_an_answer_stays_whole_and_in_view_around_a_search(visit):
    steps = searching.events("messages")[:-1]
    with Server(Response([*steps, searching.claude_search(6, "s2"), HANG])) as server:
        agent = Agent("a", model=searching.model_at(server, "messages"), tools=[WebSearch()])
        console = visit(App(agent))
        console.submit()
        expect(console.turns.last).to_contain_text("2 tool calls")
        expect(console.answers).to_contain_text(searching.TEXT)


def test_arguments_show_as_they_stream_and_go_if_no_call_follows(visit, journal, stack):
    def write(text: str) -> None:
        raise AssertionError

    pieces = streamed_call("chat", "write", "c1", '{"text": "', "<b>Dear", " Ann")
    upstream = stack.enter_context(Server(Response([token("So far"), *pieces, HANG])))
    console = visit(App(over_http("a", upstream, tools=[write]), journal=journal))
    console.send(until="Running")
    for _ in range(2):
        call = console.card("a").get_by_role("group", name="write")
        expect(call).to_contain_text('Writing{"text": "<b>Dear Ann')
        console.until(lambda: "Dear Ann" in repr(console.stored()))
        console.page.reload()
    console.button("Stop").click()
    console.wait_for("Stopped")
    expect(call).to_have_count(0)
    console.turns.locator("summary").click()
    expect(console.card("a")).to_contain_text("Its text so far is above.")


def test_a_background_call_is_marked_and_works_beside_its_agent(visit, shop):
    slow = tool(shop.look_up, name="slow", background=True)
    console = visit(App(scripted("a", ToolCall("slow"), "Waiting.", "Found.", tools=[slow])))
    console.send(until="Running")
    expect(console.answers).to_have_text("Waiting.")
    expect(console.card("a").locator(".call")).to_have_text("slow in the backgroundRunning")
    shop.gate.set()
    expect(console.card("a").locator(".outcome")).to_have_text("found")


def test_searches_show_their_pages_and_citations_are_numbered_sources(visit, journal):
    bees, bad = "https://example.org/bees", "javascript:alert(1)"
    search = Search(["how bees talk"], [{"url": bees, "title": "Bees"}])
    cited = [
        Citation(bees, MARKUP, 0, 4, "They dance"),
        Citation(bad, "Bad", 0, 4),
        Citation(bees, "Again", 5, 10),
    ]
    agent = scripted("a", [search, "Bees dance.", *cited], tools=[WebSearch()])
    console = visit(App(agent, journal=journal, enable=["threads"]))
    console.send()
    for _ in range(2):
        sources = console.page.get_by_role("list", name="Sources")
        expect(sources.get_by_role("listitem")).to_have_text(
            [f"{MARKUP} example.orgThey dance", "Bad"]
        )
        expect(sources).to_have_css("list-style-type", "decimal")
        expect(sources.get_by_role("link")).to_have_attribute("href", bees)
        call = console.card("a").get_by_role("group", name="Web search")
        expect(call).to_contain_text("“how bees talk”")
        expect(call.get_by_role("link")).to_have_text("Bees")
        console.page.reload()


def test_with_debug_a_runs_steps_open_and_its_recording_downloads(visit, journal, store):
    for debug in (False, True):
        console = visit(App(store.agent(), journal=journal, debug=debug))
        console.send(f"ship 7 {MARKUP}")
        expect(console.button("Steps")).to_have_count(int(debug))
    console.button("Steps").click()
    steps = console.dialog.get_by_role("listitem")
    expect(steps).to_contain_text(["clerk Model obedient", "clerk Tool ship", "clerk Model"])
    for index in (0, 1):
        steps.nth(index).locator("summary").click()
    expect(steps.first.locator("dd")).to_have_text(["reply 1", f"ship 7 {MARKUP}", "So: "])
    expect(steps.nth(1).locator("dd")).to_have_text(
        ["reply 1 / call 0", '{"order": 7}', "shipped 7"]
    )
    with console.page.expect_download() as download:
        console.button("Download the recording").click()
    recording = Recording.load(download.value.path())
    assert download.value.suggested_filename == f"{recording.run_id}.json"
    assert [step.kind for step in recording.steps] == ["model", "tool", "model"]
    console.page.keyboard.press("Escape")
    expect(console.button("Steps")).to_be_focused()
