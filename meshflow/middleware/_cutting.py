"""Where `Trim` cuts a conversation. It does no I/O."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence

import attrs

from meshflow import Message
from meshflow.models import Request


def _size(messages: Sequence[Message]) -> int:
    """In tokens. Estimates are rounded down, so one is added to make a sum an upper bound."""
    return Request(tuple(messages)).estimate() + 1


class Conversation:
    """A request's messages as units that are kept or cut whole: each with the results after it.

    A cut is the index of the first unit that is kept.
    """

    def __init__(self, request: Request, task: str) -> None:
        self._request = request
        self._system = tuple(message for message in request.messages if message.role == "system")
        self._units: list[list[Message]] = []
        for message in request.messages:
            if message.role == "tool" and self._units:
                self._units[-1].append(message)
            elif message.role != "system":
                self._units.append([message])
        self._users = [i for i, unit in enumerate(self._units) if unit[0].role == "user"]
        # Other middleware may have added to the task's text, or replaced it.
        texts = {index: self._units[index][0].content for index in reversed(self._users)}
        self._task = next(
            itertools.chain(
                (index for index, text in texts.items() if text == task),
                (index for index, text in texts.items() if task in text),
                texts,
            ),
            None,
        )
        self._sizes = [_size(unit) for unit in self._units]
        self._sums = list(itertools.accumulate(self._sizes, initial=0))
        self._fixed = attrs.evolve(request, messages=self._system).estimate() + 1
        self.least_size = self._fixed + (0 if self._task is None else self._sizes[self._task])
        """The tokens of what is never cut: the system messages, the tools and the task."""

    def _opening(self, cut: int) -> int | None:
        """The one unit from before `cut` that is kept: the task, or what began that turn."""
        if self._task is not None and self._task < cut:
            return self._task
        position = bisect.bisect_right(self._users, cut) - 1
        return self._users[position] if position >= 0 and self._users[position] < cut else None

    def find_cut(self, tokens: int, summary_room: int) -> int:
        """Replay the conversation, cutting to three quarters of `tokens` whenever it outgrows them.

        So the cut stays where it is as the conversation grows, from run to run too, and requests
        keep the prefix that the provider has cached.
        """

        def size(cut: int, end: int) -> int:
            opening = self._opening(cut)
            extra = (0 if opening is None else self._sizes[opening]) + (summary_room if cut else 0)
            return self._fixed + extra + self._sums[end] - self._sums[cut]

        cut = 0
        for end in range(1, len(self._units) + 1):
            if size(start := cut, end) > tokens:
                # `cut - start` is what `_size` added to the units that go, which frees nothing.
                while cut < end - 1 and size(cut, end) + cut - start > tokens * 3 // 4:
                    cut += 1
        return cut

    def loses_any(self, cut: int) -> bool:
        return cut > (self._opening(cut) is not None)

    def before(self, cut: int) -> list[Message]:
        return list(itertools.chain(*self._units[:cut]))

    def fitted(
        self, tokens: int, cut: int, summary: Message | None = None, summary_room: int = 0
    ) -> Request:
        """The request from `cut` on. If that is too large, its latest results are shortened."""
        opening = [] if (index := self._opening(cut)) is None else self._units[index]
        summaries = []
        if summary is not None:
            summaries = _shortened([summary], lambda kept: _size(kept) <= summary_room)
        rest = list(itertools.chain(*self._units[cut:]))

        def request(messages: Sequence[Message]) -> Request:
            return attrs.evolve(self._request, messages=(*self._system, *messages))

        task = None if self._task is None else self._units[self._task][0]
        messages = [*opening, *summaries, *rest]
        return request(_shortened(messages, lambda kept: request(kept).estimate() <= tokens, task))


def _shortened(
    messages: list[Message], fits: Callable[[list[Message]], bool], task: Message | None = None
) -> list[Message]:
    """With the longest texts cut to the greatest length that `fits`, and without files if need be.

    The task and the model's own replies stay as they are.
    """

    def at(length: int, *, keep_files: bool) -> list[Message]:
        return [
            m if m is task or m.role == "assistant" else _abridged(m, length, keep_files)
            for m in messages
        ]

    if fits(messages):
        return messages
    keep_files = fits(at(0, keep_files=True))
    lengths = range(max((len(message.content) for message in messages), default=0) + 1)
    too_long = bisect.bisect(lengths, False, key=lambda n: not fits(at(n, keep_files=keep_files)))
    return at(max(0, too_long - 1), keep_files=keep_files)


def _abridged(message: Message, length: int, keep_files: bool) -> Message:
    text = message.content
    text = min(text, f"{text[:length]}\n[The rest is left out, as too long.]", key=len)
    if keep_files or not message.files:
        return attrs.evolve(message, content=text)
    return attrs.evolve(message, content=f"{text}\n[Files are left out, as too large.]", files=())
