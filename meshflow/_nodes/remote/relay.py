"""Has the loop of an ordinary agent work a remote task, in the place of a model and its tools.

Whatever is sent is a tool call, since it has effects. Whatever comes back is a reply:

    reply 1   calls `send_task`, whose result has the task's id
    reply 2   is the task's text. If the task asks something, it calls `send_answer`
    reply 3   goes on with the task's text, and so on

So the journal, notes, middleware, messages and recordings treat it as they do any agent.
"""

from __future__ import annotations

import itertools
import json
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import anyio

from meshflow._data.errors import MeshflowError, NobodyToAsk
from meshflow._data.messages import Message, ToolCall, ToolSpec, call_ids
from meshflow._nodes.remote.client import Client, Failure
from meshflow._nodes.remote.parts import Parts, answer_parts, question_of, task_parts
from meshflow._nodes.remote.task import ENDED, WAITING, RemoteTask, words_of
from meshflow._nodes.remote.wire import Event, Part, Said
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext
from meshflow._util.host import current_loop
from meshflow._util.task_group import with_background_task
from meshflow._util.timings import timings
from meshflow.models._base import Emit, Reply, Request
from meshflow.tools._base import CallSite, Tool

logger = logging.getLogger("meshflow.remote")

SEND_TASK, SEND_ANSWER, FOLLOW_TASK = "send_task", "send_answer", "follow_task"
MAX_FAILURES = 5
"""A task is read again after this many requests in a row have failed in a way that may pass."""
LONGEST_WAIT = 4


class Relay:
    """Serves one call of a remote agent. Leaving its block cancels a task that has not ended."""

    def __init__(self, ctx: NodeContext, client: Client) -> None:
        self.tools = (
            _tool(SEND_TASK, self._send_task),
            _tool(SEND_ANSWER, self._send_answer),
            _tool(FOLLOW_TASK, self._follow_task, may_act=False, idempotent=True),
        )
        self._ctx = ctx
        self._client = client
        self._task: RemoteTask | None = None
        """The task that this attempt has sent or followed last."""
        self._may_cancel = not ctx.run_recorder.asks_always  # a fork's may be another run's
        self._parts: Parts | None = None
        """The next task, as the middleware has passed it."""
        self._sent_at = 0
        """The node had this many messages when it began `_task`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        if exc_type is GeneratorExit:
            return
        task, is_ours = self._task, self._may_cancel and not self._ctx.is_handed_on
        try:
            if is_ours and task is not None and task.id and task.state not in ENDED:
                await current_loop().undisturbed(partial(self._cancel, task))
        finally:
            await self._client.close()

    async def _cancel(self, task: RemoteTask) -> None:
        cause: object = "it did not answer in time"
        with anyio.move_on_after(timings.remote_stop):
            try:
                return await self._retried(partial(self._client.cancel, task.id), tries=2)
            except Failure as failure:
                cause = failure
            with suppress(Failure, ValueError):  # it may have ended just before
                task.update(await self._client.get(task.id))
        if task.state not in ENDED:
            logger.warning("%s", self._client.error(f"its task {task.id} may go on: {cause}"))
        return None

    # Replies

    async def write(self, calls: Sequence[PendingCall], request: Request, emit: Emit) -> Reply:
        """Implements `Write`."""
        try:
            if (task := self._open_task(calls[0] if calls else None)) is None:
                await self._retried(self._client.read_card, tries=3)
                return self._next_task(request.messages)
            if not await self._follow(task, emit):
                return Reply(tool_calls=[ToolCall(FOLLOW_TASK, {"task_id": task.id})])
        except Failure as failure:
            raise self._client.error(failure) from None
        if task.state == "input_required":
            question = {"task_id": task.id, **question_of(task.status)}
            if problem := _json(calls[0].result).get("refused"):
                question["problem"] = problem
            return Reply(tool_calls=[ToolCall(SEND_ANSWER, question)])
        if task.state != "completed":
            said = ": ".join(filter(None, [_ENDINGS[task.state], words_of(task.status)]))
            raise self._client.error(said)
        if self._unsent():
            task.show_from_start()
            answer = Message("assistant", task.news() or "", self._ctx.name)
            return self._next_task([*request.messages, answer])
        return Reply(finish_reason=task.finish_reason)

    def _open_task(self, last: PendingCall | None) -> RemoteTask | None:
        """Returns the task to follow after the call `last`, or `None` if one is to be sent."""
        if last is None:
            return None
        is_sending, result = last.request.name == SEND_TASK, last.result
        if is_sending and result.failed and last.cause == "withdrawn":
            return None
        if is_sending and (refusal := _json(result).get("refused")) is not None:
            if self._parts is not None:  # an earlier attempt's refusal is worth another try
                raise Failure(refusal)
            return None
        if result.failed and last.cause in ("error", "denied"):
            raise Failure(f"the call of {last.request.name} has failed: {result.content}")
        position, sent = self._last_sent()
        if self._task is None or self._sent_at != position:
            self._task, self._sent_at = _task_in(sent), position
        return self._task

    def _last_sent(self) -> tuple[int, Message]:
        """Returns the result of the latest `send_task`, and its position among the messages."""
        messages = self._ctx.messages
        position = max(n for n, each in enumerate(messages) if _sends_task(each)) + 1
        return position, messages[position]

    def _compose(self, conversation: Sequence[Message]) -> tuple[str, Parts]:
        """The remote agent is told nothing of the calls that never reached it."""
        unsent = {
            result.call_id
            for reply, result in itertools.pairwise(self._ctx.messages)
            if _sends_task(reply) and not _began(result)
        }
        told = [each for each in conversation if unsent.isdisjoint(call_ids([each]))]
        return task_parts(told, self._unsent())

    def _unsent(self) -> int:
        """Returns how many of the user's messages, the task included, no task has had."""
        messages = self._ctx.messages
        sent = (
            n for n, m in enumerate(messages[:-1]) if _sends_task(m) and _began(messages[n + 1])
        )
        return sum(each.role == "user" for each in messages[max(sent, default=0) :])

    def _next_task(self, conversation: Sequence[Message]) -> Reply:
        text, self._parts = self._compose(conversation)
        return Reply(tool_calls=[ToolCall(SEND_TASK, {"task": text})])

    async def _follow(self, task: RemoteTask, emit: Emit) -> bool:
        """Send the task's text until it waits or ends. Returns false if the reply ends first."""
        task.show_from_start()
        failures = quiet = 0
        changes, since = task.changes, anyio.current_time()
        while True:
            if not await self._show(task, emit):
                return False
            if not task.is_at_work:
                return True
            if task.changes != changes:
                changes, since, failures, quiet = task.changes, anyio.current_time(), 0, 1
            try:
                with anyio.move_on_after(since + timings.remote_stall - anyio.current_time()):
                    if not await self._read(task):
                        await anyio.sleep(_wait(quiet))
                        quiet += 1
                        await self._look_up(task)
                        failures = 0
                    continue
            except Failure as failure:
                await self._client.close()
                if not failure.is_passing or (failures := failures + 1) > MAX_FAILURES:
                    raise
                continue
            raise Failure(f"its task has had no news for {timings.remote_stall:g} s")

    async def _show(self, task: RemoteTask, emit: Emit) -> bool:
        for report in task.reports():
            await emit.reasoning(report + "\n")
        if (text := task.news()) is None:
            try:
                await emit.reset(rewritten := MeshflowError("the remote agent has begun again"))
            except MeshflowError as error:
                if error is not rewritten:
                    raise
                return False  # its reader cannot take text back, so the rest is another reply
            task.show_from_start()
            text = task.news()
        if text:
            await emit(text)
        return True

    async def _read(self, task: RemoteTask) -> bool:
        """Returns whether the open response had another event."""
        if (event := await self._client.next_event()) is not None:
            _update(task, event)
        return event is not None

    async def _look_up(self, task: RemoteTask) -> None:
        _update(task, await self._client.get(task.id))
        if task.is_at_work and self._client.streams:
            try:
                await self._client.subscribe(task.id)
                await self._read(task)
            except Failure as failure:  # it has ended meanwhile, or can only be polled
                if not failure.is_refusal:
                    raise

    async def _retried(self, request: Callable[[], Awaitable[None]], *, tries: int) -> None:
        for number in range(1, tries):
            try:
                return await request()
            except Failure as failure:
                if not failure.is_passing:
                    raise
            await anyio.sleep(_wait(number))
        return await request()

    # Tools

    async def _send_task(self, call: ToolCall, site: CallSite) -> object:
        ctx, parts, task = self._ctx, self._parts, self._task
        if task and self._sent_at == len(ctx.messages) and (task.id or not task.is_at_work):
            return _as_result(task)  # middleware has proceeded again
        if parts is None:  # an earlier attempt wrote the call
            conversation = [*ctx.history, *ctx.messages[:-1]]
            if len(conversation) == 1 and not ctx.files:
                parts = [{"text": call.args["task"]}]
            elif ctx.settings.middleware:  # which has yet to see what would be sent
                return {"refused": "the run was resumed before this was sent"}
            else:
                _, parts = self._compose(conversation)
        task = self._task = RemoteTask()
        self._sent_at, self._may_cancel = len(ctx.messages), True
        if (refusal := await self._send(task, {"parts": parts})) is not None:
            return refusal
        self._parts = None
        return _as_result(task)

    async def _send_answer(self, call: ToolCall, site: CallSite) -> object:
        ctx, asker, question = self._ctx, site.asker, dict(call.args)
        task_id, asked_by = question.pop("task_id"), question.pop("message_id", "")
        if self._task is None:
            position, sent = self._last_sent()
            self._task, self._sent_at = _task_in(sent), position
        if asker is None or not asker.can_ask(can_park=True):
            lack = "cannot pause here" if ctx.recorder.is_durable else "has no journal="
            asked = self._client.safe(question["question"])
            need = f"{ctx.name} has a question"
            raise NobodyToAsk(f"{ctx.name} asks {asked!r}, but the run {lack}", need)
        try:
            await self._retried(self._client.read_card, tries=3)  # so that no answer is used up
        except Failure as failure:
            raise self._client.error(failure) from None
        answer = await asker.ask(question, {})
        message = {"taskId": task_id, "parts": answer_parts(answer)}
        message |= {"metadata": {"inReplyTo": asked_by}} if asked_by else {}
        self._task.state = "working"
        return await self._send(self._task, message) or {"answer": answer}

    async def _follow_task(self, call: ToolCall, site: CallSite) -> object:
        return "the remote agent has replaced its text"

    async def _send(self, task: RemoteTask, message: dict[str, Any]) -> dict[str, str] | None:
        """Returns the call's result if the server has refused. Otherwise `task` has one event."""
        client, scope, is_new = self._client, anyio.CancelScope(shield=True), not task.id
        message |= {"role": "ROLE_USER", "messageId": str(uuid.uuid4())}
        message |= {"contextId": task.context_id} if task.context_id else {}

        async def limit_shield() -> None:
            """Only the first event has the id by which a stop can cancel a new task."""
            try:
                await anyio.sleep_forever()
            finally:
                scope.deadline = anyio.current_time() + timings.remote_stop * is_new

        async def first_event() -> None:
            with scope:
                await client.send(message)
                with anyio.move_on_after(timings.remote_stall):
                    if not await self._read(task):
                        raise Failure("its response has ended before its first event")
                    return
                raise Failure(f"it has not begun the task within {timings.remote_stall:g} s")
            await anyio.sleep_forever()  # which is cancelled at once

        try:
            await with_background_task(limit_shield, first_event)
        except Failure as failure:
            await client.close()
            if failure.is_refusal:
                return {"refused": client.safe(failure)}
            if is_new or not failure.is_passing:
                raise client.error(failure) from None
        if not is_new and task.state in WAITING:  # some servers begin with the task as it was
            task.state = "working"
        return None


_ENDINGS = {
    "failed": "its task has failed",
    "rejected": "it has rejected the task",
    "canceled": "its task was cancelled, and may have had some effect",
    "auth_required": "its task needs authentication, which only `headers` can give",
}


def _tool(
    name: str, act: Callable[[ToolCall, CallSite], Awaitable[object]], **settings: Any
) -> Tool:
    return Tool(ToolSpec(name, "", {"type": "object"}), lambda c: partial(act, c), **settings)


def _wait(number: int) -> float:
    return float(number and min(timings.remote_retry * 2 ** min(number - 1, 20), LONGEST_WAIT))


def _update(task: RemoteTask, event: Event) -> None:
    try:
        task.update(event)
    except (ValueError, RecursionError) as error:
        raise Failure(f"its response cannot be used: {error}") from None


def _sends_task(message: Message) -> bool:
    return any(call.name == SEND_TASK for call in message.tool_calls)


def _began(result: Message) -> bool:
    return not result.failed and "refused" not in _json(result)


def _json(result: Message) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(data := json.loads(result.content), dict):
            return data
    return {}


def _as_result(task: RemoteTask) -> dict[str, str]:
    if not task.id:
        return {"message": words_of(task.status)}
    return {"task_id": task.id, "context_id": task.context_id}


def _task_in(result: Message) -> RemoteTask:
    """Returns the task that an earlier attempt has sent, from the result of that call."""
    match _json(result):
        case {"task_id": str(task_id), "context_id": str(context_id)}:
            return RemoteTask(task_id, context_id)
        case {"message": str(text)}:
            (task := RemoteTask()).update(Event(message=Said(parts=[Part(text=text)])))
            return task
    raise Failure(
        "an earlier attempt may have given it the task, but did not save that task's id; "
        "it is not sent again, lest it act twice"
    )
