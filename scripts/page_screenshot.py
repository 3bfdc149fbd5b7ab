"""Renew docs/page.png, from a scripted team. It needs the `test` extra and `chromium`.

.venv/bin/python -m scripts.page_screenshot
"""

import anyio
from playwright.sync_api import expect

from meshflow import Agent, Team, ToolCall, ToolContext, Usage, tool
from meshflow.durable import Journal
from meshflow.models import Price
from meshflow.serve import App
from meshflow.testing import ScriptedModel
from tests.serve.page.console import chromium
from tests.serve.servers import in_thread

TASK = "Plan a weekend in Paris for two, by train from London."
EARLIER = {
    "Three days of walking in the Lake District": "completed",
    "Book the hotel in Lisbon": "paused",
}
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


@tool(needs_approval=True)
async def book(hotel: str) -> str:
    return f"{hotel} is booked"


def agent(name, text, fn=None, **arguments):
    words = [step for word in text.split(" ") for step in (f"{word} ", 0.03)]
    replies = [[0.3, *words, Usage(input_tokens=380 + 4 * len(text), output_tokens=len(text) // 3)]]
    if fn is not None:
        usage = Usage(input_tokens=310, output_tokens=24)
        replies.insert(0, [0.4, ToolCall(fn.__name__, arguments), usage])
    model = ScriptedModel(*replies, price=Price(input=1, output=5))
    return Agent(name, model=model, tools=[fn] if fn else [])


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
    writer = Agent("writer", model=agent("writer", ANSWER).model, tools=[book])
    return Team([Team(research, "parallel"), writer], name="trip planner")


def serving(journal):
    """As `meshflow dev` does. The earlier conversations get models that leave them as they are."""
    models = {
        "completed": lambda: ScriptedModel(*["Done."] * 4),
        "paused": lambda: ScriptedModel(*["Done."] * 3, ToolCall("book", {"hotel": "Alfama"})),
    }

    def prepare(request):
        status = request.query_params.get("as")
        return {"owner": "dev", "model": models[status]() if status else None}

    app = App(
        trip_planner(),
        journal=journal,
        prepare=prepare,
        prepare_resume=lambda owner, run_id: {},
        may_answer=lambda request, owner, call: True,
        enable=["threads", "messages", "retry"],
        debug=True,
    )
    return in_thread(app, "uvicorn")


def main():
    with Journal(":memory:") as journal, serving(journal) as http, chromium() as browser:
        for task, status in EARLIER.items():
            body = {"task": task, "thread": status, "background": True}
            http.once(http.post(f"/runs?as={status}", json=body).json()["id"], status)
        page = browser.new_page(viewport={"width": 1380, "height": 1060}, device_scale_factor=1.25)
        page.goto(str(http.base_url))
        page.get_by_label("Message").fill(TASK)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".markdown")).to_be_visible()
        expect(page.get_by_role("navigation")).not_to_contain_text("At work")
        page.mouse.move(0, 0)
        page.screenshot(path="docs/page.png")


if __name__ == "__main__":
    main()
