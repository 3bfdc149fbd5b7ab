"""Reports the ended runs whose `on_end` kept failing for as long as their server tried."""

from __future__ import annotations

import anyio

from meshflow._data.citations import Citation
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._data.usage import NO_USAGE
from meshflow._engine.inbox import Inbox
from meshflow._journal import served_queries
from meshflow._journal.rows import RUN_NODE
from meshflow._journal.served_queries import ROWS_AT_ONCE, RunRow
from meshflow._replay.attempt import Attempt
from meshflow._replay.contents import Contents
from meshflow._replay.saved_run import SavedNode
from meshflow._replay.spending import Spending
from meshflow._runs.attempts import Resumer
from meshflow._runs.errors import log_failure
from meshflow._runs.runner import Unreported
from meshflow._runs.saved_jobs import saved_job
from meshflow._runs.table import OUTCOME, STREAM

ROUND_SECONDS = 600


async def keep_reporting(resumer: Resumer) -> None:
    while True:
        after, runs = -1, None
        while runs is None or len(runs) == ROWS_AT_ONCE:
            try:
                runs = await resumer.table.select(served_queries.unreported, after)
            except Exception as error:  # it would bring down every run
                log_failure("looking for unreported runs", error)
                break
            for run in runs:
                after = run.serial
                try:
                    await _report(resumer, run)
                except Exception as error:
                    log_failure(f"reporting the run {run.id}", error)
        await anyio.sleep(ROUND_SECONDS)


async def _report(resumer: Resumer, run: RunRow) -> None:
    """The result is made from the journal, which has no exception and no typed value."""
    on_end = (await resumer.settings(run)).get("on_end")
    lease = resumer.table.new_lease(run.id)
    if on_end is None or (claim := await lease.look_up({})) is None:
        return
    lease.claimed, contents = claim, Contents(lease, claim)
    entries = {key: value for (node, key), value in claim.entries.items() if node == RUN_NODE}
    summary, job = entries[OUTCOME]["summary"], saved_job(entries)
    messages = [task := Message("user", entries.get("start", {}).get("task", ""), files=job.files)]
    for number in contents.at(RUN_NODE, ()):
        messages = SavedNode(contents, number, resumer.replica.config.node.name).messages(task)
    if not any(served["role"] == "user" for served in summary["messages"][:1]):  # it was refused
        messages = [message for message in messages if message is not task]
    by_model = Spending(lease, contents).unreported
    done = entries[STREAM]["chunks"][-1]["metadata"]
    result: Result[None] = Result(
        status=summary["status"],
        output=summary["output"],
        finish_reason=entries[STREAM]["ending"]["finish_reason"],
        outputs=done["outputs"],
        citations=list(map(Citation.from_dict, done.get("citations", ()))),
        usage=sum(by_model.values(), NO_USAGE),
        usage_by_model=by_model,
        total_usage=run.usage,
        messages=messages,
        unread=contents.restore(Inbox()).unread,
        run_id=run.id,
    )
    with anyio.CancelScope(shield=True):
        await Unreported(on_end, result, Attempt(lease)).report()
