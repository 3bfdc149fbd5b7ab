"""What an App needs of a protocol, and the helpers with which each reads a body."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from meshflow._data.chunks import StreamChunk
from meshflow._engine.job import Job
from meshflow._runs.inputs import Answer, Inputs
from meshflow._runs.view import ClientView, Render, RunView
from meshflow.serve._web.files import TooLarge
from meshflow.serve._web.response import json_response

T = TypeVar("T")


@attrs.frozen
class Results:
    """The messages have results of the client's tools. Only the server knows which are new."""

    given: Sequence[Answer]
    """The oldest first, each under its `approval_id`."""
    decide: Callable[[list[Answer]], Job | Inputs]
    """It gets those that their run still waits for, if any. They are all for one run."""


class FrontEnd(abc.ABC):
    """Reads one request's body, and renders the events of its response.

    Args:
        node_name: That of the served node.
        can_pause: Whether the App's runs can wait for a verdict.
        takes_tools: Whether one of the node's agents is known to have `ClientTools`.
        has_threads: Whether the server owns every conversation, and so takes no history.
        thread: The one that `prepare` has given in place of the client's.
    """

    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    is_chat: ClassVar[bool] = True
    """Its client sends the whole conversation each time, so one large file must not block that."""
    can_answer: ClassVar[bool] = True
    """Its client can give a verdict. Otherwise a call that needs approval is denied."""

    def __init__(
        self,
        node_name: str,
        *,
        can_pause: bool,
        takes_tools: bool = False,
        has_threads: bool = False,
        thread: str | None = None,
    ) -> None:
        self.node_name = node_name
        self.can_pause = can_pause
        self.takes_tools = takes_tools
        self.has_threads = has_threads
        self.thread = thread if has_threads else None
        self.streams_in_background = self.is_chat
        """Its client reads a background run in the response. Otherwise it gets only the id."""

    @abc.abstractmethod
    def read(self, body: object) -> Job | Inputs | Results:
        """Returns a new run's job, or the verdicts for one that waits."""

    @abc.abstractmethod
    def renderer(self, run: RunView) -> Render:
        """One response may have the rest of one run, and then the whole of the next."""

    def collector(self, run: ClientView) -> Callable[[StreamChunk], Response | None] | None:
        """If the client wants no stream, return what gets each chunk and gives the response."""
        return None

    @classmethod
    def refusal(cls, error: HTTPException) -> Response:
        return json_response({"detail": error.detail}, error.status_code, error.headers)


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Refuse the request if the block finds fault with `field`."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        status = 413 if isinstance(error, TooLarge) else 422
        raise HTTPException(status, f"`{field}`: {error}") from None


def job_with(job: Job, **fields: Any) -> Job:
    """Returns `job` with these of the body's fields, whose names the error of a bad one has."""
    try:
        return attrs.evolve(job, **fields)
    except (TypeError, ValueError) as error:
        raise HTTPException(422, str(error)) from None


def converted(data: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise HTTPException(422, str(error)) from None
