"""Having a node summarize what `Trim` cuts, and paying for that once."""

from __future__ import annotations

import hashlib
import os
import pickle
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio
import anyio.lowlevel

from meshflow import Agent, AgentContext, MeshflowError, Message, ModelError, Node, Result
from meshflow.middleware._cutting import SUMMARY
from meshflow.middleware._shortening import clipped, text_in

_SUMMARIZE = (
    "Summarize the conversation below in at most {words} words, for an assistant who must carry it "
    "on. Keep names, numbers, decisions and what is still to do. Reply with the summary only.\n\n"
)
_FAULTS = {
    "length": "was cut off at its token limit; give its model a larger max_tokens",
    "content_filter": "was stopped by a content filter",
    "incomplete": "broke off before its end",
}
_SHORTEST_TO_SPLIT = 2000

KEPT_IN_THREAD = 16
"""A thread keeps this many, since each agent of a team may cut at a place of its own."""
MAX_CHARACTERS = 8_000_000
_PER_ENTRY = 200
"""What an entry counts as beside its text, so that short summaries are bounded too."""


class SummaryCache:
    """Keeps those that were used last. Any thread and any event loop may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._summaries: OrderedDict[bytes, str] = OrderedDict()
        self._characters = 0
        self._in_progress: dict[tuple[object, bytes], anyio.Event] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle starts empty."""
        return type(self), ()

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._summaries:
                self._summaries.move_to_end(key)
            return self._summaries.get(key)

    def put(self, key: bytes, summary: str) -> None:
        with self._lock:
            if key in self._summaries:
                self._remove(key)
            self._summaries[key] = summary
            self._characters += len(summary) + _PER_ENTRY
            while self._characters > MAX_CHARACTERS:
                self._remove(next(iter(self._summaries)))

    def _remove(self, key: bytes) -> None:
        self._characters -= len(self._summaries.pop(key)) + _PER_ENTRY

    async def get_or_make(self, key: bytes, make: Callable[[], Awaitable[str]]) -> str:
        """The tasks of one event loop wait for the first. If that one fails, the next has a try."""
        place = anyio.lowlevel.current_token(), key
        while place in self._in_progress:
            await self._in_progress[place].wait()
        if (summary := self.get(key)) is None:
            self._in_progress[place] = anyio.Event()
            try:
                self.put(key, summary := await make())
            finally:
                self._in_progress.pop(place).set()
        return summary


class Summaries:
    """The summaries of one task. Each builds on the latest that `cache` has of the same lines."""

    def __init__(self, summarizer: Node[Any], cache: SummaryCache) -> None:
        self._summarizer = summarizer
        self._cache = cache
        self._audience: bytes | None = None
        self._lines: list[str] = []
        self._summary = ""

    async def of(self, messages: Sequence[Message], ctx: AgentContext[Any], room: int) -> str:
        """It is empty if `messages` say nothing."""
        if not (lines := list(_lines(messages))):
            return ""
        if lines == self._lines:
            return self._summary
        in_thread = f"Trim {type(self._summarizer).__name__} {self._summarizer.name}"
        kept = ctx.recall(in_thread) or {}
        if (summary := kept.get(digest := _digest(lines))) is None:
            summary = await self._new(lines, ctx, room, kept)
            kept = (ctx.recall(in_thread) or {}) | {digest: summary}  # others may have added some
            ctx.remember(in_thread, dict([*kept.items()][-KEPT_IN_THREAD:]))
        self._lines, self._summary = lines, summary
        return self._summary

    async def _new(
        self, lines: list[str], ctx: AgentContext[Any], room: int, kept: dict[str, str]
    ) -> str:
        """`kept` has the latest summaries of the run's thread, by digest."""
        if self._audience is None:
            self._audience = _audience(self._summarizer, ctx.deps)
        audience = self._audience
        key = audience + _digest(lines).encode()

        async def make() -> str:
            return await self._in_parts(self._news(lines, audience, kept), ctx, room)

        async def _summarize() -> str:  # journals know the step by this name
            return await self._cache.get_or_make(key, make)

        # A cached summary goes into the journal too, since another process may resume the run.
        summary: str = await ctx.step(_summarize, key=self._key(room, "\n".join(lines)))
        if not summary.strip():  # an earlier release saved blank ones
            summary = await _summarize()
        self._cache.put(key, summary)
        return summary

    def _news(self, lines: list[str], audience: bytes, kept: dict[str, str]) -> str:
        """The latest summary that there is of some of `lines`, and the lines after those."""
        for count, digest in reversed(list(enumerate(_digests(lines), 1))):
            if summary := kept.get(digest) or self._cache.get(audience + digest.encode()):
                return "\n".join([f"user: {SUMMARY}{summary}", *lines[count:]])
        return "\n".join(lines)

    async def _in_parts(self, text: str, ctx: AgentContext[Any], room: int) -> str:
        """Summarize `text` in `room` tokens, half at a time if it is too long to be read."""
        try:
            return await self._ask(text, ctx, room)
        except ModelError as error:
            if error.code != "context_length" or len(text) < _SHORTEST_TO_SPLIT:
                raise
        half = len(text) // 2
        # The second half gets the first's summary, and must still be shorter than the whole.
        first = await self._in_parts(text[:half], ctx, min(room, half // 8))
        first = clipped(first, half // 2)
        return await self._in_parts(f"{SUMMARY}{first}\n{text[half:]}", ctx, room)

    async def _ask(self, text: str, ctx: AgentContext[Any], room: int) -> str:
        prompt = _SUMMARIZE.format(words=room // 2) + text
        result = await ctx.run(self._summarizer, prompt, history=(), key=self._key(0, prompt))
        if _fault_in(result):
            words = len(result.output.split()) if result.finish_reason == "length" else 0
            prompt = _SUMMARIZE.format(words=min(room // 4, words // 2 or room)) + text
            # This has no key, so that a resume of a run that fails here gets a new answer.
            result = await ctx.run(self._summarizer, prompt, history=())
        if fault := _fault_in(result):
            name = self._summarizer.name
            raise MeshflowError(f"Trim asked {name} for a summary twice, and the reply {fault}")
        return result.output

    def _key(self, room: int, text: str) -> str:
        """The key under which a journal saves a summary.

        It depends on the text, so a resume with other settings or wording makes a new summary, and
        does not fail on the saved one.
        """
        about = ascii((type(self._summarizer).__name__, self._summarizer.name, room)) + text
        return f"Trim {hashlib.sha256(about.encode(errors='replace')).hexdigest()[:32]}"


def _fault_in(result: Result[Any]) -> str | None:
    return _FAULTS.get(result.finish_reason, None if result.output.strip() else "was blank")


def _audience(summarizer: Node[Any], deps: object) -> bytes:
    """Tasks share summaries only if this is equal.

    Two users' conversations may begin alike. A summarizer that has code of its own could put one
    user's `deps` into the summary of that, so its summaries are for `deps` of the same value.
    """
    if type(summarizer) is Agent and not (
        callable(summarizer.instructions)
        or summarizer.tools
        or summarizer.middleware
        or summarizer.validate
    ):
        return b""
    try:
        return hashlib.sha256(pickle.dumps(deps)).digest()
    except Exception:  # nothing says whose these are, so the task shares with no other
        return os.urandom(32)


def _digest(lines: list[str]) -> str:
    return hashlib.sha256(b"".join(map(_framed, lines))).hexdigest()


def _digests(lines: list[str]) -> Iterator[str]:
    """The `_digest` of the first line, that of the first two, and so on."""
    so_far = hashlib.sha256()
    for line in lines:
        so_far.update(_framed(line))
        yield so_far.hexdigest()


def _framed(line: str) -> bytes:
    return line.encode(errors="surrogatepass") + b"\xff"  # UTF-8 never has that byte


def _lines(messages: Sequence[Message]) -> Iterator[str]:
    """All that the summarizer reads. It has no ids and no `opaque`, which clients may drop."""
    for message in messages:
        who = f"{message.role} {message.sender}".strip() + " (failed)" * message.failed
        if message.content:
            yield f"{who}: {message.content}"
        for file in message.files:
            line = f"{who} sent a file: {file.name} ({file.media_type})"
            yield line if (text := text_in(file)) is None else f"{line}, which says:\n{text}"
        yield from (f"{who} called {c.name} with {c.arguments}" for c in message.tool_calls)
