"""What `journal=` and `run_id=` add to the start of a run."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any

from meshflow._data.results import Result
from meshflow._engine.context import Body
from meshflow._journal.journal import Journal, checked_run_id, lease_on
from meshflow._nodes.options import RunOptions
from meshflow._steps.budget import count_earlier
from meshflow._steps.settings import NodeContext, Settings
from meshflow._util import checks

if TYPE_CHECKING:
    from meshflow._engine.durable.attempt import Attempt
    from meshflow._journal.lease import Lease


def attempt_for(
    keywords: RunOptions, kind: str, inputs: Mapping[str, str] | None, lease: Lease | None
) -> Attempt | None:
    if (lease := lease or _lease_for(keywords)) is None:
        return None
    from meshflow._engine.durable.attempt import Attempt

    attempt = Attempt(lease, kind, inputs)
    attempt.has_approver = keywords.get("approve") is not None
    return attempt


def _lease_for(keywords: RunOptions) -> Lease | None:
    journal, run_id = keywords.get("journal"), keywords.get("run_id")
    if journal is None and run_id is None:
        return None
    if journal is None:
        raise ValueError("run_id= needs a journal=, or nothing would be saved")
    checks.instance("journal", journal, Journal)
    if run_id is None:
        raise ValueError("journal= needs a run_id=, by which the run can be resumed")
    return lease_on(journal, checked_run_id(run_id))


def after_earlier_attempts(
    attempt: Attempt, body: Body[Settings], ctx: NodeContext
) -> Awaitable[str | Result[Any]]:
    """The root's `body`, once the run knows of the call ids and the usage in its journal."""
    claim, settings = attempt.lease.claimed, ctx.settings
    settings.call_ids.update(attempt.contents.call_ids())
    if settings.budget is not None:
        spent = attempt.spending.by_attempt
        excess = count_earlier(settings.budget, claim.serial, claim.attempt, spent)
        attempt.refusal = excess if spent else None
    return body(ctx)
