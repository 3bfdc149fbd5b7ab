"""A2A 1.0 as a client reads it. A server reads a `Part` too. Unknown fields are ignored."""

from __future__ import annotations

from typing import Any

import msgspec

from meshflow._util.json_values import require_shallow, with_integers

_URL_SAFE = str.maketrans("-_", "+/")


class _Object(msgspec.Struct, rename="camel"):
    pass


class Interface(_Object):
    url: str = ""
    protocol_binding: str = ""
    protocol_version: str = ""
    tenant: str | None = None


class Capabilities(_Object):
    streaming: bool | None = None


class Card(_Object):
    supported_interfaces: list[Interface] | None = None
    capabilities: Capabilities | None = None
    protocol_version: str | None = None
    """Only the cards of earlier versions have this."""


class Part(_Object):
    text: str | None = None
    data: Any = None
    raw: str | None = None
    url: str | None = None
    filename: str | None = None
    media_type: str | None = None

    def __post_init__(self) -> None:
        if self.data is not None:
            require_shallow("a part's data", self.data)
            self.data = with_integers(self.data)
        if self.raw:  # the protocol's base64 may be URL-safe, and need not be padded
            digits = "".join(self.raw.split()).translate(_URL_SAFE)
            self.raw = digits if digits.endswith("=") else digits + "=" * (-len(digits) % 4)


class Said(_Object):
    """A message."""

    message_id: str | None = None
    parts: list[Part] | None = None


class Status(_Object):
    state: str
    message: Said | None = None


class Artifact(_Object):
    artifact_id: str | None = None
    parts: list[Part] | None = None
    metadata: dict[str, Any] | None = None


class Task(_Object):
    id: str
    status: Status
    context_id: str | None = None
    artifacts: list[Artifact] | None = None


class StatusUpdate(_Object):
    task_id: str
    status: Status
    context_id: str | None = None


class ArtifactUpdate(_Object):
    task_id: str
    artifact: Artifact
    context_id: str | None = None
    append: bool | None = None
    last_chunk: bool | None = None


class Event(_Object):
    """It has one of these."""

    task: Task | None = None
    message: Said | None = None
    status_update: StatusUpdate | None = None
    artifact_update: ArtifactUpdate | None = None


class Error(_Object):
    code: int = 0
    message: str = ""


class EventResponse(_Object):
    result: Event | None = None
    error: Error | None = None


class TaskResponse(_Object):
    result: Task | None = None
    error: Error | None = None
