"""An agent whose model streams its arguments from a real server, with tools on both sides."""

import json

from meshflow import Agent, ClientTools, tool
from meshflow.models import OpenAIChat
from tests.models.wire import streamed_call
from tests.support.server import CUT, DONE, Response, Server, answer


class Studio:
    """The user says `TOOL JSON`, perhaps several times with ` and `. The reply has the results.

    With `breaking` in front, the first request for that task is cut amid its arguments.
    """

    def __init__(self):
        self.effects, self._broken = [], set()
        self.server = Server(self._respond)

    def _respond(self, received):
        messages = received.json["messages"]
        start = max(
            i for i, m in enumerate(messages) if m["role"] == "user" and m["content"][0] != "["
        )
        task, since = messages[start]["content"], messages[start + 1 :]
        if since or "{" not in task:
            told = since or messages
            return answer("Got ", " | ".join(m["content"] for m in told if m["role"] == "tool"))
        events = []
        for index, order in enumerate(task.removeprefix("breaking ").split(" and ")):
            name, arguments = order.split(" ", 1)
            pieces = (arguments[at : at + 4] for at in range(0, len(arguments), 4))
            events += streamed_call("chat", name, f"c{index}", *pieces, index=index)
        if task.startswith("breaking ") and task not in self._broken:
            self._broken.add(task)
            return Response([*events[:3], CUT])
        return Response([*events, DONE])

    async def write(self, text: str) -> str:
        self.effects.append(f"write {text}")
        return f"wrote {text}"

    async def refund(self, cents: int) -> str:
        self.effects.append(f"refund {cents}")
        return f"refunded {cents}"

    def locate(self, precise: bool = False) -> str:
        self.effects.append("the server ran a client's tool")

    def agent(self):
        model = OpenAIChat("m", base_url=self.server.url)
        refund = tool(self.refund, needs_approval=True, editable=True)
        tools = [self.write, refund, tool(self.locate, on_client=True)]
        helper = Agent("helper", model=model, tools=tools)
        later = tool(self.write, name="later", background=True)
        return Agent("artist", model=model, tools=[*tools, helper, later, ClientTools()])


def order(name, **arguments):
    return f"{name} {json.dumps(arguments)}"
