"""One piece of a Crew's work."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from meshflow._data.errors import OutputError
from meshflow._data.results import Result
from meshflow._nodes import prompts
from meshflow._nodes.agent import Agent, execute_agent
from meshflow._nodes.agent_loop import shape_of
from meshflow._nodes.assignment import Assignment
from meshflow._nodes.node import Node, agents_of, body_of
from meshflow._steps.settings import NodeContext
from meshflow._util import checks

_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)\}")


def fill(template: str, inputs: Mapping[str, str]) -> str:
    """Replace each `{identifier}` that `inputs` has, in one pass."""
    return _PLACEHOLDER.sub(lambda match: inputs.get(match[1], match[0]), template)


def _context(tasks: Iterable[Task] | None) -> tuple[Task, ...] | None:
    return None if tasks is None else checks.each("context", tasks, Task)


@attrs.frozen(eq=False)
class Task:
    """A piece of work and who does it. Tasks are compared by identity.

    Args:
        description: What to do. `{identifier}` is replaced from the Crew's inputs.
        agent: The Agent, or any other node, that does it.
        expected_output: What the answer should be like. It may have `{identifier}`s too.
        context: The earlier tasks whose outputs this one needs.
        output_type: Replaces the agent's own for this task.
    """

    description: str
    agent: Node[Any] = attrs.field(kw_only=True)
    expected_output: str = attrs.field(default="", kw_only=True)
    context: tuple[Task, ...] | None = attrs.field(
        default=None, converter=_context, kw_only=True, repr=False
    )
    output_type: Any = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not checks.instance("description", self.description, str).strip():
            raise ValueError("a task's description must not be blank")
        checks.instance("agent", self.agent, Node)  # type: ignore[type-abstract]
        checks.instance("expected_output", self.expected_output, str)
        shape_of(self.output_type)


def placeholders_in(task: Task) -> list[str]:
    return _PLACEHOLDER.findall(f"{task.description}\n{task.expected_output}")


def saved_value(task: Task, output: str, saved: dict[str, Any] | None) -> object:
    """The value of a task that is not run again. If no known type fits, it is JSON data."""
    from meshflow._replay.values import as_json, restored

    own = [agent.output_type for agent in agents_of(task.agent).values()]
    for shape in filter(None, map(shape_of, [task.output_type] if task.output_type else own)):
        with suppress(ValueError):
            value = shape.read(output)
            if saved is None:  # the first release saved none
                return value
            if type(value).__name__ == saved["type"]:
                return restored(value, saved, shape)
    return None if saved is None else as_json(saved)


async def execute_task(task: Task, description: str | None, ctx: NodeContext) -> Result[Any]:
    """With a `description`, the work is framed by `task_start` and `task_end` chunks."""
    if isinstance(task.agent, Agent):
        assignment = Assignment(output_type=task.output_type, crew_task=description)
        return await execute_agent(task.agent, assignment, ctx)
    if description is None:
        return await _delegate(task, ctx)
    async with ctx.open_node("task", {"description": description}, totals=True) as node:
        result = await _delegate(task, ctx)
        node.parts.append(result.output)
        node.finish_reason = result.finish_reason
    return result


async def _delegate(task: Task, ctx: NodeContext) -> Result[Any]:
    """A composite has no one model to hold to a schema, so it is asked for one in words."""
    name, body = task.agent.name, body_of(task.agent)
    if (shape := shape_of(task.output_type)) is None:
        result = await ctx.call(("run 1",), name, body, ctx.task, share="whole")
        return attrs.evolve(result, value=result.output) if task.output_type else result
    prompt = f"{ctx.task}\n\n{shape.instruction}"
    for number in (1, 2):
        result = await ctx.call((f"run {number}",), name, body, prompt)
        try:
            return attrs.evolve(result, value=shape.read(result.output))
        except ValueError as error:
            problem = error
        prompt = prompts.with_rejected_answer(prompt, result.output, shape.correction(problem))
    raise OutputError(f"the output of {ctx.name} does not fit its output_type: {problem}")
