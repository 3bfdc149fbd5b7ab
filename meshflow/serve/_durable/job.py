"""What a run was asked to do, saved so that any process can make its next attempt."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message
from meshflow._journal.encoding import load_message, save_message
from meshflow._replay.contents import file_key

KEY = "job"


@attrs.frozen
class Job:
    task: str | dict[str, str]
    """Or a Crew's inputs."""
    history: tuple[Message, ...]
    files: tuple[File, ...]
    timeout: float | None

    def to_entries(self) -> dict[str, object]:
        """Each file is under the key that the run itself would give it, and so is stored once."""
        entries: dict[str, object] = {}

        def save(files: Iterable[File]) -> list[str]:
            keyed = [(file_key(file), file) for file in files]
            entries.update((key, file.to_dict()) for key, file in keyed)
            return [key for key, _ in keyed]

        history = [save_message(message, save) for message in self.history]
        timeout = self.timeout and min(self.timeout, sys.float_info.max)  # JSON has no infinity
        job = {"task": self.task, "history": history, "files": save(self.files), "timeout": timeout}
        return entries | {KEY: job}

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any]) -> Job:
        job = entries[KEY]
        history = (load_message(saved, entries.__getitem__) for saved in job["history"])
        files = (File.from_dict(entries[key]) for key in job["files"])
        return cls(job["task"], tuple(history), tuple(files), job["timeout"])
