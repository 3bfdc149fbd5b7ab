"""Learning from a refusal how to change a request, and remembering what helped. No I/O."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from typing import Any

from meshflow.models._base import Request
from meshflow.models._profiles import Profile, Quirk

MAX_REMEMBERED = 256

Quirks = frozenset[str]
"""Each is a `Quirk`, a refused schema or level of reasoning, or a choice of `ChatOrResponses`."""

_SIGNS = {
    Quirk.NO_STREAM_OPTIONS: r"stream_options|include_usage",
    Quirk.NO_PARALLEL_FIELD: r"parallel.tool.(calls|use)",
    Quirk.NO_ENCRYPTED_REASONING: r"encrypted.content.{0,40}not supported|include\[0\]",
    Quirk.NO_SOURCES: r"web_search_call.action.sources",
    Quirk.NO_SUMMARIES: r"reasoning.summar",
    Quirk.NO_THINKING_BUDGET: r"thinking.type.enabled.{0,20}not supported",
    Quirk.NEEDS_REASONING_CONTENT: r"reasoning_content.{0,60}(passed back|missing)"
    r"|missing.{0,20}reasoning_content",
    Quirk.NO_FORCED_CHOICE: r"(not support|unsupported|may not be enabled).{0,40}tool.choice"
    r"|tool.choice.{0,60}(not (be )?support|incompatible)|not support forced tool",
    Quirk.SMALL_CAP: r"max_tokens.{0,40}(>|exceed|greater|too large|less than)|fewer max_tokens",
    Quirk.NEEDS_THOUGHT_SIGNATURE: r"missing a .?thought.signature",
    Quirk.DROP_SIGNED_REASONING: r"bound to a different conversation"
    r"|invalid .?(signature|data).? in .?(redacted_)?thinking|thinking.{0,60}cannot be modified"
    r"|invalid_encrypted_content|encrypted.content.{0,80}not be (verified|decrypted)"
    r"|(corrupted|invalid) thought.signature|thought.signature is not valid",
}
_SCHEMA_FIELD = (
    r"response_format|json_schema|output_config|output format|text\.format"
    r"|response.?(json.?)?schema|response.mime.type|json mode is not enabled"
)
_THIS_SCHEMA = (
    r"too many (optional )?parameters|too complex|grammar (is too large|size|compilation)"
    r"|invalid schema for response_format"
)
_UNKNOWN_FIELD = r"unsupported|not supported|unknown|unrecogni|not permitted"
CANNOT_SEE = re.compile(
    r"(not|that) support (image inputs?|images|vision|multi.?modal)|not a multi.?modal model"
    r"|image (inputs?|content) (is|are) not supported|image_url is only supported"
    r"|unknown variant .image_url|missing data required for image input",
    re.IGNORECASE,
)
_FILE_SIGNS = {
    Quirk.CANNOT_SEE: CANNOT_SEE.pattern,
    Quirk.NO_PDFS: r"skips PDFs|unsupported content\[]\.type|invalid message format"
    r"|(input_file.|file inputs) (is|are) not (currently )?supported",
    Quirk.NO_FILES_IN_RESULTS: r"skips the files in|output of tool call should be .input text",
}


def shown_by(refusal: str, status: int | None, request: Request, profile: Profile) -> set[str]:
    """The quirks that may cure a refusal, to judge by its message and status."""

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, refusal, re.IGNORECASE))

    # llama.cpp refuses a file with a 500, and OpenRouter with a 404.
    for quirk, sign in _FILE_SIGNS.items():
        if says(sign):
            return {quirk}
    if status not in (400, 422):
        return set()
    quirks: set[str] = {quirk for quirk, sign in _SIGNS.items() if says(sign)}
    if profile.cap_field in refusal and says(_UNKNOWN_FIELD):
        quirks.add(Quirk.OTHER_CAP_FIELD)
    if request.output_schema is not None and says(_THIS_SCHEMA):
        quirks.add(no_schema_like(request.output_schema))
    elif says(_SCHEMA_FIELD) and not says(r"output_config.effort"):
        quirks.add(Quirk.NO_SCHEMA)
    return quirks


def no_schema_like(schema: dict[str, Any]) -> str:
    """The quirk of a server that takes schemas, but not this one."""
    return "no schema " + hashlib.sha256(json.dumps(schema).encode()).hexdigest()


def remember(known: set[str], helped: Quirks) -> None:
    if len(known) < MAX_REMEMBERED:
        # These two may be about one conversation.
        known.update(helped - {Quirk.DROP_SIGNED_REASONING, Quirk.SMALL_CAP})


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def learnt_by_string(url: str, name: str) -> set[str]:
    """The set of learnt quirks for the model `name` at `url`. The cache is what stores it.

    A model string makes a new model object at each use, and those objects share this set.
    """
    return set()
