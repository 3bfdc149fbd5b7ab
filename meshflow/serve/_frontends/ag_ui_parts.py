"""The content of an AG-UI message, as text and files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ag_ui import core

from meshflow._data.files import File
from meshflow.serve._web.bodies import reading
from meshflow.serve._web.files import client_file


def read_content(index: int, content: str | Sequence[core.ContentPart]) -> tuple[str, list[File]]:
    """`index` is the message's position in the request."""
    if isinstance(content, str):
        return content, []
    texts, files = [], []
    for position, part in enumerate(content):
        with reading(f"messages[{index}].content[{position}]"):
            if isinstance(part, core.TextPart):
                texts.append(part.text)
            elif isinstance(part, core.ImagePart | core.DocumentPart):
                files.append(_file(part))
            else:
                raise ValueError(f"a part must be text, an image or a document, not {part.type}")
    return "\n".join(texts), files


def _file(part: core.ImagePart | core.DocumentPart) -> File:
    source = part.source
    if isinstance(source, core.FileSource):  # it would be read with the server's own key
        raise ValueError("a client cannot give a file by its id; send its bytes in base64")
    metadata = part.metadata if isinstance(part.metadata, dict) else {}
    name = metadata.get("filename") or metadata.get("name")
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
