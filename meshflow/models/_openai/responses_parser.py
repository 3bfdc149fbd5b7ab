"""Reading the events of the Responses protocol. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from meshflow._data.errors import ModelError
from meshflow._data.messages import ToolCall
from meshflow._data.searches import Search
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply
from meshflow.models._openai.shared import read_usage
from meshflow.models._wire.arguments import calls_from
from meshflow.models._wire.parser import (
    Kind,
    Parser,
    Piece,
    check_call_count,
    new_draft,
    source_in,
    span_in,
    token_count,
)
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.refusals import is_error, reported

_DELTAS: dict[str | None, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}


class _Event(msgspec.Struct, gc=False):
    # Any: the many events that are skipped use the same names for other things.
    type: str | None = None
    delta: Any = None
    item: Any = None
    response: Any = None
    summary_index: Any = None
    item_id: Any = None
    annotation: Any = None


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Call(msgspec.Struct, gc=False):
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Action(msgspec.Struct, gc=False):
    query: str | None = None
    queries: list[str] | None = None
    sources: list[Any] | None = None


class _Details(msgspec.Struct, gc=False):
    reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    incomplete_details: _Details | None = None
    usage: Any = None
    tool_usage: Any = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class ResponsesParser(Parser):
    """Deltas are passed on, but calls are read from finished items.

    Servers disagree on how a delta names its item, and only a finished item has all of its
    encrypted content.
    """

    def __init__(
        self, provider: str, max_tokens: int | None = None, quirks: Quirks = frozenset()
    ) -> None:
        super().__init__(provider, quirks)
        self._max_tokens = max_tokens
        self._items: list[dict[str, Any]] = []
        self._calls: list[ToolCall] = []
        self._calls_begun = 0
        self._drafts: dict[str, Kind] = {}
        """By the ids of their items."""
        self._latest_draft: Kind = "call"
        self._refused = self._has_annotation_events = False
        self._part_start = 0
        """Where the part that is being written begins in the reply's text."""

    def _read(self, name: bytes, data: bytes) -> list[Piece]:
        if name == b"error":
            raise reported(data)
        if name == b"ping" or data[:6] == b"[DONE]":
            return []
        event = self._decode(_EVENT, data)
        type = event.type or name.decode()
        if kind := _DELTAS.get(type):
            if not event.delta:
                return []
            if not isinstance(event.delta, str):
                raise ValueError("a delta must be a string")
            if kind == "call":
                item_id = event.item_id if isinstance(event.item_id, str) else ""
                return [(self._drafts.get(item_id, self._latest_draft), event.delta)]
            if kind == "text":
                self._text_length += len(event.delta)
            self._refused |= type == "response.refusal.delta"
            return [(kind, event.delta)]
        if not type.startswith("response.") and is_error(data):
            raise reported(data)
        if type == "response.reasoning_summary_part.added" and event.summary_index:
            return [("reasoning", "\n\n")]
        if type == "response.output_item.added":
            if _object(event.item).get("type") == "function_call":
                self._begin_call(event.item)
            self.is_thinking = event.item.get("type") == "reasoning"
            self._part_start = self._text_length
        elif type == "response.content_part.added":
            self._part_start = self._text_length
        elif type == "response.output_text.annotation.added":
            self._has_annotation_events = True
            self._annotate(self._keep(_object(event.annotation)), self._part_start)
        elif type == "response.output_item.done":
            self._take(_object(event.item))
        elif type in _ENDINGS:
            return self._end(type, msgspec.convert(event.response or {}, _Response))
        return []

    def _begin_call(self, item: dict[str, Any]) -> None:
        self._calls_begun += 1
        check_call_count(self._calls_begun)
        self._latest_draft = new_draft(item.get("name"), item.get("call_id"))
        if isinstance(item_id := item.get("id"), str) and item_id:
            self._drafts[item_id] = self._latest_draft

    def _annotate(self, annotation: object, offset: int) -> None:
        if isinstance(annotation, dict) and annotation.get("type") == "url_citation":
            span = span_in(annotation, offset)
            is_out = span is not None and span[1] <= self._text_length
            self._cite(source_in(annotation), span, is_out=is_out)

    def _read_search(self, item: dict[str, Any]) -> None:
        """Only a finished item says whether the model searched, or just opened a page."""
        action = item.get("action") or {"type": "search"}
        id = str(item.get("id") or len(self._items))
        if _object(action).get("type") != "search" or id in self._searches:
            return
        asked = msgspec.convert(action, _Action)
        queries = filter(None, asked.queries or [asked.query or ""])
        sources = filter(None, map(source_in, asked.sources or ()))
        error = "the search failed" if item.get("status") == "failed" else ""
        self._note_search(Search(queries, list(sources), error=error, id=id))
        self._count_searches(self.counts.get("searches", 0) + (not error))

    def _take(self, item: dict[str, Any]) -> None:
        if item.get("type") == "function_call":
            check_call_count(len(self._calls) + 1)
            item = self._keep(item)
            call = msgspec.convert(item, _Call)
            whole = ToolCall(call.name or "", call.arguments or "")
            self._calls += calls_from(whole.name, call.call_id or "", [whole.arguments])
            item.pop("arguments", None)  # the call has them
            self._items.append(item)
        # The server stores nothing, so it would not find reasoning that is only an id.
        elif (
            item.get("type") != "reasoning" or item.get("encrypted_content") or item.get("content")
        ):
            text_of([item])  # refuses a malformed message now, and not in the next request
            self._items.append(item := self._keep(item))
            if item.get("type") == "web_search_call":
                self._read_search(item)

    def _end(self, type: str, response: _Response) -> list[Piece]:
        self._count(**read_usage(response.usage))
        if response.error:
            raise reported(json.dumps(response.error).encode())
        if type == "response.failed" or response.status == "failed":
            self.ended = self.is_failing = True  # Azure gives the cause in an event that follows
            return []
        output, written = response.output or [], token_count(response.usage, "output_tokens")
        if not self._items or sum(i.get("type") == "function_call" for i in output) > len(
            self._calls
        ):
            self._items, self._calls = [], []
            for item in output:
                self._take(item)
        if (billed := token_count(response.tool_usage, "web_search.num_requests")) is not None:
            self._count_searches(billed)

        if type == "response.incomplete" or response.status == "incomplete":
            reason = (response.incomplete_details or _Details()).reason or "incomplete"
            other = "incomplete" if self._calls else fix_surrogates(reason)
            self.finish_reason = _REASONS.get(reason, other)
        elif self._max_tokens and (written or 0) >= self._max_tokens:
            self.finish_reason = "length"  # llama.cpp and Ollama call this completed
        elif self._calls and any(item.get("status") == "incomplete" for item in self._items):
            self.finish_reason = "incomplete"
        else:
            self.finish_reason = "content_filter" if self._refused else "stop"
        self.ended = True
        unspoken = "" if self._text_length or self._halves else text_of(self._items)
        return [("text", unspoken)] if unspoken else []

    def reply(self) -> Reply:
        if self.is_failing:
            raise reported(b"")
        if self._calls_begun > len(self._calls) and self.finish_reason in ("", "stop"):
            raise ModelError("the reply has a tool call that was never finished", retryable=True)
        offset = 0
        for part in () if self._has_annotation_events else _parts_in(self._items):
            for annotation in part.annotations if isinstance(part.annotations, list) else ():
                self._annotate(annotation, offset)
            offset += len(part.text or part.refusal or "")
        items = list(self._items)
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # it is refused without the item that it led to
        plain = all(
            item.get("type") in ("message", "function_call") and not item.get("phase")
            for item in items
        )
        return self._reply(self._calls, output=None if plain else items)


def text_of(items: Iterable[dict[str, Any]]) -> str:
    return "".join(part.text or part.refusal or "" for part in _parts_in(items))


def _parts_in(items: Iterable[dict[str, Any]]) -> Iterator[_Part]:
    for item in items:
        if item.get("type") == "message":
            yield from msgspec.convert(item.get("content") or [], list[_Part])


def _object(item: object) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError("an item must be an object")
    return item
