"""Reads what a provider says went wrong, and which `ModelError.code` that stands for. No I/O."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from http import HTTPStatus

import httpx2

from meshflow._data.errors import ModelError
from meshflow._http import retry

MAX_ERROR_BYTES = 64 * 1024

_TRANSIENT = re.compile(r"overloaded|server.error|api_error|time.?out|unavailable", re.IGNORECASE)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ADVICE = {401: "check the API key", 404: "check the model's name and the base URL"}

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


class Refusal(ModelError):
    """An error in the server's own words. Users get a plain `ModelError` that is made from it."""

    def __init__(
        self, message: str, document: object, status: int | None, *, transient: bool
    ) -> None:
        text = "\n".join(error_texts(document))[:MAX_ERROR_BYTES]
        self.wait = retry.delay_named_in(text)
        is_brief = self.wait is not None and self.wait <= retry.LONGEST_HINT
        code = code_of(text, status, is_brief=is_brief)
        if status is not None:
            transient = retry.is_transient(status) and code != "quota"
        elif code:
            transient = code == "rate_limit"
        super().__init__(message, status_code=status, retryable=transient, code=code)


def refused(response: httpx2.Response, body: bytes) -> ModelError:
    """The error for a response whose status is not a success."""
    status = response.status_code
    said, _ = _explain(document := _load(body))
    summary = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    if status in _ADVICE:
        summary += f" ({_ADVICE[status]})"
    if response.has_redirect_location:
        said = f"a redirect to {response.headers['location'].partition('?')[0]} is not followed"
    error = Refusal(f"{summary}: {said}" if said else summary, document, status, transient=False)
    told = response.headers.get("x-should-retry", "").lower()
    error.retryable = {"true": True, "false": False}.get(told, error.retryable)
    return error


def reported(data: bytes) -> ModelError:
    """The error for a failure that is described inside a successful response."""
    said, labels = _explain(document := _load(data))
    status = next((int(label) for label in labels if re.fullmatch("[45][0-9][0-9]", label)), None)
    transient = bool(_TRANSIENT.search(" ".join([*labels, said])))
    message = f"the server reported an error: {said or 'it gave no reason'}"
    return Refusal(message, document, status, transient=transient)


def is_error(data: bytes) -> bool:
    """Whether JSON that is none of a protocol's events describes a failure."""
    document = _load(data)
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    return isinstance(document, dict) and bool(
        document.get("error")
        or "error" in (document.get("object"), document.get("type"))
        or (document.get("code") and isinstance(document.get("message"), str))
    )


def not_a_stream(response: httpx2.Response, body: bytes) -> ModelError:
    """The error for a successful response that holds no events."""
    if is_error(body):
        return reported(body)
    kind = response.headers.get("content-type", "a body without a type")
    said, _ = _explain(_load(body))
    return ModelError(f"expected an event stream (check the base URL), but got {kind}: {said}")


def stalled(seconds: float) -> ModelError:
    return ModelError(f"stalled: no output for {seconds:g} s (stall_timeout)", retryable=True)


def silent(seconds: float) -> ModelError:
    """It is not retried, since the thought has been paid for and would be as long again."""
    return ModelError(f"no sign of life for {seconds:g} s while the model thought (stall_timeout)")


def _load(body: bytes | str) -> object:
    text = body if isinstance(body, str) else body.decode("utf-8-sig", "replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _explain(error: object, *, nested: bool = False) -> tuple[str, list[str]]:
    """The message in any of the usual shapes of error, and the codes that come with it."""
    if isinstance(error, list) and len(error) == 1:
        error = error[0]
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    labels, upstream = [], None
    if isinstance(error, dict):
        codes = (error.get(key) for key in ("code", "type", "status"))
        labels = [str(code) for code in codes if code and isinstance(code, str | int)]
        if isinstance(metadata := error.get("metadata"), dict) and not nested:
            upstream = metadata.get("raw")  # what a gateway was told by the provider behind it
        error = error.get("message") or error.get("error") or error.get("detail") or error
    try:
        said = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
    except RecursionError:
        said = ""
    if upstream:
        upstream = _load(upstream) if isinstance(upstream, str) else upstream
        cause, more = _explain(upstream, nested=True)
        said, labels = f"{said}: {cause}", labels + more
    names = [label for label in labels if not label.isdigit() and label not in said]
    return (f"{said} [{names[0]}]" if names else said.strip()), labels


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
