"""A2A 1.0 over JSON-RPC. This module reads it, `tasks` writes it, and `methods` serves it."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from meshflow._data.files import COMMON_IMAGES, PDF, File
from meshflow._data.verdicts import Deny, is_assent
from meshflow._engine.job import Job
from meshflow._journal.encoding import digest
from meshflow._journal.rows import Question
from meshflow._nodes.remote.wire import Part
from meshflow._runs.inputs import Answer
from meshflow._runs.view import Render, RunView
from meshflow._util import checks
from meshflow._util.json_values import require_shallow
from meshflow._util.json_values import with_integers as with_integers
from meshflow.serve._frontends.a2a.tasks import Updates
from meshflow.serve._frontends.chunks import read_answer
from meshflow.serve._frontends.front_end import FrontEnd, converted, reading
from meshflow.serve._web.files import client_file, user_content
from meshflow.serve._web.response import json_response
from meshflow.serve._web.uploads import MAX_PARTS

if TYPE_CHECKING:
    from meshflow.serve._config import Config

OUTPUT_MODES = ("text/plain", "application/json")

_CODES = {
    "PARSE_ERROR": -32700,
    "INVALID_REQUEST": -32600,
    "METHOD_NOT_FOUND": -32601,
    "INVALID_PARAMS": -32602,
    "TASK_NOT_FOUND": -32001,
    "TASK_NOT_CANCELABLE": -32002,
    "PUSH_NOTIFICATION_NOT_SUPPORTED": -32003,
    "UNSUPPORTED_OPERATION": -32004,
    "CONTENT_TYPE_NOT_SUPPORTED": -32005,
    "VERSION_NOT_SUPPORTED": -32009,
}
_REASONS = {
    400: "PARSE_ERROR",
    404: "TASK_NOT_FOUND",
    409: "UNSUPPORTED_OPERATION",
    422: "INVALID_PARAMS",
}
SERVER_ERROR = -32000
Count = Annotated[int, msgspec.Meta(ge=0)]
_YES = re.compile(r"(yes|true|approved?)[.!]*", re.IGNORECASE)


class ProtocolError(HTTPException):
    """One of the protocol's own errors, which travel with the status 200."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(200, message)
        self.reason = reason


class Said(msgspec.Struct, rename="camel"):
    message_id: str
    parts: list[Part]
    role: str = "ROLE_USER"
    context_id: str | None = None
    task_id: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def data(self) -> list[Any]:
        return [part.data for part in self.parts if part.data is not None]

    @property
    def key(self) -> str:
        """A repeat of the message has the same, and another that only shares its id has not."""
        return digest(msgspec.to_builtins([self.message_id, self.context_id, self.parts]))

    def content(self, *, with_data: bool = True) -> tuple[str, list[File]]:
        content: list[str | File] = []
        for index, part in enumerate(self.parts):
            with reading(f"message.parts[{index}]"):
                if part.data is None:
                    content.append(_file_in(part) if part.text is None else part.text)
                elif with_data:
                    content.append(json.dumps(part.data, ensure_ascii=False))
        return user_content(content)


class Configuration(msgspec.Struct, rename="camel"):
    accepted_output_modes: list[str] | None = None
    task_push_notification_config: dict[str, Any] | None = None
    history_length: Count | None = None
    return_immediately: bool | None = None


class Sent(msgspec.Struct):
    message: Said
    configuration: Configuration | None = None


def _file_in(part: Part) -> File:
    if part.raw is None and part.url is None:
        raise ValueError("a part needs `text`, `data` or `raw`")
    stored = {
        "url": part.url,
        "data": part.raw,
        "media_type": part.media_type,
        "name": part.filename,
    }
    return client_file(stored)


class A2A(FrontEnd):
    """A task is a background run. `call_id` is the JSON-RPC request's id, once that is read."""

    path, is_chat = "/a2a", False
    call_id: object = None
    context = ""

    def read_params(self, params: object) -> Sent:
        sent = converted(params, Sent)
        said, wishes = sent.message, sent.configuration or Configuration()
        if wishes.task_push_notification_config:
            raise no_push()
        modes = [
            mode.partition(";")[0].strip().lower() for mode in wishes.accepted_output_modes or ()
        ]
        if modes and not any(
            each in (*OUTPUT_MODES, "*/*") or each[:4] == "text" for each in modes
        ):
            answers = f"this agent answers in {' or '.join(OUTPUT_MODES)}"
            raise ProtocolError("CONTENT_TYPE_NOT_SUPPORTED", answers)
        with reading("message"):
            if said.role.strip().upper().removeprefix("ROLE_") != "USER":
                raise ValueError("its `role` must be ROLE_USER")
            if not 0 < len(said.parts) <= MAX_PARTS:
                raise ValueError(f"it needs 1 to {MAX_PARTS:,} `parts`")
            require_shallow("its data", said.data)
            said.message_id = checks.identifier("messageId", said.message_id)
            said.task_id = (said.task_id or "").strip()
            said.context_id = context_id(said.context_id)
        return sent

    def read(self, body: object, *, takes_inputs: bool = False) -> Job:
        """`body` is a `Said` without a task's id. A repeat of it gets the same task and context."""
        assert isinstance(body, Said)
        objects = [each for each in body.data if isinstance(each, dict)] * takes_inputs
        text, files = body.content(with_data=not objects)
        key = body.key
        self.context = body.context_id or digest([self.node_name, key])
        return Job(
            task=text if text or not objects else None,
            inputs={name: value for each in objects for name, value in each.items()} or None,
            files=files,
            key=f"a2a {key}",
            context=self.context,
            is_background=True,
            is_chat=True,
        )

    def renderer(self, run: RunView) -> Render:
        return self.updates(run.run_id).render

    def updates(self, run_id: str) -> Updates:
        return Updates(self.call_id, run_id, self.context)

    @classmethod
    def refusal(cls, error: HTTPException, call_id: object = None) -> Response:
        """One that the protocol has no code for, such as a wrong token, keeps its HTTP status."""
        status = 200 if error.status_code in _REASONS else error.status_code
        return json_response(error_response(error, call_id), status, error.headers)


def error_response(error: HTTPException, call_id: object) -> dict[str, Any]:
    reason = error.reason if isinstance(error, ProtocolError) else _REASONS.get(error.status_code)
    about: dict[str, Any] = {
        "code": _CODES.get(reason or "", SERVER_ERROR),
        "message": error.detail,
    }
    if reason is not None:
        kind = "type.googleapis.com/google.rpc.ErrorInfo"
        about["data"] = [{"@type": kind, "reason": reason, "domain": "a2a-protocol.org"}]
    return {"jsonrpc": "2.0", "id": call_id, "error": about}


def no_push() -> ProtocolError:
    return ProtocolError("PUSH_NOTIFICATION_NOT_SUPPORTED", "this agent sends no notifications")


def context_id(text: str | None) -> str | None:
    return checks.identifier("contextId", text) if text and text.strip() else None


def named_answers(said: Said) -> list[Answer]:
    """Returns those of its data parts that are like the body of `POST /runs/{id}/answers`."""
    named = (each for each in said.data if isinstance(each, dict))
    bodies = [each for each in named if {"call_id", "answer"} <= each.keys()]
    return [answer for body in bodies for answer in read_answer("", body).verdicts]


def answer_to(question: Question, said: Said) -> Answer:
    """Only a plain yes approves a call. Words that only seem to agree are refused."""
    text, files = said.content(with_data=False)
    if files:
        raise HTTPException(422, "an answer cannot have files")
    if data := said.data:
        return Answer(question.call_id, data[0] if len(data) == 1 else data)
    if not text.strip():
        raise HTTPException(422, "an answer must not be blank")
    if question.is_ask:
        return Answer(question.call_id, text)
    if _YES.fullmatch(text.strip()):
        return Answer(question.call_id, True)
    if is_assent(text):
        raise HTTPException(422, "to approve the call, say just yes; to deny it, no or a reason")
    return Answer(question.call_id, text, Deny(text))


def card(config: Config, url: str) -> dict[str, Any]:
    node = config.node
    about = {"name": node.name, "description": node.description or f"Give a task to {node.name}."}
    bearer = {
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {}}}],
    }
    return about | {
        "version": "1",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": [*OUTPUT_MODES, PDF, *COMMON_IMAGES],
        "defaultOutputModes": list(OUTPUT_MODES),
        "skills": [{"id": node.name, **about, "tags": [node.name]}],
        **(bearer if config.token else {}),
    }
