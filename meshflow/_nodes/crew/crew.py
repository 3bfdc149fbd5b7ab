"""A list of tasks, each with its own agent, run in order or as their inputs become ready."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.group import open_group
from meshflow._engine.stream import Stream
from meshflow._nodes.crew.task import Task, fill
from meshflow._nodes.node import (
    AgentMap,
    Node,
    RunOptions,
    agents_in,
    check_identity,
    drain,
    name_after,
)
from meshflow._nodes.prompts import with_earlier_work
from meshflow._nodes.team import error_policy, last_success
from meshflow._util import checks


def _tasks(tasks: Iterable[Task]) -> tuple[Task, ...]:
    if not (checked := checks.each("tasks", tasks, Task)):
        raise ValueError("tasks must have at least one Task")
    return checked


def _agents(agents: Iterable[Node[Any]]) -> tuple[Node[Any], ...]:
    return checks.each("agents", agents, Node)  # type: ignore[type-abstract]


def _process(value: str) -> str:
    return checks.choice("process", value, ("sequential", "parallel"))


def _default_name(crew: Crew) -> str:
    return name_after(task.agent for task in crew.tasks)


@attrs.frozen
class Crew(Node[Any]):
    """Tasks that feed one another. As a node, it gets its task as the input `task`."""

    tasks: tuple[Task, ...] = attrs.field(converter=_tasks)
    agents: tuple[Node[Any], ...] = attrs.field(default=(), converter=_agents, kw_only=True)
    """Optional. If given, every task must be done by these."""
    process: str = attrs.field(default="sequential", converter=_process, kw_only=True)
    on_error: str = attrs.field(default="cancel", converter=error_policy, kw_only=True)
    """`continue` goes on without a failed task, and skips those whose `context` names it."""
    max_concurrency: int | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(default=attrs.Factory(_default_name, takes_self=True), kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    _agent_map: AgentMap = attrs.field(init=False, repr=False, eq=False)
    _needs: tuple[tuple[int, ...], ...] = attrs.field(init=False, repr=False, eq=False)
    """Each task's `context`, as positions."""

    @_agent_map.default
    def _gather_agents(self) -> AgentMap:
        return agents_in(task.agent for task in self.tasks)

    @_needs.default
    def _locate_contexts(self) -> tuple[tuple[int, ...], ...]:
        positions: dict[Task, int] = {}
        needs = []
        for index, task in enumerate(self.tasks):
            context = dict.fromkeys(task.context or ())
            if not all(earlier in positions for earlier in context):
                raise ValueError(
                    f"the context of tasks[{index}] names a task that does not come before it"
                )
            needs.append(tuple(positions[earlier] for earlier in context))
            positions[task] = index
        return tuple(needs)

    def __attrs_post_init__(self) -> None:
        check_identity(self)
        checks.count("max_concurrency", self.max_concurrency, minimum=1, optional=True)
        if self.agents:
            agents_in((*(task.agent for task in self.tasks), *self.agents))
            listed = agents_in(self.agents)
            for name in self._agent_map:
                if isinstance(name, str) and name not in listed:
                    raise ValueError(f"{name!r} has a task, but is not one of the crew's agents")

    async def kickoff(
        self, inputs: Mapping[str, object] | None = None, **options: Unpack[RunOptions]
    ) -> Result[Any]:
        """Run to the end. If the run fails, its root cause is raised."""
        return await drain(self.kickoff_stream(inputs, **options))

    def kickoff_stream(
        self, inputs: Mapping[str, object] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[StreamChunk]:
        """Every event of a run. Failures arrive as `error` chunks, and are not raised."""
        if not isinstance(inputs, Mapping | None):
            raise TypeError(f"inputs must be a dict, not {type(inputs).__name__}")
        texts = {key: str(value) for key, value in (inputs or {}).items()}
        asked = "\n\n".join(fill(task.description, texts) for task in self.tasks)
        return Stream(self._open(asked, options, body=partial(self._work, inputs=texts)))

    def _agents(self) -> AgentMap:
        return self._agent_map

    def _check_nestable(self) -> None:
        if missing := self._missing_from({"task": ""}):
            raise ValueError(
                f"the crew {self.name} needs {missing}, but a nested crew's only input is 'task'"
            )

    def _missing_from(self, inputs: Mapping[str, str]) -> str:
        wanted = dict.fromkeys(name for task in self.tasks for name in task._placeholders())
        return ", ".join(repr(name) for name in wanted if name not in inputs)

    async def _execute(self, ctx: Context, task: str) -> Result[Any]:
        return await self._work(ctx, task, inputs={"task": task})

    async def _work(self, ctx: Context, _: str, *, inputs: Mapping[str, str]) -> Result[Any]:
        ctx.task_outputs = [None] * len(self.tasks)
        if missing := self._missing_from(inputs):
            given = ", ".join(map(repr, inputs)) or "none"
            raise ValueError(f"the crew {self.name} has no input for {missing}; it got {given}")
        if self.process == "parallel":
            await self._perform_as_ready(ctx, inputs)
        else:
            for index in range(len(self.tasks)):
                await self._perform(ctx, inputs, index)
        return last_success(ctx, ctx.task_outputs)

    async def _perform_as_ready(self, ctx: Context, inputs: Mapping[str, str]) -> None:
        unmet = [len(needs) for needs in self._needs]
        needed_by: list[list[int]] = [[] for _ in self.tasks]
        for index, needs in enumerate(self._needs):
            for earlier in needs:
                needed_by[earlier].append(index)
        ready = [index for index, count in enumerate(unmet) if not count]  # sorted, so a heap
        free = self.max_concurrency or len(self.tasks)

        def start_ready() -> None:
            nonlocal free
            while ready and free:
                free -= 1
                group.start(perform, heapq.heappop(ready))

        async def perform(index: int) -> None:
            nonlocal free
            await self._perform(ctx, inputs, index)
            free += 1
            for later in needed_by[index]:
                unmet[later] -= 1
                if not unmet[later]:
                    heapq.heappush(ready, later)
            start_ready()

        async with open_group(ctx) as group:
            start_ready()

    async def _perform(self, ctx: Context, inputs: Mapping[str, str], index: int) -> None:
        task, results = self.tasks[index], ctx.task_outputs
        sees_all = task.context is None and self.process == "sequential"
        outputs = []
        for earlier in range(index) if sees_all else self._needs[index]:
            if (result := results[earlier]) is not None and result.status != "failed":
                label = f"task {earlier + 1}: {self.tasks[earlier].agent.name}"
                outputs.append((label, result.output))
            elif not sees_all:
                return
        child = ctx.child(task.agent, with_earlier_work(task._prompt(inputs), outputs))
        child.body = task._execute
        if ctx.parent is None:  # a nested crew is all one task, or none, to the stream's reader
            child.task_index, child.task_description = index, fill(task.description, inputs)
        try:
            await child.execute(check=self.on_error == "cancel")
        finally:
            results[index] = child.outcome() if child.began else None
