"""Having a model pick one of several nodes by name."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from meshflow._data.files import File
from meshflow._engine.recorder import Address
from meshflow._nodes import prompts
from meshflow._nodes.agent import Agent, execute_agent
from meshflow._nodes.assignment import Assignment
from meshflow._nodes.members import by_name
from meshflow._nodes.node import Node
from meshflow._steps.settings import NodeContext

# Letters beside which a word may end with no space. Korean has spaces, but not before a particle.
_UNSPACED = (
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # kana, Han
    "\uac00-\ud7af]"  # Hangul
)
_EDGE = rf"(?:(?<!\S)|(?!\S)|(?<={_UNSPACED})|(?={_UNSPACED}))"


async def choose(
    ctx: NodeContext,
    keys: Address,
    chooser: Agent[Any],
    situation: str,
    question: str,
    nodes: Iterable[Node[Any]],
    files: tuple[File, ...] = (),
) -> tuple[Node[Any] | None, str]:
    """Ask `chooser` quietly, twice at most. Returns its choice, if any, and its last answer."""
    candidates = by_name(nodes)
    if len(candidates) == 1:
        return next(iter(candidates.values())), ""
    descriptions = {name: node.description for name, node in candidates.items()}
    prompt = prompts.choose_one(situation, question, descriptions)
    history = list(ctx.history)
    # The second time, a schema holds a small model to the names.
    for number, schema in enumerate([None, _one_of(candidates)], 1):
        result = await ctx.call(
            (*keys, f"choice {number}"),
            chooser.name,
            partial(execute_agent, chooser, Assignment(schema_hint=schema)),
            prompt,
            history=history,
            files=files,
            quiet=True,
        )
        if (name := named_in(result.output, candidates)) is not None:
            return candidates[name], result.output
        history += result.messages
        prompt, files = prompts.choose_again(candidates), ()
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
        found = set(re.findall(rf"{_EDGE}(?:{either}){_EDGE}", _words(part))) & spellings.keys()
        if len(found) == 1:
            return spellings[found.pop()]
    return None


def _words(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    # To `re` these are no part of a word, but Thai and Hindi write their vowels with them.
    marks = "".join(f"|{c}" for c in set(text) if unicodedata.category(c).startswith("M"))
    word = rf"[^\W_](?:[^\W_]{marks})*"
    return " ".join(re.findall(rf"{word}|(?<=[\w+])[+#]", text))  # C++ is not C#
