"""Typed functions as tools."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Concatenate, Protocol, TypedDict, Unpack, overload

import attrs

from meshflow._data.messages import ToolCall, ToolSpec
from meshflow._util import checks
from meshflow.tools._base import (
    Action,
    ApprovalRule,
    CallSite,
    Tool,
    ToolSource,
    tool_from,
    wire_name,
    with_name,
)
from meshflow.tools._context import Needs, ToolContext


class _Settings(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: Mapping[str, Any] | None
    final: bool
    timeout: float | None
    needs_approval: bool | ApprovalRule
    editable: bool
    background: bool
    on_client: bool
    files: bool
    idempotent: bool
    shield: bool
    abandon_on_cancel: bool


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[ToolContext[Needs], ...], object], /
    ) -> Tool[Needs]: ...
    @overload
    def __call__(self, fn: ToolSource[Needs], /) -> Tool[Needs]: ...
    @overload
    def __call__(self, fn: object, /) -> Tool: ...


@overload
def tool(**settings: Unpack[_Settings]) -> _Decorator: ...
@overload
def tool(
    fn: Callable[Concatenate[ToolContext[Needs], ...], object], **settings: Unpack[_Settings]
) -> Tool[Needs]: ...
@overload
def tool(fn: ToolSource[Needs], **settings: Unpack[_Settings]) -> Tool[Needs]: ...
@overload
def tool(fn: object, **settings: Unpack[_Settings]) -> Tool: ...
def tool(
    fn: Any = None,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    final: bool = False,
    timeout: float | None = None,
    needs_approval: bool | ApprovalRule = False,
    editable: bool = False,
    background: bool = False,
    on_client: bool = False,
    files: bool = False,
    idempotent: bool = False,
    shield: bool = False,
    abandon_on_cancel: bool = False,
) -> Tool | _Decorator:
    """Give a function or a node settings as a tool. Also a decorator, with or without them.

    Args:
        fn: A typed function, plain or async, or a node.
        name: What the model calls it, if not by its own name.
        description: What the model is told it is for, in place of its docstring.
        parameters: A JSON Schema in place of the signature. Nothing checks the arguments against
            it, and they arrive as keywords.
        final: A successful result is the agent's answer, and the model is not asked again.
        timeout: Seconds after which the model is told that the call failed.
        needs_approval: Each call waits for the run's `approve` or, with a journal, for a verdict.
            A function of a `ToolContext` and the `ToolCall`, plain or async, decides for each call.
        editable: An approver may give the call other arguments.
        background: The agent goes on while a call works, and reads its result later.
        on_client: The function is only a signature. A call waits for the run's owner to give its
            result, which needs a journal.
        files: A node gets the files that came with the calling agent's task.
        idempotent: A call that was interrupted may run again when the run is resumed.
        shield: A call that has started finishes despite a cancel.
        abandon_on_cancel: A cancel or timeout does not wait for a plain function's thread.
    """
    if not callable(needs_approval):
        checks.flags(needs_approval=needs_approval)
    if editable is True and needs_approval is False:
        raise ValueError("only an approver can edit a call, so editable= needs needs_approval=")
    checks.flags(
        final=final,
        editable=editable,
        background=background,
        on_client=on_client,
        files=files,
        idempotent=idempotent,
        shield=shield,
        abandon_on_cancel=abandon_on_cancel,
    )
    if background and final:
        raise ValueError("an agent goes on from a background call, so that cannot be final")
    if on_client and (needs_approval or background or shield or timeout is not None):
        raise ValueError(
            "a tool on the client takes no needs_approval, background, shield or timeout"
        )

    def make(fn: Any) -> Tool:
        if isinstance(fn, Tool):
            raise TypeError(f"{fn.spec.name} is a tool already; give all its settings at once")
        if not isinstance(fn, ToolSource):
            if files:
                raise TypeError("files= is for a node; a function can get files through its deps")
            # An approver or a client reads the JSON itself, so there "3" must not pass for 3.
            made = _of_function(
                fn,
                parameters,
                abandon_on_cancel=abandon_on_cancel,
                strict=on_client or needs_approval is not False,
            )
        elif on_client:
            raise TypeError("a node runs on the server, so it cannot be on_client")
        elif parameters is None:
            made = tool_from(fn)
        else:
            raise TypeError("a node takes only a task, so it cannot be given parameters")
        if name is None and getattr(fn, "__name__", "") == "<lambda>":
            raise ValueError("a lambda needs a name as a tool: tool(fn, name=...)")
        spec = made.spec if name is None else attrs.evolve(made.spec, name=name)
        if description is not None:
            spec = attrs.evolve(spec, description=checks.instance("description", description, str))
        return attrs.evolve(
            made,
            spec=spec,
            final=final,
            timeout=timeout,
            needs_approval=needs_approval,
            editable=editable,
            background=background,
            on_client=on_client,
            files=files,
            idempotent=idempotent,
            shield=shield,
            abandon_on_cancel=abandon_on_cancel,
            needs_thread=made.needs_thread and not on_client,
        )

    return make if fn is None else make(fn)


def _of_function(
    fn: Callable[..., Any],
    schema: Mapping[str, Any] | None,
    *,
    abandon_on_cancel: bool,
    strict: bool,
) -> Tool:
    from meshflow._util.json_values import read_ahead
    from meshflow.tools._parameters import GivenParameters, TypedParameters

    if not callable(fn):
        raise TypeError(f"a tool must be a function or a node, not {type(fn).__name__}")
    parameters = TypedParameters(fn) if schema is None else GivenParameters(fn, schema)
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"the tool {parameters.name} must return its result, not yield it")
    is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))

    def prepare(call: ToolCall) -> Action:
        values = parameters.read(call.arguments, strict=strict)

        async def act(site: CallSite) -> object:
            bound = parameters.bind(values, site.context)
            work = partial(fn, *bound.args, **bound.kwargs)
            if site.thread is None:
                return await work()
            # An iterator may block, and a database cursor works only in its own thread.
            return await site.thread.call(
                lambda: read_ahead(work()), abandon_on_cancel=abandon_on_cancel
            )

        return act

    name, summary = parameters.name, parameters.summary
    description = summary if name.isascii() else with_name(name, summary)
    spec = ToolSpec(wire_name(name), description, parameters.schema)
    return Tool(spec, prepare, source=fn, needs_thread=not is_async)


def declared_tool(spec: ToolSpec) -> Tool:
    """Returns the tool that a client has declared. Only that client checks the arguments."""

    def signature(**arguments: object) -> None: ...

    return tool(
        signature,
        name=spec.name,
        description=spec.description,
        parameters=spec.parameters,
        on_client=True,
    )
