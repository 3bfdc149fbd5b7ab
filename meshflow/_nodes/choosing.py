"""Having a model pick one of several nodes by name."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from meshflow._data.messages import Message
from meshflow._engine.context import Context
from meshflow._nodes.node import Node


def by_name(nodes: Iterable[Node[Any]]) -> dict[str, Node[Any]]:
    """Nodes that are to be told apart by name, as composites need not be elsewhere."""
    named: dict[str, Node[Any]] = {}
    for node in nodes:
        known = named.setdefault(node.name, node)
        if known is not node and known != node:
            raise ValueError(f"two different members are named {node.name!r}; give each a name=")
    return named


async def choose(
    ctx: Context, chooser: Node[Any], situation: str, question: str, nodes: Iterable[Node[Any]]
) -> tuple[Node[Any] | None, str]:
    """Ask `chooser` quietly, twice at most. Returns its choice, if any, and its last answer."""
    candidates = by_name(nodes)
    if len(candidates) == 1:
        return next(iter(candidates.values())), ""
    menu = "\n".join(
        f"- {name}: {node.description}" if node.description else f"- {name}"
        for name, node in candidates.items()
    )
    prompt = f"{situation}\n\n{question}\n{menu}\n\nReply with one of these names and nothing else."
    history: list[Message] = list(ctx.history)
    for schema in (None, _one_of(candidates)):  # a small model may need holding to the names
        child = ctx.child(chooser, prompt, history=history, quiet=True)
        child.schema_hint = schema
        result = await child.execute()
        if (name := named_in(result.output, candidates)) is not None:
            return candidates[name], result.output
        history += result.messages
        prompt = f"Reply with exactly one of these names and nothing else: {', '.join(candidates)}"
    return None, result.output


def _one_of(names: Iterable[str]) -> dict[str, Any]:
    name = {"type": "string", "enum": list(names)}
    return {"type": "object", "properties": {"name": name}, "required": ["name"]}


def named_in(answer: str, names: Collection[str]) -> str | None:
    """The one name in the answer, or failing that in its last line, or in its first."""
    # Some servers leave reasoning in the text, and a token cap may leave it unclosed.
    answer = answer.rpartition("</think>")[2].partition("<think>")[0].strip()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        answer = str(json.loads(answer)["name"])
    if answer in names:
        return answer
    spellings: dict[str, str | None] = {}
    for name in filter(_words, names):
        spellings[_words(name)] = None if _words(name) in spellings else name
    # Longest first, so that "editor" is not found within "copy editor".
    either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    for part in (answer, answer.rpartition("\n")[2], answer.partition("\n")[0]):
        found = set(re.findall(rf"(?<!\S)(?:{either})(?!\S)", _words(part))) & spellings.keys()
        if len(found) == 1:
            return spellings[found.pop()]
    return None


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+|(?<=[\w+])[+#]", text.casefold()))  # C++ is not C#
