"""Several models, each tried when the one before it fails."""

from __future__ import annotations

from collections.abc import Iterator

from meshflow._data.errors import ModelError
from meshflow.models._base import Emit, Model, Reply, Request, ask
from meshflow.models._names import check_model, resolve_model


class Fallback(Model):
    """Moves to the next of `models` on a `ModelError`, once that model's own retries are spent.

    A reply that has begun to stream fails the agent, unless `midstream` is set: then a `reset`
    chunk takes its text back first.
    """

    _opens_attempts = True

    def __init__(self, *models: Model | str, midstream: bool = False) -> None:
        if not models or None in models:
            raise ValueError("Fallback needs at least one model, and none may be None")
        for model in models:
            check_model(model)
        self.name = " or ".join(m if isinstance(m, str) else m.name for m in models)
        self._models = models
        self._midstream = midstream

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self._models))}, midstream={self._midstream})"

    async def generate(self, request: Request, emit: Emit) -> Reply:
        errors: list[ModelError] = []
        for model in self._models:
            if emit.started:
                if not self._midstream:
                    break
                await emit.reset(errors[-1])
            try:
                return await ask(resolve_model(model), request, emit)
            except ModelError as error:
                errors.append(error)
        if len(errors) == 1:
            raise errors[0]
        raise ModelError(
            "; then ".join(map(str, errors)),
            status_code=errors[-1].status_code,
            retryable=any(error.retryable for error in errors),
        ) from errors[-1]

    def _providers(self) -> Iterator[Model]:
        for model in self._models:
            yield from resolve_model(model)._providers()
