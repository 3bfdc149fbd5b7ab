"""meshflow's own protocol, whose events are the chunks themselves."""

from __future__ import annotations

from typing import Any

import msgspec

from meshflow._data.files import UnusableFile
from meshflow._engine.job import Job
from meshflow._runs.inputs import Answer, Inputs
from meshflow._runs.view import Render, RunView
from meshflow.serve._frontends.front_end import FrontEnd, converted, reading
from meshflow.serve._web.files import client_file, history_message
from meshflow.serve._web.response import sse


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    task: str | None = None
    inputs: dict[str, Any] | None = None
    history: list[dict[str, Any]] | None = None
    files: list[Any] | None = None
    background: bool = False


class _AnswerBody(msgspec.Struct, forbid_unknown_fields=True):
    call_id: str
    answer: Any


class Chunks(FrontEnd):
    path, is_chat = "/runs", False

    def read(self, body: object) -> Job:
        asked, history, files = converted(body, _Body), [], []
        self.is_background = asked.background
        for index, message in enumerate(asked.history or ()):
            with reading(f"history[{index}]"):
                history.append(history_message(message, UnusableFile))
                if history[-1].role == "system":
                    raise ValueError("a client cannot send a system message")
        for index, file in enumerate(asked.files or ()):
            with reading(f"files[{index}]"):
                files.append(client_file(file))
        return Job(task=asked.task, inputs=asked.inputs, history=history, files=files)

    def renderer(self, run: RunView) -> Render:
        return lambda event: sse(event[2], event[0])


def read_answer(run_id: str, body: object) -> Inputs:
    sent = converted(body, _AnswerBody)
    return Inputs(run_id, [Answer(sent.call_id.strip(), sent.answer)])
