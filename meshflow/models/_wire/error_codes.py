"""Telling which `ModelError.code` a provider's error stands for. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

_MAX_DEPTH = 8
_BY_STATUS: dict[int | None, str] = {401: "auth", 413: "context_length", 429: "rate_limit"}
_OWN_FIELDS = frozenset(
    {"error", "errors", "innererror", "detail", "details", "metadata", "raw", "violations"}
    | {"message", "msg", "code", "type", "status", "reason", "quotaId", "retryDelay"}
)

_CONTEXT_LENGTH = re.compile(
    r"context.length.exceeded|exceed.context.size|context.window.exceeded"
    r"|(exceed|maximum|longer than|greater than)[^.]{0,40}context.(length|limit|size|window)"
    r"|context.(length|limit|size|window)[^.]{0,30}exceeded"
    r"|(prompt|input) (is )?too long|maximum (prompt|model) length|model token limit"
    r"|input token[^.]{0,30}exceed|reduce the length of the messages"
    r"|exceed[^.]{0,40}(input|prompt|sequence) (length|tokens)|range of input length"
    r"|(input|prompt) (length|tokens)[^.]{0,40}(exceed|too l)|too many (input |prompt )?tokens"
    r"|request_too_large|(payload|entity) too large"
    r"|string.above.max.length|max_new_tokens. must be <="
    r"|too (many|much) (images|media)|maximum (of \d+|number of) images|at most \d+ image",
    re.IGNORECASE,
)
_CONTENT_FILTER = re.compile(
    r"content.?(filter|policy|management policy|exists risk)|policy.?violation"
    r"|violating our usage policy|requires moderation|data.inspection.failed",
    re.IGNORECASE,
)
_QUOTA = re.compile(
    r"insufficient.(quota|balance|credits)|billing.(error|hard.limit|not.active)"
    r"|exceeded.current.quota|credit balance|spend(ing)?.limit|API usage limits"
    r"|usage.(limit.(reached|exceeded)|not.included)|(reached|hit) your [\w ]{0,30}usage limit"
    r"|quotaId\W+\w*PerDay|limit: 0\b|models-per-day",
    re.IGNORECASE,
)
# Providers also use these words for a limit that soon passes.
_QUOTA_UNLESS_BRIEF = re.compile(
    r"exceeded your current quota|(requests|tokens) per day", re.IGNORECASE
)
_RATE_LIMIT = re.compile(
    r"rate.?limit|too.many.requests|resource.exhausted|throttl|tokens, please wait", re.IGNORECASE
)
_AUTH = re.compile(
    r"authentication.error|permission.(error|denied)|unauthenticated"
    r"|(invalid|incorrect).(x-)?api.key|api.key.(not.valid|invalid|expired)",
    re.IGNORECASE,
)


def error_texts(error: object, key: str = "", depth: int = 0) -> Iterator[str]:
    """The messages and codes in a parsed error, each as `field: text`.

    Only known fields are read, since others may repeat a prompt or a model's output.
    """
    if isinstance(error, str):
        yield f"{key}: {error}"
    elif isinstance(error, list | dict) and depth < _MAX_DEPTH:
        items = error.items() if isinstance(error, dict) else ((key, each) for each in error)
        for name, value in items:
            if isinstance(error, list) or name in _OWN_FIELDS:
                yield from error_texts(value, name, depth + 1)


def code_of(text: str, status: int | None, *, is_brief: bool) -> str:
    """`is_brief` says that the error names a wait that is short enough to sit out."""
    if status == 402 or _QUOTA.search(text):
        return "quota"
    if _QUOTA_UNLESS_BRIEF.search(text) and not (is_brief or "PerMinute" in text):
        return "quota"
    if code := _BY_STATUS.get(status):
        return code
    for code, pattern in (
        ("rate_limit", _RATE_LIMIT),  # which may also speak of too many tokens
        ("context_length", _CONTEXT_LENGTH),
        ("content_filter", _CONTENT_FILTER),
        ("auth", _AUTH),
    ):
        if pattern.search(text):
            return code
    return "auth" if status == 403 else ""
