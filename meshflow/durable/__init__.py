"""Runs that outlive a crash, a deploy or a wait for a person. docs/durable.md is the guide."""

from meshflow._data.errors import RunChanged, RunPaused, RunTaken, ThreadBusy
from meshflow._journal.journal import Journal
from meshflow._journal.rows import RunInfo, ThreadInfo, Turn, WaitingCall
from meshflow._recordings.recording import Recording
from meshflow._recordings.steps import RecordedStep
from meshflow._util.exports import export_all as _export_all

__all__ = [
    "Journal",
    "RecordedStep",
    "Recording",
    "RunChanged",
    "RunInfo",
    "RunPaused",
    "RunTaken",
    "ThreadBusy",
    "ThreadInfo",
    "Turn",
    "WaitingCall",
]

_export_all(__name__)
