"""Reading what a provider says went wrong. No I/O."""

from __future__ import annotations

import json
import re
from http import HTTPStatus

import httpx2

from meshflow._data.errors import ModelError
from meshflow._http import retry
from meshflow.models._wire.error_codes import code_of, error_texts

MAX_ERROR_BYTES = 64 * 1024

_TRANSIENT = re.compile(r"overloaded|server.error|api_error|time.?out|unavailable", re.IGNORECASE)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ADVICE = {401: "check the API key", 404: "check the model's name and the base URL"}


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
