"""A served run's job, as its entries in a journal."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message, ToolSpec
from meshflow._engine.job import Job
from meshflow._journal.encoding import FileSaver, load, load_message, save_message
from meshflow._runs.table import JOB


def job_entries(job: Job) -> dict[str, object]:
    """Each file is under the key that the run itself would give it, and so is stored once."""
    files, history = FileSaver(), job.history if job.thread is None else ()
    fields = attrs.fields_dict(Job)
    saved = {k: v for k, v in attrs.asdict(job, recurse=False).items() if v != fields[k].default}
    saved["task"] = job.task if (inputs := saved.pop("inputs", None)) is None else inputs
    saved["history"] = [{"files": []} | save_message(message, files.save) for message in history]
    saved["files"] = files.save(job.files)
    if job.client_tools:
        saved["client_tools"] = list(map(attrs.asdict, job.client_tools))
    saved["timeout"] = job.timeout and min(job.timeout, sys.float_info.max)  # JSON has no infinity
    return files.entries | {JOB: saved}


def saved_job(entries: Mapping[str, Any]) -> Job:
    def load_file(key: str) -> File:
        return File.from_dict(entries[key])

    saved, asked = entries[JOB], dict[str, Any](replaces=None)  # that is done, as the run exists
    if not isinstance(saved["task"], str):
        asked |= {"task": None, "inputs": saved["task"]}
    asked["client_tools"] = _client_tools(saved)
    history = [load_message(message, load_file) for message in saved["history"]]
    return load(Job, saved, history=history, files=map(load_file, saved["files"]), **asked)


def _client_tools(saved: Mapping[str, Any]) -> tuple[ToolSpec, ...]:
    return tuple(load(ToolSpec, each) for each in saved.get("client_tools", ()))


def job_after(saved: Mapping[str, Any], message: Message) -> Job:
    """Returns the job of the turn that an unread `message` starts. `saved` is the last turn's."""
    inputs = None if isinstance(saved["task"], str) else saved["task"] | {"task": message.content}
    return Job(
        task=message.content,
        inputs=inputs,
        files=message.files,
        timeout=saved["timeout"],
        answer_is_text=saved.get("answer_is_text", False),
        is_chat=saved.get("is_chat", False),
        client_tools=_client_tools(saved),
        context=saved.get("context"),
        thread=saved["thread"],
        is_background=True,
        takes_messages=True,
    )
