"""How responsive the page stays while 24 agents write 1,500 tokens each. It needs `chromium`.

    .venv/bin/python -m benchmarks.page

The server is a process of its own. A frame's gap is the time since the one before, so the longest
is the most that a key or a click had to wait.
"""

import shutil
import statistics
import subprocess
import sys
import time

import anyio
from playwright.sync_api import expect, sync_playwright

from meshflow import Agent, Team
from meshflow.testing import FunctionModel

AGENTS, TOKENS, ROUNDS = 24, 1500, 3
PAUSES = {"100 tokens a second each": 0.01, "as fast as they can": 0}

WATCH_FRAMES = """() => {
    window.gaps = [];
    let last = performance.now();
    const watch = () => {
        gaps.push(performance.now() - last);
        last = performance.now();
        requestAnimationFrame(watch);
    };
    requestAnimationFrame(watch);
}"""


async def write(request):
    """The task is the pause between tokens. There is no newline, which is the dearest case."""
    for number in range(TOKENS):
        await anyio.sleep(float(request.messages[-1].content))
        yield f"word{number % 10} "


team = Team([Agent(f"agent {n}", model=FunctionModel(write)) for n in range(AGENTS)], "parallel")


def measure(browser, url, pause, *, at_cards):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.goto(url)
        page.get_by_label("Message").fill(str(pause))
        page.evaluate(WATCH_FRAMES)
        began = time.monotonic()
        page.get_by_label("Message").press("Control+Enter")
        if at_cards:
            page.locator(".agent").first.evaluate("card => card.scrollIntoView()")
        page.wait_for_function("() => window.controls.innerText.includes('Completed')", polling=100)
        seconds, gaps = time.monotonic() - began, page.evaluate("gaps")
        expect(page.locator(".text")).to_have_count(AGENTS)
        assert {len(text) for text in page.locator(".text").all_text_contents()} == {6 * TOKENS}
    return seconds, len(gaps) / seconds, statistics.quantiles(gaps, n=20)[-1], max(gaps)


def main():
    command = [sys.executable, "-m", "meshflow", "serve", "benchmarks.page:team", "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            url = server.stderr.readline().split()[-1]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            print("| Tokens come at | In view | Run | Frames a second | Gap, 95% | Longest gap |")
            for pace, pause in PAUSES.items():
                for view in ("timeline", "cards"):
                    at_cards = view == "cards"
                    runs = [measure(browser, url, pause, at_cards=at_cards) for _ in range(ROUNDS)]
                    *medians, longest = zip(*runs, strict=True)
                    seconds, rate, usual = map(statistics.median, medians)
                    figures = f"{seconds:.1f} s | {rate:.0f} | {usual:.0f} ms"
                    print(f"| {pace} | {view} | {figures} | {max(longest):.0f} ms |", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
