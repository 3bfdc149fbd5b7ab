"""The `mcp` package's server, whose one tool starts a run and sees it to its end."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import anyio
import attrs
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.exceptions import HTTPException

from meshflow._data.verdicts import Deny
from meshflow._journal.rows import Question
from meshflow._runs.errors import Conflict, InvalidInput, UnknownRun, log_failure
from meshflow._runs.inputs import Answer, Stop
from meshflow._runs.table import StoredRun
from meshflow._runs.view import RunEvent
from meshflow._runs.watching import Watch
from meshflow._util.surrogates import fix_surrogates
from meshflow._util.timings import timings
from meshflow.serve._config import Config
from meshflow.serve._frontends.mcp import Mcp
from meshflow.serve._frontends.mcp.tool import answer_from, failure, form_of, result_of, tool_of
from meshflow.serve._frontends.progress import wording_of
from meshflow.serve._handler import Handler
from meshflow.serve._web.refusals import REFUSALS, as_http

Context: TypeAlias = ServerRequestContext[Any, Any]
Outcome: TypeAlias = types.CallToolResult | types.InputRequiredResult

NO_FORMS = "it needs a person's approval, and this MCP client cannot ask for that"
STOP_SECONDS = 10

_FORMS = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)


def new_server(config: Config, new_call: Callable[[Context], Awaitable[Call]]) -> Server[Any]:
    tool = tool_of(config.node)

    async def list_tools(ctx: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(ctx: Context, params: types.CallToolRequestParams) -> Outcome:
        if params.name != tool.name:
            raise MCPError(types.INVALID_PARAMS, f"this server's one tool is {tool.name}")
        try:
            return await (await new_call(ctx)).outcome(params, tool)
        except REFUSALS as error:
            return failure(as_http(error).detail)
        except Exception as error:  # whose text the package would send to the client
            log_failure("a call over MCP", error)
            return failure(f"failed with {type(error).__name__}; the server's log has the cause")

    server = Server(config.node.name, on_list_tools=list_tools, on_call_tool=call_tool)
    server.middleware.clear()  # the package would trace each request, unasked
    return server


class Call:
    """One call of the tool. A paused run's id is its `request_state`, for any replica to take."""

    def __init__(self, handler: Handler, ctx: Context) -> None:
        assert isinstance(handler.front_end, Mcp)
        self.handler = handler
        self.key: str | None = None
        self.takes_forms = ctx.session.check_client_capability(_FORMS)
        self._front_end = handler.front_end
        self._ctx = ctx
        self._render = handler.front_end.renderer()
        self._count = itertools.count(1)

    async def outcome(self, params: types.CallToolRequestParams, tool: types.Tool) -> Outcome:
        handler, paused = self.handler, None
        if params.request_state is None:
            watch = await self.start(params.arguments or {}, tool)
        else:
            paused = await handler.runs.get_own(params.request_state, handler.owner)
            if not paused.questions:
                raise UnknownRun
            watch = Watch(handler.runs, paused.row.id)
        try:
            if paused is not None:
                await self._give(watch, paused, _answers(paused, params.input_responses or {}))
            while not (run := await watch.until_settled(self._report)).row.has_ended:
                if (outcome := await self._at_pause(watch, run)) is not None:
                    return outcome
        except BaseException as error:
            if not (isinstance(error, HTTPException | InvalidInput | GeneratorExit)):
                with anyio.move_on_after(STOP_SECONDS, shield=True), suppress(*REFUSALS):
                    await watch.leave()
                    await handler.runs.send(watch.run_id, Stop())
            raise
        return result_of(run.summary, tool.output_schema)

    async def start(self, arguments: Mapping[str, Any], tool: types.Tool) -> Watch:
        known = tool.input_schema["properties"]
        if unknown := arguments.keys() - {"task", *known}:
            raise InvalidInput(f"{min(unknown)[:100]!r} is no argument; give {', '.join(known)}")
        job = attrs.evolve(self._front_end.read(arguments), key=self.key)
        with anyio.CancelScope(shield=True):  # a run whose row exists must get its runner
            run_id, runner = await self.handler.begin(job)
        if runner is None:
            raise Conflict("this session has used the request's id before")
        return Watch(self.handler.runs, run_id, runner)

    async def _give(self, watch: Watch, run: StoredRun, verdicts: list[Answer]) -> None:
        with anyio.CancelScope(shield=True):  # an attempt that is reserved must get its runner
            watch.runner = await self.handler.give_attached(run, verdicts)

    async def _report(self, events: list[RunEvent]) -> None:
        for message in filter(None, map(self._render, events)):
            with anyio.fail_after(timings.write):  # or a client that reads nothing holds the run
                await self._ctx.session.report_progress(
                    next(self._count), None, fix_surrogates(message)
                )

    async def _at_pause(self, watch: Watch, run: StoredRun) -> Outcome | None:
        """Returns the call's outcome, unless the run goes on within this call."""
        waiting = [question for question, is_pending in run.questions if is_pending]
        allowed = [question for question in waiting if await self._may_answer(run, question)]
        if not waiting:  # it has its verdicts, which a poll is about to find
            await watch.until_resumed(run)
        elif denials := [
            Answer(q.call_id, None, Deny(NO_FORMS))
            for q in allowed
            if not (q.is_ask or self.takes_forms)
        ]:
            await self._give(watch, run, denials)
        elif not (allowed and self.takes_forms):
            return failure(
                f"The run {run.row.id} is paused, since this client may not or cannot answer what "
                "it asks. It goes on when somebody does, so do not make this call again.",
                *map(wording_of, waiting),
            )
        elif self._ctx.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            await self.elicit(watch, run, allowed[0])
        else:
            forms: Any = {question.call_id: form_of(question) for question in allowed}
            return types.InputRequiredResult(input_requests=forms, request_state=run.row.id)
        return None

    async def _may_answer(self, run: StoredRun, question: Question) -> bool:
        with suppress(HTTPException):
            await self.handler.require_right(run, question)
            return True
        return False

    async def elicit(self, watch: Watch, run: StoredRun, question: Question) -> None:
        """Ask while the call is open. This returns once the run has the verdict."""
        form, ctx = form_of(question).params, self._ctx
        assert isinstance(form, types.ElicitRequestFormParams)
        try:
            result = await ctx.session.elicit_form(
                form.message, form.requested_schema, ctx.request_id
            )
        except (MCPError, ValueError):
            result = types.ElicitResult(action="cancel")
        await self._give(watch, run, [answer_from(question, result)])


def _answers(run: StoredRun, responses: Mapping[str, object]) -> list[Answer]:
    given = ((question, responses.get(question.call_id)) for question, _ in run.questions)
    return [answer_from(q, result) for q, result in given if isinstance(result, types.ElicitResult)]
