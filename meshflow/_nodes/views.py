"""Showing an agent what other agents did with their tools."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

from meshflow._data.messages import Message
from meshflow._data.pairing import paired
from meshflow._nodes import prompts


def with_calls_as_text(
    conversation: Iterable[Message], is_anothers: Callable[[Message], bool]
) -> Iterator[Message]:
    """Others' calls and results become text, or the model would call tools that it lacks."""
    messages = iter(paired(conversation))
    for message in messages:
        if message.tool_calls and is_anothers(message):
            results = list(itertools.islice(messages, len(message.tool_calls)))
            files = [file for result in results for file in result.files]
            yield Message("user", prompts.what_another_did(message, results), files=files)
        else:
            yield message
