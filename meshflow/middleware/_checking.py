"""Running a guard's check while the model works."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import anyio
import anyio.lowlevel

from meshflow import AgentContext, Blocked, MeshflowError

Check = Callable[[AgentContext[Any], str], Awaitable[bool | str] | bool | str]


def checked(check: Check) -> Check:
    if not callable(check):
        raise TypeError(f"check must be a function of ctx and a text, not {type(check).__name__}")
    return check


async def require_pass(check: Check, ctx: AgentContext[Any], text: str, *, is_task: bool) -> None:
    verdict: object = check(ctx, text)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    await anyio.lowlevel.checkpoint_if_cancelled()  # a check in a thread outlasts a cancel
    if verdict is True:
        return
    if not (verdict is False or isinstance(verdict, str)):
        raise TypeError(
            f"a guard's check must return True, False or a reason, not {type(verdict).__name__}"
        )
    refused = f"the {'request' if is_task else 'reply'} was refused"
    raise Blocked(verdict or refused, is_task=is_task)


async def side_by_side(
    ask: Callable[[], Awaitable[None]], check: Callable[[], Awaitable[None]]
) -> None:
    """Run both to their ends. A failure of one cancels the other, and is raised as itself."""
    failures: list[BaseException] = []
    unfinished = [ask, check]

    async def run(work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
            unfinished.remove(work)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            failures.append(error)
        finally:
            if work in unfinished:
                tasks.cancel_scope.cancel()

    # anyio 4.16 does not close the coroutine of a task that asyncio's shutdown cancels before its
    # first step, which then warns. `closing` can go once it does.
    with closing(run(check)) as checking:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda: checking, name="meshflow guard")
                await run(ask)
        except anyio.get_cancelled_exc_class():
            if not failures:  # a cancel that came meanwhile does not undo a refusal
                raise
    if failures:
        raise next((each for each in failures if not isinstance(each, Exception)), failures[0])
    if unfinished:
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise MeshflowError("a guard's check or its model raised a cancellation, but got none")
