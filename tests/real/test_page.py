"""The page in Chromium, in front of a real llama.cpp server."""

import re

import pytest
from playwright.sync_api import expect

from meshflow import Agent, Team
from meshflow.serve import App
from tests.real.test_llama import URL, llama
from tests.serve.page.console import chromium, needs_chromium, visiting
from tests.serve.servers import in_thread
from tests.serve.shop import Shop

pytestmark = [
    needs_chromium,
    pytest.mark.skipif(not URL, reason="set MESHFLOW_TEST_LLAMA_URL to a llama-server"),
]


def test_a_conversation_with_a_real_model_shows_the_servers_own_counts():
    shop, panel = Shop(), Team([Agent(name, model=llama(6)) for name in "ab"], "parallel")
    team = Team([panel, Agent("writer", model=llama(8))])
    app = App(team, prepare=lambda request: {"on_end": shop.on_end})
    with (
        in_thread(app, "hypercorn") as http,
        chromium() as browser,
        visiting(browser, str(http.base_url)) as console,
    ):
        for task in ("Name a colour.", "And another."):
            console.send(task, until="Cut off")
            usage = shop.ended[-1].usage
            counts = f"· {usage.tokens} tokens ({usage.input_tokens} in, 20 out)"
            expect(console.turns.last.locator(".work > summary")).to_contain_text(counts)
            assert console.card("a").locator(".text").text_content() == shop.ended[-1].outputs["a"]
        expect(console.answers).to_have_text([re.compile(r"\S")] * 2)
    first, second = (result.usage.input_tokens for result in shop.ended)
    assert second > first + 3 * 8  # each agent has read the first answer
