"""A step's address comes from structure, so a journal can find it again in another run."""

import itertools

import anyio
import pytest
from hypothesis import given, settings

from meshflow import (
    Agent,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    Task,
    Team,
    ToolCall,
    ToolContext,
)
from meshflow._steps.step import current_step
from meshflow.middleware import Middleware
from meshflow.models import Reply
from tests.support.fakes import echo, scripted
from tests.support.sinks import Through
from tests.support.trees import Builder, Fault, Pushing, delay, trees


class Journal(Middleware):
    """Saves each step's outcome in `entries` under `key()`, or plays it from there."""

    def __init__(self, entries, key):
        self.entries, self.key = entries, key
        self.seen, self.mismatches = [], []

    def next_key(self):
        self.seen.append(self.key())
        return self.seen[-1]

    def saved(self, key, question):
        """A mismatch is noted as well as raised, since a node may tolerate the exception."""
        asked, *outcome = self.entries[key]
        if asked != question:
            self.mismatches.append(key)
            raise LookupError(key)
        return outcome

    async def model(self, ctx, request, emit, proceed):
        if (key := self.next_key()) in self.entries:
            text, outcome = self.saved(key, (ctx.name, contents(request)))
            await emit(text)
        else:
            copy = Through(emit, same)
            try:
                outcome = await proceed(request, copy)
            except Fault as fault:
                outcome = fault
            self.entries[key] = (ctx.name, contents(request)), copy.text, outcome
        if isinstance(outcome, Fault):
            raise Fault(*outcome.args)
        return outcome

    async def tool(self, ctx, call, proceed):
        key = self.next_key()
        if call.name != "look":  # a node that is used as a tool has only its own steps
            return await proceed()
        if key not in self.entries:
            self.entries[key] = call.arguments, await proceed()
        return self.saved(key, call.arguments)[0]


async def same(text):
    return text


def contents(request):
    return [message.content for message in request.messages]


class Replayable(Builder):
    """Builds the trees without what a journal would need to save as a choice.

    That is a race's winner, the order of a flow's own tasks, and which siblings a failure cancels.
    Every agent first calls a tool twice, and no two replies or results are alike.
    """

    guards_tools = False  # those checks are in no step, so this journal could not skip them

    def __init__(self):
        super().__init__()
        self.tool_runs = 0

    def agent(self, name, quiet, tokens, ticks, fails, fails_in_cleanup):
        async def look(n: int):
            self.tool_runs += 1
            await delay(ticks * n)
            return f"result {next(self._numbers)}"

        async def generate(request, emit):
            self.requests += 1
            await delay(ticks)
            if request.messages[-1].role != "tool":
                return Reply(tool_calls=[ToolCall("look", {"n": n}) for n in (2, 1)])
            for _ in range(tokens):
                await emit(f"#{next(self._numbers)}")
            if fails:
                raise self.fault()
            return None

        return Agent(name, model=Pushing(generate), tools=[look])

    def team(self, name, quiet, members, pattern, on_error, limit):
        pattern = "parallel" if pattern == "race" else pattern
        on_error = on_error if pattern == "sequential" else "continue"
        return super().team(name, quiet, members, pattern, on_error, limit)

    def crew(self, name, quiet, members, process, on_error, limit, links):
        on_error = on_error if process == "sequential" else "continue"
        return super().crew(name, quiet, members, process, on_error, limit, links)

    def flow(self, name, quiet, members, concurrent, hushed, unchecked, fails):
        return super().flow(name, quiet, members, False, hushed, unchecked, fails)

    def guarded(self, name, quiet, members, agent, order, refuses):
        return super().guarded(name, quiet, members, agent, order, False)


def by_address():
    return lambda: current_step().address


def by_arrival():
    return itertools.count().__next__


def check_replay(tree, backends, new_key):
    entries, runs = {}, []
    for backend in backends:
        builder, journal = Replayable(), Journal(entries, new_key())
        stream = builder.build(tree).stream_chunks("go", middleware=[journal])
        runs.append((anyio.run(stream.wait, backend=backend), builder, journal))
    (recorded, first, saved), (replayed, second, played) = runs
    assert first.requests and len(set(saved.seen)) == len(saved.seen)
    assert played.mismatches == []
    assert (second.requests, second.tool_runs, replayed.usage.requests) == (0, 0, 0)
    assert sorted(played.seen) == sorted(saved.seen)
    for field in ("status", "output", "outputs", "finish_reason"):
        assert getattr(replayed, field) == getattr(recorded, field)


ORDERS = pytest.mark.parametrize(
    "backends", [("asyncio", "trio"), ("trio", "asyncio")], ids="-".join
)


@ORDERS
@settings(max_examples=150)
@given(trees)
@pytest.mark.slow
def test_a_journal_keyed_by_address_replays_any_tree_on_the_other_backend(backends, tree):
    check_replay(tree, backends, by_address)


@ORDERS
def test_a_journal_keyed_by_arrival_does_not(backends):
    def goes_wrong(tree):
        try:
            check_replay(tree, backends, by_arrival)
        except AssertionError:
            broken.append(tree)

    broken = []
    settings(max_examples=40)(given(trees)(goes_wrong))()
    assert broken


@pytest.mark.anyio
async def test_each_parent_takes_its_keys_from_its_structure():
    class Addresses(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append((ctx.name, "/".join(current_step().address)))
            if ctx.name == "guarded":
                await ctx.run(echo("judge", middleware=[self]), "x")
            return await proceed(request, emit)

    @Flow
    async def flow(ctx, task):
        await ctx.run(echo("first"), task)
        return await ctx.run(echo("guarded"), task)

    calls = [ToolCall("none"), ToolCall("helper", {"task": "x"})]
    caller = scripted("caller", calls, "ok", tools=[echo("helper")])
    route = Team([scripted("router", "?", "caller"), echo("never"), caller], "route")
    chat = GroupChat([echo("speaker"), echo("mute")], speaker_selection="auto", max_turns=1)
    manager = GroupChatManager(chat, model=scripted("s", "speaker").model, name="chat")
    seen = []
    crew = Crew([Task("x", agent=node) for node in (route, manager, flow)])
    await crew.kickoff(middleware=[Addresses()])
    assert seen == [
        ("router", "task 0/run 1/choice 1/reply 1"),
        ("router", "task 0/run 1/choice 2/reply 1"),
        ("caller", "task 0/run 1/member 2/reply 1"),
        ("helper", "task 0/run 1/member 2/reply 1/call 1/run 1/reply 1"),
        ("caller", "task 0/run 1/member 2/reply 2"),
        ("chat", "task 1/run 1/speaker 0/choice 1/reply 1"),
        ("speaker", "task 1/run 1/turn 0/reply 1"),
        ("first", "task 2/run 1/run 1/reply 1"),
        ("guarded", "task 2/run 1/run 2/reply 1"),
        ("judge", "task 2/run 1/run 2/reply 1/run 1/reply 1"),
    ]


@pytest.mark.anyio
async def test_turns_and_an_agents_functions_have_keys_of_their_own():
    class Addresses(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append("/".join(current_step().address))
            return await proceed(request, emit)

    async def ask(ctx, *value):
        return (await ctx.run(echo("helper", middleware=[Addresses()]), "x")).output

    async def validate(ctx, value):
        await ask(ctx)

    async def look(ctx: ToolContext):
        return await ask(ctx)

    seen, settings = [], {"instructions": ask, "validate": validate, "tools": [look]}
    second = scripted("b", ToolCall("look"), "Done", **settings)
    await Team([scripted("a", ToolCall("transfer_to_b")), second], "handoff").run("go")
    assert seen == [
        "turn 1/instructions/run 1/reply 1",
        "turn 1/reply 1/call 0/context/run 1/reply 1",
        "turn 1/reply 2/validate/run 1/reply 1",
    ]
