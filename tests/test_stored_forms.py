"""What users stored with any release must open whole. The files in `formats` are never edited."""

import json
from pathlib import Path

import pytest

from meshflow import Message, StreamChunk
from tests.support.fakes import scripted
from tests.support.grammar import check_grammar, check_history


def stored(name):
    text = (Path(__file__).parent / "formats" / name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def test_chunks_of_format_1_open_whole():
    chunks = [StreamChunk.from_dict(data) for data in stored("chunks-1.jsonl")]
    assert [chunk.to_dict() for chunk in chunks] == stored("chunks-1.jsonl")
    assert check_grammar(chunks) == "cancelled"


@pytest.mark.anyio
async def test_messages_of_format_1_open_whole_and_continue_a_conversation():
    history = [Message.from_dict(data) for data in stored("messages-1.jsonl")]
    assert [message.to_dict() for message in history] == stored("messages-1.jsonl")
    agent = scripted("a", "Hi")
    await agent.run("go on", history=history)
    assert agent.model.requests[0].messages == (*history, Message("user", "go on"))
    check_history(history)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "'role'"),
        ({"role": "robot"}, "role must be one of"),
        ({"role": "user", "content": 1}, "content must be"),
        ({"role": "assistant", "tool_calls": [{}]}, "'name'"),
    ],
)
def test_a_damaged_message_is_refused_by_field(data, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Message.from_dict(data)
