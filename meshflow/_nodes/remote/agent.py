"""The definition of a remote agent."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

import attrs
import httpx2

from meshflow._data.results import Result
from meshflow._engine.stream import Stream, raising
from meshflow._http.headers import checked_headers
from meshflow._http.pool import Pool
from meshflow._http.secrets import redacted_url
from meshflow._http.urls import endpoint
from meshflow._nodes.agent import Agent, execute_agent, own_token
from meshflow._nodes.assignment import Assignment
from meshflow._nodes.members import check_identity
from meshflow._nodes.node import AgentMap, Node, start
from meshflow._nodes.options import RunOptions, job_of
from meshflow._nodes.remote.client import Client
from meshflow._nodes.remote.relay import Relay, cancel, logger, saved_tasks
from meshflow._steps.settings import NodeContext
from meshflow._steps.step import Step
from meshflow._util import checks

CARD_PATH = "/.well-known/agent-card.json"
MAX_REPLIES = 1000


def _stripped(url: str) -> str:
    return checks.instance("url", url, str).strip()


def _card_url(url: str) -> httpx2.URL:
    beneath = endpoint("url", url, CARD_PATH)
    return httpx2.URL(url) if httpx2.URL(url).path.endswith(".json") else beneath


def _headers(headers: Mapping[str, str] | None) -> httpx2.Headers:
    return checked_headers({} if headers is None else checks.instance("headers", headers, Mapping))  # type: ignore[type-abstract]


@attrs.frozen
class RemoteAgent(Node[None]):
    """An agent on a server that speaks A2A 1.0. Leaving its stream cancels its task there.

    Args:
        url: The address of its card, or the one beneath which `/.well-known/agent-card.json` is.
        name: What chunks, outputs and other nodes call it.
        description: What it is good for, as told to a model that chooses between nodes.
        headers: Sent with each request to the origin of `url`, and to no other.
        http_client: Your own `httpx2.AsyncClient`, which meshflow never closes.
    """

    url: str = attrs.field(
        converter=_stripped, repr=lambda url: repr(redacted_url(httpx2.URL(url)))
    )
    name: str = attrs.field(kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    headers: Mapping[str, str] = attrs.field(
        default=None, converter=_headers, kw_only=True, repr=False, hash=False
    )
    http_client: httpx2.AsyncClient | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        check_identity(self)
        _card_url(self.url)
        if self.http_client is not None:
            checks.instance("http_client", self.http_client, httpx2.AsyncClient)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[str]:
        """Its tokens. If the run fails, the failure that ended it is raised."""
        body = partial(self._execute, can_reset=False)
        return raising(start(self, job_of(options, task=task), options, body=body), own_token)

    def _kind(self) -> str:
        return "remote agent"

    def _agents(self) -> AgentMap:
        return {self.name: self}

    async def _execute(self, ctx: NodeContext, *, can_reset: bool = True) -> Result[Any]:
        async with Relay(ctx, _client_of(self, Step(ctx).pool)) as relay:
            assignment = Assignment(
                tools=relay.tools,
                conversation=relay.opening,
                write=relay.write,
                can_reset=can_reset,
            )
            return await execute_agent(Agent(self.name, max_steps=MAX_REPLIES), assignment, ctx)


def _client_of(agent: RemoteAgent, pool: Pool) -> Client:
    return Client(agent.name, _card_url(agent.url), agent.headers, agent.http_client or pool)


async def cancel_saved(name: str, agent: object, sent: Mapping[str, Any]) -> None:
    """Cancel an earlier attempt's task. `agent` is what the run's node has under `name`."""
    for task in list(saved_tasks(sent).values())[-1:]:
        if not isinstance(agent, RemoteAgent):
            cause = "only a Flow's or a tool's own code knows that agent"
            logger.warning("the task %r of %r may go on, since %s", task.id, name, cause)
            continue
        async with Pool() as pool:
            try:
                await cancel(client := _client_of(agent, pool), task)
            finally:
                await client.close()
