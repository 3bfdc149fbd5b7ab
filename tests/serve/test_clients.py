"""The real `ai` package and `@ag-ui/client`, against an App with threads."""

import subprocess
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from tests.serve.desk import desk_app

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).with_name("clients")


@pytest.mark.parametrize("command", ["vercel.mjs ai6", "vercel.mjs ai7", "ag_ui.mjs"])
def test_a_real_client_holds_a_conversation(serve, server, store, journal, command):
    if not (CLIENTS / "node_modules").exists():
        pytest.skip("run `npm install --prefix tests/serve/clients`")

    def gate(request):
        store.is_open = request.path_params["state"] == "open"
        return Response()

    app = desk_app(store.agent(), journal=journal)
    routes = [Route("/gate/{state}", gate), Mount("", app)]
    url = str(serve(Starlette(routes=routes, lifespan=app.lifespan), server).base_url).rstrip("/")
    script, *options = command.split()
    done = subprocess.run(["node", CLIENTS / script, url, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert store.effects == ["ship 7", "refund 8", "refund 0", "refund 1"]
