"""Agents and observers for tests."""

import asyncio
import gc
import math
from contextlib import contextmanager

import anyio
import trio

from meshflow import Agent
from meshflow.testing import FunctionModel, ScriptedModel
from tests.support.grammar import check_grammar

FOREVER = math.inf


def scripted(name, *replies, **settings):
    return Agent(name, model=ScriptedModel(*replies), **settings)


def echo(name, **settings):
    """An agent that repeats the last message, and can be used any number of times."""

    async def reply(request):
        await anyio.lowlevel.checkpoint()
        yield request.messages[-1].content

    return Agent(name, model=FunctionModel(reply), **settings)


def prompt_of(agent, request=-1):
    return agent.model.requests[request].messages[-1].content


class Talker:
    """Makes agents that take a moment to clean up, and counts what they do."""

    def __init__(self):
        self.at_work = self.most_at_work = self.tokens = 0

    def agent(self, name, tokens=2, *, then=None, eager=False, **settings):
        """`then` is `FOREVER` or an exception. An eager agent never awaits."""

        async def talk(request):
            self.at_work += 1
            self.most_at_work = max(self.most_at_work, self.at_work)
            try:
                sent = 0
                while sent < tokens:
                    if not eager:
                        await anyio.lowlevel.checkpoint()
                    self.tokens += 1
                    yield f"{name}{sent} "
                    sent += 1
                if then == FOREVER:
                    await anyio.sleep_forever()
                elif then is not None:
                    raise then
            finally:
                try:
                    with anyio.CancelScope(shield=True):
                        await anyio.lowlevel.checkpoint()
                        await anyio.lowlevel.checkpoint()
                finally:
                    self.at_work -= 1

        return Agent(name, model=FunctionModel(talk), **settings)


class Witness:
    """Watches a run through `on_chunk` and `on_end`, whatever becomes of its reader."""

    def __init__(self):
        self.chunks, self.results = [], []
        self._done = None

    @property
    def hooks(self):
        return {"on_chunk": self._on_chunk, "on_end": self._on_end}

    def _on_chunk(self, chunk):
        self.chunks.append(chunk)
        if chunk.is_done and self._done is not None:
            self._done.set()

    async def _on_end(self, result):
        await anyio.lowlevel.checkpoint()
        assert not self.is_done
        self.results.append(result)

    @property
    def is_done(self):
        return bool(self.chunks) and self.chunks[-1].is_done

    async def wait(self):
        if not self.is_done:
            self._done = anyio.Event()
            with anyio.fail_after(20):
                await self._done.wait()

    def check(self):
        """Assert that the run ended properly, and return its status."""
        (result,) = self.results
        return check_grammar(self.chunks, result)


class Outcome:
    """Watches a run through `on_end` alone, since a `Witness` changes which task reads replies."""

    def __init__(self):
        self._results, self._ended = [], anyio.Event()

    async def on_end(self, result):
        self._results.append(result)
        self._ended.set()

    async def wait(self):
        await self._ended.wait()

    @property
    def result(self):
        (result,) = self._results
        return result


def live_tasks():
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.all_tasks()
    tasks = [trio.lowlevel.current_root_task()]
    for task in tasks:
        tasks.extend(child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return set(tasks)


@contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def stray_cancellation():
    """The backend's cancellation exception, taken from a scope that has ended."""
    with anyio.CancelScope() as scope:
        scope.cancel()
        try:
            await anyio.lowlevel.checkpoint()
        except anyio.get_cancelled_exc_class() as cancellation:
            stray = cancellation
            raise
    return stray
