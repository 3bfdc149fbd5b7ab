"""Has the loop of an ordinary agent work a remote task, in the place of a model and its tools.

Whatever is sent is a tool call, since it has effects. Whatever comes back is a reply:

    reply 1   calls `send_task`, whose result has the task's id
    reply 2   is the task's text. If the task asks something, it calls `send_answer`
    reply 3   is the task's text again, with what has been added, and so on

So the journal, notes, middleware, messages and recordings treat it as they do any agent.
"""

from __future__ import annotations

import itertools
import json
import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import anyio

from meshflow._data.errors import NobodyToAsk
from meshflow._data.marks import WITHHELD, with_shown
from meshflow._data.messages import Message, ToolCall, ToolSpec, call_ids
from meshflow._engine.recorder import SENT, SENT_ENDED
from meshflow._nodes.middleware import citation_guards
from meshflow._nodes.remote.client import Client, Failure
from meshflow._nodes.remote.following import follow, look_up, read_event, retried
from meshflow._nodes.remote.parts import Parts, answer_parts, as_shown, question_of, task_parts
from meshflow._nodes.remote.task import ENDED, RemoteTask, words_of
from meshflow._nodes.remote.wire import Event, Part, Said
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.settings import NodeContext
from meshflow._util.host import current_loop
from meshflow._util.task_group import with_background_task
from meshflow._util.timings import timings
from meshflow.models._base import Emit, Reply, Request
from meshflow.tools._base import CallSite, Tool

logger = logging.getLogger("meshflow.remote")

Outcome = dict[str, Any]
"""A call's result: a `task_id`, a lone `message`, a delivered `answer`, or why it was `refused`."""

SEND_TASK, SEND_ANSWER, FOLLOW_TASK = "send_task", "send_answer", "follow_task"

_ENDINGS = {
    "failed": "its task has failed",
    "rejected": "it has rejected the task",
    "canceled": "its task was cancelled, and may have had some effect",
    "auth_required": "its task needs authentication, which only `headers` can give",
}
_UNKNOWN_TASK = (
    "an earlier attempt may have given it the task, but did not save that task's id; "
    "it is not sent again, lest it act twice"
)


class Relay:
    """Serves one call of a remote agent. Leaving its block cancels a task that has not ended."""

    def __init__(self, ctx: NodeContext, client: Client) -> None:
        self.opening = (*map(as_shown, ctx.history), ctx.messages[0])
        self.tools = (
            _tool(SEND_TASK, self._send_task),
            _tool(SEND_ANSWER, self._send_answer),
            _tool(FOLLOW_TASK, self._follow_task, may_act=False, idempotent=True),
        )
        self._ctx = ctx
        self._client = client
        sent = ctx.recorder.get(SENT) or {"calls": ()}
        self._outcomes: dict[str, Outcome] = dict(sent["calls"])
        """They are saved apart from the calls' results, which middleware may change."""
        self._tasks = {} if ctx.run_recorder.is_seeded else saved_tasks(sent)
        """By the ids of the calls that have sent them."""
        self._cancellable = next(reversed(self._tasks.values()), None)
        self._parts: Parts | None = None
        """The next task, as the middleware has passed it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        if exc_type is GeneratorExit:
            return
        ctx, task = self._ctx, self._cancellable
        is_open = ctx.recorder.get(SENT_ENDED) is None
        try:
            if is_open and task is not None and not (exc_type and ctx.is_handed_on):
                if exc_type and task.id and task.state not in ENDED:
                    await current_loop().undisturbed(partial(cancel, self._client, task))
                if task.id:
                    ctx.recorder.put(SENT_ENDED, {})
        finally:
            await self._client.close()

    # What has been sent

    def _outcome(self, result: Message) -> Outcome:
        """A call that a fork has taken from its recording has only its result."""
        with suppress(ValueError):
            found = self._outcomes.get(result.call_id) or json.loads(result.content)
            return found if isinstance(found, dict) else {}
        return {}

    def _save(self, call: ToolCall, outcome: Outcome) -> Outcome:
        self._outcomes[call.id] = outcome
        self._ctx.recorder.put(SENT, {"calls": list(map(list, self._outcomes.items()))})
        return outcome

    def _sendings(self) -> list[tuple[int, Message, bool]]:
        """Returns each result of `send_task`, with its position and whether it began a task."""
        return [
            (position, result, bool(self._outcome(result).keys() & {"task_id", "message"}))
            for position, (reply, result) in enumerate(itertools.pairwise(self._ctx.messages), 1)
            if any(call.name == SEND_TASK for call in reply.tool_calls)
        ]

    def _latest_task(self) -> RemoteTask:
        _, result, has_begun = self._sendings()[-1]
        if not has_begun:
            raise Failure(_UNKNOWN_TASK)
        return self._tasks.setdefault(result.call_id, _task_in(self._outcome(result)))

    def _unsent(self) -> int:
        """Returns how many of the user's messages, the task included, no task has had."""
        since = max((position for position, _, began in self._sendings() if began), default=0)
        return sum(each.role == "user" for each in self._ctx.messages[since:])

    def _compose(self, conversation: Sequence[Message]) -> tuple[str, Parts]:
        """The remote agent is told nothing of the calls that never reached it."""
        unsent = {result.call_id for _, result, began in self._sendings() if not began}
        told = [each for each in conversation if unsent.isdisjoint(call_ids([each]))]
        return task_parts(told, self._unsent())

    # Replies

    async def write(self, calls: Sequence[PendingCall], request: Request, emit: Emit) -> Reply:
        """Implements `Write`."""
        ctx, client = self._ctx, self._client
        try:
            if not calls or (task := self._open_task(calls[0])) is None:
                await retried(client.read_card)
                return self._next_task(request.messages)
            if not await ctx.recorder.unless_suspended(partial(follow, client, task, emit)):
                return Reply(tool_calls=[ToolCall(FOLLOW_TASK, {"task_id": task.id})])
        except Failure as failure:
            raise client.error(failure) from None
        if task.state == "input_required":
            question = {"task_id": task.id, **question_of(task.status)}
            if problem := self._outcome(calls[0].result).get("refused"):
                question["problem"] = problem
            return Reply(tool_calls=[ToolCall(SEND_ANSWER, question)])
        if task.state != "completed":
            said = self._quotable(words_of(task.status))
            raise client.error(": ".join(filter(None, [_ENDINGS[task.state], said])))
        if self._unsent():
            task.show_from_start()
            answer = Message("assistant", task.news() or "", ctx.name)
            return self._next_task([*request.messages, answer])
        return Reply(finish_reason=task.finish_reason)

    def _open_task(self, last: PendingCall) -> RemoteTask | None:
        """Returns the task to follow after the call `last`, or `None` if one is to be sent."""
        result, outcome = last.result, self._outcome(last.result)
        replies = [each for each in self._ctx.messages if each.role == "assistant"]
        if not replies[-1].tool_calls:  # a message has come since its answer
            return None
        if last.request.name == SEND_TASK and "refused" in outcome:
            if self._parts is not None:  # an earlier attempt's refusal is worth another try
                raise Failure(outcome["refused"])
            return None
        if last.request.name == SEND_TASK and result.failed and last.cause == "withdrawn":
            return None
        if result.failed and last.cause in ("error", "denied"):
            raise Failure(f"the call of {last.request.name} has failed: {result.content}")
        task = self._latest_task()
        if "answer" in outcome and last.recorder.has_result:
            task.expect_progress(last.request.args.get("message_id"))
        return task

    def _next_task(self, conversation: Sequence[Message]) -> Reply:
        """Readers do not get the task, which may be a prompt of the server's own."""
        text, self._parts = self._compose(conversation)
        return Reply(tool_calls=[with_shown(ToolCall(SEND_TASK, {"task": text}), arguments="{}")])

    def _quotable(self, words: str) -> str:
        """No guard checks an error, so under one an error has none of the agent's own words."""
        settings = self._ctx.settings
        middleware: tuple[Any, ...] = (*settings.middleware, *settings.guards_above)
        return WITHHELD if words and citation_guards(middleware) else words

    # Tools

    async def _send_task(self, call: ToolCall, site: CallSite) -> Outcome:
        ctx, parts = self._ctx, self._parts
        if call.id in self._tasks:  # middleware has proceeded again
            if call.id not in self._outcomes:
                raise self._client.error(_UNKNOWN_TASK)
            return self._outcomes[call.id]
        if parts is None:  # an earlier attempt wrote the call
            conversation = [*self.opening, *ctx.messages[1:-1]]
            if len(conversation) == 1 and not ctx.files:
                parts = [{"text": call.args["task"]}]
            elif ctx.settings.middleware:  # which has yet to see what would be sent
                return self._save(call, {"refused": "the run was resumed before this was sent"})
            else:
                _, parts = self._compose(conversation)
        task = self._cancellable = self._tasks[call.id] = RemoteTask()
        ctx.recorder.delete(SENT_ENDED)
        if (refusal := await self._send(task, {"parts": parts})) is not None:
            del self._tasks[call.id]
            return self._save(call, refusal)
        self._parts = None
        if not task.id:
            return self._save(call, {"message": words_of(task.status)})
        return self._save(call, {"task_id": task.id, "context_id": task.context_id})

    async def _send_answer(self, call: ToolCall, site: CallSite) -> Outcome:
        ctx, client, asker = self._ctx, self._client, site.asker
        question = {k: v for k, v in call.args.items() if k not in ("task_id", "message_id")}
        if "answer" in self._outcomes.get(call.id, ()):  # middleware has proceeded again
            return self._outcomes[call.id]
        if asker is None or not asker.can_ask(can_park=True):
            lack = "cannot pause here" if ctx.recorder.is_durable else "has no journal="
            asked = client.safe(self._quotable(question["question"]))
            need = f"{ctx.name} has a question"
            raise NobodyToAsk(f"{ctx.name} asks {asked!r}, but the run {lack}", need)
        try:
            # A resume needs the task's text so far. If the server is away, no answer is used up.
            if (task := self._latest_task()).is_at_work:
                await retried(partial(look_up, client, task))
        except Failure as failure:
            raise client.error(failure) from None
        now = question_of(task.status)
        if task.state != "input_required" or any(
            now.get(key) != question.get(key) for key in ("question", "data")
        ):
            return {"unanswered": "the task has gone on without this answer"}
        answer = await asker.ask(question, {})
        message: dict[str, Any] = {"taskId": task.id, "parts": answer_parts(answer)}
        if asked_by := task.status.message_id:
            message["metadata"] = {"inReplyTo": asked_by}
        task.expect_progress(asked_by)
        if (refusal := await self._send(task, message)) is not None:
            task.expect_progress(asked_by, snapshots=0)
        return self._save(call, refusal or {"answer": answer})

    async def _follow_task(self, call: ToolCall, site: CallSite) -> str:
        return "the remote agent has replaced its text"

    async def _send(self, task: RemoteTask, message: dict[str, Any]) -> Outcome | None:
        """Returns an outcome if the server may lack the message. Otherwise `task` has one event."""
        client, is_new = self._client, not task.id
        message |= {"role": "ROLE_USER", "messageId": str(uuid.uuid4())}
        message |= {"contextId": task.context_id} if task.context_id else {}
        try:
            await retried(partial(self._first_event, task, message), has_effects=True)
        except Failure as failure:
            await client.close()
            if not (failure.is_refusal or (failure.is_passing and not is_new)):
                raise client.error(failure) from None
            return {"refused": client.safe(failure)}
        return None

    async def _first_event(self, task: RemoteTask, message: dict[str, Any]) -> None:
        """A stop waits a little for this, since it has the id by which to cancel a new task."""
        client, scope = self._client, anyio.CancelScope(shield=not task.id)

        async def limit_shield() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                scope.deadline = anyio.current_time() + timings.remote_stop

        async def send() -> None:
            with scope:
                await client.send(message)
                with anyio.move_on_after(timings.remote_stall):
                    if not await read_event(client, task):
                        raise Failure("its response has ended before its first event")
                    return
                raise Failure(f"it has not begun the task within {timings.remote_stall:g} s")
            logger.warning("%s", client.error("a task may go on, since its id came too late"))
            await anyio.sleep_forever()  # which is cancelled at once

        await with_background_task(limit_shield, send)


async def cancel(client: Client, task: RemoteTask) -> None:
    cause: object = "it did not answer in time"
    with anyio.move_on_after(timings.remote_stop):
        try:
            return await retried(partial(client.cancel, task.id), tries=2)
        except Failure as failure:
            cause = failure
        with suppress(Failure):  # it may have ended just before
            await look_up(client, task)
    if task.state not in ENDED:
        logger.warning("%s", client.error(f"its task {task.id} may go on: {cause}"))
    return None


def saved_tasks(sent: Mapping[str, Any]) -> dict[str, RemoteTask]:
    """Returns those that a `SENT` entry tells of, in order, by the ids of their calls."""
    return {call: _task_in(outcome) for call, outcome in sent["calls"] if "task_id" in outcome}


def _tool(
    name: str, act: Callable[[ToolCall, CallSite], Awaitable[object]], **settings: Any
) -> Tool:
    return Tool(ToolSpec(name, "", {"type": "object"}), lambda c: partial(act, c), **settings)


def _task_in(outcome: Outcome) -> RemoteTask:
    task = RemoteTask(str(outcome.get("task_id", "")), str(outcome.get("context_id", "")))
    if not task.id:
        task.update(Event(message=Said(parts=[Part(text=str(outcome.get("message")))])))
    return task
