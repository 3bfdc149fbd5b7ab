"""Every later release must resume the journals in `tests/formats`, which are never edited.

They were written by `program`, so its names, tasks and keys must stay as they are too.
"""

import dataclasses
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from meshflow import (
    Agent,
    Blocked,
    Crew,
    File,
    Flow,
    GroupChat,
    GroupChatManager,
    Message,
    ModelError,
    Task,
    Team,
    ToolCall,
    ToolContext,
    Usage,
    tool,
)
from meshflow._runs.seen import saved_chunks
from meshflow.durable import Journal
from meshflow.middleware import InputGuard
from meshflow.models import Model, Price, Reply
from tests.support.durable import Runs

pytestmark = pytest.mark.anyio

FORMATS = Path(__file__).parent.parent / "formats"
START = {
    "task": "Order 42 \N{EURO SIGN}",
    "history": [Message("user", "Hello"), Message("assistant", "Hi", "desk")],
    "files": [File(b"two tickets", "text/plain", name="order.txt")],
}


@dataclasses.dataclass
class Note:
    text: str


class Scripted(Model):
    """Unlike a `ScriptedModel`, it knows its place from the request, and so in any process."""

    price = Price(input=1, output=2)

    def __init__(self, name, replies, log):
        self.name, self._replies, self._log = name, replies, log

    async def generate(self, request, emit):
        self._log.append(self.name)
        number = sum(m.role == "assistant" and m.sender == self.name for m in request.messages)
        reply = self._replies[min(number, len(self._replies) - 1)]
        if isinstance(reply, Exception):
            raise reply
        await emit(reply if isinstance(reply, str) else "Well.")
        if reply is None:
            await anyio.sleep_forever()
        calls = reply if isinstance(reply, list) else []
        usage = Usage(input_tokens=10, output_tokens=2)
        return Reply(tool_calls=calls, usage=usage, opaque={"scripted": [self.name]})


def program(log):
    """It makes every kind of entry. `log` gets each request, effect and choice."""

    def agent(name, *replies, **settings):
        return Agent(name, model=Scripted(name, replies or [f"{name} says"], log), **settings)

    def logged(name, value):
        return lambda *_: log.append(name) or value

    async def look(ctx: ToolContext) -> list:
        log.append("look")
        return [(await ctx.run(agent("expert"), "Why?")).output, File(b"\x89PNG", "image/png")]

    @tool(needs_approval=True)
    def refund(cents: int) -> str:
        log.append("refund")
        return f"refunded {cents}"

    @tool(final=True)
    def close() -> Note:
        log.append("close")
        return Note("closed")

    def calls(*names, **arguments):
        return [ToolCall(name, arguments, id=f"call_{name}") for name in names]

    speakers = [agent("first"), agent("second")]
    rules = {
        "speaker_selection": logged("speaker", speakers[1]),
        "termination": logged("termination", True),
    }
    billing = agent("billing", calls("close"), tools=[close], output_type=Note)
    stages = [
        agent("looker", calls("look"), "Seen.", tools=[look]),
        agent("typed", "not JSON", '{"text": "typed"}', output_type=Note),
        agent("guarded", middleware=[InputGuard(logged("guard", True))]),
        Team([agent("hung", None), Team([agent("a"), agent("b")], "parallel")], "race"),
        Team([agent("broken", Blocked("no")), agent("next")], on_error="continue"),
        Team([agent("router", "right"), agent("left"), agent("right")], "route"),
        Team([agent("front", calls("transfer_to_billing")), billing], "handoff"),
        Crew([Task("{task}", agent=agent("writer")), Task("Edit", agent=agent("editor"))]),
        GroupChatManager(GroupChat(speakers, **rules)),
    ]
    clerk = agent("clerk", calls("refund", cents=40), "Refunded.", tools=[refund])
    boss = agent("boss", calls("clerk", task="Refund it"), "All done.", tools=[clerk])

    @Flow
    async def order(ctx, task):
        said = []
        for node in stages:
            result = await ctx.run(node, said[-1] if said else task)
            said.append(repr(result.value) if result.value else result.output)
        try:
            await ctx.run(agent("down", ModelError("down", status_code=503)), task, key="down")
        except ModelError as error:
            said.append(str(error.status_code))
        with anyio.move_on_after(0.2):
            await ctx.run(agent("slow", None), task, history=[], files=[])
        said += [await ctx.step(logged("step", "stepped")), await ctx.ask({"go": "on?"})]
        said.append((await ctx.run(boss, task)).output)
        return " | ".join(said)

    return order


def copy_into(journal, path):
    """The tables are the same on both databases."""

    def copy(tx):
        with closing(sqlite3.connect(path)) as source:
            for table in ("meshflow_runs", "meshflow_entries", "meshflow_questions"):
                rows = source.execute(f"SELECT * FROM {table}").fetchall()
                tx.execute_many(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows
                )

    journal._database.transact(copy)


@pytest.fixture
def opened(location, tmp_path):
    journals = []

    def open_copy(name):
        path = shutil.copy(FORMATS / name, tmp_path / "runs.db")
        journals.append(journal := Journal(location))
        if location != str(path):
            copy_into(journal, path)
        return Runs(journal, "order-42")

    yield open_copy
    for journal in journals:
        journal.close()


def check(result):
    assert result.status == "partial" and result.output.split(" | ") == [
        *("Seen.", "Note(text='typed')", "guarded says", "[a]\na says\n\n[b]\nb says"),
        *("next says", "right says", "Note(text='closed')", "editor says", "second says"),
        *("503", "stepped", "yes", "All done."),
    ]
    assert (result.outputs["expert"], result.outputs["hung"]) == ("expert says", "Well.")
    assert type(result.error) is Blocked and result.total_usage.requests == 24


async def test_a_finished_run_of_format_1_gives_its_result_and_does_nothing(opened):
    runs, log = opened("journal-1-finished.db"), []
    result = await runs.attempt(program(log), **START)
    check(result)
    assert log == [] and result.usage == Usage() and (await runs.info()).usage == result.total_usage


async def test_a_paused_run_of_format_1_goes_on_from_its_approval(opened):
    runs, log = opened("journal-1-paused.db"), []
    assert (await runs.info()).pending == [ToolCall("refund", {"cents": 40}, id="call_refund")]
    paused = await runs.attempt(program(log), **START)
    assert log == [] and paused.usage == Usage()
    result = await runs.approve_and_resume(program(log), paused, **START)
    check(result)
    assert log == ["refund", "clerk", "boss"] and result.usage.requests == 2


def add_unknown_keys(path):
    """Give every stored record a key that only a later release knows."""
    by_name = ("outputs", "usage_by_model", "items", "fields", "attributes", "inputs", "counts")
    unchanged = ("fingerprint", "value", "opaque", "metadata", "task")

    def grown(value, name=""):
        if isinstance(value, list):
            return list(map(grown, value))
        if not isinstance(value, dict) or name in unchanged:
            return value
        inner = {key: grown(each, key) for key, each in value.items()}
        return inner if name in by_name else inner | {"later": 1}

    def grow(data):
        return json.dumps(grown(json.loads(data))).encode()

    with closing(sqlite3.connect(path)) as database, database:
        database.create_function("grow", 1, grow)
        database.execute("UPDATE meshflow_runs SET usage = grow(usage)")
        database.execute("UPDATE meshflow_entries SET value = grow(value)")
        database.execute("UPDATE meshflow_questions SET question = grow(question)")


async def test_keys_that_a_later_release_has_added_are_ignored(tmp_path):
    path, log = shutil.copy(FORMATS / "journal-1-paused.db", tmp_path), []
    add_unknown_keys(path)
    with Journal(path) as journal:
        runs = Runs(journal, "order-42")
        assert [call.name for call in (await runs.info()).pending] == ["refund"]
        paused = await runs.attempt(program(log), **START)
        check(await runs.approve_and_resume(program(log), paused, **START))
    assert log == ["refund", "clerk", "boss"]


@pytest.mark.parametrize(
    ("result", "cause"), [("the call was denied: too much", "denied"), ("no such order", "error")]
)
def test_a_failed_result_of_format_1_gets_its_cause(result, cause):
    chunks = [
        {"kind": "tool_result", "content": result, "metadata": {"failed": True}},
        {"kind": "node_end", "content": "Well. Sorry.", "node_id": 1},
        {"kind": "done", "content": "Sorry.", "metadata": {"messages": []}},
    ]
    failed, _, done = saved_chunks({"chunks": chunks})
    assert (failed.metadata["cause"], done.metadata) == (cause, {"answered_by": [1]})
