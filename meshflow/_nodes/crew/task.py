"""One step of a Crew."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from meshflow._data.errors import OutputError
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.open_node import OpenNode
from meshflow._nodes.agent import Agent, shape_of
from meshflow._nodes.node import Node
from meshflow._util import checks

_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)\}")


def fill(template: str, inputs: Mapping[str, str]) -> str:
    """Replace each `{identifier}` that `inputs` has, in one pass."""
    return _PLACEHOLDER.sub(lambda match: inputs.get(match[1], match[0]), template)


def _context(tasks: Iterable[Task] | None) -> tuple[Task, ...] | None:
    return None if tasks is None else checks.each("context", tasks, Task)


@attrs.frozen(eq=False)
class Task:
    """A piece of work and who does it. Tasks are compared by identity."""

    description: str
    """`{identifier}` here and in `expected_output` is replaced from the Crew's inputs."""
    agent: Node[Any] = attrs.field(kw_only=True)
    expected_output: str = attrs.field(default="", kw_only=True)
    context: tuple[Task, ...] | None = attrs.field(
        default=None, converter=_context, kw_only=True, repr=False
    )
    """The earlier tasks whose outputs this one needs."""
    output_type: Any = attrs.field(default=None, kw_only=True)
    """Replaces the agent's own for this task."""

    def __attrs_post_init__(self) -> None:
        if not checks.instance("description", self.description, str).strip():
            raise ValueError("a task's description must not be blank")
        checks.instance("agent", self.agent, Node)  # type: ignore[type-abstract]
        checks.instance("expected_output", self.expected_output, str)
        shape_of(self.output_type)

    def _placeholders(self) -> list[str]:
        return _PLACEHOLDER.findall(f"{self.description}\n{self.expected_output}")

    def _prompt(self, inputs: Mapping[str, str]) -> str:
        expected = self.expected_output and f"\n\nExpected output: {self.expected_output}"
        return fill(self.description + expected, inputs)

    async def _execute(self, ctx: Context, prompt: str) -> str | Result[Any]:
        agent = self.agent
        if isinstance(agent, Agent):
            if self.output_type is not None:
                agent = attrs.evolve(agent, output_type=self.output_type)
            return await agent._execute(ctx, prompt)
        if ctx.task_description is None:
            return await self._delegate(ctx, prompt)
        async with OpenNode(ctx) as open_node:  # only an agent opens one by itself
            result = await self._delegate(ctx, prompt)
            open_node.parts.append(result.output)
        return result

    async def _delegate(self, ctx: Context, prompt: str) -> Result[Any]:
        """A composite has no one model to hold to a schema, so it is asked for one in words."""
        if (shape := shape_of(self.output_type)) is None:
            result = await ctx.call(self.agent, prompt)
            return attrs.evolve(result, value=result.output) if self.output_type else result
        prompt = f"{prompt}\n\n{shape.instruction}"
        for _ in range(2):
            result = await ctx.call(self.agent, prompt)
            try:
                return attrs.evolve(result, value=shape.read(result.output))
            except ValueError as error:
                problem = error
            prompt += f"\n\nAn earlier answer was:\n{result.output}\n\n{shape.correction(problem)}"
        raise OutputError(f"the output of {ctx.name} does not fit its output_type: {problem}")
