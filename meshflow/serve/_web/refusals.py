"""The HTTP status of each way in which the service refuses a request."""

from __future__ import annotations

from starlette.exceptions import HTTPException

from meshflow._data.errors import (
    InboxFull,
    LineFull,
    RunEnded,
    ThreadBusy,
    TurnRefused,
    UnknownTurn,
)
from meshflow._journal.database import StorageError
from meshflow._runs import errors
from meshflow._runs.store import StoreError

_STATUSES: dict[type[Exception], int] = {
    errors.InvalidPosition: 400,
    errors.UnknownRun: 404,
    errors.UnknownThread: 404,
    UnknownTurn: 404,
    errors.Conflict: 409,
    RunEnded: 409,
    ThreadBusy: 409,
    TurnRefused: 409,
    errors.InvalidInput: 422,
    errors.Busy: 429,
    InboxFull: 429,
    LineFull: 429,
    errors.ShuttingDown: 503,
}

REFUSALS: tuple[type[Exception], ...] = (HTTPException, *_STATUSES, StoreError, StorageError)


def as_http(error: Exception) -> HTTPException:
    """`error` is one of `REFUSALS`. What this returns is fit for the client."""
    if isinstance(error, HTTPException):
        return error
    if (status := _STATUSES.get(type(error))) is not None:
        return HTTPException(status, str(error), {"Retry-After": "1"} if status == 429 else None)
    errors.log_failure("a request", error)
    what = "run log" if isinstance(error, StoreError) else "journal"
    return HTTPException(503, f"the {what} is unavailable")
