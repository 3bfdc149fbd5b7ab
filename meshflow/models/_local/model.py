"""A model that runs in this process. It imports torch and transformers only when used."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from meshflow._data.errors import MeshflowError, ModelError, describe
from meshflow._data.files import COMMON_IMAGES
from meshflow._data.usage import Price, Usage
from meshflow._util import checks
from meshflow.models._base import Emit, Model, Reply, Request
from meshflow.models._calling import one_request
from meshflow.models._local.generation import Generation
from meshflow.models._local.loading import load
from meshflow.models._think import ThinkSplitter
from meshflow.models._wire import history
from meshflow.models._wire.files import Carrier

T = TypeVar("T")

_limiter: RunVar[anyio.CapacityLimiter] = RunVar("meshflow local model")
_CARRIER = Carrier(name="LocalModel", as_data=COMMON_IMAGES, at_url=(), in_results=False)


class LocalModel(Model):
    """A chat model from the Hugging Face hub or a folder, run on the CPU by transformers.

    It is loaded at the first request, and once in a process however many instances name it.
    It reads text files, and a vision model also sees images.

    Args:
        name: A model's id on the hub, or its folder.
        max_tokens: A cap on the reply.
        temperature: With 0, it always takes the likeliest token.
    """

    price = Price(input=0, output=0)

    def __init__(
        self, name: str | os.PathLike[str], *, max_tokens: int = 512, temperature: float = 0.0
    ) -> None:
        if isinstance(name, os.PathLike):
            name = os.path.abspath(name)  # a path is never taken for a name on the hub
        if not checks.instance("name", name, str).strip():
            raise ValueError("name must not be blank")
        checks.count("max_tokens", max_tokens, minimum=1)
        checks.amount("temperature", temperature)
        self.name = name.strip()
        self.max_tokens = max_tokens
        self.temperature = temperature

    def __repr__(self) -> str:
        return f"LocalModel({self.name!r})"

    @one_request
    async def generate(self, request: Request, emit: Emit) -> Reply:
        emit.count(input_tokens=0, output_tokens=0)
        needs_tools = request.tools or request.tool_choice is not None
        if needs_tools or request.output_schema is not None or request.web_search:
            feature = "call tools" if needs_tools else "follow an output schema"
            feature = "search the web" if request.web_search else feature
            raise ModelError(
                f"the local model {self.name} cannot {feature}; "
                "use a model behind a server, such as 'ollama:NAME'"
            )
        _CARRIER.carried(request.messages, self.name, can_see=True)  # before a slow load
        loaded = await load(self.name)
        carried = _CARRIER.carried(request.messages, self.name, can_see=loaded.vision is not None)
        messages = history.for_server(carried, "local")
        reply = Generation(loaded, self.max_tokens, self.temperature)
        worker, think = _Worker(self.name), ThinkSplitter()
        try:
            await worker.run(lambda: reply.begin(messages))
            while reply.finish_reason is None:
                text = await worker.run(reply.step)
                pieces = think.feed(text) if text else []
                for kind, piece in pieces + think.end() if reply.finish_reason else pieces:
                    await (emit if kind == "text" else emit.reasoning)(piece)
                # After the text, so that the count replaces the guess that `emit` made for it.
                emit.count(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        finally:
            emit.count(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
            await worker.join()
            reply.close()
        usage = Usage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        return Reply(finish_reason=reply.finish_reason, usage=usage)


class _Worker:
    """Does one reply's work in threads, a piece at a time, alternating with other replies.

    One piece already uses every core. Waiting in the event loop, and not in a thread, is fair
    and can be cancelled, so a cancel waits for one piece however many agents there are.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._at_work = threading.Lock()
        self._closed = False

    async def run(self, step: Callable[[], T]) -> T:
        if (limiter := _limiter.get(None)) is None:
            _limiter.set(limiter := anyio.CapacityLimiter(1))
        try:
            return await anyio.to_thread.run_sync(self._work, step, limiter=limiter)
        except MeshflowError:
            raise
        except Exception as error:
            raise ModelError(f"the local model {self._name} failed: {describe(error)}") from error

    def _work(self, step: Callable[[], T]) -> T:
        with self._at_work:
            if self._closed:
                raise anyio.ClosedResourceError
            return step()

    async def join(self) -> None:
        """Wait until no step is running in a thread.

        `run` has usually waited already, but asyncio's own `task.cancel()` ends that wait early.
        """
        self._closed = True
        cancelled = None
        while self._at_work.locked():
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.005)
            except anyio.get_cancelled_exc_class() as cancellation:
                cancelled = cancellation
        if cancelled is not None:
            raise cancelled
