"""One call of an MCP tool, with what the server says on the way: its progress and its questions."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import anyio
import anyio.lowlevel
import attrs
from mcp import MCPError, types

from meshflow._data.errors import ToolError
from meshflow._util.task_group import with_background_task
from meshflow.tools._base import CallSite

MAX_ROUNDS = 20
MAX_QUESTIONS = 50
MAX_UNSENT_REPORTS = 64
STATE_ONLY_SECONDS = 0.25

DECLINED = types.ElicitResult(action="decline")

_LOST_STATE = re.compile(r"request.?state", re.IGNORECASE)

Json = dict[str, Any]
Outcome = types.CallToolResult | types.InputRequiredResult


class Send(Protocol):
    def __call__(
        self, responses: Mapping[str, types.ElicitResult] | None, state: str | None
    ) -> Awaitable[Outcome]: ...


@attrs.define
class _Parked:
    """All that a later attempt needs to go on with a call. A journal keeps it, as JSON."""

    state: str | None = None
    questions: dict[str, Json] = attrs.Factory(dict)
    """Those of this round, by the server's keys."""
    responses: dict[str, Json] = attrs.Factory(dict)
    answered: list[list[Json]] = attrs.Factory(list)
    """Each question of any round, with its response."""
    asked: int = 0
    """A person has answered this many times."""
    problem: str = ""
    """Why the last answer did not fit."""


class StateLost(Exception):
    """The server has refused its own `request_state`, as it does after a restart."""


def has_lost_state(error: Exception) -> bool:
    return isinstance(error, MCPError) and bool(_LOST_STATE.search(error.message))


class ToolCalling:
    """`redact` hides the connection's secrets in a text."""

    def __init__(self, site: CallSite, redact: Callable[[str], str]) -> None:
        self._site = site
        self._redact = redact
        self._reports = deque[str](maxlen=MAX_UNSENT_REPORTS)
        self._requests = deque[tuple[Json, list[types.ElicitResult], anyio.Event]]()
        self._has_news = anyio.Event()
        self._is_over = False
        self._asking = anyio.CancelScope()
        self._now = _Parked(**((site.asker and site.asker.parked) or {}))
        self._reusable: list[list[Json]] = []

    async def in_rounds(self, send: Send) -> types.CallToolResult:
        """A server without sessions returns its questions, and is called again with the answers."""
        now = self._now
        for _ in range(MAX_ROUNDS):
            for key, question in now.questions.items():
                if key not in now.responses:
                    now.responses[key] = await self._response_to(question, can_park=True)
            responses = {k: types.ElicitResult.model_validate(v) for k, v in now.responses.items()}
            try:
                result = await send(responses or None, now.state)
            except StateLost:  # the tool has not got past its questions, so it starts again
                now.state, now.questions, now.responses = None, {}, {}
                self._reusable = list(now.answered)
                continue
            if isinstance(result, types.CallToolResult):
                return result
            now.state, now.responses = result.request_state, {}
            now.questions = {
                k: self._question(v.params) for k, v in (result.input_requests or {}).items()
            }
            if not now.questions:
                await anyio.sleep(STATE_ONLY_SECONDS)
        raise ToolError(f"the server had no result after {MAX_ROUNDS} rounds of questions")

    def _question(self, params: object) -> Json:
        if not isinstance(params, types.ElicitRequestFormParams):
            raise ToolError(
                "the server has asked for something other than a form, which it cannot get"
            )
        return {"question": self._redact(params.message), "schema": params.requested_schema}

    async def _response_to(self, question: Json, *, can_park: bool) -> Json:
        now, asker = self._now, self._site.asker
        for position, (earlier, response) in enumerate(self._reusable):
            if earlier == question:
                del self._reusable[position]
                return response
        while asker and asker.can_ask(can_park=can_park) and now.asked < MAX_QUESTIONS:
            asked = question | ({"problem": now.problem} if now.problem else {})
            answer = await asker.ask(asked, attrs.asdict(now) if can_park else None)
            now.asked += 1
            if (result := _as_result(answer, question["schema"])) is not None:
                response, now.problem = result.model_dump(mode="json", exclude_none=True), ""
                now.answered.append([question, response])
                return response
            now.problem = "the answer must be an object with the schema's fields, or false"
        return DECLINED.model_dump(mode="json", exclude_none=True)

    # The SDK's own tasks call these.

    def report(self, params: Mapping[str, Any]) -> None:
        done, total, message = (params.get(key) for key in ("progress", "total", "message"))
        figures = " of ".join(
            f"{n:.15g}" for n in (done, total) if isinstance(n, int | float) and abs(n) < 1e300
        )
        if text := message if message and isinstance(message, str) else figures:
            self._reports.append(text)
            self._has_news.set()

    async def elicit(self, params: object) -> types.ElicitResult:
        """A server with sessions asks while its call is open, so that run cannot pause."""
        outcome, answered = [DECLINED], anyio.Event()
        with suppress(ToolError):
            self._requests.append((self._question(params), outcome, answered))
            self._has_news.set()
            await answered.wait()
        return outcome[0]

    # The call's own task passes those on, so that the run's cancellation reaches them.

    async def during(self, request: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Await `request` in another task, and return once all that was reported has been sent."""
        outcomes: list[Outcome | Exception] = []

        async def make_request() -> None:
            try:
                outcomes.append(await request())
            except Exception as error:
                outcomes.append(error)
            finally:
                self._is_over = True
                self._has_news.set()
                self._asking.cancel()

        self._is_over = False
        await with_background_task(make_request, self._pass_on)
        if not outcomes:  # only a cancellation ends the request without one
            await anyio.lowlevel.checkpoint()
            raise ToolError("the call was interrupted; it may have had some effect")
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    async def _pass_on(self) -> None:
        try:
            while self._reports or not self._is_over:
                if self._reports:
                    await self._site.context.progress(self._redact(self._reports.popleft()))
                elif self._requests:
                    await self._answer_first()
                else:
                    await self._has_news.wait()
                    self._has_news = anyio.Event()
        finally:
            while self._requests:
                self._requests.pop()[2].set()

    async def _answer_first(self) -> None:
        question, outcome, answered = self._requests[0]
        with anyio.CancelScope() as self._asking:
            response = await self._response_to(question, can_park=False)
            outcome[0] = types.ElicitResult.model_validate(response)
        self._requests.popleft()
        answered.set()


def _as_result(answer: object, schema: Json) -> types.ElicitResult | None:
    """A form with one field also takes that field's value, and one with none takes a yes."""
    fields = schema.get("properties")
    names = list(fields) if isinstance(fields, dict) else []
    field = fields[names[0]] if isinstance(fields, dict) and len(names) == 1 else None
    if isinstance(answer, str) and not (isinstance(field, dict) and field.get("type") == "string"):
        with suppress(ValueError, RecursionError):  # some front ends can send only text
            answer = json.loads(answer)
    if answer is False or answer is None:
        return DECLINED
    if not isinstance(answer, dict) and len(names) == 1:
        answer = {names[0]: answer}
    elif answer is True and not schema.get("required"):
        answer = {}
    try:
        return types.ElicitResult.model_validate({"action": "accept", "content": answer})
    except ValueError:
        return None
