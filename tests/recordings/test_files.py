"""A recording's file: what opens, what is refused and why, and the fixture of each format."""

import codecs
import copy
import json
import random
import re
import stat
import sys

import pytest

from meshflow import Flow, Team
from meshflow._recordings import checking
from meshflow.durable import Recording
from tests.durable.test_formats import FORMATS
from tests.recordings.program import TASK, program, record
from tests.support.fakes import echo

FIXTURE = FORMATS / "recording-1.json"
DATA = json.loads(FIXTURE.read_bytes())


@pytest.fixture
def load(tmp_path):
    def write_and_load(data):
        path = tmp_path / "run.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return Recording.load(path)

    return write_and_load


@pytest.mark.anyio
async def test_a_recording_of_format_1_is_read_replayed_and_forked():
    recording, log = Recording.load(FIXTURE), []
    assert (recording.task, recording.status, len(recording.steps)) == (TASK, "partial", 40)
    result = await recording.replay(program(log))
    assert (result.output, log) == (recording.output, []) and result.output.endswith("| Paid.")
    assert [message.content for message in result.messages[:2]] == [TASK, "And hurry."]
    assert [citation.url for citation in result.citations] == ["https://b.example"]
    fork = await recording.replay(program(log), until="run 4 / reply 1")
    assert fork.output == result.output and set(log) == {"cashier", "guard"}


@pytest.mark.anyio
async def test_what_is_saved_is_private_readable_and_the_same_once_loaded(runs, tmp_path):
    _, recording = await record(runs.journal, program([]))
    recording.save(first := tmp_path / "a.json")
    Recording.load(str(first)).save(second := tmp_path / "b.json")
    text = first.read_text(encoding="utf-8")
    assert text == second.read_text(encoding="utf-8") and "\N{EURO SIGN}" in text
    assert '"address": "run 1 / run 7 / turn 1"' in text
    assert stat.S_IMODE(first.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data + b"\r\n\r\n",
        lambda data: data.decode().encode("utf-16"),  # as PowerShell redirects
        lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
        lambda data: data.replace(b'"saved_at"', b'"later": 1, "saved_at"'),
    ],
    ids=["CRLF", "BOM", "UTF-16", "sorted", "unknown keys"],
)
def test_it_opens_as_people_save_it(load, change):
    assert load(change(FIXTURE.read_bytes())).steps == Recording.load(FIXTURE).steps


@pytest.mark.anyio
async def test_a_name_may_be_replaced_throughout_by_hand(load, runs, tmp_path):
    @Flow
    async def desk(ctx, task):
        name = (await ctx.run(Team([echo("a"), echo("b")]), task)).outputs["a"].split()[-1]
        await ctx.step(len, name)
        return await ctx.run(echo("c"), f"Greet {name}")

    await runs.attempt(desk, "I am Ann")
    (await runs.journal.export("r")).save(path := tmp_path / "ann.json")
    recording = load(path.read_bytes().replace(b"Ann", b"Someone"))
    assert (await recording.replay(desk)).output == "Greet Someone"


@pytest.mark.anyio
async def test_a_file_that_has_lost_a_time_is_forked_in_the_order_of_its_tree(load):
    entries_of(data := copy.deepcopy(DATA), "cashier")["reply 1 / call 0 / background"].clear()
    recording, log = load(data), []
    assert ((await recording.replay(program(log), until="end")).output, log) == (
        recording.output,
        [],
    )


def test_a_file_that_is_cut_short_anywhere_is_refused_as_that(load):
    data = FIXTURE.read_bytes().rstrip()
    ends = [1, data.index("\N{EURO SIGN}".encode()) + 1, len(data) - 1, len(data) - 2]
    for end in [*ends, *random.Random(1).sample(range(1, len(data)), 150)]:
        with pytest.raises(ValueError, match=r"run\.json: it is cut short"):
            load(data[:end])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "it is empty"),
        (b"SQLite format 3\0\x10\xff\xfe", "not a text"),
        (b"Dear Ann,\n", "not JSON: Expecting value at line 1"),
        (b'{"kind": "token"}\n{"kind": "done"}\n', "not JSON: Extra data at line 2"),
        (json.dumps(DATA).replace(",", "", 1).encode(), "not JSON: Expecting ',' delimiter"),
        (b"[]", "not a recording"),
        (b'{"format": 1}', "not a recording"),
        (b"[" * 100_000, "nested too deeply"),
        (FIXTURE.read_bytes().replace(b'"partial",', b'"partial"', 1), "not JSON: .* at line 6"),
        (FIXTURE.read_bytes().replace(b'"kind"', b'"task"', 1), "the key 'task' twice"),
        (DATA | {"format": 2, "nodes": 0}, "format 2, .* needs a later one"),
        (DATA | {"format": "1"}, "its format must be 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_with_its_cause(load, data, cause):
    with pytest.raises(ValueError, match=cause):
        load(data)


def entries_of(data, name):
    nodes = (node["entries"] for node in data["nodes"])
    return next(each for each in nodes if each["node"]["fingerprint"].get("name") == name)


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d.pop("task"), "it lacks the key 'task'"),
        (lambda d: d.update(status="done"), "['status'] must be 'cancelled' or"),
        (
            lambda d: (
                entries_of(d, "looker").pop("reply 2") and entries_of(d, "typed").pop("reply 1")
            ),
            "'reply 1' is missing",
        ),
        (
            lambda d: entries_of(d, "a")["reply 1"]["message"].update(content=3),
            "'reply 1'['message']['content'] must be a text, not 3",
        ),
        (
            lambda d: rename(entries_of(d, "a")["reply 1"]["message"], "content", "contnet"),
            "the key 'contnet', which should be 'content'",
        ),
        (lambda d: rename(entries_of(d, "a"), "reply 1", "replay 1"), "'replay 1' is no entry"),
        (
            lambda d: entries_of(d, "looker")["reply 1"]["message"].pop("tool_calls"),
            "'reply 1' makes no such call",
        ),
        (
            lambda d: entries_of(d, "typed")["reply 2 / value"]["state"].update(fields=0),
            "a typed value['fields'] must be an object",
        ),
        (
            lambda d: rename(entries_of(d, "cashier"), "reply 2 / results", "reply 1 / results"),
            "no unread background call has the id",
        ),
        (lambda d: d["nodes"].pop(1), "its parent, node 2, is missing"),
        (lambda d: d["stored"].clear(), "is not among the stored files"),
        (lambda d: d["messages"].clear(), "the run has only 0 messages"),
        (
            lambda d: entries_of(d, "scholar")["node"].update(input=[[0, 5, 9]]),
            "parts that node 0 lacks",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_edit_is_refused_with_its_place(load, edit, cause):
    edit(data := copy.deepcopy(DATA))
    with pytest.raises(ValueError, match=re.escape(cause)):
        load(data)


def test_a_file_past_the_limits_is_refused(load, monkeypatch):
    def chain(count, parent, input):
        root = {"number": 1, "entries": {"node": {"parent": 0, "keys": [], "fingerprint": {}}}}
        about = lambda n: {"parent": parent(n), "keys": [f"run {n}"], "input": input(n)}  # noqa: E731
        nodes = [
            {"number": n, "entries": {"node": about(n) | {"fingerprint": {}}}}
            for n in range(2, count)
        ]
        return DATA | {"task": "x" * 100_000, "nodes": [root, *nodes], "questions": []}

    with pytest.raises(ValueError, match="200 levels deep"):
        load(chain(300, lambda n: n - 1, lambda n: ""))
    monkeypatch.setattr("meshflow._replay.inputs.MAX_UNPACKED", 2**20)
    with pytest.raises(ValueError, match="inputs come to more than"):
        load(chain(40, lambda n: 1, lambda n: [[n - 1 if n > 2 else 0, 0, 2 ** (n - 2)]] * 2))
    monkeypatch.setattr(checking, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="larger than"):
        load(DATA)


@pytest.mark.anyio
async def test_a_class_that_it_names_is_never_imported(load, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Blocked(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = json.dumps(DATA).replace('["meshflow", "Blocked"]', '["planted", "Blocked"]')
    Recording.load(FIXTURE)
    modules = set(sys.modules)
    recording = load(data.encode())
    assert "planted" in data and recording.steps and set(sys.modules) == modules
    assert type((await recording.replay(program([]))).error).__name__ == "Blocked"
    assert "planted" not in sys.modules


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places_in(value[key])


def mutated(seed):
    data, chance = copy.deepcopy(DATA), random.Random(seed)
    holder, key = chance.choice(list(places_in(data)))
    holder[key] = chance.choice([None, True, -1, 0, 7, 1.5, "", "x", [], [1], {}, {"x": 1}, ...])
    if holder[key] is ...:
        del holder[key]
    return data


def test_a_random_edit_is_refused_or_else_can_be_read(load):
    read = 0
    for seed in range(120):
        try:
            recording = load(mutated(seed))
        except ValueError as error:
            assert str(error).startswith("cannot load the recording")
        else:
            read += bool(json.dumps([recording.output, *(s.to_dict() for s in recording.steps)]))
    assert 10 < read < 60
