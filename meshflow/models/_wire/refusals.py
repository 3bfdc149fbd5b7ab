"""Reading what a provider says went wrong. No I/O."""

from __future__ import annotations

import json
import re
from http import HTTPStatus

import httpx2

from meshflow._data.errors import ModelError
from meshflow._http.retry import is_transient

_TRANSIENT = re.compile(
    r"overloaded|rate.?limit|server.error|api_error|time.?out|unavailable", re.I
)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ADVICE = {401: "check the API key", 404: "check the model's name and the base URL"}


def refused(response: httpx2.Response, body: bytes) -> ModelError:
    """The error for a response whose status is not a success."""
    status = response.status_code
    said, labels = _explain(_load(body))
    summary = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    if status in _ADVICE:
        summary += f" ({_ADVICE[status]})"
    if response.has_redirect_location:
        said = f"a redirect to {response.headers['location'].partition('?')[0]} is not followed"
    retryable = {"true": True, "false": False}.get(
        response.headers.get("x-should-retry", "").lower(),
        is_transient(status) and "insufficient_quota" not in labels,
    )
    message = f"{summary}: {said}" if said else summary
    return ModelError(message, status_code=status, retryable=retryable)


def reported(data: bytes) -> ModelError:
    """The error for a failure that is described inside a successful response."""
    said, labels = _explain(_load(data))
    status = next((int(label) for label in labels if re.fullmatch("[45][0-9][0-9]", label)), None)
    transient = bool(_TRANSIENT.search(" ".join([*labels, said])))
    return ModelError(
        f"the server reported an error: {said or 'it gave no reason'}",
        status_code=status,
        retryable=transient if status is None else is_transient(status),
    )


def not_a_stream(response: httpx2.Response, body: bytes) -> ModelError:
    """The error for a successful response that holds no events."""
    document = _load(body)
    if isinstance(document, dict) and document.get("error"):
        return reported(body)
    kind = response.headers.get("content-type", "a body without a type")
    return ModelError(
        f"expected an event stream (check the base URL), but got {kind}: {_explain(document)[0]}"
    )


def stalled(seconds: float) -> ModelError:
    return ModelError(f"stalled: no output for {seconds:g} s (stall_timeout)", retryable=True)


def _load(body: bytes) -> object:
    text = body.decode("utf-8-sig", "replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _explain(error: object) -> tuple[str, list[str]]:
    """The message in any of the usual shapes of error, and the codes that come with it."""
    if isinstance(error, list) and len(error) == 1:
        error = error[0]
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    labels = []
    if isinstance(error, dict):
        codes = (error.get(key) for key in ("code", "type", "status"))
        labels = [str(code) for code in codes if code and isinstance(code, str | int)]
        error = error.get("message") or error.get("error") or error.get("detail") or error
    try:
        said = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
    except RecursionError:
        said = ""
    names = [label for label in labels if not label.isdigit() and label not in said]
    return (f"{said} [{names[0]}]" if names else said.strip()), labels
