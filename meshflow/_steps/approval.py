"""Decides whether a tool call needs approval, waits for its verdict, and applies an edit."""

from __future__ import annotations

from contextlib import nullcontext

from meshflow._data.errors import ToolError
from meshflow._data.marks import marked
from meshflow._data.pairing import NOT_STARTED
from meshflow._data.verdicts import WITHDRAWAL, edit_in, edited, saved_verdict
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext
from meshflow._steps.step import Step
from meshflow._util import checks
from meshflow._util.awaitables import settled
from meshflow.tools._context import ToolContext

DENIED = "the call was denied"


async def apply_rule(ctx: NodeContext, call: PendingCall) -> None:
    """Ask the tool's `needs_approval` function, unless an earlier attempt acted on its answer."""
    if call.tool is None or not callable(rule := call.tool.needs_approval):
        return
    is_decided = call.needs_approval or call.is_started or call.recorder.has_begun
    if is_decided or isinstance(call.action, Exception):
        return
    try:
        with Step(ctx, call.keys):
            needs = await settled(
                rule(ToolContext(ctx.settings.deps, call.request.id), call.request)
            )
        what = f"what the needs_approval of {call.request.name} returns"
        call.needs_approval = checks.instance(what, needs, bool)
    except Exception as error:
        call.action = error


async def require_approval(ctx: NodeContext, call: PendingCall) -> None:
    """Returns once the call may run, perhaps with other arguments. A denial is a `ToolError`."""
    misfit = None
    while True:
        await call.require_still_wanted()
        if not call.needs_approval or (verdict := await _verdict(ctx, call)) is True:
            return
        if verdict == WITHDRAWAL:
            raise call.withdrawn()
        if (arguments := edit_in(verdict)) is None:
            call.refusal = "denied"
            raise ToolError(
                f"{DENIED}: {verdict}" if verdict and isinstance(verdict, str) else DENIED
            )
        if not (error := await _edit(call, arguments)):
            return
        call.edit_error = error
        await call.recorder.ask_again()
        if arguments == misfit and ctx.settings.approve is not None:
            raise ValueError(f"approve= has repeated an edit of {call.request.name}: {error}")
        misfit = arguments
        await ctx.checkpoint()


async def _verdict(ctx: NodeContext, call: PendingCall) -> object:
    approve = ctx.settings.approve

    async def ask() -> object:
        assert approve is not None
        asked = marked(call.request, "edit_error", call.edit_error)
        return saved_verdict(await settled(approve(asked)), asked)

    with nullcontext() if call.recorder.has_begun else call.listener.until_news():
        return await call.recorder.verdict(approve and ask)
    return WITHDRAWAL


async def _edit(call: PendingCall, arguments: str) -> str:
    """Give the call these arguments. If they do not fit, this returns why."""
    assert call.tool is not None
    if arguments == call.request.arguments:  # an earlier attempt saved the edit
        return ""
    if not call.tool.editable:
        return "the tool is not editable"
    request = edited(call.request, arguments)
    if misfit := call.tool.misfit(request):
        return misfit
    if call.showing is not None:
        request = await call.showing.call(request, is_known=True)
    call.request, call.action = request, call.tool.prepare(request)
    call.fail(NOT_STARTED, "interrupted")
    call.recorder.save_edit()
    return ""
