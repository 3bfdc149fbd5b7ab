"""A list of tasks, each with its own agent, run in order or as their inputs become ready."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import FINISHED, Result
from meshflow._engine.activity import Slots
from meshflow._engine.context import Body
from meshflow._engine.stream import Stream, chunks_of, drain
from meshflow._nodes import prompts
from meshflow._nodes.crew.task import Task, execute_task, fill, placeholders_in, saved_value
from meshflow._nodes.members import (
    agents_in,
    answers_among,
    check_identity,
    error_policy,
    name_after,
)
from meshflow._nodes.node import AgentMap, Node, has_flow, kind_of, start
from meshflow._nodes.options import RunOptions, job_of
from meshflow._steps.settings import NodeContext, Settings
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
    """Tasks that feed one another. As a node, it gets its task as the input `task`.

    Args:
        tasks: In order. The last that has an answer gives the crew's.
        agents: Optional. If given, every task must be done by these.
        process: `sequential` runs the tasks in order; `parallel` runs each once its `context` is
            done.
        on_error: `cancel` stops at the first failure; `continue` goes on without a failed task,
            and skips those whose `context` names it.
        max_concurrency: How many tasks may be at work at once.
        name: By default, made from the agents' names.
        description: What it is good for, as told to a model that chooses between nodes.
    """

    tasks: tuple[Task, ...] = attrs.field(converter=_tasks)
    agents: tuple[Node[Any], ...] = attrs.field(default=(), converter=_agents, kw_only=True)
    process: str = attrs.field(default="sequential", converter=_process, kw_only=True)
    on_error: str = attrs.field(default="cancel", converter=error_policy, kw_only=True)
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
        """Run to the end. If the run fails, the failure that ended it is raised."""
        return await drain(self.kickoff_stream(inputs, **options))

    def kickoff_stream(
        self, inputs: Mapping[str, object] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[StreamChunk]:
        """Every event of a run. Failures arrive as `error` chunks, and are not raised."""
        if not isinstance(inputs, Mapping | None):
            raise TypeError(f"inputs must be a dict, not {type(inputs).__name__}")
        texts = {key: str(value) for key, value in (inputs or {}).items()}
        return chunks_of(start(self, job_of(options, inputs=texts), options))

    def _with_inputs(self, inputs: Mapping[str, object]) -> tuple[str, Body[Settings]]:
        texts = {key: str(value) for key, value in inputs.items()}
        asked = "\n\n".join(fill(task.description, texts) for task in self.tasks)
        return asked, partial(self._work, texts)

    def _with_values(self, failed: Result[Any], saved: list[Any]) -> Result[Any]:
        results = list(failed.task_outputs)
        for index, (task, result) in enumerate(zip(self.tasks, results, strict=False)):
            if result is not None and result.status in FINISHED:
                value = saved_value(task, result.output, saved[index] if saved else None)
                results[index] = attrs.evolve(result, value=value)
        return attrs.evolve(failed, task_outputs=results)

    def _kind(self) -> str:
        return f"{self.process} crew"

    def _agents(self) -> AgentMap:
        return self._agent_map

    def _has_flow(self) -> bool:
        return any(has_flow(task.agent) for task in self.tasks)

    def _check_nestable(self) -> None:
        if missing := missing_inputs(self, {"task": ""}):
            raise ValueError(
                f"the crew {self.name} needs {missing}, but a nested crew's only input is 'task'; "
                "a Flow can give it others, with ctx.run(crew, {...})"
            )

    async def _execute(self, ctx: NodeContext) -> Result[Any]:
        return await self._work({"task": ctx.task}, ctx)

    async def _work(self, inputs: Mapping[str, str], ctx: NodeContext) -> Result[Any]:
        results: list[Result[Any] | None] = [None] * len(self.tasks)
        ctx.amend_result(lambda result: attrs.evolve(result, task_outputs=list(results)))
        if missing := missing_inputs(self, inputs):
            given = ", ".join(map(repr, inputs)) or "none"
            raise ValueError(f"the crew {self.name} has no input for {missing}; it got {given}")
        tasks = enumerate(self.tasks)
        ctx.recorder.require_children(
            lambda: {(f"task {n}",): task.agent.name for n, task in tasks}
        )
        perform = partial(self._perform, ctx, inputs, results)
        if self.process == "parallel":
            await perform_as_ready(ctx, perform, self._needs, self.max_concurrency)
        else:
            for index in range(len(self.tasks)):
                await perform(index)
        return answers_among(ctx, results)[-1]

    async def _perform(
        self,
        ctx: NodeContext,
        inputs: Mapping[str, str],
        results: list[Result[Any] | None],
        index: int,
    ) -> None:
        task = self.tasks[index]
        sees_all = task.context is None and self.process == "sequential"
        outputs = []
        for earlier in range(index) if sees_all else self._needs[index]:
            if (result := results[earlier]) is not None and result.status != "failed":
                label = f"task {earlier + 1}: {self.tasks[earlier].agent.name}"
                outputs.append((label, result.output))
            elif not sees_all:
                return
        prompt = fill(prompts.with_expected_output(task.description, task.expected_output), inputs)
        # A nested crew sends no task chunks, since its indexes would mix with an outer crew's.
        description = fill(task.description, inputs) if ctx.is_root else None
        await ctx.call(
            (f"task {index}",),
            task.agent.name,
            partial(execute_task, task, description),
            prompts.with_earlier_work(prompt, outputs),
            kind=kind_of(task.agent),
            inputs=partial(_made_of, task, inputs, ctx.task, outputs),
            check=self.on_error == "cancel",
            share="whole" if index == len(self.tasks) - 1 else None,
            task_index=index if ctx.is_root else None,
            on_result=partial(results.__setitem__, index),
        )


def _made_of(
    task: Task, inputs: Mapping[str, str], own_task: str, outputs: list[tuple[str, str]]
) -> list[str]:
    """For its fingerprint. The crew's own task is left out, since meshflow may have worded it."""
    others = {key: text for key, text in inputs.items() if text != own_task}
    texts = [fill(text, others) for text in (task.description, task.expected_output)]
    return [*texts, *(output for _, output in outputs)]


def inputs_of(crew: Crew) -> list[str]:
    """The names that its tasks use, in order."""
    return list(dict.fromkeys(name for task in crew.tasks for name in placeholders_in(task)))


def missing_inputs(crew: Crew, inputs: Mapping[str, object]) -> str:
    """The names that its tasks use and `inputs` lacks, quoted for an error. Empty if none."""
    return ", ".join(repr(name) for name in inputs_of(crew) if name not in inputs)


async def perform_as_ready(
    ctx: NodeContext,
    perform: Callable[[int], Awaitable[None]],
    needs: Sequence[Iterable[int]],
    limit: int | None,
) -> None:
    """Perform each index once those that it needs are done. Of those ready, the lowest is first."""
    graph = graphlib.TopologicalSorter(dict(enumerate(needs)))
    graph.prepare()
    ready: list[int] = []
    slots = Slots(None if limit is None or limit >= len(needs) else limit)

    def start_ready() -> None:
        for index in graph.get_ready():
            heapq.heappush(ready, index)
            group.start(perform_lowest, slots)

    async def perform_lowest(slots: Slots) -> None:
        async with slots.hold():
            index = heapq.heappop(ready)
            await perform(index)
            graph.done(index)
            start_ready()

    async with ctx.open_group() as group:
        start_ready()
