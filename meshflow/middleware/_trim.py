"""Fitting each request into a number of tokens."""

from __future__ import annotations

from typing import Any

import attrs

from meshflow import AgentContext, ModelError, Node
from meshflow.middleware import Middleware
from meshflow.middleware._cutting import Conversation
from meshflow.middleware._shared import Proceed, positive
from meshflow.middleware._summaries import Summaries, SummaryCache
from meshflow.models import Emit, Reply, Request

_ADVICE = "nothing more can be cut, so send a shorter task, or give the agent fewer tools"


class Trim(Middleware):
    """Makes each request fit, and tells the model what it lacks. No history is changed.

    It shortens large results and files first, and then leaves the oldest messages out. It keeps the
    system message, the task and a chat's opening task, and each call with its result. While the
    provider still finds a request too long, it halves what can be cut and tries again.

    Args:
        tokens: The most that a request may have, by `Request.estimate`.
        summarizer: A node whose summary stands in for what is cut. This `Trim` remembers its
            summaries, so keep it from one turn to the next.
    """

    def __init__(self, tokens: int, *, summarizer: Node[Any] | None = None) -> None:
        if not isinstance(summarizer, Node | None):
            raise TypeError(f"summarizer must be a node, not {type(summarizer).__name__}")
        self._tokens = positive("tokens", tokens)
        self._summarizer = summarizer
        self._cache = SummaryCache()

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        if ctx.is_final_result:
            return await proceed(request, emit)
        if (fitter := ctx.state.get(self)) is None:
            node = self._summarizer
            summaries = None if node is None else Summaries(node, self._cache)
            fitter = ctx.state[self] = _Fitter(self._tokens, summaries)
            if ctx.reply_number > 1:  # as in a resume, whose journal has the latest summary
                await fitter.fit(ctx, _previous_request(request))
        trimmed = await fitter.fit(ctx, request)
        if (size := trimmed.estimate()) > self._tokens:
            too_long = ModelError(
                f"Trim cannot fit a request of {ctx.name} into {self._tokens} tokens: its system "
                f"message, tools, task and latest calls need about {size}",
                code="context_length",
            )
            too_long.advice = _ADVICE
            raise too_long
        while True:
            try:
                return await proceed(trimmed, emit)
            except ModelError as error:
                if error.code != "context_length":
                    raise
                fitter.halve(ctx, request, size)
                trimmed = await fitter.fit(ctx, request)
                if trimmed.estimate() >= size:
                    error.advice = _ADVICE
                    raise
                size = trimmed.estimate()
                if emit.started:
                    await emit.reset(error)


@attrs.define
class _Fitter:
    """Fits the requests of one task."""

    _tokens: int
    _summaries: Summaries | None

    async def fit(self, ctx: AgentContext[Any], request: Request) -> Request:
        if request.estimate() <= self._tokens:
            return request
        conversation, summary = self._conversation(ctx, request), None
        can_fit = conversation.least_size <= self._tokens
        if self._summaries is not None and can_fit and (lost := conversation.lost()):
            summary = await self._summaries.of(lost, ctx, conversation.summary_room)
        return conversation.fitted(summary or None)

    def halve(self, ctx: AgentContext[Any], request: Request, refused: int) -> None:
        """Leave half as much room for what can be cut as a request of `refused` tokens had."""
        self._tokens = (refused + self._conversation(ctx, request).least_size) // 2

    def _conversation(self, ctx: AgentContext[Any], request: Request) -> Conversation:
        summarizes = self._summaries is not None
        return Conversation(
            request, ctx.task, self._tokens, ctx.sent_messages, summarizes=summarizes
        )


def _previous_request(request: Request) -> Request:
    """The request to which the agent's latest reply was the answer."""
    replies = (i for i, message in enumerate(request.messages) if message.role == "assistant")
    return attrs.evolve(request, messages=request.messages[: max(replies, default=None)])
