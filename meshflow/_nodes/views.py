"""Showing an agent what other agents did with their tools."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs

from meshflow._data.marks import marked
from meshflow._data.messages import Message
from meshflow._data.notes import RESULT_CHARACTERS, noted_id
from meshflow._data.pairing import paired
from meshflow._nodes import prompts
from meshflow.tools._base import Tool


def with_calls_as_text(
    conversation: Iterable[Message], is_anothers: Callable[[Message], bool]
) -> Iterator[Message]:
    """Others' calls and results become text, or the model would call tools that it lacks."""
    for message, results in _with_results(conversation):
        if results and is_anothers(message):
            yield _as_text(message, results, None)
        else:
            yield from (message, *results)


def as_history_of(
    name: str, tools: Mapping[str, Tool], history: Sequence[Message]
) -> Sequence[Message]:
    """`history` for the agent `name`, in which no call of a tool that it lacks is its own.

    A front end also sends back what happened beneath the agent's calls, as when a sub-agent used
    tools. The agent gets that shortened, and the sub-agent's answer once.
    """
    if all(m.role != "assistant" or m.sender in ("", name) for m in history):
        return history
    seen: list[Message] = []
    answers: set[str] | None = None  # the results of its own latest calls, until it speaks again
    repeats: list[int] = []  # where others have said one of those
    for message, results in _with_results(history):
        if message.role != "assistant":
            answers, repeats = None, []
        elif message.sender in ("", name) and noted_id(message) is None:
            for position in reversed(repeats):
                del seen[position]
            hands_over = any(
                tools[c.name].transfers_to for c in message.tool_calls if c.name in tools
            )
            answers = {r.content for r in results} if results and not hands_over else None
            repeats = []
        elif results and answers is not None:
            message, results = _as_text(message, results, RESULT_CHARACTERS), []
        elif any(call.name not in tools for call in message.tool_calls):
            message, results = _as_text(message, results, None), []
        elif answers is not None and message.content in answers:
            repeats.append(len(seen))
        seen += (message, *results)
    return seen


def _with_results(conversation: Iterable[Message]) -> Iterator[tuple[Message, list[Message]]]:
    messages = iter(paired(conversation))
    for message in messages:
        yield message, list(itertools.islice(messages, len(message.tool_calls)))


def _as_text(reply: Message, results: list[Message], limit: int | None) -> Message:
    files = [file for result in results for file in result.files if limit is None]
    text = prompts.what_another_did(reply, results, limit)
    return marked(Message("user", text, files=files), "relayed", True)


def as_handed_to(
    name: str, tools: Mapping[str, Tool], conversation: Sequence[Message]
) -> Iterator[Message]:
    """In a handoff, no other member's call or reasoning passes for the agent's own."""

    def is_anothers(message: Message) -> bool:
        return message.role == "assistant" and message.sender not in ("", name)

    for message in with_calls_as_text(as_history_of(name, tools, conversation), is_anothers):
        yield attrs.evolve(message, opaque={}) if is_anothers(message) else message
