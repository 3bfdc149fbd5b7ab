"""Reading the events of the Chat Completions protocol, in all its dialects. No I/O."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

import attrs
import msgspec

from meshflow._data.errors import ModelError
from meshflow._data.messages import ToolCall
from meshflow._data.searches import Search
from meshflow._data.usage import Usage
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply, ended_by_itself
from meshflow.models._drafts import Draft
from meshflow.models._openai.chat_calls import Calls
from meshflow.models._openai.shared import read_usage, reported_cost
from meshflow.models._profiles import Quirk
from meshflow.models._wire.parser import (
    MAX_KEPT_CHARACTERS,
    MAX_REPLY_CHARACTERS,
    Parser,
    Piece,
    only,
    source_in,
    span_in,
)
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.refusals import is_error, reported

_REASONS = {
    word: reason
    for reason, words in {
        "stop": "stop",
        "tool_calls": "tool_calls",
        "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
        "content_filter": "content_filter content_filtered guardrail_intervened refusal safety "
        "sensitive recitation prohibited_content blocklist spii",
    }.items()
    for word in words.split()
}
_CUT = ("length", "content_filter")

Fields = dict[str, Any]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | list[_Part] | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    reasoning_details: Any = None
    tool_calls: list[_CallDelta] | None = None
    annotations: Any = None
    extra_content: dict[str, Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: Any = None
    error: Any = None


class _Groq(msgspec.Struct, gc=False):
    usage: Any = None
    error: Any = None


class _Frame(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    x_groq: _Groq | None = None
    usage: Any = None
    error: Any = None


_FRAME = msgspec.json.Decoder(_Frame)
_TextChoice = only(_Choice, index=Literal[0], delta=only(_Delta, content=str))
_TEXT_FRAME = msgspec.json.Decoder(only(_Frame, choices=tuple[_TextChoice]))  # type: ignore[valid-type]
_Fragment = only(_CallDelta, index=int, function=only(_Function, arguments=str))
_CallChoice = only(_Choice, index=Literal[0], delta=only(_Delta, tool_calls=tuple[_Fragment]))  # type: ignore[valid-type]
_CALL_FRAME = msgspec.json.Decoder(only(_Frame, choices=tuple[_CallChoice]))  # type: ignore[valid-type]


class ChatParser(Parser):
    """With `reads_cost`, a request that has searched costs what the server says."""

    def __init__(
        self, provider: str, quirks: Quirks = frozenset(), *, reads_cost: bool = False
    ) -> None:
        super().__init__(provider, quirks)
        self._reads_cost = reads_cost
        self._cost: float | None = None
        self._refused = False
        self._reasoning_content: list[str] = []
        self._reasoning: list[str] = []
        self._details: ReasoningDetails | None = None
        self._details_repeat = False
        """Reasoning has come without `reasoning_details`, so any text in those was shown before."""
        self._calls = Calls()
        self._amid_text = self._amid_call = False

    def feed(self, name: bytes, data: bytes) -> list[Piece]:
        # Nearly every frame holds text and nothing else, which msgspec can tell at half our cost.
        if self._amid_text and not name:
            try:
                text = _TEXT_FRAME.decode(data).choices[0].delta.content
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
            else:
                if text and (size := self._size + len(text)) <= MAX_REPLY_CHARACTERS:
                    self._size = size
                    return [("text", text)]
        elif self._amid_call and not name:  # and so it is with arguments
            try:
                fragment = _CALL_FRAME.decode(data).choices[0].delta.tool_calls[0]
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
            else:
                text, call = fragment.function.arguments, self._calls.by_index.get(fragment.index)
                if text and call and (size := self._size + len(text)) <= MAX_REPLY_CHARACTERS:
                    self._size = size
                    call.fragments.append(text)
                    return [(call.kind, text)]
        pieces = super().feed(name, data)
        self._amid_call = bool(pieces and isinstance(pieces[-1][0], Draft) and not self._suspect)
        self._amid_text = bool(pieces and pieces[-1][0] == "text" and not self._suspect)
        return pieces

    def _read(self, name: bytes, data: bytes) -> list[Piece]:
        pieces: list[Piece] = []
        if name:
            if name == b"error":
                raise reported(data)
            if name == b"ping":
                return pieces
        if data[:6] == b"[DONE]":
            self.ended = True
            return pieces
        frame = self._decode(_FRAME, data)
        groq = frame.x_groq or _Groq()
        if usage := frame.usage or groq.usage:
            self._count(**read_usage(usage))
            self._cost = reported_cost(usage) if self._reads_cost else None
        if frame.error or (not (frame.choices or usage) and is_error(data)):
            raise reported(data)
        if groq.error:
            raise reported(json.dumps(groq.error).encode())
        for choice in frame.choices or ():
            if choice.index:  # an alternative reply, asked for with `n`
                continue
            if choice.delta is not None:
                self._read_delta(choice.delta, pieces)
            if choice.usage:
                self._count(**read_usage(choice.usage))
            if choice.error or choice.finish_reason in ("error", "ERROR"):
                raise reported(json.dumps(choice.error or "").encode())
            if choice.finish_reason and self.finish_reason not in _CUT:
                self.finish_reason = _finish_reason(choice.finish_reason)
        return pieces

    def _read_delta(self, delta: _Delta, pieces: list[Piece]) -> None:
        if reasoning := self._read_reasoning(delta):
            pieces.append(("reasoning", reasoning))
        if content := delta.content:
            if isinstance(content, str):
                pieces.append(("text", content))
            else:
                pieces.extend(_read_parts(content))
        if delta.refusal:
            self._refused = True
            pieces.append(("text", delta.refusal))
        if delta.tool_calls:
            for call in delta.tool_calls:
                pieces += self._read_call(call)
        for annotation in delta.annotations if isinstance(delta.annotations, list) else ():
            match annotation:
                case {"url_citation": dict() as fields}:
                    page = self._keep(fields)
                    self._cite(source_in(page), span_in(page), page.get("content"), is_out=False)
        if delta.extra_content:
            self._calls.add_extra_content(self._keep(delta.extra_content))

    def _read_reasoning(self, delta: _Delta) -> str:
        """A delta may have the same text under all three names."""
        text = delta.reasoning if isinstance(delta.reasoning, str) else ""
        if text and Quirk.NEEDS_REASONING in self._quirks:
            self._reasoning.append(text)
        if delta.reasoning_content:
            self._reasoning_content.append(text := delta.reasoning_content)
        details = delta.reasoning_details if isinstance(delta.reasoning_details, list) else []
        if not (details := [each for each in details if isinstance(each, dict)]):
            self._details_repeat |= bool(text)
            return text
        self._details = self._details or ReasoningDetails(self._keep)
        detailed = "".join(map(self._details.add, details))
        return text or ("" if self._details_repeat else detailed)

    def _read_call(self, delta: _CallDelta) -> list[Piece]:
        """Returns what the model wrote in this piece."""
        function = delta.function or _Function()
        id, name = (
            fix_surrogates(delta.id or "").strip(),
            fix_surrogates(function.name or "").strip(),
        )
        arguments = "" if function.arguments is None else function.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if not (id or name or arguments or delta.extra_content):
            return []

        is_new_id = not self._calls.has_id(id)
        call, written = self._calls.add(delta.index, id, name, arguments)
        if is_new_id and call.id == id:
            self._size += len(id)
        if delta.extra_content:
            call.extra_content = self._keep(delta.extra_content)
        return written

    @property
    def usage(self) -> Usage | None:
        usage = super().usage
        return attrs.evolve(usage, cost_usd=self._cost) if usage and usage.searches else usage

    def reply(self) -> Reply:
        if self.counts.get("searches"):  # the server says neither what it asked nor what it found
            titles = {citation.url: citation.title for citation in self._citations}
            sources = [{"url": url, "title": title} for url, title in titles.items()]
            self._searches[""] = Search((), sources)
        calls = [
            ToolCall(
                call.name,
                arguments,
                id=call.id,
                opaque=self._opaque(extra_content=call.extra_content),
            )
            for call, arguments in self._calls.finish()
        ]
        if self._refused and self.finish_reason in ("", "stop", "tool_calls"):
            self.finish_reason = "content_filter"
        elif calls and not (self.finish_reason in _CUT or ended_by_itself(self.finish_reason)):
            self.finish_reason = "incomplete"
        is_wanted = calls or Quirk.NEEDS_REASONING_CONTENT in self._quirks
        reasoning = fix_surrogates("".join(self._reasoning_content)) if is_wanted else ""
        details = self._details and self._details.finish()
        plain = fix_surrogates("".join(self._reasoning)) if calls else ""
        return self._reply(
            calls, reasoning_content=reasoning, reasoning=plain, reasoning_details=details
        )


def _finish_reason(word: str) -> str:
    usual = word.lower().partition(":")[0]  # Gemini may add its own reason after a colon
    return _REASONS.get(usual) or fix_surrogates(word)


def _read_parts(parts: list[_Part]) -> Iterator[Piece]:
    for part in parts:
        if part.type == "thinking":
            inner = part.thinking or part.text or ""
            if text := inner if isinstance(inner, str) else "".join(p.text or "" for p in inner):
                yield "reasoning", text
        elif part.text and part.type in ("text", None):
            yield "text", part.text


@attrs.define
class _Detail:
    fields: Fields
    text_field: str = ""
    pieces: list[str] = attrs.field(factory=list)


class ReasoningDetails:
    """`keep` copies what is to be stored, and counts it towards the reply's limits."""

    def __init__(self, keep: Callable[[Fields], Fields]) -> None:
        self._keep = keep
        self._details: list[_Detail] = []
        self._open: dict[str, _Detail] = {}
        self._characters = 0

    def add(self, fragment: Fields) -> str:
        """Returns the text in it."""
        text_field = "summary" if fragment.get("type") == "reasoning.summary" else "text"
        if not isinstance(text := fragment.get(text_field) or "", str):
            raise ValueError("the text of reasoning must be a string")
        self._characters += len(text)
        if self._characters > MAX_KEPT_CHARACTERS:
            raise ModelError(f"the reasoning is longer than {MAX_KEPT_CHARACTERS:,} characters")

        # One index may serve for several blocks. A block is closed once it is signed or encrypted.
        key = f"{fragment.get('type')} {fragment.get('index') or 0}"
        detail = self._open.get(key)
        if detail is None or detail.fields.get("data") or (text and detail.fields.get("signature")):
            detail = self._open[key] = _Detail(self._keep(fragment | {text_field: None}))
            del detail.fields[text_field]
            self._details.append(detail)
        elif new := {k: v for k, v in fragment.items() if v and v != detail.fields.get(k)}:
            new.pop(text_field, None)
            detail.fields |= self._keep(new) if new else {}
        if text_field in fragment:
            detail.text_field = text_field
        if text:
            detail.pieces.append(text)
        return text

    def finish(self) -> list[Fields]:
        return [
            each.fields | {each.text_field: fix_surrogates("".join(each.pieces))}
            if each.text_field
            else each.fields
            for each in self._details
        ]
