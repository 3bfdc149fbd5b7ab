"""An App's settings, checked against one another."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
from starlette.requests import Request

from meshflow._data.messages import ToolCall
from meshflow._http.connections import Connections
from meshflow._journal.journal import Journal, is_in_memory
from meshflow._journal.queue import RunQueue
from meshflow._nodes.node import Node, agents_of
from meshflow._nodes.options import RunOptions
from meshflow._runs.memory import MemoryStore
from meshflow._runs.replica import ServiceConfig
from meshflow._runs.store import Store
from meshflow._util import checks
from meshflow._util.awaitables import settled
from meshflow.models._names import check_default_model
from meshflow.serve._web.access import AccessPolicy


class RunSettings(RunOptions, total=False):
    """What an App's `prepare` returns: any keywords of a run, and its owner."""

    owner: str
    """Only requests with the same owner can read or stop the run."""


Prepare = Callable[[Request], RunSettings | Awaitable[RunSettings]]
PrepareResume = Callable[[str, str], RunSettings | Awaitable[RunSettings]]
MayAnswer = Callable[[Request, str, ToolCall], bool | Awaitable[bool]]


@attrs.frozen(kw_only=True, repr=False)
class Config:
    """See `App`."""

    node: Node[Any]
    prepare: Prepare | None
    store: Store
    token: str | None
    allowed_hosts: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    max_runs: int
    max_body_bytes: int
    background_timeout: float
    journal: Journal | None
    prepare_resume: PrepareResume | None
    may_answer: MayAnswer | None
    queue: RunQueue | None
    debug: bool
    fast: bool
    owners_may_answer: bool = False
    """The command's `--approvals`."""
    access: AccessPolicy = attrs.field(init=False)
    connections: Connections = attrs.field(init=False)
    """Open for the App's lifespan."""

    @access.default
    def _access(self) -> AccessPolicy:
        return AccessPolicy(self.token, self.allowed_hosts, self.allowed_origins)

    @connections.default
    def _connections(self) -> Connections:
        return Connections(fast=self.fast)

    def __attrs_post_init__(self) -> None:
        checks.instance("node", self.node, Node)  # type: ignore[type-abstract]
        checks.instance("store", self.store, Store)  # type: ignore[type-abstract]
        for name in ("prepare", "prepare_resume", "may_answer"):
            checks.function(name, getattr(self, name))
        checks.count("max_runs", self.max_runs, minimum=1)
        checks.count("max_body_bytes", self.max_body_bytes, minimum=1)
        checks.amount("background_timeout", self.background_timeout)
        checks.instance("debug", self.debug, bool)
        if self.journal is not None:
            checks.instance("journal", self.journal, Journal)
        if self.queue is not None:
            checks.instance("queue", self.queue, RunQueue)  # type: ignore[type-abstract]
        if self.can_pause or self.queue is not None:
            self._check_durability()

    @property
    def takes_answers(self) -> bool:
        return self.may_answer is not None or self.owners_may_answer

    @property
    def can_pause(self) -> bool:
        """Whether runs have a journal, if only one in memory."""
        return self.journal is not None or self.takes_answers

    def _check_durability(self) -> None:
        has_shared_store = not isinstance(self.store, MemoryStore)
        has_shared_journal = self.journal is not None and not is_in_memory(self.journal)
        if self.queue is not None and not (has_shared_journal and has_shared_store):
            raise ValueError(
                "a queue's workers share a journal and Redis, so it needs journal= and store="
            )
        if has_shared_store and not has_shared_journal:
            raise ValueError(
                "replicas cannot share the paused runs of a journal in memory: "
                "give journal= a file or a postgresql:// URL"
            )
        if self.prepare is not None and self.prepare_resume is None:
            raise ValueError(
                "a run that is resumed has no request to give to prepare, "
                "so the App also needs prepare_resume(owner, run_id)"
            )
        if self.may_answer is not None and self.owners_may_answer:
            raise ValueError("the App has its own may_answer, so leave out --approvals")

    def check_models(self) -> None:
        """Raise `ValueError` if every run would fail for want of a model."""
        if self.prepare is None:  # which might give one
            for agent in agents_of(self.node).values():
                if agent.model is None:
                    check_default_model(agent.name)

    @property
    def service(self) -> ServiceConfig:
        same = ("node", "store", "max_runs", "background_timeout", "journal", "queue", "debug")
        return ServiceConfig(
            **{name: getattr(self, name) for name in same},
            can_pause=self.can_pause,
            resume_settings=self._settings_to_resume,
            may_have_on_end=self.prepare_resume is not None,
        )

    async def settings_for(self, request: Request) -> tuple[str, RunOptions]:
        """Returns the caller as an owner, and the keywords of any run that they start."""
        self.access.check(request)
        given: RunSettings = {} if self.prepare is None else await settled(self.prepare(request))
        return self._with_defaults("prepare", given)

    async def _settings_to_resume(self, owner: str, run_id: str) -> RunOptions:
        given: RunSettings = {}
        if self.prepare_resume is not None:
            given = await settled(self.prepare_resume(owner, run_id))
        return self._with_defaults("prepare_resume", given)[1]

    def _with_defaults(self, source: str, given: RunSettings) -> tuple[str, RunOptions]:
        checks.instance(f"what {source} returns", given, dict)
        if self.can_pause and (given.get("journal") or given.get("run_id")):
            raise ValueError(f"this App journals its runs itself, so {source} must give no other")
        settings = given | {"connections": given.get("connections") or self.connections}
        return checks.instance("owner", settings.pop("owner", ""), str), settings

    async def allows(self, request: Request, caller: str, owner: str, call: ToolCall) -> bool:
        """Returns whether `caller` may give the verdict on a call of `owner`'s run."""
        if self.may_answer is None:
            return self.owners_may_answer and caller == owner
        # Anything but `True` refuses, since the reason for a refusal would be truthy too.
        return await settled(self.may_answer(request, owner, call)) is True
