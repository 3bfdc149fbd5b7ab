"""Fitting each request into a number of tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from meshflow import AgentContext, MeshflowError, Message, ModelError, Node
from meshflow.middleware import Middleware
from meshflow.middleware._cutting import Conversation
from meshflow.middleware._shared import Proceed, positive
from meshflow.models import Emit, Reply, Request

_SUMMARIZE = (
    "Summarize the conversation below in at most {words} words, for an assistant who must carry it "
    "on. Keep names, numbers, decisions and what is still to do. Reply with the summary only.\n\n"
)
_SUMMARY = "[A summary of earlier messages, which have been left out]\n"


class Trim(Middleware):
    """Leaves the oldest messages out of each request that is too large. No history is changed.

    It keeps the system message and the task, and each call with its result. If the provider still
    finds a request too long, it cuts harder and tries once more.

    Args:
        tokens: The most that a request may have, by `Request.estimate`.
        summarizer: A node whose summary stands in for what is cut. It runs once for each cut.
    """

    def __init__(self, tokens: int, *, summarizer: Node[Any] | None = None) -> None:
        if not isinstance(summarizer, Node | None):
            raise TypeError(f"summarizer must be a node, not {type(summarizer).__name__}")
        self._tokens = positive("tokens", tokens)
        self._summarizer = summarizer

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: Proceed
    ) -> Reply:
        if ctx.is_final_result:
            return await proceed(request, emit)
        if (memory := ctx.state.get(self)) is None:
            memory = ctx.state[self] = _Memory(self._tokens)
            if ctx.reply_number > 1:  # as in a resume, whose journal has the latest summary
                await self._fit(ctx, _previous_request(request), memory)
        trimmed = await self._fit(ctx, request, memory)
        if (size := trimmed.estimate()) > self._tokens:
            raise MeshflowError(
                f"Trim cannot fit a request of {ctx.name} into {self._tokens} tokens: its system "
                f"message, tools, task and latest calls need about {size}"
            )
        try:
            return await proceed(trimmed, emit)
        except ModelError as error:
            if error.code != "context_length":
                raise
            memory.tokens = (size + Conversation(request, ctx.task).least_size) // 2
            trimmed = await self._fit(ctx, request, memory)
            if trimmed.estimate() >= size:
                raise
            if emit.started:
                await emit.reset(error)
        return await proceed(trimmed, emit)

    async def _fit(self, ctx: AgentContext[Any], request: Request, memory: _Memory) -> Request:
        if request.estimate() <= memory.tokens:
            return request
        conversation = Conversation(request, ctx.task)
        if self._summarizer is None:
            return conversation.fitted(memory.tokens, conversation.find_cut(memory.tokens, 0))
        room = memory.tokens // 4
        cut = conversation.find_cut(memory.tokens, room)
        if not conversation.loses_any(cut):
            return conversation.fitted(memory.tokens, cut)
        summary = await memory.summary_of(conversation.before(cut), ctx, self._summarizer, room)
        return conversation.fitted(memory.tokens, cut, summary, room)


@attrs.define
class _Memory:
    """What a Trim knows of one task."""

    tokens: int
    summarized: Sequence[Message] = ()
    summary: Message | None = None

    async def summary_of(
        self, cut: Sequence[Message], ctx: AgentContext[Any], summarizer: Node[Any], room: int
    ) -> Message:
        if self.summary is None or cut != self.summarized:
            news, known = cut, len(self.summarized)
            if self.summary is not None and cut[:known] == self.summarized:
                news = [self.summary, *cut[known:]]
            key = _key(summarizer, room, "\n".join(_lines(cut)))
            text = await ctx.step(
                _summarize, "\n".join(_lines(news)), ctx, summarizer, room, key=key
            )
            self.summarized, self.summary = cut, Message("user", _SUMMARY + text)
        return self.summary


async def _summarize(text: str, ctx: AgentContext[Any], summarizer: Node[Any], room: int) -> str:
    """Summarize `text` in `room` tokens, half at a time if the summarizer cannot read it all."""
    longest, half = 4 * room, len(text) // 2
    try:
        prompt = _SUMMARIZE.format(words=room // 2) + text
        return (
            await ctx.run(summarizer, prompt, history=(), key=_key(summarizer, 0, prompt))
        ).output
    except ModelError as error:
        can_shrink = half > 2 * longest + len(_SUMMARY)  # the second half gets the first's summary
        if not (error.code == "context_length" and can_shrink):
            raise
    first = await _summarize(text[:half], ctx, summarizer, room)
    return await _summarize(f"{_SUMMARY}{first[:longest]}\n{text[half:]}", ctx, summarizer, room)


def _key(summarizer: Node[Any], room: int, text: str) -> str:
    """The key under which a journal saves a summary.

    It depends on the text, so a resume with other settings or wording makes a new summary, and
    does not fail on the saved one.
    """
    about = ascii((type(summarizer).__name__, summarizer.name, room)) + text
    return f"Trim {hashlib.sha256(about.encode(errors='replace')).hexdigest()[:32]}"


def _previous_request(request: Request) -> Request:
    """The request to which the agent's latest reply was the answer."""
    replies = (i for i, message in enumerate(request.messages) if message.role == "assistant")
    return attrs.evolve(request, messages=request.messages[: max(replies, default=None)])


def _lines(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        who = f"{message.role} {message.sender}".strip() + " (failed)" * message.failed
        if message.content:
            yield f"{who}: {message.content}"
        yield from (f"{who} sent a file: {f.name} ({f.media_type})" for f in message.files)
        yield from (f"{who} called {c.name} with {c.arguments}" for c in message.tool_calls)
