"""Finding which files a server refuses, so that a conversation can go on without them. No I/O.

Servers seldom say which file is at fault. A refused request costs nothing, so the likeliest are
left out in turn until one request is accepted. The files of the task itself always stay.
"""

from __future__ import annotations

import re
from collections.abc import Hashable

import attrs

from meshflow._data.errors import ModelError
from meshflow._data.files import PDF, File, has_text
from meshflow._data.marks import files_owner
from meshflow._data.prefixes import PrefixMemory
from meshflow.models._base import Request
from meshflow.models._wire.files import ONLY_TEXT, refuse_files, with_notes
from meshflow.models._wire.quirks import CANNOT_SEE

SINGLE_TRIES = 3

Place = tuple[int, File]
"""A file, and the position of its message."""

_ABOUT_FILES = re.compile(
    r"image|\bpdf|\bdocuments?\b|\bmedia\b|media.?type|mime|\bfiles?\b|file_(data|url)|input_file"
    r"|base64|download",
    re.IGNORECASE,
)
# A server that is failing may speak of its own files.
_ABOUT_FILES_IN_A_500 = re.compile(r"image|\bpdf", re.IGNORECASE)

_refused = PrefixMemory[tuple[int, int]]()
"""The position and the hash of each file that had to be left out of a conversation."""


class Omissions:
    """`request` is the one to send next. `model` names the model and its server."""

    def __init__(self, request: Request, model: Hashable) -> None:
        self.request = self._whole = request
        self._given = request.messages
        self._model = model
        self._own: list[File] = []
        self._spare: list[Place] = []
        self._left_out: list[Place] = []
        self._tries: list[list[Place]] | None = None
        if any(message.files for message in request.messages):
            self._sort_files()

    def _sort_files(self) -> None:
        owner, known = files_owner(messages := self._given), list[Place]()
        refused = _refused.recall(self._model, messages)
        for i, file in ((i, f) for i, m in enumerate(messages) for f in m.files if not has_text(f)):
            if i == owner:
                self._own.append(file)
            else:
                (known if (i, hash(file)) in refused else self._spare).append((i, file))
        self.request = self._whole = self._without(known)

    def _without(self, places: list[Place]) -> Request:
        messages = list(self._whole.messages)
        for position, file in places:
            messages[position] = with_notes(messages[position], [file])
        return attrs.evolve(self._whole, messages=tuple(messages))

    def leave_out_others(self, cause: str, error: ModelError) -> bool:
        """Change `request`, and say so, if that may cure this refusal."""
        if not (suspects := self._suspects(cause, error)):
            return False
        if self._tries is None:
            is_too_much = error.code == "context_length"
            tries = _oldest_first(suspects) if is_too_much else self._likeliest_first(cause)
            latest = suspects[-1][0]
            tries += [[place for place in suspects if place[0] != latest], suspects]
            self._tries = [each for i, each in enumerate(tries) if each and each not in tries[:i]]
        if not self._tries:
            return False
        self._left_out = self._tries.pop(0)
        self.request = self._without(self._left_out)
        return True

    def _suspects(self, cause: str, error: ModelError) -> list[Place]:
        if _is_about_files(cause, error):
            return self._spare
        # An image has few tokens, so then it is the text that has grown too long.
        is_too_long = error.code == "context_length"
        return [place for place in self._spare if is_too_long and place[1].media_type == PDF]

    def _likeliest_first(self, cause: str) -> list[list[Place]]:
        messages = self._whole.messages

        def is_unanswered(place: Place) -> bool:
            later = (messages[i].role for i in range(place[0] + 1, len(messages)))
            return next((role for role in later if role != "tool"), "") != "assistant"

        def suspicion(place: Place) -> tuple[bool, bool, int]:
            return _is_named(place[1], cause), is_unanswered(place), len(place[1].data)

        ranked = sorted(self._spare, key=suspicion, reverse=True)
        named = [place for place in self._spare if _is_named(place[1], cause)]
        unanswered = list(filter(is_unanswered, self._spare))
        return [*([place] for place in ranked[:SINGLE_TRIES]), unanswered, named]

    def remember(self) -> None:
        """The request was accepted, so later ones of its conversation leave the same out."""
        if self._left_out:
            places = [(position, hash(file)) for position, file in self._left_out]
            _refused.remember(self._model, self._given, places)

    def explained(self, cause: str, error: ModelError) -> ModelError:
        """`error`, with advice if the task's own files are to blame."""
        if not (self._own and not error.code and _is_about_files(cause, error)):
            return error
        files = [file for file in self._own if _is_named(file, cause)] or self._own
        remedy = "send it smaller or in another format, such as PNG, JPEG or text"
        if CANNOT_SEE.search(cause):
            remedy = ONLY_TEXT
        return refuse_files(error, files, remedy)


def _is_about_files(cause: str, error: ModelError) -> bool:
    if error.code not in ("", "context_length"):
        return False
    if error.status_code == 413 or CANNOT_SEE.search(cause):
        return True
    if error.status_code == 500:  # which is how local servers refuse a broken image
        return _ABOUT_FILES_IN_A_500.search(cause) is not None
    return error.status_code in (400, 415, 422) and _ABOUT_FILES.search(cause) is not None


def _is_named(file: File, cause: str) -> bool:
    """A list of the types that the server does take names too many to mean anything."""
    kinds = set(
        re.findall(r"pdf|gif|webp|png|jpeg|bmp|tiff", cause.lower().replace("document", "pdf"))
    )
    return len(kinds) == 1 and file.media_type.endswith(kinds.pop())


def _oldest_first(places: list[Place]) -> list[list[Place]]:
    """The model is likeliest to need the latest files, unless one file is most of the size."""
    largest = max(places, key=lambda place: len(place[1].data))
    is_most = 2 * len(largest[1].data) > sum(len(file.data) for _, file in places)
    return [[largest] * is_most, places[: len(places) // 2], places[: len(places) * 3 // 4]]
