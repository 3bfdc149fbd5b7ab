"""The record that is kept outside the journal: one file, to which every process appends."""

import json
import os


def log(path, **event):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, json.dumps(event).encode() + b"\n")
    os.close(descriptor)


def read(path):
    with open(path, encoding="utf-8") as file:
        # One read, or the rest of a line that is being written could pass for a line of its own.
        *lines, _ = file.read().split("\n")
    return [json.loads(line) for line in lines]


def having(record, key):
    return [event for event in record if key in event]
