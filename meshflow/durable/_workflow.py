"""The workflow: one for each run, with an activity for each attempt.

Workflows that are open during an upgrade are replayed by this code. So the names, and the order of
what it asks of Temporal, may change only behind `workflow.patched`.
"""

from __future__ import annotations

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import is_cancelled_exception

WORKFLOW, ATTEMPT, STOP, WAKE = "meshflow.run", "meshflow.attempt", "meshflow.stop", "wake"
STOPPED_IN_JOURNAL = "the run was stopped in its journal"
"""A server gives this reason when it cancels a workflow."""

# The journal counts a run's tries, and a run has a deadline of its own.
_FOR_EVER = timedelta(days=3650)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=1), maximum_interval=timedelta(seconds=2))
_SILENCE = timedelta(seconds=5)
"""After this long without a heartbeat, a worker is taken to be dead."""


@workflow.defn(name=WORKFLOW)
class RunWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        try:
            while await self._attempt(run_id) != "ended" or self._may_be_retried():
                if workflow.info().is_continue_as_new_suggested():
                    workflow.continue_as_new(run_id)
        except BaseException as error:
            # A second stop might come so late that it would hit a retry of the run.
            if is_cancelled_exception(error) and not _is_stopped_in_journal():
                await _stop(run_id)
            raise

    async def _attempt(self, run_id: str) -> str:
        self._is_woken = False
        if (state := await _execute(ATTEMPT, run_id)) == "paused":
            await workflow.wait_condition(lambda: self._is_woken)
        return state

    def _may_be_retried(self) -> bool:
        """A run can be retried before its worker has reported that it ended."""
        return self._is_woken and workflow.patched("retry")


def _is_stopped_in_journal() -> bool:
    """Otherwise somebody has cancelled the workflow, perhaps in Temporal's own UI."""
    return workflow.cancellation_reason() == STOPPED_IN_JOURNAL and workflow.patched("one stop")


async def _execute(activity: str, run_id: str) -> str:
    state: str = await workflow.execute_activity(
        activity,
        run_id,
        start_to_close_timeout=_FOR_EVER,
        heartbeat_timeout=_SILENCE,
        retry_policy=_RETRY,
        # An activity hears of a cancel only at its next heartbeat, so the workflow does not wait.
        cancellation_type=workflow.ActivityCancellationType.TRY_CANCEL,
    )
    return state


async def _stop(run_id: str) -> None:
    """A local activity needs no slot, so it stops a run even when every worker is full."""
    if workflow.patched("local stop"):
        await workflow.execute_local_activity(
            STOP, run_id, start_to_close_timeout=timedelta(minutes=1), retry_policy=_RETRY
        )
    else:
        await _execute(STOP, run_id)
