"""Reading the events of Anthropic's Messages protocol. No I/O."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec

from meshflow._data.errors import ModelError
from meshflow._data.searches import Search
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply
from meshflow.models._wire.arguments import calls_from
from meshflow.models._wire.parser import (
    Kind,
    Parser,
    Piece,
    check_call_count,
    new_draft,
    source_in,
    token_count,
)
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.refusals import is_error, reported

_EVENTS = frozenset(
    {
        b"",  # some gateways drop the names; the data has the type too
        b"message_start",
        b"message_delta",
        b"message_stop",
        b"content_block_start",
        b"content_block_delta",
        b"content_block_stop",
    }
)
_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# The blocks whose content is shown. Each holds it in a field named after its type.
_SHOWN: dict[str, Kind] = {"text": "text", "thinking": "reasoning"}


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: dict[str, Any] | None = None
    content: Any = None
    encrypted_content: str | None = None
    stop_reason: str | None = None


class _Start(msgspec.Struct, gc=False):
    # Some fields are here only to have their types checked. `reply` reads them from the block.
    type: str
    id: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    citations: list[Any] | None = None


class _Message(msgspec.Struct, gc=False):
    content: list[dict[str, Any]] | str | None = None
    stop_reason: str | None = None
    usage: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | str | None = None
    usage: Any = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


@attrs.define
class _Block:
    type: str
    fields: dict[str, Any]
    kind: Kind
    offset: int
    """The length of the reply's text before it."""
    pieces: list[str] = attrs.field(factory=list)


class MessagesParser(Parser):
    """`earlier` are the blocks that this reply had when it was paused."""

    def __init__(
        self, provider: str, quirks: Quirks = frozenset(), earlier: Sequence[dict[str, Any]] = ()
    ) -> None:
        super().__init__(provider, quirks)
        self._earlier = earlier
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._call_count = 0
        self._totals: dict[str, int] = {}
        self._open_block: _Block | None = None
        self._text_length = len(text_of(earlier))
        self._paused = {block.get("id"): block for block in earlier if _is_search(block)}
        self._under_way: set[str] = set()
        """The searches that this request has begun, and that are counted while they last."""

    def _read(self, name: bytes, data: bytes) -> list[Piece]:
        if name == b"error":
            raise reported(data)
        if name not in _EVENTS or data[:6] == b"[DONE]":
            return []
        event = self._decode(_EVENT, data)
        type = event.type or name.decode()
        if type == "content_block_delta" and event.delta is not None:
            return self._extend(event.index, event.delta)
        if event.error or (not type.startswith(("message_", "content_")) and is_error(data)):
            raise reported(data)
        if type == "content_block_start":
            return self._start(event.index, event.content_block or {})
        if type == "message_start" and isinstance(event.message, _Message):
            return self._open(event.message)
        if type in ("content_block_stop", "message_delta", "message_stop"):
            self._end_block()
        if type == "message_delta":
            self._read_usage(event.usage, final=True)
            self._stop(event.delta.stop_reason if event.delta else None)
        elif type == "message_stop":
            self.ended = True
        return []

    def _open(self, message: _Message) -> list[Piece]:
        """Read `message_start`, whose message usually has no content.

        It holds the whole reply if the server has that already, as when code that the server runs
        calls one of our tools.
        """
        blocks = message.content if isinstance(message.content, list) else []
        is_whole = bool(blocks and message.stop_reason)
        self._read_usage(message.usage, final=is_whole)
        self._stop(message.stop_reason if is_whole else None)
        return [piece for index, block in enumerate(blocks) for piece in self._start(index, block)]

    def _stop(self, reason: str | None) -> None:
        if reason:
            self.finish_reason = _REASONS.get(reason) or fix_surrogates(reason)

    def _start(self, index: int, fields: dict[str, Any]) -> list[Piece]:
        fields = self._keep(fields)
        start = msgspec.convert(fields, _Start)
        self._end_block()
        block = _Block(start.type, fields, _SHOWN.get(start.type, "call"), self._text_length)
        self._by_index[index] = self._open_block = block
        self._blocks.append(block)
        if start.type == "web_search_tool_result":
            self._end_search(str(fields.get("tool_use_id")), fields.get("content"))
        self.is_thinking = start.type in ("thinking", "redacted_thinking")
        if start.type == "tool_use":
            self._call_count += 1
            check_call_count(self._call_count)
            block.kind = new_draft(start.name, start.id)
            return [("call", start.name)] if start.name else []
        if start.type in _SHOWN and (text := fields.get(start.type)):
            block.pieces.append(text)
            self._text_length += len(text) * (start.type == "text")
            return [(_SHOWN[start.type], text)]
        return []

    def _end_block(self) -> None:
        """A citation comes before its text, and covers that whole block."""
        block, self._open_block = self._open_block, None
        if block is not None and block.type == "text":
            for cited in block.fields.get("citations") or ():
                if isinstance(cited, dict):
                    span = block.offset, self._text_length
                    self._cite(source_in(cited), span, cited.get("cited_text"), is_out=True)
        elif block is not None and _is_search(block.fields):
            id = str(block.fields.get("id"))
            self._note_search(Search(_queries_in(self._with_input(block)), None, id=id))
            self._under_way.add(id)
            self._count_searches(self.counts.get("searches", 0) + 1)

    def _end_search(self, id: str, content: object) -> None:
        begun = self._searches.get(id)
        queries = _queries_in(self._paused.get(id, {})) if begun is None else begun.queries
        sources = filter(None, map(source_in, content if isinstance(content, list) else ()))
        error = str(content.get("error_code") or "failed") if isinstance(content, dict) else ""
        self._note_search(Search(queries, list(sources), error=error, id=id))
        change = (not error) - (id in self._under_way)  # one that fails is not billed
        self._under_way.discard(id)
        self._count_searches(self.counts.get("searches", 0) + change)

    def _with_input(self, block: _Block) -> dict[str, Any]:
        """Returns the fields of a block that calls a tool which the provider runs itself."""
        if text := fix_surrogates("".join(block.pieces)):
            with contextlib.suppress(ValueError, RecursionError):
                block.fields |= self._keep({"input": json.loads(text)})
                block.pieces.clear()
        return block.fields

    def _extend(self, index: int, delta: _Delta) -> list[Piece]:
        if (block := self._by_index.get(index)) is None:
            raise ValueError("a delta came before the start of its block")
        if text := delta.text or delta.thinking or delta.partial_json:
            block.pieces.append(text)
            if block.kind == "text":
                self._text_length += len(text)
            return [(block.kind, text)]
        if delta.signature is not None:
            block.fields |= self._keep({"signature": delta.signature})
        if block.type == "compaction":
            summary = {"content": delta.content, "encrypted_content": delta.encrypted_content}
            block.fields |= self._keep({name: part for name, part in summary.items() if part})
        if delta.citation:
            block.fields["citations"] = citations = block.fields.get("citations") or []
            citations.append(self._keep(delta.citation))
        return []

    def _read_usage(self, usage: object, *, final: bool) -> None:
        if not isinstance(usage, dict):
            return
        # The top level leaves out what the server spent on compaction or on an advisor.
        iterations = usage["iterations"] if isinstance(usage.get("iterations"), list) else []
        # The opening count of output is a placeholder, and must not pass for the reply's.
        for name in (*_INPUTS, "output_tokens") if final else _INPUTS:
            whole = sum(token_count(each, name) or 0 for each in iterations)
            if (count := token_count(usage, name)) is not None or whole:
                self._totals[name] = max(count or 0, whole)
        inputs = [self._totals[name] for name in _INPUTS if name in self._totals]
        self._count(
            # The protocol's `input_tokens` leaves out what was read from or written to the cache.
            input_tokens=sum(inputs) if inputs else None,
            cached_tokens=self._totals.get("cache_read_input_tokens"),
            cache_write_tokens=self._totals.get("cache_creation_input_tokens"),
            output_tokens=self._totals.get("output_tokens"),
        )
        if final:
            billed = token_count(usage, "server_tool_use.web_search_requests")
            ended = self.counts.get("searches", 0) - len(self._under_way)
            self._count_searches(max(ended, 0) if billed is None else billed)
            self._under_way.clear()

    def reply(self) -> Reply:
        if self.finish_reason == "schema_enforcement_failed":
            raise ModelError("the server could not hold the reply to its schema", retryable=True)
        calls, content = [], list(self._earlier)
        for block in self._blocks:
            fields, text = dict(block.fields), fix_surrogates("".join(block.pieces))
            if block.type == "tool_use":
                given = fields.pop("input", None) or {}
                fragments = block.pieces or [json.dumps(given, ensure_ascii=False)]
                calls += calls_from(fields.get("name") or "", fields.get("id") or "", fragments)
            elif block.type in _SHOWN:
                fields[block.type] = text
            else:
                fields = self._with_input(block)
            # Thinking that was cut off has no signature, and is refused. Local servers sign none.
            if block.type != "thinking" or fields.get("signature") or self._call_count:
                content.append(fields)
        plain = self.finish_reason != "pause_turn" and all(map(_is_plain, content))
        reply = self._reply(calls, content=None if plain else content)
        return attrs.evolve(reply, cited_text=text_of(content)) if self._earlier else reply


def text_of(blocks: Iterable[dict[str, Any]]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _is_search(block: dict[str, Any]) -> bool:
    return (block.get("type"), block.get("name")) == ("server_tool_use", "web_search")


def _queries_in(block: dict[str, Any]) -> tuple[str, ...]:
    match block:
        case {"input": {"query": str(query)}} if query:
            return (query,)
    return ()


def _is_plain(block: dict[str, Any]) -> bool:
    """Whether a message's text and calls say all that there is to say of this block."""
    if block["type"] == "tool_use":
        return block.get("caller") in (None, {"type": "direct"})
    return block["type"] == "text" and not block.get("citations")
