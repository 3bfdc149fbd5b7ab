"""Tells a caller which of the waiting calls they may answer."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

import anyio.lowlevel
import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from meshflow._data.messages import ToolCall
from meshflow._journal.encoding import dumps, loads
from meshflow._journal.question_queries import Order, order_of
from meshflow._runs.errors import NOBODY_MAY_ANSWER
from meshflow._runs.service import Runs
from meshflow.serve._config import Config
from meshflow.serve._web.listing import page_limit, require_named
from meshflow.serve._web.response import json_response

CALLS_PER_PAGE = 100


@attrs.frozen
class Approvals:
    config: Config
    runs: Runs
    request: Request
    caller: str

    async def page(self) -> Response:
        config, request, caller = self.config, self.request, self.caller
        if not config.takes_answers:
            raise HTTPException(403, NOBODY_MAY_ANSWER)
        require_named(caller, "approvals")
        limit, table, allowed = page_limit(request, CALLS_PER_PAGE), self.runs.dispatcher.table, []
        for call, question in await table.waiting(
            None if config.may_answer else caller, self._after()
        ):
            if await config.would_allow(request, caller, call.owner, call.call):
                allowed.append((call, question))
                if len(allowed) > limit:
                    break
            else:  # a caller who may answer nothing has every call checked
                await anyio.lowlevel.checkpoint()
        page = allowed[:limit]
        tasks = await table.tasks_of({call.run_id for call, _ in page})
        listed = [
            {"run_id": call.run_id, "owner": call.owner, "thread": call.thread}
            | question.to_dict()
            | tasks[call.run_id]
            | {"since": call.since}
            for call, question in page
        ]
        following = None
        if len(allowed) > limit:
            following = base64.urlsafe_b64encode(dumps(order_of(page[-1][0]))).decode()
        return json_response({"approvals": listed, "next": following})

    def _after(self) -> Order | None:
        if not (text := self.request.query_params.get("after", "").strip()):
            return None
        try:
            order: Order = msgspec.convert(loads(base64.urlsafe_b64decode(text)), Order)
        except (ValueError, msgspec.ValidationError, RecursionError):
            raise HTTPException(422, "`after` must be the `next` of an earlier page") from None
        return order

    async def mark(self, summaries: Iterable[dict[str, Any]]) -> None:
        """Have each `pending` call of the caller's own runs say whether the caller may answer."""
        for each in (each for summary in summaries for each in summary.get("pending", ())):
            call = ToolCall(each["tool"], each["arguments"], id=each["call_id"])
            each["may_answer"] = "on_client" in each or await self.config.would_allow(
                self.request, self.caller, self.caller, call
            )
