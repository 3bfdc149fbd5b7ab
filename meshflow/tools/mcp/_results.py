"""A tool's result, as the text that a model gets."""

from __future__ import annotations

import json

from mcp import types


def as_text(result: types.CallToolResult) -> str:
    parts = [_block_as_text(block) for block in result.content]
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    data = result.structured_content
    if data is not None and not _is_in(data, list(filter(None, texts))):
        parts.append(json.dumps(data, ensure_ascii=False))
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
