"""Where `Trim` cuts a conversation, and how much room each of the rest gets. It does no I/O."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import attrs

from meshflow import Message
from meshflow.middleware._shortening import shortened, size_of
from meshflow.models import Request

SUMMARY = "[A summary of earlier messages, which have been left out]\n"
_NOTICE = Message("user", "[Earlier messages have been left out, to save room.]")

_BETWEEN = "\n\n"


class Conversation:
    """A request's messages as units that are kept or cut whole: each with the results after it.

    Large results and files are shortened before anything is cut. Their shares are parts of the
    room that the system messages and the tools leave in `tokens`.

    Attributes:
        least_size: The tokens of the system messages, the tools and the tasks, which always stay.
        summary_room: The tokens that are set aside for what stands in for the units that are cut.
    """

    def __init__(
        self,
        request: Request,
        task: str,
        tokens: int,
        sent: Sequence[Message] = (),
        *,
        summarizes: bool,
    ) -> None:
        self._request = request
        self._tokens = tokens
        self._summarizes = summarizes
        self._system = tuple(message for message in request.messages if message.role == "system")
        self._units: list[list[Message]] = []
        self._task: int | None = None
        self._pinned: set[int] = set()
        """The units that stay whole wherever the cut is: the tasks, and what was `sent` since."""
        self._gather(request.messages, _position_of(task, request.messages), sent)
        self._users = [i for i, unit in enumerate(self._units) if _opens_turn(unit[0])]
        self._sizes = [size_of(unit) for unit in self._units]
        self._fixed = attrs.evolve(request, messages=self._system).estimate() + 1
        self.least_size = self._fixed + sum(self._sizes[index] for index in self._pinned)
        self.summary_room = tokens // 4 if summarizes else size_of([_NOTICE])
        self._cut = self._find_cut()
        opening = self._opening(self._cut)
        self._spared = [i for i in range(self._cut) if i in self._pinned or i == opening]
        """The units from before the cut that are kept."""

    def _gather(
        self, messages: Sequence[Message], task: int | None, sent: Sequence[Message]
    ) -> None:
        for position, message in enumerate(messages):
            is_result = bool(message.call_id and self._units) and not _opens_turn(
                self._units[-1][0]
            )
            if is_result or (message.role == "tool" and self._units):
                self._units[-1].append(message)
            elif message.role != "system":
                for part, is_opening in parts_of(message):
                    if is_opening or (task is not None and position > task and part in sent):
                        self._pinned.add(len(self._units))
                    self._units.append([part])
            if position == task:  # of a chat member's task, that is the latest turn
                self._task = len(self._units) - 1
                self._pinned.add(self._task)

    def lost(self) -> list[Message]:
        """The messages before the cut, or none if the request keeps those anyway."""
        loses_any = self._cut > len(self._spared)
        return list(itertools.chain(*self._units[: self._cut])) if loses_any else []

    def fitted(self, summary: str | None) -> Request:
        """The request from the cut on, with `summary` or a notice in place of what is lost."""
        if not self._units:
            return self._request
        *earlier, latest = *self._spared, *range(self._cut, len(self._units))
        room = self._tokens - self._fixed
        stand_in = self._stand_in(summary, room - sum(self._share(i, 8) for i in earlier))
        room -= size_of(stand_in) if stand_in else 0
        shares = self._shares(earlier, room - self._share(latest, 2, is_latest=True))
        units = [self._shortened(index, share) for index, share in shares.items()]
        units.append(self._shortened(latest, room - sum(map(size_of, units)), is_latest=True))
        units.insert(len(self._spared), stand_in)
        return attrs.evolve(self._request, messages=(*self._system, *itertools.chain(*units)))

    def _find_cut(self) -> int:
        """The first unit that is kept.

        This replays the conversation, and cuts to three quarters of `tokens` whenever it outgrows
        them. So the cut stays where it is as the conversation grows, from run to run too, and
        requests keep the prefix that the provider has cached.
        """
        shares = [self._share(index, 8) for index in range(len(self._units))]
        sums = list(itertools.accumulate(shares, initial=0))
        pinned = (share * (index in self._pinned) for index, share in enumerate(shares))
        pinned_sums = list(itertools.accumulate(pinned, initial=0))

        def size(cut: int, latest: int) -> int:
            extra = pinned_sums[cut] + (self.summary_room if cut else 0)
            if (opening := self._opening(cut)) is not None and opening not in self._pinned:
                extra += shares[opening]
            return self._fixed + extra + sums[latest] - sums[cut]

        cut, quarter = 0, self._tokens - self._tokens * 3 // 4
        for latest in range(len(self._units)):
            room = self._tokens - self._claim(latest)
            if size(start := cut, latest) > room:
                # `cut - start` is what `size_of` added to the units that go, which frees nothing.
                while cut < latest and size(cut, latest) + cut - start > room - quarter:
                    cut += 1
        return cut

    def _opening(self, cut: int) -> int | None:
        """What began the turn that `cut` is in, if that is before it. It is kept."""
        if self._task is not None and self._task < cut:
            return self._task
        position = bisect.bisect_right(self._users, cut) - 1
        return self._users[position] if position >= 0 and self._users[position] < cut else None

    def _stand_in(self, summary: str | None, room: int) -> list[Message]:
        """What tells the model of the cut. It shares `room` with the latest unit."""
        if summary is None:
            return [_NOTICE] if self.lost() else []
        latest = len(self._units) - 1
        spare = room - size_of(self._shortened(latest, 0, is_latest=True))
        tokens = min(self.summary_room, max(room - self._claim(latest), spare // 2))
        (message,) = shortened([Message("user", SUMMARY + summary)], tokens)
        return [message if message.content.startswith(SUMMARY) else _NOTICE]

    def _shares(self, earlier: list[int], room: int) -> dict[int, int]:
        """Halve large units, oldest first, until they fit. Coarse steps seldom miss a cache."""
        shares = {index: self._sizes[index] for index in earlier}
        excess = sum(shares.values()) - room
        for parts, index in itertools.product((2, 4, 8), earlier):
            if excess <= 0:
                break
            share = self._share(index, parts)
            excess, shares[index] = excess - shares[index] + share, share
        return shares

    def _claim(self, latest: int) -> int:
        """The tokens for which the latest unit may push others out.

        That is all of it up to half of the room. A larger one is shortened anyway, and claims less.
        """
        size = self._sizes[latest]
        is_whole = self._share(latest, 2, is_latest=True) == size
        return size if is_whole else self._share(latest, 4, is_latest=True)

    def _share(self, index: int, parts: int, *, is_latest: bool = False) -> int:
        """A unit's tokens, if what can be shortened in it gets one of `parts` of the room."""
        follows_task = self._task is not None and index > self._task
        part = max(0, self._tokens - (self.least_size if follows_task else self._fixed)) // parts
        if (size := self._sizes[index]) <= part:
            return size
        share = min(size, part + size_of(self._shortened(index, 0, is_latest=is_latest)))
        if any(message.files for message in self._units[index]):  # a picture goes whole, or stays
            return size_of(self._shortened(index, share, is_latest=is_latest))
        return share

    def _shortened(self, index: int, tokens: int, *, is_latest: bool = False) -> list[Message]:
        unit = self._units[index]
        if index in self._pinned or self._sizes[index] <= tokens:
            return unit
        if is_latest or not _opens_turn(unit[0]):
            return shortened(unit, tokens)
        # What a user wrote stays whole, unless it is huge and no summary would tell of it.
        is_huge = size_of([Message("user", unit[0].content)]) > (self._tokens - self._fixed) // 2
        return shortened(unit, tokens, keep_text=self._summarizes or not is_huge)


def _opens_turn(message: Message) -> bool:
    return message.role == "user" and not message.call_id


def _position_of(task: str, messages: Sequence[Message]) -> int | None:
    """Other middleware may have added to the task's text, or replaced it."""
    texts = {i: m.content for i, m in reversed(list(enumerate(messages))) if m.role == "user"}
    candidates = itertools.chain(
        (index for index, text in texts.items() if text == task),
        (index for index, text in texts.items() if task in text),
        texts,
    )
    return next(candidates, None)


def parts_of(message: Message) -> list[tuple[Message, bool]]:
    """Each part, and whether it is a chat's opening task. Any other message is its own one part."""
    match message.opaque:
        case {"meshflow": {"parts": [*marks]} as own} if marks and message.role == "user":
            pass
        case _:
            return [(message, False)]
    parts, start, first_file = [], 0, 0
    for mark in marks:
        match mark:
            case {"length": int(length), "files": int(count), "opening": bool(is_opening)}:
                text = message.content[start : start + length]
                files = message.files[first_file : first_file + count]
                opaque = {**message.opaque, "meshflow": {**own, "parts": [mark]}}
                part = attrs.evolve(message, content=text, files=files, opaque=opaque)
                parts.append((part, is_opening))
                start, first_file = start + length + len(_BETWEEN), first_file + count
    whole = _BETWEEN.join(part.content for part, _ in parts), first_file
    if len(marks) > 1 and parts and whole == (message.content, len(message.files)):
        return parts
    # It has one part, or other middleware has changed it since it was marked.
    return [(message, any(is_opening for _, is_opening in parts))]
