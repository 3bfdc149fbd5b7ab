"""What the parsers of all wire protocols have in common. No I/O."""

from __future__ import annotations

import abc
import json
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import msgspec

from meshflow._data.citations import Citation, is_web_address
from meshflow._data.errors import ModelError
from meshflow._data.messages import ToolCall, as_received
from meshflow._data.searches import Search
from meshflow._data.usage import Usage
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply
from meshflow.models._drafts import Draft
from meshflow.models._profiles import Quirk
from meshflow.models._think import ThinkSplitter
from meshflow.models._wire.quirks import Quirks

T = TypeVar("T")

MAX_REPLY_CHARACTERS = 4 * 2**20
MAX_TOOL_CALLS = 1000
MAX_CITATIONS = 10_000
MAX_KEPT_CHARACTERS = 8 * 2**20
MAX_KEPT_VALUES = 200_000
MAX_DEPTH = 64

REASONING_RESTARTS = "reasoning_restarts"
"""In a reply's opaque data: it was written without the signed reasoning of the replies before."""

Kind = Literal["text", "reasoning", "call"] | Draft
Piece = tuple[Kind, str]
"""Some output. That of a `Draft` is arguments, and any other of a `call` is not shown."""
Span = tuple[int, int]

_BLANK = tuple[()] | None


class Parser(abc.ABC):
    """Reads the events of one reply. Whatever they hold, it raises only `ModelError`."""

    def __init__(self, provider: str, quirks: Quirks = frozenset()) -> None:
        self.finish_reason = ""
        """Once this is set the reply is whole, though its usage may be yet to come."""
        self.ended = False
        """The protocol's last event has arrived."""
        self.is_failing = False
        """That event reported a failure with no cause, so one more may follow to give it."""
        self.is_thinking = Quirk.THINKS_UNASKED in quirks
        """The model may be thinking, of which the server need not send anything."""
        self.counts: dict[str, int] = {}
        """The provider's latest totals, by their names in `Usage`."""
        self.recounted = False
        """Set when `counts` changes, and cleared by whoever passes them on."""
        self.found: list[Search | Citation] = []
        """What readers may be shown at once. Whoever passes it on clears this."""
        self._citations: list[Citation] = []
        self._searches: dict[str, Search] = {}
        self._text_length = 0
        """A parser that needs the length of the text so far adds each piece's to this."""
        self._provider = provider
        self._quirks = quirks
        self._size = self._kept_characters = self._kept_values = 0
        self._suspect = False
        """msgspec has refused an event, so from now on a piece may end in half a surrogate pair."""
        self._halves: dict[Kind, str] = {}
        self._think = ThinkSplitter()

    @abc.abstractmethod
    def _read(self, name: bytes, data: bytes) -> list[Piece]:
        """Take in one event, and return the output in it. No piece is empty."""

    @abc.abstractmethod
    def reply(self) -> Reply:
        """The tool calls, finish reason and usage, once the last event has been read."""

    def feed(self, name: bytes, data: bytes) -> list[Piece]:
        try:
            pieces = self._read(name, data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            text = data.decode("utf-8", "replace")
            raise ModelError(f"the server sent a malformed event ({error}): {text}") from None
        for kind, text in pieces:
            self._size += len(text)
            self.is_thinking &= kind == "reasoning"
        if self._size > MAX_REPLY_CHARACTERS:
            raise ModelError(f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters")
        if self._suspect:
            pieces = self._pair_surrogates(pieces)
        return pieces if self._think.is_done else self._split_thinking(pieces)

    def leftovers(self) -> list[Piece]:
        """What was held back for the rest of a character or a tag, which never came."""
        halves = [(kind, fix_surrogates(half)) for kind, half in self._halves.items()]
        return [*self._split_thinking(halves), *self._think.end()]

    @property
    def has_text(self) -> bool:
        return self._think.is_done

    @property
    def usage(self) -> Usage | None:
        counts = self.counts
        if "input_tokens" not in counts or "output_tokens" not in counts:
            return None
        return Usage(
            input_tokens=counts["input_tokens"],
            output_tokens=counts["output_tokens"],
            cached_tokens=counts.get("cached_tokens", 0),
            cache_write_tokens=counts.get("cache_write_tokens", 0),
            searches=counts.get("searches", 0),
        )

    def _count(self, **totals: int | None) -> None:
        known = {name: n for name, n in totals.items() if n is not None}
        if any(known.values()):  # all zeros is how some servers say that they do not know
            self.counts.update(known)
            self.recounted = True

    def _count_searches(self, count: int) -> None:
        if count != self.counts.get("searches", 0):
            self.counts["searches"], self.recounted = count, True

    def _note_search(self, search: Search) -> None:
        self._searches[search.id] = search
        check_call_count(len(self._searches))
        self.found.append(search)

    def _cite(
        self, source: dict[str, str] | None, span: Span | None, quote: object = "", *, is_out: bool
    ) -> None:
        """`is_out` says that its text has been passed on, so that it may follow at once."""
        if source is None:
            return
        is_placed = span is not None and 0 <= span[0] < span[1] and not self._think.has_thought
        start, end = span if span and is_placed else (None, None)
        words = fix_surrogates(quote) if isinstance(quote, str) else ""
        citation = Citation(source["url"], source["title"], start, end, words)
        self._citations.append(citation)
        self.found += [citation] * is_out
        if len(self._citations) > MAX_CITATIONS:
            raise ModelError(f"the reply has more than {MAX_CITATIONS:,} citations")

    def _keep(self, opaque: dict[str, Any]) -> dict[str, Any]:
        """A copy of `opaque` that is safe to store, and counts towards the limits."""
        self._kept_values += count_values(opaque)
        if self._kept_values > MAX_KEPT_VALUES:
            raise ModelError(f"the reply's blocks hold more than {MAX_KEPT_VALUES:,} JSON values")
        text = fix_surrogates(json.dumps(opaque, ensure_ascii=False, allow_nan=False))
        self._kept_characters += len(text)
        if self._kept_characters > MAX_KEPT_CHARACTERS:
            raise ModelError(
                f"the reply's blocks hold more than {MAX_KEPT_CHARACTERS:,} characters"
            )
        return dict(json.loads(text))

    def _opaque(self, **fields: object) -> dict[str, Any]:
        fields = {name: value for name, value in fields.items() if value}
        return {self._provider: fields} if fields else {}

    def _reply(self, calls: Iterable[ToolCall], **kept: object) -> Reply:
        """The reply, in which every call has a name and an id of its own."""
        kept[REASONING_RESTARTS] = Quirk.DROP_SIGNED_REASONING in self._quirks
        calls = as_received(calls, set())
        check_call_count(len(calls))
        if not all(call.name for call in calls):
            raise ModelError("the reply has a tool call without a name")
        if not calls and self.finish_reason == "tool_calls":
            raise ModelError("the reply ends for a tool call, but has none", retryable=True)
        reason = self.finish_reason or "stop"
        return Reply(
            tool_calls=calls,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=self.usage,
            opaque=self._opaque(**kept),
            citations=self._citations,
            searches=self._searches.values(),
        )

    def _decode(self, decoder: msgspec.json.Decoder[T], data: bytes) -> T:
        try:
            return decoder.decode(data)
        except (ValueError, msgspec.DecodeError):
            # msgspec refuses half a surrogate pair, which a delta may well end with.
            self._suspect = True
            value: T = msgspec.convert(json.loads(data.decode("utf-8", "replace")), decoder.type)
            return value

    def _split_thinking(self, pieces: list[Piece]) -> list[Piece]:
        split: list[Piece] = []
        for kind, text in pieces:
            split += self._think.feed(text) if kind == "text" else [(kind, text)]
        return split

    def _pair_surrogates(self, pieces: list[Piece]) -> list[Piece]:
        whole: list[Piece] = []
        for kind, text in pieces:
            length, text = len(text), self._halves.pop(kind, "") + text
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._halves[kind] = text[:-1], text[-1]
            if text := fix_surrogates(text):
                whole.append((kind, text))
            self._text_length += (len(text) - length) * (kind == "text")
        return whole


def new_draft(name: object, id: object) -> Kind:
    """Returns the kind of a call's pieces. Readers get none of a call that has no name yet."""
    if not (name and isinstance(name, str)):
        return "call"
    return Draft(fix_surrogates(name), fix_surrogates(id) if isinstance(id, str) else "")


def only(shape: type[msgspec.Struct], **kept: Any) -> Any:
    """`shape`, fitting only data in which all its other fields are absent, null or `[]`.

    Each of `kept` is a field's type, or its type and its default.
    """
    given: list[Any] = [(k, *v) if isinstance(v, tuple) else (k, v) for k, v in kept.items()]
    blank = [(name, _BLANK, None) for name in shape.__struct_fields__ if name not in kept]
    names = dict(zip(shape.__struct_fields__, shape.__struct_encode_fields__, strict=True))
    return msgspec.defstruct(shape.__name__, [*given, *blank], kw_only=True, rename=names, gc=False)


def source_in(fields: object, key: str = "url") -> dict[str, str] | None:
    """Returns the `url` and the `title` of the web page that a provider's object names, if any."""
    if not (isinstance(fields, dict) and isinstance(url := fields.get(key), str)):
        return None
    title = fix_surrogates(title) if isinstance(title := fields.get("title"), str) else ""
    return {"url": fix_surrogates(url), "title": title} if is_web_address(url) else None


def span_in(fields: dict[str, Any], offset: int = 0) -> Span | None:
    """Returns that of one of OpenAI's annotations, whose text begins at `offset`."""
    match fields:
        case {"start_index": int(start), "end_index": int(end)} if start >= 0:
            return offset + start, offset + end
    return None


def token_count(usage: object, *paths: str) -> int | None:
    """The largest sensible number under any of `paths`, each a key or `key.key`."""
    found = []
    for path in paths:
        value = usage
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if type(value) is int and 0 <= value < 2**40:
            found.append(value)
    return max(found, default=None)


def check_call_count(count: int) -> None:
    if count > MAX_TOOL_CALLS:
        raise ModelError(f"the reply has more than {MAX_TOOL_CALLS:,} tool calls")


def count_values(document: object) -> int:
    """The size of parsed JSON. Raises `ValueError` if it is too deep to copy or encode safely."""
    count, level = 0, [document]
    for _ in range(MAX_DEPTH):
        count += len(level)
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            return count
    raise ValueError("it is nested too deeply")
