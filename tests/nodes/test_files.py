"""`File`, and where in a tree the files of a task go."""

import copy
import json
import pickle

import pytest

from meshflow import (
    Budget,
    BudgetExceeded,
    Crew,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    Message,
    Task,
    Team,
    ToolCall,
)
from meshflow._data.files import MAX_FILE_BYTES
from meshflow.models import Request
from tests.support.fakes import scripted
from tests.support.grammar import collect

PHOTO = File(b"PIXELS", "image/png", name="photo.png")
REMOTE = File.from_url("https://files.example/a%20b.pdf?token=SECRET", "application/pdf")


def files_seen(agent, request=0):
    return [file for message in agent.model.requests[request].messages for file in message.files]


@pytest.mark.parametrize("file", [PHOTO, REMOTE, File(b"", "text/csv")])
def test_a_file_survives_json_pickle_and_copy_in_a_message(file):
    message = Message("user", "Look", files=[file])
    assert Message.from_dict(json.loads(json.dumps(message.to_dict()))) == message
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message
    assert hash(File.from_dict(file.to_dict())) == hash(file)


def test_the_stored_form():
    assert PHOTO.to_dict() == {"media_type": "image/png", "name": "photo.png", "data": "UElYRUxT"}
    assert REMOTE.to_dict() == {
        "media_type": "application/pdf",
        "name": "a b.pdf",
        "url": REMOTE.url,
    }
    assert "files" not in Message("user", "Hi").to_dict()


def test_a_repr_has_neither_the_bytes_nor_the_url():
    assert repr(PHOTO) == "<File 'photo.png', image/png, 6 bytes>"
    assert "SECRET" not in repr(Message("user", files=[REMOTE]))


def test_types_and_base64_are_read_as_people_write_them():
    assert File(b"x", " Image/JPG ").media_type == "image/jpeg"
    assert File(b"x", "text/csv; charset=UTF-8").media_type == "text/csv"
    assert File.from_dict(PHOTO.to_dict() | {"data": "UElY\r\nRUxT\n"}) == PHOTO
    assert File.from_url("data:image/png;base64,UElYRUxT", "image/png").data == b"PIXELS"


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("A.JPG", "image/jpeg"),
        ("a.webp", "image/webp"),
        ("a b.pdf", "application/pdf"),
        ("a.jfif", "image/jpeg"),
        ("README.md", "text/markdown"),
        ("Makefile", "text/plain"),
    ],
)
def test_from_path_takes_the_type_from_the_suffix(tmp_path, name, media_type):
    (tmp_path / name).write_bytes(b"x")
    assert File.from_path(tmp_path / name) == File(b"x", media_type, name=name)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: File("photo.png", "image/png"), "from_path"),
        (lambda: File(b"x", "png"), "like 'image/png'"),
        (lambda: File(b"", "image/png", name="a.png"), "'a.png' .* is empty"),
        (lambda: File(b"caf\xe9", "text/plain"), "not UTF-8 text, at byte 3"),
        (lambda: File(bytes(MAX_FILE_BYTES + 1), "image/png"), "larger than 50 MiB"),
        (lambda: File.from_path("/dev/zero"), "larger than 50 MiB"),
        (lambda: File.from_url("photo.png", "image/png"), "from_path"),
        (lambda: File.from_dict({"media_type": "image/png", "data": "n?t"}), "base64"),
        (lambda: File.from_dict({"media_type": "image/png", "path": "a.png"}), "'data' or"),
        (lambda: File.from_dict(PHOTO.to_dict() | {"url": REMOTE.url}), "either"),
        (lambda: Message("assistant", files=[PHOTO]), "only user and tool"),
        (lambda: scripted("a").stream("x", files=PHOTO), "files must be a list of File"),
        (lambda: scripted("a").stream("x", files=["a.png"]), "each item of files"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.anyio
async def test_estimates_count_files_so_a_budget_refuses_them_before_the_request():
    def tokens(file):
        return Request((Message("user", files=[file]),)).estimate() - 4

    assert tokens(PHOTO) == tokens(REMOTE) == 1000
    assert tokens(File(bytes(250_000), "application/pdf")) == 3000
    assert tokens(File(b"x" * 4000, "application/json")) == 1004
    agent = scripted("a", "Red")
    with pytest.raises(BudgetExceeded):
        await agent.run("Colour?", files=[PHOTO], budget=Budget(tokens=500))
    assert not agent.model.requests


@pytest.mark.anyio
@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: Team([a, b]),
        lambda a, b: Team([a, b], "parallel"),
        lambda a, b: Team([a, b, scripted("c")], "route"),
        lambda a, b: Crew([Task("one", agent=a), Task("two", agent=Team([b]))]),
        lambda a, b: GroupChatManager(GroupChat([a, b], max_turns=4)),
    ],
)
async def test_each_member_sees_the_files_once(make):
    a, b = scripted("a", "Hm", "b"), scripted("b", "Red", "Red")
    result = await make(a, b).run("Colour?", files=[PHOTO])
    for agent in (a, b):
        assert files_seen(agent, 0) == files_seen(agent, -1) == [PHOTO]
    assert result.messages[0].files == (PHOTO,)


@pytest.mark.anyio
async def test_a_node_that_is_a_tool_gets_no_files():
    helper = scripted("helper", "ok")
    leader = scripted("leader", ToolCall("helper", {"task": "x"}), "Done")
    await Team([leader, helper], "hierarchical").run("Look", files=[PHOTO])
    assert (files_seen(leader), files_seen(helper)) == ([PHOTO], [])


@pytest.mark.anyio
async def test_a_flow_passes_its_files_on_unless_it_gives_others():
    agent = scripted("a", "1", "2", "3")

    @Flow
    async def flow(ctx, task):
        assert ctx.files == (PHOTO,)
        await ctx.run(agent, task)
        await ctx.run(agent, task, files=[])
        return await ctx.run(agent, task, files=[REMOTE])

    await flow.run("Look", files=[PHOTO])
    assert [files_seen(agent, n) for n in range(3)] == [[PHOTO], [], [REMOTE]]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("value", "text"),
    [(PHOTO, ""), (["Here", PHOTO, "it is"], "Here\nit is"), (({"n": 1}, PHOTO), '[{"n":1}]')],
)
async def test_a_tool_may_return_files_and_no_chunk_has_their_bytes(value, text):
    def snap():
        return value

    agent = scripted("a", ToolCall("snap"), "Red", tools=[snap])
    chunks = await collect(agent.stream_chunks("Look"))
    result = agent.model.requests[1].messages[-1]
    assert (result.role, result.content, result.files) == ("tool", text, (PHOTO,))
    (chunk,) = (chunk for chunk in chunks if chunk.kind == "tool_result")
    assert chunk.metadata["files"] == [{"name": "photo.png", "media_type": "image/png", "size": 6}]
    assert "PIXELS" not in repr(chunks) and "UElYRUxT" not in repr(chunks)


@pytest.mark.anyio
async def test_a_file_deeper_in_a_result_is_refused():
    def snap():
        return {"photo": PHOTO}

    with pytest.raises(TypeError, match="holds a value of type File"):
        await scripted("a", ToolCall("snap"), tools=[snap]).run("Look")


def test_bytes_of_an_unknown_suffix_are_refused_as_such(tmp_path):
    (tmp_path / "scan").write_bytes(b"\xff\xd8")
    with pytest.raises(ValueError, match=r"'scan'.* not UTF-8 text.* save it as UTF-8"):
        File.from_path(tmp_path / "scan")
