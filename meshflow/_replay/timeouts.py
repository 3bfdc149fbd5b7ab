"""Making the user's own timeouts fire where they first did, although saved calls take no time."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import anyio

if TYPE_CHECKING:
    from meshflow._replay.record import Record


SLACK_SECONDS = 1.0
SHIELDED_SECONDS = 0.25


class Timeouts:
    """The deadlines that the user's code sets. Make this before that code opens any scope."""

    def __init__(self) -> None:
        self._outer_deadline = anyio.current_effective_deadline()
        self._last: tuple[Record, float, float] | None = None
        """The call that has just returned under a deadline, that deadline, and the time left."""

    def _own_deadline(self) -> float | None:
        deadline = anyio.current_effective_deadline()
        return deadline if anyio.current_time() < deadline < self._outer_deadline else None

    # Within a call

    async def wait_to_be_cancelled(self, record: Record, seconds: float, caller: str) -> NoReturn:
        """Wait for the user's code to cancel this call, as it first did after `seconds`.

        Raises `RunChanged` if it does not.
        """
        deadline = self._own_deadline()
        left = 0 if deadline is None else deadline - anyio.current_time()
        await record.sleep(max(left, 2 * seconds) + SLACK_SECONDS)
        raise record.attempt.changed(
            f"{caller} cancelled its call {record.quoted_address(())} and went on, "
            "but has not cancelled it this time"
        )

    # Between two calls

    async def before_return(self, record: Record) -> None:
        """If a deadline passed before the next call, leave the code as little time as it had."""
        if (deadline := self._own_deadline()) is None:
            return
        left = deadline - anyio.current_time()
        if (saved := record.get("time left")) is None:
            self._last = record, deadline, left
        elif left > saved["seconds"]:
            await record.sleep(max(0, left - max(saved["seconds"], SHIELDED_SECONDS)))
            with anyio.CancelScope(shield=True):  # or a late wake-up would cancel the call itself
                await anyio.sleep_until(deadline - saved["seconds"])

    def went_on(self) -> None:
        """The code has made its next call, or has returned."""
        if self._last is not None:
            (record, deadline, left), self._last = self._last, None
            if anyio.current_time() >= deadline:
                record.put("time left", {"seconds": left})
