"""What a flow's function and the code around an agent see of the run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NoReturn, TypeVar, cast

from meshflow._data.files import File
from meshflow._data.marks import mark_of
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._nodes.child_runs import ChildRuns
from meshflow._nodes.node import Node
from meshflow._steps.listener import Listener
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.tools._context import Deps

T = TypeVar("T")


class FlowContext(Generic[Deps]):
    """What a flow's function is given. It is valid until that function returns.

    Attributes:
        deps: The `deps` that the caller gave to the run.
        history: The conversation that nodes see unless `run` is given another.
        files: Those that came with the task, which nodes get unless `run` is given others.
    """

    def __init__(self, ctx: NodeContext, children: ChildRuns) -> None:
        self._ctx = ctx
        self._children = children

    @property
    def deps(self) -> Deps:
        return cast(Deps, self._ctx.settings.deps)

    @property
    def history(self) -> tuple[Message, ...]:
        return self._ctx.history

    @property
    def files(self) -> tuple[File, ...]:
        return self._ctx.files

    async def run(
        self,
        node: Node[T],
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None = None,
        files: Iterable[File] | None = None,
        quiet: bool = False,
        check: bool = True,
        key: str | int | None = None,
    ) -> Result[T]:
        """Run `node` as a part of this run. Cancelling the call stops just that node.

        With `quiet`, its usage counts but it sends no chunks. Without `check`, a failure is
        returned instead of raised. For a Crew, `task` may be a dict of its inputs.

        With a journal, a call from any task but the flow's own needs a `key`, which is unique in
        this flow and the same in every attempt. So do `step` and `ask`.
        """
        files = self.files if files is None else files
        return await self._children.run(
            node, task, history=history, files=files, quiet=quiet, check=check, key=key
        )

    async def step(self, fn: Callable[..., Any], *args: Any, key: str | int | None = None) -> Any:
        """Call `fn(*args)`, plain or async, unless the journal has what it returned before.

        With a journal, that comes back as JSON data, in the first attempt too. A step that was
        interrupted runs again.
        """
        return await self._children.step(fn, args, key)

    async def ask(self, question: object, key: str | int | None = None) -> Any:
        """Wait, and let the run pause, until `Journal.answer` gives the JSON that this returns.

        It is pending as a call of `ask`, whose one argument is `question`. It needs a journal.
        """
        return await self._children.ask(question, key)

    async def publish(self, state: object) -> None:
        """Send a `state` chunk that holds a JSON snapshot of `state`."""
        from meshflow._util.json_values import snapshot

        self._children.require_open()
        await self._children.send(self._ctx, "state", "", {"state": snapshot("state", state)})


class AgentContext(Generic[Deps]):
    """What `Middleware.model`, `instructions` and `validate` are given, until they return.

    Attributes:
        deps: The `deps` that the caller gave to the run.
        name: The agent's name.
        task: What the agent was asked to do.
        files: The files that came with the task.
        reply_number: Which of the agent's replies to this task is being written, from 1.
        state: A dict that lasts for this task, and that all of the agent's middleware shares.
        is_final_result: This reply is a final tool's result, so `proceed` asks no model.
        new_messages: The messages sent to the run that this request is the agent's first to have.
        sent_messages: All of those that it has, new or not.
    """

    def __init__(
        self,
        ctx: NodeContext,
        children: ChildRuns,
        reply_number: int,
        state: dict[Any, Any],
        is_final_result: bool,
        listener: Listener,
        new_messages: tuple[Message, ...],
    ) -> None:
        self.deps: Deps = ctx.settings.deps
        self.name = ctx.name
        self.task = ctx.task
        self.files = ctx.files
        self.reply_number = reply_number
        self.state = state
        self.is_final_result = is_final_result
        self.new_messages = new_messages
        self.sent_messages = listener.sent
        self._children = children
        self._listener = listener
        self._thread = ctx.run_recorder

    def recall(self, key: str) -> Any:
        """What `remember` was given under `key` in this run's thread, or else `None`."""
        return copy.deepcopy(self._thread.recall(checks.instance("key", key, str)))

    def remember(self, key: str, value: object) -> None:
        """Keep `value` as JSON data for all agents and later turns. Without a thread, do nothing.

        It may tell of any turn so far, so it is deleted as soon as one of those is forgotten.
        """
        from meshflow._util.json_values import snapshot

        self._children.require_open()
        self._thread.remember(checks.instance("key", key, str), snapshot("the value", value))

    def is_unanswered(self, message: Message) -> bool:
        """Whether one of a request's messages is the task of an earlier turn that has no answer.

        That turn may have been stopped before any guard had checked its task.
        """
        return bool(mark_of(message, "unanswered"))

    def refuse(self, message: Message, reason: str) -> NoReturn:
        """Drop one of `new_messages` from the run, with an `error` chunk that gives `reason`.

        Call it before `proceed`. It raises, and the agent makes its request again without that one.
        """
        self._listener.refuse(message, checks.instance("reason", reason, str))

    async def run(
        self,
        node: Node[T],
        task: str | Mapping[str, object],
        *,
        history: Iterable[Message] | None = None,
        files: Iterable[File] = (),
        quiet: bool = True,
        check: bool = True,
        key: str | int | None = None,
    ) -> Result[T]:
        """Run `node` as a part of this run, so within its usage, budget and cancellation.

        It is like `FlowContext.run`, but quiet and without files by default. It also skips the
        run's middleware, which would otherwise be applied to the nodes that it runs, without end.

        In a journal it is a part of the reply, and only its usage is saved. With a `key`, its
        steps are saved under this task, for any later call with that key.
        """
        return await self._children.run(
            node, task, history=history, files=files, quiet=quiet, check=check, key=key
        )

    async def step(self, fn: Callable[..., Any], *args: Any, key: str | int) -> Any:
        """Like `FlowContext.step`. What `fn` returns is saved under `key`, for this task.

        A resume skips the middleware of saved replies and so loses `state`, but not this.
        """
        return await self._children.step(fn, args, key)
