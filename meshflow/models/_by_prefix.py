"""Choosing the protocol for a model over HTTP that a string names."""

from __future__ import annotations

import re
from typing import Any

import meshflow.models
from meshflow._util.environment import environment
from meshflow.models._base import Model
from meshflow.models._openai.responses import ChatOrResponses
from meshflow.models._profiles import PROFILES, Protocol, profile_at, row_for
from meshflow.models._wire.model import HTTPModel, share_quirks

_PROTOCOLS: dict[str, Protocol] = {
    "openai": "chat",
    "openai-responses": "responses",
    "anthropic": "messages",
}


def over_http(prefix: str, name: str, settings: dict[str, Any]) -> Model:
    model: HTTPModel
    # Three prefixes name a protocol and not a provider, since their variables may point anywhere.
    provider = None if prefix in _PROTOCOLS else prefix
    match _PROTOCOLS.get(prefix) or _protocol_at(prefix, name, settings.get("base_url")):
        case "messages":
            model = meshflow.models.AnthropicMessages(name, provider=provider, **settings)
        case "responses":
            model = meshflow.models.OpenAIResponses(name, provider=provider, **settings)
        case "gemini":
            model = meshflow.models.Gemini(name, provider=provider, **settings)
        case "chat":
            model = ChatOrResponses(name, provider=provider, **settings)
    share_quirks(model)
    return model


def _protocol_at(provider: str, name: str, base_url: str | None) -> Protocol:
    profile = PROFILES[provider]
    protocol = row_for(name, profile.protocols) or "chat"
    address = base_url or environment(profile.url_variable)
    return "chat" if provider == "gemini" and not _is_native(address) else protocol


def _is_native(address: str) -> bool:
    """Whether an address is for Gemini's own protocol. A gateway's `/v1` is for OpenAI's."""
    host, _, path = address.partition("?")[0].partition("//")[2].rstrip("/").partition("/")
    is_googles = profile_at(host.lower()) is PROFILES["gemini"]
    return bool(re.fullmatch(r"|(.*/)?v\d+(alpha|beta)\d*", path)) or (is_googles and path == "v1")
