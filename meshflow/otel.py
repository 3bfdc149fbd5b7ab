"""OpenTelemetry spans in the GenAI conventions. This needs the `otel` extra."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from meshflow._data.errors import describe, leaves
from meshflow._data.files import summary
from meshflow._data.messages import Message
from meshflow._data.usage import Usage
from meshflow._engine.call import Call
from meshflow._engine.run import Run
from meshflow._steps.account import RequestAccount
from meshflow._steps.pending_call import PendingCall
from meshflow._util import checks, tracing
from meshflow._util.extras import needing_extra
from meshflow.models._base import Reply

with needing_extra("otel"):
    from opentelemetry import trace
    from opentelemetry.trace import Span, SpanKind, StatusCode

__all__ = ["instrument", "uninstrument"]

Attributes = dict[str, str | int]


def instrument(
    tracer_provider: trace.TracerProvider | None = None, *, capture_content: bool = False
) -> None:
    """Trace all runs from now on, through `tracer_provider` or else the global one.

    With `capture_content`, spans hold prompts, replies, tool data and the messages of errors.
    The spans of whatever `Middleware.model` runs itself never hold content, since a guard shows its
    judge text that it may refuse.
    """
    checks.flags(capture_content=capture_content)
    tracing.tracer = _Tracer(trace.get_tracer("meshflow", None, tracer_provider), capture_content)


def uninstrument() -> None:
    """Start no more spans. Those that are open still end."""
    tracing.tracer = tracing.Tracer()


class _Tracer(tracing.Tracer):
    def __init__(self, tracer: trace.Tracer, capture_content: bool) -> None:
        self._tracer = tracer
        self._capture_content = capture_content

    @property
    def _capture(self) -> bool:
        return self._capture_content and not tracing.in_middleware.get()

    @contextmanager
    def run(self, run: Run, /) -> Iterator[None]:
        with self._span("invoke_workflow", "workflow.name", run.name) as span:
            try:
                yield
            finally:
                _count(span, run.usage, "meshflow.usage")
                span.set_attribute("meshflow.status", run.result.status if run.result else "")
                if run.ending.fatal_error is not None:
                    self._fail(span, run.ending.fatal_error)

    @contextmanager
    def node(self, call: Call, /) -> Iterator[None]:
        with self._span("invoke_agent", "agent.name", call.name) as span:
            try:
                yield
            finally:
                _count(span, call.usage, "meshflow.usage")

    @contextmanager
    def request(self, account: RequestAccount, /) -> Iterator[None]:
        billing, request = account.billing, account.request
        # Samplers see only what a span has at its start.
        known: Attributes = {
            "gen_ai.provider.name": billing.provider,
            "gen_ai.request.stream": True,
            "gen_ai.output.type": "text" if request.output_schema is None else "json",
        }
        if billing.server is not None:
            known["server.address"], known["server.port"] = billing.server
        with self._span("chat", "request.model", billing.name, known, SpanKind.CLIENT) as span:
            if self._capture:
                messages = [_message(each) for each in request.messages]
                span.set_attribute("gen_ai.input.messages", json.dumps(messages))
            try:
                yield
            finally:
                _count(span, account.usage, "gen_ai.usage")
                if (reply := account.reply) is not None:
                    span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
                if self._capture:
                    span.set_attribute("gen_ai.output.messages", json.dumps([_output(account)]))

    @contextmanager
    def tool(self, call: PendingCall, agent: str, /) -> Iterator[None]:
        # A name that no tool has is the model's own text.
        name = call.request.name if call.tool is not None or self._capture else "unknown"
        known: Attributes = {
            "gen_ai.agent.name": agent,
            "gen_ai.tool.call.id": call.request.id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", "tool.name", name, known) as span:
            try:
                yield
            finally:
                if self._capture:
                    span.set_attribute("gen_ai.tool.call.arguments", call.request.arguments)
                    span.set_attribute("gen_ai.tool.call.result", call.result.content)

    @contextmanager
    def _span(
        self,
        operation: str,
        key: str,
        name: str,
        known: Attributes | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            f"{operation} {name}",
            kind=kind,
            attributes={"gen_ai.operation.name": operation, f"gen_ai.{key}": name, **(known or {})},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                self._fail(span, error)
                raise
            except BaseException:
                span.set_attribute("meshflow.status", "cancelled")
                raise

    def _fail(self, span: Span, error: Exception) -> None:
        span.set_attribute("error.type", type(next(leaves(error))).__name__)
        span.set_status(StatusCode.ERROR, describe(error) if self._capture else None)


def _count(span: Span, usage: Usage, prefix: str) -> None:
    """Only requests use the GenAI names, so that a sum over spans counts each token once."""
    span.set_attribute(f"{prefix}.input_tokens", usage.input_tokens)
    span.set_attribute(f"{prefix}.output_tokens", usage.output_tokens)
    span.set_attribute(f"{prefix}.cache_read.input_tokens", usage.cached_tokens)
    span.set_attribute(f"{prefix}.cache_write.input_tokens", usage.cache_write_tokens)
    if usage.searches:
        span.set_attribute("meshflow.usage.searches", usage.searches)
    span.set_attribute("meshflow.usage.estimated", usage.estimated)
    if usage.cost_usd is not None:
        span.set_attribute("meshflow.usage.cost_usd", usage.cost_usd)


def _output(account: RequestAccount) -> dict[str, Any]:
    reply = account.reply or Reply(finish_reason="error")
    message = Message("assistant", account.shown_text, tool_calls=reply.tool_calls)
    reason = "tool_call" if reply.finish_reason == "tool_calls" else reply.finish_reason
    return _message(message) | {"finish_reason": reason}


def _message(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if message.role == "tool":
        parts.append(
            {"type": "tool_call_response", "id": message.call_id, "response": message.content}
        )
    elif message.content:
        parts.append({"type": "text", "content": message.content})
    parts += ({"type": "attachment", **summary(file)} for file in message.files)
    parts += (
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    )
    return {"role": message.role, "parts": parts}
