"""The three protocols side by side: their models, their parsers, and events to script them with."""

import json
from pathlib import Path

from meshflow._http.sse import EventSplitter
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses, Request
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._openai.chat_parser import ChatParser
from meshflow.models._openai.responses_parser import ResponsesParser
from tests.support import server

MODELS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": AnthropicMessages}
PARSERS = {"chat": ChatParser, "responses": ResponsesParser, "messages": MessagesParser}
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
    quirks = frozenset(model._profile.quirks)
    return json.loads(model._outgoing(Request(messages, **request), quirks).content)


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


OPENING = {
    "chat": server.delta(role="assistant"),
    "responses": named("response.created", response={}),
    "messages": named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
}
TOKEN = {
    "chat": server.token,
    "responses": lambda text: named("response.output_text.delta", delta=text),
    "messages": lambda text: named("content_block_delta", index=0, delta={"text": text}),
}
ENDING = {"chat": server.DONE, "responses": named("response.completed"), "messages": stop()}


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
    call = {"type": "function_call", "id": f"item {index}", "call_id": call_id, "name": name}
    kind = "response.function_call_arguments.delta"
    return [
        named("response.output_item.added", item=call),
        *(named(kind, item_id=call["id"], delta=piece) for piece in pieces),
        item(**call, arguments="".join(pieces)),
    ]
