"""Renew docs/page.png, from a scripted team. It needs the `test` extra and `chromium`.

.venv/bin/python -m scripts.page_screenshot
"""

import anyio
from playwright.sync_api import expect

from meshflow import Agent, Team, ToolCall, ToolContext, Usage
from meshflow.models import Price
from meshflow.serve import App
from meshflow.testing import ScriptedModel
from tests.serve.page.console import chromium
from tests.serve.servers import in_thread

TASK = "Plan a weekend in Paris for two, by train from London."
ANSWER = """\
## A weekend in Paris, for about £640

- **Friday:** the 09:31 from St Pancras, then lunch by the Canal Saint-Martin.
- **Saturday** is the dry day: the Marché d'Aligre early, and the Coulée verte to the Bastille.
- **Sunday:** the Musée d'Orsay, booked ahead, and the 18:13 home.
"""


async def search_trains(day: str) -> str:
    await anyio.sleep(0.7)
    return "07:01, 09:31, 12:31; from £78"


async def forecast(city: str) -> str:
    await anyio.sleep(0.3)
    return "Sat 19°C, sun; Sun 14°C, showers"


async def find_hotels(ctx: ToolContext, max_price: int) -> str:
    await ctx.progress("Checked 12 of 40 hotels")
    await anyio.sleep(1.2)
    return "3 have a room, from £164"


def agent(name, text, tool=None, **arguments):
    words = [step for word in text.split(" ") for step in (f"{word} ", 0.03)]
    replies = [[0.3, *words, Usage(input_tokens=380 + 4 * len(text), output_tokens=len(text) // 3)]]
    if tool is not None:
        usage = Usage(input_tokens=310, output_tokens=24)
        replies.insert(0, [0.4, ToolCall(tool.__name__, arguments), usage])
    model = ScriptedModel(*replies, price=Price(input=1, output=5))
    return Agent(name, model=model, tools=[tool] if tool else [])


def trip_planner():
    research = [
        agent("travel", "Take the 09:31. A return is £156 each.", search_trains, day="Friday"),
        agent(
            "sights",
            "Spend Saturday outdoors, and keep the museums for Sunday.",
            forecast,
            city="Paris",
        ),
        agent(
            "lodging",
            "Stay by the canal, ten minutes from the station.",
            find_hotels,
            max_price=180,
        ),
    ]
    return Team([Team(research, "parallel"), agent("writer", ANSWER)], name="trip planner")


def main():
    with in_thread(App(trip_planner()), "uvicorn") as http, chromium() as browser:
        page = browser.new_page(viewport={"width": 1120, "height": 1030}, device_scale_factor=1.5)
        page.goto(str(http.base_url))
        page.get_by_label("Message").fill(TASK)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".markdown")).to_be_visible()
        page.mouse.move(0, 0)
        page.screenshot(path="docs/page.png")


if __name__ == "__main__":
    main()
