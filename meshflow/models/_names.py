"""Turning a string such as "openai:gpt-5" into a model."""

from __future__ import annotations

import os
from typing import Any

import meshflow.models
from meshflow._data.errors import ModelError
from meshflow._util import checks
from meshflow.models._base import Model

PROVIDERS = ("openai", "openai-responses", "anthropic", "ollama", "local")
# By name, since `meshflow.models` imports each on first use.
_CLASSES = {
    "openai": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "anthropic": "AnthropicMessages",
    "local": "LocalModel",
}


def check_model(model: Model | str | None) -> None:
    """Refuse what can never name a model, without importing or contacting anything."""
    if isinstance(model, str):
        split_name(model)
    elif model is not None and not isinstance(model, Model):
        raise TypeError(f"model must be a Model or a string, not {type(model).__name__}")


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
            f"the providers are {', '.join(PROVIDERS)}"
        )
    return checks.choice("a model's provider", provider, PROVIDERS), name.strip()


def resolve_model(model: Model | str | None, **settings: Any) -> Model:
    """The model itself, the one that a string names, or the one in `$MESHFLOW_MODEL`."""
    if isinstance(model, Model):
        return model
    text = model or os.environ.get("MESHFLOW_MODEL", "").strip()
    if not text:
        raise ModelError(
            "no model is set: pass model='PROVIDER:NAME' to the Agent or to the run, or set "
            f"MESHFLOW_MODEL; the providers are {', '.join(PROVIDERS)}"
        )
    provider, name = split_name(text)
    if provider == "ollama":
        from meshflow.models._wire.ollama import ollama

        return ollama(name, **settings)
    found: Model = getattr(meshflow.models, _CLASSES[provider])(name, **settings)
    return found
