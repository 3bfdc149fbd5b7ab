"""A tool's result, as the text and the files that a model gets."""

from __future__ import annotations

import json
import re
from urllib.parse import unquote

from mcp import types

from meshflow._data.files import (
    COMMON_IMAGES,
    PDF,
    UNKNOWN_TYPE,
    File,
    as_base64,
    is_data_url,
    is_text,
    likeliest_type,
)

_STRING = re.compile(r'"([A-Za-z0-9+/]+=*)"')


def as_value(result: types.CallToolResult) -> str | list[str | File]:
    """What a function would return for the same result."""
    parts = [_read(block) for block in result.content]
    text = _joined([part for part in parts if isinstance(part, str)], result)
    files = [part for part in parts if isinstance(part, File)]
    if not files:
        return text
    encoded = set(map(as_base64, files))  # structured content may repeat the blocks
    return [_STRING.sub(lambda m: '"(the file)"' if m[1] in encoded else m[0], text), *files]


def as_text(result: types.CallToolResult) -> str:
    """For a failure, which has no files."""
    return _joined([_block_as_text(block) for block in result.content], result)


def _joined(parts: list[str], result: types.CallToolResult) -> str:
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    data = result.structured_content
    if data is not None and not _is_in(data, list(filter(None, texts))):
        parts = [*parts, json.dumps(data, ensure_ascii=False)]
    return "\n".join(filter(None, parts))


def _is_in(data: object, texts: list[str]) -> bool:
    values = [_parsed(text) for text in texts]
    if data in values:
        return True
    # The SDK's servers put a value that is no object under `result`, and a list's items in a block
    # each.
    if texts and isinstance(data, dict) and data.keys() == {"result"}:
        return data["result"] in (*texts, *values, texts, values)
    return False


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _read(block: types.ContentBlock) -> str | File:
    """A block as a file if every protocol can send it, and else as text.

    A file that the model's protocol refuses would fail the agent.
    """
    match block:
        case types.ImageContent():
            stored = {"media_type": block.mime_type, "data": block.data}
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            name = _name_in(resource.uri)
            if (media_type := likeliest_type(resource.mime_type, name)) == UNKNOWN_TYPE:
                return _block_as_text(block)
            stored = {"media_type": media_type, "name": name, "data": resource.blob}
        case _:
            return _block_as_text(block)
    try:
        file = File.from_dict(stored)
    except ValueError as error:
        return f"{_block_as_text(block)} ({error})"
    is_carried = is_text(file) or file.media_type in (*COMMON_IMAGES, PDF)
    return file if is_carried else _block_as_text(block)


def _name_in(uri: str) -> str:
    """The last segment of the path. Chunks and spans show it, and the rest may hold a token."""
    return "" if is_data_url(uri) else unquote(re.split(r"[?#]", uri)[0].rpartition("/")[2])


def _block_as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[resource {block.uri}: {block.description or block.name}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[resource {block.resource.uri}: binary, not shown]"
        case _:
            return f"[{block.mime_type}, not shown]"
