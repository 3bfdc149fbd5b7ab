"""The four protocols side by side: their models, their parsers, and events to script them with."""

import json
from pathlib import Path

from meshflow._http.sse import EventSplitter
from meshflow.models import AnthropicMessages, Gemini, OpenAIChat, OpenAIResponses, Request
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._gemini.parser import GeminiParser
from meshflow.models._openai.chat_parser import ChatParser
from meshflow.models._openai.responses_parser import ResponsesParser
from tests.support import server

MODELS = {
    "chat": OpenAIChat,
    "responses": OpenAIResponses,
    "messages": AnthropicMessages,
    "gemini": Gemini,
}
COMPATIBLE = {name: model for name, model in MODELS.items() if name != "gemini"}
"""Those that local servers speak too. `test_gemini.py` has the forms of the fourth."""
PARSERS = {
    "chat": ChatParser,
    "responses": ResponsesParser,
    "messages": MessagesParser,
    "gemini": GeminiParser,
}
RECORDED = sorted((Path(__file__).parent / "recorded").glob("*.sse"))
"""Whole bodies from llama.cpp and Ollama, named SERVER-PROTOCOL-CONTENT."""


SHOWN = ("text", "reasoning")


def split(*chunks):
    splitter = EventSplitter()
    return [event for chunk in chunks for event in splitter.feed(chunk)] + splitter.end()


def parse(parser, *chunks):
    """The text and the reasoning in a stream, and its reply."""
    events = split(*chunks)
    pieces = [piece for event in events if not parser.ended for piece in parser.feed(*event)]
    return [p for p in pieces + parser.leftovers() if p[0] in SHOWN], parser.reply()


def body(model, *messages, **request):
    return model.body(Request(messages, **request))


def protocol_of(request):
    last = request.path.partition("?")[0].rpartition("/")[2].rpartition(":")[2]
    names = {
        "completions": "chat",
        "streamGenerateContent": "gemini",
        "streamRawPredict": "messages",
    }
    return names.get(last, last)


def named(type, /, **fields):
    return f"event: {type}\n".encode() + server.event({"type": type, **fields})


def block(index, start, *deltas):
    """A whole content block of the Messages protocol."""
    events = [named("content_block_start", index=index, content_block=start)]
    events += [named("content_block_delta", index=index, delta=delta) for delta in deltas]
    return b"".join([*events, named("content_block_stop", index=index)])


def stop(reason="end_turn", **usage):
    ending = named("message_delta", delta={"stop_reason": reason}, usage=usage)
    return ending + named("message_stop")


def item(**fields):
    """A finished output item of the Responses protocol."""
    return named("response.output_item.done", item=fields)


def parts(*parts, usage=None, **candidate):
    """An event of Gemini's protocol. A string is a part with that text."""
    content = {"role": "model", "parts": [{"text": p} if isinstance(p, str) else p for p in parts]}
    data = {"candidates": [{"content": content, **candidate}]}
    data |= {} if usage is None else {"usageMetadata": usage}
    return b"data: " + json.dumps(data).encode() + b"\r\n\r\n"


OPENING = {
    "gemini": parts(""),
    "chat": server.delta(role="assistant"),
    "responses": named("response.created", response={}),
    "messages": named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
}
TOKEN = {
    "gemini": parts,
    "chat": server.token,
    "responses": lambda text: named("response.output_text.delta", delta=text),
    "messages": lambda text: named("content_block_delta", index=0, delta={"text": text}),
}
ENDING = {
    "chat": server.DONE,
    "responses": named("response.completed"),
    "messages": stop(),
    "gemini": parts(finishReason="STOP"),
}


def streamed_call(protocol, name, call_id, *pieces, index=0):
    """The events of a tool call whose arguments come in `pieces`."""
    if protocol == "chat":
        opening = {"index": index, "id": call_id, "function": {"name": name, "arguments": ""}}
        rest = ({"index": index, "function": {"arguments": piece}} for piece in pieces)
        return [server.delta(tool_calls=[each]) for each in (opening, *rest)]
    if protocol == "messages":
        start = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
        return [
            named("content_block_start", index=index + 1, content_block=start),
            *(named("content_block_delta", index=index + 1, delta=each) for each in deltas),
        ]
    if protocol == "gemini":  # which sends a call whole
        call = {"id": call_id, "name": name, "args": json.loads("".join(pieces) or "{}")}
        return [parts({"functionCall": call})]
    call = {"type": "function_call", "id": f"item {index}", "call_id": call_id, "name": name}
    kind = "response.function_call_arguments.delta"
    return [
        named("response.output_item.added", item=call),
        *(named(kind, item_id=call["id"], delta=piece) for piece in pieces),
        item(**call, arguments="".join(pieces)),
    ]
