"""Models, and the interface for writing your own."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from meshflow._data.searches import Search
from meshflow._data.usage import Price
from meshflow._util.exports import export, export_all
from meshflow.models._base import Emit, Model, Reply, Request, ToolSpec
from meshflow.models._calling import ask

if TYPE_CHECKING:
    from meshflow.models._anthropic.messages import AnthropicMessages
    from meshflow.models._fallback import Fallback
    from meshflow.models._gemini.model import Gemini
    from meshflow.models._local.model import LocalModel
    from meshflow.models._openai.chat import OpenAIChat
    from meshflow.models._openai.responses import OpenAIResponses

__all__ = [
    "AnthropicMessages",
    "Emit",
    "Fallback",
    "Gemini",
    "LocalModel",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Reply",
    "Request",
    "Search",
    "ToolSpec",
    "ask",
]

export_all(__name__)

# Imported on first use, so that `import meshflow` loads no HTTP client.
_LAZY = {
    "AnthropicMessages": "_anthropic.messages",
    "Fallback": "_fallback",
    "Gemini": "_gemini.model",
    "LocalModel": "_local.model",
    "OpenAIChat": "_openai.chat",
    "OpenAIResponses": "_openai.responses",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        cls = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        export(__name__, cls)
        return cls
