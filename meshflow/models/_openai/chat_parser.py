"""Reading the events of the Chat Completions protocol, in all its dialects. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import msgspec

from meshflow._data.messages import ToolCall
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply
from meshflow.models._openai.usage import read_usage
from meshflow.models._wire.parser import MAX_REPLY_CHARACTERS, Parser, Piece, check_call_count
from meshflow.models._wire.refusals import is_error, reported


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
    tool_calls: list[_CallDelta] | None = None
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


def _only(shape: type[msgspec.Struct], **kept: Any) -> Any:
    """`shape`, fitting only data in which all its other fields are absent or null."""
    blank = [(name, None, None) for name in shape.__struct_fields__ if name not in kept]
    return msgspec.defstruct(shape.__name__, [*kept.items(), *blank], gc=False)


_FRAME = msgspec.json.Decoder(_Frame)
_TextChoice = _only(_Choice, index=Literal[0], delta=_only(_Delta, content=str))
_TEXT_FRAME = msgspec.json.Decoder(_only(_Frame, choices=tuple[_TextChoice]))  # type: ignore[valid-type]


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)
    extra_content: dict[str, Any] | None = None

    def continues_with(self, id: str, name: str, arguments: str) -> bool:
        if id and self.id:
            return id == self.id
        if not (name and self.name):
            return True
        # Some servers repeat the name in every piece; others send whole calls with only a name.
        closed = bool(self.arguments) and self.arguments[-1].endswith("}")
        return name == self.name and not (closed and arguments.startswith("{"))


class ChatParser(Parser):
    def __init__(self, provider: str) -> None:
        super().__init__(provider)
        self._refused = False
        self._reasoning_content: list[str] = []
        self._early_extra_content: dict[str, Any] | None = None
        self._calls: list[_Call] = []
        self._by_id: dict[str, _Call] = {}
        self._by_index: dict[int, _Call] = {}
        self._amid_text = False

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
        pieces = super().feed(name, data)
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
        if frame.error or (frame.choices is None and is_error(data)):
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
            if choice.error or choice.finish_reason == "error":
                raise reported(json.dumps(choice.error or "").encode())
            if choice.finish_reason:
                self.finish_reason = fix_surrogates(choice.finish_reason)
        return pieces

    def _read_delta(self, delta: _Delta, pieces: list[Piece]) -> None:
        if delta.reasoning_content:
            self._reasoning_content.append(delta.reasoning_content)
            pieces.append(("reasoning", delta.reasoning_content))
        elif delta.reasoning and isinstance(delta.reasoning, str):
            pieces.append(("reasoning", delta.reasoning))
        if content := delta.content:
            if isinstance(content, str):
                pieces.append(("text", content))
            else:
                pieces.extend(_read_parts(content))
        if delta.refusal:
            self._refused = True
            pieces.append(("text", delta.refusal))
        if delta.tool_calls:
            pieces.extend(("call", text) for c in delta.tool_calls if (text := self._read_call(c)))
        if delta.extra_content:
            if self._calls:
                self._calls[-1].extra_content = self._keep(delta.extra_content)
            else:
                self._early_extra_content = self._keep(delta.extra_content)

    def _read_call(self, delta: _CallDelta) -> str:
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
            return ""

        call = self._find_call(delta.index, id, name, arguments)
        if delta.index is not None:
            self._by_index[delta.index] = call
        if id and not call.id:
            self._size += len(id)
            call.id, self._by_id[id] = id, call
        if delta.extra_content:
            call.extra_content = self._keep(delta.extra_content)
        if arguments:
            call.arguments.append(arguments)
        if call.name:
            return arguments
        call.name = name
        return name + arguments

    def _find_call(self, index: int | None, id: str, name: str, arguments: str) -> _Call:
        latest = self._calls[-1] if self._calls else None
        if index is None:
            likely = self._by_id.get(id, latest)
        elif index in self._by_index:
            likely = self._by_index[index]
            if id and likely.id != id:
                likely = self._by_id.get(id, likely)
        else:
            likely = None if name else self._by_id.get(id)
        if likely is not None and likely.continues_with(id, name, arguments):
            return likely
        check_call_count(len(self._calls) + 1)
        self._calls.append(_Call(extra_content=self._early_extra_content))
        self._early_extra_content = None
        return self._calls[-1]

    def reply(self) -> Reply:
        calls = [
            ToolCall(
                call.name,
                fix_surrogates("".join(call.arguments)),
                id=call.id,
                opaque=self._opaque("extra_content", call.extra_content),
            )
            for call in self._calls
        ]
        if self._refused and not calls and self.finish_reason in ("", "stop"):
            self.finish_reason = "content_filter"
        # DeepSeek wants its reasoning back, but only with the calls that it led to.
        reasoning = fix_surrogates("".join(self._reasoning_content)) if calls else ""
        return self._reply(calls, self._opaque("reasoning_content", reasoning))


def _read_parts(parts: list[_Part]) -> Iterator[Piece]:
    for part in parts:
        if part.type == "thinking":
            inner = part.thinking or part.text or ""
            if text := inner if isinstance(inner, str) else "".join(p.text or "" for p in inner):
                yield "reasoning", text
        elif part.text and part.type in ("text", None):
            yield "text", part.text
