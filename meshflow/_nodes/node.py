"""What all nodes have in common."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message, ToolCall, ToolSpec
from meshflow._data.results import Result, T_co
from meshflow._engine.context import Body, Context
from meshflow._engine.options import Approver, Options
from meshflow._engine.reader import Reader
from meshflow._engine.run import Run
from meshflow._engine.stream import Stream
from meshflow._steps.budget import Budget
from meshflow._steps.meter import require_prices
from meshflow._util import checks
from meshflow.models._base import Model
from meshflow.models._names import check_model, resolve_model
from meshflow.tools._base import Action, CallSite, Tool, wire_name

U = TypeVar("U")

AgentMap = Mapping[str | int, Any]
"""The agents known to be in a tree, by name; or by identity, for one that is always quiet."""


class RunOptions(TypedDict, total=False):
    """The keywords of `run`, `stream`, `stream_chunks`, `kickoff` and `kickoff_stream`."""

    history: Iterable[Message]
    """The conversation so far, which every agent sees."""
    deps: Any
    """Anything of yours, for tools and flows."""
    model: Model | str | None
    """Overrides every agent's model."""
    timeout: float | None
    """Wall-clock seconds for the whole run."""
    budget: Budget | None
    approve: Approver | None
    """Awaited for each call that needs approval. Returns `True`, or `False` or a reason."""
    on_chunk: Callable[[StreamChunk], object] | None
    """Sees every chunk in order, even once the reader has gone."""
    on_end: Callable[[Result[Any]], Awaitable[object]] | None
    """Awaited once before `done`, however the run ends, and shielded from cancellation."""
    buffer_size: int
    """How many chunks may wait for the reader before the agents checkpoint. 64 by default."""


class Node(abc.ABC, Generic[T_co]):
    """Anything that takes a task and streams an answer. It holds no state of any run."""

    __slots__ = ()

    name: str
    description: str

    async def run(self, task: str, **options: Unpack[RunOptions]) -> Result[T_co]:
        """Run to the end. If the run fails, its root cause is raised."""
        return await drain(self.stream_chunks(task, **options))

    def stream_chunks(self, task: str, **options: Unpack[RunOptions]) -> Stream[StreamChunk]:
        """Every event of a run. Failures arrive as `error` chunks, and are not raised."""
        return Stream(self._open(task, options))

    @abc.abstractmethod
    async def _execute(self, ctx: Context, task: str) -> str | Result[Any]:
        """Do the work, calling other nodes through `ctx`."""

    def _agents(self) -> AgentMap:
        return {}

    def _check_nestable(self) -> None:
        """Raise `ValueError` if a task is not all that this node needs."""

    def _as_tool(self, delegate: Delegate | None = None) -> Tool:
        """This node as a tool of one parameter, its task. `delegate` replaces the plain call."""

        def prepare(call: ToolCall) -> Action:
            if not isinstance(task := call.args.get("task"), str):
                raise ValueError("`task` must be given, as a string")

            async def act(site: CallSite) -> str:
                return await (delegate or _delegate)(site, self, task)

            return act

        task = {"type": "string", "description": "Everything it needs to know to do the work."}
        parameters = {"type": "object", "properties": {"task": task}, "required": ["task"]}
        description = self.description or f"Give a task to {self.name}."
        return Tool(ToolSpec(wire_name(self.name), description, parameters), prepare, source=self)

    def _open(
        self, task: str, keywords: RunOptions, *, body: Body | None = None, can_reset: bool = True
    ) -> Reader:
        checks.instance("task", task, str)
        if unknown := keywords.keys() - RunOptions.__annotations__.keys():
            known = ", ".join(RunOptions.__annotations__)
            raise TypeError(f"a run has no keyword {min(unknown)!r}; it takes {known}")
        options = Options(**keywords)
        check_model(options.model)

        async def begin(ctx: Context, task: str) -> str | Result[Any]:
            if options.budget is not None and options.budget.cost_usd is not None:
                for agent in self._agents().values():
                    require_prices(resolve_model(options.model or agent.model))
            return await (body or self._execute)(ctx, task)

        return Reader(Run(self.name, begin, task, options, can_reset=can_reset))


Delegate = Callable[[CallSite, Node[Any], str], Awaitable[str]]


async def _delegate(site: CallSite, node: Node[Any], task: str) -> str:
    return (await site.call(node, task)).output


async def drain(stream: Stream[Any]) -> Result[Any]:
    async with stream:
        result = await stream.wait()
    if (fatal := stream._reader.run.fatal) is not None:
        raise fatal
    return result


def raising_stream(reader: Reader, pick: Callable[[StreamChunk], U | None]) -> Stream[U]:
    """A stream with no room for `error` chunks, which ends by raising a failed run's cause."""
    run = reader.run

    def convert(chunk: StreamChunk) -> U | None:
        if chunk.kind == "done" and run.fatal is not None:
            if isinstance(run.fatal, StopAsyncIteration):  # it would pass for the stream's end
                raise RuntimeError("the run failed with StopAsyncIteration") from run.fatal
            raise run.fatal
        return pick(chunk)

    return Stream(reader, convert)


def check_identity(node: Node[Any]) -> None:
    checks.instance("description", node.description, str)
    if not checks.instance("name", node.name, str).strip():
        raise ValueError("name must not be blank")


def checked_members(members: Iterable[Node[Any]]) -> tuple[Node[Any], ...]:
    nodes = checks.each("agents", members, Node)  # type: ignore[type-abstract]
    if not nodes:
        raise ValueError("agents must have at least one member")
    return nodes


def agents_in(nodes: Iterable[Node[Any]]) -> dict[str | int, Any]:
    """The agents beneath `nodes`. Chunks and outputs go by name, so no two may share one."""
    agents: dict[str | int, Any] = {}
    for node in {id(node): node for node in nodes}.values():
        node._check_nestable()
        for name, agent in node._agents().items():
            known = agents.setdefault(name, agent)
            if known is not agent and known != agent:
                raise ValueError(f"two different agents are named {name!r}")
    return agents


def name_after(nodes: Iterable[Node[Any]]) -> str:
    """A composite's default name. It is in chunks and prompts, so it is kept short."""
    names = list(dict.fromkeys(node.name for node in nodes))
    if len(names) > 4:
        names[3:] = [f"{len(names) - 3} more"]
    return "+".join(names)[:100]
