"""One model call as a step. A final tool's result may stand in for the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from meshflow._data.citations import Citation
from meshflow._data.errors import Blocked, ModelError
from meshflow._data.marks import mark_of
from meshflow._data.messages import as_received
from meshflow._steps.chain import chain
from meshflow._steps.reply_writer import ReplyWriter
from meshflow._steps.settings import ModelLayer, ProceedWithModel
from meshflow._steps.step import Step
from meshflow._util import checks, tracing
from meshflow._util.variables import Setting
from meshflow.models._base import Emit, Model, Reply, Request, ended_by_itself
from meshflow.models._calling import ask, call


@attrs.frozen
class FinalResult:
    """A final tool's result as a reply. Readers get neither until middleware has passed it."""

    text: str
    settle: Callable[[str | Blocked], None]
    """Gets the reply's text or its refusal, before any of that is sent."""
    citations: Sequence[Citation] = ()
    """The tool's result has these, if it is a node's answer."""

    async def __call__(self, request: Request, emit: Emit) -> Reply:
        """What stands in for the model."""
        await emit(self.text)
        return Reply(citations=self.citations, cited_text=self.text)

    async def through(self, middleware: ProceedWithModel, request: Request, emit: Emit) -> Reply:
        draft = _Draft(emit)
        try:
            reply = await middleware(request, draft)
        except Blocked as refusal:
            self.settle(refusal)
            raise
        self.settle(text := "".join(draft.parts))
        await emit(text)
        return reply


class _Draft:
    """An `Emit` that keeps the text."""

    def __init__(self, emit: Emit) -> None:
        self.parts: list[str] = []
        self._emit = emit

    async def __call__(self, text: str) -> None:
        self.parts.append(text)

    async def reasoning(self, text: str) -> None:
        await self._emit.reasoning(text)

    def count(self, **totals: Any) -> None:
        """No model is asked, so there is nothing to count."""

    @property
    def started(self) -> bool:
        return any(self.parts) or self._emit.started

    async def reset(self, error: Exception) -> None:
        self.parts.clear()
        await self._emit.reset(error)


async def call_model(
    step: Step,
    source: Model | FinalResult | ProceedWithModel,
    request: Request,
    writer: ReplyWriter,
    middleware: Sequence[ModelLayer] = (),
    agent_context: object = None,
) -> Reply:
    """Write one reply. In what is returned, each tool call has an id that is unique in the run.

    `source` is the model to ask, or else what stands in for it: a final tool's result, or code.
    """
    with step:
        if middleware or not isinstance(source, Model):
            write = partial(ask, source) if isinstance(source, Model) else source
            link = partial(_link, agent_context)
            innermost: ProceedWithModel = partial(
                _past_middleware, tracing.in_middleware.get(), write
            )
            proceed: ProceedWithModel = chain(step, middleware, link, innermost)
            if isinstance(source, FinalResult):
                proceed = partial(source.through, proceed)
            with Setting(tracing.in_middleware, True):
                reply = await proceed(request, writer)
        elif step.ctx.has_on_chunk:  # which may start a task that asks a model
            reply = await ask(source, request, writer)
        else:
            reply = await call(source, request, writer)
    if writer.drafts is None:
        calls = as_received(reply.tool_calls, step.ctx.settings.call_ids)
    else:
        calls = writer.drafts.settle(reply.tool_calls)
    if not calls:
        if not (ended_by_itself(reply.finish_reason) or writer.text.strip()):
            raise _cut_before_any_text(step.ctx.name, reply.finish_reason)
        return reply
    if any(mark_of(each, "faulty") for each in calls):
        # A journal saves this word, by which every release knows not to run the calls.
        return attrs.evolve(reply, tool_calls=calls, finish_reason="incomplete")
    return attrs.evolve(reply, tool_calls=calls)


def _cut_before_any_text(name: str, reason: str) -> ModelError:
    if reason == "content_filter":
        return ModelError(f"the provider's filter left {name} no reply", code=reason)
    if reason != "length":
        cut = f"the reply of {name} ended with {reason[:100]!r} before it had any text"
        return ModelError(cut, retryable=True)
    return ModelError(
        f"the reply of {name} reached max_tokens before it had any text to show, as a long thought "
        "may make it: give the model a larger max_tokens, or have it think less"
    )


async def _past_middleware(
    in_outer_middleware: bool, write: ProceedWithModel, request: Request, emit: Emit
) -> Reply:
    with Setting(tracing.in_middleware, in_outer_middleware):
        return await write(request, emit)


def _link(agent_context: object, layer: ModelLayer, proceed: ProceedWithModel) -> ProceedWithModel:
    async def through_layer(request: Request, emit: Emit) -> Reply:
        reply = await layer.model(agent_context, request, emit, proceed)
        return checks.instance(f"what {type(layer).__name__}.model returns", reply, Reply)

    return through_layer
