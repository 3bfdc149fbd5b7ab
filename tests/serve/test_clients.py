"""The real `ai` package and `@ag-ui/client`."""

import subprocess
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from meshflow import Agent, WebSearch
from tests.models.searching import TEXT, model_at, searched
from tests.serve.desk import desk_app
from tests.serve.studio import Studio
from tests.support.server import Server

CLIENTS = Path(__file__).with_name("clients")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (CLIENTS / "node_modules").exists(),
        reason="run `npm install --prefix tests/serve/clients`",
    ),
]


def drive(command, client):
    script, *options = command.split()
    url = str(client.base_url).rstrip("/")
    done = subprocess.run(["node", CLIENTS / script, url, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["vercel.mjs ai6", "vercel.mjs ai7", "ag_ui.mjs"])
def test_a_real_client_holds_a_conversation(serve, server, store, journal, command):
    def gate(request):
        store.is_open = request.path_params["state"] == "open"
        return Response()

    app = desk_app(store.agent(), journal=journal)
    routes = [Route("/gate/{state}", gate), Mount("", app)]
    drive(command, serve(Starlette(routes=routes, lifespan=app.lifespan), server))
    assert store.effects == ["ship 7", "refund 8", "refund 0", "refund 1"]


@pytest.mark.parametrize("command", ["sources.mjs ai6", "sources.mjs ai7"])
def test_real_clients_get_searches_and_sources(serve, journal, command):
    with Server(searched) as server:
        agent = Agent("a", model=model_at(server, "messages"), tools=[WebSearch()])
        drive(command, serve(desk_app(agent, journal=journal, enable=[])))
    assert len(server.requests) == 4
    for second_turn in server.requests[1::2]:
        assert [each["content"] for each in second_turn.json["messages"]] == ["Go", TEXT, "More"]


@pytest.mark.parametrize("enable", [["threads"], []], ids=["threads", "history"])
@pytest.mark.parametrize(
    "command", ["vercel_tools.mjs ai6", "vercel_tools.mjs ai7", "ag_ui_tools.mjs"]
)
def test_a_real_client_streams_arguments_and_runs_tools(serve, journal, command, enable):
    with (studio := Studio()).server:
        drive(
            " ".join([command, *enable]),
            serve(desk_app(studio.agent(), journal=journal, enable=enable)),
        )
    refunds = [50] if command.startswith("ag_ui") else [1, 2, 3, 4]
    written = ["a long story", "again", "x", "slowly"]
    written += ["meanwhile", "instead"] * command.startswith("ag_ui")
    expected = [*map("write {}".format, written), *map("refund {}".format, refunds)]
    assert sorted(studio.effects) == sorted(expected)
