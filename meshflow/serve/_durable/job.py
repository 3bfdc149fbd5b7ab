"""What a run was asked to do, saved so that any process can make its next attempt."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._engine.job import Job
from meshflow._journal.encoding import load, load_message, save_message
from meshflow._replay.contents import file_key

KEY = "job"


def job_entries(job: Job) -> dict[str, object]:
    """Each file is under the key that the run itself would give it, and so is stored once."""
    entries: dict[str, object] = {}

    def save(files: Iterable[File]) -> list[str]:
        keyed = [(file_key(file), file) for file in files]
        entries.update((key, file.to_dict()) for key, file in keyed)
        return [key for key, _ in keyed]

    saved = attrs.asdict(job, recurse=False)
    saved["task"] = job.task if (inputs := saved.pop("inputs")) is None else inputs
    saved["history"] = [save_message(message, save) for message in job.history]
    saved["files"] = save(job.files)
    saved["timeout"] = job.timeout and min(job.timeout, sys.float_info.max)  # JSON has no infinity
    return entries | {KEY: saved}


def saved_job(entries: Mapping[str, Any]) -> Job:
    saved = entries[KEY]
    task, inputs = (
        (saved["task"], None) if isinstance(saved["task"], str) else (None, saved["task"])
    )
    history = [load_message(message, entries.__getitem__) for message in saved["history"]]
    files = [File.from_dict(entries[key]) for key in saved["files"]]
    return load(Job, saved, task=task, inputs=inputs, history=history, files=files)
