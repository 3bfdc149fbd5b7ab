"""Models, and the interface for writing your own."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from meshflow.models.base import Emit, Model, Reply, Request, ToolSpec
from meshflow.usage import Price

if TYPE_CHECKING:
    from meshflow.models.anthropic_messages import AnthropicMessages
    from meshflow.models.fallback import Fallback
    from meshflow.models.local import LocalModel
    from meshflow.models.openai_chat import OpenAIChat
    from meshflow.models.openai_responses import OpenAIResponses

__all__ = [
    "AnthropicMessages",
    "Emit",
    "Fallback",
    "LocalModel",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Reply",
    "Request",
    "ToolSpec",
]

# Imported on first use, so that `import meshflow` loads no HTTP client.
_LAZY = {
    "AnthropicMessages": "anthropic_messages",
    "Fallback": "fallback",
    "LocalModel": "local",
    "OpenAIChat": "openai_chat",
    "OpenAIResponses": "openai_responses",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
