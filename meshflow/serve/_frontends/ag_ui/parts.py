"""The content of an AG-UI message, as text and files."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ag_ui import core

from meshflow._data.files import File
from meshflow.serve._frontends.front_end import reading
from meshflow.serve._web.files import Forgiven, client_file, read_or_note, user_content


def read_content(
    index: int, content: str | Sequence[core.ContentPart], forgiven: Forgiven
) -> tuple[str, list[File]]:
    """`index` is the message's position in the request."""
    if isinstance(content, str):
        return content, []
    parts: list[str | File] = []
    for position, part in enumerate(content):
        if isinstance(part, core.TextPart):
            parts.append(part.text)
            continue
        metadata = part.metadata if isinstance(part.metadata, dict) else {}
        name = metadata.get("filename") or metadata.get("name")
        with reading(f"messages[{index}].content[{position}]"):
            parts.append(read_or_note(partial(_file, part, name), name, forgiven))
    return user_content(parts)


def _file(part: core.ContentPart, name: object) -> File:
    if not isinstance(part, core.ImagePart | core.DocumentPart):
        named = f" ({str(name)[:100]!r})" if name else ""
        raise ValueError(f"a part must be text, an image or a document, not {part.type}{named}")
    source = part.source
    if isinstance(source, core.FileSource):  # it would be read with the server's own key
        raise ValueError("a client cannot give a file by its id; send its bytes in base64")
    return client_file({source.type: source.value, "media_type": source.mime_type, "name": name})


def upgrade_binary_parts(request: dict[str, Any]) -> None:
    """Rewrite the `binary` parts of versions before 1.0, which its schema rejects, in place."""
    messages = request.get("messages")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                parts[:] = map(_upgraded, parts)


def _upgraded(part: object) -> object:
    if not isinstance(part, dict) or part.get("type") != "binary":
        return part
    media_type = part.get("mimeType")
    key = next((key for key in ("url", "data", "id") if part.get(key)), "data")
    source = {
        "type": "file" if key == "id" else key,
        "value": part.get(key),
        "mimeType": media_type,
    }
    kind = str(media_type).partition("/")[0].strip().lower()
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": source,
        "metadata": {"filename": part.get("filename") or ""},
    }
