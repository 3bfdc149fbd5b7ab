"""The tool calls of one reply: their chunks, running them side by side, and their messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from meshflow._data.errors import MeshflowError, ToolError
from meshflow._data.files import summary
from meshflow._data.messages import ToolCall
from meshflow._engine.context import Address
from meshflow._engine.open_node import OpenNode
from meshflow._steps.settings import Layer, NodeContext
from meshflow._steps.tool_call import PendingCall, call_tool, tool_message
from meshflow.models._base import Reply
from meshflow.tools._base import Tool
from meshflow.tools._context import CallHost

# The arguments of a reply that did not end by itself may be valid, and still lack what was to come.
_CUT_SHORT = {
    "length": "reached its token limit; write less at a time",
    "content_filter": "was refused or filtered by the provider",
    "incomplete": "was cut short by the provider",
}


class ToolRound:
    def __init__(
        self,
        ctx: NodeContext,
        node: OpenNode,
        middleware: Sequence[Layer],
        new_host: Callable[[NodeContext, OpenNode, PendingCall], CallHost],
    ) -> None:
        self._ctx = ctx
        self._node = node
        self._middleware = middleware
        self._new_host = new_host
        self._announced: set[PendingCall] = set()
        """The calls that have a `tool_call` chunk, and no `tool_result` yet."""

    async def answer(
        self, reply_keys: Address, reply: Reply, tools: Mapping[str, Tool], parallel: bool
    ) -> PendingCall | None:
        """Run the calls of `reply`. However this is left, each gets one result message.

        Returns the first call, by position, that ends the agent's turn.
        """
        ctx = self._ctx
        pending = [
            PendingCall(call, (*reply_keys, f"call {position}"), tools)
            for position, call in enumerate(reply.tool_calls)
        ]
        try:
            for call in pending:
                if cause := _CUT_SHORT.get(reply.finish_reason):
                    call.action = ToolError(f"not run: the reply that made this call {cause}")
                else:
                    call.check()
                await self._announce(call)
            if ctx.settings.approve is None:
                for name in (call.request.name for call in pending if call.needs_approval):
                    raise MeshflowError(
                        f"the tool {name} needs approval, but the run has no approve="
                    )
            work = [call for call in pending if not call.transfers_to]
            for batch in [work] if parallel else [[call] for call in work]:
                await self._perform_together(batch)
            # Transfers come last, so that none is reported as made unless it stands.
            last = None
            for call in pending:
                if call.transfers_to and last is not None:
                    call.fail(f"not transferred: the call of {last.request.name} came first")
                elif call.transfers_to:
                    await self._perform_together([call])
                if last is None and call.ends_turn:
                    last = call
            return last
        finally:
            for call in pending:
                self._report(call)
            ctx.messages.extend(call.result for call in pending)

    async def _announce(self, call: PendingCall) -> None:
        if self._ctx.is_quiet and call.needs_approval:
            await self._ctx.wait_for_room()
        # Even a quiet agent shows a call that needs approval, or nobody would know to give it.
        if call.needs_approval or not self._ctx.is_quiet:
            self._announced.add(call)
            self._send(
                call, "tool_call", call.request.arguments, needs_approval=call.needs_approval
            )
        await self._ctx.pace()

    async def _perform_together(self, calls: list[PendingCall]) -> None:
        """Each gets a task of its own, so that no call sees another's context variables."""
        async with self._ctx.open_group() as group:
            group.start_each(self._perform, calls)

    async def _perform(self, call: PendingCall) -> None:
        host = self._new_host(self._ctx, self._node, call)
        await call_tool(self._ctx, call, self._middleware, host)
        if call in self._announced:
            await self._ctx.wait_for_room()
            self._report(call)

    def _report(self, call: PendingCall) -> None:
        if call in self._announced:
            self._announced.remove(call)
            result = call.result
            files = {"files": list(map(summary, result.files))} if result.files else {}
            self._send(call, "tool_result", result.content, failed=result.failed, **files)

    def _send(self, call: PendingCall, kind: str, content: str, **metadata: object) -> None:
        sender = self._ctx if self._ctx.is_quiet else self._node
        sender.send(
            kind, content, {"tool": call.request.name, "call_id": call.request.id, **metadata}
        )


def refuse_calls(ctx: NodeContext, calls: Iterable[ToolCall], reason: str) -> None:
    ctx.messages.extend(tool_message(call, reason, failed=True) for call in calls)
