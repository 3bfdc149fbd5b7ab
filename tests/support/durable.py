"""Starting and resuming runs, and counting outside the journal what they do."""

import anyio
import pytest

from meshflow import ToolCall, tool
from meshflow._util.timings import timings
from tests.support.fakes import scripted
from tests.support.grammar import check_grammar


@pytest.fixture(autouse=True, scope="module")
def short_waits():
    """In a module that imports this, Flows pause soon, and give up a saved order soon."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timings, "flow_idle", 0.002)
        patch.setattr(timings, "replay_stall", 0.2)
        yield


class Runs:
    """Makes attempts of one run, and checks the grammar of each."""

    def __init__(self, journal, run_id="r"):
        self.journal = journal
        self.keywords = {"journal": journal, "run_id": run_id}
        self.chunks = []
        """Of the latest attempt."""

    async def attempt(self, node, task="go", *, stop_at=None, how="cancel", **options):
        """Returns the result, whatever its status. `stop_at` is true of the chunk to stop at."""
        self.chunks = []

        def on_chunk(chunk):
            self.chunks.append(chunk)
            if stop_at is not None and stop_at(chunk):
                getattr(stream, how)()

        stream = node.stream_chunks(task, on_chunk=on_chunk, **self.keywords, **options)
        async with stream:
            result = await stream.wait()
        check_grammar(self.chunks, result)
        return result

    async def answer(self, call, verdict=True):
        return await self.journal.answer(self.keywords["run_id"], call.id, verdict)

    async def approve_and_resume(self, node, paused, **options):
        assert paused.status == "paused" and paused.pending
        for call in paused.pending:
            assert await self.answer(call)
        return await self.attempt(node, **options)

    async def info(self):
        (info,) = [run for run in await self.journal.runs() if run.id == self.keywords["run_id"]]
        return info

    def of_kind(self, kind):
        return [chunk for chunk in self.chunks if chunk.kind == kind]


class Outbox:
    """A tool with an effect."""

    def __init__(self):
        self.sent = []
        self.hangs = False

    async def send(self, to: str = "ann") -> str:
        self.sent.append(to)
        if self.hangs:
            await anyio.sleep_forever()
        return f"sent to {to}"

    def tool(self, **settings):
        return tool(self.send, **settings)

    def clerk(self, name="clerk", **settings):
        """An agent that sends to its own name, after approval, and then says so."""
        replies = ToolCall("send", {"to": name}), f"{name} is done"
        return scripted(name, *replies, tools=[self.tool(needs_approval=True)], **settings)


def token(text):
    return lambda chunk: chunk.is_token and chunk.content == text


def asked(*agents):
    return [len(agent.model.requests) for agent in agents]
