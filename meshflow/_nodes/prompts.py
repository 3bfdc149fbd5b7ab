"""The words that meshflow itself puts into prompts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from meshflow._data.messages import Message
from meshflow._data.notes import MadeCall, as_lines, labelled, quoted, told

MODERATOR = "You moderate a conversation."
WHO_HANDLES = "Who should handle this request?"
WHO_SPEAKS = "Who should speak next?"
GO_ON = "Continue."


def with_earlier_work(task: str, outputs: list[tuple[str, str]]) -> str:
    return f"{task}\n\nThe work so far:\n\n{labelled(outputs)}" if outputs else task


def choose_one(situation: str, question: str, descriptions: Mapping[str, str]) -> str:
    menu = "\n".join(
        f"- {name}: {description}" if description else f"- {name}"
        for name, description in descriptions.items()
    )
    return f"{situation}\n\n{question}\n{menu}\n\nReply with one of these names and nothing else."


def choose_again(names: Iterable[str]) -> str:
    return f"Reply with exactly one of these names and nothing else: {', '.join(names)}"


def with_expected_output(description: str, expected: str) -> str:
    return f"{description}\n\nExpected output: {expected}" if expected else description


def with_rejected_answer(prompt: str, answer: str, correction: str) -> str:
    return f"{prompt}\n\nAn earlier answer was:\n{answer}\n\n{correction}"


def answer_again(reason: Exception) -> str:
    return f"That answer was not accepted: {reason}\nReply again."


def transfer_to(name: str, description: str) -> str:
    return f"Hand the conversation to {name}, who then answers the user. {description}".strip()


def transferred_to(name: str) -> str:
    return f"{name} has the conversation now, and answers the user."


def what_another_did(reply: Message, results: Iterable[Message], limit: int | None) -> str:
    """Each result is cut to `limit` characters."""
    lines = [f"[From {reply.sender}, another agent, and not from the user]"]
    if reply.content:
        lines.append(f"{reply.sender} said: {quoted(reply.content)}")
    for call, result in zip(reply.tool_calls, results, strict=True):
        lines += told(MadeCall(reply.sender, call, result), limit)
    return as_lines(lines)
