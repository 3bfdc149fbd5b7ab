"""How soon the page shows 1,000 conversations and 500 turns, and how they scroll.

    .venv/bin/python -m benchmarks.page_opening

It needs `chromium`. Each turn has a tool call and an answer of 1,000 characters in Markdown. The
time runs from the start of a reload to the frame that has the whole list, or the last answer.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import httpx2
from playwright.sync_api import sync_playwright

from meshflow import Agent, ToolCall
from meshflow.models import Model, Reply

CONVERSATIONS, TURNS, ROUNDS = 1000, 500, 5
ANSWER = (
    "## Your order\n\n" + "- It is **on its way**, and should be with you on Friday or so.\n" * 15
)

# This runs before the page's own scripts. A timeout that a frame sets fires once that is painted.
NOTE_TIMES = """(selectors) => {
    window.shown = {};
    for (const [key, selector] of Object.entries(selectors)) {
        const watch = () => document.querySelector(selector)
            ? setTimeout(() => shown[key] = performance.now())
            : requestAnimationFrame(watch);
        requestAnimationFrame(watch);
    }
}"""
LAST = {
    "list": f"nav li:nth-child({CONVERSATIONS})",
    "turns": f".turn:nth-child({TURNS}) .markdown",
}

SCROLL = """async (box, step) => {
    const gaps = [];
    for (let frame = 0, last = performance.now(); frame < 300; frame++) {
        box.scrollTop += step;
        await new Promise(requestAnimationFrame);
        gaps.push(performance.now() - last);
        last = performance.now();
    }
    return gaps;
}"""

# The browser's own records of one turn, copied.
MULTIPLY = """([conversations, turns]) => new Promise((resolve) => {
    indexedDB.open("meshflow").onsuccess = ({ target }) => {
        const transaction = target.result.transaction("turns", "readwrite");
        const store = transaction.objectStore("turns");
        const [keys, values] = [store.getAllKeys(), store.getAll()];
        values.onsuccess = () => {
            const [[[name, time], [list]], [record, entry]] = [keys.result, values.result];
            for (let n = 1; n < turns; n++) {
                const copy = { ...record, key: `${n}`, runId: `${n}`, startedAt: time - n };
                store.put(copy, [name, time - n, `${n}`]);
            }
            for (let n = 1; n < conversations; n++) {
                const copy = { ...entry, address: `local/${n}`, updated: entry.updated - 3600 * n };
                store.put(copy, [list, copy.address]);
            }
        };
        transaction.oncomplete = resolve;
    };
})"""


class Clerk(Model):
    async def generate(self, request, emit):
        if request.messages[-1].role == "user":
            return Reply(tool_calls=[ToolCall("look_up", {"order": 7})])
        await emit(ANSWER)
        return Reply()


async def look_up(order: int) -> str:
    return "It left on Monday."


clerk = Agent("clerk", model=Clerk(), tools=[look_up])


@contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "meshflow", "serve", "benchmarks.page_opening:clerk"]
    with subprocess.Popen([*command, "--port", "0", *flags], stderr=subprocess.PIPE) as server:
        try:
            yield server.stderr.readline().split()[-1].decode()
        finally:
            server.terminate()


def fill_server(page, url):
    with httpx2.Client(base_url=url, trust_env=False) as http:
        for thread in [*map(str, range(1, CONVERSATIONS)), *["long"] * TURNS]:
            http.post("/runs", json={"task": "Where is my order?", "thread": thread})
    page.goto(f"{url}/#thread/long")


def fill_browser(page, url):
    page.goto(url)
    page.get_by_label("Message").fill("Where is my order?")
    page.get_by_role("button", name="Send").click()
    page.locator(".markdown").wait_for()
    page.evaluate(MULTIPLY, [CONVERSATIONS, TURNS])


def report(keeper, page):
    page.add_init_script(f"({NOTE_TIMES})({LAST})")
    times = []
    for _ in range(ROUNDS):
        page.reload()
        page.wait_for_function("() => shown.list && shown.turns", polling=500)
        times.append(page.evaluate("shown"))
    for name, key, box, step in [
        (f"{CONVERSATIONS:,} conversations", "list", "#side", 100),
        (f"{TURNS} turns", "turns", "#scroller", -100),
    ]:
        opening, gaps = [each[key] for each in times], page.locator(box).evaluate(SCROLL, step)
        opened = f"{statistics.median(opening):.0f} ms | {max(opening):.0f} ms"
        usual = statistics.quantiles(gaps, n=20)[-1]
        scrolled = f"{1000 * len(gaps) / sum(gaps):.0f} | {usual:.0f} ms"
        print(f"| {keeper} | {name} | {opened} | {scrolled} |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        threads = "--journal", f"{folder}/runs.db", "--enable", "threads", "--owner", "dev"
        print("| Kept by | What | Opens in | Slowest | Frames a second | Gap, 95% |")
        for keeper, flags, fill in [
            ("SQLite", threads, fill_server),
            ("The browser", (), fill_browser),
        ]:
            with (
                serving(*flags) as url,
                browser.new_page(viewport={"width": 1280, "height": 800}) as page,
            ):
                fill(page, url)
                report(keeper, page)


if __name__ == "__main__":
    main()
