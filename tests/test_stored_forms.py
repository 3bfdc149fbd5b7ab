"""What users stored with any release must open whole. The files in `formats` are never edited."""

import json
import pickle
from pathlib import Path

import pytest

from meshflow import File, Message, ModelError, StreamChunk, ToolCall
from tests.support.fakes import scripted
from tests.support.grammar import check_grammar, check_history
from tests.support.stored import survives

FORMATS = Path(__file__).parent / "formats"


def stored(name):
    text = (FORMATS / name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def test_new_keys_are_allowed_but_stored_ones_must_survive():
    old = [{"a": 1, "calls": [{"id": "c"}]}]
    assert survives(old, [{"a": 1, "new": 2, "calls": [{"id": "c", "new": 3}]}])
    for damaged in (
        [],
        [{"a": 1}],
        [{"a": 1, "calls": [{}]}],
        [{"a": True, "calls": [{"id": "c"}]}],
    ):
        assert not survives(old, damaged)


def test_chunks_of_format_1_open_whole():
    chunks = [StreamChunk.from_dict(data) for data in stored("chunks-1.jsonl")]
    assert survives(stored("chunks-1.jsonl"), [chunk.to_dict() for chunk in chunks])
    assert check_grammar(chunks) == "cancelled"


@pytest.mark.anyio
async def test_messages_of_format_1_open_whole_and_continue_a_conversation():
    history = [Message.from_dict(data) for data in stored("messages-1.jsonl")]
    assert survives(stored("messages-1.jsonl"), [message.to_dict() for message in history])
    agent = scripted("a", "Hi")
    await agent.run("go on", history=history)
    assert agent.model.requests[0].messages == (*history, Message("user", "go on"))
    check_history(history)


@pytest.mark.anyio
async def test_messages_of_format_1_keep_their_files():
    history = [Message.from_dict(data) for data in stored("messages-1-files.jsonl")]
    assert survives(stored("messages-1-files.jsonl"), [message.to_dict() for message in history])
    assert [file for message in history for file in message.files] == [
        File(b"\x89PNG\xff\xfe", "image/png", name="reçu.png"),
        File("a,é\n".encode(), "text/csv"),
        File.from_url("https://example.test/a%20b.pdf?v=1", "application/pdf"),
        File(b"%PDF", "application/pdf"),
    ]
    agent = scripted("a", "Hi")
    await agent.run("go on", history=history)
    assert agent.model.requests[0].messages[:-1] == tuple(history)


DATA_URL, FAR = "data:image/gif;base64,R0lG", "https://example.test"


@pytest.mark.parametrize(
    ("part", "file"),
    [
        ({"type": "image_url", "image_url": {"url": DATA_URL}}, File(b"GIF", "image/gif")),
        ({"type": "input_image", "image_url": DATA_URL}, File(b"GIF", "image/gif")),
        (
            {"type": "image_url", "image_url": {"url": f"{FAR}/a.png?b.gif", "detail": "low"}},
            File.from_url(f"{FAR}/a.png?b.gif", "image/png"),
        ),
        (
            {"type": "image_url", "image_url": f"{FAR}/view.html"},
            File.from_url(f"{FAR}/view.html", "image/jpeg"),
        ),
        (
            {"type": "file", "file": {"filename": "a", "file_data": "data:text/csv;base64,YSxi"}},
            File(b"a,b", "text/csv", name="a"),
        ),
        (
            {"type": "input_file", "filename": "a.csv", "file_data": "YSxi", "file_id": None},
            File(b"a,b", "text/csv", name="a.csv"),
        ),
        ({"type": "file", "file": {"file_data": "JVBERg=="}}, File(b"%PDF", "application/pdf")),
        (
            {"type": "input_file", "file_url": f"{FAR}/report"},
            File.from_url(f"{FAR}/report", "application/pdf"),
        ),
    ],
)
def test_openais_image_and_file_parts_become_files(part, file):
    own = File(b"mine", "text/plain")
    content = [{"type": "text", "text": "a"}, part, {"type": "text", "text": "b"}]
    data = {"role": "user", "content": content, "files": [own.to_dict()]}
    assert Message.from_dict(data) == Message("user", "a\nb", files=[file, own])
    assert Message.from_dict({"role": "user", "content": [part]}) == Message("user", files=[file])


def user(**part):
    return {"role": "user", "content": [part]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "'role'"),
        ({"role": "robot"}, "role must be one of"),
        ({"role": "user", "content": 1}, "content must be"),
        ({"role": "assistant", "tool_calls": [{}]}, "'name'"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"role": "assistant", "content": [{"type": "tool_use", "id": "c"}]}, "'tool_use'"),
        (user(type="input_audio", input_audio={"data": "AAAA"}), "'input_audio'"),
        (user(type="file", file={"file_id": "file-1"}), "'file_id'"),
        (user(type="file", file={"file_data": f"{FAR}/a.pdf"}), "must be base64"),
        (user(type="file", file={"file_data": "AAAA", "filename": 1}), "filename must be"),
        (user(type="image_url", image_url="photo.png"), "url must be like"),
        (user(type="image_url", image_url=DATA_URL) | {"role": "assistant"}, "only user and tool"),
        (
            {
                "role": "user",
                "content": "",
                "parts": [{"type": "image_url", "image_url": DATA_URL}],
            },
            "'parts'",
        ),
        ({"role": "user", "content": ["Hi"]}, "content must be"),
        ({"role": "assistant", "function_call": {"name": "f"}}, "'function_call'"),
        ({"role": "user", "parts": [{"text": "Hi"}]}, "'parts'"),
        ({"role": "user", "text": "Hi"}, "'text'"),
        ({"role": "user", "content": "Look", "images": ["AAAA"]}, "'images'"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "args": {"a": 1}}]}, "'args'"),
        ({"role": "assistant", "tool_calls": [{"custom": {"name": "f"}}]}, "'custom'"),
    ],
)
def test_a_damaged_message_is_refused_by_field(data, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Message.from_dict(data)


def test_messages_in_the_form_of_openais_chat_api_are_read():
    def calling(arguments):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
        unused = {"refusal": None, "function_call": None, "audio": None, "annotations": []}
        return {"role": "assistant", "content": None, "tool_calls": [call], **unused}

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    called = Message("assistant", tool_calls=[ToolCall("f", {"a": 1}, id="c")])
    for data, message in [
        ({"role": "developer", "content": "Be brief."}, Message("system", "Be brief.")),
        ({"role": "user", "content": parts, "name": "ada"}, Message("user", "a\nb", "ada")),
        (calling('{"a": 1}'), called),
        (calling({"a": 1}), called),
        ({"role": "tool", "tool_call_id": "c", "content": "2"}, Message("tool", "2", call_id="c")),
        ({"role": "assistant", "content": None, "refusal": "No."}, Message("assistant", "No.")),
        ({"role": "user", "content": "a", "parts": parts[:1], "id": 7}, Message("user", "a")),
    ]:
        assert Message.from_dict(data) == message


def test_objects_pickled_by_the_first_release_load():
    kept = pickle.loads((FORMATS / "objects-1.pickle").read_bytes())
    completed, failed = kept["completed"], kept["failed"]
    assert (completed.status, completed.value, completed.usage.tokens) == ("completed", 3, 17)
    assert completed.task_outputs[0].messages[1].tool_calls[0].args == {"a": 1, "b": 2}
    assert (type(failed.error), failed.error.status_code) == (ModelError, 503)
    assert (completed.fatal_error, failed.fatal_error) == (None, failed.error)
    assert completed.finish_reason == ""
    call = ToolCall("f", {"x": 1}, id="c", opaque={"k": 1})
    assert kept["message"] == Message("assistant", "Hi", "a", [call], opaque={"p": [1]})
    assert kept["others"][0] == StreamChunk("token", "Hi", "a", node_id=1)
    again = pickle.dumps(kept)
    assert b"meshflow._" not in again and repr(pickle.loads(again)) == repr(kept)


@pytest.mark.parametrize("key", ["output", "body", "Content"])
def test_a_message_that_says_something_only_under_an_unknown_key_is_refused(key):
    empty = {"role": "tool", "call_id": "c", "id": "m1", "created_at": "today", "tokens": 3}
    assert Message.from_dict(empty) == Message("tool", call_id="c")
    assert Message.from_dict(empty | {"content": "Hi", key: "other"}).content == "Hi"
    with pytest.raises(ValueError, match=f"{key!r} would be lost"):
        Message.from_dict(empty | {key: "42"})


def test_keys_that_add_nothing_to_the_content_are_still_ignored():
    parts = [{"type": "step-start"}, {"type": "text", "text": "Hi"}]
    data = {"role": "user", "content": "Hi", "message": 17, "parts": parts}
    assert Message.from_dict(data) == Message("user", "Hi")
