"""A mended conversation as Gemini's `contents`. No I/O."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterable, Sequence

from meshflow._data.files import File, as_base64
from meshflow._data.messages import Message, ToolCall
from meshflow.models._wire import history
from meshflow.models._wire.files import Part, as_parts

SIGNATURE = "thoughtSignature"

# Gemini takes this in place of the signature that another model's call lacks.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


def contents(messages: Sequence[Message], provider: str, *, signs_calls: bool) -> list[Part]:
    """With `signs_calls`, the model refuses a reply whose first call has no signature."""
    turns: list[Part] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":
            turns.append({"role": "user", "parts": _results(list(group), turns[-1]["parts"])})
        elif role == "user":
            turns += ({"role": "user", "parts": _said(message)} for message in group)
        elif role == "assistant":
            replies = (_reply(message, provider, signs_calls) for message in group)
            turns += ({"role": "model", "parts": parts} for parts in replies)
    return turns or [{"role": "user", "parts": [{"text": history.NOTHING}]}]


def text_of(parts: Iterable[Part]) -> str:
    texts = (part.get("text") for part in parts if not part.get("thought"))
    return "".join(text for text in texts if isinstance(text, str))


def _said(message: Message) -> list[Part]:
    if isinstance(parts := as_parts(message.content, message, "text", _file), str):
        return [{"text": parts if parts.strip() else history.NOTHING}]
    return [{"text": part["text"]} if "text" in part else part for part in parts]


def _file(file: File) -> Part:
    if file.url:
        return {"fileData": {"mimeType": file.media_type, "fileUri": file.url}}
    return {"inlineData": {"mimeType": file.media_type, "data": as_base64(file)}}


def _reply(message: Message, provider: str, signs_calls: bool) -> list[Part]:
    own = history.parts_of(message, provider, "parts")
    own_calls = [part for part in own if isinstance(part.get("functionCall"), dict)]
    fits = len(own_calls) == len(message.tool_calls)
    calls = []
    for position, call in enumerate(message.tool_calls):
        part = own_calls[position] if fits else _from_another_protocol(call, provider)
        # Only an id that Gemini gave goes back, since some of its servers refuse the field.
        fields = part["functionCall"] | {"name": call.name, "args": call.args}
        calls.append(part | {"functionCall": fields})
    if calls and signs_calls:
        calls[0].setdefault(SIGNATURE, _UNSIGNED)
    if own and fits and text_of(own) == message.content:
        remaining = iter(calls)
        return [next(remaining) if isinstance(p.get("functionCall"), dict) else p for p in own]
    return [{"text": message.content}] * bool(message.content) + calls or [
        {"text": history.NOTHING}
    ]


def _from_another_protocol(call: ToolCall, provider: str) -> Part:
    """The same service may have signed it over Chat Completions."""
    match history.kept(call.opaque, provider.replace("gemini:", "openai-chat:", 1)):
        case {"extra_content": {"google": {"thought_signature": str(signature)}}}:
            return {"functionCall": {}, SIGNATURE: signature}
    return {"functionCall": {}}


def _results(results: list[Message], reply: list[Part]) -> list[Part]:
    """A result takes only the bytes of files, so those at a URL follow all the results."""
    calls = [part["functionCall"] for part in reply if isinstance(part.get("functionCall"), dict)]
    parts = []
    for call, result in zip(calls, results, strict=True):
        answer = {key: call[key] for key in ("id", "name") if key in call}
        answer["response"] = {"error" if result.failed else "output": result.content}
        if files := [_file(file) for file in result.files if not file.url]:
            answer["parts"] = files
        parts.append({"functionResponse": answer})
    return parts + [_file(file) for result in results for file in result.files if file.url]
