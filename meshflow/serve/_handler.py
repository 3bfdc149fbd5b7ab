"""Handles one request to a front end, which starts a run or answers one that waits."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from meshflow._data.messages import ToolCall
from meshflow._data.verdicts import edit_in
from meshflow._engine.job import Job
from meshflow._journal.database import StorageError
from meshflow._journal.rows import Question
from meshflow._nodes.agent import own_tools_of
from meshflow._nodes.node import agents_of
from meshflow._nodes.options import RunOptions
from meshflow._runs.catching_up import catch_up, gone, next_run, note_next_run
from meshflow._runs.errors import NOBODY_MAY_ANSWER, Conflict, UnknownRun, log_failure
from meshflow._runs.follower import Follower
from meshflow._runs.inputs import Answer, Inputs, Stop
from meshflow._runs.reading_along import read_along
from meshflow._runs.runner import Runner
from meshflow._runs.service import Runs
from meshflow._runs.table import StoredRun
from meshflow.serve._config import Config
from meshflow.serve._frontends.conversation import split_approval_id
from meshflow.serve._frontends.front_end import FrontEnd, Results
from meshflow.serve._web.response import Write, has_left, json_response
from meshflow.serve._web.run_responses import Attached, Collected, Following, run_header

RUNS_WITH_RESULTS = 20
"""A request's results are looked up in this many runs, which have the latest of them."""


@attrs.define
class Handler:
    """Takes what the front end has read to the service, and chooses the response."""

    config: Config
    runs: Runs
    request: Request
    owner: str
    """This is the owner that `prepare` has given for the caller."""
    settings: RunOptions
    front_end: FrontEnd
    _preamble: str = attrs.field(default="", init=False)
    """This holds an earlier run's unsent events, which the response sends first."""

    async def respond(self, body: object) -> Response:
        if isinstance(asked := self.front_end.read(body), Results):
            asked = asked.decide(await self._still_awaited(asked.given))
        return await (self._start(asked) if isinstance(asked, Job) else self._answer_in_chat(asked))

    async def _still_awaited(self, results: Sequence[Answer]) -> list[Answer]:
        """Returns those of the caller's latest run that waits for any."""
        by_run: dict[str, dict[str, Answer]] = {}
        for each in reversed(results):
            run_id, call_id = split_approval_id(each.call_id)
            by_run.setdefault(run_id, {})[call_id] = each
        for run_id, given in list(by_run.items())[:RUNS_WITH_RESULTS]:
            run = await self.runs.get(run_id)
            if run is not None and run.row.owner == self.owner and not run.row.is_stopped:
                waiting = (
                    q.call_id for q, is_pending in run.questions if is_pending and q.on_client
                )
                if awaited := [given[call_id] for call_id in waiting if call_id in given]:
                    return awaited
        return []

    async def begin(self, job: Job) -> tuple[str, Runner | None]:
        """See `Runs.start`."""
        attached, durable = not job.is_background, self.front_end.can_answer
        # A browser that has been reloaded meanwhile would never learn the id by which to stop it.
        if (
            not attached
            and "origin" in self.request.headers
            and await has_left(self.request.receive)
        ):
            raise HTTPException(400, "the client has left")
        return await self.runs.start(
            attrs.evolve(job, is_chat=job.is_chat or self.front_end.is_chat),
            self.owner,
            self.settings,
            attached=attached,
            durable=durable,
        )

    async def _start(self, job: Job) -> Response:
        run_id, runner = await self.begin(job)
        if runner is not None and not job.is_background:
            return self._attached(runner)
        if job.is_background and not self.front_end.streams_in_background:
            return _accepted(run_id)
        if (run := await self.runs.get(run_id)) is None:
            raise UnknownRun
        if self.front_end.is_chat:
            return reading_along(self.runs, run, self.front_end, preamble=self._preamble)
        return Following(self.runs.follow(run), headers=run_header(run_id))

    def _attached(self, runner: Runner) -> Response:
        front_end = self.front_end
        if (collect := front_end.collector(runner.view)) is not None:
            return Collected(runner, collect)
        return Attached(runner, front_end.renderer(runner.view), front_end.headers, self._preamble)

    # Verdicts

    async def answer(self, sent: Inputs) -> Response:
        """Give the verdicts, and let the run go on in the background."""
        if (run := await self._find(sent)) is None:
            raise UnknownRun
        await self.runs.send(sent.run_id, *await self._allowed(run, sent.verdicts))
        return _accepted(sent.run_id)

    async def give(self, run: StoredRun, verdicts: Sequence[Answer]) -> None:
        """Like `answer`, but a verdict that comes too late is dropped."""
        if allowed := await self._allowed(run, verdicts, only_pending=True):
            with suppress(Conflict):
                await self.runs.send(run.row.id, *allowed)

    async def give_attached(self, run: StoredRun, verdicts: Sequence[Answer]) -> Runner | None:
        """Like `give`. Returns the next attempt's runner, if that ends with this client."""
        allowed = await self._allowed(run, verdicts, only_pending=True)
        return await self.runs.send_attached(run, allowed, answer_is_text=False)

    async def _answer_in_chat(self, sent: Inputs) -> Response:
        """Give the verdicts. The run's owner also gets what follows from them."""
        if await self._has_old_message(sent):
            sent = attrs.evolve(sent, then=None, gives_up=False)
        run = await self._find(sent)
        if run is None or run.row.owner != self.owner:
            if sent.then is not None:
                return await self._start(sent.then())
            if run is None and sent.must_end_well:
                text = gone(self.front_end.renderer, sent.run_id)
                return Response(text, 200, self.front_end.headers, "text/event-stream")
            return await self.answer(sent)
        if sent.then is not None:
            return await self._move_on(run, sent)
        verdicts = await self._allowed(run, sent.verdicts, only_pending=True)
        if sent.is_background and verdicts:
            with suppress(Conflict):  # a repeat has overtaken this one
                await self.runs.send(sent.run_id, *verdicts)
        elif runner := await self.runs.send_attached(
            run, verdicts, answer_is_text=sent.answer_is_text
        ):
            return self._attached(runner)
        return self._catching_up(await self.runs.get(sent.run_id) or run, sent)

    async def _has_old_message(self, sent: Inputs) -> bool:
        """Returns whether the message beside the verdicts had begun a turn before they came."""
        if sent.then is None or (thread := self.front_end.thread or sent.then().thread) is None:
            return False
        is_known = await self.runs.threads(self.owner).has_message(thread.strip(), sent.message_id)
        return is_known and await next_run(self.runs, sent) is None

    async def _move_on(self, run: StoredRun, sent: Inputs) -> Response:
        """The owner has sent a new message beside the verdicts, so the run must end first."""
        assert sent.then is not None
        runs, given = self.runs, [] if sent.gives_up else sent.verdicts

        async def keep(text: str) -> None:
            self._preamble += text

        with suppress(UnknownRun):
            await self.give(run, given)
            if not sent.gives_up:
                await runs.until_settled(sent.run_id)
            await runs.send(sent.run_id, Stop())
            await runs.until_settled(sent.run_id)
            if sent.shows_rest:
                await catch_up(runs, sent, self.front_end.renderer, keep)
        if (started := await next_run(runs, sent)) is not None:
            return self._catching_up(started, attrs.evolve(sent, run_id=started.row.id, then=None))
        _, self.settings = await self.config.settings_for(self.request)  # `on_end` may add history
        response = await self._start(sent.then())
        await note_next_run(runs, sent, response.headers["x-run-id"])
        return response

    def _catching_up(self, run: StoredRun, sent: Inputs) -> Response:
        """Wait for the run to settle. If that fails, the client sends its verdicts again."""

        async def once_settled(follower: Follower, write: Write) -> None:
            async def after_preamble(text: str) -> None:
                await write(self._preamble + text)

            try:
                with follower.scope:
                    await follower.until_settled()
                    await catch_up(self.runs, sent, self.front_end.renderer, after_preamble)
            except StorageError as error:
                log_failure(f"following the run {sent.run_id}", error)

        headers = {**self.front_end.headers, **run_header(sent.run_id)}
        return Following(self.runs.follow(run), once_settled, headers)

    async def _find(self, sent: Inputs) -> StoredRun | None:
        run = await self.runs.get(sent.run_id) if self.config.can_pause else None
        has_results = all(each.is_result for each in sent.verdicts) or (
            run and run.row.owner == self.owner and any(q.on_client for q, _ in run.questions)
        )
        if not (self.config.takes_answers or sent.gives_up or has_results):
            raise HTTPException(403, NOBODY_MAY_ANSWER)
        return run if run and run.questions else None  # no approver need know of any other run

    async def _allowed(
        self, run: StoredRun, verdicts: Sequence[Answer], *, only_pending: bool = False
    ) -> list[Answer]:
        """`may_answer` is asked about the saved call: a client says only which one it means.

        With `only_pending`, this drops a verdict that comes too late, without asking `may_answer`.
        """
        asked, allowed = {pair[0].call_id: pair for pair in run.questions}, []
        for verdict in verdicts:
            if verdict.call_id not in asked:
                raise HTTPException(404, "the run has not asked about this call")
            question, is_pending = asked[verdict.call_id]
            if only_pending and (run.row.is_stopped or not is_pending):
                continue
            await self.require_right(run, question)
            if not question.is_ask:
                await self._check_edit(run, question, question.saved_answer(verdict.to(question)))
            allowed.append(verdict)
        return allowed

    async def require_right(self, run: StoredRun, question: Question) -> None:
        if question.on_client:
            if run.row.owner != self.owner:
                raise HTTPException(403, "only the run's owner may give the result of this call")
        elif not self.config.takes_answers:
            raise HTTPException(403, NOBODY_MAY_ANSWER)
        elif not await self.config.allows(self.request, self.owner, run.row.owner, question.call):
            raise HTTPException(403, "you may not answer this call")

    async def _check_edit(self, run: StoredRun, question: Question, verdict: object) -> None:
        """Refuse a misfit now, if the node lists that tool. The run checks every edit again."""
        if (arguments := edit_in(verdict)) is None:
            return
        call = ToolCall(question.tool, arguments, id=question.call_id)
        agent = agents_of(self.config.node).get(question.node_name)
        if agent and (tool := own_tools_of(agent).get(call.name)) and (misfit := tool.misfit(call)):
            raise HTTPException(422, misfit)
        if not await self.config.would_allow(self.request, self.owner, run.row.owner, call):
            raise HTTPException(403, "you may not allow this call with those arguments")


def reading_along(
    runs: Runs, run: StoredRun, front_end: FrontEnd, *, waits: bool = False, preamble: str = ""
) -> Response:
    """Returns the run from its start, in a response whose end leaves the run alone."""

    async def produce(follower: Follower, write: Write) -> None:
        if preamble:
            await write(preamble)
        await read_along(follower, front_end.renderer, write, waits=waits)

    return Following(runs.follow(run), produce, {**front_end.headers, **run_header(run.row.id)})


def _accepted(run_id: str) -> Response:
    return json_response({"id": run_id}, 202, run_header(run_id))
