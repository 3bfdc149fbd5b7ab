"""Renewing the leases of all of a replica's runs together, and finding requests to stop them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import anyio

from meshflow._util.timings import timings
from meshflow.serve._runs.runner import Runner
from meshflow.serve._runs.store import RunLogs, with_retries

RUNS_PER_TRIP = 1000
"""Redis does nothing else meanwhile, and needs a few milliseconds for this many."""


async def keep_leases(store: RunLogs, runners: Iterable[Runner]) -> None:
    """Never returns. `runners` is a live view of those that there are."""
    while True:
        await anyio.sleep(timings.poll)
        for runner in runners:
            runner.check_for_end()
        leased = [runner for runner in runners if runner.has_lease]
        for start in range(0, len(leased), RUNS_PER_TRIP):
            await _renew(store, leased[start : start + RUNS_PER_TRIP])


async def _renew(store: RunLogs, runners: Sequence[Runner]) -> None:
    try:
        stops = await with_retries(store.renew, [runner.log_id for runner in runners])
    except Exception as error:  # anything but a StoreError would bring down the App
        for runner in runners:
            runner.lose_log(error)
    else:
        for runner, stop in zip(runners, stops, strict=True):
            runner.renewed(stop)
