"""A hypothesis strategy for trees of nodes, as plain data, and what builds them."""

import itertools

import anyio
import attrs
from hypothesis import strategies as st

from meshflow import Agent, Crew, Flow, GroupChat, GroupChatManager, Message, Task, Team, ToolCall
from meshflow.middleware import InputGuard, OutputGuard, Redact, Trim
from meshflow.models import Model, Reply

rarely = st.sampled_from([False, False, False, True])
policies = st.sampled_from(["cancel", "continue"])
limits = st.sampled_from([None, 1, 2])
agents = st.tuples(st.just("agent"), st.integers(0, 4), st.integers(0, 3), rarely, rarely)
GUARDS = ("input", "output", "trim", "redact")
UNNUMBERED = Redact("#", "-", longest=1)  # only tokens that are sure to be said begin with a #


def composites(children):
    members = st.lists(children, min_size=1, max_size=3)
    patterns = st.sampled_from(["sequential", "parallel", "race", "route", "hierarchical"])
    processes = st.sampled_from(["sequential", "parallel"])
    return st.one_of(
        st.tuples(st.just("team"), members, patterns, policies, limits),
        st.tuples(st.just("crew"), members, processes, policies, limits, st.integers(0, 7)),
        st.tuples(st.just("chat"), members, st.integers(1, 3), st.booleans()),
        st.tuples(st.just("flow"), members, st.booleans(), rarely, rarely, rarely),
        st.tuples(st.just("handoff"), members),
        st.tuples(st.just("guarded"), members, agents, st.permutations(GUARDS), rarely),
    )


trees = composites(st.recursive(agents, composites, max_leaves=4))


class Fault(Exception):
    pass


async def delay(ticks):
    for _ in range(ticks):
        await anyio.lowlevel.checkpoint()


class Pushing(Model):
    def __init__(self, generate):
        self._generate = generate

    async def generate(self, request, emit):
        return await self._generate(request, emit) or Reply()


class Builder:
    """Makes the nodes, and keeps its own record of what their models did."""

    guards_tools = True

    def __init__(self):
        self.at_work = self.requests = 0
        self.said_aloud = []
        self._numbers = itertools.count()

    def build(self, tree, quiet=False):
        kind, *settings = tree
        return getattr(self, kind)(f"{kind}{next(self._numbers)}", quiet, *settings)

    def fault(self):
        return Fault(next(self._numbers))

    def agent(self, name, quiet, tokens, ticks, fails, fails_in_cleanup):
        async def generate(request, emit):
            self.requests += 1
            self.at_work += 1
            try:
                for _ in range(tokens):
                    await delay(ticks)
                    token = f"#{next(self._numbers)}"
                    self.said_aloud += [] if quiet else [token]
                    await emit(token)
                if fails:
                    raise self.fault()
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await delay(ticks)
                if fails_in_cleanup:
                    raise self.fault() from None
                raise
            finally:
                self.at_work -= 1

        return Agent(name, model=Pushing(generate))

    def chooser(self, member):
        async def generate(request, emit):
            self.requests += 1
            await emit(member.name)

        return Pushing(generate)

    async def call_every_tool(self, request, emit):
        self.requests += 1
        if request.messages[-1].role != "tool":
            return Reply(tool_calls=[ToolCall(spec.name, {"task": "x"}) for spec in request.tools])
        return await emit("done")

    async def say_done(self, request, emit):
        self.requests += 1
        await emit("done")

    def team(self, name, quiet, members, pattern, on_error, limit):
        nodes = [self.build(member, quiet) for member in members]
        if pattern == "route":
            nodes.insert(0, Agent(f"{name} router", model=self.chooser(nodes[-1])))
        if pattern == "hierarchical":
            nodes.insert(0, Agent(f"{name} leader", model=Pushing(self.call_every_tool)))
        return Team(nodes, pattern, on_error=on_error, max_concurrency=limit, name=name)

    def crew(self, name, quiet, members, process, on_error, limit, links):
        tasks = []
        for member in members:
            context = [task for i, task in enumerate(tasks) if links >> (i + len(tasks) - 1) & 1]
            tasks.append(Task("{task}", agent=self.build(member, quiet), context=context or None))
        return Crew(tasks, process=process, on_error=on_error, max_concurrency=limit, name=name)

    def chat(self, name, quiet, members, turns, auto):
        nodes = [self.build(member, quiet) for member in members]
        chat = GroupChat(
            nodes, max_turns=turns, speaker_selection="auto" if auto else "round_robin"
        )
        return GroupChatManager(chat, model=self.chooser(nodes[-1]), name=name)

    def flow(self, name, quiet, members, concurrent, hushed, unchecked, fails):
        nodes = [self.build(member, quiet or hushed) for member in members]

        async def fn(ctx, task):
            async def call(node):
                key = node.name if concurrent else None
                await ctx.run(node, task, quiet=hushed, check=not unchecked, key=key)
                await ctx.publish(node.name)

            async with anyio.create_task_group() as tasks:
                for node in nodes:
                    tasks.start_soon(call, node) if concurrent else await call(node)
                if fails:
                    await delay(5)
                    raise self.fault()
            return name

        return Flow(fn, name=name)

    def handoff(self, name, quiet, members):
        """Each agent calls a node of its own and, in the same reply, transfers to the next."""

        def calling(*calls):
            async def generate(request, emit):
                self.requests += 1
                return Reply(tool_calls=calls)

            return Pushing(generate)

        agents = [Agent(f"{name}-last", model=Pushing(self.say_done))]
        for number, member in enumerate(members):
            node = self.build(member, quiet)
            calls = ToolCall(f"transfer_to_{agents[0].name}"), ToolCall(node.name, {"task": "x"})
            agents.insert(0, Agent(f"{name}-{number}", model=calling(*calls), tools=[node]))
        return Team(agents, "handoff", name=name)

    def guarded(self, name, quiet, members, agent, order, refuses):
        """Each member is the judge or the summarizer of one guard. Held text may never be said."""

        def judged_by(node):
            async def check(ctx, text):
                await ctx.run(node, text)
                return not refuses or str(self.fault())

            return check

        def never_blank(node):
            async def summarize(ctx, text):
                return (await ctx.run(node, text)).output or "Nothing."

            return Flow(summarize)

        makers = {
            "input": lambda node: InputGuard(judged_by(node)),
            "output": lambda node: OutputGuard(judged_by(node), every=2, tools=self.guards_tools),
            "trim": lambda node: Trim(2000, summarizer=never_blank(node)),
            "redact": lambda node: Redact("0", longest=1),
        }
        pairs = zip(order, members, strict=False)
        guards = [makers[kind](self.build(member, quiet=True)) for kind, member in pairs]
        inner = attrs.evolve(self.build(agent, quiet=True), middleware=[UNNUMBERED, *guards])

        async def fn(ctx, task):
            return await ctx.run(inner, task[:99], history=[Message("user", "." * 8000)])

        return Flow(fn, name=name)
