"""Reading the events of Google's Gemini protocol. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

import attrs
import msgspec

from meshflow._data.errors import ModelError
from meshflow._data.marks import marked
from meshflow._data.messages import ToolCall
from meshflow._data.usage import Usage
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._base import Reply
from meshflow.models._gemini.arguments import Arguments, Fragment
from meshflow.models._gemini.contents import SIGNATURE, text_of
from meshflow.models._gemini.grounding import Grounding, Metadata
from meshflow.models._wire.files import Part
from meshflow.models._wire.parser import (
    MAX_REPLY_CHARACTERS,
    Parser,
    Piece,
    check_call_count,
    new_draft,
    only,
)
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.refusals import is_error, reported

_FILTERED = (
    "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR "
    "IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
)
_REASONS = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    **dict.fromkeys(_FILTERED.split(), "content_filter"),
}


class _Usage(msgspec.Struct, rename="camel", gc=False):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Call(msgspec.Struct, rename="camel", gc=False):
    id: str | None = None
    name: str | None = None
    args: dict[str, Any] | None = None
    partial_args: list[Fragment] | None = None
    will_continue: bool | None = None


class _Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    continuation_token: str | None = None
    grounding_metadata: dict[str, Any] | None = None


class _Feedback(msgspec.Struct, rename="camel", gc=False):
    block_reason: str | None = None


class _Frame(msgspec.Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    model_version: str | None = None
    error: Any = None


class _Text(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    text: str


class _Nothing(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


_FRAME = msgspec.json.Decoder(_Frame)
_TextCandidate = only(
    _Candidate,
    index=(Literal[0], 0),
    content=only(_Content, parts=tuple[_Text]),
    grounding_metadata=(_Nothing | None, None),
)
_TEXT_FRAME = msgspec.json.Decoder(
    only(
        _Frame,
        candidates=tuple[_TextCandidate],  # type: ignore[valid-type]
        usage_metadata=(_Usage | None, None),
        model_version=(msgspec.Raw, msgspec.Raw()),
    )
)


def is_before_gemini_3(name: str) -> bool:
    return re.search(r"gemini-[12]\b|gemma-?[123]", name.lower()) is not None


@attrs.define
class _OpenCall:
    name: str
    id: str
    arguments: Arguments
    part: Part


class GeminiParser(Parser):
    """`earlier` are the parts that this reply had before it was continued."""

    def __init__(
        self,
        provider: str,
        quirks: Quirks = frozenset(),
        model: str = "",
        earlier: Sequence[Part] = (),
    ) -> None:
        super().__init__(provider, quirks)
        self._model = model
        self._is_continued = bool(earlier)
        self._parts = list(earlier)
        self._first_part = len(earlier)
        self._text: list[str] = []
        """The unsigned text since the last of `_parts`."""
        self._calls: list[ToolCall] = []
        self._open_call: _OpenCall | None = None
        self._grounding = Grounding()
        self._continuation: str | None = None
        self._totals: dict[str, int] = {}
        self._unread_counts: list[_Usage | None] = []
        self._amid_text = False

    def feed(self, name: bytes, data: bytes) -> list[Piece]:
        # Nearly every event holds only text and counts, and those counts can wait.
        if self._amid_text and not name:
            try:
                frame = _TEXT_FRAME.decode(data)
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
            else:
                text = frame.candidates[0].content.parts[0].text
                if text and (size := self._size + len(text)) <= MAX_REPLY_CHARACTERS:
                    self._size = size
                    self._text.append(text)
                    self._unread_counts.append(frame.usage_metadata)
                    return [("text", text)]
        pieces = super().feed(name, data)
        self._amid_text = bool(pieces and pieces[-1][0] == "text" and not self._suspect)
        return pieces

    def _read(self, name: bytes, data: bytes) -> list[Piece]:
        if name == b"error":
            raise reported(data)
        if name == b"ping" or data[:6] == b"[DONE]":
            return []
        frame, pieces = self._decode(_FRAME, data), list[Piece]()
        if frame.error or (not frame.candidates and is_error(data)):
            raise reported(data)
        if frame.model_version and "gemini-" in frame.model_version:
            self._model = frame.model_version  # the name may be an alias
        if frame.prompt_feedback and frame.prompt_feedback.block_reason:
            self.finish_reason = "content_filter"
        for candidate in frame.candidates or ():
            if not candidate.index:  # or it is an alternative reply
                self._read_candidate(candidate, pieces)
        self._unread_counts.append(frame.usage_metadata)
        self._read_counts()
        return pieces

    def _read_candidate(self, candidate: _Candidate, pieces: list[Piece]) -> None:
        for part in (candidate.content and candidate.content.parts) or ():
            pieces += self._read_part(part)
        if metadata := candidate.grounding_metadata:
            metadata.pop("searchEntryPoint", None)
            self._grounding.add(msgspec.convert(self._keep(metadata), Metadata))
        reason = candidate.finish_reason
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            if self.finish_reason in ("", "stop"):  # more may follow a `STOP`
                self.finish_reason = _REASONS.get(reason) or fix_surrogates(reason)
            if self._open_call is not None and reason == "STOP":  # its last part may be missing
                pieces += self._end_call()
        self._continuation = candidate.continuation_token or self._continuation

    def _read_part(self, part: Part) -> list[Piece]:
        if "functionCall" in part:
            return self._read_call(self._keep(part))
        text = part.get("text")
        if not isinstance(text, str | None):
            raise ValueError("a text must be a string")
        is_thought = bool(part.get("thought"))
        if part.get(SIGNATURE) or part.keys() - {"text", "thought", SIGNATURE}:
            self._add_part(kept := self._keep(part))
            self._grounding.add_call(kept.get("toolCall"))
        elif text and not is_thought:
            self._text.append(text)
        return [("reasoning" if is_thought else "text", text)] if text else []

    def _add_part(self, part: Part | None) -> None:
        if self._text:
            self._parts.append({"text": fix_surrogates("".join(self._text))})
            self._text = []
        if part is not None:
            self._parts.append(part)

    def _read_call(self, part: Part) -> list[Piece]:
        """A call comes whole, or on Vertex AI as a name, then fragments, and then an empty part."""
        call, pieces = msgspec.convert(part["functionCall"], _Call), list[Piece]()
        if call.name:
            pieces += self._end_call()
            check_call_count(len(self._calls) + 1)
            self._add_part(kept := part | {"functionCall": {"id": call.id} if call.id else {}})
            self._open_call = _OpenCall(call.name, call.id or "", Arguments(call.args or {}), kept)
            pieces.append(("call", call.name))
        if self._open_call is None:
            if call.args or call.partial_args:
                raise ModelError("the reply has a tool call without a name")
            return pieces
        if part.get(SIGNATURE):
            self._open_call.part[SIGNATURE] = part[SIGNATURE]
        for fragment in call.partial_args or ():
            self._open_call.arguments.add(fragment)
        if call.will_continue:
            return [*pieces, ("call", " ")] if call.partial_args else pieces  # it is no stall
        return pieces + self._end_call()

    def _end_call(self) -> list[Piece]:
        if (call := self._open_call) is None:
            return []
        self._open_call, arguments = None, fix_surrogates(call.arguments.as_json())
        self._calls.append(ToolCall(call.name, arguments, id=call.id))
        return [(new_draft(call.name, call.id), arguments)]

    def _read_counts(self) -> None:
        """Each count has its latest value, since an event may leave some out."""
        for usage in filter(None, self._unread_counts):
            for name in usage.__struct_fields__:
                if (count := getattr(usage, name)) is not None and 0 <= count < 2**40:
                    self._totals[name] = count
        self._unread_counts.clear()
        total, queries = self._totals.get, len(self._grounding.queries)
        if queries and is_before_gemini_3(self._model):  # which bills a prompt, and not its queries
            queries = int(self._grounding.is_of_the_web)
        self._count_searches(queries)
        output = total("candidates_token_count", 0) + total("thoughts_token_count", 0)
        if (prompt := total("prompt_token_count")) is not None:
            self._count(
                input_tokens=prompt + total("tool_use_prompt_token_count", 0),
                cached_tokens=total("cached_content_token_count"),
                output_tokens=output if output or self.finish_reason else None,
            )

    @property
    def usage(self) -> Usage | None:
        self._read_counts()
        return super().usage

    def reply(self) -> Reply:
        if self._open_call is not None:
            if self.finish_reason in ("", "stop"):
                raise ModelError(
                    "the reply has a tool call that was never finished", retryable=True
                )
            if self.finish_reason == "CONTINUATION":  # the rest would not know of this call
                self.finish_reason = "incomplete"
            self._end_call()
        self._add_part(None)
        text = text_of(self._parts)
        for source, span in self._grounding.cited(text):
            self._cite(source, span, is_out=False)
        if (search := self._grounding.search(str(self._first_part))) is not None:
            self._searches[search.id] = search
        token = self._continuation if self.finish_reason == "CONTINUATION" else None
        is_plain = all(p.keys() == {"text"} or p == {"functionCall": {}} for p in self._parts)
        parts = None if is_plain and not token else self._parts
        is_faulty = self.finish_reason not in ("", "CONTINUATION", *_REASONS.values())
        calls = [marked(call, "faulty", is_faulty) for call in self._calls]
        reply = self._reply(calls, parts=parts, continuation=token)
        return (
            attrs.evolve(reply, cited_text=text) if reply.citations or self._is_continued else reply
        )
