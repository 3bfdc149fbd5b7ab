"""Several models, each tried when the one before it fails."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from meshflow._data.errors import ModelError, reworded
from meshflow._util import checks
from meshflow._util.variables import Setting
from meshflow.models import Emit, Model, Reply, Request, ask
from meshflow.models._drafts import CarriesDrafts, drafts_of
from meshflow.models._names import check_model
from meshflow.models._whole import WouldOmit, needs_all_files


class Fallback(Model):
    """Moves to the next model on a `ModelError`, once that model's own retries are spent.

    A model that would have to leave out a file of the user's is tried after all the others.

    Args:
        models: Models or model strings, in the order in which to try them.
        midstream: Move on even from a reply that has begun to stream, after a `reset` chunk has
            taken its text back. Otherwise such a failure fails the agent.
    """

    def __init__(self, *models: Model | str, midstream: bool = False) -> None:
        if not models or None in models:
            raise ValueError("Fallback needs at least one model, and none may be None")
        for model in models:
            check_model(model)
        self.name = " or ".join(m if isinstance(m, str) else m.name for m in models)
        self._models = models
        self._midstream = checks.instance("midstream", midstream, bool)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self._models))}, midstream={self._midstream})"

    async def generate(self, request: Request, emit: Emit) -> Reply:
        errors: list[ModelError] = []
        watched = _Watched(emit)
        omission: WouldOmit | None = None
        tries = [(model, True) for model in self._models]
        for model, needs_all in tries:
            if watched.started:
                if not self._midstream:
                    break
                await watched.reset(errors[-1])
            try:
                with Setting(needs_all_files, needs_all):
                    return await ask(model, request, watched)
            except WouldOmit as error:
                omission = omission or error
                if needs_all and not needs_all_files.get():  # or an outer `Fallback` comes back
                    tries.append((model, False))
            except ModelError as error:
                if error is watched.error:
                    raise  # the caller's own, which another model would not cure
                errors.append(error)
        if omission and needs_all_files.get() and not watched.started:
            raise omission
        if len(errors) == 1:
            raise errors[0]
        failure = reworded(errors[-1], "; then ".join(map(str, errors)))
        failure.retryable = any(error.retryable for error in errors)
        raise failure from errors[-1]


class _Watched(CarriesDrafts):
    """An `Emit` whose `started` is about our models alone.

    The caller's own may be true for a prefix that it sent, or false for text that it holds back.
    """

    def __init__(self, emit: Emit) -> None:
        self.started = False
        self.error: ModelError | None = None
        """What the caller's `Emit` has raised, if anything."""
        self._emit = emit
        self.drafts = drafts_of(emit)

    async def __call__(self, text: str) -> None:
        await self._send(self._emit, text)

    async def reasoning(self, text: str) -> None:
        await self._send(self._emit.reasoning, text)

    async def _send(self, send: Callable[[str], Awaitable[None]], text: str) -> None:
        self.started |= bool(text)
        try:
            await send(text)
        except ModelError as error:
            self.error = error
            raise

    def count(self, **totals: int | None) -> None:
        self._emit.count(**totals)

    async def reset(self, error: Exception) -> None:
        await self._emit.reset(error)
        self.started = False
