"""A replica whose queue is away. `test_temporal` has the real one."""

from contextlib import nullcontext

from meshflow._journal.queue import QueueError, RunQueue
from meshflow._runs.journal_table import JournalTable
from meshflow._util.timings import timings
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.serve.servers import until
from tests.serve.shop import with_a_short_lease
from tests.serve.test_durable import orphan


class Flaky(RunQueue):
    def __init__(self):
        self.is_away, self.refused, self.told = True, 0, []

    def _open(self):
        return nullcontext(self)

    def _at(self, address, task_queue):
        return self

    async def tell(self, run_id, *, is_stopped):
        if self.is_away:
            self.refused += 1
            raise QueueError("away")
        self.told.append(run_id)


@with_a_short_lease
def test_runs_are_accepted_and_stopped_and_the_queue_hears_later(
    serve, journal, shop, redis, monkeypatch
):
    monkeypatch.setattr(timings, "notify_grace", 0)
    monkeypatch.setattr(timings, "retry", 0.05)
    polls, poll = [], JournalTable.poll
    monkeypatch.setattr(JournalTable, "poll", lambda *a, **k: polls.append(0) or poll(*a, **k))
    queue, clerk, on_a_dead_worker = Flaky(), shop.agent("Hi"), orphan(journal, owner="")
    http = serve(App(clerk, journal=journal, store=RedisStore(redis.url), queue=queue, max_runs=1))
    http.delete(f"/runs/{on_a_dead_worker}")
    http.once(on_a_dead_worker, "cancelled")
    assert len(polls) < 10 * queue.refused  # it does not spin while it waits for the lease

    run_ids = [http.start() for _ in range(3)]
    queue.is_away = False
    until(lambda: set(run_ids) <= set(queue.told))
    assert [http.status(run_id) for run_id in run_ids] == ["running"] * 3
    assert clerk.model.requests == []
