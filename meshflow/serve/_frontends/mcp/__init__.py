"""A node as an MCP server's one tool. `server` serves its calls, over `http` or `stdio`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import anyio
from starlette.exceptions import HTTPException

from meshflow._engine.job import Job
from meshflow._runs.view import Render, RunEvent, RunView
from meshflow.serve._frontends.front_end import FrontEnd
from meshflow.serve._frontends.progress import progress_of

WRITING_SECONDS = 2
"""While tokens come, a host hears of that this often. Many give up on a call that is silent."""


class Mcp(FrontEnd):
    """A call is an attached run, so it ends if its client cancels or leaves."""

    path, is_chat = "/mcp", False

    def read(self, body: object) -> Job:
        """`body` has the call's arguments. Those beside `task` are a Crew's inputs."""
        assert isinstance(body, Mapping)
        inputs: dict[str, Any] = dict(body)
        if not isinstance(task := inputs.pop("task", None), str | None):
            raise HTTPException(422, "`task` must be a string")
        return Job(task=task, inputs=inputs or None, is_chat=True)

    def renderer(self, run: RunView | None = None) -> Render:
        """It gives the message of a progress notification, if an event deserves one."""
        told = -math.inf

        def render(event: RunEvent) -> str:
            nonlocal told
            if not (chunk := event[1]).is_token and chunk.kind != "reasoning":
                return progress_of(chunk)
            if (now := anyio.current_time()) < told + WRITING_SECONDS:
                return ""
            told = now
            return f"{chunk.node_name} is {'writing' if chunk.is_token else 'thinking'}"

        return render
