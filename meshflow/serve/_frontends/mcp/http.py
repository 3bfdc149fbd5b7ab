"""MCP over streamable HTTP, with no session in any replica's memory.

The revisions before 2026-07-28 send a call's cancellation, and the answer to its question, as
requests of their own, which may reach any replica. The `mcp` package can take those only in the
process that has the session. So it runs without sessions here, and this module takes them to the
run service. A session's id is only a label, by which a cancellation finds its run.
"""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from meshflow._journal.encoding import digest
from meshflow._journal.rows import Question
from meshflow._runs.errors import Conflict, UnknownRun
from meshflow._runs.ids import keyed_run_id
from meshflow._runs.inputs import Stop
from meshflow._runs.log import to_line
from meshflow._runs.retries import Listing
from meshflow._runs.table import StoredRun
from meshflow._runs.watching import Watch
from meshflow.serve._config import Config
from meshflow.serve._frontends.conversation import approval_id, split_approval_id
from meshflow.serve._frontends.mcp.server import Call, Context, new_server
from meshflow.serve._frontends.mcp.tool import answer_from, form_of
from meshflow.serve._handler import Handler

SESSION = "mcp-session-id"
TAKES_FORMS = "-forms"
"""A session's id ends with this if its client has said that it can show a form."""

_EXCHANGE = "meshflow.mcp"


@asynccontextmanager
async def open_mcp(config: Config) -> AsyncIterator[McpOverHttp]:
    async def new_call(ctx: Context) -> Call:
        assert ctx.request is not None
        exchange: _Exchange = ctx.request.scope[_EXCHANGE]
        if ctx.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            return _CallInSession(exchange, ctx)
        return Call(exchange.handler, ctx)

    # The App has checked the body's size, and the request's host and origin.
    manager = StreamableHTTPSessionManager(
        new_server(config, new_call), stateless=True, max_request_body_size=2**62
    )
    async with manager.run():
        yield McpOverHttp(manager)


class McpOverHttp:
    def __init__(self, manager: StreamableHTTPSessionManager) -> None:
        self._manager = manager

    async def respond(self, handler: Handler, body: Any) -> Response:
        match body:
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                if (key := _key_of(handler, request_id)) is not None:
                    run_id = keyed_run_id(handler.config.node.name, handler.owner, key)
                    if await handler.runs.get(run_id) is None:  # its call may be on its way
                        await _cancellations(handler, key).add("cancelled")
                    with suppress(UnknownRun):
                        await handler.runs.send(run_id, Stop())
            case {"id": str(asked)} if "method" not in body and body.keys() & {"result", "error"}:
                await _give(handler, asked, body.get("result"))
            case _:
                return _Exchange(self._manager, handler, body)
        return Response(None, 202)


def _key_of(handler: Handler, request_id: object) -> str | None:
    session = handler.request.headers.get(SESSION, "").strip()
    return f"mcp {digest([session, str(request_id)])}" if session else None


def _cancellations(handler: Handler, key: str) -> Listing:
    return Listing.under(handler.runs.replica.logs, handler.owner, key)


async def _give(handler: Handler, asked: str, given: object) -> None:
    """Whatever is not a form's result, such as the client's own error, denies the call."""
    run_id, call_id = split_approval_id(asked)
    run = await handler.runs.get_own(run_id, handler.owner)
    try:
        result = types.ElicitResult.model_validate(given)
    except ValueError:
        result = types.ElicitResult(action="cancel")
    questions = (question for question, _ in run.questions if question.call_id == call_id)
    await handler.give(run, [answer_from(question, result) for question in questions])


class _Exchange(Response):
    """Has the package answer a request whose body the App has read already."""

    def __init__(self, manager: StreamableHTTPSessionManager, handler: Handler, body: Any) -> None:
        super().__init__()
        self.handler = handler
        self._manager = manager
        self._body = body
        self._sending = anyio.Lock()
        self._begun = anyio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": to_line(self._body).encode()}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        self._send = send
        await self._manager.handle_request({**scope, _EXCHANGE: self}, receive_again, self._pass_on)

    async def _pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start" and (session := self._new_session()):
            headers = [*message.get("headers", ()), (SESSION.encode(), session.encode())]
            message = {**message, "headers": headers}
        async with self._sending:
            await self._send(message)
        self._begun.set()

    def _new_session(self) -> str:
        match self._body:
            case {"method": "initialize", "params": {"capabilities": dict(declared)}}:
                modes = declared.get("elicitation")
                has_forms = isinstance(modes, dict) and ("form" in modes or "url" not in modes)
                return secrets.token_hex(16) + TAKES_FORMS * has_forms
        return ""

    async def ask(self, request: dict[str, Any]) -> None:
        """Send a request of the server's own, among the events of this response."""
        await self._begun.wait()
        event = f"event: message\r\ndata: {to_line({'jsonrpc': '2.0', **request})}\r\n\r\n"
        await self._pass_on(
            {"type": "http.response.body", "body": event.encode(), "more_body": True}
        )


class _CallInSession(Call):
    def __init__(self, exchange: _Exchange, ctx: Context) -> None:
        super().__init__(handler := exchange.handler, ctx)
        self.key = _key_of(handler, ctx.request_id)
        self.takes_forms = handler.request.headers.get(SESSION, "").strip().endswith(TAKES_FORMS)
        self._exchange = exchange

    async def start(self, arguments: Mapping[str, Any], tool: types.Tool) -> Watch:
        if self.key is not None and await _cancellations(self.handler, self.key).items():
            raise Conflict("the call has been cancelled")
        return await super().start(arguments, tool)

    async def elicit(self, watch: Watch, run: StoredRun, question: Question) -> None:
        form = form_of(question).model_dump(mode="json", by_alias=True, exclude_none=True)
        await self._exchange.ask({"id": approval_id(run.row.id, question.call_id), **form})
        await watch.until_resumed(run)
