"""What type checkers know of `Agent`'s keywords. Nothing imports this at run time."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar

from meshflow._data.searches import WebSearch
from meshflow._nodes.middleware import Middleware
from meshflow._nodes.toolsets import ClientTools, Toolset
from meshflow.models._base import Model
from meshflow.tools._base import Tool, ToolProvider, ToolSource
from meshflow.tools._context import ToolContext

D = TypeVar("D")
First_contra = TypeVar("First_contra", contravariant=True)


class _Function(Protocol):
    """A `Tool` is callable too, but has no code of its own."""

    @property
    def __code__(self) -> CodeType: ...


class _Takes(_Function, Protocol[First_contra]):
    def __call__(self, first: First_contra, /, *args: Any, **kwargs: Any) -> object: ...


class _TakesNothing(_Function, Protocol):
    def __call__(self) -> object: ...


# No type can say "anything but another context", so this lists the usual first parameters.
_NeedsNoContext: TypeAlias = (
    _TakesNothing
    | _Takes[str]
    | _Takes[int]
    | _Takes[bool]
    | _Takes[list[Any]]
    | _Takes[dict[Any, Any]]
)

ToolFor: TypeAlias = (
    Tool[D]
    | ToolSource[D]
    | Toolset[D]
    | ToolProvider
    | ClientTools
    | WebSearch
    | _Takes[ToolContext[D]]
    | _NeedsNoContext
)


class Keywords(TypedDict, total=False):
    """Those whose types depend on no other."""

    model: Model | str | None
    reasoning: str | None
    description: str
    output_retries: int
    tool_choice: str | None
    parallel_tools: bool
    timeout: float | None
    max_steps: int
    middleware: Iterable[Middleware]
