"""What readers get of tool calls, where middleware has a say in that."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress

import attrs

from meshflow._data.errors import SHOWN, MeshflowError, describe, leaves
from meshflow._data.marks import WITHHELD, marked, shown_call, with_shown
from meshflow._data.messages import Message, ToolCall
from meshflow._steps.settings import Settings


@attrs.frozen
class Showing:
    text: Callable[[ToolCall, str], Awaitable[str]]
    """Gives a call's arguments, progress or result as readers get them."""
    takes_time: bool
    agents_own: tuple[object, ...]
    """That of the middleware which the run does not give to every agent."""

    def hides(self, node: object) -> bool:
        """Whether a tool must run `node` quietly, lest it stream the tool's result unchecked."""
        return any(each not in getattr(node, "middleware", ()) for each in self.agents_own)

    def beneath(self, settings: Settings) -> Settings:
        """Returns the settings of a node that it `hides`."""
        return attrs.evolve(settings, guards_above=(*settings.guards_above, *self.agents_own))

    async def call(self, call: ToolCall, *, is_known: bool) -> ToolCall:
        """The name of a tool that does not exist is the model's own text, so it is covered too."""
        name = call.name if is_known else await self.text(call, call.name)
        return with_shown(call, name=name, arguments=await self.text(call, call.arguments))

    async def files(self, call: ToolCall, result: Message) -> Message:
        names = [file.name and await self.text(call, file.name) for file in result.files]
        return marked(result, "shown_files", names != [f.name for f in result.files] and names)

    async def result(self, call: ToolCall, result: Message) -> Message:
        content = result.content and await self.text(call, result.content)
        return as_shown(await self.files(call, result), call, content)

    async def failure(self, call: ToolCall, error: Exception) -> None:
        """A tool's exception may quote its arguments, and its `error` chunk has the message."""
        quoting = [each for each in leaves(error) if not isinstance(each, MeshflowError)]
        texts = list(map(describe, quoting))
        for each in quoting:
            vars(each)[SHOWN] = WITHHELD
        with suppress(Exception):  # the agent is to fail with the tool's exception
            for each, text in zip(quoting, texts, strict=True):
                vars(each)[SHOWN] = await self.text(call, text)


def as_shown(result: Message, call: ToolCall, content: str) -> Message:
    """`result`, of which readers get `content`, under the tool's name as they know it."""
    return with_shown(result, content=content, sender=shown_call(call).name)


def withheld(result: Message, call: ToolCall) -> Message:
    """For a result that middleware has not passed yet."""
    hidden = marked(result, "shown_files", [WITHHELD] * len(result.files))
    return as_shown(hidden, call, WITHHELD)
