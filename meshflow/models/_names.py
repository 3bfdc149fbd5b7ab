"""Turning a string such as "ollama:llama3.2" into a model."""

from __future__ import annotations

from typing import Any

import meshflow.models
from meshflow._data.errors import ModelError
from meshflow._util import checks
from meshflow._util.environment import environment
from meshflow.models._base import Model


def prefixes() -> list[str]:
    from meshflow.models._profiles import PROFILES  # so that `import meshflow` builds no profile

    return sorted([*PROFILES, "local", "openai-responses"])


def default_model_name() -> str:
    """The model string in `$MESHFLOW_MODEL`, which is empty if that is not set."""
    return environment("MESHFLOW_MODEL")


def check_model(model: Model | str | None) -> None:
    """Refuse what can never name a model, without importing or contacting anything."""
    if isinstance(model, str):
        split_name(model)
    elif model is not None and not isinstance(model, Model):
        raise TypeError(f"model must be a Model or a string, not {type(model).__name__}")


def check_default_model(agent: str) -> None:
    """For an agent that has no model of its own."""
    if not (default := default_model_name()):
        raise ValueError(
            f"the agent {agent} has no model: pass it model='PROVIDER:NAME', or set "
            f"MESHFLOW_MODEL; the providers are {', '.join(prefixes())}"
        )
    try:
        check_model(default)
    except ValueError as error:
        raise ValueError(f"MESHFLOW_MODEL: {error}") from None


def is_model(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, Model)
    try:
        split_name(value)
    except ValueError:
        return False
    return True


def split_name(text: str) -> tuple[str, str]:
    provider, _, name = text.partition(":")
    if not name.strip():
        raise ValueError(
            f"a model is written PROVIDER:NAME, such as 'ollama:llama3.2', not {text!r}; "
            f"the providers are {', '.join(prefixes())}"
        )
    return checks.choice("a model's provider", provider, prefixes()), name.strip()


def resolve_model(model: Model | str | None, **settings: Any) -> Model:
    """The model itself, the one that a string names, or the one in `$MESHFLOW_MODEL`."""
    if isinstance(model, Model):
        return model
    text = model or default_model_name()
    if not text:
        raise ModelError(
            "no model is set: pass model='PROVIDER:NAME' to the Agent or to the run, or set "
            f"MESHFLOW_MODEL; the providers are {', '.join(prefixes())}"
        )
    provider, name = split_name(text)
    if provider == "local":
        return meshflow.models.LocalModel(name, **settings)
    from meshflow.models._by_prefix import over_http

    return over_http(provider, name, settings)
