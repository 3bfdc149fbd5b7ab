"""The tree that the server makes of an answer."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow.serve._page.markdown import MAX_CHARACTERS, render


def test_crlf_and_a_byte_order_mark_change_nothing():
    text = "# Title\n\n- one\n- two\n\nA line\nand the next\n"
    assert render("\ufeff" + text.replace("\n", "\r\n")) == render(text)
    assert render(text)[-1] == ["p", {}, "A line", ["br", {}], "and the next"]


@pytest.mark.parametrize("text", ["[1]: https://example.com/one", "[the guide](docs/guide.md)"])
def test_a_source_and_a_relative_link_stay_as_they_were_written(text):
    assert render(text) == ["div", {}, ["p", {}, text]]


@pytest.mark.parametrize(
    "text",
    [
        "a" * (MAX_CHARACTERS + 1),
        "> " * 200 + "deep",
        "*a " * 200 + "b" + " a*" * 200,
        "[" * 10_000,
        ("|a" * 300 + "\n" + "|-" * 300 + "\n" + "a\n" * 200 + "\n") * 9,
    ],
    ids=["long", "quotes", "emphasis", "brackets", "empty cells"],
)
def test_past_a_limit_there_is_no_tree_rather_than_a_part_of_one(text):
    assert render(text) is None


PIECES = [*"[]()<>!*_`~|-#:\n ", "javascript:", "http://a", "data:", "//b", "<img src=x>", "&#x6a;"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_no_text_makes_an_image_a_script_or_an_unsafe_link(text):
    def check(tag, attributes, *children):
        assert re.fullmatch(
            "div|p|a|span|em|strong|s|code|pre|br|hr|h.|[uo]l|li|blockquote|t.*", tag
        )
        assert attributes.keys() <= {"href", "start", "align"}
        assert (attributes.get("href") or "http://").startswith("http://")
        for child in children:
            if not isinstance(child, str):
                check(*child)

    check(*render(text))
