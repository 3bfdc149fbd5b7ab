"""An answer's Markdown as a tree of elements, so that the browser never parses a model's markup."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_CHARACTERS = 100_000
MAX_DEPTH = 40
MAX_BLOCK_TOKENS = 100_000  # a short text can have many, since tables are padded with empty cells

Element: TypeAlias = list[Any]
"""A tag, its attributes, and then its children, which are elements or texts."""

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _TooComplex(Exception):
    pass


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Allow only web and mail links. A relative one would reach the app, with its cookies."""
        return _SAFE_LINK.match(url) is not None


def render(text: str) -> Element | None:
    """The tree, or `None` if `text` is too long or complex. The page then shows plain text."""
    if len(text) > MAX_CHARACTERS:
        return None
    parser = _Parser("js-default")  # CommonMark with tables and strikethrough, and no HTML
    parser.disable("reference")  # it would hide a list of sources, such as "[1]: https://..."
    parser.block.ruler.before("table", "limits", _check_block)
    parser.inline.ruler.before("text", "limits", partial(_check_inline, itertools.count()))
    try:
        return _tree(parser.parse(text.removeprefix("\ufeff")))
    except _TooComplex:
        return None


# These two rules match nothing, and only enforce our limits. markdown-it has a limit of depth too,
# but silently drops the text beyond it.


def _check_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if state.level > MAX_DEPTH or len(state.tokens) > MAX_BLOCK_TOKENS:
        raise _TooComplex
    return False


def _check_inline(steps: Iterator[int], state: StateInline, silent: bool) -> bool:
    if state.level > MAX_DEPTH or next(steps) > MAX_CHARACTERS * 2:
        raise _TooComplex
    return False


def _tree(blocks: Iterable[Token]) -> Element:
    open_elements: list[Element] = [["div", {}]]
    for token in _shown(blocks):
        if token.nesting < 0:
            open_elements.pop()
        elif token.nesting == 0:
            open_elements[-1].append(_leaf(token))
        elif len(open_elements) > MAX_DEPTH:
            raise _TooComplex
        else:
            open_elements[-1].append(element := [token.tag, _attributes(token)])
            open_elements.append(element)
    return open_elements[0]


def _shown(blocks: Iterable[Token]) -> Iterator[Token]:
    for token in blocks:
        if token.type == "inline":
            yield from token.children or ()
        elif not token.hidden:  # as the paragraph of an item in a tight list is
            yield token


def _attributes(token: Token) -> dict[str, object]:
    match token.attrs:
        case {"href": address}:
            return {"href": address}
        case {"start": start}:
            return {"start": start}
        case {"style": str(style)}:
            return {"align": style.removeprefix("text-align:")}
    return {}


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {}, ["code", {}, token.content]]
        case "code_inline":
            return ["code", {}, token.content]
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
        case "image":  # to load it would tell its host whatever the model put in the address
            return ["a", {"href": token.attrs["src"]}, f"[image: {token.content}]"]
    return token.content
