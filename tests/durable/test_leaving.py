"""Every way of leaving a durable run's stream, at every chunk, and then a resume."""

from functools import partial

import anyio
import pytest

from meshflow import Agent, Flow, ToolCall
from meshflow.durable import Journal
from meshflow.models import Model, Reply
from tests.support.durable import Outbox, Runs
from tests.support.fakes import Witness, live_tasks, no_cycle_collector
from tests.support.leaving import WAYS

CHUNKS = 4
"""The agent starts, and there is a call, its result and a token."""


class Sender(Model):
    def __init__(self):
        self.hangs = True

    async def generate(self, request, emit):
        if request.messages[-1].role != "tool":
            return Reply(tool_calls=[ToolCall("send")])
        await emit("Over.")
        if self.hangs:
            await anyio.sleep_forever()
        return Reply()


def flow_of(agent):
    return Flow(lambda ctx, task: ctx.run(agent, task), name="errand")


@pytest.mark.anyio
@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
@pytest.mark.slow
async def test_leaving_stops_everything_and_the_run_resumes(tmp_path, leave, scoped):
    with Journal(tmp_path / "runs.db", lease=3600) as journal:  # so it must be given back
        for count in range(1, CHUNKS + 1):
            runs, outbox, model = Runs(journal, str(count)), Outbox(), Sender()
            node = flow_of(Agent("a", model=model, tools=[outbox.tool()]))
            witness, before = Witness(), live_tasks()
            with no_cycle_collector():
                open_stream = partial(node.stream_chunks, "go", **runs.keywords, **witness.hooks)
                await leave(open_stream, count, scoped)
                await witness.wait()
            assert witness.check() == "cancelled"
            model.hangs = False
            result = await runs.attempt(node)
            assert (result.output, outbox.sent) == ("Over.", ["ann"])
            assert witness.results[0].usage + result.usage == result.total_usage
            assert live_tasks() <= before
